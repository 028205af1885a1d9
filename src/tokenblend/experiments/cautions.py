"""Says when a fit or its proposal should not be trusted."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from tokenblend.experiments.laws import Floats, Model, advised_runs, rank_correlation
from tokenblend.experiments.proposal import untried_directions
from tokenblend.experiments.runs import Runs
from tokenblend.wording import some_of

_POOR_SPEARMAN = 0.7
_NEAR_SHARE = 0.02


def about_runs(runs: Runs) -> Iterator[str]:
    if len(runs.names) < (advised := advised_runs(len(runs.sources))):
        yield (
            f"Too few runs to trust: {len(runs.names)} for {len(runs.sources)} sources, where {advised} or more are "
            "advised. Train more variants."
        )
    if len(untried := untried_directions(runs.shares)):
        tied = some_of(name for name, part in zip(runs.sources, np.abs(untried).max(axis=0), strict=True) if part > 0.4)
        yield (
            f"The runs never changed some shares, or changed them only together{f' ({tied})' if tied else ''}. The "
            "fit cannot tell what those do, so the proposal keeps that as it was where the limits allow."
        )
    spreads = {metric: float(np.subtract(*np.quantile(losses, [0.9, 0.1]))) for metric, losses in runs.losses.items()}
    widest = max(spreads, key=spreads.__getitem__)
    if len(spreads) > 1 and spreads[widest] > 10 * (sum(spreads.values()) - spreads[widest]):
        yield (
            f"`{widest}` varies over ten times as much as the other metrics together, so it alone decides the "
            "proposal. If it is no loss, or has other units, choose the metrics with --metric."
        )


def about_models(runs: Runs, models: Mapping[str, Model]) -> Iterator[str]:
    ranked = {metric: rank_correlation(model.held_out, runs.losses[metric]) for metric, model in models.items()}
    if poor := [f"{metric} ({value:.2f})" for metric, value in ranked.items() if value < _POOR_SPEARMAN]:
        yield f"The fit is poor, by Spearman on held-out runs, where 1 is perfect and 0 is chance: {some_of(poor)}."
    odd = np.zeros(len(runs.names), bool)
    for metric, model in models.items():
        losses = runs.losses[metric]
        low, high = np.quantile(losses, [0.1, 0.9], method="nearest")
        odd |= losses - np.maximum(model.held_out, high) > 3 * (high - low)
    if odd.any():
        yield (
            f"Some runs have a far higher loss than their weights explain: {some_of(np.array(runs.names)[odd])}. "
            "If they diverged, remove their rows."
        )


def about_range(runs: Runs, what: str, shares: Floats) -> Iterator[str]:
    """The baseline may be anywhere, and `max_epochs` may leave a proposal no room among the runs."""
    least, most = runs.shares.min(axis=0), runs.shares.max(axis=0)
    outside = [
        f"{runs.sources[at]} at {shares[at]:.1%} (the runs had {least[at]:.1%} to {most[at]:.1%})"
        for at in np.flatnonzero(_distance_outside(runs, shares) > _NEAR_SHARE)
    ]
    if outside:
        yield f"The {what} lies outside what was sampled: {some_of(outside)}. Its loss is a guess, so add runs with it."


def about_predictions(runs: Runs, names: Sequence[str], shares: Floats) -> Iterator[str]:
    if far := [name for name, row in zip(names, shares, strict=True) if _distance_outside(runs, row).max() > 0.1]:
        yield f"Some predictions are guesses, since their weights lie far outside what was sampled: {some_of(far)}."


def _distance_outside(runs: Runs, shares: Floats) -> Floats:
    return np.maximum(runs.shares.min(axis=0) - shares, shares - runs.shares.max(axis=0))
