"""Reads Arrow IPC: the file format (Feather 2), and the stream format that `datasets` saves."""

import io
import itertools
import mmap
import operator
from collections.abc import Iterator
from typing import IO

import numpy as np
import pyarrow as pa

from tokenblend.errors import DataError
from tokenblend.limits import LIMITS
from tokenblend.sources.files import read_bytes_between
from tokenblend.sources.readers.table_segments import SegmentRows, own_bytes, row_bytes
from tokenblend.sources.readers.tables import naming_damage, read_columns, wanted_columns
from tokenblend.sources.remote_file import will_read
from tokenblend.sources.segments import OpenFile, ReadRange, Segment, whole_file

_FRAME_MARKS = (0x184D2204, 0xFD2FB528)  # LZ4 and zstd
_HEAD_BYTES = 1 << 20
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


class _BatchStream(io.RawIOBase):
    """Bounds the memory of record batches, each of which pyarrow reads with one call and decompresses whole.

    It maps a large batch of a local file in place of reading it, and refuses one that would have to be held.
    """

    def __init__(self, opened: OpenFile) -> None:
        self._file = opened.file
        self._stream: IO[bytes] = opened.stream
        self._mapped: mmap.mmap | None = None

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._stream.seek(offset, whence)

    def tell(self) -> int:
        return self._stream.tell()

    def read_buffer(self, size: int) -> bytes | memoryview:
        data: bytes | memoryview
        start = self.tell()
        size = max(0, min(size, self._file.size_bytes - start))
        # Neither a remote file can be mapped, nor a Dask worker's own copy, which is checksummed as it is read.
        if size > LIMITS.large_arrow_batch_bytes and isinstance(getattr(self._stream, "raw", None), io.FileIO):
            self._mapped = self._mapped or mmap.mmap(self._stream.fileno(), 0, access=mmap.ACCESS_READ)
            data = memoryview(self._mapped)[start : self.seek(start + size)]
        else:
            self._check(size)
            data = self._stream.read(size)
        if _decompressed_bytes(data[:_HEAD_BYTES]):
            self._check(len(data))
            self._check(_decompressed_bytes(data))
        return data

    def read(self, size: int = -1) -> bytes:
        return self._stream.read(size)

    def release(self) -> None:
        """Give back the pages that have been touched. They come from the file again if they are needed."""
        if self._mapped:
            self._mapped.madvise(mmap.MADV_DONTNEED)

    def _check(self, size_bytes: int) -> None:
        if size_bytes > LIMITS.arrow_batch_bytes:
            raise DataError(
                f"{self._file.shown} has a record batch of over {LIMITS.arrow_batch_bytes >> 20} MiB. "
                "Save it in smaller batches, such as with `max_chunksize=1000`, or as Parquet."
            )


