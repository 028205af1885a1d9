"""The S3 requests that s3fs would make at a higher price, and the rule for an upload's parts."""

from typing import Any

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
