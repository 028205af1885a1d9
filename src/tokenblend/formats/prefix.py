"""Reads a Megatron dataset from any storage."""

import functools
import itertools
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from tokenblend.errors import DataError, redact
from tokenblend.formats.documents import Document
from tokenblend.formats.megatron import Index
from tokenblend.fs.folder import Folder

_READ_BYTES = 16 << 20


class Prefix:
    def __init__(self, prefix: str) -> None:
        parent, _, self.name = prefix.rpartition("/")
        self.folder = Folder(parent)
        sizes = {suffix: self.folder.size_bytes(self.name + suffix) for suffix in (".idx", ".bin", ".mask")}
        if sizes[".idx"] is None or sizes[".bin"] is None:
            raise DataError(f"{redact(prefix)}{'.idx' if sizes['.idx'] is None else '.bin'} is missing.")
        self.size_bytes, self.masked = sizes[".bin"], sizes[".mask"] is not None
        self.index = Index.open(
            redact(f"{prefix}.idx"), functools.partial(self.folder.read, f"{self.name}.idx"), sizes[".idx"]
        )
        self.index.check(self.size_bytes)
        self.tokens = self.size_bytes // self.index.token_bytes

    def read(self, start: int, stop: int) -> Document:
        """Read the tokens from `start` to `stop`."""
        width = self.index.token_bytes
        ids = np.frombuffer(self.folder.read(f"{self.name}.bin", start * width, stop * width), self.index.dtype)
        mask = np.frombuffer(self.folder.read(f"{self.name}.mask", start, stop), np.uint8) if self.masked else None
        return Document(ids, mask)

    def document(self, number: int) -> Document:
        start, stop = self.index.document_offsets(number, number + 1).tolist()
        return self.read(start, stop)

    def spread(self, count: int) -> list[Document]:
        """Read up to `count` documents, evenly spaced."""
        count = min(count, self.index.documents)
        return [self.document(number * self.index.documents // count) for number in range(count)]

    def documents(self) -> Iterator[NDArray[np.integer]]:
        """Yield every document that has tokens, in order."""
        held, held_start = np.empty(0, self.index.dtype), 0
        for offsets in self.index.offset_blocks():
            for start, stop in itertools.pairwise(np.unique(offsets).tolist()):
                if stop > held_start + len(held):
                    ahead = min(start + _READ_BYTES // self.index.token_bytes, self.tokens)
                    held, held_start = self.read(start, max(stop, ahead)).ids, start
                yield held[start - held_start : stop - held_start]

    def stretches(self) -> Iterator[NDArray[np.integer]]:
        for start in range(0, self.size_bytes, _READ_BYTES):
            end = min(start + _READ_BYTES, self.size_bytes)
            yield np.frombuffer(self.folder.read(f"{self.name}.bin", start, end), self.index.dtype)
