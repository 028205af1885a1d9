"""When a whole machine dies, only the server can notice: an automation crashes the runs that fall silent.

A run says itself that it is alive, and that it has ended. Prefect's events for its states would not do: the server
holds each back until it has seen the one before, and a scheduled run's first state has none.
"""

import contextlib
import datetime
import threading
from collections.abc import Iterator
from uuid import UUID

from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.objects import StateType
from prefect.events import emit_event
from prefect.events.actions import ChangeFlowRunState
from prefect.events.schemas.automations import Automation, AutomationCore, EventTrigger, Posture

from tokenblend.background import alongside

WATCHDOG = "tokenblend: mark silent runs as crashed"
_ALIVE, _ENDED = "tokenblend.run.alive", "tokenblend.run.ended"
_HEARTBEAT_SECONDS, _MISSED_HEARTBEATS = 30, 3


@contextlib.contextmanager
def watched(run_id: UUID) -> Iterator[None]:
    """Send heartbeats during the block."""

    def beat(done: threading.Event) -> None:
        _emit(_ALIVE, run_id)
        while not done.wait(_HEARTBEAT_SECONDS):
            _emit(_ALIVE, run_id)

    try:
        with alongside(beat):
            yield
    finally:
        stop_watching(run_id)


def stop_watching(run_id: UUID) -> None:
    _emit(_ENDED, run_id)


def _emit(event: str, run_id: UUID) -> None:
    emit_event(event, {"prefect.resource.id": f"prefect.flow-run.{run_id}"})


def _automation() -> AutomationCore:
    trigger = EventTrigger.model_validate(
        {
            "after": {_ALIVE},
            "expect": {_ALIVE, _ENDED, "prefect.flow-run.Crashed", "prefect.flow-run.Cancelled"},
            "match": {"prefect.resource.id": "prefect.flow-run.*"},
            "for_each": {"prefect.resource.id"},
            "posture": Posture.Proactive,
            "threshold": 1,
            "within": datetime.timedelta(seconds=_MISSED_HEARTBEATS * _HEARTBEAT_SECONDS),
        }
    )
    message = "Its heartbeats stopped: the process or its machine is gone."
    action = ChangeFlowRunState(name=None, force=False, state=StateType.CRASHED, message=message)
    return AutomationCore(name=WATCHDOG, trigger=trigger, actions=[action])


def _installed(client: SyncPrefectClient) -> list[Automation]:
    """The client's `read_automations_by_name` sends a field that a 3.7 server refuses."""
    answer = client.request("POST", "/automations/filter", json={"automations": {"name": {"any_": [WATCHDOG]}}})
    return [Automation.model_validate(one) for one in answer.json()]


def install_watchdog() -> None:
    with get_client(sync_client=True) as client:
        if not _installed(client):
            client.create_automation(_automation())


def remove_watchdog() -> None:
    """For a server that is about to stop: at its next start, the silence since would crash runs that ended well."""
    with get_client(sync_client=True) as client:
        for automation in _installed(client):
            client.delete_automation(automation.id)
