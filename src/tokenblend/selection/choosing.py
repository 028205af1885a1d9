"""Choosing one source's documents: its order, its filters, its validation, and then its cap."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import msgspec

from tokenblend.errors import DataError
from tokenblend.hashing import key_of
from tokenblend.run.context import Context
from tokenblend.selection.common_text import signer_for
from tokenblend.selection.decontaminate import benchmarks_for
from tokenblend.selection.fetch import ChunkFetcher
from tokenblend.selection.file_memo import SourceMemo
from tokenblend.selection.filter_check import check_filter
from tokenblend.selection.filters.after import AlreadyUsed
from tokenblend.selection.filters.filter import Filter, TextFilter
from tokenblend.selection.filters.signer import Signer
from tokenblend.selection.filters.table import filters_of
from tokenblend.selection.filters.used import Used
from tokenblend.selection.jobs import Job
from tokenblend.selection.near.signatures import SIGNATURE_VERSION
from tokenblend.selection.prompts import SourcePrompts, chosen_documents
from tokenblend.selection.rules import Rules
from tokenblend.selection.scores.filters import ScoreFilter, calibrated, score_filters
from tokenblend.selection.seen import Kept, Seen
from tokenblend.selection.source import ResolvedSource
from tokenblend.selection.take import DocumentSelection, take
from tokenblend.selection.validation import hold_out
from tokenblend.selection.walk import SampleOrder
from tokenblend.sources.files import Listing
from tokenblend.spec.values import Unit
from tokenblend.store import keys


@dataclass(frozen=True)
class Earlier:
    """What a source must know of the stages before this one."""

    used: Used
    new_tokens: int | None
    new_documents: int | None
    """How much more of the source the run may reach, under `simulate_tokens` and `max_samples`."""


class SourceRequest(msgspec.Struct, frozen=True):
    """All that decides what a source chooses by itself."""

    resolved: ResolvedSource
    rules: Rules
    cap: int | None
    """0 asks for validation only."""
    earlier: Earlier | None = None
    unit: Unit = Unit.TOKENS
    """Of the cap."""

    @property
    def max_tokens(self) -> int | None:
        return self.cap if self.unit is Unit.TOKENS else None

    @property
    def max_documents(self) -> int | None:
        return _least(self.resolved.source.entry.max_samples, self.cap if self.unit is Unit.DOCUMENTS else None)

    @property
    def filters(self) -> dict[str, Filter]:
        """By their keys in the blend file."""
        return filters_of(self.resolved.source.entry, self.rules.pinned)

    @property
    def score_filters(self) -> list[ScoreFilter]:
        """They are costly, and come after all others."""
        return score_filters(self.resolved.source, self.rules.scorers)

    @property
    def input_lock(self) -> str:
        """Sources that slice one input take turns, or each would tokenize the same chunks at the same time."""
        return f"{self.resolved.chunks.url} {self.resolved.listing_key()}"

    def key(self) -> str:
        """Key all that a tokenize step is given. A memo leads from it to the step's output."""
        resolved, entry, earlier = self.resolved, self.resolved.source.entry, self.earlier
        validation, dedup = entry.validation, [SIGNATURE_VERSION] if self.rules.dedup == "near" else self.rules.dedup
        return key_of(
            [keys.SELECTION_VERSION, resolved.reading_key, resolved.recipe.engine, resolved.listing_key()],
            [resolved.source.label, resolved.tokenizer_label],
            [resolved.seed, self.rules.sampling, dedup],
            [self.cap, entry.max_samples, entry.max_bad_fraction, *([] if self.unit is Unit.TOKENS else [self.unit])],
            [validation.tokens, validation.documents, validation.fraction] if validation else None,
            sorted(entry.model_fields_set & {"unrendered", "parse_special_tokens"}),  # stating one lets a run go on
            [filter.key() for filter in (*self.filters.values(), *self.score_filters)],
            [earlier.used.keys, earlier.new_tokens, earlier.new_documents] if earlier else None,
        )

    def own_filters(self) -> dict[str, Filter]:
        """Prepare the filters that hold for both splits alike, which is all but `after`."""
        resolved = self.resolved
        pinned = self.rules.pinned | {"decontaminate": benchmarks_for(resolved, self.rules.benchmarks), "after": None}
        filters = filters_of(resolved.source.entry, pinned)
        if signer := self.signer():
            filters["dedup"] = signer
        return {name: filter.prepared(resolved.store) for name, filter in filters.items()}

    def signer(self) -> Signer | None:
        return signer_for(self.resolved) if self.rules.dedup == "near" else None

    def new_seen(self, used: Sequence[Used], earlier: Kept | None = None) -> Seen | None:
        """Start what `dedup` remembers in one pass. It also skips what is near the `used` documents."""
        if not self.rules.dedup:
            return None
        signer = self.signer()
        others = [documents.near() for documents in used if signer]
        return Seen(signer, self.resolved.store.memos("filters"), earlier, others)

    def refuse_filters_without_text(self) -> None:
        for name, filter in self.filters.items():
            if isinstance(filter, TextFilter) and self.resolved.recipe.shard_format:
                raise DataError(f"`{name}` needs text, and token shards hold none. Use their text, or remove the key.")


