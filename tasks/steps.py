"""Runs each step as a Prefect task. The store alone says what is done, so Prefect's own cache stays off."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

from prefect import Task, task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State, TaskRun
from prefect.futures import PrefectFuture
from prefect.runtime import task_run
from prefect.states import Cancelled, Completed
from prefect.utilities.annotations import quote

from tokenblend.errors import TokenblendError, TransientError
from tokenblend.steps.step import Step

RETRY_DELAYS_SECONDS: list[float] = [1, 5, 20]
_Makers = dict[int, tuple[object, PrefectFuture[Any]]]
"""By the id of each output: that output, which keeps the id taken, and the task that made it."""


def plain_name(name: str) -> str:
    """Make a name safe for a run: Prefect reads braces as a template."""
    return name.replace("{", "(").replace("}", ")")


def _run_step(
    step: Step[Any], started: Future[Any] | None, inputs: list[object], reword: Callable[[str], str]
) -> State:
    """`started` is a run of the step that began before Prefect did. `inputs` only draw the task's edges."""
    try:
        if task_run.get_run_count() > 1:
            output = step.for_retry().run()
        elif started:
            output = started.result()
        else:
            output = step.run()
    except TokenblendError as error:
        if step.context.stopped.is_set():  # its workers were killed, which is no failure
            return Cancelled(message="The run was stopped.")
        error.args = (reword(str(error)),)
        raise
    # The run's log shows the message, and would not say otherwise which task has finished.
    name = "Cached" if step.was_cached(output) else "Completed"
    return Completed(name=name, message=task_run.get_name(), data=output)


def _is_worth_retrying(task: Task[..., Any], run: TaskRun, state: State) -> bool:
    if is_transient := isinstance(state.data, TransientError):
        logging.getLogger(__name__).warning("Trying `%s` again: %s", run.name, state.data)
    return is_transient


@functools.cache
def _task(name: str) -> Task[..., Any]:
    as_task = task(
        name=name,
        cache_policy=NO_CACHE,
        persist_result=False,
        retries=len(RETRY_DELAYS_SECONDS),
        retry_delay_seconds=RETRY_DELAYS_SECONDS,
        retry_condition_fn=_is_worth_retrying,
    )
    return as_task(_run_step)


@dataclasses.dataclass(frozen=True)
class _Submitted:
    future: PrefectFuture[Any]
    makers: _Makers

    def result(self) -> Any:
        output = self.future.result()
        self.makers[id(output)] = (output, self.future)
        return output


class TaskRunner:
    def __init__(
        self,
        take_started: Callable[[Step[Any]], Future[Any] | None] = lambda _: None,
        reword: Callable[[str], str] = lambda message: message,
    ) -> None:
        """`reword` is for a step's error, which Prefect shows on its task and in the log."""
        self._take_started, self._reword = take_started, reword
        self._makers: _Makers = {}
        self.submitted = 0

    def submit(self, label: str, step: Step[Any]) -> _Submitted:
        named = _task(step.task).with_options(task_run_name=plain_name(f"{step.task} {label}"))
        inputs = [self._makers[id(value)][1] for value in _values(step) if id(value) in self._makers]
        self.submitted += 1
        # Quoted, or Prefect would walk through the whole blend for each task.
        future = named.submit(quote(step), quote(self._take_started(step)), inputs, self._reword)
        return _Submitted(future, self._makers)


def _values(step: Step[Any]) -> Iterator[object]:
    for field in dataclasses.fields(step):
        value = getattr(step, field.name)
        yield from value.values() if isinstance(value, dict) else [value]
