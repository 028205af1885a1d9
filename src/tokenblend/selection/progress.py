"""How far a source is. Its own steps write it; the terminal and Prefect's UI read it when they please."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from tokenblend.wording import short_count

Stage = Literal["waiting", "reading", "tokenizing", "tokenized", "merging", "complete", "cached", "failed", "skipped"]


@dataclass
class ChunkCounts:
    """The keys of the chunks that a source has used in this run, over all its tries."""

    seen: set[str] = field(default_factory=set)
    tokenized: set[str] = field(default_factory=set)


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
