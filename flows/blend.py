"""The flow. Deployments store the path of `prepare_blend`, so it stays here."""

import contextlib
import logging
from pathlib import PurePosixPath
from typing import Any
from uuid import UUID

import coolname.data
from prefect import Flow, flow, get_client, get_run_logger
from prefect.client.schemas.objects import FlowRun, State
from prefect.exceptions import FailedRun
from prefect.runtime import deployment, flow_run
from prefect.states import Completed, Crashed, Failed
from prefect.task_runners import ThreadPoolTaskRunner

from tokenblend.errors import BlendFailed, BlendFileError, TokenblendError, explain, explaining, redact
from tokenblend.experiments.variants import as_sweep
from tokenblend.flows.dag import run_dag
from tokenblend.flows.result import Outcome, result_of
from tokenblend.flows.runners import SOURCES_AT_ONCE, HeadStart
from tokenblend.flows.server.discovery import Server
from tokenblend.flows.server.embedded import EmbeddedServer
from tokenblend.flows.server.liveness import FLOW_NAME, end_tasks, end_with_serve, mark_killed_runs
from tokenblend.flows.server.session import reporting_to, wait_for_history
from tokenblend.flows.server.waiting import skipping_old_ticks
from tokenblend.flows.server.watchdog import stop_watching, watched
from tokenblend.fs.folder import Folder
from tokenblend.report.page import load_templates
from tokenblend.run.context import Context, make_context
from tokenblend.spec.checked import Spec
from tokenblend.spec.code import keys_that_run_code
from tokenblend.spec.loading import load_spec
from tokenblend.tasks.artifacts import publish_outcome, remove_artifacts
from tokenblend.tasks.logs import logging_to_run
from tokenblend.tasks.progress import showing_progress
from tokenblend.tasks.steps import TaskRunner, plain_name
from tokenblend.wording import counted

TRUST_TAG = "trust-code"
"""On a deployment that was made with --trust-code. It is no parameter, since whoever starts a run can set those."""


def _run_name() -> str:
    """Name a run after its blend and its time, unless someone has named it."""
    if (given := flow_run.get_name()) and not _is_made_up(given):
        return given
    blend = PurePosixPath(flow_run.get_parameters()["blend"]).stem
    return plain_name(f"{blend} {flow_run.get_scheduled_start_time():%Y-%m-%d %H:%M:%S}")


def _is_made_up(name: str) -> bool:
    """Tell whether a name is one of Prefect's, such as brave-otter."""
    sections: dict[str, Any] = coolname.data.config
    known = {word for section in sections.values() for word in section.get("words", ())}
    return len(words := name.split("-")) == 2 and known.issuperset(words)


def _after_crash(flow: Flow[..., Any], flow_run: FlowRun, state: State) -> None:
    """A worker calls this when a run's process has died."""
    stop_watching(flow_run.id)  # or the watchdog could still hit a Retry
    end_tasks(flow_run.id, state)


_as_flow = flow(
    name=FLOW_NAME,
    flow_run_name=_run_name,
    task_runner=ThreadPoolTaskRunner(max_workers=SOURCES_AT_ONCE),
    persist_result=False,
    on_crashed=[_after_crash],
)


