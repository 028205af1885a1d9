"""A source's size in tokens, estimated from a thin sample. It depends on the input alone, and stores no chunk."""

import itertools
import sys
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import msgspec
import numpy as np

from tokenblend.documents.bad_bytes import weigh_lines
from tokenblend.documents.encode import encode_segment
from tokenblend.documents.where import compile_filter
from tokenblend.selection.catalog import Catalog
from tokenblend.selection.fetch import Wanted, by_strand
from tokenblend.selection.filter_check import check_filter
from tokenblend.selection.marks import matching_lines
from tokenblend.sources.files import naming_file
from tokenblend.sources.opening import open_input
from tokenblend.sources.readers.detect import probe, reader_for
from tokenblend.sources.segments import CHUNK_BYTES, Layout, OpenFile, TokenRows, strands_of
from tokenblend.steps.source import ResolvedSource
from tokenblend.store import keys
from tokenblend.store.records import BadLine, read_record, write_record

_SAMPLE_CHUNKS = 32
_FILTERED_SAMPLES = 8
"""How many times more chunks a source with `where` is estimated from: its matches may lie together."""
_SAMPLE_FILES = 512
_TOKENIZED_BYTES_PER_CHUNK = 96 << 10
_STREAM_DEPTH = 8
_MOST_BAD_LISTED = 3
_WEIGHTY_SEGMENTS = 4
"""A stream that has this many of the sample's chunks would skew it, if its head differed from its rest."""


class Sampled(msgspec.Struct):
    """What became of the records that an estimate looked at."""

    records: int
    kept: int
    dropped: dict[str, int]
    bad: list[BadLine]
    """The first few."""
    documents: int
    """Those of the whole source, scaled up by rows."""
    length_variation: float
    """The standard deviation of the documents' lengths, over their mean."""
    is_everywhere: bool
    """Whether every chunk of the source was read."""
    read_bytes: int = 0
    bad_bytes: int = 0
    """These two are of whole segments: a thinned one would miss the single line that a hole is."""


class Estimate(msgspec.Struct):
    tokens: int
    documents: int
    """Scaled up by bytes, which overcounts where lengths differ much. Caps from weights by size rest on it."""
    sampled: Sampled
    from_heads: bool = False
    """Whether it rests on the heads of a few files, which may not be like their rest."""

    def within(self, max_samples: int | None) -> int:
        """Count the tokens that `max_samples` leaves."""
        return self.tokens * min(max_samples or self.documents, self.documents) // max(self.documents, 1)


@dataclass
class _Sample:
    input_bytes: int = 0
    tokens: float = 0.0
    documents: float = 0.0
    from_head: bool = False
    documents_by_rows: float = 0.0
    lengths: list[int] = field(default_factory=list)
    dropped: Counter[str] = field(default_factory=Counter)
    bad: list[BadLine] = field(default_factory=list)
    read_bytes: int = 0
    bad_bytes: int = 0


def _memo_name(resolved: ResolvedSource) -> str:
    return keys.estimate_key(resolved.source.entry, resolved.reading_key, resolved.listing_key(), resolved.seed)


def estimate(resolved: ResolvedSource) -> Estimate:
    if known := read_record(resolved.store.memos("estimates"), _memo_name(resolved), Estimate):
        return known
    catalog = resolved.catalog(resolved.listing, resolved.load_memo())
    if where := resolved.source.entry.where:
        check_filter(where, catalog)
    places, sampled_chunks, times = [], 0.0, _FILTERED_SAMPLES if where else 1
    # Unlike a run, ignore what the memo knows of where strands end: the sample must not depend on the store.
    for place, strand in itertools.islice(catalog.in_sample_order(remembered_counts=False), times * _SAMPLE_FILES):
        places.append((place, strand))
        sampled_chunks += min(1.0, 4 * catalog.files[place.file].size_bytes / CHUNK_BYTES)
        if sampled_chunks >= times * _SAMPLE_CHUNKS:
            break
    with ThreadPoolExecutor(4) as pool:
        samples = list(pool.map(lambda wanted: _sample(resolved, catalog, wanted), by_strand(places)))
    scale = resolved.listing.size_bytes / max(sum(sample.input_bytes for sample in samples), 1)
    found = Estimate(
        round(scale * sum(sample.tokens for sample in samples)),
        round(scale * sum(sample.documents for sample in samples)),
        _sampled(samples, scale),
        any(sample.from_head for sample in samples),
    )
    write_record(resolved.store.memos("estimates"), _memo_name(resolved), found)
    return found


