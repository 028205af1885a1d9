"""`dedup`: the documents that a blend has kept so far, and which of the next ones repeat them.

A repeat has a kept document's id or, under `dedup: near`, is near one. Without signatures, only the ids are looked at.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tokenblend.arrays import Integers, Table
from tokenblend.fs.folder import Folder
from tokenblend.fs.overlap import ahead, at_once
from tokenblend.hashing import Hashes, HashSet
from tokenblend.selection.filters.filter import Flags
from tokenblend.selection.filters.signer import Signer
from tokenblend.selection.near.index import MATCH, NearIndex, recorded_signatures
from tokenblend.store.chunks import ChunkIndex
from tokenblend.store.origins import Origins, documents_of
from tokenblend.store.records import SelectionRow


@dataclass(frozen=True)
class Kept:
    ids: HashSet = field(default_factory=HashSet)
    near: NearIndex = field(default_factory=NearIndex)

    def add_training(self, root: Folder, origins: Origins) -> None:
        for block in documents_of(root, origins, "train"):
            self.ids.add(block["id"])
        self.near.add_recorded(root, origins, "train")

    def is_repeated_by(self, root: Folder, origins: Origins) -> bool:
        """Tell whether any of a source's training documents repeats one of these."""
        ids = (block["id"] for block in documents_of(root, origins, "train")) if self.ids else ()
        signatures = recorded_signatures(root, origins, "train") if self.near else ()
        return any(self.ids.holds(block).any() for block in ids) or any(
            self.near.matches(block)["similarity"].any() for block in signatures
        )


class Repeats(NamedTuple):
    """Arrays with an item for each of some documents."""

    is_copy: Flags
    matches: Table

    @property
    def is_near(self) -> Flags:
        return self.matches["similarity"] > 0


class Seen:
    """Serves one pass over a source. Its answers depend on the documents' order, and not on how many come at once."""

    def __init__(
        self,
        signer: Signer | None,
        filter_cache: Folder,
        earlier: Kept | None = None,
        others: Sequence[NearIndex] = (),
    ) -> None:
        """`earlier` is what other sources have kept. Of the `others`, filters leave out the exact copies."""
        self.earlier, self._own = earlier or Kept(), Kept()
        self._signer, self._filter_cache, self._others = signer, filter_cache, [*others, self.earlier.near]

    def open(self, chunks: Sequence[tuple[str, ChunkIndex]]) -> list[int]:
        """Get ready for the documents of chunks. Gives each one's first row: a document's is that plus its number."""
        signer, cache = self._signer, self._filter_cache
        if not signer:
            return [0] * len(chunks)
        with ahead(lambda chunk: signer.signatures(cache, *chunk), chunks, at_once(cache.url)) as signatures:
            return list(map(self._own.near.store, signatures))

    def avoid(self, chunks: Iterable[tuple[SelectionRow, tuple[ChunkIndex, Flags]]]) -> None:
        """Skip what is near the chosen documents of these chunks. A filter leaves out their exact copies."""
        if self._signer:
            for row, (index, is_chosen) in chunks:
                self._own.near.add(self._signer.signatures(self._filter_cache, row.key, index)[is_chosen])

    def repeats(self, ids: Hashes, rows: Integers, is_asked: Flags) -> Repeats:
        """Judge some of the next documents, each as if those before it had been added."""
        asked = np.flatnonzero(is_asked)
        left = np.sort(asked[np.unique(ids[asked], return_index=True)[1]])
        left = left[~self.earlier.ids.holds(ids[left]) & ~self._own.ids.holds(ids[left])]
        is_copy, matches = is_asked.copy(), np.zeros(len(ids), MATCH)
        is_copy[left] = False
        if self._signer:
            signatures = self._own.near.read(rows[left])
            for search in (*(index.matches for index in self._others if index), self._own.near.matches_in_turn):
                matches[left] = found = search(signatures)
                left, signatures = left[found["similarity"] == 0], signatures[found["similarity"] == 0]
        return Repeats(is_copy, matches)

    def add(self, new_ids: Hashes, kept_rows: Integers) -> None:
        """The ids are also those of the near documents, so that their copies count as copies wherever they come."""
        self._own.ids.add(new_ids)
        if self._signer:
            self._own.near.keep(self._own.near.read(kept_rows), kept_rows)
