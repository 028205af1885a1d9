"""Calling the flow from this process against a given server, and leaving its history in order."""

import contextlib
import logging
import time
from collections.abc import Iterator
from typing import Any
from uuid import UUID

from prefect import get_client, tags
from prefect.client.schemas.filters import FlowFilter, FlowRunFilter, TaskRunFilter
from prefect.events.worker import EventsWorker
from prefect.logging.handlers import APILogWorker
from prefect.settings import PREFECT_API_URL, PREFECT_FLOWS_HEARTBEAT_FREQUENCY, temporary_settings
from prefect.states import Crashed

from tokenblend.errors import TokenblendError, redact
from tokenblend.flows.blend import prepare_blend, started_steps
from tokenblend.steps.background import Steps
from tokenblend.storage.owners import owner_is_dead, unique_name

HEARTBEAT_SECONDS = 30
_HISTORY_SECONDS = 5
_OWNER_TAG = "process-"


def using_server(api_url: str) -> contextlib.AbstractContextManager[Any]:
    return temporary_settings({PREFECT_API_URL: api_url, PREFECT_FLOWS_HEARTBEAT_FREQUENCY: HEARTBEAT_SECONDS})


def run_flow(steps: Steps, api_url: str, is_embedded: bool, verbose: bool) -> None:
    run = steps.run
    with using_server(api_url), tags(_OWNER_TAG + unique_name()), _console_logs(verbose):
        check_server(api_url)
        mark_killed_runs()
        token = started_steps.set(steps)
        try:
            only = run.wanted if len(run.wanted) < len(run.states) else None
            target = run.spec.blend.target_tokens
            state = prepare_blend(
                redact(run.spec.file or run.spec.name),
                only,
                run.force,
                str(target) if target else None,
                return_state=True,
            )
        finally:
            started_steps.reset(token)
        if is_embedded and state.state_details.flow_run_id:
            _wait_for_history(state.state_details.flow_run_id, steps.started_count)
    if not state.is_completed() and not run.error and not any(source.error for source in run.states.values()):
        raise TokenblendError(f"The Prefect run ended {state.name}: {state.message}")


def check_server(api_url: str) -> None:
    with get_client(sync_client=True) as client:
        try:
            client.read_flow_runs(limit=1)
        except Exception as error:
            reason = (str(error) or type(error).__name__).splitlines()[0]
            raise TokenblendError(
                f"Cannot use the Prefect server at {api_url}: {reason}. Start it, "
                "set PREFECT_API_AUTH_STRING if it has a password, or unset PREFECT_API_URL to use an embedded one."
            ) from None


def mark_killed_runs() -> None:
    """A killed process cannot report its end, so the next one on its machine does."""
    unfinished = FlowRunFilter.model_validate({"state": {"type": {"any_": ["RUNNING", "PENDING", "CANCELLING"]}}})
    ours = FlowFilter.model_validate({"name": {"any_": [prepare_blend.name]}})
    with get_client(sync_client=True) as client:
        for run in client.read_flow_runs(flow_filter=ours, flow_run_filter=unfinished):
            if any(tag.startswith(_OWNER_TAG) and owner_is_dead(tag) for tag in run.tags):
                client.set_flow_run_state(run.id, Crashed(message="Its process was killed."), force=True)


def _wait_for_history(flow_run_id: UUID, tasks: int) -> None:
    """Task runs reach the server as events, which it would lose if it stopped now."""
    finished = TaskRunFilter.model_validate(
        {"flow_run_id": {"any_": [flow_run_id]}, "state": {"type": {"any_": ["COMPLETED", "FAILED", "CRASHED"]}}}
    )
    deadline = time.monotonic() + _HISTORY_SECONDS
    with get_client(sync_client=True) as client:
        while time.monotonic() < deadline and not client.read_task_runs(
            task_run_filter=finished, offset=max(tasks - 1, 0), limit=1
        ):
            time.sleep(0.05)
    APILogWorker.drain_all(timeout=_HISTORY_SECONDS)
    EventsWorker.drain_all(timeout=_HISTORY_SECONDS)


@contextlib.contextmanager
def _console_logs(wanted: bool) -> Iterator[None]:
    """Prefect's lines and tracebacks stay in the run's log on the server, unless asked for."""
    loggers = [logging.getLogger(name) for name in ("", "prefect", "prefect.flow_runs", "prefect.task_runs")]
    consoles = {h for logger in loggers for h in logger.handlers if type(h).__name__ == "PrefectConsoleHandler"}

    def is_wanted(record: logging.LogRecord) -> bool:
        return wanted or not record.name.startswith("prefect")

    for handler in consoles:
        handler.addFilter(is_wanted)
    try:
        yield
    finally:
        for handler in consoles:
            handler.removeFilter(is_wanted)
