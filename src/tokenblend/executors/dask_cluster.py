"""Running jobs on Dask. Its workers need tokenblend installed, and access to the input and the store."""

import contextlib
import functools
import importlib.util
import logging
import math
import os
import time
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from importlib.metadata import version
from typing import Any

from tokenblend.errors import BlendFileError, TokenblendError, TransientError, explain, redact
from tokenblend.executors.backend import WORKER_ENVIRONMENT, Preload, Result
from tokenblend.executors.dask_startup import running_cluster
from tokenblend.spec.model import Cluster

CONNECT_SECONDS = 15
PATIENCE_SECONDS = 60
_RECOUNT_SECONDS = 2


@functools.cache
def _version() -> str:
    return version("tokenblend")


def _in_worker(driver_version: str, function: Callable[..., Result], *arguments: Any) -> Result:
    if driver_version != _version():  # it could put other tokens under the same keys
        raise TokenblendError(
            f"A Dask worker has tokenblend {_version()}, and this run has {driver_version}. Install the same on both."
        )
    for name, value in WORKER_ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    return function(*arguments)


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
        self._warn_at = math.inf
        with contextlib.suppress(TokenblendError):  # kept for `submit`
            self._connect()

    def _connect(self) -> None:
        """Connect. A failure stands for a while, or each source in turn would wait for the same one."""
        from distributed import Client

        if self._failure and time.monotonic() < self._failure[1]:
            raise self._failure[0]
        self.close()
        try:
            target, security = (
                self._resources.enter_context(running_cluster(self._cluster))
                if self._cluster
                else (self._scheduler, None)
            )
            try:
                self._client = Client(target, security=security, set_as_default=False, timeout=CONNECT_SECONDS)
            except OSError:
                raise TransientError(f"Cannot reach the Dask scheduler at {target}. Check that it runs.") from None
            except (ValueError, TypeError) as error:
                raise BlendFileError(f"`scheduler`: cannot use {target} ({error}). Give tcp://HOST:PORT.") from None
        except Exception as error:
            self.close()
            self._failure = (explain(error), time.monotonic() + CONNECT_SECONDS)
            raise self._failure[0] from None
        self._resources.callback(self._client.close)
        self._executor = self._client.get_executor(pure=False)
        self._warn_at = time.monotonic() + PATIENCE_SECONDS

    @property
    def count(self) -> int:
        """Count the threads. It asks again now and then, since a batch system starts workers when it pleases."""
        client, now = self._client, time.monotonic()
        if client and client.status == "running" and now - self._counted_at > _RECOUNT_SECONDS:
            with contextlib.suppress(OSError, TimeoutError):  # a lost scheduler shows in the jobs
                self._count = sum(client.nthreads(callback_timeout=CONNECT_SECONDS).values())
            self._counted_at = now
            if not self._count and now > self._warn_at:
                self._warn_at = math.inf
                address = redact(client.scheduler.address)
                logging.getLogger("tokenblend").warning("The Dask scheduler at %s has no worker. Waiting.", address)
        return max(self._count, self._expected)

    def submit(
        self, function: Callable[..., Result], *arguments: Any, preload: Preload | None = None
    ) -> Future[Result]:
        if not self._client or self._client.status != "running":
            self._connect()
        return self._executor.submit(_in_worker, _version(), function, *arguments)

    def is_loss(self, error: BaseException) -> bool:
        """Tell whether the job was lost. Dask cancels every job when its scheduler goes."""
        return isinstance(error, CancelledError) or type(error).__name__ == "KilledWorker"

    def close(self) -> None:
        """Disconnect. The scheduler drops the jobs of a client that has left."""
        self._client = None
        self._resources.close()
