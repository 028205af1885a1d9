"""Memos: answers that the store keeps to save work. Losing one costs time, and never gives a wrong answer.

A memo is stale once no run of a kept version has asked for it, and `gc` then frees it. The exceptions are listed here.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

import msgspec

from tokenblend.errors import explain
from tokenblend.fs.folder import Folder
from tokenblend.hashing import checksum, key_of
from tokenblend.store.records import read_record, write_record

T = TypeVar("T")
_CHECKSUM_CHARS = 32

KEPT_WITH_CHUNKS = ("files", "filters", "footers", "boilerplate", "merges", "mapped", "record-hashes")
"""The kinds that save a new weight or budget its work. A run that finds a source finished does not ask for them."""
KEPT_ALWAYS = ("tokenizers", "datasets", "models")
"""They stand in for the Hub, or a model's server, when it cannot be reached."""
NEVER_KEPT = ("held-out", "to-score")
"""Each run writes them anew."""
USES = "uses"
"""The kind that holds each `MemoUse`."""


@dataclass(frozen=True)
class Memo(Generic[T]):
    """One answer, as a JSON record. The driver gets it from `Store.memo`, so that `gc` learns of its use."""

    folder: Folder
    key: str
    """A hash of all that decides the answer."""
    type: type[T]

    def read(self) -> T | None:
        """None means that it is absent or damaged."""
        return read_record(self.folder, self.key, self.type)

    def write(self, value: T) -> None:
        write_record(self.folder, self.key, value)

    def read_or_make(self, make: Callable[[], T]) -> T:
        value = self.read()
        if value is None:
            value = make()
            self.write(value)
        return value


class PackedMemo(Memo[T]):
    """One of the many that workers write, in a folder of `Store.memos`. It is binary, and not flushed to disk."""

    def read(self) -> T | None:
        raw = self.folder.read_if_there(self.key) or b""
        expected, packed = raw[:_CHECKSUM_CHARS], raw[_CHECKSUM_CHARS:]
        if checksum(packed).encode() != expected:
            return None
        return msgspec.msgpack.decode(packed, type=self.type)

    def write(self, value: T) -> None:
        packed = msgspec.msgpack.encode(value)
        self.folder.write(self.key, checksum(packed).encode(), packed, durable=False)


class MemoUse(msgspec.Struct):
    """What a run has made or found current, and the memos that it asked for on the way."""

    versions: set[str] = set()
    memos: set[str] = set()
    """As KIND/KEY."""

    @property
    def key(self) -> str:
        return key_of(sorted(self.versions))

    def save(self, folder: Folder) -> None:
        """Add to what earlier runs of these versions have asked for."""
        memo = Memo(folder, self.key, MemoUse)
        try:
            known = memo.read() or MemoUse()
            joined = MemoUse(self.versions, self.memos | known.memos)
            if joined != known:
                memo.write(joined)
        except Exception as error:  # the versions are published all the same
            logging.getLogger("tokenblend").warning("Cannot note which memos this run used: %s", explain(error))
