"""The DAG. Prefect runs it, and so does `InLine` when there is nothing to do. It does not import Prefect.

resolve ─┬─ tokenize[a] ─┬─ select ─┬─ merge[a] ─┬─ export[format] ── assemble
         └─ tokenize[b] ─┘          └─ merge[b] ─┘

Stages go through all of that one after another. The variants of a sweep part ways after the merges.
"""

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TypeVar

from tokenblend.errors import TokenblendError
from tokenblend.experiments.sweep import draw, settle_variants, write_index
from tokenblend.export.job import ExportedBlend
from tokenblend.export.outputs import exports_of
from tokenblend.flows.result import Outcome
from tokenblend.flows.runners import LookingUp, Output, Pending, Reached, Runner, overlapping
from tokenblend.run.context import Context
from tokenblend.selection.blend import ResolvedBlend
from tokenblend.selection.recording import TokenizedSource
from tokenblend.steps.assemble import assemble
from tokenblend.steps.export import export
from tokenblend.steps.merge import merge
from tokenblend.steps.resolve import resolve
from tokenblend.steps.reweigh import begin_stage, needs_reweigh, reweigh
from tokenblend.steps.room import check_room_to_export, check_room_to_merge, check_room_to_start
from tokenblend.steps.select import select
from tokenblend.steps.stages import assemble_stages
from tokenblend.steps.tokenize import find_all_tokenized, tokenize
from tokenblend.versions.write import Published

Key = TypeVar("Key")
Work = TypeVar("Work")
_log = logging.getLogger(__name__)


def run_dag(context: Context, runner: Runner, prefetched: ResolvedBlend | None = None) -> Outcome:
    """Run the steps. A source that fails leaves the others to finish, and keeps the blend from being published."""
    spec, outcome = context.spec, Outcome(context.spec)
    with outcome.noting_error():
        outcome.blend = blend = runner.submit(spec.name, resolve, context, prefetched).result()
        _check_room(runner, check_room_to_start, context, blend)
        if spec.stages:
            _run_stages(context, runner, blend, outcome)
        elif spec.sweep:
            _run_sweep(context, runner, blend, outcome)
        elif _prepare_sources(context, runner, blend, outcome):
            _assemble_all(context, runner, [outcome])
    return outcome


def _run_stages(context: Context, runner: Runner, blend: ResolvedBlend, outcome: Outcome) -> None:
    before = Outcome(context.spec, blend)
    for name, spec in context.spec.stages.items():
        stage = context.within(spec)
        blend = runner.submit(name, begin_stage, stage, before.blend or blend, before.merged).result()
        outcome.parts[name] = before = Outcome(spec, blend)
        if not _prepare_sources(stage, runner, blend, before):
            return
    stages = dict(zip(outcome.parts, _assemble_all(context, runner, list(outcome.parts.values())), strict=True))
    outcome.published = runner.submit(context.spec.name, assemble_stages, context, stages).result()


def _run_sweep(context: Context, runner: Runner, blend: ResolvedBlend, outcome: Outcome) -> None:
    drawn = runner.submit(context.spec.name, draw, context, blend).result()
    if not _prepare_sources(context, runner, drawn.blend, outcome):
        return
    settled = settle_variants(drawn.specs, outcome.blend or blend, outcome.merged)
    outcome.parts = {name: replace(outcome, spec=spec, blend=own, parts={}) for name, (spec, own) in settled.items()}
    variants = dict(zip(settled, _assemble_all(context, runner, list(outcome.parts.values())), strict=True))
    specs = {name: spec for name, (spec, _) in settled.items()}
    outcome.index_changed = runner.submit(context.spec.name, write_index, context, specs, variants).result()


