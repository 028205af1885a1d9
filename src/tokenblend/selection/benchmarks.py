"""The benchmarks of `decontaminate` as the store keeps them, for the driver and the workers."""

import bisect
import functools
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec

from tokenblend.errors import DataError
from tokenblend.fs.folder import Folder
from tokenblend.hashing import checksum
from tokenblend.selection.contamination import BenchmarkIndex, find_items


class Benchmarks(msgspec.Struct, frozen=True):
    """Where a blend's index of benchmarks is, and what the run should say of it."""

    folder: str
    key: str
    size_bytes: int
    checksum: str
    warnings: list[str]

    @property
    def name(self) -> str:
        return f"index-{self.key}"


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

    def find(self, texts: Sequence[str]) -> list[tuple[int, int]]:
        """List the hits as (text number, item number). One that is only reported never hides one that drops."""
        return find_items(self.index, texts, bisect.bisect(self.items, False, key=lambda item: not item.is_dropped))


def load_benchmarks(benchmarks: Benchmarks) -> LoadedBenchmarks:
    return _load(benchmarks.folder, benchmarks.name, benchmarks.checksum)


@functools.lru_cache(maxsize=1)
def _load(folder: str, name: str, expected_checksum: str) -> LoadedBenchmarks:
    if checksum(raw := Folder(folder).read(name)) != expected_checksum:
        raise DataError(f"{folder}/{name} fails its checksum. Delete it, and run again.")
    stored = msgspec.msgpack.decode(raw, type=StoredBenchmarks)
    return LoadedBenchmarks(stored.items, BenchmarkIndex.from_bytes(stored.index))
