"""Keys, checksums and seeded orders. Changing anything here changes every store's keys."""

import json

import numpy as np
import xxhash
from numpy.typing import NDArray

Bytes = bytes | bytearray | memoryview


def checksum(data: Bytes) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def key_of(*fields: object) -> str:
    """Hash JSON values into a 128-bit key."""
    return checksum(json.dumps(fields, sort_keys=True, separators=(",", ":")).encode())


def seed_of(*fields: object) -> int:
    return int(key_of(*fields)[:16], 16)


def mix(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Apply SplitMix64's finalizer, which spreads every bit of a value over all 64."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def scramble(seed: int, count: int) -> NDArray[np.uint64]:
    """Give the first `count` outputs of SplitMix64. Unlike NumPy's generators, it cannot change between releases."""
    return mix(np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(seed))
