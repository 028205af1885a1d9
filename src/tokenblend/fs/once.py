"""Lets one of many processes, on any machines, do a piece of work that all of them need."""

from collections.abc import Callable
from typing import TypeVar

from tokenblend.fs.folder import Folder
from tokenblend.fs.leases import turn
from tokenblend.fs.stopping import raise_if_stopping

T = TypeVar("T")


def made_once(leases: Folder, kind: str, find: Callable[[], T | None], make: Callable[[], T], waiting: str) -> T:
    """Wait for whoever is making it, or make it. `make` must leave its result where `find` looks."""
    with turn(leases, kind, waiting, raise_if_stopping, is_needless=lambda: find() is not None):
        found = find()
        return make() if found is None else found
