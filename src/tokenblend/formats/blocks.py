"""Groups a source's neighbouring documents into blocks, and shuffles the blocks in bounded memory."""

import io
from collections.abc import Iterable, Iterator
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenblend.formats.batches import Integers
from tokenblend.hashing import scramble
from tokenblend.limits import LIMITS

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
