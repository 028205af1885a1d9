"""Writes the merged sources as one interleaved stream, in another trainer's format."""

from collections.abc import Callable, Mapping

from tokenblend.errors import DataError, explaining
from tokenblend.executors.workers import Workers
from tokenblend.export.job import ExportedBlend, ExportJob, export_job
from tokenblend.export.merge import MergedSource
from tokenblend.export.row_cuts import too_many_epochs_after_cuts
from tokenblend.export.shards import Totals, finished_earlier, forget_finished, write_missing
from tokenblend.fs.checksums import DamagedFile, all_present
from tokenblend.run.context import Context
from tokenblend.selection.blend import ResolvedBlend
from tokenblend.spec.checked import Spec
from tokenblend.steps.reuse import repair_merges
from tokenblend.store.exports import Exported
from tokenblend.store.layout import MANIFEST
from tokenblend.store.records import read_record, write_record


@explaining()
def export(context: Context, blend: ResolvedBlend, merged: Mapping[str, MergedSource], format: str) -> ExportedBlend:
    context.raise_if_stopped()
    job = export_job(context, blend, merged, format)
    found = None if context.force else find_exported(job)
    record = found or _repairing(context, merged, lambda: _write(job, context.workers, context.force))
    _check_epochs(context.spec, job, record)
    named = {
        split: dict(sorted(zip((one.name for one in job.splits[split]), counts, strict=True)))
        for split, counts in record.sources.items()
    }
    return ExportedBlend(record, named, found is not None, (job.eos_id, job.vocabulary.pad_id))


def _check_epochs(spec: Spec, job: ExportJob, record: Exported) -> None:
    """A source that has nothing more to give makes up for its cuts by repeating."""
    for source, passes in zip(job.splits["train"], record.passes, strict=False):
        limit = spec.sources[source.name].entry.max_epochs
        if passes and passes > max(limit, 1):
            raise DataError(f"{source.name}: {too_many_epochs_after_cuts(job.format, passes, limit)}")


def find_exported(job: ExportJob) -> Exported | None:
    exported = read_record(job.folder, MANIFEST, Exported)
    return exported if exported and exported.sources and all_present(job.folder, exported.files) else None


def _repairing(context: Context, merged: Mapping[str, MergedSource], work: Callable[[], Exported]) -> Exported:
    """The workers hash the merged files before they write anything. A source with a damaged one is merged again."""
    try:
        return work()
    except DamagedFile:
        repair_merges(context, merged.values())
    return work()


def _write(job: ExportJob, workers: Workers, force: bool) -> Exported:
    job.check_options()
    folder, totals = job.folder, Totals(streams := job.streams())
    folder.sweep()
    folder.delete(MANIFEST)  # it must not vouch for files that are being replaced
    if force:
        forget_finished(folder)
    for finished in finished_earlier(workers, folder):
        totals.add(finished)
    write_missing(workers, streams, job.sums, totals)
    counts = dict(sorted((+totals.counts).items()))
    exported = Exported(job.name, totals.shards, counts, totals.sources, totals.passes)
    write_record(folder, MANIFEST, exported)
    forget_finished(folder)
    folder.sweep()  # a worker may have died in this run
    return exported
