"""Finds the best shares that the runs support, and how much they gain over the baseline."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from scipy.optimize import Bounds, LinearConstraint, minimize
from scipy.stats import t as student

from tokenblend.errors import TokenblendError
from tokenblend.experiments.laws import Floats, Law, Model, mean_of, mixes_of
from tokenblend.experiments.runs import Runs
from tokenblend.results import Gain

_CONFIDENCE = 0.95
_NO_CHANGE = 5e-4
"""Shares that deviate less than this over the runs differ only by rounding."""
_SMALL_SHARE = 0.01
"""Added to every share in the distance from the baseline, so that a source which that leaves out is within reach."""
_DIGITS = 6


@dataclass(frozen=True)
class Candidate:
    """The best weights that were found. They are proposed only if their gain is clear."""

    shares: Floats
    gain: Gain
    gains: dict[str, Gain]
    """By metric."""


def untried_directions(tried: Floats) -> Floats:
    """Give the changes of the shares that no run made, such as to a source or a group whose share was fixed."""
    sources = tried.shape[1]
    # The sum never changes either, but it has a constraint of its own.
    variances, directions = np.linalg.eigh(np.cov(tried, rowvar=False) + np.ones((sources, sources)))
    return directions.T[variances < _NO_CHANGE**2]


def find_candidate(runs: Runs, models: Mapping[str, Model], baseline: Floats, limits: Floats) -> Candidate:
    """Find the best shares within the limits, which must sum to 1 or more.

    The best of many weightings owes part of its lead to noise. So the search is repeated with each resampled fit,
    whose truth is known: it is the first fit. What those searches promise in excess is taken off the gain.
    """
    held_out = np.mean([model.held_out for model in models.values()], axis=0)
    pull = float(np.median(np.abs(held_out - runs.mean_losses)))
    search = _Search(runs.shares, baseline, limits, pull, float(np.ptp(runs.mean_losses)) or 1)
    best = _rounded(search.best(mean_of([model.law for model in models.values()])), limits)
    resampled = zip(*(model.resampled for model in models.values()), strict=True)
    other_bests = [search.best(mean_of(laws)) for laws in resampled]

    def gain_at(law: Law, shares: Floats) -> float:
        return float(law.predict(baseline) - law.predict(shares))

    estimates, disagreements = {}, {}
    for metric, model in models.items():
        pairs = zip(model.resampled, other_bests, strict=True)
        excess = np.array([gain_at(law, shares) - gain_at(model.fitted, shares) for law, shares in pairs])
        estimates[metric] = gain_at(model.fitted, best) - excess
        by_form = np.array([gain_at(law, best) for law in model.forms.values()])
        disagreements[metric] = math.sqrt(model.trust @ (by_form - model.trust @ by_form) ** 2)
    freedom = max(int(mixes_of(runs.shares).max()) - len(baseline), 1)
    gains = {metric: _interval(estimates[metric], disagreements[metric], freedom) for metric in models}
    overall = _interval(np.mean(list(estimates.values()), axis=0), np.mean(list(disagreements.values())), freedom)
    return Candidate(best, overall, gains)


def _interval(estimates: Floats, disagreement: float | np.floating, freedom: int) -> Gain:
    """`disagreement` is between the forms of the law. No resampling shows it."""
    error = math.hypot(estimates.std(ddof=1), disagreement)
    mean, half = float(estimates.mean()), error * float(student.ppf((1 + _CONFIDENCE) / 2, freedom))
    return Gain(mean=mean, low=mean - half, high=mean + half)


@dataclass(frozen=True)
class _Search:
    tried: Floats
    baseline: Floats
    limits: Floats
    pull: float
    """The loss that one nat of divergence from the baseline must win. A fit that errs more is held closer."""
    spread: float
    """Of the losses. The optimizer's tolerance is in this unit."""

    def best(self, law: Law) -> Floats:
        """Unless the limits forbid it, each share stays within those that were tried, and so does what none changed."""
        usual, untried = self.tried.mean(axis=0), untried_directions(self.tried)
        least, most = (np.minimum(self.limits, end) for end in (self.tried.min(axis=0), self.tried.max(axis=0)))
        # The optimizer stalls on a share that both its bounds and a constraint hold still.
        slack = np.where(most - least < _NO_CHANGE, _NO_CHANGE, 0)
        least, most = np.maximum(least - slack, 0), np.minimum(most + slack, self.limits)
        whole = LinearConstraint(np.ones(len(usual)), 1, 1)
        unchanged = [LinearConstraint(untried, untried @ usual, untried @ usual)] if len(untried) else []

        def cost(shares: Floats) -> tuple[float, Floats]:
            ratios = np.log((shares + _SMALL_SHARE) / (self.baseline + _SMALL_SHARE))
            value = law.predict(shares) + self.pull * (shares + _SMALL_SHARE) @ ratios
            return float(value) / self.spread, (law.gradient(shares) + self.pull * (ratios + 1)) / self.spread

        for upper, constraints in ((most, [whole, *unchanged]), (most, [whole]), (self.limits, [whole])):
            found = minimize(
                cost,
                np.clip(usual, least, upper),
                method="SLSQP",
                jac=True,
                bounds=Bounds(least, upper),
                constraints=constraints,
                options={"maxiter": 300, "ftol": 1e-9},
            )
            if found.success:
                return found.x
        raise TokenblendError(f"Found no best weights ({found.message}). Check the losses for runs that diverged.")


def _rounded(shares: Floats, limits: Floats) -> Floats:
    """Round to a few digits, with the sum still 1 and no share over its limit."""
    rounded = np.clip(shares.round(_DIGITS), 0, limits)
    rest = 1 - rounded.sum()
    room = (limits - rounded) * (rounded > 0) if rest > 0 else rounded
    rounded[room.argmax()] += min(rest, room.max())
    return rounded.round(12) + 0.0  # no -0.0
