"""The resolve step: pin the tokenizer and each source's files, and turn weights into caps."""

import functools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import msgspec

from tokenblend.documents.recipe import make_recipe
from tokenblend.documents.tokenizer.engines import TokenizerFiles, why_set_aside
from tokenblend.documents.tokenizer.pinning import PinnedTokenizer, pin_tokenizer
from tokenblend.errors import DataError, TokenblendError, explain
from tokenblend.export.formats.format import export_format
from tokenblend.export.outputs import RECORDS, exports_for, refuse_tokens_of_records
from tokenblend.export.record_columns import RecordRule, refuse_unlike_records, sampled_shapes
from tokenblend.models.pinned import PinnedModel
from tokenblend.models.teacher import pin_teacher, restore_teacher
from tokenblend.run.context import Context
from tokenblend.selection.blend import ResolvedBlend
from tokenblend.selection.decontaminate import index_benchmarks, resolve_benchmarks
from tokenblend.selection.filters.after import resolve_after
from tokenblend.selection.filters.expression import compile_filter
from tokenblend.selection.gone_files import CurrentInputs, current_inputs
from tokenblend.selection.ignored_keys import refuse_ignored_keys
from tokenblend.selection.rules import resolve_rules
from tokenblend.selection.score_survey import kept_share
from tokenblend.selection.scores.scorers import pin_scorers
from tokenblend.selection.source import ResolvedSource, resolve_source
from tokenblend.spec.budget import (
    Budget,
    Supply,
    budget_of_run,
    make_budget,
    pool_size,
)
from tokenblend.spec.checked import Spec
from tokenblend.steps.step import Step
from tokenblend.store.gathered import Shape

_LISTINGS_AT_ONCE = 24


@dataclass(frozen=True)
class Resolve(Step[ResolvedBlend]):
    task = "resolve"
    known: ResolvedBlend | None = None
    """What this run has resolved already. Listing a large source can take minutes."""

    def make(self) -> ResolvedBlend:
        return self.known or _resolve(self.context)


def _resolve(context: Context) -> ResolvedBlend:
    spec, blend, locked = context.spec, context.spec.blend, context.locked
    if locked:
        pinned = locked.pin_tokenizer(context.store, blend.trust_remote_code)
    else:
        pinned = pin_tokenizer(blend.tokenizer, context.store, blend.trust_remote_code, context.force)
    # Their mistakes are the blend file's, and stop the run before any work.
    recipes = [make_recipe(locked.with_template(one) if locked else one, spec, pinned) for one in spec.sources.values()]
    for source in spec.sources.values():
        if source.whole_where:
            compile_filter(source.whole_where)
        if source.entry.keep_best:
            compile_filter(source.entry.keep_best.by, key="keep_best.by")
    refuse_tokens_of_records(spec, dict(zip(spec.sources, recipes, strict=True)))
    teacher, scorers = _teacher(context, pinned), pin_scorers(context)
    benchmarks, after = resolve_benchmarks(context, pinned), resolve_after(spec, context.store)
    current = None if locked else current_inputs(spec)
    if current:
        current.check_benchmarks(benchmarks)
    rules = resolve_rules(
        spec, index_benchmarks(context, benchmarks), after, locked.packed_excluded if locked else None, scorers
    )
    with ThreadPoolExecutor(_LISTINGS_AT_ONCE) as pool:
        listed = pool.map(functools.partial(_source_or_error, context, pinned, current), spec.sources)
        sources = dict(zip(spec.sources, listed, strict=True))
    if locked and (
        lost := [f"{name}: {one}" for name in context.wanted if isinstance(one := sources[name], DataError)]
    ):
        raise DataError("\n".join(lost))  # the version cannot come out, so the other sources' hours would be in vain
    share = functools.partial(kept_share, context)
    engine, warnings = recipes[0].engine, context.placement_warnings
    if reason := why_set_aside(engine, TokenizerFiles.at(pinned.folder)):
        engine, warnings = "tokenizers", [*warnings, reason]
    found = ResolvedBlend(pinned, engine, rules, sources, benchmarks, Budget(), warnings, share, teacher)
    # Again, since a folder of records shows its kind only now.
    refuse_tokens_of_records(spec, {name: source.recipe for name, source in found.listed.items()})
    if RECORDS in exports_for(spec, found.listed.values(), is_all_masked=False):
        found = _with_like_records(context, found)
    if not locked:
        refuse_ignored_keys(spec, found.listed, {})
    context.raise_if_stopped()
    supply = _estimated_supply(spec, found)
    if spec.stages:
        stages = [(stage, found.asked_shares(stage)) for stage in spec.stages.values()]
        return found.with_budget(budget_of_run(spec, stages, supply))
    return found.with_budget(make_budget(spec, {"": found.asked_shares(spec)}, supply))


