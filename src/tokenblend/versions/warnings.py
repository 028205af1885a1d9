"""What a user should know about a blend that could be made, and in which order."""

import re
from collections.abc import Iterable, Iterator, Mapping
from fractions import Fraction
from typing import NamedTuple

from tokenblend.documents.tokenizer.engines import EXACT_BY_DEFINITION
from tokenblend.export.formats.format import all_formats
from tokenblend.export.merge import MergedSource
from tokenblend.export.record_columns import NOTES
from tokenblend.export.trainers import carries_masks, main_outputs, problems_by_output
from tokenblend.results import BlendResult
from tokenblend.selection.accounting import describe_findings
from tokenblend.selection.blend import ResolvedBlend
from tokenblend.selection.filters.table import FILTERS
from tokenblend.spec.budget import Budget
from tokenblend.spec.checked import Spec
from tokenblend.spec.model import Blend
from tokenblend.store.manifest import Manifest, SourceRecord
from tokenblend.store.records import Tokenized
from tokenblend.wording import NOTABLE_EPOCHS, counted, short_bytes, some_of

_NOTABLE_OVERSHOOT = 1.05
_NOTABLE_LOSS = 0.2
_MOST_PAIRS = 2
_FEWEST_SHOWN = 3
STOPS_A_TRAINER, UNMEASURED, SURPRISE = 2.0, 0.3, 0.02
"""The harm of what has no share: no training at all, data that may be wrong, and a result that is right."""


class Concern(NamedTuple):
    """A warning, with what ranks it."""

    text: str
    harm: float = UNMEASURED
    """Roughly the share of a source that is lost or spoilt."""
    output: str | None = None
    """Set if it matters only to the trainers of this output."""
    loser: str | None = None
    """Set if `harm` is the share that this source loses."""


def worst_first(concerns: Iterable[Concern]) -> list[Concern]:
    return sorted(concerns, key=lambda concern: -concern.harm)


def grouped_warnings(warnings: Iterable[str], names: Iterable[str]) -> list[list[str]]:
    """Group the warnings that differ only in numbers, places, brackets, and the names of sources, stages or variants.

    Their order is kept, so if they come worst first, each group starts with its worst.
    """
    name = "|".join(map(re.escape, sorted(names, key=len, reverse=True))) or "$"
    named = re.compile(rf"(?<!\w)(?:stage )?(?:{name})(?!\w)[,:]?(?: and \d+ more:)?")
    groups: dict[str, list[str]] = {}
    for warning in warnings:
        kind = re.sub(r"\([^()]*\)|\S*(?:[\d/]|\.\w)\S*|s\b|\s", "", named.sub("", warning))  # an s may be a plural
        groups.setdefault(kind, []).append(warning)
    return list(groups.values())


def folded_warnings(concerns: Iterable[Concern], names: list[str]) -> tuple[list[list[str]], list[list[str]]]:
    """Give a page's groups of warnings, and the lesser ones that it folds away. A source's large loss heads a group."""
    harms, by_loser = {}, dict[str | None, list[str]]()
    for concern in worst_first(concerns):
        harms[concern.text] = concern.harm
        by_loser.setdefault(concern.loser if concern.harm > _NOTABLE_LOSS else None, []).append(concern.text)
    groups = [group for texts in by_loser.values() for group in grouped_warnings(texts, names)]
    groups.sort(key=lambda group: -harms[group[0]])
    shown = max(_FEWEST_SHOWN, sum(harms[group[0]] > _NOTABLE_LOSS for group in groups))
    return groups[:shown], groups[shown:]


def few_warnings(result: BlendResult, most: int = 4) -> tuple[list[str], int]:
    """Give the worst warning of each of a run's worst kinds, and count the kinds that are left out."""
    names = [part.name for parts in (result.sources, result.stages, result.variants) for part in parts]
    groups = grouped_warnings(result.warnings, names)
    told = [worst + (f" ({len(rest):,} more like it.)" if rest else "") for worst, *rest in groups[:most]]
    return told, len(groups[most:])


def named_concerns(by_part: Mapping[str, list[Concern]]) -> list[Concern]:
    """Give each once. One that does not hold for every stage or variant says for which it does."""
    worst = {concern.text: concern for own in by_part.values() for concern in own}
    named = named_warnings({part: [concern.text for concern in own] for part, own in by_part.items()})
    return worst_first(concern._replace(text=text) for concern, text in zip(worst.values(), named, strict=True))


