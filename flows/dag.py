"""The DAG. Prefect runs it, and so does `InLine` when there is nothing to do. It does not import Prefect.

resolve ─┬─ tokenize[a] ─┬─ select ─┬─ merge[a] ── annotate[a] ─┬─ export[format] ── assemble
         └─ tokenize[b] ─┘          └─ merge[b] ── annotate[b] ─┘

Only a blend with a teacher is annotated. Stages go up to the merges one after another. The variants of a sweep part
ways at the exports, or at the start if its sources compete for documents.
"""

import logging
from collections.abc import Container, Mapping
from dataclasses import replace
from typing import Any, TypeVar

from tokenblend.errors import Damaged, DataError, TokenblendError, explaining
from tokenblend.experiments.sharing import blend_of_variant, competing_sources, largest_of_each, with_shared_caps
from tokenblend.experiments.sweep import Draw, Drawn, WriteIndex, check_variants, sizes_found
from tokenblend.export.job import describe_export
from tokenblend.export.outputs import RECORDS, exports_of
from tokenblend.export.room import check_room_to_export, check_room_to_merge
from tokenblend.export.row_cuts import refuse_cuts
from tokenblend.export.shares import source_records
from tokenblend.flows.repair import discard_damaged
from tokenblend.flows.result import Outcome
from tokenblend.flows.runners import Output, Pending, Runner
from tokenblend.run.context import Context
from tokenblend.selection.blend import ResolvedBlend
from tokenblend.selection.recording import SelectedBlend, TokenizedSource
from tokenblend.selection.source import ResolvedSource
from tokenblend.steps.annotate import Annotate, annotate_for_exports, check_room_to_annotate
from tokenblend.steps.assemble import Assemble, AssembleStages
from tokenblend.steps.budget import BeginStage, Reweigh
from tokenblend.steps.export import Export
from tokenblend.steps.gather import Gather, check_room_to_gather
from tokenblend.steps.merge import Merge
from tokenblend.steps.resolve import Resolve
from tokenblend.steps.select import Select
from tokenblend.steps.step import Step
from tokenblend.steps.tokenize import Tokenize
from tokenblend.versions.write import Published

Key = TypeVar("Key")
_MOST_PASSES = 5
"""A stage may be damaged, the export that would mend it, that one's merge, and that one's chunks."""
_log = logging.getLogger(__name__)


def run_dag(context: Context, runner: Runner, known: ResolvedBlend | None = None) -> Outcome:
    """Run the steps. A source that fails leaves the others to finish, and keeps the blend from being published.

    If a step meets damage in the store, that is discarded, and the steps run again. The rest is then found.
    """
    for _ in range(_MOST_PASSES):
        one_pass = _Pass(runner)
        outcome = one_pass.run(context, known)
        discarded = [discard_damaged(step) for step in one_pass.met_damage]
        if not discarded or (context.is_repairing and not any(discarded)):
            break
        context, known = replace(context, force=False, is_repairing=True), outcome.resolved
    return outcome


