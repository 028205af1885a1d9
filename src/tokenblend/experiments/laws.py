"""Fits the laws that give one metric from a run's shares p, many times over, and averages them.

    no effect:            loss = c
    exponential:          loss = c + exp(t . p)
    diminishing returns:  loss = c + exp(t . p - s . log(p + 0.01)),  with s >= 0

The second is the data mixing law that Olmix uses. The third adds that the first few percent of a source do the most.
All are convex in p, so a mean of them has no local minimum to be caught in.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares
from scipy.special import expit
from scipy.stats import spearmanr

from tokenblend.arrays import Integers
from tokenblend.limits import LIMITS

Floats = NDArray[np.float64]
Form = Literal["no effect", "exponential", "diminishing returns"]

_SMALL_SHARE = 0.01
_FOLDS = 10
# In units of the losses' spread, from the lowest of them. Far below, the law is a straight line.
_FLOORS = (-0.02, -0.1, -0.3, -1.0, -3.0, -10.0)
_LOWEST_FLOOR = -30.0
_PLAUSIBLE_SLOPE = 10
"""Steeper ones need evidence. That also decides what the runs leave open, such as the effect of a fixed share."""


@dataclass(frozen=True)
class Law:
    """A floor and a sum of exponentials. One fit has one of those, and a mean of fits has them all."""

    floor: float
    scales: Floats
    slopes: Floats
    """For each exponential, t and then s."""

    def predict(self, shares: Floats) -> Floats:
        return self.floor + _exponentials(self.slopes, _terms(shares)) @ self.scales

    def gradient(self, shares: Floats) -> Floats:
        by_term = (_exponentials(self.slopes, _terms(shares)) * self.scales) @ self.slopes
        linear, logarithmic = np.split(by_term, 2)
        return linear - logarithmic / (np.maximum(shares, 0) + _SMALL_SHARE)


def mean_of(laws: Sequence[Law], weights: Floats | None = None) -> Law:
    parts = np.full(len(laws), 1 / len(laws)) if weights is None else weights
    return Law(
        float(parts @ [law.floor for law in laws]),
        np.concatenate([part * law.scales for part, law in zip(parts, laws, strict=True)]),
        np.concatenate([law.slopes for law in laws]),
    )


@dataclass(frozen=True)
class Model:
    """All that the runs say of a metric, or of the mean of several."""

    forms: dict[Form, Law]
    """Each fitted to the losses as they are."""
    trust: Floats
    """Each form's part in the mean of them."""
    resampled: list[Law]
    """That mean, fitted again to losses with other noise of the same size."""
    held_out: Floats
    """Each run's loss, as predicted by fits that saw no run with its weights."""

    @cached_property
    def fitted(self) -> Law:
        return mean_of(list(self.forms.values()), self.trust)

    @cached_property
    def law(self) -> Law:
        return mean_of(self.resampled)

    @property
    def main_form(self) -> Form:
        return list(self.forms)[int(self.trust.argmax())]


def fewest_runs(sources: int) -> int:
    """One more than the exponential law has parameters, so that a run can be held out."""
    return sources + 2


def advised_runs(sources: int) -> int:
    return 3 * (sources + 1)


def mixes_of(shares: Floats) -> Integers:
    """Number the runs' different weightings. Repeats of one with other seeds get the same number."""
    return np.unique(shares.round(5), axis=0, return_inverse=True)[1]


def rank_correlation(predicted: Floats, real: Floats) -> float:
    """Give Spearman's coefficient, or 0 if either side has no order."""
    return float(spearmanr(predicted, real).statistic) if np.ptp(predicted) and np.ptp(real) else 0.0


def fit_model(shares: Floats, losses: Floats) -> Model:
    """Fit each form that the runs are enough for, and trust it by how well it predicts held-out runs."""
    mixes = mixes_of(shares)
    forms: list[Form] = ["no effect", "exponential"]
    if len(losses) >= advised_runs(shares.shape[1]):
        forms.append("diminishing returns")
    held_out = np.array([_held_out(form, shares, losses, mixes % _FOLDS) for form in forms])
    trust = _trust(np.abs(held_out - losses) + 1e-9 * np.ptp(losses))
    fits = [_fit(form, shares, losses) for form in forms]
    model = Model({fit.form: fit.law for fit in fits}, trust, [], trust @ held_out)

    # A wild bootstrap. Errors of one run, or of one weighting, go together, so every metric gets the same signs.
    signs = np.random.RandomState(0).choice([-1, 1], (LIMITS.fit_resamples, mixes.max() + 1))[:, mixes]
    other_losses = model.fitted.predict(shares) + signs * (losses - model.held_out)
    resampled = [mean_of([fit.refined(shares, other).law for fit in fits], trust) for other in other_losses]
    return replace(model, resampled=resampled)


