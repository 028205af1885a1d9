"""Taking a source's documents in sample order until a limit is met. This is where a sample is chosen.

`take` gets the chunks from `walk`, by their first positions, with the documents that filters leave out already marked.
It sorts the other documents by position (see `order`), and keeps them up to the one that reaches the limit.
Only the documents that it gets to are shown to the costly filters.
"""

import logging
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from tokenblend.arrays import Integers
from tokenblend.fs.spill import DiskTable
from tokenblend.limits import LIMITS
from tokenblend.selection.candidates import Candidates
from tokenblend.selection.costly import CostlyFilter, apply_costly
from tokenblend.selection.fetch import ChunkFetcher, FetchedChunk
from tokenblend.selection.file_memo import ChunkAddress
from tokenblend.selection.filters.filter import Filter, Flags
from tokenblend.selection.filters.signer import Signer
from tokenblend.selection.seen import Repeats, Seen
from tokenblend.selection.walk import OrderedChunk, SampleOrder, Stretch
from tokenblend.store.chunks import ChunkIndex, read_index
from tokenblend.store.records import SelectionRow, unpacked

_INDEXES_AT_ONCE = 16
_NEAR_HITS = 10


def take(
    order: SampleOrder,
    filters: Sequence[Filter],
    max_tokens: int | None,
    max_documents: int | None,
    seen: Seen | None = None,
) -> "DocumentSelection":
    """Take a prefix of the sample order, without what the filters leave out, and without repeats if `seen` is given."""
    fetcher = order.fetcher
    costly = [filter for filter in filters if isinstance(filter, CostlyFilter)]
    filters = [filter for filter in filters if not isinstance(filter, CostlyFilter)]
    takes_whole_chunks = seen is None and not costly
    if max_tokens is None and max_documents is None:
        # Quicker than walking the order, which is then needed only to decide on single documents.
        everything = DocumentSelection()
        fetcher.progress.restart()
        for chunk in fetcher.everything(filters):
            if takes_whole_chunks:
                everything.add_whole(chunk)
        if takes_whole_chunks:
            return everything
    fetcher.progress.restart()
    tokens, documents = max_tokens or math.inf, max_documents or math.inf
    taker = _Taker(fetcher, tokens, documents, seen, costly)
    for stretch in order.walk(filters, tokens, documents):
        taker.advance(stretch)
        if taker.is_full:
            break
    return taker.finish()


class _OpenChunk:
    """A chunk whose documents are being decided one by one."""

    def __init__(self, ordered: OrderedChunk, index: ChunkIndex, first_row: int) -> None:
        self.chunk, self.index, self.first_row = ordered.chunk, index, first_row
        self.positions = ordered.positions(index)
        self.undecided = ~unpacked(self.chunk.summary.left_out, len(self.positions))
        self.chosen = np.zeros(len(self.positions), bool)
        self.skipped = Counter[str]()


