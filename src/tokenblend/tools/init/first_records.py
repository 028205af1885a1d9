"""Reads a file's first records with all their fields, before it is known which one is wanted."""

import csv
import dataclasses
import itertools
from collections import Counter
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from tokenblend.documents.records import parse_records, split_lines
from tokenblend.errors import DataError
from tokenblend.sources.files import InputFile, read_bytes_between
from tokenblend.sources.read_loop import open_file, segments_of
from tokenblend.sources.readers.streams import bounded_lines, decoded
from tokenblend.sources.readers.tables import naming_damage
from tokenblend.sources.segments import OpenFile
from tokenblend.store.chunks import Tally
from tokenblend.store.options import Reading

_MOST_RECORDS = 200
_HEAD_LINES = 40
_NO_FIELD = Reading((), "text", None, None, "file", delimiter_id=0, gpt2_implied=False, quoted=True)


def first_records(file: InputFile, records_field: str | None = None) -> list[dict[str, Any]] | None:
    """Give the first records, or None for plain text. A bare text or list of messages comes as the field `text`."""
    with open_file(file, msgspec.structs.replace(_NO_FIELD, records_field=records_field), None) as opened:
        if opened.layout.format == "text":
            return None
        if opened.layout.format in ("csv", "tsv", "json"):  # these readers find their way by a field
            field = "text" if opened.layout.format == "json" else _a_column(head_lines(opened))
            reading = msgspec.structs.replace(opened.reading, fields=(field,), content_field=field)
            opened = dataclasses.replace(opened, reading=reading)
        elif opened.layout.format in ("parquet", "arrow"):
            opened = dataclasses.replace(opened, filter_fields=_columns_without_bytes(opened))
        segment = next(segments_of(opened), None)
        data = segment.filter_lines() if segment else b""
    lines = list(itertools.islice(filter(bytes.strip, split_lines(data)), _MOST_RECORDS))
    tally = Tally()
    records = parse_records(lines, True, (), tally)
    records = records or parse_records(lines, True, ("text",), Tally(), takes_bare=True)
    if not records:
        raise DataError(f"its first record is bad: {tally.bad[0].reason}" if tally.bad else "it holds no record")
    return list(records.values())


def _columns_without_bytes(opened: OpenFile) -> tuple[str, ...]:
    """Leave out pictures and digests, which are large or would make their row a bad record."""
    with naming_damage(opened):
        if opened.layout.format == "parquet":
            schema = pq.read_schema(opened.stream)
        else:
            is_file = read_bytes_between(opened.stream, 0, 6) == b"ARROW1"
            opened.stream.seek(0)
            schema = (pa.ipc.open_file if is_file else pa.ipc.open_stream)(opened.stream).schema
    return tuple(column.name for column in schema if "binary" not in str(column.type))


def first_lines(file: InputFile) -> list[str]:
    with open_file(file, _NO_FIELD) as opened:
        return head_lines(opened)


def head_lines(opened: OpenFile) -> list[str]:
    with decoded(opened) as text:
        return [line or "" for line in itertools.islice(bounded_lines(text), _HEAD_LINES)]


def _a_column(lines: list[str]) -> str:
    """Name one column of a table. Its header is the first full row, under the delimiter that gives even rows."""
    tables = []
    for delimiter in ",\t;|":
        try:
            rows = [row for row in csv.reader(lines, delimiter=delimiter) if any(map(str.strip, row))]
        except csv.Error:
            continue
        for width, count in Counter(map(len, rows)).most_common(1):
            # pandas leaves the first name empty.
            full = [row for row in rows if len(row) == width and all(map(str.strip, row[1:]))]
            tables.append((width > 1 and 2 * count > len(rows), count if width > 1 else 0, (full or rows)[0]))
    if not tables:
        raise DataError("holds no record")
    even = [table for table in tables if table[0]]
    return next(filter(str.strip, max(even, key=lambda table: table[1])[2] if even else tables[0][2]))
