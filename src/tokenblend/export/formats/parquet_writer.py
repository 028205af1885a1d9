"""Writes tables of tokens as Parquet, whole arrays at a time.

pyarrow's writer takes several steps for each value of a list, and compresses four bytes for each id. Here a column of
ids is a dictionary and indexes of two bytes, which come out as small in half the time, and a column that repeats the
one before it is encoded once. pyarrow's BYTE_STREAM_SPLIT gains less, and not every reader takes it for integers.

The columns hold numbers or texts, in up to two levels of lists. Nothing is null, and no list is empty. The numbers and
names in the headers are those of parquet.thrift, in github.com/apache/parquet-format.
"""

import base64
import itertools
from collections.abc import Iterable
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tokenblend.arrays import Integers, bounds_of
from tokenblend.errors import DataError

_PAGE_VALUES = 1 << 18
_MOST_PAGE_BYTES = 2_000_000_000
"""A page holds whole rows, and its size has 31 bits."""
_WIDEST_RANGE = 1 << 20
"""Of the numbers in a dictionary. It is more than any vocabulary."""

_MAGIC = b"PAR1"
_TYPES = {pa.int8(): (1, 15), pa.int32(): (1, None), pa.float32(): (4, None), pa.string(): (6, 0)}
"""Each one's `Type` and `ConvertedType`."""
_LIST = 3
_OPTIONAL, _REPEATED = 1, 2
_PLAIN, _RLE, _RLE_DICTIONARY = 0, 3, 8
_DATA_PAGE, _DICTIONARY_PAGE = 0, 2
_ZSTD = 6

_Struct = dict[int, Any]
"""A Thrift struct: its fields by number, in order. One that is None is left out."""


class _I64(int):
    """Thrift tells it from a number of 32 bits."""


_THRIFT_TYPES = {int: 5, _I64: 6, bytes: 8, list: 9, dict: 12}


class _Page(NamedTuple):
    header: bytes
    compressed: bytes
    size_bytes: int
    """Of its content, uncompressed."""


class _Chunk(NamedTuple):
    """One column of one row group."""

    dictionary: _Page | None
    pages: list[_Page]
    values: int


def write_parquet(file: IO[bytes], row_groups: Iterable[pa.RecordBatch], schema: pa.Schema) -> None:
    file.write(_MAGIC)
    groups = [_write_group(file, rows) for rows in row_groups]
    elements = [element for field in schema for element in _schema_elements(field.name, field.type)]
    footer = _thrift(
        {  # FileMetaData
            1: 1,
            2: [{4: b"schema", 5: len(schema)}, *elements],
            3: _I64(sum(group[3] for group in groups)),
            4: groups,
            5: [{1: b"ARROW:schema", 2: base64.b64encode(schema.serialize())}],  # it has the sizes of fixed lists
            6: b"tokenblend",
        }
    )
    file.write(footer + len(footer).to_bytes(4, "little") + _MAGIC)


def _schema_elements(name: str, type: pa.DataType) -> list[_Struct]:
    if type in _TYPES:
        return [{1: _TYPES[type][0], 3: _OPTIONAL, 4: name.encode(), 6: _TYPES[type][1]}]
    outer = [{3: _OPTIONAL, 4: name.encode(), 5: 1, 6: _LIST}, {3: _REPEATED, 4: b"list", 5: 1}]
    return [*outer, *_schema_elements("element", type.value_type)]


def _write_group(file: IO[bytes], rows: pa.RecordBatch) -> _Struct:
    """Give the `RowGroup` that describes it in the footer."""
    columns, group_bytes, before = [], 0, None
    for field, column in zip(rows.schema, rows.columns, strict=True):
        if before is None or not column.equals(before):  # without a loss mask, the labels are the ids
            chunk, before = _chunk(column), column
        pages, start = [chunk.dictionary, *chunk.pages] if chunk.dictionary else chunk.pages, file.tell()
        file.writelines(part for page in pages for part in (page.header, page.compressed))
        size_bytes = sum(len(page.header) + page.size_bytes for page in pages)
        elements = _schema_elements(field.name, field.type)
        described = {  # ColumnMetaData
            1: elements[-1][1],
            2: [_PLAIN, _RLE, _RLE_DICTIONARY] if chunk.dictionary else [_PLAIN, _RLE],
            3: [element[4] for element in elements],
            4: _ZSTD,
            5: _I64(chunk.values),
            6: _I64(size_bytes),
            7: _I64(file.tell() - start),
            9: _I64(start + len(pages[0].header) + len(pages[0].compressed) if chunk.dictionary else start),
            11: _I64(start) if chunk.dictionary else None,
        }
        columns.append({2: _I64(0), 3: described})
        group_bytes += size_bytes
    return {1: columns, 2: _I64(group_bytes), 3: _I64(len(rows))}


