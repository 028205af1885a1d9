"""Walking the `spread` order: fetching chunks in the order of their first position, and working ahead."""

import functools
import heapq
import itertools
import math
import sys
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from tokenblend.selection.catalog import FileOrder, is_small
from tokenblend.selection.fetch import EVERY_SEGMENT, ChunkFetcher, FetchedChunk, Wanted
from tokenblend.selection.masks import Mask
from tokenblend.selection.place_table import PlaceTable
from tokenblend.selection.positions import FileShare, chunk_order, document_positions, file_shares, round_of
from tokenblend.selection.sampling import OrderedChunk, Step
from tokenblend.sources.segments import Strand
from tokenblend.store.chunks import ChunkIndex

_STEP_CHUNKS = 16
_MOST_GROWTH, _LEAST_GROWTH = 64, 1.25
_JUST_BEFORE = 1 - 1e-12
_SEGMENTS = 1 << 32
"""Packs a slot and a segment into one number: slot x this + segment."""


class _Turn(NamedTuple):
    """A file's next chunk. Turns sort by position."""

    position: float
    file: int
    number: int
    """How many of the file's chunks came before."""
    bytes_before: int = 0


class _FilePlan(NamedTuple):
    """How a file's chunks come: in a known order, from the head of a stream, or, for a small file, all at once."""

    ordered: range | None = None
    """Its part of `SpreadOrder.places`."""
    stream: Strand | None = None


class SpreadOrder:
    def __init__(self, fetcher: ChunkFetcher) -> None:
        self.fetcher, self._catalog = fetcher, fetcher.catalog
        self.places = array("q")
        """The packed slots and segments of the files planned so far, each file's in its order."""
        self._starts, self._stops = (array("q", [-1]) * len(self._catalog.files) for _ in range(2))
        self._streams: dict[int, Strand] = {}

    @functools.cached_property
    def shares(self) -> list[FileShare]:
        return file_shares(self._catalog.seed, self._catalog.files)

    @functools.cached_property
    def _file_order(self) -> FileOrder:
        return FileOrder(share.position(0.0) for share in self.shares)

    def first_turns(self) -> Iterator[_Turn]:
        return (_Turn(position, file, 0) for position, file in self._file_order)

    def steps(self, masks: Sequence[Mask], tokens: float, documents: float) -> Iterator[Step]:
        self._count(file for _, file in self._file_order)
        return _Walk(self, masks, tokens, documents).steps()

    def wanted_before(self, fraction: float, is_mine: Callable[[], bool]) -> Iterator[Wanted]:
        for turn in self.first_turns():
            if turn.position >= fraction:
                return
            is_stream = self._strands(turn.file)[0].segments is None
            if not is_stream or is_mine():
                self._count([turn.file])
                wanted = self.wanted(turn.file, 0, self.reach(turn, fraction))
                yield from (one for one in wanted if is_stream or is_mine())

    def _strands(self, file: int) -> Sequence[Strand]:
        return self._catalog.strands(file, self._file_order.upcoming(file)) or [Strand(0, segments=0)]

    def _count(self, files: Iterable[int]) -> None:
        """Learn the length of those of the files that are streams to be read through."""
        files = [file for file in files if self.shares[file].reads_through and not is_small(self._catalog.files[file])]
        self.fetcher.count_segments([(file, self._strands(file)[0]) for file in files])

    def plan(self, file: int) -> _FilePlan:
        if self._starts[file] < 0 and file not in self._streams and not is_small(self._catalog.files[file]):
            self._make_plan(file)
        if self._starts[file] < 0:
            return _FilePlan(stream=self._streams.get(file))
        return _FilePlan(range(self._starts[file], self._stops[file]))

    def _make_plan(self, file: int) -> None:
        strands = self._strands(file)
        if strands[0].segments is None and not self.shares[file].reads_through:
            self._streams[file] = strands[0]
            return
        counts = ((strand.slot, self._catalog.count(file, strand) or 0) for strand in strands)
        places = np.fromiter((slot * _SEGMENTS + number for slot, count in counts for number in range(count)), np.int64)
        self._starts[file], self._stops[file] = len(self.places), len(self.places) + len(places)
        self.places.frombytes(places[chunk_order(self._catalog.seed, self._catalog.files[file], len(places))].tobytes())

    def reach(self, turn: _Turn, horizon: float) -> int:
        """Count the file's chunks through the turn's, and on to `horizon`. For a stream, that is a guess."""
        plan, share, count = self.plan(turn.file), self.shares[turn.file], turn.number + 1
        if plan.stream:
            reached = turn.bytes_before / self._catalog.files[turn.file].size_bytes
            stride = reached / turn.number if reached else 1 / plan.stream.expected_segments
            if horizon >= 1:
                return sys.maxsize
            while share.position(reached := reached + stride) < horizon:
                count += 1
        chunks = len(plan.ordered or ())
        while count < chunks and share.position(round_of(count, share.lanes, chunks)[0]) < horizon:
            count += 1
        return count

    def wanted(self, file: int, start: int, stop: int) -> Iterator[Wanted]:
        """Yield a range of the file's chunks, counted in their order."""
        plan, strands = self.plan(file), iter(self._strands(file))
        if plan.ordered is None:
            yield file, next(strands), range(start, stop) if plan.stream else EVERY_SEGMENT
            return
        part = plan.ordered[start:stop]
        for slot, places in itertools.groupby(
            sorted(self.places[part.start : part.stop]), lambda one: one // _SEGMENTS
        ):
            yield file, next(strand for strand in strands if strand.slot == slot), [one % _SEGMENTS for one in places]

    def count_wanted(self, file: int, start: int, stop: int) -> int:
        """Guess how many chunks that range holds."""
        plan = self.plan(file)
        if plan.ordered is not None:
            return len(plan.ordered[start:stop])
        return min(stop - start, math.ceil(plan.stream.expected_segments)) if plan.stream else 1