def blend_warnings(
    spec: Spec, blend: ResolvedBlend, merged: Mapping[str, MergedSource], manifest: Manifest
) -> Iterator[Concern]:
    for source in manifest.sources:
        tokenized = merged[source.name].tokenized.record
        yield from _source_warnings(source, tokenized)
        yield from _repeats(source, tokenized, blend)
    for name in spec.sources:
        yield from _record_warnings(name, merged[name].tokenized.record)
    yield from map(Concern, _near_limits(spec, blend.budget))
    yield from clamped_weights(spec, blend.budget)
    yield from map(Concern, _other_validation(manifest, blend))
    yield from map(Concern, _empty_fields(manifest))
    yield from _duplicate_warnings(manifest)
    yield from map(Concern, _unmet_exclusions(manifest, blend))
    yield from loading_problems(manifest, spec.blend)
    yield from (Concern(text, SURPRISE) for text in slow_engine(spec, blend))


def loading_problems(manifest: Manifest, blend: Blend, *, of_all_outputs: bool = False) -> Iterator[Concern]:
    """Give the warnings about outputs. An obstacle is among them if it rules out an output's first arguments."""
    by_output = problems_by_output(manifest, blend, blend.output_dir)
    if not of_all_outputs:
        by_output = {name: by_output[name] for name in main_outputs(blend, manifest.exports)}
    for name, problems in by_output.items():
        for problem in problems:
            if isinstance(problem, str):
                yield Concern(problem, SURPRISE, name)
            elif problem.rules_out(name):
                yield Concern(problem.reason, STOPS_A_TRAINER, name)
    yield from _losses_in_rows(manifest)
    maskless = [name for name in by_output if not carries_masks([name])]
    masked = [source.name for source in manifest.sources if source.masked and source.has_token_output]
    if maskless and masked:
        with_masks = ", ".join(f"`{name}`" for name, format in all_formats().items() if format.carries_masks())
        yield Concern(
            f"The {' and '.join(maskless)} files cannot carry the loss mask of {some_of(masked)}, so prompts are "
            f"trained on too. For masks use your trainer's format among {with_masks}, or set `loss_mask: false` if "
            "this is what you want.",
            1,
        )


def _losses_in_rows(manifest: Manifest) -> Iterator[Concern]:
    """Warn of the conversations that did not fit an export's rows, unless `overlong` says what to do with them."""
    unstated = {source.name: source for source in manifest.sources if source.overlong_in_rows == "unstated"}
    for name, export in manifest.exports.items():
        for split, sources in export.sources.items():
            for source, counts in sources.items():
                if counts.lost_tokens and source in unstated:
                    share = counts.lost_tokens / (counts.tokens + counts.lost_tokens)
                    has_repeats = counts.documents + counts.dropped > unstated[source].counts.documents
                    repeats = ", counting repeats" if has_repeats and split == "train" else ""
                    yield Concern(
                        f"Some {'training' if split == 'train' else 'validation'} conversations are longer than the "
                        f"{name} rows: {source} ({counts.truncated:,} truncated and {counts.dropped:,} dropped"
                        f"{repeats}) loses {share:.2%} of its tokens. Make the rows longer, or set `overlong` to "
                        "`truncate` or `drop`.",
                        share,
                        name,
                        source,
                    )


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


def clamped_weights(spec: Spec, budget: Budget) -> Iterator[Concern]:
    rounding = Fraction(1, spec.blend.target_documents) if spec.blend.target_documents else 0
    for name, asked in budget.asked.get("", {}).items():
        share = budget.shares[name]
        if asked and not share and asked < rounding:
            yield Concern(f"{name} gets no document: its {float(asked):.2%} of `target_documents` is less than one.")
        elif share < asked and asked - share >= rounding:
            yield Concern(
                f"{name} gets {float(share):.2%} of the blend in place of {float(asked):.2%}, to stay within "
                f"`max_epochs` of {spec.sources[name].entry.max_epochs:g}. The other sources share the rest.",
                float(1 - share / asked),
                loser=name,
            )


