"""Finds the shares with the lowest predicted loss."""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import Bounds, LinearConstraint, minimize

from tokenblend.errors import TokenblendError
from tokenblend.experiments.laws import Floats, Law

_NO_CHANGE = 5e-4
"""Shares that deviate less than this over the runs differ only by rounding."""
_DIGITS = 6


def mean_prediction(laws: Sequence[Law], shares: Floats) -> Floats:
    return np.mean([law.predict(shares) for law in laws], axis=0)


def untried_directions(tried: Floats) -> Floats:
    """Give the changes of the shares that no run made, such as to a source or a group whose share was fixed."""
    sources = tried.shape[1]
    # The sum never changes either, but it has a constraint of its own.
    variances, directions = np.linalg.eigh(np.cov(tried, rowvar=False) + np.ones((sources, sources)))
    return directions.T[variances < _NO_CHANGE**2]


def propose(laws: Sequence[Law], tried: Floats, limits: Floats) -> Floats:
    """Minimize the mean of the laws, with each share at most its limit. The limits must sum to 1 or more.

    Unless the limits forbid it, what the runs never changed stays as it was, and no share goes far from those
    that were tried: the law could give everything to a source that was always small, or drop one that was always there.
    """
    near = np.minimum(limits, np.maximum(2 * tried.max(axis=0), tried.max(axis=0) + 0.05))
    usual, untried = tried.mean(axis=0), untried_directions(tried)
    spread = float(np.mean([law.spread for law in laws]))
    whole = LinearConstraint(np.ones(len(usual)), 1, 1)
    unchanged = [LinearConstraint(untried, untried @ usual, untried @ usual)] if len(untried) else []
    least = np.clip(np.minimum(tried.min(axis=0) / 2, tried.min(axis=0) - 0.05), 0, limits)
    for most, constraints in ((near, [whole, *unchanged]), (near, [whole]), (limits, [whole])):
        found = minimize(
            lambda shares: mean_prediction(laws, shares) / spread,
            np.minimum(usual, most),
            method="SLSQP",
            jac="3-point",
            bounds=Bounds(least, most),
            constraints=constraints,
            options={"maxiter": 1000, "ftol": 1e-10},
        )
        if found.success:
            return _rounded(found.x, limits)
    raise TokenblendError(f"Found no best weights ({found.message}). Check the losses for runs that diverged.")


def _rounded(shares: Floats, limits: Floats) -> Floats:
    """Round to a few digits, with the sum still 1 and no share over its limit."""
    rounded = np.clip(shares.round(_DIGITS), 0, limits)
    rest = 1 - rounded.sum()
    room = (limits - rounded) * (rounded > 0) if rest > 0 else rounded
    rounded[room.argmax()] += min(rest, room.max())
    return rounded.round(12) + 0.0  # no -0.0
