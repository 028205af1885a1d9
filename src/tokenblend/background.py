"""Threads that run beside a block of code, and whether there is any."""

import contextlib
import contextvars
import threading
from collections.abc import Callable, Iterator
from pathlib import Path


@contextlib.contextmanager
def alongside(work: Callable[[threading.Event], None]) -> Iterator[None]:
    """Do the work in a thread until the block ends. It returns soon after its event is set."""
    done, variables = threading.Event(), contextvars.copy_context()  # they say which Prefect run this is
    thread = threading.Thread(target=variables.run, args=(work, done), daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def is_safe_to_fork() -> bool:
    """Tell whether this is the only thread: a child would wait for ever for the others. jemalloc prepares for forks."""
    try:
        return sum("jemalloc" not in file.read_text() for file in Path("/proc/self/task").glob("*/comm")) == 1
    except OSError:  # a thread is just ending
        return False
