"""Has the workers write an export's missing shards, and adds up what they hold."""

import functools
import itertools
import logging
import time
from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from tokenblend.errors import DataError
from tokenblend.executors.workers import Workers
from tokenblend.export.listed import ListedPlan, ListedReader
from tokenblend.export.mixing import Plan, ShardReader, planning
from tokenblend.export.shard_set import ShardSet
from tokenblend.export.sharding import ShardExtent
from tokenblend.fs.checksums import FileSum, first_damaged
from tokenblend.fs.folder import Folder
from tokenblend.limits import LIMITS
from tokenblend.store.exports import ExportCounts, FinishedShard, Shard
from tokenblend.store.layout import finished_shard_name, is_finished_shard
from tokenblend.store.records import read_record, write_record
from tokenblend.wording import counted

_JOB_SHARDS = 64
_PROGRESS_SECONDS = 10
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ShardJob:
    set_number: int
    reader: ShardReader | ListedReader


def read_if_whole(folder: Folder, record_name: str) -> FinishedShard | None:
    record = read_record(folder, record_name, FinishedShard)
    return record if record and record.shard and not first_damaged(folder, record.shard.files) else None


def write_shards(job: ShardJob) -> list[FinishedShard]:
    return [_write_shard(job, extent) for extent in job.reader.extents]


def _write_shard(job: ShardJob, extent: ShardExtent) -> FinishedShard:
    shard_set = job.reader.shard_set
    format, export = shard_set.format, replace(shard_set.export, counts=Counter())
    counts = [ExportCounts() for _ in export.sources]
    batches = job.reader.batches(extent, counts)
    if not extent.tokens:
        deque(batches, maxlen=0)
        return FinishedShard(job.set_number, extent.number, None, counts, {})
    shard = format.write(export, extent, format.layout(export, extent, batches))
    finished = FinishedShard(job.set_number, extent.number, shard, counts, dict(export.counts))
    write_record(export.folder, finished_shard_name(job.set_number, extent.number), finished)
    return finished


class Totals:
    """Adds up finished shards as they come, in any order."""

    def __init__(self, shard_sets: Sequence[ShardSet]) -> None:
        self._shard_sets = shard_sets
        self._sources = [[ExportCounts() for _ in shard_set.export.sources] for shard_set in shard_sets]
        self.finished: dict[tuple[int, int], Shard | None] = {}
        self.counts = Counter[str]()
        self.passes: list[float | None] = []

    def add(self, finished: FinishedShard) -> None:
        self.finished[finished.shard_set, finished.number] = finished.shard
        self.counts.update(finished.counts)
        for total, counts in zip(self._sources[finished.shard_set], finished.sources, strict=True):
            total.add(counts)
            self.counts.update(truncated=counts.truncated, dropped=counts.dropped)

    @property
    def shards(self) -> list[Shard]:
        return [shard for _, shard in sorted(self.finished.items()) if shard]

    @property
    def sources(self) -> dict[str, list[ExportCounts]]:
        by_split: dict[str, list[ExportCounts]] = {"train": [], "valid": []}
        for shard_set, counts in zip(self._shard_sets, self._sources, strict=True):
            by_split[shard_set.export.split] += counts
        return by_split


def _record_names(folder: Folder) -> list[str]:
    return [file.name for file in folder.files() if is_finished_shard(file.name)]


def finished_earlier(workers: Workers, folder: Folder) -> Iterator[FinishedShard]:
    """Yield the shards that a run committed before it ended early, if their files are still whole."""
    records = workers.run(functools.partial(read_if_whole, folder), _record_names(folder))
    return (record for _, record in records if record)


def forget_finished(folder: Folder) -> None:
    folder.delete(*_record_names(folder))


def write_missing(
    workers: Workers, shard_sets: Sequence[ShardSet], sums: Mapping[str, FileSum], totals: Totals
) -> None:
    """Write the shards that `totals` lacks, and add them to it. `sums` has the merged files' checksums, by path."""
    with planning(workers.run, shard_sets, sums, checked=True) as plans:
        _refuse_losses(plans[0])
        totals.passes = _passes_after_cuts(plans[0])
        extents = [list(plan.extents()) for plan in plans]
        name, told_at = shard_sets[0].format.name, time.monotonic()
        planned = counted(sum(1 for own in extents for extent in own if extent.tokens), "shard")
        if totals.finished:
            _log.warning("%s: an earlier run wrote %d of %s.", name, len(totals.finished), planned)
        missing = [
            [extent for extent in own if (number, extent.number) not in totals.finished]
            for number, own in enumerate(extents)
        ]
        jobs = (_jobs(number, plan, missing[number]) for number, plan in enumerate(plans))
        for _, finished in workers.run(write_shards, itertools.chain.from_iterable(jobs)):
            for shard in finished:
                totals.add(shard)
            if time.monotonic() - told_at > _PROGRESS_SECONDS:
                _log.info("%s: %d of %s written.", name, len(totals.shards), planned)
                told_at = time.monotonic()


def _refuse_losses(plan: Plan | ListedPlan) -> None:
    refusals = [
        f"{source.name}: {cuts.refusal(plan.shard_set.format.name, source.rows)}"
        for source, cuts in zip(plan.shard_set.export.sources, plan.cuts, strict=True)
        if source.rows and cuts.stops_run(source.rows)
    ]
    if refusals:
        raise DataError("\n".join(refusals))


def _passes_after_cuts(plan: Plan | ListedPlan) -> list[float | None]:
    return [
        source.drawn_tokens / source.tokens if cuts.kept_tokens < cuts.tokens else None
        for source, cuts in zip(plan.shard_set.export.sources, plan.cuts, strict=True)
    ]


def _jobs(set_number: int, plan: Plan | ListedPlan, extents: list[ShardExtent]) -> Iterator[ShardJob]:
    """Give small shards to a worker together, since neighbours take their documents from the same reads."""
    groups: list[list[ShardExtent]] = []
    for extent in extents:
        last = groups[-1] if groups else []
        is_full = len(last) >= _JOB_SHARDS or sum(other.tokens for other in last) >= LIMITS.export_job_tokens
        if not last or is_full or last[-1].number + 1 != extent.number:
            groups.append([])
        groups[-1].append(extent)
    for reader in plan.readers(groups):
        yield ShardJob(set_number, reader)
