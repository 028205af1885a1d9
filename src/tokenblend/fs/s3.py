"""The S3 requests that s3fs would make at a higher price, and uploads in parts."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from tokenblend.errors import TokenblendError
from tokenblend.fs.filesystems import filesystem, request_to
from tokenblend.limits import LIMITS

_MOST_PARTS = 10_000
_MAY_FIND_NOTHING = ("head_object", "abort_multipart_upload", "list_parts")


def part_bytes(size_bytes: int) -> int:
    """Give the size of every part of an upload but the last. Cloudflare R2 refuses parts that differ."""
    return max(LIMITS.least_upload_part_bytes, -(-size_bytes // _MOST_PARTS))


def call_s3(url: str, method: str, **arguments: object) -> dict[str, Any]:
    """Make one request about an object, with retries."""
    fs, path = filesystem(url)
    bucket, key, _ = fs.split_path(path)
    return request_to(
        url, lambda: fs.call_s3(method, Bucket=bucket, Key=key, **arguments), method not in _MAY_FIND_NOTHING
    )


class HeldPart(NamedTuple):
    etag: str
    size_bytes: int


@dataclass(frozen=True)
class Upload:
    """An open multipart upload. Any process may send its parts, which are numbered from 1."""

    url: str
    id: str

    @classmethod
    def begin(cls, url: str, **metadata: str) -> "Upload":
        return cls(url, call_s3(url, "create_multipart_upload", Metadata=metadata)["UploadId"])

    def send(self, number: int, body: bytes) -> str:
        """Send a part, and give its ETag."""
        return self._call("upload_part", PartNumber=number, Body=body)["ETag"]

    def held_parts(self) -> dict[int, HeldPart]:
        """List the parts that have arrived, by number. Raises FileNotFoundError if the upload has ended."""
        held: dict[int, HeldPart] = {}
        while True:
            page = self._call("list_parts", PartNumberMarker=max(held, default=0))
            for part in page.get("Parts", []):
                held[part["PartNumber"]] = HeldPart(part["ETag"], part["Size"])
            if not page["IsTruncated"]:
                return held

    def complete(self, etags: list[str], is_complete: Callable[[], bool]) -> None:
        """Publish the object. After an error, `is_complete` tells whether it is there all the same."""
        parts = [{"PartNumber": number, "ETag": etag} for number, etag in enumerate(etags, 1)]
        try:
            self._call("complete_multipart_upload", MultipartUpload={"Parts": parts})
        except TokenblendError:
            if not is_complete():  # only the answer may have been lost, and a second try finds no upload
                raise

    def abort(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._call("abort_multipart_upload")

    def _call(self, method: str, **arguments: object) -> dict[str, Any]:
        return call_s3(self.url, method, UploadId=self.id, **arguments)
