"""Checks where a blend publishes and caches, before any work is done."""

from collections.abc import Iterator
from pathlib import PurePath

from tokenblend.errors import BlendFileError, redact
from tokenblend.fs.folder import Folder
from tokenblend.fs.local import exists, is_broken_link, is_folder
from tokenblend.spec.checked import Base, Spec
from tokenblend.spec.loading import SHIPPED_BLENDS
from tokenblend.store.copies import refuse_copy_as_output
from tokenblend.store.layout import STAGES, SWEEP, TOP_LEVEL, VERSIONS, Store
from tokenblend.store.manifest import read_current


def check_placement(spec: Spec) -> None:
    output = Folder(spec.blend.output_dir)
    inner = [SWEEP] if spec.sweep else [VERSIONS, STAGES] if spec.stages else [VERSIONS]
    for name in inner:
        _refuse_non_folder(output / name, "`output_dir`")
    _refuse_non_folder(Folder(spec.store), "`store`")
    for name in TOP_LEVEL if output.is_local and not spec.sweep else ():
        if is_folder(output.path(name)):
            raise BlendFileError(
                f"{output.path(name)} is a folder, and the `output_dir` needs a file there. Move the folder away, or "
                "choose another `output_dir`."
            )
    refuse_copy_as_output(output)
    if spec.base and _replaces_its_base(spec, spec.base) and not _is_shipped(spec.base):
        raise BlendFileError(
            f"This blend inherits the `output_dir` of {redact(spec.base.file)}, and would replace that blend's current "
            f"version. Add `output_dir: {redact(output.url)}-{spec.name if spec.file else 'variant'}`, or, if it is "
            f"meant to replace it, `output_dir: {redact(output.url)}`."
        )


def _refuse_non_folder(folder: Folder, key: str) -> None:
    """Refuse whatever keeps a folder from being made: at its path, or at one above."""
    if not folder.is_local:
        return
    for path in map(str, [PurePath(folder.url), *PurePath(folder.url).parents]):
        if is_broken_link(path):
            raise BlendFileError(
                f"{path} is a link that leads nowhere, and the {key} needs a folder there. Make or mount the folder "
                f"that it names, remove the link, or choose another {key}."
            )
        if exists(path) and not is_folder(path):
            raise BlendFileError(
                f"{path} is a file, and the {key} needs a folder there. Move the file away, or choose another {key}."
            )


def placement_warnings(spec: Spec) -> Iterator[str]:
    if (base := spec.base) is None:
        return
    starts_a_store = base.store != spec.store and not spec.blend.store and not _has_published(spec.store)
    if starts_a_store and (not _is_shipped(base) or _has_published(base.store)):
        yield (
            f"This blend starts an empty store, {redact(spec.store)}, and so tokenizes again what {redact(base.file)} "
            f"has in its own. To share that one, add `store: {redact(base.store)}`."
        )
    if _is_shipped(base) and _replaces_its_base(spec, base):
        current = read_current(Folder(base.output_dir))
        if current and current[1].name != spec.name:
            yield (
                f"This blend inherits the `output_dir` {redact(base.output_dir)}, where it replaces the current "
                f"version of {current[1].name}. To keep both, give it an `output_dir` of its own."
            )


def _replaces_its_base(spec: Spec, base: Base) -> bool:
    return base.lends_output_dir and not spec.sweep


def _is_shipped(base: Base) -> bool:
    return base.file.startswith(f"{SHIPPED_BLENDS}/")


def _has_published(store: str) -> bool:
    """It is asked before `check_placement`, which has the better message for a file in the store's place."""
    published = Store(Folder(store)).published
    return (not published.is_local or is_folder(published.url)) and bool(published.files())
