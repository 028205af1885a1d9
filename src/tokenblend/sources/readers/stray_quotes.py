"""Tells a cell that holds line breaks from rows of a table that a stray quote has swallowed."""

import re

_MOST_LINES = 200
_LEAST_SHARE = 0.75
_LEAST_SEPARATORS = 3
_NUMBER = re.compile(r"\s*[-+]?\d[\d.:/-]*\s*")
_WORD = re.compile(r"\s*\S{1,64}\s*")


def cell_kind(cell: str) -> str:
    return "number" if _NUMBER.fullmatch(cell) else "word" if _WORD.fullmatch(cell) else "prose" if cell else "empty"


def swallows_rows(row: list[str], delimiter: str, columns: int, is_spaced: bool) -> bool:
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
    kinds = {number: cell_kind(cell) for number, cell in enumerate(first) if number != quoted}
    numbers = [number for number, kind in kinds.items() if kind == "number"]
    rows = [
        cells
        for cells in others
        if (cells[0] or not first[0])  # else it is indented code
        and all(cell_kind(cells[number]) in ("number", "empty") for number in numbers)
    ]
    if len(rows) <= _LEAST_SHARE * (len(lines) - 1):
        return False
    # One or two commas prove little: "1,000" and "f(a,b)" have them. A column of ids or labels does.
    has_labels = any(
        kind in ("number", "word") and all(cell_kind(cells[number]) == kind for cells in rows)
        for number, kind in kinds.items()
    )
    return has_labels or delimiter == "\t" or len(rows) * (columns - 1) >= _LEAST_SEPARATORS
