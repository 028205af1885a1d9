"""Asks what is at a local path. Unlike `os.path.exists` and its kin, these raise when the disk cannot answer."""

import errno
import os
import stat

_NOTHING_THERE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG)


def status_of(path: str | os.PathLike[str], follow_links: bool = True) -> os.stat_result | None:
    """Stat a path. None means that nothing is there."""
    try:
        return os.stat(path) if follow_links else os.lstat(path)
    except OSError as error:
        if error.errno in _NOTHING_THERE:
            return None
        raise


def exists(path: str | os.PathLike[str]) -> bool:
    return status_of(path) is not None


def is_folder(path: str | os.PathLike[str]) -> bool:
    return (status := status_of(path)) is not None and stat.S_ISDIR(status.st_mode)


def is_link(path: str) -> bool:
    return (status := status_of(path, follow_links=False)) is not None and stat.S_ISLNK(status.st_mode)


def is_broken_link(path: str) -> bool:
    return is_link(path) and not exists(path)


def local_stamp(status: os.stat_result) -> str:
    # ctime, because `cp -p` and `rsync -t` put an old mtime on new content.
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}:{status.st_ino}"
