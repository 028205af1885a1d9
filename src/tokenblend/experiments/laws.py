"""Fits a law that gives one metric from a run's shares p.

    exponential:          loss = c + exp(t . p)
    diminishing returns:  loss = c + exp(t . p - s . log(p + 0.01)),  with s >= 0

The first is the data mixing law that Olmix uses. The second adds that the first few percent of a source do the most.
Both are convex in p, so a mean of them has no local minimum to be caught in.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares
from scipy.stats import spearmanr

Floats = NDArray[np.float64]
Form = Literal["exponential", "diminishing returns"]

_SMALL_SHARE = 0.01
_FOLDS = 10
# In units of the losses' spread, from the lowest of them. Far below, the law is a straight line.
_FLOORS = (-0.02, -0.1, -0.3, -1.0, -3.0, -10.0)
_LOWEST_FLOOR = -30.0
_RIDGE = 1e-3
"""Decides what the runs leave open, such as the effect of a source whose share never changed."""


@dataclass(frozen=True)
class Law:
    form: Form
    parameters: Floats
    """c, then t, then s. They give the loss less `lowest`, in units of `spread`."""
    lowest: float
    spread: float

    def predict(self, shares: Floats) -> Floats:
        return self.lowest + self.spread * (
            self.parameters[0] + _above_floor(self.parameters, _terms(self.form, shares))
        )


@dataclass(frozen=True)
class CheckedLaw:
    law: Law
    held_out: Floats
    """Each run's loss, as predicted by a fit that did not see that run."""


def fewest_runs(sources: int) -> int:
    """One more than the exponential law has parameters, so that a run can be held out."""
    return sources + 2


def advised_runs(sources: int) -> int:
    return 3 * (sources + 1)


def best_law(shares: Floats, losses: Floats) -> CheckedLaw:
    """Fit the form that better predicts held-out runs. The larger needs enough runs, and must win clearly."""
    simple = _cross_validated("exponential", shares, losses)
    if len(losses) < advised_runs(shares.shape[1]):
        return simple
    larger = _cross_validated("diminishing returns", shares, losses)
    simple_error, larger_error = (np.abs(one.held_out - losses).mean() for one in (simple, larger))
    return larger if larger_error < 0.95 * simple_error else simple


def rank_correlation(predicted: Floats, real: Floats) -> float:
    """Give Spearman's coefficient, or 0 if either side has no order."""
    return float(spearmanr(predicted, real).statistic) if np.ptp(predicted) and np.ptp(real) else 0.0


def _cross_validated(form: Form, shares: Floats, losses: Floats) -> CheckedLaw:
    folds = np.arange(len(losses)) % _FOLDS
    held_out = np.empty_like(losses)
    for fold in np.unique(folds):
        seen = folds != fold
        held_out[~seen] = _fit(form, shares[seen], losses[seen]).predict(shares[~seen])
    return CheckedLaw(_fit(form, shares, losses), held_out)


def _terms(form: Form, shares: Floats) -> Floats:
    if form == "exponential":
        return shares
    return np.concatenate([shares, -np.log1p(np.maximum(shares, 0) / _SMALL_SHARE)], axis=-1)


def _above_floor(parameters: Floats, terms: Floats) -> Floats:
    return np.exp(np.minimum(terms @ parameters[1:], 30))


def _fit(form: Form, shares: Floats, losses: Floats) -> Law:
    """Fit under Huber's loss, so that a few odd runs do not bend the law."""
    lowest = float(losses.min())
    spread = float(np.quantile(losses, 0.75) - lowest or np.ptp(losses) or 1)
    scaled, terms, sources = (losses - lowest) / spread, _terms(form, shares), shares.shape[1]
    ridge = _RIDGE * np.eye(1 + terms.shape[1])[1:]
    ridge[:sources, 1 : 1 + sources] -= _RIDGE / sources  # pulls each t to their mean, and each s to 0

    def errors(parameters: Floats) -> Floats:
        return np.concatenate([parameters[0] + _above_floor(parameters, terms) - scaled, ridge @ parameters])

    def jacobian(parameters: Floats) -> Floats:
        slopes = _above_floor(parameters, terms)[:, None] * terms
        return np.vstack([np.column_stack([np.ones(len(terms)), slopes]), ridge])

    def start_at(floor: float) -> Floats:
        """With c given and no s, the law is linear in logarithms."""
        slopes = np.linalg.lstsq(shares, np.log(scaled - floor), rcond=1e-3)[0]
        return np.concatenate([[floor], slopes, np.full(terms.shape[1] - sources, 1e-3)])

    parameters = min(map(start_at, _FLOORS), key=lambda start: np.abs(errors(start)).sum())
    least = np.concatenate([[_LOWEST_FLOOR], np.full(sources, -np.inf), np.zeros(terms.shape[1] - sources)])
    for _ in range(2):  # the second round knows the noise better
        noise = max(2 * float(np.median(np.abs(errors(parameters)[: len(scaled)]))), 0.01)
        parameters = least_squares(
            errors, parameters, jacobian, (least, np.inf), loss="huber", f_scale=noise, ftol=1e-4, max_nfev=100
        ).x
    return Law(form, parameters, lowest, spread)
