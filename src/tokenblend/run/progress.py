"""How far a source is. Its own steps write it; the terminal and Prefect's UI read it when they please."""

import contextlib
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from tokenblend.hashing import Hashes, HashSet
from tokenblend.wording import short_count

Stage = Literal["waiting", "reading", "tokenizing", "tokenized", "merging", "complete", "cached", "failed", "skipped"]

BUSY_STAGES = ("reading", "tokenizing", "merging")

_MOST_RECENT_KEYS = 4096


class KeySet:
    """A set of chunks' keys that keeps 8 bytes of each. Any thread may ask for its size."""

    def __init__(self) -> None:
        self._recent: set[int] = set()
        self._older, self._older_count, self._lock = HashSet(), 0, threading.Lock()

    def add(self, key: str) -> None:
        with self._lock:
            self._recent.add(int(key[:16], 16))
            if len(self._recent) >= _MOST_RECENT_KEYS:
                self._older.add(new := self._only_recent())
                self._recent, self._older_count = set(), self._older_count + len(new)

    def _only_recent(self) -> Hashes:
        recent = np.fromiter(self._recent, np.uint64, len(self._recent))
        return recent[~self._older.holds(recent)]

    def __contains__(self, key: str) -> bool:
        with self._lock:
            start = int(key[:16], 16)
            return start in self._recent or bool(self._older and self._older.holds(np.array([start], np.uint64))[0])

    def __len__(self) -> int:
        with self._lock:
            return self._older_count + len(self._only_recent() if self._older else self._recent)


@dataclass
class ChunkCounts:
    """The chunks that a source has used in this run, over all its tries."""

    seen: KeySet = field(default_factory=KeySet)
    tokenized: KeySet = field(default_factory=KeySet)

    def note(self, key: str, is_new: bool) -> None:
        self.seen.add(key)
        if is_new:
            self.tokenized.add(key)

    @property
    def reused(self) -> int:
        return len(self.seen) - len(self.tokenized)


@dataclass
class SourceProgress:
    stage: Stage = "waiting"
    tokens: int = 0
    """Until the source is finished, only those that had to be tokenized."""
    fraction: float = 0.0
    started: float = field(default_factory=time.monotonic)
    chunks: ChunkCounts = field(default_factory=ChunkCounts)
    cap_tokens: int | None = None

    def restart(self) -> None:
        self.stage, self.tokens, self.fraction, self.started = "reading", 0, 0.0, time.monotonic()

    def advance(self, new_tokens: int, fraction: float) -> None:
        if new_tokens:
            self.stage, self.tokens = "tokenizing", self.tokens + new_tokens
        self.fraction = min(1.0, self.fraction + fraction)

    @contextlib.contextmanager
    def noting_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            self.stage = "failed"
            raise

    def finish(self, stage: Stage, tokens: int) -> None:
        self.stage, self.tokens, self.fraction = stage, tokens, 1.0

    def describe_tokens(self) -> str:
        """Count towards the cap. Whole chunks are tokenized, and may hold far more than that."""
        if self.cap_tokens and self.stage in ("reading", "tokenizing"):
            return f"{short_count(self.fraction * self.cap_tokens)} of {short_count(self.cap_tokens)} tokens"
        return f"{short_count(self.tokens)} tokens"

    @property
    def tokens_per_second(self) -> float:
        return self.tokens / max(time.monotonic() - self.started, 1e-3)

    @property
    def seconds_left(self) -> float | None:
        return (time.monotonic() - self.started) * (1 - self.fraction) / self.fraction if self.fraction else None
