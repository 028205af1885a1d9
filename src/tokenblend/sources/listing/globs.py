"""Expands paths, folders and globs into files, on any fsspec storage."""

import os
import re
import stat
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from tokenblend.errors import DataError, redact
from tokenblend.fs.filesystems import filesystem, info_of, is_local, is_object_store, protocol_of
from tokenblend.fs.listing import remote_files, require_bucket
from tokenblend.fs.local import exists, is_folder, local_stamp, status_of
from tokenblend.sources.files import InputFile, remote_stamp
from tokenblend.sources.hub_client import ONE_THREAD, stoppable_call
from tokenblend.sources.listing.patterns import MAGIC, Glob

_BRACES = re.compile(r"\{([^{}]*,[^{}]*)\}")
_MAX_ALTERNATIVES = 1000
_MAX_VISITS = 1000


def is_glob(path: str) -> bool:
    return bool(MAGIC.search(path)) and not _is_web(path) and not (is_local(path) and exists(path))


def _is_web(path: str) -> bool:
    """Tell whether a URL, or a link of a chained one, is on the web, where `?` begins a query."""
    return any(protocol_of(link) in ("http", "https") for link in path.split("::"))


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


def split_glob(path: str) -> tuple[str, str]:
    """Split a path into its part before any wildcard, and the pattern that follows."""
    if not is_glob(path):
        return path, ""
    parts = path.split("/")
    for count, part in enumerate(parts):
        if MAGIC.search(part) and not (is_local(path) and is_folder("/".join(parts[: count + 1]))):
            break
    return "/".join(parts[:count]) or "/", "/".join(parts[count:])


def covering(path: str) -> Callable[[str], bool]:
    """Make a test of whether `path` would stand for a file at some URL."""
    root, pattern = split_glob(path)
    start, glob = f"{root.removesuffix('/')}/", Glob(pattern)
    return lambda url: url == path or (url.startswith(start) and glob.covers(url[len(start) :]))


def find_files(path: str, options: dict[str, Any]) -> list[InputFile]:
    """List every file that `path` names, matches or holds. Names are relative to its part before any glob.

    What cannot be read keeps its place, with no stamp, so that it can be refused or named: a broken link, a special
    file, or a hidden folder, whose name ends in a slash.
    """
    if protocol_of(path) == "hf":
        return stoppable_call(lambda: _find_files(path, ONE_THREAD | options))
    return _find_files(path, options)


def _find_files(path: str, options: dict[str, Any]) -> list[InputFile]:
    root, pattern = split_glob(path)
    found = _local(root, Glob(pattern)) if is_local(root) else _remote(root, Glob(pattern), options)
    return sorted(found, key=lambda file: file.name)


def _local(root: str, glob: Glob) -> Iterator[InputFile]:
    if is_folder(root):
        names = _walk(root, "", glob, (os.path.realpath(root),), Counter())
    elif status_of(root, follow_links=False) and glob.is_empty:
        root, names = os.path.dirname(root), iter([os.path.basename(root)])
    else:
        return
    for name in names:
        path = os.path.join(root, name)
        if (status := status_of(path)) is None or not stat.S_ISREG(status.st_mode):
            yield InputFile(path, name, 0, "")
            continue
        # Where times are whole seconds, a second write within the same one would leave the stamp as it is.
        if status.st_ctime_ns % 10**9 == 0 and 0 <= (age := time.time() - status.st_ctime) < 2:
            time.sleep(2 - age)
        yield InputFile(path, name, status.st_size, local_stamp(status))


def _walk(root: str, folder: str, glob: Glob, ancestors: tuple[str, ...], visits: Counter[str]) -> Iterator[str]:
    with os.scandir(os.path.join(root, folder) if folder else root) as scanned:
        entries = list(scanned)
    for entry in entries:
        name = f"{folder}/{entry.name}" if folder else entry.name
        if not entry.is_symlink() and not entry.is_dir():
            yield from [name] if glob.covers(name) else []
        elif not glob.enters(name):
            continue
        elif not is_folder(entry.path):
            # Nothing says whether a broken link led to a file or to a folder.
            yield from [name] if glob.covers(name) or not exists(entry.path) else []
        elif entry.name.startswith(".") and not glob.asks_for_hidden(entry.name):
            yield f"{name}/"
        elif (real := os.path.realpath(entry)) not in ancestors:
            visits[real] += 1
            if visits[real] > _MAX_VISITS:
                raise DataError(f"Links below {root} lead to {real} in over {_MAX_VISITS:,} ways. Narrow the path.")
            yield from _walk(root, name, glob, (*ancestors, real), visits)


def _remote(root: str, glob: Glob, options: dict[str, Any]) -> Iterator[InputFile]:
    fs, inner = filesystem(root, options)
    try:
        info = info_of(root, options)
    except FileNotFoundError:
        require_bucket(fs, root, inner)
        return
    # Hadoop and ADLS mark a folder with an empty object of its name.
    is_file = info["type"] == "file" and not (info["size"] == 0 and is_object_store(root))
    found = [] if is_file else remote_files(fs, root, inner.rstrip("/"), glob.levels, glob.is_deep)
    base = root.removesuffix("/")
    listed = {f"{base}/{name}": (name, one) for one in found if (name := one["name"][len(inner) :].lstrip("/"))}
    if info["type"] == "file" and not listed:
        listed = {root: (redact(root).partition("?")[0].rpartition("/")[2], info)}
    folders = {name.rpartition("/")[0] for name, _ in listed.values()}
    for url, (name, about) in listed.items():
        if name.endswith("/") or not glob.covers(name) or (name in folders and not about["size"]):
            continue
        if about["size"] is None:
            raise DataError(f"{redact(url)} does not state its size, so it cannot be read in ranges. Download it.")
        # With no stamp to trust, the file is read again on every run.
        yield InputFile(url, name, about["size"], remote_stamp(about) or uuid.uuid4().hex, options)
