"""The tokenize step: get one source's chunks until its cap is met, and record the selection."""

import msgspec

from tokenblend.errors import DataError, explaining
from tokenblend.hashing import checksum
from tokenblend.selection.accounting import Consumed, check_bad_records, count, describe_findings, findings
from tokenblend.selection.choose import DocumentSelection, hold_out, take
from tokenblend.selection.fetch import ChunkFetcher
from tokenblend.selection.memo import SourceMemo
from tokenblend.selection.order import WINDOW_CHUNKS
from tokenblend.selection.worker import Job, Trust
from tokenblend.sources.files import Listing
from tokenblend.steps.context import Context
from tokenblend.steps.resolve import ResolvedBlend
from tokenblend.steps.source import ResolvedSource, resolve_source
from tokenblend.store import keys
from tokenblend.store.layout import MANIFEST, SELECTION, entry_name
from tokenblend.store.records import Counts, EntryLink, Selection, Tokenized, read_record, read_selection, write_record


class TokenizedSource(msgspec.Struct, frozen=True):
    resolved: ResolvedSource
    cap_tokens: int | None
    record: Tokenized
    cached: bool


@explaining()
def tokenize(context: Context, blend: ResolvedBlend, name: str, is_retry: bool = False) -> TokenizedSource:
    context.raise_if_stopped()
    with context.progress[name].noting_failure():
        if is_retry:  # the files may have changed
            resolved = resolve_source(context.spec.sources[name], context.spec, blend.pinned, context.store)
        else:
            resolved = blend.source(name)
        cap_tokens = blend.caps.get(name)
        found = None if context.force else find_tokenized(resolved, cap_tokens)
        tokenized = found or tokenize_source(context, resolved, cap_tokens, "nothing" if context.force else "index")
    context.progress[name].finish("tokenized", tokenized.record.counts.tokens)
    return tokenized


def find_tokenized(resolved: ResolvedSource, cap_tokens: int | None) -> TokenizedSource | None:
    """Find the output of an earlier run on these very files, without opening one."""
    link = read_record(resolved.store.memos("selections"), _request_key(resolved, cap_tokens), EntryLink)
    record = read_record(resolved.store.root / link.name, MANIFEST, Tokenized) if link else None
    return TokenizedSource(resolved, cap_tokens, record, cached=True) if record else None


def _request_key(resolved: ResolvedSource, cap_tokens: int | None) -> str:
    source, labels = resolved.source, (resolved.source.label, resolved.tokenizer_label)
    return keys.request_key(
        source.entry,
        resolved.reading_key,
        resolved.recipe.engine,
        resolved.listing_key(),
        labels,
        resolved.seed,
        cap_tokens,
    )


def make_fetcher(
    context: Context,
    resolved: ResolvedSource,
    listing: Listing,
    memo: SourceMemo,
    trust: Trust,
    while_exists: str | None = None,
) -> ChunkFetcher:
    blank_job = Job([], resolved.reading, resolved.recipe, resolved.chunks, None, trust, while_exists)
    progress = context.progress[resolved.source.name]
    return ChunkFetcher(resolved.catalog(listing, memo), blank_job, context.workers, progress)


def choose_documents(
    context: Context, resolved: ResolvedSource, cap_tokens: int | None, trust: Trust, while_exists: str | None = None
) -> tuple[DocumentSelection, DocumentSelection]:
    """Choose the training and validation documents. It writes chunks and memos, and nothing else."""
    entry, memo = resolved.source.entry, resolved.load_memo()
    fetcher, valid_fetcher = (
        make_fetcher(context, resolved, listing, memo, trust, while_exists)
        for listing in (resolved.listing, resolved.valid_listing or resolved.listing)
    )
    valid, held_out = DocumentSelection(), None
    with memo.saved_afterwards():
        if entry.validation:
            own_files = resolved.valid_listing is not None
            valid, held_out = hold_out(entry.validation, valid_fetcher, own_files, resolved.store.memos("held-out"))
        return take(fetcher, held_out, cap_tokens, entry.max_samples), valid


def tokenize_source(
    context: Context, resolved: ResolvedSource, cap_tokens: int | None, trust: Trust
) -> TokenizedSource:
    """Choose the documents anew, and record the choice unless the store has it already."""
    record, selection = _describe(resolved, cap_tokens, *choose_documents(context, resolved, cap_tokens, trust))
    store, folder = resolved.store, resolved.store.root / record.name
    existed = read_record(folder, MANIFEST, Tokenized) == record and read_selection(store.root, record) is not None
    if not existed:
        folder.write(SELECTION, selection)
        write_record(folder, MANIFEST, record)
    write_record(store.memos("selections"), _request_key(resolved, cap_tokens), EntryLink(record.name))
    cached = existed and not context.progress[resolved.source.name].chunks.tokenized
    return TokenizedSource(resolved, cap_tokens, record, cached)


def _describe(
    resolved: ResolvedSource, cap_tokens: int | None, train: DocumentSelection, valid: DocumentSelection
) -> tuple[Tokenized, bytes]:
    """Count and check what was consumed. Gives the entry's manifest and its selection file."""
    inputs: list[Consumed] = [(resolved.listing.files, valid.consumed | train.consumed)]
    if resolved.valid_listing:
        inputs = [(resolved.listing.files, train.consumed), (resolved.valid_listing.files, valid.consumed)]
    counts = count(train, valid, inputs, resolved.valid_listing is not None)
    bad = check_bad_records(counts, inputs, resolved.source.entry.max_bad_fraction)
    found = findings(inputs)
    if not counts.tokens:
        raise DataError("\n  ".join([_why_empty(counts), *describe_findings(found, counts.records)]))
    chunks = [chunk for _, consumed in inputs for chunk in consumed.values()]
    selection = Selection(
        train.in_input_order(), valid.in_input_order() if valid.tokens else [], sorted({one.memo.key for one in chunks})
    )
    raw = msgspec.msgpack.encode(selection)
    stopped_early = not train.exhausted and bool(counts.unread_bytes or len(train.consumed) >= WINDOW_CHUNKS)
    record = Tokenized(
        name="",
        chunks=resolved.chunks.url.removeprefix(f"{resolved.store.root.url}/"),
        selection_checksum=checksum(raw),
        tokens_key=keys.tokens_key(selection),
        valid_key=keys.picks_key(selection.valid) if selection.valid else None,
        dtype=resolved.recipe.dtype,
        masked=any(chunk.summary.masked for chunk in chunks),
        has_chat=any(chunk.summary.tally.has_chat for chunk in chunks),
        chunk_count=len(selection.consumed),
        counts=counts,
        exhausted=train.exhausted,
        from_heads=stopped_early and any(chunk.from_head for chunk in train.consumed.values()),
        bad=bad,
        findings=found,
    )
    labels = resolved.source.label, resolved.tokenizer_label
    record.name = entry_name("tokenized", *labels, cap_tokens, keys.tokenized_key(record))
    return record, raw


def _why_empty(counts: Counts) -> str:
    if counts.dropped.get("no_trainable_tokens"):
        return (
            "No document has a trainable token: there is no assistant turn, or `max_document_tokens` cuts it off. "
            "Check the roles, or set `loss_mask: false` to train on every token."
        )
    reasons = ", ".join(f"{number:,} {reason}" for reason, number in counts.dropped.items()) or "none"
    return (
        f"The source has no tokens to train on ({counts.records:,} records; dropped: {reasons}). Check the input, "
        "or set `weight: 0`."
    )
