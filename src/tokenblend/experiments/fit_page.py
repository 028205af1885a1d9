"""Renders a fit as one page that needs no network. Jinja escapes every value that it shows."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import jinja2
import numpy as np

from tokenblend.experiments.laws import Floats, Law, Model
from tokenblend.experiments.runs import Runs
from tokenblend.results import CrossValidation, FitResult
from tokenblend.wording import short_count, some_of

_STEP_SHARE = 0.1


@dataclass(frozen=True)
class _Scatter:
    title: str
    law: str | None
    cross_validation: CrossValidation
    low: float
    high: float
    points: list[tuple[str, float, float]]
    """Each run's name, real loss and predicted loss."""


def render_fit(result: FitResult, runs: Runs, models: Mapping[str, Model]) -> str:
    scatters = [
        _scatter(fit.name, fit.law, fit.cross_validation, runs, runs.losses[fit.name], models[fit.name].held_out)
        for fit in result.metrics
    ]
    baseline = np.array(list(result.baseline.weights.values()))
    effects = {metric: _source_effects(model.law, baseline) for metric, model in models.items()}
    rows = [(fit.name, effects[fit.name], fit.cross_validation.mean_error) for fit in result.metrics]
    if len(models) > 1:
        held_out = np.mean([model.held_out for model in models.values()], axis=0)
        scatters.insert(0, _scatter("Mean of all", None, result.cross_validation, runs, runs.mean_losses, held_out))
        rows.insert(0, ("Mean of all", np.mean(list(effects.values()), axis=0), result.cross_validation.mean_error))
    names = list(models)
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"short": short_count, "percent": "{:.1%}".format, "loss": "{:#.4g}".format}
    return environment.from_string(Path(__file__).with_name("fit_page.html.jinja").read_text("utf-8")).render(
        result=result,
        verdict=verdict_of(result),
        metric=names[0] if len(names) == 1 else f"the mean of {some_of(names, 20)}",
        sources=runs.sources,
        ranges=dict(zip(runs.sources, zip(runs.shares.min(axis=0), runs.shares.max(axis=0), strict=True), strict=True)),
        scatters=scatters,
        # Changes that are far below the fit's error stay pale.
        effects=[(metric, changes, max(np.abs(changes).max(), error) or 1) for metric, changes, error in rows],
        untried=(_shifted(baseline).diagonal() > runs.shares.max(axis=0)).tolist(),
        step_share=_STEP_SHARE,
    )


def verdict_of(result: FitResult) -> tuple[str, str]:
    """Word the verdict, and the reason for it."""
    gain = result.gain
    size = f"{gain.mean:#.2g} (95% interval: {gain.low:#.2g} to {gain.high:#.2g})"
    if result.verdict == "change":
        return "Change the weights", f"The candidate's loss is below the baseline's by {size}."
    return "Keep the baseline", f"The best weights that were found gain {size}, which is not clear of the noise."


def _shifted(baseline: Floats) -> Floats:
    """Give a row for each source: the baseline, with a tenth of its tokens replaced by that source."""
    return (1 - _STEP_SHARE) * baseline + _STEP_SHARE * np.eye(len(baseline))


def _source_effects(law: Law, baseline: Floats) -> Floats:
    return law.predict(_shifted(baseline)) - law.predict(baseline)


def _scatter(
    title: str, law: str | None, cross_validation: CrossValidation, runs: Runs, real: Floats, held_out: Floats
) -> _Scatter:
    # A wild prediction is drawn at the edge, so that it does not squeeze the others into a corner.
    near = np.clip(held_out, real.min() - np.ptp(real) / 4, real.max() + np.ptp(real) / 4)
    low, high = min(real.min(), near.min()), max(real.max(), near.max())
    points = list(zip(runs.names, real.tolist(), held_out.tolist(), strict=True))
    return _Scatter(title, law, cross_validation, low, high if high > low else low + 1, points)
