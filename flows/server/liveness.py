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
from prefect.client.schemas.objects import FlowRun, StateType
from prefect.events.actions import ChangeFlowRunState
from prefect.events.schemas.automations import AutomationCore, EventTrigger, Posture
from prefect.states import Crashed

from tokenblend.fs.owners import owner_is_dead, unique_name

FLOW_NAME = "tokenblend"
HEARTBEAT_SECONDS = 30
WATCHED_TAG = "tokenblend-watched"
"""Promises a heartbeat every HEARTBEAT_SECONDS. Prefect's own pace is slower, and would look like death."""
WATCHDOG = "tokenblend: mark silent runs as crashed"
SERVE_PID = "TOKENBLEND_SERVE_PID"
_MISSED_HEARTBEATS = 3
_OWNER_TAG = "process-"
_UNFINISHED = {"state": {"type": {"any_": ["RUNNING", "PENDING", "CANCELLING"]}}}


def owner_tag() -> str:
    return _OWNER_TAG + unique_name()


def mark_killed_runs() -> None:
    """Runs from the command line name their process, so the next one on that machine can tell that it is gone."""
    for run in _unfinished():
        if any(tag.startswith(_OWNER_TAG) and owner_is_dead(tag) for tag in run.tags):
            _crash(run, "Its process was killed.")


def mark_abandoned_runs(deployment_ids: Sequence[UUID]) -> None:
    """For `serve` while it has no run of its own. Each would keep its deployment's one slot for ever."""
    for run in _unfinished(deployment_id={"any_": deployment_ids}):
        _crash(run, "`tokenblend serve` ended during this run.")


def _unfinished(**filters: Any) -> list[FlowRun]:
    with get_client(sync_client=True) as client:
        return client.read_flow_runs(
            flow_filter=FlowFilter.model_validate({"name": {"any_": [FLOW_NAME]}}),
            flow_run_filter=FlowRunFilter.model_validate(_UNFINISHED | filters),
        )


def _crash(run: FlowRun, message: str) -> None:
    with get_client(sync_client=True) as client:
        state = client.read_flow_run(run.id).state  # it may have ended well since it was listed
        if state and state.is_final():
            return
        its_tasks = TaskRunFilter.model_validate(_UNFINISHED | {"flow_run_id": {"any_": [run.id]}})
        for task in client.read_task_runs(task_run_filter=its_tasks):
            client.set_task_run_state(task.id, Crashed(message=message), force=True)
        client.set_flow_run_state(run.id, Crashed(message=message), force=True)


def end_with_serve() -> None:
    """A run that `serve` started has no server to report to once `serve` is killed."""

    def watch(parent: int) -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    if parent := os.environ.get(SERVE_PID):
        threading.Thread(target=watch, args=[int(parent)], daemon=True).start()


def install_watchdog() -> None:
    """When a whole machine dies, only the server can notice: the run's heartbeats stop."""
    signs_of_life = ("heartbeat", "Completed", "Failed", "Cancelled", "Crashed")
    trigger = EventTrigger.model_validate(
        {
            "after": {"prefect.flow-run.heartbeat"},
            "expect": {f"prefect.flow-run.{name}" for name in signs_of_life},
            "match": {"prefect.resource.id": "prefect.flow-run.*"},
            "match_related": {"prefect.resource.role": "tag", "prefect.resource.id": f"prefect.tag.{WATCHED_TAG}"},
            "for_each": {"prefect.resource.id"},
            "posture": Posture.Proactive,
            "threshold": 1,
            "within": datetime.timedelta(seconds=_MISSED_HEARTBEATS * HEARTBEAT_SECONDS),
        }
    )
    action = ChangeFlowRunState(
        name=None,
        force=False,
        state=StateType.CRASHED,
        message="Its heartbeats stopped: the process or its machine is gone.",
    )
    with get_client(sync_client=True) as client:
        if not client.read_automations_by_name(WATCHDOG):
            client.create_automation(AutomationCore(name=WATCHDOG, trigger=trigger, actions=[action]))


def remove_watchdog() -> None:
    """For a server that is about to stop: at its next start, the silence since would crash runs that ended well."""
    with get_client(sync_client=True) as client:
        for automation in client.read_automations_by_name(WATCHDOG):
            client.delete_automation(automation.id)
