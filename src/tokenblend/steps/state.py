"""What a run knows about each source, and what follows from that for the blend."""

from dataclasses import dataclass, field
from fractions import Fraction

from tokenblend.documents.recipe import delimiter_id
from tokenblend.errors import DataError, redact
from tokenblend.formats.documents import Vocabulary
from tokenblend.formats.interleave import SourceTokens
from tokenblend.formats.trainer_checks import export_options
from tokenblend.hashing import key_of
from tokenblend.selection.fetch import ChunkCounts
from tokenblend.selection.progress import SourceProgress
from tokenblend.spec.loading import Spec
from tokenblend.spec.weights import drawn_tokens
from tokenblend.steps.export import ExportJob
from tokenblend.steps.resolve import ResolvedSource
from tokenblend.store.layout import Store
from tokenblend.store.manifest import InputRecord, SourceRecord
from tokenblend.store.records import Merged, Tokenized
from tokenblend.tokenizer.pinning import PinnedTokenizer

_MOST_UNASKED_GROWTH = 100


@dataclass
class SourceState:
    progress: SourceProgress = field(default_factory=SourceProgress)
    chunks: ChunkCounts = field(default_factory=ChunkCounts)
    share: Fraction | None = None
    cap_tokens: int | None = None
    resolved: ResolvedSource | None = None
    tokenized: Tokenized | None = None
    merged: Merged | None = None
    cached: bool = True
    error: Exception | None = None


def source_records(spec: Spec, states: dict[str, SourceState], shares: dict[str, Fraction]) -> list[SourceRecord]:
    """For a run whose sources are all merged."""
    tokens = {name: state.tokenized.counts.tokens for name, state in states.items() if state.tokenized}
    drawn = drawn_tokens(spec.blend.target_tokens, shares, tokens)
    records = [_record(state, shares[name], drawn[name]) for name, state in states.items()]
    for record in records:
        if (limit := spec.sources[record.name].entry.max_epochs) and record.epochs > limit:
            raise DataError(
                f"{record.name} has {record.counts.tokens:,} tokens and its weight asks for {record.drawn_tokens:,}: "
                f"{record.epochs:.3g} epochs, over `max_epochs` of {limit:g}. Lower its weight or `target_tokens`, "
                "or add data."
            )
    return records


def _record(state: SourceState, share: Fraction, drawn: int) -> SourceRecord:
    resolved, tokenized, merged = state.resolved, state.tokenized, state.merged
    assert resolved and tokenized and merged
    entry, listing = resolved.source.entry, resolved.listing
    location = entry.path or list(filter(None, [entry.hf_dataset, entry.config, entry.split, *(entry.files or [])]))
    rule = entry.validation and {
        "seed": resolved.seed,
        **entry.validation.model_dump(include={"tokens", "documents"}, exclude_none=True),
    }
    return SourceRecord(
        name=resolved.source.name,
        weight=float(share),
        cap=state.cap_tokens,
        drawn_tokens=drawn,
        counts=tokenized.counts,
        exhausted=tokenized.exhausted,
        from_heads=tokenized.from_heads,
        masked=tokenized.masked,
        dtype=tokenized.dtype,
        input=InputRecord([redact(part) for part in location], listing.commit, len(listing.files), listing.size_bytes),
        options_key=resolved.reading_key,
        valid_key=tokenized.valid_key,
        validation_rule=rule or None,
        tokenized=tokenized.name,
        merged=merged.name,
        train=merged.train,
        valid=merged.valid,
    )


def export_job(
    name: str,
    spec: Spec,
    store: Store,
    pinned: PinnedTokenizer,
    states: dict[str, SourceState],
    records: list[SourceRecord],
) -> ExportJob:
    blend = spec.blend
    unique, drawn = sum(one.counts.tokens for one in records), sum(one.drawn_tokens for one in records)
    limited = blend.target_tokens or any(source.entry.max_epochs for source in spec.sources.values())
    if not limited and drawn > _MOST_UNASKED_GROWTH * unique:
        raise DataError(
            f"To hold every document at these weights, {name} would repeat {unique:,} tokens to {drawn:,}. "
            "Set `target_tokens`, or allow it with `max_epochs`."
        )
    eod_tokens = {source.entry.eod_token for source in spec.sources.values()}
    delimiter = delimiter_id(pinned, eod_tokens.pop() if len(eod_tokens) == 1 else blend.eod_token)
    pad = pinned.tokenizer.pad_id
    vocabulary = Vocabulary(pinned.tokenizer.highest_id + 1, delimiter, delimiter if pad is None else pad)
    supplies: dict[str, list[SourceTokens]] = {"train": [], "valid": []}
    for record in records:
        resolved, tokenized = states[record.name].resolved, states[record.name].tokenized
        assert resolved and tokenized
        # A conversation's last token came from its template, and teaches the model to stop.
        eod_id = None if tokenized.has_chat and resolved.recipe.eod_id != delimiter else resolved.recipe.eod_id
        for split, parts, wanted in (("train", record.train, record.drawn_tokens), ("valid", record.valid, 0)):
            if tokens := sum(part.tokens for part in parts):
                prefixes = [store.root.path(f"{record.merged}/{part.name}") for part in parts]
                identity = key_of([[file.pieces for file in part.files.values()] for part in parts])
                supplies[split].append(SourceTokens(prefixes, tokens, max(tokens, wanted), eod_id, identity))
    valid_once = {supply.identity: supply for supply in supplies["valid"]}  # sources may share one validation file
    # Sorted by content, so that the order of the sources in the file changes nothing.
    train, valid = (
        sorted(split, key=lambda one: (one.identity, one.drawn_tokens))
        for split in (supplies["train"], valid_once.values())
    )
    masked = any(record.masked for record in records)
    return ExportJob(store, name, export_options(blend, name), vocabulary, masked, blend.seed, train, valid)
