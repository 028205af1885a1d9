"""What runs the DAG's steps when Prefect does not."""

import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import Any, ParamSpec, Protocol, TypeVar

from tokenblend.errors import TokenblendError
from tokenblend.export.job import export_job
from tokenblend.fs.overlap import at_once
from tokenblend.run.context import Context
from tokenblend.steps.assemble import assemble
from tokenblend.steps.export import export, find_exported
from tokenblend.steps.merge import find_merged, merge
from tokenblend.steps.select import find_selected, select
from tokenblend.steps.tokenize import find_tokenized, tokenize

Arguments = ParamSpec("Arguments")
Output = TypeVar("Output", covariant=True)


class Pending(Protocol[Output]):
    def result(self) -> Output:
        """Wait for the step, and return its output or raise its error."""


class Runner(Protocol):
    def submit(
        self, label: str, step: Callable[Arguments, Output], /, *arguments: Arguments.args, **keywords: Arguments.kwargs
    ) -> Pending[Output]: ...


class InLine:
    """Runs each step at once, in this thread, with no retries."""

    def submit(
        self, label: str, step: Callable[Arguments, Output], /, *arguments: Arguments.args, **keywords: Arguments.kwargs
    ) -> Pending[Output]:
        future: Future[Output] = Future()
        try:
            future.set_result(step(*arguments, **keywords))
        except TokenblendError as error:
            future.set_exception(error)
        return future


class _SourcesInThreads:
    def __init__(self, runner: Runner, pool: Executor) -> None:
        self._runner, self._pool = runner, pool

    def submit(self, label: str, step: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Pending[Any]:
        if step not in (tokenize, merge):
            return self._runner.submit(label, step, *arguments, **keywords)
        return self._pool.submit(lambda: self._runner.submit(label, step, *arguments, **keywords).result())


@contextlib.contextmanager
def overlapping(runner: Runner, context: Context) -> Iterator[Runner]:
    """With a remote store, have the sources' steps wait for it at the same time."""
    if (count := at_once(context.store.root.url)) == 1:
        yield runner
        return
    pool = ThreadPoolExecutor(count, "tokenblend-source")
    try:
        yield _SourcesInThreads(runner, pool)
    except KeyboardInterrupt:
        context.stop()
        raise
    finally:
        pool.shutdown(cancel_futures=True)


class Reached(Exception):
    """Ends a look through the DAG: at a step that has work to do, or at the first that would publish."""

    def __init__(self, is_work: bool) -> None:
        self.is_work = is_work


_LOOKUPS: dict[Callable[..., Any], Callable[..., Any]] = {
    tokenize: lambda context, blend, name: find_tokenized(blend.request(name)),
    select: find_selected,
    merge: lambda context, selected, name: find_merged(selected.sources[name]),
    export: lambda *arguments: find_exported(export_job(*arguments)),
}


class LookingUp(InLine):
    """Takes each step's output from the store, and writes none. Steps that only calculate are run."""

    def submit(self, label: str, step: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Pending[Any]:
        if step is assemble:
            raise Reached(is_work=False)
        found = super().submit(label, _LOOKUPS.get(step, step), *arguments, **keywords)
        if found.result() is None:
            raise Reached(is_work=True)
        return found
