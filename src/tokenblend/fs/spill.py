"""A table and a list for values that are too many to hold, such as one for each chunk.

They live in temporary SQLite databases, which move to an unnamed file past a few megabytes. So a killed run leaves
nothing behind. One thread at a time may use each.
"""

import functools
import itertools
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import msgspec

from tokenblend.errors import TokenblendError
from tokenblend.limits import LIMITS

if TYPE_CHECKING:
    import sqlite3

T = TypeVar("T")

Key = int | tuple[int | str, ...]
"""Keys are compared as MessagePack, in which numbers from 0 up, and tuples of as many of them, keep their order."""

_encode = msgspec.msgpack.encode


def batched(values: Iterable[T], count: int) -> Iterator[list[T]]:
    rest = iter(values)
    while batch := list(itertools.islice(rest, count)):
        yield batch


class _Database:
    def __init__(self, schema: str) -> None:
        import sqlite3  # not at the top: workers, and a run with nothing to do, make none

        self._failure = sqlite3.OperationalError
        self._connection = sqlite3.connect("", check_same_thread=False)
        weakref.finalize(self, self._connection.close)
        self.run("PRAGMA journal_mode = OFF")
        self.run(schema)

    def run(self, statement: str, parameters: Sequence[Any] = ()) -> "sqlite3.Cursor":
        try:
            return self._connection.execute(statement, parameters)
        except self._failure as error:
            raise TokenblendError(
                f"Cannot write to the temporary folder: {error}. Free some space there, or name another in TMPDIR, "
                "then run again; finished work is kept."
            ) from error


class DiskTable(Generic[T]):
    """Values by key, which are read in the order of their keys."""

    def __init__(self, kind: type[T]) -> None:
        self._decode = msgspec.msgpack.Decoder(kind).decode
        self._database = _Database("CREATE TABLE entries (key BLOB PRIMARY KEY, value BLOB)")

    def put(self, key: Key, value: T) -> None:
        self._database.run("REPLACE INTO entries VALUES (?, ?)", (_encode(key), _encode(value)))

    def get(self, key: Key) -> T | None:
        found = self._database.run("SELECT value FROM entries WHERE key = ?", (_encode(key),)).fetchone()
        return self._decode(found[0]) if found else None

    def between(self, start: Key, stop: Key) -> list[T]:
        statement = "SELECT value FROM entries WHERE key >= ? AND key < ? ORDER BY key"
        return [self._decode(value) for (value,) in self._database.run(statement, (_encode(start), _encode(stop)))]

    def delete_between(self, start: Key, stop: Key) -> None:
        self._database.run("DELETE FROM entries WHERE key >= ? AND key < ?", (_encode(start), _encode(stop)))

    def __iter__(self) -> Iterator[T]:
        for (value,) in self._database.run("SELECT value FROM entries ORDER BY key"):
            yield self._decode(value)


class DiskList(Generic[T]):
    """Values that are appended, and then read from the start any number of times."""

    def __init__(self, kind: type[T], values: Iterable[T] = ()) -> None:
        self._kind = kind
        self._latest: list[T] = []
        self._count = 0
        for value in values:
            self.append(value)

    @functools.cached_property
    def _batches(self) -> DiskTable[list[T]]:
        return DiskTable(list[self._kind])  # type: ignore[name-defined]

    def append(self, value: T) -> None:
        self._latest.append(value)
        self._count += 1
        if len(self._latest) == LIMITS.disk_list_batch_values:
            self._batches.put(self._count, self._latest)
            self._latest = []

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[T]:
        stored = self._batches if self._count > len(self._latest) else ()
        return itertools.chain(itertools.chain.from_iterable(stored), self._latest)


def sorted_distinct(texts: Iterable[str]) -> DiskList[str]:
    """Give what `sorted(set(texts))` would."""
    database = _Database("CREATE TABLE texts (text TEXT)")
    for batch in batched(texts, LIMITS.disk_list_batch_values):
        database.run("INSERT INTO texts VALUES " + ", ".join(["(?)"] * len(batch)), batch)
    return DiskList(str, (text for (text,) in database.run("SELECT text FROM texts GROUP BY text ORDER BY text")))
