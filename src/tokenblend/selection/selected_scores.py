"""The scores of documents that have been selected, whether or not a filter has read them."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenblend.errors import DataError
from tokenblend.limits import LIMITS
from tokenblend.selection.candidates import Candidates
from tokenblend.selection.fetch import EVERY_CHUNK, ChunkFetcher, Wanted
from tokenblend.selection.file_memo import ChunkAddress
from tokenblend.selection.scores.computing import scores_of
from tokenblend.selection.scores.scorers import Scorer
from tokenblend.store.origins import ChunkOrigin
from tokenblend.store.scores import Scores


class Selected(NamedTuple):
    """Some documents of one chunk, as origins list them."""

    file_number: int
    origin: ChunkOrigin
    lines: NDArray[np.uint32]
    ids: NDArray[np.uint64]


def selected_scores(fetcher: ChunkFetcher, scorers: Sequence[Scorer], chunks: Sequence[Selected]) -> list[Scores]:
    """Give an array for each of `chunks`, with a row for each of its documents and a column for each scorer."""
    finder, places = _AddressFinder(fetcher), dict[ChunkAddress, int]()
    own_places = [places.setdefault(finder.address(chunk), len(places)) for chunk in chunks]
    counts = [len(chunk.ids) for chunk in chunks]
    lines, ids = np.concatenate([chunk.lines for chunk in chunks]), np.concatenate([chunk.ids for chunk in chunks])
    lengths = np.zeros(len(ids), np.int64)  # no scorer reads them
    candidates = Candidates(fetcher, list(places), np.repeat(own_places, counts), lines, ids, lengths)
    return np.split(np.column_stack([scores_of(candidates, scorer) for scorer in scorers]), np.cumsum(counts)[:-1])


class _AddressFinder:
    """Origins lack a chunk's number in its read range. The source's memo has it, or learns it again."""

    def __init__(self, fetcher: ChunkFetcher) -> None:
        self._fetcher, self._numbers = fetcher, functools.cache(self._read_numbers)

    def _read_numbers(self, file: int, range_start: int) -> dict[tuple[str, int | None], int]:
        catalog = self._fetcher.catalog
        chunks = catalog.memo.of_range(catalog.files[file], range_start).chunks
        return {(chunk.key, chunk.first_line): number for number, chunk in chunks.items()}

    def _known(self, chunk: Selected, range_start: int) -> int | None:
        numbers, origin = self._numbers(chunk.file_number, range_start), chunk.origin
        return numbers.get((origin.key, origin.first_line), numbers.get((origin.key, None)))

    def address(self, chunk: Selected) -> ChunkAddress:
        file, start = chunk.file_number, chunk.origin.start_bytes // LIMITS.chunk_bytes
        if self._known(chunk, start) is None:
            read_range = next(found for found in self._fetcher.catalog.read_ranges(file) if found.start == start)
            list(self._fetcher.share((), [Wanted(file, read_range, EVERY_CHUNK)]))
            self._numbers.cache_clear()
        number = self._known(chunk, start)
        if number is None:
            raise DataError(f"{chunk.origin.file.url} has changed since it was read. Run again with --force.")
        return ChunkAddress(file, start, number)
