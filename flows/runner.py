"""The half of `serve` that needs Prefect imported: it starts each due run in a process of its own."""

import asyncio
import contextlib
import os
import signal
from collections.abc import Callable, Sequence
from typing import cast
from uuid import UUID

from prefect.runner import Runner

from tokenblend.errors import TokenblendError
from tokenblend.flows.deployments import deployments_for
from tokenblend.flows.server import liveness
from tokenblend.flows.server.discovery import announcing
from tokenblend.flows.server.embedded import EmbeddedServer
from tokenblend.flows.server.session import using_server
from tokenblend.spec.loading import Spec

_POLL_SECONDS = 2


def run_deployments(specs: Sequence[Spec], server: EmbeddedServer, on_ready: Callable[[str], None]) -> None:
    deployments = deployments_for(specs)
    os.environ[liveness.SERVE_PID] = str(os.getpid())
    with using_server(api_url := server.wait_until_ready()), announcing(api_url):
        runner = Runner("tokenblend", query_seconds=_POLL_SECONDS, heartbeat_seconds=liveness.HEARTBEAT_SECONDS)
        ids = [cast(UUID, runner.add_deployment(deployment)) for deployment in deployments]
        liveness.mark_abandoned_runs(ids)
        liveness.install_watchdog()
        try:
            asyncio.run(_run(runner, server, on_ready))
        finally:
            with contextlib.suppress(Exception):  # the next start puts it right
                if server.is_alive:
                    liveness.mark_abandoned_runs(ids)
                    liveness.remove_watchdog()


async def _run(runner: Runner, server: EmbeddedServer, on_ready: Callable[[str], None]) -> None:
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
            raise TokenblendError("The Prefect server stopped. Start `tokenblend serve` again.")
        with contextlib.suppress(Exception):  # the next round tries again
            await asyncio.to_thread(liveness.mark_killed_runs)
    await running
