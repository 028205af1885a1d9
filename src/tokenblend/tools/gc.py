"""Frees what no published blend uses. Whatever cannot be listed or read stops it, or is kept."""

import contextlib
import functools
import itertools
import math
import os
import time
from collections import Counter
from dataclasses import dataclass, field

from tokenblend.errors import BlendFileError, redact
from tokenblend.fs.folder import TEMPORARY_SUFFIX, Folder, Listed
from tokenblend.fs.leases import lease, live_leases
from tokenblend.fs.overlap import ahead, at_once, each
from tokenblend.fs.pieces import delete_leftover
from tokenblend.store.copies import refuse_copy_as_store
from tokenblend.store.layout import ENTRY_DEPTH, KINDS, MANIFEST, Store, source_and_cap_key
from tokenblend.store.manifest import Manifest
from tokenblend.store.records import Tokenized, read_record
from tokenblend.store.selections import read_selection
from tokenblend.tools.gc_names import own_files
from tokenblend.tools.gc_versions import RegisteredVersion, manifest_of, sort_versions
from tokenblend.tools.store_usage import Usage, usage_by_source
from tokenblend.wording import some_of

_SELECTIONS_AT_ONCE = 8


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
            if not (runs := len(live_leases(store.leases, "run"))):
                return _collect(store, policy, blocked_by_runs=0)
        if time.monotonic() >= deadline:
            return _collect(store, policy, blocked_by_runs=runs)
        time.sleep(1)


def _collect(store: Store, policy: Policy, blocked_by_runs: int) -> Collected:
    result = Collected(deleted=policy.delete and not blocked_by_runs, blocked_by_runs=blocked_by_runs)
    result.store = redact(store.root.url)
    kept, forgotten = sort_versions(store, policy.forget, policy.keep_versions, policy.blend_output)
    if others := [one for one in kept if one.is_another_users]:
        outputs = some_of(dict.fromkeys(one.registration.output_dir for one in others), 20)
        result.warnings.append(f"Every version is kept in the output folders that you may not write: {outputs}.")
    if missing := dict.fromkeys(one.registration.version for one in kept if not one.files and one not in others):
        result.warnings.append(
            f"Kept, because their folders are gone and may have been moved: {some_of(missing, 20)}. If they were "
            "deleted, name them with --forget."
        )
    result.kept_versions, result.forgotten = ([one.folder.url for one in group] for group in (kept, forgotten))
    entries = {entry for one in kept for entry in one.registration.entries}
    entries |= {entry for named in store.root.each(_tokens_if_released, kept) for entry in named}
    chunks_of = _chunks_of(store, {entry for one in kept + forgotten for entry in one.registration.entries})
    needed = [] if policy.drop_chunks else sorted(name for name in entries if name.startswith("tokenized/"))
    chunks = {key for name in needed for key in chunks_of.get(name, ())}
    damaged = [name for name in needed if name not in chunks_of]
    if damaged:
        result.warnings.append(
            "Every chunk is kept, because the records of these entries are missing or damaged: "
            f"{some_of(damaged)}. Run their blends again, or forget their versions."
        )
    reserved = _reserved_folders(store, kept)
    unused: list[tuple[Folder, Listed]] = []
    for version in forgotten:
        if other := _other_store(store, version.folder):
            result.warnings.append(
                f"{redact(version.folder.url)} is left as it is: its data is in another store, {other}."
            )
        else:
            unused += [(version.folder, file) for file in _manifests_first(version.files)]
        unused.append((store.published, Listed(version.registration_file.name, 0, 0)))
    result.files["versions"], result.size_bytes["versions"] = len(unused), sum(file.size_bytes for _, file in unused)
    kept_bytes, unused_bytes = Counter[str](), Counter[str]()
    for kind, files in zip(KINDS, store.root.each(lambda kind: own_files(store.root / kind, kind), KINDS), strict=True):
        for file in _manifests_first(files):
            is_used = _is_used(kind, file.name, entries, None if damaged else chunks, reserved, policy)
            (kept_bytes if is_used else unused_bytes)[_item_of(kind, file.name)] += file.size_bytes
            if not is_used:
                unused.append((store.root / kind, file))
                result.files[kind] += 1
                result.size_bytes[kind] += file.size_bytes
    count = at_once(*(one.folder.url for one in kept + forgotten))
    with ahead(lambda one: (one.registration, manifest_of(one)), kept + forgotten, count) as versions:
        result.usage = usage_by_source(versions, chunks_of, kept_bytes, unused_bytes)
    if result.deleted:
        # Only files of one rank go at the same time, so that no entry loses a file while it has a manifest.
        for (folder, _), group in itertools.groupby(unused, lambda pair: (pair[0], _rank(pair[1]))):
            folder.each(functools.partial(delete_leftover, folder), [file.name for _, file in group])
        for folder, name in {(folder, os.path.dirname(file.name)) for folder, file in unused if folder.is_local}:
            _remove_if_empty(folder, name)
    return result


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


def _is_used(
    kind: str, name: str, entries: set[str], chunks: set[str] | None, reserved: set[str], policy: Policy
) -> bool:
    """Tell whether a file of the store is needed. `chunks` is None when any chunk may be."""
    parts = f"{kind}/{name}".split("/")
    if name.endswith(TEMPORARY_SUFFIX):
        return False
    if kind == "chunks":
        return chunks is None or parts[-1] in chunks or parts[1] in reserved
    if kind == "memos":  # files and marks speak of chunks, and held-out sets are written anew by each run
        of_chunks = parts[1] in ("files", "marks", "footers")
        return parts[1] != "held-out" and not (of_chunks and policy.drop_chunks and not reserved)
    return "/".join(parts[: ENTRY_DEPTH[kind]]) in entries


def _item_of(kind: str, name: str) -> str:
    """Name the entry or the chunk that a file of the store is part of."""
    parts = f"{kind}/{name}".split("/")
    if kind == "chunks":
        return f"chunks/{parts[-1]}"
    return "/".join(parts[: ENTRY_DEPTH.get(kind, 2)])


def _tokens_if_released(version: RegisteredVersion) -> list[str]:
    """Name a version's merges by its manifest too, if its registration is of the first release and has no checksum."""
    entries = version.registration.entries
    manifest = None if not entries or any(name.startswith("origins/") for name in entries) else manifest_of(version)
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
