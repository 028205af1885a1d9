"""Keys, checksums and seeded orders. Changing anything here changes every store's keys."""

import itertools
import json
from collections.abc import Iterable, Iterator

import numpy as np
import xxhash
from numpy.typing import NDArray

Bytes = bytes | bytearray | memoryview
_as_json = json.JSONEncoder(sort_keys=True, separators=(",", ":")).encode


def checksum(data: Bytes) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def checksum_of_blocks(blocks: Iterable[Bytes]) -> str:
    digest = xxhash.xxh3_128()
    for block in blocks:
        digest.update(block)
    return digest.hexdigest()


def key_of(*fields: object) -> str:
    """Hash JSON values into a 128-bit key."""
    return checksum(_as_json(fields).encode())


def streamed_key_of(*fields: object) -> str:
    """Give what `key_of` gives with a list in place of each iterator, holding only a few of its values at a time.

    An iterator may be a field, or an item of a list that is one.
    """
    return checksum_of_blocks(text.encode() for text in _json_parts(list(fields)))


def _json_parts(value: object) -> Iterator[str]:
    if isinstance(value, Iterator):
        batches = iter(lambda: list(itertools.islice(value, 1024)), [])
        items: Iterable[Iterable[str]] = ([_as_json(batch)[1:-1]] for batch in batches)
    elif isinstance(value, list):
        items = map(_json_parts, value)
    else:
        yield _as_json(value)
        return
    yield "["
    for number, parts in enumerate(items):
        yield "," if number else ""
        yield from parts
    yield "]"


def seed_of(*fields: object) -> int:
    return int(key_of(*fields)[:16], 16)


def mix(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Apply SplitMix64's finalizer, which spreads every bit of a value over all 64."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def scramble(seed: int, count: int, start: int = 0) -> NDArray[np.uint64]:
    """Give `count` outputs of SplitMix64 from `start` on. Unlike NumPy's generators, it never changes."""
    steps = np.arange(start + 1, start + count + 1, dtype=np.uint64)
    return mix(steps * np.uint64(0x9E3779B97F4A7C15) + np.uint64(seed))
