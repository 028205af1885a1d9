"""The documents that earlier stages, other sources or the versions named by `after` have used."""

import functools
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from tokenblend.fs.folder import Folder
from tokenblend.selection.filters.filter import NOT_SAMPLED, ChunkFacts, Filter, Flags
from tokenblend.selection.filters.listed import SavedHashes, joined, save_sorted
from tokenblend.selection.near.index import NearIndex
from tokenblend.store.layout import Store
from tokenblend.store.origins import Origins, documents_of


@dataclass(frozen=True)
class Recorded:
    """One split of a source, as its origins list it."""

    store: Folder
    origins: Origins
    split: str

    @property
    def key(self) -> str:
        return f"{self.origins.name}/{self.split}"

    def hashes(self, column: str) -> Iterator[NDArray[np.uint64]]:
        return (block[column].copy() for block in documents_of(self.store, self.origins, self.split))


@dataclass(frozen=True)
class Used:
    """Groups of documents: one for each stage or source. Their hashes are read when they are first needed."""

    store: Store
    groups: Sequence[Sequence[Recorded]]
    _lock: threading.Lock = field(default_factory=threading.Lock, compare=False)

    @property
    def keys(self) -> list[list[str]]:
        return [sorted(split.key for split in group) for group in self.groups]

    def unless_used(self, times: int) -> Filter:
        return _NotUsedTimes(times, *self.saved())

    def saved(self) -> tuple[SavedHashes, SavedHashes]:
        """Give the documents' ids and the hashes of their tokens, each once for every group that holds it."""
        with self._lock:
            return self._saved

    def near(self) -> NearIndex:
        """Index those that were chosen under `dedup: near`."""
        with self._lock:
            return self._near

    @functools.cached_property
    def _near(self) -> NearIndex:
        index = NearIndex()
        for split in (split for group in self.groups for split in group):
            index.add_recorded(split.store, split.origins, split.split)
        return index

    @functools.cached_property
    def _saved(self) -> tuple[SavedHashes, SavedHashes]:
        return self._save("id"), self._save("tokens_hash")

    def _save(self, column: str) -> SavedHashes:
        def distinct(group: Sequence[Recorded]) -> NDArray[np.uint64]:
            return np.unique(joined(block for split in group for block in split.hashes(column)))

        hashes = joined(map(distinct, self.groups))
        hashes.sort()
        return save_sorted(hashes, self.store)


class _NotUsedTimes(Filter, frozen=True):
    """Passes over the documents that are not in exactly so many groups, by their text or their tokens."""

    reason = NOT_SAMPLED
    times: int
    ids: SavedHashes
    tokens: SavedHashes

    def drops(self, chunk: ChunkFacts) -> Flags:
        by_text, by_tokens = self.ids.occurrences(chunk.index.text_hashes), self.tokens.occurrences(chunk.index.hashes)
        return np.asarray(np.maximum(by_text, by_tokens) != self.times)
