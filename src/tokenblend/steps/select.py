"""The select step: what needs several sources.

No source trains on any validation, nor under `dedup` on an earlier source's documents. Sources that read the same files
take different documents for as long as there are any. A source whose own choice breaks none of this keeps that choice.
Any other chooses again, and so still meets its cap.
"""

import functools
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import msgspec
import numpy as np

from tokenblend.errors import Damaged, DataError, TokenblendError, explain
from tokenblend.export.outputs import refuse_lost_masks
from tokenblend.fs.folder import Folder
from tokenblend.hashing import among
from tokenblend.run.context import Context
from tokenblend.selection.choosing import Avoided
from tokenblend.selection.duplicates import count_duplicates
from tokenblend.selection.estimate import estimate
from tokenblend.selection.filters.filter import Filter
from tokenblend.selection.filters.in_validation import InValidation
from tokenblend.selection.filters.listed import joined
from tokenblend.selection.filters.used import Recorded, Used
from tokenblend.selection.ignored_keys import refuse_ignored_keys
from tokenblend.selection.recording import SelectedBlend, TokenizedSource, follow_link, tokenize_source
from tokenblend.selection.seen import Kept
from tokenblend.spec.checked import Spec
from tokenblend.steps.step import StoredStep
from tokenblend.store import keys
from tokenblend.store.layout import Store
from tokenblend.store.memos import Memo
from tokenblend.store.origins import DOCUMENT, IdSample, Origins, documents_of, prompts_of, read_block
from tokenblend.store.records import Duplicates, EntryLink


class _SelectMemo(msgspec.Struct):
    chosen_again: dict[str, EntryLink]
    duplicates: list[Duplicates]


@dataclass(frozen=True)
class Select(StoredStep[SelectedBlend]):
    task = "select"
    tokenized: Mapping[str, TokenizedSource]

    @property
    def _in_blend_order(self) -> dict[str, TokenizedSource]:
        return {name: self.tokenized[name] for name in self.context.spec.sources if name in self.tokenized}

    def check(self) -> None:
        if not self.context.locked:  # that version is to come out as it was published
            _check_meaning(self.context.spec, self.tokenized)

    def key(self) -> str:
        return keys.select_key(
            (name, source.request.key(), source.record.name, source.link.origins)
            for name, source in self._in_blend_order.items()
        )

    @property
    def _memo(self) -> Memo[_SelectMemo]:
        return self.context.store.memo("selects", self.key(), _SelectMemo)

    def find(self) -> SelectedBlend | None:
        memo = self._memo.read()
        if memo is None:
            return None
        sources = self._in_blend_order
        for name, link in memo.chosen_again.items():
            again = follow_link(sources[name].request, link)
            if again is None:
                return None
            sources[name] = _after(sources[name], again)
        return SelectedBlend(sources, {}, memo.duplicates, cached=True)

    def make(self) -> SelectedBlend:
        selected = _select(self.context, self._in_blend_order)
        if not selected.failures:
            links = {name: source.link for name, source in selected.sources.items() if source.alone}
            self._memo.write(_SelectMemo(links, selected.duplicates))
        return selected


def _select(context: Context, tokenized: Mapping[str, TokenizedSource]) -> SelectedBlend:
    root, sources = context.store.root, dict(tokenized)
    held_out, earlier = _HeldOut(context.store, _validation_of(tokenized)), Kept()
    for origins in _validation_of(tokenized):
        earlier.near.add_recorded(root, origins, "valid")
    rivals = list(sources) if context.spec.blend.dedup else _sharing_documents(root, sources)
    failures: dict[str, TokenblendError] = {}
    for name in dict.fromkeys([*rivals, *sources]):
        context.raise_if_stopped()
        alone = sources[name]
        has_a_choice = name in rivals and (context.spec.blend.dedup or not alone.record.exhausted)
        if _holds_any(root, alone.origins, held_out) or (has_a_choice and earlier.is_repeated_by(root, alone.origins)):
            avoided = _avoided(context, _origins_before(name, rivals, sources), held_out, earlier)
            try:
                sources[name] = _after(alone, tokenize_source(context, alone.request, context.forces(name), avoided))
            except Damaged:
                raise
            except DataError as error:
                context.progress[name].stage = "failed"
                failures[name] = explain(DataError(f"Without what other sources hold out or take first: {error}"))
                del sources[name]
                continue
        if name in rivals[:-1]:
            earlier.add_training(root, sources[name].origins)
    all_origins = [source.origins for source in sources.values()]
    samples = root.each(lambda origins: read_block(root, origins, origins.id_sample, IdSample), all_origins)
    duplicates = count_duplicates(dict(zip(sources, samples, strict=True)))
    return SelectedBlend(sources, failures, duplicates, cached=False)


