"""Counting the selected documents that repeat another, from a bounded sample of each source's ids."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from tokenblend.hashing import among
from tokenblend.limits import LIMITS
from tokenblend.store.origins import IdSample
from tokenblend.store.records import Duplicates

_ALL = 2**64 - 1


def sample_ids(ids: NDArray[np.uint64]) -> IdSample:
    """Keep the lowest ids. All copies of a text have one id, so they are in the sample together or not at all."""
    return _lowest(*np.unique(ids, return_counts=True), _ALL)


def join_samples(sample: IdSample, other: IdSample) -> IdSample:
    (ids, counts), (more_ids, more_counts) = _unpacked(sample), _unpacked(other)
    at, is_known = np.searchsorted(ids, more_ids), among(more_ids, ids)
    totals = counts.copy()
    totals[at[is_known]] += more_counts[is_known]
    new = np.flatnonzero(~is_known & (more_ids <= np.uint64(sample.limit)))
    ids, totals = np.insert(ids, at[new], more_ids[new]), np.insert(totals, at[new], more_counts[new])
    return _lowest(ids, totals, min(sample.limit, other.limit))


def _lowest(ids: NDArray[np.uint64], counts: NDArray[np.int64], limit: int) -> IdSample:
    kept = int(np.searchsorted(ids, np.uint64(limit), "right"))
    if kept > LIMITS.sampled_ids:
        kept, limit = LIMITS.sampled_ids, int(ids[LIMITS.sampled_ids - 1])
    return IdSample(limit, ids[:kept].astype("<u8").tobytes(), counts[:kept].astype("<i8").tobytes())


def _unpacked(sample: IdSample) -> tuple[NDArray[np.uint64], NDArray[np.int64]]:
    return np.frombuffer(sample.packed_ids, "<u8"), np.frombuffer(sample.packed_counts, "<i8")


def count_duplicates(samples: Mapping[str, IdSample]) -> list[Duplicates]:
    """Count each source's repeats, by the first source that holds the same text, which may be itself."""
    names, unpacked = list(samples), list(map(_unpacked, samples.values()))
    if not names:
        return []
    ids, counts = (np.concatenate(column) for column in zip(*unpacked, strict=True))
    sources = np.repeat(np.arange(len(names)), [len(own) for own, _ in unpacked])
    _, firsts, where = np.unique(ids, return_index=True, return_inverse=True)
    holders = sources[firsts][where]
    repeats = counts - (holders == sources)
    pairs, where = np.unique((sources * len(names) + holders)[repeats > 0], return_inverse=True)
    found = []
    for pair, sampled in zip(
        pairs.tolist(), np.bincount(where, repeats[repeats > 0], len(pairs)).tolist(), strict=True
    ):
        source, holder = (names[number] for number in divmod(pair, len(names)))
        limit = min(samples[source].limit, samples[holder].limit)
        found.append(Duplicates(source, holder, round(sampled * (_ALL + 1) / (limit + 1)), estimated=limit < _ALL))
    return sorted(found, key=lambda duplicates: -duplicates.documents)
