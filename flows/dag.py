"""The DAG. Prefect runs it, and so does `InLine` when there is nothing to do. It does not import Prefect.

resolve ─┬─ tokenize[a] ─┬─ select ─┬─ merge[a] ─┬─ export[format] ── assemble
         └─ tokenize[b] ─┘          └─ merge[b] ─┘
"""

import logging
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import replace
from typing import Concatenate, ParamSpec, Protocol, TypeVar

from tokenblend.errors import TokenblendError
from tokenblend.steps.assemble import assemble
from tokenblend.steps.context import Context
from tokenblend.steps.export import export, export_job, find_exported
from tokenblend.steps.merge import find_merged, merge
from tokenblend.steps.outcome import Outcome
from tokenblend.steps.resolve import ResolvedBlend, resolve
from tokenblend.steps.select import find_selected, select
from tokenblend.steps.tokenize import TokenizedSource, find_all_tokenized, tokenize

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
    spec, outcome = context.spec, Outcome()
    try:
        blend = runner.submit(spec.name, resolve, prefetched).result()
        tokenized, failures = _gather({name: runner.submit(name, tokenize, blend, name) for name in context.wanted})
        tokenized |= _left_out_but_tokenized(context, blend)
        outcome = Outcome(blend, failures=failures)
        if not tokenized:
            return outcome

        selected = runner.submit(spec.name, select, tokenized).result()
        merged, unmerged = _gather({name: runner.submit(name, merge, selected, name) for name in selected.sources})
        outcome = Outcome(blend, merged, failures | selected.failures | unmerged)
        if len(merged) < len(spec.sources):
            return outcome

        formats = spec.blend.outputs.exports
        exports, unexported = _gather({one: runner.submit(one, export, blend, merged, one) for one in formats})
        if unexported:
            return replace(outcome, error=next(iter(unexported.values())))
        published = runner.submit(spec.name, assemble, blend, selected, merged, exports).result()
        return replace(outcome, published=published)
    except TokenblendError as error:
        return replace(outcome, error=_traced(error))


def has_work(context: Context, blend: ResolvedBlend) -> bool:
    """Tell whether any token has to be read or written."""
    tokenized = find_all_tokenized(blend, context.spec.sources)
    if len(tokenized) < len(context.spec.sources) or not (selected := find_selected(context, tokenized)):
        return True
    merged = {name: found for name, one in selected.sources.items() if (found := find_merged(one))}
    jobs = (export_job(context, blend, merged, format) for format in context.spec.blend.outputs.exports)
    return len(merged) < len(tokenized) or not all(map(find_exported, jobs))


def _left_out_but_tokenized(context: Context, blend: ResolvedBlend) -> dict[str, TokenizedSource]:
    """Find the sources that `only` leaves out, and that earlier runs have tokenized."""
    left_out = [name for name in context.spec.sources if name not in context.wanted]
    for name in left_out:
        context.progress[name].stage = "skipped"
    return find_all_tokenized(blend, left_out)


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