def _chunk(column: pa.Array) -> _Chunk:
    values, bounds = _flattened(column)
    depth = len(bounds)
    # A value's repetition level is how many of the lists around it have begun before it.
    levels = np.full(len(values), depth, np.uint8)
    for level in reversed(range(depth)):
        levels[bounds[level][:-1]] = level
    entries, indexes = _dictionary(values) or (None, None)
    row_starts = bounds[0][:-1] if depth else np.arange(len(values))
    page_starts = row_starts[np.diff(row_starts // _PAGE_VALUES, prepend=-1) > 0].tolist()
    pages = []
    for start, stop in itertools.pairwise([*page_starts, len(values)]):
        repetitions = [_runs(levels[start:stop])] if depth else []
        definitions = _varint((stop - start) << 1) + bytes([2 * depth + 1])  # one run, since nothing is missing
        parts = [len(runs).to_bytes(4, "little") + runs for runs in (*repetitions, definitions)]
        if entries is None or indexes is None:
            encoding, encoded = _PLAIN, [_plain(values[start:stop])]
        else:
            encode = _runs if len(entries) <= 2 else _bit_packed  # a mask seldom changes
            encoding, encoded = _RLE_DICTIONARY, [bytes([8 * indexes.itemsize]), encode(indexes[start:stop])]
        pages.append(_page(_DATA_PAGE, {5: {1: stop - start, 2: encoding, 3: _RLE, 4: _RLE}}, *parts, *encoded))
    if entries is None:
        return _Chunk(None, pages, len(values))
    header = {7: {1: len(entries), 2: _PLAIN}}
    return _Chunk(_page(_DICTIONARY_PAGE, header, entries.astype("<i4").tobytes()), pages, len(values))


def _flattened(column: pa.Array) -> tuple[pa.Array, list[Integers]]:
    """Give the innermost values, and the bounds among them of each level's lists, from the outside in."""
    if column.null_count:
        raise ValueError("a null cannot be written")
    if column.type in _TYPES:
        return column, []
    lengths = column.value_lengths().to_numpy()
    if not lengths.all():
        raise ValueError("an empty list cannot be written")
    values, inner = _flattened(column.flatten())
    return values, [inner[0][bounds_of(lengths)], *inner] if inner else [bounds_of(lengths)]


def _dictionary(values: pa.Array) -> tuple[Integers, NDArray[np.unsignedinteger]] | None:
    """Give sorted entries, and each value's index among them in one or two bytes; None if that would gain nothing."""
    if not pa.types.is_integer(values.type):
        return None
    numbers = values.to_numpy()
    low, high = int(numbers.min()), int(numbers.max())
    width = high - low + 1
    if width <= min(1 << 16, len(numbers) // 16):  # to list the whole range costs less than to see what is used
        indexes = numbers.astype(np.min_scalar_type(width - 1))
        indexes -= np.array(low).astype(indexes.dtype)  # both wrap around alike
        return np.arange(low, high + 1), indexes
    if width > _WIDEST_RANGE:
        return None
    places, is_used = np.subtract(numbers, low, dtype=np.intp), np.zeros(width, np.bool_)
    is_used[places] = True
    used = np.flatnonzero(is_used)
    if len(used) > 1 << 16:
        return None
    index_at = np.empty(width, np.min_scalar_type(len(used) - 1))
    index_at[used] = np.arange(len(used))
    return used + low, index_at.take(places)


def _plain(values: pa.Array) -> bytes:
    if values.type != pa.string():
        return bytes(values.to_numpy().astype("<f4" if values.type == pa.float32() else "<i4", copy=False).data)
    _, offsets, texts = values.buffers()
    bounds = np.frombuffer(offsets, np.int32, len(values) + 1, 4 * values.offset)
    lengths = np.diff(bounds).astype("<i4").view(np.uint8)  # each goes before its text
    joined = np.frombuffer(texts, np.uint8)[bounds[0] : bounds[-1]]
    return np.insert(joined, np.repeat(bounds[:-1] - bounds[0], 4), lengths).tobytes()


def _bit_packed(values: NDArray[np.unsignedinteger]) -> bytes:
    """Encode values as one bit-packed run of their own width. It holds a multiple of eight."""
    return b"".join([_varint((len(values) + 7) // 8 << 1 | 1), values.data, bytes(-len(values) % 8 * values.itemsize)])


def _runs(values: NDArray[np.unsignedinteger]) -> bytes:
    """Encode values of one byte as runs of equal ones. Each is twice its length as a varint, and then its value."""
    starts = np.flatnonzero(np.append(True, values[1:] != values[:-1]))
    rests = 2 * np.diff(starts, append=len(values))[:, None] >> np.arange(0, 35, 7)
    runs = np.column_stack([rests & 0x7F | (rests > 0x7F) << 7, values[starts]])
    return runs[np.column_stack([rests > 0, np.ones(len(starts), np.bool_)])].astype(np.uint8).tobytes()


def _page(type: int, header: _Struct, *parts: bytes) -> _Page:
    content = b"".join(parts)
    if len(content) >= _MOST_PAGE_BYTES:
        raise DataError(f"A row takes {len(content):,} bytes, too many for Parquet. Give the output a `seq_length`.")
    compressed = pa.Codec("zstd", 1).compress(content, asbytes=True)
    return _Page(_thrift({1: type, 2: len(content), 3: len(compressed)} | header), compressed, len(content))


def _thrift(value: Any) -> bytes:
    """Encode in Thrift's compact protocol. No number is negative."""
    if isinstance(value, int):
        return _varint(value << 1)
    if isinstance(value, bytes):
        return _varint(len(value)) + value
    if isinstance(value, list):
        size = min(len(value), 15)
        head = bytes([size << 4 | _THRIFT_TYPES[type(value[0]) if value else dict]])
        return b"".join([head, _varint(len(value)) if size == 15 else b"", *map(_thrift, value)])
    fields, before = bytearray(), 0
    for number, field in value.items():
        if field is not None:
            fields.append((number - before) << 4 | _THRIFT_TYPES[type(field)])
            fields += _thrift(field)
            before = number
    return bytes(fields) + b"\0"


def _varint(number: int) -> bytes:
    spelled = bytearray()
    while number > 0x7F:
        spelled.append(number & 0x7F | 0x80)
        number >>= 7
    spelled.append(number)
    return bytes(spelled)
