"""Has the workers write an export's missing shards, and sums up what all of them hold."""

import functools
import itertools
import logging
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from tokenblend.errors import DataError
from tokenblend.executors.workers import Workers
from tokenblend.formats.sharding import ShardPlace
from tokenblend.formats.stream import Stream
from tokenblend.fs.checksums import DamagedFile, FileSum
from tokenblend.fs.folder import Folder
from tokenblend.limits import LIMITS
from tokenblend.steps.export_plan import Plan, planning
from tokenblend.steps.export_worker import ShardJob, read_if_whole, write_shards
from tokenblend.store.exports import ExportCounts, FinishedShard, Shard
from tokenblend.store.layout import is_finished_shard
from tokenblend.wording import counted

_JOB_SHARDS = 64
_PROGRESS_SECONDS = 10
_log = logging.getLogger(__name__)


class Totals:
    """Adds up finished shards as they come, in any order."""

    def __init__(self, streams: Sequence[Stream]) -> None:
        self._streams = streams
        self._sources = [[ExportCounts() for _ in stream.export.sources] for stream in streams]
        self.finished: dict[tuple[int, int], Shard | None] = {}
        self.counts = Counter[str]()
        self.passes: list[float | None] = []

    def add(self, finished: FinishedShard) -> None:
        self.finished[finished.stream, finished.number] = finished.shard
        self.counts.update(finished.counts)
        for total, counts in zip(self._sources[finished.stream], finished.sources, strict=True):
            total.add(counts)
            self.counts.update(truncated=counts.truncated, dropped=counts.dropped)

    @property
    def shards(self) -> list[Shard]:
        return [shard for key in sorted(self.finished) if (shard := self.finished[key])]

    @property
    def sources(self) -> dict[str, list[ExportCounts]]:
        by_split: dict[str, list[ExportCounts]] = {"train": [], "valid": []}
        for stream, counts in zip(self._streams, self._sources, strict=True):
            by_split[stream.export.split] += counts
        return by_split


def _record_names(folder: Folder) -> list[str]:
    return [file.name for file in folder.files() if is_finished_shard(file.name)]


def finished_earlier(workers: Workers, folder: Folder) -> Iterator[FinishedShard]:
    """Yield the shards that a run committed before it ended early, if their files are still whole."""
    records = workers.run(functools.partial(read_if_whole, folder), _record_names(folder))
    return (record for _, record in records if record)


def forget_finished(folder: Folder) -> None:
    folder.delete(*_record_names(folder))


def write_missing(workers: Workers, streams: Sequence[Stream], sums: Mapping[str, FileSum], totals: Totals) -> None:
    """Write the shards that `totals` lacks, and add them to it. `sums` has the merged files' checksums, by path."""
    try:
        with planning(workers.run, streams, sums, checked=True) as plans:
            _refuse_losses(plans[0])
            totals.passes = _passes_after_cuts(plans[0])
            places = [list(plan.places()) for plan in plans]
            name, told_at = streams[0].format_name, time.monotonic()
            planned = counted(sum(place.tokens > 0 for own in places for place in own), "shard")
            if totals.finished:
                _log.warning("%s: an earlier run wrote %d of %s.", name, len(totals.finished), planned)
            missing = [
                [place for place in own if (number, place.number) not in totals.finished]
                for number, own in enumerate(places)
            ]
            jobs = (_jobs(number, plan, missing[number]) for number, plan in enumerate(plans))
            for _, finished in workers.run(write_shards, itertools.chain.from_iterable(jobs)):
                for one in finished:
                    totals.add(one)
                if time.monotonic() - told_at > _PROGRESS_SECONDS:
                    _log.info("%s: %d of %s written.", name, len(totals.shards), planned)
                    told_at = time.monotonic()
    except DamagedFile as damage:
        raise DamagedFile(f"{damage} Delete it and run again, which merges it anew from the chunks.") from None


def _refuse_losses(plan: Plan) -> None:
    refusals = [
        f"{source.name}: {cuts.refusal(plan.stream.format_name, source.rows)}"
        for source, cuts in zip(plan.stream.export.sources, plan.cuts, strict=True)
        if source.rows and cuts.stops_run(source.rows)
    ]
    if refusals:
        raise DataError("\n".join(refusals))


def _passes_after_cuts(plan: Plan) -> list[float | None]:
    return [
        source.drawn_tokens / source.tokens if cuts.kept_tokens < cuts.tokens else None
        for source, cuts in zip(plan.stream.export.sources, plan.cuts, strict=True)
    ]


def _jobs(stream_number: int, plan: Plan, places: list[ShardPlace]) -> Iterator[ShardJob]:
    """Give small shards to a worker together, since neighbours take their documents from the same blocks."""
    groups: list[list[ShardPlace]] = []
    for place in places:
        last = groups[-1] if groups else []
        is_full = len(last) >= _JOB_SHARDS or sum(one.tokens for one in last) >= LIMITS.export_job_tokens
        if not last or is_full or last[-1].number + 1 != place.number:
            groups.append([])
        groups[-1].append(place)
    for group, spans in zip(groups, plan.spans_of(groups), strict=False):
        yield ShardJob(plan.stream, stream_number, group, spans)
