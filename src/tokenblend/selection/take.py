"""Taking a source's documents in sample order until a limit is met."""

import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import msgspec
import numpy as np
from numpy.typing import NDArray

from tokenblend.fs.spill import Spool
from tokenblend.hashing import HashSet
from tokenblend.selection.fetch import ChunkFetcher, FetchedChunk
from tokenblend.selection.filters.filter import Mask
from tokenblend.selection.walk import OrderedChunk, SampleOrder, Step
from tokenblend.store.chunks import ChunkIndex, read_index
from tokenblend.store.records import Pick, unpacked


class ConsumedChunk(msgspec.Struct, array_like=True):
    chunk: FetchedChunk
    pick: Pick | None
    duplicates: int


def _no_chunks() -> Spool[ConsumedChunk]:
    return Spool(ConsumedChunk, key=operator.attrgetter("chunk.place"))


@dataclass
class DocumentSelection:
    consumed: Spool[ConsumedChunk] = field(default_factory=_no_chunks)
    """They are read in input order."""
    tokens: int = 0
    documents: int = 0
    exhausted: bool = True
    repeated: tuple[int, int] = (0, 0)
    """The tokens and documents among these that earlier stages have too."""

    def add(
        self, chunk: FetchedChunk, chosen: NDArray[np.bool_] | None, documents: int, tokens: int, duplicates: int = 0
    ) -> None:
        pick = None
        if documents:
            bits = None if chosen is None or documents == chunk.summary.documents else np.packbits(chosen).tobytes()
            pick = Pick(chunk.memo.key, chunk.summary.content, documents, tokens, bits)
            self.tokens += tokens
            self.documents += documents
        self.consumed.append(ConsumedChunk(chunk, pick, duplicates))

    def add_whole(self, chunk: FetchedChunk) -> None:
        """Add the documents that no mask covers."""
        summary = chunk.summary
        chosen = ~unpacked(summary.covered, summary.documents) if summary.covered else None
        self.add(chunk, chosen, summary.free_documents, summary.free_tokens)

    def add_repeats(self, more: "DocumentSelection") -> None:
        """Join a selection of other documents of the same source, which earlier stages have too."""
        pairs = self.beside(more)
        self.consumed, self.tokens, self.documents = _no_chunks(), 0, 0
        for pair in pairs:
            both = list(filter(None, pair))
            chunk, picks = both[-1].chunk, [one.pick for one in both if one.pick]
            chosen = np.any([pick.chosen(chunk.summary.documents) for pick in picks], axis=0) if picks else None
            documents, tokens = sum(pick.documents for pick in picks), sum(pick.tokens for pick in picks)
            self.add(chunk, chosen, documents, tokens, sum(one.duplicates for one in both))
        self.exhausted = more.exhausted
        self.repeated = (self.repeated[0] + more.tokens, self.repeated[1] + more.documents)

    def picks(self) -> Iterator[Pick]:
        return (one.pick for one in self.consumed if one.pick)

    def beside(self, other: "DocumentSelection") -> Iterator[tuple[ConsumedChunk | None, ConsumedChunk | None]]:
        """Go through the places that either consumed, in input order, and give what each has there."""
        return _paired(iter(self.consumed), iter(other.consumed))


def _paired(
    left: Iterator[ConsumedChunk], right: Iterator[ConsumedChunk]
) -> Iterator[tuple[ConsumedChunk | None, ConsumedChunk | None]]:
    other = next(right, None)
    for one in left:
        while other and other.chunk.place < one.chunk.place:
            yield None, other
            other = next(right, None)
        if other and other.chunk.place == one.chunk.place:
            yield one, other
            other = next(right, None)
        else:
            yield one, None
    while other:
        yield None, other
        other = next(right, None)


@dataclass(frozen=True)
class Seen:
    """The ids that `dedup` skips: those that earlier sources took, and those that this one has taken so far."""

    earlier: HashSet = field(default_factory=HashSet)
    own: HashSet = field(default_factory=HashSet)


def read_indexes(fetcher: ChunkFetcher, keys: Iterable[str]) -> list[ChunkIndex]:
    folder = fetcher.blank_job.chunks
    if folder.is_local:
        return [read_index(folder, key) for key in keys]
    with ThreadPoolExecutor(16) as pool:
        return list(pool.map(lambda key: read_index(folder, key), keys))


def take(
    order: SampleOrder,
    masks: Sequence[Mask],
    max_tokens: int | None,
    max_documents: int | None,
    seen: Seen | None = None,
) -> DocumentSelection:
    """Take a prefix of the sample order, without what the masks cover, and without repeats if `seen` is given."""
    taken, fetcher = DocumentSelection(), order.fetcher
    fetcher.progress.restart()
    if max_tokens is None and max_documents is None:
        # Quicker than walking the order, which only `dedup` then needs.
        for chunk in fetcher.everything(masks):
            if seen is None:
                taken.add_whole(chunk)
        if seen is None:
            return taken
        fetcher.progress.restart()
    taker = _Taker(fetcher, max_tokens or math.inf, max_documents or math.inf, seen)
    for step in order.steps(masks, taker.room_tokens, taker.room_documents):
        if taker.advance(step):
            break
    return taker.finish()


