"""The annotate step: a teacher's predictions for a merged source. It computes only what the teacher's cache lacks."""

import contextlib
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import msgspec

from tokenblend.annotation.contexts import Contexts, row_contexts
from tokenblend.annotation.teacher import CachedTeacher, Share
from tokenblend.errors import explaining
from tokenblend.export.batches import MergedPart
from tokenblend.export.formats.format import OwnContexts, Size
from tokenblend.export.job import export_job
from tokenblend.export.merge import MergedSource
from tokenblend.export.outputs import exports_of
from tokenblend.export.room import check_room_for_predictions, predictions_size
from tokenblend.export.row_cuts import overlong_in_rows, too_much_cut
from tokenblend.export.rows import RowRule
from tokenblend.fs.leases import turn
from tokenblend.fs.sorting import DiskSort
from tokenblend.hashing import key_of
from tokenblend.run.context import Context
from tokenblend.run.progress import Stage
from tokenblend.selection.blend import ResolvedBlend
from tokenblend.steps.step import SourceStep
from tokenblend.store.annotations import Annotated
from tokenblend.store.keys import parts_key
from tokenblend.store.records import Part
from tokenblend.versions.write import check_merges

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Annotate(SourceStep[MergedSource]):
    """Gives the merged source with its `predictions`. Forcing it writes the tables anew, from the same cache."""

    task = "annotate"
    blend: ResolvedBlend
    merged: MergedSource

    @property
    def trains(self) -> bool:
        """At a weight of 0, only a source's validation is wanted."""
        return not self.blend.shares or bool(self.blend.shares.get(self.name))

    @cached_property
    def teacher(self) -> CachedTeacher:
        options = self.context.spec.blend.teacher
        assert self.blend.teacher and options
        return CachedTeacher(self.context, self.blend.teacher, options.top_k)

    @property
    def splits(self) -> dict[str, list[Part]]:
        splits = {"train": self.merged.record.train if self.trains else [], "valid": self.merged.record.valid}
        return {split: parts for split, parts in splits.items() if any(part.tokens for part in parts)}

    def files_of(self, parts: list[Part]) -> list[MergedPart]:
        folder, dtype = self.context.store.root / self.merged.record.name, self.merged.tokenized.record.dtype
        return [MergedPart(folder.path(part.name), dtype, part.columns, part.sequences) for part in parts]

    @property
    def rule(self) -> RowRule:
        source, seq_length = self.merged.tokenized, self.context.spec.blend.trainer.seq_length
        assert seq_length
        return RowRule(seq_length, overlong_in_rows(source.resolved, source.record.has_chat))

    def wanted(self) -> dict[str, Contexts]:
        """List the contexts, by the label that their table gets in the output. This reads nothing."""
        return {
            split: row_contexts(self.files_of(parts), parts_key(parts), self.rule)
            for split, parts in self.splits.items()
        }

    def find(self) -> MergedSource | None:
        found = {label: self.teacher.find(contexts) for label, contexts in self.wanted().items()}
        tables = {label: table for label, table in found.items() if table}
        return self._with(tables, cached=True) if len(tables) == len(found) else None

    def make(self) -> MergedSource:
        context, teacher, tables = self.context, self.teacher, {}
        check_merges(context, [self.merged])
        self._warn_of_cuts()
        with self._turn():
            for label, contexts in self.wanted().items():
                table = None if self.is_forced else teacher.find(contexts)
                tables[label] = table or teacher.write_table(contexts, self._compute(contexts, Share()))
        return self._with(tables, cached=False)

    def compute_share(self, share: Share) -> None:
        """Fill the cache with one rank's part of what is wanted, and write no table."""
        check_merges(self.context, [self.merged])
        for contexts in self.wanted().values():
            if not self.teacher.find(contexts):
                self._compute(contexts, share)

    def _warn_of_cuts(self) -> None:
        """`load` would tell only once the teacher's work is done. Megatron's samples cut nothing off."""
        may_cut = self.rule.overlong == "unstated" and not self.context.spec.blend.outputs.megatron_logits
        if may_cut and (loss := too_much_cut(self.merged.tokenized, "teacher's", self.rule)):
            _log.warning("%s: %s", self.name, loss)

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        """Wait for this run's other sources, and for other runs that have the teacher read the same input."""
        context = self.context
        kind = f"teacher-{key_of(self.teacher.cache, self.merged.tokenized.resolved.source.label)}"
        waiting = f"{self.name}: waiting for another run, which may be computing the same predictions."
        with context.teacher_work.turn, turn(context.store.leases, kind, waiting, context.raise_if_stopped):
            yield

    def _compute(self, contexts: Contexts, share: Share) -> DiskSort:
        """Compute what is missing, and give all the contexts with their hashes."""
        context, teacher, progress = self.context, self.teacher, self.context.progress[self.name]
        hashed = teacher.hashed(contexts)
        missing = teacher.missing(hashed, share)
        if missing.tokens:
            check_room_for_predictions(context, predictions_size(missing.tokens * share.world_size, teacher.top_k))
            (context.store.root / teacher.cache).sweep()
            for other in teacher.other_caches():
                if missing.tokens and teacher.reuse(hashed, share, other):
                    missing = teacher.missing(hashed, share)
        if missing.tokens:
            progress.begin_annotating(missing.tokens)
            for tokens in teacher.compute(contexts, missing):
                context.teacher_work.computed_tokens[context.spec.stage, self.name] += tokens
                progress.advance_annotating(tokens)
        return hashed

    def _with(self, tables: dict[str, Annotated], cached: bool) -> MergedSource:
        used = self.context.teacher_work.used_tokens[self.context.spec.stage, self.name]
        used.update((table.name, table.tokens) for table in tables.values())
        return msgspec.structs.replace(self.merged, predictions=tables, predictions_cached=cached)

    def was_cached(self, output: MergedSource) -> bool:
        return output.predictions_cached

    def show_done(self, output: MergedSource) -> None:
        stage: Stage = "cached" if output.is_all_cached else "complete"
        self.context.progress[self.name].finish(stage, output.tokenized.record.counts.tokens)


