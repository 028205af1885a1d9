"""Running a blend from this process: find a Prefect server or start one, and work while it starts."""

import contextlib
import os
from collections.abc import Sequence
from typing import Any

from tokenblend.errors import BlendFailed, BlendFileError, explain
from tokenblend.flows.server.discovery import configured_server, local_server
from tokenblend.flows.server.embedded import EmbeddedServer, paused_collector
from tokenblend.fs.folder import Folder
from tokenblend.results import BlendResult
from tokenblend.spec.loading import BlendInput, load_spec
from tokenblend.steps.background import Steps
from tokenblend.steps.outcome import outcome
from tokenblend.steps.run import Run
from tokenblend.store.layout import CURRENT


def prepare(
    blend: BlendInput, /, *, only: str | Sequence[str] = (), force: bool = False, **overrides: Any
) -> BlendResult:
    """Tokenize what a blend still needs, and publish it.

    `blend` is the path of a blend file, the name of a shipped blend, or a mapping with a blend file's keys.
    `overrides` replace its top-level keys, such as `target_tokens="10B"` or `workers=8`.

    Raises BlendFileError if the blend is wrong, and BlendFailed, with the result, if a source or a check failed.
    """
    result = launch(Run(load_spec(blend, overrides), [only] if isinstance(only, str) else only or (), force))
    if result.status == "failed":
        raise BlendFailed(result)
    return result


def launch(run: Run, verbose: bool = False) -> BlendResult:
    try:
        with run:
            steps = Steps(run)
            try:
                _orchestrate(steps, verbose)
            finally:
                steps.stop()
    except Exception as error:
        run.error = explain(error)
    if isinstance(run.error, BlendFileError):
        raise run.error
    return outcome(run)


def _is_up_to_date(steps: Steps) -> bool:
    run = steps.run
    if run.force or not Folder(run.spec.blend.output_dir).pointer(CURRENT):
        return False
    return steps.start("resolve").exception() is None and not run.has_work


def _orchestrate(steps: Steps, verbose: bool) -> None:
    run, api_url = steps.run, configured_server() or local_server()
    if not api_url and _is_up_to_date(steps):  # a server would take far longer to start than this takes
        for name in run.wanted:
            run.merge(name)
        for name in run.spec.blend.outputs.exports:
            run.export(name)
        run.assemble()
        return
    with contextlib.ExitStack() as stack:
        embedded = None if api_url else stack.enter_context(EmbeddedServer())
        steps.head_start()
        os.environ.setdefault("DO_NOT_TRACK", "1")  # Prefect reads it on import
        with paused_collector():
            from tokenblend.flows.server.session import run_flow
        run_flow(steps, embedded.wait_until_ready() if embedded else api_url or "", embedded is not None, verbose)
