"""Asks a local disk how much room it has. Other storage has no limit."""

import os
import shutil

from tokenblend.errors import DataError
from tokenblend.fs.folder import Folder
from tokenblend.wording import short_bytes

_OFF_SWITCH = "TOKENBLEND_IGNORE_FREE_SPACE"


def _nearest_existing(path: str) -> str:
    while not os.path.exists(path):
        parent = os.path.dirname(path) or "."
        if parent == path:
            break
        path = parent
    return path


def free_bytes(folder: Folder) -> int | None:
    """Count the bytes that can be written to a folder, which need not exist. None means that no limit is known."""
    if not folder.is_local or os.environ.get(_OFF_SWITCH, "") not in ("", "0"):
        return None
    try:
        usage = shutil.disk_usage(_nearest_existing(folder.url or "/"))
    except OSError:  # some FUSE mounts cannot say, and others report a size of 0
        return None
    return usage.free if usage.total else None


def on_one_disk(first: Folder, other: Folder) -> bool:
    if not (first.is_local and other.is_local):
        return False
    return os.stat(_nearest_existing(first.url)).st_dev == os.stat(_nearest_existing(other.url)).st_dev


def held_bytes(folder: Folder, prefix: str = "") -> int:
    """Count what is there already, unfinished files included: a run goes on from them, or removes them."""
    return sum(file.size_bytes for file in folder.files() if file.name.startswith(prefix))


def shortage(folder: Folder, what: str, needed_bytes: float, free: int) -> str:
    needed, left = short_bytes(needed_bytes), short_bytes(free)
    return f"{what} would take about {needed}, and the disk of {folder.url} has {left} free."


def refusal(folder: Folder, what: str, needed_bytes: float, free: int, fix: str) -> DataError:
    return DataError(
        f"{shortage(folder, what, needed_bytes, free)} {fix} If that disk compresses or grows, set {_OFF_SWITCH}=1."
    )


def require_room(folder: Folder, what: str, needed_bytes: int, fix: str) -> None:
    free = free_bytes(folder)
    if free is not None and needed_bytes > free:
        raise refusal(folder, what, needed_bytes, free, fix)
