"""Reading a file from its start: decompression, decoding, and gathering lines into segments."""

import bz2
import contextlib
import io
import lzma
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any

import msgspec
import numpy as np
from isal import igzip, isal_zlib

from tokenblend.errors import DataError
from tokenblend.sources.segments import CHUNK_BYTES, MAX_RECORD_BYTES, OpenFile, Segment, loaded

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

BAD_LINE = b"\0tokenblend:"
"""Starts a line that stands in for a record the reader could not deliver; the reason follows."""


def bad_line(reason: str) -> bytes:
    return BAD_LINE + reason.encode() + b"\n"


OVERSIZED = bad_line(f"the record is over the limit of {MAX_RECORD_BYTES >> 20} MiB")
UNDECODABLE = "not valid UTF-8; if the file has another encoding, set `encoding`"

# All of these read every frame or member, and raise on a cut-off one. `zstandard` does neither.
_OPENERS: dict[str, Callable[[Any], Any]] = {
    "gzip": lambda stream: igzip.open(stream, "rb"),
    "zstd": lambda stream: zstd.open(stream, "rb", options={zstd.DecompressionParameter.window_log_max: 31}),
    "xz": lzma.LZMAFile,
    "bz2": bz2.BZ2File,
}
_DAMAGE: tuple[Any, ...] = (zlib.error, isal_zlib.error, igzip.BadGzipFile, zstd.ZstdError, lzma.LZMAError)


def compression_of(head: bytes) -> str | None:
    if head.startswith(b"\x28\xb5\x2f\xfd") or (head[1:4] == b"\x2a\x4d\x18" and head[0] >> 4 == 5):  # pzstd's
        return "zstd"
    if head.startswith(b"BZh") and head[4:10] in (b"1AY&SY", b"\x17rE8P\x90"):
        return "bz2"
    return {b"\x1f\x8b": "gzip", b"\xfd7": "xz"}.get(head[:2])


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
    opened.stream.seek(0)
    compression, shown = opened.layout.compression, opened.file.shown
    try:
        yield _OPENERS[compression](_SmallReads(opened.stream)) if compression else opened.stream
    except EOFError:
        raise DataError(f"{shown} is cut off: its {compression} data ends early. Copy or download it again.") from None
    except (*_DAMAGE, OSError) as error:
        if not isinstance(error, _DAMAGE) and "Invalid data stream" not in str(error):  # bz2 has no class of its own
            raise
        raise DataError(f"{shown} is damaged or cut off ({compression}: {error}). Copy or download it again.") from None


@contextlib.contextmanager
def decoded(opened: OpenFile) -> Iterator[IO[str]]:
    """The file as text. Bytes that do not decode become lone surrogates, which `record_line` refuses."""
    layout = opened.layout
    encoding = "utf-8-sig" if layout.encoding == "utf-8" else layout.encoding
    with decompressed(opened) as stream:
        text = io.TextIOWrapper(stream, encoding, "surrogateescape", newline=None if layout.crlf else "")
        try:
            yield text
        except UnicodeError as error:
            raise DataError(f"{opened.file.shown} is cut off or is not {layout.encoding}: {error}.") from None
        finally:
            if not stream.closed:
                text.detach()


def bounded_lines(text: IO[str]) -> Iterator[str | None]:
    """None stands for a line past the record limit."""
    while line := text.readline(MAX_RECORD_BYTES):
        if len(line) < MAX_RECORD_BYTES:
            yield line
            continue
        while line and not line.endswith(("\n", "\r")):
            line = text.readline(1 << 20)
        yield None


def record_line(record: dict[str, Any]) -> bytes:
    try:
        line = msgspec.json.encode(record, enc_hook=str) + b"\n"
    except UnicodeEncodeError:
        return bad_line(UNDECODABLE)
    return line if len(line) <= MAX_RECORD_BYTES else OVERSIZED


def raw_line(line: str) -> bytes:
    return line.encode("utf-8", "surrogateescape")


def count_lines(data: bytes) -> int:
    """NumPy is several times faster at this than `bytes.count`."""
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
    """Readers pad a record with one newline per line that it spanned, so these line numbers are the file's."""
    position = lines = 0
    for block in blocks:
        now = opened.stream.tell()
        yield loaded(block, max(0, now - position), lines)
        position, lines = max(now, position), lines + count_lines(block)
