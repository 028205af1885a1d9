"""The filters that read scores: what is left of a `where` once the fields have been tested, and `keep_best`."""

import functools
import math
import sys
from collections.abc import Callable, Mapping, Sequence

import msgspec
import numpy as np
from numpy.typing import NDArray

from tokenblend.errors import DataError
from tokenblend.hashing import key_of, mix
from tokenblend.limits import LIMITS
from tokenblend.selection.candidates import Candidates, OfChunk
from tokenblend.selection.catalog import Catalog
from tokenblend.selection.costly import CostlyFilter
from tokenblend.selection.filter_check import check_filter
from tokenblend.selection.filters.expression import Record, compile_filter, compile_number
from tokenblend.selection.filters.filter import Flags
from tokenblend.selection.filters.where import Where
from tokenblend.selection.scores.computing import scores_of
from tokenblend.selection.scores.scorers import Scorer, records_of
from tokenblend.selection.take import read_indexes, take
from tokenblend.selection.walk import SampleOrder
from tokenblend.sources.segments import Segment
from tokenblend.spec.scores import SCORES, paths_in, scores_in
from tokenblend.spec.tree import Source
from tokenblend.store.options import Recipe
from tokenblend.store.scores import Scores

_VALUES_A_JOB = 8192
_LEAST_KEPT = 100
"""Of the sample from which a threshold is taken. That makes a small share right to about a tenth."""
_Compile = Callable[[str, tuple[str, ...]], Callable[[Record], float]]


def _compile_condition(source: str, content_fields: tuple[str, ...]) -> Callable[[Record], float]:
    truth = compile_filter(source, content_fields).truth
    return lambda record: bool(truth(record))


class _Evaluation(msgspec.Struct, frozen=True):
    """Works an expression out, in a worker. The scores have a row for each document, and a column for each name."""

    compile: _Compile
    expression: str
    names: list[str]
    recipe: Recipe

    def of_scores(self, job: tuple[int, Scores]) -> Scores:
        _, scores = job
        return self._values([{}] * len(scores), scores, ())

    def of_segment(self, segment: Segment, chunk: OfChunk) -> Scores:
        return self._values(records_of(self.recipe, segment, chunk.lines), chunk.values, segment.content_fields)

    def _values(self, records: list[Record], scores: Scores, content_fields: tuple[str, ...]) -> Scores:
        if self.names:
            rows = np.where(np.isnan(scores), np.array(None), scores).tolist()
            named = (dict(zip(self.names, row, strict=True)) for row in rows)
            records = [record | {SCORES: own} for record, own in zip(records, named, strict=True)]
        return np.fromiter(map(self.compile(self.expression, content_fields), records), np.float64)


class ScoreFilter(CostlyFilter, frozen=True):
    expression: str
    scorers: dict[str, Scorer]
    """Those that it reads."""

    def key(self) -> str:
        scorers = {name: scorer.key for name, scorer in self.scorers.items()}
        return key_of(self.reason, self.version, self.expression, scorers)

    def calibrated(self, first: Callable[[int], Candidates], catalog: Catalog) -> "ScoreFilter":
        """Give the filter to apply to a source. `first` gives so many of the documents that will reach it."""
        raise NotImplementedError

    def _evaluate(self, compile: _Compile, candidates: Candidates) -> Scores:
        scores, values = np.empty((len(candidates), len(self.scorers))), np.empty(len(candidates))
        for column, scorer in enumerate(self.scorers.values()):
            scores[:, column] = scores_of(candidates, scorer)
        evaluation = _Evaluation(compile, self.expression, list(self.scorers), candidates.fetcher.blank_job.recipe)
        fields = tuple(name for name in compile_filter(self.expression).fields if name != SCORES or not self.scorers)
        if fields:
            for numbers, found in candidates.visit(evaluation.of_segment, fields, scores):
                values[numbers] = found
        else:
            jobs = ((start, scores[start : start + _VALUES_A_JOB]) for start in range(0, len(scores), _VALUES_A_JOB))
            for (start, _), found in candidates.fetcher.context.workers.run(evaluation.of_scores, jobs):
                values[start : start + len(found)] = found
        return values


