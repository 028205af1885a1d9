"""Reads Parquet. A read range is the run of row groups that start in one slot; only the wanted columns are read."""

import itertools
from collections.abc import Iterator

import pyarrow as pa
import pyarrow.parquet as pq

from tokenblend.executors.dask_copies import is_left_to_driver
from tokenblend.fs.filesystems import is_local
from tokenblend.hashing import key_of
from tokenblend.limits import LIMITS
from tokenblend.sources.readers.table_segments import SegmentRows, own_bytes
from tokenblend.sources.readers.tables import naming_damage, read_columns, wanted_columns
from tokenblend.sources.remote_file import will_read
from tokenblend.sources.segments import OpenFile, ReadRange, Segment, slot_count
from tokenblend.store.memos import PackedMemo

_BATCH_BYTES = 1 << 20
_LEAST_BATCH_ROWS, _MOST_BATCH_ROWS, _USUAL_BATCH_BYTES = 32, 1024, 128 << 10
_DICTIONARY_INDEX_BYTES = 4
_MOST_IN_MEMORY = 8
_in_memory: dict[tuple[str, str], pq.FileMetaData] = {}


def _open(opened: OpenFile) -> pq.ParquetFile:
    # A buffer, so that a huge row group is streamed and not held whole.
    return pq.ParquetFile(opened.stream, metadata=_footer_of(opened), buffer_size=1 << 20, pre_buffer=False)


def _column_chunks(groups: list[pq.RowGroupMetaData], columns: list[str]) -> list[pq.ColumnChunkMetaData]:
    stored = (group.column(number) for group in groups for number in range(group.num_columns))
    prefixes = tuple(f"{name}." for name in columns)
    return [column for column in stored if f"{column.path_in_schema}.".startswith(prefixes)]


def _ranges(stored: list[pq.ColumnChunkMetaData]) -> Iterator[range]:
    """Yield where the columns lie. Near neighbours are joined, since a request costs more than the bytes between."""
    joined = range(0)
    for start, size in sorted(
        (column.dictionary_page_offset or column.data_page_offset, column.total_compressed_size) for column in stored
    ):
        if joined and (
            start - joined.stop > LIMITS.chunk_bytes or start + size - joined.start > LIMITS.one_parquet_segment_bytes
        ):
            yield joined
            joined = range(0)
        joined = range(joined.start if joined else start, start + size)
    yield joined


def _stored_bytes(group: pq.RowGroupMetaData) -> int:
    return sum(group.column(number).total_compressed_size for number in range(group.num_columns))


