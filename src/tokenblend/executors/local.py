"""Worker processes on this machine, forked from a parent that loads the tokenizer once for all of them.

The usual pools do not serve: in them one worker's death fails every job in flight, whichever source it is for, and
`multiprocessing` would import the user's script again in each worker.
"""

import contextlib
import logging
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import send_handle
from typing import Any

from tokenblend.errors import Stopped
from tokenblend.executors.backend import WORKER_ENVIRONMENT, Preload, Result

_log = logging.getLogger(__name__)


class WorkerLost(Exception):
    """The process died before it answered."""


def _set_variables(environment: Mapping[str, str]) -> None:
    os.environ.update(environment)


class _Parent:
    """The process that forks workers. When its connection closes, however that happens, it ends them and itself."""

    def __init__(self) -> None:
        self._connection, theirs = Pipe()
        self._is_preloading = False
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "tokenblend.executors.worker_process", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | WORKER_ENVIRONMENT,
                start_new_session=True,  # Ctrl-C is the driver's to handle
            )

    def preload(self, preload: Preload) -> None:
        """Have the parent call `preload`, and do not wait for it."""
        self._connection.send((preload, None))
        self._is_preloading = True

    def can_fork(self) -> bool:
        """Wait for a preload, and tell whether it is still safe to fork."""
        was_preloading, self._is_preloading = self._is_preloading, False
        return self._connection.recv() if was_preloading else True

    def fork(self, function: Callable[..., object]) -> Connection:
        ours, theirs = Pipe()
        with theirs:
            self._connection.send((None, function))
            send_handle(self._connection, theirs.fileno(), self._process.pid)
        return ours

    def kill(self) -> None:
        if self._process.returncode is None:
            self._process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):  # it is busy preloading
                self._process.wait(0.5)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()

    def close(self) -> None:
        self._connection.close()


class LocalProcesses:
    """A backend with a thread for each worker, which hands it one job at a time."""

    def __init__(self, count: int | None, environments: Sequence[Mapping[str, str]] = ()) -> None:
        """`environments` has variables for each worker. They reach the libraries that its jobs import when they run."""
        import loky

        self.count = count or loky.cpu_count()  # minds affinity and cgroup quotas
        self._threads = ThreadPoolExecutor(self.count, "tokenblend-worker")
        self._workers: dict[int, tuple[Connection, bool]] = {}
        """By thread: its worker, and whether that was forked after the preload."""
        self._unclaimed = list(environments)
        self._environments: dict[int, Mapping[str, str]] = {}
        """By thread, so that a worker that takes a dead one's place gets its GPU."""
        self._parents: list[_Parent] = []
        self._parent: _Parent | None = None
        self._has_preloaded = self._closed = False
        self._forking, self._starting = threading.Lock(), threading.Lock()

    def submit(
        self, function: Callable[..., Result], *arguments: Any, preload: Preload | None = None
    ) -> Future[Result]:
        return self._threads.submit(self._run, function, arguments, preload)

    def _run(self, function: Callable[..., Result], arguments: tuple[Any, ...], preload: Preload | None) -> Result:
        thread = threading.get_ident()
        try:
            worker = self._worker_of(thread, function, preload)
            worker.send((function, arguments))
            while isinstance(message := worker.recv(), logging.LogRecord):
                logging.getLogger(message.name).log(message.levelno, "%s", message.msg)
        except (EOFError, OSError) as error:
            if not isinstance(error, EOFError | ConnectionError) and error.errno:  # such as too many open files
                raise
            if lost := self._workers.pop(thread, None):
                lost[0].close()
            raise WorkerLost from None
        result, failure = message
        if failure:
            raise failure
        return result

    def _worker_of(self, thread: int, function: Callable[..., object], preload: Preload | None) -> Connection:
        worker, is_preloaded = self._workers.get(thread, (None, False))
        if worker and (is_preloaded or not preload):
            return worker
        if worker:  # a new fork costs milliseconds, and loading a tokenizer seconds
            self._workers.pop(thread)[0].close()
        with self._forking:
            try:
                worker = self._fork(function, preload)
            except (EOFError, ConnectionError):  # the parent died, which is no fault of this job
                self._parent = None
                worker = self._fork(function, preload)
            self._workers[thread] = (worker, self._has_preloaded)
            if thread not in self._environments and self._unclaimed:
                self._environments[thread] = self._unclaimed.pop()
        if thread in self._environments:
            worker.send((_set_variables, (self._environments[thread],)))
            worker.recv()
        return worker

    def _fork(self, function: Callable[..., object], preload: Preload | None) -> Connection:
        if preload and not self._has_preloaded:
            self._has_preloaded = True
            self._live_parent().preload(preload)
        if not self._live_parent().can_fork():
            _log.debug("The tokenizer cannot be shared, so each worker loads its own.")
            self._parent = None
        return self._live_parent().fork(function)

    def _live_parent(self) -> _Parent:
        with self._starting:
            if self._closed:
                raise Stopped
            if self._parent is None:
                self._parent = _Parent()
                self._parents.append(self._parent)
            return self._parent

    def is_loss(self, error: BaseException) -> bool:
        return isinstance(error, WorkerLost)

    def close(self) -> None:
        with self._starting:
            self._closed = True
        for parent in self._parents:
            parent.kill()
        self._threads.shutdown()
        for worker, _ in self._workers.values():
            worker.close()
        for parent in self._parents:
            parent.close()
