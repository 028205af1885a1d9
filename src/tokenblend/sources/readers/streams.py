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

import msgspec
import numpy as np
from isal import igzip, isal_zlib
from xopen import xopen

from tokenblend.errors import DataError
from tokenblend.sources.remote_file import will_read
from tokenblend.sources.segments import CHUNK_BYTES, MAX_RECORD_BYTES, MAX_RECORD_VALUES, OpenFile, Segment, loaded

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

BAD_LINE = b"\0tokenblend:"
"""Starts a line that stands in for a record the reader could not deliver; the reason follows."""


def bad_line(reason: str) -> bytes:
    return BAD_LINE + reason.encode() + b"\n"


OVERSIZED = bad_line(f"the record is over the limit of {MAX_RECORD_BYTES >> 20} MiB")
_HOLE_LINE = BAD_LINE + b"a run of NUL bytes in a row of "
UNDECODABLE = "not valid UTF-8; if the file has another encoding, set `encoding`"

_NOT_MARKS = bytes(set(range(256)) - set(b'",[{'))
_XOPEN_FORMATS = {"gzip": "gz", "zstd": "zst", "xz": "xz", "bz2": "bz2"}
_DAMAGE: tuple[Any, ...] = (zlib.error, isal_zlib.error, igzip.BadGzipFile, zstd.ZstdError, lzma.LZMAError)


def hole_line(size_bytes: int) -> bytes:
    return b"%b%d bytes\n" % (_HOLE_LINE, size_bytes)


def replaced_bytes(line: bytes) -> int:
    """Give the least size of the record that a line stands in for, where that is known."""
    if line.startswith(_HOLE_LINE) and (size := line[len(_HOLE_LINE) :].partition(b" ")[0][:20]).isdigit():
        return int(size)
    return MAX_RECORD_BYTES if line == OVERSIZED.strip() else 0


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
    will_read(opened.stream, [range(opened.file.size_bytes)], CHUNK_BYTES // 2 if compression else CHUNK_BYTES)
    if not compression:
        yield opened.stream
        return
    try:
        # With any other `threads`, xopen starts a program or a thread.
        yield xopen(cast(IO[bytes], _SmallReads(opened.stream)), "rb", threads=0, format=_XOPEN_FORMATS[compression])
    except EOFError:
        raise DataError(f"{shown} is cut off: its {compression} data ends early. Copy or download it again.") from None
    except (*_DAMAGE, OSError) as error:
        if not isinstance(error, _DAMAGE) and "Invalid data stream" not in str(error):  # bz2 has no class of its own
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
    while (held := [text.readline(MAX_RECORD_BYTES)])[0]:
        if len(held[0]) < MAX_RECORD_BYTES:
            yield held.pop()
            continue
        rest = held.pop()[-1]
        yield None
        while rest and not rest.endswith(("\n", "\r")):
            rest = text.readline(1 << 20)


def record_line(record: dict[str, Any]) -> bytes:
    try:
        line = msgspec.json.encode(record, enc_hook=str)
    except UnicodeEncodeError:
        return bad_line(UNDECODABLE)
    return line + b"\n" if len(line) < MAX_RECORD_BYTES else OVERSIZED


def has_too_many_values(json_text: bytes) -> bool:
    """Count the commas and opening brackets outside strings, since parsing is what would run out of memory."""
    if len(json_text) <= MAX_RECORD_VALUES:
        return False
    marks = json_text.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_MARKS)
    is_quote = np.frombuffer(marks, np.uint8) == ord('"')
    is_text = np.logical_xor.accumulate(is_quote) | is_quote
    return len(marks) - int(np.count_nonzero(is_text)) > MAX_RECORD_VALUES


def raw_line(line: str) -> bytes:
    return line.encode("utf-8", "surrogateescape")


def count_lines(data: bytes) -> int:
    """Count the lines, with or without a final newline. NumPy is several times faster at it than `bytes.count`."""
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) == 10)) + (data[-1:] not in b"\n")


def gather(lines: Iterable[bytes]) -> Iterator[bytes]:
    block: list[bytes] = []
    size = 0
    for line in lines:
        block.append(line)
        size += len(line)
        if size >= CHUNK_BYTES:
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