class _OpenChunk:
    """A chunk whose documents are being decided one by one."""

    def __init__(self, ordered: OrderedChunk, index: ChunkIndex) -> None:
        self.chunk, self.lengths, self.ids = ordered.chunk, index.lengths, index.text_hashes
        self.positions = ordered.positions(index)
        self.undecided = ~unpacked(self.chunk.summary.covered, len(self.lengths))
        self.chosen = np.zeros(len(self.lengths), bool)
        self.duplicates = 0


class _Taker:
    """Takes whole chunks by their summaries while the limits are far off, and looks at documents only near the end."""

    def __init__(self, fetcher: ChunkFetcher, tokens: float, documents: float, seen: Seen | None) -> None:
        self.room_tokens, self.room_documents = tokens, documents
        self._fetcher, self._seen, self._taken = fetcher, seen, DocumentSelection()
        self._unopened: list[OrderedChunk] = []
        self._open: list[_OpenChunk] = []

    def advance(self, step: Step) -> bool:
        """Decide on the documents before the step's frontier, and tell whether a limit has been met."""
        for ordered in step.chunks:
            if ordered.chunk.summary.free_documents:
                self._unopened.append(ordered)
            else:
                self._taken.add_whole(ordered.chunk)
        summaries = [ordered.chunk.summary for ordered in self._unopened]
        all_fit = (
            sum(summary.free_tokens for summary in summaries) < self.room_tokens
            and sum(summary.free_documents for summary in summaries) < self.room_documents
        )
        if all_fit and not self._open and self._seen is None:
            for ordered in (one for one in self._unopened if one.end <= step.frontier):
                self._taken.add_whole(ordered.chunk)
                self.room_tokens -= ordered.chunk.summary.free_tokens
                self.room_documents -= ordered.chunk.summary.free_documents
            self._unopened = [one for one in self._unopened if one.end > step.frontier]
            return False
        indexes = read_indexes(self._fetcher, (ordered.chunk.memo.key for ordered in self._unopened))
        self._open += map(_OpenChunk, self._unopened, indexes)
        self._unopened = []
        self._decide_before(step.frontier)
        self._taken.exhausted = self.room_tokens > 0 and self.room_documents > 0
        return not self._taken.exhausted

    def _decide_before(self, frontier: float) -> None:
        if not self._open:
            return
        due = [np.flatnonzero(one.undecided & (one.positions < frontier)) for one in self._open]
        pairs = list(zip(self._open, due, strict=True))
        order = np.argsort(np.concatenate([one.positions[numbers] for one, numbers in pairs]), kind="stable")
        lengths = np.concatenate([one.lengths[numbers] for one, numbers in pairs])[order]
        is_new = np.ones(len(order), bool)
        if self._seen:
            ids = np.concatenate([one.ids[numbers] for one, numbers in pairs])[order]
            is_new[:] = False
            is_new[np.unique(ids, return_index=True)[1]] = True
            is_new &= ~(self._seen.earlier.holds(ids) | self._seen.own.holds(ids))
        # Up to and including the document that reaches either limit.
        reached = min(
            np.searchsorted(np.cumsum(lengths * is_new), self.room_tokens),
            np.searchsorted(np.cumsum(is_new), self.room_documents),
        )
        is_reached = np.arange(len(order)) <= reached
        is_chosen = is_new & is_reached
        self.room_tokens -= int(lengths[is_chosen].sum())
        self.room_documents -= int(is_chosen.sum())
        if self._seen:
            self._seen.own.add(ids[is_chosen])
        fates = np.empty((2, len(order)), bool)
        fates[:, order] = is_chosen, is_reached & ~is_new
        for (one, numbers), (chosen, repeats) in zip(
            pairs, np.split(fates, np.cumsum(list(map(len, due)))[:-1], 1), strict=True
        ):
            one.undecided[numbers], one.chosen[numbers] = False, chosen
            one.duplicates += int(repeats.sum())
            if not one.undecided.any():
                self._close(one)
        self._open = [one for one in self._open if one.undecided.any()]

    def _close(self, one: _OpenChunk) -> None:
        documents, tokens = int(one.chosen.sum()), int(one.lengths[one.chosen].sum())
        self._taken.add(one.chunk, one.chosen, documents, tokens, one.duplicates)

    def finish(self) -> DocumentSelection:
        for one in self._open:
            self._close(one)
        return self._taken
