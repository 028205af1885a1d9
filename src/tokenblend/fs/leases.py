"""Keeps expiring claims as small files, so that they work on any storage."""

import contextlib
import functools
import json
import logging
import math
import threading
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from tokenblend.background import alongside
from tokenblend.errors import DataError, redact
from tokenblend.fs.folder import TEMPORARY_SUFFIX, Folder, Listed
from tokenblend.fs.owners import has_owner, owner_is_dead, unique_name
from tokenblend.fs.stopping import raise_if_stopping
from tokenblend.limits import LIMITS

T = TypeVar("T")


def _write(folder: Folder, name: str, seconds: float) -> None:
    folder.write(name, json.dumps({"expires": time.time() + seconds}).encode(), durable=False)


@contextlib.contextmanager
def lease(folder: Folder, kind: str) -> Iterator[str]:
    """Hold a lease until the block ends, or until soon after this process dies."""
    name = f"{kind}-{unique_name()}"

    def renew(released: threading.Event) -> None:
        while not released.wait(LIMITS.lease_seconds / 5):
            try:
                _write(folder, name, LIMITS.lease_seconds)
            except Exception as error:  # four more tries follow before it expires
                logging.getLogger("tokenblend").warning(redact(f"Cannot renew {folder.path(name)}: {error}"))

    _write(folder, name, LIMITS.lease_seconds)
    try:
        with alongside(renew):
            yield name
    finally:
        with contextlib.suppress(Exception):  # it expires by itself
            folder.delete(name)


def reserve(folder: Folder, name: str, seconds: float) -> None:
    """Leave a lease that outlives this process."""
    _write(folder, name, seconds)


def _expiry(folder: Folder, file: Listed) -> float | None:
    """Read when a lease ends. None means that it was released after it was listed."""
    try:
        return float(json.loads(folder.read(file.name))["expires"])
    except FileNotFoundError:
        return None
    except (ValueError, KeyError, TypeError):
        _warn_of_damage(folder.path(file.name))
        # A holder would have rewritten it by then. Nobody renews a reservation, so its age says nothing.
        return file.modified + LIMITS.lease_seconds if file.modified and has_owner(file.name) else math.inf


@functools.cache  # callers poll
def _warn_of_damage(url: str) -> None:
    logging.getLogger("tokenblend").warning("The lease %s is damaged. Remove it if no run needs it.", redact(url))


def live_leases(folder: Folder, kind: str) -> list[str]:
    """List the leases of one kind that may still hold, and remove those that certainly do not."""
    live = []
    files = [file for file in folder.files() if file.name.startswith(f"{kind}-")]
    files = [file for file in files if not file.name.endswith(TEMPORARY_SUFFIX)]
    for file, expires in zip(files, folder.each(functools.partial(_expiry, folder), files), strict=True):
        if expires is None:
            continue
        if expires > time.time() and not owner_is_dead(file.name):
            live.append(file.name)
        else:
            with contextlib.suppress(OSError, DataError):  # in a read-only store it stays, and still does not count
                folder.delete(file.name)
    return live


@contextlib.contextmanager
def turn(
    folder: Folder,
    kind: str,
    waiting: str,
    raise_if_stopped: Callable[[], None],
    is_needless: Callable[[], bool] = lambda: False,
) -> Iterator[None]:
    """Enter the block as the only holder of a lease of this kind, or without one as soon as `is_needless`.

    Each process writes its lease before it looks for others, so two never both have the turn. `waiting` is logged
    if it has to wait.
    """
    warn_once = functools.cache(lambda: logging.getLogger("tokenblend").warning("%s", waiting))

    def pause() -> None:
        warn_once()
        raise_if_stopped()
        time.sleep(LIMITS.lease_poll_seconds)

    while True:
        raise_if_stopped()
        with lease(folder, kind) as own:
            holders = live_leases(folder, kind)
            # All give way to the lowest name. That one waits too, since another may have the turn already.
            while len(holders) > 1 and min(holders) == own:
                pause()
                holders = live_leases(folder, kind)
            if holders == [own]:
                yield
                return
        while True:
            pause()
            if is_needless():
                yield
                return
            if not live_leases(folder, kind):
                break


def made_once(leases: Folder, kind: str, find: Callable[[], T | None], make: Callable[[], T], waiting: str) -> T:
    """Wait for whoever is making it, or make it. `make` must leave its result where `find` looks."""
    with turn(leases, kind, waiting, raise_if_stopping, is_needless=lambda: find() is not None):
        found = find()
        return make() if found is None else found
