"""One task per step. The store alone says what is done, so Prefect's own cache stays off."""

from collections.abc import Callable
from concurrent.futures import wait
from typing import Any

from prefect import Task, task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State, TaskRun
from prefect.runtime import task_run
from prefect.states import Completed

from tokenblend.errors import Stopped, TransientError
from tokenblend.steps.background import Steps
from tokenblend.tasks.artifacts import ProgressBar

RETRY_DELAYS_SECONDS: list[float] = [1, 5, 20]


def _is_worth_retrying(task: Task[..., Any], run: TaskRun, state: State) -> bool:
    return isinstance(state.data, TransientError)


def _step(name: str) -> Callable[[Callable[..., State]], Task[..., Any]]:
    return task(
        name=name,
        cache_policy=NO_CACHE,
        persist_result=False,
        retries=len(RETRY_DELAYS_SECONDS),
        retry_delay_seconds=RETRY_DELAYS_SECONDS,
        retry_condition_fn=_is_worth_retrying,
    )


def _see_through(steps: Steps, step: str, *names: str, while_waiting: Callable[[], None] | None = None) -> State:
    future = steps.start(step, *names, again=task_run.get_run_count() > 1)
    while not wait([future], timeout=0.25).done:
        if steps.stopped.is_set():
            raise Stopped("The run was stopped.")
        if while_waiting:
            while_waiting()
    return Completed(name="Cached") if future.result() else Completed()


@_step("resolve")
def resolve(steps: Steps) -> State:
    return _see_through(steps, "resolve")


@_step("tokenize")
def tokenize(steps: Steps, source: str) -> State:
    bar = ProgressBar(steps.run.spec.name, source, steps.run.states[source].progress)
    state = _see_through(steps, "tokenize", source, while_waiting=bar.update)
    bar.finish()
    return state


@_step("merge")
def merge(steps: Steps, source: str) -> State:
    return _see_through(steps, "merge", source)


@_step("export")
def export(steps: Steps, format: str) -> State:
    return _see_through(steps, "export", format)


@_step("assemble")
def assemble(steps: Steps) -> State:
    return _see_through(steps, "assemble")
