"""Reads one cell of a table as a number, as programs and spreadsheets in any locale spell it."""

import math
import re
from collections.abc import Iterable
from decimal import Decimal

_NO_VALUE = re.compile(
    r"[-+]?(nan|inf|infinity)|#?n/?a|<na>|null|none|\\n|failed|crashed|diverged|[-–—?]*|#[a-z/0]+[!?]", re.IGNORECASE
)
_NUMBERS = {
    mark: re.compile(
        rf"[-+]?(?=[.,]?\d)(\d*|[1-9]\d{{0,2}}([{grouping} '’]\d{{3}})+)([{mark}]\d*)?(e[-+]?\d{{1,3}})?( ?%)?",
        re.IGNORECASE | re.ASCII,
    )
    for mark, grouping in (".,", ",.")
}


def is_blank(cell: str) -> bool:
    """Tell whether a cell says that there is no value: it is empty, NaN, N/A or the like."""
    return bool(_NO_VALUE.fullmatch(cell))


def is_number(cell: str) -> bool:
    return bool(_readings(cell))


def is_text(cell: str) -> bool:
    return not is_blank(cell) and not is_number(cell)


def decimal_marks(cells: Iterable[str]) -> set[str]:
    """Find the marks that some cell can only mean as its decimal mark."""
    return {mark for cell in cells if len(readings := _readings(cell)) == 1 for mark in readings}


def as_number(cell: str, marks: set[str]) -> float:
    """Read a cell, given the table's decimal marks. A blank is NaN, and 25% is 0.25. Raises ValueError with the fix."""
    if is_blank(cell):
        return math.nan
    readings = _readings(cell)
    values = sorted(set(readings.values()))
    if len(values) > 1:  # 1,234 or 1.234
        mark = "," if "," in cell else "."
        if marks == {mark}:
            return readings[mark]
        raise ValueError(
            f"could mean {values[0]:g} or {values[1]:g}. Write every number with a decimal point, and no other mark"
        )
    if not values or not math.isfinite(values[0]):
        raise ValueError("is not a number. Correct it, or leave it empty")
    return values[0]


def _readings(cell: str) -> dict[str, float]:
    """Give the cell's value under each decimal mark with which it is a number."""
    cell = cell.translate({0x2212: "-", 0xA0: " ", 0x202F: " "})
    readings = {}
    for mark, pattern in _NUMBERS.items():
        if len(cell) < 100 and pattern.fullmatch(cell):
            digits = re.sub(rf"[^-+\deE{mark}]", "", cell).replace(",", ".")
            readings[mark] = float(Decimal(digits).scaleb(-2) if cell.endswith("%") else digits)
    return readings
