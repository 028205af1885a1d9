"""Many documents in one array: where each begins, and the fragments that long ones are split into."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]
Table = NDArray[np.void]
"""An array with named fields."""


def bounds_of(sizes: NDArray[np.integer] | NDArray[np.bool_]) -> Integers:
    bounds = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, out=bounds[1:])
    return bounds


def joined_ranges(starts: Integers, counts: Integers) -> Integers:
    """Join the ranges that begin at `starts` and hold `counts` numbers."""
    return np.repeat(starts - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())


class Fragments(NamedTuple):
    """Fragments in the order of their documents. A dropped document has one, of length 0."""

    documents: Integers
    """The number of each one's document."""
    starts: Integers
    """Within that document."""
    lengths: Integers


def split(lengths: Integers, most_tokens: int) -> Fragments:
    """Split texts every `most_tokens`. One token alone predicts nothing, so a last fragment gets at least two."""
    counts = np.maximum(-(-lengths // most_tokens), 1)
    documents = np.repeat(np.arange(len(lengths)), counts)
    bounds = bounds_of(counts)
    starts = (np.arange(len(documents)) - bounds[documents]) * most_tokens
    starts -= (starts > 0) & (lengths[documents] - starts == 1)
    ends = np.roll(starts, -1)
    ends[bounds[1:] - 1] = lengths
    return Fragments(documents, starts, ends - starts)
