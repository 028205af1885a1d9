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
    quoted = next((number for number, cell in enumerate(row) if "\n" in cell), None)
    if quoted is None or sum(cell.count(delimiter) for cell in row) + len(row) < 2 * columns - 1:
        return False
    lines = delimiter.join(row).split("\n", _MOST_LINES)[:_MOST_LINES]
    first, *others = (line.split(delimiter) for line in lines if line.strip())
    if len(first) != columns:
        return False
    kinds = {number: cell_kind(cell) for number, cell in enumerate(first) if number != quoted}

    def is_row(cells: list[str]) -> bool:
        is_prose = delimiter != "\t" and not is_spaced and any(cell.startswith(" ") for cell in cells[1:])
        if len(cells) != columns or is_prose or (first[0] and not cells[0]):  # the last is indented code
            return False
        return all(cell_kind(cells[number]) in (kind, "empty") for number, kind in kinds.items() if kind == "number")

    rows = list(filter(is_row, others))
    if len(rows) <= _LEAST_SHARE * len(others):
        return False
    # One or two commas prove little: "1,000" and "f(a,b)" have them. A column of ids or labels does.
    has_labels = any(
        kind in ("number", "word") and all(cell_kind(cells[number]) == kind for cells in rows)
        for number, kind in kinds.items()
    )
    return has_labels or delimiter == "\t" or len(rows) * (columns - 1) >= _LEAST_SEPARATORS
