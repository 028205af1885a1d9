"""Shuffles each source in bounded memory, and mixes the sources so that every stretch has the blend's mix."""

import io
import itertools
import math
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenblend.arrays import Fragments, Integers, bounds_of
from tokenblend.export.batches import SourceTokens, gather, gather_column
from tokenblend.export.rows import fragments_of, kept_lengths
from tokenblend.hashing import scramble, seed_of
from tokenblend.limits import LIMITS
from tokenblend.store.columns import COLUMNS, LOSS_MASK
from tokenblend.store.prefixes import LENGTHS_OFFSET_BYTES

_BLOCK_TOKENS = 32 << 10
_BLOCK_DOCUMENTS = 256
SHORTER, PLAIN, LONGER = 1, 2, 4
ANY_KIND = SHORTER | PLAIN | LONGER
Table = NDArray[np.void]
"""An array with named fields."""
BLOCK = np.dtype(
    [
        ("part", "<u4"),
        ("first", "<u4"),  # the first document's number within the part
        ("offset_tokens", "<i8"),
        ("documents", "<u2"),
        ("tokens", "<u4"),  # those that the format's rows keep
        ("kinds", "u1"),  # the union of its documents' kinds; see `Stream.kinds`
    ]
)
_WINDOW_BLOCKS = 1024
"""Shared among the sources."""
_LEAST_WINDOW_BLOCKS = 16
# These bound what a worker holds at once. They have no effect on the order.
_SPAN_DOCUMENTS = 1 << 19
_SPAN_WINDOWS = 1 << 10
_FRAGMENT = np.dtype(
    [(name, "<i8") for name in ("source", "part", "number", "offset_tokens", "start", "length", "cut_off", "kinds")]
)
"""`start` is within the document. A dropped document has length 0. Its first fragment counts what it has `cut_off`."""


