"""Frees what no published blend uses. Whatever cannot be listed or read stops it, or is kept."""

import contextlib
import functools
import itertools
import math
import os
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from tokenblend.errors import BlendFileError, redact
from tokenblend.fs.folder import TEMPORARY_SUFFIX, Folder, Listed
from tokenblend.fs.leases import lease, live_leases
from tokenblend.fs.overlap import ahead, at_once, each
from tokenblend.fs.pieces import delete_leftover
from tokenblend.store.annotations import Annotated
from tokenblend.store.copies import refuse_copy_as_store
from tokenblend.store.layout import ENTRY_DEPTH, KINDS, MANIFEST, Store, source_and_cap_key
from tokenblend.store.manifest import Manifest
from tokenblend.store.memos import KEPT_ALWAYS, KEPT_WITH_CHUNKS, NEVER_KEPT, USES, Memo, MemoUse
from tokenblend.store.records import Tokenized, read_record
from tokenblend.store.selections import read_selection
from tokenblend.tools.gc_names import own_files
from tokenblend.tools.gc_versions import RegisteredVersion, manifest_of, sort_versions
from tokenblend.tools.store_usage import Usage, usage_by_source_and_blend
from tokenblend.wording import some_of

_SELECTIONS_AT_ONCE = 8
_KEY_CHARS = 32


@dataclass(frozen=True)
class Policy:
    delete: bool = False
    keep_versions: int | None = None
    forget: tuple[str, ...] = ()
    """Versions, or output folders."""
    drop_chunks: bool = False
    wait_seconds: float = 0
    blend_output: str | None = None
    """The output folder of the blend that `keep_versions` is for. Without it, that is for all blends."""
    drop_predictions: bool = False
    """Whether a teacher's predictions count as unused if no kept version has them."""
    drop_scores: bool = False
    """Likewise for all the scores of a model or function."""


@dataclass
class Collected:
    deleted: bool = False
    forgotten: list[str] = field(default_factory=list)
    kept_versions: list[str] = field(default_factory=list)
    files: Counter[str] = field(default_factory=Counter)
    size_bytes: Counter[str] = field(default_factory=Counter)
    blocked_by_runs: int = 0
    warnings: list[str] = field(default_factory=list)
    store: str = ""
    usage: list[Usage] = field(default_factory=list)
    usage_by_blend: list[Usage] = field(default_factory=list)
    kept_bytes: int = 0
    """Of the whole store, with what blends share counted once."""


@dataclass(frozen=True)
class _Needed:
    """What the kept versions need of the store, and the ranks that are at work for a run to come."""

    entries: set[str]
    chunks: set[str] | None
    """None when any chunk may be needed, and likewise for the next two."""
    memos: set[str] | None
    predictions: set[str] | None
    reserved_chunk_folders: set[str]
    drops_chunks: bool
    drops_scores: bool

    def has(self, kind: str, name: str) -> bool:
        if name.endswith(TEMPORARY_SUFFIX):
            return False
        if kind == "chunks":
            folder, *_, key = name.split("/")
            return self.chunks is None or key in self.chunks or folder in self.reserved_chunk_folders
        if kind == "predictions":
            return self.predictions is None or f"{kind}/{name}" in self.predictions
        if kind == "scores" and not self.drops_scores:
            return True
        if kind == "memos":
            return self._has_memo(name.partition("/")[0], name[-_KEY_CHARS:])
        return _item_of(kind, name) in self.entries

    def _has_memo(self, kind: str, key: str) -> bool:
        if kind in NEVER_KEPT:
            return False
        if kind in KEPT_ALWAYS or self.reserved_chunk_folders:
            return True
        if kind in KEPT_WITH_CHUNKS:
            return not self.drops_chunks
        return self.memos is None or f"{kind}/{key}" in self.memos


def collect(store: Store, policy: Policy) -> Collected:
    """Find what is unused, and delete it if the policy says so and no run, which may use anything, holds a lease."""
    refuse_copy_as_store(store.root)
    if not any(own_files(store.root / kind, kind) for kind in ("tokenizers", "published", "memos")):
        raise BlendFileError(f"There is no tokenblend store at {redact(store.root.url)}. Check --store.")
    if not policy.delete:
        return _collect(store, policy, blocked_by_runs=len(live_leases(store.leases, "run")))
    deadline = time.monotonic() + policy.wait_seconds
    while True:
        with lease(store.leases, "gc"):
            runs = len(live_leases(store.leases, "run"))
            if not runs:
                return _collect(store, policy, blocked_by_runs=0)
        if time.monotonic() >= deadline:
            return _collect(store, policy, blocked_by_runs=runs)
        time.sleep(1)


