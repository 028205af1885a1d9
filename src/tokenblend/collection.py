"""Freeing what no published blend uses."""

import contextlib
import os
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from tokenblend.errors import BlendFileError, DataError, TokenblendError, redact
from tokenblend.manifest import CURRENT
from tokenblend.steps.assemble import Registration
from tokenblend.steps.tokenize import Tokenized, read_selection
from tokenblend.storage.folder import TEMPORARY_SUFFIX, Folder, Listed
from tokenblend.storage.leases import lease, live_leases
from tokenblend.store import MANIFEST, Store, read_record

_ENTRY_DEPTH = {"tokenized": 4, "merged": 4, "exports": 2, "tokenizers": 2}
_KINDS = (*_ENTRY_DEPTH, "chunks", "memos")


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


def collect(store: Store, policy: Policy) -> Collected:
    """While a run holds a lease, nothing is deleted: it may be about to use anything."""
    if (
        not any((store.root / kind).files() for kind in ("tokenizers", "published"))
        and not store.memos("tokenizers").files()
    ):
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
    result.kept_versions, result.forgotten = (
        [_version_folder(one).url for one in group.values()] for group in (kept, forgotten)
    )
    entries = {entry for registration in kept.values() for entry in registration.entries}
    chunks = set() if policy.drop_chunks else _chunks_of(store, entries)
    reserved = {name.removeprefix("reserved-") for name in live_leases(store.leases, "reserved")}
    doomed: list[tuple[Folder, Listed]] = []
    for name, registration in forgotten.items():
        folder = _version_folder(registration)
        doomed += [(folder, file) for file in _manifests_first(folder.files())]
        doomed.append((store.published, Listed(name, 0, 0)))
    result.files["versions"], result.size_bytes["versions"] = len(doomed), sum(file.size_bytes for _, file in doomed)
    for kind in _KINDS:
        for file in _manifests_first((store.root / kind).files()):
            if not _is_used(kind, file.name, entries, chunks, reserved, policy):
                doomed.append((store.root / kind, file))
                result.files[kind] += 1
                result.size_bytes[kind] += file.size_bytes
    if result.deleted:
        for folder, file in doomed:
            folder.delete(file.name)
        for folder in {folder for folder, _ in doomed}:
            _remove_empty_folders(folder)
    return result


def _is_used(kind: str, name: str, entries: set[str], chunks: set[str], reserved: set[str], policy: Policy) -> bool:
    parts = f"{kind}/{name}".split("/")
    if name.endswith(TEMPORARY_SUFFIX):
        return False
    if kind == "chunks":
        return parts[-1] in chunks or parts[1] in reserved
    if kind == "memos":  # those of files speak of chunks, and held-out sets are written anew by each run
        return parts[1] != "held-out" and not (parts[1] == "files" and policy.drop_chunks and not reserved)
    return "/".join(parts[: _ENTRY_DEPTH[kind]]) in entries


def _manifests_first(files: list[Listed]) -> list[Listed]:
    """So that an entry stops existing before its files go, even if this process is killed."""
    return sorted(files, key=lambda file: not file.name.endswith(".json"))


def _version_folder(registration: Registration) -> Folder:
    return Folder(registration.output_dir) / f"versions/{registration.version}"


def _sort_versions(store: Store, policy: Policy) -> tuple[dict[str, Registration], dict[str, Registration]]:
    by_output: dict[str, list[tuple[str, Registration]]] = defaultdict(list)
    for file in sorted(store.published.files(), key=lambda file: -file.modified):
        if not file.name.endswith(TEMPORARY_SUFFIX):
            if (registration := read_record(store.published, file.name, Registration)) is None:
                raise DataError(
                    f"{store.published.path(file.name)} is damaged. Run its blend again, or remove the file."
                )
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
        versions.sort(key=lambda pair: current != f"versions/{pair[1].version}")
        for age, (name, registration) in enumerate(versions):
            if current == f"versions/{registration.version}" and {output, registration.version} & set(policy.forget):
                raise TokenblendError(
                    f"{registration.version} is the current version of {output}. Delete that folder first, then "
                    "forget it."
                )
            too_old = policy.keep_versions is not None and age >= policy.keep_versions
            (forgotten if too_old or {output, registration.version} & set(policy.forget) else kept)[name] = registration
    return kept, forgotten


def _chunks_of(store: Store, entries: set[str]) -> set[str]:
    manifests = (
        read_record(store.root / name, MANIFEST, Tokenized) for name in entries if name.startswith("tokenized/")
    )
    selections = (read_selection(store.root, tokenized) for tokenized in manifests if tokenized)
    return {key for selection in selections if selection for key in selection.consumed}


def _remove_empty_folders(folder: Folder) -> None:
    for parent, _, _ in os.walk(folder.url, topdown=False) if folder.is_local else []:
        with contextlib.suppress(OSError):
            os.rmdir(parent)
