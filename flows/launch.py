"""Running a blend from this process: find a Prefect server or start one, and work while it starts."""

import contextlib
import logging
import os
from collections.abc import Callable, Sequence
from typing import Any

from tokenblend.errors import BlendFailed, BlendFileError, TokenblendError, explaining
from tokenblend.experiments.variants import as_sweep
from tokenblend.flows.dag import run_dag
from tokenblend.flows.result import Outcome, result_of
from tokenblend.flows.runners import HeadStart, without_work
from tokenblend.flows.server.discovery import Server, find_server
from tokenblend.flows.server.embedded import EmbeddedServer, shared_server
from tokenblend.flows.server.importing import importing_prefect
from tokenblend.fs.folder import Folder
from tokenblend.fs.stopping import raise_if_signalled
from tokenblend.results import BlendResult
from tokenblend.run.context import Context, make_context
from tokenblend.selection.blend import ResolvedBlend
from tokenblend.spec.loading import BlendInput, load_spec
from tokenblend.store.layout import CURRENT, SWEEP, SWEEP_INDEX
from tokenblend.store.switches import has_unannounced


def prepare(
    blend: BlendInput, /, *, only: str | Sequence[str] = (), force: bool = False, **overrides: Any
) -> BlendResult:
    """Tokenize what a blend still needs, and publish it.

    `blend` is the path of a blend file, the name of a shipped blend, or a mapping with a blend file's keys.
    `overrides` replace its top-level keys, such as `target_tokens="10B"` or `workers=8`. `trust_code=True` lets a
    blend from a URL, or a version's config.yaml, run code.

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
    around: str | os.PathLike[str] | None = None,
    force: bool = False,
    **overrides: Any,
) -> BlendResult:
    """Prepare many weightings of a blend in output_dir/sweep. They share their tokens and their validation.

    Give `variants`, to have so many in all: the blend's own weights, and draws around them or `around` a proposal's
    file. Or give `weights`, a CSV file with a row for each, which the blend's own follow.
    The rest is as for `prepare`. The result lists them as `variants`.
    """
    return _launch_or_raise(
        make_context(as_sweep(load_spec(blend, overrides), variants, weights, sweep_seed, around), force=force)
    )


def _launch_or_raise(context: Context) -> BlendResult:
    result = launch(context)
    if result.status == "failed":
        raise BlendFailed(result)
    return result


def launch(context: Context, verbose: bool = False) -> BlendResult:
    """Run the DAG: in line if there is nothing to do and no server to tell, else under Prefect."""

    def run() -> Outcome:
        if server := find_server():
            return _run_under_prefect(context, None, server, None, verbose)
        resolved = None
        if _may_be_up_to_date(context):  # a server would take far longer to start than this takes
            with without_work(context) as runner:
                outcome = run_dag(context, runner)
            if not outcome.has_failed:
                return outcome
            resolved = outcome.resolved  # the flow meets any real failure again, and retries or reports it
        embedded = shared_server()
        return _run_under_prefect(context, resolved, embedded.server, embedded, verbose)

    return run_with(context, run)


def run_with(context: Context, run: Callable[[], Outcome]) -> BlendResult:
    """Call `run` with the context open. A mistake in the blend file is raised; any other failure is in the result."""
    try:
        with explaining(), context.opened():
            outcome = run()
    except TokenblendError as error:
        raise_if_signalled()
        logging.getLogger(__name__).debug("%s", error.trace)
        outcome = Outcome(context.spec, error=error)
    if isinstance(outcome.error, BlendFileError):
        raise outcome.error
    return result_of(context, outcome)


def _may_be_up_to_date(context: Context) -> bool:
    output = Folder(context.spec.blend.output_dir)
    if context.force or has_unannounced(output):  # only a flow can send the event
        return False
    return bool(output.size_bytes(f"{SWEEP}/{SWEEP_INDEX}") if context.spec.sweep else output.pointer(CURRENT))


def _run_under_prefect(
    context: Context, resolved: ResolvedBlend | None, server: Server, embedded: EmbeddedServer | None, verbose: bool
) -> Outcome:
    with contextlib.ExitStack() as stack:
        head_start = HeadStart(context, resolved)
        stack.callback(head_start.close)
        stack.callback(context.stop)
        with importing_prefect():
            from tokenblend.flows.blend import run_flow_here
        return run_flow_here(context, head_start, server, embedded, verbose)
