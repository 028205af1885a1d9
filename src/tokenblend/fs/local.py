"""Local paths: what is at one, and making new ones that a group can use.

Unlike `os.path.exists` and its kin, the questions here raise when the disk cannot answer.
"""

import contextlib
import errno
import os
import stat

_NOTHING_THERE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG)
_GROUPS_FOLDER = stat.S_ISGID | stat.S_IRWXG
# Writable, because Linux lets a user hard-link another's file only then.
_GROUPS_FILE = stat.S_IRGRP | stat.S_IWGRP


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
    status = status_of(path)
    return status is not None and stat.S_ISDIR(status.st_mode)


def is_link(path: str) -> bool:
    status = status_of(path, follow_links=False)
    return status is not None and stat.S_ISLNK(status.st_mode)


def is_broken_link(path: str) -> bool:
    return is_link(path) and not exists(path)


def local_stamp(status: os.stat_result) -> str:
    # ctime, because `cp -p` and `rsync -t` put an old mtime on new content.
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}:{status.st_ino}"


def share(path: str) -> None:
    """Open a new file or folder to the group, whatever the umask, if it lies in a group's folder.

    A folder is a group's when it is setgid and group-writable, as after `chmod g+rwxs`.
    """
    with contextlib.suppress(OSError):  # some file systems have no modes
        if os.stat(os.path.dirname(path)).st_mode & _GROUPS_FOLDER != _GROUPS_FOLDER:
            return
        mode = os.stat(path).st_mode
        wanted = mode | (_GROUPS_FOLDER if stat.S_ISDIR(mode) else _GROUPS_FILE)
        if wanted != mode:
            os.chmod(path, stat.S_IMODE(wanted))


def make_folders(path: str) -> None:
    """Do as `mkdir -p`, and share each new folder."""
    if is_folder(path):
        return
    parent = os.path.dirname(path)
    if parent not in ("", path):
        make_folders(parent)
    os.makedirs(path, exist_ok=True)
    share(path)
