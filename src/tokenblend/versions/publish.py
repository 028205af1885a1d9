"""Switching an output folder to a version, one run at a time."""

import contextlib
import itertools
import logging
import os
from collections.abc import Callable, Iterator

from tokenblend.errors import explain, redact
from tokenblend.fs.folder import Folder
from tokenblend.run.context import Context
from tokenblend.store.layout import CURRENT, MANIFEST, STAGES, TOP_LEVEL, version_in, version_name
from tokenblend.store.manifest import Manifest, open_version, read_current
from tokenblend.store.records import read_record
from tokenblend.store.switches import turn_to_publish
from tokenblend.versions.changes import Version, compare
from tokenblend.versions.warnings import moved_validation

_log = logging.getLogger(__name__)


def publish(context: Context, manifest: Manifest, register: Callable[[], None]) -> tuple[bool, list[str], list[str]]:
    """Make the version current. Tells whether that is news, and gives the warnings and the changes from the last."""
    output, keep = Folder(context.spec.blend.output_dir), context.spec.file
    context.store.memo_use.versions.add(manifest.version)
    with turn_to_publish(output, context.raise_if_stopped):
        pointer = output.pointer(CURRENT)
        current = _current_version(output, pointer)
        warnings = [] if current else _keep_top_level(output, keep)
        must_switch = pointer != version_name(manifest.version)
        if must_switch:
            register()  # again: `gc` takes the registration's time for when the version became current
            context.raise_if_stopped()
        switches = context.switches.begin(output, current, manifest.version)
        replaced = [_manifest_of(output, switch.replaced) for switch in switches]
        if must_switch:
            _make_way(output, CURRENT, "")
            output.point(CURRENT, version_name(manifest.version))
        if switches:
            context.switches.made[output] = manifest
        with _after_switch(output, manifest):
            _copy_top_level(output, output / version_name(manifest.version), keep, is_repair=not switches)
            _point_to_stages(output, list(filter(None, replaced)), manifest)
            before = replaced[-1] if replaced else None
            if before:
                warnings += moved_validation(_first_stage(output, before), _first_stage(output, manifest))
    if switches:
        context.switches.finished[output] = switches
    return bool(switches), warnings, _changes(output, before, manifest) if before else []


def _current_version(output: Folder, pointer: str | None) -> str | None:
    if pointer == CURRENT:  # a folder, as a copy that followed the link leaves
        found = read_current(output)
        return found[1].version if found else None
    return version_in(pointer) if pointer and _is_version_pointer(pointer, "") else None


@contextlib.contextmanager
def _after_switch(output: Folder, manifest: Manifest) -> Iterator[None]:
    """Have an error say how far publishing got. It keeps its kind, so that a transient one is still retried."""
    try:
        yield
    except Exception as error:
        explained = explain(error)
        explained.args = (
            f"Version {manifest.version} is current in {redact(output.url)}, but the files beside `current` may still "
            f"be those of the version before, until the blend is run again. {explained}",
        )
        raise explained from None


def _manifest_of(output: Folder, version: str | None) -> Manifest | None:
    return read_record(output / version_name(version), MANIFEST, Manifest) if version else None


def _changes(output: Folder, before: Manifest, now: Manifest) -> list[str]:
    try:
        old, new = (Version(*open_version(output.path(version_name(one.version)))) for one in (before, now))
        return compare(old, new).changes
    except Exception as error:  # the version is published, and nothing about the one before may say otherwise
        return [f"It cannot be compared with version {before.version}: {explain(error)}"]


def _first_stage(output: Folder, manifest: Manifest) -> Manifest:
    """Give a manifest that has the version's validation, which is the same in all its stages."""
    return _manifest_of(output, manifest.stages[0].version if manifest.stages else None) or manifest


def _is_version_pointer(target: str | None, way_up: str) -> bool:
    version = version_in(target or "")
    return version is not None and target == way_up + version_name(version)


def _make_way(folder: Folder, name: str, way_up: str) -> None:
    """Set aside what has a pointer's name, unless it is one of ours. It may be the user's, and the only copy."""
    target = folder.pointer(name)
    if target is not None and not _is_version_pointer(target, way_up):
        _log.warning(
            "%s was not a link that tokenblend made. It is kept as %s: delete that if you do not need it.",
            redact(folder.path(name)),
            redact(folder.set_aside(name)),
        )


def _point_to_stages(output: Folder, replaced: list[Manifest], now: Manifest) -> None:
    pointers, way_up = output / STAGES, "../"
    for name in {stage.name for before in replaced for stage in before.stages} - {stage.name for stage in now.stages}:
        _make_way(pointers, name, way_up)
        pointers.delete(name)
    for stage in now.stages:
        if pointers.pointer(stage.name) != (target := way_up + version_name(stage.version)):
            _make_way(pointers, stage.name, way_up)
            pointers.point(stage.name, target)


def _top_level_names(output: Folder, keep: str | None) -> Iterator[str]:
    """List the files to write at the top. `keep` is the user's blend file, which may be output_dir/config.yaml."""
    for name in TOP_LEVEL:
        with contextlib.suppress(OSError):
            if keep and os.path.samefile(keep, output.path(name)):
                continue
        yield name


def _keep_top_level(output: Folder, keep: str | None) -> list[str]:
    """Keep a copy of files that have our names: before a folder's first version, they are someone else's."""
    names, warnings = list(_top_level_names(output, keep)), []
    for name, data in zip(names, output.each(output.read_if_there, names), strict=True):
        if data is not None:
            kept = f"{name}.before-tokenblend"
            places = itertools.chain([kept], (f"{kept}-{number}" for number in itertools.count(2)))
            place = next(place for place in places if output.read_if_there(place) in (None, data))
            output.write(place, data)
            warnings.append(f"The output folder had a {name} already. It is kept as {place}.")
    return warnings


def _copy_top_level(output: Folder, version: Folder, keep: str | None, is_repair: bool) -> None:
    def copy(name: str) -> None:
        data, there = output.each(lambda folder: folder.read_if_there(name), [version, output])
        if data is None and there is not None:
            output.delete(name)
        elif data is not None and data != there:
            output.write(name, data)
            if is_repair and there is not None:
                _log.warning("%s differed from the current version's, and is written again.", redact(output.path(name)))

    names = list(_top_level_names(output, keep))
    output.each(copy, [name for name in names if name != MANIFEST])
    if MANIFEST in names:
        copy(MANIFEST)
