"""How far a source is. Its own steps write it. Only the terminal and Prefect's UI read it, so it decides nothing."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, get_args

from tokenblend.wording import short_count

Busy = Literal["reading", "tokenizing", "scoring", "merging", "annotating"]
Stage = Busy | Literal["waiting", "tokenized", "merged", "complete", "cached", "failed", "skipped"]

BUSY_STAGES = get_args(Busy)


@dataclass
class SourceProgress:
    stage: Stage = "waiting"
    tokens: int = 0
    """Until the source is finished, only those that had to be tokenized, or annotated."""
    fraction: float = 0.0
    started: float = field(default_factory=time.monotonic)
    chunks: int = 0
    """How many it has fetched since it last started."""
    has_tokenized: bool = False
    cap_tokens: int | None = None
    missing_tokens: int = 0
    """Those that the teacher's cache lacked."""
    scored: int = 0
    to_score: int = 0
    """These two count a document once for each score. More become due until the cap is met."""

    def restart(self) -> None:
        self.stage, self.started = "reading", time.monotonic()
        self.tokens, self.chunks, self.fraction = 0, 0, 0.0

    def advance(self, new_tokens: int, fraction: float) -> None:
        """Note one more chunk."""
        self.chunks += 1
        if new_tokens:
            self.stage, self.has_tokenized = "tokenizing", True
            self.tokens += new_tokens
        self.fraction = min(1.0, self.fraction + fraction)

    def begin_scoring(self, documents: int) -> None:
        self.stage, self.to_score = "scoring", self.scored + documents

    def begin_annotating(self, missing_tokens: int) -> None:
        self.started, self.tokens, self.fraction = time.monotonic(), 0, 0.0
        self.stage, self.missing_tokens = "annotating", missing_tokens

    def advance_annotating(self, tokens: int) -> None:
        self.tokens += tokens
        self.fraction = self.tokens / self.missing_tokens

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
        if self.stage == "scoring":
            return f"{self.scored:,} of {self.to_score:,} scores"
        if self.stage == "annotating":
            return f"{short_count(self.tokens)} of {short_count(self.missing_tokens)} tokens"
        return f"{short_count(self.tokens)} tokens"

    @property
    def tokens_per_second(self) -> float:
        return self.tokens / max(time.monotonic() - self.started, 1e-3)

    @property
    def seconds_left(self) -> float | None:
        return (time.monotonic() - self.started) * (1 - self.fraction) / self.fraction if self.fraction else None
