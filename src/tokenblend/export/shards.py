"""Finds where an export's shards lie, has the workers write the missing ones, and adds up what they hold."""

import contextlib
import functools
import itertools
import logging
import tempfile
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import IO, Any, TypeVar

import msgspec

from tokenblend.errors import DataError
from tokenblend.executors.workers import Workers
from tokenblend.export.rows import Cuts, Draw, drawn_after_cuts
from tokenblend.export.sharding import ShardExtent, shard_extents
from tokenblend.export.shuffle import BLOCK, Span, Spilled, Table, spans, whole_blocks
from tokenblend.export.stream import ShardReader, Stream
from tokenblend.export.survey import Survey, check, pieces_of, survey, survey_jobs
from tokenblend.fs.checksums import FileSum, first_damaged
from tokenblend.fs.folder import Folder
from tokenblend.limits import LIMITS
from tokenblend.store.exports import ExportCounts, FinishedShard, Shard
from tokenblend.store.layout import finished_shard_name, is_finished_shard
from tokenblend.store.records import read_record, write_record
from tokenblend.wording import counted

Job = TypeVar("Job")
Result = TypeVar("Result")
Run = Callable[[Callable[[Any], Any], Iterable[Any]], Iterable[tuple[Any, Any]]]
"""Runs jobs as `Workers.run` does."""
# A slow job makes the results of those after it wait in the driver. These bound how many.
_SURVEYS_AT_ONCE = 1024
_JOB_SHARDS = 64
_PROGRESS_SECONDS = 10
_log = logging.getLogger(__name__)


def run_here(function: Callable[[Job], Result], jobs: Iterable[Job]) -> Iterator[tuple[Job, Result]]:
    return ((job, function(job)) for job in jobs)


def _numbered_call(call: tuple[int, Callable[[Job], Result], Job]) -> Result:
    return call[1](call[2])


def _in_order(run: Run, function: Callable[[Job], Result], jobs: Iterable[Job], at_once: int) -> Iterator[Result]:
    calls, due = zip(itertools.count(), itertools.repeat(function), jobs), 0
    for first in calls:
        early: dict[int, Result] = {}
        for (number, _, _), result in run(_numbered_call, itertools.chain([first], itertools.islice(calls, at_once))):
            early[number] = result
            while due in early:
                yield early.pop(due)
                due += 1


def _after_cuts(stream: Stream, cuts: Sequence[Cuts]) -> Stream:
    """Measure the sources of a stream in the tokens that its rows keep."""
    export, kept = stream.export, [source.kept_tokens for source in cuts]
    if not export.sources[0].rows:
        return stream
    draws = [Draw(source.tokens, source.share_tokens, source.drawn_tokens) for source in export.sources]
    drawn = drawn_after_cuts(draws, kept, export.has_budget) if export.split == "train" else kept
    sources = [
        msgspec.structs.replace(source, tokens=tokens, drawn_tokens=max(drawn_tokens, 1))
        for source, tokens, drawn_tokens in zip(export.sources, kept, drawn, strict=True)
    ]
    return replace(stream, export=replace(export, sources=sources))


class Plan:
    """The layout of one stream."""

    def __init__(self, run: Run, stream: Stream, blocks: list[Spilled], cuts: list[Cuts]) -> None:
        self.stream, self.cuts, self._run, self._blocks = _after_cuts(stream, cuts), cuts, run, blocks
        self._span_bounds = [0]

    def _spans(self) -> Iterator[Span]:
        return spans(self.stream.export.sources, self._blocks, self.stream.export.seed)

    def extents(self) -> Iterator[ShardExtent]:
        """Yield the shards. It is called once."""

        def sizes() -> Iterator[Any]:
            for one in _in_order(self._run, self.stream.sizes, self._spans(), LIMITS.spans_at_once):
                self._span_bounds.append(self._span_bounds[-1] + len(one))
                yield one

        return shard_extents(sizes(), self.stream.shard_rule)

    def spans_of(self, groups: Iterable[Sequence[ShardExtent]]) -> Iterator[list[tuple[range, Span]]]:
        """Give the spans that each group of consecutive shards reaches into, with the numbers of their documents."""
        numbered = zip(itertools.starmap(range, itertools.pairwise(self._span_bounds)), self._spans(), strict=False)
        held = deque([next(numbered)])
        for extents in groups:
            while held[-1][0].stop < extents[-1].stop + extents[-1].splits_last:
                held.append(next(numbered))
                while len(held) > 1 and held[0][0].stop <= extents[0].first:
                    held.popleft()
            yield list(held)


