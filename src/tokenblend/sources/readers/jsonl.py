"""Reads JSON Lines. Segment k holds the lines that start in bytes [k, k + 1) x 2 MiB, compressed or not."""

from collections.abc import Iterator
from typing import IO

from tokenblend.limits import LIMITS
from tokenblend.sources.readers.streams import as_segments, bounded_lines, decoded, decompressed, gather
from tokenblend.sources.record_lines import OVERSIZED, count_lines, raw_line
from tokenblend.sources.remote_file import will_read
from tokenblend.sources.segments import OpenFile, ReadRange, Segment, loaded, whole_file


def read_ranges(opened: OpenFile) -> tuple[ReadRange, ...] | None:
    layout = opened.layout
    return whole_file(opened) if layout.compression or layout.encoding != "utf-8" else None


def segments(opened: OpenFile, read_range: ReadRange) -> Iterator[Segment]:
    if opened.layout.encoding != "utf-8":
        with decoded(opened) as text:
            lines = (OVERSIZED if line is None else raw_line(line) for line in bounded_lines(text))
            yield from as_segments(opened, gather(lines))
    elif opened.layout.compression:
        with decompressed(opened) as stream:
            yield from as_segments(opened, _blocks(stream))
    else:
        start = read_range.start * LIMITS.chunk_bytes
        size = min(LIMITS.chunk_bytes, opened.file.size_bytes - start)
        will_read(opened.stream, [range(max(start - 1, 0), start + size)], size + 1)
        yield loaded(lines_starting_in(opened.stream, start, start + size), size, None if start else 0)


def lines_starting_in(stream: IO[bytes], start: int, end: int) -> bytes:
    stream.seek(max(start - 1, 0))
    if start:
        stream.readline(end - start + 1)
    if stream.tell() >= end:
        return b""
    return _finish_line(stream, stream.read(end - stream.tell()))[0]


def count_lines_between(stream: IO[bytes], start: int, end: int) -> int:
    """Count the lines that start in a range of bytes."""
    position = stream.seek(max(start - 1, 0))
    sizes = (min(LIMITS.chunk_bytes, end - 1 - at) for at in range(position, end - 1, LIMITS.chunk_bytes))
    newlines = sum(count_lines(stream.read(size) + b".") - 1 for size in sizes)
    return newlines + 1 if start == 0 < end else newlines  # no newline comes before the first line


def _blocks(stream: IO[bytes]) -> Iterator[bytes]:
    position = 0
    while data := stream.read(LIMITS.chunk_bytes - position % LIMITS.chunk_bytes):
        block, more_bytes = _finish_line(stream, data)
        position += len(data) + more_bytes
        while block.endswith(OVERSIZED) and (rest := stream.readline(1 << 20)):
            position += len(rest)
            if rest.endswith(b"\n"):
                break
        yield block


def _finish_line(stream: IO[bytes], data: bytes) -> tuple[bytes, int]:
    """Complete the last line of `data`. Also returns how many more bytes that read."""
    if data.endswith(b"\n"):
        return data, 0
    line_start = data.rfind(b"\n") + 1
    parts, room = [data], LIMITS.record_bytes - (len(data) - line_start)
    while room and (part := stream.readline(min(room, 1 << 20))):
        parts.append(part)
        room -= len(part)
        if part.endswith(b"\n"):
            break
    more_bytes = sum(map(len, parts)) - len(data)
    fits = room or parts[-1].endswith(b"\n")
    return (b"".join(parts) if fits else data[:line_start] + OVERSIZED), more_bytes