class _Walk:
    """One pass over the order. What it yields follows from the input alone; only how far it fetches is a guess."""

    def __init__(self, order: SpreadOrder, masks: Sequence[Mask], tokens: float, documents: float) -> None:
        self._order, self._masks, self._tokens, self._documents = order, masks, tokens, documents
        self._catalog = order.fetcher.catalog
        self._turns = list(order.first_turns())
        self._fetched = PlaceTable(FetchedChunk, self._catalog.files)
        self._asked = array("q", [0]) * len(self._catalog.files)
        """By file: how many of its chunks have been asked for."""
        self._given: list[tuple[float, float, float]] = []
        """For each chunk not yet passed: its first and last position, and the part of the limit that it could meet."""
        self._met = 0.0
        """The part of the limit that the chunks before those could meet."""

    def steps(self) -> Iterator[Step]:
        while self._turns:
            turns = self._next_turns()
            self._met += sum(part for _, end, part in self._given if end <= turns[0].position)
            self._given = [one for one in self._given if one[1] > turns[0].position]
            if any(turn.number >= self._asked[turn.file] for turn in turns):
                self._fetch_ahead(turns)
            chunks = [chunk for turn in turns for chunk in self._take(turn)]
            yield Step(chunks, self._turns[0].position if self._turns else math.inf)

    def _next_turns(self) -> list[_Turn]:
        """Pop a step's turns: all that start first, and more if they are few."""
        turns: list[_Turn] = []
        while self._turns and (len(turns) < _STEP_CHUNKS or self._turns[0].position == turns[-1].position):
            turns.append(turn := heapq.heappop(self._turns))
            share, ordered = self._order.shares[turn.file], self._order.plan(turn.file).ordered
            if ordered and turn.number + 1 < len(ordered):
                start = round_of(turn.number + 1, share.lanes, len(ordered))[0]
                heapq.heappush(self._turns, _Turn(share.position(start), turn.file, turn.number + 1))
        return turns

    def _horizon(self, position: float) -> float:
        """Guess the position at which the limits are met, from what lies before `position`."""
        if self._tokens == self._documents == math.inf:
            return math.inf
        met = self._met + sum(
            part * min(1, (position - start) / (end - start) if end > start else 1) for start, end, part in self._given
        )
        return position * (_LEAST_GROWTH if met >= 1 else 1 / max(met, 1 / _MOST_GROWTH))

    def _fetch_ahead(self, turns: list[_Turn]) -> None:
        horizon = self._horizon(turns[0].position)
        latest = {turn.file: turn for turn in [*turns, *sorted(one for one in self._turns if one.position < horizon)]}
        before, chunks = self._asked[:], 0
        for file, turn in latest.items():
            if (reach := self._order.reach(turn, horizon)) > before[file]:
                chunks += self._order.count_wanted(file, before[file], reach)
                self._asked[file] = reach
        files = (file for file in latest if self._asked[file] > before[file])
        wanted = (one for file in files for one in self._order.wanted(file, before[file], self._asked[file]))
        for chunk in self._order.fetcher.towards(self._tokens, self._documents, self._masks, wanted, chunks):
            self._fetched.put(*chunk.place, chunk)

    def _take(self, turn: _Turn) -> Iterator[OrderedChunk]:
        plan, share = self._order.plan(turn.file), self._order.shares[turn.file]
        if plan.ordered:
            slot, segment = divmod(self._order.places[plan.ordered[turn.number]], _SEGMENTS)
            if chunk := self._fetched.get(turn.file, slot, segment):
                yield self._ordered(chunk, *round_of(turn.number, share.lanes, len(plan.ordered)))
        elif not plan.stream:
            yield from (self._ordered(chunk, 0.0, 1.0) for _, chunk in self._fetched.of_file(turn.file))
        elif chunk := self._fetched.get(turn.file, 0, turn.number):
            # A stream advances by the compressed bytes that it has used, whatever its text compresses to.
            size, bytes_after = self._catalog.files[turn.file].size_bytes, turn.bytes_before + chunk.memo.input_bytes
            heapq.heappush(
                self._turns, _Turn(share.position(bytes_after / size), turn.file, turn.number + 1, bytes_after)
            )
            yield self._ordered(chunk, turn.bytes_before / size, bytes_after / size, from_head=True)

    def _ordered(self, chunk: FetchedChunk, start: float, end: float, from_head: bool = False) -> OrderedChunk:
        share, summary = self._order.shares[chunk.place.file], chunk.summary
        end = max(start, end * _JUST_BEFORE)  # at the very end of a period, the position leaps to the next
        part = max(summary.free_tokens / self._tokens, summary.free_documents / self._documents)
        self._given.append((share.position(start), share.position(end), part))

        def positions(index: ChunkIndex) -> NDArray[np.float64]:
            return document_positions(self._catalog.seed, share, start, end, index.text_hashes)

        return OrderedChunk(msgspec.structs.replace(chunk, from_head=from_head), share.position(end), positions)
