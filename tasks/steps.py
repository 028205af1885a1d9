"""One task per step. The store alone says what is done, so Prefect's own cache stays off."""

import functools
import logging
from collections.abc import Callable, Mapping
from typing import Any

from prefect import Task, task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State, TaskRun
from prefect.runtime import task_run
from prefect.states import Cancelled, Completed

from tokenblend.errors import TokenblendError, TransientError
from tokenblend.experiments.sweep import draw, write_index
from tokenblend.export.job import ExportedBlend
from tokenblend.export.merge import MergedSource
from tokenblend.run.context import Context
from tokenblend.selection.blend import ResolvedBlend
from tokenblend.selection.recording import SelectedBlend, TokenizedSource
from tokenblend.spec.checked import Spec
from tokenblend.steps.assemble import assemble
from tokenblend.steps.export import export
from tokenblend.steps.merge import merge
from tokenblend.steps.resolve import resolve
from tokenblend.steps.reweigh import begin_stage, reweigh
from tokenblend.steps.select import select
from tokenblend.steps.stages import assemble_stages
from tokenblend.steps.tokenize import tokenize
from tokenblend.versions.write import Published

RETRY_DELAYS_SECONDS: list[float] = [1, 5, 20]


def _is_worth_retrying(task: Task[..., Any], run: TaskRun, state: State) -> bool:
    if is_transient := isinstance(state.data, TransientError):
        logging.getLogger(__name__).warning("Trying `%s` again: %s", run.name, state.data)
    return is_transient


def _task(name: str) -> Callable[[Callable[..., State]], Task[..., Any]]:
    as_task = task(
        name=name,
        cache_policy=NO_CACHE,
        persist_result=False,
        retries=len(RETRY_DELAYS_SECONDS),
        retry_delay_seconds=RETRY_DELAYS_SECONDS,
        retry_condition_fn=_is_worth_retrying,
    )
    return lambda function: as_task(_cancelled_if_stopped(function))


def _cancelled_if_stopped(function: Callable[..., State]) -> Callable[..., State]:
    """A run that is stopped kills its workers. The errors that this causes are no failures."""

    @functools.wraps(function)
    def run(context: Context, *arguments: Any, **keywords: Any) -> State:
        try:
            return function(context, *arguments, **keywords)
        except TokenblendError:
            if context.stopped.is_set():
                return Cancelled(message="The run was stopped.")
            raise

    return run


def _completed(output: object, cached: bool) -> State:
    return Completed(name="Cached" if cached else "Completed", data=output)


@_task("resolve")
def resolve_task(context: Context, prefetched: ResolvedBlend | None) -> State:
    return _completed(resolve(context, prefetched), cached=False)


@_task("tokenize")
def tokenize_task(context: Context, blend: ResolvedBlend, name: str) -> State:
    tokenized = tokenize(context, blend, name, is_retry=task_run.get_run_count() > 1)
    return _completed(tokenized, tokenized.cached)


@_task("select")
def select_task(context: Context, tokenized: Mapping[str, TokenizedSource]) -> State:
    selected = select(context, tokenized)
    return _completed(selected, selected.cached)


@_task("merge")
def merge_task(context: Context, selected: SelectedBlend, name: str) -> State:
    merged = merge(context, selected, name)
    return _completed(merged, merged.cached)


@_task("export")
def export_task(context: Context, blend: ResolvedBlend, merged: Mapping[str, MergedSource], format: str) -> State:
    exported = export(context, blend, merged, format)
    return _completed(exported, exported.cached)


@_task("assemble")
def assemble_task(
    context: Context,
    blend: ResolvedBlend,
    selected: SelectedBlend,
    merged: Mapping[str, MergedSource],
    exports: Mapping[str, ExportedBlend],
    sibling: Published | None,
) -> State:
    published = assemble(context, blend, selected, merged, exports, sibling)
    return _completed(published, not published.changed)


@_task("reweigh")
def reweigh_task(context: Context, blend: ResolvedBlend, selected: SelectedBlend) -> State:
    return _completed(reweigh(context, blend, selected), cached=False)


@_task("stage")
def begin_stage_task(context: Context, before: ResolvedBlend, merged: Mapping[str, MergedSource]) -> State:
    return _completed(begin_stage(context, before, merged), cached=False)


@_task("publish")
def assemble_stages_task(context: Context, stages: Mapping[str, Published]) -> State:
    published = assemble_stages(context, stages)
    return _completed(published, not published.changed)


@_task("draw")
def draw_task(context: Context, blend: ResolvedBlend) -> State:
    return _completed(draw(context, blend), cached=False)


@_task("index")
def write_index_task(context: Context, specs: Mapping[str, Spec], variants: Mapping[str, Published]) -> State:
    changed = write_index(context, specs, variants)
    return _completed(changed, not changed)


TASKS: dict[Callable[..., Any], Task[..., Any]] = {
    resolve: resolve_task,
    tokenize: tokenize_task,
    select: select_task,
    merge: merge_task,
    export: export_task,
    assemble: assemble_task,
    reweigh: reweigh_task,
    begin_stage: begin_stage_task,
    assemble_stages: assemble_stages_task,
    draw: draw_task,
    write_index: write_index_task,
}
