"""Gives candidates their scores: from the cache, or else from the scorer's workers.

The ordinary workers read the input, and leave what is to be scored in the store. So a model's workers read no input,
the driver sees no text, and a job is small whatever the files are like.
"""

import functools
import itertools
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenblend.arrays import bounds_of
from tokenblend.fs.folder import Folder
from tokenblend.limits import LIMITS
from tokenblend.selection.candidates import Candidates, Numbers, OfChunk
from tokenblend.selection.scores.scorers import Scorer
from tokenblend.sources.files import InputFile
from tokenblend.sources.mapping import place_of_row
from tokenblend.sources.segments import Segment
from tokenblend.store.options import Recipe
from tokenblend.store.scores import ScoreCache, Scores


class _Inputs(NamedTuple):
    """Some candidates of one segment, whose inputs lie end to end in a file of the store."""

    name: str
    bounds: NDArray[np.int64]
    file: InputFile
    range_start: int
    first_line: int | None
    lines: list[int]


@dataclass(frozen=True)
class _Job:
    scorer: Scorer
    folder: Folder
    parts: list[_Inputs]
    numbers: Numbers
    """Of its candidates, among those that the cache lacks."""


def scores_of(candidates: Candidates, scorer: Scorer) -> Scores:
    if not len(candidates):
        return np.empty(0)
    context = candidates.fetcher.context
    hashes, firsts, places = np.unique(scorer.hashes(candidates), return_index=True, return_inverse=True)
    is_forced = scorer.is_forced_too and candidates.fetcher.blank_job.force
    with context.lock_for(f"scores {scorer.key}"):  # so that what two sources share is scored once
        if (scorer.key, is_forced) not in context.score_caches:
            context.score_caches[scorer.key, is_forced] = ScoreCache(context.store.scores(scorer.key), is_forced)
        cache = context.score_caches[scorer.key, is_forced]
        scores, is_found = cache.find(hashes)
        missing = np.flatnonzero(~is_found)
        try:
            for numbers, computed in _compute(candidates[firsts[missing]], scorer):
                scores[missing[numbers]] = computed
                cache.add(hashes[missing[numbers]], computed)
        finally:
            cache.save()
    return scores[places]


def _compute(candidates: Candidates, scorer: Scorer) -> Iterator[tuple[Numbers, Scores]]:
    if not len(candidates):
        return  # and start no worker
    fetcher, written = candidates.fetcher, list[str]()
    folder, progress = fetcher.context.store.memos("to-score"), fetcher.progress
    leave = functools.partial(_leave_inputs, scorer, fetcher.blank_job.recipe, folder)

    def left() -> Iterator[tuple[Numbers, _Inputs]]:
        for numbers, inputs in candidates.visit(leave, scorer.filter_fields):
            written.append(inputs.name)
            yield numbers, inputs

    progress.begin_scoring(len(candidates))
    try:
        for job, scores in scorer.workers(fetcher.context).run(_score, _jobs(scorer, folder, left())):
            progress.scored += len(scores)
            fetcher.counts.note_scored(fetcher.context.spec.stage, candidates.ids[job.numbers])
            yield job.numbers, scores
    finally:
        folder.delete(*written)


def _leave_inputs(scorer: Scorer, recipe: Recipe, folder: Folder, segment: Segment, chunk: OfChunk) -> _Inputs:
    inputs, name = scorer.inputs(recipe, segment, chunk), uuid.uuid4().hex
    folder.write(name, *inputs, durable=False)
    bounds = bounds_of(np.array([len(input) for input in inputs]))
    return _Inputs(name, bounds, chunk.file, chunk.address.range_start, segment.first_line, chunk.lines)


def _jobs(scorer: Scorer, folder: Folder, left: Iterable[tuple[Numbers, _Inputs]]) -> Iterator[_Job]:
    """Cut and join the segments' inputs into jobs of even size."""
    parts, held, held_bytes = list[_Inputs](), list[Numbers](), 0
    for numbers, inputs in left:
        start = 0
        while start < len(numbers):
            full = inputs.bounds[start] + LIMITS.scoring_job_bytes - held_bytes
            stop = min(int(inputs.bounds.searchsorted(full)), len(numbers))
            parts.append(inputs._replace(bounds=inputs.bounds[start : stop + 1], lines=inputs.lines[start:stop]))
            held.append(numbers[start:stop])
            held_bytes += int(inputs.bounds[stop] - inputs.bounds[start])
            start = stop
            if held_bytes >= LIMITS.scoring_job_bytes:
                yield _Job(scorer, folder, parts, np.concatenate(held))
                parts, held, held_bytes = [], [], 0
    if parts:
        yield _Job(scorer, folder, parts, np.concatenate(held))


def _score(job: _Job) -> Scores:
    def read(part: _Inputs) -> list[bytes]:
        data = job.folder.read(part.name, int(part.bounds[0]), int(part.bounds[-1]))
        return [data[start:end] for start, end in itertools.pairwise((part.bounds - part.bounds[0]).tolist())]

    def place_of(number: int) -> str:
        part, line = [(part, line) for part in job.parts for line in part.lines][number]
        return place_of_row(part.file, part.range_start, part.first_line, line)

    return job.scorer.score([input for inputs in job.folder.each(read, job.parts) for input in inputs], place_of)
