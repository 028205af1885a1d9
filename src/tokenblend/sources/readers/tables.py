"""Turns Arrow tables into JSON Lines, for the Parquet and Arrow readers."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from tokenblend.errors import DataError
from tokenblend.sources.readers.fields import missing_field, without_idle_fields
from tokenblend.sources.record_lines import UNDECODABLE, bad_line, record_line
from tokenblend.sources.segments import OpenFile
from tokenblend.store.options import Reading
from tokenblend.wording import other_field, some_of


@contextlib.contextmanager
def naming_damage(opened: OpenFile) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        # Arrow reports bad bytes as a bare OSError; a failed request has a subclass or an errno.
        if isinstance(error, OSError) and (error.errno or type(error) is not OSError or error.__cause__):
            raise
        raise DataError(f"{opened.file.shown} is cut off or damaged ({error}). Copy or download it again.") from None


def wanted_columns(opened: OpenFile, schema: pa.Schema, with_beside: bool = True) -> list[str]:
    def column_of(field: str) -> str | None:
        return next((name for name in (field, field.split(".")[0]) if name in schema.names), None)

    reading = opened.reading
    field = missing_field(reading, lambda field: column_of(field) is not None)
    if field and not reading.map:  # the function may make it
        fix = other_field(field, reading.content_field) if field in reading.fields else "Use those in the template"
        raise DataError(
            f"{opened.file.shown} has no field `{field}`. Its fields are: {some_of(schema.names, 30)}. {fix}."
        )
    columns = map(column_of, (*reading.delivered, *(reading.beside if with_beside else ())))
    others = _whole_record(schema) if reading.map else []
    return list(dict.fromkeys([*others, *filter(None, columns)]))


def _whole_record(schema: pa.Schema) -> list[str]:
    """Leave out pictures and sound, which are large, and would make every record a bad one."""
    return [column.name for column in schema if "binary" not in str(column.type)]


def read_columns(opened: OpenFile, schema: pa.Schema) -> list[str]:
    """List the columns to read: those of the content, and those of the filter."""
    filtered = _whole_record(schema) if opened.filter_fields is None else opened.filtered_among(schema.names)
    return list(dict.fromkeys([*wanted_columns(opened, schema), *filtered]))


def wanted_table(opened: OpenFile, table: pa.Table) -> pa.Table:
    """Keep the wanted fields. A nested field becomes a column, so its siblings are not converted."""
    if opened.reading.map:
        return with_floats_as_printed(table.select(wanted_columns(opened, table.schema)))
    columns = {}
    for field in (*opened.reading.delivered, *opened.reading.beside):
        outer, *inner = [field] if field in table.column_names else field.split(".")
        if outer in table.column_names:
            name, column = outer, table[outer]
            while inner and pa.types.is_struct(column.type) and column.type.get_field_index(inner[0]) >= 0:
                name, column = f"{name}.{inner[0]}", column.flatten()[column.type.get_field_index(inner.pop(0))]
            columns[outer if inner else name] = table[outer] if inner else column
    return pa.table(columns)


def as_json_lines(table: pa.Table, reading: Reading) -> bytes:
    beside = [name for name in table.column_names if name in reading.beside]
    with_json = [column for column in table.schema if "arrow.json" in str(column.type)]
    only_texts = all(pa.types.is_string(kind) or pa.types.is_large_string(kind) for kind in table.schema.types)
    try:
        rows = table.to_pylist() if only_texts else table.to_pylist(maps_as_pydicts="lossy")
    except UnicodeError:
        if len(table) == 1:
            return bad_line(UNDECODABLE)
        return b"".join(as_json_lines(half, reading) for half in (table[: len(table) // 2], table[len(table) // 2 :]))
    if with_json:
        rows = [
            row | {column.name: _with_json_decoded(row[column.name], column.type) for column in with_json}
            for row in rows
        ]
    if beside:
        rows = [without_idle_fields(row, reading, beside) for row in rows]
    return msgspec.json.Encoder().encode_lines(rows) if only_texts else b"".join(map(row_line, rows))


def with_floats_as_printed(table: pa.Table) -> pa.Table:
    """Make the float32 that prints as 0.7 into 0.7. Merely widened, it is 0.699999988, and fails `score >= 0.7`."""
    return pa.table(list(map(_as_printed, table.columns)), table.column_names)


def _as_printed(column: pa.ChunkedArray) -> pa.ChunkedArray:
    if pa.types.is_float16(column.type):  # Arrow would print it with the digits of a float32
        digits = column.to_numpy().astype(np.float16).astype(str)
        return pa.chunked_array([pa.array(digits.astype(np.float64), from_pandas=True)])
    as_text = _replacing_float32(column.type, pa.string())
    return (
        column if as_text == column.type else column.cast(as_text).cast(_replacing_float32(column.type, pa.float64()))
    )


def _replacing_float32(kind: pa.DataType, by: pa.DataType) -> pa.DataType:
    if pa.types.is_struct(kind):
        return pa.struct([member.with_type(_replacing_float32(member.type, by)) for member in kind])
    if pa.types.is_map(kind):
        item_type = _replacing_float32(kind.item_type, by)
        return kind if item_type == kind.item_type else pa.map_(kind.key_type, item_type)
    if hasattr(kind, "value_type") and (item_type := _replacing_float32(kind.value_type, by)) != kind.value_type:
        return item_type if pa.types.is_dictionary(kind) else pa.large_list(item_type)
    return by if pa.types.is_float32(kind) else kind


def _with_json_decoded(value: Any, kind: pa.DataType) -> Any:
    """Decode Arrow's JSON type, which `datasets` writes where values differ in shape. Its nulls are meant."""
    if value is None:
        return None
    if getattr(kind, "extension_name", None) == "arrow.json":
        try:
            decoded = json.loads(value)
            return decoded if isinstance(decoded, str) else msgspec.Raw(msgspec.json.encode(decoded))
        except (ValueError, RecursionError):
            return value
    if pa.types.is_struct(kind):
        return {member.name: _with_json_decoded(value[member.name], member.type) for member in kind}
    if pa.types.is_map(kind):
        return {key: _with_json_decoded(item, kind.item_type) for key, item in value.items()}
    return [_with_json_decoded(item, kind.value_type) for item in value] if isinstance(value, list) else value


def row_line(row: dict[str, Any]) -> bytes:
    return record_line({column: _as_written(value) for column, value in row.items()})


def _as_written(value: Any) -> Any:
    """Drop null members. Arrow gives every object the keys of all the others, and a chat template would see them."""
    if isinstance(value, dict):
        return {key: _as_written(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_as_written(item) for item in value]
    return value.decode("utf-8", "surrogateescape") if isinstance(value, bytes) else value
