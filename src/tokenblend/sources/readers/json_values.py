"""Reads JSON that is not one record per line: an array of records, or records spread over several lines."""

import json
import re
from collections.abc import Iterator
from typing import IO

from tokenblend.errors import DataError
from tokenblend.limits import LIMITS
from tokenblend.sources.readers.streams import as_segments, decoded, gather
from tokenblend.sources.record_lines import has_too_many_values, raw_line
from tokenblend.sources.segments import OpenFile, ReadRange, Segment, whole_file
from tokenblend.store.options import Reading
from tokenblend.wording import some_of

_SPACE = re.compile(r"[\s\ufeff\x1a]*")
_BEFORE_OBJECT = re.compile(r"\[\s*(?=\{)")


def read_ranges(opened: OpenFile) -> tuple[ReadRange, ...]:
    return whole_file(opened)


def segments(opened: OpenFile, read_range: ReadRange) -> Iterator[Segment]:
    with decoded(opened) as text:
        yield from as_segments(opened, gather(_Scanner(text, opened.file.shown, opened.reading).records()))


class _Scanner:
    def __init__(self, text: IO[str], shown: str, reading: Reading) -> None:
        self.text, self.shown, self.reading = text, shown, reading
        self.buffer, self.position, self.lines_before = "", 0, 0
        self.decoder = json.JSONDecoder()

    def records(self) -> Iterator[bytes]:
        while first := self._peek():
            if path := self.reading.records_field:
                for _ in self._members("]") if first == "[" else [None]:
                    yield from self._under(path)
            elif first == "[" and not self._is_at_conversation():
                yield from (self._value() for _ in self._members("]"))
            else:
                yield self._value()

    def _members(self, closer: str) -> Iterator[None]:
        """Stop at each member of the array or object that starts here, for the caller to read it."""
        self.position += 1
        while self._peek() != closer:
            yield None
            if self._peek() == ",":
                self.position += 1
            elif self._peek() != closer:
                raise self._broken(f"expected `,` or `{closer}`", self.position)
        self.position += 1

    def _under(self, path: str) -> Iterator[bytes]:
        """Yield the records in the list at `path` of the object that starts here, never holding that list whole."""
        keys, is_found = [], False
        for _ in self._members("}") if self._peek() == "{" else []:
            keys.append(str(json.loads(self._value().decode(errors="replace"))))
            if self._peek() != ":":
                raise self._broken("expected `:`", self.position)
            self.position += 1
            if self._peek() == "[" and keys[-1] == path:
                is_found = True
                yield from (self._value() for _ in self._members("]"))
            elif self._peek() == "{" and path.startswith(f"{keys[-1]}."):
                is_found = True
                yield from self._under(path.removeprefix(f"{keys[-1]}."))
            elif self._peek() == "[":
                for _ in self._members("]"):
                    self._value()
            else:
                self._value()
        if not is_found:
            raise DataError(
                f"{self.shown} has no list under `{path}`. The keys there are: {some_of(keys, 30) or 'none'}. "
                "Correct `records_field`."
            )

    def _is_at_conversation(self) -> bool:
        """Say whether this array is one record: a list of messages, which lack the wanted field."""
        if len(self.buffer) - self.position < LIMITS.chunk_bytes // 16:
            self._fill()
        field = self.reading.content_field
        start = _BEFORE_OBJECT.match(self.buffer, self.position)
        if field is None or not start:
            return False
        try:
            keys = self.decoder.raw_decode(self.buffer, start.end())[0].keys()
        except (ValueError, RecursionError):
            return False
        is_message = keys & {"role", "from"} and keys & {"content", "value"}
        return bool(is_message) and field.split(".")[0] not in keys

    def _fill(self) -> bool:
        held = len(self.buffer) - self.position
        more = self.text.read(max(LIMITS.chunk_bytes // 8, min(held, LIMITS.json_record_chars - held)))
        self._drop_what_is_read()
        self.buffer += more
        return bool(more)

    def _drop_what_is_read(self) -> None:
        self.lines_before += self.buffer.count("\n", 0, self.position)
        self.buffer, self.position = self.buffer[self.position :], 0

    def _peek(self) -> str:
        while True:
            space = _SPACE.match(self.buffer, self.position)
            self.position = space.end() if space else self.position
            if self.position < len(self.buffer) or not self._fill():
                return self.buffer[self.position : self.position + 1]

    def _value(self) -> bytes:
        while True:
            try:
                end = self.decoder.raw_decode(self.buffer, self.position)[1]
                if end < len(self.buffer):
                    break
                if not self._fill():  # else a number could go on
                    end = len(self.buffer)
                    break
                continue
            except RecursionError:
                raise self._broken("nested too deeply", self.position) from None
            except ValueError as error:
                reason, at = getattr(error, "msg", str(error)), getattr(error, "pos", self.position)
            if len(self.buffer) - at > 16 and not reason.startswith("Unterminated"):
                raise self._broken(reason, at)
            if len(self.buffer) - self.position > LIMITS.json_record_chars or has_too_many_values(
                raw_line(self.buffer[self.position :])
            ):
                too_large = f"a record over {LIMITS.json_record_chars:,} characters or {LIMITS.record_values:,} values"
                raise self._broken(f"{too_large}, which `records_field` may split, or {reason}", self.position)
            failure = self._broken(reason, at)
            if not self._fill():
                raise failure
        value, self.position = raw_line(self.buffer[self.position : end]), end
        if len(value) > LIMITS.chunk_bytes:
            self._drop_what_is_read()
        return value.replace(b"\n", b" ") + b"\n"

    def _broken(self, reason: str, at: int) -> DataError:
        line = self.lines_before + self.buffer.count("\n", 0, at) + 1
        return DataError(
            f"{self.shown}, line {line}: the JSON is cut off or broken ({reason}). Mend it, or copy it again."
        )
