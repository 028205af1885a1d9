"""Keys, checksums and seeded orders. Changing anything here changes every store's keys."""

import json

import numpy as np
import xxhash
from numpy.typing import NDArray

Bytes = bytes | bytearray | memoryview


def checksum(data: Bytes) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def key_of(*fields: object) -> str:
    """A 128-bit key of JSON values."""
    return checksum(json.dumps(fields, sort_keys=True, separators=(",", ":")).encode())


def seed_of(*fields: object) -> int:
    return int(key_of(*fields)[:16], 16)


def scramble(seed: int, count: int) -> NDArray[np.uint64]:
    """The first `count` outputs of SplitMix64. Unlike NumPy's generators, it cannot change between releases."""
    state = np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(seed)
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))
