"""Tells which contexts a teacher's cache holds, and where. The indexes of its files are kept on a temporary disk."""

import functools
import logging
import re
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from tokenblend.arrays import Table
from tokenblend.fs.checksums import DamagedFile
from tokenblend.fs.folder import Folder
from tokenblend.fs.overlap import ahead, at_once
from tokenblend.fs.sorting import DiskSort
from tokenblend.fs.stopping import raise_if_stopping
from tokenblend.store.predictions import FILE_PATTERN, INDEX_ROW, CacheFile, read_index

PLACE = np.dtype([*INDEX_ROW.descr, ("file", "<u4")])
"""A row of a file's index, with the file's number in `CacheIndex.files`. With 0 tokens it stands for no context."""


def list_cache(cache: Folder) -> set[CacheFile]:
    return {CacheFile(file.name, file.size_bytes) for file in cache.files() if re.fullmatch(FILE_PATTERN, file.name)}


class CacheIndex:
    """Reads each file's index once. Any thread may call `has`, and one at a time the rest."""

    def __init__(self, cache: Folder) -> None:
        self.cache = cache
        self.files: list[CacheFile] = []
        self._listed: set[CacheFile] = set()

    @functools.cached_property
    def _places(self) -> DiskSort:
        return DiskSort(PLACE, "hash")

    def has(self, files: Iterable[CacheFile]) -> bool:
        """Tell whether the files are there, at their sizes. One listing serves all sources."""
        wanted = set(files)
        if not wanted <= self._listed:
            self._listed = list_cache(self.cache)
        return wanted <= self._listed

    def refresh(self) -> None:
        self.add(list_cache(self.cache))

    def add(self, files: Iterable[CacheFile]) -> None:
        """Read the indexes of those files that are new to it. A damaged one counts as absent."""

        def read(file: CacheFile) -> Table | None:
            raise_if_stopping()
            try:
                return read_index(self.cache, file)
            except DamagedFile as damage:
                _warn_once(f"{damage} It is not used.")
                return None

        new = sorted(set(files).difference(self.files))
        with ahead(read, new, at_once(self.cache.url)) as indexes:
            for file, index in zip(new, indexes, strict=True):
                if index is not None:
                    places = np.empty(len(index), PLACE)
                    places[list(INDEX_ROW.names or ())], places["file"] = index, len(self.files)
                    self._places.add(places)
                    self.files.append(file)

    def find(self, hashes: NDArray[np.bytes_]) -> Table:
        """Give the PLACE of each hash. They are sorted and distinct, and there is at least one."""
        found = np.zeros(len(hashes), PLACE)
        for places in self._places.around(hashes[0], hashes[-1]):
            numbers = np.minimum(hashes.searchsorted(places["hash"]), len(hashes) - 1)
            is_wanted = hashes[numbers] == places["hash"]
            found[numbers[is_wanted]] = places[is_wanted]
        return found


@functools.lru_cache(maxsize=256)
def _warn_once(message: str) -> None:
    logging.getLogger("tokenblend").warning("%s", message)
