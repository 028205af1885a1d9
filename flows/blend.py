"""The flow. Deployments store the path of `prepare_blend`, so it stays here."""

import logging
from pathlib import PurePosixPath

from prefect import flow, get_run_logger
from prefect.client.schemas.objects import State
from prefect.exceptions import FailedRun
from prefect.runtime import flow_run
from prefect.states import Completed, Failed
from prefect.task_runners import ThreadPoolTaskRunner

from tokenblend.errors import BlendFailed, TokenblendError, explaining, redact
from tokenblend.experiments.variants import as_sweep
from tokenblend.flows.dag import run_dag
from tokenblend.flows.server.liveness import FLOW_NAME, end_with_serve
from tokenblend.flows.server.session import reporting_to, wait_for_history
from tokenblend.spec.loading import load_spec
from tokenblend.steps.context import Context, make_context
from tokenblend.steps.outcome import Outcome
from tokenblend.steps.prefetch import SOURCES_AT_ONCE, Prefetch
from tokenblend.steps.resolve import ResolvedBlend
from tokenblend.steps.result import result_of
from tokenblend.tasks.artifacts import publish_outcome
from tokenblend.tasks.logs import logging_to_run
from tokenblend.tasks.runner import TaskRunner, plain_name


def _run_name() -> str:
    blend = PurePosixPath(flow_run.get_parameters()["blend"]).stem
    return plain_name(f"{blend} {flow_run.get_scheduled_start_time():%Y-%m-%d %H:%M:%S}")


_as_flow = flow(
    name=FLOW_NAME,
    flow_run_name=_run_name,
    task_runner=ThreadPoolTaskRunner(max_workers=SOURCES_AT_ONCE),
    persist_result=False,
)


@_as_flow
def prepare_blend(
    blend: str,
    only: list[str] | None = None,
    force: bool = False,
    target_tokens: str | None = None,
    variants: int | None = None,
    weights: str | None = None,
) -> State:
    """Tokenize what a blend still needs, and publish it.

    Args:
        blend: The path or URL of the blend file, as the worker sees it.
        only: Prepare just these sources. The blend is published once all of its sources are complete.
        force: Recompute, and repair what differs.
        target_tokens: A budget in place of the file's, such as 10B.
        variants: Prepare a sweep of so many weightings, in place of the blend itself.
        weights: Prepare a sweep of the weightings in this CSV file, as the worker sees it.
    """
    end_with_serve()
    logging.getLogger("prefect.flow_runs").addFilter(_is_first_report)
    with explaining(), logging_to_run():
        spec = load_spec(blend, {"target_tokens": target_tokens or None})
        spec = as_sweep(spec, variants or None, weights or None) if variants or weights else spec
        # The UI's Retry repeats the parameters, and must not force again what the first try finished.
        context = make_context(spec, only or [], force and flow_run.get_run_count() <= 1)
        with context.opened():
            outcome = _run_tasks(context, TaskRunner(), None)
    return _report(context, outcome)


def run_flow_here(context: Context, prefetch: Prefetch, api_url: str, is_embedded: bool, verbose: bool) -> Outcome:
    """Run the flow in this process, on a context that is open. Parameters could not carry it: they are plain text."""
    runner = TaskRunner()
    outcomes: list[Outcome] = []

    @_as_flow
    def prepare_blend(
        blend: str, only: list[str] | None, force: bool, target_tokens: str | None, variants: int | None
    ) -> State:
        with logging_to_run():
            outcomes.append(_run_tasks(context, runner, prefetch.finish()))
        return _report(context, outcomes[0])

    spec, target = context.spec, context.spec.blend.target_tokens
    only = list(context.wanted) if len(context.wanted) < len(spec.sources) else None
    with reporting_to(api_url, is_embedded, verbose):
        budget, variants = str(target) if target else None, spec.sweep.variants if spec.sweep else None
        state = prepare_blend(redact(spec.file or spec.name), only, context.force, budget, variants, return_state=True)
        if is_embedded and state.state_details.flow_run_id:
            wait_for_history(state.state_details.flow_run_id, runner.submitted)
    if not outcomes:
        raise TokenblendError(f"The Prefect run ended {state.name}: {state.message}")
    return outcomes[0]


def _run_tasks(context: Context, runner: TaskRunner, prefetched: ResolvedBlend | None) -> Outcome:
    try:
        return run_dag(context, runner, prefetched)
    except BaseException:  # Prefect now waits for the tasks in progress, which must not go on to publish
        context.stop()
        raise


def _report(context: Context, outcome: Outcome) -> State:
    """Show the outcome in the UI, and give the flow run's final state."""
    result = result_of(context, outcome)
    publish_outcome(context.spec.name, result)
    for warning in result.warnings:
        get_run_logger().warning("%s", warning)
    if result.status == "failed":
        return Failed(message=str(BlendFailed(result)))
    if result.variants:
        return Completed(message=f"{'Published' if result.changed else 'Unchanged:'} {len(result.variants)} variants")
    if not result.version:
        return Completed(message=result.warnings[-1])
    return Completed(message=f"{'Published' if result.changed else 'Unchanged:'} {result.version}")


def _is_first_report(record: logging.LogRecord) -> bool:
    """Filter out Prefect's repeat of a failure that the run has explained, which comes with a traceback."""
    return not (record.exc_info and isinstance(record.exc_info[1], FailedRun | TokenblendError))
