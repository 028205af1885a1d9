"""Opens an input file on any storage as a seekable stream."""

import functools
import io
from collections.abc import Callable
from typing import IO, Any

from tokenblend.errors import TransientError
from tokenblend.executors.dask_copies import open_local
from tokenblend.fs.filesystems import filesystem, is_local, protocol_of, request_to
from tokenblend.sources.files import InputFile, read_bytes_between
from tokenblend.sources.hub_client import stoppable_call
from tokenblend.sources.hub_downloads import fetch_range, is_in_repository
from tokenblend.sources.remote_file import RemoteFile, check_whole_answer

_HTTP_TIMEOUT_SECONDS = 60


def open_input(file: InputFile) -> IO[bytes]:
    if is_local(file.url) and not file.has_grown:
        return open_local(file.url, "" if file.options.get("streamed") else file.stamp)
    if file.options.get("streamed"):
        return io.BytesIO()
    return io.BufferedReader(RemoteFile(file, _range_reader(file)))


def _range_reader(file: InputFile) -> Callable[[int, int], bytes]:
    """Give the function that fetches a range of a file, with retries if that is remote."""
    if is_local(file.url):
        return functools.partial(_local_range, file)
    if is_in_repository(file):
        return lambda start, end: stoppable_call(
            lambda: _whole_range(file, functools.partial(fetch_range, file), start, end)
        )
    fs, path = filesystem(file.url, file.options)
    if protocol_of(file.url) in ("http", "https"):
        return functools.partial(_whole_range, file, functools.partial(_http_range, fs, file))
    return functools.partial(_whole_range, file, lambda start, end: fs.cat_file(path, start=start, end=end))


def _local_range(file: InputFile, start: int, end: int) -> bytes:
    with open_local(file.url, file.stamp) as stream:
        return read_bytes_between(stream, start, end)


def _whole_range(file: InputFile, fetch: Callable[[int, int], bytes], start: int, end: int) -> bytes:
    def request() -> bytes:
        data = fetch(start, end)
        if len(data) != end - start:
            raise TransientError(f"{file.shown} sent {len(data):,} bytes of the {end - start:,} asked for.")
        return data

    return request_to(file.shown, request)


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
