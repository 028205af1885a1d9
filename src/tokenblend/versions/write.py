"""Writes an immutable version, registers it in the store, and has it published."""

import functools
import logging
from collections.abc import Callable

import msgspec

from tokenblend.errors import redact
from tokenblend.export.trainers import refuse_useless_outputs
from tokenblend.fs.checksums import all_present, first_damaged, sum_of_bytes
from tokenblend.fs.folder import SET_ASIDE, Folder
from tokenblend.fs.overlap import at_once, each
from tokenblend.fs.owners import unique_name
from tokenblend.run.context import Context
from tokenblend.store import keys
from tokenblend.store.layout import CURRENT, INPUTS, MANIFEST, TOP_LEVEL, Store, registration_name, version_name
from tokenblend.store.manifest import Manifest, describe_stray, encode_manifest, stray_shards
from tokenblend.store.records import Registration, read_record, write_record
from tokenblend.versions.publish import publish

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
    revive: Callable[[], object] | None = None
    """For a stage that was there already: checks its tokens, for when it becomes part of another version."""


def write_version(
    context: Context,
    manifest: Manifest,
    contents: dict[str, bytes],
    entries: list[str],
    report: Callable[[], str],
    sibling: Published | None = None,
    check_tokens: Callable[[bool], None] = lambda _: None,
) -> Published:
    """Complete the manifest and write the version, unless it is there.

    `entries` are what it needs of the store. `check_tokens` is called unless the version is current and whole, and
    is told whether exports are about to be taken from the store.
    """
    if not context.locked:  # that version was published once, and is to come out as it was
        refuse_useless_outputs(manifest, context.spec.blend)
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

    def write_unless_whole(is_revived: bool) -> bool:
        existing = None if context.force else read_record(folder, MANIFEST, Manifest)
        if existing and _is_whole(folder, existing, hash_exports=is_revived and folder.is_local):
            if is_revived:
                check_tokens(False)
            return False
        check_tokens(True)
        page = report().encode("utf-8", "replace")
        manifest.files["report.html"] = sum_of_bytes(page)
        _write_files(folder, manifest, contents | {"report.html": page}, store, sibling)
        return True

    is_new = write_unless_whole(not manifest.stage and output.pointer(CURRENT) != version_name(manifest.version))
    _set_aside_strays(output, folder, manifest)
    if manifest.stage:
        revive = None if is_new else functools.partial(write_unless_whole, True)
        return Published(manifest, folder, is_new, manifest.warnings, revive=revive)
    changed, warnings, changes = publish(context, manifest, register)
    return Published(manifest, folder, changed, manifest.warnings + warnings, changes)


def _is_whole(folder: Folder, manifest: Manifest, hash_exports: bool) -> bool:
    """Check sizes, and hash the small files: from remote storage, those that the output folder has at its top too."""
    if not all_present(folder, manifest.files):
        return False
    exported = {name: file for name, file in manifest.files.items() if name.partition("/")[0] in manifest.exports}
    names = [name for name in manifest.files if name not in exported and (folder.is_local or name in TOP_LEVEL)]
    sums = folder.each(lambda name: sum_of_bytes(folder.read(name)), names)
    damaged = [name for name, found in zip(names, sums, strict=True) if found != manifest.files[name]]
    for name in damaged:
        _log.warning("%s is damaged or was edited. It is written again.", redact(folder.path(name)))
    return not damaged and not (hash_exports and first_damaged(folder, exported))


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