class _Pass:
    """One pass through the DAG."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self.met_damage: list[Step[Any]] = []

    def run(self, context: Context, known: ResolvedBlend | None) -> Outcome:
        outcome = Outcome(context.spec)
        with outcome.noting_error():
            outcome.resolved = outcome.blend = blend = self._one(Resolve(context, known))
            _check_export_options(context, blend)
            if context.spec.stages:
                self._run_stages(context, blend, outcome)
            elif context.spec.sweep:
                self._run_sweep(context, blend, outcome)
            elif self._prepare_sources(context, blend, outcome):
                self._assemble_all(context, [outcome])
            if not (outcome.has_failed or outcome.published or outcome.indexed):  # as with `only`
                self._annotate(context, list(outcome.parts.values()) or [outcome], context.wanted)
        return outcome

    def _run_stages(self, context: Context, blend: ResolvedBlend, outcome: Outcome) -> None:
        before = Outcome(context.spec, blend)
        for name, spec in context.spec.stages.items():
            stage = context.within(spec)
            blend = self._one(BeginStage(stage, before.blend or blend, before.merged))
            outcome.parts[name] = before = Outcome(spec, blend)
            if not self._prepare_sources(stage, blend, before, f"{name}: "):
                return
        parts = list(outcome.parts.values())
        if not (published := self._assemble_all(context, parts)):
            return
        stages = dict(zip(outcome.parts, published, strict=True))
        merged = [source for part in parts for source in part.merged.values()]
        outcome.published = self._one(AssembleStages(context, stages, merged))

    def _run_sweep(self, context: Context, blend: ResolvedBlend, outcome: Outcome) -> None:
        drawn = self._draw(context, blend, outcome)
        context, selected = context.within(drawn.spec), outcome.selected
        if not selected:
            return
        if competing := competing_sources(drawn.spec, selected):
            if outcome.failures or not self._prepare_each_variant(context, drawn, competing, outcome):
                return
        elif self._merge(context, selected, outcome):
            _share_all(drawn, outcome)
        else:
            return
        parts = list(outcome.parts.values())
        with explaining():
            check_variants(drawn.spec, [(part.spec, part.blend, part.merged) for part in parts if part.blend])
        if published := self._assemble_all(context, parts):
            outcome.indexed = self._one(WriteIndex(context, drawn, dict(zip(outcome.parts, published, strict=True))))
        for part in parts:
            outcome.failures |= part.failures  # the teacher's

    def _draw(self, context: Context, blend: ResolvedBlend, outcome: Outcome) -> Drawn:
        """Draw the variants and select for all of them, again if a source runs out whose limit then moves a draw."""
        sizes = blend.budget.supply.sizes
        drawn = self._one(Draw(context, blend, sizes))
        while True:
            self._select(context.within(drawn.spec), drawn.blend, outcome)
            if outcome.failures or not (outcome.blend and outcome.selected):
                return drawn
            known, sizes = sizes, sizes_found(sizes, outcome.blend, outcome.selected)
            again = drawn if sizes == known else self._one(Draw(context, blend, sizes))
            if again.blend.budget.asked == drawn.blend.budget.asked:
                return drawn
            drawn = again

    def _prepare_each_variant(self, context: Context, drawn: Drawn, competing: list[str], outcome: Outcome) -> bool:
        """Have each variant choose the competing sources as it would alone. Tells whether all are complete."""
        assert outcome.blend and outcome.selected
        for name, variant in drawn.variants.items():
            blend = blend_of_variant(
                variant.spec, outcome.blend, outcome.selected, competing, drawn.blend.budget.supply
            )
            outcome.parts[name] = part = Outcome(variant.spec)
            if not self._prepare_sources(context.within(variant.spec), blend, part, f"{name}: "):
                outcome.failures = {
                    source: DataError(f"In variant {name}: {error}") for source, error in part.failures.items()
                }
                return False
            part.spec = with_shared_caps(variant.spec, part.blend or blend, blend.budget.supply.shared)
        prepared = {name: (part.blend, part.merged) for name, part in outcome.parts.items() if part.blend}
        outcome.blend, outcome.merged = largest_of_each(outcome.blend, prepared)
        return True

    def _prepare_sources(self, context: Context, blend: ResolvedBlend, outcome: Outcome, prefix: str = "") -> bool:
        """Tokenize, select and merge. Tells whether every source is complete. `prefix` starts the steps' labels."""
        tokenized_before = {name: len(chunks.tokenized) for name, chunks in context.chunk_counts.items()}
        self._select(context, blend, outcome, prefix)
        is_complete = outcome.selected is not None and self._merge(context, outcome.selected, outcome, prefix)
        for name, chunks in context.chunk_counts.items():
            outcome.new_chunks[name] = len(chunks.tokenized) - tokenized_before[name]
        return is_complete

    def _select(self, context: Context, blend: ResolvedBlend, outcome: Outcome, prefix: str = "") -> None:
        """Tokenize and select until the caps stand. If no source could be tokenized, nothing is selected."""
        spec = context.spec
        while True:
            outcome.blend, outcome.selected = blend, None
            steps = {name: (prefix + name, Tokenize(context, name, blend)) for name in context.wanted}
            tokenized, outcome.failures = self._each(steps)
            tokenized |= _left_out_but_tokenized(context, blend)
            if not tokenized:
                return
            outcome.selected = selected = self._one(Select(context, tokenized))
            reweigh = Reweigh(context, blend, selected)
            if len(selected.sources) < len(spec.sources) or not reweigh.is_needed:
                return
            if spec.sweep and competing_sources(spec, selected):  # then each variant has sizes of its own
                return
            # What a source cannot give goes to the others, which may then need more tokens, and run out in turn.
            caps, blend = blend.caps, self._one(reweigh)
            if blend.caps == caps:
                outcome.blend = blend
                return

    def _merge(self, context: Context, selected: SelectedBlend, outcome: Outcome, prefix: str = "") -> bool:
        spec = context.spec
        check_room_to_merge(context, selected)
        merges = {name: (prefix + name, Merge(context, name, selected)) for name in selected.sources}
        outcome.merged, unmerged = self._each(merges)
        outcome.failures |= selected.failures | unmerged
        if len(outcome.merged) == len(spec.sources) and RECORDS in exports_of(spec, selected.sources.values()):
            gathers = {name: (prefix + name, Gather(context, name, outcome.merged)) for name in outcome.merged}
            check_room_to_gather(context, (step for _, step in gathers.values()))
            gathered, outcome.failures = self._each(gathers)
            outcome.merged = {name: source.merged for name, source in gathered.items()}
        return len(outcome.merged) == len(spec.sources)

    def _annotate(self, context: Context, blends: list[Outcome], names: Container[str]) -> bool:
        """Add the teacher's predictions to the merged sources of these names. Tells whether none has failed."""
        if not context.spec.blend.teacher:
            return True
        steps: dict[tuple[str | None, str, str], tuple[str, Annotate]] = {}
        for part in blends:
            assert part.blend
            stage, within = part.spec.stage, context.within(part.spec)
            for name, merged in part.merged.items():
                step, key = Annotate(within, name, part.blend, merged), (stage, name, merged.record.name)
                if name in names and (step.trains or key not in steps):  # variants share the step of a shared source
                    steps[key] = f"{stage}: {name}" if stage else name, step
        check_room_to_annotate([step for _, step in steps.values()])
        annotated, failures = self._each(steps)
        for part in blends:
            keys = {name: (part.spec.stage, name, merged.record.name) for name, merged in part.merged.items()}
            part.merged |= {name: annotated[key] for name, key in keys.items() if key in annotated}
            part.failures |= {name: failures[key] for name, key in keys.items() if key in failures}
        return not failures

    def _annotate_for_exports(self, context: Context, blends: list[Outcome]) -> bool:
        """Add what each blend's own exports want of the teacher. Tells whether no source has failed."""
        steps = {}
        for number, part in enumerate(blends):
            assert part.blend
            within = context.within(part.spec)
            for step in annotate_for_exports(within, part.blend, part.merged):
                steps[number, step.name] = f"{_label(within)}: {step.name} for {', '.join(step.by_format)}", step
        annotated, failures = self._each(steps)
        for (number, name), source in annotated.items():
            blends[number].merged = blends[number].merged | {name: source}  # variants have shared theirs so far
        for (number, name), error in failures.items():
            blends[number].failures.setdefault(name, error)
        return not failures

    def _assemble_all(self, context: Context, blends: list[Outcome]) -> list[Published]:
        """Annotate, export and assemble blends whose sources are merged. None is assembled unless all can be."""
        if context.spec.blend.teacher:
            with explaining():  # too many epochs and too short rows are refused before the teacher has worked for days
                for part in blends:
                    assert part.blend
                    source_records(part.spec, part.blend, part.merged)
                    refuse_cuts(part.spec, {name: source.tokenized for name, source in part.merged.items()})
            # Both are tried, since ranks take their shares from the steps that are left undone.
            done = [self._annotate(context, blends, context.spec.sources), self._annotate_for_exports(context, blends)]
            if not all(done):
                return []
        steps = {}
        for number, part in enumerate(blends):
            assert part.blend
            within = context.within(part.spec)
            prefix = "" if part.spec is context.spec else f"{_label(within)}: "
            for format in exports_of(part.spec, (source.tokenized for source in part.merged.values())):
                steps[number, format] = prefix + format, Export(within, format, part.blend, part.merged)
        check_room_to_export(context, [(part.spec, part.blend, part.merged) for part in blends if part.blend])
        exports = self._all(steps)

        def assemble(number: int, sibling: Published | None) -> Assemble:
            part = blends[number]
            assert part.blend and part.selected
            own = {format: exported for (of, format), exported in exports.items() if of == number}
            return Assemble(context.within(part.spec), part.blend, part.selected, part.merged, own, sibling)

        first = self._one(assemble(0, None))
        others = [assemble(number, first) for number in range(1, len(blends))]
        published = [first, *self._all(dict(enumerate((_label(step.context), step) for step in others))).values()]
        for part, version in zip(blends, published, strict=True):
            part.published = version
        return published

    def _each(
        self, steps: Mapping[Key, tuple[str, Step[Output]]]
    ) -> tuple[dict[Key, Output], dict[Key, TokenblendError]]:
        """Run steps, each under its label, at the same time. Wait for all, and sort them into outputs and errors."""
        pending: dict[Key, Pending[Output]] = {key: self._runner.submit(*labelled) for key, labelled in steps.items()}
        outputs, errors = {}, {}
        for key, (_, step) in steps.items():
            try:
                outputs[key] = pending[key].result()
            except TokenblendError as error:
                _log.debug("%s", error.trace)
                errors[key] = error
                if isinstance(error, Damaged):
                    self.met_damage.append(step)
        return outputs, errors

    def _all(self, steps: Mapping[Key, tuple[str, Step[Output]]]) -> dict[Key, Output]:
        """Wait for all steps, and then raise the first error."""
        outputs, errors = self._each(steps)
        for error in errors.values():
            raise error
        return outputs

    def _one(self, step: Step[Output]) -> Output:
        return self._all({None: (_label(step.context), step)})[None]


def _share_all(drawn: Drawn, outcome: Outcome) -> None:
    blend = outcome.blend or drawn.blend
    for name, variant in drawn.variants.items():
        spec, own_blend = (
            with_shared_caps(variant.spec, blend, blend.caps),
            blend.with_budget(blend.budget.of_variant(name)),
        )
        outcome.parts[name] = replace(outcome, spec=spec, blend=own_blend, parts={})


@explaining()
def _check_export_options(context: Context, blend: ResolvedBlend) -> None:
    """Refuse before any work what no data would make possible."""
    for format in context.spec.blend.outputs.exports:
        describe_export(context.store, context.spec, blend.pinned, [], set(), format).check_options()


def _label(context: Context) -> str:
    return context.spec.stage or context.spec.name


def _left_out_but_tokenized(context: Context, blend: ResolvedBlend) -> dict[str, TokenizedSource]:
    """Find the sources that `only` leaves out, and that earlier runs have tokenized."""
    found = {}
    for name in context.spec.sources:
        if name not in context.wanted:
            context.progress[name].stage = "skipped"
            if isinstance(blend.sources[name], ResolvedSource) and (tokenized := Tokenize(context, name, blend).find()):
                found[name] = tokenized
    return found
