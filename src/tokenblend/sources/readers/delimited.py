"""Reads CSV and TSV, as programs and spreadsheets write them."""

import csv
import itertools
from collections.abc import Iterable, Iterator

from tokenblend.errors import DataError
from tokenblend.sources.readers.fields import missing_field, without_idle_fields
from tokenblend.sources.readers.streams import (
    as_segments,
    bad_line,
    bounded_lines,
    decoded,
    gather,
    record_line,
    with_filter_lines,
)
from tokenblend.sources.segments import MAX_RECORD_BYTES, OpenFile, Segment, Strand, whole_file
from tokenblend.wording import some_of

_TITLE_LINES = 20


def strands(opened: OpenFile) -> tuple[Strand, ...]:
    return whole_file(opened)


def segments(opened: OpenFile, strand: Strand) -> Iterator[Segment]:
    csv.field_size_limit(MAX_RECORD_BYTES)
    with decoded(opened) as text:
        filter_lines: list[bytes] = []
        records = _records(opened, bounded_lines(text), filter_lines)
        yield from with_filter_lines(as_segments(opened, gather(records)), filter_lines)


def _records(opened: OpenFile, lines: Iterator[str | None], filter_lines: list[bytes]) -> Iterator[bytes]:
    head = list(itertools.islice(lines, _TITLE_LINES))
    if not any(line is None or line.strip() for line in head):
        return
    skipped, delimiter, header = _find_header(opened, [line or "" for line in head])
    names = [_column_name(cell) for cell in header]
    reading = opened.reading
    columns, beside, filtered = (
        {field: names.index(_column_name(field)) for field in fields if _column_name(field) in names}
        for fields in (
            reading.delivered,
            reading.beside,
            names if opened.filter_fields is None else opened.filter_fields,
        )
    )
    filter_lines.append(b"\n" * skipped)
    yield b"\n" * skipped
    spaced = len(header) > 1 and all(cell.startswith(" ") for cell in header[1:])  # "a, b, c"
    body = _within_limit(itertools.chain(head[skipped:], lines))
    quote = '"' if opened.reading.quoted else None
    rows = csv.reader(body, delimiter=delimiter, strict=True, skipinitialspace=spaced, quotechar=quote)
    done = 0
    try:
        for row in rows:
            if (
                not any(row)
                or row == header
                or row == ["\x1a"]
                or (len(row) < len(header) and not "".join(row).strip())
            ):
                line = filter_line = b"\n"
            elif len(row) <= max(columns.values()) or any(row[len(header) :]):
                line = filter_line = bad_line(
                    f"the row has {len(row)} cells and the header {len(header)}; check its quotes"
                )
            else:
                record = {field: row[column] for field, column in (columns | beside).items() if column < len(row)}
                line = record_line(without_idle_fields(record, reading, beside) if beside else record)
                cells = {field: row[column] or None for field, column in filtered.items() if column < len(row)}
                filter_line = record_line(cells) if cells else b"{}\n"
            padding = b"\n" * (rows.line_num - done - 1)
            filter_lines.append(filter_line + padding)
            yield line + padding
            done = rows.line_num
    except csv.Error as error:
        raise DataError(
            f"{opened.file.shown}, line {skipped + done + 1}: the row is cut off or wrongly quoted ({error}). "
            "If quotes are ordinary text in this file, set `quoted: false`."
        ) from None


def _within_limit(lines: Iterable[str | None]) -> Iterator[str]:
    for line in lines:
        if line is None:  # quoting makes it unsafe to go on from the next line
            raise csv.Error(f"a line is over {MAX_RECORD_BYTES >> 20} MiB")
        yield line


def _column_name(name: str) -> str:
    return name.strip(' \t\xa0\ufeff"').casefold()


def _find_header(opened: OpenFile, head: list[str]) -> tuple[int, str, list[str]]:
    """Find the first line that names the wanted columns. Returns its number, its delimiter and its cells."""
    fields = (*opened.reading.fields, *opened.reading.template_fields)
    delimiters = "\t,;|" if opened.layout.format == "tsv" else ",;\t|"
    first: list[str] = []
    widest = dict.fromkeys(delimiters, 0)
    for number, line in enumerate(head, 1):
        splits = {delimiter: next(csv.reader([line], delimiter=delimiter), []) for delimiter in delimiters}
        first = first or max(splits.values(), key=len)
        for delimiter, cells in splits.items():
            names = [_column_name(cell) for cell in cells]
            counts = {field: names.count(_column_name(field)) for field in fields}
            filled = sum(map(bool, cells))
            follows_a_table, widest[delimiter] = filled <= widest[delimiter], max(filled, widest[delimiter])
            if follows_a_table:  # a title is narrower than the header, so this is a row that happens to hold the name
                continue
            if max(counts.values()) > 1:
                raise DataError(f"{opened.file.shown}, line {number}: two columns have the wanted name. Rename one.")
            if not missing_field(opened.reading, {field for field in fields if counts[field]}.__contains__):
                return number, delimiter, cells
    raise DataError(
        f"{opened.file.shown} has no column `{'`, `'.join(fields)}`. Its first row has: "
        f"{some_of((ascii(cell[:40]) for cell in first), 30)}. Set `content_field` to one of them, or add a header row."
    )
