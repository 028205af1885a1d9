"""What a run would do, found without doing it."""

import contextlib
import functools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import msgspec

from tokenblend.errors import DataError, TokenblendError, explain, explaining, redact
from tokenblend.executors.workers import Workers
from tokenblend.export.formats.megatron import phase_problems
from tokenblend.export.job import describe_export
from tokenblend.export.merge import MergedSource
from tokenblend.export.outputs import exports_for
from tokenblend.export.room import predictions_size
from tokenblend.export.row_cuts import describe_cuts, find_cuts, rules_under_budget, too_many_epochs_after_cuts
from tokenblend.export.rows import MOST_LOST_SHARE
from tokenblend.export.shares import too_many_epochs
from tokenblend.fs.folder import Folder
from tokenblend.fs.space import free_bytes, shortage
from tokenblend.results import BlendPlan, SourcePlan, StagePlan
from tokenblend.run.context import Context, make_context
from tokenblend.selection.blend import ResolvedBlend
from tokenblend.selection.choosing import SourceRequest
from tokenblend.selection.recording import SelectedBlend, TokenizedSource
from tokenblend.selection.source import ResolvedSource
from tokenblend.spec.budget import (
    Budget,
    Shares,
    Spent,
    budget_of_run,
    drawn_in_a_pass,
    make_budget,
    shares,
    tolerated_epochs,
)
from tokenblend.spec.checked import Spec
from tokenblend.spec.loading import BlendInput, load_spec
from tokenblend.spec.values import Unit
from tokenblend.steps.annotate import Annotate, annotate_for_exports
from tokenblend.steps.budget import BeginStage, Reweigh
from tokenblend.steps.merge import Merge
from tokenblend.steps.resolve import Resolve
from tokenblend.steps.select import Select
from tokenblend.steps.tokenize import Tokenize
from tokenblend.store.manifest import Manifest, open_stages, read_current
from tokenblend.store.read_only import ReadOnlyStore
from tokenblend.tools.forecast import Forecast, InThisThread, forecast
from tokenblend.tools.remaining import NamesIn, file_names, remaining_work
from tokenblend.tools.teacher_plan import count_missing, estimate_for_megatron, estimate_missing, megatron_logits_bytes
from tokenblend.versions.warnings import (
    STOPS_A_TRAINER,
    SURPRISE,
    Concern,
    clamped_weights,
    harm_of_repeats,
    named_concerns,
    slow_engine,
    worst_first,
)
from tokenblend.wording import NOTABLE_EPOCHS

_CERTAIN_LOST_SHARE = 1.5 * MOST_LOST_SHARE


def plan(blend: BlendInput, /, **overrides: Any) -> BlendPlan:
    """Estimate what `prepare` would read and write. It needs no Prefect, and publishes nothing.

    `blend` and `overrides` are as for `prepare`. Where a run would fail, the source or the plan has its `error` set.
    """
    context = make_context(load_spec(blend, overrides))
    with explaining(), context.opened_to_look() as context:
        return _plan(context, Resolve(context).run())


@dataclass(frozen=True)
class _Survey:
    """What the store and an estimate say of one source."""

    request: SourceRequest
    tokenized: TokenizedSource | None
    forecast: Forecast


@dataclass(frozen=True)
class _Mix:
    """How a run would draw from the sources that can be read, if they are as large as forecast."""

    sizes: dict[str, int]
    stages: list[tuple[Spec, Budget]]
    caps: dict[str, int]
    shares: Shares
    drawn: dict[str, int]
    error: str | None
    """Why the sources cannot fill the budget."""


@dataclass(frozen=True)
class _StoredStage:
    context: Context
    blend: ResolvedBlend
    merged: dict[str, MergedSource]

    def has(self, name: str) -> bool:
        """Tell whether it has all that it needs of a source."""
        return name in self.merged or name not in self.context.spec.sources

    def annotate_steps(self, with_exports: bool) -> list[Annotate]:
        context = replace(self.context, workers=Workers(InThisThread))  # a plan starts no cluster
        steps = [Annotate(context, name, self.blend, source) for name, source in self.merged.items()]
        if with_exports:
            with contextlib.suppress(DataError):  # too many epochs, which a source's plan reports
                steps += annotate_for_exports(context, self.blend, self.merged)
        return steps


