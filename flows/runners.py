"""What runs the DAG's steps without Prefect: all of them when there is nothing to do, and the first while it starts."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from tokenblend.errors import TokenblendError
from tokenblend.fs.overlap import at_once
from tokenblend.run.context import Context
from tokenblend.selection.blend import ResolvedBlend
from tokenblend.steps.resolve import Resolve
from tokenblend.steps.step import SourceStep, Step
from tokenblend.steps.tokenize import Tokenize

SOURCES_AT_ONCE = 16
Output = TypeVar("Output", covariant=True)


class Pending(Protocol[Output]):
    def result(self) -> Output:
        """Wait for the step, and return its output or raise its error."""


class Runner(Protocol):
    def submit(self, label: str, step: Step[Output]) -> Pending[Output]: ...


@dataclass(frozen=True)
class InLine:
    """Runs each step at once, with no retries."""

    may_work: bool = True
    """If not, a step that would move tokens fails with `HasWork`."""
    threads: Executor | None = None
    """For the sources' steps, so that they wait for a remote store at the same time."""

    def submit(self, label: str, step: Step[Output]) -> Pending[Output]:
        if self.threads and isinstance(step, SourceStep):
            return self.threads.submit(step.run, self.may_work)
        future: Future[Output] = Future()
        try:
            future.set_result(step.run(self.may_work))
        except TokenblendError as error:
            future.set_exception(error)
        return future


@contextlib.contextmanager
def without_work(context: Context) -> Iterator[InLine]:
    count = at_once(context.store.root.url)
    threads = ThreadPoolExecutor(count, "tokenblend-source")
    try:
        yield InLine(may_work=False, threads=threads if count > 1 else None)
    except KeyboardInterrupt:
        context.stop()
        raise
    finally:
        threads.shutdown(cancel_futures=True)


class HeadStart:
    """Runs the first steps in threads while Prefect starts. The first try of their tasks waits for that."""

    def __init__(self, context: Context, known: ResolvedBlend | None) -> None:
        self._threads = ThreadPoolExecutor(SOURCES_AT_ONCE + 1, "tokenblend-head-start")
        self._sources: dict[str, Future[Any]] = {}
        self._resolved: Future[ResolvedBlend] | None = self._threads.submit(self._begin, context, known)

    def _begin(self, context: Context, known: ResolvedBlend | None) -> ResolvedBlend:
        blend = Resolve(context, known).run()
        if not (context.spec.stages or context.spec.sweep):  # their caps are decided by a later step
            self._sources = {name: self._threads.submit(Tokenize(context, name, blend).run) for name in context.wanted}
        return blend

    def take(self, step: Step[Output]) -> Future[Any] | None:
        """Give the step's run, if it has been started and not yet been taken."""
        if isinstance(step, Resolve):
            started, self._resolved = self._resolved, None
            return started
        return self._sources.pop(step.name, None) if isinstance(step, Tokenize) else None

    def close(self) -> None:
        """Wait for the threads. Stop the context first."""
        self._threads.shutdown(cancel_futures=True)
