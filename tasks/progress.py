"""A progress card in Prefect's UI for each source at work. One thread updates them all, at a bounded rate."""

import contextlib
import threading
from collections.abc import Mapping
from typing import cast
from uuid import UUID

from prefect.artifacts import create_progress_artifact, update_progress_artifact

from tokenblend.background import alongside
from tokenblend.limits import LIMITS
from tokenblend.run.progress import BUSY_STAGES, SourceProgress
from tokenblend.tasks.artifacts import artifact_key, as_text, delete_artifacts

_MOST_CARDS = 16


def describe(name: str, progress: SourceProgress) -> str:
    """Word a card. The name is last, since the UI cuts a long line short."""
    return f"{progress.fraction:.0%} · {progress.describe_tokens()} · {progress.stage} · {as_text(name)}"


class _Cards:
    def __init__(self, blend: str, sources: Mapping[str, SourceProgress]) -> None:
        self._blend, self._sources = blend, sources
        self._shown: dict[str, tuple[UUID, str]] = {}
        """By source, the one that has waited longest first: its card, and what that says."""

    def send_one(self) -> None:
        """Make the one request that is most due."""
        new = [
            name for name, source in self._sources.items() if source.stage in BUSY_STAGES and name not in self._shown
        ]
        done = [name for name in self._shown if self._sources[name].stage not in BUSY_STAGES]
        if new and len(self._shown) < _MOST_CARDS:
            text, key = describe(new[0], self._sources[new[0]]), artifact_key(self._blend, new[0], "progress")
            card = create_progress_artifact(100 * self._sources[new[0]].fraction, key, text)
            self._shown[new[0]] = (cast(UUID, card), text)
        elif new and done:
            delete_artifacts([self._shown.pop(done[0])[0]])
        elif stale := [name for name, (_, text) in self._shown.items() if text != describe(name, self._sources[name])]:
            card, text = self._shown.pop(stale[0])[0], describe(stale[0], self._sources[stale[0]])
            self._shown[stale[0]] = (card, text)
            update_progress_artifact(card, 100 * self._sources[stale[0]].fraction, text)

    def remove_all(self) -> None:
        delete_artifacts([card for card, _ in self._shown.values()])


def showing_progress(blend: str, sources: Mapping[str, SourceProgress]) -> contextlib.AbstractContextManager[None]:
    """Show the cards during the block; the summary then takes their place. A server that is down does not fail it."""
    cards = _Cards(blend, sources)

    def keep_up(done: threading.Event) -> None:
        while not done.wait(LIMITS.progress_request_seconds):
            with contextlib.suppress(Exception):
                cards.send_one()
        with contextlib.suppress(Exception):
            cards.remove_all()

    return alongside(keep_up)
