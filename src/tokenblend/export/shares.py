"""What the merged sources give the blend: each one's share, and the tokens that a pass draws from it."""

import math
from collections.abc import Mapping
from fractions import Fraction

import msgspec

from tokenblend.errors import DataError, redact
from tokenblend.export.merge import MergedSource
from tokenblend.export.row_cuts import overlong_in_rows
from tokenblend.selection.blend import ResolvedBlend
from tokenblend.spec.budget import Spent, drawn_in_a_pass, shares, tolerated_epochs
from tokenblend.spec.checked import Spec
from tokenblend.spec.values import Unit
from tokenblend.store.annotations import Annotated
from tokenblend.store.manifest import InputRecord, PredictionsRecord, SourceRecord
from tokenblend.store.records import Tokenized


def source_records(spec: Spec, blend: ResolvedBlend, merged: Mapping[str, MergedSource]) -> list[SourceRecord]:
    """Describe every source that has tokens for the manifest, and check its epochs."""
    counts = {name: merged[name].tokenized.record.counts for name in spec.sources}
    sizes = {name: spec.blend.unit.of(own.tokens, own.documents) for name, own in counts.items()}
    final_shares = blend.shares or shares(spec.tree, sizes)
    drawn = drawn_in_a_pass(spec.blend.target, final_shares, sizes)
    records = []
    for name in spec.sources:
        record = _record(merged[name], final_shares.get(name, Fraction(0)), drawn.get(name, 0))
        spent = spent_so_far(blend, name, merged[name].tokenized.record)
        if spec.stage:
            record.run_distinct_tokens = max(spent.tokens, counts[name].tokens)
            record.run_distinct_documents = max(spent.documents, counts[name].documents)
            if spec.blend.target_documents:
                record.run_drawn_documents = spent.drawn
            else:
                record.run_drawn_tokens = spent.drawn
        _check_epochs(spec, blend, record)
        records += [record] if record.weight else [_validation_only(record)] if record.valid else []
    return records


def spent_so_far(blend: ResolvedBlend, name: str, tokenized: Tokenized) -> Spent:
    """Add a stage's use of a source to that of the stages before it."""
    before = blend.budget.supply.spent.get(name, Spent())
    return Spent(
        before.drawn + blend.budget.drawn(name),
        before.tokens + tokenized.new_tokens,
        before.documents + tokenized.new_documents,
    )


def _check_epochs(spec: Spec, blend: ResolvedBlend, record: SourceRecord) -> None:
    if not record.weight:
        return
    limit = spec.sources[record.name].entry.max_epochs
    drawn, size = record.drawn_and_distinct
    if not record.exhausted:  # there is more than was prepared, which matters to a limit below 1
        size = max(size, blend.budget.supply.sizes.get(record.name, 0))
    size = min(size, blend.budget.supply.pools.get(record.name, size))  # a last document kept whole does not count
    if drawn / size > tolerated_epochs(spec, record.name):
        raise DataError(f"{record.name} {too_many_epochs(spec, drawn, size, limit)}")


def too_many_epochs(spec: Spec, drawn: int, size: int, limit: float, is_estimate: bool = False) -> str:
    """Word the problem, to follow the source's name."""
    has = "stands for the large run with" if spec.blend.simulate_tokens else "has"
    about = "about " if is_estimate else ""
    if spec.stage:
        asks = f"the stages up to {spec.stage} ask"
    else:
        asks = "the stages ask" if spec.stages else "its weight asks"
    if spec.blend.target:
        fix = f"Lower `{spec.blend.unit.key}`, set `over_max_epochs: redistribute`"
    else:
        fix = "Set `target_tokens`"
    return (
        f"{has} {about}{size:,} {spec.blend.unit} and {asks} for {drawn:,}: {round(drawn / size, 2):,} epochs, over "
        f"`max_epochs` of {limit:g}. {fix}, lower its weight, or add data. If that is meant, give the source "
        f"`max_epochs: {math.ceil(drawn / size)}`."
    )


def _validation_only(record: SourceRecord) -> SourceRecord:
    """Leave out the training tokens of a source at weight 0. They were prepared for other variants."""
    counts = record.counts
    counts = msgspec.structs.replace(
        counts, tokens=0, documents=0, truncated=0, not_sampled=counts.not_sampled + counts.documents
    )
    predictions = {split: stored for split, stored in record.predictions.items() if split != "train"}
    return msgspec.structs.replace(record, counts=counts, train=[], cap=0, predictions=predictions)


def _predictions_record(annotated: Annotated) -> PredictionsRecord:
    loss = annotated.loss_sum / max(annotated.tokens - annotated.contexts, 1)
    return PredictionsRecord(annotated.name, annotated.tokens, loss, annotated.kept_mass_sum / max(annotated.tokens, 1))


def _record(merged: MergedSource, share: Fraction, drawn: int) -> SourceRecord:
    resolved, tokenized = merged.tokenized.resolved, merged.tokenized.record
    entry, listing = resolved.source.entry, resolved.listing
    location = entry.path or list(filter(None, [entry.hf_dataset, entry.config, entry.split, *(entry.files or [])]))
    rule = entry.validation and {
        "seed": resolved.seed,
        **entry.validation.model_dump(include={"tokens", "documents"}, exclude_none=True),
    }
    request, counts = merged.tokenized.request, tokenized.counts
    return SourceRecord(
        name=resolved.source.name,
        weight=float(share),
        cap=request.cap,
        drawn_tokens=request.unit.of(drawn, round(Fraction(drawn * counts.tokens, max(counts.documents, 1)))),
        drawn_documents=drawn if request.unit is Unit.DOCUMENTS else None,
        counts=tokenized.published_counts,
        exhausted=tokenized.exhausted,
        masked=tokenized.masked,
        dtype=tokenized.dtype,
        input=InputRecord([redact(part) for part in location], listing.commit, len(listing.files), resolved.size_bytes),
        options_key=resolved.reading_key,
        valid_key=tokenized.valid_key,
        validation_rule=rule or None,
        tokenized=tokenized.name,
        merged=merged.record.name,
        train=merged.record.train,
        valid=merged.record.valid,
        origins=merged.tokenized.link.origins,
        benchmark_hits=tokenized.hit_counts,
        has_distributions=bool(tokenized.distributions),
        kind=resolved.recipe.kind,
        has_token_output=resolved.recipe.has_token_output,
        gathered=merged.gathered,
        is_mixed=resolved.source.is_mixed,
        overlong_in_rows=overlong_in_rows(resolved, tokenized.has_chat),
        predictions={split: _predictions_record(annotated) for split, annotated in merged.predictions.items()},
    )
