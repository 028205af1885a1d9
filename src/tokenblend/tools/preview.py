"""`inspect BLEND`: shows what a blend would make of each source's first records. It stores no chunk."""

import dataclasses
import itertools
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from tokenblend.documents.encode import encode_segment
from tokenblend.documents.findings import refusal, too_many_bad_bytes
from tokenblend.errors import explain, explaining
from tokenblend.export.row_cuts import cutting_rules, describe_cuts
from tokenblend.export.rows import Cuts
from tokenblend.fs.folder import Folder
from tokenblend.report.decoding import Decode, Decoded, decode_document, load_decoder
from tokenblend.run.context import make_context
from tokenblend.selection.accounting import describe_findings
from tokenblend.selection.blend import ResolvedBlend
from tokenblend.selection.choosing import SourceRequest
from tokenblend.selection.filter_check import check_filter
from tokenblend.selection.filters.expression import compile_filter
from tokenblend.selection.filters.table import judge
from tokenblend.selection.filters.where import matching_lines
from tokenblend.selection.source import ResolvedSource
from tokenblend.sources.files import InputFile
from tokenblend.sources.read_loop import read_segments
from tokenblend.spec.checked import Spec
from tokenblend.spec.loading import SHIPPED_BLENDS, BlendInput, load_spec
from tokenblend.steps.resolve import Resolve
from tokenblend.store.chunks import Chunk, Tally, build_chunk
from tokenblend.store.layout import MANIFEST
from tokenblend.store.prefixes import Document
from tokenblend.store.records import BadLine, SourceFinding
from tokenblend.store.tokenizers import SAVED
from tokenblend.wording import counted, legible

_MOST_FILES = 8
_ENOUGH_BYTES = 1 << 20
_SHOWN_BAD_RECORDS = 3
_SHOWN_TOKENS = 4096
"""Enough to reach the answer after a long system prompt."""


@dataclass
class SourcePreview:
    """Counts the records that were read, which are not the whole source."""

    name: str
    records: int = 0
    documents: int = 0
    tokens: int = 0
    trainable_tokens: int = 0
    dropped: dict[str, int] = field(default_factory=dict)
    truncated: int = 0
    repaired: int = 0
    samples: list[Decoded] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    error: str | None = None


def is_blend_file(target: str) -> bool:
    """Tell a blend file, or a shipped blend's name, from the data that `inspect` also takes."""
    path, name = os.path.expanduser(target), target.rpartition("/")[2]
    if os.path.isdir(path) or name == MANIFEST:
        return False
    if name.endswith((".yaml", ".yml", ".json")):
        return True
    is_shipped = name == target and (SHIPPED_BLENDS / f"{name}.yaml").exists()
    return (is_shipped or ("." not in name and os.path.isfile(path))) and not os.path.exists(f"{path}.idx")


def preview(blend: BlendInput, samples: int, only: Sequence[str], overrides: Mapping[str, Any]) -> list[SourcePreview]:
    """Preview each source. One that cannot be read, or that a run would refuse, has its `error` set."""
    spec = load_spec(blend, overrides)
    # Under a budget, weights by size would have every source's size estimated, which a preview does not need.
    spec = dataclasses.replace(spec, blend=spec.blend.model_copy(update={"target_tokens": None}))
    context = make_context(spec, only)
    with explaining(), context.opened_to_look() as context:
        resolved = Resolve(context).run()
        decode = load_decoder(Folder(resolved.pinned.folder) / SAVED)
        return [_preview(spec, resolved, name, samples, decode) for name in context.wanted]


def _preview(spec: Spec, resolved: ResolvedBlend, name: str, samples: int, decode: Decode) -> SourcePreview:
    try:
        source = resolved.source(name)
        chunks = list(_first_chunks(SourceRequest(source, resolved.rules, None)))
    except Exception as error:
        return SourcePreview(name, error=str(explain(error)))
    documents = [document for _, chunk in chunks for document in _documents(chunk)]
    tallies = [chunk.index.tally for _, chunk in chunks]
    dropped = sum((Counter(tally.dropped) for tally in tallies), Counter[str]())
    records = len(documents) + dropped.total()
    warnings = [
        *source.listing.warnings,
        *describe_findings(_findings(chunks), records),
        *_bad_records(chunks),
        *_bad_bytes(source, tallies),
        *_export_losses(spec, source, [chunk for _, chunk in chunks]),
    ]
    return SourcePreview(
        name,
        records,
        len(documents),
        tokens=sum(len(chunk.ids) for _, chunk in chunks),
        trainable_tokens=sum(int(np.count_nonzero(chunk.mask)) for _, chunk in chunks),
        dropped=dict(sorted(dropped.items())),
        truncated=sum(tally.truncated for tally in tallies),
        repaired=sum(tally.repaired for tally in tallies),
        samples=[decode_document(document, decode, _SHOWN_TOKENS) for document in documents[:samples]],
        warnings=warnings,
        error=refusal(_findings(chunks), records, dropped, source.source.entry)
        or _refusal(source, records, len(documents), dropped["bad"]),
    )


