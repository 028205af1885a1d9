"""Walking the sample order: fetching a source's chunks in the order of their first position, and working ahead.

A cap takes the documents of lowest position. Positions do not depend on the cap, which is why samples nest.

A stream has to be read from its start for any of its chunks. So it is read once to count them, once for its first
round, which tells how far the cap reaches, and once for the rest. One that is wanted whole is read just once.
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

from tokenblend.selection.catalog import FileOrder, is_small
from tokenblend.selection.fetch import EVERY_SEGMENT, ChunkFetcher, FetchedChunk, Wanted
from tokenblend.selection.file_memo import PlaceTable
from tokenblend.selection.filters.filter import Mask
from tokenblend.selection.order import (
    FileShare,
    chunk_order,
    chunks_before,
    document_positions,
    file_shares,
    round_of,
    round_width,
    stream_order,
)
from tokenblend.sources.segments import Strand
from tokenblend.store.chunks import ChunkIndex

_STEP_CHUNKS = 16

_MOST_GROWTH, _LEAST_GROWTH = 64, 1.25

_STREAM_MARGIN, _MOST_STREAM_MARGIN = 1.1, 3.0
"""How far past the horizon a stream is tokenized when it has to be read, so that it need not be read again."""

_HEAD_ROUNDS = 0.25
"""How much of a round is read from heads before the first guess. The decompressor reads ahead of a single chunk."""

_JUST_BEFORE = 1 - 1e-12

_SEGMENTS = 1 << 32
"""Packs a slot and a segment into one number: slot x this + segment."""


class OrderedChunk(NamedTuple):
    chunk: FetchedChunk
    end: float
    """None of its documents lies beyond this."""
    positions: Callable[[ChunkIndex], NDArray[np.float64]]


class Step(NamedTuple):
    chunks: list[OrderedChunk]
    frontier: float
    """No document of a later step lies before this."""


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
    """Its part of `SampleOrder.places`."""
    head: Strand | None = None


class SampleOrder:
    def __init__(self, fetcher: ChunkFetcher) -> None:
        self.fetcher, self._catalog = fetcher, fetcher.catalog
        self.places = array("q")
        """The packed slots and segments of the files planned so far, each file's in its order."""
        self._starts, self._stops = (array("q", [-1]) * len(self._catalog.files) for _ in range(2))
        self._heads: dict[int, Strand] = {}

    @functools.cached_property
    def shares(self) -> list[FileShare]:
        return file_shares(self._catalog.seed, self._catalog.files, self._catalog.heads_only)

    @functools.cached_property
    def _file_order(self) -> FileOrder:
        return FileOrder(share.position(0.0) for share in self.shares)

    def first_turns(self) -> Iterator[_Turn]:
        return (_Turn(position, file, 0) for position, file in self._file_order)

    def steps(self, masks: Sequence[Mask], tokens: float, documents: float) -> Iterator[Step]:
        """Fetch the chunks in order. The limits only say how far to work ahead, never what comes."""
        return _Walk(self, masks, tokens, documents).steps()

    def wanted_before(self, horizon: float, is_mine: Callable[[], bool]) -> Iterator[Wanted]:
        """List the strands that a sample of that size needs. `is_mine` is asked once for each, in a fixed order."""
        turns = itertools.takewhile(lambda turn: turn.position < horizon, self.first_turns())
        mine = [turn for turn in turns if not self.is_stream(turn.file) or is_mine()]
        whole, partly = self.uncounted((turn.file for turn in mine), horizon)
        self.fetcher.count_segments(partly)
        parts = (
            wanted
            for turn in mine
            if turn.file not in whole
            for wanted in self.wanted(turn.file, 0, self.reach(turn, horizon))
            if self.is_stream(turn.file) or is_mine()
        )
        return itertools.chain(((file, strand, EVERY_SEGMENT) for file, strand in whole.items()), parts)

    def _strands(self, file: int) -> Sequence[Strand]:
        return self._catalog.strands(file, self._file_order.upcoming(file)) or [Strand(0, segments=0)]

    def is_stream(self, file: int) -> bool:
        return not is_small(self._catalog.files[file]) and self._strands(file)[0].segments is None

    def needs_count(self, file: int) -> bool:
        """Tell whether the file has to be read through before its chunks can be put in order."""
        if self._catalog.heads_only or self._starts[file] >= 0 or not self.is_stream(file):
            return False
        return self._catalog.count(file, self._strands(file)[0]) is None

    def uncounted(self, files: Iterable[int], horizon: float) -> tuple[dict[int, Strand], dict[int, Strand]]:
        """Give the streams of unknown length: those that lie wholly before `horizon`, and the others."""
        whole: dict[int, Strand] = {}
        partly: dict[int, Strand] = {}
        for file in filter(self.needs_count, files):
            (whole if self.shares[file].position(_JUST_BEFORE) < horizon else partly)[file] = self._strands(file)[0]
        return whole, partly

    def plan(self, file: int) -> _FilePlan:
        if self._starts[file] < 0 and file not in self._heads and not is_small(self._catalog.files[file]):
            self._make_plan(file)
        if self._starts[file] < 0:
            return _FilePlan(head=self._heads.get(file))
        return _FilePlan(range(self._starts[file], self._stops[file]))

    def _make_plan(self, number: int) -> None:
        catalog, file, strands = self._catalog, self._catalog.files[number], self._strands(number)
        if self.is_stream(number) and catalog.heads_only:
            self._heads[number] = strands[0]
            return
        counts = ((strand.slot, catalog.count(number, strand) or 0) for strand in strands)
        places = np.fromiter(
            (slot * _SEGMENTS + segment for slot, count in counts for segment in range(count)), np.int64
        )
        if self.is_stream(number):
            ordered = places[stream_order(catalog.seed, file, self.shares[number], len(places))]
        else:
            ordered = places[chunk_order(catalog.seed, file, len(places))]
        if catalog.heads_only:  # each strand keeps its turns, and gives its segments from its start
            ordered[np.argsort(ordered // _SEGMENTS, kind="stable")] = places
        self._starts[number], self._stops[number] = len(self.places), len(self.places) + len(places)
        self.places.frombytes(ordered.tobytes())

    def reach(self, turn: _Turn, horizon: float) -> int:
        """Count the file's chunks through the turn's, and on to `horizon`. From a stream's head, that is a guess."""
        plan, share, count = self.plan(turn.file), self.shares[turn.file], turn.number + 1
        if not plan.head:
            return chunks_before(share, len(plan.ordered or ()), horizon, count)
        if horizon >= 1:
            return sys.maxsize
        reached = turn.bytes_before / self._catalog.files[turn.file].size_bytes
        stride = reached / turn.number if reached else 1 / plan.head.expected_segments
        while share.position(reached := reached + stride) < horizon:
            count += 1
        return count

    def wanted(self, file: int, start: int, stop: int) -> Iterator[Wanted]:
        """Yield a range of the file's chunks, counted in their order."""
        plan, strands = self.plan(file), iter(self._strands(file))
        if plan.ordered is None:
            yield file, next(strands), range(start, stop) if plan.head else EVERY_SEGMENT
            return
        part = plan.ordered[start:stop]
        in_input_order = sorted(self.places[part.start : part.stop])
        for slot, places in itertools.groupby(in_input_order, lambda place: place // _SEGMENTS):
            strand = next(strand for strand in strands if strand.slot == slot)
            yield file, strand, [place % _SEGMENTS for place in places]

    def count_wanted(self, file: int, start: int, stop: int) -> int:
        """Guess how many chunks that range holds."""
        plan = self.plan(file)
        if plan.ordered is not None:
            return len(plan.ordered[start:stop])
        return min(stop - start, math.ceil(plan.head.expected_segments)) if plan.head else 1


class _Walk:
    """One pass over the order. What it yields follows from the input alone; only how far it fetches is a guess."""

    def __init__(self, order: SampleOrder, masks: Sequence[Mask], tokens: float, documents: float) -> None:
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
        first = _HEAD_ROUNDS * round_width(self._catalog.files) if self._catalog.heads_only else 0.0
        self._horizon = math.inf if tokens == documents == math.inf else first
        """The position at which the limits are expected to be met."""
        self._margin = _STREAM_MARGIN

    def steps(self) -> Iterator[Step]:
        while self._turns:
            position = self._turns[0].position
            self._met += sum(part for _, end, part in self._given if end <= position)
            self._given = [given for given in self._given if given[1] > position]
            if position >= self._horizon:
                self._move_horizon(position)
            turns = self._next_turns()
            if any(turn.number >= self._asked[turn.file] for turn in turns):
                self._fetch_ahead(turns)
            chunks = [chunk for turn in turns for chunk in self._take(turn)]
            yield Step(chunks, self._turns[0].position if self._turns else math.inf)

    def _move_horizon(self, position: float) -> None:
        """Guess anew from what lies before `position`."""
        met = self._met + sum(
            part * min(1, (position - start) / (end - start) if end > start else 1) for start, end, part in self._given
        )
        self._horizon = position * (_LEAST_GROWTH if met >= 1 else 1 / max(met, 1 / _MOST_GROWTH))
        if met >= _LEAST_GROWTH:  # `dedup` is skipping many, so there is no telling how far it will go
            self._margin = min(self._margin**4, _MOST_STREAM_MARGIN)

    def _next_turns(self) -> list[_Turn]:
        """Pop a step's turns: all that start first, and more if they are few."""
        turns: list[_Turn] = []
        while self._turns and (len(turns) < _STEP_CHUNKS or self._turns[0].position == turns[-1].position):
            if self._order.needs_count(self._turns[0].file):
                self._count(self._turns_before(max(self._horizon, math.nextafter(self._turns[0].position, math.inf))))
            turn = heapq.heappop(self._turns)
            turns.append(turn)
            share, ordered = self._order.shares[turn.file], self._order.plan(turn.file).ordered
            if ordered and turn.number + 1 < len(ordered):
                start = round_of(turn.number + 1, share.lanes, len(ordered))[0]
                heapq.heappush(self._turns, _Turn(share.position(start), turn.file, turn.number + 1))
        return turns

    def _turns_before(self, position: float) -> list[_Turn]:
        return sorted(turn for turn in self._turns if turn.position < position)

    def _count(self, turns: list[_Turn]) -> None:
        """Read through those of the turns' files whose length is unknown."""
        whole, partly = self._order.uncounted((turn.file for turn in turns), self._horizon)
        chunks = sum(math.ceil(strand.expected_segments) for strand in whole.values())
        self._fetch(((file, strand, EVERY_SEGMENT) for file, strand in whole.items()), chunks)
        for file in whole:
            self._asked[file] = sys.maxsize
        self._order.fetcher.count_segments(partly)

    def _fetch_ahead(self, turns: list[_Turn]) -> None:
        upcoming = self._turns_before(self._horizon)
        self._count(upcoming)
        latest = {turn.file: turn for turn in [*turns, *upcoming]}
        before, chunks = self._asked[:], 0
        for file, turn in latest.items():
            reach = self._order.reach(turn, self._horizon)
            if reach <= before[file]:
                continue
            if self._order.is_stream(file) and not self._is_stored(file, before[file], reach):
                reach = self._order.reach(turn, self._horizon * self._margin)
                if self._catalog.heads_only:  # there `reach` is a guess, which may fall short time and again
                    reach = max(reach, 3 * before[file] // 2)
            chunks += self._order.count_wanted(file, before[file], reach)
            self._asked[file] = reach
        files = (file for file in latest if self._asked[file] > before[file])
        self._fetch(
            (part for file in files for part in self._order.wanted(file, before[file], self._asked[file])), chunks
        )

    def _is_stored(self, file: int, start: int, stop: int) -> bool:
        known = self._catalog.memo.strand(self._catalog.files[file], 0).chunks
        return all(segment in known for *_, segments in self._order.wanted(file, start, stop) for segment in segments)

    def _fetch(self, wanted: Iterable[Wanted], chunks: int) -> None:
        if chunks:
            for chunk in self._order.fetcher.towards(self._tokens, self._documents, self._masks, wanted, chunks):
                self._fetched.put(*chunk.place, chunk)

    def _take(self, turn: _Turn) -> Iterator[OrderedChunk]:
        plan, share = self._order.plan(turn.file), self._order.shares[turn.file]
        if plan.ordered:
            slot, segment = divmod(self._order.places[plan.ordered[turn.number]], _SEGMENTS)
            if chunk := self._fetched.get(turn.file, slot, segment):
                yield self._ordered(chunk, *round_of(turn.number, share.lanes, len(plan.ordered)))
        elif not plan.head:
            yield from (self._ordered(chunk, 0.0, 1.0) for _, chunk in self._fetched.of_file(turn.file))
        elif chunk := self._fetched.get(turn.file, 0, turn.number):
            # A stream advances by the compressed bytes that it has used, whatever its text compresses to.
            size, bytes_after = self._catalog.files[turn.file].size_bytes, turn.bytes_before + chunk.memo.input_bytes
            heapq.heappush(
                self._turns, _Turn(share.position(bytes_after / size), turn.file, turn.number + 1, bytes_after)
            )
            yield self._ordered(chunk, turn.bytes_before / size, bytes_after / size)

    def _ordered(self, chunk: FetchedChunk, start: float, end: float) -> OrderedChunk:
        share, summary = self._order.shares[chunk.place.file], chunk.summary
        end = max(start, end * _JUST_BEFORE)  # at the very end of a period, the position leaps to the next
        part = max(summary.free_tokens / self._tokens, summary.free_documents / self._documents)
        self._given.append((share.position(start), share.position(end), part))

        def positions(index: ChunkIndex) -> NDArray[np.float64]:
            return document_positions(self._catalog.seed, share, start, end, index.text_hashes)

        return OrderedChunk(chunk, share.position(end), positions)
