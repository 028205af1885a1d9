"""From JSON Lines to records, and the weight of the lines that are damaged."""

import functools
import json
import re
from collections.abc import Callable, Iterable
from typing import Any

import msgspec

from tokenblend.errors import DataError
from tokenblend.limits import LIMITS
from tokenblend.sources.record_lines import (
    BAD_LINE,
    MAPPED_OUT,
    OVERSIZED,
    UNDECODABLE,
    count_lines,
    filled_lines,
    has_too_many_values,
    replaced_bytes,
)
from tokenblend.store.chunks import Tally
from tokenblend.store.options import Recipe
from tokenblend.wording import other_field, some_of

CONVERSATION_FIELDS = ("messages", "conversations", "conversation")
_WRAPPER = rf"\s*\{{\s*(?=').{{0,20000}}?'(?:{'|'.join(CONVERSATION_FIELDS)})'\s*:"
_LIST = r"\s*\[\s*\{\s*(?='(?:role|from|content)')(?=.*?'(?:role|from)'\s*:)(?=.*?'(?:content|value)'\s*:)"
_MESSAGES = f"(?:{_WRAPPER})?{_LIST}"
JSON_MESSAGES = re.compile(_MESSAGES.replace("'", '"'), re.DOTALL)
PYTHON_MESSAGES = re.compile(_MESSAGES, re.DOTALL)
"""These two match a list of messages that is stored as text."""

_SURROGATE = re.compile("[\ud800-\udfff]")
_HOPELESS_RECORDS = 100
_ZEROS = rb"\u0000" * 64


class BadRecordError(Exception):
    """One record cannot become a document; the message says why."""


def split_lines(data: bytes) -> list[bytes]:
    lines = data.split(b"\n")
    return lines if lines[-1] else lines[:-1]


@functools.cache
def _text_decoder(field: str) -> Callable[[bytes], Any]:
    record = msgspec.defstruct("Record", [("text", str)], rename={"text": field}, gc=False)
    return msgspec.json.Decoder(record).decode_lines


def plain_texts(data: bytes, field: str) -> list[str] | None:
    """The common case at full speed: every line is valid and holds some text. Otherwise None."""
    try:
        texts = [record.text for record in _text_decoder(field)(data)]
    except (ValueError, RecursionError):
        return None
    return texts if all(texts) and len(texts) == count_lines(data) else None


def read_records(data: bytes, recipe: Recipe, tally: Tally) -> dict[int, Any]:
    """Give a segment's records that have the recipe's fields, by line, and count all its lines in `tally`."""
    lines = split_lines(data)
    tally.lines, tally.size_bytes = len(lines), len(data)
    note_zeros(data, tally)
    for _ in range(lines.count(MAPPED_OUT)):
        tally.drop("mapped_out")
    takes_bare = recipe.content_field is not None
    return parse_records(lines, data.endswith(b"\n"), recipe.required_fields, tally, takes_bare)


def parse_records(
    lines: list[bytes], ends_in_newline: bool, fields: tuple[str, ...], tally: Tally, takes_bare: bool = False
) -> dict[int, Any]:
    """Give the objects that have the wanted fields, by line. The other lines go into `tally`.

    With `takes_bare`, a segment of mostly texts or lists of messages holds the values of the one field.
    """
    values: dict[int, Any] = {}
    for number, line in filled_lines(lines):
        try:
            values[number] = parse_line(line, tally)
        except BadRecordError as error:
            if number == len(lines) - 1 and not ends_in_newline and _is_unfinished(line):
                raise DataError("is cut off: its last record is unfinished. Copy or download it again.") from None
            values[number] = error
            tally.size_bytes += replaced_bytes(line)
            tally.bad_bytes += len(line) + replaced_bytes(line)
    content_field = fields[0] if takes_bare and fields else None
    takes_bare = takes_bare and 2 * sum(map(_is_bare, values.values())) > len(values)
    records = {}
    missing: list[tuple[str, str]] = []
    for number, value in values.items():
        if takes_bare and _is_bare(value):
            records[number] = dict.fromkeys(fields, value)
        elif isinstance(value, BadRecordError):
            tally.reject(number, str(value))
        elif not isinstance(value, dict):
            tally.reject(number, f"expected a JSON object, found {type(value).__name__}")
        elif absent := next((field for field in fields if value_at(value, field) is msgspec.UNSET), None):
            reason = describe_missing(value, absent)
            missing.append((absent, reason))
            tally.reject(number, reason)
        else:
            records[number] = value
    if not records and len(missing) >= _HOPELESS_RECORDS:
        field, reason = missing[0]
        raise DataError(f"has {reason}. {other_field(field, content_field)}.")
    return records


