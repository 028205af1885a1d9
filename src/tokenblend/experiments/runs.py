"""Joins a table of weights to a table of losses, and names whatever is left out."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from tokenblend.errors import BlendFileError
from tokenblend.experiments.laws import Floats, advised_runs, fewest_runs, mixes_of
from tokenblend.experiments.tables import Table, find_name, name_key, read_shares
from tokenblend.wording import counted, did_you_mean, some_of

_HIGHER_IS_BETTER = re.compile(r"(?<![a-z])(acc|accuracy|f1|exact.match|pass@\d+|bleu|rouge|reward|score)(?![a-z])")
_LOWER_IS_BETTER = re.compile(r"loss|error|bpb|ppl|perplexity")
_MOST_NAMED = 12


@dataclass(frozen=True)
class Runs:
    """The runs that have weights and every metric."""

    names: list[str]
    sources: list[str]
    shares: Floats
    """A row for each run, and a column for each source."""
    losses: dict[str, Floats]
    """By metric."""
    warnings: list[str]

    @property
    def mean_losses(self) -> Floats:
        return np.mean(list(self.losses.values()), axis=0)

    @property
    def noise(self) -> float | None:
        """Give the standard deviation of the mean loss among runs with the same weights. None if there are none."""
        mixes = mixes_of(self.shares)
        counts = np.bincount(mixes)
        deviations = self.mean_losses - (np.bincount(mixes, self.mean_losses) / counts)[mixes]
        repeats = len(mixes) - len(counts)
        return math.sqrt(deviations @ deviations / repeats) if repeats else None

    def by_source(self, shares: Floats) -> dict[str, float]:
        return dict(zip(self.sources, shares.tolist(), strict=True))


def join_runs(weights: Table, losses: Table, metrics: Sequence[str], sources: Iterable[str] | None) -> Runs:
    shares = read_shares(weights, sources)
    used_sources = list(next(iter(shares.values())))
    if len(used_sources) < 2:
        raise BlendFileError(f"{weights.shown} has the weights of one source only. A fit needs two or more.")
    chosen, warnings = _asked_metrics(losses, metrics) if metrics else _all_metrics(losses)
    columns = {metric: losses.numbers(metric) for metric in chosen}
    pairs, unmatched = _pair_rows(weights, losses)
    lacking = {run: metric for metric in chosen for run, row in pairs.items() if math.isnan(columns[metric][row])}
    warnings += unmatched
    if lacking:
        named = some_of((f"{run} (no {metric})" for run, metric in lacking.items()), _MOST_NAMED)
        warnings.append(f"Left out {counted(len(lacking), 'run')} without a value for every metric: {named}.")
    names = sorted(pairs.keys() - lacking.keys(), key=name_key)  # so that the rows' order does not move the folds
    if len(names) < (fewest := fewest_runs(len(used_sources))):
        need = f"{len(used_sources)} sources need at least {fewest}, and {advised_runs(len(used_sources))} are advised"
        raise BlendFileError(" ".join([f"Too few runs: {len(names)} can be used, but {need}.", *warnings]))
    runs = Runs(
        names,
        used_sources,
        np.array([list(shares[run].values()) for run in names]),
        {metric: np.array([columns[metric][pairs[run]] for run in names]) for metric in chosen},
        warnings,
    )
    _check_variation(runs, weights, losses)
    return runs


def _looks_like_a_score(column: str) -> bool:
    return bool(_HIGHER_IS_BETTER.search(column.lower())) and not _LOWER_IS_BETTER.search(column.lower())


def _asked_metrics(losses: Table, metrics: Sequence[str]) -> tuple[list[str], list[str]]:
    chosen = []
    for metric in metrics:
        if (column := find_name(metric, losses.columns)) is None:
            hint = did_you_mean(metric, losses.columns, "columns")
            raise BlendFileError(f"{losses.shown} has no column `{metric}`. {hint}")
        chosen.append(column)
    return list(dict.fromkeys(chosen)), [
        f"`{column}` sounds like a score, but the proposal makes it as low as it can. If higher is better, negate it."
        for column in filter(_looks_like_a_score, chosen)
    ]


def _all_metrics(losses: Table) -> tuple[list[str], list[str]]:
    def varies(column: str) -> bool:
        return len({value for value in losses.numbers(column).values() if not math.isnan(value)}) > 1

    with_numbers = list(filter(losses.has_numbers, losses.columns))
    chosen = list(filter(varies, with_numbers)) or with_numbers
    if score := next(filter(_looks_like_a_score, chosen), None):
        raise BlendFileError(
            f"{losses.shown}: `{score}` sounds like a score, where higher is better, but a fit lowers every metric. "
            "Name the columns to lower with --metric. To raise a score, give its error rate instead."
        )
    others = some_of(column for column in losses.columns if column not in chosen)
    return chosen, [f"Not used as metrics, since they hold no numbers that differ: {others}."] if others else []


def _pair_rows(weights: Table, losses: Table) -> tuple[dict[str, str], list[str]]:
    """Give each run of `weights` its row of `losses`, and name the rows that have no partner."""
    rows = {name_key(row): row for row in losses.rows}
    pairs = {run: rows.pop(name_key(run)) for run in weights.rows if name_key(run) in rows}
    if not pairs:
        raise BlendFileError(
            f"No run is in both tables. Their first columns must hold the same names, but {weights.shown} has "
            f"{some_of(weights.rows, 3)}, and {losses.shown} has {some_of(losses.rows, 3)}."
        )
    alone = {"losses": [run for run in weights.rows if run not in pairs], "weights": list(rows.values())}
    return pairs, [
        f"Left out {counted(len(runs), 'run')} with no row of {what}: {some_of(runs, _MOST_NAMED)}."
        for what, runs in alone.items()
        if runs
    ]


def _check_variation(runs: Runs, weights: Table, losses: Table) -> None:
    totals = runs.mean_losses * len(runs.losses)
    if len(runs.losses) > 1 and any(np.allclose(totals, whole, rtol=0.02) for whole in (1, 100)):
        raise BlendFileError(
            f"The rows of {losses.shown} add up as weights do. Give the weights first, then the losses."
        )
    mixes, fewest = int(mixes_of(runs.shares).max()) + 1, fewest_runs(len(runs.sources))
    if mixes < fewest:
        raise BlendFileError(
            f"The runs in {weights.shown} have {counted(mixes, 'different weighting')}, and {len(runs.sources)} "
            f"sources need at least {fewest}. Train more variants."
        )
    if constant := next((metric for metric, values in runs.losses.items() if not np.ptp(values)), None):
        raise BlendFileError(f"{losses.shown}: `{constant}` is the same in every run. Choose others with --metric.")
