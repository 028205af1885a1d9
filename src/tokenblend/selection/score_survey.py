"""How scores are distributed over a source's first documents in sample order, and how much their filters keep."""

import functools
import sys
from collections.abc import Mapping

import msgspec
import numpy as np

from tokenblend.fs.leases import made_once
from tokenblend.hashing import key_of
from tokenblend.limits import LIMITS
from tokenblend.run.context import Context
from tokenblend.selection.candidates import Candidates
from tokenblend.selection.choosing import SourceRequest, make_order
from tokenblend.selection.filters.filter import Flags
from tokenblend.selection.scores.computing import scores_of
from tokenblend.selection.scores.filters import NotBest, calibrated, first_candidates, score_filters
from tokenblend.selection.scores.scorers import Scorer, texts_of
from tokenblend.spec.checked import Spec
from tokenblend.spec.scores import SCORES
from tokenblend.store.memos import Memo
from tokenblend.store.records import Distribution, ScoredDocument
from tokenblend.store.scores import Scores

_VERSION = 1
_BINS, _SHOWN_DOCUMENTS, EXAMPLE_CHARS = 24, 2, 300


class Survey(msgspec.Struct):
    distributions: list[Distribution]
    kept_share: float
    """Of the tokens that the other filters leave."""


def _memo(request: SourceRequest, documents: int) -> Memo[Survey]:
    uncapped = msgspec.structs.replace(request, cap=None, earlier=None)
    return request.resolved.store.memo("surveys", key_of(_VERSION, uncapped.key(), documents), Survey)


def survey(context: Context, request: SourceRequest, documents: int, force: bool = False) -> Survey:
    """Describe so many of the first documents as the run's own filters treat them."""
    memo = _memo(request, documents)
    found = None if force else memo.read()
    if found is None:
        found = _survey(context, request, documents, sys.maxsize, {}, force)
        memo.write(found)
    return found


def quick_survey(context: Context, request: SourceRequest) -> Survey:
    """Describe a few documents, also by the scores that no filter reads. A threshold is taken from so few too."""
    documents, others = LIMITS.previewed_scores, unread_scorers(context.spec, request.rules.scorers)
    return _survey(context, request, documents, documents, others, force=False)


def unread_scorers(spec: Spec, scorers: Mapping[str, Scorer]) -> dict[str, Scorer]:
    filters = (filter for source in spec.sources.values() for filter in score_filters(source, scorers))
    read = {name for filter in filters for name in filter.scorers}
    return {name: scorer for name, scorer in scorers.items() if name not in read}


def kept_share(context: Context, request: SourceRequest) -> float:
    """Measure how much of a source its scores let pass. A command that only looks takes `known_share`."""
    if context.only_looks or not request.score_filters:
        return known_share(request)[0]
    documents = LIMITS.scored_sample_documents
    if context.forces(request.resolved.source.name):
        return survey(context, request, documents, force=True).kept_share
    memo, make = _memo(request, documents), functools.partial(survey, context, request, documents)
    waiting = f"Waiting for another process to score a sample of {request.resolved.source.name}."
    return (memo.read() or made_once(context.store.leases, f"survey-{memo.key}", memo.read, make, waiting)).kept_share


def known_share(request: SourceRequest) -> tuple[float, bool]:
    """Give `kept_share` without scoring anything, and whether it is more than a guess."""
    if not request.score_filters:
        return 1.0, True
    if found := _memo(request, LIMITS.scored_sample_documents).read():
        return found.kept_share, True
    best = request.resolved.source.entry.keep_best
    return best.share if best else 1.0, False


def _survey(
    context: Context, request: SourceRequest, documents: int, most: int, others: Mapping[str, Scorer], force: bool
) -> Survey:
    resolved = request.resolved
    with context.lock_for(request.input_lock):
        memo = resolved.load_memo()
        with memo.saved_afterwards():
            order = make_order(context, request, resolved.listing, memo, force)
            left = sample = first_candidates(order, [], documents)
            distributions = [
                _describe(f"{SCORES}.{name}", sample, scores_of(sample, scorer), np.ones(len(sample), bool))
                for name, scorer in others.items()
            ]
            for filter in calibrated(request.score_filters, order, most):
                is_kept = ~filter.drops_candidates(left)
                values = {f"{SCORES}.{name}": scores_of(left, scorer) for name, scorer in filter.scorers.items()}
                if isinstance(filter, NotBest):
                    values[filter.expression] = filter.values(left)
                distributions += [_describe(name, left, own, is_kept) for name, own in values.items()]
                left = left[is_kept]
    # A source whose first documents all fail may still have others.
    share = max(int(left.lengths.sum()) / max(int(sample.lengths.sum()), 1), 0.5 / documents)
    return Survey([found for found in distributions if found], share)


def _describe(name: str, candidates: Candidates, values: Scores, is_kept: Flags) -> Distribution | None:
    finite = np.flatnonzero(np.isfinite(values))
    if not len(finite):
        return None
    ranked = finite[np.lexsort((candidates.ids[finite], is_kept[finite], values[finite]))]
    shown = {"lowest": ranked[:_SHOWN_DOCUMENTS]}
    flips = np.flatnonzero(np.diff(is_kept[ranked]))
    if 0 < len(flips) <= 2:  # with more, this score alone does not decide
        shown["near the threshold"] = np.concatenate([ranked[flip : flip + 2] for flip in flips])
    shown["highest"] = ranked[-_SHOWN_DOCUMENTS:]
    numbers, texts = np.unique(np.concatenate(list(shown.values()))), dict[int, str]()
    read = functools.partial(texts_of, candidates.fetcher.blank_job.recipe, EXAMPLE_CHARS)
    for found, own_texts in candidates[numbers].visit(read):
        texts.update(zip(numbers[found].tolist(), own_texts, strict=True))
    percentiles = np.percentile(values[finite], Distribution.PERCENTS)
    bins = np.interp(values[finite], percentiles[[0, -1]], [0, _BINS]).astype(np.intp).clip(max=_BINS - 1)
    return Distribution(
        name=name,
        documents=len(values),
        kept=int(is_kept.sum()),
        percentiles=percentiles.tolist(),
        kept_histogram=np.bincount(bins[is_kept[finite]], minlength=_BINS).tolist(),
        dropped_histogram=np.bincount(bins[~is_kept[finite]], minlength=_BINS).tolist(),
        examples=[
            ScoredDocument(
                part, float(values[number]), bool(is_kept[number]), f"{candidates.ids[number]:016x}", texts[number]
            )
            for part, own in shown.items()
            for number in own.tolist()
        ],
    )