def _prepare_sources(context: Context, runner: Runner, blend: ResolvedBlend, outcome: Outcome) -> bool:
    """Tokenize, select and merge. Tells whether every source is complete."""
    spec, label = context.spec, context.spec.stage or context.spec.name
    prefix = f"{spec.stage}: " if spec.stage else ""
    tokenized_before = {name: len(one.chunks.tokenized) for name, one in context.progress.items()}
    while True:
        outcome.blend = blend
        steps = {name: runner.submit(prefix + name, tokenize, context, blend, name) for name in context.wanted}
        tokenized, outcome.failures = _gather(steps)
        tokenized |= _left_out_but_tokenized(context, blend)
        if not tokenized:
            return False
        outcome.selected = selected = runner.submit(label, select, context, tokenized).result()
        if len(selected.sources) < len(spec.sources) or not needs_reweigh(spec, selected):
            break
        # What a source cannot give goes to the others, which may then need more tokens, and run out in turn.
        caps, blend = blend.caps, runner.submit(label, reweigh, context, blend, selected).result()
        if blend.caps == caps:
            outcome.blend = blend
            break
    _check_room(runner, check_room_to_merge, context, selected)
    merges = {name: runner.submit(prefix + name, merge, context, selected, name) for name in selected.sources}
    outcome.merged, unmerged = _gather(merges)
    outcome.failures |= selected.failures | unmerged
    outcome.new_chunks = {
        name: len(one.chunks.tokenized) - tokenized_before[name] for name, one in context.progress.items()
    }
    return len(outcome.merged) == len(spec.sources)


def _assemble_all(context: Context, runner: Runner, blends: list[Outcome]) -> list[Published]:
    """Export and assemble blends whose sources are complete. None is assembled unless all could be exported."""

    def label(one: Outcome) -> str:
        return one.spec.stage or one.spec.name

    def submit_assemble(number: int, sibling: Published | None) -> Pending[Published]:
        one = blends[number]
        assert one.blend and one.selected
        own = {format: exported for (of, format), exported in exports.items() if of == number}
        within = context.within(one.spec)
        return runner.submit(label(one), assemble, within, one.blend, one.selected, one.merged, own, sibling)

    _check_room(runner, check_room_to_export, context, blends)
    exports: dict[tuple[int, str], ExportedBlend] = _all(
        {
            (number, format): runner.submit(
                format if one.spec is context.spec else f"{label(one)}: {format}",
                export,
                context.within(one.spec),
                one.blend,
                one.merged,
                format,
            )
            for number, one in enumerate(blends)
            for format in exports_of(one.spec, {name: source.tokenized.record for name, source in one.merged.items()})
            if one.blend
        }
    )
    first = submit_assemble(0, None).result()
    published = [first, *_all({number: submit_assemble(number, first) for number in range(1, len(blends))}).values()]
    for one, version in zip(blends, published, strict=True):
        one.published = version
    return published


def _check_room(runner: Runner, check: Callable[[Context, Work], None], context: Context, work: Work) -> None:
    """Check for free disk. It is no task, since it mostly takes one system call, and a mere look writes nothing."""
    if not isinstance(runner, LookingUp):
        check(context, work)


def _left_out_but_tokenized(context: Context, blend: ResolvedBlend) -> dict[str, TokenizedSource]:
    """Find the sources that `only` leaves out, and that earlier runs have tokenized."""
    left_out = [name for name in context.spec.sources if name not in context.wanted]
    for name in left_out:
        context.progress[name].stage = "skipped"
    return find_all_tokenized(blend, left_out)


def _gather(steps: Mapping[Key, Pending[Output]]) -> tuple[dict[Key, Output], dict[Key, TokenblendError]]:
    """Wait for all steps, and sort them into outputs and errors."""
    outputs, errors = {}, {}
    for name, pending in steps.items():
        try:
            outputs[name] = pending.result()
        except TokenblendError as error:
            _log.debug("%s", error.trace)
            errors[name] = error
    return outputs, errors


def _all(steps: Mapping[Key, Pending[Output]]) -> dict[Key, Output]:
    """Wait for all steps, and then raise the first error."""
    outputs, errors = _gather(steps)
    for error in errors.values():
        raise error
    return outputs


def has_work(context: Context, blend: ResolvedBlend) -> bool:
    """Tell whether any token has to be read or written, by going through the DAG with what the store has."""
    try:
        with overlapping(LookingUp(), context) as runner:
            return run_dag(context, runner, blend).has_failed
    except Reached as reached:
        return reached.is_work
