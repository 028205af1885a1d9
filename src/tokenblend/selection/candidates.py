"""The documents that a sample is about to take, and having the workers read just their records again."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from tokenblend.fs.folder import Folder
from tokenblend.fs.spill import batched
from tokenblend.selection.fetch import ChunkFetcher
from tokenblend.selection.file_memo import ChunkAddress
from tokenblend.selection.jobs import Request
from tokenblend.sources.files import InputFile
from tokenblend.sources.read_loop import open_file, segments_of
from tokenblend.sources.segments import Segment
from tokenblend.store.chunks import ChunkIndex
from tokenblend.store.options import Reading

T = TypeVar("T")
Numbers = NDArray[np.intp]
_MOST_RANGES_A_JOB = 16


class OfChunk(NamedTuple):
    """The candidates of one chunk, as a worker gets them."""

    file: InputFile
    address: ChunkAddress
    lines: list[int]
    values: Any
    """Their part of what `Candidates.visit` was given."""


@dataclass(frozen=True)
class Candidates:
    """Documents of one listing, as arrays with an item for each."""

    fetcher: ChunkFetcher
    addresses: Sequence[ChunkAddress]
    chunks: Numbers
    """Each document's place in `addresses`."""
    lines: NDArray[np.uint32]
    ids: NDArray[np.uint64]
    lengths: NDArray[np.int64]

    @classmethod
    def of(cls, fetcher: ChunkFetcher, chunks: Sequence[tuple[ChunkAddress, ChunkIndex, Numbers]]) -> "Candidates":
        """Join some documents of each chunk, which are given by their numbers in it."""

        def joined(column: str, dtype: type[np.integer]) -> NDArray[Any]:
            parts = (getattr(index, column)[numbers] for _, index, numbers in chunks)
            return np.concatenate([np.empty(0, dtype), *parts])

        places = np.repeat(np.arange(len(chunks)), [len(numbers) for _, _, numbers in chunks])
        columns = joined("lines", np.uint32), joined("text_hashes", np.uint64), joined("lengths", np.int64)
        return cls(fetcher, [address for address, _, _ in chunks], places, *columns)

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, which: slice | NDArray[Any]) -> "Candidates":
        return replace(
            self, chunks=self.chunks[which], lines=self.lines[which], ids=self.ids[which], lengths=self.lengths[which]
        )

    def by_chunk(self) -> dict[ChunkAddress, Numbers]:
        """Give the candidates' numbers, chunk by chunk."""
        order = np.argsort(self.chunks, kind="stable")
        places, starts = np.unique(self.chunks[order], return_index=True)
        groups = np.split(order, starts)[1:]
        return {self.addresses[place]: numbers for place, numbers in zip(places.tolist(), groups, strict=True)}

    def visit(
        self,
        look: Callable[[Segment, OfChunk], T],
        filter_fields: tuple[str, ...] | None = (),
        values: NDArray[Any] | None = None,
    ) -> Iterator[tuple[Numbers, T]]:
        """Have the workers call `look` on each segment that holds candidates. Yields their numbers with its result.

        `filter_fields` are for `Segment.filter_lines`, and None means all. `values` has an item for each candidate.
        """
        fetcher, numbers_at = self.fetcher, self.by_chunk()
        catalog, workers = fetcher.catalog, fetcher.context.workers

        def of_chunk(address: ChunkAddress) -> OfChunk:
            numbers = numbers_at[address]
            own_values = None if values is None else values[numbers]
            return OfChunk(catalog.files[address.file], address, self.lines[numbers].tolist(), own_values)

        def ranges() -> Iterator[tuple[Request, list[OfChunk]]]:
            for number, of_file in itertools.groupby(sorted(numbers_at), lambda address: address.file):
                file, read_ranges = catalog.files[number], iter(catalog.read_ranges(number))
                for start, addresses in itertools.groupby(of_file, lambda address: address.range_start):
                    read_range = next(read_range for read_range in read_ranges if read_range.start == start)
                    chunks = list(map(of_chunk, addresses))
                    segments = [chunk.address.number for chunk in chunks]
                    yield Request(number, file, catalog.memo.layout(file), read_range, segments, {}, None), chunks

        if not numbers_at:
            return
        range_count = len({(address.file, address.range_start) for address in numbers_at})
        ranges_a_job = min(max(1, range_count // (4 * workers.count)), _MOST_RANGES_A_JOB)
        jobs = (
            _Visit(batch, catalog.reading, filter_fields, catalog.footers, look)
            for batch in batched(ranges(), ranges_a_job)
        )
        for _, results in workers.run(_visit, jobs):
            yield from ((numbers_at[address], result) for address, result in results.items())


@dataclass(frozen=True)
class _Visit(Generic[T]):
    ranges: list[tuple[Request, list[OfChunk]]]
    reading: Reading
    filter_fields: tuple[str, ...] | None
    footers: Folder
    look: Callable[[Segment, OfChunk], T]


def _visit(job: _Visit[T]) -> dict[ChunkAddress, T]:
    results = {}
    for request, chunks in job.ranges:
        wanted = dict(zip(request.segments, chunks, strict=True))
        read_range = request.read_range if request.layout else None  # a small file is one read range
        with (
            open_file(request.file, job.reading, job.filter_fields, request.layout, job.footers) as opened,
            contextlib.closing(segments_of(opened, read_range)) as segments,
        ):
            for number, segment in enumerate(itertools.islice(segments, max(wanted) + 1)):
                if number in wanted:
                    results[wanted[number].address] = job.look(segment, wanted[number])
    return results
