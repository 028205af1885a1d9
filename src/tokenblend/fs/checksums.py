"""Checksums a file as the xxh3-128 of consecutive pieces, so that many writers can each sum their own."""

import itertools
import logging
from collections.abc import Callable, Mapping
from typing import IO

import msgspec

from tokenblend.errors import Damaged, redact
from tokenblend.fs.folder import Folder
from tokenblend.fs.overlap import ahead, at_once
from tokenblend.fs.stopping import raise_if_stopping
from tokenblend.hashing import Bytes, checksum
from tokenblend.limits import LIMITS

_PIECES_AT_ONCE = 4


class FileSum(msgspec.Struct):
    pieces: list[tuple[int, str]]
    """Size in bytes and checksum."""

    @property
    def size_bytes(self) -> int:
        return sum(size for size, _ in self.pieces)


def sum_of_stream(stream: IO[bytes]) -> FileSum:
    stream.seek(0)
    return FileSum([(len(data), checksum(data)) for data in iter(lambda: stream.read(LIMITS.checksum_bytes), b"")])


def sum_of_bytes(data: bytes) -> FileSum:
    return FileSum([(len(data), checksum(data))])


def all_present(folder: Folder, files: Mapping[str, FileSum]) -> bool:
    return folder.each(folder.size_bytes, files) == [file.size_bytes for file in files.values()]


class DamagedFile(Damaged):
    """A file is missing, or is not what its checksums say."""


def check_size(folder: Folder, name: str, expected: FileSum) -> None:
    if (size := folder.size_bytes(name)) != expected.size_bytes:
        fault = "is missing" if size is None else f"has {size:,} bytes, and should have {expected.size_bytes:,}"
        raise DamagedFile(f"{redact(folder.path(name))} {fault}.")


def check_piece(path: str, start_bytes: int, piece: tuple[int, str], data: Bytes) -> None:
    if checksum(data) != piece[1]:
        end = start_bytes + piece[0]
        raise DamagedFile(f"{redact(path)} fails its checksum between bytes {start_bytes:,} and {end:,}.")


def check_file(folder: Folder, name: str, expected: FileSum, look: Callable[[bytes], None] | None = None) -> None:
    """Read a file and compare it with its checksums. `look` is shown each piece."""
    check_size(folder, name, expected)
    starts = list(itertools.accumulate((size for size, _ in expected.pieces), initial=0))
    count = at_once(folder.url, most=_PIECES_AT_ONCE)
    with ahead(lambda span: folder.read(name, *span), itertools.pairwise(starts), count) as contents:
        for start, piece, data in zip(starts, expected.pieces, contents, strict=False):
            check_piece(folder.path(name), start, piece, data)
            if look:
                look(data)


def check_files(folder: Folder, files: Mapping[str, FileSum], fix: str) -> None:
    """Raise for the first file that is damaged, with `fix` as the advice."""
    try:
        for name, expected in files.items():
            check_file(folder, name, expected)
    except DamagedFile as damage:
        raise DamagedFile(f"{damage} {fix}") from None


def first_damaged(folder: Folder, files: Mapping[str, FileSum], outcome: str = "It is written again.") -> str | None:
    """Name the first file that is damaged, and log that with what comes of it."""
    for name, expected in files.items():
        try:
            check_file(folder, name, expected, lambda _: raise_if_stopping())
        except DamagedFile as damage:
            logging.getLogger("tokenblend").warning("%s %s", damage, outcome)
            return name
    return None
