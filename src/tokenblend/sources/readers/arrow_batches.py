"""Bounds the memory of Arrow's record batches. pyarrow reads each with one call, and decompresses it whole."""

import io
import mmap
from typing import IO

import numpy as np

from tokenblend.errors import DataError
from tokenblend.limits import LIMITS
from tokenblend.sources.segments import OpenFile

_FRAME_MARKS = (0x184D2204, 0xFD2FB528)  # LZ4 and zstd
_HEAD_BYTES = 1 << 20


class BatchStream(io.RawIOBase):
    """Maps a large batch of a local file in place of reading it, and refuses one that would have to be held."""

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
                "Save it in smaller "
                "batches, such as with `max_chunksize=1000`, or as Parquet."
            )


def _decompressed_bytes(data: bytes | memoryview) -> int:
    """Add up the compressed buffers. Each starts at a multiple of 8, with its full size and then its codec's mark."""
    words = np.frombuffer(data, "<i8", len(data) // 8)
    marks = words.view("<u4")[2::2]
    sizes = words[:-1][(marks == _FRAME_MARKS[0]) | (marks == _FRAME_MARKS[1])]
    return int(sizes[(sizes > 0) & (sizes < 1 << 40)].sum())
