"""Going through a source's chunks in the sample order, which `order` defines.

`SampleOrder` knows each file's chunks in their order, and `_Walk` merges the files by position. What comes follows from
the input and the seed alone. `_WorkAhead` only guesses how far to fetch, to keep the workers busy: it moves no sample.

A stream is a file that has to be read from its start for any of its chunks. So it is read once to count them, once for
its first chunks, which tell how far the cap reaches, and once for the rest. One that is wanted whole is read just once.
"""

import functools
import heapq
import itertools
import math
import sys
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenblend.fs.spill import DiskTable
from tokenblend.selection.catalog import SortedFiles, is_small
from tokenblend.selection.fetch import EVERY_CHUNK, ChunkFetcher, FetchedChunk, Wanted
from tokenblend.selection.file_memo import ChunkAddress
from tokenblend.selection.filters.filter import Filter
from tokenblend.selection.order import (
    FileShare,
    chunk_bounds,
    chunk_order,
    chunks_before,
    document_positions,
    file_shares,
    smallest_sample,
    stream_order,
)
from tokenblend.sources.segments import ReadRange
from tokenblend.store.chunks import ChunkIndex

_STRETCH_CHUNKS = 16

_MOST_GROWTH, _LEAST_GROWTH = 64, 1.25
"""The factors by which the horizon may move at once."""

_STREAM_MARGIN, _MOST_STREAM_MARGIN = 1.1, 3.0
"""How far past the horizon a stream is tokenized when it has to be read, so that it need not be read again."""

_FIRST_HEADS = 0.25
"""The part of the smallest sample that is read from heads before the first guess. Decompressors read ahead."""

_JUST_BEFORE = 1 - 1e-12

_RANGE_FACTOR = 1 << 32
"""Packs a chunk's address within its file into one integer: `range_start` x this + `number`."""


class OrderedChunk(NamedTuple):
    chunk: FetchedChunk
    start: float
    end: float
    """Its documents' positions lie between these."""
    positions: Callable[[ChunkIndex], NDArray[np.float64]]


class Stretch(NamedTuple):
    """The next few chunks of the order."""

    chunks: list[OrderedChunk]
    frontier: float
    """No document of a later stretch lies before this position."""


class _Cursor(NamedTuple):
    """A file's next chunk. Cursors sort by position."""

    position: float
    file: int
    rank: int = 0
    """How many of the file's chunks came before."""
    bytes_before: int = 0


class _FilePlan(NamedTuple):
    """How a file's chunks come. With neither field, the file is small, and they come all at once."""

    shuffled: range | None = None
    """They come in a known order, which is this part of the packed addresses."""
    head: ReadRange | None = None
    """They come as they lie in this stream, under `sampling: quick`. How many there are is not known."""


