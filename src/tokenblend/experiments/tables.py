"""Reads and writes tables that have a row for each run: its name, then numbers."""

import csv
import io
import json
import math
import os
import re
import statistics
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tokenblend.errors import BlendFileError, redact
from tokenblend.experiments.cells import as_number, decimal_marks, is_number, is_text
from tokenblend.fs.folder import Folder
from tokenblend.sources.readers.detect import why_unsupported
from tokenblend.spec.loading import absolute
from tokenblend.wording import did_you_mean

MAX_BYTES = 8 << 20
_SUMMARY = re.compile(r"(grand )?totals?:?|sum|mean|average", re.IGNORECASE)
_RUN_COLUMN = re.compile(r"(run|variant)( name| id)?|name|id|index")
_NAME_THE_RUNS = "Put a column `run` before it, with a name for each run."
_RULE = re.compile(r"[-:=\x1a]*|```\w*")


class Row(NamedTuple):
    line: int
    cells: list[str]


@dataclass(frozen=True)
class Table:
    """Cells become numbers only when their column is asked for, so a column of notes does no harm."""

    shown: str
    """The file, for messages."""
    run_column: str
    columns: list[str]
    """All the others."""
    rows: dict[str, Row]
    """By run, in the file's order."""
    marks: set[str]

    def place(self, run: str) -> str:
        return f"{self.shown}, line {self.rows[run].line}"

    def cells(self, column: str) -> list[str]:
        position = self.columns.index(column)
        return [row.cells[position] for row in self.rows.values()]

    def has_numbers(self, column: str) -> bool:
        return any(map(is_number, self.cells(column)))

    def numbers(self, column: str) -> dict[str, float]:
        """Read a column, by run. A cell without a value is NaN."""
        numbers = {}
        cells = self.cells(column)
        in_percent = any(cell.endswith("%") for cell in cells)
        for run, cell in zip(self.rows, cells, strict=True):
            try:
                numbers[run] = as_number(cell, self.marks)
                if in_percent and not cell.endswith("%") and numbers[run] > 1:
                    raise ValueError("has no percent sign, unlike others in its column. Give it one")
            except ValueError as error:
                raise BlendFileError(f"{self.place(run)}: {cell[:40]!r} under `{column}` {error}.") from None
        return numbers


def name_key(name: str) -> str:
    """Reduce a name to what survives typing and spreadsheets: not its case, its spacing, or the zeros of 007."""
    key = re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFKC", name).casefold()).strip()
    return re.sub(r"^0*(\d+)(\.0)?$", r"\1", key)


def find_name(name: str, names: Iterable[str]) -> str | None:
    """Find which of `names` is meant: the same one, or else the only one that differs just in case and spacing."""
    known = list(names)
    alike = [name] if name in known else [one for one in known if name_key(one) == name_key(name)]
    return alike[0] if len(alike) == 1 else None


def _match_columns(table: Table, sources: Iterable[str]) -> dict[str, str]:
    """Give the column of each source that has one. A column of numbers that names no source is an error."""
    known = list(sources)
    matched: dict[str, str] = {}
    if find_name(table.run_column, known) and not find_name(table.run_column, table.columns):
        raise BlendFileError(f"{table.shown}: the first column is the source `{table.run_column}`. {_NAME_THE_RUNS}")
    for column in table.columns:
        source = find_name(column, known)
        if source in matched:
            raise BlendFileError(f"{table.shown}: `{matched[source]}` and `{column}` are both `{source}`. Remove one.")
        if source is not None:
            matched[source] = column
        elif table.has_numbers(column) and not _SUMMARY.fullmatch(column):
            hint = did_you_mean(column, known, "sources")
            raise BlendFileError(f"{table.shown}: the column `{column}` names no source. {hint}")
    return matched


