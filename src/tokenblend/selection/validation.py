"""Choosing a source's validation documents. They depend neither on the token cap nor on other sources."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from tokenblend.errors import DataError
from tokenblend.selection.costly import CostlyFilter
from tokenblend.selection.filters.filter import Filter
from tokenblend.selection.filters.in_validation import InValidation, PromptsAbove
from tokenblend.selection.filters.listed import joined
from tokenblend.selection.prompts import SAMPLE_DOCUMENTS, SourcePrompts, chosen_documents, prompts_in
from tokenblend.selection.seen import Seen
from tokenblend.selection.take import DocumentSelection, take
from tokenblend.selection.walk import SampleOrder
from tokenblend.spec.source_options import Validation
from tokenblend.store.layout import Store

_LAST_KEY = 2**64 - 1
_MOST_LOST_SHARE = 0.02
"""Of the training documents, to prompts of which validation holds only some of the responses."""


def hold_out(
    rule: Validation,
    order: SampleOrder,
    filters: Sequence[Filter],
    prompts: SourcePrompts,
    new_seen: Callable[[], Seen | None],
    own_files: bool,
    store: Store,
) -> tuple[DocumentSelection, Filter]:
    """Choose the validation documents, and give the filter that keeps them, their copies and prompts out of training.

    `filters` are the source's costly ones, and one for what an earlier blend has trained on, which would make a false
    validation.
    """
    chooser = _Chooser(rule, order, filters, new_seen)
    keys = PromptsAbove(max(int(rule.fraction * 2**64), 1) - 1 if rule.fraction else _LAST_KEY)
    taken = chooser.take(keys)
    if taken.tokens and not own_files and not rule.fraction:
        tokens = 2 * taken.tokens if rule.tokens else None
        documents = 2 * taken.documents if rule.documents else None
        costly = [filter for filter in filters if isinstance(filter, CostlyFilter)]
        twice = take(order, costly, tokens, documents, new_seen())
        if twice.exhausted:
            raise DataError(too_much_validation(twice.tokens, twice.documents))
    if not own_files and (rule.fraction or len(prompts_in(taken, order).ids)):
        if prompts.common:
            keys = PromptsAbove(keys.last, prompts.common, not prompts.are_mostly_common)
            taken = chooser.take(keys)
        if not rule.fraction:
            taken = chooser.with_whole_prompts(taken, keys, prompts)
    return taken, _keeping_out(taken, order, store)


def too_much_validation(tokens: int, documents: int, is_estimate: bool = False) -> str:
    about = "about " if is_estimate else ""
    return (
        f"`validation` would hold out over half of the source, which has {about}{tokens:,} tokens in "
        f"{documents:,} documents. Ask for less, or set `validation: null` on this source."
    )


@dataclass(frozen=True)
class _Chooser:
    rule: Validation
    order: SampleOrder
    filters: Sequence[Filter]
    new_seen: Callable[[], Seen | None]

    def take(self, keys: PromptsAbove, whole: bool = False) -> DocumentSelection:
        limits = (None, None) if whole else (self.rule.tokens, self.rule.documents)
        return take(self.order, [*self.filters, keys], *limits, self.new_seen())

    def with_whole_prompts(
        self, taken: DocumentSelection, keys: PromptsAbove, prompts: SourcePrompts
    ) -> DocumentSelection:
        """Take the documents from fewer prompts, for as long as their other responses cost training much.

        Responses may lie anywhere, so each halving reads twice as far. It ends soon unless the source is small.
        """
        sample = prompts.first(max(SAMPLE_DOCUMENTS, 2 * taken.documents))
        while True:
            held = prompts_in(taken, self.order)
            is_tied = np.isin(sample.keys, np.setdiff1d(held.keys, np.array(keys.common, np.uint64))).any(axis=1)
            if np.count_nonzero(is_tied & ~np.isin(sample.ids, held.ids)) <= _MOST_LOST_SHARE * len(sample.ids):
                return taken
            narrower = self.take(keys.up_to(keys.last // 2))
            if narrower.exhausted:
                return self.take(keys.up_to(self._least_key(keys)))
            taken, keys = narrower, keys.up_to(keys.last // 2)

    def _least_key(self, keys: PromptsAbove) -> int:
        """Find the lowest bound on the prompts' keys under which the rule's size is still met."""
        chunks = list(chosen_documents(self.take(keys, whole=True), self.order))
        found = joined(keys.keys_of(index)[chosen] for index, chosen in chunks)
        lengths = np.concatenate([index.lengths[chosen] for index, chosen in chunks])
        order = np.argsort(found)
        sizes = np.cumsum(lengths[order] if self.rule.tokens else np.ones_like(lengths))
        enough = int(np.searchsorted(sizes, self.rule.tokens or self.rule.documents or 0))
        return int(found[order[min(enough, len(order) - 1)]])


def _keeping_out(taken: DocumentSelection, order: SampleOrder, store: Store) -> Filter:
    """List `taken`, its copies, the texts that differ only in what the options cut off, and its prompts."""
    tokens, ids, prompts = [], [], []
    for index, chosen in chosen_documents(taken, order):
        tokens.append(index.hashes[chosen])
        if index.packed_prompts:  # texts of one id have the same tokens, and conversations may not
            ids.append(index.text_hashes[chosen])
            prompts.append(index.prompts[chosen])
    return InValidation.of(store, joined(ids), joined(tokens), joined(prompts))
