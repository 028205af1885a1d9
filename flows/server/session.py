"""Reporting to a given server from this process, and leaving its history in order."""

import contextlib
import logging
import os
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from urllib.parse import urlsplit
from uuid import UUID

from prefect import get_client, tags
from prefect.client.schemas.filters import TaskRunFilter
from prefect.context import SyncClientContext
from prefect.events.worker import EventsWorker
from prefect.logging.handlers import APILogWorker
from prefect.settings import (
    PREFECT_API_AUTH_STRING,
    PREFECT_API_URL,
    PREFECT_CLIENT_SERVER_VERSION_CHECK_ENABLED,
    temporary_settings,
)

from tokenblend.errors import TokenblendError, http_status, redact
from tokenblend.flows.server.discovery import Server
from tokenblend.flows.server.embedded import EmbeddedServer
from tokenblend.flows.server.liveness import mark_killed_runs, owner_tag

_HISTORY_SECONDS = 5


def using_server(server: Server) -> contextlib.AbstractContextManager[Any]:
    settings: dict[Any, Any] = {PREFECT_API_URL: server.api_url}
    if server.password:
        settings |= {PREFECT_API_AUTH_STRING: server.password, PREFECT_CLIENT_SERVER_VERSION_CHECK_ENABLED: False}
    host = urlsplit(server.api_url).hostname or ""
    if server.password or host in ("127.0.0.1", "localhost"):
        _bypass_proxy(host)
    return temporary_settings(settings)


def _bypass_proxy(host: str) -> None:
    """Keep requests to this machine away from a proxy. Clusters set one, which would get the password and fail."""
    listed = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
    if not {host, "*"} & set(listed.split(",")):
        os.environ["no_proxy"] = f"{listed},{host}".lstrip(",")


@contextlib.contextmanager
def reporting_to(server: Server, embedded: EmbeddedServer | None, verbose: bool) -> Iterator[None]:
    """Have the flow runs of the block report to this server, tagged so that their death can be noticed."""
    with using_server(server), tags(owner_tag()), _console_logs(verbose):
        if embedded:  # as late as can be, so that the settings are made while it starts
            embedded.wait_until_ready()
        else:
            check_server(server.api_url)
        with SyncClientContext.get_or_create():  # one client for all, since each takes 40 ms to make
            mark_killed_runs()
            try:
                yield
            finally:
                if embedded:  # on Ctrl-C too, or they would be sent at exit, when the server is gone
                    _send_logs_and_events()


def check_server(api_url: str) -> None:
    with get_client(sync_client=True) as client:
        try:
            client.read_flow_runs(limit=1)
        except Exception as error:
            reason = (str(error) or type(error).__name__).splitlines()[0]
            fix = (
                "Start it, set PREFECT_API_AUTH_STRING if it has a password or PREFECT_API_KEY for Prefect Cloud, or "
                "unset PREFECT_API_URL to use an embedded one."
            )
            if http_status(error) == 500 and not (PREFECT_API_AUTH_STRING.value() or "").isascii():
                fix = "Prefect's own server cannot check a password outside ASCII. Give it one without such letters."
            raise TokenblendError(
                f"Cannot use the Prefect server at {redact(api_url)}: {redact(reason)}. {fix}"
            ) from None


def wait_for_history(flow_run_id: UUID, tasks: int) -> None:
    """Wait until the server has recorded the tasks. They reach it as events, which it would lose if it stopped."""
    finished = TaskRunFilter.model_validate(
        {
            "flow_run_id": {"any_": [flow_run_id]},
            "state": {"type": {"any_": ["COMPLETED", "FAILED", "CRASHED", "CANCELLED"]}},
        }
    )
    deadline = time.monotonic() + _HISTORY_SECONDS
    with get_client(sync_client=True) as client:
        while time.monotonic() < deadline and not client.read_task_runs(
            task_run_filter=finished, offset=max(tasks - 1, 0), limit=1
        ):
            time.sleep(0.05)


def _send_logs_and_events() -> None:
    with ThreadPoolExecutor(2) as pool:  # inside a notebook's event loop, these would return coroutines
        for worker in (APILogWorker, EventsWorker):
            pool.submit(worker.drain_all, timeout=_HISTORY_SECONDS)


@contextlib.contextmanager
def _console_logs(wanted: bool) -> Iterator[None]:
    """Keep Prefect's lines and tracebacks off the terminal, unless wanted. The run's log on the server has them."""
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
