"""Reads CSV and TSV, as programs and spreadsheets write them."""

import csv
import dataclasses
import functools
import itertools
from collections.abc import Iterator

from tokenblend.errors import DataError
from tokenblend.sources.readers.fields import missing_field, without_idle_fields
from tokenblend.sources.readers.streams import as_segments, bounded_lines, decoded, gather, with_filter_lines
from tokenblend.sources.record_lines import bad_line, hole_line, record_line
from tokenblend.sources.segments import (
    MAX_RECORD_BYTES,
    MAX_RECORD_VALUES,
    OddRows,
    OpenFile,
    Segment,
    Strand,
    whole_file,
)
from tokenblend.wording import some_of

_TITLE_LINES = 20
_HEAD_CHARS = 1 << 20
_MOST_ROW_CHARS = MAX_RECORD_BYTES // 2
"""`csv` holds a row three times, at up to four bytes a character."""
_HOLE = "\0" * 512
"""What a lost disk block reads as. In a column that is not wanted, it would swallow rows unseen."""


def strands(opened: OpenFile) -> tuple[Strand, ...]:
    return whole_file(opened)


def segments(opened: OpenFile, strand: Strand) -> Iterator[Segment]:
    csv.field_size_limit(MAX_RECORD_BYTES)
    with decoded(opened) as text:
        table = _Table(opened)
        records = table.records(bounded_lines(text))
        for segment in with_filter_lines(as_segments(opened, gather(records)), table.filter_lines):
            yield dataclasses.replace(segment, odd_rows=table.take_odd_rows(segment.first_line or 0))


class _Table:
    """Turns rows into JSON Lines, and collects what else a segment says of its rows."""

    def __init__(self, opened: OpenFile) -> None:
        self.opened = opened
        self.filter_lines: list[bytes] = []
        self._empty_rows = 0
        self._header_lines: list[int] = []
        self._short_lines: list[int] = []
        self._lines_done = self._lines_read = self._row_chars = self._row_cells = 0

    def take_odd_rows(self, first_line: int) -> OddRows | None:
        """Count the odd rows since the last call."""
        empty, headers, short = self._empty_rows, self._header_lines, self._short_lines
        self._empty_rows, self._header_lines, self._short_lines = 0, [], []
        first_header, first_short = (lines[0] - first_line if lines else 0 for lines in (headers, short))
        return (
            OddRows(empty, len(headers), first_header, len(short), first_short) if empty or headers or short else None
        )

    def records(self, lines: Iterator[str | None]) -> Iterator[bytes]:
        head = _head(lines)
        if not any(line is None or line.strip() for line in head):
            return
        self._read_header([(line or "")[:_HEAD_CHARS] for line in head])
        self.filter_lines.append(b"\n" * self._lines_done)
        yield b"\n" * self._lines_done
        body = map(self._within_limits, itertools.chain(iter(head[self._lines_done :]), lines))
        del head
        spaced = len(self._header) > 1 and all(cell.startswith(" ") for cell in self._header[1:])  # "a, b, c"
        quote = '"' if self.opened.reading.quoted else None
        reader = functools.partial(
            csv.reader, body, delimiter=self._delimiter, strict=True, skipinitialspace=spaced, quotechar=quote
        )
        rows = map(self._lines_of, reader())
        try:
            while pair := next(rows, None):
                if self._row_chars > _HEAD_CHARS:  # a reader keeps four bytes for each character of its longest cell
                    rows = map(self._lines_of, reader())
                padding = b"\n" * (self._lines_read - self._lines_done - 1)
                self._lines_done, self._row_chars, self._row_cells = self._lines_read, 0, 0
                self.filter_lines.append(pair[1] + padding)
                yield pair[0] + padding
        except csv.Error as error:
            raise DataError(
                f"{self.opened.file.shown}, line {self._lines_done + 1}: the row is cut off or wrongly quoted "
                f"({error}). If quotes are ordinary text in this file, set `quoted: false`."
            ) from None

    def _read_header(self, head: list[str]) -> None:
        opened = self.opened
        self._lines_done, self._delimiter, self._header = _find_header(opened, head)
        self._lines_read = self._lines_done
        self._names = names = [_column_name(cell) for cell in self._header]
        self._columns, self._beside, self._filtered = (
            {field: names.index(_column_name(field)) for field in fields if _column_name(field) in names}
            for fields in (
                opened.reading.delivered,
                opened.reading.beside,
                names if opened.filter_fields is None else opened.filter_fields,
            )
        )
        self._wanted, self._last_column = list((self._columns | self._beside).items()), max(self._columns.values())

    def _within_limits(self, line: str | None) -> str:
        """Pass on a line of the current row. Quoting makes it unsafe to skip a row and go on from the next line."""
        self._lines_read += 1
        self._row_chars += len(line or "")
        if line is None or self._row_chars > _MOST_ROW_CHARS:
            raise csv.Error(f"it is over the limit of {_MOST_ROW_CHARS:,} characters")
        if self._row_chars > MAX_RECORD_VALUES:
            self._row_cells += line.count(self._delimiter)
            if self._row_cells > MAX_RECORD_VALUES:
                raise csv.Error(f"it has over {MAX_RECORD_VALUES:,} separators")
        return line

    def _lines_of(self, row: list[str]) -> tuple[bytes, bytes]:
        """Give a row's line of content, and its line for the filter."""
        header, beside = self._header, self._beside
        if self._row_chars >= len(_HOLE) and any(_HOLE in cell for cell in row):
            return hole_line(self._row_chars), hole_line(self._row_chars)
        if not any(row) or (len(row) < len(header) and not "".join(row).strip()):
            self._empty_rows += 1
        elif row == header:
            self._header_lines.append(self._lines_done)
        elif row != ["\x1a"]:
            if len(row) <= self._last_column or any(row[len(header) :]):
                line = bad_line(f"the row has {len(row)} cells and the header {len(header)}; check its quotes")
                return line, line
            if any(header[len(row) :]):
                self._short_lines.append(self._lines_done)
            record = {field: row[column] for field, column in self._wanted if column < len(row)}
            line = record_line(without_idle_fields(record, self.opened.reading, beside) if beside else record)
            if row[0].startswith("\ufeff") and list(map(_column_name, row)) == self._names:
                # The header of a file that was appended. Spaces keep the later segments where they have always been.
                self._header_lines.append(self._lines_done)
                return b"\n".rjust(len(line)), b"\n"
            if not self._filtered:
                return line, b"{}\n"
            cells = {field: row[column] or None for field, column in self._filtered.items() if column < len(row)}
            return line, record_line(cells) if cells else b"{}\n"
        return b"\n", b"\n"


def _head(lines: Iterator[str | None]) -> list[str | None]:
    """Read the lines among which the header may be."""
    head: list[str | None] = []
    for line in itertools.islice(lines, _TITLE_LINES):
        head.append(line)
        if line is None or len(line) > _HEAD_CHARS:
            break
    return head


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
        f"{some_of((ascii(cell[:40]) for cell in first), 30)}. Set `content_field` to one of them, or make the "
        "header the first row."
    )
