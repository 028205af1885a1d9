"""What a user should know about a blend that could be made."""

from collections.abc import Iterator, Mapping
from fractions import Fraction

from tokenblend.documents.tokenizer.engines import EXACT_BY_DEFINITION
from tokenblend.export.merge import MergedSource
from tokenblend.export.record_columns import NOTES
from tokenblend.export.trainers import loading_problems
from tokenblend.selection.accounting import describe_findings
from tokenblend.selection.blend import ResolvedBlend
from tokenblend.selection.filters.table import FILTERS
from tokenblend.spec.budget import Budget
from tokenblend.spec.checked import Spec
from tokenblend.store.manifest import Manifest, SourceRecord
from tokenblend.store.records import Tokenized
from tokenblend.wording import NOTABLE_EPOCHS, counted, short_bytes, some_of

_NOTABLE_OVERSHOOT = 1.05
_NOTABLE_LOSS = 0.2
_MOST_PAIRS = 5


def blend_warnings(
    spec: Spec, blend: ResolvedBlend, merged: Mapping[str, MergedSource], manifest: Manifest
) -> list[str]:
    records = {name: merged[name].tokenized.record for name in spec.sources}
    return [
        *(warning for record in manifest.sources for warning in _source_warnings(record)),
        *(
            f"{name}: its bad records take up {short_bytes(one.bad_bytes)}, so each may stand for many lost ones."
            for name, one in records.items()
            if one.bad_bytes
        ),
        *(warning for record in manifest.sources for warning in _repeats(record, records[record.name], blend)),
        *_near_limits(spec, blend.budget),
        *clamped_weights(spec, blend.budget),
        *_other_validation(manifest, blend),
        *(
            f"{name}: {text}"
            for name, one in records.items()
            for text in describe_findings(one.findings, one.counts.records)
        ),
        *_empty_fields(manifest),
        *_duplicate_warnings(manifest),
        *_unmet_exclusions(manifest, blend),
        *loading_problems(manifest, spec.blend),
        *slow_engine(spec, blend),
    ]


def slow_engine(spec: Spec, blend: ResolvedBlend) -> Iterator[str]:
    """Warn of a slow engine that the blend did not ask for."""
    has_text = any(source.entry.format not in ("llmc", "megatron") for source in spec.sources.values())
    if has_text and blend.pinned.tokenizer.engine in EXACT_BY_DEFINITION:
        yield (
            f"No fast engine is known to be exact for {blend.pinned.name}, so it runs on the slow one, "
            f"`{blend.engine}`: about 1 MB/s a core. Allow for the time, or add workers."
        )


def _near_limits(spec: Spec, budget: Budget) -> Iterator[str]:
    pools = budget.supply.pools
    for name, source in spec.sources.items():
        epochs, limit = budget.drawn(name) / pools[name] if name in pools else 0, source.entry.max_epochs
        if epochs > limit:
            yield (
                f"{name} may be over its `max_epochs` of {limit:g} in the large run, which counts its tokens. By an "
                f"estimate it has {epochs:.2f} epochs."
            )


def clamped_weights(spec: Spec, budget: Budget) -> Iterator[str]:
    rounding = Fraction(1, spec.blend.target_documents) if spec.blend.target_documents else 0
    for name, asked in budget.asked.get("", {}).items():
        if asked and not budget.shares[name] and asked < rounding:
            yield f"{name} gets no document: its {float(asked):.2%} of `target_documents` is less than one."
        elif budget.shares[name] < asked and asked - budget.shares[name] >= rounding:
            yield (
                f"{name} gets {float(budget.shares[name]):.2%} of the blend in place of {float(asked):.2%}, to stay "
                f"within `max_epochs` of {spec.sources[name].entry.max_epochs:g}. The other sources share the rest."
            )


def _repeats(source: SourceRecord, tokenized: Tokenized, blend: ResolvedBlend) -> Iterator[str]:
    (drawn, size), unit = source.drawn_and_distinct, blend.budget.unit
    if not source.weight:
        return
    if (pool := blend.budget.supply.pools.get(source.name)) and pool < drawn:
        if source.epochs * _NOTABLE_OVERSHOOT**2 < drawn / pool:
            yield (
                f"{source.name} would repeat {drawn / pool:.2f} times in the large run, and {source.epochs:.2f} "
                f"times here: its part of {counted(pool, 'token')} cannot be cut from whole documents. Raise the "
                "budget."
            )
    elif tokenized.repeated:
        yield (
            f"{source.name} has run out, so this stage repeats {counted(tokenized.repeated[1], 'document')} of earlier "
            f"ones: {source.epochs:.2f} epochs over the run so far."
        )
    elif source.epochs > NOTABLE_EPOCHS:
        why = "its weight draws" if source.cap else "by the time every source has been seen once, its weight draws"
        yield f"{source.name} has {size:,} {unit} and {why} {drawn:,}, so it repeats: {source.epochs:.2f} epochs."


