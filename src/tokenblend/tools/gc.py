"""Freeing what no published blend uses."""

import contextlib
import math
import os
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from tokenblend.errors import BlendFileError, DataError, redact
from tokenblend.fs.folder import TEMPORARY_SUFFIX, Folder, Listed
from tokenblend.fs.leases import lease, live_leases
from tokenblend.fs.pieces import delete_leftover
from tokenblend.store.layout import (
    CURRENT,
    ENTRY_DEPTH,
    KINDS,
    MANIFEST,
    Store,
    own_files,
    source_and_cap_key,
)
from tokenblend.store.manifest import Manifest, read_current
from tokenblend.store.records import Registration, Tokenized, read_record, read_selection
from tokenblend.wording import some_of


@dataclass(frozen=True)
class Policy:
    delete: bool = False
    keep_versions: int | None = None
    forget: tuple[str, ...] = ()
    """Versions, or output folders."""
    drop_chunks: bool = False
    wait_seconds: float = 0


@dataclass
class Collected:
    deleted: bool = False
    forgotten: list[str] = field(default_factory=list)
    kept_versions: list[str] = field(default_factory=list)
    files: Counter[str] = field(default_factory=Counter)
    size_bytes: Counter[str] = field(default_factory=Counter)
    blocked_by_runs: int = 0
    warnings: list[str] = field(default_factory=list)


def collect(store: Store, policy: Policy) -> Collected:
    """While a run holds a lease, nothing is deleted: it may be about to use anything."""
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
    kept, forgotten = _sort_versions(store, policy)
    if missing := [one.version for one in kept.values() if _is_missing(one)]:
        result.warnings.append(
            f"Kept, because their folders are gone and may have been moved: {some_of(missing, 20)}. If they were "
            "deleted, name them with --forget."
        )
    result.kept_versions, result.forgotten = (
        [_version_folder(one).url for one in group.values()] for group in (kept, forgotten)
    )
    entries = {entry for registration in kept.values() for entry in registration.entries}
    chunks = set() if policy.drop_chunks else _chunks_of(store, entries)
    reserved = _reserved_folders(store, kept)
    doomed: list[tuple[Folder, Listed]] = []
    for name, registration in forgotten.items():
        folder = _version_folder(registration)
        if other := _other_store(store, folder):
            result.warnings.append(f"{redact(folder.url)} is left as it is: its data is in another store, {other}.")
        else:
            doomed += [(folder, file) for file in _manifests_first(own_files(folder, "versions"))]
        doomed.append((store.published, Listed(name, 0, 0)))
    result.files["versions"], result.size_bytes["versions"] = len(doomed), sum(file.size_bytes for _, file in doomed)
    for kind in KINDS:
        for file in _manifests_first(own_files(store.root / kind, kind)):
            if not _is_used(kind, file.name, entries, chunks, reserved, policy):
                doomed.append((store.root / kind, file))
                result.files[kind] += 1
                result.size_bytes[kind] += file.size_bytes
    if result.deleted:
        for folder, file in doomed:
            delete_leftover(folder, file.name)
        for folder, name in {(folder, os.path.dirname(file.name)) for folder, file in doomed if folder.is_local}:
            _remove_if_empty(folder, name)
    return result


def _reserved_folders(store: Store, kept: dict[str, Registration]) -> set[str]:
    """The chunk folders that ranks have filled for a run which is still to come."""
    published = {
        source_and_cap_key(entry): file.modified
        for file in sorted(store.published.files(), key=lambda file: file.modified)
        if file.name in kept
        for entry in kept[file.name].entries
    }
    made = {file.name: file.modified for file in store.leases.files()}
    return {
        name.split("-")[1]
        for name in live_leases(store.leases, "reserved")
        if published.get(name.rpartition("-")[2], 0) <= made.get(name, math.inf)
    }


def _is_used(kind: str, name: str, entries: set[str], chunks: set[str], reserved: set[str], policy: Policy) -> bool:
    parts = f"{kind}/{name}".split("/")
    if name.endswith(TEMPORARY_SUFFIX):
        return False
    if kind == "chunks":
        return parts[-1] in chunks or parts[1] in reserved
    if kind == "memos":  # those of files speak of chunks, and held-out sets are written anew by each run
        return parts[1] != "held-out" and not (parts[1] == "files" and policy.drop_chunks and not reserved)
    return "/".join(parts[: ENTRY_DEPTH[kind]]) in entries


def _manifests_first(files: list[Listed]) -> list[Listed]:
    """So that an entry stops existing before its files go, even if this process is killed."""
    return sorted(files, key=lambda file: (not file.name.endswith(MANIFEST), not file.name.endswith(".json")))


def _version_folder(registration: Registration) -> Folder:
    return Folder(registration.output_dir) / f"versions/{registration.version}"


def _is_missing(registration: Registration) -> bool:
    return not _version_folder(registration).files()


def _other_store(store: Store, version: Folder) -> str | None:
    """A copy of a store knows the original's versions, and must not delete them."""
    manifest = read_record(version, MANIFEST, Manifest)
    if manifest is None or manifest.store == redact(store.root.url):
        return None
    return None if os.path.realpath(manifest.store) == os.path.realpath(store.root.url) else manifest.store


def _sort_versions(store: Store, policy: Policy) -> tuple[dict[str, Registration], dict[str, Registration]]:
    by_output: dict[str, list[tuple[str, Registration]]] = defaultdict(list)
    for file in sorted(own_files(store.published, "published"), key=lambda file: -file.modified):
        if (registration := read_record(store.published, file.name, Registration)) is None:
            raise DataError(f"{store.published.path(file.name)} is damaged. Run its blend again, or remove the file.")
        by_output[registration.output_dir].append((file.name, registration))
    known = {name for output, versions in by_output.items() for name in (output, *(one.version for _, one in versions))}
    for name in set(policy.forget) - known:
        raise BlendFileError(
            f"--forget {redact(name)} is no version or output folder of this store. A dry run lists them."
        )
    kept: dict[str, Registration] = {}
    forgotten: dict[str, Registration] = {}
    for output, versions in by_output.items():
        current = Folder(output).pointer(CURRENT)
        if current == CURRENT:  # a copy that followed the link
            current = (found := read_current(Folder(output))) and f"versions/{found[1].version}"
        versions.sort(key=lambda pair: current != f"versions/{pair[1].version}")
        for age, (name, registration) in enumerate(versions):
            if current == f"versions/{registration.version}" and {output, registration.version} & set(policy.forget):
                raise BlendFileError(
                    f"{registration.version} is the current version of {output}. Delete that folder first, then "
                    "forget it."
                )
            too_old = policy.keep_versions is not None and age >= policy.keep_versions and not _is_missing(registration)
            (forgotten if too_old or {output, registration.version} & set(policy.forget) else kept)[name] = registration
    return kept, forgotten


def _chunks_of(store: Store, entries: set[str]) -> set[str]:
    manifests = (
        read_record(store.root / name, MANIFEST, Tokenized) for name in entries if name.startswith("tokenized/")
    )
    selections = (read_selection(store.root, tokenized) for tokenized in manifests if tokenized)
    return {key for selection in selections if selection for key in selection.consumed}


def _remove_if_empty(folder: Folder, name: str) -> None:
    """And so on upwards, as far as `folder` itself."""
    with contextlib.suppress(OSError):
        while name:
            os.rmdir(folder.path(name))
            name = os.path.dirname(name)
        os.rmdir(folder.url)
