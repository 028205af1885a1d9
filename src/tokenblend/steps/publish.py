"""Switching an output folder to a version, one run at a time."""

import contextlib
import itertools
import logging
import os
import random
from collections.abc import Callable, Iterator

from tokenblend.errors import explain, redact
from tokenblend.fs.folder import Folder
from tokenblend.fs.leases import lease, live_leases
from tokenblend.steps.changes import Version, compare
from tokenblend.steps.context import Context
from tokenblend.steps.warnings import moved_validation, shrunken_inputs
from tokenblend.store.layout import CURRENT, MANIFEST, STAGES, TOP_LEVEL, version_name
from tokenblend.store.manifest import Manifest, StageRecord, open_version, read_current
from tokenblend.store.records import read_record

_log = logging.getLogger(__name__)


def publish(context: Context, manifest: Manifest, register: Callable[[], None]) -> tuple[bool, list[str], list[str]]:
    """Make the version current. Tells whether another was, and gives the warnings and the changes between the two."""
    output, keep = Folder(context.spec.blend.output_dir), context.spec.file
    with _turn_to_publish(context, output):
        before = read_current(output)
        both = [_first_stage(output, one) for one in (before[1], manifest)] if before else []
        warnings = [*shrunken_inputs(*both), *moved_validation(*both)] if both else []
        warnings += [] if output.pointer(CURRENT) else _set_aside(output, keep)
        changed = not before or before[1].version != manifest.version
        if changed or output.pointer(CURRENT) == CURRENT:  # or a copy that followed the link left a folder there
            register()  # again: `gc` takes the registration's time for when the version became current
            context.raise_if_stopped()
            output.point(CURRENT, version_name(manifest.version))
        _copy_top_level(output, output / version_name(manifest.version), keep, is_repair=not changed)
        _point_to_stages(output, before[1].stages if before else [], manifest.stages)
    return changed, warnings, _changes(before, output, manifest) if before and changed else []


def _changes(before: tuple[Folder, Manifest], output: Folder, manifest: Manifest) -> list[str]:
    try:
        return compare(Version(*before), Version(*open_version(output.path(version_name(manifest.version))))).changes
    except Exception as error:  # the version is published, and nothing about the one before may say otherwise
        return [f"It cannot be compared with version {before[1].version}: {explain(error)}"]


def _first_stage(output: Folder, manifest: Manifest) -> Manifest:
    """Give a manifest that has the version's validation, which is the same in all its stages."""
    stages = (read_record(output / version_name(stage.version), MANIFEST, Manifest) for stage in manifest.stages)
    return next(stages, None) or manifest


def _point_to_stages(output: Folder, before: list[StageRecord], now: list[StageRecord]) -> None:
    pointers = output / STAGES
    for name in {stage.name for stage in before} - {stage.name for stage in now}:
        pointers.remove_pointer(name)
    for stage in now:
        if pointers.pointer(stage.name) != (target := f"../{version_name(stage.version)}"):
            pointers.point(stage.name, target)


@contextlib.contextmanager
def _turn_to_publish(context: Context, output: Folder) -> Iterator[None]:
    """Wait to be the lease's only holder. Each run writes its own before it looks, so two never both go on."""
    for attempt in itertools.count():
        context.raise_if_stopped()
        with lease(output / ".locks", "publish") as mine:
            if live_leases(output / ".locks", "publish") == [mine]:
                yield
                return
        if not attempt:
            _log.warning("Waiting for another run to finish publishing to %s.", redact(output.url))
        context.stopped.wait(random.uniform(0.05, 0.5))


def _top_level_names(output: Folder, keep: str | None) -> Iterator[str]:
    """List the files to write at the top. `keep` is the user's blend file, which may be output_dir/config.yaml."""
    for name in TOP_LEVEL:
        with contextlib.suppress(OSError):
            if keep and os.path.samefile(keep, output.path(name)):
                continue
        yield name


def _set_aside(output: Folder, keep: str | None) -> list[str]:
    """Keep a copy of files that have our names: before a folder's first version, they are someone else's."""
    names = list(_top_level_names(output, keep))
    contents = zip(names, output.each(output.read_if_there, names), strict=True)
    found = {name: data for name, data in contents if data is not None}
    for name, data in found.items():
        output.write(f"{name}.before-tokenblend", data)
    return [f"The output folder had a {name} already. It is kept as {name}.before-tokenblend." for name in found]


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
