"""Mixes an export's shuffled sources, so that every stretch has the blend's mix, and reads any shard of that order.

The documents of all sources are sorted by their times, which go from 0 to 1 in each. The order is never held whole: it
is cut into spans of time, each small enough for a worker's memory. Where they are cut has no effect on the order.
"""

import bisect
import contextlib
import functools
import itertools
import math
import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import IO, Any, NamedTuple, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from tokenblend.arrays import Integers, Table, bounds_of
from tokenblend.export.batches import Batch, SourceTokens
from tokenblend.export.listed import ListedPlan
from tokenblend.export.rows import Cuts, Draw, drawn_after_cuts
from tokenblend.export.shard_set import ShardSet, add_counts
from tokenblend.export.sharding import ShardExtent, shard_extents
from tokenblend.export.shuffle import Outline, Shuffle, Shuffled, Spilled, spill, timed_fragments
from tokenblend.export.survey import Survey, check, ranges_of, survey, survey_jobs
from tokenblend.fs.checksums import FileSum
from tokenblend.limits import LIMITS
from tokenblend.store.columns import COLUMNS
from tokenblend.store.exports import ExportCounts

Job = TypeVar("Job")
Result = TypeVar("Result")
Run = Callable[[Callable[[Any], Any], Iterable[Any]], Iterable[tuple[Any, Any]]]
"""Runs jobs as `Workers.run` does."""
_Span = list[Shuffled]
"""What each source supplies between the same two times."""
_SPAN_DOCUMENTS = 1 << 19
_SURVEYS_AT_ONCE = 1024
"""A slow job makes the results of those after it wait in the driver. This bounds how many."""


def _spans(sources: Sequence[SourceTokens], outlines: Sequence[Spilled], seed: int) -> Iterator[_Span]:
    all_tokens = sum(source.drawn_tokens for source in sources)
    with tempfile.TemporaryFile(prefix="tokenblend-") as scratch:
        shuffles = [
            Shuffle(source, outline, all_tokens, seed, scratch)
            for source, outline in zip(sources, outlines, strict=True)
        ]
        count = _span_count(sources, shuffles)
        for number in range(count):
            end_time = (number + 1) / count if number + 1 < count else math.inf  # a last document may end past 1
            yield [shuffle.between(number / count, end_time) for shuffle in shuffles]


