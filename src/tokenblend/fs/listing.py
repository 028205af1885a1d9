"""Lists the files below a folder.

A listing is complete, or raises. `os.walk`, `fs.walk` and most `fs.find` skip what they cannot read.
"""

import contextlib
import os
import posixpath
import stat
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from tokenblend.errors import DataError, TransientError, redact
from tokenblend.fs.filesystems import is_object_store, is_s3, request_to
from tokenblend.fs.local import is_broken_link, is_folder, status_of
from tokenblend.fs.overlap import at_once, each

_FOLDERS_AT_ONCE = 8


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
        status = status_of(path, follow_links=False)
        if status is None:  # deleted meanwhile
            continue
        if stat.S_ISDIR(status.st_mode):
            yield from local_files(path)
        elif not (stat.S_ISLNK(status.st_mode) and is_folder(path)):
            yield path, status


class Level(NamedTuple):
    """The names that are wanted at one depth below a folder."""

    matches: Callable[[str], object]
    stem: str = ""
    """What all of them start with."""


def remote_files(
    fs: Any, url: str, folder: str, levels: Sequence[Level] = (), is_deep: bool = True
) -> Iterator[dict[str, Any]]:
    """Yield fsspec's `info` of each file. `folder` is the path of `url` within `fs`.

    Only folders that `levels` allow are entered, and all below those. Files that they do not allow may be yielded too.
    `is_deep` says that most of what lies below the last level is wanted, so that one flat listing is the quickest.
    """
    level = levels[0] if levels else Level(bool)
    if is_object_store(url) and (not levels or (is_deep and len(levels) == 1 and level.stem and is_s3(url))):
        yield from _objects(fs, url, folder, level.stem)
        return
    if level.stem and is_s3(url):
        items = _s3_children(fs, url, folder, level.stem)
    else:
        items = request_to(url, lambda: _children(fs, folder))
    yield from (item for item in items if item["type"] != "directory")
    inner = {item["name"].rstrip("/") for item in items if item["type"] == "directory"} - {folder}
    entered = sorted(name for name in inner if level.matches(name.rpartition("/")[2]))
    count = at_once(url, most=_FOLDERS_AT_ONCE) if levels else 1
    for found in each(lambda name: list(remote_files(fs, url, name, levels[1:], is_deep)), entered, count):
        yield from found


def _objects(fs: Any, url: str, prefix: str, stem: str) -> list[dict[str, Any]]:
    """List a prefix with `find`, which on object stores is one flat listing and not a walk."""
    bucket, _, key = prefix.partition("/")
    try:
        if is_s3(url):  # given a `prefix`, s3fs spends no more requests on an empty folder
            start = f"{key}/{stem}" if key else stem
            return list(request_to(url, lambda: fs.find(bucket, prefix=start, detail=True)).values())
        found = request_to(url, lambda: fs.find(prefix, detail=True))
        if not found:  # s3fs raises for a missing bucket; others may not
            request_to(url, lambda: fs.info(bucket))
    except FileNotFoundError:
        raise _missing_bucket(url) from None
    return list(found.values()) if isinstance(found, dict) else []  # adlfs gives a list for a blob of that name


def _missing_bucket(url: str) -> MissingFolder:
    return MissingFolder(f"Cannot list {redact(url)}: its bucket does not exist. Check the URL.")


def require_bucket(fs: Any, url: str, path: str) -> None:
    """For a path at which nothing was found. Whoever may read objects is not always allowed to ask about the bucket."""
    if is_object_store(url):
        try:
            with contextlib.suppress(DataError):
                request_to(url, lambda: fs.info(path.partition("/")[0]))
        except FileNotFoundError:
            raise _missing_bucket(url) from None


def _s3_children(fs: Any, url: str, folder: str, stem: str) -> list[dict[str, Any]]:
    """List those of a folder's files and folders whose names start with `stem`."""
    bucket, _, key = folder.partition("/")
    asked = {"Bucket": bucket, "Prefix": f"{key}/{stem}" if key else stem, "Delimiter": "/"}
    items = []
    while True:
        page = request_to(url, lambda: fs.call_s3("list_objects_v2", **fs.req_kw, **asked))
        items += [
            {"name": f"{bucket}/{item['Prefix']}", "type": "directory"} for item in page.get("CommonPrefixes", [])
        ]
        for item in page.get("Contents", []):
            items.append({**item, "name": f"{bucket}/{item['Key']}", "type": "file", "size": item["Size"]})
        if not page["IsTruncated"]:
            return items
        asked["ContinuationToken"] = page["NextContinuationToken"]


def _children(fs: Any, folder: str) -> list[dict[str, Any]]:
    """List one folder. Some file systems say "not found" for any failure, so the parent has to agree."""
    try:
        return fs.ls(folder, detail=True)
    except (FileNotFoundError, NotADirectoryError):
        try:
            siblings = fs.ls(posixpath.dirname(folder), detail=True)
        except (FileNotFoundError, NotADirectoryError):
            return []
        if any(item["type"] == "directory" and item["name"].rstrip("/") == folder for item in siblings):
            raise TransientError(f"Cannot list {redact(folder)}, though it exists. Try again later.") from None
        return []
