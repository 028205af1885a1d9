"""One rank's share of a teacher's work. Ranks meet only in the store, and no server runs."""

from concurrent.futures import Future

from tokenblend.annotation.teacher import Share
from tokenblend.errors import BlendFileError, TokenblendError, explaining
from tokenblend.flows.dag import run_dag
from tokenblend.flows.runners import InLine, Output, Pending
from tokenblend.fs.leases import turn
from tokenblend.hashing import key_of
from tokenblend.run.context import Context
from tokenblend.selection.blend import ResolvedBlend
from tokenblend.steps.annotate import Annotate
from tokenblend.steps.step import HasWork, Step


class _UpToAnnotate:
    """Runs the steps before the annotate steps. Those it only collects, and so the DAG ends there."""

    def __init__(self, context: Context, known: ResolvedBlend | None, may_work: bool) -> None:
        self._in_line = InLine(may_work)
        self.steps: list[Annotate] = []
        self.outcome = run_dag(context, self, known)

    def submit(self, label: str, step: Step[Output]) -> Pending[Output]:
        if not isinstance(step, Annotate):
            return self._in_line.submit(label, step)
        self.steps.append(step)
        future: Future[Output] = Future()
        future.set_exception(HasWork(f"The {step.task} step is left to the ranks."))
        return future


def _prepare(context: Context) -> _UpToAnnotate:
    """Find the sources merged, or else have one rank merge them while the others wait."""
    found = _UpToAnnotate(context, None, may_work=False)
    if found.steps:
        return found
    known, kind = found.outcome.resolved, f"ranks-{key_of(context.spec.blend.output_dir)}"

    def is_merged() -> bool:
        return bool(_UpToAnnotate(context, known, may_work=False).steps)

    with turn(context.store.leases, kind, "Waiting for another rank to merge.", context.raise_if_stopped, is_merged):
        return _UpToAnnotate(context, known, may_work=True)


def annotate_share(context: Context, rank: int, world_size: int) -> dict[str, TokenblendError]:
    """Compute this rank's share of what the teacher's cache lacks. Gives the errors of the sources that failed."""
    if not context.spec.blend.teacher:
        raise BlendFileError(f"{context.spec.name} has no `teacher`, so there is nothing to annotate.")
    with explaining(), context.opened():
        prepared = _prepare(context)
        outcome = prepared.outcome
        if outcome.error:
            raise outcome.error
        failures = (failure for part in (outcome, *outcome.parts.values()) for failure in part.failures.items())
        errors = {name: error for name, error in failures if not isinstance(error, HasWork)}
        for step in prepared.steps:
            if step.name in context.wanted and step.name not in errors:
                try:
                    with explaining(), context.progress[step.name].noting_failure():
                        step.compute_share(Share(rank, world_size))
                    context.progress[step.name].stage = "complete"
                except TokenblendError as error:
                    errors[step.name] = error
    return errors
