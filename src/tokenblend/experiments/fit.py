"""From the weights and losses of small runs to proposed weights."""

import math
import os
from collections.abc import Mapping, Sequence

import numpy as np

from tokenblend.errors import BlendFileError, explaining, redact
from tokenblend.experiments import cautions
from tokenblend.experiments.base_blend import index_beside, load_base, measure_base, next_round, unlike_the_sweep
from tokenblend.experiments.fit_page import render_fit
from tokenblend.experiments.laws import Floats, Model, fit_model, mean_of, rank_correlation
from tokenblend.experiments.proposal import find_candidate
from tokenblend.experiments.proposal_files import ProposalFiles, weights_alone
from tokenblend.experiments.runs import Runs, join_runs
from tokenblend.experiments.tables import read_shares, read_table
from tokenblend.results import Baseline, CrossValidation, FitResult, Gain, MetricFit
from tokenblend.spec.loading import absolute
from tokenblend.wording import counted

Location = str | os.PathLike[str]
_SAME_SHARE = 1e-3
_CONFIRM = "The gain is that of the small runs. If you can, confirm it once at a larger size."
_MOST_MORE_RUNS = 10
"""As a multiple of those so far. A gain that needs more is not worth the search."""


@explaining()
def fit(
    weights: Location,
    losses: Location,
    /,
    *,
    metrics: str | Sequence[str] = (),
    blend: Location | None = None,
    output: Location | None = None,
    predict: Location | None = None,
) -> FitResult:
    """Fit each metric, and propose the weights with the lowest mean of them, if they clearly beat the baseline.

    `weights` and `losses` are tables whose first column names the run. `metrics` are columns of `losses`; by default
    all. `blend` is the blend file whose weights are the baseline, and whose budget and `max_epochs` limit the proposal;
    by default, that of the sweep which wrote `weights`. With `output`, the proposal is written there as a blend file,
    with a page beside it. `predict` is another table of weights, whose losses to predict.
    """
    weights_url, losses_url = (absolute(os.fspath(table), os.getcwd()) for table in (weights, losses))
    if weights_url == losses_url:
        raise BlendFileError("The weights and the losses must be two tables, each with the run in its first column.")
    tables = read_table(weights_url), read_table(losses_url)
    index = index_beside(weights_url)
    spec = load_base(blend, index, weights_url)
    if files := None if output is None else ProposalFiles(output):
        files.check(spec)
    sources = [source.name for source in spec.whole_tree.leaves()] if spec else None
    runs = join_runs(*tables, [metrics] if isinstance(metrics, str) else metrics, sources)
    asked_names, asked_shares = _rows_to_predict(predict, runs.sources)
    base = measure_base(spec, runs.sources) if spec else None
    limits = base.limits() if base else {}
    baseline = _baseline(runs, (base.swept_shares(index) or base.own_shares()) if base else {})

    models = {metric: fit_model(runs.shares, values) for metric, values in runs.losses.items()}
    law = mean_of([model.law for model in models.values()])
    candidate = find_candidate(runs, models, baseline, np.array([limits.get(name, 1.0) for name in runs.sources]))
    is_clear = candidate.gain.low > 0 and bool(np.abs(candidate.shares - baseline).max() > _SAME_SHARE)
    proposal = candidate.shares if is_clear else baseline
    shares = runs.by_source(proposal)
    overall = _cross_validation(np.mean([model.held_out for model in models.values()], axis=0), runs.mean_losses)
    fits = [
        _metric_fit(metric, model, runs, baseline, candidate.gains[metric], is_clear, asked_shares)
        for metric, model in models.items()
    ]
    best = int(runs.mean_losses.argmin())
    advice = _CONFIRM
    if not is_clear:
        advice, more = _how_to_settle(candidate.gain, len(runs.names))
        if spec and index.variants:
            command = next_round(spec, index, weights_url, files.blend_file if files else None, more)
            advice += f" To add {counted(more, 'run')}:\n{command}"
    result = FitResult(
        verdict="change" if is_clear else "keep",
        advice=advice,
        baseline=_described(baseline, float(law.predict(baseline)), runs),
        candidate=runs.by_source(candidate.shares),
        gain=candidate.gain,
        noise=runs.noise,
        weights=shares,
        predicted_loss=float(np.mean([metric.predicted_loss for metric in fits])),
        cross_validation=overall,
        metrics=fits,
        runs=len(runs.names),
        best_run=runs.names[best],
        best_run_loss=float(runs.mean_losses[best]),
        predictions=law.predict(asked_shares).tolist(),
        predicted_runs=asked_names,
        blend=redact(spec.file) if spec and spec.file else None,
        budget_tokens=base.budget if base and not base.spec.blend.target_documents else None,
        budget_documents=base.spec.blend.target_documents if base else None,
        limits=limits,
        epochs=base.epochs(shares) if base else {},
        output=redact(files.blend_file) if files else None,
        page=redact(files.page) if files else None,
        warnings=[
            *runs.warnings,
            *cautions.about_runs(runs),
            *cautions.about_models(runs, models),
            *cautions.about_range(runs, "baseline", baseline),
            *(cautions.about_range(runs, "proposal", proposal) if is_clear else ()),
            *cautions.about_predictions(runs, asked_names, asked_shares),
            *(base.cautions(shares) if base and is_clear else ()),
            *(unlike_the_sweep(spec, index) if spec else ()),
        ],
    )
    if files:
        new_shares = shares if is_clear else None
        text = files.extending(base.spec, base.proposal_keys(new_shares)) if base else weights_alone(shares)
        files.write(text, render_fit(result, runs, models))
    return result