class SampleOrder:
    """The order of one listing's chunks. Files are given by their numbers, and opened only when they are due."""

    def __init__(self, fetcher: ChunkFetcher) -> None:
        self.fetcher, self.catalog = fetcher, fetcher.catalog
        self._packed = array("q")
        """The addresses of the chunks of the files that have been shuffled so far, each file's in its order."""
        self._starts = array("q", [-1]) * len(self.catalog.files)
        self._stops = array("q", [-1]) * len(self.catalog.files)
        """By file: its part of those."""
        self._heads: dict[int, ReadRange] = {}
        self._are_streams: list[bool | None] = [None] * len(self.catalog.files)

    def walk(self, filters: Sequence[Filter], tokens: float, documents: float) -> Iterator[Stretch]:
        """Fetch the chunks in order. The limits only say how far to work ahead, never what comes."""
        return _Walk(self, filters, tokens, documents).stretches()

    def wanted_before(self, horizon: float, is_mine: Callable[[], bool]) -> Iterator[Wanted]:
        """List one rank's part of a sample of that size. `is_mine` is asked once a read range, in a fixed order."""
        cursors = itertools.takewhile(lambda cursor: cursor.position < horizon, self.first_cursors())
        mine = [cursor for cursor in cursors if not self.is_stream(cursor.file) or is_mine()]
        whole, partly = self.uncounted((cursor.file for cursor in mine), horizon)
        self.fetcher.count_chunks(partly)

        def listed() -> Iterator[Wanted]:
            for file, read_range in whole.items():
                yield Wanted(file, read_range, EVERY_CHUNK)
            for cursor in mine:
                if cursor.file in whole:
                    continue
                for wanted in self.wanted(cursor.file, 0, self.reach(cursor, horizon)):
                    if self.is_stream(cursor.file) or is_mine():
                        yield wanted

        return listed()

    def lie_before(self, horizon: float, address: ChunkAddress, index: ChunkIndex) -> NDArray[np.bool_]:
        """Tell which documents of a chunk that a rank has fetched are in a sample of that size."""
        file, bounds = address.file, (0.0, 1.0)
        if horizon >= 1:
            return np.ones(len(index.lines), bool)
        shuffled, head = self.plan(file)
        if head:  # a guess, since its chunks' sizes are not known here
            bounds = address.number / head.expected_segments, (address.number + 1) / head.expected_segments
        elif shuffled:
            place = self._packed.index(address.range_start * _RANGE_FACTOR + address.number, shuffled.start)
            bounds = chunk_bounds(self.shares[file], place - shuffled.start, len(shuffled))
        return document_positions(self.catalog.seed, self.shares[file], *bounds, index.text_hashes) < horizon

    @functools.cached_property
    def shares(self) -> list[FileShare]:
        return file_shares(self.catalog.seed, self.catalog.files, self.catalog.heads_only)

    @functools.cached_property
    def _by_position(self) -> SortedFiles:
        return SortedFiles(share.position(0.0) for share in self.shares)

    def first_cursors(self) -> Iterator[_Cursor]:
        return (_Cursor(position, file) for position, file in self._by_position)

    def _read_ranges(self, file: int) -> Sequence[ReadRange]:
        return self.catalog.read_ranges(file, self._by_position.upcoming(file)) or [ReadRange(0, segments=0)]

    def is_stream(self, file: int) -> bool:
        is_stream = self._are_streams[file]
        if is_stream is None:
            is_stream = not is_small(self.catalog.files[file]) and self._read_ranges(file)[0].segments is None
            self._are_streams[file] = is_stream
        return is_stream

    def needs_count(self, file: int) -> bool:
        """Tell whether the file has to be read through before its chunks can be put in order."""
        if self.catalog.heads_only or self._starts[file] >= 0 or not self.is_stream(file):
            return False
        return self.catalog.count(file, self._read_ranges(file)[0]) is None

    def uncounted(self, files: Iterable[int], horizon: float) -> tuple[dict[int, ReadRange], dict[int, ReadRange]]:
        """Give the streams of unknown length: those that lie wholly before `horizon`, and the others."""
        whole, partly = {}, {}
        for file in filter(self.needs_count, files):
            if self.shares[file].position(_JUST_BEFORE) < horizon:
                whole[file] = self._read_ranges(file)[0]
            else:
                partly[file] = self._read_ranges(file)[0]
        return whole, partly

    def plan(self, file: int) -> _FilePlan:
        if self._starts[file] < 0 and file not in self._heads and not is_small(self.catalog.files[file]):
            self._make_plan(file)
        if self._starts[file] < 0:
            return _FilePlan(head=self._heads.get(file))
        return _FilePlan(shuffled=range(self._starts[file], self._stops[file]))

    def _make_plan(self, file: int) -> None:
        if self.catalog.heads_only and self.is_stream(file):
            self._heads[file] = self._read_ranges(file)[0]
            return
        shuffled = self._shuffle(file)
        self._starts[file], self._stops[file] = len(self._packed), len(self._packed) + len(shuffled)
        self._packed.frombytes(shuffled.tobytes())

    def _shuffle(self, file: int) -> NDArray[np.int64]:
        catalog = self.catalog
        packed = (
            read_range.start * _RANGE_FACTOR + number
            for read_range in self._read_ranges(file)
            for number in range(catalog.count(file, read_range) or 0)
        )
        in_input_order = np.fromiter(packed, np.int64)
        if self.is_stream(file):
            order = stream_order(catalog.seed, catalog.files[file], self.shares[file], len(in_input_order))
        else:
            order = chunk_order(catalog.seed, catalog.files[file], len(in_input_order))
        shuffled = in_input_order[order]
        if catalog.heads_only:  # each read range keeps its ranks, and fills them from its start
            shuffled[np.argsort(shuffled // _RANGE_FACTOR, kind="stable")] = in_input_order
        return shuffled

    def address(self, cursor: _Cursor) -> ChunkAddress:
        """Give the address of the next chunk of a shuffled file."""
        return ChunkAddress(cursor.file, *divmod(self._packed[self._starts[cursor.file] + cursor.rank], _RANGE_FACTOR))

    def reach(self, cursor: _Cursor, horizon: float) -> int:
        """Count the file's chunks through the cursor's, and on to `horizon`. From a stream's head, that is a guess."""
        plan, share, count = self.plan(cursor.file), self.shares[cursor.file], cursor.rank + 1
        if not plan.head:
            return chunks_before(share, len(plan.shuffled or ()), horizon, count)
        if horizon >= 1:
            return sys.maxsize
        part_read = cursor.bytes_before / self.catalog.files[cursor.file].size_bytes
        part_a_chunk = part_read / cursor.rank if part_read else 1 / plan.head.expected_segments
        part_read += part_a_chunk
        while share.position(part_read) < horizon:
            part_read += part_a_chunk
            count += 1
        return count

    def wanted(self, file: int, start: int, stop: int) -> Iterator[Wanted]:
        """Yield the file's chunks of the ranks from `start` to before `stop`, by read range."""
        plan, read_ranges = self.plan(file), iter(self._read_ranges(file))
        if plan.shuffled is None:
            yield Wanted(file, next(read_ranges), range(start, stop) if plan.head else EVERY_CHUNK)
            return
        part = plan.shuffled[start:stop]
        in_input_order = sorted(self._packed[part.start : part.stop])
        for range_start, of_range in itertools.groupby(in_input_order, lambda packed: packed // _RANGE_FACTOR):
            read_range = next(read_range for read_range in read_ranges if read_range.start == range_start)
            yield Wanted(file, read_range, [packed % _RANGE_FACTOR for packed in of_range])

    def count_wanted(self, file: int, start: int, stop: int) -> int:
        """Guess how many chunks `wanted` gives."""
        plan = self.plan(file)
        if plan.shuffled is not None:
            return len(plan.shuffled[start:stop])
        return min(stop - start, math.ceil(plan.head.expected_segments)) if plan.head else 1


class _Walk:
    """One pass over the order: it merges the files' chunks by their first positions."""

    def __init__(self, order: SampleOrder, filters: Sequence[Filter], tokens: float, documents: float) -> None:
        self._order = order
        self._cursors = list(order.first_cursors())
        """A heap, with a cursor for each file that has chunks left."""
        self._ahead = _WorkAhead(order, self._cursors, filters, tokens, documents)

    def stretches(self) -> Iterator[Stretch]:
        while self._cursors:
            self._ahead.move_to(self._frontier())
            due = self._pop_due()
            self._ahead.fetch(due)
            chunks = [chunk for cursor in due for chunk in self._chunks_at(cursor)]
            self._ahead.note(chunks)
            yield Stretch(chunks, self._frontier())

    def _frontier(self) -> float:
        return self._cursors[0].position if self._cursors else math.inf

    def _pop_due(self) -> list[_Cursor]:
        """Pop the cursors of a stretch: all that start first, and more if they are few."""
        due: list[_Cursor] = []
        while self._cursors and (len(due) < _STRETCH_CHUNKS or self._cursors[0].position == due[-1].position):
            if self._order.needs_count(self._cursors[0].file):
                self._ahead.count_streams_through(self._frontier())
            cursor = heapq.heappop(self._cursors)
            due.append(cursor)
            shuffled = self._order.plan(cursor.file).shuffled
            if shuffled and cursor.rank + 1 < len(shuffled):
                start, _ = chunk_bounds(self._order.shares[cursor.file], cursor.rank + 1, len(shuffled))
                self._push_next(cursor, start)
        return due

    def _push_next(self, cursor: _Cursor, within_file: float, bytes_before: int = 0) -> None:
        position = self._order.shares[cursor.file].position(within_file)
        heapq.heappush(self._cursors, _Cursor(position, cursor.file, cursor.rank + 1, bytes_before))

    def _chunks_at(self, cursor: _Cursor) -> Iterator[OrderedChunk]:
        """Yield the cursor's chunk, or all of a small file's. Where no record starts, there is none."""
        file, fetched = cursor.file, self._ahead.fetched
        plan = self._order.plan(file)
        if plan.shuffled:
            if chunk := fetched.get(self._order.address(cursor)):
                yield self._ordered(chunk, *chunk_bounds(self._order.shares[file], cursor.rank, len(plan.shuffled)))
        elif plan.head:
            if chunk := fetched.get(ChunkAddress(file, 0, cursor.rank)):
                # A stream advances by the compressed bytes that it has used, whatever its text compresses to.
                size_bytes = self._order.catalog.files[file].size_bytes
                bytes_after = cursor.bytes_before + chunk.memo.input_bytes
                self._push_next(cursor, bytes_after / size_bytes, bytes_after)
                yield self._ordered(chunk, cursor.bytes_before / size_bytes, bytes_after / size_bytes)
        else:
            for chunk in fetched.between(ChunkAddress(file), ChunkAddress(file + 1)):
                yield self._ordered(chunk, 0.0, 1.0)

    def _ordered(self, chunk: FetchedChunk, start: float, end: float) -> OrderedChunk:
        """Give a chunk its positions in the source, from its bounds in its file."""
        seed, share = self._order.catalog.seed, self._order.shares[chunk.address.file]
        end = max(start, end * _JUST_BEFORE)  # at the very end of a period, the position leaps to the next

        def positions(index: ChunkIndex) -> NDArray[np.float64]:
            return document_positions(seed, share, start, end, index.text_hashes)

        return OrderedChunk(chunk, share.position(start), share.position(end), positions)


class _WorkAhead:
    """Fetches a walk's chunks up to the horizon: the position at which the limits are expected to be met."""

    def __init__(
        self, order: SampleOrder, cursors: list[_Cursor], filters: Sequence[Filter], tokens: float, documents: float
    ) -> None:
        self._order, self._catalog = order, order.catalog
        self._cursors = cursors
        """The walk's own heap, which is only read here."""
        self._filters, self._tokens, self._documents = filters, tokens, documents
        self.fetched = DiskTable(FetchedChunk)
        self._asked = array("q", [0]) * len(self._catalog.files)
        """By file: how many of its chunks have been asked for."""
        self._unpassed: list[tuple[float, float, float]] = []
        """For each chunk that reaches past the walk: its start, its end, and the part of the limit that it meets."""
        self._met = 0.0
        """The part of the limit that the passed chunks meet."""
        self._margin = _STREAM_MARGIN
        if tokens == documents == math.inf:
            self._horizon = math.inf
        elif self._catalog.heads_only:
            self._horizon = _FIRST_HEADS * smallest_sample(self._catalog.files)
        else:
            self._horizon = 0.0

    def note(self, chunks: list[OrderedChunk]) -> None:
        for chunk, start, end, _ in chunks:
            part = max(chunk.summary.free_tokens / self._tokens, chunk.summary.free_documents / self._documents)
            self._unpassed.append((start, end, part))

    def move_to(self, position: float) -> None:
        """Follow the walk. Once it reaches the horizon, guess a new one from what lies behind it."""
        self._met += sum(part for _, end, part in self._unpassed if end <= position)
        self._unpassed = [(start, end, part) for start, end, part in self._unpassed if end > position]
        if position < self._horizon:
            return
        met = self._met + sum(part * _passed(position, start, end) for start, end, part in self._unpassed)
        growth = _LEAST_GROWTH if met >= 1 else 1 / max(met, 1 / _MOST_GROWTH)
        self._horizon = position * growth
        if met >= _LEAST_GROWTH:  # `dedup` is skipping many, so there is no telling how far it will go
            self._margin = min(self._margin**4, _MOST_STREAM_MARGIN)

    def fetch(self, due: list[_Cursor]) -> None:
        """See that the due chunks are there. If any is not, fetch all that begin before the horizon with it."""
        if all(cursor.rank < self._asked[cursor.file] for cursor in due):
            return
        upcoming = self._cursors_before(self._horizon)
        self._count_streams(upcoming)
        furthest = {cursor.file: cursor for cursor in [*due, *upcoming]}
        before, chunks = self._asked[:], 0
        for file, cursor in furthest.items():
            self._asked[file] = self._chunks_to_ask(cursor, before[file])
            if self._asked[file] > before[file]:
                chunks += self._order.count_wanted(file, before[file], self._asked[file])
        files = (file for file in furthest if self._asked[file] > before[file])
        wanted = (self._order.wanted(file, before[file], self._asked[file]) for file in files)
        self._fetch(itertools.chain.from_iterable(wanted), chunks)

    def _chunks_to_ask(self, cursor: _Cursor, asked: int) -> int:
        """Say how many of the file's chunks to have asked for, given how many have been."""
        reach = self._order.reach(cursor, self._horizon)
        if reach <= asked:
            return asked
        if not self._order.is_stream(cursor.file) or self._are_stored(cursor.file, asked, reach):
            return reach
        reach = self._order.reach(cursor, self._horizon * self._margin)
        if self._catalog.heads_only:  # there `reach` is a guess, which may fall short time and again
            return max(reach, 3 * asked // 2)
        return reach

    def _are_stored(self, stream: int, start: int, stop: int) -> bool:
        known = self._catalog.memo.of_range(self._catalog.files[stream], 0).chunks
        return all(number in known for wanted in self._order.wanted(stream, start, stop) for number in wanted.numbers)

    def count_streams_through(self, position: float) -> None:
        """Count the chunks of the streams that begin at `position`, and of those that will be due soon."""
        self._count_streams(self._cursors_before(max(self._horizon, math.nextafter(position, math.inf))))

    def _count_streams(self, cursors: list[_Cursor]) -> None:
        """Read through those of the cursors' files whose length is unknown, and keep what is wanted whole."""
        whole, partly = self._order.uncounted((cursor.file for cursor in cursors), self._horizon)
        chunks = sum(math.ceil(read_range.expected_segments) for read_range in whole.values())
        self._fetch((Wanted(file, read_range, EVERY_CHUNK) for file, read_range in whole.items()), chunks)
        for file in whole:
            self._asked[file] = sys.maxsize
        self._order.fetcher.count_chunks(partly)

    def _cursors_before(self, position: float) -> list[_Cursor]:
        return sorted(cursor for cursor in self._cursors if cursor.position < position)

    def _fetch(self, wanted: Iterable[Wanted], chunks: int) -> None:
        if chunks:
            for chunk in self._order.fetcher.towards(self._tokens, self._documents, self._filters, wanted, chunks):
                self.fetched.put(chunk.address, chunk)


def _passed(position: float, start: float, end: float) -> float:
    """Give the part of an interval that lies before `position`."""
    return min(1, (position - start) / (end - start)) if end > start else 1
