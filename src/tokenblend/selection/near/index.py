"""Finds, among the documents that have been kept, one that a new document is near.

Each value of a band leads to the first document that had it, its **holder**. So a document is compared with at most one
other for each band, however many copies there are. Memory holds 8 bytes for each band, and a file holds the signatures.
"""

import os
import tempfile
import weakref
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from tokenblend.arrays import Integers, Table
from tokenblend.fs.folder import Folder
from tokenblend.hashing import HashSet
from tokenblend.selection.near.signatures import BANDS, SIGNATURE, nearness
from tokenblend.store.origins import Origins, signature_blocks

MATCH = np.dtype([("id", "<u8"), ("similarity", "<f4")])
"""The document that another is near. The similarity is 0 if there is none."""


def recorded_signatures(root: Folder, origins: Origins, split: str) -> Iterator[Table]:
    return (np.frombuffer(block, SIGNATURE) for block in signature_blocks(root, origins, split))


class NearIndex:
    def __init__(self) -> None:
        self._holders = [HashSet() for _ in range(BANDS)]
        """Each hash is a band's value, then its holder's row."""
        self._file = tempfile.SpooledTemporaryFile(prefix="tokenblend-")  # noqa: SIM115 (no file until it is used)
        self._rows = 0
        weakref.finalize(self, self._file.close)

    def __bool__(self) -> bool:
        return any(self._holders)

    def store(self, signatures: Table) -> int:
        """Append signatures to the file, and give the first one's row. They are found only once they are kept."""
        self._file.rollover()
        self._file.write(signatures.tobytes())
        self._file.flush()
        self._rows += len(signatures)
        return self._rows - len(signatures)

    def read(self, rows: Integers) -> Table:
        size = SIGNATURE.itemsize
        file = self._file.fileno()
        return np.frombuffer(b"".join([os.pread(file, size, row * size) for row in rows.tolist()]), SIGNATURE)

    def keep(self, signatures: Table, rows: Integers) -> None:
        for holders, values in zip(self._holders, signatures["bands"].T, strict=True):
            values, firsts = np.unique(values, return_index=True)
            is_free = holders.low_halves(values) < 0
            holders.add(values[is_free].astype(np.uint64) << np.uint64(32) | rows[firsts[is_free]].astype(np.uint64))

    def add(self, signatures: Table) -> None:
        self.keep(signatures, self.store(signatures) + np.arange(len(signatures)))

    def add_recorded(self, root: Folder, origins: Origins, split: str) -> None:
        for signatures in recorded_signatures(root, origins, split):
            self.add(signatures)

    def matches(self, signatures: Table) -> Table:
        """Give each document the first of its holders that it is near."""
        return self._matches(signatures, self._holders_of(signatures))

    def matches_in_turn(self, signatures: Table) -> Table:
        """Answer as if the documents came one by one, and each that is near none were kept. Nothing is kept."""
        holders = self._holders_of(signatures)
        found = self._matches(signatures, holders)
        is_contested = (holders < 0) & (found["similarity"] == 0)[:, None]
        for band, values in enumerate(signatures["bands"].T):
            free = np.flatnonzero(is_contested[:, band])
            _, places, counts = np.unique(values[free], return_inverse=True, return_counts=True)
            is_contested[free, band] = counts[places] > 1
        _settle(signatures, is_contested, found)
        return found

    def _holders_of(self, signatures: Table) -> Integers:
        bands = zip(self._holders, signatures["bands"].T, strict=True)
        return np.stack([holders.low_halves(values) for holders, values in bands], axis=1)

    def _matches(self, signatures: Table, holders: Integers) -> Table:
        found = np.zeros(len(signatures), MATCH)
        for rows in holders.T:
            asked = np.flatnonzero((rows >= 0) & (found["similarity"] == 0))
            if len(asked):
                others = self.read(rows[asked])
                found["id"][asked], found["similarity"][asked] = others["id"], nearness(signatures[asked], others)
        return found


def _settle(signatures: Table, is_contested: NDArray[np.bool_], found: Table) -> None:
    """Go through the documents that share a value which has no holder yet. Each depends on those before it."""
    holders: dict[tuple[int, int], int] = {}
    for number in np.flatnonzero(is_contested.any(axis=1)).tolist():
        bands = np.flatnonzero(is_contested[number])
        values = list(zip(bands.tolist(), signatures["bands"][number, bands].tolist(), strict=True))
        others = signatures[list(dict.fromkeys(holders[value] for value in values if value in holders))]
        similarities = nearness(signatures[number : number + 1], others) if len(others) else np.zeros(0)
        if similarities.any():
            best = similarities.argmax()
            found[number] = others["id"][best], similarities[best]
        else:
            for value in values:
                holders.setdefault(value, number)
