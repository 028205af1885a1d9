"""One large file, written in pieces by many workers and published by the driver."""

import contextlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from tokenblend.hashing import Bytes
from tokenblend.storage.filesystems import filesystem, protocol_of, with_retries
from tokenblend.storage.folder import Folder, naming, temporary_beside


class PiecedFile(Protocol):
    def put(self, number: int, offset_bytes: int, parts: Sequence[Bytes]) -> str:
        """Write one piece, in any process and any order. Returns a receipt for `commit`."""

    def commit(self, receipts: list[str]) -> None: ...

    def discard(self) -> None: ...


def begin_pieces(folder: Folder, name: str) -> PiecedFile:
    """Every piece but the last must hold 5 MiB or more, and there may be 10,000: S3's limits."""
    if folder.is_local:
        return _AtOffsets.begin(folder.path(name))
    if protocol_of(folder.url) in ("s3", "s3a"):
        return _Multipart.begin(folder.path(name))
    return _Staged(Folder(temporary_beside(folder.path(name))), folder, name)


@dataclass(frozen=True)
class _AtOffsets:
    temporary: str
    path: str

    @classmethod
    def begin(cls, path: str) -> "_AtOffsets":
        temporary = temporary_beside(path)
        with naming(path):
            os.makedirs(os.path.dirname(path), exist_ok=True)
            open(temporary, "xb").close()
        return cls(temporary, path)

    def put(self, number: int, offset_bytes: int, parts: Sequence[Bytes]) -> str:
        with naming(self.path), open(self.temporary, "r+b") as file:
            file.seek(offset_bytes)
            file.writelines(parts)
            file.flush()
            os.fsync(file.fileno())
        return ""

    def commit(self, receipts: list[str]) -> None:
        with naming(self.path):
            os.replace(self.temporary, self.path)

    def discard(self) -> None:
        with contextlib.suppress(OSError):
            os.unlink(self.temporary)


@dataclass(frozen=True)
class _Multipart:
    url: str
    upload_id: str

    @classmethod
    def begin(cls, url: str) -> "_Multipart":
        return cls(url, _call_s3(url, "create_multipart_upload")["UploadId"])

    def put(self, number: int, offset_bytes: int, parts: Sequence[Bytes]) -> str:
        body = b"".join(parts)
        return _call_s3(self.url, "upload_part", UploadId=self.upload_id, PartNumber=number + 1, Body=body)["ETag"]

    def commit(self, receipts: list[str]) -> None:
        parts = [{"PartNumber": number, "ETag": tag} for number, tag in enumerate(receipts, 1)]
        _call_s3(self.url, "complete_multipart_upload", UploadId=self.upload_id, MultipartUpload={"Parts": parts})

    def discard(self) -> None:
        with contextlib.suppress(Exception):
            _call_s3(self.url, "abort_multipart_upload", UploadId=self.upload_id)


def _call_s3(url: str, method: str, **arguments: object) -> dict[str, str]:
    fs, path = filesystem(url)
    bucket, key, _ = fs.split_path(path)
    return with_retries(lambda: fs.call_s3(method, Bucket=bucket, Key=key, **arguments))


@dataclass(frozen=True)
class _Staged:
    """For storage that cannot be written in parallel: the pieces become objects, which `commit` joins."""

    staging: Folder
    folder: Folder
    name: str

    def put(self, number: int, offset_bytes: int, parts: Sequence[Bytes]) -> str:
        self.staging.write(str(number), *parts)
        return str(number)

    def commit(self, receipts: list[str]) -> None:
        with self.folder.writing(self.name) as file:
            for receipt in receipts:
                file.write(self.staging.read(receipt))
        self.discard()

    def discard(self) -> None:
        with contextlib.suppress(Exception):
            self.staging.delete(*(file.name for file in self.staging.files()))
