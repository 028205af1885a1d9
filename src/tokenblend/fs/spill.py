"""Values that are too many to hold: past a few megabytes, they go to an unnamed file in the temporary folder."""

import heapq
import itertools
import operator
import os
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, TypeVar

import msgspec
from isal import isal_zlib

from tokenblend.fs.folder import naming

T = TypeVar("T")

_HELD_BYTES = 4 << 20
_OVERHEAD_BYTES = 200
"""What Python adds to a value that waits to be written."""
_BATCH = 32
"""Merging holds a batch of every sorted run."""
_SIZE_BYTES = 4
_FIRST_READ_BYTES = 512


class Scratch:
    """Blocks of bytes, each found by the address that adding it gave."""

    def __init__(self) -> None:
        self._descriptor: int | None = None
        self._written_bytes = 0
        self._held = bytearray(1)  # so that no address is 0

    def add(self, block: bytes) -> int:
        address = self._written_bytes + len(self._held)
        self._held += len(block).to_bytes(_SIZE_BYTES, "little") + block
        if len(self._held) > _HELD_BYTES:
            self._write()
        return address

    def _write(self) -> None:
        with naming(tempfile.gettempdir()):
            if self._descriptor is None:
                with tempfile.TemporaryFile(prefix="tokenblend-") as file:
                    self._descriptor = os.dup(file.fileno())
                weakref.finalize(self, os.close, self._descriptor)
            while self._held:
                written = os.pwrite(self._descriptor, self._held, self._written_bytes)
                self._written_bytes += written
                del self._held[:written]

    def _read(self, start: int, count: int) -> bytes | bytearray:
        if self._descriptor is None or start >= self._written_bytes:
            return self._held[start - self._written_bytes : start - self._written_bytes + count]
        return os.pread(self._descriptor, count, start)

    def get(self, address: int) -> bytes | bytearray:
        data = self._read(address, _FIRST_READ_BYTES)
        end = _SIZE_BYTES + int.from_bytes(data[:_SIZE_BYTES], "little")
        return (data if end <= len(data) else self._read(address, end))[_SIZE_BYTES:end]

    @staticmethod
    def address_after(address: int, block: bytes | bytearray) -> int:
        return address + _SIZE_BYTES + len(block)


def array_header(count: int) -> bytes:
    """Give what MessagePack puts before so many values to make them a list."""
    if count < 16:
        return bytes([0x90 + count])
    return b"\xdc" + count.to_bytes(2, "big") if count < 1 << 16 else b"\xdd" + count.to_bytes(4, "big")


def batched(values: Iterable[T], count: int) -> Iterator[list[T]]:
    rest = iter(values)
    return iter(lambda: list(itertools.islice(rest, count)), [])


class Spool(Generic[T]):
    """A list that is appended to, and then read from its start any number of times. With a `key`, it reads sorted."""

    def __init__(self, kind: type[T], values: Iterable[T] = (), key: Callable[[T], Any] | None = None) -> None:
        self._key, self._count, self._scratch = key, 0, Scratch()
        self._decode: Callable[[bytes], list[T]] = msgspec.msgpack.Decoder(list[kind]).decode  # type: ignore[valid-type]
        self._held: list[tuple[Any, bytes]] = []
        self._held_bytes = 0
        self._runs: list[tuple[int, int]] = []
        """The addresses of each run's first and last batch."""
        for value in values:
            self.append(value)

    def __len__(self) -> int:
        return self._count

    def append(self, value: T) -> None:
        self.append_packed(msgspec.msgpack.encode(value), self._key and self._key(value))

    def append_packed(self, packed: bytes, key: object = None) -> None:
        """Append a value that is MessagePack already."""
        self._held.append((key, packed))
        self._count += 1
        self._held_bytes += len(packed) + _OVERHEAD_BYTES
        if self._held_bytes > _HELD_BYTES:
            addresses = [self._scratch.add(isal_zlib.compress(batch, 0)) for batch in self._held_batches()]
            self._runs.append((addresses[0], addresses[-1]))
            self._held, self._held_bytes = [], 0

    def _held_batches(self) -> Iterator[bytes]:
        if self._key:
            self._held.sort(key=operator.itemgetter(0))
        for batch in batched(map(operator.itemgetter(1), self._held), _BATCH):
            yield b"".join([array_header(len(batch)), *batch])

    def _stored_batches(self, address: int, last: int) -> Iterator[bytes]:
        while address <= last:
            block = self._scratch.get(address)
            address = Scratch.address_after(address, block)
            yield isal_zlib.decompress(block)

    def __iter__(self) -> Iterator[T]:
        batches = [*itertools.starmap(self._stored_batches, self._runs), self._held_batches()]
        runs = [itertools.chain.from_iterable(map(self._decode, run)) for run in batches]
        return iter(heapq.merge(*runs, key=self._key)) if self._key else itertools.chain.from_iterable(runs)