def _is_bare(value: Any) -> bool:
    """Tell whether a line holds a text or a list of messages itself, with no object around it."""
    return isinstance(value, str) or (isinstance(value, list) and bool(value) and is_message(value[0]))


def is_message(value: Any) -> bool:
    return isinstance(value, dict) and ("role" in value or "from" in value)


def leaves(values: Iterable[Any], found: list[str] | None = None) -> list[str]:
    """List the texts and numbers in values, in an order that no file type changes: tables sort keys, and add nulls."""
    found = [] if found is None else found
    for value in values:
        if type(value) is str:
            if value:
                found.append(value)
        elif isinstance(value, dict):
            leaves(map(value.__getitem__, sorted(value)), found)
        elif isinstance(value, list):
            leaves(value, found)
        elif value not in (None, "", msgspec.UNSET):
            found.append(str(value))
    return found


def describe_missing(record: dict[str, Any], field: str) -> str:
    reason = f"no field `{field}`; the record has: {some_of(_field_names(record), 30) or 'no field'}"
    for name, value in (record | _inner_fields(record)).items():
        if isinstance(value, list) and value and value_at(value[0], field) not in (msgspec.UNSET, None):
            return f"{reason}; to read the records in its list, set `records_field: {ascii(name[:60])[1:-1]}`"
    return reason


def value_at(record: Any, field: str) -> Any:
    """The value at `field`, where dots reach into objects; UNSET if there is none."""
    if not isinstance(record, dict):
        return None if record is None else msgspec.UNSET
    if field in record:
        return record[field]
    outer, dot, inner = field.partition(".")
    return value_at(record[outer], inner) if dot and outer in record else msgspec.UNSET


def _inner_fields(record: dict[str, Any]) -> dict[str, Any]:
    objects = {key: value for key, value in record.items() if isinstance(value, dict)}
    return {f"{key}.{name}": value for key, inner in objects.items() for name, value in inner.items()}


def _field_names(record: dict[str, Any]) -> list[str]:
    return [name[:60].encode(errors="replace").decode() for name in [*record, *_inner_fields(record)]]


def parse_line(line: bytes, tally: Tally) -> Any:
    if len(line) > LIMITS.record_bytes:
        line = OVERSIZED.strip()
    if line.startswith(BAD_LINE):
        raise BadRecordError(line[len(BAD_LINE) :].decode(errors="replace")[:200])
    if has_too_many_values(line):
        raise BadRecordError(
            f"the record has over {LIMITS.record_values:,} values; split it, or leave out unused fields"
        )
    try:
        return msgspec.json.decode(line)
    except (ValueError, RecursionError):
        return _parse_leniently(line, tally)


def _parse_leniently(line: bytes, tally: Tally) -> Any:
    """Python writes NaN and lone surrogates, which strict parsers refuse."""
    try:
        record = json.loads(line.decode())
        text, repairs = _SURROGATE.subn("\ufffd", json.dumps(record, ensure_ascii=False))
    except UnicodeDecodeError:
        raise BadRecordError(UNDECODABLE) from None
    except (ValueError, RecursionError) as error:
        reason = str(error).split(": line")[0]
        if isinstance(error, json.JSONDecodeError) and reason.endswith(" at"):
            reason += f" column {error.colno}"
        raise BadRecordError(f"not valid JSON: {reason}") from None
    if not repairs:
        return record
    tally.repaired += 1
    return json.loads(text)


def _is_unfinished(line: bytes) -> bool:
    try:
        msgspec.json.decode(line, type=msgspec.Raw)
    except (ValueError, RecursionError) as error:
        return line.startswith(b"{") and ("truncated" in str(error) or not line.endswith(b"}"))
    return False


def weigh_lines(data: bytes) -> Tally:
    """Find a segment's lines that cannot be parsed, without making documents of the others."""
    tally = Tally(size_bytes=len(data))
    try:
        msgspec.json.Decoder(msgspec.Raw).decode_lines(data)
    except (ValueError, RecursionError):
        parse_records(split_lines(data), True, (), tally, takes_bare=True)
    return tally


def note_zeros(data: bytes, tally: Tally) -> None:
    """Note records with a run of NUL characters, as a file has that was converted from one with a hole."""
    line = end = 0
    while (start := data.find(_ZEROS, end)) >= 0:
        line += data.count(b"\n", end, start)
        tally.note("zeros", line)
        end = data.find(b"\n", start)
        if end < 0:
            return
