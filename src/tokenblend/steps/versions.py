"""Writes an immutable version, registers it in the store, and has it published."""

import functools
from collections.abc import Callable

import msgspec

from tokenblend.errors import redact
from tokenblend.fs.checksums import all_present, sum_of_bytes
from tokenblend.fs.folder import Folder
from tokenblend.fs.overlap import at_once, each
from tokenblend.steps.context import Context
from tokenblend.steps.publish import publish
from tokenblend.store import keys
from tokenblend.store.layout import INPUTS, MANIFEST, Store, registration_name, version_name
from tokenblend.store.manifest import Manifest, encode_manifest
from tokenblend.store.records import Registration, read_record, write_record

_COPIES_AT_ONCE = 4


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
) -> Published:
    """Complete the manifest and write the version, unless it is there. `entries` are what it needs of the store."""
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
    if is_new := not (existing and all_present(folder, existing.files)):
        page = report().encode("utf-8", "replace")
        manifest.files["report.html"] = sum_of_bytes(page)
        _write_files(folder, manifest, contents | {"report.html": page}, store, sibling)
    if manifest.stage:
        return Published(manifest, folder, is_new, manifest.warnings)
    changed, warnings, changes = publish(context, manifest, register)
    return Published(manifest, folder, changed, manifest.warnings + warnings, changes)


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
