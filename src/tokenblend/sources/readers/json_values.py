"""Reads JSON that is not one record per line: an array of records, or records spread over several lines."""

import json
import re
from collections.abc import Iterator
from typing import IO

from tokenblend.errors import DataError
from tokenblend.sources.readers.streams import as_segments, decoded, gather, raw_line
from tokenblend.sources.segments import CHUNK_BYTES, MAX_RECORD_BYTES, OpenFile, Segment, Strand, whole_file

_SPACE = re.compile(r"[\s\ufeff\x1a]*")


def strands(opened: OpenFile) -> tuple[Strand, ...]:
    return whole_file(opened)


def segments(opened: OpenFile, strand: Strand) -> Iterator[Segment]:
    with decoded(opened) as text:
        yield from as_segments(opened, gather(_Scanner(text, opened.file.shown).records()))


class _Scanner:
    def __init__(self, text: IO[str], shown: str) -> None:
        self.text, self.shown = text, shown
        self.buffer, self.position, self.lines_before = "", 0, 0
        self.decoder = json.JSONDecoder()

    def records(self) -> Iterator[bytes]:
        while first := self._peek():
            if first != "[":
                yield self._value()
                continue
            self.position += 1
            while self._peek() != "]":
                yield self._value()
                if self._peek() == ",":
                    self.position += 1
                elif self._peek() != "]":
                    raise self._broken("expected `,` or `]`", self.position)
            self.position += 1

    def _fill(self) -> bool:
        more = self.text.read(max(CHUNK_BYTES // 8, len(self.buffer) - self.position))
        self.lines_before += self.buffer.count("\n", 0, self.position)
        self.buffer, self.position = self.buffer[self.position :] + more, 0
        return bool(more)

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
            except RecursionError:
                raise self._broken("nested too deeply", self.position) from None
            except ValueError as error:
                reason, at = getattr(error, "msg", str(error)), getattr(error, "pos", self.position)
                if len(self.buffer) - self.position > MAX_RECORD_BYTES:
                    raise self._broken(f"a record over {MAX_RECORD_BYTES >> 20} MiB, or {reason}", at) from None
                if len(self.buffer) - at > 16 and not reason.startswith("Unterminated"):
                    raise self._broken(reason, at) from None
                failure = self._broken(reason, at)
                if not self._fill():
                    raise failure from None
        value, self.position = self.buffer[self.position : end], end
        return raw_line(value.replace("\n", " ") + "\n")

    def _broken(self, reason: str, at: int) -> DataError:
        line = self.lines_before + self.buffer.count("\n", 0, at) + 1
        return DataError(
            f"{self.shown}, line {line}: the JSON is cut off or broken ({reason}). Mend it, or copy it again."
        )