def _first_chunks(request: SourceRequest) -> Iterator[tuple[InputFile, Chunk]]:
    """Tokenize the first segment of a few files. At a file's start, line numbers are known and easy to look up."""
    source = request.resolved
    files, read_bytes, where = source.listing.files, 0, source.source.entry.where
    if where:
        check_filter(where, source.catalog(source.listing, source.load_memo()))
    filters = list(request.own_filters().values())
    for file in files[:: -(-len(files) // _MOST_FILES) or 1]:
        with read_segments(file, source.reading, compile_filter(where).fields if where else ()) as segments:
            segment = next(segments, None)
            if segment is None:
                continue
            data, filtered = matching_lines(segment, where) if where else (segment.load(), 0)
            chunk = encode_segment(data, source.recipe, cross_check=False)
        covered, counts = judge(filters, chunk.index, data, source.recipe)
        yield file, _without(chunk, covered, +Counter(counts | {"filtered": filtered}))
        read_bytes += len(data) if isinstance(data, bytes) else data.ids.nbytes
        if read_bytes >= _ENOUGH_BYTES:
            return


def _without(chunk: Chunk, covered: NDArray[np.bool_], reasons: Counter[str]) -> Chunk:
    index, kept = chunk.index, list(itertools.compress(_documents(chunk), ~covered))
    tally = msgspec.structs.replace(index.tally, dropped=dict(Counter(index.tally.dropped) + reasons))
    documents, masks = [one.ids.tobytes() for one in kept], [one.mask.tobytes() for one in kept if one.mask is not None]
    lines, ids = index.lines[~covered].tolist(), index.text_hashes[~covered]
    return build_chunk(documents, masks, index.dtype, index.engine, tally, lines, ids)


def _documents(chunk: Chunk) -> Iterator[Document]:
    lengths, ids, mask = chunk.index.lengths, chunk.ids, chunk.mask
    for end, length in zip(np.cumsum(lengths).tolist(), lengths.tolist(), strict=True):
        yield Document(ids[end - length : end], mask[end - length : end])


def _findings(chunks: list[tuple[InputFile, Chunk]]) -> list[SourceFinding]:
    found: dict[str, SourceFinding] = {}
    for file, chunk in chunks:
        for kind, finding in chunk.index.tally.findings.items():
            first = BadLine(legible(file.name), finding.line + 1, finding.detail)
            found.setdefault(kind, SourceFinding(kind, 0, first)).count += finding.count
    return [found[kind] for kind in sorted(found)]


def _bad_records(chunks: list[tuple[InputFile, Chunk]]) -> list[str]:
    bad = [(file, record) for file, chunk in chunks for record in chunk.index.tally.bad]
    return [f"bad record in {file.shown}, line {one.line + 1}: {one.reason}" for file, one in bad[:_SHOWN_BAD_RECORDS]]


def _bad_bytes(source: ResolvedSource, tallies: list[Tally]) -> list[str]:
    sizes = sum(one.bad_bytes for one in tallies), sum(one.size_bytes for one in tallies)
    problem = too_many_bad_bytes(*sizes, source.source.entry.max_bad_fraction)
    return [f"If the rest is alike, a run will fail. {problem}"] if problem else []


def _export_losses(spec: Spec, source: ResolvedSource, chunks: list[Chunk]) -> Iterator[str]:
    has_chat = any(chunk.index.tally.has_chat for chunk in chunks)
    for format, rule in cutting_rules(spec, spec.blend.outputs.exports, source, has_chat).items():
        cuts = Cuts()
        for chunk in chunks:
            cuts.add(chunk.index.lengths, chunk.mask, rule)
        yield from describe_cuts(format, rule, cuts)


def _refusal(source: ResolvedSource, records: int, documents: int, bad: int) -> str | None:
    if bad > (tolerance := source.source.entry.max_bad_fraction) * records:
        return (
            f"{counted(bad, 'bad record')} in the {records:,} read is over the tolerance of {tolerance:g}. If the rest "
            "is alike, a run will fail. Check the source's fields, mend the records, or raise `max_bad_fraction`."
        )
    if not documents and not source.source.entry.where:  # its matches may lie further on
        return f"No document came of the {counted(records, 'record')} read. Check the source's fields and roles."
    return None
