"""Lays documents into rows of one length, for the exports that have rows and for `load`.

A row holds whole fragments. A fragment is a document, a part of a long text, or what is left of a long conversation.
Where one starts and ends depends on its document and the row length alone, so every output has the same fragments.
"""

import bisect
import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Literal, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from tokenblend.arrays import Fragments, Integers, bounds_of, split
from tokenblend.spec.values import Unit
from tokenblend.store.manifest import SourceRecord

Overlong = Literal["split", "truncate", "drop", "unstated"]
"""What becomes of a source's documents that are longer than a row. Only plain text is split."""

ReadMasks = Callable[[Integers, Integers, Integers], NDArray[np.integer]]
"""Gives stretches of loss masks end to end, from each one's document, its start within that, and its length."""


UNLIMITED = 2**30
"""The length of rows that have none: Arrow's lists have 32-bit offsets."""

MOST_LOST_SHARE = 0.1
"""Of a source's trainable tokens, if its `overlong` is not stated."""

OVERLONG_CHOICES = (
    "or add one of these to the source:\n"
    "  overlong: drop      # leave out the conversations that do not fit\n"
    "  overlong: truncate  # keep the start of each"
)

_MOST_OVERSHOOT = 0.05

_HARMLESS_OVERSHOOT_TOKENS = 1024


def overlong_of(source: SourceRecord) -> Overlong:
    """A version that does not say what a source holds has only its loss mask to tell conversations by."""
    return source.overlong_in_rows or ("unstated" if source.masked else "split")


class RowRule(NamedTuple):
    length: int
    overlong: Overlong
    spare_tokens: int = 0
    """What a conversation may have beyond `length`, where a row's last token takes no position."""

    @property
    def longest(self) -> int:
        return self.length + self.spare_tokens


def trainable_in(read_masks: ReadMasks, documents: Integers, starts: Integers, lengths: Integers) -> Integers:
    """Count the trainable tokens in stretches of documents. No stretch is empty."""
    if not len(documents):
        return lengths
    return np.add.reduceat(read_masks(documents, starts, lengths), bounds_of(lengths)[:-1], dtype=np.int64)


def masks_in(mask: NDArray[np.integer] | None, document_lengths: Integers) -> ReadMasks | None:
    """Read stretches of the mask of consecutive documents."""
    if mask is None:
        return None

    def read_masks(documents: Integers, starts: Integers, lengths: Integers) -> NDArray[np.integer]:
        firsts = bounds_of(document_lengths)[documents] + starts
        return np.concatenate([mask[tokens] for tokens in map(slice, firsts.tolist(), (firsts + lengths).tolist())])

    return read_masks


def kept_lengths(lengths: Integers, rule: RowRule, read_masks: ReadMasks | None) -> Integers:
    """Give how many tokens rows hold of each document, from its start. They hold none that has nothing to predict.

    A cut conversation gets no end token, which would teach a false ending.
    """
    kept = np.where(lengths < 2, 0, lengths)
    if rule.overlong == "split":
        return kept - kept % 2 if rule.length == 2 else kept  # rows of two cannot share out an odd token
    long = np.flatnonzero(lengths > rule.longest)
    kept[long] = 0 if rule.overlong == "drop" else rule.longest
    if read_masks and rule.overlong != "drop":
        targets = trainable_in(read_masks, long, np.ones_like(long), kept[long] - 1)
        kept[long[targets == 0]] = 0
    return kept


def fragments_of(kept: Integers, rule: RowRule) -> Fragments:
    """Give the fragments of documents, from their `kept_lengths`."""
    return split(kept, rule.length if rule.overlong == "split" else rule.longest)


def endings(lengths: Integers, kept: Integers, rule: RowRule, read_masks: ReadMasks) -> Fragments:
    """Give the last row's worth of each conversation whose prompt fills a row, if that has something to predict."""
    long = np.flatnonzero((kept == 0) & (lengths > rule.longest))
    starts, row_lengths = lengths[long] - rule.longest, np.full(len(long), rule.longest)
    has_label = trainable_in(read_masks, long, starts + 1, row_lengths - 1) > 0
    return Fragments(long[has_label], starts[has_label], row_lengths[has_label])


