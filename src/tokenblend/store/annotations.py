"""The annotate step's entries, and the one reader of a teacher's predictions.

Predictions are stored once, in the teacher's cache. An entry is a table that says where those of one split of a merged
source are: a row for each context, by sequence and start, and then the number of each sequence's first row.
"""

import functools
import mmap
import shutil
import struct
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import msgspec
import numpy as np
from numpy.typing import NDArray

from tokenblend.arrays import Integers, Table
from tokenblend.errors import Damaged, redact
from tokenblend.fs.checksums import DamagedFile, FileSum, check_file, check_size, sum_of_stream
from tokenblend.fs.folder import Folder
from tokenblend.hashing import key_of
from tokenblend.limits import LIMITS
from tokenblend.store.cache_index import list_cache
from tokenblend.store.layout import MANIFEST
from tokenblend.store.predictions import CacheFile, Predictions, decompress, read_context
from tokenblend.store.records import read_record, write_record

ANNOTATE_VERSION = 1
"""Raise it when the same tokens and row length would give another table. The teacher's cache outlives that."""
TABLE_PATTERN = r"table-[0-9a-f]{32}"
TABLE_ROW = np.dtype(
    [
        ("sequence", "<u8"),
        ("start", "<u4"),
        ("tokens", "<u4"),
        ("file", "<u4"),  # its number in the entry's `files`
        ("offset_bytes", "<u4"),
        ("size_bytes", "<u4"),
        ("checksum", "<u4"),
    ]
)
_BOUNDS_AT_ONCE = 1 << 20
Numbers = Integers | Sequence[int]


class Annotated(msgspec.Struct):
    """The manifest of an entry. A repair replaces it, and so mends every version that names the entry."""

    name: str
    cache: str
    """The teacher's folder, within the store."""
    top_k: int
    sequences: int
    contexts: int = 0
    tokens: int = 0
    loss_sum: float = 0
    kept_mass_sum: float = 0
    table: str = ""
    table_sum: FileSum = msgspec.field(default_factory=lambda: FileSum([]))
    files: list[CacheFile] = []
    """Those of the cache that the table leads to."""


def annotated_name(cache: str, contexts_key: str) -> str:
    return f"annotations/{key_of(ANNOTATE_VERSION, cache, contexts_key)}"


def open_annotated(store: Folder, entry: str) -> Annotated:
    if (annotated := read_record(store / entry, MANIFEST, Annotated)) is None:
        raise DamagedFile(f"{redact(store.path(entry))}/{MANIFEST} is missing or damaged.")
    return annotated


def check_annotated_sizes(store: Folder, entries: Iterable[str]) -> None:
    """Check that the entries' tables, and the files that those lead to, are there at their sizes."""
    listed = functools.cache(list_cache)  # there may be many thousands, and every rank of a trainer asks
    for annotated in (open_annotated(store, entry) for entry in entries):
        check_size(store / annotated.name, annotated.table, annotated.table_sum)
        cache = store / annotated.cache
        for file in sorted(set(annotated.files) - listed(cache)):
            check_size(cache, file.name, FileSum([(file.size_bytes, "")]))


def read_table(store: Folder, annotated: Annotated) -> Iterator[Table]:
    """Check an entry's table, and yield its rows in blocks."""
    folder, step = store / annotated.name, LIMITS.sorted_at_once_rows
    check_file(folder, annotated.table, annotated.table_sum)
    for first in range(0, annotated.contexts, step):
        bounds = (TABLE_ROW.itemsize * row for row in (first, min(first + step, annotated.contexts)))
        yield np.frombuffer(folder.read(annotated.table, *bounds), TABLE_ROW)