@contextlib.contextmanager
def planning(run: Run, streams: Sequence[Stream], sums: Mapping[str, FileSum], checked: bool) -> Iterator[list[Plan]]:
    """List the sources' blocks. If `checked`, that reads all of their files, and raises DamagedFile at a fault."""
    if checked:
        parts = [part for stream in streams for source in stream.export.sources for part in source.parts]
        indexes = dict.fromkeys(f"{part.prefix}.idx" for part in parts)
        deque(run(check, (piece for path in indexes for piece in pieces_of(path, sums[path]))), maxlen=0)
    jobs = [
        [list(survey_jobs(stream, source, sums, checked)) for source in range(len(stream.export.sources))]
        for stream in streams
    ]
    surveys = _in_order(run, survey, (job for stream in jobs for source in stream for job in source), _SURVEYS_AT_ONCE)
    with tempfile.TemporaryFile(prefix="tokenblend-") as file:
        plans = []
        for stream, sources in zip(streams, jobs, strict=True):
            spilled = [_spill(file, itertools.islice(surveys, len(source))) for source in sources]
            plans.append(Plan(run, stream, [blocks for blocks, _ in spilled], [cuts for _, cuts in spilled]))
        yield plans


def _spill(file: IO[bytes], surveys: Iterable[Survey]) -> tuple[Spilled, Cuts]:
    """Put one source's blocks into the file, and add up its cuts."""
    total = Cuts()

    def groups() -> Iterator[tuple[Table, bool]]:
        for blocks, goes_on, cuts in surveys:
            total.merge(cuts)
            yield blocks, goes_on

    return Spilled.of(file, BLOCK, whole_blocks(groups())), total


@dataclass(frozen=True)
class ShardJob:
    stream: Stream
    stream_number: int
    extents: list[ShardExtent]
    spans: list[tuple[range, Span]]


def read_if_whole(folder: Folder, record_name: str) -> FinishedShard | None:
    record = read_record(folder, record_name, FinishedShard)
    return record if record and record.shard and not first_damaged(folder, record.shard.files) else None


def write_shards(job: ShardJob) -> list[FinishedShard]:
    reader = ShardReader(job.stream, job.spans, job.extents)
    return [_write_shard(job, reader, extent) for extent in job.extents]


def _write_shard(job: ShardJob, reader: ShardReader, extent: ShardExtent) -> FinishedShard:
    format, export = job.stream.format, replace(job.stream.export, counts=Counter())
    counts = [ExportCounts() for _ in export.sources]
    batches = reader.batches(extent, counts)
    if not extent.tokens:
        deque(batches, maxlen=0)
        return FinishedShard(job.stream_number, extent.number, None, counts, {})
    shard = format.write(export, extent, format.layout(export, extent, batches))
    finished = FinishedShard(job.stream_number, extent.number, shard, counts, dict(export.counts))
    write_record(export.folder, finished_shard_name(job.stream_number, extent.number), finished)
    return finished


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
    with planning(workers.run, streams, sums, checked=True) as plans:
        _refuse_losses(plans[0])
        totals.passes = _passes_after_cuts(plans[0])
        extents = [list(plan.extents()) for plan in plans]
        name, told_at = streams[0].format.name, time.monotonic()
        planned = counted(sum(extent.tokens > 0 for own in extents for extent in own), "shard")
        if totals.finished:
            _log.warning("%s: an earlier run wrote %d of %s.", name, len(totals.finished), planned)
        missing = [
            [extent for extent in own if (number, extent.number) not in totals.finished]
            for number, own in enumerate(extents)
        ]
        jobs = (_jobs(number, plan, missing[number]) for number, plan in enumerate(plans))
        for _, finished in workers.run(write_shards, itertools.chain.from_iterable(jobs)):
            for one in finished:
                totals.add(one)
            if time.monotonic() - told_at > _PROGRESS_SECONDS:
                _log.info("%s: %d of %s written.", name, len(totals.shards), planned)
                told_at = time.monotonic()


def _refuse_losses(plan: Plan) -> None:
    refusals = [
        f"{source.name}: {cuts.refusal(plan.stream.format.name, source.rows)}"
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


def _jobs(stream_number: int, plan: Plan, extents: list[ShardExtent]) -> Iterator[ShardJob]:
    """Give small shards to a worker together, since neighbours take their documents from the same blocks."""
    groups: list[list[ShardExtent]] = []
    for extent in extents:
        last = groups[-1] if groups else []
        is_full = len(last) >= _JOB_SHARDS or sum(one.tokens for one in last) >= LIMITS.export_job_tokens
        if not last or is_full or last[-1].number + 1 != extent.number:
            groups.append([])
        groups[-1].append(extent)
    for group, own_spans in zip(groups, plan.spans_of(groups), strict=False):
        yield ShardJob(plan.stream, stream_number, group, own_spans)
