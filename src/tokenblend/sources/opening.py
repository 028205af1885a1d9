"""Opens an input file on any storage as a seekable stream."""

import io
import os
import re
from collections.abc import Callable
from typing import IO, Any

from tokenblend.errors import DataError, TransientError
from tokenblend.executors.dask_copies import open_local
from tokenblend.fs.filesystems import filesystem, is_local, protocol_of, request_to
from tokenblend.sources.files import InputFile
from tokenblend.sources.hub_errors import naming_faults

_FIRST_BLOCK_BYTES, _LARGEST_BLOCK_BYTES = 64 << 10, 32 << 20
_HTTP_TIMEOUT_SECONDS = 60
_HUB_URL = re.compile(r"hub://([^@]+)@(\w+)/(.*)", re.DOTALL)


def open_input(file: InputFile) -> IO[bytes]:
    if is_local(file.url):
        return open_local(file.url, "" if file.options.get("streamed") else file.stamp)
    if file.options.get("streamed"):
        return io.BytesIO()
    if file.on_hub:
        return io.BufferedReader(_RemoteFile(file, lambda start, end: _hub_range(file, start, end)))
    fs, path = filesystem(file.url, file.options)
    if protocol_of(file.url) in ("http", "https"):
        return io.BufferedReader(_RemoteFile(file, lambda start, end: _http_range(fs, file, start, end)))
    return io.BufferedReader(_RemoteFile(file, lambda start, end: fs.cat_file(path, start=start, end=end)))


def check_whole_answer(file: InputFile) -> None:
    """Refuse a large file from a server that ignored `Range`, and would send all of it for every chunk."""
    if file.size_bytes > _LARGEST_BLOCK_BYTES:
        raise DataError(f"The server of {file.shown} cannot send part of a file. Download it, and use that `path`.")


def _http_range(fs: Any, file: InputFile, start: int, end: int) -> bytes:
    """Fetch a range from a web server. `fs.cat_file` would take a whole or a compressed answer for the range."""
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


def _hub_range(file: InputFile, start: int, end: int) -> bytes:
    """Fetch a range through the Hub client's session.

    `HfFileSystem` would spend rate-limited API calls on each file and worker, and take a whole answer for the range.
    """
    from huggingface_hub import get_session, hf_hub_url
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

    match = _HUB_URL.fullmatch(file.url)
    assert match
    url = hf_hub_url(match[1], match[3], repo_type="dataset", revision=match[2])
    headers = {**build_hf_headers(), "Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
    with (
        naming_faults(match[1], f"Cannot read {file.shown}", "Check that HF_TOKEN may read it, and any proxy."),
        # The client drops the token when a redirect leads to another host or port.
        get_session().stream(
            "GET", url, headers=headers, timeout=_HTTP_TIMEOUT_SECONDS, follow_redirects=True
        ) as response,
    ):
        if response.status_code == 200:
            check_whole_answer(file)
        content = response.read()
        hf_raise_for_status(response)
    return content if response.status_code == 206 else content[start:end]


class _RemoteFile(io.RawIOBase):
    """Reads by ranges that grow while reading is sequential: a sample stays small, and a full pass takes few."""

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
