"""The file that lists a tokenized entry's picks. It is one MessagePack map, written and read a little at a time."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeVar

import msgspec
import xxhash

from tokenblend.fs.folder import Folder
from tokenblend.fs.spill import Spool, array_header, batched
from tokenblend.hashing import checksum_of_blocks
from tokenblend.store.layout import SELECTION
from tokenblend.store.records import Pick, Tokenized

T = TypeVar("T")

_BLOCK_BYTES = 8 << 20
_VALUES_AT_ONCE = 256
# msgspec cannot decode a stream, so these find where a value ends. A group holds the count of what follows it.
_KEY = rb"\xd9\x20.{32}"
_NUMBER = rb"(?:[\x00-\x7f]|\xcc.|\xcd..|\xce.{4}|\xcf.{8})"
_PICK_START = re.compile(rb"\x95" + _KEY + _NUMBER * 3 + rb"(?:\xc0|\xc4(.)|\xc5(..)|\xc6(.{4}))", re.DOTALL)
_KEY_START = re.compile(_KEY, re.DOTALL)
_LIST_START = re.compile(rb"\x83?[\xa0-\xbf][a-z]+(?:([\x90-\x9f])|\xdc(..)|\xdd(.{4}))", re.DOTALL)


class Selection(NamedTuple):
    train: Spool[Pick]
    valid: Spool[Pick]
    consumed: Spool[str]
    """The key of every chunk that making this selection again would need."""


def packed_list(count: int, values: Iterable[object]) -> Iterator[bytes]:
    """Yield the MessagePack of a list of `count` values, in blocks."""
    yield array_header(count)
    for batch in batched(values, _VALUES_AT_ONCE):
        yield msgspec.msgpack.encode(batch)[len(array_header(len(batch))) :]


def packed_selection(selection: Selection) -> Iterator[bytes]:
    yield b"\x83"  # a map of three
    for name, values in selection._asdict().items():
        yield msgspec.msgpack.encode(name)
        yield from packed_list(len(values), values)


def write_selection(folder: Folder, selection: Selection) -> None:
    with folder.writing(SELECTION) as file:
        file.writelines(packed_selection(selection))


def _blocks(folder: Folder) -> Iterator[bytes]:
    yield (first := folder.read(SELECTION, 0, _BLOCK_BYTES))
    if len(first) == _BLOCK_BYTES:
        for start in range(_BLOCK_BYTES, folder.size_bytes(SELECTION) or 0, _BLOCK_BYTES):
            yield folder.read(SELECTION, start, start + _BLOCK_BYTES)


def has_selection(root: Folder, tokenized: Tokenized) -> bool:
    try:
        return checksum_of_blocks(_blocks(root / tokenized.name)) == tokenized.selection_checksum
    except (FileNotFoundError, NotADirectoryError):
        return False


def read_selection(root: Folder, tokenized: Tokenized) -> Selection | None:
    """Read an entry's selection. None means that it is absent or damaged."""
    reader = _Reader(_blocks(root / tokenized.name))
    try:
        picks = [reader.values(Pick, _PICK_START) for _ in ("train", "valid")]
        selection = Selection(picks[0], picks[1], reader.values(str, _KEY_START))
        return selection if reader.checksum() == tokenized.selection_checksum else None
    except (FileNotFoundError, NotADirectoryError, EOFError):
        return None


class _Reader:
    """Raises EOFError unless the blocks hold what is asked for."""

    _LONGEST_START_BYTES = 128

    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks, self._digest = blocks, xxhash.xxh3_128()
        self._data, self._at = b"", 0

    def _have(self, count: int) -> bool:
        while len(self._data) - self._at < count:
            if not (block := next(self._blocks, None)):
                return False
            self._digest.update(block)
            self._data, self._at = self._data[self._at :] + block, 0
        return True

    def _match(self, start: re.Pattern[bytes]) -> tuple[re.Match[bytes], int]:
        self._have(self._LONGEST_START_BYTES)
        if not (found := start.match(self._data, self._at)):
            raise EOFError
        return found, int.from_bytes(found[found.lastindex], "big") if found.lastindex else 0

    def values(self, kind: type[T], start: re.Pattern[bytes]) -> Spool[T]:
        """Read the next field, which is a list."""
        found, count = self._match(_LIST_START)
        self._at, values = found.end(), Spool(kind)
        for _ in range(count & 15 if found[1] else count):
            found, more_bytes = self._match(start)
            if not self._have(size_bytes := found.end() - self._at + more_bytes):
                raise EOFError
            values.append_packed(self._data[self._at : self._at + size_bytes])
            self._at += size_bytes
        return values

    def checksum(self) -> str:
        self._have(1)  # any further block is damage
        return self._digest.hexdigest()
