"""The JSON Lines that every reader of text yields: a line for each record, or one that says why there is none."""

import io
import tempfile
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np
import xxhash

from tokenblend.limits import LIMITS, Limits

BAD_LINE = b"\0tokenblend:"
"""Starts a line that stands in for a record the reader could not deliver; the reason follows."""


def bad_line(reason: str) -> bytes:
    return BAD_LINE + reason.encode() + b"\n"


OVERSIZED = bad_line(f"the record is over the limit of {Limits().record_bytes >> 20} MiB")
HOLE = "\0" * 64
"""What a broken copy has in place of its data. In CSV or plain text, it would pass for a part of one record."""
_HOLE_LINE = BAD_LINE + b"a run of NUL bytes in a record of "
UNDECODABLE = "not valid UTF-8; if the file has another encoding, set `encoding`"
_NOTHING = b" \t\r\x1a"
MAPPED_OUT = b"\x1a\t\x1a\r\x1a"
"""The line of a record that `map` has dropped. It is blank to every parser, and is only counted."""
_NOT_MARKS = bytes(set(range(256)) - set(b'",[{'))


def hole_line(size_bytes: int) -> bytes:
    return b"%b%d bytes\n" % (_HOLE_LINE, size_bytes)


def replaced_bytes(line: bytes) -> int:
    """Give the least size of the record that a line stands in for, where that is known."""
    if line.startswith(_HOLE_LINE):
        size = line.removeprefix(_HOLE_LINE).partition(b" ")[0][:20]
        return int(size) if size.isdigit() else 0
    return LIMITS.record_bytes if line == OVERSIZED.strip() else 0


def record_line(record: dict[str, Any]) -> bytes:
    try:
        line = msgspec.json.encode(record, enc_hook=str)
    except UnicodeEncodeError:
        return bad_line(UNDECODABLE)
    return line + b"\n" if len(line) < LIMITS.record_bytes else OVERSIZED


def has_too_many_values(json_text: bytes) -> bool:
    """Count the commas and opening brackets outside strings, since parsing is what would run out of memory."""
    if len(json_text) <= LIMITS.record_values:
        return False
    marks = json_text.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_MARKS)
    is_quote = np.frombuffer(marks, np.uint8) == ord('"')
    is_text = np.logical_xor.accumulate(is_quote) | is_quote
    return len(marks) - int(np.count_nonzero(is_text)) > LIMITS.record_values


def raw_line(line: str) -> bytes:
    return line.encode("utf-8", "surrogateescape")


def filled_lines(lines: list[bytes]) -> Iterator[tuple[int, bytes]]:
    """Yield the lines that are not blank, by number, without a byte order mark or white space around them."""
    for number, line in enumerate(lines):
        stripped = line.removeprefix(b"\xef\xbb\xbf").strip(_NOTHING)
        if stripped:
            yield number, stripped


def count_lines(data: bytes) -> int:
    """Count the lines, with or without a final newline. NumPy is several times faster at it than `bytes.count`."""
    newlines = int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))
    return newlines + 1 if data and not data.endswith(b"\n") else newlines


class SpooledLines(tempfile.SpooledTemporaryFile[bytes]):
    """A segment's lines. They move to a temporary file if they are very large, as in a table sorted by length."""

    def __init__(self) -> None:
        super().__init__(LIMITS.large_segment_bytes, prefix="tokenblend-")

    def __del__(self) -> None:
        self.close()

    def whole(self) -> bytes:
        self.seek(0)
        return self.read()

    def checksum(self) -> str:
        """Give the `hashing.checksum` of the whole."""
        digest = xxhash.xxh3_128()
        for _, block in blocks_of(self):
            digest.update(block)
        return digest.hexdigest()


def is_large(data: bytes | SpooledLines) -> bool:
    return (len(data) if isinstance(data, bytes) else data.seek(0, io.SEEK_END)) > LIMITS.large_segment_bytes


def blocks_of(data: bytes | SpooledLines) -> Iterator[tuple[int, bytes]]:
    """Yield each block of whole lines, with the number of lines before it. A usual segment is one block."""
    if not is_large(data):
        yield 0, data if isinstance(data, bytes) else data.whole()
        return
    stream, lines = io.BytesIO(data) if isinstance(data, bytes) else data, 0
    stream.seek(0)
    while block := stream.read(LIMITS.line_group_bytes) + stream.readline():
        yield lines, block
        lines += block.count(b"\n")
