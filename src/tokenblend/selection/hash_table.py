"""A fixed set of 64-bit hashes in which many are looked up at once."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenblend.selection.letters import Hashes, Integers, ranges

_BITS_PER_KEY = 24
_KEYS_PER_BUCKET = 2
_KEYS_AT_ONCE = 1 << 18


def _slots(hashes: Hashes, count: int) -> Integers:
    """Map hashes to slots by their high bits. `count` is a power of two."""
    return (hashes >> np.uint64(65 - count.bit_length())).view(np.int64)


def _bit_places(hashes: Hashes, size_bytes: int) -> tuple[Integers, NDArray[np.uint8]]:
    slots = _slots(hashes, 8 * size_bytes)
    return slots >> 3, np.uint8(1) << (slots.astype(np.uint8) & np.uint8(7))


class HashTable(NamedTuple):
    """Sorted keys behind a bit set. Buckets stand in for a binary search, which would miss the cache at each step."""

    keys: Hashes
    bits: NDArray[np.uint8]
    bucket_starts: NDArray[np.uint32]

    @classmethod
    def of(cls, sorted_keys: Hashes) -> "HashTable":
        bits = np.zeros(1 << max(16, (len(sorted_keys) * _BITS_PER_KEY // 8).bit_length()), np.uint8)
        np.bitwise_or.at(bits, *_bit_places(sorted_keys, len(bits)))
        buckets = 1 << max(1, (len(sorted_keys) // _KEYS_PER_BUCKET).bit_length())
        sizes = np.bincount(_slots(sorted_keys, buckets), minlength=buckets)
        return cls(sorted_keys, bits, np.concatenate([[0], np.cumsum(sizes)]).astype(np.uint32))

    def find(self, hashes: Hashes, ignored_bits: int = 0) -> Iterator[tuple[Integers, Integers]]:
        """Yield places in `hashes` and in `keys` that are equal but for so many low bits, in batches."""
        places, bits = _bit_places(hashes, len(self.bits))
        passed = np.flatnonzero((self.bits.take(places, mode="clip") & bits) != 0)
        buckets = _slots(hashes[passed], len(self.bucket_starts) - 1)
        firsts = self.bucket_starts.take(buckets).astype(np.int64)
        counts = self.bucket_starts.take(buckets + 1) - firsts
        step = max(1, _KEYS_AT_ONCE // int(counts.max(initial=1)))
        for some in (slice(start, start + step) for start in range(0, len(passed), step)):
            asked, held = np.repeat(passed[some], counts[some]), ranges(firsts[some], counts[some])
            equal = np.flatnonzero((hashes.take(asked) ^ self.keys.take(held)) < np.uint64(1 << ignored_bits))
            yield asked[equal], held[equal]

    def to_buffers(self) -> list[memoryview]:
        return [np.asarray(self.keys, "<u8").data, self.bits.data, np.asarray(self.bucket_starts, "<u4").data]

    @classmethod
    def from_buffers(cls, keys: bytes, bits: bytes, bucket_starts: bytes) -> "HashTable":
        return cls(np.frombuffer(keys, "<u8"), np.frombuffer(bits, np.uint8), np.frombuffer(bucket_starts, "<u4"))
