"""Makes a self-contained copy of a version, on any storage."""

import contextlib
import json
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field

import msgspec

from tokenblend.errors import BlendFileError, DataError, redact
from tokenblend.fs.checksums import DamagedFile, FileSum, sum_of_bytes
from tokenblend.fs.folder import Folder
from tokenblend.fs.local import exists, is_folder
from tokenblend.fs.space import held_bytes, require_room
from tokenblend.fs.transfer import Transfer
from tokenblend.store.copies import DATA, MARKER, PATH_LISTS, CopyMarker, is_copy
from tokenblend.store.layout import MANIFEST, STAGES
from tokenblend.store.manifest import Manifest, encode_manifest, open_stages, open_version, repair_advice
from tokenblend.store.records import SEAL, read_record, write_record
from tokenblend.tools.copy_benchmarks import without_items
from tokenblend.tools.copy_rows import count_rows
from tokenblend.tools.stored_files import token_files, tracing_files
from tokenblend.wording import some_of

_AT_ONCE = 8


@dataclass
class Copied:
    version: str
    dest: str
    files: int = 0
    size_bytes: int = 0
    sent_bytes: int = 0
    kept_bytes: int = 0
    """What an earlier try had brought there."""
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _Plan:
    """The copy of one version."""

    target: Folder
    version: str
    transfers: list[Transfer]
    written: dict[str, bytes]
    """The files that only a copy has, or that it has otherwise. The last is its manifest."""


def copy(url: str, dest: str, all_rows: bool = False, show: Callable[[Copied], None] = lambda _: None) -> Copied:
    """Copy a version and its stages. `show` is called as the result grows."""
    (folder, manifest), target = open_version(url), Folder(dest)
    _check_target(target, manifest.version)
    result = Copied(manifest.version, redact(dest))
    stages = open_stages(folder, manifest) if manifest.stages else {}
    versions = [(target / f"{STAGES}/{name}", *stage) for name, stage in stages.items()] + [(target, folder, manifest)]
    try:
        plans = [_plan(*version, all_rows, result.warnings) for version in versions]
        result.files = sum(len(plan.transfers) for plan in plans)
        result.size_bytes = sum(transfer.expected.size_bytes for plan in plans for transfer in plan.transfers)
        missing_bytes = result.size_bytes - (held_bytes(target) if target.is_local else 0)
        require_room(target, "The copy", missing_bytes, "Free space there, or name another disk or a URL.")
        for plan in reversed(plans):
            write_record(plan.target, MARKER, CopyMarker(plan.version))
        _send([transfer for plan in plans for transfer in plan.transfers], result, show)
    except DamagedFile as error:
        raise DataError(f"{error} Nothing damaged was copied. {repair_advice(folder)}") from None
    for plan in plans:
        _finish(plan)
    result.warnings = list(dict.fromkeys(result.warnings))
    return result


def _check_target(target: Folder, version: str) -> None:
    """Accept a new or empty folder, or a copy of the same version. No one else's file is ever written over."""
    shown = redact(target.url)
    if target.is_local and exists(target.url) and not is_folder(target.url):
        raise BlendFileError(f"{shown} is a file. Name a new folder.")
    if is_copy(target):
        if (marker := read_record(target, MARKER, CopyMarker)) and marker.version == version:
            return
        held = f"version {marker.version}" if marker else "an unknown version"
        raise BlendFileError(f"{shown} holds a copy of {held}, and this is version {version}. Name a new folder.")
    if target.is_local:
        names = sorted(os.listdir(target.url)) if exists(target.url) else []
    else:
        names = [file.name for file in target.files()]
    if others := [name for name in names if not name.startswith(".") and name != "lost+found"]:
        raise BlendFileError(
            f"{shown} is not empty: it has {some_of(others, 3)}. Name a new folder, such as {shown}/{version}."
        )


def _plan(target: Folder, folder: Folder, manifest: Manifest, all_rows: bool, warnings: list[str]) -> _Plan:
    store = Folder(manifest.store)
    own = {name: file for name, file in manifest.files.items() if name not in PATH_LISTS}
    tokens, records, counted = token_files(manifest), dict[str, FileSum](), dict[str, bytes]()
    if not manifest.is_copy:  # a copy lists these among its own files
        records = tracing_files(manifest, warnings)
        size_bytes = sum(file.size_bytes for file in tokens.values())
        counted = count_rows(manifest, target / DATA, None if all_rows else size_bytes, warnings)
    names = [*own, *records, *tokens, *(stage.name for stage in manifest.stages)]
    if outside := [name for name in names if ".." in name.split("/")]:
        raise DataError(f"{redact(folder.path(MANIFEST))} is damaged: it names {outside[0]}, outside its folder.")
    own_edits, record_edits = without_items(manifest, folder, own), without_items(manifest, store, records)
    transfers = [Transfer(folder, target, name, file) for name, file in own.items() if name not in own_edits]
    transfers += [
        Transfer(store, target / DATA, name, file)
        for name, file in (records | tokens).items()
        if name not in record_edits
    ]
    written = own_edits | {f"{DATA}/{name}": data for name, data in (record_edits | counted).items()}
    files = own | {f"{DATA}/{name}": file for name, file in records.items()}
    files |= {name: sum_of_bytes(data) for name, data in written.items()}
    # Edited as JSON, so that the fields of a later release survive.
    edited = json.loads(folder.read(MANIFEST)) | {"is_copy": True, "store": DATA, "files": msgspec.to_builtins(files)}
    if edited["version"] != manifest.version:
        raise DataError(f"{redact(folder.url)} was replaced by another version meanwhile. Run the command again.")
    written[MANIFEST] = encode_manifest({name: value for name, value in edited.items() if name != SEAL})
    return _Plan(target, manifest.version, transfers, written)


@contextlib.contextmanager
def _threads() -> Iterator[ThreadPoolExecutor]:
    """Give a pool that starts nothing more once the block has failed or been interrupted."""
    pool = ThreadPoolExecutor(_AT_ONCE)
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def _send(transfers: list[Transfer], result: Copied, show: Callable[[Copied], None]) -> None:
    lock = threading.Lock()

    def note_bytes(size_bytes: int, was_sent: bool) -> None:
        with lock:
            result.sent_bytes += size_bytes if was_sent else 0
            result.kept_bytes += 0 if was_sent else size_bytes
            show(result)

    # Only the second pool holds data. It closes first, which ends the files that are waiting for it.
    with _threads() as files, _threads() as blocks:
        for done in as_completed([files.submit(transfer.run, blocks, note_bytes) for transfer in transfers]):
            done.result()


def _finish(plan: _Plan) -> None:
    for name, data in plan.written.items():
        if plan.target.read_if_there(name) != data:
            plan.target.write(name, data)
            if plan.target.read(name) != data:
                raise DataError(f"{redact(plan.target.path(name))} does not hold what was written to it.")
