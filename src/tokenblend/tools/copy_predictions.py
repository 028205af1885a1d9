"""Copies a teacher's predictions for one split, and no others: they would give away what other blends hold."""

import itertools
from collections.abc import Callable, Iterator

import msgspec
import numpy as np

from tokenblend.arrays import Table, bounds_of
from tokenblend.fs.checksums import DamagedFile
from tokenblend.fs.folder import Folder
from tokenblend.fs.overlap import ahead
from tokenblend.fs.sorting import DiskSort
from tokenblend.store.annotations import TABLE_ROW, open_annotated, read_table, write_annotated
from tokenblend.store.predictions import INDEX_ROW, CacheFile, file_with, read_file, read_index

_FILES_AT_ONCE = 4


class PredictionsCopy:
    """Each file of the cache gives one with only the contexts in use, and the table is rewritten to lead there."""

    def __init__(self, store: Folder, target: Folder, entry: str) -> None:
        self._store, self._target = store, target
        self.annotated = open_annotated(store, entry)

    def _rows_by_file(self) -> Iterator[Table]:
        for rows in DiskSort(TABLE_ROW, "file", read_table(self._store, self.annotated)):
            firsts = np.flatnonzero(np.diff(rows["file"].astype(np.int64), prepend=-1, append=-1))
            yield from (rows[start:stop] for start, stop in itertools.pairwise(firsts.tolist()))

    def count_bytes(self) -> int:
        """Count those of the new files of contexts."""
        distinct = (rows[np.unique(rows["offset_bytes"], return_index=True)[1]] for rows in self._rows_by_file())
        return sum(int(rows["size_bytes"].sum()) + len(rows) * INDEX_ROW.itemsize for rows in distinct)

    def run(self, note_bytes: Callable[[int, bool], None]) -> None:
        """`note_bytes` is told each file's size, and whether it had to be sent."""
        table, files = DiskSort(TABLE_ROW, "sequence"), []
        with ahead(self._copy_file, self._rows_by_file(), _FILES_AT_ONCE) as copied:
            for rows, file, was_sent in copied:
                table.add(rows)
                files.append(file)  # every file has rows, so each keeps its number
                note_bytes(file.size_bytes, was_sent)
        write_annotated(self._target, msgspec.structs.replace(self.annotated, files=files), table)

    def _copy_file(self, rows: Table) -> tuple[Table, CacheFile, bool]:
        source, target = self._store / self.annotated.cache, self._target / self.annotated.cache
        original = self.annotated.files[rows["file"][0]]
        index = read_index(source, original)
        index = index[np.isin(index["offset_bytes"], rows["offset_bytes"])]
        places = index[["offset_bytes", "size_bytes"]].tolist()
        moved, offsets = rows.copy(), bounds_of(index["size_bytes"])[:-1]
        moved["offset_bytes"] = offsets[index["offset_bytes"].searchsorted(rows["offset_bytes"])]
        index["offset_bytes"] = offsets
        file = file_with(index)
        if _is_whole(target, file):
            return moved, file, False
        contexts = read_file(source, original)
        target.write(file.name, *(contexts[offset : offset + size] for offset, size in places), index.tobytes())
        read_file(target, file)
        return moved, file, True


def _is_whole(cache: Folder, file: CacheFile) -> bool:
    try:
        read_file(cache, file)
    except DamagedFile:
        return False
    return True