@dataclass(frozen=True)
class Avoided:
    """What other sources have put out of reach."""

    filters: list[Filter]
    earlier: Kept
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
        filter_cache=context.store.memos("filters"),
        own_filters=list(request.own_filters().values()),
        force=force,
    )
    return SampleOrder(ChunkFetcher(resolved.catalog(listing, memo), blank_job, context, resolved.source.name))


def choose_documents(
    context: Context, request: SourceRequest, force: bool, avoided: Avoided | None = None
) -> tuple[DocumentSelection, DocumentSelection]:
    """Choose the training and validation documents. It writes chunks and memos, and nothing else."""
    resolved, rules, entry = request.resolved, request.rules, request.resolved.source.entry
    request.refuse_filters_without_text()
    context.progress[resolved.source.name].cap_tokens = request.max_tokens
    with context.lock_for(request.input_lock):
        memo = resolved.load_memo()
        order = valid_order = make_order(context, request, resolved.listing, memo, force)
        if resolved.valid_listing:
            valid_order = make_order(context, request, resolved.valid_listing, memo, force)
        with memo.saved_afterwards():
            if entry.where:
                check_filter(entry.where, order.fetcher.catalog)
            prompts = SourcePrompts(order)
            after = AlreadyUsed(rules.after) if rules.after else None
            costly = calibrated(request.score_filters, order)
            valid, filters = DocumentSelection(), list[Filter](costly)
            if entry.validation:
                own_files = resolved.valid_listing is not None
                trained_on = prompts.sparing_common([after.for_validation(prompts.exist)]) if after else []
                new_seen = functools.partial(request.new_seen, [rules.after.trained] if rules.after else [])
                valid, held_out = hold_out(
                    entry.validation, valid_order, [*trained_on, *costly], prompts, new_seen, own_files, context.store
                )
                filters.append(held_out)
            if request.cap == 0:
                return DocumentSelection(exhausted=False), valid
            avoided = avoided or Avoided([], Kept())
            filters += avoided.filters
            if after:
                filters.append(after.for_training(prompts.exist))
            filters = prompts.sparing_common(filters)
            used = [rules.after.trained_or_held_out] if rules.after else []
            used += [request.earlier.used] if request.earlier else []
            seen = request.new_seen(used, avoided.earlier)
            if seen:
                seen.avoid(zip(valid.rows(), chosen_documents(valid, valid_order), strict=True))
            return _take_to_cap(order, filters, request, seen, avoided.shared), valid


def _take_to_cap(
    order: SampleOrder, filters: Sequence[Filter], request: SourceRequest, seen: Seen | None, shared: Used | None
) -> DocumentSelection:
    """Take the training documents. With no earlier stage and no shared input, this is one call of `take`.

    A stage goes on where the earlier ones stopped. When the order runs out, it starts again with the least used.
    `shared` has what other sources have taken of the same input. Those documents come last.
    """

    def take_unshared_first(tokens: int | None, documents: int | None, *of_stage: Filter) -> DocumentSelection:
        if shared is None:
            return take(order, [*filters, *of_stage], tokens, documents, seen)

        def take_more(tokens: int | None, documents: int | None, of_sharing: Filter) -> DocumentSelection:
            return take(order, [*filters, *of_stage, of_sharing], tokens, documents, seen)

        taken = take_more(tokens, documents, shared.unless_used(0))
        _fill_up(taken, shared, tokens, documents, take_more)
        taken.repeated = (0, 0, 0)  # they are new to this source
        return taken

    max_tokens, max_documents, earlier = request.max_tokens, request.max_documents, request.earlier
    if earlier is None or request.cap is None:
        return take_unshared_first(max_tokens, max_documents)
    taken = DocumentSelection()
    if 0 not in (earlier.new_tokens, earlier.new_documents):
        new_tokens, new_documents = _least(max_tokens, earlier.new_tokens), _least(max_documents, earlier.new_documents)
        taken = take_unshared_first(new_tokens, new_documents, earlier.used.unless_used(0))
    _fill_up(taken, earlier.used, max_tokens, max_documents, take_unshared_first)
    return taken


def _least(*limits: int | None) -> int | None:
    return min((limit for limit in limits if limit is not None), default=None)


def _fill_up(
    taken: DocumentSelection,
    used: Used,
    max_tokens: int | None,
    max_documents: int | None,
    take_more: Callable[[int | None, int | None, Filter], DocumentSelection],
) -> None:
    """Add documents that have been used once, then twice and so on, until a limit is met."""
    for times in range(1, len(used.groups) + 1):
        room_tokens = None if max_tokens is None else max(0, max_tokens - taken.tokens)
        room_documents = None if max_documents is None else max_documents - taken.documents
        if 0 in (room_tokens, room_documents):
            return
        taken.add_repeats(take_more(room_tokens, room_documents, used.unless_used(times)))
