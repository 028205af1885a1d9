"""Reads Parquet. A strand is the run of row groups that start in one slot; only the wanted columns are read."""

import itertools
from collections.abc import Iterator

import pyarrow as pa
import pyarrow.parquet as pq

from tokenblend.executors.dask_copies import is_left_to_driver
from tokenblend.fs.filesystems import is_local
from tokenblend.fs.folder import Folder
from tokenblend.hashing import checksum, key_of
from tokenblend.limits import LIMITS
from tokenblend.sources.readers.table_segments import SegmentRows, own_bytes
from tokenblend.sources.readers.tables import naming_damage, read_columns, wanted_columns
from tokenblend.sources.remote_file import will_read
from tokenblend.sources.segments import OpenFile, Segment, Strand, slot_count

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
    return [one for one in stored if f"{one.path_in_schema}.".startswith(prefixes)]


def _ranges(stored: list[pq.ColumnChunkMetaData]) -> Iterator[range]:
    """Yield where the columns lie. Near neighbours are joined, since a request costs more than the bytes between."""
    joined = range(0)
    for start, size in sorted(
        (one.dictionary_page_offset or one.data_page_offset, one.total_compressed_size) for one in stored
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
    longest, size_bytes = 1, sum(one.total_uncompressed_size for one in stored)
    for one in stored:
        if one.physical_type == "BYTE_ARRAY" and one.has_dictionary_page:
            page_bytes = one.total_compressed_size - (one.data_page_offset - one.dictionary_page_offset)
            if page_bytes <= _DICTIONARY_INDEX_BYTES * one.num_values + (64 << 10):  # else it has plain pages too
                longest = max(longest, one.total_uncompressed_size - page_bytes)
    usual = max(_LEAST_BATCH_ROWS, _USUAL_BATCH_BYTES * rows // max(size_bytes, 1))
    return min(LIMITS.parquet_batch_bytes // longest, usual, _MOST_BATCH_ROWS)


def strands(opened: OpenFile) -> tuple[Strand, ...]:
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
        stored = _column_chunks(groups, columns)
        will_read(opened.stream, _ranges(stored), LIMITS.one_parquet_segment_bytes)
        batches, batch_rows = file.iter_batches(1, numbers, columns, use_threads=False), 1
        unexpanded = {column.name for column in file.schema_arrow if pa.types.is_dictionary(column.type)}
        most_rows = _most_batch_rows([one for one in stored if one.path_in_schema not in unexpanded], rows)
        for start in range(0, rows, step):
            gathered, count = SegmentRows(opened, row + start), min(step, rows - start)
            while gathered.count < count:
                # pyarrow looks at this before each batch. Batches grow for as long as they stay small.
                file.reader.set_batch_size(min(batch_rows, count - gathered.count))
                if (batch := next(batches, None)) is None:
                    raise pa.ArrowInvalid("it has fewer rows than its footer says")
                batch_rows = max(1, min(4 * batch_rows, len(batch) * _BATCH_BYTES // (own_bytes(batch) + 1), most_rows))
                gathered.add(batch)
            del batch
            if start + count == rows:
                batches.close()  # which frees its last page
            yield gathered.segment(stored_bytes * count // rows)


def _footer_of(opened: OpenFile) -> pq.FileMetaData:
    """Give the file's footer. One from the Hub goes into the store, so that it is downloaded by one process only."""
    file = opened.file
    if is_local(file.url) and is_left_to_driver(file.url):  # the stamp is not this copy's
        return pq.read_metadata(opened.stream)
    if (footer := _in_memory.get((file.url, file.stamp))) is None:
        folder, name = opened.footers if file.on_hub else None, key_of(file.origin, file.stamp)
        if (footer := _stored(folder, name) if folder else None) is None:
            footer = pq.read_metadata(opened.stream)
            if folder:
                _store(folder, name, footer)
        if len(_in_memory) >= _MOST_IN_MEMORY:
            _in_memory.clear()
        _in_memory[file.url, file.stamp] = footer
    return footer


def _stored(folder: Folder, name: str) -> pq.FileMetaData | None:
    expected, _, packed = (folder.read_if_there(name) or b"").partition(b"\n")
    if expected != checksum(packed).encode():
        return None
    return pq.read_metadata(pa.BufferReader(pa.input_stream(pa.py_buffer(packed), "zstd").read()))


def _store(folder: Folder, name: str, footer: pq.FileMetaData) -> None:
    sink = pa.BufferOutputStream()
    footer.write_metadata_file(sink)
    packed = pa.compress(sink.getvalue(), "zstd", asbytes=True)
    folder.write(name, checksum(packed).encode(), b"\n", packed, durable=False)
