"""Opens a version to make it again: its blend, and the inputs that take the place of today's."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tokenblend.documents.tokenizer.pinning import PinnedTokenizer, pin_tokenizer, restore_tokenizer
from tokenblend.errors import BlendFileError, DataError, redact
from tokenblend.fs.folder import Folder
from tokenblend.fs.local import is_folder
from tokenblend.functions.function import Function
from tokenblend.functions.pinning import on_this_machine
from tokenblend.sources.files import Listing
from tokenblend.sources.listing.recorded import find_again, places_of
from tokenblend.sources.listing.source import list_source
from tokenblend.spec.checked import Spec
from tokenblend.spec.code import keys_that_run_code
from tokenblend.spec.loading import load_spec
from tokenblend.spec.model import Benchmark
from tokenblend.spec.tree import Source
from tokenblend.store.inputs import Inputs, SourceInputs, read_config, read_function, read_inputs
from tokenblend.store.layout import CURRENT, STAGES, Store
from tokenblend.store.manifest import Manifest, open_stages, open_version


@dataclass(frozen=True)
class Move:
    """An output folder that was published at `before`, and lies at `now`."""

    before: str
    now: str

    def of(self, path: str) -> str:
        """Give where a path would be if it had moved along."""
        if self.before == self.now or any("://" in one for one in (self.before, self.now, path)):
            return path
        return os.path.normpath(os.path.join(self.now, os.path.relpath(path, self.before)))


@dataclass(frozen=True)
class Locked:
    versions: dict[str | None, tuple[Folder, Manifest]]
    """What is to come out, by stage. A blend without stages is under None."""
    inputs: Inputs
    move: Move
    today: Spec | None
    """A blend file that says where the inputs are now, and holds their credentials."""

    @property
    def last(self) -> tuple[Folder, Manifest]:
        """Give the last stage, which records the inputs of all."""
        return [*self.versions.values()][-1]

    @property
    def packed_excluded(self) -> bytes:
        return np.array([int(id, 16) for id in self.inputs.header.excluded], "<u8").tobytes()

    def recorded(self, source: Source) -> SourceInputs | None:
        header = self.inputs.header
        return (header.benchmarks if isinstance(source.entry, Benchmark) else header.sources).get(source.name)

    def with_template(self, source: Source) -> Source:
        if (recorded := self.recorded(source)) and recorded.chat_template:
            return replace(source, entry=source.entry.model_copy(update={"chat_template": recorded.chat_template}))
        return source

    def pin_tokenizer(self, store: Store, trust_remote_code: bool) -> PinnedTokenizer:
        folder, manifest = self.last
        if pinned := restore_tokenizer(self.inputs.header.tokenizer, folder, manifest, store, trust_remote_code):
            return pinned
        name, commit = manifest.tokenizer.name, manifest.tokenizer.commit
        pinned = pin_tokenizer(f"{name.partition('@')[0]}@{commit}" if commit else name, store, trust_remote_code)
        if pinned.tokenizer.key != manifest.tokenizer.key:
            raise DataError(f"The tokenizer {name} has changed since the version was made. Restore it.")
        return PinnedTokenizer(name, commit, pinned.folder, pinned.tokenizer)

    def pin_function(self, name: str) -> Function:
        """Give the code that the version recorded. The check of the content shows whether today's packages serve."""
        return on_this_machine(read_function(*self.last, self.inputs.header, name))

    def list_source(self, source: Source, spec: Spec, store: Store) -> tuple[Listing, Listing | None, list[str]]:
        """List the training and validation files as they were, and give the places where they are."""
        entry, twin = source.entry, self._twin(source)
        entry = entry.model_copy(update={"storage_options": twin.entry.storage_options}) if twin else entry
        if not (recorded := self.recorded(source)):
            return *list_source(entry, store, [spec.store, spec.blend.output_dir, self.move.now]), places_of(entry)
        places = [*(places_of(twin.entry) if twin else ()), *recorded.places, *map(self.move.of, recorded.places)]
        lists = [self.inputs.files(key) for key in (recorded.train, recorded.valid) if key]
        (train, *valid), needed = find_again(lists, places, entry, store)
        return train, valid[0] if valid else None, needed

    def _twin(self, source: Source) -> Source | None:
        if self.today is None:
            return None
        is_benchmark = isinstance(source.entry, Benchmark)
        others = self.today.benchmarks if is_benchmark else self.today.whole_tree.leaves()
        return next((other for other in others if other.name == source.name), None)


def open_locked(url: str, overrides: Mapping[str, Any], today: Spec | None = None) -> tuple[Spec, Locked]:
    """Open a version, a stage or a copy. `overrides` say where and how it runs, and nothing of what it makes."""
    folder, manifest = open_version(url)
    versions = {stage[1].stage: stage for stage in open_stages(folder, manifest).values()}
    inputs, config = read_inputs(*[*versions.values()][-1]), read_config(folder, manifest)
    given = {key: value for key, value in overrides.items() if value is not None}
    move = Move(config["output_dir"], _output_folder(folder, manifest))
    if "output_dir" not in given:
        if manifest.is_copy or move.now == folder.url:
            raise BlendFileError(f"{redact(url)} lies in no output folder. Say where to publish, with --output-dir.")
        config["output_dir"] = move.now
    trusts_tokenizer = today and today.blend.trust_remote_code and not today.foreign_code
    code_keys = set(keys_that_run_code(config)) - ({"trust_remote_code"} if trusts_tokenizer else set())
    if code_keys and not given.get("trust_code"):
        raise BlendFileError(
            f"{redact(url)} runs its own code or asks for a key, through `{min(code_keys)}`. If you trust it, add "
            "--trust-code."
        )
    if config.get("after"):
        config["after"] = _after_today(config["after"], move, today)
    if (store := config.get("store")) and not _is_there(store):
        config["store"] = store if move.before == move.now else move.of(store)
        if "output_dir" in given:
            del config["store"]
    spec = load_spec(config, given)
    if not (spec.blend.store or os.environ.get("TOKENBLEND_STORE") or manifest.is_copy) and _is_there(manifest.store):
        spec = _with_fields(spec, store=manifest.store)
    locked = Locked(versions, inputs, move, today)
    return _with_fields(spec, name=manifest.name), locked


def _after_today(recorded: list[str], move: Move, today: Spec | None) -> list[str]:
    """Find the versions that `after` named. The check of the content shows whether they are the right ones."""
    found = [one if "://" in one or is_folder(one) else move.of(one) for one in recorded]
    if gone := [before for before, now in zip(recorded, found, strict=True) if "://" not in now and not is_folder(now)]:
        if today and today.blend.after:
            return today.blend.after
        raise BlendFileError(
            f"This version came after {gone[0]}, which is not there. Say where that one or a copy of it is: put "
            "`after` in a blend file, and run `tokenblend run BLEND --locked DIR`."
        )
    return found


def _output_folder(folder: Folder, manifest: Manifest) -> str:
    ends = (f"/versions/{manifest.version}", f"/{CURRENT}", f"/{STAGES}/{manifest.stage}")
    return next((folder.url.removesuffix(end) for end in ends if folder.url.endswith(end)), folder.url)


def _is_there(store: str) -> bool:
    return "***" not in store if "://" in store else is_folder(store)


def _with_fields(spec: Spec, **fields: Any) -> Spec:
    return replace(spec, stages={name: replace(stage, **fields) for name, stage in spec.stages.items()}, **fields)
