"""Lets a stopped run leave a request that has stalled. Python cannot interrupt a thread, so it is left behind."""

import contextlib
import contextvars
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from typing import TypeVar

from tokenblend.errors import Stopped

_POLL_SECONDS = 0.2
_open_runs: list[threading.Event] = []
_signalled: KeyboardInterrupt | None = None
_left: contextvars.ContextVar[threading.Event | None] = contextvars.ContextVar("left", default=None)
T = TypeVar("T")


def set_signalled(interrupt: KeyboardInterrupt | None) -> None:
    """Note that the process has been told to end. It takes no lock, so a signal handler may call it."""
    global _signalled
    _signalled = interrupt


def raise_if_signalled() -> None:
    """Raise the signal's exception again, since a library may have turned it into an error of its own."""
    if _signalled:
        raise _signalled


@contextlib.contextmanager
def watching(stopped: threading.Event) -> Iterator[None]:
    """Count a run as open. Requests do not know their run, so they are left once every open run has stopped."""
    _open_runs.append(stopped)
    try:
        yield
    finally:
        _open_runs.remove(stopped)


def raise_if_stopping() -> None:
    runs = list(_open_runs)
    if _signalled or (runs and all(stopped.is_set() for stopped in runs)):
        raise Stopped


def stoppable(call: Callable[[], T], meanwhile: Callable[[], object]) -> T:
    """Make the call in a thread that the process does not wait for, and raise Stopped as soon as the run stops."""
    answer: Future[T] = Future()
    left = threading.Event()

    def work() -> None:
        _left.set(left)
        try:
            answer.set_result(call())
        except BaseException as error:
            answer.set_exception(error)

    try:
        threading.Thread(target=contextvars.copy_context().run, args=(work,), daemon=True).start()
        while not wait([answer], _POLL_SECONDS).done:
            raise_if_stopping()
            meanwhile()
    finally:
        left.set()
    return answer.result()


def in_stoppable_call() -> bool:
    return _left.get() is not None


def raise_if_left() -> None:
    """End a call that nobody waits for any more, before it makes another request."""
    if (left := _left.get()) and left.is_set():
        raise Stopped
