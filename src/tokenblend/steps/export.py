"""The export step: write the merged sources shuffled and mixed, in another trainer's format."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from tokenblend.errors import DataError
from tokenblend.executors.workers import Workers
from tokenblend.export.job import ExportedBlend, ExportJob, export_job
from tokenblend.export.merge import MergedSource
from tokenblend.export.row_cuts import too_many_epochs_after_cuts
from tokenblend.export.shards import Totals, finished_earlier, forget_finished, write_missing
from tokenblend.fs.checksums import all_present, sum_of_bytes
from tokenblend.selection.blend import ResolvedBlend
from tokenblend.spec.budget import tolerated_epochs
from tokenblend.spec.checked import Spec
from tokenblend.steps.step import StoredStep
from tokenblend.store.exports import Exported
from tokenblend.store.layout import MANIFEST
from tokenblend.store.records import read_record, write_record


@dataclass(frozen=True)
class Export(StoredStep[ExportedBlend]):
    task = "export"
    format: str
    blend: ResolvedBlend
    merged: Mapping[str, MergedSource]

    @cached_property
    def job(self) -> ExportJob:
        return export_job(self.context, self.blend, self.merged, self.format)

    def key(self) -> str:
        return self.job.name

    def find(self) -> ExportedBlend | None:
        folder = self.context.store.root / self.key()
        record = read_record(folder, MANIFEST, Exported)
        is_whole = record and record.sources and all_present(folder, record.files)
        return self._described(record, cached=True) if record and is_whole else None

    def make(self) -> ExportedBlend:
        return self._described(_write(self.job, self.context.workers, self.is_forced), cached=False)

    def _described(self, record: Exported, cached: bool) -> ExportedBlend:
        job = self.job
        _check_epochs(self.context.spec, job, record)
        named = {
            split: dict(sorted(zip((source.name for source in job.splits[split]), counts, strict=True)))
            for split, counts in record.sources.items()
        }
        return ExportedBlend(record, named, cached, (job.eos_id, job.vocabulary.pad_id))


def _check_epochs(spec: Spec, job: ExportJob, record: Exported) -> None:
    """A source that has nothing more to give makes up for its cuts by repeating."""
    for source, passes in zip(job.splits["train"], record.passes, strict=False):
        limit = spec.sources[source.name].entry.max_epochs
        if passes and passes > max(tolerated_epochs(spec, source.name), 1):
            raise DataError(f"{source.name}: {too_many_epochs_after_cuts(job.format.name, passes, limit)}")


def _write(job: ExportJob, workers: Workers, force: bool) -> Exported:
    job.check_options()
    folder, shard_sets = job.folder, job.shard_sets()
    totals = Totals(shard_sets)
    folder.sweep()
    folder.delete(MANIFEST)  # it must not vouch for files that are being replaced
    if force:
        forget_finished(folder)
    for finished in finished_earlier(workers, folder):
        totals.add(finished)
    write_missing(workers, shard_sets, job.sums, totals)
    for name, content in job.format.summaries(folder, totals.shards).items():
        folder.write(name, content)
        totals.shards[0].side_files[name] = sum_of_bytes(content)
    counts = dict(sorted((+totals.counts).items()))
    exported = Exported(job.name, totals.shards, counts, totals.sources, totals.passes)
    write_record(folder, MANIFEST, exported)
    forget_finished(folder)
    folder.sweep()  # a worker may have died in this run
    return exported
