"""The executor seam: the same jobs run in local processes or on a Dask cluster."""

import itertools
import math
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, CancelledError, Future, wait
from multiprocessing import resource_tracker
from typing import Any, Protocol, TypeVar

from tokenblend.errors import Stopped, TransientError, explain

Job = TypeVar("Job")
Result = TypeVar("Result")

_LOSSES_PER_JOB = 3
# Parallelism comes from the processes, and threads of their own would only contend.
WORKER_ENVIRONMENT = {
    "RAYON_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "TRANSFORMERS_VERBOSITY": "error",
    # glibc would hand each chunk's buffers back to the kernel, and fault them in again for the next.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(64 << 20),
}


class Backend(Protocol):
    @property
    def count(self) -> int: ...

    def submit(self, function: Callable[..., Result], *arguments: Any) -> Future[Result]: ...

    def is_loss(self, error: BaseException) -> bool:
        """Whether the job died with its worker, and so may be submitted again."""

    def close(self) -> None: ...


def _start_worker(parent: int) -> None:
    def die_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=die_with_parent, daemon=True).start()


class LocalProcesses:
    """loky, because `multiprocessing` would import the user's script again in every worker."""

    def __init__(self, count: int | None) -> None:
        import loky

        self.count = count or loky.cpu_count()  # minds affinity and cgroup quotas
        self._pool: Any = None

    def submit(self, function: Callable[..., Result], *arguments: Any) -> Future[Result]:
        import loky

        if self._pool is not None:
            try:
                return self._pool.submit(function, *arguments)
            except BrokenExecutor:
                self.close()
        self._pool = loky.ProcessPoolExecutor(
            self.count, initializer=_start_worker, initargs=(os.getpid(),), env=WORKER_ENVIRONMENT
        )
        # Ctrl-C is the driver's to handle. Workers inherit this mask, so it holds even while they start.
        resource_tracker.ensure_running()  # starting it later would undo the mask
        before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            return self._pool.submit(function, *arguments)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)

    def is_loss(self, error: BaseException) -> bool:
        return isinstance(error, BrokenExecutor)

    def close(self) -> None:
        if self._pool is not None:
            self._pool.shutdown(wait=True, kill_workers=True)
            self._pool = None


def _guarded(function: Callable[[Job], Result], job: Job) -> Result:
    try:
        return function(job)
    except Exception as error:
        raise explain(error) from None


class Workers:
    """Shared by all sources of a run. Nothing starts until the first job."""

    def __init__(self, start: Callable[[], Backend]) -> None:
        self._start = start
        self._started: Backend | None = None
        self._lock = threading.RLock()
        self._closed = False

    @property
    def _backend(self) -> Backend:
        with self._lock:
            if self._closed:
                raise Stopped("The run was stopped.")
            self._started = self._started or self._start()
            return self._started

    @property
    def count(self) -> int:
        return self._backend.count

    def _submit(self, function: Callable[[Job], Result], job: Job) -> Future[Result]:
        with self._lock:
            return self._backend.submit(_guarded, function, job)

    def run(self, function: Callable[[Job], Result], jobs: Iterable[Job]) -> Iterator[tuple[Job, Result]]:
        """Results as they finish. Few jobs are in flight at once, so sources take turns and memory stays flat."""
        waiting = iter(jobs)
        running: dict[Future[Result], tuple[Job, int]] = {}
        while True:
            for job in itertools.islice(waiting, max(0, math.ceil(1.5 * self.count) + 1 - len(running))):
                running[self._submit(function, job)] = (job, 0)
            if not running:
                return
            for future in wait(running, timeout=1, return_when=FIRST_COMPLETED).done:
                job, losses = running.pop(future)
                error = CancelledError() if future.cancelled() else future.exception()
                if error is None:
                    yield job, future.result()
                elif not self._backend.is_loss(error):
                    raise error
                elif losses + 1 < _LOSSES_PER_JOB:
                    running[self._submit(function, job)] = (job, losses + 1)
                else:
                    raise TransientError("Workers keep dying, most likely for lack of memory. Try fewer --workers.")

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if self._started:
                self._started.close()