def blocks_of(
    part: int, first: int, bounds: Integers, previous_start: int, kept: Integers, kinds: NDArray[np.uint8]
) -> tuple[Table, bool]:
    """Group the documents from `first` on, and tell whether the first block goes on with the one before them.

    `bounds` are their offsets and the last one's end. `previous_start` is the offset of the document before.
    """
    is_new = np.diff(bounds[:-1] // _BLOCK_TOKENS, prepend=previous_start // _BLOCK_TOKENS) > 0
    is_new[-first % _BLOCK_DOCUMENTS :: _BLOCK_DOCUMENTS] = True
    firsts = np.append(0, np.flatnonzero(is_new[1:]) + 1)
    blocks = np.empty(len(firsts), BLOCK)
    blocks["part"], blocks["first"], blocks["offset_tokens"] = part, first + firsts, bounds[firsts]
    blocks["documents"] = np.diff(firsts, append=len(is_new))
    blocks["tokens"] = np.add.reduceat(kept, firsts)
    blocks["kinds"] = np.bitwise_or.reduceat(kinds, firsts)
    return blocks, not is_new[0]


class Spilled(NamedTuple):
    """An array that is kept in a temporary file. A trillion tokens have over 30 million blocks."""

    file: IO[bytes]
    offset_bytes: int
    dtype: np.dtype
    length: int

    @classmethod
    def of(cls, file: IO[bytes], dtype: np.dtype, arrays: Iterable[NDArray[Any]]) -> "Spilled":
        offset_bytes = file.seek(0, io.SEEK_END)
        size_bytes = sum(file.write(array.tobytes()) for array in arrays)
        return cls(file, offset_bytes, dtype, size_bytes // dtype.itemsize)

    def read(self, start: int, stop: int) -> NDArray[Any]:
        self.file.seek(self.offset_bytes + start * self.dtype.itemsize)
        return np.frombuffer(self.file.read((min(stop, self.length) - start) * self.dtype.itemsize), self.dtype)


def whole_blocks(groups: Iterable[tuple[Table, bool]]) -> Iterator[Table]:
    """Join the blocks that `blocks_of` gave in two halves."""
    last = np.empty(0, BLOCK)
    for blocks, goes_on in groups:
        if goes_on:
            last["documents"] += blocks["documents"][0]
            last["tokens"] += blocks["tokens"][0]
            last["kinds"] |= blocks["kinds"][0]
        blocks = np.concatenate([last, blocks[int(goes_on) :]])
        yield blocks[:-1]
        last = blocks[-1:]
    yield last


def shuffled(blocks: Spilled, seed: int, held: int, scratch: IO[bytes]) -> Iterator[Table]:
    """Yield the blocks in the order of their keys from `scramble`, about `held` at a time.

    More than that are sorted in runs on disk. The keys are uniform, so equal ranges of them have about equally many.
    """
    if blocks.length <= held:
        yield blocks.read(0, blocks.length).take(np.argsort(scramble(seed, blocks.length)))
        return
    count = -(-blocks.length // held)
    limits = np.arange(count, dtype=np.uint64) * np.uint64(2**64 // count)

    def sorted_run(start: int) -> tuple[Spilled, Spilled, Integers]:
        run = blocks.read(start, start + LIMITS.blocks_sorted_at_once)
        order = np.argsort(keys := scramble(seed, len(run), start))
        keys = keys[order]
        bounds = np.append(np.searchsorted(keys, limits), len(keys))
        return Spilled.of(scratch, BLOCK, [run.take(order)]), Spilled.of(scratch, keys.dtype, [keys]), bounds

    def merged(number: int) -> Table:
        keys = np.concatenate([run_keys.read(*bounds[number : number + 2]) for _, run_keys, bounds in runs])
        rows = np.concatenate([run.read(*bounds[number : number + 2]) for run, _, bounds in runs])
        return rows.take(np.argsort(keys))

    runs = [sorted_run(start) for start in range(0, blocks.length, LIMITS.blocks_sorted_at_once)]
    yield from map(merged, range(count))


class _Window(NamedTuple):
    seed: int
    start_tokens: int
    end_tokens: int
    """These two count what its source has supplied."""
    blocks: bytes


class Span(NamedTuple):
    start_time: float
    end_time: float
    windows: list[list[_Window]]
    """By source."""


def spans(sources: Sequence[SourceTokens], blocks: Sequence[Spilled], seed: int) -> Iterator[Span]:
    """Cut the stream into spans of time, each small enough for a worker's memory."""
    total = sum(source.drawn_tokens for source in sources)
    sizes = [max(_LEAST_WINDOW_BLOCKS, _WINDOW_BLOCKS * source.drawn_tokens // total) for source in sources]
    count = _span_count(sources, [-(-one.length // size) for one, size in zip(blocks, sizes, strict=True)])
    with tempfile.TemporaryFile(prefix="tokenblend-") as scratch:
        waiting = [_windows(*one, seed, scratch) for one in zip(sources, blocks, sizes, strict=True)]
        windows = [[next(one)] for one in waiting]
        for number in range(count):
            end_time = (number + 1) / count if number + 1 < count else math.inf  # a last document may end past 1
            for source, own, rest in zip(sources, windows, waiting, strict=True):
                while own[-1].end_tokens / source.drawn_tokens < end_time and (window := next(rest, None)):
                    own.append(window)
            yield Span(number / count, end_time, windows)
            windows = [own[-1:] for own in windows]


def _span_count(sources: Sequence[SourceTokens], windows_per_pass: Sequence[int]) -> int:
    passes = np.array([source.drawn_tokens / max(source.tokens, 1) for source in sources])
    parts = [part for source in sources for part in source.parts]
    columns = {name for part in parts for name in part.columns}
    token_bytes = np.dtype(parts[0].dtype).itemsize + sum(COLUMNS[name].token_bytes for name in columns)
    size_bytes = token_bytes * sum(source.drawn_tokens for source in sources)
    documents = passes @ [sum(part.documents for part in source.parts) for source in sources]
    documents += sum(source.drawn_tokens // source.rows.length for source in sources if source.rows)
    windows = passes @ windows_per_pass
    return math.ceil(max(size_bytes / LIMITS.span_bytes, documents / _SPAN_DOCUMENTS, windows / _SPAN_WINDOWS))


def _windows(source: SourceTokens, blocks: Spilled, size: int, seed: int, scratch: IO[bytes]) -> Iterator[_Window]:
    drawn = 0
    for epoch in itertools.count():
        order = shuffled(blocks, seed_of(seed, source.identity, epoch), LIMITS.held_windows * size, scratch)
        for number, own in enumerate(_in_groups(order, size)):
            start, drawn = drawn, drawn + int(own["tokens"].sum())
            yield _Window(seed_of(seed, source.identity, epoch, number * size), start, drawn, own.tobytes())
            if drawn >= source.drawn_tokens:
                return
        if not drawn:  # the rows keep nothing of a validation set
            return


def _in_groups(tables: Iterable[Table], size: int) -> Iterator[Table]:
    rest = np.empty(0, BLOCK)
    for table in tables:
        whole, rest = np.split(np.concatenate([rest, table]), [(len(rest) + len(table)) // size * size])
        yield from whole.reshape(-1, size)
    if len(rest):
        yield rest


def documents_in(span: Span, sources: Sequence[SourceTokens]) -> Table:
    """List a span's fragments in the stream's order. It reads lengths, the masks of what is cut, and no tokens."""
    tables, times = zip(*(_timed(span, number, source) for number, source in enumerate(sources)), strict=True)
    return np.concatenate(tables).take(np.argsort(np.concatenate(times), kind="stable"))


def _timed(span: Span, source_number: int, source: SourceTokens) -> tuple[Table, np.ndarray]:
    windows = span.windows[source_number]
    blocks = np.frombuffer(b"".join(window.blocks for window in windows), BLOCK)
    parts, firsts, counts = (blocks[name].astype(np.int64) for name in ("part", "first", "documents"))
    indexes = [f"{part.prefix}.idx" for part in source.parts]
    lengths = gather(indexes, "<i4", parts, firsts, counts, LENGTHS_OFFSET_BYTES)
    bounds, block_starts = bounds_of(lengths), bounds_of(counts)
    window_starts = block_starts[bounds_of(np.array([len(one.blocks) // BLOCK.itemsize for one in windows]))].tolist()
    order = np.concatenate(
        [
            start + np.argsort(scramble(window.seed, stop - start))
            for window, (start, stop) in zip(windows, itertools.pairwise(window_starts), strict=True)
        ]
    )
    blocks_of = np.repeat(np.arange(len(blocks)), counts)[order]
    offsets = blocks["offset_tokens"][blocks_of] + bounds[order] - bounds[block_starts[blocks_of]]
    lengths = lengths[order]
    kept, fragments = _in_rows(source, parts[blocks_of], offsets, lengths)
    drawn = windows[0].start_tokens + bounds_of(fragments.lengths)[:-1]
    is_clipped = drawn + fragments.lengths - source.drawn_tokens > (source.most_overshoot or math.inf)
    fragments = fragments._replace(
        lengths=np.where(is_clipped, np.maximum(source.drawn_tokens - drawn, 2), fragments.lengths)
    )
    times = (drawn + fragments.lengths / 2) / source.drawn_tokens
    is_drawn = drawn + (fragments.lengths > 0) <= source.drawn_tokens
    is_own = is_drawn & (span.start_time <= times) & (times < span.end_time)
    own, starts = fragments.documents[is_own], fragments.starts[is_own]
    block = blocks_of[own]
    before = bounds_of(np.array([part.documents for part in source.parts]))
    table = np.empty(len(own), _FRAGMENT)
    table["source"], table["part"], table["kinds"] = source_number, parts[block], blocks["kinds"][block]
    table["number"] = before[parts[block]] + firsts[block] + order[own] - block_starts[block]
    table["offset_tokens"], table["start"], table["length"] = offsets[own] + starts, starts, fragments.lengths[is_own]
    table["cut_off"] = (lengths - kept)[own] * (starts == 0)
    table["kinds"][is_clipped[is_own]] = ANY_KIND
    return table, times[is_own]


def _in_rows(source: SourceTokens, parts: Integers, offsets: Integers, lengths: Integers) -> tuple[Integers, Fragments]:
    """Give what the format keeps of each document, and in which fragments."""
    if source.rows is None:
        return lengths, Fragments(np.arange(len(lengths)), np.zeros_like(lengths), lengths)

    def read_masks(documents: Integers, starts: Integers, counts: Integers) -> NDArray[np.integer]:
        return gather_column(LOSS_MASK, source.parts, parts[documents], offsets[documents] + starts, counts)

    kept = kept_lengths(lengths, source.rows, read_masks if LOSS_MASK.name in source.parts[0].columns else None)
    return kept, fragments_of(kept, source.rows)