def _trust(errors: Floats) -> Floats:
    """Weigh the forms by their errors on held-out runs, of which each has a row.

    "No effect" is ruled out as the evidence grows, by the likelihood of Laplace's errors. The other forms never rule
    each other out: neither is the truth, and their mean ranks larger models better than the closer one alone.
    """
    means = errors.mean(axis=1)
    no_effect = float(expit(errors.shape[1] * np.log(means[1:].min() / means[0])))
    precision = np.median(errors[1:], axis=1) ** -2
    return np.append(no_effect, (1 - no_effect) * precision / precision.sum())


def _held_out(form: Form, shares: Floats, losses: Floats, folds: Integers) -> Floats:
    held_out = np.empty_like(losses)
    for fold in np.unique(folds):
        seen = folds != fold
        held_out[~seen] = _fit(form, shares[seen], losses[seen]).law.predict(shares[~seen])
    return held_out


def _terms(shares: Floats) -> Floats:
    return np.concatenate([shares, -np.log1p(np.maximum(shares, 0) / _SMALL_SHARE)], axis=-1)


def _exponentials(slopes: Floats, terms: Floats) -> Floats:
    return np.exp(np.minimum(terms @ slopes.T, 30))


@dataclass(frozen=True)
class _Fit:
    form: Form
    parameters: Floats
    """c, then t, then s if the form has it. They give the loss less `lowest`, in units of `spread`."""
    lowest: float
    spread: float

    @property
    def law(self) -> Law:
        slopes = self.parameters[1:]
        if self.form == "exponential":
            slopes = np.append(slopes, np.zeros_like(slopes))
        return Law(self.lowest + self.spread * self.parameters[0], np.array([self.spread]), slopes[None])

    def refined(self, shares: Floats, losses: Floats) -> "_Fit":
        """Go on from these parameters under Huber's loss, so that a few odd runs do not bend the law."""
        if self.form == "no effect":
            return _fit(self.form, shares, losses)
        sources, count = shares.shape[1], len(self.parameters)
        scaled, terms = (losses - self.lowest) / self.spread, _terms(shares)[:, : count - 1]
        errors_before = (self.law.predict(shares) - losses) / self.spread
        noise = max(2 * float(np.median(np.abs(errors_before))), 0.01)
        ridge = np.eye(count)[1:]
        ridge[:sources, 1 : 1 + sources] -= 1 / sources  # pulls each t to their mean, and each s to 0
        ridge *= noise / _PLAUSIBLE_SLOPE

        def errors(parameters: Floats) -> Floats:
            return np.concatenate([parameters[0] + _exponentials(parameters[1:], terms) - scaled, ridge @ parameters])

        def jacobian(parameters: Floats) -> Floats:
            slopes = _exponentials(parameters[1:], terms)[:, None] * terms
            return np.vstack([np.column_stack([np.ones(len(terms)), slopes]), ridge])

        least = np.concatenate([[_LOWEST_FLOOR], np.full(sources, -np.inf), np.zeros(count - 1 - sources)])
        found = least_squares(
            errors, self.parameters, jacobian, (least, np.inf), loss="huber", f_scale=noise, ftol=1e-4, max_nfev=40
        )
        return replace(self, parameters=found.x)


def _fit(form: Form, shares: Floats, losses: Floats) -> _Fit:
    if form == "no effect":
        return _Fit(form, np.zeros(1 + 2 * shares.shape[1]), float(np.median(losses)), spread=0)
    lowest = float(losses.min())
    spread = float(np.quantile(losses, 0.75) - lowest or np.ptp(losses) or 1)
    no_returns = np.full(0 if form == "exponential" else shares.shape[1], 1e-3)

    def start_at(floor: float) -> _Fit:
        """With c given and no s, the law is linear in logarithms."""
        slopes = np.linalg.lstsq(shares, np.log((losses - lowest) / spread - floor), rcond=1e-3)[0]
        return _Fit(form, np.concatenate([[floor], slopes, no_returns]), lowest, spread)

    start = min(map(start_at, _FLOORS), key=lambda fit: np.abs(fit.law.predict(shares) - losses).sum())
    return start.refined(shares, losses).refined(shares, losses)  # the second round knows the noise better