def _span_count(sources: Sequence[SourceTokens], shuffles: Sequence[Shuffle]) -> int:
    parts = [part for source in sources for part in source.parts]
    columns = {name for part in parts for name in part.columns}
    token_bytes = np.dtype(parts[0].dtype).itemsize + sum(COLUMNS[name].token_bytes for name in columns)
    size_bytes = token_bytes * sum(source.drawn_tokens for source in sources)
    documents = sum(source.passes * part.documents for source in sources for part in source.parts)
    documents += sum(source.drawn_tokens // source.rows.length for source in sources if source.rows)
    loads = sum(shuffle.worker_loads for shuffle in shuffles)
    return math.ceil(max(size_bytes / LIMITS.span_bytes, documents / _SPAN_DOCUMENTS, loads))


def _documents_in(span: _Span, sources: Sequence[SourceTokens]) -> Table:
    """List a span's fragments in the order of the export."""
    listed = [timed_fragments(span[number], number, source) for number, source in enumerate(sources)]
    tables, times = zip(*listed, strict=True)
    return np.concatenate(tables).take(np.argsort(np.concatenate(times), kind="stable"))


def _sizes_in(shard_set: ShardSet, span: _Span) -> NDArray[np.int32]:
    return shard_set.sizes(_documents_in(span, shard_set.export.sources))


class _Held(NamedTuple):
    numbers: range
    documents: Table
    batch: Batch
    indexes: Integers
    """Each document's index in the batch, which lacks the dropped ones."""


class ShardReader:
    """Reads the documents of consecutive shards. It holds one span at a time, and reads each once."""

    def __init__(self, shard_set: ShardSet, spans: list[tuple[range, _Span]], extents: Sequence[ShardExtent]) -> None:
        """Each span comes with the numbers of its documents in the whole order."""
        self.shard_set, self.extents, self._spans = shard_set, extents, spans
        self._wanted = range(extents[0].first, extents[-1].reach)
        self._held: _Held | None = None

    def batches(self, extent: ShardExtent, counts: Sequence[ExportCounts]) -> Iterator[Batch]:
        """Yield the documents that a shard has any of, and count those that end in it."""
        for documents, batch in self._between(extent.first, extent.stop):
            add_counts(counts, documents, batch)
            if len(batch):
                yield batch
        yield from (batch for _, batch in self._between(extent.stop, extent.reach))

    def _between(self, first: int, stop: int) -> Iterator[tuple[Table, Batch]]:
        while first < stop:
            numbers, documents, batch, indexes = self._span_with(first)
            own = slice(first - numbers.start, min(stop, numbers.stop) - numbers.start)
            starts = bounds_of(self.shard_set.row_lengths(documents[own]))[:-1] // LIMITS.batch_tokens
            cuts = own.start + np.flatnonzero(np.diff(starts, prepend=-1, append=-1))
            for start, end in itertools.pairwise(cuts.tolist()):
                yield documents[start:end], batch[indexes[start] : indexes[end]]
            first = numbers.stop

    def _span_with(self, number: int) -> _Held:
        if self._held is None or number not in self._held.numbers:
            numbers, span = self._spans[bisect.bisect_right(self._spans, number, key=lambda pair: pair[0].stop)]
            own = range(max(numbers.start, self._wanted.start), min(numbers.stop, self._wanted.stop))
            documents = _documents_in(span, self.shard_set.export.sources)[own.start - numbers.start :][: len(own)]
            self._held = _Held(own, documents, self.shard_set.read(documents), bounds_of(documents["length"] > 0))
        return self._held


def run_here(function: Callable[[Job], Result], jobs: Iterable[Job]) -> Iterator[tuple[Job, Result]]:
    return ((job, function(job)) for job in jobs)


def _numbered_call(call: tuple[int, Callable[[Job], Result], Job]) -> Result:
    _, function, job = call
    return function(job)


def _in_order(run: Run, function: Callable[[Job], Result], jobs: Iterable[Job], at_once: int) -> Iterator[Result]:
    calls, due = zip(itertools.count(), itertools.repeat(function), jobs), 0
    for first in calls:
        early: dict[int, Result] = {}
        for (number, _, _), result in run(_numbered_call, itertools.chain([first], itertools.islice(calls, at_once))):
            early[number] = result
            while due in early:
                yield early.pop(due)
                due += 1


def _after_cuts(shard_set: ShardSet, cuts: Sequence[Cuts]) -> ShardSet:
    """Measure the sources in the tokens that its rows keep."""
    export, kept = shard_set.export, [source.kept_tokens for source in cuts]
    if not export.sources[0].rows:
        return shard_set
    draws = [Draw(source.tokens, source.share_tokens, source.drawn_tokens) for source in export.sources]
    drawn = drawn_after_cuts(draws, kept, export.has_budget) if export.split == "train" else list(kept)
    for number, (source, own) in enumerate(zip(export.sources, cuts, strict=True)):
        if source.drawn_documents:
            drawn[number] = round(own.kept_tokens * source.drawn_documents / max(own.kept_documents, 1))
    sources = [
        msgspec.structs.replace(source, tokens=tokens, drawn_tokens=max(drawn_tokens, 1))
        for source, tokens, drawn_tokens in zip(export.sources, kept, drawn, strict=True)
    ]
    return replace(shard_set, export=replace(export, sources=sources))


class Plan:
    """The order of one shard set, and where its shards lie in that."""

    def __init__(self, run: Run, shard_set: ShardSet, outlines: list[Spilled], cuts: list[Cuts]) -> None:
        self.shard_set, self.cuts, self._run, self._outlines = _after_cuts(shard_set, cuts), cuts, run, outlines
        self._span_bounds = [0]

    def _spans(self) -> Iterator[_Span]:
        return _spans(self.shard_set.export.sources, self._outlines, self.shard_set.export.seed)

    def extents(self) -> Iterator[ShardExtent]:
        """Yield the shards. It is called once."""

        def sizes() -> Iterator[NDArray[np.int32]]:
            sizes_in = functools.partial(_sizes_in, self.shard_set)
            for span_sizes in _in_order(self._run, sizes_in, self._spans(), LIMITS.spans_at_once):
                self._span_bounds.append(self._span_bounds[-1] + len(span_sizes))
                yield span_sizes

        return shard_extents(sizes(), self.shard_set.shard_rule)

    def readers(self, groups: Iterable[Sequence[ShardExtent]]) -> Iterator[ShardReader]:
        """Give a reader for each group of consecutive shards, which any worker can use."""
        numbered = zip(itertools.starmap(range, itertools.pairwise(self._span_bounds)), self._spans(), strict=False)
        held = deque([next(numbered)])
        for extents in groups:
            while held[-1][0].stop < extents[-1].reach:
                held.append(next(numbered))
                while len(held) > 1 and held[0][0].stop <= extents[0].first:
                    held.popleft()
            yield ShardReader(self.shard_set, list(held), extents)


@contextlib.contextmanager
def planning(
    run: Run, shard_sets: Sequence[ShardSet], sums: Mapping[str, FileSum], checked: bool
) -> Iterator[Sequence[Plan | ListedPlan]]:
    """Survey the sources. If `checked`, that reads all of their files, and raises DamagedFile at a fault."""
    if shard_sets[0].format.follows_trainer:
        if checked:
            deque(run(check, (summed for path in sums for summed in ranges_of(path, sums))), maxlen=0)
        yield list(map(ListedPlan, shard_sets))
        return
    if checked:
        sources = [source for shard_set in shard_sets for source in shard_set.export.sources]
        indexes = {f"{part.prefix}.idx": sums[f"{part.prefix}.idx"] for source in sources for part in source.parts}
        for ids in filter(None, (source.document_ids for source in sources)):
            indexes |= {ids.store.path(name): file for name, file in ids.files().items()}
        deque(run(check, (summed for path in indexes for summed in ranges_of(path, indexes))), maxlen=0)
    jobs = [
        [list(survey_jobs(shard_set, source, sums, checked)) for source in range(len(shard_set.export.sources))]
        for shard_set in shard_sets
    ]
    surveys = _in_order(
        run, survey, (job for sources in jobs for source in sources for job in source), _SURVEYS_AT_ONCE
    )
    with tempfile.TemporaryFile(prefix="tokenblend-") as file:
        plans = []
        for shard_set, by_source in zip(shard_sets, jobs, strict=True):
            spilled = [_spill(file, itertools.islice(surveys, len(source))) for source in by_source]
            plans.append(Plan(run, shard_set, [outlines for outlines, _ in spilled], [cuts for _, cuts in spilled]))
        yield plans


def _spill(file: IO[bytes], surveys: Iterable[Survey]) -> tuple[Spilled, Cuts]:
    """Put one source's outlines into the file, and add up its cuts."""
    total = Cuts()

    def outlines() -> Iterator[Outline]:
        for outline, cuts in surveys:
            total.merge(cuts)
            yield outline

    return spill(file, outlines()), total
