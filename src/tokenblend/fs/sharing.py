"""Keeps a group's folder usable for the whole group, whatever the umask of the member who writes to it.

A folder is a group's when it is setgid and group-writable, as after `chmod g+rwxs`.
"""

import contextlib
import os
import stat

from tokenblend.fs.local import is_folder

_GROUPS_FOLDER = stat.S_ISGID | stat.S_IRWXG
# Writable, because Linux lets a user hard-link another's file only then.
_GROUPS_FILE = stat.S_IRGRP | stat.S_IWGRP


def share(path: str) -> None:
    """Open a new file or folder to the group, if it lies in a group's folder."""
    with contextlib.suppress(OSError):  # some file systems have no modes
        if os.stat(os.path.dirname(path)).st_mode & _GROUPS_FOLDER == _GROUPS_FOLDER:
            mode = os.stat(path).st_mode
            if (wanted := mode | (_GROUPS_FOLDER if stat.S_ISDIR(mode) else _GROUPS_FILE)) != mode:
                os.chmod(path, stat.S_IMODE(wanted))


def make_folders(path: str) -> None:
    """Do as `mkdir -p`, and share each new folder."""
    if is_folder(path):
        return
    if (parent := os.path.dirname(path)) not in ("", path):
        make_folders(parent)
    os.makedirs(path, exist_ok=True)
    share(path)