def _other_validation(manifest: Manifest, blend: ResolvedBlend) -> Iterator[str]:
    earlier = blend.rules.after.manifests if blend.rules.after else []
    keys = {(one.name, one.valid_key) for version in earlier for one in version.sources if one.valid}
    names = {name for name, _ in keys}
    if moved := [one.name for one in manifest.sources if one.name in names and (one.name, one.valid_key) not in keys]:
        yield (
            f"The validation of {some_of(moved)} is not that of the blend in `after`, so their losses cannot be "
            "compared. The same input, `seed` and `validation` give the same one."
        )


def _source_warnings(source: SourceRecord) -> Iterator[str]:
    counts = source.counts
    if bad := counts.dropped.get("bad"):
        yield f"{source.name}: skipped {counted(bad, 'bad record')}; see bad_records.jsonl."
    expected = {
        "bad",
        "too_long",
        "mapped_out",
        "not_best",
        "duplicate",
        "near_duplicate",
        *(kind.reason for kind in FILTERS.values()),
    }
    lost = {reason: count for reason, count in counts.dropped.items() if reason not in expected}
    if source.weight and sum(lost.values()) > _NOTABLE_LOSS * counts.records:
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in lost.items())
        suspect = "`max_document_tokens`" if counts.truncated else "its fields and roles"
        yield f"{source.name} dropped much of its {counts.records:,} records: {reasons}. Check {suspect}."
    for benchmark, count in source.benchmark_hits.items():
        yield f"{source.name}: {counted(count, 'document')} with an item of {benchmark}; see contamination.jsonl."
    for reason, records in source.gathered.contents.notes.items() if source.gathered else ():
        yield f"{source.name}: in {counted(records, 'record')}, {NOTES[reason]}"
    if source.validation_rule and not source.valid:
        yield f"{source.name} has no validation document. Raise `validation`, or ask for a number of `documents`."


def _empty_fields(manifest: Manifest) -> Iterator[str]:
    lacking: dict[str, list[str]] = {}
    for source in manifest.sources:
        for field in source.gathered.contents.empty_fields if source.gathered else ():
            lacking.setdefault(field, []).append(source.name)
    if lacking:
        places = "; ".join(f"`{field}` for {some_of(names)}" for field, names in lacking.items())
        yield f"Some `fields` are null in every record of a source: {places}. `map` can give a field another name."


def _unmet_exclusions(manifest: Manifest, blend: ResolvedBlend) -> Iterator[str]:
    ids = len(blend.rules.packed_excluded) // 8
    if (met := sum(source.counts.dropped.get("excluded", 0) for source in manifest.sources)) < ids:
        yield (
            f"`exclude` has {counted(ids, 'id')} and left out {counted(met, 'document')}. The rest match no record "
            "that this blend reads or keeps. If they should, compare them with those that `trace` printed."
        )


def _duplicate_warnings(manifest: Manifest) -> Iterator[str]:
    mixed = {source.name for source in manifest.sources if source.is_mixed}
    pairs = [one for one in manifest.duplicates if one.source != one.same_as or one.source not in mixed]
    if not pairs:
        return

    def number(count: int, estimated: bool) -> str:
        return f"{'about ' * estimated}{count:,}"

    places = [
        f"{number(one.documents, one.estimated)} "
        + (f"within {one.source}" if one.source == one.same_as else f"of {one.source} are also in {one.same_as}")
        for one in pairs
    ]
    total = number(sum(one.documents for one in pairs), any(one.estimated for one in pairs))
    yield (
        f"Duplicates: {total} of the {sum(source.counts.documents for source in manifest.sources):,} selected "
        f"documents ({some_of(places, _MOST_PAIRS)}). `dedup: exact` replaces them."
    )


def moved_validation(before: Manifest, now: Manifest) -> Iterator[str]:
    earlier = {source.name: source for source in before.sources}
    for source in now.sources:
        old, rule = earlier.get(source.name), source.validation_rule
        if not (old and old.validation_rule and rule and len(rule) > 1 and old.valid_key != source.valid_key):
            continue
        if (old.validation_rule | {"seed": now.seed}, old.options_key) == (rule, source.options_key):
            cause = "seed" if before.seed != now.seed else "sampling" if before.sampling != now.sampling else "input"
            yield (
                f"The {cause} of {source.name} changed, and with it the validation set: losses are not comparable with "
                "the last version's, whose validation text may now be trained on. A validation `fraction` avoids that."
            )


def named_warnings(by_part: Mapping[str, list[str]]) -> list[str]:
    """Give each warning once. One that does not hold for every stage or variant says for which it does."""
    parts: dict[str, list[str]] = {}
    for part, warnings in by_part.items():
        for warning in warnings:
            parts.setdefault(warning, []).append(part)
    return [text if len(of) == len(by_part) else f"{some_of(of, 3)}: {text}" for text, of in parts.items()]