def _rows_per_segment(groups: list[pq.RowGroupMetaData]) -> int:
    rows, size = sum(group.num_rows for group in groups), sum(group.total_byte_size for group in groups)
    return max(1, min(rows if size <= LIMITS.one_parquet_segment_bytes else rows * LIMITS.chunk_bytes // size, 1 << 16))


def _most_batch_rows(stored: list[pq.ColumnChunkMetaData], rows: int) -> int:
    """Bound a batch's rows, since long ones can follow short ones, and any row can repeat a dictionary's longest."""
    longest, size_bytes = 1, sum(column.total_uncompressed_size for column in stored)
    for column in stored:
        if column.physical_type == "BYTE_ARRAY" and column.has_dictionary_page:
            page_bytes = column.total_compressed_size - (column.data_page_offset - column.dictionary_page_offset)
            if page_bytes <= _DICTIONARY_INDEX_BYTES * column.num_values + (64 << 10):  # else it has plain pages too
                longest = max(longest, column.total_uncompressed_size - page_bytes)
    usual = max(_LEAST_BATCH_ROWS, _USUAL_BATCH_BYTES * rows // max(size_bytes, 1))
    return min(LIMITS.parquet_batch_bytes // longest, usual, _MOST_BATCH_ROWS)


def read_ranges(opened: OpenFile) -> tuple[ReadRange, ...]:
    with naming_damage(opened):
        file = _open(opened)
    wanted_columns(opened, file.schema_arrow)
    groups = [file.metadata.row_group(number) for number in range(file.num_row_groups)]
    slots = slot_count(opened.file)
    offsets = itertools.accumulate(map(_stored_bytes, groups), initial=0)
    firsts: dict[int, int] = {}
    for number, offset in zip(range(len(groups)), offsets, strict=False):
        firsts.setdefault(min(offset // LIMITS.chunk_bytes, slots - 1), number)
    found = []
    for (slot, first), (next_slot, last) in itertools.pairwise([*firsts.items(), (slots, len(groups))]):
        count = -(-sum(group.num_rows for group in groups[first:last]) // _rows_per_segment(groups[first:last]))
        found.append(ReadRange(slot, next_slot - slot, count, max(count, 1), first, last))
    return tuple(found)


def segments(opened: OpenFile, read_range: ReadRange) -> Iterator[Segment]:
    with naming_damage(opened):
        file = _open(opened)
        numbers = range(read_range.first, read_range.last)
        groups = [file.metadata.row_group(number) for number in numbers]
        rows, stored_bytes = sum(group.num_rows for group in groups), sum(map(_stored_bytes, groups))
        row = sum(file.metadata.row_group(number).num_rows for number in range(read_range.first))
        step, columns = _rows_per_segment(groups), read_columns(opened, file.schema_arrow)
        stored = _column_chunks(groups, columns)
        will_read(opened.stream, _ranges(stored), LIMITS.one_parquet_segment_bytes)
        batches, batch_rows = file.iter_batches(1, numbers, columns, use_threads=False), 1
        unexpanded = {column.name for column in file.schema_arrow if pa.types.is_dictionary(column.type)}
        most_rows = _most_batch_rows([column for column in stored if column.path_in_schema not in unexpanded], rows)
        for start in range(0, rows, step):
            gathered, count = SegmentRows(opened, row + start), min(step, rows - start)
            while gathered.count < count:
                # pyarrow looks at this before each batch. Batches grow for as long as they stay small.
                file.reader.set_batch_size(min(batch_rows, count - gathered.count))
                batch = next(batches, None)
                if batch is None:
                    raise pa.ArrowInvalid("it has fewer rows than its footer says")
                batch_rows = max(1, min(4 * batch_rows, len(batch) * _BATCH_BYTES // (own_bytes(batch) + 1), most_rows))
                gathered.add(batch)
            del batch
            if start + count == rows:
                batches.close()  # which frees its last page
            yield gathered.segment(stored_bytes * count // rows)


def _footer_of(opened: OpenFile) -> pq.FileMetaData:
    """Give the file's footer, which can be larger than the one chunk that a sample takes of the file."""
    file = opened.file
    if is_local(file.url) and is_left_to_driver(file.url):  # the stamp is not this copy's
        return pq.read_metadata(opened.stream)
    footer = _in_memory.get((file.url, file.stamp))
    if footer is None:
        footer = _read_footer(opened)
        if len(_in_memory) >= _MOST_IN_MEMORY:
            _in_memory.clear()
        _in_memory[file.url, file.stamp] = footer
    return footer


def _read_footer(opened: OpenFile) -> pq.FileMetaData:
    """Read a footer. One from the Hub goes into the store, so that only one process downloads it."""
    if not (opened.file.on_hub and opened.footers):
        return pq.read_metadata(opened.stream)
    memo = PackedMemo(opened.footers, key_of(opened.file.origin, opened.file.stamp), bytes)
    if packed := memo.read():
        return pq.read_metadata(pa.BufferReader(pa.input_stream(pa.py_buffer(packed), "zstd").read()))
    footer, sink = pq.read_metadata(opened.stream), pa.BufferOutputStream()
    footer.write_metadata_file(sink)
    memo.write(pa.compress(sink.getvalue(), "zstd", asbytes=True))
    return footer
