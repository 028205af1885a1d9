"""Catching a `where` that cannot work, before anything is tokenized for it."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import msgspec

from tokenblend.documents.where import Condition, compile_filter, dotted_path, naming_line, value_at, whole_records
from tokenblend.errors import DataError
from tokenblend.selection.catalog import Catalog
from tokenblend.selection.looks import segments_across
from tokenblend.wording import some_of

_MOST_CHUNKS = 256
_TYPE_NAMES = {str: "text", int: "number", float: "number", bool: "true or false", list: "list", dict: "object"}


def check_filter(where: str, catalog: Catalog) -> None:
    """Read rows until each field has been seen and each comparison has worked, which mostly takes one row."""
    row_filter = compile_filter(where)
    unseen = {path for condition in row_filter.conditions for path in condition.paths}
    failing: dict[Condition, str] = dict.fromkeys(row_filter.conditions, "it is null or missing")
    rows = 0
    for file, first_line, line, record in _records(catalog, row_filter.fields):
        rows += 1
        unseen = {path for path in unseen if value_at(record, path) is msgspec.UNSET}
        for condition in [one for one in failing if one.applies_to(record)]:
            try:
                condition.test(record)
                del failing[condition]
            except DataError as error:
                raise DataError(f"{file} {naming_line(error, first_line, line)}") from None
            except Exception as error:
                failing[condition] = str(error)
        if not unseen and not failing:
            return
    if not rows:
        return
    if unseen:
        problem = f"no row has the field `{dotted_path(min(unseen, key=dotted_path))}`"
    else:
        condition, reason = next(iter(failing.items()))
        problem = f"the test of `{'`, `'.join(map(dotted_path, condition.paths))}` fails on every row ({reason})"
    types: dict[str, set[str]] = defaultdict(set)
    for *_, record in itertools.islice(_records(catalog, None), 100):
        _note_types(record, "", types)
    found = some_of((f"{name} ({' or '.join(sorted(kinds))})" for name, kinds in types.items()), 40)
    raise DataError(f"`where`: {problem}. The {rows:,} rows looked at have: {found}. Correct the name or the test.")


def _note_types(record: dict[str, Any], prefix: str, types: dict[str, set[str]]) -> None:
    for name, value in record.items():
        if isinstance(value, dict) and value and prefix.count(".") < 2:
            _note_types(value, f"{prefix}{name}.", types)
        else:
            types[f"{prefix}{name}"[:80]].add(_TYPE_NAMES.get(type(value), "null"))


def _records(catalog: Catalog, fields: tuple[str, ...] | None) -> Iterator[tuple[str, int | None, int, dict[str, Any]]]:
    """Yield records from all over the source, each after its file's name, its segment's `first_line` and its line."""
    for file, segment in segments_across(catalog, _MOST_CHUNKS, fields):
        for line, record in whole_records(segment.filter_lines()):
            if record is not None:
                yield file.shown, segment.first_line, line, record
