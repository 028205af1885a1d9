"""Keys, checksums and seeded orders. Changing anything here changes every store's keys."""

import itertools
import json
from collections.abc import Iterable, Iterator

import numpy as np
import xxhash
from numpy.typing import NDArray

Bytes = bytes | bytearray | memoryview
_as_json = json.JSONEncoder(sort_keys=True, separators=(",", ":")).encode
Hashes = NDArray[np.uint64]
_SHARD_STARTS = np.arange(1, 8, dtype=np.uint64) << np.uint64(61)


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


def among(hashes: Hashes, known: Hashes) -> NDArray[np.bool_]:
    """Tell which hashes are in `known`, which is sorted."""
    if not len(known):
        return np.zeros(len(hashes), bool)
    return known[np.minimum(np.searchsorted(known, hashes), len(known) - 1)] == hashes


class HashSet:
    """Sorted runs that merge as they grow. There are eight shards, so that a merge copies only a part of the set."""

    def __init__(self) -> None:
        self._shards: list[list[Hashes]] = [[] for _ in range(len(_SHARD_STARTS) + 1)]

    def add(self, hashes: Hashes) -> None:
        ordered = np.sort(hashes)
        for runs, part in zip(self._shards, np.split(ordered, np.searchsorted(ordered, _SHARD_STARTS)), strict=True):
            _add_run(runs, part.copy())

    def __bool__(self) -> bool:
        return any(self._shards)

    def holds(self, hashes: Hashes) -> NDArray[np.bool_]:
        found = np.zeros(len(hashes), bool)
        for places, wanted, run in self._by_run(hashes):
            found[places] |= among(wanted, run)
        return found

    def low_halves(self, high_halves: NDArray[np.uint32]) -> NDArray[np.int64]:
        """Use the set as a table: give the low 32 bits of the hash that has these high 32, or -1 if there is none."""
        found = np.full(len(high_halves), -1, np.int64)
        for places, wanted, run in self._by_run(high_halves.astype(np.uint64) << np.uint64(32)):
            low = run[np.minimum(np.searchsorted(run, wanted), len(run) - 1)] ^ wanted
            is_there = low < 1 << 32
            found[places[is_there]] = low[is_there]
        return found

    def _by_run(self, hashes: Hashes) -> Iterator[tuple[NDArray[np.intp], Hashes, Hashes]]:
        """Yield each run after the places and the values of those hashes that it may hold."""
        order = np.argsort(hashes)
        ordered = hashes[order]
        bounds = itertools.pairwise([0, *np.searchsorted(ordered, _SHARD_STARTS), len(ordered)])
        for runs, (start, end) in zip(self._shards, bounds, strict=True):
            yield from ((order[start:end], ordered[start:end], run) for run in runs)


def _add_run(runs: list[Hashes], run: Hashes) -> None:
    while runs and len(runs[-1]) <= 2 * len(run):
        run = np.concatenate([runs.pop(), run])
        run.sort()
    if len(run):
        runs.append(run)
