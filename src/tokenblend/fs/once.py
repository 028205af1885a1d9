"""Lets one of many processes, on any machines, do a piece of work that all of them need."""

import logging
import time
from collections.abc import Callable
from typing import TypeVar

from tokenblend.fs.folder import Folder
from tokenblend.fs.leases import lease, live_leases
from tokenblend.fs.stopping import raise_if_stopping
from tokenblend.limits import LIMITS

T = TypeVar("T")


def made_once(leases: Folder, kind: str, find: Callable[[], T | None], make: Callable[[], T], waiting: str) -> T:
    """Wait for whoever is making it, or make it. `make` must leave its result where `find` looks."""
    has_waited = False
    while True:
        if not live_leases(leases, kind):
            with lease(leases, kind) as own:
                if _is_first(leases, kind, own):
                    return find() or make()
        if not has_waited:
            has_waited = True
            logging.getLogger("tokenblend").warning("%s", waiting)
        _pause()
        if found := find():
            return found


def _is_first(leases: Folder, kind: str, own: str) -> bool:
    """Of several that came at once, all give way to the lowest name. That one waits, since another may have begun."""
    while others := set(live_leases(leases, kind)) - {own}:
        if min(others) < own:
            return False
        _pause()
    return True


def _pause() -> None:
    raise_if_stopping()
    time.sleep(LIMITS.lease_poll_seconds)
