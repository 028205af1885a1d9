"""A source's size in tokens, estimated from a thin sample. It depends on the input alone, and stores no chunk.

Points are spread over the source's bytes. The range at each is read through, and a few of its records from start to
end are tokenized. The mean of their tokens per byte, times the source's bytes, is the estimate.
"""

import functools
import itertools
import math
import statistics
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import msgspec
import numpy as np
from numpy.typing import NDArray

from tokenblend.documents.encode import encode_segment
from tokenblend.documents.records import weigh_lines
from tokenblend.fs.leases import made_once
from tokenblend.hashing import key_of, seed_of
from tokenblend.limits import LIMITS
from tokenblend.selection.catalog import Catalog
from tokenblend.selection.filter_check import check_filter
from tokenblend.selection.filters.table import filters_of, judge
from tokenblend.selection.filters.where import fields_read_by, matching_lines
from tokenblend.selection.looks import Look, every_look, looks_at, opened_range, share_of, spread_points
from tokenblend.selection.source import ResolvedSource
from tokenblend.sources.files import InputFile
from tokenblend.sources.segments import ReadRange, Segment, TokenRows
from tokenblend.spec.values import Unit
from tokenblend.store.columns import LOSS_MASK
from tokenblend.store.memos import Memo
from tokenblend.store.records import BadLine

_VERSION = 1

_POINTS = {16: 256, 32: 8, 64: 8, 128: 8, 256: 0}
"""The numbers of points to try. Each is enough once the error is small, and so many chunks' bytes have been read."""

_MOST_ERROR = 0.03

_WHOLE_CHUNKS, _WHOLE_FILTERED_CHUNKS = 32, 256
"""A source of up to so many chunks is looked at everywhere. The matches of a `where` may lie together."""

_SEGMENTS, _LEAST_SEGMENTS = 64, 8

_MOST_BAD_LISTED = 3

_THREADS = 4


class Sampled(msgspec.Struct):
    """What became of the records that an estimate looked at."""

    records: int
    kept: int
    dropped: dict[str, int]
    bad: list[BadLine]
    """The first few."""
    documents: int
    """Those of the whole source."""
    length_variation: float
    """The standard deviation of the documents' lengths, over their mean."""
    is_everywhere: bool
    """Whether every chunk of the source was looked at."""
    read_bytes: int
    bad_bytes: int
    """These two are of whole segments: a thinned one would miss the single line that a hole is."""
    has_chat: bool
    packed_lengths: bytes
    packed_mask: bytes
    """For conversations and pairs: the kept documents' lengths as `<u4`, and their loss masks as bits, end to end."""


class Estimate(msgspec.Struct):
    tokens: int
    sampled: Sampled
    range_chunks: float
    """The mean chunks of a read range that is no stream, such as a row group."""

    def scaled(self, share: float) -> "Estimate":
        """Allow for the filters that read scores, which an estimate does not ask."""
        sampled = msgspec.structs.replace(self.sampled, documents=math.ceil(share * self.sampled.documents))
        return Estimate(math.ceil(share * self.tokens), sampled, self.range_chunks)

    def within(self, max_samples: int | None) -> int:
        """Count the tokens that `max_samples` leaves."""
        documents = max(self.sampled.documents, 1)
        return self.tokens * (documents if max_samples is None else min(max_samples, documents)) // documents

    def in_unit(self, tokens: int, unit: Unit) -> int:
        """Give the size of so many of its tokens."""
        return unit.of(tokens, round(tokens * self.sampled.documents / max(self.tokens, 1)))


@dataclass(frozen=True)
class _SegmentSample:
    tokens: float
    documents: float
    """These two are scaled up to the whole segment."""
    lengths: NDArray[np.integer]
    mask: NDArray[np.uint8]
    has_chat: bool
    dropped: Counter[str]
    bad: list[BadLine]
    read_bytes: int
    bad_bytes: int


@dataclass(frozen=True)
class _RangeSample:
    samples: list[_SegmentSample]
    segments: int
    input_bytes: int
    """These two are of all that was read, for which the samples stand."""
    read_range: ReadRange

    @property
    def totals(self) -> NDArray[np.float64]:
        """Estimate its tokens and its documents."""
        sums = [sum(sample.tokens for sample in self.samples), sum(sample.documents for sample in self.samples)]
        return np.array(sums) * self.segments / max(len(self.samples), 1)


