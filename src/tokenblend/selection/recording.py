"""A source's selection as the store records it: its counts, its rows, and where they came from."""

from collections.abc import Sequence

import msgspec

from tokenblend.documents.findings import refusal
from tokenblend.errors import DataError, TokenblendError
from tokenblend.fs.spill import sorted_distinct
from tokenblend.hashing import checksum_of_blocks, key_of
from tokenblend.limits import LIMITS
from tokenblend.run.context import Context
from tokenblend.selection.accounting import (
    Consumed,
    add_up,
    benchmark_hits,
    check_bad_records,
    count,
    describe_findings,
    findings,
    near_pairs,
    notable_bad_bytes,
    rows_with_origins,
)
from tokenblend.selection.benchmarks.stored import load_benchmarks
from tokenblend.selection.choosing import Avoided, SourceRequest, choose_documents
from tokenblend.selection.filter_check import check_files, describe_values
from tokenblend.selection.filters.table import keys_that_dropped
from tokenblend.selection.origins import record_origins
from tokenblend.selection.score_survey import survey
from tokenblend.selection.source import ResolvedSource
from tokenblend.selection.take import DocumentSelection
from tokenblend.store import keys
from tokenblend.store.layout import MANIFEST, entry_name, scores_name
from tokenblend.store.options import chat_key, text_key
from tokenblend.store.origins import Origins, read_origins
from tokenblend.store.records import Counts, Distribution, Duplicates, EntryLink, Tokenized, read_record, write_record
from tokenblend.store.selections import Selection, has_selection, packed_selection, write_selection
from tokenblend.wording import counted


class TokenizedSource(msgspec.Struct, frozen=True):
    request: SourceRequest
    record: Tokenized
    origins: Origins
    cached: bool
    alone: "TokenizedSource | None" = None
    """If the select step chose again: what the source had chosen alone."""

    @property
    def resolved(self) -> ResolvedSource:
        return self.request.resolved

    @property
    def entries(self) -> list[str]:
        """The entries of the store that making this again without work needs."""
        scores = (scores_name(scorer.key) for scorer in self.request.rules.scorers.values())
        own = [self.record.name, self.origins.name, *scores]
        return own + (self.alone.entries if self.alone else [])

    @property
    def link(self) -> EntryLink:
        return EntryLink(self.record.name, self.origins.name)


def follow_link(request: SourceRequest, link: EntryLink) -> TokenizedSource | None:
    root = request.resolved.store.root
    record = read_record(root / link.name, MANIFEST, Tokenized)
    origins = read_origins(root, link.origins) if link.origins else None
    return TokenizedSource(request, record, origins, cached=True) if record and origins else None


def tokenize_source(
    context: Context, request: SourceRequest, force: bool, avoided: Avoided | None = None
) -> TokenizedSource:
    """Choose the documents anew, and record the choice unless the store has it already."""
    resolved, store = request.resolved, context.store
    train, valid = choose_documents(context, request, force, avoided)
    distributions = _distributions(context, request, train, valid, force)
    record, selection = describe_selection(request, train, valid, distributions)
    folder = store.root / record.name
    existed = read_record(folder, MANIFEST, Tokenized) == record and has_selection(store.root, record)
    if not existed:
        write_selection(folder, selection)
        write_record(folder, MANIFEST, record)
    options_keys = [] if resolved.recipe.shard_format else [text_key(resolved.recipe), chat_key(resolved.recipe)]
    rows = rows_with_origins(consumed_inputs(resolved, train, valid))
    origins = record_origins(
        store, context.workers, resolved.chunks, record.tokens_key, options_keys, rows, request.signer(), force
    )
    cached = existed and not context.chunk_counts[resolved.source.name].tokenized
    return TokenizedSource(request, record, origins, cached)


def _distributions(
    context: Context, request: SourceRequest, train: DocumentSelection, valid: DocumentSelection, force: bool
) -> list[Distribution]:
    """Describe only as many documents as have been scored anyway."""
    if not request.score_filters:
        return []
    documents = LIMITS.scored_sample_documents
    if not request.resolved.source.entry.keep_best:
        documents = min(documents, max(train.count_reached(), valid.count_reached()))
    return survey(context, request, documents, force).distributions if documents else []


