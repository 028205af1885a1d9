"""`inspect BLEND`: shows what a blend would make of each source's first records. Only scores make it store chunks."""

import dataclasses
import itertools
import logging
import math
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenblend.documents.encode import encode_segment
from tokenblend.documents.findings import refusal, too_many_bad_bytes
from tokenblend.errors import explain, explaining
from tokenblend.export.row_cuts import cutting_rules, describe_cuts
from tokenblend.export.rows import Cuts
from tokenblend.fs.folder import Folder
from tokenblend.limits import LIMITS
from tokenblend.report.decoding import Decode, Decoded, decode_document, load_decoder
from tokenblend.run.context import Context, make_context
from tokenblend.selection.accounting import describe_findings
from tokenblend.selection.blend import ResolvedBlend
from tokenblend.selection.choosing import SourceRequest
from tokenblend.selection.filter_check import check_filter
from tokenblend.selection.filters.table import judge, keys_that_dropped
from tokenblend.selection.filters.where import fields_read_by, matching_lines
from tokenblend.selection.score_survey import quick_survey, unread_scorers
from tokenblend.selection.source import ResolvedSource
from tokenblend.sources.files import InputFile
from tokenblend.sources.read_loop import read_segments
from tokenblend.spec.checked import Spec
from tokenblend.spec.loading import SHIPPED_BLENDS, BlendInput, load_spec
from tokenblend.steps.resolve import Resolve
from tokenblend.store.chunks import Chunk, Tally
from tokenblend.store.columns import LOSS_MASK, Documents
from tokenblend.store.layout import MANIFEST
from tokenblend.store.prefixes import Document
from tokenblend.store.read_only import ReadOnlyStore
from tokenblend.store.records import BadLine, Distribution, SourceFinding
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
    scores: list[Distribution] = field(default_factory=list)
    """Of the first documents in sample order. The other fields are as if no filter read a score."""
    warnings: list[str] = field(default_factory=list)
    error: str | None = None


@dataclass(frozen=True)
class _Head:
    """The first chunk of a file, and what the filters make of it."""

    file: InputFile
    chunk: Chunk
    is_kept: NDArray[np.bool_]
    dropped: Counter[str]

    @property
    def tally(self) -> Tally:
        return self.chunk.index.tally

    @property
    def kept(self) -> Documents:
        return self.chunk.documents.where(self.is_kept)

    def kept_documents(self) -> Iterator[Document]:
        kept = self.kept
        mask = kept.values(LOSS_MASK)
        for start, end in itertools.pairwise(kept.bounds.tolist()):
            yield Document(kept.ids[start:end], mask[start:end])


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
    spec = load_spec(blend, overrides).on_this_machine()
    # Under a budget, weights by size would have every source's size estimated, which a preview does not need.
    spec = dataclasses.replace(spec, blend=spec.blend.model_copy(update={spec.blend.unit.key: None}))
    context = make_context(spec, only)
    with explaining(), context.opened_to_look() as context:
        resolved = Resolve(context).run()
        decode = load_decoder(Folder(resolved.pinned.folder) / SAVED)
        return [
            _with_scores(context, resolved, _preview(spec, resolved, name, samples, decode)) for name in context.wanted
        ]


def _with_scores(context: Context, resolved: ResolvedBlend, found: SourcePreview) -> SourcePreview:
    if found.error:
        return found
    request = SourceRequest(resolved.source(found.name), resolved.rules, None)
    has_scores = request.score_filters or unread_scorers(context.spec, resolved.rules.scorers)
    if request.resolved.recipe.shard_format or not has_scores:
        return found
    if isinstance(context.store, ReadOnlyStore):
        found.warnings.append("Its scores are not shown, since the store cannot be written. Name another with --store.")
        return found
    logging.getLogger("tokenblend").warning("Scoring %d documents of %s.", LIMITS.previewed_scores, found.name)
    try:
        found.scores = quick_survey(context, request).distributions
    except Exception as error:
        if request.score_filters:
            found.error = str(explain(error))
        else:  # a run would not score it
            found.warnings.append(f"Its scores are not shown: {explain(error)}")
    return found


