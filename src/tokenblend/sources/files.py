"""An input file, pinned to the state it had when it was listed."""

import datetime
import io
import os
import re
from collections.abc import Callable
from typing import IO, Any

import msgspec

from tokenblend.errors import DataError, TransientError, redact
from tokenblend.hashing import key_of
from tokenblend.storage.filesystems import filesystem, info_of, is_local, protocol_of, request_to
from tokenblend.wording import legible

_FIRST_BLOCK_BYTES, _LARGEST_BLOCK_BYTES = 64 << 10, 32 << 20
_HTTP_TIMEOUT_SECONDS = 60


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
        return redact(legible(self.url).replace("hub://", "hf://datasets/"))

    @property
    def origin(self) -> str:
        """What stays the same when a Hub dataset gets a new commit."""
        if self.on_hub:
            return re.sub(r"@\w+", "", self.url, count=1)
        # A query may be a signature, so it is not shown; but it may also be all that tells two files apart.
        query = self.url.partition("?")[2] if self.url.startswith("http") else ""
        return f"{self.shown}{key_of(query)}" if query else self.shown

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
        if value := info.get(key):
            # A listing and a single file's `info` may spell one value differently.
            value = value.timestamp() if isinstance(value, datetime.datetime) else str(value).strip('"')
            return f"{info['size']}:{value}"
    return None


def check_unchanged(file: InputFile) -> None:
    for one in (file, *file.companions):
        if one.on_hub or one.options.get("streamed"):  # pinned to a commit
            continue
        try:
            if is_local(one.url):
                stamp: str | None = local_stamp(os.stat(one.url))
            else:
                stamp = remote_stamp(info_of(one.url, one.options)) or one.stamp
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
    if protocol_of(file.url) in ("http", "https"):
        return io.BufferedReader(_RemoteFile(file, lambda start, end: _http_range(fs, file, start, end)))
    return io.BufferedReader(_RemoteFile(file, lambda start, end: fs.cat_file(path, start=start, end=end)))


def check_whole_answer(file: InputFile) -> None:
    """Call it before taking the body from a server that ignored `Range`, and would send it all for every chunk."""
    if file.size_bytes > _LARGEST_BLOCK_BYTES:
        raise DataError(f"The server of {file.shown} cannot send part of a file. Download it, and use that `path`.")


def _http_range(fs: Any, file: InputFile, start: int, end: int) -> bytes:
    """Not `fs.cat_file`, which takes a whole or a compressed answer for the range."""
    from aiohttp import ClientTimeout
    from fsspec.asyn import sync

    async def request() -> bytes:
        headers = {**fs.kwargs.get("headers", {}), "Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        timeout = ClientTimeout(sock_connect=_HTTP_TIMEOUT_SECONDS, sock_read=_HTTP_TIMEOUT_SECONDS)
        options = {"timeout": timeout, "auto_decompress": False, **fs.kwargs, "headers": headers}
        async with (await fs.set_session()).get(fs.encode_url(file.url), **options) as response:
            response.raise_for_status()
            if response.status == 206:
                return await response.read()
            check_whole_answer(file)
            return (await response.read())[start:end]

    return sync(fs.loop, request)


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

        self._block, self._block_start = memoryview(request_to(self._file.shown, fetch)), start