class _Taker:
    """Takes whole chunks by their summaries while the limits are far off, and looks at documents only near the end."""

    def __init__(
        self, fetcher: ChunkFetcher, tokens: float, documents: float, seen: Seen | None, costly: list[CostlyFilter]
    ) -> None:
        self._fetcher, self._seen, self._costly = fetcher, seen, costly
        self._max_tokens, self._max_documents = tokens, documents
        self._chosen_tokens = self._chosen_documents = 0
        self._offered_tokens = self._offered_documents = 0
        """Of the documents that have been decided one by one, whether or not they were chosen."""
        self._warns_at_documents = LIMITS.scored_sample_documents
        self._taken = DocumentSelection()
        self._unopened: list[OrderedChunk] = []
        self._open: list[_OpenChunk] = []

    @property
    def _room_tokens(self) -> float:
        return self._max_tokens - self._chosen_tokens

    @property
    def _room_documents(self) -> float:
        return self._max_documents - self._chosen_documents

    @property
    def is_full(self) -> bool:
        return self._room_tokens <= 0 or self._room_documents <= 0

    def advance(self, stretch: Stretch) -> None:
        """Decide on the documents before the stretch's frontier."""
        for ordered in stretch.chunks:
            if ordered.chunk.summary.free_documents:
                self._unopened.append(ordered)
            else:
                self._taken.add_whole(ordered.chunk)
        if self._seen is None and not self._costly and not self._open and self._unopened_fit():
            self._take_chunks_before(stretch.frontier)
            return
        keys = [ordered.chunk.memo.key for ordered in self._unopened]
        indexes = read_indexes(self._fetcher, keys)
        first_rows = self._seen.open(list(zip(keys, indexes, strict=True))) if self._seen else [0] * len(keys)
        self._open += map(_OpenChunk, self._unopened, indexes, first_rows)
        self._unopened = []
        waits = self._costly and stretch.frontier < math.inf and self._can_wait()
        if self._open and not waits:
            self._take_documents_before(stretch.frontier)

    def _unopened_fit(self) -> bool:
        tokens = sum(ordered.chunk.summary.free_tokens for ordered in self._unopened)
        documents = sum(ordered.chunk.summary.free_documents for ordered in self._unopened)
        return tokens < self._room_tokens and documents < self._room_documents

    def _take_chunks_before(self, frontier: float) -> None:
        for ordered in self._unopened:
            if ordered.end <= frontier:
                self._taken.add_whole(ordered.chunk)
                self._chosen_tokens += ordered.chunk.summary.free_tokens
                self._chosen_documents += ordered.chunk.summary.free_documents
        self._unopened = [ordered for ordered in self._unopened if ordered.end > frontier]

    def _can_wait(self) -> bool:
        """Tell whether all that is open is needed anyway. A costly filter then reads the input less often."""
        tokens = sum(int(opened.index.lengths[opened.undecided].sum()) for opened in self._open)
        documents = sum(len(opened.undecided) for opened in self._open)
        is_small = tokens < LIMITS.candidate_tokens and documents < LIMITS.candidate_documents
        return is_small and tokens < self._room_tokens and documents < self._room_documents

    def _take_documents_before(self, frontier: float) -> None:
        due = [(opened, np.flatnonzero(opened.undecided & (opened.positions < frontier))) for opened in self._open]
        order = np.argsort(np.concatenate([opened.positions[numbers] for opened, numbers in due]), kind="stable")
        chunks = [(opened.chunk.address, opened.index, numbers) for opened, numbers in due]
        candidates = Candidates.of(self._fetcher, chunks)[order]
        rows = np.concatenate([opened.first_row + numbers for opened, numbers in due])[order]
        is_chosen = np.zeros(len(order), bool)
        for span, dropped in self._slices(candidates):
            is_chosen[order[span]], skipped = self._choose(candidates[span], rows[span], dropped)
            for reason, is_skipped in skipped.items():
                places, counts = np.unique(candidates.chunks[span][is_skipped], return_counts=True)
                for place, count in zip(places.tolist(), counts.tolist(), strict=True):
                    self._open[place].skipped[reason] += count
            if self.is_full:
                break
        start = 0
        for opened, numbers in due:
            opened.undecided[numbers] = False
            opened.chosen[numbers] = is_chosen[start : start + len(numbers)]
            start += len(numbers)
            if not opened.undecided.any():
                self._close(opened)
        self._open = [opened for opened in self._open if opened.undecided.any()]

    def _slices(self, candidates: Candidates) -> Iterator[tuple[slice, dict[str, Flags]]]:
        """Yield the candidates a slice at a time, with those that the costly filters drop. It asks them as it goes."""
        start = 0
        while start < len(candidates):
            due, dropped = candidates[start:], dict[str, Flags]()
            if self._costly:
                self._warn_if_in_vain()
                due = due[: self._worth_asking(due.lengths)]
                is_asked = ~self._seen.earlier.ids.holds(due.ids) if self._seen else np.ones(len(due), bool)
                dropped = apply_costly(self._costly, due, is_asked)
            size = LIMITS.deduplicated_at_once_documents if self._seen else len(due)
            for first in range(0, len(due), size):
                stop = min(first + size, len(due))
                yield slice(start + first, start + stop), {reason: own[first:stop] for reason, own in dropped.items()}
            start += len(due)

    def _warn_if_in_vain(self) -> None:
        """A mistaken threshold could have a model read the whole source."""
        if not self._chosen_documents and self._offered_documents >= self._warns_at_documents:
            self._warns_at_documents = 10 * self._offered_documents
            logging.getLogger("tokenblend").warning(
                "%s: none of %s documents has scored well enough so far. `tokenblend inspect` shows their scores.",
                self._fetcher.source_name,
                f"{self._offered_documents:,}",
            )

    def _worth_asking(self, lengths: NDArray[np.int64]) -> int:
        """Guess how many of the next documents fill the room. A wrong guess costs time, and moves no sample."""
        ends, mean = np.cumsum(lengths), float(lengths.mean()) + 1

        def filling(tokens: float, documents: float) -> int:
            return math.ceil(min(int(np.searchsorted(ends, tokens)) + 1, documents, len(lengths)))

        # What was offered for each token or document taken. Few documents say little, so a slice at most doubles them.
        for_a_token = (self._offered_tokens + mean) / (self._chosen_tokens + mean)
        for_a_document = (self._offered_documents + 1) / (self._chosen_documents + 1)
        expected = filling(self._room_tokens * for_a_token, self._room_documents * for_a_document)
        return max(filling(self._room_tokens, self._room_documents), min(expected, self._offered_documents))

    def _choose(
        self, candidates: Candidates, rows: Integers, dropped: dict[str, Flags]
    ) -> tuple[Flags, dict[str, Flags]]:
        """Tell which of these documents, in sample order, are taken, and which are skipped for each reason."""
        lengths, ids = candidates.lengths, candidates.ids
        is_free, skipped = np.ones(len(ids), bool), dict(dropped)
        for is_dropped in dropped.values():
            is_free &= ~is_dropped
        if self._seen:
            repeats = self._seen.repeats(ids, rows, is_free)
            skipped |= {"duplicate": repeats.is_copy, Signer.reason: repeats.is_near}
            is_new, is_free = is_free & ~repeats.is_copy, is_free & ~repeats.is_copy & ~repeats.is_near
        # The document that reaches or passes either limit is the last to be taken, and is kept whole.
        last = min(
            np.searchsorted(np.cumsum(np.where(is_free, lengths, 0)), self._room_tokens),
            np.searchsorted(np.cumsum(is_free), self._room_documents),
        )
        is_reached = np.arange(len(ids)) <= last
        is_chosen = is_reached & is_free
        self._offered_tokens += int(lengths.sum())
        self._offered_documents += len(ids)
        self._chosen_tokens += int(lengths[is_chosen].sum())
        self._chosen_documents += int(is_chosen.sum())
        if self._seen:
            self._seen.add(ids[is_reached & is_new], rows[is_chosen])
            self._note_hits(candidates, repeats, is_reached)
        return is_chosen, {reason: is_reached & flags for reason, flags in skipped.items()}

    def _note_hits(self, candidates: Candidates, repeats: Repeats, is_reached: Flags) -> None:
        hits = self._taken.near_hits
        for number in np.flatnonzero(is_reached & repeats.is_near)[: _NEAR_HITS - len(hits)]:
            address = candidates.addresses[candidates.chunks[number]]
            hits.append(NearHit(address, int(candidates.lines[number]), *repeats.matches[number].tolist()))

    def _close(self, opened: _OpenChunk) -> None:
        documents, tokens = int(opened.chosen.sum()), int(opened.index.lengths[opened.chosen].sum())
        self._taken.add(opened.chunk, opened.chosen, documents, tokens, opened.skipped)

    def finish(self) -> "DocumentSelection":
        for opened in self._open:
            self._close(opened)
        self._taken.exhausted = not self.is_full
        return self._taken