_SampleRanges = Callable[[Iterable[Look]], Iterable[_RangeSample]]


def _memo(resolved: ResolvedSource) -> Memo[Estimate]:
    filters = [filter.key() for filter in filters_of(resolved.source.entry).values()]
    key = key_of(_VERSION, resolved.reading_key, resolved.listing_key(), resolved.seed, resolved.sampling, filters)
    return resolved.store.memo("estimates", key, Estimate)


def estimate(resolved: ResolvedSource) -> Estimate:
    return _memo(resolved).read_or_make(lambda: _estimate(resolved))


def estimate_once(resolved: ResolvedSource) -> Estimate:
    """Estimate in just one of many processes that start together."""
    memo, make = _memo(resolved), functools.partial(estimate, resolved)
    waiting = f"Waiting for another process to estimate the size of {resolved.source.name}."
    return memo.read() or made_once(resolved.store.leases, f"estimate-{memo.key}", memo.read, make, waiting)


def _estimate(resolved: ResolvedSource) -> Estimate:
    catalog, where = resolved.catalog(resolved.listing, resolved.load_memo()), resolved.source.entry.where
    if where:
        check_filter(where, catalog)
    everything = every_look(catalog, _WHOLE_FILTERED_CHUNKS if where else _WHOLE_CHUNKS)
    sample_range = functools.partial(_sample_range, resolved, catalog, catalog.heads_only and not everything)
    with ThreadPoolExecutor(_THREADS) as pool:
        if everything:
            read_ranges = list(
                pool.map(sample_range, sorted(everything, key=lambda look: (look.file, look.read_range.start)))
            )
            totals = sum((read_range.totals for read_range in read_ranges), np.zeros(2))
        else:
            read_ranges, totals = _sample_at_points(catalog, functools.partial(pool.map, sample_range))
    is_everywhere = bool(everything) and all(
        len(read_range.samples) == read_range.segments for read_range in read_ranges
    )
    samples = [sample for read_range in read_ranges for sample in read_range.samples]
    range_chunks = statistics.fmean(
        [read.read_range.segments for read in read_ranges if read.read_range.segments] or [1]
    )
    return Estimate(round(totals[0]), _sampled(resolved, samples, round(totals[1]), is_everywhere), range_chunks)


def _sample_at_points(catalog: Catalog, sample: _SampleRanges) -> tuple[list[_RangeSample], NDArray[np.float64]]:
    """Look at more points until they agree. Gives the read ranges read, and the source's tokens and documents."""
    read_ranges: dict[Look, _RangeSample] = {}
    for count, enough_chunks in _POINTS.items():
        looks = list(looks_at(catalog, np.sort(spread_points(catalog.seed, count))))
        new = [look for look in dict.fromkeys(looks) if look not in read_ranges]
        read_ranges.update(zip(new, sample(new), strict=True))
        per_byte = np.array([read_ranges[look].totals / max(read_ranges[look].input_bytes, 1) for look in looks])
        # Each stretch has a point, so only the differences between neighbours are left to chance.
        error = math.sqrt(np.mean(np.diff(per_byte[:, 0]) ** 2) / 2 / count)
        read_bytes = sum(read_range.input_bytes for read_range in read_ranges.values())
        if error < _MOST_ERROR * per_byte[:, 0].mean() and read_bytes >= enough_chunks * LIMITS.chunk_bytes:
            break
    return list(read_ranges.values()), per_byte.mean(axis=0) * catalog.size_bytes


