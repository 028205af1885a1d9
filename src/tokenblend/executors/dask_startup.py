"""Starting the Dask cluster that a blend file describes, and stopping it after the run."""

import contextlib
import importlib
from collections.abc import Iterator
from typing import Any

from tokenblend.errors import BlendFileError
from tokenblend.executors.local import LocalProcesses
from tokenblend.spec.model import Cluster

_hosted: list[Any] = []


@contextlib.contextmanager
def running_cluster(cluster: Cluster) -> Iterator[tuple[str, Any]]:
    """Run the cluster for the block, and give its scheduler's address and its TLS settings.

    A class from outside Dask gets a process of its own: dask_jobqueue takes over Ctrl-C on import, which raises
    outside the main thread, and inside it would make an interrupted run exit with 0.
    """
    import dask.config

    if cluster.type.startswith(("distributed.", "dask.")):
        with _start(cluster) as started:
            yield started.scheduler_address, started.security
        return
    with contextlib.closing(LocalProcesses(1)) as host:
        found = host.submit(_host, cluster, dask.config.config).result()
        try:
            yield found
        finally:
            host.submit(_stop_hosted).result()


def _host(cluster: Cluster, settings: dict[str, Any]) -> tuple[str, Any]:
    import dask.config

    dask.config.update(dask.config.config, settings)
    _hosted.append(started := _start(cluster))
    return started.scheduler_address, getattr(started, "security", None)


def _stop_hosted() -> None:
    _hosted.pop().close()


def _start(cluster: Cluster) -> Any:
    from distributed.deploy import Cluster as DaskCluster

    module, _, name = cluster.type.rpartition(".")
    try:
        kind = getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError) as error:
        raise BlendFileError(f"`cluster.type`: cannot import {cluster.type} ({error}). Install its package.") from None
    if not (isinstance(kind, type) and issubclass(kind, DaskCluster)):
        raise BlendFileError(f"`cluster.type`: {cluster.type} is not a Dask cluster class.")
    try:
        started = kind(**cluster.options)
    except (TypeError, ValueError) as error:
        raise BlendFileError(f"`cluster.options` do not suit {cluster.type}: {error}") from None
    if cluster.scale:
        started.scale(cluster.scale)
    return started
