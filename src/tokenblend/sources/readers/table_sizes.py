"""Measures the rows of an Arrow table before they become Python objects. A dictionary can hide any size."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

_VALUE_BYTES = 16
"""What a value counts as beside its text, so that one size tells whether a row passes either limit."""
_TEXTS = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())
_TEXT_VIEWS = (pa.string_view(), pa.binary_view())
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.MapType)


def own_bytes(batch: pa.RecordBatch) -> int:
    """Measure a batch without the dictionaries of its columns, which do not grow with its rows."""
    return sum(getattr(column, "indices", column).nbytes for column in batch.columns)


def row_bytes(table: pa.Table) -> NDArray[np.int64]:
    sizes = np.zeros(len(table), np.int64)
    for column in table.columns if len(table) else ():
        sizes += np.concatenate([_sizes(chunk) for chunk in column.chunks])
    return sizes


def _sizes(array: pa.Array) -> NDArray[np.int64]:
    kind = array.type
    if not len(array):
        return np.zeros(0, np.int64)
    if kind in _TEXTS:
        return np.diff(_offsets(array)) + _VALUE_BYTES
    if kind in _TEXT_VIEWS:  # each is four numbers, of which the first is its length
        views = np.frombuffer(array.buffers()[1], "<i4")[4 * array.offset :: 4][: len(array)]
        return views * _numbers(array.is_valid().cast(pa.int8())) + _VALUE_BYTES
    if isinstance(kind, pa.BaseExtensionType):
        return _sizes(array.storage)
    if isinstance(kind, pa.DictionaryType):
        used = array.indices.dictionary_encode()  # the dictionary may be far longer than these rows
        sizes = _sizes(array.dictionary.take(used.dictionary))
        return _numbers(pa.array(sizes).take(used.indices))
    if isinstance(kind, pa.RunEndEncodedType):
        return _sizes(array.values)[
            array.run_ends.to_numpy().searchsorted(np.arange(len(array)) + array.offset, "right")
        ]
    if isinstance(kind, pa.StructType):
        return sum(map(_sizes, array.flatten()), np.full(len(array), _VALUE_BYTES))
    if isinstance(kind, _LISTS):
        offsets = _offsets(array)
        totals = np.concatenate([[0], _sizes(array.values[offsets[0] : offsets[-1]]).cumsum()])
        return np.diff(totals[offsets - offsets[0]]) + _VALUE_BYTES
    return np.full(len(array), array.nbytes // len(array) + _VALUE_BYTES)


def _offsets(array: pa.Array) -> NDArray[np.int64]:
    """Read where each text or list starts, and the last one ends. pyarrow's own conversions would import pandas."""
    if isinstance(array.type, pa.FixedSizeListType):
        return (array.offset + np.arange(len(array) + 1)) * int(array.type.list_size)
    is_wide = array.type in (pa.large_string(), pa.large_binary()) or isinstance(array.type, pa.LargeListType)
    offsets = np.frombuffer(array.buffers()[1], "<i8" if is_wide else "<i4", array.offset + len(array) + 1)
    return offsets[array.offset :].astype(np.int64)


def _numbers(array: pa.Array) -> NDArray[np.int64]:
    return np.asarray(array.fill_null(0), np.int64)
