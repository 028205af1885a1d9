"""Expands paths, folders and globs into files, on any fsspec storage."""

import fnmatch
import itertools
import os
import re
import stat
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tokenblend.errors import DataError, redact
from tokenblend.fs.filesystems import filesystem, info_of, is_local, is_object_store, protocol_of
from tokenblend.fs.listing import Level, remote_files, require_bucket
from tokenblend.fs.local import exists, is_folder, local_stamp, status_of
from tokenblend.sources.files import InputFile, remote_stamp
from tokenblend.sources.hub_client import ONE_THREAD, stoppable_call

MAGIC = re.compile(r"[*?\[]")
_ANY_FOLDERS = "**"
Progress = frozenset[int]
"""For each way to match the start of a name: how many of the pattern's parts that has used."""
_BRACES = re.compile(r"\{([^{}]*,[^{}]*)\}")
_MAX_ALTERNATIVES = 1000
_MAX_VISITS = 1000


class Glob:
    """A pattern stands for the files that it matches, and for all files in the folders that it matches.

    The empty pattern matches the folder in which it starts. No match takes longer than its length times the name's.
    """

    def __init__(self, pattern: str) -> None:
        parts = re.sub(r"\*{2,}", "**", pattern).split("/")
        # `**.json` is short for `**/*.json`, and a last `**` for `**/*`.
        parts = [spelled for part in filter(None, parts) for spelled in _with_whole_stars(part, pattern)]
        self._parts = [*parts, "*"] if parts[-1:] == [_ANY_FOLDERS] else parts
        self._tests = [re.compile(fnmatch.translate(part)).match for part in self._parts]
        self._folders = {"": self._closed([0])}

    @property
    def is_empty(self) -> bool:
        return not self._parts

    @property
    def is_deep(self) -> bool:
        """Whether it may want most of what lies below the names that start as its last level does."""
        return self.is_empty or _ANY_FOLDERS in self._parts or self._parts[-1].endswith("*")

    @property
    def chooses_extension(self) -> bool:
        return bool(self._parts and re.search(r"\.\w+$", self._parts[-1]))

    @property
    def levels(self) -> list[Level]:
        """Describe the parts before the first `**`, so that a listing can leave out what they rule out."""
        parts = self._parts[:-1] if self._parts[-1:] == ["*"] else self._parts  # a last `*` rules out nothing
        fixed = itertools.takewhile(lambda part: part != _ANY_FOLDERS, parts)
        return [Level(test, MAGIC.split(part)[0]) for part, test in zip(fixed, self._tests, strict=False)]

    def covers(self, name: str) -> bool:
        """Tell whether the pattern matches `name` or one of its folders."""
        folder, _, last = name.rpartition("/")
        return len(self._parts) in self._after(self._within(folder), last)

    def matches(self, name: str) -> bool:
        """Tell whether the pattern matches `name` itself."""
        folder, _, last = name.rpartition("/")
        return len(self._parts) - 1 in self._within(folder) and bool(self._tests[-1](last))

    def enters(self, folder: str) -> bool:
        """Tell whether the pattern could cover a file in a folder of this name."""
        return bool(self._within(folder))

    def asks_for_hidden(self, part: str) -> bool:
        """As in a shell, a name that starts with a dot is only for a part of the pattern that does so too."""
        return any(own.startswith(".") and test(part) for own, test in zip(self._parts, self._tests, strict=True))

    def singles_out(self, name: str) -> bool:
        """Tell whether the pattern matches `name` by more than wildcards, as `*.md` does and `*` does not."""
        return self.matches(name) and bool(re.search(r"\w", self._parts[-1]))

    def _within(self, folder: str) -> Progress:
        if folder not in self._folders:
            progress = self._folders[""]
            for part in folder.split("/"):
                progress = self._after(progress, part)
            self._folders[folder] = progress
        return self._folders[folder]

    def _after(self, progress: Progress, part: str) -> Progress:
        stay = [used for used in progress if used == len(self._parts) or self._parts[used] == _ANY_FOLDERS]
        return self._closed([*stay, *(used + 1 for used in progress.difference(stay) if self._tests[used](part))])

    def _closed(self, counts: Iterable[int]) -> Progress:
        """Add the ways in which a `**` stands for no folder."""
        found = set()
        for used in counts:
            while used not in found:
                found.add(used)
                if self._parts[used : used + 1] == [_ANY_FOLDERS]:
                    used += 1
        return frozenset(found)


def _with_whole_stars(part: str, pattern: str) -> list[str]:
    if _ANY_FOLDERS in part[1:]:
        raise DataError(f"In {redact(pattern)}, `**` stands inside a name. Use `*` there, or `/**/` for any folders.")
    return [_ANY_FOLDERS, part[1:]] if part.startswith(_ANY_FOLDERS) and part != _ANY_FOLDERS else [part]


def is_glob(path: str) -> bool:
    return bool(MAGIC.search(path)) and not _is_web(path) and not (is_local(path) and exists(path))


def _is_web(path: str) -> bool:
    """Tell whether a URL, or a link of a chained one, is on the web, where `?` begins a query."""
    return any(protocol_of(link) in ("http", "https") for link in path.split("::"))


def expand_braces(path: str) -> list[str]:
    paths = [path]
    while any(map(_BRACES.search, paths)) and not (is_local(path) and exists(path)):
        expanded = []
        for braced in paths:
            if match := _BRACES.search(braced):
                expanded += [braced[: match.start()] + choice + braced[match.end() :] for choice in match[1].split(",")]
            else:
                expanded.append(braced)
        paths = expanded
        if len(paths) > _MAX_ALTERNATIVES:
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
        status = status_of(path)
        if status is None or not stat.S_ISREG(status.st_mode):
            yield InputFile(path, name, 0, "")
            continue
        # Where times are whole seconds, a second write within the same one would leave the stamp as it is.
        age = time.time() - status.st_ctime
        if status.st_ctime_ns % 10**9 == 0 and 0 <= age < 2:
            time.sleep(2 - age)
        yield InputFile(path, name, status.st_size, local_stamp(status))


def _walk(root: str, folder: str, glob: Glob, ancestors: tuple[str, ...], visits: Counter[str]) -> Iterator[str]:
    with os.scandir(os.path.join(root, folder) if folder else root) as scanned:
        entries = list(scanned)
    for entry in entries:
        name = f"{folder}/{entry.name}" if folder else entry.name
        if not entry.is_symlink() and not entry.is_dir():
            if glob.covers(name):
                yield name
        elif not glob.enters(name):
            continue
        elif not is_folder(entry.path):
            # Nothing says whether a broken link led to a file or to a folder.
            if glob.covers(name) or not exists(entry.path):
                yield name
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
    named = ((about["name"][len(inner) :].lstrip("/"), about) for about in found)
    listed = {f"{base}/{name}": (name, about) for name, about in named if name}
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
