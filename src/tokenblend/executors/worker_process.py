"""The other end of `local`: a parent that forks on request, and the workers that it forks."""

import contextlib
import gc
import logging
import logging.handlers
import os
import signal
import sys
import threading
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import NoReturn

from tokenblend.background import is_safe_to_fork
from tokenblend.errors import explain


class _LogToDriver(logging.handlers.QueueHandler):
    def __init__(self, driver: Connection, sending: threading.Lock) -> None:
        logging.Handler.__init__(self)
        self._driver, self._sending = driver, sending

    def enqueue(self, record: logging.LogRecord) -> None:
        with self._sending:
            self._driver.send(record)


def _work(driver: Connection) -> None:
    sending = threading.Lock()
    logging.getLogger("tokenblend").addHandler(_LogToDriver(driver, sending))
    answer: tuple[object, Exception | None]
    while True:
        try:
            function, arguments = driver.recv()
            answer = (function(*arguments), None)
        except EOFError:
            return
        except BaseException as error:  # a panic in Rust is no Exception
            answer = (None, explain(error))
        with sending:
            driver.send(answer)


def _fork(driver: Connection) -> None:
    descriptor = recv_handle(driver)
    gc.freeze()  # or a worker's collector would touch, and so copy, every shared page
    if not os.fork():
        try:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            driver.close()
            _work(Connection(descriptor))
        finally:
            os._exit(0)
    os.close(descriptor)


def _end(*_: object) -> NoReturn:
    """End the workers, and wait for them, so that none is left when this process is gone."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    os.killpg(0, signal.SIGTERM)
    with contextlib.suppress(ChildProcessError):
        while True:
            os.wait()
    os._exit(0)


def main(descriptor: str) -> None:
    signal.signal(signal.SIGTERM, _end)
    driver = Connection(int(descriptor))
    try:
        while True:
            # To receive a job's function is to import its module, once for all workers.
            preload, _ = driver.recv()
            if preload is None:
                _fork(driver)
                continue
            with contextlib.suppress(Exception):  # the job will meet the same error, and report it
                preload()
            driver.send(is_safe_to_fork())
    finally:
        _end()


if __name__ == "__main__":
    main(*sys.argv[1:])
