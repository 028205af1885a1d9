"""A killed run cannot report its end. These do it in its place, so that it does not stay Running."""

import datetime
import os
import threading
import time
from collections.abc import Sequence
from typing import Any
from uuid import UUID

from prefect import get_client
from prefect.client.schemas.filters import FlowFilter, FlowRunFilter, TaskRunFilter
from prefect.client.schemas.objects import FlowRun, State
from prefect.states import Cancelled, Crashed

from tokenblend.fs.owners import owner_is_dead, unique_name
from tokenblend.tasks.artifacts import end_summary

FLOW_NAME = "tokenblend"
SERVE_PID = "TOKENBLEND_SERVE_PID"
_STATES_ON_THEIR_WAY = datetime.timedelta(seconds=5)
_OWNER_TAG = "process-"
_UNFINISHED = {"state": {"type": {"any_": ["RUNNING", "PENDING", "CANCELLING"]}}}


def owner_tag() -> str:
    return _OWNER_TAG + unique_name()


def mark_killed_runs() -> None:
    """Runs from the command line name their process, so the next one on that machine can tell that it is gone."""
    for run in _unfinished():
        if any(tag.startswith(_OWNER_TAG) and owner_is_dead(tag) for tag in run.tags):
            _crash(run, "Its process was killed.")
    _end_tasks_of_ended_runs()


def _end_tasks_of_ended_runs() -> None:
    """A worker or the watchdog marks only the flow run."""
    ended = FlowRunFilter.model_validate({"state": {"type": {"any_": ["CRASHED", "CANCELLED", "FAILED"]}}})
    with get_client(sync_client=True) as client:
        unfinished = TaskRunFilter.model_validate(_UNFINISHED)
        for run in client.read_flow_runs(flow_filter=_our_flow(), flow_run_filter=ended, task_run_filter=unfinished):
            # The last states of a run that ended in good order may still be on their way.
            if run.state and run.state.timestamp < datetime.datetime.now(datetime.UTC) - _STATES_ON_THEIR_WAY:
                end_tasks(run.id, run.state)


def end_tasks(run_id: UUID, run_state: State) -> None:
    """End a run's unfinished tasks and its summary as the run has ended."""
    its_tasks = TaskRunFilter.model_validate(_UNFINISHED | {"flow_run_id": {"any_": [run_id]}})
    kind = Cancelled if run_state.is_cancelled() or run_state.is_cancelling() else Crashed
    with get_client(sync_client=True) as client:
        for task in client.read_task_runs(task_run_filter=its_tasks):
            client.set_task_run_state(task.id, kind(message=run_state.message), force=True)
    end_summary(run_id, kind.__name__)


def _our_flow() -> FlowFilter:
    return FlowFilter.model_validate({"name": {"any_": [FLOW_NAME]}})


def mark_abandoned_runs(deployment_ids: Sequence[UUID]) -> None:
    """For `serve` while it has no run of its own. Each would keep its deployment's one slot for ever."""
    for run in _unfinished(deployment_id={"any_": deployment_ids}):
        _crash(run, "`tokenblend serve` ended during this run.")


def _unfinished(**filters: Any) -> list[FlowRun]:
    with get_client(sync_client=True) as client:
        return client.read_flow_runs(
            flow_filter=_our_flow(),
            flow_run_filter=FlowRunFilter.model_validate(_UNFINISHED | filters),
        )


def _crash(run: FlowRun, message: str) -> None:
    with get_client(sync_client=True) as client:
        state = client.read_flow_run(run.id).state  # it may have ended well since it was listed
        if state and state.is_final():
            return
        end_tasks(run.id, Crashed(message=message))
        client.set_flow_run_state(run.id, Crashed(message=message), force=True)


def end_with_serve() -> None:
    """A run that `serve` started has no server to report to once `serve` is killed."""

    def watch(parent: int) -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    if parent := os.environ.get(SERVE_PID):
        threading.Thread(target=watch, args=[int(parent)], daemon=True).start()
