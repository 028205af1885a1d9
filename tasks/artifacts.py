"""What Prefect's UI shows of a run, and the events that automations can act on."""

import contextlib
import contextvars
import re
import textwrap
import threading
from collections.abc import Iterator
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

_FIRST_SECONDS, _UPDATE_SECONDS = 0.25, 2


def _key(*words: str) -> str:
    """Make an artifact's key. Keys allow few characters, and names that lose some must stay apart."""
    name = "-".join(words)
    key = re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")
    return key if key == name else f"{key}-{key_of(name)[:6]}"


def _as_text(text: str) -> str:
    """Quote the user's text for the UI's Markdown. In a code span even a URL stays text."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    padding = " " if "`" in text else ""
    return fence + padding + re.sub(r"[\r\n]+", " ", text) + padding + fence


@contextlib.contextmanager
def progress_artifact(blend: str, source: str, progress: SourceProgress) -> Iterator[None]:
    """Show a bar while the block runs, if that takes more than a moment. A server that is down does not fail it."""
    done = threading.Event()
    shown: list[UUID] = []

    def send(percent: float) -> None:
        description = f"{_as_text(source)}: {short_count(progress.tokens)} tokens"
        with contextlib.suppress(Exception):
            if shown:
                update_progress_artifact(shown[0], percent, description)
            else:
                shown.append(
                    cast(UUID, create_progress_artifact(percent, _key(blend, source, "progress"), description))
                )

    def keep_up() -> None:
        is_done = done.wait(_FIRST_SECONDS)
        while not is_done:
            send(100 * progress.fraction)
            is_done = done.wait(_UPDATE_SECONDS)
        if shown:
            send(100 * progress.fraction)

    # With the task's context, which says whose artifact it is.
    thread = threading.Thread(target=contextvars.copy_context().run, args=[keep_up])
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def publish_outcome(blend: str, result: BlendResult) -> None:
    _emit_events(blend, result)
    rows = [
        {
            "source": one.name,
            "status": one.status,
            "tokens": f"{one.tokens:,}",
            "chunks tokenized": one.chunks_tokenized,
            "dropped": ", ".join(f"{count:,} {reason}" for reason, count in one.dropped.items()),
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
    outcome = f"{verb} {len(result.variants)} variants, listed in index.json" if result.variants else outcome
    arguments = result.trainer_arguments | {
        f"{name}, stage {_as_text(stage.name)}": text
        for stage in result.stages
        for name, text in stage.trainer_arguments.items()
    }
    lines = [f"## {_as_text(blend)}", f"{outcome}. {result.tokens:,} tokens for {_as_text(result.output_dir)}."]
    lines += [f"**Failed:** {_as_text(result.error)}"] if result.error else []
    lines += [f"**Failed:** {_as_text(one.name)}: {_as_text(one.error)}" for one in result.sources if one.error]
    lines += [f"**Content id:** {result.content_id}"] if result.content_id else []
    lines += [f"**Changed:** {_as_text(change)}" for change in result.changes]
    lines += [f"**{name}:**\n\n{textwrap.indent(text, '    ', bool)}" for name, text in arguments.items()]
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