class ScoreCondition(ScoreFilter, frozen=True):
    reason = Where.reason

    def calibrated(self, first: Callable[[int], Candidates], catalog: Catalog) -> ScoreFilter:
        for path in paths_in(self.expression):
            if path and path[0] != SCORES:  # a misspelt field would have the whole source scored in vain
                check_filter(f"record{''.join(f'[{step!r}]' for step in path)} is defined", catalog)
        return self

    def drops_candidates(self, candidates: Candidates) -> Flags:
        return np.asarray(self._evaluate(_compile_condition, candidates) == 0)


class NotBest(ScoreFilter, frozen=True):
    """Ranks documents by their values, and equal ones by a hash of their ids. One without a value is never kept."""

    reason = "not_best"
    share: float
    least_value: float = -math.inf
    least_lot: int = 0
    """These two are of the worst document that is kept of the source's first."""

    def key(self) -> str:
        return key_of(super().key(), self.share, self._sample_documents)

    @property
    def _sample_documents(self) -> int:
        return max(LIMITS.scored_sample_documents, math.ceil(_LEAST_KEPT / self.share))

    def values(self, candidates: Candidates) -> Scores:
        return self._evaluate(compile_number, candidates)

    def calibrated(self, first: Callable[[int], Candidates], catalog: Catalog) -> ScoreFilter:
        sample = first(self._sample_documents)
        values = self.values(sample)
        has_value = ~np.isnan(values)
        if len(sample) and not has_value.any():
            raise DataError(
                f"`keep_best`: `{self.expression}` is no number for any of the source's first {len(sample):,} "
                "documents. Correct `by`, where a score is scores.NAME, or give this source `keep_best: null`."
            )
        values, lots = values[has_value], _lots(sample[has_value])
        kept = max(1, round(self.share * len(values)))
        if kept >= len(values):
            return self
        worst = np.lexsort((lots, values))[-kept]
        return msgspec.structs.replace(self, least_value=float(values[worst]), least_lot=int(lots[worst]))

    def drops_candidates(self, candidates: Candidates) -> Flags:
        values = self.values(candidates)
        wins_tie = (values == self.least_value) & (_lots(candidates) >= np.uint64(self.least_lot))
        return np.asarray(~((values > self.least_value) | wins_tie))


def _lots(candidates: Candidates) -> NDArray[np.uint64]:
    """Not the ids themselves, by which `validation` takes its fraction."""
    return mix(candidates.ids)


def score_filters(source: Source, scorers: Mapping[str, Scorer]) -> list[ScoreFilter]:
    """Make a source's, in the order in which they are asked. Without `scorers`, the name is a field's."""

    def read_by(expression: str) -> dict[str, Scorer]:
        return {name: scorers[name] for name in scores_in(expression) if scorers}

    filters, best = list[ScoreFilter](), source.entry.keep_best
    if source.score_where:
        filters.append(ScoreCondition(source.score_where, read_by(source.score_where)))
    if best:
        filters.append(NotBest(best.by, read_by(best.by), best.share))
    return filters


def calibrated(filters: Sequence[ScoreFilter], order: SampleOrder, most: int = sys.maxsize) -> list[ScoreFilter]:
    """Fit the filters to the first documents of a source's order, `most` at most. No cap moves those."""

    def first(earlier: Sequence[ScoreFilter], documents: int) -> Candidates:
        return first_candidates(order, earlier, min(documents, most))

    ready: list[ScoreFilter] = []
    for filter in filters:
        ready.append(filter.calibrated(functools.partial(first, ready), order.catalog))
    return ready


def first_candidates(order: SampleOrder, filters: Sequence[ScoreFilter], documents: int) -> Candidates:
    rows = {used.chunk.address: used.row for used in take(order, filters, None, documents).consumed if used.row}
    indexes = read_indexes(order.fetcher, (row.key for row in rows.values()))
    chunks = [
        (address, index, np.flatnonzero(row.chosen(len(index.lines))))
        for (address, row), index in zip(rows.items(), indexes, strict=True)
    ]
    return Candidates.of(order.fetcher, chunks)
