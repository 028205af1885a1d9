"""One run of a blend: its steps as plain methods, for an orchestrator to call in the order of the DAG."""

import contextlib
import functools
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from typing import Self

from tokenblend.documents.recipe import make_recipe
from tokenblend.errors import BlendFileError, DamagedChunk, DataError, explain, is_transient
from tokenblend.executors.workers import Backend, LocalProcesses, Workers
from tokenblend.fs.folder import Folder
from tokenblend.selection.worker import Trust
from tokenblend.spec.loading import Spec
from tokenblend.spec.weights import cap_tokens, shares, sized_sources
from tokenblend.steps.assemble import Published, assemble
from tokenblend.steps.estimate import estimate
from tokenblend.steps.export import ExportJob, find_exported, run_export
from tokenblend.steps.merge import find_merged, merge, merged_name
from tokenblend.steps.resolve import ResolvedSource, resolve_source
from tokenblend.steps.state import SourceState, export_job, source_records
from tokenblend.steps.tokenize import find_tokenized, tokenize
from tokenblend.store.layout import Store
from tokenblend.store.manifest import SourceRecord
from tokenblend.store.records import Exported
from tokenblend.tokenizer.pinning import PinnedTokenizer, pin_tokenizer
from tokenblend.wording import did_you_mean

_SOURCES_AT_ONCE = 16


def _start_backend(spec: Spec) -> Backend:
    if not (spec.blend.scheduler or spec.blend.cluster):
        return LocalProcesses(spec.blend.workers)
    from tokenblend.executors.dask_cluster import DaskWorkers

    return DaskWorkers(spec.blend.scheduler, spec.blend.cluster)


class Run:
    pinned: PinnedTokenizer

    def __init__(self, spec: Spec, only: Sequence[str] = (), force: bool = False) -> None:
        named = spec.tree.sources_by_name()
        for name in set(only) - named.keys():
            raise BlendFileError(f"`only` names `{name}`, which is no source. {did_you_mean(name, named, 'sources')}")
        self.spec, self.force = spec, force
        self.wanted = [name for name in spec.sources if not only or any(name in named[one] for one in only)]
        self.store = Store(Folder(spec.store))
        self.workers = Workers(functools.partial(_start_backend, spec))
        self.states = {name: SourceState() for name in spec.sources}
        self.exports: dict[str, Exported] = {}
        self.published: Published | None = None
        self.error: Exception | None = None
        self._turns = threading.Semaphore(_SOURCES_AT_ONCE)
        self._resources = contextlib.ExitStack()

    def __enter__(self) -> Self:
        self._resources.enter_context(self.store.in_use())
        self._resources.callback(self.workers.close)
        return self

    def __exit__(self, *_: object) -> None:
        self._resources.close()

    def resolve(self) -> None:
        """A source that cannot be listed fails in its own tokenize step, so that the others go on."""
        blend = self.spec.blend
        self.pinned = pin_tokenizer(blend.tokenizer, self.store, blend.trust_remote_code, self.force)
        for source in self.spec.sources.values():
            make_recipe(source, self.spec, self.pinned)  # its mistakes are the blend file's: stop before any work
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(self._try_listing, self.states))
        sized = sized_sources(self.spec.tree)
        if blend.target_tokens or not sized:
            sizes = {source.name: self.estimated_tokens(source.name) for source in sized}
            for name, share in shares(self.spec.tree, sizes).items():
                self.states[name].share = share
                self.states[name].cap_tokens = blend.target_tokens and cap_tokens(blend.target_tokens, share)
        for name, state in self.states.items():
            if state.resolved and not (self.force and name in self.wanted):
                state.tokenized = find_tokenized(state.resolved, state.cap_tokens)
                state.merged = find_merged(self.store, merged_name(state.tokenized)) if state.tokenized else None
            if name not in self.wanted:
                state.progress.stage, state.error = "cached" if state.merged else "skipped", None

    def _try_listing(self, name: str) -> None:
        with contextlib.suppress(Exception), self._reporting(name):
            self.resolved(name)

    def resolved(self, name: str) -> ResolvedSource:
        state = self.states[name]
        state.resolved = state.resolved or resolve_source(self.spec.sources[name], self.spec, self.pinned, self.store)
        return state.resolved

    def estimated_tokens(self, name: str) -> int:
        try:
            return estimate(self.resolved(name)).within(self.spec.sources[name].entry.max_samples)
        except DataError as error:
            raise DataError(f"Weights by size need the size of {name}: {error}") from None

    @contextlib.contextmanager
    def _reporting(self, name: str) -> Iterator[SourceState]:
        state = self.states[name]
        state.error = None
        try:
            yield state
        except Exception as error:
            state.error, state.progress.stage = explain(error), "failed"
            raise state.error from None

    def tokenize(self, name: str) -> bool:
        """Like each step below, it returns whether its output was in the store already."""
        state = self.states[name]
        if state.error and not state.resolved and not is_transient(state.error):
            raise state.error
        if state.error:  # a second try: the files may have changed
            state.resolved = None
        with self._turns, self._reporting(name):
            if state.tokenized is None:
                self._tokenize(name, "nothing" if self.force else "index")
            return state.cached

    def _tokenize(self, name: str, trust: Trust) -> None:
        state = self.states[name]
        state.tokenized, existed = tokenize(
            self.resolved(name), state.cap_tokens, self.workers, state.progress, state.chunks, trust
        )
        state.cached = existed and not state.chunks.tokenized

    def merge(self, name: str) -> bool:
        with self._turns, self._reporting(name) as state:
            assert state.tokenized
            found = None if self.force else find_merged(self.store, merged_name(state.tokenized))
            state.progress.stage = "merging"
            try:
                state.merged = found or merge(self.store, state.tokenized, self.workers, self.force)
            except DamagedChunk:
                self._tokenize(name, "checksum")
                state.merged = merge(self.store, state.tokenized, self.workers, self.force)
            state.cached = state.cached and found is not None
            state.progress.stage = "cached" if state.cached else "complete"
            state.progress.tokens, state.progress.fraction = state.tokenized.counts.tokens, 1.0
            return found is not None

    @property
    def all_merged(self) -> bool:
        return all(state.merged and not state.error for state in self.states.values())

    @property
    def has_work(self) -> bool:
        """After `resolve`: whether any token has to be read or written."""
        try:
            return not self.all_merged or not all(
                find_exported(self._export_job(name)) for name in self.spec.blend.outputs.exports
            )
        except DataError:
            return True

    def final_shares(self) -> dict[str, Fraction]:
        """Without a budget, weights by size wait for the real sizes."""
        known = {name: state.share for name, state in self.states.items() if state.share}
        sizes = {name: state.tokenized.counts.tokens for name, state in self.states.items() if state.tokenized}
        return known or shares(self.spec.tree, sizes)

    def _records(self) -> list[SourceRecord]:
        return source_records(self.spec, self.states, self.final_shares())

    def _export_job(self, name: str) -> ExportJob:
        return export_job(name, self.spec, self.store, self.pinned, self.states, self._records())

    def export(self, name: str) -> bool:
        job = self._export_job(name)
        found = None if self.force else find_exported(job)
        self.exports[name] = found or next(self.workers.run(run_export, [job]))[1]
        return found is not None

    def assemble(self) -> bool:
        self.published = assemble(
            self.spec, self.store, self.pinned, self.states, self._records(), self.exports, self.force
        )
        return not self.published.changed
