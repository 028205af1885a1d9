"""An input file, pinned to the state it had when it was listed."""

import io
import os
import re
from collections.abc import Callable
from typing import IO, Any

import msgspec

from tokenblend.errors import TransientError, redact
from tokenblend.storage.filesystems import filesystem, is_local, with_retries

_FIRST_BLOCK_BYTES, _LARGEST_BLOCK_BYTES = 64 << 10, 32 << 20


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

    @property
    def on_hub(self) -> bool:
        return self.url.startswith("hub://")

    @property
    def shown(self) -> str:
        return redact(self.url.replace("hub://", "hf://datasets/"))

    @property
    def origin(self) -> str:
        """What stays the same when a Hub dataset gets a new commit."""
        return re.sub(r"@\w+", "", self.url, count=1) if self.on_hub else self.shown

    @property
    def full_stamp(self) -> str:
        return "|".join([self.stamp, *(file.stamp for file in self.companions), str(self.continues_a_shard)])


class Listing(msgspec.Struct):
    files: list[InputFile]
    commit: str | None = None
    warnings: list[str] = []

    @property
    def size_bytes(self) -> int:
        return sum(file.size_bytes for file in self.files)


def local_stamp(status: os.stat_result) -> str:
    # ctime, because `cp -p` and `rsync -t` put an old mtime on new content.
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}:{status.st_ino}"


def remote_stamp(info: dict[str, Any]) -> str | None:
    """None when the storage offers nothing that tells two contents of one size apart."""
    for key in ("ETag", "etag", "generation", "blob_id", "mtime", "LastModified", "Last-Modified", "modify", "created"):
        if info.get(key):
            return f"{info['size']}:{str(info[key]).strip(chr(34))}"
    return None


def check_unchanged(file: InputFile) -> None:
    for one in (file, *file.companions):
        if one.on_hub or one.options.get("streamed"):  # pinned to a commit
            continue
        try:
            if is_local(one.url):
                stamp: str | None = local_stamp(os.stat(one.url))
            else:
                fs, path = filesystem(one.url, one.options)
                stamp = remote_stamp(with_retries(lambda: fs.info(path))) or one.stamp  # noqa: B023
        except FileNotFoundError:
            stamp = None
        if stamp != one.stamp:
            raise TransientError(f"{one.shown} changed while it was being read. Run again once it is complete.")


def open_input(file: InputFile) -> IO[bytes]:
    if is_local(file.url):
        return open(file.url, "rb")
    if file.options.get("streamed"):
        return io.BytesIO()
    if file.on_hub:
        from tokenblend.sources.hub import fetch_range

        return io.BufferedReader(_RemoteFile(file, lambda start, end: fetch_range(file, start, end)))
    fs, path = filesystem(file.url, file.options)
    return io.BufferedReader(_RemoteFile(file, lambda start, end: fs.cat_file(path, start=start, end=end)))


def read_range(stream: IO[bytes], start: int, end: int) -> bytes:
    stream.seek(start)
    return stream.read(end - start)


class _RemoteFile(io.RawIOBase):
    """Ranged requests that grow while reading is sequential: a sample stays small, and a full pass makes few."""

    def __init__(self, file: InputFile, fetch: Callable[[int, int], bytes]) -> None:
        self._file, self._fetch = file, fetch
        self._position = self._block_start = self._run_bytes = 0
        self._block = memoryview(b"")

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size_bytes)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._file.size_bytes:
            return 0
        if not 0 <= self._position - self._block_start < len(self._block):
            self._load(len(buffer))
        data = self._block[self._position - self._block_start :][: len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def _load(self, wanted_bytes: int) -> None:
        start = self._position
        sequential = start == self._block_start + len(self._block)
        self._run_bytes = self._run_bytes + len(self._block) if sequential else 0
        ahead = min(self._run_bytes // 2, _LARGEST_BLOCK_BYTES)
        end = min(start + max(wanted_bytes, ahead) + _FIRST_BLOCK_BYTES, self._file.size_bytes)

        def fetch() -> bytes:
            data = self._fetch(start, end)
            if len(data) != end - start:
                raise TransientError(f"{self._file.shown} sent {len(data):,} bytes of the {end - start:,} asked for.")
            return data

        self._block, self._block_start = memoryview(with_retries(fetch)), start
