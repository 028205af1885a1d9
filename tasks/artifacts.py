"""What Prefect's UI shows of a run, and the events that automations can act on."""

import contextlib
import re
import time
from typing import cast
from uuid import UUID

from prefect.artifacts import (
    create_markdown_artifact,
    create_progress_artifact,
    create_table_artifact,
    update_progress_artifact,
)
from prefect.events import emit_event

from tokenblend.hashing import key_of
from tokenblend.results import BlendResult
from tokenblend.selection.progress import SourceProgress
from tokenblend.wording import short_count

_UPDATE_SECONDS = 2


def _key(*words: str) -> str:
    """Keys allow few characters, and the UI shows one artifact per key: names that lose some must stay apart."""
    name = "-".join(words)
    key = re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")
    return key if key == name else f"{key}-{key_of(name)[:6]}"


def _as_text(text: str) -> str:
    """The UI renders Markdown, and names and errors are the user's text. In a code span even a URL stays text."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    padding = " " if "`" in text else ""
    return fence + padding + re.sub(r"[\r\n]+", " ", text) + padding + fence


class ProgressBar:
    """It appears once a source has been at work for a moment; a server that is down does not fail the source."""

    def __init__(self, blend: str, source: str, progress: SourceProgress) -> None:
        self.key, self.source, self.progress = _key(blend, source, "progress"), source, progress
        self.id: UUID | None = None
        self.updated = time.monotonic() - _UPDATE_SECONDS

    def update(self) -> None:
        if time.monotonic() - self.updated >= _UPDATE_SECONDS:
            self.updated = time.monotonic()
            self._send(100 * self.progress.fraction)

    def finish(self) -> None:
        if self.id:
            self._send(100)

    def _send(self, percent: float) -> None:
        description = f"{_as_text(self.source)}: {short_count(self.progress.tokens)} tokens"
        with contextlib.suppress(Exception):
            if self.id:
                update_progress_artifact(self.id, percent, description)
            else:
                self.id = cast(UUID, create_progress_artifact(percent, self.key, description))


def publish_outcome(blend: str, result: BlendResult) -> None:
    _emit_events(blend, result)
    rows = [
        {
            "source": one.name,
            "status": one.status,
            "tokens": f"{one.tokens:,}",
            "chunks tokenized": one.chunks_tokenized,
            "error": one.error or "",
        }
        for one in result.sources
    ]
    with contextlib.suppress(Exception):  # the blend's fate does not depend on its picture
        if rows:
            create_table_artifact(rows, _key(blend, "sources"), f"Sources of {_as_text(blend)}")
        create_markdown_artifact(_summary(blend, result), _key(blend, "summary"), f"Summary of {_as_text(blend)}")


def _summary(blend: str, result: BlendResult) -> str:
    verb = "Published" if result.changed else "Unchanged:"
    outcome = f"{verb} version {result.version}" if result.version else "Nothing was published"
    lines = [f"## {_as_text(blend)}", f"{outcome}. {result.tokens:,} tokens for {_as_text(result.output_dir)}."]
    lines += [f"**Failed:** {_as_text(result.error)}"] if result.error else []
    lines += [f"**Failed:** {_as_text(one.name)}: {_as_text(one.error)}" for one in result.sources if one.error]
    lines += [f"**{name}:** {_as_text(arguments)}" for name, arguments in result.trainer_arguments.items()]
    return "\n\n".join(lines + [f"**Warning:** {_as_text(warning)}" for warning in result.warnings])


def _emit_events(blend: str, result: BlendResult) -> None:
    resource = {"prefect.resource.id": f"tokenblend.blend.{blend}", "prefect.resource.name": blend}
    for source in result.sources:
        if source.error:
            emit_event("tokenblend.source.failed", resource, payload={"source": source.name, "error": source.error})
    if result.changed:
        payload = {"version": result.version, "output_dir": result.output_dir, "tokens": result.tokens}
        emit_event(
            "tokenblend.blend.published", resource, payload=payload | {"trainer_arguments": result.trainer_arguments}
        )
