"""The shape of the DAG.

resolve ─┬─ tokenize[a] ── merge[a] ─┬─ export[format] ── assemble
         └─ tokenize[b] ── merge[b] ─┘
"""

import contextlib
import logging
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextvars import ContextVar
from pathlib import PurePosixPath
from typing import Any

from prefect import Task, flow, get_run_logger
from prefect.client.schemas.objects import State
from prefect.exceptions import FailedRun
from prefect.runtime import flow_run
from prefect.states import Completed, Failed
from prefect.task_runners import ThreadPoolTaskRunner

from tokenblend.errors import BlendFailed, TokenblendError, explain
from tokenblend.flows.server.liveness import FLOW_NAME, end_with_serve
from tokenblend.spec.loading import load_spec
from tokenblend.steps.background import Steps
from tokenblend.steps.outcome import outcome
from tokenblend.steps.run import Run
from tokenblend.tasks import steps as tasks
from tokenblend.tasks.artifacts import publish_outcome

started_steps: ContextVar[Steps | None] = ContextVar("started_steps", default=None)
"""How `launch` hands over a run that is under way. Parameters would not do: the server stores them in plain text."""


def _run_name() -> str:
    blend = PurePosixPath(flow_run.get_parameters()["blend"]).stem
    return _plain_name(f"{blend} {flow_run.get_scheduled_start_time():%Y-%m-%d %H:%M:%S}")


def _plain_name(name: str) -> str:
    """Prefect reads braces in a name as a template."""
    return name.replace("{", "(").replace("}", ")")


@flow(name=FLOW_NAME, flow_run_name=_run_name, task_runner=ThreadPoolTaskRunner(max_workers=32), persist_result=False)
def prepare_blend(
    blend: str, only: list[str] | None = None, force: bool = False, target_tokens: str | None = None
) -> State:
    """Tokenize what a blend still needs, and publish it.

    Args:
        blend: The path or URL of the blend file, as the worker sees it.
        only: Prepare just these sources. The blend is published once all of its sources are complete.
        force: Recompute, and repair what differs.
        target_tokens: A budget in place of the file's, such as 10B.
    """
    with _steps_for(blend, only or [], force, target_tokens or None) as steps:
        try:
            _run_tasks(steps)
        except TokenblendError as error:
            steps.run.error = error
        except BaseException:  # cancelled: without this, Prefect would wait for the tasks to finish
            steps.stop()
            raise
        result = outcome(steps.run)
    publish_outcome(steps.run.spec.name, result)
    for warning in result.warnings:
        get_run_logger().warning("%s", warning)
    if result.status == "failed":
        return Failed(message=str(BlendFailed(result)))
    return Completed(
        message=f"{'Published' if result.changed else 'Unchanged:'} {result.version}"
        if result.version
        else result.warnings[-1]
    )


@contextlib.contextmanager
def _steps_for(blend: str, only: list[str], force: bool, target_tokens: str | None) -> Iterator[Steps]:
    if steps := started_steps.get():
        yield steps
        return
    end_with_serve()
    logging.getLogger("prefect.flow_runs").addFilter(_is_first_report)
    try:
        # The UI's Retry repeats the parameters, and must not force again what the first try finished.
        run = Run(load_spec(blend, {"target_tokens": target_tokens}), only, force and flow_run.get_run_count() <= 1)
        with run:
            yield Steps(run)
    except Exception as error:
        raise explain(error) from None


def _is_first_report(record: logging.LogRecord) -> bool:
    """After a deployment's run has failed and said why, Prefect logs that again as "unexpected", with a traceback."""
    return not (record.exc_info and isinstance(record.exc_info[1], FailedRun | TokenblendError))


def _submit(task: Task[..., Any], steps: Steps, *names: str, after: list[Any]) -> Any:
    named = task.with_options(task_run_name=_plain_name(" ".join([task.name, *(names or [steps.run.spec.name])])))
    return named.submit(steps, *names, wait_for=after)


def _run_tasks(steps: Steps) -> None:
    run = steps.run
    resolved = _submit(tasks.resolve, steps, after=[])
    resolved.result()
    tokenizing: dict[Future[Any], tuple[str, Any]] = {}
    for name in run.wanted:
        submitted = _submit(tasks.tokenize, steps, name, after=[resolved])
        tokenizing[submitted.wrapped_future] = (name, submitted)
    merges = []
    while tokenizing:
        for done in wait(tokenizing, return_when=FIRST_COMPLETED).done:
            name, submitted = tokenizing.pop(done)
            submitted.wait()
            # Submitted only now: behind a failed task it would stay Pending for ever.
            if submitted.state.is_completed():
                merges.append(_submit(tasks.merge, steps, name, after=[submitted]))
    for submitted in merges:
        submitted.wait()
    if run.all_merged:
        exports = [_submit(tasks.export, steps, name, after=merges) for name in run.spec.blend.outputs.exports]
        for submitted in exports:
            submitted.wait()
        for submitted in exports:
            submitted.result()
        _submit(tasks.assemble, steps, after=merges + exports).result()
