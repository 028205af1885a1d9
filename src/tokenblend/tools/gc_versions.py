"""Decides which of a store's published versions `gc` keeps, and which it forgets."""

import functools
import os
import re
from collections import defaultdict
from dataclasses import dataclass

from tokenblend.errors import BlendFileError, DataError, redact
from tokenblend.fs.folder import Folder, Listed
from tokenblend.fs.listing import MissingFolder
from tokenblend.fs.local import exists
from tokenblend.store.layout import CURRENT, Store, own_files
from tokenblend.store.manifest import Manifest, read_current
from tokenblend.store.records import Registration, read_record


@dataclass(frozen=True)
class RegisteredVersion:
    """A published version. It is listed once, so that every decision about it rests on the same answer."""

    registration: Registration
    registration_file: Listed
    folder: Folder
    files: list[Listed]
    """Empty when the folder is gone, or another user's."""
    is_another_users: bool = False


def _read_version(store: Store, file: Listed) -> RegisteredVersion:
    if (registration := read_record(store.published, file.name, Registration)) is None:
        path = redact(store.published.path(file.name))
        version = file.name.removesuffix(".json").rpartition("-")[2]
        raise DataError(
            f"{path} is damaged. It keeps the tokens of version {version} from being deleted. To write it again, run "
            "that version's blend, or `tokenblend run --locked` on its folder. Remove it only to give the version up."
        )
    folder = Folder(registration.output_dir) / f"versions/{registration.version}"
    if _is_another_users(folder):
        return RegisteredVersion(registration, file, folder, [], is_another_users=True)
    try:
        files = own_files(folder, "versions")
    except MissingFolder:  # like a folder that is gone, it is kept until it is forgotten by name
        files = []
    return RegisteredVersion(registration, file, folder, files)


def registration_problem(manifest: Manifest) -> str | None:
    """Say so if the version's store has no intact record that keeps `gc` from its tokens."""
    published = Store(Folder(manifest.store)).published
    names = (file.name for file in own_files(published, "published") if file.name.endswith(f"-{manifest.version}.json"))
    if manifest.is_copy or any(read_record(published, name, Registration) for name in names):
        return None
    return (
        f"Version {manifest.version} has no intact record in {redact(published.url)}, so `gc` would take its tokens "
        "for unused. Run its blend again, which writes the record."
    )


def _is_another_users(version: Folder) -> bool:
    try:
        return version.is_local and exists(version.url) and not os.access(version.url, os.R_OK | os.W_OK | os.X_OK)
    except PermissionError:
        return True


def _current_version(output: str) -> str | None:
    """Name an output folder's current version. None means that it has none."""
    pointer = Folder(output).pointer(CURRENT)
    if pointer is None:
        return None
    if pointer == CURRENT and (found := read_current(Folder(output))):  # a copy that followed the link
        return found[1].version
    if match := re.search(r"(?:^|/)versions/([0-9a-f]{20})/?$", pointer):
        return match[1]
    raise DataError(
        f"{redact(output)}/{CURRENT} is damaged, so the current version is unknown. Run its blend again, or remove it."
    )


def sort_versions(
    store: Store, forget: tuple[str, ...], keep_versions: int | None
) -> tuple[list[RegisteredVersion], list[RegisteredVersion]]:
    """Split the published versions into those to keep and those to forget."""
    by_output: dict[str, list[RegisteredVersion]] = defaultdict(list)
    files = sorted(own_files(store.published, "published"), key=lambda file: -file.modified)
    for version in store.root.each(functools.partial(_read_version, store), files):
        by_output[version.registration.output_dir].append(version)
    known = {*by_output, *(one.registration.version for versions in by_output.values() for one in versions)}
    for name in set(forget) - known:
        raise BlendFileError(
            f"--forget {redact(name)} is no version or output folder of this store. A dry run lists them."
        )
    kept: list[RegisteredVersion] = []
    forgotten: list[RegisteredVersion] = []
    for output, versions in by_output.items():
        if theirs := [one for one in versions if one.is_another_users]:
            if {output, *(one.registration.version for one in versions)} & set(forget):
                raise BlendFileError(f"You may not write {theirs[0].folder.url}. Ask its owner to forget the version.")
            kept += versions
            continue
        may_forget = forget or keep_versions or any(one.registration.is_stage for one in versions)
        current = _current_version(output) if may_forget else None
        versions.sort(key=lambda one: one.registration.version != current)
        # These are kept only if a kept version has them as a stage.
        doubtful = [one for one in versions if one.registration.is_stage and one.registration.version != current]
        for age, version in enumerate([one for one in versions if one not in doubtful]):
            named = bool({output, version.registration.version} & set(forget))
            if named and version.registration.version == current:
                raise BlendFileError(
                    f"{current} is the current version of {output}. Delete that folder first, then forget it."
                )
            too_old = keep_versions is not None and age >= keep_versions and bool(version.files)
            (doubtful if too_old or named else kept).append(version)
        parents = {
            stage: one.registration.version
            for one in kept
            if one.registration.output_dir == output
            for stage in one.registration.stages
        }
        for version in doubtful:
            name = version.registration.version
            if name in parents and name in forget:
                raise BlendFileError(f"{name} is a stage of version {parents[name]}, and goes when that is forgotten.")
            (kept if name in parents else forgotten).append(version)
    return kept, forgotten
