"""Names files after the process that made them, so that a dead process's files can be told from a live one's."""

import functools
import hashlib
import os
import re
import socket
import uuid

_OWNER = re.compile(r"([0-9a-f]{8})-(\d+)-[0-9a-f]{12}")


@functools.cache
def _machine() -> str:
    """Identify this machine. Process ids only mean the same within one boot and one pid namespace."""
    identity = socket.gethostname()
    try:
        with open("/proc/sys/kernel/random/boot_id") as boot:
            identity += boot.read() + os.readlink("/proc/self/ns/pid")
    except OSError:
        pass
    return hashlib.sha256(identity.encode()).hexdigest()[:8]


def unique_name() -> str:
    return f"{_machine()}-{os.getpid()}-{uuid.uuid4().hex[:12]}"


def has_owner(name: str) -> bool:
    return bool(_OWNER.search(name))


def owner_runs_here(name: str) -> bool:
    """Tell whether the process in `name` is one of this user's that is running on this machine."""
    match = _OWNER.search(name)
    if not match or match[1] != _machine():
        return False
    try:
        os.kill(int(match[2]), 0)
    except (ProcessLookupError, PermissionError):
        return False
    return True


def owner_is_dead(name: str) -> bool:
    """Tell whether the process in `name` has certainly ended. One on another machine may still be running."""
    match = _OWNER.search(name)
    if not match or match[1] != _machine():
        return False
    try:
        os.kill(int(match[2]), 0)
    except ProcessLookupError:
        return True
    except PermissionError:
        pass
    return False
