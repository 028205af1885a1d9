"""Running a blend from this process: find a Prefect server or start one, and work while it starts."""

import contextlib
import logging
import os
from collections.abc import Callable, Sequence
from typing import Any

from tokenblend.errors import BlendFailed, BlendFileError, TokenblendError, explaining
from tokenblend.experiments.variants import as_sweep
from tokenblend.flows.dag import has_work, run_dag
from tokenblend.flows.runners import InLine, overlapping
from tokenblend.flows.server.discovery import configured_server, local_server
from tokenblend.flows.server.embedded import EmbeddedServer, shared_server
from tokenblend.flows.server.importing import importing_prefect
from tokenblend.fs.folder import Folder
from tokenblend.results import BlendResult
from tokenblend.spec.loading import BlendInput, load_spec
from tokenblend.steps.context import Context, make_context
from tokenblend.steps.outcome import Outcome
from tokenblend.steps.prefetch import Prefetch
from tokenblend.steps.resolve import ResolvedBlend, resolve
from tokenblend.steps.result import result_of
from tokenblend.store.layout import CURRENT, SWEEP, SWEEP_INDEX


def prepare(
    blend: BlendInput, /, *, only: str | Sequence[str] = (), force: bool = False, **overrides: Any
) -> BlendResult:
    """Tokenize what a blend still needs, and publish it.

    `blend` is the path of a blend file, the name of a shipped blend, or a mapping with a blend file's keys.
    `overrides` replace its top-level keys, such as `target_tokens="10B"` or `workers=8`.

    Raises BlendFileError if the blend is wrong, and BlendFailed, with the result, if a source or a check failed.
    When it returns or raises, on Ctrl-C too, nothing of the run is still going. A Prefect server that it has started
    waits for the next call, and ends with this process.
    """
    return _launch_or_raise(
        make_context(load_spec(blend, overrides), [only] if isinstance(only, str) else only or (), force)
    )


def sweep(
    blend: BlendInput,
    /,
    *,
    variants: int | None = None,
    weights: str | os.PathLike[str] | None = None,
    sweep_seed: int | None = None,
    force: bool = False,
    **overrides: Any,
) -> BlendResult:
    """Prepare many weightings of a blend in output_dir/sweep. They share their tokens and their validation.

    Give `variants`, to draw so many around the blend's own weights, or `weights`, a CSV file with a row for each.
    The rest is as for `prepare`. The result lists them as `variants`.
    """
    return _launch_or_raise(
        make_context(as_sweep(load_spec(blend, overrides), variants, weights, sweep_seed), force=force)
    )


def _launch_or_raise(context: Context) -> BlendResult:
    result = launch(context)
    if result.status == "failed":
        raise BlendFailed(result)
    return result


def launch(context: Context, verbose: bool = False, owns_process: bool = False) -> BlendResult:
    """Run the DAG: in line if there is nothing to do and no server to tell, else under Prefect."""

    def run() -> Outcome:
        api_url = configured_server() or local_server()
        resolved, is_up_to_date = (None, False) if api_url else _look_ahead(context)
        if is_up_to_date:  # a server would take far longer to start than this takes
            with overlapping(InLine(), context) as runner:
                return run_dag(context, runner, resolved)
        # A fork holds the prefetch back for a second, so it is for reruns, which often have nothing to tokenize.
        embedded = None if api_url else shared_server(may_fork=owns_process and resolved is not None)
        return _run_under_prefect(context, resolved, api_url, embedded, verbose)

    return run_with(context, run)


def run_with(context: Context, run: Callable[[], Outcome]) -> BlendResult:
    """Call `run` with the context open. A mistake in the blend file is raised; any other failure is in the result."""
    try:
        with explaining(), context.opened():
            outcome = run()
    except TokenblendError as error:
        logging.getLogger(__name__).debug("%s", error.trace)
        outcome = Outcome(context.spec, error=error)
    if isinstance(outcome.error, BlendFileError):
        raise outcome.error
    return result_of(context, outcome)


def _look_ahead(context: Context) -> tuple[ResolvedBlend | None, bool]:
    """Resolve a blend that has been published before, and tell whether it is up to date."""
    output = Folder(context.spec.blend.output_dir)
    if not context.force and (
        output.size_bytes(f"{SWEEP}/{SWEEP_INDEX}") if context.spec.sweep else output.pointer(CURRENT)
    ):
        with contextlib.suppress(TokenblendError):  # the flow meets it again, and retries or reports it
            resolved = resolve(context)
            return resolved, not has_work(context, resolved)
    return None, False


def _run_under_prefect(
    context: Context,
    resolved: ResolvedBlend | None,
    api_url: str | None,
    embedded: EmbeddedServer | None,
    verbose: bool,
) -> Outcome:
    with contextlib.ExitStack() as stack:
        prefetch = Prefetch(context, resolved)
        stack.callback(prefetch.finish)
        stack.callback(context.stop)
        with importing_prefect():
            from tokenblend.flows.blend import run_flow_here
        return run_flow_here(context, prefetch, f"{embedded.url}/api" if embedded else api_url or "", embedded, verbose)
