"""Filters that drop the documents on a list. Lists lie in the store, which keeps jobs small however long they are."""

import functools
from collections.abc import Iterable

import msgspec
import numpy as np
from numpy.typing import NDArray

from tokenblend.errors import TransientError
from tokenblend.fs.folder import Folder
from tokenblend.hashing import among, checksum
from tokenblend.selection.filters.filter import ChunkFacts, Filter, Flags
from tokenblend.store.layout import Store


class SavedHashes(msgspec.Struct, frozen=True):
    """A file of sorted hashes, named by its checksum."""

    folder: str
    name: str

    def holds(self, hashes: NDArray[np.uint64]) -> Flags:
        return among(hashes, _read(self))

    def occurrences(self, hashes: NDArray[np.uint64]) -> NDArray[np.intp]:
        known = _read(self)
        return np.searchsorted(known, hashes, "right") - np.searchsorted(known, hashes, "left")


def save_sorted(hashes: NDArray[np.uint64], store: Store) -> SavedHashes:
    packed, folder = hashes.astype("<u8", copy=False).view(np.uint8).data, store.memos("held-out")
    name = checksum(packed)
    folder.write(name, packed, durable=False)
    return SavedHashes(folder.url, name)


def save_if_any(hashes: NDArray[np.uint64], store: Store) -> SavedHashes | None:
    return save_sorted(np.unique(hashes), store) if len(hashes) else None


@functools.lru_cache(maxsize=16)
def _read(saved: SavedHashes) -> NDArray[np.uint64]:
    packed = Folder(saved.folder).read(saved.name)
    if checksum(packed) != saved.name:
        raise TransientError(f"{saved.folder}/{saved.name} fails its checksum.")
    return np.frombuffer(packed, "<u8")


def joined(parts: Iterable[NDArray[np.uint64]]) -> NDArray[np.uint64]:
    return np.concatenate([np.empty(0, np.uint64), *(part.ravel() for part in parts)])


class Listed(Filter, frozen=True):
    """Drops a document whose id, tokens or prompt is listed. A subclass gives the reason."""

    ids: SavedHashes | None = None
    tokens: SavedHashes | None = None
    prompts: SavedHashes | None = None
    common_prompts: tuple[int, ...] = ()
    """These drop nothing, though they are listed."""

    def drops(self, chunk: ChunkFacts) -> Flags:
        index = chunk.index
        dropped = np.zeros(len(index.lines), bool)
        if self.ids:
            dropped |= self.ids.holds(index.text_hashes)
        if self.tokens:
            dropped |= self.tokens.holds(index.hashes)
        if self.prompts and index.packed_prompts:
            keys = index.prompts.ravel()
            is_listed = self.prompts.holds(keys) & ~np.isin(keys, np.array(self.common_prompts, np.uint64))
            dropped |= is_listed.reshape(-1, 2).any(axis=1)
        return dropped
