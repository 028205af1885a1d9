"""Starting the Dask cluster that a blend file describes, and stopping it after the run."""

import contextlib
import importlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from tokenblend.errors import BlendFileError
from tokenblend.executors.local import LocalProcesses
from tokenblend.spec.model import Cluster

_hosted: list[tuple[Any, Any]] = []
"""A cluster, and its BatchJobs if it has such."""


class Target(NamedTuple):
    address: str | None
    security: Any = None
    why_none_will_come: Callable[[], str | None] | None = None
    """Asks about the workers' batch jobs, if the cluster has such."""


@contextlib.contextmanager
def running_cluster(cluster: Cluster) -> Iterator[Target]:
    """Run the cluster for the block.

    A class from outside Dask gets a process of its own: dask_jobqueue takes over Ctrl-C on import, which raises
    outside the main thread, and inside it would make an interrupted run exit with 0.
    """
    import dask.config

    if cluster.type.startswith(("distributed.", "dask.")):
        with _start(cluster)[0] as started:
            yield Target(started.scheduler_address, started.security)
        return
    with contextlib.closing(LocalProcesses(1)) as host:
        address, security, has_jobs = host.submit(_host, cluster, dask.config.config).result()
        try:
            yield Target(address, security, (lambda: host.submit(_ask_about_jobs).result()) if has_jobs else None)
        finally:
            host.submit(_stop_hosted).result()


def _host(cluster: Cluster, settings: dict[str, Any]) -> tuple[str, Any, bool]:
    import dask.config

    dask.config.update(dask.config.config, settings)
    started, jobs = _start(cluster)
    _hosted.append((started, jobs))
    return started.scheduler_address, getattr(started, "security", None), jobs is not None


def _ask_about_jobs() -> str | None:
    jobs = _hosted[-1][1]
    return jobs.why_none_will_come() if jobs else None


def _stop_hosted() -> None:
    with contextlib.suppress(AssertionError):  # Dask's last check, which a job that was refused fails
        _hosted.pop()[0].close()


def _start(cluster: Cluster) -> tuple[Any, Any]:
    from distributed.deploy import Cluster as DaskCluster

    from tokenblend.executors.dask_jobs import BatchJobs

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
    jobs = BatchJobs(started) if any(base.__name__ == "JobQueueCluster" for base in kind.__mro__) else None
    if cluster.scale:
        started.scale(cluster.scale)
    return started, jobs