def _preview(spec: Spec, resolved: ResolvedBlend, name: str, samples: int, decode: Decode) -> SourcePreview:
    try:
        source = resolved.source(name)
        heads = list(_heads(SourceRequest(source, resolved.rules, None)))
    except Exception as error:
        return SourcePreview(name, error=str(explain(error)))
    documents = sum(len(head.kept.lengths) for head in heads)
    dropped = sum((head.dropped for head in heads), Counter[str]())
    records, findings = documents + dropped.total(), _findings(heads)
    shown = itertools.islice((document for head in heads for document in head.kept_documents()), samples)
    problem = refusal(findings, records, dropped, source.source.entry)
    return SourcePreview(
        name,
        records,
        documents,
        tokens=sum(int(head.kept.lengths.sum()) for head in heads),
        trainable_tokens=sum(int(np.count_nonzero(head.kept.values(LOSS_MASK))) for head in heads),
        dropped=dict(sorted(dropped.items())),
        truncated=sum(head.tally.truncated for head in heads),
        repaired=sum(head.tally.repaired for head in heads),
        samples=[decode_document(document, decode, _SHOWN_TOKENS, source.recipe.kind) for document in shown],
        warnings=[
            *source.listing.warnings,
            *describe_findings(findings, records),
            *_bad_records(source, heads),
            *_export_losses(spec, source, heads),
        ],
        error=problem or _refusal(source, records, documents, dropped),
    )


def _heads(request: SourceRequest) -> Iterator[_Head]:
    """Tokenize the first segment of a few files. At a file's start, line numbers are known and easy to look up."""
    source = request.resolved
    files, read_bytes, where = source.listing.files, 0, source.source.entry.where
    if where:
        check_filter(where, source.catalog(source.listing, source.load_memo()))
    filters = list(request.own_filters().values())
    for file in files[:: max(1, math.ceil(len(files) / _MOST_FILES))]:
        with read_segments(file, source.reading, fields_read_by(where)) as segments:
            segment = next(segments, None)
            if segment is None:
                continue
            data, unmatched = matching_lines(segment, where)
            chunk = encode_segment(data, source.recipe, cross_check=False)
        is_dropped, counts = judge(filters, chunk.index, data, source.recipe)
        dropped = Counter(chunk.index.tally.dropped) + Counter(counts) + Counter(filtered=unmatched)
        yield _Head(file, chunk, ~is_dropped, dropped)
        read_bytes += len(data) if isinstance(data, bytes) else data.ids.nbytes
        if read_bytes >= _ENOUGH_BYTES:
            return


def _findings(heads: list[_Head]) -> list[SourceFinding]:
    found: dict[str, SourceFinding] = {}
    for head in heads:
        for kind, finding in head.tally.findings.items():
            first = BadLine(legible(head.file.name), finding.line + 1, finding.detail)
            found.setdefault(kind, SourceFinding(kind, 0, first)).count += finding.count
    return [found[kind] for kind in sorted(found)]


def _bad_records(source: ResolvedSource, heads: list[_Head]) -> Iterator[str]:
    bad = [(head.file, record) for head in heads for record in head.tally.bad]
    for file, record in bad[:_SHOWN_BAD_RECORDS]:
        yield f"bad record in {file.shown}, line {record.line + 1}: {record.reason}"
    bad_bytes, read_bytes = sum(head.tally.bad_bytes for head in heads), sum(head.tally.size_bytes for head in heads)
    if problem := too_many_bad_bytes(bad_bytes, read_bytes, source.source.entry.max_bad_fraction):
        yield f"If the rest is alike, a run will fail. {problem}"


def _export_losses(spec: Spec, source: ResolvedSource, heads: list[_Head]) -> Iterator[str]:
    has_chat = any(head.tally.has_chat for head in heads)
    for format, rule in cutting_rules(spec, spec.blend.outputs.exports, source, has_chat).items():
        cuts = Cuts()
        for head in heads:
            kept = head.kept
            cuts.add(kept.lengths, kept.values(LOSS_MASK), rule)
        yield from describe_cuts(format, rule, cuts)


def _refusal(source: ResolvedSource, records: int, documents: int, dropped: Counter[str]) -> str | None:
    tolerance, bad = source.source.entry.max_bad_fraction, dropped["bad"]
    if bad > tolerance * records:
        return (
            f"{counted(bad, 'bad record')} in the {records:,} read is over the tolerance of {tolerance:g}. If the rest "
            "is alike, a run will fail. Check the source's fields, mend the records, or raise `max_bad_fraction`."
        )
    if not documents and not keys_that_dropped(dropped):  # what a filter keeps may lie further on
        return f"No document came of the {counted(records, 'record')} read. Check the source's fields and roles."
    return None
