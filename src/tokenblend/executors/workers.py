"""Running a step's jobs on any backend: a few at a time, and again if a worker dies."""

import functools
import itertools
import logging
import math
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, wait
from typing import TypeVar

from tokenblend.errors import Stopped, TransientError, explaining
from tokenblend.executors.backend import Backend, Preload, Result

Job = TypeVar("Job")

_TRIES_PER_JOB = 3
_log = logging.getLogger(__name__)


def _explained(function: Callable[[Job], Result], job: Job) -> Result:
    with explaining():
        return function(job)


class Workers:
    """The workers that all sources of a run share. Nothing starts until the first job."""

    def __init__(self, start: Callable[[], Backend], less_memory: str = "Try fewer --workers.") -> None:
        self._start, self._less_memory = start, less_memory
        self._started: Backend | None = None
        self._lock = threading.RLock()
        self._closed = False

    @property
    def _backend(self) -> Backend:
        with self._lock:
            if self._closed:
                raise Stopped
            self._started = self._started or self._start()
            return self._started

    @property
    def count(self) -> int:
        return self._backend.count

    def run(
        self,
        function: Callable[[Job], Result],
        jobs: Iterable[Job],
        preload_for: Callable[[Job], Preload | None] = lambda job: None,
    ) -> Iterator[tuple[Job, Result]]:
        """Yield results as they finish. Few jobs are in flight at once, so sources take turns and memory stays flat."""
        waiting, explained = iter(jobs), functools.partial(_explained, function)
        running: dict[Future[Result], tuple[Job, int]] = {}

        def submit(job: Job, attempt: int) -> None:
            with self._lock:
                running[self._backend.submit(explained, job, preload=preload_for(job))] = (job, attempt)

        try:
            while True:
                for job in itertools.islice(waiting, max(0, math.ceil(1.5 * self.count) + 1 - len(running))):
                    submit(job, 1)
                if not running:
                    return
                done = wait(running, timeout=1, return_when=FIRST_COMPLETED).done
                # Oldest first, so that a failure does not discard the finished jobs before it.
                for future in [future for future in running if future in done]:
                    job, attempt = running.pop(future)
                    error = CancelledError() if future.cancelled() else future.exception()
                    if error is None:
                        yield job, future.result()
                    elif not self._backend.is_loss(error):
                        raise error
                    elif attempt < _TRIES_PER_JOB:
                        _log.warning(
                            "A worker died. Its job goes to another: try %d of %d.", attempt + 1, _TRIES_PER_JOB
                        )
                        submit(job, attempt + 1)
                    else:
                        raise TransientError(f"Workers keep dying, most likely for lack of memory. {self._less_memory}")
        finally:
            for future in running:
                future.cancel()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if self._started:
                self._started.close()
