"""Describes an input file, pinned to the state it had when it was listed."""

import datetime
import re
from typing import IO, Any

import msgspec

from tokenblend.errors import redact
from tokenblend.hashing import key_of
from tokenblend.wording import legible


class InputFile(msgspec.Struct, frozen=True):
    url: str
    name: str
    """Relative to the path's root. It seeds the sample order, so moving the root changes nothing."""
    size_bytes: int
    stamp: str
    """Changes whenever the content does."""
    options: dict[str, Any] = {}
    companions: tuple["InputFile", ...] = ()
    """Other files that reading this one needs: a Megatron index, or the shards that its last document runs into."""
    continues_a_shard: bool = False
    has_grown: bool = False
    """Only its first `size_bytes` are read: a version was made from those, and more was appended since."""

    @property
    def on_hub(self) -> bool:
        return self.url.startswith("hub://")

    @property
    def shown(self) -> str:
        return redact(legible(self.url).replace("hub://", "hf://datasets/"))

    @property
    def origin(self) -> str:
        """Identify the file in a way that stays the same when a Hub dataset gets a new commit."""
        if self.on_hub:
            return re.sub(r"@\w+", "", self.url, count=1)
        # A query may be a signature, so it is not shown; but it may also be all that tells two files apart.
        query = self.url.partition("?")[2] if self.shown.endswith("?***") else ""
        return f"{self.shown}{key_of(query)}" if query else self.shown

    @property
    def full_stamp(self) -> str:
        stamp = f"{self.stamp}<{self.size_bytes}" if self.has_grown else self.stamp
        return "|".join([stamp, *(file.stamp for file in self.companions), str(self.continues_a_shard)])


class Listing(msgspec.Struct):
    files: list[InputFile]
    commit: str | None = None
    warnings: list[str] = []
    faults: list[str] = []
    """What shows the files to be incomplete."""
    evaluation: list[str] = []
    """The URLs of the test and validation files that a folder or glob holds without naming them."""
    version: int = 0
    """Of the rules that made it, for one that is stored."""

    @property
    def size_bytes(self) -> int:
        return sum(file.size_bytes for file in self.files)


def remote_stamp(info: dict[str, Any]) -> str | None:
    """Make a remote file's stamp. None means that the storage cannot tell two contents of one size apart."""
    for key in ("ETag", "etag", "generation", "blob_id", "mtime", "LastModified", "Last-Modified", "modify", "created"):
        if value := info.get(key):
            # A listing and a single file's `info` may spell one value differently.
            value = value.timestamp() if isinstance(value, datetime.datetime) else str(value).strip('"')
            return f"{info['size']}:{value}"
    return None


def read_bytes_between(stream: IO[bytes], start: int, end: int) -> bytes:
    stream.seek(start)
    return stream.read(end - start)