def _with_like_records(context: Context, blend: ResolvedBlend) -> ResolvedBlend:
    """See that the sources' records can share a file. Beside messages, plain prompts become messages too."""
    spec, options = context.spec, export_format(context.spec.blend, RECORDS).options

    def shapes_of(sources: dict[str, ResolvedSource]) -> dict[str, set[Shape]]:
        rules = (RecordRule.of(options, source, sources.values()) for source in sources.values())
        with ThreadPoolExecutor(_LISTINGS_AT_ONCE) as pool:
            return dict(zip(sources, pool.map(sampled_shapes, sources.values(), rules), strict=True))

    shapes = shapes_of(blend.listed)
    has_chat = any(shape.is_chat for own in shapes.values() for shape in own)
    # The tokens of another output must not depend on this one.
    is_alone = "outputs" not in spec.blend.model_fields_set or spec.blend.outputs.model_fields_set == {RECORDS}
    if has_chat and is_alone:
        as_chat = {}
        for name, own in shapes.items():
            is_stated = spec.sources[name].entry.model_fields_set & {"prompt_format", "separator"}
            if not is_stated and any("prompt" in shape.parts and not shape.is_chat for shape in own):
                plain = blend.source(name)
                source = replace(plain.source, entry=plain.source.entry.model_copy(update={"prompt_format": "chat"}))
                as_chat[name] = replace(resolve_source(context, source, blend.pinned), listing=plain.listing)
        blend = msgspec.structs.replace(blend, sources=blend.sources | as_chat)
        shapes = shapes_of(blend.listed)
    refuse_unlike_records(shapes, options.layout)
    return blend


def _teacher(context: Context, tokenizer: PinnedTokenizer) -> PinnedModel | None:
    blend, locked = context.spec.blend, context.locked
    if locked and (recorded := locked.last[1].teacher):
        return restore_teacher(recorded, blend, locked.today.blend.teacher if locked.today else None, tokenizer)
    return pin_teacher(blend, tokenizer, context.store)


def _estimated_supply(spec: Spec, blend: ResolvedBlend) -> Supply:
    """Estimate the sizes that tokenizing up to a cap will not reveal."""
    pools, sizes, unit = {}, {}, spec.blend.unit
    for name, source in spec.sources.items():
        if isinstance(blend.sources[name], TokenblendError):
            continue
        if spec.blend.simulate_tokens:
            pools[name] = sizes[name] = pool_size(spec, blend.training_size(name, unit, "`simulate_tokens` needs"))
        elif spec.blend.target and source.entry.max_epochs < 1:
            sizes[name] = pool_size(spec, blend.training_size(name, unit, "A `max_epochs` below 1 needs"))
    return Supply(sizes, pools)


def _source_or_error(
    context: Context, pinned: PinnedTokenizer, current: CurrentInputs | None, name: str
) -> ResolvedSource | TokenblendError:
    context.raise_if_stopped()
    try:
        resolved = resolve_source(context, context.spec.sources[name], pinned)
        if current:
            current.check(resolved)
        return resolved
    except Exception as error:
        return explain(error)
