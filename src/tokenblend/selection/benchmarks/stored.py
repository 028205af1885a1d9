"""The benchmarks of `decontaminate` as the store keeps them, for the driver and the workers."""

import bisect
import functools
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec
import numpy as np

from tokenblend.errors import DataError
from tokenblend.fs.folder import Folder
from tokenblend.hashing import checksum, key_of
from tokenblend.selection.benchmarks.index import BenchmarkIndex, find_items
from tokenblend.selection.benchmarks.items import BenchmarkItem
from tokenblend.selection.benchmarks.letters import Hashes


class Benchmarks(msgspec.Struct, frozen=True):
    """Where a blend's index of benchmarks is, and what the run should say of it."""

    folder: str
    index_key: str
    files: dict[str, tuple[int, str]]
    """The size and checksum of the "index", which workers load, and of the "items" that it was built from."""
    warnings: list[str]
    packed_ignored: bytes = b""
    """For one source: the sorted hashes of the spans that are boilerplate in it."""

    @property
    def key(self) -> str:
        """Key all that decides a text's hits."""
        return key_of(self.index_key, checksum(self.packed_ignored)) if self.packed_ignored else self.index_key

    def name(self, file: str) -> str:
        return f"{file}-{self.index_key}"


class Item(msgspec.Struct, frozen=True, array_like=True):
    benchmark: str
    place: str
    start: str
    """Of its text."""
    is_dropped: bool


class StoredBenchmarks(msgspec.Struct):
    items: list[Item]
    index: bytes


@dataclass(frozen=True)
class LoadedBenchmarks:
    items: list[Item]
    """Those that drop a document come first."""
    index: BenchmarkIndex
    ignored: Hashes

    def find(self, texts: Sequence[str]) -> list[tuple[int, int]]:
        """List the hits as (text number, item number). One that is only reported never hides one that drops."""
        dropping = bisect.bisect(self.items, False, key=lambda item: not item.is_dropped)
        return find_items(self.index, texts, dropping, self.ignored)


def load_benchmarks(benchmarks: Benchmarks) -> LoadedBenchmarks:
    items, index = _load(benchmarks.folder, benchmarks.name("index"), benchmarks.files["index"][1])
    return LoadedBenchmarks(items, index, np.frombuffer(benchmarks.packed_ignored, "<u8"))


def load_items(benchmarks: Benchmarks) -> list[BenchmarkItem]:
    raw = _read(benchmarks.folder, benchmarks.name("items"), benchmarks.files["items"][1])
    return msgspec.msgpack.decode(raw, type=list[BenchmarkItem])


@functools.lru_cache(maxsize=1)
def _load(folder: str, name: str, expected_checksum: str) -> tuple[list[Item], BenchmarkIndex]:
    stored = msgspec.msgpack.decode(_read(folder, name, expected_checksum), type=StoredBenchmarks)
    return stored.items, BenchmarkIndex.from_bytes(stored.index)


def _read(folder: str, name: str, expected_checksum: str) -> bytes:
    raw = Folder(folder).read(name)
    if checksum(raw) != expected_checksum:
        raise DataError(f"{folder}/{name} fails its checksum. Delete it, and run again.")
    return raw
