"""Checksums a file as the xxh3-128 of consecutive pieces, so that many writers can each sum their own."""

from collections.abc import Mapping
from typing import IO

import msgspec

from tokenblend.fs.folder import Folder
from tokenblend.hashing import checksum

_PIECE_BYTES = 16 << 20


class FileSum(msgspec.Struct):
    pieces: list[tuple[int, str]]
    """Size in bytes and checksum."""

    @property
    def size_bytes(self) -> int:
        return sum(size for size, _ in self.pieces)


def sum_of_stream(stream: IO[bytes]) -> FileSum:
    stream.seek(0)
    return FileSum([(len(data), checksum(data)) for data in iter(lambda: stream.read(_PIECE_BYTES), b"")])


def sum_of_bytes(data: bytes) -> FileSum:
    return FileSum([(len(data), checksum(data))])


def all_present(folder: Folder, files: Mapping[str, FileSum]) -> bool:
    return all(folder.size_bytes(name) == file.size_bytes for name, file in files.items())
