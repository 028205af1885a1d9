"""Catching a `where` that cannot work, for a source before anything is tokenized, and for a file before it is used."""

import functools
import itertools
import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from tokenblend.errors import DataError
from tokenblend.selection.accounting import Consumed
from tokenblend.selection.catalog import Catalog
from tokenblend.selection.filters.expression import (
    Condition,
    FieldPath,
    Gaps,
    compile_filter,
    dotted_path,
    naming_line,
    value_at,
    whole_records,
)
from tokenblend.selection.filters.text_values import is_number, read_text
from tokenblend.selection.looks import segments_across
from tokenblend.selection.source import ResolvedSource
from tokenblend.wording import counted, some_of

_MOST_CHUNKS = 256
_VALUES_CHUNKS, _VALUES_SHOWN, _VALUE_CHARS = 16, 12, 60
_TYPE_NAMES = {str: "text", int: "number", float: "number", bool: "true or false", list: "list", dict: "object"}


def check_filter(where: str, catalog: Catalog) -> None:
    """Read rows until each field has been seen and each comparison has worked, which mostly takes one row."""
    row_filter = compile_filter(where, catalog.reading.fields)
    unseen = {path for condition in row_filter.conditions for path in condition.paths}
    failing: dict[Condition, str] = {
        condition: "it is null or missing" for condition in row_filter.conditions if not condition.is_flag
    }
    rows = 0
    for file, first_line, line, record in _records(catalog, row_filter.fields):
        rows += 1
        unseen = {path for path in unseen if value_at(record, path) is msgspec.UNSET}
        for condition in [condition for condition in failing if condition.applies_to(record)]:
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
    raise DataError(
        f"`where`: {problem}. The {rows:,} rows looked at have: {found}. Correct the name or the test. If the filter "
        "is meant for other sources only, give this one `where: null`."
    )


def check_files(where: str, inputs: list[Consumed]) -> None:
    """Refuse a file that the filter cannot judge, such as one that has another name for its field."""
    steady_flags: set[str] = set()
    suspects: dict[tuple[frozenset[str], bool], tuple[str, Gaps]] = {}
    for file, rows in (pair for consumed in inputs for pair in consumed.by_file()):
        gaps = functools.reduce(Gaps.then, filter(None, (chunk.summary.gaps for chunk, _, _ in rows)), Gaps())
        steady_flags |= gaps.steady_flags
        if gaps.lack_matters or gaps.undecided:
            suspects.setdefault((gaps.lacking, gaps.undecided == gaps.rows), (file.shown, gaps))
    # A flag may be written only where it is true, so a file without it is at fault only if others never omit it.
    compared = set(map(dotted_path, compile_filter(where).required(is_flag=False)))
    for shown, gaps in suspects.values():
        lead = f"`where` cannot judge {shown}: in its {counted(gaps.rows, 'row')} read,"
        for field in sorted(gaps.lacking & (compared | steady_flags)):
            spelled = _as_expression(field)
            keep, drop = f"{spelled} is none or ({where})", f"{spelled} is not none and ({where})"
            raise DataError(
                f"{lead} `{field}` is always missing. If the file has another name for it, make the file a source of "
                f"its own. Or keep such rows, or leave them out, with one of:\n  where: {json.dumps(keep)}\n"
                f"  where: {json.dumps(drop)}"
            )
        if gaps.undecided == gaps.rows:
            raise DataError(
                f"{lead} `{gaps.first_field}` is never of the type that it is compared with. Make the file a source of "
                f"its own, or test the type first, as in `{_as_expression(gaps.first_field)} is number and ...`."
            )


def describe_values(resolved: ResolvedSource, dropped: Mapping[str, int]) -> list[str]:
    """For a source that has kept nothing: say what the fields that `where` reads hold, in rows from all over it."""
    where = resolved.source.entry.where
    if not where or not dropped.get("filtered"):
        return []
    catalog = resolved.catalog(resolved.listing, resolved.load_memo())
    row_filter = compile_filter(where, catalog.reading.fields)
    found: dict[FieldPath, Counter[str]] = {path: Counter() for part in row_filter.conditions for path in part.paths}
    for *_, record in _records(catalog, row_filter.fields, _VALUES_CHUNKS):
        for path, counts in found.items():
            value = value_at(record, path)
            text = "missing" if value in (None, msgspec.UNSET) else json.dumps(value, ensure_ascii=False)
            counts[text if len(text) <= _VALUE_CHARS else f"{text[:_VALUE_CHARS]}..."] += 1
    return [
        f"In {counted(counts.total(), 'row')} looked at, `{dotted_path(path)}` is {_summary(counts)}."
        for path, counts in found.items()
        if counts
    ]


def _summary(counts: Counter[str]) -> str:
    shown = ", ".join(f"{text} ({count:,})" for text, count in counts.most_common(_VALUES_SHOWN))
    if len(counts) <= _VALUES_SHOWN:
        return shown
    values = [read_text(text.strip('"')) for text in counts if text != "missing"]
    if all(map(is_number, values)):
        return f"between {min(values)} and {max(values)}"
    return f"{shown}, or one of {len(counts) - _VALUES_SHOWN:,} other values"


def _as_expression(field: str) -> str:
    return field if field.replace(".", "_").isidentifier() else f"record[{field!r}]"


def _note_types(record: dict[str, Any], prefix: str, types: dict[str, set[str]]) -> None:
    for name, value in record.items():
        if isinstance(value, dict) and value and prefix.count(".") < 2:
            _note_types(value, f"{prefix}{name}.", types)
        else:
            types[f"{prefix}{name}"[:80]].add(_TYPE_NAMES.get(type(value), "null"))


def _records(
    catalog: Catalog, fields: tuple[str, ...] | None, chunks: int = _MOST_CHUNKS
) -> Iterator[tuple[str, int | None, int, dict[str, Any]]]:
    """Yield records from all over the source, each after its file's name, its segment's `first_line` and its line."""
    for file, segment in segments_across(catalog, chunks, fields):
        for line, record in whole_records(segment.filter_lines()):
            if record is not None:
                yield file.shown, segment.first_line, line, {**(segment.partition_fields or {}), **record}
