"""Lets a Dask worker read its own copy of an input file, as on gcsfuse or a node's own disk.

Such a copy has another inode and other times than the file that the driver listed, so its stamp says nothing. The
worker checksums every byte that it reads, and the driver compares them with its own file before it takes the result.
"""

import contextvars
import io
import os
import socket
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import IO, Any

import xxhash

from tokenblend.errors import DataError, TransientError, explain
from tokenblend.fs.local import local_stamp, status_of
from tokenblend.wording import legible

_BLOCK_BYTES = 1 << 20


@dataclass
class _Copy:
    path: str
    listed_stamp: str
    size_bytes: int | None = None
    """None if the worker has no such file."""
    ranges: list[tuple[int, int, str]] = field(default_factory=list)
    """The start, end and checksum of each range that was read."""


@dataclass
class Receipt:
    """A job's result or error, with what it read from copies."""

    host: str = field(default_factory=socket.gethostname)
    result: Any = None
    error: Exception | None = None
    copies: list[_Copy] = field(default_factory=list)
    originals: set[str] = field(default_factory=set)
    """The files that had their listed stamp when they were opened."""
    held_back: list[Callable[[], object]] = field(default_factory=list)


_receipt: contextvars.ContextVar[Receipt | None] = contextvars.ContextVar("receipt", default=None)


def with_receipt(function: Callable[..., object], *arguments: object) -> Receipt:
    """Run a job in a worker."""
    receipt = Receipt()
    token = _receipt.set(receipt)
    try:
        receipt.result = function(*arguments)
    except Exception as error:
        if not receipt.copies:
            raise
        receipt.error = explain(error)  # the copy may be to blame, and only the driver can tell
    finally:
        _receipt.reset(token)
    return receipt


def open_local(path: str, listed_stamp: str) -> IO[bytes]:
    receipt = _receipt.get()
    if receipt is None or not listed_stamp:
        return open(path, "rb")
    status = status_of(path)
    if status and local_stamp(status) == listed_stamp:
        receipt.originals.add(path)
        return open(path, "rb")
    copy = _Copy(path, listed_stamp, status.st_size if status else None)
    receipt.copies.append(copy)
    return io.BufferedReader(_SummedFile(copy))


def is_left_to_driver(path: str) -> bool:
    """Tell whether this job should not judge a local file by its stamp."""
    receipt = _receipt.get()
    return receipt is not None and path not in receipt.originals


def once_confirmed(write: Callable[[], object]) -> None:
    """Make a write that is named by a listed stamp. If it rests on a copy, the driver makes it after comparing."""
    receipt = _receipt.get()
    if receipt and receipt.copies:
        receipt.held_back.append(write)
    else:
        write()


class _SummedFile(io.RawIOBase):
    def __init__(self, copy: _Copy) -> None:
        self._copy, self._sum = copy, xxhash.xxh3_128()
        self._file = io.FileIO(copy.path)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return self._file.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        start, ranges = self._file.tell(), self._copy.ranges
        count = self._file.readinto(buffer) or 0
        if not count and len(buffer) and start < (self._copy.size_bytes or 0):  # cut short since it was opened
            self._copy.size_bytes = start
        if ranges and ranges[-1][1] == start:
            first = ranges.pop()[0]
        else:
            first = start
            self._sum.reset()
        self._sum.update(memoryview(buffer)[:count])
        ranges.append((first, start + count, self._sum.hexdigest()))
        return count

    def close(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()
        super().close()


def confirm(receipt: Receipt) -> Any:
    """In the driver: give the job's result, if all that it read is what the listed files hold."""
    for copy in receipt.copies:
        shown = legible(copy.path)
        status = status_of(copy.path)
        difference = _difference(copy, status.st_size) if status else None
        status = status_of(copy.path)  # again, since it may have changed during the comparison
        if not status or local_stamp(status) != copy.listed_stamp:
            raise TransientError(f"{shown} changed while it was being read. Run again once it is complete.")
        if difference:
            raise DataError(
                f"{shown} is not the same on the Dask worker {receipt.host} as on this machine: {difference}. "
                "Give every machine the same file at that path."
            )
    if receipt.error:
        raise receipt.error
    for write in receipt.held_back:
        write()
    return receipt.result


def _difference(copy: _Copy, size_bytes: int) -> str | None:
    if copy.size_bytes is None:
        return "it is missing there"
    if copy.size_bytes != size_bytes:
        return f"it has {copy.size_bytes:,} bytes there and {size_bytes:,} here"
    with open(copy.path, "rb") as file:
        for start, end, theirs in copy.ranges:
            ours = xxhash.xxh3_128()
            file.seek(start)
            for position in range(start, end, _BLOCK_BYTES):
                ours.update(file.read(min(_BLOCK_BYTES, end - position)))
            if ours.hexdigest() != theirs:
                return f"they differ between bytes {start:,} and {end:,}"
    return None