def write_annotated(store: Folder, annotated: Annotated, blocks: Iterable[Table]) -> Annotated:
    """Write an entry from its table's rows, which come in the order of their sequences. Gives its whole manifest."""
    folder = store / annotated.name
    contexts = tokens = bounded = 0
    with tempfile.TemporaryFile(prefix="tokenblend-") as table, tempfile.TemporaryFile(prefix="tokenblend-") as bounds:

        def bound_up_to(stop: int, sequences: NDArray[np.uint64]) -> None:
            for first in range(bounded, stop, _BOUNDS_AT_ONCE):
                numbers = np.arange(first, min(first + _BOUNDS_AT_ONCE, stop), dtype=np.uint64)
                bounds.write((contexts + np.searchsorted(sequences, numbers)).astype("<u8").tobytes())

        for rows in filter(len, blocks):
            table.write(rows.tobytes())
            stop = int(rows["sequence"][-1]) + 1
            bound_up_to(stop, np.ascontiguousarray(rows["sequence"]))
            contexts, tokens, bounded = contexts + len(rows), tokens + int(rows["tokens"].sum()), stop
        bound_up_to(annotated.sequences + 1, np.empty(0, np.uint64))
        bounds.seek(0)
        shutil.copyfileobj(bounds, table)
        table_sum = sum_of_stream(table)
        # Two runs may find a context in different files, so neither may write over the table that the other names.
        name = f"table-{key_of(table_sum.pieces)}"
        table.seek(0)
        with folder.writing(name) as file:
            shutil.copyfileobj(table, file)
    annotated = msgspec.structs.replace(annotated, contexts=contexts, tokens=tokens, table=name, table_sum=table_sum)
    write_record(folder, MANIFEST, annotated)
    return annotated


@dataclass(frozen=True)
class PredictionReader:
    """Reads the predictions for fragments of one split of a source. It opens nothing until it is asked."""

    store: Folder
    entry: str

    def __reduce__(self) -> tuple[object, ...]:
        return PredictionReader, (self.store, self.entry)

    @functools.cached_property
    def annotated(self) -> Annotated:
        return open_annotated(self.store, self.entry)

    def read(self, sequences: Numbers, starts: Numbers, lengths: Numbers) -> Predictions:
        """Give the rows of fragments, end to end. Each must be a context that was computed, or the start of one."""
        annotated = self.annotated
        cache = self.store / annotated.cache

        def compressed(fragment: tuple[int, int, int]) -> tuple[bytes, int]:
            sequence, start, length = fragment
            if (place := self._place_of(fragment)) is None:
                raise Damaged(
                    f"The teacher has not seen tokens {start:,} to {start + length:,} of document {sequence:,} as one "
                    f"context, by {redact(self.store.path(self.entry))}. If the rows have the blend's "
                    "`trainer.seq_length`, that table is damaged: `tokenblend verify` tells."
                )
            return read_context(cache, annotated.files[place[0]].name, *place[1:]), length

        return decompress(self.store.each(compressed, _fragments(sequences, starts, lengths)), annotated.top_k)

    def holds(self, sequences: Numbers, starts: Numbers, lengths: Numbers) -> NDArray[np.bool_]:
        """Tell which fragments `read` can give."""
        places = self.store.each(self._place_of, _fragments(sequences, starts, lengths))
        return np.array([place is not None for place in places], bool)

    def _place_of(self, fragment: tuple[int, int, int]) -> tuple[int, int, int, int] | None:
        """Give the file, the offset, the size and the checksum. No damage to the table can lead to another context."""
        annotated, (sequence, start, length) = self.annotated, fragment
        if not 0 <= sequence < annotated.sequences:
            return None
        bounds = struct.unpack("<2Q", self._table_bytes(annotated.contexts * TABLE_ROW.itemsize + 8 * sequence, 16))
        first, stop = min(bounds[0], annotated.contexts), min(bounds[1], annotated.contexts)
        rows = self._table_bytes(first * TABLE_ROW.itemsize, max(stop - first, 0) * TABLE_ROW.itemsize)
        for row_sequence, row_start, tokens, file, *place in np.frombuffer(rows, TABLE_ROW).tolist():
            if (row_sequence, row_start) == (sequence, start) and length <= tokens and file < len(annotated.files):
                return file, *place
        return None

    @functools.cached_property
    def _mapped_table(self) -> mmap.mmap:
        with open(self.store.path(f"{self.entry}/{self.annotated.table}"), "rb") as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    def _table_bytes(self, offset_bytes: int, size_bytes: int) -> bytes:
        name, end_bytes = f"{self.entry}/{self.annotated.table}", offset_bytes + size_bytes
        try:
            if self.store.is_local:
                data = self._mapped_table[offset_bytes:end_bytes]
            else:
                data = self.store.read(name, offset_bytes, end_bytes)
        except (FileNotFoundError, ValueError):  # an empty file cannot be mapped
            data = b""
        if len(data) != size_bytes:
            raise DamagedFile(f"{redact(self.store.path(name))} is missing or cut off.")
        return data


def _fragments(sequences: Numbers, starts: Numbers, lengths: Numbers) -> list[tuple[int, int, int]]:
    return list(zip(map(int, sequences), map(int, starts), map(int, lengths), strict=True))
