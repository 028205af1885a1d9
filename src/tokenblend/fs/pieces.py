"""Writes one large file in pieces from many workers, for the driver to publish."""

import contextlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from tokenblend.errors import TokenblendError
from tokenblend.fs.filesystems import filesystem, protocol_of, request_to
from tokenblend.fs.folder import TEMPORARY_SUFFIX, Folder, naming, temporary_beside
from tokenblend.fs.owners import owner_is_dead, unique_name
from tokenblend.fs.sharing import make_folders, share
from tokenblend.hashing import Bytes

_UPLOAD_NOTE = f".upload{TEMPORARY_SUFFIX}"


class PiecedFile(Protocol):
    def put(self, number: int, offset_bytes: int, parts: Sequence[Bytes]) -> str:
        """Write one piece, in any process and any order. Returns a receipt for `commit`."""

    def commit(self, receipts: list[str]) -> None: ...

    def discard(self) -> None: ...


def begin_pieces(folder: Folder, name: str) -> PiecedFile:
    """Start a file. As on S3, it may have 10,000 pieces, and each but the last must hold 5 MiB or more."""
    if folder.is_local:
        return _AtOffsets.begin(folder.path(name))
    _clear_abandoned(folder)
    if protocol_of(folder.url) in ("s3", "s3a"):
        return _Multipart.begin(folder, name)
    return _Staged(folder, name, unique_name())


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
    _Multipart(Folder(parent), target, upload_id, note).discard()


@dataclass(frozen=True)
class _AtOffsets:
    temporary: str
    path: str

    @classmethod
    def begin(cls, path: str) -> "_AtOffsets":
        temporary = temporary_beside(path)
        with naming(path):
            make_folders(os.path.dirname(path))
            open(temporary, "xb").close()
            share(temporary)
        return cls(temporary, path)

    def put(self, number: int, offset_bytes: int, parts: Sequence[Bytes]) -> str:
        with naming(self.path), open(self.temporary, "r+b") as file:
            file.seek(offset_bytes)
            file.writelines(parts)
            file.flush()
            os.fsync(file.fileno())
            if hasattr(os, "posix_fadvise"):  # or the output would push the chunks still to be read out of the cache
                os.posix_fadvise(file.fileno(), offset_bytes, file.tell() - offset_bytes, os.POSIX_FADV_DONTNEED)
        return ""

    def commit(self, receipts: list[str]) -> None:
        with naming(self.path):
            os.replace(self.temporary, self.path)

    def discard(self) -> None:
        with contextlib.suppress(OSError):
            os.unlink(self.temporary)


@dataclass(frozen=True)
class _Multipart:
    folder: Folder
    name: str
    upload_id: str
    note: str
    """A file that holds the upload's id while it is open, for whoever finds this process dead."""

    @classmethod
    def begin(cls, folder: Folder, name: str) -> "_Multipart":
        note = f".{unique_name()}{_UPLOAD_NOTE}"
        created = _call_s3(folder.path(name), "create_multipart_upload", Metadata={"upload": note})
        upload = cls(folder, name, created["UploadId"], note)
        try:
            folder.write(note, f"{name}\n{upload.upload_id}".encode())
        except BaseException:
            upload.discard()
            raise
        return upload

    def _call(self, method: str, **arguments: object) -> dict[str, Any]:
        return _call_s3(self.folder.path(self.name), method, UploadId=self.upload_id, **arguments)

    def put(self, number: int, offset_bytes: int, parts: Sequence[Bytes]) -> str:
        return self._call("upload_part", PartNumber=number + 1, Body=b"".join(parts))["ETag"]

    def commit(self, receipts: list[str]) -> None:
        parts = [{"PartNumber": number, "ETag": tag} for number, tag in enumerate(receipts, 1)]
        try:
            self._call("complete_multipart_upload", MultipartUpload={"Parts": parts})
        except TokenblendError:
            if not self._is_complete():  # only the answer may have been lost, and a second try finds no upload
                raise
        self.discard(abort=False)

    def _is_complete(self) -> bool:
        try:
            return _call_s3(self.folder.path(self.name), "head_object")["Metadata"].get("upload") == self.note
        except FileNotFoundError:
            return False

    def discard(self, abort: bool = True) -> None:
        with contextlib.suppress(Exception):  # the note stays for a later run
            if abort:
                with contextlib.suppress(FileNotFoundError):
                    self._call("abort_multipart_upload")
            self.folder.delete(self.note)


def _call_s3(url: str, method: str, **arguments: object) -> dict[str, Any]:
    fs, path = filesystem(url)
    bucket, key, _ = fs.split_path(path)
    writes = method not in ("head_object", "abort_multipart_upload")  # for these, "not found" is an answer
    return request_to(url, lambda: fs.call_s3(method, Bucket=bucket, Key=key, **arguments), writes)


@dataclass(frozen=True)
class _Staged:
    """Stores each piece as an object and joins them in `commit`, for storage that cannot be written in parallel."""

    folder: Folder
    name: str
    owner: str

    def put(self, number: int, offset_bytes: int, parts: Sequence[Bytes]) -> str:
        self.folder.write(piece := f".{self.owner}-{number}{TEMPORARY_SUFFIX}", *parts)
        return piece

    def commit(self, receipts: list[str]) -> None:
        with self.folder.writing(self.name) as file:
            for receipt in receipts:
                file.write(self.folder.read(receipt))
        self.discard()

    def discard(self) -> None:
        with contextlib.suppress(Exception):
            self.folder.delete(*(file.name for file in self.folder.files() if self.owner in file.name))