def _plan(context: Context, blend: ResolvedBlend) -> BlendPlan:
    spec = context.spec
    with ThreadPoolExecutor(4) as pool:
        found = dict(zip(spec.sources, pool.map(lambda name: _survey(context, blend, name), spec.sources), strict=True))
    forecasts = {name: survey.forecast for name, survey in found.items() if isinstance(survey, _Survey)}
    if not exports_for(spec, blend.listed.values(), all(foreseen.masked for foreseen in forecasts.values())):
        for foreseen in forecasts.values():
            foreseen.cuts = []
    mix, last, stored = _foresee_mix(spec, blend, forecasts), _last_stages(spec), _stored_stages(context, blend)
    cached = {name for name in spec.sources if stored and all(stage.has(name) for stage in stored)}
    published, teacher, counted = last[-1] if last else None, blend.teacher_record(spec), set[str]()
    is_merged = len(cached) == len(spec.sources)
    annotate_steps = [step for stage in stored for step in stage.annotate_steps(is_merged)] if teacher else []
    names_in = functools.cache(file_names)  # sources with the same options share their chunks' folder

    sources, warnings = [], list(map(Concern, blend.warnings))
    if isinstance(context.store, ReadOnlyStore):
        text = f"The store {redact(spec.store)} cannot be written, so a run would need another --store."
        warnings.append(Concern(text, STOPS_A_TRAINER))
    for name, survey in found.items():
        weight = float(mix.shares.get(name, 0)) if mix.shares else None
        source = SourcePlan(name=name, weight=weight, cap=mix.caps.get(name))
        if isinstance(survey, TokenblendError):
            source = replace(source, error=str(survey))
        else:
            source = _with_work(source, survey, name in cached, published, names_in)
            source = _with_epochs(source, survey, spec, mix)
            if teacher and source.cached:
                missing = count_missing((step for step in annotate_steps if step.name == name), counted)
                reason = "the teacher has not seen all of it" if missing else None
                source = replace(source, teacher_tokens_to_compute=missing, cached=not missing, reason=reason)
            elif teacher:
                train_tokens = 0 if source.weight == 0 else _prepared_tokens(source, spec.blend.unit)
                missing = estimate_missing(survey.request.resolved, train_tokens, teacher, last)
                source = replace(source, teacher_tokens_to_compute=missing)
            if not is_merged:
                pieces = estimate_for_megatron(spec.blend, survey.request.resolved, _drawn_tokens(source, spec, mix))
                source = replace(source, teacher_tokens_to_compute=source.teacher_tokens_to_compute + pieces)
            warnings += _warnings(spec, survey, source)
        sources.append(source)
    clamped = {f"stage {stage.stage}": list(clamped_weights(stage, budget)) for stage, budget in mix.stages}
    warnings += [*named_concerns(clamped), *map(Concern, [*blend.rules.warnings, *phase_problems(spec)])]
    warnings += (Concern(text, SURPRISE) for text in slow_engine(spec, blend))
    teacher_tokens = sum(source.teacher_tokens_to_compute for source in sources)
    teacher_bytes = round(predictions_size(teacher_tokens, teacher.top_k).usual) if teacher else 0
    if teacher_tokens:
        teacher_bytes += megatron_logits_bytes(spec.blend, sum(_drawn_tokens(source, spec, mix) for source in sources))
    if teacher_bytes and (free := free_bytes(context.store.root)) is not None and teacher_bytes > free:
        text = shortage(context.store.root, "The teacher's predictions", teacher_bytes, free)
        warnings.append(Concern(text, STOPS_A_TRAINER))
    return BlendPlan(
        tokens=sum(_prepared_tokens(source, spec.blend.unit) for source in sources),
        unit=spec.blend.unit.value,
        bytes_to_read=sum(source.bytes_to_read for source in sources),
        output_dir=redact(spec.blend.output_dir),
        sources=sources,
        warnings=[concern.text for concern in worst_first(warnings)],
        engine=blend.engine,
        error=mix.error or _export_error(context, blend),
        store=redact(spec.store),
        stages=[_stage_plan(stage, budget, sources, mix.sizes) for stage, budget in mix.stages if spec.stages],
        teacher_tokens_to_compute=teacher_tokens,
        teacher_bytes=teacher_bytes,
    )


