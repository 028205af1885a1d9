"""Showing tokenblend's own log, of retries, waits and repairs, in the flow run's."""

import contextlib
import contextvars
import logging
from collections.abc import Iterator

from prefect import get_run_logger


class _ToRun(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.INFO)
        self._run_logger = get_run_logger()  # it names the run, so it serves in any thread
        # Without the run's settings, a thread such as the prefetch's would make Prefect start a second server.
        self._context = contextvars.copy_context()

    def emit(self, record: logging.LogRecord) -> None:
        self._context.copy().run(self._run_logger.log, record.levelno, "%s", record.getMessage())


@contextlib.contextmanager
def logging_to_run() -> Iterator[None]:
    logger, handler = logging.getLogger("tokenblend"), _ToRun()
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