@dataclass(frozen=True)
class AnnotateForExports(Annotate):
    """Adds the predictions for what a trainer's student reads that is no fragment of a row."""

    by_format: Mapping[str, OwnContexts]

    def wanted(self) -> dict[str, Contexts]:
        parts = self.merged.record.train
        return {
            format: Contexts(key_of(parts_key(parts), own.key), self.files_of(parts), own.blocks)
            for format, own in self.by_format.items()
        }

    def _with(self, tables: dict[str, Annotated], cached: bool) -> MergedSource:
        return super()._with(self.merged.predictions | tables, cached and self.merged.predictions_cached)


@explaining()
def annotate_for_exports(
    context: Context, blend: ResolvedBlend, merged: Mapping[str, MergedSource]
) -> list[AnnotateForExports]:
    """Give a step for each source of which an export wants more. All the blend's sources are merged."""
    names = exports_of(context.spec, (source.tokenized for source in merged.values()))
    formats = [export_job(context, blend, merged, name).format for name in names]
    steps = []
    for name in context.spec.sources:
        asked = {format.name: format.own_contexts(name) for format in formats}
        by_format = {format: own for format, own in asked.items() if own}
        if by_format:
            steps.append(AnnotateForExports(context, name, blend, merged[name], by_format))
    return steps


def check_room_to_annotate(steps: Sequence[Annotate]) -> None:
    """Check for all sources before the first begins. Each checks again when it knows what is missing."""
    if not steps:
        return
    teacher, sizes = steps[0].teacher, {}
    for step in steps:
        for parts in step.splits.values():
            size = predictions_size(sum(part.tokens for part in parts), teacher.top_k)
            sizes[parts_key(parts)] = size if step.rule.overlong == "split" else size._replace(least=0)  # rows cut
    total = Size(sum(size.least for size in sizes.values()), sum(size.usual for size in sizes.values()))
    check_room_for_predictions(teacher.context, total, teacher.cache)