def read_indexes(fetcher: ChunkFetcher, keys: Iterable[str]) -> list[ChunkIndex]:
    folder = fetcher.blank_job.chunks
    if folder.is_local:
        return [read_index(folder, key) for key in keys]
    with ThreadPoolExecutor(_INDEXES_AT_ONCE) as pool:
        return list(pool.map(lambda key: read_index(folder, key), keys))


class ConsumedChunk(msgspec.Struct, array_like=True):
    """A chunk that the sample reached."""

    chunk: FetchedChunk
    row: SelectionRow | None
    """Its row of the selection, if any of its documents was taken."""
    skipped: dict[str, int]
    """By reason: the documents that were reached and not taken, though no filter of the chunk's job drops them."""


class NearHit(NamedTuple):
    """A document that was skipped for being near another."""

    address: ChunkAddress
    line: int
    kept_id: int
    similarity: float


_Pair = tuple[ConsumedChunk | None, ConsumedChunk | None]


@dataclass
class DocumentSelection:
    """What `take` took for one split."""

    consumed: DiskTable[ConsumedChunk] = field(default_factory=lambda: DiskTable(ConsumedChunk))
    """By address, so they are read in input order."""
    tokens: int = 0
    documents: int = 0
    truncated: int = 0
    exhausted: bool = True
    """Whether the source ended before a limit was met."""
    repeated: tuple[int, int, int] = (0, 0, 0)
    """The tokens, documents and truncated documents among these that earlier stages have too."""
    near_hits: list[NearHit] = field(default_factory=list)
    """The first few."""

    def add(
        self, chunk: FetchedChunk, chosen: Flags | None, documents: int, tokens: int, skipped: Mapping[str, int]
    ) -> None:
        row = None
        if documents:
            bits = None if chosen is None or documents == chunk.summary.documents else np.packbits(chosen).tobytes()
            row = SelectionRow(chunk.memo.key, chunk.summary.content, documents, tokens, bits)
            self.tokens += tokens
            self.documents += documents
            if cut := chunk.summary.truncated:
                self.truncated += int(unpacked(cut, chunk.summary.documents)[row.chosen(chunk.summary.documents)].sum())
        self.consumed.put(chunk.address, ConsumedChunk(chunk, row, dict(skipped)))

    def add_whole(self, chunk: FetchedChunk) -> None:
        """Add the documents that no filter leaves out."""
        summary = chunk.summary
        chosen = ~unpacked(summary.left_out, summary.documents) if summary.left_out else None
        self.add(chunk, chosen, summary.free_documents, summary.free_tokens, {})

    def add_repeats(self, more: "DocumentSelection") -> None:
        """Join a selection of other documents of the same source, which earlier stages have too."""
        pairs = self.beside(more)
        self.consumed, self.tokens, self.documents, self.truncated = DiskTable(ConsumedChunk), 0, 0, 0
        for pair in pairs:
            both = [consumed for consumed in pair if consumed]
            chunk = both[-1].chunk
            rows = [consumed.row for consumed in both if consumed.row]
            chosen = np.any([row.chosen(chunk.summary.documents) for row in rows], axis=0) if rows else None
            documents, tokens = sum(row.documents for row in rows), sum(row.tokens for row in rows)
            skipped = sum((Counter(consumed.skipped) for consumed in both), Counter[str]())
            self.add(chunk, chosen, documents, tokens, skipped)
        self.exhausted, self.near_hits = more.exhausted, (self.near_hits + more.near_hits)[:_NEAR_HITS]
        tokens, documents, truncated = self.repeated
        self.repeated = (tokens + more.tokens, documents + more.documents, truncated + more.truncated)

    def count_reached(self) -> int:
        """Count the documents that were taken, and those that were skipped on the way."""
        return self.documents + sum(sum(consumed.skipped.values()) for consumed in self.consumed)

    def rows(self) -> Iterator[SelectionRow]:
        return (consumed.row for consumed in self.consumed if consumed.row)

    def beside(self, other: "DocumentSelection") -> Iterator[_Pair]:
        """Go through the chunks that either consumed, in input order, and give what each has of them."""
        return _paired(iter(self.consumed), iter(other.consumed))


def _paired(lefts: Iterator[ConsumedChunk], rights: Iterator[ConsumedChunk]) -> Iterator[_Pair]:
    left, right = next(lefts, None), next(rights, None)
    while left and right:
        if left.chunk.address < right.chunk.address:
            yield left, None
            left = next(lefts, None)
        elif right.chunk.address < left.chunk.address:
            yield None, right
            right = next(rights, None)
        else:
            yield left, right
            left, right = next(lefts, None), next(rights, None)
    while left:
        yield left, None
        left = next(lefts, None)
    while right:
        yield None, right
        right = next(rights, None)
