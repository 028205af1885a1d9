"""How far each source is. The steps write it; the terminal and Prefect's UI read it when they please."""

import time
from dataclasses import dataclass, field
from typing import Literal

Stage = Literal["waiting", "tokenizing", "merging", "complete", "cached", "failed", "skipped"]


@dataclass
class SourceProgress:
    stage: Stage = "waiting"
    tokens: int = 0
    fraction: float = 0.0
    started: float = field(default_factory=time.monotonic)

    def restart(self) -> None:
        self.stage, self.tokens, self.fraction, self.started = "tokenizing", 0, 0.0, time.monotonic()

    def advance(self, tokens: int, fraction: float) -> None:
        self.tokens += tokens
        self.fraction = min(1.0, self.fraction + fraction)

    @property
    def tokens_per_second(self) -> float:
        return self.tokens / max(time.monotonic() - self.started, 1e-3)

    @property
    def seconds_left(self) -> float | None:
        return (time.monotonic() - self.started) * (1 - self.fraction) / self.fraction if self.fraction else None