def read_shares(table: Table, sources: Iterable[str] | None = None) -> dict[str, dict[str, float]]:
    """Read each run's weights as shares that sum to 1, for the sources that have a column.

    Without `sources`, each column of numbers is a source.
    """
    if sources is None:
        sources = [column for column in table.columns if table.has_numbers(column) and not _SUMMARY.fullmatch(column)]
    columns = _match_columns(table, sources)
    if not columns:
        raise BlendFileError(f"{table.shown} has no weights. Give it a column for each source.")
    weights = {source: table.numbers(column) for source, column in columns.items()}
    positions = [table.columns.index(column) for column in columns.values()]
    shares = {}
    for run, row in table.rows.items():
        given = {source: numbers[run] for source, numbers in weights.items() if not math.isnan(numbers[run])}
        total = math.fsum(given.values())
        if len(given) < len(weights) and not any(math.isclose(total, whole, rel_tol=0.005) for whole in (1, 100)):
            empty = next(source for source in weights if source not in given)
            raise BlendFileError(f"{table.place(run)}: `{run}` has no weight for `{empty}`. Write 0 if it has none.")
        if total <= 0 or min(given.values()) < 0:
            raise BlendFileError(f"{table.place(run)}: the weights of `{run}` must be 0 or more, and not all 0.")
        if {row.cells[position].endswith("%") for position in positions} == {True, False} and total > 1.05:
            raise BlendFileError(f"{table.place(run)}: only some weights of `{run}` have a percent sign. Give all one.")
        shares[run] = {source: given.get(source, 0.0) / total for source in weights}
    return shares


def read_table(url: str | os.PathLike[str]) -> Table:
    """Read a CSV or TSV file. Titles, comments, empty rows and columns, and a last row of totals are passed over."""
    url = absolute(os.fspath(url), os.getcwd())
    shown = redact(url)
    text = _text_of(url)
    splits = {delimiter: _split(text, delimiter, shown) for delimiter in "\t;|," if delimiter in text}
    # The first wins a tie, so the comma is last: it also cuts `a;0,5` into a name and a number.
    delimiter = max(splits, key=lambda one: _count_numbers(splits[one][:200]), default="")
    if not delimiter or not _count_numbers(splits[delimiter]):
        raise BlendFileError(
            f"{shown} has no rows of numbers. It needs a header, and then a row for each run: its name and its "
            "numbers, with commas, semicolons or tabs between them."
        )
    header, body = _header_and_body(splits[delimiter], shown)
    first, *others = _used_columns(header, body, shown)
    columns = [_unguarded(header.cells[position]) for position in others]
    if twice := next((column for column in columns if columns.count(column) > 1), None):
        raise BlendFileError(f"{shown}, line {header.line}: two columns are named `{twice}`. Rename or remove one.")
    if _SUMMARY.fullmatch(body[-1].cells[first]):
        body.pop()
    rows: dict[str, Row] = {}
    lines: dict[str, int] = {}
    for line, cells in body:
        if not (run := _unguarded(cells[first])):
            raise BlendFileError(f"{shown}, line {line}: the first column is empty. Name the run there.")
        if (earlier := lines.setdefault(name_key(run), line)) != line:
            raise BlendFileError(
                f"{shown}, line {line}: the run `{run}` is also on line {earlier}. The first column must name each "
                "run once. Remove one of the rows, or rename it."
            )
        rows[run] = Row(line, [cells[position] for position in others])
    marks = decimal_marks(cell for row in rows.values() for cell in row.cells)
    if not marks:  # only numbers like 3.125; semicolons are what spreadsheets use where the comma is taken
        commas = any("," in cell and is_number(cell) for row in rows.values() for cell in row.cells)
        marks = {","} if commas and delimiter == ";" else {"."}
    return Table(shown, header.cells[first], columns, rows, marks)


