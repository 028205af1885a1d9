"""What a sample order gives: a source's chunks, step by step, and a position for each of their documents.

A cap takes the documents of lowest position. Positions do not depend on the cap, which is why samples nest.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from tokenblend.selection.fetch import ChunkFetcher, FetchedChunk, Wanted
from tokenblend.selection.masks import Mask
from tokenblend.store.chunks import ChunkIndex


class OrderedChunk(NamedTuple):
    chunk: FetchedChunk
    end: float
    """None of its documents lies beyond this."""
    positions: Callable[[ChunkIndex], NDArray[Any]]


class Step(NamedTuple):
    chunks: list[OrderedChunk]
    frontier: float
    """No document of a later step lies before this."""


class SampleOrder(Protocol):
    @property
    def fetcher(self) -> ChunkFetcher: ...

    def steps(self, masks: Sequence[Mask], tokens: float, documents: float) -> Iterator[Step]:
        """Fetch the chunks in order. The limits only say how far to work ahead, never what comes."""

    def wanted_before(self, fraction: float, is_mine: Callable[[], bool]) -> Iterator[Wanted]:
        """List the strands that a sample of that size needs. `is_mine` is asked once for each, in a fixed order."""
