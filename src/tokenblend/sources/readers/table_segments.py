"""Gathers the record batches of a Parquet or Arrow file into segments.

A segment has a fixed number of rows, so its size is unknown until they are read. Most are small, and stay in Arrow's
form in case they are skipped. A large one is converted as its rows come, into a temporary file.
"""

import itertools

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tokenblend.errors import DataError
from tokenblend.limits import LIMITS
from tokenblend.sources.readers.tables import as_json_lines, wanted_table, with_floats_as_printed
from tokenblend.sources.record_lines import OVERSIZED, SpooledLines, is_large
from tokenblend.sources.segments import OpenFile, Segment
from tokenblend.store.options import Reading

_MOST_OVERSIZED_ROWS = 32
_VALUE_BYTES = 16
"""What a value counts as beside its text, so that one size tells whether a row passes either limit."""
_TEXTS = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())
_TEXT_VIEWS = (pa.string_view(), pa.binary_view())
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.MapType)


class SegmentRows:
    """The rows of one segment."""

    def __init__(self, opened: OpenFile, first_row: int) -> None:
        self.opened, self.first_row, self.count = opened, first_row, 0
        self._held: list[pa.RecordBatch] = []
        self._held_bytes = self._oversized_rows = 0
        self._content, self._filtered = SpooledLines(), SpooledLines()

    def add(self, batch: pa.RecordBatch) -> None:
        self._held.append(batch)
        self.count, self._held_bytes = self.count + len(batch), self._held_bytes + batch.nbytes
        if self._held_bytes > LIMITS.held_table_bytes:
            self._convert_held()

    def segment(self, input_bytes: int) -> Segment:
        if self._content.tell():
            self._convert_held()
            pa.default_memory_pool().release_unused()
        return Segment(
            lambda: self._content_lines().whole(),
            input_bytes,
            self.first_row,
            lambda: self._filter_lines().whole(),
            load_spooled=self._load_spooled,
        )

    def _load_spooled(self) -> bytes | SpooledLines:
        lines = self._content_lines()
        return lines if is_large(lines) else lines.whole()

    def _content_lines(self) -> SpooledLines:
        if self._held and not self._content.tell():
            self._write_content(pa.Table.from_batches(self._held))
        return self._content

    def _filter_lines(self) -> SpooledLines:
        if self._held and not self._filtered.tell():
            self._write_filtered(pa.Table.from_batches(self._held))
        return self._filtered

    def _convert_held(self) -> None:
        if self._held:
            table, self._held, self._held_bytes = pa.Table.from_batches(self._held), [], 0
            self._write_content(table)
            self._write_filtered(table)

    def _write_content(self, table: pa.Table) -> None:
        self._write(wanted_table(self.opened, table), self.opened.reading, self._content)

    def _write_filtered(self, table: pa.Table) -> None:
        columns = self.opened.filtered_among(table.column_names)
        if not columns:
            self._filtered.write(b"{}\n" * len(table))
            return
        # A row that the filter cannot read would pass it, unless its content is bad too.
        oversized = np.flatnonzero(row_bytes(table.select(columns)) > LIMITS.record_bytes)
        if len(oversized) and row_bytes(wanted_table(self.opened, table))[oversized].min() <= LIMITS.record_bytes:
            raise self._refusal(
                f"`where` reads a value of over {LIMITS.record_bytes >> 20} MiB. Filter on another field."
            )
        reading = msgspec.structs.replace(self.opened.reading, beside=())
        self._write(with_floats_as_printed(table.select(columns)), reading, self._filtered)

    def _write(self, table: pa.Table, reading: Reading, lines: SpooledLines) -> None:
        """Convert a few megabytes at a time, and no row that is over the limit."""
        sizes = row_bytes(table)
        large = np.flatnonzero(sizes > LIMITS.table_slice_bytes)
        steps = np.flatnonzero(np.diff(sizes.cumsum() // LIMITS.table_slice_bytes)) + 1
        for start, stop in itertools.pairwise(np.unique([0, *steps, *large, *large + 1, len(table)]).tolist()):
            if sizes[start] > LIMITS.record_bytes:
                lines.write(OVERSIZED)
                self._oversized_rows += 1
            else:
                lines.write(as_json_lines(table[start:stop], reading))
            # Those rows are not held, but each takes a while to decode, and a tiny file can have thousands.
            if lines.tell() > LIMITS.table_segment_bytes or self._oversized_rows > _MOST_OVERSIZED_ROWS:
                raise self._refusal(
                    f"they hold over {LIMITS.table_segment_bytes >> 20} MiB, far more than the file's size suggests. "
                    "Save it as JSON Lines, or as Parquet with `use_dictionary=False` and row groups of at most 200 MB."
                )

    def _refusal(self, reason: str) -> DataError:
        rows = f"rows {self.first_row + 1:,} to {self.first_row + self.count:,}"
        return DataError(f"{self.opened.file.shown}, {rows}: {reason}")


def own_bytes(batch: pa.RecordBatch) -> int:
    """Measure a batch without the dictionaries of its columns, which do not grow with its rows."""
    return sum(getattr(column, "indices", column).nbytes for column in batch.columns)


def row_bytes(table: pa.Table) -> NDArray[np.int64]:
    """Measure rows before they become Python objects. A dictionary can hide any size."""
    sizes = np.zeros(len(table), np.int64)
    for column in table.columns if len(table) else ():
        sizes += np.concatenate([_sizes(chunk) for chunk in column.chunks])
    return sizes


def _sizes(array: pa.Array) -> NDArray[np.int64]:
    kind = array.type
    if not len(array):
        return np.zeros(0, np.int64)
    if kind in _TEXTS:
        return np.diff(_offsets(array)) + _VALUE_BYTES
    if kind in _TEXT_VIEWS:  # each is four numbers, of which the first is its length
        views = np.frombuffer(array.buffers()[1], "<i4")[4 * array.offset :: 4][: len(array)]
        return views * _numbers(array.is_valid().cast(pa.int8())) + _VALUE_BYTES
    if isinstance(kind, pa.BaseExtensionType):
        return _sizes(array.storage)
    if isinstance(kind, pa.DictionaryType):
        used = array.indices.dictionary_encode()  # the dictionary may be far longer than these rows
        sizes = _sizes(array.dictionary.take(used.dictionary))
        return _numbers(pa.array(sizes).take(used.indices))
    if isinstance(kind, pa.RunEndEncodedType):
        return _sizes(array.values)[
            array.run_ends.to_numpy().searchsorted(np.arange(len(array)) + array.offset, "right")
        ]
    if isinstance(kind, pa.StructType):
        return sum(map(_sizes, array.flatten()), np.full(len(array), _VALUE_BYTES))
    if isinstance(kind, _LISTS):
        offsets = _offsets(array)
        totals = np.concatenate([[0], _sizes(array.values[offsets[0] : offsets[-1]]).cumsum()])
        return np.diff(totals[offsets - offsets[0]]) + _VALUE_BYTES
    return np.full(len(array), array.nbytes // len(array) + _VALUE_BYTES)


def _offsets(array: pa.Array) -> NDArray[np.int64]:
    """Read where each text or list starts, and the last one ends. pyarrow's own conversions would import pandas."""
    if isinstance(array.type, pa.FixedSizeListType):
        return (array.offset + np.arange(len(array) + 1)) * int(array.type.list_size)
    is_wide = array.type in (pa.large_string(), pa.large_binary()) or isinstance(array.type, pa.LargeListType)
    offsets = np.frombuffer(array.buffers()[1], "<i8" if is_wide else "<i4", array.offset + len(array) + 1)
    return offsets[array.offset :].astype(np.int64)


def _numbers(array: pa.Array) -> NDArray[np.int64]:
    return np.asarray(array.fill_null(0), np.int64)