def table_bytes(columns: Sequence[str], rows: Mapping[str, Sequence[float]]) -> bytes:
    """Make a CSV file that `read_table` reads back exactly, and in which no name can run as a formula."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_guarded, ["run", *columns]))
    for run, numbers in rows.items():
        writer.writerow([_guarded(run), *("" if math.isnan(number) else repr(float(number)) for number in numbers)])
    return text.getvalue().encode()


def _needs_guard(name: str) -> bool:
    """Tell whether a spreadsheet would run a name, or `read_table` take it for a comment, a total or a value."""
    return bool(re.match(r"[-=+@'#:\s]", name) or _SUMMARY.fullmatch(name) or _is_fraction(name))


def _guarded(name: str) -> str:
    return f"'{name}" if _needs_guard(name) else name


def _unguarded(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _needs_guard(cell[1:]) else cell


def _is_fraction(cell: str) -> bool:
    return is_number(cell) and not cell.isdigit()


def _text_of(url: str) -> str:
    folder, _, name = url.rpartition("/")
    try:
        raw = Folder(folder).read(name, 0, MAX_BYTES + 1)
    except OSError as error:
        raise BlendFileError(
            f"Cannot read {redact(url)}: {error.strerror or 'no such file'}. Check the path."
        ) from None
    if reason := why_unsupported(raw[:1024]):
        raise BlendFileError(f"{redact(url)} is {reason.replace('compressed twice', 'compressed')}.")
    if len(raw) > MAX_BYTES:
        raise BlendFileError(f"{redact(url)} is over {MAX_BYTES >> 20} MiB. Keep one row for each run.")
    try:
        return raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise BlendFileError(f"{redact(url)}, line {line}: this is not UTF-8. Save the file as UTF-8.") from None


def _split(text: str, delimiter: str, shown: str) -> list[Row]:
    """Cut the text into rows that hold something, each without its last empty cells."""
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    rows = []
    try:
        for cells in reader:
            cells = [cell.strip().strip("\0\ufeff\u200b") for cell in cells]
            while cells and not cells[-1]:
                cells.pop()
            if not all(map(_RULE.fullmatch, cells)) and not cells[0].startswith("# "):
                rows.append(Row(reader.line_num, cells))
    except csv.Error as error:
        raise BlendFileError(
            f"{shown}, line {reader.line_num}: cannot read the row ({error}). Check its quotes."
        ) from None
    return rows


def _count_numbers(rows: list[Row]) -> int:
    return sum(is_number(cell) for row in rows for cell in row.cells[1:])


def _header_and_body(rows: list[Row], shown: str) -> tuple[Row, list[Row]]:
    """Find the header: the first row as wide as most rows of numbers, unless a row of words follows it."""
    width = statistics.median_low(len(row.cells) for row in rows if _count_numbers([row]))
    header, *below = (row for row in rows if len(row.cells) >= width)
    for row in below:
        if _count_numbers([row]) or not all(is_text(cell) for cell in row.cells[width - 1 :]):
            break
        header = row
    body = [row for row in rows if row.line > header.line and row.cells != header.cells]
    names = header.cells[1:]
    # Whole numbers may be names, such as years, but not below a row that could be the header.
    below_words = any(len(row.cells) > 1 for row in rows if row.line < header.line)
    if not body or any(map(_is_fraction, names)) or (below_words and not any(map(is_text, names))):
        raise BlendFileError(
            f"{shown}, line {header.line}: no header above this row names all its columns. Add one, such as "
            "`run,web,code`. If the numbers have decimal commas, put semicolons between the columns."
        )
    widest = max(len(row.cells) for row in (header, *body))
    header, *body = (Row(line, cells + [""] * (widest - len(cells))) for line, cells in (header, *body))
    return header, body


def _used_columns(header: Row, body: list[Row], shown: str) -> list[int]:
    """List the positions of the runs' names, and then of the named columns."""
    used = [at for at, name in enumerate(header.cells) if name or any(row.cells[at] for row in body)]
    first, names = header.cells[used[0]], [row.cells[used[0]] for row in body]
    if not _RUN_COLUMN.fullmatch(name_key(first)) and not any(map(is_text, names)):  # no names, but maybe numbers
        titled = [at for at in used[1:] if _RUN_COLUMN.fullmatch(name_key(header.cells[at]))]
        if first in ("", "#", "Unnamed: 0") and len(used) > 2:  # pandas counts the rows there
            if titled or all(is_text(row.cells[used[1]]) for row in body):
                del used[0]
        elif not titled and any(_is_fraction(name_key(name)) for name in names):
            raise BlendFileError(f"{shown}: the first column, `{first}`, holds values. {_NAME_THE_RUNS}")
        used.sort(key=lambda at: at not in titled[:1])
    for at in used[1:]:
        if not header.cells[at]:
            row = next(row for row in body if row.cells[at])
            raise BlendFileError(
                f"{shown}, line {row.line}: {row.cells[at][:40]!r} is in column {at + 1}, which the header on line "
                f"{header.line} does not name. Name the column, or check the row's separators."
            )
    return used
