"""A Prefect server with its UI, and a runner for some blends, in one command."""

import asyncio
import contextlib
import ipaddress
import os
import signal
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, cast
from uuid import UUID

from tokenblend.errors import BlendFileError, TokenblendError
from tokenblend.flows.server.discovery import announcing, local_server, server_log
from tokenblend.flows.server.embedded import EmbeddedServer
from tokenblend.flows.server.importing import importing_prefect

if TYPE_CHECKING:
    from prefect.deployments.runner import RunnerDeployment
    from prefect.runner import Runner

_POLL_SECONDS = 2


def serve(
    make_deployments: Callable[[], Sequence["RunnerDeployment"]], host: str, port: int, on_ready: Callable[[str], None]
) -> None:
    """Serve until a signal comes. Prefect is imported, and the deployments are made, while the server starts."""
    password = os.environ.get("PREFECT_SERVER_API_AUTH_STRING")
    if not password and not _is_loopback(host):
        raise BlendFileError(
            f"Anyone who reaches {host} could run code as you. Set PREFECT_SERVER_API_AUTH_STRING to user:password, "
            "or keep 127.0.0.1 and use an SSH tunnel."
        )
    if running := local_server():
        raise BlendFileError(
            f"`tokenblend serve` is running already, at {running}. Stop it, and name all blends in one command."
        )
    with EmbeddedServer(host, port, full=True) as server:
        # Through the environment, because each run is a process of its own.
        os.environ |= {"PREFECT_API_URL": f"{server.url}/api"}
        os.environ |= {"PREFECT_API_AUTH_STRING": password} if password else {}
        with importing_prefect():
            deployments = make_deployments()
        _run_deployments(deployments, server, on_ready)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _run_deployments(
    deployments: Sequence["RunnerDeployment"], server: EmbeddedServer, on_ready: Callable[[str], None]
) -> None:
    """Start each due run in a process of its own, until a signal comes."""
    from prefect.runner import Runner

    from tokenblend.flows.server import liveness, watchdog
    from tokenblend.flows.server.session import using_server

    os.environ[liveness.SERVE_PID] = str(os.getpid())
    with using_server(api_url := server.wait_until_ready()), announcing(api_url):
        runner = Runner("tokenblend", query_seconds=_POLL_SECONDS)
        ids = [cast(UUID, runner.add_deployment(deployment)) for deployment in deployments]
        liveness.mark_abandoned_runs(ids)
        watchdog.install_watchdog()
        try:
            asyncio.run(_run(runner, server, on_ready))
        finally:
            with contextlib.suppress(Exception):  # the next start puts it right
                if server.is_alive:
                    liveness.mark_abandoned_runs(ids)
                    watchdog.remove_watchdog()


async def _run(runner: "Runner", server: EmbeddedServer, on_ready: Callable[[str], None]) -> None:
    from tokenblend.flows.server import liveness

    def stop(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # a second Ctrl-C ends it at once, and the rest follows
        runner.handle_sigterm()

    running = asyncio.create_task(runner.start())
    while not runner.started and not running.done():
        await asyncio.sleep(0.02)
    signal.signal(signal.SIGINT, stop)
    if runner.started:
        on_ready(server.url)
    while not (await asyncio.wait([running], timeout=_POLL_SECONDS))[0]:
        if not server.is_alive:
            runner.pause_on_shutdown = False
            raise TokenblendError(f"The Prefect server stopped; see {server_log()}. Start `tokenblend serve` again.")
        with contextlib.suppress(Exception):  # the next round tries again
            await asyncio.to_thread(liveness.mark_killed_runs)
    await running
