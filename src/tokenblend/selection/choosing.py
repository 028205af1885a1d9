"""Choosing one source's documents: its order, its masks, its validation, and then its cap."""

from dataclasses import dataclass

import msgspec
import numpy as np

from tokenblend.errors import DataError
from tokenblend.hashing import HashSet
from tokenblend.run.context import Context
from tokenblend.selection.decontaminate import benchmarks_for
from tokenblend.selection.fetch import ChunkFetcher
from tokenblend.selection.file_memo import SourceMemo
from tokenblend.selection.filter_check import check_filter
from tokenblend.selection.filters.filter import Contaminated, HashList, Mask, ShorterThan, Unmatched
from tokenblend.selection.jobs import Job
from tokenblend.selection.prompts import SourcePrompts
from tokenblend.selection.rules import Rules
from tokenblend.selection.source import ResolvedSource
from tokenblend.selection.take import DocumentSelection, Seen
from tokenblend.selection.used import Earlier, Used, take_next
from tokenblend.selection.validation import hold_out
from tokenblend.selection.walk import SampleOrder
from tokenblend.sources.files import Listing
from tokenblend.store import keys


class SourceRequest(msgspec.Struct, frozen=True):
    """All that decides what a source chooses by itself."""

    resolved: ResolvedSource
    rules: Rules
    cap_tokens: int | None
    """0 asks for validation only."""
    earlier: Earlier | None = None

    def key(self) -> str:
        resolved, source, earlier = self.resolved, self.resolved.source, self.earlier
        return keys.request_key(
            source.entry,
            resolved.reading_key,
            resolved.recipe.engine,
            resolved.listing_key(),
            (source.label, resolved.tokenizer_label),
            resolved.seed,
            self.cap_tokens,
            self.rules.key,
            (earlier.used.keys, earlier.new_tokens, earlier.new_documents) if earlier else None,
        )


@dataclass(frozen=True)
class Avoided:
    """What other sources have put out of reach."""

    masks: list[Mask]
    earlier_ids: HashSet
    shared: Used | None = None
    """What they have taken of the same input. It is taken again only when nothing else is left."""


def make_order(
    context: Context, request: SourceRequest, listing: Listing, memo: SourceMemo, force: bool
) -> SampleOrder:
    resolved = request.resolved
    blank_job = Job(
        requests=[],
        reading=resolved.reading,
        reading_key=resolved.reading_key,
        recipe=resolved.recipe,
        chunks=resolved.chunks,
        footers=resolved.store.memos("footers"),
        marks=context.store.memos("marks"),
        where=resolved.source.entry.where,
        benchmarks=benchmarks_for(resolved, request.rules.benchmarks),
        force=force,
    )
    name, catalog = resolved.source.name, resolved.catalog(listing, memo)
    fetcher = ChunkFetcher(catalog, blank_job, context.workers, context.chunk_counts[name], context.progress[name])
    return SampleOrder(fetcher)


def own_masks(request: SourceRequest) -> list[Mask]:
    """List the masks that follow from the blend file alone, in the order in which their reasons count."""
    entry, rules, store = request.resolved.source.entry, request.rules, request.resolved.store
    masks: list[Mask] = []
    if entry.where:
        masks.append(Unmatched("filtered"))
    if entry.min_document_tokens:
        masks.append(ShorterThan("too_short", entry.min_document_tokens))
    if rules.packed_excluded:
        masks.append(HashList.saved("excluded", "text", np.frombuffer(rules.packed_excluded, "<u8"), store))
    if rules.benchmarks:
        masks.append(Contaminated("contaminated"))
    return masks


def choose_documents(
    context: Context, request: SourceRequest, force: bool, avoided: Avoided | None = None
) -> tuple[DocumentSelection, DocumentSelection]:
    """Choose the training and validation documents. It writes chunks and memos, and nothing else."""
    resolved, rules, entry = request.resolved, request.rules, request.resolved.source.entry
    if rules.benchmarks and resolved.recipe.shard_format:
        raise DataError("`decontaminate` needs text, and token shards hold none. Use their text, or remove the key.")
    context.progress[resolved.source.name].cap_tokens = request.cap_tokens
    # Sources that slice one input take turns, or each would tokenize the same chunks at the same time.
    with context.lock_for(f"{resolved.chunks.url} {resolved.listing_key()}"):
        memo = resolved.load_memo()
        order = valid_order = make_order(context, request, resolved.listing, memo, force)
        if resolved.valid_listing:
            valid_order = make_order(context, request, resolved.valid_listing, memo, force)
        valid, masks = DocumentSelection(), own_masks(request)
        with memo.saved_afterwards():
            if entry.where:
                check_filter(entry.where, order.fetcher.catalog)
            prompts = SourcePrompts(order, masks)
            if entry.validation:
                own_files, dedup = resolved.valid_listing is not None, bool(rules.dedup)
                trained_on = rules.after.trained.masks() if rules.after else []
                trained_on += prompts.used_in(rules.after.trained, "train") if rules.after else []
                valid, held_out = hold_out(
                    entry.validation, valid_order, masks, trained_on, prompts, dedup, own_files, context.store
                )
                masks += held_out
            if request.cap_tokens == 0:
                return DocumentSelection(exhausted=False), valid
            masks += avoided.masks if avoided else []
            masks += rules.after.trained_or_held_out.masks() if rules.after else []
            masks += prompts.used_in(rules.after.trained_or_held_out, "valid") if rules.after else []
            masks = prompts.sparing_common(masks)
            seen = Seen(avoided.earlier_ids if avoided else HashSet()) if rules.dedup else None
            shared = avoided.shared if avoided else None
            return take_next(order, masks, request.cap_tokens, entry.max_samples, seen, request.earlier, shared), valid
