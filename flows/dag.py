"""The DAG. Prefect runs it, and so does `InLine` when there is nothing to do. It does not import Prefect.

resolve ─┬─ tokenize[a] ─┬─ merge[a] ─┬─ export[format] ── assemble
         └─ tokenize[b] ─┴─ merge[b] ─┘
"""

import logging
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Concatenate, ParamSpec, Protocol, TypeVar

from tokenblend.errors import TokenblendError
from tokenblend.steps.assemble import assemble
from tokenblend.steps.context import Context
from tokenblend.steps.export import export, export_job, find_exported
from tokenblend.steps.merge import MergedSource, find_prepared, merge
from tokenblend.steps.outcome import Outcome
from tokenblend.steps.resolve import ResolvedBlend, resolve
from tokenblend.steps.tokenize import tokenize

Arguments = ParamSpec("Arguments")
Output = TypeVar("Output", covariant=True)
_log = logging.getLogger(__name__)


class Pending(Protocol[Output]):
    def result(self) -> Output:
        """Wait for the step, and return its output or raise its error."""


class Runner(Protocol):
    def submit(
        self,
        label: str,
        step: Callable[Concatenate[Context, Arguments], Output],
        /,
        *arguments: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> Pending[Output]: ...


class InLine:
    """Runs each step at once, in this thread, with no retries."""

    def __init__(self, context: Context) -> None:
        self._context = context

    def submit(
        self,
        label: str,
        step: Callable[Concatenate[Context, Arguments], Output],
        /,
        *arguments: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> Pending[Output]:
        future: Future[Output] = Future()
        try:
            future.set_result(step(self._context, *arguments, **keywords))
        except TokenblendError as error:
            future.set_exception(error)
        return future


def run_dag(context: Context, runner: Runner, prefetched: ResolvedBlend | None = None) -> Outcome:
    """Run the steps. A source that fails leaves the others to finish, and keeps the blend from being published."""
    spec = context.spec
    try:
        blend = runner.submit(spec.name, resolve, prefetched).result()
    except TokenblendError as error:
        return Outcome(error=_traced(error))
    merged = _prepared_earlier(context, blend)

    tokenized, failures = _gather({name: runner.submit(name, tokenize, blend, name) for name in context.wanted})
    # Every source is in hand here: this is the place for a step that chooses documents across sources.
    made, unmerged = _gather({name: runner.submit(name, merge, one) for name, one in tokenized.items()})
    merged, failures = merged | made, failures | unmerged
    if len(merged) < len(spec.sources):
        return Outcome(blend, merged, failures)

    exports, unexported = _gather(
        {format: runner.submit(format, export, blend, merged, format) for format in spec.blend.outputs.exports}
    )
    if unexported:
        return Outcome(blend, merged, error=next(iter(unexported.values())))
    try:
        return Outcome(blend, merged, published=runner.submit(spec.name, assemble, blend, merged, exports).result())
    except TokenblendError as error:
        return Outcome(blend, merged, error=_traced(error))


def has_work(context: Context, blend: ResolvedBlend) -> bool:
    """Tell whether any token has to be read or written."""
    merged = find_prepared(blend, context.spec.sources)
    jobs = (export_job(context, blend, merged, format) for format in context.spec.blend.outputs.exports)
    return len(merged) < len(context.spec.sources) or not all(map(find_exported, jobs))


def _prepared_earlier(context: Context, blend: ResolvedBlend) -> dict[str, MergedSource]:
    """Find the sources that `only` leaves out, and that need no work."""
    left_out = context.spec.sources.keys() - context.wanted
    found = find_prepared(blend, left_out)
    for name in left_out:
        context.progress[name].stage = "cached" if name in found else "skipped"
    return found


def _gather(steps: Mapping[str, Pending[Output]]) -> tuple[dict[str, Output], dict[str, TokenblendError]]:
    """Wait for all steps, and sort them into outputs and errors."""
    outputs, errors = {}, {}
    for name, pending in steps.items():
        try:
            outputs[name] = pending.result()
        except TokenblendError as error:
            errors[name] = _traced(error)
    return outputs, errors


def _traced(error: TokenblendError) -> TokenblendError:
    _log.debug("%s", error.trace)
    return error
