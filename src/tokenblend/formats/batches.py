"""Holds consecutive documents of an export as arrays, which is how the formats get them."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]


@dataclass(frozen=True)
class Batch:
    ids: NDArray[np.integer]
    mask: NDArray[np.uint8] | None
    """1 where the token is trained on; None means everywhere."""
    lengths: Integers
    sources: Integers
    """Each document's place in `Export.sources`."""
    numbers: Integers
    """Each document's place in its source's split, from 0. Empty documents are not counted."""
    starts: Integers
    """Where each starts in that document, of which it may be one piece."""

    def __len__(self) -> int:
        return len(self.lengths)

    @functools.cached_property
    def bounds(self) -> Integers:
        """Give where each document starts, and where the last one ends."""
        return bounds_of(self.lengths)

    def __getitem__(self, documents: slice) -> "Batch":
        first, stop, _ = documents.indices(len(self))
        tokens = slice(self.bounds[first], self.bounds[stop])
        mask = None if self.mask is None else self.mask[tokens]
        return self._with(self.ids[tokens], mask, documents)

    def take(self, order: NDArray[np.integer]) -> "Batch":
        """Give the documents at these places, of which there is at least one."""
        spans = list(map(slice, self.bounds[order].tolist(), self.bounds[order + 1].tolist()))
        ids = np.concatenate([self.ids[span] for span in spans])
        mask = None if self.mask is None else np.concatenate([self.mask[span] for span in spans])
        return self._with(ids, mask, order)

    def _with(
        self, ids: NDArray[np.integer], mask: NDArray[np.uint8] | None, at: slice | NDArray[np.integer]
    ) -> "Batch":
        return Batch(ids, mask, self.lengths[at], self.sources[at], self.numbers[at], self.starts[at])

    def padded(self, lengths: Integers, pad_id: int) -> "Batch":
        """Lengthen the documents with tokens that are not trained on."""
        runs = np.column_stack([self.lengths, lengths - self.lengths]).ravel()
        is_own = np.repeat(np.tile([True, False], len(self)), runs)
        ids, mask = np.full(len(is_own), pad_id, np.int32), np.zeros(len(is_own), np.uint8)
        ids[is_own], mask[is_own] = self.ids, 1 if self.mask is None else self.mask
        return replace(self, ids=ids, mask=mask, lengths=lengths)

    def whole_mask(self) -> NDArray[np.uint8]:
        return np.ones(len(self.ids), np.uint8) if self.mask is None else self.mask

    def target_mask(self) -> NDArray[np.uint8]:
        """Shift the mask so that entry i covers predicting token i + 1. A document's last entry is 0."""
        shifted = np.ones(len(self.ids), np.uint8)
        if self.mask is not None:
            shifted[:-1] = self.mask[1:]
        shifted[self.bounds[1:] - 1] = 0
        return shifted


class Rows(NamedTuple):
    """Documents as a file stores them."""

    batch: Batch
    bounds: Integers
    """The first document of each row, and the count of all. In a plain stream, each document is a row."""


def row_each(batch: Batch) -> Rows:
    return Rows(batch, np.arange(len(batch) + 1))


def bounds_of(sizes: NDArray[np.integer] | NDArray[np.bool_]) -> Integers:
    bounds = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, out=bounds[1:])
    return bounds


def _joined(batches: Sequence[Batch]) -> Batch:
    masks = [one.mask for one in batches if one.mask is not None]
    return Batch(
        np.concatenate([one.ids for one in batches]),
        np.concatenate(masks) if masks else None,
        np.concatenate([one.lengths for one in batches]),
        np.concatenate([one.sources for one in batches]),
        np.concatenate([one.numbers for one in batches]),
        np.concatenate([one.starts for one in batches]),
    )


def regroup(batches: Iterable[Batch], tokens: int) -> Iterator[Batch]:
    """Yield the same documents in batches that each end with the document that brings it to `tokens`."""
    held: list[Batch] = []
    room = tokens
    for batch in batches:
        while len(batch.ids) >= room:
            stop = int(np.searchsorted(batch.bounds, room))
            yield _joined([*held, batch[:stop]])
            batch, held, room = batch[stop:], [], tokens
        if len(batch):
            held.append(batch)
            room -= len(batch.ids)
    if held:
        yield _joined(held)
