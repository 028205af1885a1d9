"""The options of a question that have a field each, as A, B, C or option1, option2."""

import itertools
from collections.abc import Iterable

LETTERS = "ABCDEFGHIJKLMNOPQRSTUVWXYZ"
_STARTS = ("option", "option_", "option ", "choice", "choice_")
_SERIES = [
    *((start, LETTERS) for start in ("", *_STARTS, "answer", "answer_", "op")),
    *((start, labels) for start in (*_STARTS, "ending", "sol") for labels in ("0123456789", "123456789")),
]
OPTION_FIELDS = tuple(
    dict.fromkeys(
        spelled
        for start, labels in _SERIES
        for label in (labels[:10] if start else labels)
        for spelled in (start + label, start + label.lower(), start.capitalize() + label)
    )
)
"""What the readers of tables look for."""


def option_columns(names: Iterable[str], read: Iterable[str]) -> list[str]:
    """List the options among a record's fields, in their order. The prompt and the response, in `read`, are none."""
    by_lower_case: dict[str, str] = {}
    for name in names:
        by_lower_case.setdefault(name.lower(), name)
    for name in read:
        by_lower_case.pop(name.lower(), None)
    for start, labels in _SERIES:
        columns = list(itertools.takewhile(by_lower_case.__contains__, (start + label.lower() for label in labels)))
        if len(columns) > 1:
            return [by_lower_case[column] for column in columns]
    return []