def _baseline(runs: Runs, own_shares: Mapping[str, float]) -> Floats:
    shares = np.array([own_shares.get(name, 0.0) for name in runs.sources])
    return shares / shares.sum() if shares.any() else runs.shares.mean(axis=0)


def _described(baseline: Floats, predicted_loss: float, runs: Runs) -> Baseline:
    measured = runs.mean_losses[np.abs(runs.shares - baseline).max(axis=1) < _SAME_SHARE]
    return Baseline(
        weights=runs.by_source(baseline),
        predicted_loss=predicted_loss,
        runs=len(measured),
        measured_loss=float(measured.mean()) if len(measured) else None,
    )


def _how_to_settle(gain: Gain, runs: int) -> tuple[str, int]:
    """Give the advice, and how many runs a next round should have."""
    # The interval narrows with the root of the runs. At 1.4 times the gain's margin, it clears 0 four times in five.
    needed = runs * (1.4 * (gain.high - gain.mean) / gain.mean) ** 2 if gain.mean > 0 else math.inf
    if 0 < needed - runs <= _MOST_MORE_RUNS * runs:
        more = math.ceil(needed - runs)
        return f"About {more:,} more runs would settle it, or fewer with more tokens each.", more
    advice = (
        "No gain is in sight, and more runs like these are unlikely to show one. To look further, train each run on "
        "more tokens, or vary the weights more."
    )
    return advice, runs


def _rows_to_predict(table: Location | None, sources: list[str]) -> tuple[list[str], Floats]:
    rows = {} if table is None else read_shares(read_table(table), sources)
    shares = [[row.get(source, 0.0) for source in sources] for row in rows.values()]
    return list(rows), np.array(shares).reshape(len(rows), len(sources))


def _cross_validation(held_out: Floats, real: Floats) -> CrossValidation:
    return CrossValidation(spearman=rank_correlation(held_out, real), mean_error=float(np.abs(held_out - real).mean()))


def _metric_fit(
    metric: str, model: Model, runs: Runs, baseline: Floats, gain: Gain, is_clear: bool, asked_shares: Floats
) -> MetricFit:
    baseline_loss = float(model.law.predict(baseline))
    return MetricFit(
        name=metric,
        law=model.main_form,
        cross_validation=_cross_validation(model.held_out, runs.losses[metric]),
        baseline_loss=baseline_loss,
        gain=gain,
        predicted_loss=baseline_loss - gain.mean if is_clear else baseline_loss,
        predictions=model.law.predict(asked_shares).tolist(),
    )
