"""`map`: puts a user's function between a reader and all that looks at records. Each line stays in its place."""

import dataclasses
import json
from typing import Any

import msgspec
import numpy as np

from tokenblend.errors import DataError
from tokenblend.functions.calling import FunctionError, calling
from tokenblend.hashing import checksum, key_of
from tokenblend.limits import LIMITS
from tokenblend.sources.files import InputFile
from tokenblend.sources.opening import open_input
from tokenblend.sources.readers.jsonl import count_lines_between
from tokenblend.sources.readers.streams import zstd
from tokenblend.sources.record_lines import (
    MAPPED_OUT,
    SpooledLines,
    blocks_of,
    filled_lines,
    has_too_many_values,
    is_large,
)
from tokenblend.sources.segments import OpenFile, ReadRange, Segment, TokenRows
from tokenblend.store.memos import PackedMemo
from tokenblend.store.options import Mapper

_COUNT_ROWS_WITHIN_BYTES = 4 << 30
_MAPPING_VERSION = 2
"""Raise it when the same function and lines would give other lines."""


def mapped_segment(segment: Segment, opened: OpenFile, read_range: ReadRange) -> Segment:
    """Give a segment whose records are the function's. It is called only if the segment is loaded."""
    mapping = _SegmentMapping(segment, opened, read_range)
    return dataclasses.replace(
        segment,
        load=mapping.whole,
        load_filter_fields=None,
        load_spooled=mapping.bounded,
        input_checksum=checksum(segment.filter_lines()) if segment.first_line is None else "",
    )


class _SegmentMapping:
    def __init__(self, segment: Segment, opened: OpenFile, read_range: ReadRange) -> None:
        assert opened.reading.map
        self._mapper: Mapper = opened.reading.map
        self._segment, self._opened, self._read_range = segment, opened, read_range
        self._lines: bytes | SpooledLines | None = None

    def bounded(self) -> bytes | SpooledLines:
        if self._lines is None:
            self._lines = self._mapped()
        return self._lines

    def whole(self) -> bytes:
        lines = self.bounded()
        return lines if isinstance(lines, bytes) else lines.whole()

    def _mapped(self) -> bytes | SpooledLines:
        records = self._segment.load_bounded()
        assert not isinstance(records, TokenRows)
        blocks = (self._cached_block(block, lines_before) for lines_before, block in blocks_of(records))
        if not is_large(records):
            return next(blocks)
        lines = SpooledLines()
        for block in blocks:
            lines.write(block)
        return lines

    def _cached_block(self, block: bytes, lines_before: int) -> bytes:
        """With the cache, a new filter or tokenizer calls nothing, and every reader gets the same records."""
        mapper, bare_field = self._mapper, self._opened.reading.content_field
        name = key_of(_MAPPING_VERSION, checksum(block), self._segment.partition_fields, bare_field)
        memo = PackedMemo(mapper.cache, f"{mapper.function.key}/{name}", bytes)
        packed, lines = None if mapper.force else memo.read(), block.split(b"\n")
        if packed is None:
            changes = self._changes(lines, lines_before)
            memo.write(zstd.compress(msgspec.msgpack.encode(changes), level=1))
        else:
            changes = msgspec.msgpack.decode(zstd.decompress(packed))
        return b"\n".join(changes.get(number, line) for number, line in enumerate(lines)) if changes else block

    def _changes(self, lines: list[bytes], lines_before: int) -> dict[int, bytes]:
        """Give the new line of each record that the function changes or drops."""
        function, changes = self._mapper.function, {}
        bare_field, from_folders = self._opened.reading.content_field, self._segment.partition_fields
        with calling(function) as call:
            for number, line in filled_lines(lines):
                parsed = _parsed(line)
                record = {bare_field: parsed} if bare_field and isinstance(parsed, str | list) else parsed
                if not isinstance(record, dict):
                    continue  # it is counted as a bad record
                try:
                    before = _encoded(parsed)
                    after = _as_line(call({**from_folders, **record} if from_folders else record))
                except FunctionError as error:
                    raise DataError(f"{self._place(lines_before + number)}: {error}") from error
                except (TypeError, ValueError, RecursionError) as error:
                    place = self._place(lines_before + number)
                    raise DataError(f"{place}: `{function}` must return a record or None, but {error}.") from None
                if after != before:
                    changes[number] = after
        return changes

    def _place(self, line: int) -> str:
        return place_of_row(self._opened.file, self._read_range.start, self._segment.first_line, line)


def place_of_row(file: InputFile, range_start: int, first_line: int | None, line: int) -> str:
    """Name a segment's line for a function's error. If its reader did not count the lines before, this does."""
    start_bytes = range_start * LIMITS.chunk_bytes
    if first_line is None and start_bytes > _COUNT_ROWS_WITHIN_BYTES:
        return f"{file.shown}, row {line + 1:,} after byte {start_bytes:,}"
    if first_line is None:
        with open_input(file) as stream:
            first_line = count_lines_between(stream, 0, start_bytes)
    return f"{file.shown}, row {first_line + line + 1}"


def _parsed(line: bytes) -> Any:
    """Parse all that a run would take for a record, so that none gets past the function."""
    if len(line) > LIMITS.record_bytes or has_too_many_values(line):
        return None
    try:
        return msgspec.json.decode(line)
    except (ValueError, RecursionError):
        pass
    try:
        return json.loads(line.decode())  # Python writes NaN and lone surrogates
    except (ValueError, RecursionError):
        return None


def _as_line(record: Any) -> bytes:
    if record is None:
        return MAPPED_OUT
    if not isinstance(record, dict):
        raise TypeError(f"it returned {type(record).__name__}, and a record is a dict")
    if bytes in map(type, record.values()):  # they would be trained on as Base64
        raise TypeError("a field holds bytes; decode them")
    return _encoded(record)


def _encoded(record: Any) -> bytes:
    try:
        return msgspec.json.encode(record, enc_hook=_plain_value)
    except UnicodeEncodeError:
        return json.dumps(record, default=_plain_value).encode()


def _plain_value(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, str):  # a subclass, such as an HTML parser's
        return "".join(value)
    raise TypeError(f"a field holds {type(value).__name__}, which JSON does not have")
