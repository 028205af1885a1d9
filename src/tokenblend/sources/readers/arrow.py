"""Reads Arrow IPC: the file format (Feather 2), and the stream format that `datasets` saves."""

import itertools
from collections.abc import Iterator

import pyarrow as pa

from tokenblend.errors import DataError
from tokenblend.sources.files import read_range
from tokenblend.sources.readers.tables import (
    naming_damage,
    read_columns,
    regroup,
    table_segment,
    wanted_columns,
)
from tokenblend.sources.remote_file import will_read
from tokenblend.sources.segments import CHUNK_BYTES, OpenFile, Segment, Strand, whole_file

_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


def strands(opened: OpenFile) -> tuple[Strand, ...]:
    return whole_file(opened)


def _batches(opened: OpenFile) -> Iterator[pa.RecordBatch]:
    stream, size = opened.stream, opened.file.size_bytes
    if read_range(stream, 0, 6) == b"ARROW1":
        reader = pa.ipc.open_file(stream)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    else:
        # pyarrow takes a stream that was cut between two batches for a whole one.
        if read_range(stream, max(0, size - 8), size) != _END_OF_STREAM:
            raise DataError(f"{opened.file.shown} is cut off: it has no end marker. Copy or save it again.")
        stream.seek(0)
        batches = reader = pa.ipc.open_stream(stream)
    will_read(stream, [range(size)], CHUNK_BYTES)
    columns = read_columns(opened, reader.schema)
    return (batch.select(columns) for batch in batches if batch.num_rows)


def segments(opened: OpenFile, strand: Strand) -> Iterator[Segment]:
    with naming_damage(opened):
        batches = _batches(opened)
        if (first := next(batches, None)) is None:
            return
        # The fields beside the content have no say in the cut, which decides the chunks' keys.
        content_bytes = first.select(wanted_columns(opened, first.schema, with_beside=False)).nbytes
        step = max(1, min(first.num_rows * CHUNK_BYTES // max(content_bytes, 1), 1 << 16))
        columns = wanted_columns(opened, first.schema)
        stored_per_byte = opened.stream.tell() / max(first.select(columns).nbytes, 1)
        for number, table in enumerate(regroup(itertools.chain([first], batches), step)):
            yield table_segment(opened, table, int(table.select(columns).nbytes * stored_per_byte), number * step)