class Cuts(msgspec.Struct):
    """What rows keep of one source's documents, each counted once."""

    tokens: int = 0
    kept_tokens: int = 0
    trainable_tokens: int = 0
    lost_trainable_tokens: int = 0
    longest_tokens: int = 0
    documents: int = 0
    kept_documents: int = 0

    def add(self, lengths: Integers, mask: NDArray[np.integer] | None, rule: RowRule) -> Integers:
        """Count consecutive documents, and give their `kept_lengths`."""
        read_masks = masks_in(mask, lengths)
        kept = kept_lengths(lengths, rule, read_masks)
        cut = np.flatnonzero(kept < lengths)
        lost = (lengths - kept)[cut]
        if read_masks:
            lost = trainable_in(read_masks, cut, kept[cut], lost)
        tokens = int(lengths.sum())
        trainable = tokens if mask is None else int(np.count_nonzero(mask))
        longest, kept_documents = int(lengths.max(initial=0)), int(np.count_nonzero(kept))
        self.merge(Cuts(tokens, int(kept.sum()), trainable, int(lost.sum()), longest, len(lengths), kept_documents))
        return kept

    def merge(self, other: "Cuts") -> None:
        self.tokens += other.tokens
        self.kept_tokens += other.kept_tokens
        self.trainable_tokens += other.trainable_tokens
        self.lost_trainable_tokens += other.lost_trainable_tokens
        self.longest_tokens = max(self.longest_tokens, other.longest_tokens)
        self.documents += other.documents
        self.kept_documents += other.kept_documents

    def kept_share(self, unit: Unit) -> Fraction:
        return Fraction(unit.of(self.kept_tokens, self.kept_documents), unit.of(self.tokens, self.documents))

    @property
    def lost_share(self) -> float:
        return self.lost_trainable_tokens / max(self.trainable_tokens, 1)

    def stops_run(self, rule: RowRule) -> bool:
        if self.tokens and not self.kept_tokens:
            return True
        return rule.overlong == "unstated" and self.lost_share > MOST_LOST_SHARE

    def refusal(self, format: str, rule: RowRule) -> str:
        rows = f"the {format} rows of {rule.length:,} tokens"
        longer = f"Make the rows longer (its longest document has {self.longest_tokens:,} tokens)"
        if not self.kept_tokens:
            return f"no document has a trainable token within {rows}. {longer}, or set `weight: 0`."
        return (
            f"{self.lost_share:.0%} of its trainable tokens do not fit {rows}, and a conversation is never split. "
            f"{longer}, {OVERLONG_CHOICES}"
        )


def allowed_overshoot(share_tokens: int, rule: RowRule | None) -> int:
    """Give how far a source may pass its share in order to keep its last document."""
    harmless = min(rule.length, _HARMLESS_OVERSHOOT_TOKENS) if rule else _HARMLESS_OVERSHOOT_TOKENS
    return max(int(_MOST_OVERSHOOT * share_tokens), harmless)


class Draw(NamedTuple):
    """What a blend draws from a source, in tokens before any cut."""

    tokens: int
    share_tokens: int
    supplied_tokens: int
    """All that was prepared for its share, unless a long last document would move the mix."""

    @classmethod
    def of(cls, source: SourceRecord, rule: RowRule | None) -> "Draw":
        share, supplied = source.drawn_tokens, source.supplied_tokens
        return cls(
            source.counts.tokens, share, supplied if supplied - share <= allowed_overshoot(share, rule) else share
        )


def drawn_after_cuts(draws: Sequence[Draw], kept: Sequence[int], has_budget: bool) -> list[int]:
    """Give the tokens that rows hold of each source, so that the shares and the budget hold after the cuts.

    `kept` are the tokens that they hold of one pass over each.
    """
    pairs = list(zip(draws, kept, strict=True))
    if has_budget:
        return [max(draw.share_tokens, min(kept_tokens, draw.supplied_tokens)) for draw, kept_tokens in pairs]
    if all(draw.share_tokens == draw.tokens for draw in draws):  # the weights are the sizes: everything once
        return list(kept)
    scale = max(Fraction(kept_tokens, draw.share_tokens) for draw, kept_tokens in pairs)
    return [math.ceil(draw.share_tokens * scale) for draw in draws]


class Packing(NamedTuple):
    order: Integers
    """The fragments, longest first."""
    rows: Integers
    """The row of each of those. Rows are numbered as they are begun."""


def best_fit(lengths: Integers, positions: Callable[[int], int], row_positions: int) -> Packing:
    """Put each fragment, longest first, into the fullest row that has room for the `positions` of its length.

    Fragments of one length go in together, so the steps in Python do not grow with their number.
    """
    longest = int(lengths.max())
    order = np.argsort((longest - lengths).astype(np.min_scalar_type(longest)), kind="stable")
    firsts = np.flatnonzero(np.diff(lengths[order], prepend=-1))
    rooms: list[int] = []  # the keys of `rows_by_room`, sorted
    rows_by_room: dict[int, list[int]] = {}
    chosen: list[int] = []
    repeats: list[int] = []
    begun = 0
    for length, left in zip(lengths[order[firsts]].tolist(), np.diff(firsts, append=len(order)).tolist(), strict=True):
        cost = positions(length)
        while left:
            fit = bisect.bisect_left(rooms, cost)
            room = rooms[fit] if fit < len(rooms) else row_positions
            each = min(room // cost, left)
            if fit == len(rooms):
                rows = list(range(begun, begun + left // each))
                begun += len(rows)
            else:
                waiting = rows_by_room[room]
                rows, waiting[: left // each] = waiting[: left // each], []
                if not waiting:
                    del rows_by_room[rooms.pop(fit)]
            chosen += rows
            repeats += [each] * len(rows)
            left, room = left - each * len(rows), room - each * cost
            if room in rows_by_room:
                rows_by_room[room] = sorted(rows_by_room[room] + rows)
            elif room:
                rows_by_room[room] = rows
                bisect.insort(rooms, room)
    return Packing(order, np.repeat(chosen, repeats))
