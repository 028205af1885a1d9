"""The runs that wait for a deployment: they start in order, and at most one of them is a tick of its schedule.

Prefect's concurrency limit alone sends each waiting run away for 30 s, so whichever comes back first goes next. Its
way to drop runs would drop manual ones too.
"""

import contextlib
import datetime
import json
import threading
from collections.abc import Sequence
from typing import Any
from uuid import UUID

from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.filters import FlowRunFilter
from prefect.client.schemas.objects import FlowRun
from prefect.client.schemas.responses import SetStateStatus
from prefect.client.schemas.sorting import FlowRunSort
from prefect.exceptions import ObjectNotFound
from prefect.states import Cancelled

from tokenblend.background import alongside

_CHECK_SECONDS = 4
_LOOK_AHEAD = datetime.timedelta(seconds=8)
"""Over one check, so that two ticks are never both late. Under the 10 s by which Prefect starts a run early."""


def skipping_old_ticks(deployment_id: UUID) -> contextlib.AbstractContextManager[None]:
    """For a deployment's run: keep ticks from piling up behind it. On a work pool, no other code of ours runs."""

    def keep_up(done: threading.Event) -> None:
        while True:
            with contextlib.suppress(Exception), get_client(sync_client=True) as client:  # the next round tries again
                _skip_old_ticks(client, deployment_id)
            if done.wait(_CHECK_SECONDS):
                return

    return alongside(keep_up)


def next_in_line(due: Sequence[FlowRun]) -> list[FlowRun]:
    """For `serve`: of the due runs, in order, give the first of each deployment that has none going."""
    firsts = []
    with get_client(sync_client=True) as client:
        for deployment_id in {run.deployment_id for run in due if run.deployment_id}:
            skipped = _skip_old_ticks(client, deployment_id)
            waiting = [run for run in due if run.deployment_id == deployment_id and run.id not in skipped]
            if waiting and not _runs(client, deployment_id, ["PENDING", "RUNNING", "CANCELLING"]):
                firsts.append(waiting[0])
    return firsts


def _skip_old_ticks(client: SyncPrefectClient, deployment_id: UUID) -> set[UUID]:
    """Cancel each waiting tick that a later one makes needless: a run reads its input as it is when it starts."""
    skipped: set[UUID] = set()
    while True:  # the server lists only so many at once
        count_before = len(skipped)
        for run in _old_ticks(client, deployment_id):
            if _skip(client, run):
                skipped.add(run.id)
        if len(skipped) == count_before:
            return skipped


def _skip(client: SyncPrefectClient, run: FlowRun) -> bool:
    if any(state.is_final() for state in client.read_flow_run_states(run.id)):  # someone has pressed Retry
        return False
    state: Any = Cancelled(name="Skipped", message="A later tick of the schedule takes its place.")
    try:
        return client.set_flow_run_state(run.id, state).status == SetStateStatus.ACCEPT
    except ObjectNotFound:  # the server deletes ticks when their schedule is changed
        return True


def _old_ticks(client: SyncPrefectClient, deployment_id: UUID) -> list[FlowRun]:
    due = {"before_": datetime.datetime.now(datetime.UTC) + _LOOK_AHEAD}
    old, seen = [], set()
    for run in _runs(client, deployment_id, ["SCHEDULED", "PENDING", "RUNNING"], expected_start_time=due):
        if not run.auto_scheduled:
            continue
        parameters = json.dumps(run.parameters, sort_keys=True)  # another schedule may ask for something else
        if parameters in seen and run.state and run.state.is_scheduled():
            old.append(run)
        seen.add(parameters)
    return old


def _runs(client: SyncPrefectClient, deployment_id: UUID, state_types: list[str], **filters: Any) -> list[FlowRun]:
    """List a deployment's runs, the latest first."""
    filters |= {"deployment_id": {"any_": [deployment_id]}, "state": {"type": {"any_": state_types}}}
    return client.read_flow_runs(
        flow_run_filter=FlowRunFilter.model_validate(filters), sort=FlowRunSort.EXPECTED_START_TIME_DESC
    )
