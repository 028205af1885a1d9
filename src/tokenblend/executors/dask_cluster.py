"""Running jobs on Dask. Its workers need tokenblend installed, and access to the input and the store."""

import contextlib
import functools
import importlib.util
import logging
import math
import os
import pickle
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path
from typing import Any

from tokenblend.errors import BlendFileError, TokenblendError, TransientError, explain, redact
from tokenblend.executors.backend import WORKER_ENVIRONMENT, Preload, Result
from tokenblend.executors.dask_copies import Receipt, confirm, with_receipt
from tokenblend.executors.dask_startup import Target, running_cluster
from tokenblend.hashing import checksum, key_of
from tokenblend.limits import LIMITS
from tokenblend.spec.model import Cluster

_CONFIRMED_AT_ONCE = 16


@functools.cache
def source_digest() -> str:
    """Tell one build from another of the same version number, by a hash of its modules.

    A checkout has links where a wheel has folders, and gives the same.
    """
    package = Path(__file__).parents[1]
    modules = [
        Path(folder, name)
        for folder, _, names in os.walk(package, followlinks=True)
        for name in names
        if name.endswith(".py")
    ]
    checksums = {
        module.relative_to(package).as_posix(): checksum(module.read_bytes())
        for module in modules
        if all(map(str.isidentifier, module.relative_to(package).with_suffix("").parts))  # not an editor's leftovers
    }
    return key_of(checksums)[:12]


def _in_worker(driver_digest: str, pickled_job: bytes) -> Receipt:
    """Run a job. It is unpickled only after the check, since another build may lack its classes."""
    if driver_digest != source_digest():  # it could put other tokens under the same keys
        raise TokenblendError(
            f"The Dask worker on {socket.gethostname()} has another build of tokenblend: {source_digest()} (version "
            f"{version('tokenblend')}), where this run has {driver_digest}. Install the same code on both, and start "
            "the workers again."
        )
    for name, value in WORKER_ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    function, arguments = pickle.loads(pickled_job)
    return with_receipt(function, *arguments)


def _confirmed(job: Future[Receipt], pool: ThreadPoolExecutor) -> Future[Any]:
    """Give the future of a job's result, which is there once the driver has confirmed the job's receipt."""
    result: Future[Any] = Future()

    def finish() -> None:
        if result.set_running_or_notify_cancel():
            try:
                result.set_result(confirm(job.result()))
            except Exception as error:
                result.set_exception(error)

    def on_done(_: object) -> None:
        try:
            pool.submit(finish)  # not in this thread, which is Dask's event loop
        except RuntimeError:  # the backend is closed
            if result.set_running_or_notify_cancel():
                result.set_exception(CancelledError())

    result.add_done_callback(lambda _: result.cancelled() and job.cancel())
    job.add_done_callback(on_done)
    return result


class DaskWorkers:
    """A backend on a Dask cluster. Not for several threads at once, except for `count` and `is_loss`."""

    def __init__(self, scheduler: str | None, cluster: Cluster | None) -> None:
        if not importlib.util.find_spec("distributed"):
            raise BlendFileError("Dask is not installed. Install tokenblend with its `dask` extra.")
        self._scheduler, self._cluster = scheduler, cluster
        self._expected = cluster.scale or 1 if cluster else 1
        self._resources = contextlib.ExitStack()
        self._client: Any = None
        self._failure: tuple[TokenblendError, float] | None = None
        self._count, self._counted_at = 0, 0.0
        self._counting = threading.Lock()
        self._had_workers = False
        self._gone_for_good: str | None = None
        with contextlib.suppress(TokenblendError):  # kept for `submit`
            self._connect()

    def _connect(self) -> None:
        """Connect. A failure stands for a while, or each source in turn would wait for the same one."""
        from distributed import Client

        if self._failure and time.monotonic() < self._failure[1]:
            raise self._failure[0]
        self.close()
        try:
            self._confirming = ThreadPoolExecutor(_CONFIRMED_AT_ONCE)
            self._resources.callback(self._confirming.shutdown, wait=False)
            target, security, self._why_none_will_come = (
                self._resources.enter_context(running_cluster(self._cluster))
                if self._cluster
                else Target(self._scheduler)
            )
            self._start_waiting()
            try:
                self._client = Client(
                    target, security=security, set_as_default=False, timeout=LIMITS.dask_connect_seconds
                )
            except OSError:
                raise TransientError(f"Cannot reach the Dask scheduler at {target}. Check that it runs.") from None
            except (ValueError, TypeError) as error:
                raise BlendFileError(f"`scheduler`: cannot use {target} ({error}). Give tcp://HOST:PORT.") from None
        except Exception as error:
            self.close()
            self._failure = (explain(error), time.monotonic() + LIMITS.dask_connect_seconds)
            raise self._failure[0] from None
        self._resources.callback(self._client.close)
        self._executor = self._client.get_executor(pure=False)

    def _start_waiting(self) -> None:
        self._none_since = self._asked_at = time.monotonic()
        self._warn_at = self._none_since + LIMITS.dask_patience_seconds

    @property
    def count(self) -> int:
        """Count the threads, or raise if there are none and none will come. Whoever waits for a job polls this."""
        with self._counting:
            client = self._client
            if (
                client
                and client.status == "running"
                and time.monotonic() - self._counted_at > LIMITS.dask_recount_seconds
            ):
                with contextlib.suppress(OSError, TimeoutError):  # a lost scheduler shows in the jobs
                    self._recount(client)
                self._counted_at = time.monotonic()
        if self._gone_for_good:
            raise TokenblendError(self._gone_for_good)
        return max(self._count, self._expected)

    def _recount(self, client: Any) -> None:
        before, self._count = self._count, sum(client.nthreads(callback_timeout=LIMITS.dask_connect_seconds).values())
        self._had_workers |= bool(self._count)
        if before or self._count:
            self._start_waiting()
            return
        now, address = time.monotonic(), redact(client.scheduler.address)
        if self._why_none_will_come:
            if now - self._asked_at > LIMITS.dask_ask_seconds and not self._gone_for_good:
                self._asked_at, self._gone_for_good = now, self._why_none_will_come()
        elif self._had_workers and now - self._none_since > LIMITS.dask_give_up_seconds:
            self._gone_for_good = (
                f"All workers of the Dask scheduler at {address} have ended, and none has come for "
                f"{LIMITS.dask_give_up_seconds // 60} minutes. Their walltime may have run out. "
                "Finished chunks are kept: start "
                "workers, and run again to go on."
            )
        if now > self._warn_at and not self._gone_for_good:
            self._warn_at = math.inf
            left = " left" if self._had_workers else ""
            logging.getLogger("tokenblend").warning("The Dask scheduler at %s has no worker%s. Waiting.", address, left)

    def submit(
        self, function: Callable[..., Result], *arguments: Any, preload: Preload | None = None
    ) -> Future[Result]:
        if not self._client or self._client.status != "running":
            self._connect()
        job = self._executor.submit(_in_worker, source_digest(), pickle.dumps((function, arguments)))
        return _confirmed(job, self._confirming)

    def is_loss(self, error: BaseException) -> bool:
        """Tell whether the job was lost. Dask cancels every job when its scheduler goes."""
        return isinstance(error, CancelledError) or type(error).__name__ == "KilledWorker"

    def close(self) -> None:
        """Disconnect. The scheduler drops the jobs of a client that has left."""
        self._client = None
        self._resources.close()