def _foresee_mix(spec: Spec, blend: ResolvedBlend, forecasts: dict[str, Forecast]) -> _Mix:
    pools, unit = blend.budget.supply.pools, spec.blend.unit
    whole = {name: unit.of(found.tokens, found.documents) for name, found in forecasts.items()}
    sizes = {name: max(1, min(size, pools.get(name, size))) for name, size in whole.items()}
    budget, error = blend.budget, None
    try:
        stages = _foresee_stages(
            spec, blend, sizes, {name: found.kept_share(unit) for name, found in forecasts.items()}
        )
    except DataError as too_few:
        stages, error = [], str(too_few)
    if stages and spec.stages:
        budget = budget_of_run(spec, [(stage, own.shares) for stage, own in stages], blend.budget.supply)
    elif stages:
        [(_, budget)] = stages
    all_shares = budget.shares
    if not all_shares and len(sizes) == len(spec.sources):  # weights by size need every source's
        all_shares = shares(spec.tree, sizes)
    readable = {name: share for name, share in all_shares.items() if name in sizes}
    drawn = drawn_in_a_pass(spec.blend.target, readable, sizes) if any(readable.values()) else {}
    return _Mix(sizes, stages, budget.caps, all_shares, drawn, error)


def _in_tokens(size: int, unit: Unit, source: SourcePlan) -> int:
    return unit.of(size, round(size * source.available_tokens / max(source.available_documents, 1)))


def _drawn_tokens(source: SourcePlan, spec: Spec, mix: _Mix) -> int:
    return _in_tokens(mix.drawn.get(source.name, 0), spec.blend.unit, source)


def _prepared_tokens(source: SourcePlan, unit: Unit) -> int:
    available = source.available_tokens
    return available if source.cap is None else min(_in_tokens(source.cap, unit, source), available)


def _survey(context: Context, blend: ResolvedBlend, name: str) -> _Survey | TokenblendError:
    try:
        step = Tokenize(context, name, blend)
        request, tokenized = step.request, step.find()
        return _Survey(request, tokenized, forecast(context, request, tokenized.record if tokenized else None))
    except Exception as error:
        return explain(error)


def _foresee_stages(
    spec: Spec, blend: ResolvedBlend, sizes: dict[str, int], kept: dict[str, Fraction]
) -> list[tuple[Spec, Budget]]:
    """Give each stage's budget, for sources of these sizes of which rows keep these shares.

    A blend without stages counts as one.
    """
    kept_sizes = {name: int(size * kept[name]) for name, size in sizes.items()}
    stages, supply = [], replace(blend.budget.supply, sizes=kept_sizes, kept=kept)
    for stage in spec.stages.values() or [spec]:
        budget = make_budget(stage, {"": blend.asked_shares(stage)}, supply)
        stages.append((stage, budget))
        before = {name: supply.spent.get(name, Spent()).drawn for name in spec.sources}
        supply = replace(supply, spent={name: Spent(drawn + budget.drawn(name)) for name, drawn in before.items()})
    return stages


def _stage_plan(stage: Spec, budget: Budget, totals: list[SourcePlan], sizes: dict[str, int]) -> StagePlan:
    sources = []
    for total in totals:
        if total.name not in stage.sources:
            continue
        drawn = budget.supply.spent.get(total.name, Spent()).drawn + budget.drawn(total.name)
        epochs = drawn / sizes[total.name] if drawn and total.name in sizes else None
        weight = float(budget.shares.get(total.name, 0))
        sources.append(replace(total, weight=weight, cap=budget.caps[total.name], epochs=epochs))
    tokens = stage.blend.target_tokens or sum(_in_tokens(budget.drawn(own.name), budget.unit, own) for own in sources)
    return StagePlan(name=stage.stage or "", tokens=tokens, sources=sources)


def _last_stages(spec: Spec) -> list[Manifest]:
    current = read_current(Folder(spec.blend.output_dir))
    return [manifest for _, manifest in open_stages(*current).values()] if current else []


def _stored_stages(context: Context, blend: ResolvedBlend) -> list[_StoredStage]:
    """Find what the store has merged of each stage. It gives none if the stages cannot be worked out."""
    stages, merged = [], dict[str, MergedSource]()
    for spec in context.spec.stages.values() or [context.spec]:
        stage = context.within(spec)
        try:
            blend, merged = _stored(stage, BeginStage(stage, blend, merged).run() if spec.stage else blend)
        except DataError:
            return []
        stages.append(_StoredStage(stage, blend, merged))
    return stages