def harm_of_repeats(epochs: float) -> float:
    return (1 - 1 / max(epochs, 1)) ** 2  # the share that repeats, squared since a few epochs cost little


def _repeats(source: SourceRecord, tokenized: Tokenized, blend: ResolvedBlend) -> Iterator[Concern]:
    (drawn, size), unit = source.drawn_and_distinct, blend.budget.unit
    if not source.weight:
        return
    harm = harm_of_repeats(source.epochs)
    if (pool := blend.budget.supply.pools.get(source.name)) and pool < drawn:
        if source.epochs * _NOTABLE_OVERSHOOT**2 < drawn / pool:
            yield Concern(
                f"{source.name} would repeat {drawn / pool:.2f} times in the large run, and {source.epochs:.2f} "
                f"times here: its part of {counted(pool, 'token')} cannot be cut from whole documents. Raise the "
                "budget.",
                1 - source.epochs * pool / drawn,
            )
    elif tokenized.repeated:
        yield Concern(
            f"{source.name} has run out, so this stage repeats {counted(tokenized.repeated[1], 'document')} of earlier "
            f"ones: {source.epochs:.2f} epochs over the run so far.",
            harm,
        )
    elif source.epochs > NOTABLE_EPOCHS:
        why = "its weight draws" if source.cap else "by the time every source has been seen once, its weight draws"
        yield Concern(
            f"{source.name} has {size:,} {unit} and {why} {drawn:,}, so it repeats: {source.epochs:.2f} epochs.", harm
        )


def _other_validation(manifest: Manifest, blend: ResolvedBlend) -> Iterator[str]:
    earlier = blend.rules.after.manifests if blend.rules.after else []
    keys = {(one.name, one.valid_key) for version in earlier for one in version.sources if one.valid}
    names = {name for name, _ in keys}
    if moved := [one.name for one in manifest.sources if one.name in names and (one.name, one.valid_key) not in keys]:
        yield (
            f"The validation of {some_of(moved)} is not that of the blend in `after`, so their losses cannot be "
            "compared. The same input, `seed` and `validation` give the same one."
        )


def _record_warnings(name: str, tokenized: Tokenized) -> Iterator[Concern]:
    if tokenized.bad_bytes:
        size = short_bytes(tokenized.bad_bytes)
        yield Concern(f"{name}: its bad records take up {size}, so each may stand for many lost ones.")
    records = tokenized.counts.records
    for finding in tokenized.findings:
        for text in describe_findings([finding], records):
            yield Concern(f"{name}: {text}", finding.count / records, loser=name)


def _source_warnings(source: SourceRecord, tokenized: Tokenized) -> Iterator[Concern]:
    name, counts = source.name, source.counts
    if bad := counts.dropped.get("bad"):
        text = f"{name}: skipped {counted(bad, 'bad record')}; see bad_records.jsonl."
        yield Concern(text, bad / counts.records, loser=name)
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
        suspect = "`max_document_tokens`" if tokenized.counts.truncated else "its fields and roles"
        share = sum(lost.values()) / counts.records
        text = f"{name} dropped {share:.0%} of its {counts.records:,} records: {reasons}. Check {suspect}."
        yield Concern(text, share, loser=name)
    for benchmark, count in source.benchmark_hits.items():
        yield Concern(
            f"{name}: {counted(count, 'document')} with an item of {benchmark}; see contamination.jsonl.",
            count / counts.records + (0 if "contaminated" in counts.dropped else UNMEASURED),  # one kept spoils a score
        )
    for reason, records in source.gathered.contents.notes.items() if source.gathered else ():
        yield Concern(f"{name}: in {counted(records, 'record')}, {NOTES[reason]}", records / counts.records)
    if source.validation_rule and not source.valid:
        yield Concern(f"{name} has no validation document. Raise `validation`, or ask for a number of `documents`.")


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


def _duplicate_warnings(manifest: Manifest) -> Iterator[Concern]:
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
    total = sum(one.documents for one in pairs)
    selected = sum(source.counts.documents for source in manifest.sources)
    yield Concern(
        f"Duplicates: {number(total, any(one.estimated for one in pairs))} of the {selected:,} selected documents "
        f"({some_of(places, _MOST_PAIRS)}). `dedup: exact` replaces them.",
        total / selected,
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
