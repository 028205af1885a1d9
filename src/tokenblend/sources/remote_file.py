"""Reads a remote file by ranges, in few requests and without fetching much that is not read."""

import io
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import IO, Any

from tokenblend.errors import DataError
from tokenblend.sources.files import InputFile

_SLACK_BYTES = 64 << 10
"""Added to every request, for the rest of a line."""
_ONE_REQUEST_BYTES, _LARGEST_BLOCK_BYTES = 256 << 10, 32 << 20


def check_whole_answer(file: InputFile) -> None:
    """Refuse a large file from a server that ignored `Range`, and would send all of it for every chunk."""
    if file.size_bytes > _LARGEST_BLOCK_BYTES:
        raise DataError(f"The server of {file.shown} cannot send part of a file. Download it, and use that `path`.")


def will_read(stream: IO[bytes], ranges: Iterable[range], step_bytes: int) -> None:
    """Announce the ranges that are read next, each from its start and maybe by turns. It changes only the requests.

    A request takes `step_bytes` of a range, or more as reading goes on.
    """
    raw = getattr(stream, "raw", None)
    if isinstance(raw, RemoteFile):
        raw.expect(ranges, step_bytes)


@dataclass
class _Run:
    """Sequential reading within a range, with the block that it has reached."""

    within: range
    step_bytes: int
    block: memoryview = memoryview(b"")  # noqa: RUF009
    block_start: int = 0
    read_bytes: int = 0

    def holds(self, position: int) -> bool:
        return 0 <= position - self.block_start < len(self.block)


class RemoteFile(io.RawIOBase):
    """Requests grow while reading is sequential: a sample stays small, and a full pass takes few."""

    def __init__(self, file: InputFile, fetch: Callable[[int, int], bytes]) -> None:
        self._size_bytes, self._fetch, self._position = file.size_bytes, fetch, 0
        self._expected: list[_Run] = []
        self._latest = self._unexpected = _Run(range(file.size_bytes), 0)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size_bytes)[whence]
        return self._position

    def expect(self, ranges: Iterable[range], step_bytes: int) -> None:
        self._unexpected = _Run(range(self._size_bytes), 0, self._latest.block, self._latest.block_start)
        self._expected = [_Run(within, step_bytes) for within in ranges]

    def readinto(self, buffer: Any) -> int:
        position = self._position
        if position >= self._size_bytes:
            return 0
        runs = [*self._expected, self._unexpected]
        run = next((run for run in runs if run.holds(position)), None)
        if run is None:
            run = next(run for run in runs if position in run.within)
            self._load(run, len(buffer))
        data = run.block[position - run.block_start :][: len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def _load(self, run: _Run, wanted_bytes: int) -> None:
        start = self._position
        is_sequential = start == run.block_start + len(run.block)
        run.read_bytes = run.read_bytes + len(run.block) if is_sequential else 0
        ahead = min(max(run.step_bytes, run.read_bytes // 2), _LARGEST_BLOCK_BYTES, run.within.stop - start)
        end = min(start + max(wanted_bytes, ahead) + _SLACK_BYTES, self._size_bytes)
        if self._size_bytes <= _ONE_REQUEST_BYTES:
            start, end = 0, self._size_bytes
        run.block, run.block_start = memoryview(self._fetch(start, end)), start
        self._latest = run
