"""Starting the Dask cluster that a blend file describes, and stopping it after the run."""

import contextlib
import importlib
import os
import tempfile
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from tokenblend.errors import BlendFileError
from tokenblend.executors.local import LocalProcesses
from tokenblend.spec.model import Cluster

_hosted: list[tuple[contextlib.ExitStack, Any]] = []
"""What stops a cluster, and its BatchJobs if it has such."""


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
        with _started(cluster) as (started, _):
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
    stack = contextlib.ExitStack()
    started, jobs = stack.enter_context(_started(cluster))
    _hosted.append((stack, jobs))
    return started.scheduler_address, getattr(started, "security", None), jobs is not None


def _ask_about_jobs() -> str | None:
    jobs = _hosted[-1][1]
    return jobs.why_none_will_come() if jobs else None


def _stop_hosted() -> None:
    with contextlib.suppress(AssertionError):  # Dask's last check, which a job that was refused fails
        _hosted.pop()[0].close()


@contextlib.contextmanager
def _started(cluster: Cluster) -> Iterator[tuple[Any, Any]]:
    from tokenblend.executors.dask_jobs import BatchJobs

    kind = _cluster_class(cluster.type)
    bases = {base.__name__ for base in kind.__mro__}
    with contextlib.ExitStack() as stack:
        options = dict(cluster.options)
        if "JobQueueCluster" in bases:
            options = _private_batch_options(kind, options, stack)
        elif "LocalCluster" in bases:
            options = {"dashboard_address": None} | _with_tls(options)
        try:
            with _without_pages(cluster.options):
                started = kind(**options)
        except (TypeError, ValueError) as error:
            raise BlendFileError(f"`cluster.options` do not suit {cluster.type}: {error}") from None
        stack.callback(started.close)
        jobs = BatchJobs(started) if "JobQueueCluster" in bases else None
        if cluster.scale:
            started.scale(cluster.scale)
        yield started, jobs


def _cluster_class(path: str) -> Any:
    from distributed.deploy import Cluster as DaskCluster

    module, _, name = path.rpartition(".")
    try:
        kind = getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError) as error:
        raise BlendFileError(f"`cluster.type`: cannot import {path} ({error}). Install its package.") from None
    if not (isinstance(kind, type) and issubclass(kind, DaskCluster)):
        raise BlendFileError(f"`cluster.type`: {path} is not a Dask cluster class.")
    return kind


def _with_tls(options: dict[str, Any]) -> dict[str, Any]:
    """Have Dask make a key for this cluster, unless the user has chosen. Without one, anyone could run code on it."""
    import dask.config

    has_chosen = options.keys() & {"security", "protocol"} or dask.config.get("distributed.comm.require-encryption")
    return options if has_chosen else options | {"security": True}


def _private_batch_options(kind: Any, options: dict[str, Any], stack: contextlib.ExitStack) -> dict[str, Any]:
    import dask.config

    configured = dask.config.get(f"jobqueue.{options.get('config_name') or kind.job_cls.config_name}", {})
    scheduler = options.get("scheduler_options") or configured.get("scheduler-options") or {}
    if not _asks_for_dashboard(scheduler):
        scheduler = {"dashboard": False, "dashboard_address": "127.0.0.1:0"} | scheduler
    options = _with_tls(options) | {"scheduler_options": scheduler}
    if options.get("security") is True:
        # The jobs read their key from a file. They start in this folder, so they can see it.
        shared = options.get("shared_temp_directory") or configured.get("shared-temp-directory") or "."
        shared = os.path.abspath(os.path.expanduser(os.path.expandvars(shared)))
        try:
            keys = tempfile.TemporaryDirectory(prefix=".tokenblend-dask-", dir=shared)
        except OSError as error:
            raise BlendFileError(
                f"Cannot write the Dask workers' key to {shared} ({error.strerror}). In `cluster.options`, set "
                "`shared_temp_directory` to a folder that all nodes see."
            ) from None
        options["shared_temp_directory"] = stack.enter_context(keys)
    return options


def _asks_for_dashboard(options: dict[str, Any]) -> bool:
    return bool(options.get("dashboard", options.get("dashboard_address")))


def _without_pages(options: dict[str, Any]) -> contextlib.AbstractContextManager[Any]:
    """Even without a dashboard, a scheduler shows its logs and its jobs' errors to anyone, over HTTP."""
    import dask.config

    is_wanted = _asks_for_dashboard(options.get("scheduler_options") or options)
    return dask.config.set({} if is_wanted else {"distributed.scheduler.http.routes": []})
