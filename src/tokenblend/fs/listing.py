"""Lists the files below a folder.

A listing is complete, or raises. `os.walk`, `fs.walk` and most `fs.find` skip what they cannot read.
"""

import contextlib
import os
import posixpath
import stat
from collections.abc import Iterator
from typing import Any

from tokenblend.errors import DataError, TransientError, redact
from tokenblend.fs.filesystems import is_object_store, protocol_of, request_to
from tokenblend.fs.local import is_broken_link, is_folder, status_of


class MissingFolder(DataError):
    """The bucket or the linked disk that should hold a folder is not there, so its content is unknown."""


def local_files(folder: str) -> Iterator[tuple[str, os.stat_result]]:
    """Yield each file's path and status. A folder that does not exist has none; links to folders are not followed."""
    try:
        with os.scandir(folder) as entries:
            paths = [entry.path for entry in entries]
    except (FileNotFoundError, NotADirectoryError):
        if is_broken_link(folder):
            raise MissingFolder(f"{folder} is a broken link. Mount the disk that it leads to, or remove it.") from None
        return
    for path in paths:
        if (status := status_of(path, follow_links=False)) is None:  # deleted meanwhile
            continue
        if stat.S_ISDIR(status.st_mode):
            yield from local_files(path)
        elif not (stat.S_ISLNK(status.st_mode) and is_folder(path)):
            yield path, status


def remote_files(fs: Any, url: str, folder: str, depth: int | None = None) -> Iterator[dict[str, Any]]:
    """Yield fsspec's `info` of each file, down to `depth` levels. `folder` is the path of `url` within `fs`."""
    if depth is None and is_object_store(url):
        yield from _objects(fs, url, folder)
        return
    for item in request_to(url, lambda: _children(fs, folder)):
        if item["type"] != "directory":
            yield item
        elif depth != 1 and (inner := item["name"].rstrip("/")) != folder:
            yield from remote_files(fs, url, inner, depth and depth - 1)


def _objects(fs: Any, url: str, prefix: str) -> list[dict[str, Any]]:
    """List a prefix with `find`, which on object stores is one flat listing and not a walk."""
    try:
        found = request_to(url, lambda: fs.find(prefix, detail=True))
        if not found and protocol_of(url) not in ("s3", "s3a"):  # s3fs raises for a missing bucket; others may not
            request_to(url, lambda: fs.info(prefix.partition("/")[0]))
    except FileNotFoundError:
        raise MissingFolder(f"Cannot list {redact(url)}: its bucket does not exist. Check the URL.") from None
    return list(found.values()) if isinstance(found, dict) else []  # adlfs gives a list for a blob of that name


def require_bucket(fs: Any, url: str, path: str) -> None:
    """For a path at which nothing was found. Whoever may read objects is not always allowed to ask about the bucket."""
    if is_object_store(url):
        try:
            with contextlib.suppress(DataError):
                request_to(url, lambda: fs.info(path.partition("/")[0]))
        except FileNotFoundError:
            raise MissingFolder(f"Cannot list {redact(url)}: its bucket does not exist. Check the URL.") from None


def _children(fs: Any, folder: str) -> list[dict[str, Any]]:
    """List one folder. Some file systems say "not found" for any failure, so the parent has to agree."""
    try:
        return fs.ls(folder, detail=True)
    except (FileNotFoundError, NotADirectoryError):
        try:
            siblings = fs.ls(posixpath.dirname(folder), detail=True)
        except (FileNotFoundError, NotADirectoryError):
            return []
        if any(one["type"] == "directory" and one["name"].rstrip("/") == folder for one in siblings):
            raise TransientError(f"Cannot list {redact(folder)}, though it exists. Try again later.") from None
        return []