@_as_flow
def prepare_blend(
    blend: str,
    # Empty defaults make the UI's form open on a field. With None, it would take no input until a type is chosen.
    only: list[str] | None = [],  # noqa: B006
    force: bool = False,
    target_tokens: str | None = "",
    variants: int | None = 0,
    weights: str | None = "",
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
    run_id = UUID(flow_run.get_id())
    deployment_id = deployment.get_id()
    skipping = skipping_old_ticks(UUID(deployment_id)) if deployment_id else contextlib.nullcontext()
    with explaining(), logging_to_run(), watched(run_id), skipping:
        _tidy_up(run_id)
        spec = _load_for_run(blend, {"target_tokens": target_tokens or None}, deployment_id)
        spec = as_sweep(spec, variants or None, weights or None) if variants or weights else spec
        # The UI's Retry repeats the parameters, and must not force again what the first try finished.
        context = make_context(spec, [name for name in only or [] if name], force and flow_run.get_run_count() <= 1)
        with context.opened():
            with showing_progress(spec.name, context.progress):
                outcome = _run_tasks(context, TaskRunner())
            return _report(context, outcome)


def _load_for_run(blend: str, overrides: dict[str, Any], deployment_id: str | None) -> Spec:
    """Let a deployment run code only for its own blend: a run's parameters can name any file that the worker reads."""
    spec = load_spec(blend, overrides)
    code_key = next(keys_that_run_code(spec.blend.model_dump(exclude_unset=True)), None)
    if not (deployment_id and code_key):
        return spec
    with get_client(sync_client=True) as client:
        deployed = client.read_deployment(deployment_id)
    if blend != deployed.parameters.get("blend"):
        raise BlendFileError(
            f"`{code_key}` in {redact(blend)} runs code, and this deployment was made for another blend. Give it one "
            "of its own, with `tokenblend serve` or `tokenblend deploy`."
        )
    return load_spec(blend, overrides | {"trust_code": True}) if TRUST_TAG in deployed.tags else spec


def run_flow_here(
    context: Context, head_start: HeadStart, server: Server, embedded: EmbeddedServer | None, verbose: bool
) -> Outcome:
    """Run the flow in this process, on a context that is open. Parameters could not carry it: they are plain text."""
    runner = TaskRunner(head_start.take)
    outcomes: list[Outcome] = []

    @_as_flow
    def prepare_blend(
        blend: str, only: list[str] | None, force: bool, target_tokens: str | None, variants: int | None
    ) -> State:
        # An embedded server has no UI and no automations, and a later `serve` would take its silence for a death.
        with logging_to_run(), contextlib.ExitStack() as shown:
            if not embedded:
                shown.enter_context(watched(UUID(flow_run.get_id())))
                shown.enter_context(showing_progress(context.spec.name, context.progress))
            outcomes.append(_run_tasks(context, runner))
        return _report(context, outcomes[0])

    spec, target = context.spec, context.spec.blend.target_tokens
    only = list(context.wanted) if len(context.wanted) < len(spec.sources) else None
    if embedded:  # it takes longer to start than this process, which can meanwhile load what it needs later
        prepare_blend.serialize_parameters({"only": []})
        load_templates()
    with reporting_to(server, embedded, verbose):
        budget, variants = str(target) if target else None, spec.sweep.variants if spec.sweep else None
        state = prepare_blend(redact(spec.file or spec.name), only, context.force, budget, variants, return_state=True)
        if embedded and state.state_details.flow_run_id:
            wait_for_history(state.state_details.flow_run_id, runner.submitted)
    if not outcomes:
        raise TokenblendError(f"The Prefect run ended {state.name}: {state.message}")
    return outcomes[0]


def _tidy_up(run_id: UUID) -> None:
    """Leave in the UI only what is still true: of this run's earlier tries, and of runs that were killed."""
    try:
        if flow_run.get_run_count() > 1:
            remove_artifacts(run_id)
            end_tasks(run_id, Crashed(message="This try was killed, and the run was started again."))
        mark_killed_runs()
    except Exception as error:  # the blend's fate does not depend on its picture
        logging.getLogger(__name__).info("Could not tidy up earlier runs in the UI: %s", explain(error))


def _run_tasks(context: Context, runner: TaskRunner) -> Outcome:
    try:
        return run_dag(context, runner)
    except BaseException:  # Prefect now waits for the tasks in progress, which must not go on to publish
        context.stop()
        raise


def _report(context: Context, outcome: Outcome) -> State:
    """Show the outcome in the UI, and give the flow run's final state."""
    result = result_of(context, outcome)
    publish_outcome(context.spec.name, result, context.switches.superseded(Folder(context.spec.blend.output_dir)))
    for warning in result.warnings:
        get_run_logger().warning("%s", warning)
    if result.status == "failed":
        return Failed(message=str(BlendFailed(result)))
    if not (result.version or result.variants):
        return Completed(name="NotPublished", message=result.warnings[-1])
    what = result.version or counted(len(result.variants), "variant")
    if not result.changed:
        return Completed(name="Unchanged", message=f"Unchanged: {what}")
    return Completed(name="Published", message=f"Published {what}")


def _is_first_report(record: logging.LogRecord) -> bool:
    """Filter out Prefect's repeat of a failure that the run has explained, which comes with a traceback."""
    return not (record.exc_info and isinstance(record.exc_info[1], FailedRun | TokenblendError))
