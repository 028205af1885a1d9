"""Memos: answers that the store keeps to save work. Losing one costs time, and never gives a wrong answer."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

import msgspec

from tokenblend.fs.folder import Folder
from tokenblend.hashing import checksum
from tokenblend.store.records import read_record, write_record

T = TypeVar("T")
_CHECKSUM_CHARS = 32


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
