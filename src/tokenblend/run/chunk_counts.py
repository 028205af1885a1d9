"""The chunks that a source has used in this run, which --force trusts, and its scored documents. For the result."""

import threading
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from tokenblend.hashing import Hashes, HashSet
from tokenblend.limits import LIMITS


class KeySet:
    """A set of chunks' keys that keeps 8 bytes of each. Any thread may use it."""

    def __init__(self) -> None:
        self._recent: set[int] = set()
        self._older = HashSet()
        self._older_count = 0
        self._lock = threading.Lock()

    def add(self, key: str) -> None:
        with self._lock:
            self._recent.add(int(key[:16], 16))
            if len(self._recent) >= LIMITS.recent_chunk_keys:
                new = self._only_recent()
                self._older.add(new)
                self._older_count += len(new)
                self._recent = set()

    def _only_recent(self) -> Hashes:
        recent = np.fromiter(self._recent, np.uint64, len(self._recent))
        return recent[~self._older.holds(recent)]

    def __contains__(self, key: str) -> bool:
        start = int(key[:16], 16)
        with self._lock:
            if start in self._recent:
                return True
            return self._older_count > 0 and bool(self._older.holds(np.array([start], np.uint64))[0])

    def __len__(self) -> int:
        with self._lock:
            return self._older_count + len(self._only_recent() if self._older_count else self._recent)


@dataclass
class ChunkCounts:
    seen: KeySet = field(default_factory=KeySet)
    tokenized: KeySet = field(default_factory=KeySet)
    scored: Counter[str | None] = field(default_factory=Counter)
    """By stage: the documents for which any score was computed."""
    _scored_ids: HashSet = field(default_factory=HashSet)

    def note_scored(self, stage: str | None, ids: Hashes) -> None:
        new = ids[~self._scored_ids.holds(ids)]
        self._scored_ids.add(new)
        self.scored[stage] += len(new)

    def note(self, key: str, is_new: bool) -> None:
        self.seen.add(key)
        if is_new:
            self.tokenized.add(key)

    @property
    def reused(self) -> int:
        return len(self.seen) - len(self.tokenized)
