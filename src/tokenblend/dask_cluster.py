"""Dask behind the executor seam. Its workers need tokenblend installed, and access to the input and the store."""

import contextlib
import importlib
import os
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from tokenblend.errors import BlendFileError, TransientError
from tokenblend.spec.model import Cluster
from tokenblend.workers import WORKER_ENVIRONMENT, Result

_RECOUNT_SECONDS = 2


def _in_worker(function: Callable[..., Result], *arguments: Any) -> Result:
    for name, value in WORKER_ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    return function(*arguments)


class DaskWorkers:
    def __init__(self, scheduler: str | None, cluster: Cluster | None) -> None:
        try:
            from distributed import Client
        except ImportError:
            raise BlendFileError("Dask is not installed. Install tokenblend with its `dask` extra.") from None
        self._resources = contextlib.ExitStack()
        target = self._resources.enter_context(_start_cluster(cluster)) if cluster else scheduler
        try:
            self._client = Client(target, set_as_default=False)
        except OSError as error:
            self._resources.close()
            raise TransientError(f"Cannot reach the Dask scheduler at {target}: {error}") from None
        self._resources.callback(self._client.close)
        self._executor = self._client.get_executor(pure=False)
        self._expected = cluster.scale or 1 if cluster else 1
        self._count, self._counted_at = 0, 0.0

    @property
    def count(self) -> int:
        """Asked again now and then, since a batch system starts workers when it pleases."""
        if time.monotonic() - self._counted_at > _RECOUNT_SECONDS:
            self._count, self._counted_at = sum(self._client.nthreads().values()), time.monotonic()
        return max(self._count, self._expected)

    def submit(self, function: Callable[..., Result], *arguments: Any) -> Future[Result]:
        return self._executor.submit(_in_worker, function, *arguments)

    def is_loss(self, error: BaseException) -> bool:
        return type(error).__name__ == "KilledWorker"

    def close(self) -> None:
        self._executor.shutdown(wait=False)
        self._resources.close()


def _start_cluster(cluster: Cluster) -> Any:
    from distributed.deploy import Cluster as DaskCluster

    module, _, name = cluster.type.rpartition(".")
    try:
        kind = getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError) as error:
        raise BlendFileError(f"`cluster.type`: cannot import {cluster.type} ({error}). Install its package.") from None
    if not (isinstance(kind, type) and issubclass(kind, DaskCluster)):
        raise BlendFileError(f"`cluster.type`: {cluster.type} is not a Dask cluster class.")
    started = kind(**cluster.options)
    if cluster.scale:
        started.scale(cluster.scale)
    return started
