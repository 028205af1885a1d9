"""Reads a file from its start: decompresses it, decodes it, and gathers its lines into segments."""

import contextlib
import dataclasses
import functools
import io
import lzma
import sys
import zlib
from collections.abc import Iterable, Iterator
from typing import IO, Any, cast

from isal import igzip, isal_zlib
from xopen import xopen

from tokenblend.errors import DataError
from tokenblend.limits import LIMITS
from tokenblend.sources.record_lines import count_lines
from tokenblend.sources.remote_file import will_read
from tokenblend.sources.segments import OpenFile, Segment, loaded

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd


_XOPEN_FORMATS = {"gzip": "gz", "zstd": "zst", "xz": "xz", "bz2": "bz2"}
DAMAGE: tuple[Any, ...] = (zlib.error, isal_zlib.error, igzip.BadGzipFile, zstd.ZstdError, lzma.LZMAError)


class _SmallReads(io.RawIOBase):
    """Keeps a decompressor from reading far ahead, so that the file position says what a segment cost."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._stream.read(min(len(buffer), 32 << 10))
        buffer[: len(data)] = data
        return len(data)


@contextlib.contextmanager
def decompressed(opened: OpenFile) -> Iterator[IO[bytes]]:
    """Open the file's content as bytes, and name the file if its compressed data is cut off or damaged."""
    opened.stream.seek(0)
    compression, shown = opened.layout.compression, opened.file.shown
    will_read(
        opened.stream, [range(opened.file.size_bytes)], LIMITS.chunk_bytes // 2 if compression else LIMITS.chunk_bytes
    )
    if not compression:
        yield opened.stream
        return
    try:
        # With any other `threads`, xopen starts a program or a thread.
        yield xopen(cast(IO[bytes], _SmallReads(opened.stream)), "rb", threads=0, format=_XOPEN_FORMATS[compression])
    except EOFError:
        raise DataError(f"{shown} is cut off: its {compression} data ends early. Copy or download it again.") from None
    except (*DAMAGE, OSError) as error:
        if not isinstance(error, DAMAGE) and "Invalid data stream" not in str(error):  # bz2 has no class of its own
            raise
        raise DataError(f"{shown} is damaged or cut off ({compression}: {error}). Copy or download it again.") from None


@contextlib.contextmanager
def decoded(opened: OpenFile) -> Iterator[IO[str]]:
    """Open the file as text. Bytes that do not decode become lone surrogates, which `record_line` refuses."""
    layout = opened.layout
    encoding = "utf-8-sig" if layout.encoding == "utf-8" else layout.encoding
    with decompressed(opened) as stream:
        text = io.TextIOWrapper(stream, encoding, "surrogateescape", newline=None if layout.crlf else "")
        try:
            yield text
        except UnicodeError as error:
            raise DataError(
                f"{opened.file.shown} is cut off or is not {layout.encoding}: {error}. Copy it again or set `encoding`."
            ) from None
        finally:
            if not stream.closed:
                text.detach()


def bounded_lines(text: IO[str]) -> Iterator[str | None]:
    """Yield each line, or None for one that is over the record limit."""
    # In a list, so that a long line is not held here while the caller works on it.
    while (held := [text.readline(LIMITS.record_bytes)])[0]:
        if len(held[0]) < LIMITS.record_bytes:
            yield held.pop()
            continue
        rest = held.pop()[-1]
        yield None
        while rest and not rest.endswith(("\n", "\r")):
            rest = text.readline(1 << 20)


def gather(lines: Iterable[bytes]) -> Iterator[bytes]:
    block: list[bytes] = []
    size = 0
    for line in lines:
        block.append(line)
        size += len(line)
        if size >= LIMITS.chunk_bytes:
            yield b"".join(block)
            block, size = [], 0
    if block:
        yield b"".join(block)


def as_segments(opened: OpenFile, blocks: Iterable[bytes]) -> Iterator[Segment]:
    """Make a segment of each block. Readers pad a record to the lines that it spanned, so line numbers stay true."""
    position = lines = 0
    for block in blocks:
        now = opened.stream.tell()
        yield loaded(block, max(0, now - position), lines)
        position, lines = max(now, position), lines + count_lines(block)


def with_filter_lines(segments: Iterable[Segment], lines: list[bytes]) -> Iterator[Segment]:
    """Give each segment what was appended to `lines` while its records were gathered."""
    for segment in segments:
        joined = b"".join(lines)
        lines.clear()
        yield dataclasses.replace(segment, load_filter_fields=functools.partial(bytes, joined))
