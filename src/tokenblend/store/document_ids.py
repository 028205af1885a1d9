"""Leads from the sequences of a merged source, which are what exports and `load` count, to their documents' ids."""

import functools
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tokenblend.arrays import Integers, bounds_of
from tokenblend.errors import redact
from tokenblend.fs.checksums import DamagedFile, FileSum
from tokenblend.fs.folder import Folder
from tokenblend.store.manifest import SourceRecord
from tokenblend.store.origins import DOCUMENT, open_origins, origin_files
from tokenblend.store.prefixes import Prefix

_GAP_DOCUMENTS = 4096
"""Up to so many are read and thrown away to save a request."""


@dataclass(frozen=True)
class _Part:
    name: str
    documents: int
    sequences: int
    is_one_to_one: bool
    """An empty document has no sequence, and a split one has several."""


@dataclass(frozen=True)
class DocumentIds:
    """Reads the origins of one split of a source by ranges. Sequences and documents count from 0 over its parts."""

    store: Folder
    merged: str
    """The entry of the tokens. Its name covers the ids too, and no input's path."""
    origins: str
    split: str
    parts: list[_Part]

    @classmethod
    def of(cls, store: Folder, source: SourceRecord, split: str) -> "DocumentIds | None":
        """None means that the release that made the version recorded no origins."""
        parts = [
            _Part(
                part.name,
                part.documents,
                part.sequences,
                part.documents == part.sequences == sum(part.length_histogram),
            )
            for part in (source.train if split == "train" else source.valid)
        ]
        return cls(store, source.merged, source.origins, split, parts) if source.origins else None

    def files(self) -> dict[str, FileSum]:
        """List the origins by their names in the store, for a check: reading by ranges makes none."""
        return origin_files(open_origins(self.store, self.origins))

    def documents(self, sequences: Integers) -> Integers:
        """Give the number of each sequence's document."""
        documents, sequences_before, documents_before = np.empty_like(sequences), 0, 0
        for part in self.parts:
            is_own = (sequences_before <= sequences) & (sequences < sequences_before + part.sequences)
            own = sequences[is_own] - sequences_before
            if len(own) and not part.is_one_to_one:
                index = Prefix(self.store.path(f"{self.merged}/{part.name}")).index
                own = index.documents_with(own, range(part.documents))
            documents[is_own] = documents_before + own
            sequences_before, documents_before = sequences_before + part.sequences, documents_before + part.documents
        return documents

    def ids(self, sequences: Integers) -> NDArray[np.uint64]:
        """Give the id of each sequence's document. There is at least one."""
        folder, blocks = self.store / self.origins, open_origins(self.store, self.origins).blocks[self.split]
        bounds = bounds_of(np.array([block.documents for block in blocks]))
        documents = self.documents(sequences)
        order = np.argsort(documents, kind="stable")
        documents = documents[order]
        is_apart = (np.diff(documents) > _GAP_DOCUMENTS) | (np.diff(np.searchsorted(bounds, documents, "right")) > 0)

        def read(neighbours: Integers) -> NDArray[np.uint64]:
            number = int(np.searchsorted(bounds, neighbours[0], "right")) - 1
            block, first, stop = blocks[number], int(neighbours[0]), int(neighbours[-1]) + 1
            table = _table_offset(folder, block.name, block.size_bytes - block.documents * DOCUMENT.itemsize)
            start, end = (table + (at - int(bounds[number])) * DOCUMENT.itemsize for at in (first, stop))
            return np.frombuffer(folder.read(block.name, start, end), DOCUMENT)["id"][neighbours - first]

        ids = np.empty(len(sequences), np.uint64)
        ids[order] = np.concatenate(folder.each(read, np.split(documents, np.flatnonzero(is_apart) + 1)))
        return ids


@functools.lru_cache(maxsize=1 << 16)
def _table_offset(folder: Folder, name: str, other_bytes: int) -> int:
    """Find where `packed` starts in the MessagePack of an `OriginBlock`, which has `other_bytes` beside it."""
    import msgpack

    head, unpacker = folder.read(name, 0, other_bytes), msgpack.Unpacker()
    unpacker.feed(head)
    try:
        unpacker.read_map_header()
        while unpacker.unpack() != "packed":
            unpacker.skip()
        return unpacker.tell() + {0xC4: 2, 0xC5: 3, 0xC6: 5}[head[unpacker.tell()]]  # the headers of bytes, by length
    except (msgpack.UnpackException, ValueError, LookupError):
        raise DamagedFile(f"{redact(folder.path(name))} is damaged. Delete it, and run the blend again.") from None


def as_text(ids: NDArray[np.uint64]) -> NDArray[np.bytes_]:
    """Spell ids as `trace` prints them and `exclude` takes them."""
    return np.frombuffer(ids.astype(">u8").tobytes().hex().encode(), "S16")