class SelectedBlend(msgspec.Struct, frozen=True):
    sources: dict[str, TokenizedSource]
    failures: dict[str, TokenblendError]
    duplicates: list[Duplicates]
    cached: bool


def describe_selection(
    request: SourceRequest,
    train: DocumentSelection,
    valid: DocumentSelection,
    distributions: Sequence[Distribution] = (),
) -> tuple[Tokenized, Selection]:
    """Count and check what was consumed. Gives the entry's manifest and its selection."""
    resolved, benchmarks = request.resolved, request.rules.benchmarks
    inputs = consumed_inputs(resolved, train, valid)
    if where := resolved.source.entry.where:
        check_files(where, inputs)
    totals = add_up(train, valid, resolved.valid_listing is not None)
    counts = count(totals, train, valid, resolved.size_bytes)
    tolerance = resolved.source.entry.max_bad_fraction
    bad = check_bad_records(counts, totals, inputs, tolerance, resolved.recipe.content_field) if totals.has_bad else []
    found = findings(inputs) if totals.has_findings else []
    if problem := refusal(found, counts.records, counts.dropped, resolved.source.entry):
        raise DataError(problem)
    if not counts.tokens and request.cap != 0:
        reasons = [_why_empty(counts), *describe_values(resolved, counts.dropped), *map(_range_of, distributions)]
        raise DataError("\n  ".join([*reasons, *describe_findings(found, counts.records)]))
    selection = Selection(totals.train, totals.valid, sorted_distinct(totals.keys))
    train_key, valid_key = keys.rows_key(selection.train), keys.rows_key(selection.valid)
    record = Tokenized(
        name="",
        chunks=resolved.chunks.url.removeprefix(f"{resolved.store.root.url}/"),
        selection_checksum=checksum_of_blocks(packed_selection(selection)),
        tokens_key=keys.tokens_key(train_key, valid_key),
        valid_key=valid_key if selection.valid else None,
        dtype=resolved.recipe.dtype,
        masked=totals.masked,
        has_chat=totals.has_chat,
        chunk_count=len(selection.consumed),
        counts=counts,
        exhausted=train.exhausted,
        bad=bad,
        bad_bytes=notable_bad_bytes(counts, inputs),
        findings=found,
        near_pairs=near_pairs(inputs[0], resolved.chunks),
        repeated=train.repeated[:2] if train.repeated[1] else None,
        distributions=list(distributions),
        train_truncated=train.truncated if train.truncated != counts.truncated else None,
        repeated_truncated=train.repeated[2],
    )
    if request.score_filters:
        record.score_filters_key = key_of([filter.key() for filter in request.score_filters])
    if benchmarks:
        record.hits, record.hit_counts = benchmark_hits(inputs, load_benchmarks(benchmarks).items)
    labels = resolved.source.label, resolved.tokenizer_label
    record.name = entry_name("tokenized", *labels, request.cap, request.unit, keys.tokenized_key(record))
    return record, selection


def _range_of(score: Distribution) -> str:
    lowest, *_, highest = score.percentiles
    return f"In {counted(score.documents, 'document')}, `{score.name}` is between {lowest:.4g} and {highest:.4g}."


def _why_empty(counts: Counts) -> str:
    if counts.dropped.get("no_trainable_tokens"):
        return (
            "No document has a trainable token: there is no assistant turn, or `max_document_tokens` cuts it off. "
            "Check the roles, or set `loss_mask: false` to train on every token."
        )
    reasons = ", ".join(f"{number:,} {reason}" for reason, number in counts.dropped.items()) or "none"
    filters = keys_that_dropped(counts.dropped)
    fix = f"`{filters[-1]}`" if filters else "the input"
    return (
        f"The source has no tokens to train on ({counts.records:,} records; dropped: {reasons}). Check {fix}, "
        "or set `weight: 0`."
    )


def consumed_inputs(resolved: ResolvedSource, train: DocumentSelection, valid: DocumentSelection) -> list[Consumed]:
    """Pair each listing with the chunks that were consumed of it."""
    if resolved.valid_listing:
        return [
            Consumed(resolved.listing.files, train, valid, ("train",)),
            Consumed(resolved.valid_listing.files, train, valid, ("valid",)),
        ]
    return [Consumed(resolved.listing.files, train, valid, ("train", "valid"))]
