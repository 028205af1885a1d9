"""The tokenize step: get one source's chunks until its cap is met, and record the selection."""

import msgspec

from tokenblend.errors import DataError
from tokenblend.executors.workers import Workers
from tokenblend.hashing import checksum, key_of
from tokenblend.selection.accounting import Consumed, check_bad_records, count
from tokenblend.selection.choose import DocumentSelection, hold_out, take
from tokenblend.selection.fetch import ChunkCounts, ChunkFetcher
from tokenblend.selection.memo import Memo
from tokenblend.selection.order import WINDOW_CHUNKS
from tokenblend.selection.progress import SourceProgress
from tokenblend.selection.worker import Job, Trust
from tokenblend.sources.files import Listing
from tokenblend.steps.resolve import ResolvedSource
from tokenblend.store.layout import MANIFEST, SELECTION, entry_name
from tokenblend.store.records import (
    Counts,
    EntryLink,
    Selection,
    Tokenized,
    read_record,
    read_selection,
    write_record,
)

SELECTION_VERSION = 1


def _shortcut_name(resolved: ResolvedSource, cap_tokens: int | None) -> str:
    entry = resolved.source.entry
    validation = entry.validation and [entry.validation.tokens, entry.validation.documents, entry.validation.fraction]
    return key_of(
        [SELECTION_VERSION, resolved.reading_key, resolved.recipe.engine, resolved.listing_key()],
        [resolved.source.label, resolved.tokenizer_label],
        [resolved.seed, cap_tokens, entry.max_samples, validation, entry.max_bad_fraction],
    )


def find_tokenized(resolved: ResolvedSource, cap_tokens: int | None) -> Tokenized | None:
    """The output of an earlier run on these very files, found without opening one."""
    shortcut = read_record(resolved.store.memos("selections"), _shortcut_name(resolved, cap_tokens), EntryLink)
    return read_record(resolved.store.root / shortcut.name, MANIFEST, Tokenized) if shortcut else None


def make_fetcher(
    resolved: ResolvedSource,
    listing: Listing,
    memo: Memo,
    workers: Workers,
    progress: SourceProgress,
    counts: ChunkCounts,
    trust: Trust,
) -> ChunkFetcher:
    blank_job = Job([], resolved.reading, resolved.recipe, resolved.chunks, None, trust)
    return ChunkFetcher(resolved.catalog(listing, memo), blank_job, workers, progress, counts)


def tokenize(
    resolved: ResolvedSource,
    cap_tokens: int | None,
    workers: Workers,
    progress: SourceProgress,
    counts: ChunkCounts,
    trust: Trust,
) -> tuple[Tokenized, bool]:
    """The output, and whether the store had it already."""
    entry, memo = resolved.source.entry, resolved.load_memo()
    fetcher = make_fetcher(resolved, resolved.listing, memo, workers, progress, counts, trust)
    valid, held_out = DocumentSelection(), None
    with memo.saved_afterwards():
        if entry.validation:
            own_files = resolved.valid_listing is not None
            valid_fetcher = make_fetcher(
                resolved, resolved.valid_listing or resolved.listing, memo, workers, progress, counts, trust
            )
            valid, held_out = hold_out(entry.validation, valid_fetcher, own_files, resolved.store.memos("held-out"))
        train = take(fetcher, held_out, cap_tokens, entry.max_samples)
    return _record(resolved, cap_tokens, train, valid)


def _record(
    resolved: ResolvedSource, cap_tokens: int | None, train: DocumentSelection, valid: DocumentSelection
) -> tuple[Tokenized, bool]:
    inputs: list[Consumed] = [(resolved.listing.files, valid.consumed | train.consumed)]
    if resolved.valid_listing:
        inputs = [(resolved.listing.files, train.consumed), (resolved.valid_listing.files, valid.consumed)]
    counts = count(train, valid, inputs, resolved.valid_listing is not None)
    bad = check_bad_records(counts, inputs, resolved.source.entry.max_bad_fraction)
    if not counts.tokens:
        raise DataError(_why_empty(counts))
    chunks = [chunk for _, consumed in inputs for chunk in consumed.values()]
    selection = Selection(
        train.in_input_order(),
        valid.in_input_order() if valid.tokens else [],
        sorted({chunk.note.key for chunk in chunks}),
    )
    raw = msgspec.msgpack.encode(selection)
    train_key, valid_key = (checksum(msgspec.msgpack.encode(picks)) for picks in (selection.train, selection.valid))
    stopped_early = not train.exhausted and bool(counts.unread_bytes or len(train.consumed) >= WINDOW_CHUNKS)
    tokenized = Tokenized(
        name="",
        chunks=resolved.chunks.url.removeprefix(f"{resolved.store.root.url}/"),
        selection_checksum=checksum(raw),
        tokens_key=key_of(train_key, valid_key),
        valid_key=valid_key if selection.valid else None,
        dtype=resolved.recipe.dtype,
        masked=any(chunk.summary.masked for chunk in chunks),
        has_chat=any(chunk.summary.tally.has_chat for chunk in chunks),
        chunk_count=len(selection.consumed),
        counts=counts,
        exhausted=train.exhausted,
        from_heads=stopped_early and any(chunk.from_head for chunk in train.consumed.values()),
        bad=bad,
    )
    key = key_of(SELECTION_VERSION, msgspec.to_builtins(tokenized))
    tokenized.name = entry_name("tokenized", resolved.source.label, resolved.tokenizer_label, cap_tokens, key)
    root = resolved.store.root
    existed = read_record(root / tokenized.name, MANIFEST, Tokenized) == tokenized and bool(
        read_selection(root, tokenized)
    )
    if not existed:
        (root / tokenized.name).write(SELECTION, raw)
        write_record(root / tokenized.name, MANIFEST, tokenized)
    write_record(resolved.store.memos("selections"), _shortcut_name(resolved, cap_tokens), EntryLink(tokenized.name))
    return tokenized, existed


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
