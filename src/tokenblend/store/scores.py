"""The cache of one scorer: files of scores, each under a hash of what was scored. A file never changes."""

import tempfile
import time
import weakref

import numpy as np
from numpy.typing import NDArray

from tokenblend.fs.folder import Folder, naming
from tokenblend.fs.overlap import ahead, at_once
from tokenblend.hashing import Hashes, checksum
from tokenblend.limits import LIMITS
from tokenblend.store.records import log_damage

Scores = NDArray[np.float64]
"""NaN stands for a document that has no score."""
FILE_PATTERN = "[0-9a-f]{16}-[0-9a-f]{32}"
"""When it was written, and its checksum."""
_ROW = np.dtype([("hash", "<u8"), ("score", "<f8")])


class ScoreCache:
    """Copies the stored scores to a temporary file, and scans that for many at once. It is not thread-safe."""

    def __init__(self, folder: Folder, starts_empty: bool) -> None:
        self._folder, self._unsaved, self._saved_at = folder, list[bytes](), time.monotonic()
        self._rows = tempfile.TemporaryFile(prefix="tokenblend-")  # noqa: SIM115
        weakref.finalize(self, self._rows.close)
        names = [] if starts_empty else [file.name for file in folder.files() if not file.name.startswith(".")]
        with ahead(self._read, names, at_once(folder.url)) as files:
            for rows in files:
                self._append(rows)

    def _read(self, name: str) -> bytes:
        rows = self._folder.read(name)
        if name.endswith(checksum(rows)):
            return rows
        log_damage(self._folder.path(name), rows)
        return b""

    def _append(self, rows: bytes) -> None:
        with naming(tempfile.gettempdir()):
            self._rows.write(rows)

    def find(self, hashes: Hashes) -> tuple[Scores, NDArray[np.bool_]]:
        """Give the scores of sorted, distinct hashes, and which of them were found. The latest of a hash counts."""
        scores, is_found = np.full(len(hashes), np.nan), np.zeros(len(hashes), bool)
        self._rows.seek(0)
        while block := self._rows.read(LIMITS.scanned_at_once_scores * _ROW.itemsize):
            rows = np.frombuffer(block, _ROW)
            places = np.minimum(hashes.searchsorted(rows["hash"]), len(hashes) - 1)
            is_wanted = hashes[places] == rows["hash"]
            scores[places[is_wanted]], is_found[places[is_wanted]] = rows["score"][is_wanted], True
        return scores, is_found

    def add(self, hashes: Hashes, scores: Scores) -> None:
        rows = np.empty(len(hashes), _ROW)
        rows["hash"], rows["score"] = hashes, scores
        self._append(rows.tobytes())
        self._unsaved.append(rows.tobytes())
        if time.monotonic() - self._saved_at >= LIMITS.unsaved_scores_seconds:
            self.save()

    def save(self) -> None:
        if self._unsaved:
            rows = np.frombuffer(b"".join(self._unsaved), _ROW)
            packed = rows[np.argsort(rows["hash"])].tobytes()  # sorted, they are scanned several times faster
            self._folder.write(f"{time.time_ns():016x}-{checksum(packed)}", packed)
        self._unsaved, self._saved_at = [], time.monotonic()