def _collect(store: Store, policy: Policy, blocked_by_runs: int) -> Collected:
    result = Collected(deleted=policy.delete and not blocked_by_runs, blocked_by_runs=blocked_by_runs)
    result.store = redact(store.root.url)
    kept, forgotten = sort_versions(store, policy.forget, policy.keep_versions, policy.blend_output)
    result.warnings += _warnings_of(kept)
    result.kept_versions = [version.folder.url for version in kept]
    result.forgotten = [version.folder.url for version in forgotten]
    chunks_of = _chunks_of(store, {entry for version in kept + forgotten for entry in version.registration.entries})
    needed = _needed_by(store, kept, chunks_of, policy, result.warnings)

    unused: list[tuple[Folder, Listed]] = []
    for version in forgotten:
        if other := _other_store(store, version.folder):
            result.warnings.append(
                f"{redact(version.folder.url)} is left as it is: its data is in another store, {other}."
            )
        else:
            unused += [(version.folder, file) for file in _manifests_first(version.files)]
        unused.append((store.published, Listed(version.registration_file.name, 0, 0)))
    result.files["versions"] = len(unused)
    result.size_bytes["versions"] = sum(file.size_bytes for _, file in unused)

    kept_bytes, unused_bytes = Counter[str](), Counter[str]()
    for kind, files in zip(KINDS, store.root.each(lambda kind: own_files(store.root / kind, kind), KINDS), strict=True):
        for file in _manifests_first(files):
            if needed.has(kind, file.name):
                kept_bytes[_item_of(kind, file.name)] += file.size_bytes
            else:
                unused_bytes[_item_of(kind, file.name)] += file.size_bytes
                unused.append((store.root / kind, file))
                result.files[kind] += 1
                result.size_bytes[kind] += file.size_bytes
    result.kept_bytes = kept_bytes.total()
    count = at_once(*(version.folder.url for version in kept + forgotten))
    with ahead(lambda version: (version.registration, manifest_of(version)), kept + forgotten, count) as versions:
        result.usage, result.usage_by_blend = usage_by_source_and_blend(versions, chunks_of, kept_bytes, unused_bytes)
    if result.deleted:
        _delete(unused)
    return result


def _warnings_of(kept: list[RegisteredVersion]) -> Iterator[str]:
    outputs = [version.registration.output_dir for version in kept if version.is_another_users]
    if outputs:
        yield (
            "Every version is kept in the output folders that you may not write: "
            f"{some_of(dict.fromkeys(outputs), 20)}."
        )
    missing = [version.registration.version for version in kept if not version.files and not version.is_another_users]
    if missing:
        yield (
            f"Kept, because their folders are gone and may have been moved: {some_of(dict.fromkeys(missing), 20)}. "
            "If they were deleted, name them with --forget."
        )


def _needed_by(
    store: Store, kept: list[RegisteredVersion], chunks_of: dict[str, set[str]], policy: Policy, warnings: list[str]
) -> _Needed:
    entries = {entry for version in kept for entry in version.registration.entries}
    entries |= {entry for named in store.root.each(_tokens_if_released, kept) for entry in named}
    tokenized = [] if policy.drop_chunks else sorted(name for name in entries if name.startswith("tokenized/"))
    damaged = [name for name in tokenized if name not in chunks_of]
    if damaged:
        warnings.append(
            "Every chunk is kept, because the records of these entries are missing or damaged: "
            f"{some_of(damaged)}. Run their blends again, or forget their versions."
        )
    chunks = None if damaged else {key for name in tokenized for key in chunks_of[name]}
    predictions = _predictions_of(store, entries, warnings) if policy.drop_predictions else None
    memos, reserved = _memos_of(store, kept), _reserved_folders(store, kept)
    return _Needed(entries, chunks, memos, predictions, reserved, policy.drop_chunks, policy.drop_scores)


def _predictions_of(store: Store, entries: set[str], warnings: list[str]) -> set[str] | None:
    """Name the files of teachers' caches that the entries lead to. None means that one of them cannot say."""
    files: set[str] = set()
    for name in sorted(name for name in entries if name.startswith("annotations/")):
        annotated = read_record(store.root / name, MANIFEST, Annotated)
        if annotated is None:
            warnings.append(
                f"All predictions are kept, because the record of {name} is missing or damaged. Run its blend again, "
                "or forget its versions."
            )
            return None
        files.update(f"{annotated.cache}/{file.name}" for file in annotated.files)
    return files


