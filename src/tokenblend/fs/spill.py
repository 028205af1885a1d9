"""A table and a list for values that are too many to hold, such as one for each chunk.

They live in temporary SQLite databases, which move to an unnamed file past a megabyte. So a killed run leaves
nothing behind. One thread at a time may use each.
"""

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

_ENTRY_BYTES = 150
"""What Python adds to an entry that waits to be written."""
_CACHE_KIB = 1024
_ROWS_A_STATEMENT = 64
_LIST_BATCH_VALUES = 256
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
        self.run(f"PRAGMA cache_size = -{_CACHE_KIB}")
        self.run(schema)

    def run(self, statement: str, parameters: Sequence[Any] = ()) -> "sqlite3.Cursor":
        try:
            return self._connection.execute(statement, parameters)
        except self._failure as error:
            raise TokenblendError(
                f"Cannot write to the temporary folder: {error}. Free some space there, or name another in TMPDIR, "
                "then run again; finished work is kept."
            ) from error

    def write(self, table: str, rows: Iterable[Sequence[Any]]) -> None:
        """Write many rows to a statement, since a statement costs more than a row."""
        for batch in batched(rows, _ROWS_A_STATEMENT):
            row = f"({', '.join('?' * len(batch[0]))})"
            self.run(f"REPLACE INTO {table} VALUES {', '.join([row] * len(batch))}", list(itertools.chain(*batch)))


class DiskTable(Generic[T]):
    """Values by key, which are read in the order of their keys."""

    def __init__(self, kind: type[T]) -> None:
        self._decode = msgspec.msgpack.Decoder(kind).decode
        self._unwritten: dict[bytes, bytes] = {}
        self._unwritten_bytes = 0
        self._database: _Database | None = None

    def _written(self) -> _Database:
        """Give the database, with all the entries in it."""
        if self._database is None:
            self._database = _Database("CREATE TABLE entries (key BLOB PRIMARY KEY, value BLOB)")
        if self._unwritten:
            self._database.write("entries", sorted(self._unwritten.items()))  # so that neighbours share a page
            self._unwritten, self._unwritten_bytes = {}, 0
        return self._database

    def put(self, key: Key, value: T) -> None:
        packed = self._unwritten[_encode(key)] = _encode(value)
        self._unwritten_bytes += len(packed) + _ENTRY_BYTES
        if self._unwritten_bytes > LIMITS.disk_table_held_bytes:
            self._written()

    def get(self, key: Key) -> T | None:
        packed_key = _encode(key)
        if packed_key in self._unwritten:
            return self._decode(self._unwritten[packed_key])
        if self._database is None:
            return None
        found = self._database.run("SELECT value FROM entries WHERE key = ?", (packed_key,)).fetchone()
        return self._decode(found[0]) if found else None

    def between(self, start: Key, stop: Key) -> list[T]:
        statement = "SELECT value FROM entries WHERE key >= ? AND key < ? ORDER BY key"
        return [self._decode(value) for (value,) in self._written().run(statement, (_encode(start), _encode(stop)))]

    def delete_between(self, start: Key, stop: Key) -> None:
        self._written().run("DELETE FROM entries WHERE key >= ? AND key < ?", (_encode(start), _encode(stop)))

    def __iter__(self) -> Iterator[T]:
        if self._database or self._unwritten:
            for (value,) in self._written().run("SELECT value FROM entries ORDER BY key"):
                yield self._decode(value)


class DiskList(Generic[T]):
    """Values that are appended, and then read from the start any number of times."""

    def __init__(self, kind: type[T], values: Iterable[T] = ()) -> None:
        self._batches: DiskTable[list[T]] = DiskTable(list[kind])  # type: ignore[valid-type]
        self._latest: list[T] = []
        self._count = 0
        for value in values:
            self.append(value)

    def append(self, value: T) -> None:
        self._latest.append(value)
        self._count += 1
        if len(self._latest) == _LIST_BATCH_VALUES:
            self._batches.put(self._count, self._latest)
            self._latest = []

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[T]:
        return itertools.chain(itertools.chain.from_iterable(self._batches), self._latest)


def sorted_distinct(texts: Iterable[str]) -> DiskList[str]:
    """Give what `sorted(set(texts))` would."""
    database = _Database("CREATE TABLE texts (text TEXT)")
    database.write("texts", ((text,) for text in texts))
    return DiskList(str, (text for (text,) in database.run("SELECT text FROM texts GROUP BY text ORDER BY text")))
