"""The select step: what needs several sources. No source trains on any validation, nor under `dedup` on an earlier one.

A source whose own choice runs into neither keeps that choice. Any other chooses again, and so still meets its cap.
"""

import functools
from collections.abc import Mapping
from dataclasses import replace

import msgspec
import numpy as np

from tokenblend.errors import DataError, TokenblendError, explain, explaining
from tokenblend.fs.folder import Folder
from tokenblend.selection.duplicates import count_duplicates
from tokenblend.selection.hash_set import HashSet, among
from tokenblend.selection.jobs import Trust
from tokenblend.selection.masks import HashList, Mask
from tokenblend.selection.validation import IN_VALIDATION
from tokenblend.steps.choosing import Avoided
from tokenblend.steps.context import Context
from tokenblend.steps.tokenize import OtherSources, TokenizedSource, follow_link, tokenize_source
from tokenblend.store import keys
from tokenblend.store.layout import Store
from tokenblend.store.origins import DOCUMENT, IdSample, Origins, documents_of, read_block
from tokenblend.store.records import Duplicates, EntryLink, read_record, write_record


class SelectedBlend(msgspec.Struct, frozen=True):
    sources: dict[str, TokenizedSource]
    failures: dict[str, TokenblendError]
    duplicates: list[Duplicates]
    cached: bool


class _SelectMemo(msgspec.Struct):
    chosen_again: dict[str, EntryLink]
    duplicates: list[Duplicates]


@explaining()
def select(context: Context, tokenized: Mapping[str, TokenizedSource]) -> SelectedBlend:
    context.raise_if_stopped()
    if not context.force and (found := find_selected(context, tokenized)):
        return found
    root, validation = context.store.root, _validation_of(tokenized)
    held_out = _HeldOut(context.store, validation)
    avoided = Avoided([], HashSet())
    sources: dict[str, TokenizedSource] = {}
    failures: dict[str, TokenblendError] = {}
    for name, alone in (ordered := _in_blend_order(context, tokenized)).items():
        context.raise_if_stopped()
        sources[name] = alone
        if _collides(root, alone.origins, held_out, avoided.earlier_ids):
            trust: Trust = "nothing" if context.forces(name) else "index"
            try:
                with context.progress[name].noting_failure():
                    again = tokenize_source(context, alone.request, trust, replace(avoided, masks=held_out.masks))
                sources[name] = _after(alone, again, validation, sources)
            except DataError as error:
                failures[name] = explain(DataError(f"Without what other sources hold out or take first: {error}"))
                del sources[name]
                continue
        if alone.request.rules.dedup and name != next(reversed(ordered)):
            _add_training_ids(root, sources[name].origins, avoided.earlier_ids)
    recorded = {name: one.origins for name, one in sources.items()}
    read = root.each(lambda origins: read_block(root, origins, origins.id_sample, IdSample), recorded.values())
    samples = dict(zip(recorded, read, strict=True))
    duplicates = count_duplicates(samples)
    if not failures:
        links = {name: one.link for name, one in sources.items() if one.alone}
        write_record(context.store.memos("selects"), _key(context, tokenized), _SelectMemo(links, duplicates))
    return SelectedBlend(sources, failures, duplicates, cached=False)


def find_selected(context: Context, tokenized: Mapping[str, TokenizedSource]) -> SelectedBlend | None:
    """Find what an earlier run made of these very selections."""
    if (memo := read_record(context.store.memos("selects"), _key(context, tokenized), _SelectMemo)) is None:
        return None
    sources: dict[str, TokenizedSource] = {}
    validation = _validation_of(tokenized)
    for name, alone in _in_blend_order(context, tokenized).items():
        sources[name] = alone
        if name in memo.chosen_again:
            if (again := follow_link(alone.request, memo.chosen_again[name])) is None:
                return None
            sources[name] = _after(alone, again, validation, sources)
    return SelectedBlend(sources, {}, memo.duplicates, cached=True)


def choose_again(context: Context, source: TokenizedSource, trust: Trust) -> TokenizedSource:
    """Repeat a source's choice, as the select step left it, to make its damaged chunks anew."""
    others = source.others or OtherSources([], [])
    avoided = Avoided(_HeldOut(context.store, others.validation).masks, HashSet())
    for origins in others.earlier:
        _add_training_ids(context.store.root, origins, avoided.earlier_ids)
    again = tokenize_source(context, source.request, trust, avoided)
    return msgspec.structs.replace(again, alone=source.alone, others=source.others)


def _in_blend_order(context: Context, tokenized: Mapping[str, TokenizedSource]) -> dict[str, TokenizedSource]:
    return {name: tokenized[name] for name in context.spec.sources if name in tokenized}


def _key(context: Context, tokenized: Mapping[str, TokenizedSource]) -> str:
    return keys.select_key(
        (name, one.request.key(), one.record.name, one.link.origins)
        for name, one in _in_blend_order(context, tokenized).items()
    )


def _after(
    alone: TokenizedSource, again: TokenizedSource, validation: list[Origins], so_far: Mapping[str, TokenizedSource]
) -> TokenizedSource:
    """Mark a second choice with what it follows from."""
    earlier = [one.origins for one in so_far.values() if one is not alone and alone.request.rules.dedup]
    others = OtherSources(validation, earlier)
    return msgspec.structs.replace(again, cached=alone.cached and again.cached, alone=alone, others=others)


def _validation_of(tokenized: Mapping[str, TokenizedSource]) -> list[Origins]:
    """List the origins that hold validation. A single source has kept its own out already."""
    held = [one.origins for one in tokenized.values() if one.origins.blocks["valid"]]
    return held if len(tokenized) > 1 else []


class _HeldOut:
    """Every source's validation documents, by their text and by their tokens."""

    def __init__(self, store: Store, validation: list[Origins]) -> None:
        blocks = [block for origins in validation for block in documents_of(store.root, origins, "valid")]
        documents = np.concatenate([np.empty(0, DOCUMENT), *blocks])
        self._store, self.ids, self.tokens_hashes = (
            store,
            np.unique(documents["id"]),
            np.unique(documents["tokens_hash"]),
        )

    @functools.cached_property
    def masks(self) -> list[Mask]:
        if not len(self.ids):
            return []
        return [
            HashList.saved(IN_VALIDATION, "text", self.ids, self._store),
            HashList.saved(IN_VALIDATION, "tokens", self.tokens_hashes, self._store),
        ]


def _collides(root: Folder, origins: Origins, held_out: _HeldOut, earlier_ids: HashSet) -> bool:
    if not len(held_out.ids) and not earlier_ids:
        return False
    return any(
        among(block["id"], held_out.ids).any()
        or among(block["tokens_hash"], held_out.tokens_hashes).any()
        or earlier_ids.holds(block["id"]).any()
        for block in documents_of(root, origins, "train")
    )


def _add_training_ids(root: Folder, origins: Origins, ids: HashSet) -> None:
    for block in documents_of(root, origins, "train"):
        ids.add(block["id"])
