"""Writes an immutable version, registers it in the store, and has it published."""

import functools
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping

import msgspec

from tokenblend.errors import redact
from tokenblend.export.job import ExportedBlend
from tokenblend.export.merge import MergedSource
from tokenblend.export.trainers import refuse_useless_outputs
from tokenblend.fs.checksums import (
    DamagedFile,
    FileSum,
    all_present,
    check_file,
    check_files,
    first_damaged,
    sum_of_bytes,
)
from tokenblend.fs.folder import SET_ASIDE, Folder
from tokenblend.fs.overlap import at_once, each
from tokenblend.fs.owners import unique_name
from tokenblend.run.context import Context
from tokenblend.store import keys
from tokenblend.store.annotations import Annotated
from tokenblend.store.layout import CURRENT, INPUTS, MANIFEST, TOP_LEVEL, Store, registration_name, version_name
from tokenblend.store.manifest import Manifest, describe_stray, encode_manifest, stray_shards
from tokenblend.store.predictions import read_file
from tokenblend.store.records import Registration, read_record, write_record
from tokenblend.versions.publish import publish
from tokenblend.versions.warnings import Concern, worst_first

_COPIES_AT_ONCE = 4

_log = logging.getLogger(__name__)


class Published(msgspec.Struct, frozen=True):
    manifest: Manifest
    folder: Folder
    changed: bool
    """Whether `current` was switched to it; for a stage, whether it was written."""
    concerns: list[Concern]
    changes: list[str] = []
    """From the version that it replaced."""


def write_version(
    context: Context,
    manifest: Manifest,
    concerns: list[Concern],
    contents: dict[str, bytes],
    entries: list[str],
    pages: Callable[[], dict[str, bytes]],
    check_tokens: Callable[[bool], None],
    sibling: Published | None = None,
) -> Published:
    """Complete the manifest and write the version, unless it is there.

    `entries` are what it needs of the store. `pages` makes its report and what that links to, which do not decide
    the version. `check_tokens` is called unless the version is current and whole, and is told whether
    exports are about to be taken from the store.
    """
    if not context.locked:  # that version was published once, and is to come out as it was
        refuse_useless_outputs(manifest, context.spec.blend)
    store, output = context.store, Folder(context.spec.blend.output_dir)
    manifest.files = {name: sum_of_bytes(data) for name, data in contents.items()}
    manifest.warnings = [concern.text for concern in worst_first(concerns)]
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

    # A stage becomes current with the version that lists it, which checks it then.
    becomes_current = not manifest.stage and output.pointer(CURRENT) != version_name(manifest.version)
    is_checked = becomes_current or context.is_repairing
    existing = None if context.force else read_record(folder, MANIFEST, Manifest)
    is_new = not (existing and _is_whole(folder, existing, hash_exports=is_checked and folder.is_local))
    if is_new or is_checked:
        check_tokens(is_new)
    if is_new:
        shown = pages()
        manifest.files |= {name: sum_of_bytes(data) for name, data in shown.items()}
        _write_files(folder, manifest, contents | shown, store, sibling)
    _set_aside_strays(output, folder, manifest)
    if manifest.stage:
        return Published(manifest, folder, is_new, concerns)
    changed, warnings, changes = publish(context, manifest, register)
    return Published(manifest, folder, changed, [*concerns, *map(Concern, warnings)], changes)


def check_merges(context: Context, sources: Iterable[MergedSource]) -> None:
    """Hash the merged files that earlier runs wrote."""

    def check(source: MergedSource) -> None:
        record, folder = source.record, context.store.root / source.record.name
        if folder.is_local:
            _check_once(context, record.name, record.files)
            return
        # Object storage guards its own bits, so only files that were written after the manifest are downloaded.
        written = {file.name: file.modified for file in folder.files()}
        later = {name: file for name, file in record.files.items() if written.get(name, 0) > written.get(MANIFEST, 0)}
        if later:
            _check_once(context, record.name, later)
            write_record(folder, MANIFEST, record)

    context.store.root.each(check, [source for source in sources if source.cached])


def check_exports(context: Context, exports: Iterable[ExportedBlend]) -> None:
    """Hash the exports that earlier runs wrote, before they are linked or copied into a version."""
    for exported in exports:
        if exported.cached:
            _check_once(context, exported.record.name, exported.record.files)


def check_predictions(context: Context, sources: Iterable[MergedSource]) -> None:
    """Hash the predictions that earlier runs wrote. Object storage guards its own bits, so there only if forced."""
    if context.store.root.is_local or context.force:
        for annotated in (annotated for source in sources for annotated in source.predictions.values()):
            for _, damage in damaged_predictions(context, annotated):
                raise DamagedFile(f"{damage} Run the blend again.")


def damaged_predictions(context: Context, annotated: Annotated) -> Iterator[tuple[str, DamagedFile]]:
    """Hash a table and the files that it leads to, each once in a run. Yields the damaged ones' names in the store."""
    root, table = context.store.root, f"{annotated.name}/{annotated.table}"
    checks: dict[str, Callable[[], object]] = {table: functools.partial(check_file, root, table, annotated.table_sum)}
    for file in annotated.files:
        checks[f"{annotated.cache}/{file.name}"] = functools.partial(read_file, root / annotated.cache, file)
    for name, check in checks.items():
        context.raise_if_stopped()
        try:
            with context.lock_for("check predictions"):
                if name not in context.checked:
                    check()
                    context.checked.add(name)
        except DamagedFile as damage:
            yield name, damage


def _check_once(context: Context, entry: str, files: Mapping[str, FileSum]) -> None:
    with context.lock_for(f"check {entry}"):  # stages and variants share their entries
        if entry not in context.checked:
            check_files(context.store.root / entry, files, "Run the blend again.")
            context.checked.add(entry)


def exported_files(manifest: Manifest) -> dict[str, FileSum]:
    return {
        f"{name}/{file_name}": file
        for name, export in manifest.exports.items()
        for shard in export.shards
        for file_name, file in shard.files.items()
    }


def _is_whole(folder: Folder, manifest: Manifest, hash_exports: bool) -> bool:
    """Check sizes, and hash the small files: from remote storage, those that the output folder has at its top too."""
    if not all_present(folder, manifest.files):
        return False
    exported = exported_files(manifest)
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
        files = [file_name for shard in export.shards for file_name in shard.files]
        copy = functools.partial((folder / name).copy_from, store.root / export.entry)
        each(copy, files, at_once(folder.url, store.root.url, most=_COPIES_AT_ONCE))
    manifest.files |= exported_files(manifest)
    folder.write(MANIFEST, encode_manifest(manifest))
