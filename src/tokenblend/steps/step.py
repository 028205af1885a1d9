"""What every step is: a frozen value whose fields are the context and the outputs of earlier steps.

A step never calls another. It raises `Damaged` if what it reads is not whole, and the DAG has that made again.
"""

from dataclasses import dataclass
from typing import ClassVar, Generic, Protocol, Self, TypeVar

from tokenblend.errors import Damaged, Stopped, TokenblendError, explaining
from tokenblend.run.context import Context


class HasWork(TokenblendError):
    """A step would have to read or write tokens, and was run only to find out."""


class MayBeCached(Protocol):
    @property
    def cached(self) -> bool: ...


Output = TypeVar("Output")
StoredOutput = TypeVar("StoredOutput", bound=MayBeCached)


@dataclass(frozen=True)
class Step(Generic[Output]):
    """A step that is quick enough to be made in every run."""

    task: ClassVar[str]
    """The name of its task in Prefect."""
    context: Context

    def make(self) -> Output:
        raise NotImplementedError

    def run(self, may_work: bool = True) -> Output:
        with explaining():
            self.context.raise_if_stopped()
            return self._output(may_work)

    def _output(self, may_work: bool) -> Output:
        return self.make()

    def for_retry(self) -> Self:
        return self

    def was_cached(self, output: Output) -> bool:
        return False


@dataclass(frozen=True)
class StoredStep(Step[StoredOutput]):
    """A step that moves tokens. The store keeps its output under a key of all that decides it."""

    def key(self) -> str:
        raise NotImplementedError

    def find(self) -> StoredOutput | None:
        """Look the output up, without reading input or tokens."""
        raise NotImplementedError

    def check(self) -> None:
        """Refuse what the key does not cover. It is called whether or not the output is found."""

    @property
    def is_forced(self) -> bool:
        return self.context.force

    def _output(self, may_work: bool) -> StoredOutput:
        self.check()
        found = None if self.is_forced else self.find()
        if found is None and not may_work:
            raise HasWork(f"The {self.task} step has work to do.")
        return self.make() if found is None else found

    def was_cached(self, output: StoredOutput) -> bool:
        return output.cached


@dataclass(frozen=True)
class SourceStep(StoredStep[StoredOutput]):
    """A stored step of one source. If it fails, the other sources go on."""

    name: str

    @property
    def is_forced(self) -> bool:
        return self.context.forces(self.name)

    def show_done(self, output: StoredOutput) -> None:
        raise NotImplementedError

    def run(self, may_work: bool = True) -> StoredOutput:
        try:
            output = super().run(may_work)
        except TokenblendError as error:
            if may_work and not isinstance(error, Damaged | Stopped):  # after damage it is tried again
                self.context.progress[self.name].stage = "failed"
            raise
        self.show_done(output)
        return output
