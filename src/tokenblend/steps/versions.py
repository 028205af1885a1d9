"""Writes an immutable version, registers it in the store, and has it published."""

import functools
import logging
from collections.abc import Callable

import msgspec

from tokenblend.errors import redact
from tokenblend.fs.checksums import all_present, sum_of_bytes
from tokenblend.fs.folder import SET_ASIDE, Folder
from tokenblend.fs.overlap import at_once, each
from tokenblend.fs.owners import unique_name
from tokenblend.steps.context import Context
from tokenblend.steps.publish import publish
from tokenblend.store import keys
from tokenblend.store.layout import INPUTS, MANIFEST, TOP_LEVEL, Store, registration_name, version_name
from tokenblend.store.manifest import Manifest, encode_manifest
from tokenblend.store.records import Registration, read_record, write_record
from tokenblend.store.strays import describe_stray, stray_shards

_COPIES_AT_ONCE = 4
_log = logging.getLogger(__name__)


class Published(msgspec.Struct, frozen=True):
    manifest: Manifest
    folder: Folder
    changed: bool
    """Whether `current` was switched to it; for a stage, whether it was written."""
    warnings: list[str]
    changes: list[str] = []
    """From the version that it replaced."""


def write_version(
    context: Context,
    manifest: Manifest,
    contents: dict[str, bytes],
    entries: list[str],
    report: Callable[[], str],
    sibling: Published | None = None,
    check_tokens: Callable[[], None] = lambda: None,
) -> Published:
    """Complete the manifest and write the version, unless it is there.

    `entries` are what it needs of the store. `check_tokens` is called only if it has to be written.
    """
    store, output = context.store, Folder(context.spec.blend.output_dir)
    manifest.files = {name: sum_of_bytes(data) for name, data in contents.items()}
    manifest.version = keys.version_key(manifest)
    folder = output / version_name(manifest.version)
    name = registration_name(output.url, manifest.version)
    stages = [stage.version for stage in manifest.stages]
    registration = Registration(
        redact(output.url), manifest.version, entries, stages=stages, is_stage=bool(manifest.stage)
    )
    register = functools.partial(write_record, store.published, name, registration)
    if read_record(store.published, name, Registration) != registration:
        register()
    existing = None if context.force else read_record(folder, MANIFEST, Manifest)
    if is_new := not (existing and all_present(folder, existing.files) and _small_files_hold(folder, existing)):
        check_tokens()
        page = report().encode("utf-8", "replace")
        manifest.files["report.html"] = sum_of_bytes(page)
        _write_files(folder, manifest, contents | {"report.html": page}, store, sibling)
    _set_aside_strays(output, folder, manifest)
    if manifest.stage:
        return Published(manifest, folder, is_new, manifest.warnings)
    changed, warnings, changes = publish(context, manifest, register)
    return Published(manifest, folder, changed, manifest.warnings + warnings, changes)


def _small_files_hold(folder: Folder, manifest: Manifest) -> bool:
    """Hash all but the exports. From remote storage, only the files that the output folder has at its top too."""
    names = [name for name in manifest.files if name.partition("/")[0] not in manifest.exports]
    names = names if folder.is_local else [name for name in names if name in TOP_LEVEL]
    sums = folder.each(lambda name: sum_of_bytes(folder.read(name)), names)
    damaged = [name for name, found in zip(names, sums, strict=True) if found != manifest.files[name]]
    for name in damaged:
        _log.warning("%s is damaged or was edited. It is written again.", redact(folder.path(name)))
    return not damaged


def _set_aside_strays(output: Folder, folder: Folder, manifest: Manifest) -> None:
    for name in stray_shards(folder, manifest):
        place = output / f"{SET_ASIDE}/{unique_name()}"
        place.copy_from(folder, name)
        folder.delete(name)
        _log.warning("%s It is moved to %s.", describe_stray(redact(folder.path(name))), redact(place.path(name)))


def _write_files(
    folder: Folder, manifest: Manifest, contents: dict[str, bytes], store: Store, sibling: Published | None
) -> None:
    folder.sweep()

    def write(name: str) -> None:
        data = contents[name]
        # A tokenizer is some MB, and a list of files may be, which each of a sweep's variants would hold again.
        if (
            sibling
            and folder.is_local
            and name.startswith(("tokenizer/", INPUTS))
            and sibling.folder.read_if_there(name) == data
        ):
            folder.copy_from(sibling.folder, name)
        else:
            folder.write(name, data)

    folder.each(write, contents)
    for name, export in manifest.exports.items():
        files = {file_name: file for shard in export.shards for file_name, file in shard.files.items()}
        copy = functools.partial((folder / name).copy_from, store.root / export.entry)
        each(copy, files, at_once(folder.url, store.root.url, most=_COPIES_AT_ONCE))
        manifest.files |= {f"{name}/{file_name}": file for file_name, file in files.items()}
    folder.write(MANIFEST, encode_manifest(manifest))
