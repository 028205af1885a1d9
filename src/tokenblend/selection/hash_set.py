"""A set of 64-bit hashes that takes 8 bytes for each."""

import itertools

import numpy as np
from numpy.typing import NDArray

Hashes = NDArray[np.uint64]
_SHARD_STARTS = np.arange(1, 8, dtype=np.uint64) << np.uint64(61)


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
        order = np.argsort(hashes)
        ordered, found = hashes[order], np.zeros(len(hashes), bool)
        bounds = itertools.pairwise([0, *np.searchsorted(ordered, _SHARD_STARTS), len(ordered)])
        for runs, (start, end) in zip(self._shards, bounds, strict=True):
            for run in runs:
                found[order[start:end]] |= among(ordered[start:end], run)
        return found


def _add_run(runs: list[Hashes], run: Hashes) -> None:
    while runs and len(runs[-1]) <= 2 * len(run):
        run = np.concatenate([runs.pop(), run])
        run.sort()
    if len(run):
        runs.append(run)
