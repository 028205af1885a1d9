"""What the merged sources give the blend: each one's share, and the tokens that a pass draws from it."""

from collections.abc import Mapping
from fractions import Fraction

from tokenblend.errors import DataError, redact
from tokenblend.spec.loading import Spec
from tokenblend.spec.weights import drawn_tokens, shares
from tokenblend.steps.merge import MergedSource
from tokenblend.steps.resolve import ResolvedBlend
from tokenblend.store.manifest import InputRecord, SourceRecord


def source_records(spec: Spec, blend: ResolvedBlend, merged: Mapping[str, MergedSource]) -> list[SourceRecord]:
    """Describe every source for the manifest, and check its epochs."""
    tokens = {name: merged[name].tokenized.record.counts.tokens for name in spec.sources}
    final_shares = blend.shares or shares(spec.tree, tokens)
    drawn = drawn_tokens(spec.blend.target_tokens, final_shares, tokens)
    records = [_record(merged[name], final_shares[name], drawn[name]) for name in spec.sources]
    for record in records:
        if (limit := spec.sources[record.name].entry.max_epochs) and record.epochs > limit:
            raise DataError(
                f"{record.name} has {record.counts.tokens:,} tokens and its weight asks for {record.drawn_tokens:,}: "
                f"{record.epochs:.3g} epochs, over `max_epochs` of {limit:g}. Lower its weight or `target_tokens`, "
                "or add data."
            )
    return records


def _record(merged: MergedSource, share: Fraction, drawn: int) -> SourceRecord:
    resolved, tokenized = merged.tokenized.resolved, merged.tokenized.record
    entry, listing = resolved.source.entry, resolved.listing
    location = entry.path or list(filter(None, [entry.hf_dataset, entry.config, entry.split, *(entry.files or [])]))
    rule = entry.validation and {
        "seed": resolved.seed,
        **entry.validation.model_dump(include={"tokens", "documents"}, exclude_none=True),
    }
    return SourceRecord(
        name=resolved.source.name,
        weight=float(share),
        cap=merged.tokenized.request.cap_tokens,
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
        merged=merged.record.name,
        train=merged.record.train,
        valid=merged.record.valid,
        origins=merged.tokenized.link.origins,
        benchmark_hits=tokenized.hit_counts,
    )