def _stored(context: Context, blend: ResolvedBlend) -> tuple[ResolvedBlend, dict[str, MergedSource]]:
    listed = [name for name in context.spec.sources if isinstance(blend.sources[name], ResolvedSource)]
    tokenized = {name: found for name in listed if (found := Tokenize(context, name, blend).find())}
    if selected := Select(context, tokenized).find():
        tokenized = selected.sources
        rules = rules_under_budget(context.spec, selected)
        if not all(find_cuts(tokenized[name], rule) for name in rules for rule in rules[name]):
            tokenized = {name: source for name, source in tokenized.items() if not rules.get(name)}
        elif (reweigh := Reweigh(context, blend, selected)).is_needed:
            caps, blend = blend.caps, reweigh.run()
            if blend.caps != caps:
                return _stored(context, blend)
    selected = SelectedBlend(tokenized, {}, [], cached=True)
    return blend, {name: merged for name in tokenized if (merged := Merge(context, name, selected).find())}


def _with_work(
    source: SourcePlan, survey: _Survey, cached: bool, published: Manifest | None, names_in: NamesIn
) -> SourcePlan:
    resolved, request = survey.request.resolved, msgspec.structs.replace(survey.request, cap=source.cap)
    record = survey.tokenized.record if survey.tokenized and source.cap == survey.request.cap else None
    to_read, reason = (0, None) if cached else remaining_work(request, record, published, names_in)
    return replace(
        source,
        available_tokens=survey.forecast.tokens,
        available_documents=survey.forecast.documents,
        files=len(resolved.listing.files),
        input_bytes=sum(listing.size_bytes for listing in (resolved.listing, resolved.valid_listing) if listing),
        bytes_to_read=to_read,
        cached=cached,
        reason=reason,
    )


def _with_epochs(source: SourcePlan, survey: _Survey, spec: Spec, mix: _Mix) -> SourcePlan:
    """Add how often a run would see the source, and its error if that is too often or the rows cut too much."""
    found, limit = survey.forecast, survey.request.resolved.source.entry.max_epochs
    drawn, size = mix.drawn.get(source.name, 0), mix.sizes[source.name]
    source = replace(source, epochs=drawn / size if drawn and found.tokens else None)
    if mix.error:
        return source
    if source.epochs and source.epochs > max(limit * (1 + found.margin), tolerated_epochs(spec, source.name)):
        return replace(source, error=f"It {too_many_epochs(spec, drawn, size, limit, is_estimate=found.margin > 0)}")
    return replace(source, error=_cuts_error(spec, survey, source))


def _cuts_error(spec: Spec, survey: _Survey, source: SourcePlan) -> str | None:
    """Say why an export would refuse what its rows cut, unless a run's own documents may well come out otherwise."""
    found, limit = survey.forecast, survey.request.resolved.source.entry.max_epochs
    unit = spec.blend.unit
    is_exact = not found.margin and (source.cap is None or source.cap >= unit.of(found.tokens, found.documents))
    for format, rule, cuts in found.cuts if source.weight != 0 else []:
        if cuts.stops_run(rule) and (is_exact or cuts.lost_share > _CERTAIN_LOST_SHARE):
            return cuts.refusal(format, rule)
        if spec.blend.target and source.epochs and 0 < cuts.kept_tokens < cuts.tokens:
            epochs = source.epochs / cuts.kept_share(unit)
            if epochs > max(max(limit, 1) * (1 + found.margin), tolerated_epochs(spec, source.name)):
                return too_many_epochs_after_cuts(format, epochs, limit)
    return None


def _export_error(context: Context, blend: ResolvedBlend) -> str | None:
    """Say why an export would be refused, as far as its options tell."""
    try:
        for format in context.spec.blend.outputs.exports:
            describe_export(context.store, context.spec, blend.pinned, [], set(), format).check_options()
    except TokenblendError as error:
        return str(error)
    return None


def _warnings(spec: Spec, survey: _Survey, source: SourcePlan) -> Iterator[Concern]:
    resolved, epochs = survey.request.resolved, source.epochs
    name, limit = resolved.source.name, resolved.source.entry.max_epochs
    yield from (Concern(f"{name}: {warning}") for warning in resolved.listing.warnings)
    yield from map(Concern, survey.forecast.warnings)
    for cuts in survey.forecast.cuts if source.weight != 0 and not source.error else []:
        yield from (Concern(f"{name}: {warning}") for warning in describe_cuts(*cuts))
    if epochs and not source.error and epochs > min(limit or NOTABLE_EPOCHS, NOTABLE_EPOCHS):
        verdict = ", as in the large run" if spec.blend.simulate_tokens else ""
        if limit and epochs > limit:
            verdict += f", over `max_epochs` of {limit:g}: the run may fail"
        harm = STOPS_A_TRAINER if limit and epochs > limit else harm_of_repeats(epochs)
        yield Concern(f"{name} would be seen about {epochs:.2f} times{verdict}.", harm)
