"""Running the DAG's steps as Prefect tasks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from prefect.futures import PrefectFuture
from prefect.utilities.annotations import quote

from tokenblend.run.context import Context
from tokenblend.spec.checked import Spec
from tokenblend.tasks.steps import TASKS

_Makers = dict[int, tuple[object, PrefectFuture[Any]]]
"""By the id of each output: that output, which keeps the id taken, and the task that made it."""


def plain_name(name: str) -> str:
    """Make a name safe for a run: Prefect reads braces as a template."""
    return name.replace("{", "(").replace("}", ")")


@dataclass(frozen=True)
class _Submitted:
    future: PrefectFuture[Any]
    makers: _Makers

    def result(self) -> Any:
        output = self.future.result()
        self.makers[id(output)] = (output, self.future)
        return output


class TaskRunner:
    """Submits each step as its task. An earlier task's output goes in as that task's future, which makes the edge."""

    def __init__(self) -> None:
        self._makers: _Makers = {}
        self.submitted = 0

    def submit(self, label: str, step: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> _Submitted:
        task = TASKS[step].with_options(task_run_name=plain_name(f"{TASKS[step].name} {label}"))
        self.submitted += 1
        future = task.submit(*map(self._linked, arguments), **self._linked(keywords))
        return _Submitted(future, self._makers)

    def _linked(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._linked(item) for key, item in value.items()}
        if id(value) in self._makers:
            return self._makers[id(value)][1]
        # Quoted, or Prefect would walk through the whole blend for each task.
        return quote(value) if isinstance(value, Context | Spec) else value
