"""The one place where the store is repaired. What is damaged stops counting as done, so the DAG makes it again."""

import functools
import itertools
import logging
from typing import Any

from tokenblend.errors import redact
from tokenblend.export.merge import MergedSource
from tokenblend.export.row_cuts import rules_under_budget
from tokenblend.fs.checksums import first_damaged
from tokenblend.fs.spill import batched
from tokenblend.run.context import Context
from tokenblend.selection.recording import TokenizedSource
from tokenblend.steps.annotate import Annotate
from tokenblend.steps.assemble import Assemble, AssembleStages
from tokenblend.steps.budget import Reweigh
from tokenblend.steps.export import Export
from tokenblend.steps.gather import Gather
from tokenblend.steps.merge import Merge
from tokenblend.steps.select import Select
from tokenblend.steps.step import Step
from tokenblend.store.annotations import Annotated
from tokenblend.store.chunks import delete_damaged_chunks
from tokenblend.store.exports import Exported
from tokenblend.store.gathered import Gathered
from tokenblend.store.layout import MANIFEST
from tokenblend.store.origins import origin_files
from tokenblend.store.prefixes import label_of
from tokenblend.store.records import read_record
from tokenblend.store.selections import read_selection
from tokenblend.versions.write import damaged_predictions

_CHUNKS_A_JOB = 64
_log = logging.getLogger(__name__)


def discard_damaged(step: Step[Any]) -> bool:
    """Hash all that a step has read, since it met damage there. Tells whether anything has to be made again."""
    context, found = step.context, []
    match step:
        case Select():
            found = [_discard_origins(context, source) for source in step.tokenized.values()]
        case Reweigh():
            cut = [name for name, rules in rules_under_budget(context.spec, step.selected).items() if rules]
            found = [_discard_selection(context, step.selected.sources[name]) for name in cut]
        case Merge():
            found = [_discard_origins(context, step.source), _discard_selection(context, step.source)]
        case Annotate():
            found = [_discard_merge(context, step.merged)]
        case Gather():
            found = [_discard_origins(context, step.source.tokenized), _discard_merge(context, step.source)]
        case Export():
            found = [_discard_merge(context, source) for source in step.merged.values()]
            found += [_discard_origins(context, source.tokenized) for source in step.merged.values()]
            found += [_discard_entry(context, source.gathered) for source in step.merged.values() if source.gathered]
        case Assemble():
            found = [_discard_merge(context, source) for source in step.merged.values()]
            found += [_discard_entry(context, exported.record) for exported in step.exports.values()]
        case AssembleStages():
            found = [_discard_merge(context, source) for source in step.merged]
    if isinstance(step, Export | Assemble | AssembleStages):
        merged = step.merged if isinstance(step, AssembleStages) else step.merged.values()
        found += [_discard_predictions(context, table) for source in merged for table in source.predictions.values()]
    return any(found)


def _discard_origins(context: Context, source: TokenizedSource) -> bool:
    if is_damaged := bool(first_damaged(context.store.root, origin_files(source.origins))):
        (context.store.root / source.origins.name).delete(MANIFEST)
    return is_damaged


def _discard_selection(context: Context, source: TokenizedSource) -> bool:
    root, record = context.store.root, source.record
    selection = read_selection(root, record)
    is_damaged = selection is None
    if selection is None:
        _log.warning("The selection in %s is missing or damaged. Making it again.", redact(root.path(record.name)))
    else:
        rows = ((row.key, row.content) for row in itertools.chain(selection.train, selection.valid))
        check = functools.partial(delete_damaged_chunks, root / record.chunks)
        for _, (are_usable, faults) in context.workers.run(check, batched(rows, _CHUNKS_A_JOB)):
            is_damaged |= not are_usable
            for fault in faults:
                _log.warning("%s Making it again.", redact(fault))
    if is_damaged:
        (root / record.name).delete(MANIFEST)
    return is_damaged


def _discard_merge(context: Context, source: MergedSource) -> bool:
    """The merge step keeps the parts that are whole."""
    folder = context.store.root / source.record.name
    if folder.size_bytes(MANIFEST) is None:  # another step has met the same damage
        return True
    if damaged := first_damaged(folder, source.record.files):
        folder.delete(MANIFEST)
        folder.delete(f"{label_of(damaged.rpartition('.')[0])}.json")
    return bool(damaged)


def _discard_predictions(context: Context, annotated: Annotated) -> bool:
    """Only the damaged files go. The annotate step then misses them, and computes their contexts alone."""
    damaged = dict(damaged_predictions(context, annotated))
    for damage in damaged.values():
        _log.warning("%s Making it again.", damage)
    if damaged:
        context.store.root.delete(*damaged)
        context.teacher_work.forget(context.store.root / annotated.cache)
    return bool(damaged) or read_record(context.store.root / annotated.name, MANIFEST, Annotated) is None


def _discard_entry(context: Context, entry: Exported | Gathered) -> bool:
    """All its files go, so that no other damaged shard counts as finished. Versions have their own links."""
    folder = context.store.root / entry.name
    if is_damaged := bool(first_damaged(folder, entry.files)):
        folder.delete(MANIFEST)
        folder.delete(*entry.files)
    return is_damaged
