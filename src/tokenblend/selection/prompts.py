"""Keeps the responses to one prompt on one side of the validation split.

Two documents share a prompt if they have the same first question, or the same system prompt and questions. A prompt
that very many of a source's documents have, such as "Hi", is common: it ties no documents together.
"""

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from tokenblend.fs.spill import batched
from tokenblend.selection.filters.filter import Filter, Flags
from tokenblend.selection.filters.listed import Listed, joined
from tokenblend.selection.take import DocumentSelection, read_indexes, take
from tokenblend.selection.walk import SampleOrder
from tokenblend.store.chunks import ChunkIndex

SAMPLE_DOCUMENTS = 1000
_MOST_RARE_DOCUMENTS = 16
_COMMON_SHARE, _COMMON_TIMES_THE_MEDIAN = 0.25, 10
_INDEXES_AT_ONCE = 256


def chosen_documents(taken: DocumentSelection, order: SampleOrder) -> Iterator[tuple[ChunkIndex, Flags]]:
    for rows in batched(taken.rows(), _INDEXES_AT_ONCE):
        for row, index in zip(rows, read_indexes(order.fetcher, (row.key for row in rows)), strict=True):
            yield index, row.chosen(len(index.hashes))


class Prompted(NamedTuple):
    """The pairs and conversations among some documents."""

    ids: NDArray[np.uint64]
    keys: NDArray[np.uint64]
    """Two for each."""


def prompts_in(taken: DocumentSelection, order: SampleOrder) -> Prompted:
    ids, keys = [], []
    for index, chosen in chosen_documents(taken, order):
        if index.packed_prompts:
            ids.append(index.text_hashes[chosen])
            keys.append(index.prompts[chosen])
    return Prompted(joined(ids), joined(keys).reshape(-1, 2))


class SourcePrompts:
    """What the first documents in a source's sample order say about its prompts. No cap moves that."""

    def __init__(self, order: SampleOrder) -> None:
        self._order = order

    def first(self, documents: int) -> Prompted:
        return prompts_in(take(self._order, (), None, documents), self._order)

    @cached_property
    def _sample(self) -> NDArray[np.uint64]:
        one_document = self.first(1).keys  # plain text is not read any further
        return self.first(SAMPLE_DOCUMENTS).keys if len(one_document) else one_document

    @property
    def exist(self) -> bool:
        return len(self._sample) > 0

    @cached_property
    def common(self) -> tuple[int, ...]:
        frequent = self._more_frequent_than(_COMMON_TIMES_THE_MEDIAN)
        # If they make up the source, they are its usual prompts, each with many responses.
        return self._more_frequent_than(np.inf) if self._are_most(frequent) else frequent

    def _more_frequent_than(self, times_the_median: float) -> tuple[int, ...]:
        found: set[int] = set()
        for column in self._sample.T if len(self._sample) else ():
            keys, counts = np.unique(column, return_counts=True)
            limit = min(_COMMON_SHARE * len(column), times_the_median * float(np.median(counts)))
            found.update(keys[counts > max(limit, _MOST_RARE_DOCUMENTS)].tolist())
        return tuple(sorted(found))

    @cached_property
    def are_mostly_common(self) -> bool:
        return self._are_most(self.common)

    def _are_most(self, keys: tuple[int, ...]) -> bool:
        has_them = np.isin(self._sample, np.array(keys, np.uint64)).all(axis=1)
        return 2 * int(has_them.sum()) > len(self._sample)

    def sparing_common(self, filters: Iterable[Filter]) -> list[Filter]:
        """Keep the filters from dropping documents by a prompt that is common in this source."""
        spared = []
        for filter in filters:
            if isinstance(filter, Listed) and filter.prompts:
                filter = msgspec.structs.replace(filter, common_prompts=self.common)
            spared.append(filter)
        return spared
