"""Importing Prefect as quickly as can be, and with its analytics off."""

import contextlib
import gc
import os
from collections.abc import Iterator


@contextlib.contextmanager
def importing_prefect() -> Iterator[None]:
    os.environ.setdefault("DO_NOT_TRACK", "1")  # Prefect reads it on import
    was_enabled = gc.isenabled()
    gc.disable()  # the garbage collector takes a good part of the time, and finds nothing
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
