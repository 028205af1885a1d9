"""Counts the lines before chunks of JSON Lines. A run that samples a large file does not read them."""

from collections.abc import Iterable, Iterator, Sequence

import msgspec

from tokenblend.errors import DataError
from tokenblend.fs.folder import Folder
from tokenblend.hashing import checksum
from tokenblend.limits import LIMITS
from tokenblend.sources.files import InputFile
from tokenblend.sources.opening import open_input
from tokenblend.sources.readers.jsonl import count_lines_between, lines_starting_in
from tokenblend.store.options import chunk_key
from tokenblend.store.origins import ChunkOrigin, OriginFile
from tokenblend.store.records import read_record

FIRST_LINES = "first-lines.json"
"""In a copy's entry of origins: the counts, since the input does not travel with it."""


class FirstLines(msgspec.Struct):
    lines: dict[str, dict[int, int]] = {}
    """By a file's URL, then by the byte at which a chunk starts."""


def read_first_lines(origins: Folder) -> FirstLines:
    return read_record(origins, FIRST_LINES, FirstLines) or FirstLines()


def count_first_lines(
    file: OriginFile, chunks: Iterable[ChunkOrigin], options_keys: Sequence[str]
) -> Iterator[tuple[int, int]]:
    """Yield each chunk's start and the lines before it, in one pass. Raises if the file no longer holds a chunk."""
    url, lines, position = file.url.replace("hf://datasets/", "hub://"), 0, 0
    with open_input(InputFile(url, file.name, file.size_bytes, "")) as stream:
        for chunk in sorted(chunks, key=lambda chunk: chunk.start_bytes):
            end = min(chunk.start_bytes + LIMITS.chunk_bytes, file.size_bytes)
            content = [checksum(lines_starting_in(stream, chunk.start_bytes, end))]
            if chunk.key not in (chunk_key(key, content) for key in options_keys):
                raise DataError("it has changed")
            lines += count_lines_between(stream, position, chunk.start_bytes)
            position = chunk.start_bytes
            yield position, lines
