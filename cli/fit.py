"""Carries out `fit`."""

from argparse import Namespace

from tokenblend.cli.output import optional, print_json, print_table, say, tell
from tokenblend.experiments.fit import fit as fit_runs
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
        _print_proposal(result)
        _print_predictions(result)
        say(f"\nWrote {result.output} and {result.page}.")
    tell("warning", result.warnings)
    return 0


def _print_metrics(result: FitResult) -> None:
    rows = [(metric.name, str(metric.law), metric.cross_validation, metric.predicted_loss) for metric in result.metrics]
    if len(rows) > 1:
        rows.append(("mean of all", "", result.cross_validation, result.predicted_loss))
    say(f"Fitted {counted(result.runs, 'run')}. Spearman and the mean error are those of held-out runs.\n")
    print_table(
        ("metric", "law", "spearman", "error", "proposal's loss"),
        [(name, law, f"{cv.spearman:.3f}", f"{cv.mean_error:.4f}", f"{loss:.4f}") for name, law, cv, loss in rows],
        left=(0, 1),
    )
    say(f"\nThe best run, {result.best_run}, had {result.best_run_loss:.4f}.\n")


def _print_proposal(result: FitResult) -> None:
    budget = result.budget_tokens or result.budget_documents
    if not budget:
        print_table(("source", "weight"), [(name, f"{share:.2%}") for name, share in result.weights.items()])
        if not result.blend:
            say("\nNo limit on repetition was applied. For that, and for a blend file that runs, give --blend.")
        return
    print_table(
        ("source", "weight", "limit", "epochs"),
        [
            (name, f"{share:.2%}", optional(result.limits.get(name), ".2%"), f"{result.epochs[name]:.2f}")
            for name, share in result.weights.items()
        ],
    )
    unit = "tokens" if result.budget_tokens else "documents"
    say(f"\nLimits and epochs are for {short_count(budget)} {unit} of {result.blend}.")


def _print_predictions(result: FitResult) -> None:
    if result.predictions:
        say()
        rows = zip(result.predicted_runs, result.predictions, strict=True)
        print_table(("run", "predicted loss"), [(run, f"{loss:.4f}") for run, loss in rows])