def _check_meaning(spec: Spec, tokenized: Mapping[str, TokenizedSource]) -> None:
    """Check what the blend file says against what its sources have turned out to hold."""
    records = {name: source.record for name, source in tokenized.items()}
    has_chat = {name: record.has_chat for name, record in records.items() if record.counts.records}
    refuse_ignored_keys(spec, {name: source.resolved for name, source in tokenized.items()}, has_chat)
    if len(records) == len(spec.sources):
        refuse_lost_masks(spec, tokenized)


def _avoided(context: Context, before: list[Origins], held_out: "_HeldOut", earlier: Kept) -> Avoided:
    if context.spec.blend.dedup or not before:
        return Avoided(held_out.filters, earlier)
    groups = [[Recorded(context.store.root, origins, "train")] for origins in before]
    return Avoided(held_out.filters, earlier, Used(context.store, groups))


def reading_the_same_files(sources: Mapping[str, TokenizedSource]) -> list[str]:
    readers = Counter(file.origin for source in sources.values() for file in source.resolved.listing.files)
    return [
        name
        for name, source in sources.items()
        if source.record.counts.documents and any(readers[file.origin] > 1 for file in source.resolved.listing.files)
    ]


def _sharing_documents(root: Folder, sources: Mapping[str, TokenizedSource]) -> list[str]:
    """List the sources that read a file that another reads too, if any two of them chose the same document.

    They choose in this order. The smallest comes first, since a larger one can make up elsewhere for what it loses.
    """
    sharing = reading_the_same_files(sources)
    if all(sources[name].record.exhausted for name in sharing):
        return []
    kept = Kept()
    for name in sharing:
        if kept.is_repeated_by(root, sources[name].origins):
            return sorted(sharing, key=lambda name: estimate(sources[name].resolved).tokens)
        kept.add_training(root, sources[name].origins)
    return []


def _origins_before(name: str, rivals: list[str], sources: Mapping[str, TokenizedSource]) -> list[Origins]:
    before = rivals[: rivals.index(name)] if name in rivals else []
    return [sources[other].origins for other in before if other in sources]


def _after(alone: TokenizedSource, again: TokenizedSource) -> TokenizedSource:
    """Mark a second choice with what it follows from."""
    return msgspec.structs.replace(again, cached=alone.cached and again.cached, alone=alone)


def _validation_of(tokenized: Mapping[str, TokenizedSource]) -> list[Origins]:
    """List the origins that hold validation. A single source has kept its own out already."""
    held = [source.origins for source in tokenized.values() if source.origins.blocks["valid"]]
    return held if len(tokenized) > 1 else []


class _HeldOut:
    """Every source's validation documents, by their text, their tokens and their prompts."""

    def __init__(self, store: Store, validation: list[Origins]) -> None:
        blocks = [block for origins in validation for block in documents_of(store.root, origins, "valid")]
        documents = np.concatenate([np.empty(0, DOCUMENT), *blocks])
        self._store, self.ids, self.tokens_hashes = (
            store,
            np.unique(documents["id"]),
            np.unique(documents["tokens_hash"]),
        )
        keys = (block for origins in validation for block in prompts_of(store.root, origins, "valid"))
        self.prompts = np.unique(joined(keys))

    @functools.cached_property
    def filters(self) -> list[Filter]:
        return [InValidation.of(self._store, self.ids, self.tokens_hashes, self.prompts)] if len(self.ids) else []


def _holds_any(root: Folder, origins: Origins, held_out: _HeldOut) -> bool:
    if not len(held_out.ids):
        return False
    prompts = prompts_of(root, origins, "train") if len(held_out.prompts) else ()
    if any(among(block, held_out.prompts).any() for block in prompts):
        return True
    return any(
        among(block["id"], held_out.ids).any() or among(block["tokens_hash"], held_out.tokens_hashes).any()
        for block in documents_of(root, origins, "train")
    )
