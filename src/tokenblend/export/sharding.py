"""Decides where an export's shards begin and end, from the sizes of its documents alone."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenblend.arrays import bounds_of
from tokenblend.errors import DataError
from tokenblend.export.batches import Rows

_LONGEST_TAIL_TOKENS = 16 << 20


class ShardRule(NamedTuple):
    """A format's rule for shards."""

    tokens: int
    splits_documents: bool
    """If so, a shard has exactly `tokens`. If not, it ends with the document that brings it to that many."""
    repeats: int = 1
    """With whole documents: how often that happens in one shard."""
    row_tokens: int | None = None
    """What every document takes, if they are padded to one length."""


class ShardExtent(NamedTuple):
    """Where a shard lies in the order of its set. Documents are numbered before any is dropped."""

    number: int
    first: int
    stop: int
    """The documents from `first` to `stop` end in this shard."""
    tokens: int
    """0 if there are only dropped documents, and so no file."""
    skip_tokens: int = 0
    """What earlier shards hold of the first document."""
    splits_last: bool = False
    """Whether it also holds a part of the document `stop`."""

    @property
    def reach(self) -> int:
        """Give the first document of which it holds nothing."""
        return self.stop + 1 if self.splits_last else self.stop


def shard_extents(sizes: Iterable[NDArray[np.integer]], rule: ShardRule) -> Iterator[ShardExtent]:
    """Yield a set's shards. `sizes` are the tokens that each document takes, 0 for a dropped one, in arrays."""
    return _within_documents(sizes, rule.tokens) if rule.splits_documents else _between_documents(sizes, rule)


def _within_documents(arrays: Iterable[NDArray[np.integer]], shard_tokens: int) -> Iterator[ShardExtent]:
    """Cut every `shard_tokens`, also within a document.

    A remainder smaller than half a shard is appended to the previous shard, since loaders fail on a tiny one.
    """
    least_tail = max(1, min(shard_tokens // 2, _LONGEST_TAIL_TOKENS))
    starts = deque([(0, 0)])  # of shards not yet yielded: a document, and the tokens of it to skip
    number = documents = tokens = 0
    for sizes in arrays:
        bounds = tokens + bounds_of(sizes)
        cuts = np.arange((number + len(starts)) * shard_tokens, bounds[-1], shard_tokens)
        within = np.searchsorted(bounds, cuts, "right") - 1
        starts.extend(zip((documents + within).tolist(), (cuts - bounds[within]).tolist(), strict=True))
        documents, tokens = documents + len(sizes), int(bounds[-1])
        while tokens >= (number + 1) * shard_tokens + least_tail:
            (first, skip), (stop, next_skip) = starts.popleft(), starts[0]
            yield ShardExtent(number, first, stop, shard_tokens, skip, next_skip > 0)
            number += 1
    yield ShardExtent(number, starts[0][0], documents, tokens - number * shard_tokens, starts[0][1])


def _between_documents(arrays: Iterable[NDArray[np.integer]], rule: ShardRule) -> Iterator[ShardExtent]:
    number = first = documents = tokens = shard_start = filled_at = fills = 0
    for sizes in arrays:
        bounds = tokens + bounds_of(sizes)
        while bounds[-1] >= filled_at + rule.tokens:
            stop = int(np.searchsorted(bounds, filled_at + rule.tokens))
            filled_at, fills = int(bounds[stop]), fills + 1
            if fills % rule.repeats == 0:
                yield ShardExtent(number, first, documents + stop, filled_at - shard_start)
                number, first, shard_start = number + 1, documents + stop, filled_at
        documents, tokens = documents + len(sizes), int(bounds[-1])
    if first < documents:
        yield ShardExtent(number, first, documents, tokens - shard_start)


def own_tokens(extent: ShardExtent, rows: Iterable[Rows]) -> Iterator[tuple[Rows, slice]]:
    """Give with each of a shard's batches the tokens of it that no other shard holds."""
    offset = -extent.skip_tokens
    for some_rows in rows:
        yield some_rows, slice(max(-offset, 0), max(extent.tokens - offset, 0))
        offset += len(some_rows.batch.ids)
    if offset < extent.tokens or (offset > extent.tokens) != extent.splits_last:
        raise DataError("The merged tokens changed while they were exported. Run the blend again.")
