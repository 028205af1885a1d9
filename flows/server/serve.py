"""A Prefect server with its UI, and a runner for some blends, in one command."""

import ipaddress
import os
from collections.abc import Callable, Sequence

from tokenblend.errors import BlendFileError
from tokenblend.flows.server.discovery import local_server
from tokenblend.flows.server.embedded import EmbeddedServer, paused_collector
from tokenblend.spec.loading import Spec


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
        with paused_collector():
            from tokenblend.flows.runner import run_deployments
        run_deployments(specs, server, on_ready)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