def _sample_range(resolved: ResolvedSource, catalog: Catalog, head_only: bool, look: Look) -> _RangeSample:
    """Sample evenly spaced segments. Their number is unknown, so the spacing doubles whenever there are too many."""
    file, where, share = catalog.files[look.file], resolved.source.entry.where, share_of(catalog, look)
    wanted = max(_LEAST_SEGMENTS, round(_SEGMENTS * share))
    range_bytes = max(LIMITS.least_estimate_bytes, LIMITS.estimate_bytes * share)
    segment_bytes = round(range_bytes / min(wanted, look.read_range.expected_segments))
    samples: dict[int, _SegmentSample] = {}
    phase, spacing, count, input_bytes = seed_of(catalog.seed, file.name, look.read_range.start), 1, 0, 0
    limit = wanted // 2 if head_only else None
    with opened_range(catalog, look, fields_read_by(where)) as segments:
        for segment in itertools.islice(segments, limit):
            if (phase + count) % spacing == 0:
                samples[phase + count] = _sample_segment(resolved, file, look.read_range.start, segment, segment_bytes)
            if len(samples) > 2 * wanted:
                spacing *= 2
                samples = {number: sample for number, sample in samples.items() if number % spacing == 0}
            count, input_bytes = count + 1, input_bytes + segment.input_bytes
    is_whole_file = count != limit and look.read_range.size * LIMITS.chunk_bytes >= file.size_bytes
    return _RangeSample(
        list(samples.values()), count, file.size_bytes if is_whole_file else input_bytes, look.read_range
    )


def _sample_segment(
    resolved: ResolvedSource, file: InputFile, range_start: int, segment: Segment, wanted_bytes: int
) -> _SegmentSample:
    entry = resolved.source.entry
    matching, filtered = matching_lines(segment, entry.where)
    thin = _thinned(matching, wanted_bytes)
    chunk = encode_segment(thin.data, resolved.recipe, cross_check=False)
    index = chunk.index
    whole = weigh_lines(matching) if isinstance(matching, bytes) else index.tally
    filters = [filter.prepared(resolved.store) for filter in filters_of(entry).values()]
    is_dropped, reasons_dropped = judge(filters, index, thin.data, resolved.recipe)
    is_kept = ~is_dropped
    lengths = index.lengths[is_kept]
    left_out = Counter(reasons_dropped) + Counter(filtered=round(filtered / thin.row_scale))
    reasons = {record.line: record.reason for record in whole.bad if whole.bad_bytes}
    reasons |= {thin.lines[record.line]: record.reason for record in index.tally.bad}
    after_byte = range_start * LIMITS.chunk_bytes if segment.first_line is None and range_start else None
    return _SegmentSample(
        tokens=thin.byte_scale * int(lengths.sum()),
        documents=thin.row_scale * len(lengths),
        lengths=lengths,
        mask=chunk.documents.values(LOSS_MASK)[np.repeat(is_kept, index.lengths)],
        has_chat=index.tally.has_chat,
        dropped=Counter(index.tally.dropped) + left_out,
        bad=[
            BadLine(file.shown, (segment.first_line or 0) + line + 1, reasons[line], after_byte)
            for line in sorted(reasons)[:_MOST_BAD_LISTED]
        ],
        read_bytes=max(whole.size_bytes, segment.input_bytes if filtered else 0),
        bad_bytes=whole.bad_bytes,
    )


def _sampled(resolved: ResolvedSource, samples: list[_SegmentSample], documents: int, is_everywhere: bool) -> Sampled:
    lengths = np.concatenate([np.empty(0, np.int64), *(sample.lengths for sample in samples)])
    dropped = sum((sample.dropped for sample in samples), Counter[str]())
    has_chat = any(sample.has_chat for sample in samples)
    has_turns = bool(samples) and resolved.recipe.has_turns(has_chat)
    return Sampled(
        records=len(lengths) + dropped.total(),
        kept=len(lengths),
        dropped=dict(sorted(dropped.items())),
        bad=[line for sample in samples for line in sample.bad][:_MOST_BAD_LISTED],
        documents=documents,
        length_variation=float(lengths.std() / lengths.mean()) if lengths.any() else 0.0,
        is_everywhere=is_everywhere,
        read_bytes=sum(sample.read_bytes for sample in samples),
        bad_bytes=sum(sample.bad_bytes for sample in samples),
        has_chat=has_chat,
        packed_lengths=lengths.astype("<u4").tobytes() if has_turns else b"",
        packed_mask=np.packbits(np.concatenate([sample.mask for sample in samples])).tobytes() if has_turns else b"",
    )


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
    rule = resolved.source.entry.validation
    if not rule or resolved.valid_listing:
        return 0
    if rule.tokens:
        return int(rule.tokens)
    share = rule.fraction or (rule.documents or 0) / max(whole.sampled.documents, 1)
    return int(whole.tokens * share)
