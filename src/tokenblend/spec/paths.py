"""Spells local paths without `..`, and with it, so that they lead where the operating system would go."""

import os
import re

from tokenblend.errors import BlendFileError

_LONGEST_PATH = 4096
_WILDCARD = re.compile(r"[*?]|\[.*\]|\{.*\}")


def normalized(path: str) -> str:
    """Remove `.` and `..` from an absolute path. After a link, `..` is the parent of the link's target.

    Other links stay as they are written, so that names and keys do not depend on where a link leads today.
    """
    if ".." not in path or len(path) > _LONGEST_PATH:
        return os.path.normpath(path)
    found = "/"
    for part in path.split("/"):
        if part == "..":
            if _WILDCARD.search(os.path.basename(found)) and not os.path.lexists(found):
                raise BlendFileError(
                    f"In {path}, `..` follows a wildcard, and could lead to many folders. Remove both."
                )
            found = os.path.dirname(os.path.realpath(found) if os.path.islink(found) else found)
        elif part not in ("", "."):
            found = os.path.join(found, part)
    return found


def nearby(path: str, folder: str) -> str | None:
    """Spell an absolute path from `folder`, if it lies below that or one step up and the step leads there."""
    relative = os.path.relpath(path, folder)
    is_near = not relative.startswith("../../") and normalized(f"{folder}/{relative}") == os.path.normpath(path)
    return relative if is_near else None
