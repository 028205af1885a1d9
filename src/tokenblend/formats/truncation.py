"""Cuts documents to the length of an export's rows, and counts what each source keeps and loses.

A cut document gets no end token, which would teach a false ending. One with nothing left to predict is dropped.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tokenblend.formats.batches import Batch, Integers, bounds_of
from tokenblend.formats.documents import Document
from tokenblend.store.exports import ExportCounts


def truncated_lengths(lengths: Integers, longest: int | None) -> Integers:
    return lengths if longest is None else np.minimum(lengths, longest)


def is_dropped(batch: Batch, longest: int | None) -> NDArray[np.bool_]:
    """Tell for each document, cut already or not, whether its row would have no token to predict."""
    lengths = truncated_lengths(batch.lengths, longest)
    if longest is None:
        return np.zeros(len(batch), bool)
    if batch.mask is None:
        return lengths < 2
    targets = np.column_stack([batch.bounds[:-1] + 1, batch.bounds[:-1] + lengths]).ravel()
    mask = np.append(batch.mask, np.zeros(2, np.uint8))  # `reduceat` takes no index past the end
    return (lengths < 2) | (np.maximum.reduceat(mask, targets)[::2] == 0)


def add_counts(
    counts: Sequence[ExportCounts], batch: Batch, whole_lengths: Integers, dropped: NDArray[np.bool_]
) -> None:
    """Add documents to the counts of their sources. `whole_lengths` are their lengths before they were cut."""
    kept, cut_off = ~dropped, whole_lengths - batch.lengths
    trainable = batch.lengths if batch.mask is None else np.add.reduceat(batch.mask, batch.bounds[:-1], dtype=np.int32)
    amounts = {
        "documents": kept,
        "tokens": kept * batch.lengths,
        "trainable_tokens": kept * trainable,
        "truncated": kept & (cut_off > 0),
        "truncated_tokens": kept * cut_off,
        "dropped": dropped,
        "dropped_tokens": dropped * whole_lengths,
    }
    for name, amount in amounts.items():
        sums = np.bincount(batch.sources, amount)
        for source in np.flatnonzero(sums).tolist():
            setattr(counts[source], name, getattr(counts[source], name) + int(sums[source]))


def count_truncation(documents: Sequence[Document], longest: int | None) -> ExportCounts:
    """Count what rows of `longest` tokens would keep and lose of some documents of one source."""
    counts = ExportCounts()
    if not (documents := [one for one in documents if len(one.ids)]):
        return counts
    whole_lengths = np.array([len(one.ids) for one in documents])
    lengths, zeros = truncated_lengths(whole_lengths, longest), np.zeros(len(documents), np.int64)
    masks = (np.ones(len(one.ids), np.uint8) if one.mask is None else one.mask for one in documents)
    mask = np.concatenate([one[:longest] for one in masks])
    batch = Batch(np.zeros(bounds_of(lengths)[-1], np.uint8), mask, lengths, zeros, zeros, zeros)
    add_counts([counts], batch, whole_lengths, is_dropped(batch, longest))
    return counts
