"""A Prefect server with its UI, and a runner for some blends, in one command."""

import asyncio
import contextlib
import ipaddress
import os
from collections.abc import Callable, Sequence
from typing import Any

from tokenblend.errors import BlendFileError, TokenblendError
from tokenblend.flows.discovery import announcing, local_server
from tokenblend.flows.embedded import EmbeddedServer
from tokenblend.spec.loading import Spec

_POLL_SECONDS = 2


def serve(specs: Sequence[Spec], host: str, port: int, on_ready: Callable[[str], None]) -> None:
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
        os.environ |= {"PREFECT_API_URL": f"{server.url}/api", "DO_NOT_TRACK": "1"}
        os.environ |= {"PREFECT_API_AUTH_STRING": password} if password else {}
        from prefect.runner import Runner

        from tokenblend.flows.deployments import deployments_for, install_watchdog
        from tokenblend.flows.session import HEARTBEAT_SECONDS, using_server

        deployments = deployments_for(specs)
        with using_server(api_url := server.wait_until_ready()), announcing(api_url):
            install_watchdog()
            runner = Runner("tokenblend", query_seconds=_POLL_SECONDS, heartbeat_seconds=HEARTBEAT_SECONDS)
            for deployment in deployments:
                runner.add_deployment(deployment)
            on_ready(server.url)
            asyncio.run(_run(runner, server))


async def _run(runner: Any, server: EmbeddedServer) -> None:
    from tokenblend.flows.session import mark_killed_runs

    running = asyncio.create_task(runner.start())
    while not (await asyncio.wait([running], timeout=_POLL_SECONDS))[0]:
        if not server.is_alive:
            raise TokenblendError("The Prefect server stopped. Start `tokenblend serve` again.")
        with contextlib.suppress(Exception):  # the next round tries again
            await asyncio.to_thread(mark_killed_runs)
    await running


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
