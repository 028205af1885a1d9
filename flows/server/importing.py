"""Importing Prefect as quickly as can be, and with its analytics off."""

import contextlib
import gc
import os
import signal
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def importing_prefect() -> Iterator[None]:
    os.environ.setdefault("DO_NOT_TRACK", "1")  # Prefect reads it on import
    was_enabled = gc.isenabled()
    gc.disable()  # the garbage collector takes a good part of the time, and finds nothing
    try:
        with _signals_held_back():
            yield
    finally:
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def _signals_held_back() -> Iterator[None]:
    """An interrupt within an import can leave Python's import lock held, and other threads waiting for ever."""
    received: list[int] = []
    handlers = {}
    if threading.current_thread() is threading.main_thread():
        for sign in (signal.SIGINT, signal.SIGTERM):
            if callable(signal.getsignal(sign)):
                handlers[sign] = signal.signal(sign, lambda number, _: received.append(number))
    try:
        yield
    finally:
        for sign, handler in handlers.items():
            signal.signal(sign, handler)
        if received:
            signal.raise_signal(received[0])
