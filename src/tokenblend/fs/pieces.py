"""Writes one large file in pieces from many workers, for the driver to publish."""

import contextlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import IO, Protocol

from tokenblend.fs.filesystems import is_s3
from tokenblend.fs.folder import TEMPORARY_SUFFIX, Folder, naming, temporary_beside
from tokenblend.fs.local import make_folders, share
from tokenblend.fs.overlap import ahead, at_once
from tokenblend.fs.owners import owner_is_dead, unique_name
from tokenblend.fs.s3 import Upload, call_s3, part_bytes
from tokenblend.hashing import Bytes
from tokenblend.limits import LIMITS

_UPLOAD_NOTE = f".upload{TEMPORARY_SUFFIX}"
_LARGEST_PAGE_BYTES = 64 << 10
_STAGED_AT_ONCE = 4


class PiecedFile(Protocol):
    @property
    def grain_bytes(self) -> int:
        """Every write starts at a multiple of this, and ends at one or at the end of the file."""

    def put(self, offset_bytes: int, parts: Sequence[Bytes]) -> list[str]:
        """Write a range, in any process and any order. Returns receipts, which `commit` needs in the file's order."""

    def commit(self, receipts: list[str]) -> None: ...

    def discard(self) -> None: ...


def begin_pieces(folder: Folder, name: str, size_bytes: int) -> PiecedFile:
    if folder.is_local:
        return _AtOffsets.begin(folder.path(name))
    if 0 < size_bytes <= LIMITS.one_request_bytes:
        return _Whole(folder, name, size_bytes)
    _clear_abandoned(folder)
    if is_s3(folder.url):
        return _Multipart.begin(folder, name, part_bytes(size_bytes))
    return _Staged(folder, name, unique_name())


def cut(parts: Sequence[Bytes], start: int, end: int) -> list[Bytes]:
    """Give the bytes from `start` to `end` of the joined parts, without copying them."""
    kept: list[Bytes] = []
    for part in parts:
        if start < len(part) and end > max(start, 0):
            kept.append(memoryview(part)[max(start, 0) : end])
        start, end = start - len(part), end - len(part)
    return kept


def _clear_abandoned(folder: Folder) -> None:
    """Remove the pieces of killed processes. S3 would bill for theirs for ever, and list them nowhere."""
    for name in (file.name for file in folder.files() if file.name.endswith(TEMPORARY_SUFFIX)):
        if owner_is_dead(name):
            with contextlib.suppress(Exception):  # another run may be clearing them too
                delete_leftover(folder, name)


def delete_leftover(folder: Folder, name: str) -> None:
    """Delete any file; if it is the note of an open upload, abort that first."""
    if not name.endswith(_UPLOAD_NOTE):
        folder.delete(name)
        return
    parent, _, note = folder.path(name).rpartition("/")
    target, upload_id = folder.read(name).decode().split("\n")
    _Multipart(Upload(f"{parent}/{target}", upload_id), Folder(parent), note).discard()


def _hand_to_disk(file: IO[bytes], start: int) -> None:
    """Start writing out what lies between `start` and the position, and drop from the cache what is written."""
    file.flush()
    whole_pages = (file.tell() - start) // _LARGEST_PAGE_BYTES
    if whole_pages and hasattr(os, "posix_fadvise"):
        os.posix_fadvise(file.fileno(), start, whole_pages * _LARGEST_PAGE_BYTES, os.POSIX_FADV_DONTNEED)


@dataclass(frozen=True)
class _AtOffsets:
    temporary: str
    path: str
    grain_bytes: int = _LARGEST_PAGE_BYTES
    """An NFS client may send a whole page for a write to part of it, so no two machines may write to one page."""

    @classmethod
    def begin(cls, path: str) -> "_AtOffsets":
        temporary = temporary_beside(path)
        with naming(path):
            make_folders(os.path.dirname(path))
            open(temporary, "xb").close()
            share(temporary)
        return cls(temporary, path)

    def put(self, offset_bytes: int, parts: Sequence[Bytes]) -> list[str]:
        with naming(self.path), open(self.temporary, "r+b") as file:
            file.seek(offset_bytes)
            for part in parts:
                file.write(part)
                _hand_to_disk(file, offset_bytes)  # so the disk works while the next part is copied
            os.fsync(file.fileno())
            _hand_to_disk(file, offset_bytes)  # or the output would push the chunks still to be read out of the cache
        return []

    def commit(self, receipts: list[str]) -> None:
        with naming(self.path):
            os.replace(self.temporary, self.path)

    def discard(self) -> None:
        with contextlib.suppress(OSError):
            os.unlink(self.temporary)


@dataclass(frozen=True)
class _Whole:
    """A file so small that one worker sends it in one request, where an upload in parts would take six."""

    folder: Folder
    name: str
    grain_bytes: int

    def put(self, offset_bytes: int, parts: Sequence[Bytes]) -> list[str]:
        self.folder.write(self.name, *parts)
        return []

    def commit(self, receipts: list[str]) -> None:
        pass

    def discard(self) -> None:
        pass


@dataclass(frozen=True)
class _Multipart:
    upload: Upload
    folder: Folder
    note: str
    """A file in `folder` that holds the upload's id while it is open, for whoever finds this process dead."""
    grain_bytes: int = 0

    @classmethod
    def begin(cls, folder: Folder, name: str, grain_bytes: int) -> "_Multipart":
        note = f".{unique_name()}{_UPLOAD_NOTE}"
        file = cls(Upload.begin(folder.path(name), upload=note), folder, note, grain_bytes)
        try:
            folder.write(note, f"{name}\n{file.upload.id}".encode())
        except BaseException:
            file.discard()
            raise
        return file

    def put(self, offset_bytes: int, parts: Sequence[Bytes]) -> list[str]:
        def send(start: int) -> str:
            number = (offset_bytes + start) // self.grain_bytes + 1
            return self.upload.send(number, b"".join(cut(parts, start, start + self.grain_bytes)))

        size_bytes = sum(map(len, parts))
        return self.folder.each(send, range(0, max(size_bytes, 1), self.grain_bytes))  # an empty file has one part

    def commit(self, receipts: list[str]) -> None:
        self.upload.complete(receipts, self._is_complete)
        with contextlib.suppress(Exception):  # the note stays for a later run
            self.folder.delete(self.note)

    def _is_complete(self) -> bool:
        try:
            return call_s3(self.upload.url, "head_object")["Metadata"].get("upload") == self.note
        except FileNotFoundError:
            return False

    def discard(self) -> None:
        with contextlib.suppress(Exception):  # the note stays for a later run
            self.upload.abort()
            self.folder.delete(self.note)


@dataclass(frozen=True)
class _Staged:
    """Stores each piece as an object and joins them in `commit`, for storage that cannot be written in parallel."""

    folder: Folder
    name: str
    owner: str
    grain_bytes: int = 1

    def put(self, offset_bytes: int, parts: Sequence[Bytes]) -> list[str]:
        piece = f".{self.owner}-{offset_bytes}{TEMPORARY_SUFFIX}"
        self.folder.write(piece, *parts)
        return [piece]

    def commit(self, receipts: list[str]) -> None:
        count = at_once(self.folder.url, most=_STAGED_AT_ONCE)
        with self.folder.writing(self.name) as file, ahead(self.folder.read, receipts, count) as pieces:
            file.writelines(pieces)
        self.discard()

    def discard(self) -> None:
        with contextlib.suppress(Exception):
            self.folder.delete(*(file.name for file in self.folder.files() if self.owner in file.name))
