"""The flow. Deployments store the path of `prepare_blend`, so it stays here."""

import contextlib
import logging
from pathlib import PurePosixPath
from typing import Any
from uuid import UUID

from prefect import Flow, flow, get_client, get_run_logger
from prefect.client.schemas.objects import FlowRun, State
from prefect.context import FlowRunContext
from prefect.exceptions import FailedRun
from prefect.runtime import deployment, flow_run
from prefect.states import Completed, Crashed, Failed
from prefect.task_runners import ThreadPoolTaskRunner

from tokenblend.errors import BlendFailed, BlendFileError, TokenblendError, explain, explaining, redact
from tokenblend.experiments.variants import as_sweep
from tokenblend.flows.dag import run_dag
from tokenblend.flows.form import result_with_fields, with_fields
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
from tokenblend.results import BlendResult
from tokenblend.run.context import Context, make_context
from tokenblend.spec.checked import Spec
from tokenblend.spec.code import keys_that_run_code
from tokenblend.spec.loading import load_spec
from tokenblend.tasks.artifacts import describe_failure, describe_result, headline, write_summary
from tokenblend.tasks.events import emit_events
from tokenblend.tasks.logs import logging_to_run
from tokenblend.tasks.progress import showing_progress
from tokenblend.tasks.steps import TaskRunner, plain_name
from tokenblend.wording import counted

TRUST_TAG = "trust-code"
"""On a deployment that was made with --trust-code. It is no parameter, since whoever starts a run can set those."""


def _blend_name(blend: str) -> str:
    return PurePosixPath(redact(blend).removesuffix("?***")).stem


def _run_name() -> str:
    """Name a run after its blend and its time, unless someone may have named it.

    A typed name cannot be told from one that Prefect made up, so a run that someone asks of a deployment keeps its own.
    """
    context = FlowRunContext.get()
    if context and (run := context.flow_run) and run.deployment_id and not run.auto_scheduled:
        return run.name
    blend = _blend_name(flow_run.get_parameters()["blend"])
    return plain_name(f"{blend} {flow_run.get_scheduled_start_time():%Y-%m-%d %H:%M:%S}")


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
    around: str | None = "",
    sweep_seed: int | None = None,
    target_documents: str | None = "",
    output_dir: str | None = "",
    workers: int | None = 0,
) -> State:
    """Tokenize what a blend still needs, and publish it.

    Args:
        blend: The path or URL of the blend file, as the worker sees it.
        only: Prepare just these sources. The blend is published once all of its sources are complete.
        force: Recompute, and repair what differs.
        target_tokens: A budget in place of the file's, such as 10B.
        variants: Prepare a sweep of so many weightings, in place of the blend itself. It counts those of all rounds.
        weights: Prepare a sweep of the weightings in this CSV file, as the worker sees it.
        around: Draw a sweep's new variants around this proposal, such as /data/fitted.yaml.
        sweep_seed: For a sweep's draws, in place of the blend's seed.
        target_documents: A budget in documents in place of the file's, such as 50k.
        output_dir: Publish to this absolute path or URL in place of the file's. The store stays the same.
        workers: So many processes in place of the file's number.
    """
    end_with_serve()
    logging.getLogger("prefect.flow_runs").addFilter(_is_first_report)
    logging.getLogger("tokenblend").setLevel(logging.INFO)  # for an export's progress
    run_id, blend = UUID(flow_run.get_id()), blend.strip()
    deployment_id = deployment.get_id()
    skipping = skipping_old_ticks(UUID(deployment_id)) if deployment_id else contextlib.nullcontext()
    overrides = {
        "target_tokens": _typed(target_tokens),
        "target_documents": _typed(target_documents),
        "output_dir": _typed(output_dir),
        "workers": workers or None,
    }
    sweep = (variants or None, _typed(weights), sweep_seed, _typed(around))
    try:
        with explaining(), logging_to_run(), watched(run_id), skipping:
            _tidy_up(run_id)
            spec = _load_for_run(blend, overrides, deployment_id)
            spec = as_sweep(spec, *sweep) if any(value is not None for value in sweep) else spec
            # The UI's Retry repeats the parameters, and must not force again what the first try finished.
            force = force and flow_run.get_run_count() <= 1
            context = make_context(spec, list(filter(None, map(_typed, only or []))), force)
            with context.opened():
                with showing_progress(run_id, spec.name, context.progress):
                    outcome = _run_tasks(context, TaskRunner(reword=with_fields))
                return _report(context, result_with_fields(result_of(context, outcome)))
    except TokenblendError as error:
        get_run_logger().debug("%s", error.trace)
        message = with_fields(str(error))
        write_summary(run_id, _blend_name(blend), describe_failure(message))
        return _failed(message)


def _typed(text: str | None) -> str | None:
    """The form's fields are text areas, in which Enter adds a line."""
    return (text or "").strip() or None


def _load_for_run(blend: str, overrides: dict[str, Any], deployment_id: str | None) -> Spec:
    """Let a deployment run code only for its own blend: a run's parameters can name any file that the worker reads."""
    if output_dir := overrides.get("output_dir"):
        if not output_dir.startswith(("/", "~")) and "://" not in output_dir:  # a worker deletes the folder it ran in
            raise BlendFileError(f"`output_dir` is {output_dir}. Give an absolute path or a URL.")
        overrides = overrides | {"store": load_spec(blend).store}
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
    if spec.foreign_code and TRUST_TAG not in deployed.tags:
        raise BlendFileError(
            f"{redact(spec.foreign_code)} runs code or gets a secret. If you have read it and trust it, make the "
            "deployment again with `tokenblend serve --trust-code` or `tokenblend deploy --trust-code`."
        )
    return load_spec(blend, overrides | {"trust_code": True}) if spec.foreign_code else spec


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
                shown.enter_context(watched(run_id := UUID(flow_run.get_id())))
                shown.enter_context(showing_progress(run_id, context.spec.name, context.progress))
            outcomes.append(_run_tasks(context, runner))
        return _report(context, result_of(context, outcomes[0]))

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


def _report(context: Context, result: BlendResult) -> State:
    """Send the result's events, show it in the UI, and give the flow run's final state."""
    emit_events(context.spec.name, result, context.switches.superseded(Folder(context.spec.blend.output_dir)))
    write_summary(UUID(flow_run.get_id()), context.spec.name, describe_result(result))
    for warning in result.warnings:
        get_run_logger().warning("%s", warning)
    if result.status == "failed":
        return _failed(str(BlendFailed(result)))
    get_run_logger().info("%s.", headline(result))
    if not (result.version or result.variants):
        return Completed(name="NotPublished", message=result.warnings[-1])
    what = result.version or counted(len(result.variants), "variant")
    if not result.changed:
        return Completed(name="Unchanged", message=f"Unchanged: {what}")
    return Completed(name="Published", message=f"Published {what}")


def _failed(message: str) -> State:
    """Prefect logs a final state at the level INFO, so a filter for errors would show nothing."""
    get_run_logger().error("%s", message)
    return Failed(message=message)


def _is_first_report(record: logging.LogRecord) -> bool:
    """Filter out Prefect's repeat of a failure that the run has explained, which comes with a traceback."""
    return not (record.exc_info and isinstance(record.exc_info[1], FailedRun))
