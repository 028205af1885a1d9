"""Reads plain text: a document per file, per paragraph or per line."""

import io
from collections.abc import Iterator
from typing import IO

from tokenblend.errors import DataError
from tokenblend.limits import LIMITS
from tokenblend.sources.readers.streams import as_segments, bounded_lines, decoded, gather
from tokenblend.sources.record_lines import HOLE, OVERSIZED, hole_line, record_line
from tokenblend.sources.segments import OpenFile, ReadRange, Segment, whole_file


def read_ranges(opened: OpenFile) -> tuple[ReadRange, ...]:
    return whole_file(opened)


def segments(opened: OpenFile, read_range: ReadRange) -> Iterator[Segment]:
    if len(opened.reading.fields) + len(opened.reading.template_fields) > 1 and not opened.reading.map:
        raise DataError(f"{opened.file.shown} is plain text, so it has no prompt and response fields, nor any others.")
    records = {"file": _whole, "paragraph": _paragraphs, "line": _lines}[opened.reading.text_unit]
    with decoded(opened) as text:
        yield from as_segments(opened, gather(records(opened, text)))


def _record(opened: OpenFile, document: str) -> bytes:
    field = "text" if opened.reading.map else opened.reading.delivered[0]
    return hole_line(len(document)) if HOLE in document else record_line({field: document})


def _whole(opened: OpenFile, text: IO[str]) -> Iterator[bytes]:
    if (line := _record(opened, text.read(LIMITS.record_bytes))) == OVERSIZED:
        raise DataError(
            f"{opened.file.shown} is over the {LIMITS.record_bytes >> 20} MiB that one document may have. "
            "Set `text_unit` to `paragraph` or `line`."
        )
    yield line


def _lines(opened: OpenFile, text: IO[str]) -> Iterator[bytes]:
    for line in bounded_lines(text):
        if line is None:
            yield OVERSIZED
        else:
            yield _record(opened, line.rstrip("\r\n")) if line.strip() else b"\n"


def _paragraphs(opened: OpenFile, text: IO[str]) -> Iterator[bytes]:
    held = io.StringIO(newline="")  # a list of short lines would take 30 times their size
    lines = size = 0

    def paragraph() -> bytes:
        record = OVERSIZED if size >= LIMITS.record_bytes else _record(opened, held.getvalue().rstrip("\r\n"))
        return record + b"\n" * (lines - 1) if lines else b""

    for line in bounded_lines(text):
        if line is not None and not line.strip():
            record, held, lines, size = paragraph(), io.StringIO(newline=""), 0, 0
            yield record + b"\n"
            continue
        lines, size = lines + 1, size + (LIMITS.record_bytes if line is None else len(line))
        if line and size < LIMITS.record_bytes:
            held.write(line)
    if lines:
        record, held = paragraph(), io.StringIO()
        yield record
