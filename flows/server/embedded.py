"""A Prefect server in a child process that ends when this one does, however that happens.

Prefect's own ephemeral server times out on first use, outlives its parent, and loses task history at exit.
"""

import atexit
import contextlib
import os
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import IO, Self

from tokenblend.errors import BlendFileError, TokenblendError
from tokenblend.flows.server.discovery import Server, database_file, is_healthy, own_home, require_own_home, server_log
from tokenblend.flows.server.password import choose_password, keeping_password

LOOPBACK = "127.0.0.1"
_START_SECONDS = 180
_MOST_LOG_BYTES = 8 << 20
_SETTINGS = {
    "DO_NOT_TRACK": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_API_BLOCKS_REGISTER_ON_START": "false",
    # Each task state is written at once. Prefect rounds the interval down, and at 0 it spins a whole core.
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_BATCH_SIZE": "1",
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_FLUSH_INTERVAL": "1",
    "PREFECT_SERVER_SERVICES_EVENT_PERSISTER_FLUSH_INTERVAL": "0.25",
    "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
    "PREFECT_SERVER_UI_API_URL": "/api",
    # By default Prefect answers every origin, so any page open in the user's browser could start code here.
    "PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS": "",
}
# One run's server has no automations to trigger, and no UI to stream to.
_FOR_ONE_RUN = {
    "PREFECT_SERVER_SERVICES_TRIGGERS_ENABLED": "false",
    "PREFECT_SERVER_EVENTS_STREAM_OUT_ENABLED": "false",
    "PREFECT_SERVER_LOGS_STREAM_OUT_ENABLED": "false",
    "PREFECT_SERVER_LOGS_STREAM_PUBLISHING_ENABLED": "false",
}


def _open_log() -> IO[bytes]:
    """Open the log that this home's servers append to. A long one is first moved to server.log.1."""
    (log := server_log()).parent.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(FileNotFoundError):
        if log.stat().st_size > _MOST_LOG_BYTES:
            log.replace(f"{log}.1")
    return log.open("a+b")


class EmbeddedServer:
    """With `full`, it has the UI and the scheduler, and listens where it is told."""

    def __init__(self, host: str = LOOPBACK, port: int = 0, full: bool = False) -> None:
        self._host, self._port, self._full = host, port, full

    def __enter__(self) -> Self:
        self.password = choose_password(for_ui=self._full)
        require_own_home()
        try:
            # Bound here, so that no other process can take the port while the child starts.
            listener = socket.create_server(
                (self._host, self._port), family=socket.AF_INET6 if ":" in self._host else socket.AF_INET
            )
        except (OSError, OverflowError) as error:
            raise BlendFileError(
                f"Cannot listen on {self._host}:{self._port} ({error}). Choose another --port."
            ) from None
        host = {"": LOOPBACK, "0.0.0.0": LOOPBACK, "::": "::1"}.get(self._host, self._host)
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        self.server = Server(f"{self.url}/api", self.password)
        self._resources = contextlib.ExitStack()
        self.password_file = self._resources.enter_context(keeping_password(self.server))
        self._log = self._resources.enter_context(_open_log())
        self._log_start = self._log.tell()
        arguments = [str(listener.fileno()), str(database_file()), str(int(self._full))]
        settings = _SETTINGS | ({} if self._full else _FOR_ONE_RUN)
        environment = settings | dict(os.environ)
        environment |= {"PREFECT_API_URL": self.server.api_url, "PREFECT_SERVER_API_AUTH_STRING": self.password}
        with listener:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "tokenblend.flows.server.process", *arguments],
                stdin=subprocess.PIPE,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[listener.fileno()],
                env=environment,
                start_new_session=True,  # Ctrl-C must leave it up long enough to record how the run ended
            )
        return self

    def wait_until_ready(self) -> str:
        deadline = time.monotonic() + _START_SECONDS
        while not is_healthy(self.server.api_url, 1):
            if not self.is_alive or time.monotonic() > deadline:
                self._log.seek(self._log_start)
                said = self._log.read()[-1500:].decode(errors="replace")
                raise TokenblendError(
                    f"The embedded Prefect server did not start. Its database is in {own_home()}, which must be on a "
                    f"local disk (set PREFECT_HOME) and may be deleted. It said:\n{said}"
                )
            time.sleep(0.02)
        return self.server.api_url

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def __exit__(self, *_: object) -> None:
        assert self._process.stdin
        self._process.stdin.close()
        self._process.kill()  # it would end as abruptly by itself
        self._process.wait()
        self._resources.close()


_shared: dict[tuple[int, Path], EmbeddedServer] = {}
"""By process and home. A forked child must not take its parent's for its own."""
_shared_lock = threading.Lock()


def shared_server() -> EmbeddedServer:
    """Give this process's server, and start one if it has none. It stays up, so that the next run starts at once."""
    with _shared_lock:
        if (server := _shared.get(key := (os.getpid(), own_home()))) is None or not server.is_alive:
            stop_shared_server()
            server = _shared[key] = EmbeddedServer().__enter__()
    return server


@atexit.register
def stop_shared_server() -> None:
    for key in [key for key in _shared if key[0] == os.getpid()]:
        _shared.pop(key).__exit__()
