"""Shuffles one source in bounded memory.

Neighbouring documents form a block. The blocks are shuffled, and then the documents within each window of blocks.
"""

import io
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenblend.arrays import Fragments, Integers, Table, bounds_of
from tokenblend.export.batches import SourceTokens, gather, gather_column
from tokenblend.export.rows import fragments_of, kept_lengths
from tokenblend.hashing import scramble, seed_of
from tokenblend.limits import LIMITS
from tokenblend.store.columns import LOSS_MASK
from tokenblend.store.prefixes import LENGTHS_OFFSET_BYTES

_BLOCK_TOKENS = 32 << 10
_BLOCK_DOCUMENTS = 256
SHORTER, PLAIN, LONGER = 1, 2, 4
"""Bits for what a format does to a document's length."""
ANY_CHANGE = SHORTER | PLAIN | LONGER
BLOCK = np.dtype(
    [
        ("part", "<u4"),
        ("first", "<u4"),  # the first document's number within the part
        ("offset_tokens", "<i8"),
        ("documents", "<u2"),
        ("tokens", "<u4"),  # those that the format's rows keep
        ("kept_documents", "<u2"),
        ("changes", "u1"),  # the union of its documents' changes; see `ShardSet.changes`
    ]
)
_WINDOW_BLOCKS = 1024
"""Shared among the sources."""
_LEAST_WINDOW_BLOCKS = 16
_WORKER_WINDOWS = 1 << 10
"""Bounds what a worker holds at once. It has no effect on the order."""
FRAGMENT = np.dtype(
    [(name, "<i8") for name in ("source", "part", "number", "offset_tokens", "start", "length", "cut_off", "changes")]
)
"""`start` is within the document. A dropped document has length 0. Its first fragment counts what it has `cut_off`."""


class Outline(NamedTuple):
    """What the shuffle keeps of consecutive documents."""

    blocks: Table
    goes_on: bool
    """Whether the first block began with the documents before these."""


