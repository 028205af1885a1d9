"""The tokenize step: get one source's chunks until its cap is met, and record the selection."""

import msgspec

from tokenblend.errors import DataError
from tokenblend.hashing import checksum, key_of
from tokenblend.sampling import WINDOW_CHUNKS
from tokenblend.sources.files import Listing
from tokenblend.steps.accounting import BadLine, Consumed, Counts, check_bad_records, count
from tokenblend.steps.feed import ChunkCounts, Feed
from tokenblend.steps.jobs import Job, Trust
from tokenblend.steps.memo import Memo
from tokenblend.steps.picks import Pick
from tokenblend.steps.progress import SourceProgress
from tokenblend.steps.resolve import Resolved
from tokenblend.steps.selection import Taken, hold_out, take
from tokenblend.storage.folder import Folder
from tokenblend.store import MANIFEST, entry_name, read_record, write_record
from tokenblend.workers import Workers

SELECTION_VERSION = 1
"""Raise it when the same chunks and options would give another selection."""
SELECTION = "selection.msgpack"


class Selection(msgspec.Struct):
    train: list[Pick]
    valid: list[Pick]
    consumed: list[str]
    """The key of every chunk that making this selection again would need."""


class Tokenized(msgspec.Struct):
    """The manifest of the step's output."""

    name: str
    chunks: str
    """The folder of its chunks, within the store."""
    selection_checksum: str
    tokens_key: str
    """A hash of the selected tokens alone."""
    valid_key: str | None
    dtype: str
    masked: bool
    has_chat: bool
    chunk_count: int
    counts: Counts
    exhausted: bool
    from_heads: bool
    bad: list[BadLine]


class _Shortcut(msgspec.Struct):
    name: str


def _shortcut_name(resolved: Resolved, cap_tokens: int | None) -> str:
    entry = resolved.source.entry
    validation = entry.validation and [entry.validation.tokens, entry.validation.documents, entry.validation.fraction]
    return key_of(
        [SELECTION_VERSION, resolved.reading_key, resolved.recipe.engine, resolved.listing_key()],
        [resolved.source.label, resolved.tokenizer_label],
        [resolved.seed, cap_tokens, entry.max_samples, validation, entry.max_bad_fraction],
    )


def find_tokenized(resolved: Resolved, cap_tokens: int | None) -> Tokenized | None:
    """The output of an earlier run on these very files, found without opening one."""
    shortcut = read_record(resolved.store.memos("selections"), _shortcut_name(resolved, cap_tokens), _Shortcut)
    return read_record(resolved.store.root / shortcut.name, MANIFEST, Tokenized) if shortcut else None


def read_selection(root: Folder, tokenized: Tokenized) -> Selection | None:
    raw = (root / tokenized.name).read_if_there(SELECTION)
    intact = raw is not None and checksum(raw) == tokenized.selection_checksum
    return msgspec.msgpack.decode(raw, type=Selection) if raw and intact else None


def make_feed(
    resolved: Resolved,
    listing: Listing,
    memo: Memo,
    workers: Workers,
    progress: SourceProgress,
    counts: ChunkCounts,
    trust: Trust,
) -> Feed:
    blank_job = Job([], resolved.reading, resolved.recipe, resolved.chunks, None, trust)
    return Feed(resolved.catalog(listing, memo), blank_job, workers, progress, counts)


def tokenize(
    resolved: Resolved,
    cap_tokens: int | None,
    workers: Workers,
    progress: SourceProgress,
    counts: ChunkCounts,
    trust: Trust,
) -> tuple[Tokenized, bool]:
    """The output, and whether the store had it already."""
    entry, memo = resolved.source.entry, resolved.load_memo()
    feed = make_feed(resolved, resolved.listing, memo, workers, progress, counts, trust)
    valid, held_out = Taken(), None
    with memo.saved_afterwards():
        if entry.validation:
            own_files = resolved.valid_listing is not None
            valid_feed = make_feed(
                resolved, resolved.valid_listing or resolved.listing, memo, workers, progress, counts, trust
            )
            valid, held_out = hold_out(entry.validation, valid_feed, own_files, resolved.store.memos("held-out"))
        train = take(feed, held_out, cap_tokens, entry.max_samples)
    return _record(resolved, cap_tokens, train, valid)


def _record(resolved: Resolved, cap_tokens: int | None, train: Taken, valid: Taken) -> tuple[Tokenized, bool]:
    inputs: list[Consumed] = [(resolved.listing.files, valid.consumed | train.consumed)]
    if resolved.valid_listing:
        inputs = [(resolved.listing.files, train.consumed), (resolved.valid_listing.files, valid.consumed)]
    counts = count(train, valid, inputs, resolved.valid_listing is not None)
    bad = check_bad_records(counts, inputs, resolved.source.entry.max_bad_fraction)
    if not counts.tokens:
        raise DataError(_why_empty(counts))
    feds = [fed for _, consumed in inputs for fed in consumed.values()]
    selection = Selection(
        train.in_input_order(), valid.in_input_order() if valid.tokens else [], sorted({fed.note.key for fed in feds})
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
        masked=any(fed.summary.masked for fed in feds),
        has_chat=any(fed.summary.tally.has_chat for fed in feds),
        chunk_count=len(selection.consumed),
        counts=counts,
        exhausted=train.exhausted,
        from_heads=stopped_early and any(fed.from_head for fed in train.consumed.values()),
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
    write_record(resolved.store.memos("selections"), _shortcut_name(resolved, cap_tokens), _Shortcut(tokenized.name))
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
