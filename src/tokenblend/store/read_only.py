"""Lets the commands that only look at a store use one that they may not write."""

import contextlib
import errno
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass

from tokenblend.errors import DataError
from tokenblend.fs.folder import Folder
from tokenblend.store.layout import Store

_REFUSALS = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOSPC, errno.EDQUOT)
_ONLY_READ = ("files", "filters", "filters")
_MADE_ANEW = ("benchmarks", "held-out")
"""These memos are opened by their folder's URL, so they must lie in one place."""


@dataclass(frozen=True)
class _Overlay(Folder):
    """Is written to its own place, and reads from `below` what that lacks."""

    below: Folder

    def read(self, name: str, start: int = 0, end: int | None = None) -> bytes:
        try:
            return super().read(name, start, end)
        except FileNotFoundError:
            return self.below.read(name, start, end)


def _copied(stored: Folder, own: Folder) -> Folder:
    for file in () if own.files() else stored.files():
        own.write(file.name, stored.read(file.name), durable=False)
    return own


@dataclass(frozen=True)
class ReadOnlyStore(Store):
    """Keeps the tokenizer and the memos that looking produces in a scratch store."""

    scratch: Store

    def tokenizer(self, key: str) -> Folder:
        return _copied(super().tokenizer(key), self.scratch.tokenizer(key))

    def probes(self, name_key: str) -> Folder:
        return _copied(super().probes(name_key), self.scratch.probes(name_key))

    def memos(self, kind: str) -> Folder:
        stored, own = super().memos(kind), self.scratch.memos(kind)
        if kind in _ONLY_READ:
            return stored
        return own if kind in _MADE_ANEW else _Overlay(own.url, stored)

    @property
    def leases(self) -> Folder:
        return self.scratch.leases


@contextlib.contextmanager
def looking_at(store: Store) -> Iterator[Store]:
    """Give the store with a lease on it, or a ReadOnlyStore if the lease is refused."""
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(store.in_use())
        except (OSError, DataError) as error:
            if isinstance(error, OSError) and error.errno not in _REFUSALS:
                raise
            store.leases.files()  # raises if the store cannot be read either, or its bucket is missing
            scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="tokenblend-"))
            store = ReadOnlyStore(store.root, Store(Folder(scratch)))
        yield store
