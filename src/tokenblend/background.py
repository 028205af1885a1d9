"""Threads that run beside a block of code, and forking without them."""

import contextlib
import contextvars
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

Work = Callable[[threading.Event], None]
"""Returns soon after its event is set. It is called again after a pause."""


class _Thread:
    def __init__(self, work: Work) -> None:
        self._work, self._variables = work, contextvars.copy_context()  # they say which Prefect run this is

    def start(self) -> None:
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._variables.run, args=(self._work, self._done), daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._done.set()
        self._thread.join()


_running: list[_Thread] = []


@contextlib.contextmanager
def alongside(work: Work) -> Iterator[None]:
    """Do the work in a thread until the block ends."""
    (thread := _Thread(work)).start()
    _running.append(thread)
    try:
        yield
    finally:
        _running.remove(thread)
        thread.stop()


@contextlib.contextmanager
def paused_threads() -> Iterator[None]:
    """End the threads of `alongside` for the block, so that it may fork."""
    with contextlib.ExitStack() as stack:
        for thread in list(_running):
            thread.stop()
            stack.callback(thread.start)
        yield


def is_safe_to_fork() -> bool:
    """Tell whether this is the only thread: a child would wait for ever for the others. jemalloc prepares for forks."""
    try:
        return sum("jemalloc" not in file.read_text() for file in Path("/proc/self/task").glob("*/comm")) == 1
    except OSError:  # a thread is just ending
        return False
