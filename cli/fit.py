"""Carries out `fit`."""

from argparse import Namespace

from tokenblend.cli.output import optional, print_json, print_table, say, short_path, tell
from tokenblend.experiments.fit import fit as fit_runs
from tokenblend.experiments.fit_page import verdict_of
from tokenblend.results import FitResult
from tokenblend.wording import counted, short_count


def fit(arguments: Namespace) -> int:
    result = fit_runs(
        arguments.weights,
        arguments.losses,
        metrics=arguments.metric,
        blend=arguments.blend,
        output=arguments.output,
        predict=arguments.predict,
    )
    if arguments.json:
        print_json(result)
    else:
        _print_metrics(result)
        _print_mixes(result)
        _print_predictions(result)
        verdict, reason = verdict_of(result)
        say(f"\n{verdict}. {reason} {result.advice}")
        written = "candidate" if result.verdict == "change" else "baseline"
        say(f"Wrote the {written} to {short_path(str(result.output))}, and the page {short_path(str(result.page))}.")
    tell("warning", result.warnings)
    return 0


def _print_metrics(result: FitResult) -> None:
    rows = [(fit.name, fit.cross_validation, fit.baseline_loss, fit.gain) for fit in result.metrics]
    if len(rows) > 1:
        rows.append(("mean of all", result.cross_validation, result.baseline.predicted_loss, result.gain))
    say(f"Fitted {counted(result.runs, 'run')}. Spearman and the mean error are those of held-out runs.\n")
    print_table(
        ("metric", "spearman", "error", "baseline", "candidate"),
        [
            (name, f"{held_out.spearman:.3f}", f"{held_out.mean_error:.4f}", f"{loss:.4f}", f"{loss - gain.mean:.4f}")
            for name, held_out, loss, gain in rows
        ],
    )
    say()


def _print_mixes(result: FitResult) -> None:
    rows = [(name, f"{result.baseline.weights[name]:.2%}", f"{share:.2%}") for name, share in result.candidate.items()]
    budget = result.budget_tokens or result.budget_documents
    if not budget:
        print_table(("source", "baseline", "candidate"), rows)
        if not result.blend:
            say("\nThe baseline is the mean of the runs. For your own weights and their limits, give --blend.")
        return
    print_table(
        ("source", "baseline", "candidate", "limit"),
        [(*row, optional(result.limits.get(row[0]), ".2%")) for row in rows],
    )
    unit = "tokens" if result.budget_tokens else "documents"
    say(f"\nLimits are for {short_count(budget)} {unit} of {short_path(str(result.blend))}.")


def _print_predictions(result: FitResult) -> None:
    if result.predictions:
        say()
        rows = zip(result.predicted_runs, result.predictions, strict=True)
        print_table(("run", "predicted loss"), [(run, f"{loss:.4f}") for run, loss in rows])
