"""What every step of a run is given."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from tokenblend.errors import BlendFileError, Stopped
from tokenblend.executors.backend import Backend
from tokenblend.executors.workers import Workers
from tokenblend.fs.folder import Folder
from tokenblend.fs.stopping import watching
from tokenblend.functions.function import Function
from tokenblend.functions.pinning import pin_function
from tokenblend.models.pinned import PinnedModel
from tokenblend.models.workers import ModelWorkers
from tokenblend.run.chunk_counts import ChunkCounts
from tokenblend.run.locked import Locked
from tokenblend.run.placement import check_placement, placement_warnings
from tokenblend.run.progress import SourceProgress
from tokenblend.run.teacher_work import TeacherWork
from tokenblend.spec.checked import Spec
from tokenblend.store.layout import Store
from tokenblend.store.read_only import looking_at
from tokenblend.store.scores import ScoreCache
from tokenblend.store.switches import Switches
from tokenblend.wording import did_you_mean


@dataclass(frozen=True)
class Context:
    spec: Spec
    wanted: tuple[str, ...]
    """The sources to prepare."""
    force: bool
    store: Store
    workers: Workers
    model_workers: ModelWorkers | None
    """None where the other workers run the models too, as Dask's do."""
    chunk_counts: Mapping[str, ChunkCounts]
    progress: Mapping[str, SourceProgress]
    stopped: threading.Event
    switches: Switches
    functions: Mapping[str, Function]
    """The user's, by their names in the blend. They are read once, so an edit during the run does not reach it."""
    locked: Locked | None = None
    """The version to make again, whose recorded inputs take the place of today's."""
    is_repairing: bool = False
    """Whether this run has met damage, and so checks what it would otherwise take to be whole."""
    checked: set[str] = field(default_factory=set)
    """The entries of the store that this run has hashed, and a teacher's files that it has hashed or written."""
    teacher_work: TeacherWork = field(default_factory=TeacherWork)
    only_looks: bool = False
    """Whether it is `plan` or `inspect`, for which no estimate may run a model."""
    score_caches: dict[tuple[str, bool], ScoreCache] = field(default_factory=dict)
    """By the scorer's key, and whether --force has it start empty."""
    _locks: dict[str, threading.Lock] = field(default_factory=dict)

    @functools.cached_property
    def placement_warnings(self) -> list[str]:
        """The command shows them before the work, and the result lists them."""
        return list(placement_warnings(self.spec))

    def lock_for(self, name: str) -> threading.Lock:
        return self._locks.setdefault(name, threading.Lock())

    def workers_for(self, model: PinnedModel) -> Workers:
        """Give the workers that run a model. They keep it loaded for all sources, stages and variants."""
        return self.model_workers.of(model.options) if self.model_workers else self.workers

    def close(self) -> None:
        self.workers.close()
        if self.model_workers:
            self.model_workers.close()

    def stop(self) -> None:
        """Make the steps in progress raise Stopped soon, and keep any other from publishing."""
        self.stopped.set()
        self.close()

    def within(self, spec: Spec) -> "Context":
        """Give the context of one stage or variant. It shares the store, the workers, the counts and the progress."""
        return replace(self, spec=spec, wanted=tuple(name for name in self.wanted if name in spec.sources))

    def forces(self, source: str) -> bool:
        return self.force and source in self.wanted

    def raise_if_stopped(self) -> None:
        if self.stopped.is_set():
            raise Stopped

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """Keep `gc` away for the block, and end the workers after it. The block announces what it publishes."""
        check_placement(self.spec)
        with watching(self.stopped), self.store.in_use() as self.switches.run, contextlib.closing(self):
            yield
            self.switches.close()

    @contextlib.contextmanager
    def opened_to_look(self) -> Iterator["Context"]:
        """Do as `opened`, for a command that publishes nothing and so can use a read-only store."""
        check_placement(self.spec)
        with looking_at(self.store) as store, contextlib.closing(self):
            yield replace(self, store=store, only_looks=True)


def make_context(
    spec: Spec,
    only: Sequence[str] = (),
    force: bool = False,
    backend: Callable[[], Backend] | None = None,
    locked: Locked | None = None,
) -> Context:
    named = {name: held for name, held in spec.whole_tree.sources_by_name().items() if spec.sources.keys() & held}
    for name in set(only) - named.keys():
        raise BlendFileError(f"`only` names `{name}`, which is no source. {did_you_mean(name, named, 'sources')}")
    store, is_local = Store(Folder(spec.store)), not (backend or spec.blend.scheduler or spec.blend.cluster)
    spec.refuse_foreign_code()
    pin = locked.pin_function if locked else pin_function
    return Context(
        spec=spec,
        wanted=tuple(name for name in spec.sources if not only or any(name in named[one] for one in only)),
        force=force,
        store=store,
        workers=Workers(backend or functools.partial(_start_backend, spec)),
        model_workers=ModelWorkers(spec.blend.workers) if is_local else None,
        chunk_counts={name: ChunkCounts() for name in spec.sources},
        progress={name: SourceProgress() for name in spec.sources},
        stopped=threading.Event(),
        switches=Switches(store),
        functions={name: pin(name) for name in spec.function_names(spec.sources.values())},
        locked=locked,
    )


def _start_backend(spec: Spec) -> Backend:
    if spec.blend.scheduler or spec.blend.cluster:
        from tokenblend.executors.dask_cluster import DaskWorkers

        return DaskWorkers(spec.blend.scheduler, spec.blend.cluster)
    from tokenblend.executors.local import LocalProcesses

    return LocalProcesses(spec.blend.workers)
