"""Reads CSV and TSV, as programs and spreadsheets write them."""

import csv
import dataclasses
import functools
import itertools
import re
from collections.abc import Iterator

from tokenblend.errors import DataError
from tokenblend.limits import LIMITS
from tokenblend.sources.readers.fields import missing_field, without_idle_fields
from tokenblend.sources.readers.streams import as_segments, bounded_lines, decoded, gather, with_filter_lines
from tokenblend.sources.record_lines import HOLE, bad_line, hole_line, record_line
from tokenblend.sources.segments import OddRows, OpenFile, ReadRange, Segment, whole_file
from tokenblend.wording import other_field, some_of

_TITLE_LINES = 20
_MOST_LINES, _LEAST_SHARE, _LEAST_SEPARATORS = 200, 0.75, 3
"""These three tell a cell that holds line breaks from rows that a stray quote has swallowed."""
_AROUND_NAMES = ' \t\xa0\ufeff"'
_NUMBER = re.compile(r"\s*[-+]?\d[\d.:/-]*\s*")
_WORD = re.compile(r"\s*\S{1,64}\s*")


def read_ranges(opened: OpenFile) -> tuple[ReadRange, ...]:
    return whole_file(opened)


def segments(opened: OpenFile, read_range: ReadRange) -> Iterator[Segment]:
    csv.field_size_limit(LIMITS.record_bytes)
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
        self._line = self._first_cell = ""
        """The last line that was read, and the first cell of the last row."""
        self._row_has_hole = self._follows_short_row = self._has_short_rows = self._has_bare_quote = False
        self._line_of_long_cell = 0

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
        self._read_header([(line or "")[: LIMITS.csv_head_chars] for line in head])
        self.filter_lines.append(b"\n" * self._lines_done)
        yield b"\n" * self._lines_done
        body = map(self._within_limits, itertools.chain(iter(head[self._lines_done :]), lines))
        del head
        quote = None if self.opened.reading.quoted is False else '"'
        reader = functools.partial(
            csv.reader, body, delimiter=self._delimiter, strict=True, skipinitialspace=self._is_spaced, quotechar=quote
        )
        rows = map(self._lines_of, reader())
        try:
            while pair := next(rows, None):
                # A reader keeps four bytes for each character of its longest cell.
                if self._row_chars > LIMITS.csv_head_chars:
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
        self._is_spaced = len(self._header) > 1 and all(cell.startswith(" ") for cell in self._header[1:])  # "a, b, c"
        self._names = names = [_column_name(cell) for cell in self._header]
        self._columns, self._beside, self._filtered = (
            {field: names.index(_column_name(field)) for field in fields if _column_name(field) in names}
            for fields in (
                opened.reading.delivered,
                opened.reading.beside,
                names if opened.filter_fields is None else opened.filter_fields,
            )
        )
        others = {}
        if opened.reading.map:  # it gets every column, and may make the content of any
            cells = (cell.strip(_AROUND_NAMES) for cell in self._header)
            others = {name: column for column, name in enumerate(cells) if name}
            self._columns = self._columns or dict([next(iter(others.items()))])
        self._wanted = list((others | self._columns | self._beside).items())
        self._last_column = max(self._columns.values())
        title, *_ = self._columns
        self._titles = {spell(title) for spell in (str, str.lower, str.upper, str.title)} | {
            self._header[self._columns[title]]
        }
        self._titles |= {f"\ufeff{title}" for title in self._titles}

    def _within_limits(self, line: str | None) -> str:
        """Pass on a line of the current row. Quoting makes it unsafe to skip a row and go on from the next line."""
        self._lines_read += 1
        self._row_chars += len(line or "")
        if line is None or self._row_chars > LIMITS.csv_row_chars:
            raise csv.Error(f"it is over the limit of {LIMITS.csv_row_chars:,} characters")
        if self._row_chars > LIMITS.record_values:
            self._row_cells += line.count(self._delimiter)
            if self._row_cells > LIMITS.record_values:
                raise csv.Error(f"it has over {LIMITS.record_values:,} separators")
        self._row_has_hole |= "\0" in line and HOLE in line
        self._line = line if len(line) <= LIMITS.csv_head_chars else "\n"
        return line

    def _lines_of(self, row: list[str]) -> tuple[bytes, bytes]:
        """Give a row's line of content, and its line for the filter."""
        header, beside = self._header, self._beside
        if self._row_has_hole:
            self._row_has_hole = False
            return hole_line(self._row_chars), hole_line(self._row_chars)
        if self.opened.reading.quoted is None and (len(header) == 1 or self._lines_read > self._lines_done + 1):
            self._check_quotes(row)
        if not any(row) or (len(row) < len(header) and not "".join(row).strip()):
            self._empty_rows += 1
        elif self._is_header(row):
            self._header_lines.append(self._lines_done)
        elif row != ["\x1a"]:
            if len(row) <= self._last_column or any(row[len(header) :]):
                line = bad_line(f"the row has {len(row)} cells and the header {len(header)}; check its quotes")
                return line, line
            is_short = any(header[len(row) :])
            if is_short or self._follows_short_row:
                self._check_short_row(row, is_short)
            self._first_cell = row[0][:80]
            record = {field: row[column] for field, column in self._wanted if column < len(row)}
            line = record_line(without_idle_fields(record, self.opened.reading, beside) if beside else record)
            if not self._filtered:
                return line, b"{}\n"
            trims = self.opened.trims_cells
            cells = {
                field: (row[column].strip() if trims and field not in self._columns else row[column]) or None
                for field, column in self._filtered.items()
                if column < len(row)
            }
            return line, record_line(cells) if cells else b"{}\n"
        return b"\n", b"\n"

    def _is_header(self, row: list[str]) -> bool:
        """Recognize the header of a file that was appended, and refuse one whose columns lie elsewhere."""
        if self._row_chars > LIMITS.csv_head_chars or self._titles.isdisjoint(row):
            return False
        names = list(map(_column_name, row))
        if names == self._names and (len(row) > 1 or row[0].lstrip("\ufeff") == self._header[0]):
            return True
        if len(set(filter(None, names)).intersection(self._names)) > max(1, len(self._names) // 2):
            raise DataError(
                f"{self.opened.file.shown}, line {self._lines_done + 1}: a second header has other columns than the "
                f"first ({some_of((ascii(cell[:40]) for cell in row), 30)}). Split the file in two there."
            )
        return False

    def _check_short_row(self, row: list[str], is_short: bool) -> None:
        """Tell a row whose empty last cells are left out from the halves of one that a line break has cut in two."""
        if is_short and not self._has_short_rows and not self._line.endswith(("\n", "\r")):
            raise DataError(
                f"{self.opened.file.shown} is cut off: its last row has fewer cells than the header. Copy or download "
                "it again. If the row is whole, end it with a line break."
            )
        # A whole row starts as the one before it does, with a number or a word. A document may start with anything.
        kind, earlier = _cell_kind(row[0]), _cell_kind(self._first_cell or row[0])
        starts_with_content = 0 in self._columns.values()
        may_be_cut = is_short if starts_with_content else (kind != earlier or kind == "prose")
        if may_be_cut:
            self._short_lines.append(self._lines_done)
        self._follows_short_row, self._has_short_rows = is_short, True

    def _check_quotes(self, row: list[str]) -> None:
        has_lines, line = self._lines_read > self._lines_done + 1, self._lines_done + 1
        if len(self._header) > 1:
            is_stray = _swallows_rows(row, self._delimiter, len(self._header), self._is_spaced)
        else:  # any lines are rows of one column, but a program that quotes cells leaves no bare quote in one
            self._has_bare_quote |= not has_lines and '"' in self._line and not self._line.startswith('"')
            if has_lines and not self._line_of_long_cell:
                self._line_of_long_cell = line
            line = self._line_of_long_cell
            is_stray = self._has_bare_quote and bool(line)
        if is_stray:
            raise DataError(
                f"{self.opened.file.shown}, line {line}: a quote opens a cell whose next lines look like rows of their "
                "own. If quotes are ordinary text in this file, set `quoted: false`. If those lines are one cell, set "
                "`quoted: true`."
            )


def _head(lines: Iterator[str | None]) -> list[str | None]:
    """Read the lines among which the header may be."""
    head: list[str | None] = []
    for line in itertools.islice(lines, _TITLE_LINES):
        head.append(line)
        if line is None or len(line) > LIMITS.csv_head_chars:
            break
    return head


def _column_name(name: str) -> str:
    return name.strip(_AROUND_NAMES).casefold()


def _find_header(opened: OpenFile, head: list[str]) -> tuple[int, str, list[str]]:
    """Find the first line that names the wanted columns. Returns its number, its delimiter and its cells."""
    fields = (*opened.reading.fields, *opened.reading.template_fields)
    delimiters = "\t,;|" if opened.layout.format == "tsv" else ",;\t|"
    first_row: tuple[int, str, list[str]] | None = None
    widest = dict.fromkeys(delimiters, 0)
    for number, line in enumerate(head, 1):
        splits = {delimiter: next(csv.reader([line], delimiter=delimiter), []) for delimiter in delimiters}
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
        if not first_row and line.strip(_AROUND_NAMES + delimiters + "\r\n"):
            delimiter = max(splits, key=lambda delimiter: len(splits[delimiter]))
            first_row = number, delimiter, splits[delimiter]
    if opened.reading.map and first_row:  # the function may make the wanted fields
        return first_row
    first_cells = first_row[2] if first_row else []
    first_names = set(map(_column_name, first_cells))
    missing = missing_field(opened.reading, lambda field: _column_name(field) in first_names) or fields[0]
    raise DataError(
        f"{opened.file.shown} has no column `{missing}`. Its first row has: "
        f"{some_of((ascii(cell[:40]) for cell in first_cells), 30)}. "
        f"{other_field(missing, opened.reading.content_field)}, or make the header the first row."
    )


def _cell_kind(cell: str) -> str:
    if _NUMBER.fullmatch(cell):
        return "number"
    if _WORD.fullmatch(cell):
        return "word"
    return "prose" if cell else "empty"


def _swallows_rows(row: list[str], delimiter: str, columns: int, is_spaced: bool) -> bool:
    """Tell whether the lines of a row would be rows of the table, if its quotes were ordinary text."""
    text = delimiter.join(row)
    as_in_prose = f"{delimiter} " if delimiter != "\t" and not is_spaced else "\0"
    if text.count(delimiter) - text.count(as_in_prose) < _LEAST_SHARE * (columns - 1) * text.count("\n") / 2 + 1:
        return False  # the usual case, at a glance: too few separators, even if every other line is blank
    lines = list(filter(None, text.split("\n", _MOST_LINES)[:_MOST_LINES]))
    whole = [
        line.split(delimiter) for line in lines if line.count(delimiter) == columns - 1 and as_in_prose not in line
    ]
    if len(whole) < 2 or lines[0].count(delimiter) != columns - 1:
        return False
    first, *others = whole
    quoted = next(number for number, cell in enumerate(row) if "\n" in cell)
    kinds = {number: _cell_kind(cell) for number, cell in enumerate(first) if number != quoted}
    numbers = [number for number, kind in kinds.items() if kind == "number"]
    rows = [
        cells
        for cells in others
        if (cells[0] or not first[0])  # else it is indented code
        and all(_cell_kind(cells[number]) in ("number", "empty") for number in numbers)
    ]
    if len(rows) <= _LEAST_SHARE * (len(lines) - 1):
        return False
    # One or two commas prove little: "1,000" and "f(a,b)" have them. A column of ids or labels does.
    has_labels = any(
        kind in ("number", "word") and all(_cell_kind(cells[number]) == kind for cells in rows)
        for number, kind in kinds.items()
    )
    return has_labels or delimiter == "\t" or len(rows) * (columns - 1) >= _LEAST_SEPARATORS