def _memos_of(store: Store, kept: list[RegisteredVersion]) -> set[str] | None:
    """Name the memos that the runs of kept versions have asked for. None means that some blend has not said."""
    folder = store.memos(USES)
    keys = [file.name for file in folder.files() if len(file.name) == _KEY_CHARS]
    versions = {version.registration.version for version in kept}
    memos: set[str] = set()
    accounted_for: set[str] = set()
    for use in folder.each(lambda key: Memo(folder, key, MemoUse).read(), keys):
        if use and use.versions & versions:
            memos |= use.memos | {f"{USES}/{use.key}"}
            accounted_for |= use.versions
    # A killed run does not say, nor did earlier releases. The latest version of each blend must still rerun at once.
    latest = {}
    for version in sorted(kept, key=lambda version: version.registration_file.modified):
        if not version.registration.is_stage:
            latest[version.registration.output_dir] = version.registration.version
    return memos if accounted_for.issuperset(latest.values()) else None


def _delete(unused: list[tuple[Folder, Listed]]) -> None:
    # Only files of one rank go at the same time, so that no entry loses a file while it has a manifest.
    for (folder, _), group in itertools.groupby(unused, lambda pair: (pair[0], _rank(pair[1]))):
        folder.each(functools.partial(delete_leftover, folder), [file.name for _, file in group])
    for folder, name in {(folder, os.path.dirname(file.name)) for folder, file in unused if folder.is_local}:
        _remove_if_empty(folder, name)


def _reserved_folders(store: Store, kept: list[RegisteredVersion]) -> set[str]:
    """Name the chunk folders that ranks have filled for a run which is still to come."""
    published = {
        source_and_cap_key(entry): version.registration_file.modified
        for version in sorted(kept, key=lambda version: version.registration_file.modified)
        for entry in version.registration.entries
    }
    made = {file.name: file.modified for file in store.leases.files()}
    return {
        name.split("-")[1]
        for name in live_leases(store.leases, "reserved")
        if published.get(name.rpartition("-")[2], 0) <= made.get(name, math.inf)
    }


def _item_of(kind: str, name: str) -> str:
    """Name the entry or the chunk that a file of the store is part of."""
    parts = f"{kind}/{name}".split("/")
    if kind == "chunks":
        return f"chunks/{parts[-1]}"
    return "/".join(parts[: ENTRY_DEPTH.get(kind, 2)])


def _tokens_if_released(version: RegisteredVersion) -> list[str]:
    """Name a version's merges by its manifest too, if its registration is of the first release and has no checksum."""
    entries = version.registration.entries
    if not entries or any(name.startswith("origins/") for name in entries):
        return []
    manifest = manifest_of(version)
    return [source.merged for source in manifest.sources] if manifest else []


def _manifests_first(files: list[Listed]) -> list[Listed]:
    """Order files so that an entry stops existing before its files go, even if this process is killed."""
    return sorted(files, key=_rank)


def _rank(file: Listed) -> tuple[bool, bool]:
    return not file.name.endswith(MANIFEST), not file.name.endswith(".json")


def _other_store(store: Store, version: Folder) -> str | None:
    """Name the version's store if it is another: a copy of a store must not delete the original's versions."""
    manifest = read_record(version, MANIFEST, Manifest)
    if manifest is None or manifest.store == redact(store.root.url):
        return None
    return None if os.path.realpath(manifest.store) == os.path.realpath(store.root.url) else manifest.store


def _chunks_of(store: Store, entries: set[str]) -> dict[str, set[str]]:
    """Give the keys of the chunks that each tokenized entry uses. One whose records cannot say is left out."""

    def read(name: str) -> set[str] | None:
        tokenized = read_record(store.root / name, MANIFEST, Tokenized)
        selection = read_selection(store.root, tokenized) if tokenized else None
        return set(selection.consumed) if selection else None

    names = [name for name in entries if name.startswith("tokenized/")]
    found = each(read, names, at_once(store.root.url, most=_SELECTIONS_AT_ONCE))
    return {name: keys for name, keys in zip(names, found, strict=True) if keys is not None}


def _remove_if_empty(folder: Folder, name: str) -> None:
    """Remove an empty subfolder, then its empty parents as far as `folder` itself."""
    with contextlib.suppress(OSError):
        while name:
            os.rmdir(folder.path(name))
            name = os.path.dirname(name)
        os.rmdir(folder.url)
