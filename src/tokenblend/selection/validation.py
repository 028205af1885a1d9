"""Choosing a source's validation documents. They depend neither on the token cap nor on other sources."""

from collections.abc import Sequence

import numpy as np

from tokenblend.errors import DataError
from tokenblend.fs.spill import batched
from tokenblend.selection.choose import DocumentSelection, Seen, read_indexes, take
from tokenblend.selection.masks import Hashed, HashList, HashRange, Mask
from tokenblend.selection.sampling import SampleOrder
from tokenblend.spec.source_options import Validation
from tokenblend.store.layout import Store

IN_VALIDATION = "in_validation"
LEFT_FOR_TRAINING = "left_for_training"
"""The reason of the mask that turns a `fraction` into a selection. It drops nothing."""
_INDEXES_AT_ONCE = 256


def hold_out(
    rule: Validation,
    order: SampleOrder,
    masks: Sequence[Mask],
    trained_on: Sequence[Mask],
    of: Hashed,
    dedup: bool,
    own_files: bool,
    store: Store,
) -> tuple[DocumentSelection, list[Mask]]:
    """Choose the validation documents, and give the masks that keep them and their copies out of training.

    `trained_on` covers what an earlier blend has trained on, which would make a false validation.
    """

    def take_up_to(tokens: int | None, documents: int | None, *more: Mask) -> DocumentSelection:
        return take(order, [*masks, *more], tokens, documents, Seen() if dedup else None)

    if rule.fraction:
        threshold = max(int(rule.fraction * 2**64), 1)
        taken = take_up_to(None, None, HashRange(LEFT_FOR_TRAINING, of, threshold, 2**64 - 1), *trained_on)
        in_range = HashRange(IN_VALIDATION, of, 0, threshold - 1)
        return taken, [in_range, *(_same_tokens(taken, order, store) if of == "text" else [])]
    taken = take_up_to(rule.tokens, rule.documents, *trained_on)
    if taken.tokens and not own_files:
        twice = take_up_to(rule.tokens and 2 * taken.tokens, rule.documents and 2 * taken.documents)
        if twice.exhausted:
            raise DataError(
                f"`validation` would hold out over half of the source, which has {twice.tokens:,} tokens in "
                f"{twice.documents:,} documents. Ask for less, or set `validation: null` on this source."
            )
    return taken, _same_tokens(taken, order, store)


def _same_tokens(taken: DocumentSelection, order: SampleOrder, store: Store) -> list[Mask]:
    """Cover the copies of `taken`, and the texts that differ from it only in what the options cut off."""
    hashes = bytearray()
    for picks in batched(taken.picks(), _INDEXES_AT_ONCE):
        for pick, index in zip(picks, read_indexes(order.fetcher, (pick.key for pick in picks)), strict=True):
            hashes += index.hashes[pick.chosen(len(index.hashes))].tobytes()
    return [HashList.saved(IN_VALIDATION, "tokens", np.frombuffer(hashes, "<u8"), store)] if hashes else []