def outline_of(
    part: int, first: int, bounds: Integers, previous_start: int, kept: Integers, changes: NDArray[np.uint8]
) -> Outline:
    """Outline a part's documents from `first` on.

    `bounds` are their offsets and the last one's end. `previous_start` is the offset of the document before.
    """
    is_new = np.diff(bounds[:-1] // _BLOCK_TOKENS, prepend=previous_start // _BLOCK_TOKENS) > 0
    is_new[-first % _BLOCK_DOCUMENTS :: _BLOCK_DOCUMENTS] = True
    firsts = np.append(0, np.flatnonzero(is_new[1:]) + 1)
    blocks = np.empty(len(firsts), BLOCK)
    blocks["part"], blocks["first"], blocks["offset_tokens"] = part, first + firsts, bounds[firsts]
    blocks["documents"] = np.diff(firsts, append=len(is_new))
    blocks["tokens"] = np.add.reduceat(kept, firsts)
    blocks["kept_documents"] = np.add.reduceat(kept > 0, firsts, dtype=np.int64)
    blocks["changes"] = np.bitwise_or.reduceat(changes, firsts)
    return Outline(blocks, not is_new[0])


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


def spill(file: IO[bytes], outlines: Iterable[Outline]) -> Spilled:
    """Put the outlines of a whole source into a file."""
    return Spilled.of(file, BLOCK, _whole_blocks(outlines))


def _whole_blocks(outlines: Iterable[Outline]) -> Iterator[Table]:
    """Join the blocks that two outlines each have half of."""
    last = np.empty(0, BLOCK)
    for blocks, goes_on in outlines:
        if goes_on:
            last["documents"] += blocks["documents"][0]
            last["tokens"] += blocks["tokens"][0]
            last["kept_documents"] += blocks["kept_documents"][0]
            last["changes"] |= blocks["changes"][0]
            blocks = blocks[1:]
        blocks = np.concatenate([last, blocks])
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
        keys = scramble(seed, len(run), start)
        order = np.argsort(keys)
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
    seed: int | None
    """None leaves its documents in order."""
    start: int
    end: int
    """These two count what its source has supplied, as `SourceTokens.drawn` does."""
    blocks: bytes


class Shuffled(NamedTuple):
    """All that a worker needs to list what a source supplies between two times."""

    start_time: float
    end_time: float
    windows: list[_Window]


class Shuffle:
    """A source's shuffled documents, pass after pass. A document's time is the share drawn up to its middle."""

    def __init__(self, source: SourceTokens, blocks: Spilled, all_tokens: int, seed: int, scratch: IO[bytes]) -> None:
        """`all_tokens` are those drawn from all the sources that it is mixed with."""
        size = max(_LEAST_WINDOW_BLOCKS, _WINDOW_BLOCKS * source.drawn_tokens // all_tokens)
        self.worker_loads = source.passes * math.ceil(blocks.length / size) / _WORKER_WINDOWS
        """How many times over it would fill the memory that a worker has for shuffling."""
        self._drawn = source.drawn
        self._coming = _windows(source, blocks, size, seed, scratch)
        self._current = next(self._coming)

    def between(self, start_time: float, end_time: float) -> Shuffled:
        """Each call starts where the one before it ended."""
        windows = [self._current]
        while self._current.end / self._drawn < end_time:
            following = next(self._coming, None)
            if following is None:
                break
            self._current = following
            windows.append(following)
        return Shuffled(start_time, end_time, windows)


def _windows(source: SourceTokens, blocks: Spilled, size: int, seed: int, scratch: IO[bytes]) -> Iterator[_Window]:
    drawn, unit = 0, "kept_documents" if source.drawn_documents else "tokens"
    for epoch in itertools.count():
        in_order, held = source.keeps_order and not epoch, LIMITS.held_windows * size
        if in_order:
            order: Iterator[Table] = (blocks.read(start, start + held) for start in range(0, blocks.length, held))
        else:
            order = shuffled(blocks, seed_of(seed, source.identity, epoch), held, scratch)
        for number, own in enumerate(_in_groups(order, size)):
            start, drawn = drawn, drawn + int(own[unit].sum())
            window_seed = None if in_order else seed_of(seed, source.identity, epoch, number * size)
            yield _Window(window_seed, start, drawn, own.tobytes())
            if drawn >= source.drawn:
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


def timed_fragments(supplied: Shuffled, source_number: int, source: SourceTokens) -> tuple[Table, NDArray[np.float64]]:
    """List a source's fragments and their times. It reads lengths, the masks of what is cut, and no tokens."""
    start_time, end_time, windows = supplied
    blocks = np.frombuffer(b"".join(window.blocks for window in windows), BLOCK)
    parts, firsts, counts = (blocks[name].astype(np.int64) for name in ("part", "first", "documents"))
    indexes = [f"{part.prefix}.idx" for part in source.parts]
    lengths = gather(indexes, "<i4", parts, firsts, counts, LENGTHS_OFFSET_BYTES)
    bounds, block_starts = bounds_of(lengths), bounds_of(counts)
    window_sizes = np.array([len(window.blocks) // BLOCK.itemsize for window in windows])
    window_starts = block_starts[bounds_of(window_sizes)].tolist()
    order = np.concatenate(
        [
            np.arange(start, stop) if window.seed is None else start + np.argsort(scramble(window.seed, stop - start))
            for window, (start, stop) in zip(windows, itertools.pairwise(window_starts), strict=True)
        ]
    )
    blocks_of = np.repeat(np.arange(len(blocks)), counts)[order]
    offsets = blocks["offset_tokens"][blocks_of] + bounds[order] - bounds[block_starts[blocks_of]]
    lengths = lengths[order]
    kept, fragments = _in_rows(source, parts[blocks_of], offsets, lengths)
    if source.drawn_documents:  # the fragments of a document share out its 1
        drawn = windows[0].start + bounds_of(kept > 0)[fragments.documents]
        is_clipped = np.zeros(len(drawn), bool)
        middles = drawn + (fragments.starts + fragments.lengths / 2) / np.maximum(kept[fragments.documents], 1)
    else:
        drawn = windows[0].start + bounds_of(fragments.lengths)[:-1]
        is_clipped = drawn + fragments.lengths - source.drawn > (source.most_overshoot or math.inf)
        clipped_lengths = np.where(is_clipped, np.maximum(source.drawn - drawn, 2), fragments.lengths)
        fragments = fragments._replace(lengths=clipped_lengths)
        middles = drawn + fragments.lengths / 2
    times = middles / source.drawn
    is_drawn = np.where(fragments.lengths > 0, drawn < source.drawn, drawn <= source.drawn)
    is_own = is_drawn & (start_time <= times) & (times < end_time)
    own, starts = fragments.documents[is_own], fragments.starts[is_own]
    block = blocks_of[own]
    before = bounds_of(np.array([part.documents for part in source.parts]))
    table = np.empty(len(own), FRAGMENT)
    table["source"], table["part"], table["changes"] = source_number, parts[block], blocks["changes"][block]
    table["number"] = before[parts[block]] + firsts[block] + order[own] - block_starts[block]
    table["offset_tokens"], table["start"], table["length"] = offsets[own] + starts, starts, fragments.lengths[is_own]
    table["cut_off"] = np.where(starts == 0, (lengths - kept)[own], 0)
    table["changes"][is_clipped[is_own]] = ANY_CHANGE
    return table, times[is_own]


def _in_rows(source: SourceTokens, parts: Integers, offsets: Integers, lengths: Integers) -> tuple[Integers, Fragments]:
    """Give what the format keeps of each document, and in which fragments."""
    if source.rows is None:
        return lengths, Fragments(np.arange(len(lengths)), np.zeros_like(lengths), lengths)

    def read_masks(documents: Integers, starts: Integers, counts: Integers) -> NDArray[np.integer]:
        return gather_column(LOSS_MASK, source.parts, parts[documents], offsets[documents] + starts, counts)

    kept = kept_lengths(lengths, source.rows, read_masks if LOSS_MASK.name in source.parts[0].columns else None)
    return kept, fragments_of(kept, source.rows)
