"""Expands paths, folders and globs into files, on any fsspec storage."""

import itertools
import os
import re
import stat
import time
import uuid
from collections.abc import Iterator
from typing import Any

from tokenblend.errors import DataError, redact
from tokenblend.fs.filesystems import filesystem, info_of, is_local, is_object_store, protocol_of
from tokenblend.fs.listing import Level, remote_files, require_bucket
from tokenblend.fs.local import exists, is_broken_link, is_folder, status_of
from tokenblend.sources.files import InputFile, local_stamp, remote_stamp
from tokenblend.sources.hub_client import ONE_THREAD, stoppable_call

_MAGIC = re.compile(r"[*?\[]")
_BRACES = re.compile(r"\{([^{}]*,[^{}]*)\}")
_MAX_ALTERNATIVES = 1000


def is_glob(path: str) -> bool:
    return bool(_MAGIC.search(path)) and not _is_web(path) and not (is_local(path) and exists(path))


def _is_web(path: str) -> bool:
    return protocol_of(path) in ("http", "https")


def expand_braces(path: str) -> list[str]:
    paths = [path]
    while any(map(_BRACES.search, paths)) and not (is_local(path) and exists(path)):
        expanded = []
        for one in paths:
            match = _BRACES.search(one)
            expanded += [one[: match.start()] + c + one[match.end() :] for c in match[1].split(",")] if match else [one]
        if len(paths := expanded) > _MAX_ALTERNATIVES:
            raise DataError(f"The braces in {redact(path)} make over {_MAX_ALTERNATIVES} paths. Use * instead.")
    return paths


def glob_regex(pattern: str) -> re.Pattern[str]:
    from fsspec.utils import glob_translate

    return re.compile(glob_translate(_with_whole_stars(pattern)))


def _with_whole_stars(pattern: str) -> str:
    """Rewrite `**.json` as `**/*.json`."""
    return re.sub(r"\*\*(?=[^/])", "**/*", pattern)


def find_files(path: str, options: dict[str, Any]) -> list[InputFile]:
    """List every file that `path` names, matches or holds. Names are relative to its part before any glob."""
    if protocol_of(path) == "hf":
        return stoppable_call(lambda: _find_files(path, ONE_THREAD | options))
    return _find_files(path, options)


def _find_files(path: str, options: dict[str, Any]) -> list[InputFile]:
    root, pattern = _split(path) if is_glob(path) else (path, "")
    depth = None if "**" in pattern or not pattern else pattern.count("/") + 1
    files = _local(root, depth) if is_local(root) else _remote(root, pattern, options)
    matches = glob_regex(pattern).match if pattern else bool
    found = (file for file in files if matches(file.name) or _may_hide_matches(file, pattern))
    return sorted(found, key=lambda file: file.name)


def _may_hide_matches(file: InputFile, pattern: str) -> bool:
    """Tell whether `file` is a broken link in the place of a folder that the pattern would enter."""
    if file.stamp or "." in os.path.basename(file.name) or not is_broken_link(file.url):
        return False
    parts = _with_whole_stars(pattern).split("/")
    return any(glob_regex("/".join(parts[:count])).match(file.name) for count in range(1, len(parts)))


def _split(path: str) -> tuple[str, str]:
    parts = path.split("/")
    for count, part in enumerate(parts):
        if _MAGIC.search(part) and not (is_local(path) and is_folder("/".join(parts[: count + 1]))):
            break
    return "/".join(parts[:count]) or "/", "/".join(parts[count:])


def _local(root: str, depth: int | None) -> Iterator[InputFile]:
    if is_folder(root):
        paths = _walk(root, depth, (os.path.realpath(root),))
    elif status_of(root, follow_links=False):
        root, paths = os.path.dirname(root), iter([root])
    else:
        return
    for path in paths:
        if (status := status_of(path)) is None or not stat.S_ISREG(status.st_mode):
            # A broken link keeps its place, so that the listing can name it unless it is a stray.
            yield InputFile(path, path[len(root) :].lstrip("/"), 0, "")
            continue
        # Where times are whole seconds, a second write within the same one would leave the stamp as it is.
        if status.st_ctime_ns % 10**9 == 0 and 0 <= (age := time.time() - status.st_ctime) < 2:
            time.sleep(2 - age)
        yield InputFile(path, path[len(root) :].lstrip("/"), status.st_size, local_stamp(status))


def _walk(folder: str, depth: int | None, ancestors: tuple[str, ...]) -> Iterator[str]:
    with os.scandir(folder) as entries:
        for entry in entries:
            if not entry.is_dir():
                yield entry.path
            elif depth != 1 and not entry.name.startswith(".") and (real := os.path.realpath(entry)) not in ancestors:
                yield from _walk(entry.path, depth and depth - 1, (*ancestors, real))


def _levels(pattern: str) -> list[Level]:
    """Describe the parts of a pattern before its first `**`, so that a listing can leave out what they rule out."""
    parts = itertools.takewhile(lambda part: "**" not in part, filter(None, _with_whole_stars(pattern).split("/")))
    return [Level(glob_regex(part).match, _MAGIC.split(part)[0]) for part in parts]


def _remote(root: str, pattern: str, options: dict[str, Any]) -> Iterator[InputFile]:
    fs, inner = filesystem(root, options)
    try:
        info = info_of(root, options)
    except FileNotFoundError:
        require_bucket(fs, root, inner)
        return
    # Hadoop and ADLS mark a folder with an empty object of its name.
    is_file = info["type"] == "file" and not (info["size"] == 0 and is_object_store(root))
    found = (
        [] if is_file else remote_files(fs, root, inner.rstrip("/"), _levels(pattern), "**" in pattern or not pattern)
    )
    base = root.removesuffix("/")
    listed = {f"{base}/{name}": (name, one) for one in found if (name := one["name"][len(inner) :].lstrip("/"))}
    if info["type"] == "file" and not listed:
        listed = {root: (root.partition("?")[0].rpartition("/")[2], info)}
    for url, (name, about) in listed.items():
        if about["size"] is None:
            raise DataError(f"{redact(url)} does not state its size, so it cannot be read in ranges. Download it.")
        if not name.endswith("/"):
            # With no stamp to trust, the file is read again on every run.
            yield InputFile(url, name, about["size"], remote_stamp(about) or uuid.uuid4().hex, options)
