"""Finds where an export's shards lie, so that each can be written alone. The workers read; the driver adds up."""

import contextlib
import itertools
import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import IO, Any, TypeVar

import msgspec

from tokenblend.formats.blocks import BLOCK, Spilled, Table, whole_blocks
from tokenblend.formats.interleave import Span, spans
from tokenblend.formats.rows import Cuts, Draw, drawn_after_cuts
from tokenblend.formats.sharding import ShardPlace, shard_places
from tokenblend.formats.stream import Stream
from tokenblend.formats.survey import Survey, check, pieces_of, survey, survey_jobs
from tokenblend.fs.checksums import FileSum
from tokenblend.limits import LIMITS

Job = TypeVar("Job")
Result = TypeVar("Result")
Run = Callable[[Callable[[Any], Any], Iterable[Any]], Iterable[tuple[Any, Any]]]
"""Runs jobs as `Workers.run` does."""

# A slow job makes the results of those after it wait in the driver. These bound how many.
_SURVEYS_AT_ONCE = 1024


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

    def places(self) -> Iterator[ShardPlace]:
        """Yield the shards. It is called once."""

        def sizes() -> Iterator[Any]:
            for one in _in_order(self._run, self.stream.sizes, self._spans(), LIMITS.spans_at_once):
                self._span_bounds.append(self._span_bounds[-1] + len(one))
                yield one

        return shard_places(sizes(), self.stream.shard_rule)

    def spans_of(self, groups: Iterable[Sequence[ShardPlace]]) -> Iterator[list[tuple[range, Span]]]:
        """Give the spans that each group of consecutive shards reaches into, with the numbers of their documents."""
        numbered = zip(itertools.starmap(range, itertools.pairwise(self._span_bounds)), self._spans(), strict=False)
        held = deque([next(numbered)])
        for places in groups:
            while held[-1][0].stop < places[-1].stop + places[-1].splits_last:
                held.append(next(numbered))
                while len(held) > 1 and held[0][0].stop <= places[0].first:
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
