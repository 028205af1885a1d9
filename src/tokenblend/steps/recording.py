"""Describing a choice of documents for the store: its counts, its picks, and where they came from."""

import msgspec

from tokenblend.errors import DataError
from tokenblend.hashing import checksum
from tokenblend.selection.accounting import (
    Consumed,
    benchmark_hits,
    check_bad_records,
    chunk_origins,
    count,
    describe_findings,
    findings,
    notable_bad_bytes,
)
from tokenblend.selection.benchmarks import load_benchmarks
from tokenblend.selection.choose import DocumentSelection
from tokenblend.selection.order import WINDOW_CHUNKS
from tokenblend.steps.choosing import SourceRequest
from tokenblend.steps.source import ResolvedSource
from tokenblend.store import keys
from tokenblend.store.layout import entry_name
from tokenblend.store.origins import ChunkOrigin
from tokenblend.store.records import Counts, Pick, Selection, Tokenized


def describe_selection(
    request: SourceRequest, train: DocumentSelection, valid: DocumentSelection
) -> tuple[Tokenized, bytes]:
    """Count and check what was consumed. Gives the entry's manifest and its selection file."""
    resolved, benchmarks = request.resolved, request.rules.benchmarks
    inputs = _consumed(resolved, train, valid)
    counts = count(train, valid, inputs, resolved.valid_listing is not None)
    bad = check_bad_records(counts, inputs, resolved.source.entry.max_bad_fraction)
    found = findings(inputs)
    if not counts.tokens and request.cap_tokens != 0:
        raise DataError("\n  ".join([_why_empty(counts), *describe_findings(found, counts.records)]))
    chunks = [chunk for _, consumed in inputs for chunk in consumed.values()]
    selection = Selection(
        train.in_input_order(),
        valid.in_input_order() if valid.tokens else [],
        sorted({one.memo.key for one in chunks} - {""}),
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
        bad_bytes=notable_bad_bytes(counts, inputs),
        findings=found,
        repeated=train.repeated if train.repeated[1] else None,
    )
    if benchmarks:
        record.hits, record.hit_counts = benchmark_hits(inputs, [train, valid], load_benchmarks(benchmarks).items)
    labels = resolved.source.label, resolved.tokenizer_label
    record.name = entry_name("tokenized", *labels, request.cap_tokens, keys.tokenized_key(record))
    return record, raw


def _why_empty(counts: Counts) -> str:
    if counts.dropped.get("no_trainable_tokens"):
        return (
            "No document has a trainable token: there is no assistant turn, or `max_document_tokens` cuts it off. "
            "Check the roles, or set `loss_mask: false` to train on every token."
        )
    reasons = ", ".join(f"{number:,} {reason}" for reason, number in counts.dropped.items()) or "none"
    causes = {"already_used": "`after`", "filtered": "`where`"}
    fix = next((key for reason, key in causes.items() if counts.dropped.get(reason)), "the input")
    return (
        f"The source has no tokens to train on ({counts.records:,} records; dropped: {reasons}). Check {fix}, "
        "or set `weight: 0`."
    )


def _consumed(resolved: ResolvedSource, train: DocumentSelection, valid: DocumentSelection) -> list[Consumed]:
    """Pair each listing with the chunks that were consumed of it. Validation's is the last."""
    if resolved.valid_listing:
        return [(resolved.listing.files, train.consumed), (resolved.valid_listing.files, valid.consumed)]
    return [(resolved.listing.files, valid.consumed | train.consumed)]


def place_picks(
    resolved: ResolvedSource, train: DocumentSelection, valid: DocumentSelection
) -> dict[str, list[tuple[Pick, ChunkOrigin]]]:
    inputs = _consumed(resolved, train, valid)
    return {
        "train": chunk_origins(*inputs[0], train.picks),
        "valid": chunk_origins(*inputs[-1], valid.picks if valid.tokens else {}),
    }