def _decompressed_bytes(data: bytes | memoryview) -> int:
    """Add up the compressed buffers. Each starts at a multiple of 8, with its full size and then its codec's mark."""
    words = np.frombuffer(data, "<i8", len(data) // 8)
    marks = words.view("<u4")[2::2]
    sizes = words[:-1][(marks == _FRAME_MARKS[0]) | (marks == _FRAME_MARKS[1])]
    return int(sizes[(sizes > 0) & (sizes < 1 << 40)].sum())


def read_ranges(opened: OpenFile) -> tuple[ReadRange, ...]:
    return whole_file(opened)


def _check_without_marker(opened: OpenFile, bounded: _BatchStream) -> None:
    """A stream may simply end. Raise if it ends within a message, even one that a sample would not reach.

    A cut between two messages shows only in the files of `datasets`, which always writes the marker.
    """
    opened.stream.seek(0)
    messages = pa.ipc.MessageReader.open_stream(pa.PythonFile(bounded, "r"))
    first = next(messages, None)
    if first is None or first.type != "schema" or b"huggingface" in (pa.ipc.read_schema(first).metadata or {}):
        raise DataError(f"{opened.file.shown} is cut off: it has no end marker. Copy or save it again.")
    end = bounded.tell()
    for _ in messages:
        end = bounded.tell()
        bounded.release()
    if end != opened.file.size_bytes:  # pyarrow takes zeros, as a download leaves them, for an end marker
        raise pa.ArrowInvalid(f"its last whole message ends at byte {end:,}")


def _nothing_follows(opened: OpenFile) -> Iterator[pa.RecordBatch]:
    """pyarrow stops in silence at the first end marker, or at zeros in place of a message."""
    if (end := opened.stream.tell()) != opened.file.size_bytes:
        raise pa.ArrowInvalid(f"its stream ends at byte {end:,}, and more follows")
    yield from ()


def _batches(opened: OpenFile, bounded: _BatchStream) -> Iterator[pa.RecordBatch]:
    stream, size = opened.stream, opened.file.size_bytes
    batches: Iterator[pa.RecordBatch]
    if read_bytes_between(stream, 0, 6) == b"ARROW1":
        reader = pa.ipc.open_file(pa.PythonFile(bounded, "r"))
        batches = map(reader.get_batch, range(reader.num_record_batches))
    else:
        if read_bytes_between(stream, max(0, size - 8), size) != _END_OF_STREAM:
            _check_without_marker(opened, bounded)
        stream.seek(0)
        reader = pa.ipc.open_stream(pa.PythonFile(bounded, "r"))
        batches = itertools.chain(reader, _nothing_follows(opened))
    will_read(stream, [range(size)], LIMITS.chunk_bytes)
    columns = read_columns(opened, reader.schema)
    return filter(len, map(operator.methodcaller("select", columns), batches))  # a generator would hold its batch


def _copies(part: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
    """Copy rows a few at a time, or they would keep their large batch alive beside the next."""
    step = max(1, len(part) * LIMITS.chunk_bytes // (own_bytes(part) + 1))
    return (pa.concat_batches([part.slice(start, step)]) for start in range(0, len(part), step))


def segments(opened: OpenFile, read_range: ReadRange) -> Iterator[Segment]:
    with naming_damage(opened):
        stream = _BatchStream(opened)
        batches = _batches(opened, stream)
        batch = next(batches, None)
        if batch is None:
            return
        columns = wanted_columns(opened, batch.schema)
        # The cut decides the chunks' keys, so it does not depend on the fields beside the content.
        content = wanted_columns(opened, batch.schema, with_beside=False)
        content_bytes = batch.select(content).nbytes
        step = max(1, min(len(batch) * LIMITS.chunk_bytes // max(content_bytes, 1), 1 << 16))
        stored_per_byte = stream.tell() / max(batch.select(columns).nbytes, 1)
        gathered, stored_bytes, room_bytes = SegmentRows(opened, 0), 0, LIMITS.arrow_segment_bytes
        while batch is not None:
            is_large, start = batch.get_total_buffer_size() > LIMITS.large_arrow_batch_bytes, 0
            while start < len(batch):
                part = batch.slice(start, step - (gathered.first_row + gathered.count) % step)
                ends = row_bytes(pa.table(part.select(content))).cumsum()
                part = part.slice(0, int(ends.searchsorted(room_bytes)) + 1)
                stored_bytes += part.select(columns).nbytes
                start, room_bytes = start + len(part), room_bytes - int(ends[len(part) - 1])
                for rows in _copies(part) if is_large else [part]:
                    gathered.add(rows)
                    stream.release()
                end = gathered.first_row + gathered.count
                if end % step == 0 or room_bytes <= 0:
                    yield gathered.segment(int(stored_bytes * stored_per_byte))
                    gathered, stored_bytes, room_bytes = SegmentRows(opened, end), 0, LIMITS.arrow_segment_bytes
            del batch, part, rows
            batch = next(batches, None)
        if gathered.count:
            yield gathered.segment(int(stored_bytes * stored_per_byte))
