"""Overlaps requests to storage that answers slowly. Results keep their order, and no thread outlives its call."""

import contextlib
import contextvars
import functools
import queue
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from tokenblend.fs.filesystems import CONNECTIONS, is_object_store, protocol_of

Item = TypeVar("Item")
Result = TypeVar("Result")


def at_once(*urls: str, most: int = CONNECTIONS // 2) -> int:
    """Say how many requests to make at a time. A disk gains nothing, and a client such as FTP's has one connection."""
    protocols = {protocol_of(url) for url in urls if not is_object_store(url)}
    is_slow = any(map(is_object_store, urls)) or bool(protocols - {"file"})
    return most if is_slow and protocols <= {"file", "http", "https", "hub"} else 1


@contextlib.contextmanager
def ahead(function: Callable[[Item], Result], items: Iterable[Item], count: int) -> Iterator[Iterator[Result]]:
    """Give the results one by one. At most `count` are being made or waiting, which bounds the memory."""
    if count == 1:
        yield map(function, items)
        return

    def results() -> Iterator[Result]:
        pending: deque[Future[Result]] = deque()
        for item in items:
            # The context holds a Dask job's receipt, and the task that a logged retry belongs to.
            pending.append(pool.submit(contextvars.copy_context().run, function, item))
            if len(pending) == count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()

    with ThreadPoolExecutor(count, "tokenblend-request") as pool:
        yield results()


def each(function: Callable[[Item], Result], items: Iterable[Item], count: int) -> list[Result]:
    """Call `function` on every item, `count` at a time. The first error in the items' order is raised."""
    items = list(items)
    with ahead(function, items, count if len(items) > 1 else 1) as results:
        return list(results)


class HomeThread:
    """Lets helper threads wait for storage while one thread does all the computing.

    Engines keep their caches per thread, and some must not be called from two at once.
    """

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] | None = None

    @property
    def is_serving(self) -> bool:
        return self._calls is not None

    def call(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Run a function in the thread that serves, or here if none does."""
        if self._calls is None:
            return function(*arguments)
        future: Future[Result] = Future()
        self._calls.put((functools.partial(function, *arguments), future))
        return future.result()

    def serve(self, work: Callable[[], Result]) -> Result:
        """Run `work` in another thread, and answer its calls until it ends."""
        calls = self._calls = queue.SimpleQueue()
        with ThreadPoolExecutor(1, "tokenblend-request") as pool:
            done = pool.submit(contextvars.copy_context().run, work)
            done.add_done_callback(lambda _: calls.put(None))
            waiting = iter(calls.get, None)
            try:
                for function, future in waiting:
                    try:
                        future.set_result(function())
                    except BaseException as error:  # a panic in Rust is no Exception
                        future.set_exception(error)
            finally:
                for _, future in waiting:  # after Ctrl-C, the helpers must not wait for ever
                    future.cancel()
        return done.result()