def _sampled(samples: list[_Sample], scale: float) -> Sampled:
    lengths = np.array([length for sample in samples for length in sample.lengths])
    dropped = sum((sample.dropped for sample in samples), Counter[str]())
    return Sampled(
        records=len(lengths) + dropped.total(),
        kept=len(lengths),
        dropped=dict(sorted(dropped.items())),
        bad=[line for sample in samples for line in sample.bad][:_MOST_BAD_LISTED],
        documents=round(scale * sum(sample.documents_by_rows for sample in samples)),
        length_variation=float(lengths.std() / lengths.mean()) if lengths.any() else 0.0,
        is_everywhere=scale <= 1,
        read_bytes=sum(sample.read_bytes for sample in samples),
        bad_bytes=sum(sample.bad_bytes for sample in samples),
    )


def _sample(resolved: ResolvedSource, catalog: Catalog, wanted: Wanted) -> _Sample:
    number, strand, segments = wanted
    file, sample, count = catalog.files[number], _Sample(), 0
    entry, known = resolved.source.entry, catalog.memo.layout(file)
    is_weighty = len(segments) >= _WEIGHTY_SEGMENTS and strand.expected_segments > 1
    depth = _STREAM_DEPTH if is_weighty and known and _is_quick_to_read(known) else 1
    row_filter = compile_filter(entry.where) if entry.where else None
    wanted_bytes = _TOKENIZED_BYTES_PER_CHUNK // depth // (_FILTERED_SAMPLES // 2 if row_filter else 1)
    with open_input(file) as stream:
        layout = known or probe(file, stream, resolved.reading)
        opened = OpenFile(
            file, stream, layout, resolved.reading, row_filter.fields if row_filter else (), catalog.footers
        )
        for one in [strand] if known else strands_of(file, opened.layout):
            for segment in itertools.islice(
                reader_for(opened.layout).segments(opened, one), depth * (segments[-1] + 1)
            ):
                with naming_file(file):
                    matching, filtered = matching_lines(segment, entry.where) if entry.where else (segment.load(), 0)
                    thin = _thinned(matching, wanted_bytes)
                    index = encode_segment(thin.data, resolved.recipe, cross_check=False).index
                lengths = index.lengths[index.lengths >= (entry.min_document_tokens or 0)]
                count += 1
                sample.input_bytes += segment.input_bytes
                sample.tokens += thin.byte_scale * int(lengths.sum())
                sample.documents += thin.byte_scale * len(lengths)
                sample.documents_by_rows += thin.row_scale * len(lengths)
                sample.lengths += lengths.tolist()
                sample.dropped += Counter(index.tally.dropped)
                sample.dropped += Counter(
                    filtered=round(filtered / thin.row_scale), too_short=len(index.lengths) - len(lengths)
                )
                after_byte = one.slot * CHUNK_BYTES if segment.first_line is None and one.slot else None
                whole = weigh_lines(matching) if isinstance(matching, bytes) else index.tally
                sample.read_bytes += max(whole.size_bytes, segment.input_bytes if filtered else 0)
                sample.bad_bytes += whole.bad_bytes
                bad = {one.line: one.reason for one in whole.bad if whole.bad_bytes}
                bad |= {thin.lines[one.line]: one.reason for one in index.tally.bad}
                sample.bad += [
                    BadLine(file.shown, (segment.first_line or 0) + line + 1, bad[line], after_byte)
                    for line in sorted(bad)[:_MOST_BAD_LISTED]
                ]
    reached_end = count < depth * (segments[-1] + 1) or count == strand.segments
    if reached_end and strand.slots * CHUNK_BYTES >= file.size_bytes:
        sample.input_bytes = file.size_bytes
    sample.from_head = is_weighty and not reached_end
    return sample


def _is_quick_to_read(layout: Layout) -> bool:
    return (layout.format, layout.encoding) == ("jsonl", "utf-8") and layout.compression in ("zstd", "gzip")


@dataclass(frozen=True)
class _Thinned:
    data: bytes | TokenRows
    lines: Sequence[int] = range(sys.maxsize)
    """The number that each of its lines has in the segment."""
    byte_scale: float = 1.0
    row_scale: float = 1.0
    """The factors by which the whole segment is larger."""


def _thinned(data: bytes | TokenRows, wanted_bytes: int) -> _Thinned:
    """Keep every n-th line."""
    if isinstance(data, TokenRows) or len(data) <= 2 * wanted_bytes:
        return _Thinned(data)
    lines = data.split(b"\n")
    filled = [number for number, line in enumerate(lines) if line.strip()]
    kept = filled[:: len(data) // wanted_bytes]
    thin = b"\n".join(lines[number] for number in kept) + b"\n"
    return _Thinned(thin, kept, len(data) / len(thin), len(filled) / len(kept) if kept else 1.0)


def held_out_tokens(resolved: ResolvedSource, whole: Estimate) -> int:
    """Estimate what validation takes of a source's own files."""
    if not (rule := resolved.source.entry.validation) or resolved.valid_listing:
        return 0
    return int(rule.tokens or whole.tokens * (rule.fraction or (rule.documents or 0) / max(whole.sampled.documents, 1)))
