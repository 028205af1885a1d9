"""The types of a `records` export's columns, chosen so that `datasets` gives every value back as it was.

A column whose values all have one simple type keeps it. Any other is JSON, since a struct would add nulls to its
objects, put their keys in one order, and make floats of their integers.
"""

import functools
import re
from collections.abc import Iterable, Iterator, Mapping
from decimal import Decimal
from typing import TYPE_CHECKING, Any

import msgspec

if TYPE_CHECKING:
    import pyarrow as pa

JSON = "json"
LOOKS_LIKE_DATE = re.compile(rb'"\d{4}-\d\d-\d\d[ T\d:.Z+-]*"')
"""Finds a JSON string that Arrow's reader may turn into a timestamp, whatever type it was asked for."""
_MESSAGE, _LIST_OF, _EMPTY_LIST = "message", "list of ", "list"
_SCALARS = {str: "string", float: "float64", bool: "bool", type(None): "null"}
_MOST_PADDING_DIGITS = 18


def type_of(value: Any) -> str:
    if scalar := _SCALARS.get(type(value)):
        return scalar
    if type(value) is int:
        return "int64" if -(2**63) <= value < 2**63 else JSON
    if type(value) is dict:
        is_message = len(value) == 2 and type(value.get("role")) is str and type(value.get("content")) is str
        return _MESSAGE if is_message else JSON
    if type(value) is not list:
        return JSON
    if not value:
        return _EMPTY_LIST
    item, *others = set(map(type_of, value))
    return JSON if others or item in (JSON, "null", _EMPTY_LIST) else _LIST_OF + item


def column_type(of_values: Iterable[str]) -> str:
    """Give the type that holds values of all these."""
    types = set(of_values) - {"null"}
    if any(name.startswith(_LIST_OF) for name in types):
        types.discard(_EMPTY_LIST)
    if not types:
        return "string"
    return JSON if len(types) > 1 or _EMPTY_LIST in types else min(types)


def card_feature(type: str) -> dict[str, Any]:
    """Spell a type as a dataset card does."""
    if type == _MESSAGE:
        return {"struct": [{"name": name, "dtype": "string"} for name in ("role", "content")]}
    if not type.startswith(_LIST_OF):
        return {"dtype": type}
    item = card_feature(type.removeprefix(_LIST_OF))
    return {"list": item.get("dtype") or item.get("struct") or item}


def python_feature(type: str) -> str:
    """Spell a type other than JSON as code."""
    if type == _MESSAGE:
        return '{"role": datasets.Value("string"), "content": datasets.Value("string")}'
    if type.startswith(_LIST_OF):
        return f"datasets.List({python_feature(type.removeprefix(_LIST_OF))})"
    return f'datasets.Value("{type}")'


def arrow_schema(types: Mapping[str, str]) -> "pa.Schema":
    import pyarrow as pa

    def arrow_type(type: str) -> pa.DataType:
        if type == _MESSAGE:
            return pa.struct({"role": pa.string(), "content": pa.string()})
        if type.startswith(_LIST_OF):
            return pa.list_(arrow_type(type.removeprefix(_LIST_OF)))
        return pa.json_() if type == JSON else pa.type_for_alias(type)

    return pa.schema({name: arrow_type(type) for name, type in types.items()})


def arrow_table(rows: Iterable[Mapping[str, Any]], types: Mapping[str, str]) -> "pa.Table":
    import pyarrow as pa

    columns: dict[str, list[Any]] = {name: [] for name in types}
    for row in rows:
        for name, value in row.items():
            columns[name].append(_json_cell(value) if types[name] == JSON and value is not None else value)
    return pa.table(columns, schema=arrow_schema(types))


def _json_cell(value: Any) -> str:
    return msgspec.json.encode(_with_exact_numbers(value)).decode()


def _with_exact_numbers(value: Any) -> Any:
    if type(value) is dict:
        return {key: _with_exact_numbers(item) for key, item in value.items()}
    if type(value) is list:
        return list(map(_with_exact_numbers, value))
    if type(value) is int and not -(2**63) <= value < 2**64:
        return str(value)  # `datasets` would fail on the row, and a float would lose digits
    return _exact_spelling(value) if type(value) is float and value else value


@functools.lru_cache(maxsize=1 << 12)
def _exact_spelling(number: float) -> msgspec.Raw:
    """Spell a float so that `datasets` gives it back. It reads 0.3 as 0.30000000000000004, but not 0.30."""
    from pandas.io.json import ujson_loads

    def is_exact(spelling: str) -> bool:
        try:
            return bool(ujson_loads(spelling) == number == float(spelling))
        except ValueError:  # too many digits for it
            return False

    return msgspec.Raw(next(filter(is_exact, _spellings(number)), repr(number)))


def _spellings(number: float) -> Iterator[str]:
    yield repr(number)
    for digits in (repr(number), *(f"{number:.{precision}e}" for precision in (16, 17, 18))):
        for exponent in range(-_MOST_PADDING_DIGITS, _MOST_PADDING_DIGITS):
            power = Decimal(digits).adjusted() + exponent
            yield f"{Decimal(digits).scaleb(-power):f}e{power}"
