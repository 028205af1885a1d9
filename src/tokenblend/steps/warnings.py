"""What a user should know about a blend that could be made."""

from collections.abc import Iterator, Mapping

from tokenblend.formats.trainer_checks import loading_problems
from tokenblend.selection.accounting import describe_findings
from tokenblend.selection.positions import PLACES
from tokenblend.spec.loading import Spec
from tokenblend.steps.merge import MergedSource
from tokenblend.steps.resolve import ResolvedBlend
from tokenblend.store.manifest import Manifest, SourceRecord
from tokenblend.tokenizer.engines import EXACT_BY_DEFINITION
from tokenblend.wording import counted, some_of

_NOTABLE_EPOCHS = 1.05
_NOTABLE_OVERSHOOT = 1.05
_NOTABLE_LOSS = 0.2
_ASKED_FOR = ("filtered", "too_short", "excluded", "contaminated", "duplicate")
_MOST_PAIRS = 5


def blend_warnings(
    spec: Spec, blend: ResolvedBlend, merged: Mapping[str, MergedSource], manifest: Manifest
) -> list[str]:
    tokenizer = blend.pinned.tokenizer
    eod_ids = {name: merged[name].tokenized.resolved.recipe.eod_id for name in spec.sources}
    by_pad = [name for name, id in eod_ids.items() if id is not None and id == tokenizer.pad_id != tokenizer.eod_id]
    records = {name: merged[name].tokenized.record for name in spec.sources}
    return [
        *(warning for record in manifest.sources for warning in _source_warnings(record, manifest.sampling)),
        *(
            f"{name}: {text}"
            for name, one in records.items()
            for text in describe_findings(one.findings, one.counts.records)
        ),
        *_duplicate_warnings(manifest),
        *loading_problems(manifest, spec.blend, by_pad),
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


def _source_warnings(source: SourceRecord, sampling: str) -> Iterator[str]:
    counts = source.counts
    if source.epochs > _NOTABLE_EPOCHS:
        why = "its cap is" if source.cap else "by the time every source has been seen once, its weight draws"
        yield (
            f"{source.name} has {counts.tokens:,} tokens and {why} {source.drawn_tokens:,}, so it repeats: "
            f"{source.epochs:.2f} epochs."
        )
    if source.cap and counts.tokens > _NOTABLE_OVERSHOOT * source.cap:
        yield (
            f"{source.name} has {counts.tokens:,} tokens for a cap of {source.cap:,}, because its last document is "
            "kept whole."
        )
    if bad := counts.dropped.get("bad"):
        yield f"{source.name}: skipped {counted(bad, 'bad record')}; see bad_records.jsonl."
    lost = {reason: count for reason, count in counts.dropped.items() if reason not in ("bad", *_ASKED_FOR)}
    if sum(lost.values()) > _NOTABLE_LOSS * counts.records:
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in lost.items())
        suspect = "`max_document_tokens`" if counts.truncated or "too_long" in lost else "its fields and roles"
        yield f"{source.name} dropped much of its {counts.records:,} records: {reasons}. Check {suspect}."
    if source.from_heads and source.input.files < PLACES:
        fix = "Set `sampling: spread`" if sampling == "quick" else "Split them into more files, or decompress them"
        yield (
            f"{source.name} is sampled from the heads of {counted(source.input.files, 'file')}, so if they are sorted, "
            f"the sample does not stand for them. {fix}."
        )
    for benchmark, count in source.benchmark_hits.items():
        yield f"{source.name}: {counted(count, 'document')} with an item of {benchmark}; see contamination.jsonl."
    if not source.origins:
        yield (
            f"{source.name} is from an earlier release, and `gc` has dropped its chunks, so it cannot be traced or "
            "compared with other sources. `--force` tokenizes it again."
        )
    if source.validation_rule and not source.valid:
        yield f"{source.name} has no validation document. Raise `validation`, or ask for a number of `documents`."


def _duplicate_warnings(manifest: Manifest) -> Iterator[str]:
    if not (pairs := manifest.duplicates):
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
