"""A Prefect server with its UI, and a runner for some blends, in one command."""

import asyncio
import contextlib
import os
import signal
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, cast
from uuid import UUID

from tokenblend.errors import BlendFileError, TokenblendError
from tokenblend.flows.server.discovery import announcing, local_server, server_log
from tokenblend.flows.server.embedded import EmbeddedServer
from tokenblend.flows.server.importing import importing_prefect

if TYPE_CHECKING:
    from prefect.client.schemas.objects import FlowRun
    from prefect.deployments.runner import RunnerDeployment
    from prefect.runner import Runner

_POLL_SECONDS = 2


def serve(
    make_deployments: Callable[[], Sequence["RunnerDeployment"]],
    host: str,
    port: int,
    on_ready: Callable[[EmbeddedServer], None],
) -> None:
    """Serve until a signal comes. Prefect is imported, and the deployments are made, while the server starts."""
    if running := local_server():
        raise BlendFileError(
            f"`tokenblend serve` is running already, at {running.api_url}. Stop it, and name all blends in one command."
        )
    with EmbeddedServer(host, port, full=True) as embedded:
        # Through the environment, because each run is a process of its own.
        os.environ |= {"PREFECT_API_URL": embedded.server.api_url, "PREFECT_API_AUTH_STRING": embedded.password}
        with importing_prefect():
            deployments = make_deployments()
        _run_deployments(deployments, embedded, on_ready)


def _run_deployments(
    deployments: Sequence["RunnerDeployment"], embedded: EmbeddedServer, on_ready: Callable[[EmbeddedServer], None]
) -> None:
    """Start each due run in a process of its own, until a signal comes."""
    from prefect.runner import Runner

    from tokenblend.flows.server import liveness, watchdog
    from tokenblend.flows.server.session import using_server

    os.environ[liveness.SERVE_PID] = str(os.getpid())
    with using_server(embedded.server), announcing(embedded.wait_until_ready()):
        runner = Runner("tokenblend", query_seconds=_POLL_SECONDS)
        ids = [cast(UUID, runner.add_deployment(deployment)) for deployment in deployments]
        liveness.mark_abandoned_runs(ids)
        watchdog.install_watchdog()
        try:
            asyncio.run(_run_in_order(runner, embedded, on_ready))
        finally:
            with contextlib.suppress(Exception):  # the next start puts it right
                if embedded.is_alive:
                    liveness.mark_abandoned_runs(ids)
                    watchdog.remove_watchdog()


async def _run_in_order(runner: "Runner", embedded: EmbeddedServer, on_ready: Callable[[EmbeddedServer], None]) -> None:
    """A runner starts all that its client lists as due, and takes the client of its context."""
    from prefect.context import AsyncClientContext

    from tokenblend.flows.server.waiting import next_in_line

    async with AsyncClientContext.get_or_create() as context:
        list_due = context.client.get_scheduled_flow_runs_for_deployments

        async def list_next(**query: Any) -> list["FlowRun"]:
            due = await list_due(**query)
            return await asyncio.to_thread(next_in_line, due) if due else []

        context.client.get_scheduled_flow_runs_for_deployments = list_next  # type: ignore[method-assign, assignment]
        await _run(runner, embedded, on_ready)


async def _run(runner: "Runner", embedded: EmbeddedServer, on_ready: Callable[[EmbeddedServer], None]) -> None:
    from tokenblend.flows.server import liveness

    def stop(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # a second Ctrl-C ends it at once, and the rest follows
        runner.handle_sigterm()

    running = asyncio.create_task(runner.start())
    while not runner.started and not running.done():
        await asyncio.sleep(0.02)
    signal.signal(signal.SIGINT, stop)
    if runner.started:
        on_ready(embedded)
    while not (await asyncio.wait([running], timeout=_POLL_SECONDS))[0]:
        if not embedded.is_alive:
            runner.pause_on_shutdown = False
            raise TokenblendError(f"The Prefect server stopped; see {server_log()}. Start `tokenblend serve` again.")
        with contextlib.suppress(Exception):  # the next round tries again
            await asyncio.to_thread(liveness.mark_killed_runs)
    await running
