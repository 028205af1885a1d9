"""Expiring claims, kept as small files so that they work on any storage."""

import contextlib
import json
import random
import threading
import time
from collections.abc import Iterator

from tokenblend.fs.folder import TEMPORARY_SUFFIX, Folder
from tokenblend.fs.owners import owner_is_dead, unique_name

LEASE_SECONDS = 300
"""Long enough to outlast clock differences between machines and a stalled renewal."""


def _write(folder: Folder, name: str, seconds: float) -> None:
    folder.write(name, json.dumps({"expires": time.time() + seconds}).encode(), durable=False)


@contextlib.contextmanager
def lease(folder: Folder, kind: str) -> Iterator[str]:
    """Hold a lease until the block ends, or until soon after this process dies."""
    name = f"{kind}-{unique_name()}"
    released = threading.Event()

    def renew() -> None:
        while not released.wait(LEASE_SECONDS / 5):
            with contextlib.suppress(Exception):  # four more tries follow before it expires
                _write(folder, name, LEASE_SECONDS)

    _write(folder, name, LEASE_SECONDS)
    renewer = threading.Thread(target=renew, daemon=True)
    renewer.start()
    try:
        yield name
    finally:
        released.set()
        renewer.join()
        with contextlib.suppress(Exception):  # it expires by itself
            folder.delete(name)


def reserve(folder: Folder, name: str, seconds: float) -> None:
    """Leave a lease that outlives this process."""
    _write(folder, name, seconds)


def live_leases(folder: Folder, kind: str) -> list[str]:
    """The leases of one kind that still hold. Those that do not are removed on the way."""
    live = []
    for file in folder.files():
        if not file.name.startswith(f"{kind}-") or file.name.endswith(TEMPORARY_SUFFIX):
            continue
        try:
            expires = json.loads(folder.read(file.name))["expires"]
        except (FileNotFoundError, ValueError):
            expires = 0
        if expires > time.time() and not owner_is_dead(file.name):
            live.append(file.name)
        else:
            folder.delete(file.name)
    return live


@contextlib.contextmanager
def exclusive_lease(folder: Folder, kind: str) -> Iterator[None]:
    """Wait to be the only holder. Each claimant writes before it looks, so two can never both see no other."""
    while True:
        with lease(folder, kind) as mine:
            if live_leases(folder, kind) == [mine]:
                yield
                return
        time.sleep(random.uniform(0.05, 0.5))
