"""Decides which of a store's published versions `gc` keeps, and which it forgets."""

import functools
import os
from collections import defaultdict
from dataclasses import dataclass

from tokenblend.errors import BlendFileError, DataError, redact
from tokenblend.fs.filesystems import is_local
from tokenblend.fs.folder import Folder, Listed
from tokenblend.fs.listing import MissingFolder
from tokenblend.fs.local import exists
from tokenblend.store.layout import CURRENT, MANIFEST, SWEEP, Store, version_in, version_name
from tokenblend.store.manifest import Manifest, read_current
from tokenblend.store.records import Registration, read_record
from tokenblend.tools.gc_names import own_files


@dataclass(frozen=True)
class RegisteredVersion:
    """A published version. It is listed once, so that every decision about it rests on the same answer."""

    registration: Registration
    registration_file: Listed
    folder: Folder
    files: list[Listed]
    """Empty when the folder is gone, or another user's."""
    is_another_users: bool = False

    @property
    def name(self) -> str:
        return self.registration.version


def _read_version(store: Store, file: Listed) -> RegisteredVersion:
    registration = read_record(store.published, file.name, Registration)
    if registration is None:
        path = redact(store.published.path(file.name))
        version = file.name.removesuffix(".json").rpartition("-")[2]
        raise DataError(
            f"{path} is damaged. It keeps the tokens of version {version} from being deleted. To write it again, run "
            "that version's blend, or `tokenblend run --locked` on its folder. Remove it only to give the version up."
        )
    folder = Folder(registration.output_dir) / version_name(registration.version)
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
    if version := version_in(pointer):
        return version
    raise DataError(
        f"{redact(output)}/{CURRENT} is damaged, so the current version is unknown. Run its blend again, or remove it."
    )


def _is_of_blend(output: str, blend_output: str) -> bool:
    """Tell whether an output folder is the blend's own, or that of a variant in its sweep."""
    output, blend_output = (os.path.realpath(url) if is_local(url) else redact(url) for url in (output, blend_output))
    return output == blend_output or output.rpartition("/")[0] == f"{blend_output}/{SWEEP}"


def sort_versions(
    store: Store, forget: tuple[str, ...], keep_versions: int | None, blend_output: str | None
) -> tuple[list[RegisteredVersion], list[RegisteredVersion]]:
    """Split the published versions into those to keep and those to forget.

    `keep_versions` applies to the blend that publishes to `blend_output` or, without that, to every blend.
    """
    by_output: dict[str, list[RegisteredVersion]] = defaultdict(list)
    files = sorted(own_files(store.published, "published"), key=lambda file: -file.modified)
    for version in store.root.each(functools.partial(_read_version, store), files):
        by_output[version.registration.output_dir].append(version)
    known = {*by_output, *(version.name for versions in by_output.values() for version in versions)}
    for name in set(forget) - known:
        raise BlendFileError(
            f"--forget {redact(name)} is no version or output folder of this store. A dry run lists them."
        )
    kept: list[RegisteredVersion] = []
    forgotten: list[RegisteredVersion] = []
    for output, versions in by_output.items():
        most = keep_versions if blend_output is None or _is_of_blend(output, blend_output) else None
        own_kept, own_forgotten = _sort_output(output, versions, forget, most)
        kept += own_kept
        forgotten += own_forgotten
    return _keep_earlier(store, kept, forgotten, forget)


def _sort_output(
    output: str, versions: list[RegisteredVersion], forget: tuple[str, ...], most: int | None
) -> tuple[list[RegisteredVersion], list[RegisteredVersion]]:
    """Split the versions of one output folder, which come newest first, into kept and forgotten."""
    theirs = [version for version in versions if version.is_another_users]
    if theirs:
        if output in forget or any(version.name in forget for version in versions):
            raise BlendFileError(f"You may not write {theirs[0].folder.url}. Ask its owner to forget the version.")
        return versions, []
    may_forget = forget or most or any(version.registration.is_stage for version in versions)
    current = _current_version(output) if may_forget else None
    versions = sorted(versions, key=lambda version: version.name != current)
    # These are kept only if a kept version has them as a stage.
    doubtful = [version for version in versions if version.registration.is_stage and version.name != current]
    kept = []
    for age, version in enumerate([version for version in versions if version not in doubtful]):
        is_named = output in forget or version.name in forget
        if is_named and version.name == current:
            raise BlendFileError(
                f"{current} is the current version of {output}. Delete that folder first, then forget it."
            )
        is_too_old = most is not None and age >= most and bool(version.files)
        if is_named or is_too_old:
            doubtful.append(version)
        else:
            kept.append(version)
    parents = {stage: version.name for version in kept for stage in version.registration.stages}
    for version in doubtful:
        if version.name in parents and version.name in forget:
            raise BlendFileError(
                f"{version.name} is a stage of version {parents[version.name]}, and goes when that is forgotten."
            )
    kept += [version for version in doubtful if version.name in parents]
    return kept, [version for version in doubtful if version.name not in parents]


def _keep_earlier(
    store: Store, kept: list[RegisteredVersion], forgotten: list[RegisteredVersion], forget: tuple[str, ...]
) -> tuple[list[RegisteredVersion], list[RegisteredVersion]]:
    """Keep what a kept version came `after`, unless it is forgotten by name: nothing could come after that one."""
    newly_kept = kept
    while newly_kept and forgotten:
        manifests = filter(None, store.root.each(manifest_of, newly_kept))
        needed = {version_in(url) for manifest in manifests for url in manifest.after}
        needed |= {stage for version in newly_kept for stage in version.registration.stages}
        newly_kept = [
            version
            for version in forgotten
            if version.name in needed and version.name not in forget and version.registration.output_dir not in forget
        ]
        kept, forgotten = kept + newly_kept, [version for version in forgotten if version not in newly_kept]
    return kept, forgotten


def manifest_of(version: RegisteredVersion) -> Manifest | None:
    return read_record(version.folder, MANIFEST, Manifest) if version.files else None
