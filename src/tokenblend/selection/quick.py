"""Walking the `quick` order, window by window."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tokenblend.fs.spill import Spool
from tokenblend.selection.fetch import ChunkFetcher, FetchedChunk, Wanted, by_strand
from tokenblend.selection.jobs import ChunkSummary
from tokenblend.selection.masks import Mask
from tokenblend.selection.order import WINDOW_CHUNKS, WINDOW_TOKENS, Place, document_ranks
from tokenblend.selection.place_table import PlaceTable
from tokenblend.selection.sampling import OrderedChunk, Step
from tokenblend.sources.segments import Strand
from tokenblend.store.chunks import ChunkIndex

_MOST_GROWTH = 64


@dataclass(frozen=True)
class QuickOrder:
    fetcher: ChunkFetcher

    def steps(self, masks: Sequence[Mask], tokens: float, documents: float) -> Iterator[Step]:
        order = self.fetcher.catalog.in_sample_order()
        window: list[FetchedChunk] = []
        seen, fetched = _Seen(), PlaceTable(FetchedChunk, self.fetcher.catalog.files)
        window_tokens = 0
        while True:
            places = Spool(tuple[int, int, int])
            wanted = by_strand(
                _noting(itertools.islice(order, seen.next_round(tokens, documents, len(window))), places)
            )
            if not places:
                break
            for chunk in self.fetcher.towards(tokens, documents, masks, wanted, len(places)):
                fetched.put(*chunk.place, chunk)
            for chunk in filter(None, itertools.starmap(fetched.get, places)):
                seen.add(chunk.summary)
                window.append(chunk)
                window_tokens += chunk.summary.tokens
                if len(window) == WINDOW_CHUNKS or window_tokens >= WINDOW_TOKENS:
                    yield self._step(window)
                    window, window_tokens = [], 0
        if window:
            yield self._step(window)

    def _step(self, window: list[FetchedChunk]) -> Step:
        """Make a step of a window. All its documents come before the next window's, so ranks serve as positions."""
        return Step([OrderedChunk(chunk, 0, functools.partial(self._ranks, chunk)) for chunk in window], math.inf)

    def _ranks(self, chunk: FetchedChunk, index: ChunkIndex) -> NDArray[np.uint64]:
        catalog = self.fetcher.catalog
        return document_ranks(catalog.seed, catalog.files[chunk.place.file], chunk.place, chunk.summary.documents)

    def wanted_before(self, fraction: float, is_mine: Callable[[], bool]) -> Iterator[Wanted]:
        catalog = self.fetcher.catalog
        places = sum(1 for _ in catalog.in_sample_order(remembered_counts=False, until=fraction))
        count = (math.ceil(places / WINDOW_CHUNKS) + 1) * WINDOW_CHUNKS
        wanted = by_strand(itertools.islice(catalog.in_sample_order(remembered_counts=False), count))
        return (one for one in wanted if is_mine())


def _noting(
    order: Iterator[tuple[Place, Strand]], places: Spool[tuple[int, int, int]]
) -> Iterator[tuple[Place, Strand]]:
    for pair in order:
        places.append(pair[0])
        yield pair


@dataclass
class _Seen:
    chunks: int = 0
    tokens: int = 0
    documents: int = 0

    def add(self, summary: ChunkSummary) -> None:
        self.chunks += 1
        self.tokens += summary.free_tokens
        self.documents += summary.free_documents

    def next_round(self, tokens: float, documents: float, in_window: int) -> int:
        """Guess how many more chunks meet the limits, judging by those so far, in whole windows."""
        by_tokens = (tokens - self.tokens) / max(self.tokens, 1)
        by_documents = (documents - self.documents) / max(self.documents, 1)
        chunks = self.chunks * min(by_tokens, by_documents, _MOST_GROWTH)
        return max(1, math.ceil((in_window + chunks) / WINDOW_CHUNKS)) * WINDOW_CHUNKS - in_window
