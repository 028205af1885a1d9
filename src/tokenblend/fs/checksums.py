"""Checksums a file as the xxh3-128 of consecutive pieces, so that many writers can each sum their own."""

from collections.abc import Mapping
from typing import IO

import msgspec

from tokenblend.errors import DataError, redact
from tokenblend.fs.folder import Folder
from tokenblend.hashing import Bytes, checksum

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
    return folder.each(folder.size_bytes, files) == [file.size_bytes for file in files.values()]


class DamagedFile(DataError):
    """A file is missing, or is not what its checksums say."""


def check_size(folder: Folder, name: str, expected: FileSum) -> None:
    if (size := folder.size_bytes(name)) != expected.size_bytes:
        fault = "is missing" if size is None else f"has {size:,} bytes, and should have {expected.size_bytes:,}"
        raise DamagedFile(f"{redact(folder.path(name))} {fault}.")


def check_piece(path: str, start_bytes: int, piece: tuple[int, str], data: Bytes) -> None:
    if checksum(data) != piece[1]:
        end = start_bytes + piece[0]
        raise DamagedFile(f"{redact(path)} fails its checksum between bytes {start_bytes:,} and {end:,}.")
