"""Paths, folders and globs to files, on any fsspec storage."""

import os
import re
import time
import uuid
from collections.abc import Iterator
from typing import Any

from tokenblend.errors import DataError, redact
from tokenblend.sources.files import InputFile, local_stamp, remote_stamp
from tokenblend.storage.filesystems import filesystem, is_local, with_retries

_MAGIC = re.compile(r"[*?\[]")
_BRACES = re.compile(r"\{([^{}]*,[^{}]*)\}")
_MAX_ALTERNATIVES = 1000


def is_glob(path: str) -> bool:
    return bool(_MAGIC.search(path)) and not path.startswith("http") and not (is_local(path) and os.path.exists(path))


def expand_braces(path: str) -> list[str]:
    paths = [path]
    while any(map(_BRACES.search, paths)) and not (is_local(path) and os.path.exists(path)):
        expanded = []
        for one in paths:
            match = _BRACES.search(one)
            expanded += [one[: match.start()] + c + one[match.end() :] for c in match[1].split(",")] if match else [one]
        if len(paths := expanded) > _MAX_ALTERNATIVES:
            raise DataError(f"The braces in {redact(path)} make over {_MAX_ALTERNATIVES} paths. Use * instead.")
    return paths


def glob_regex(pattern: str) -> re.Pattern[str]:
    from fsspec.utils import glob_translate

    return re.compile(glob_translate(re.sub(r"\*\*(?=[^/])", "**/*", pattern)))


def find_files(path: str, options: dict[str, Any]) -> list[InputFile]:
    """Every file that `path` names, matches or holds. Names are relative to its part before any glob."""
    root, pattern = _split(path) if is_glob(path) else (path, "")
    depth = None if "**" in pattern or not pattern else pattern.count("/") + 1
    files = _local(root, depth) if is_local(root) else _remote(root, depth, options)
    matches = glob_regex(pattern).match if pattern else bool
    return sorted((file for file in files if matches(file.name)), key=lambda file: file.name)


def _split(path: str) -> tuple[str, str]:
    parts = path.split("/")
    for count, part in enumerate(parts):
        if _MAGIC.search(part) and not (is_local(path) and os.path.isdir("/".join(parts[: count + 1]))):
            break
    return "/".join(parts[:count]) or "/", "/".join(parts[count:])


def _local(root: str, depth: int | None) -> Iterator[InputFile]:
    if os.path.isdir(root):
        paths = _walk(root, depth, (os.path.realpath(root),))
    elif os.path.lexists(root):
        root, paths = os.path.dirname(root), iter([root])
    else:
        return
    for path in paths:
        if not os.path.isfile(path):
            # A broken link keeps its place, so that the listing can name it unless it is a stray.
            yield InputFile(path, path[len(root) :].lstrip("/"), 0, "")
            continue
        status = os.stat(path)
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


def _remote(root: str, depth: int | None, options: dict[str, Any]) -> Iterator[InputFile]:
    fs, inner = filesystem(root, options)
    try:
        info = with_retries(lambda: fs.info(inner))
        found = {} if info["type"] == "file" else with_retries(lambda: fs.find(inner, maxdepth=depth, detail=True))
    except FileNotFoundError:
        return
    except PermissionError as error:
        raise DataError(
            redact(f"No access to {root}: {error}. Check the credentials; for a public bucket add ")
            + "`storage_options: {anon: true}`."
        ) from None
    listed = {f"{root}/{name}": (name, found[path]) for path in found if (name := path[len(inner) :].lstrip("/"))}
    if info["type"] == "file":
        listed = {root: (root.partition("?")[0].rpartition("/")[2], info)}
    for url, (name, about) in listed.items():
        if about["size"] is None:
            raise DataError(f"{redact(url)} does not state its size, so it cannot be read in ranges. Download it.")
        if not name.endswith("/"):
            # With no stamp to trust, the file is read again on every run.
            yield InputFile(url, name, about["size"], remote_stamp(about) or uuid.uuid4().hex, options)
