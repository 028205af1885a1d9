"""Copies a file between any two storages, checks both ends against its checksums, and goes on where it was stopped."""

import contextlib
import math
import os
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import NamedTuple

from tokenblend.errors import DataError, redact
from tokenblend.fs.checksums import DamagedFile, FileSum, check_piece, check_size
from tokenblend.fs.filesystems import is_s3
from tokenblend.fs.folder import Folder, naming
from tokenblend.fs.local import make_folders, share
from tokenblend.fs.s3 import HeldPart, Upload, part_bytes

PARTIAL_SUFFIX = ".partial"
_LEAST_BLOCK_BYTES = 5 << 20
_MOST_BLOCKS = 9000


class _Block(NamedTuple):
    """Consecutive pieces of a file, which are moved as one."""

    number: int
    start_bytes: int
    pieces: list[tuple[int, str]]

    @property
    def size_bytes(self) -> int:
        return sum(size for size, _ in self.pieces)

    def read(self, folder: Folder, name: str) -> bytes:
        """Read the block from a file, and check it."""
        data, offset = folder.read(name, self.start_bytes, self.start_bytes + self.size_bytes), 0
        for piece in self.pieces:
            check_piece(folder.path(name), self.start_bytes + offset, piece, memoryview(data)[offset:][: piece[0]])
            offset += piece[0]
        return data

    def is_in(self, folder: Folder, name: str) -> bool:
        try:
            self.read(folder, name)
        except DamagedFile:
            return False
        return True


def _blocks(expected: FileSum) -> Iterator[_Block]:
    least_bytes = max(_LEAST_BLOCK_BYTES, expected.size_bytes // _MOST_BLOCKS)
    block = _Block(0, 0, [])
    for piece in expected.pieces:
        if block.size_bytes >= least_bytes:
            yield block
            block = _Block(block.number + 1, block.start_bytes + block.size_bytes, [])
        block.pieces.append(piece)
    yield block


@dataclass(frozen=True)
class Transfer:
    source: Folder
    target: Folder
    name: str
    expected: FileSum

    def run(self, pool: Executor, note_bytes: Callable[[int, bool], None]) -> None:
        """Make the target hold the file. `note_bytes` is told of each block's size, and whether it had to be sent."""
        blocks = list(_blocks(self.expected))
        if self._is_there(pool, blocks):
            note_bytes(self.expected.size_bytes, False)
            return
        check_size(self.source, self.name, self.expected)
        if self.target.is_local:
            self._to_disk(pool, blocks, note_bytes)
        elif is_s3(self.target.url) and len(blocks) > 1:
            self._to_s3(pool, blocks, note_bytes)
        else:
            with self.target.writing(self.name) as file:
                for block in blocks:
                    file.write(pool.submit(block.read, self.source, self.name).result())
                    note_bytes(block.size_bytes, True)
        if not self._is_there(pool, blocks):
            raise DataError(
                f"{redact(self.target.path(self.name))} does not hold what was written to it. Check that storage, and "
                "run the same command again."
            )

    def _is_there(self, pool: Executor, blocks: list[_Block]) -> bool:
        if self.target.size_bytes(self.name) != self.expected.size_bytes:
            return False
        return all(pool.map(lambda block: block.is_in(self.target, self.name), blocks))

    def _to_disk(self, pool: Executor, blocks: list[_Block], note_bytes: Callable[[int, bool], None]) -> None:
        partial = self.name + PARTIAL_SUFFIX
        path, held_bytes = self.target.path(partial), self.target.size_bytes(partial) or 0

        def send(block: _Block) -> None:
            is_missing = block.start_bytes >= held_bytes or not block.is_in(self.target, partial)
            if is_missing:
                data = block.read(self.source, self.name)
                with open(path, "r+b") as file:
                    file.seek(block.start_bytes)
                    file.write(data)
            note_bytes(block.size_bytes, is_missing)

        with naming(self.target.path(self.name)):
            make_folders(os.path.dirname(path))
            with open(path, "ab") as whole:
                share(path)
                list(pool.map(send, blocks))
                whole.truncate(self.expected.size_bytes)
                os.fsync(whole.fileno())
            os.replace(path, self.target.path(self.name))

    def _to_s3(self, pool: Executor, blocks: list[_Block], note_bytes: Callable[[int, bool], None]) -> None:
        """Upload in parts. The upload's id is kept in a file beside it until it is complete."""
        note = self.name + PARTIAL_SUFFIX
        upload, held = self._open_upload(note)
        grain = part_bytes(self.expected.size_bytes)

        def send(block: _Block) -> list[str]:
            """Send the parts that start in a block. The last reaches into the next block, which is checked in turn."""
            block_end = block.start_bytes + block.size_bytes
            numbers = range(math.ceil(block.start_bytes / grain) + 1, math.ceil(block_end / grain) + 1)
            missing = []
            for number in numbers:
                start, end = (number - 1) * grain, min(number * grain, self.expected.size_bytes)
                if number not in held or held[number].size_bytes != end - start:
                    missing.append((number, start, end))
            # A block in which no part starts is sent with an earlier one, and read here to be checked.
            data = block.read(self.source, self.name) if missing or not numbers else b""
            for number, start, end in missing:
                body = data[start - block.start_bytes : end - block.start_bytes]
                if end > block_end:
                    body += self.source.read(self.name, block_end, end)
                held[number] = HeldPart(upload.send(number, body), len(body))
            note_bytes(block.size_bytes, bool(data))
            return [held[number].etag for number in numbers]

        etags = [etag for sent in pool.map(send, blocks) for etag in sent]
        upload.complete(etags, lambda: self._is_there(pool, blocks))
        self.target.delete(note)

    def _open_upload(self, note: str) -> tuple[Upload, dict[int, HeldPart]]:
        """Give the file's upload, and the parts that it has."""
        url = self.target.path(self.name)
        with contextlib.suppress(FileNotFoundError):  # there is none, or the bucket's rules have ended it
            upload = Upload(url, self.target.read(note).decode())
            return upload, upload.held_parts()
        upload = Upload.begin(url)
        self.target.write(note, upload.id.encode())
        return upload, {}
