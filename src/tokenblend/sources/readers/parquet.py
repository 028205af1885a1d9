"""Reads Parquet. A strand is the run of row groups that start in one slot; only the wanted columns are read."""

import itertools
from collections.abc import Iterator

import pyarrow.parquet as pq

from tokenblend.sources.readers.parquet_footers import footer_of
from tokenblend.sources.readers.tables import (
    naming_damage,
    read_columns,
    regroup,
    table_segment,
    wanted_columns,
)
from tokenblend.sources.remote_file import will_read
from tokenblend.sources.segments import CHUNK_BYTES, OpenFile, Segment, Strand, slot_count

_ONE_SEGMENT_BYTES = 4 * CHUNK_BYTES


def _open(opened: OpenFile) -> pq.ParquetFile:
    # A buffer, so that a huge row group is streamed and not held whole.
    return pq.ParquetFile(opened.stream, metadata=footer_of(opened), buffer_size=1 << 20, pre_buffer=False)


def _ranges(groups: list[pq.RowGroupMetaData], columns: list[str]) -> Iterator[range]:
    """Yield where the columns lie. Near neighbours are joined, since a request costs more than the bytes between."""
    stored = (group.column(number) for group in groups for number in range(group.num_columns))
    prefixes = tuple(f"{name}." for name in columns)
    joined = range(0)
    for start, size in sorted(
        (one.dictionary_page_offset or one.data_page_offset, one.total_compressed_size)
        for one in stored
        if f"{one.path_in_schema}.".startswith(prefixes)
    ):
        if joined and (start - joined.stop > CHUNK_BYTES or start + size - joined.start > _ONE_SEGMENT_BYTES):
            yield joined
            joined = range(0)
        joined = range(joined.start if joined else start, start + size)
    yield joined


def _stored_bytes(group: pq.RowGroupMetaData) -> int:
    return sum(group.column(number).total_compressed_size for number in range(group.num_columns))


def _rows_per_segment(groups: list[pq.RowGroupMetaData]) -> int:
    rows, size = sum(group.num_rows for group in groups), sum(group.total_byte_size for group in groups)
    return max(1, min(rows if size <= _ONE_SEGMENT_BYTES else rows * CHUNK_BYTES // size, 1 << 16))


def strands(opened: OpenFile) -> tuple[Strand, ...]:
    with naming_damage(opened):
        file = _open(opened)
    wanted_columns(opened, file.schema_arrow)
    groups = [file.metadata.row_group(number) for number in range(file.num_row_groups)]
    slots = slot_count(opened.file)
    offsets = itertools.accumulate(map(_stored_bytes, groups), initial=0)
    firsts: dict[int, int] = {}
    for number, offset in zip(range(len(groups)), offsets, strict=False):
        firsts.setdefault(min(offset // CHUNK_BYTES, slots - 1), number)
    found = []
    for (slot, first), (next_slot, last) in itertools.pairwise([*firsts.items(), (slots, len(groups))]):
        count = -(-sum(group.num_rows for group in groups[first:last]) // _rows_per_segment(groups[first:last]))
        found.append(Strand(slot, next_slot - slot, count, max(count, 1), first, last))
    return tuple(found)


def segments(opened: OpenFile, strand: Strand) -> Iterator[Segment]:
    with naming_damage(opened):
        file = _open(opened)
        numbers = range(strand.first, strand.last)
        groups = [file.metadata.row_group(number) for number in numbers]
        rows, stored_bytes = sum(group.num_rows for group in groups), sum(map(_stored_bytes, groups))
        row = sum(file.metadata.row_group(number).num_rows for number in range(strand.first))
        step, columns = _rows_per_segment(groups), read_columns(opened, file.schema_arrow)
        will_read(opened.stream, _ranges(groups, columns), _ONE_SEGMENT_BYTES)
        for table in regroup(file.iter_batches(step, numbers, columns, use_threads=False), step):
            yield table_segment(opened, table, stored_bytes * len(table) // rows, row)
            row += len(table)
