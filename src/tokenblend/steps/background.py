"""A run's steps in threads, so that they can start while the orchestrator is still starting."""

import contextlib
import functools
import threading
from collections.abc import Callable
from concurrent.futures import Future

from tokenblend.errors import explain
from tokenblend.steps.run import Run


def _in_thread(work: Callable[[], object]) -> Future[object]:
    """A daemon, because a step that waits on the network must not hold up Ctrl-C."""
    future: Future[object] = Future()

    def settle() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(explain(error))

    threading.Thread(target=settle, daemon=True).start()
    return future


class Steps:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.stopped = threading.Event()
        self._started: dict[tuple[str, ...], Future[object]] = {}
        self._lock = threading.Lock()

    def start(self, step: str, *names: str, again: bool = False) -> Future[object]:
        """A step runs once, whoever asks first; `again` is for a retry."""
        with self._lock:
            if again or (step, *names) not in self._started:
                self._started[(step, *names)] = _in_thread(lambda: getattr(self.run, step)(*names))
            return self._started[(step, *names)]

    @property
    def started_count(self) -> int:
        return len(self._started)

    def head_start(self) -> None:
        """Go as far as the merges. A failure waits in its future for the task that will report or retry it."""

        def source(name: str) -> None:
            self.start("tokenize", name).result()
            self.start("merge", name)

        def sources(resolved: Future[object]) -> None:
            for name in [] if resolved.exception() else self.run.wanted:
                _in_thread(functools.partial(source, name))

        self.start("resolve").add_done_callback(sources)

    def stop(self) -> None:
        self.stopped.set()
        with contextlib.suppress(Exception):
            self.run.workers.close()
