"""From the weights and losses of small runs to proposed weights."""

import os
from collections.abc import Sequence

import numpy as np

from tokenblend.errors import BlendFileError, explaining, redact
from tokenblend.experiments import cautions
from tokenblend.experiments.base_blend import load_base, measure_base, unlike_the_sweep
from tokenblend.experiments.fit_page import render_fit
from tokenblend.experiments.laws import CheckedLaw, Floats, best_law, rank_correlation
from tokenblend.experiments.proposal import mean_prediction, propose
from tokenblend.experiments.proposal_files import ProposalFiles, weights_alone
from tokenblend.experiments.runs import Runs, join_runs
from tokenblend.experiments.tables import read_shares, read_table
from tokenblend.results import CrossValidation, FitResult, MetricFit
from tokenblend.spec.loading import absolute

Location = str | os.PathLike[str]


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
    """Fit a law for each metric, and propose the weights with the lowest mean of them.

    `weights` and `losses` are tables whose first column names the run. `metrics` are columns of `losses`; by default
    all. `blend` is the blend file whose budget and `max_epochs` limit the proposal; by default, that of the sweep which
    wrote `weights`. With `output`, the proposal is written there as a blend file, with a page beside it. `predict` is
    another table of weights, whose losses to predict.
    """
    weights_url, losses_url = (absolute(os.fspath(table), os.getcwd()) for table in (weights, losses))
    if weights_url == losses_url:
        raise BlendFileError("The weights and the losses must be two tables, each with the run in its first column.")
    tables = read_table(weights_url), read_table(losses_url)
    spec = load_base(blend, weights_url)
    if files := None if output is None else ProposalFiles(output):
        files.check(spec)
    sources = [source.name for source in spec.whole_tree.leaves()] if spec else None
    runs = join_runs(*tables, [metrics] if isinstance(metrics, str) else metrics, sources)
    asked_names, asked_shares = _rows_to_predict(predict, runs.sources)
    base = measure_base(spec, runs.sources) if spec else None
    limits = base.limits() if base else {}

    checked = {metric: best_law(runs.shares, values) for metric, values in runs.losses.items()}
    laws = [one.law for one in checked.values()]
    proposal = propose(laws, runs.shares, np.array([limits.get(name, 1.0) for name in runs.sources]))
    shares = dict(zip(runs.sources, proposal.tolist(), strict=True))
    overall = _cross_validation(np.mean([one.held_out for one in checked.values()], axis=0), runs.mean_losses)
    best = int(runs.mean_losses.argmin())
    result = FitResult(
        weights=shares,
        predicted_loss=float(mean_prediction(laws, proposal)),
        cross_validation=overall,
        metrics=[_metric_fit(metric, one, runs, proposal, asked_shares) for metric, one in checked.items()],
        runs=len(runs.names),
        best_run=runs.names[best],
        best_run_loss=float(runs.mean_losses[best]),
        predictions=mean_prediction(laws, asked_shares).tolist(),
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
            *cautions.about_laws(runs, checked, overall.spearman),
            *cautions.about_proposal(runs, proposal),
            *cautions.about_predictions(runs, asked_names, asked_shares),
            *(base.cautions(shares) if base else ()),
            *(unlike_the_sweep(spec, weights_url) if spec else ()),
        ],
    )
    if files:
        text = files.extending(base.spec, base.proposal_keys(shares)) if base else weights_alone(shares)
        files.write(text, render_fit(result, runs, checked))
    return result


def _rows_to_predict(table: Location | None, sources: list[str]) -> tuple[list[str], Floats]:
    rows = {} if table is None else read_shares(read_table(table), sources)
    shares = [[row.get(source, 0.0) for source in sources] for row in rows.values()]
    return list(rows), np.array(shares).reshape(len(rows), len(sources))


def _cross_validation(held_out: Floats, real: Floats) -> CrossValidation:
    return CrossValidation(spearman=rank_correlation(held_out, real), mean_error=float(np.abs(held_out - real).mean()))


def _metric_fit(metric: str, checked: CheckedLaw, runs: Runs, proposal: Floats, asked_shares: Floats) -> MetricFit:
    return MetricFit(
        name=metric,
        law=checked.law.form,
        cross_validation=_cross_validation(checked.held_out, runs.losses[metric]),
        predicted_loss=float(checked.law.predict(proposal)),
        predictions=checked.law.predict(asked_shares).tolist(),
    )
