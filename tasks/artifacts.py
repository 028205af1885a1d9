"""What Prefect's UI shows of a run, and the events that automations can act on."""

import contextlib
import re
import textwrap
from collections.abc import Iterator, Sequence
from uuid import UUID

from prefect import get_client
from prefect.artifacts import create_markdown_artifact, create_table_artifact
from prefect.client.schemas.filters import ArtifactFilter
from prefect.events import emit_event

from tokenblend.errors import TokenblendError
from tokenblend.hashing import key_of
from tokenblend.results import BlendResult, SourceResult
from tokenblend.store.manifest import open_version
from tokenblend.tools.args import arguments_for
from tokenblend.wording import counted, short_count, some_of

_FOLDER = re.compile(r"(?:^|(?<= ))(?:\w+:/)?/\S*/(?=\S)")
_MOST_VARIANTS = 100


def artifact_key(*words: str) -> str:
    """Make an artifact's key. Keys allow few characters, and names that lose some must stay apart."""
    name = "-".join(words)
    key = re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")
    return key if key == name else f"{key}-{key_of(name)[:6]}"


def as_text(text: str) -> str:
    """Quote the user's text for the UI's Markdown. In a code span even a URL stays text."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    padding = " " if "`" in text else ""
    return fence + padding + re.sub(r"[\r\n]+", " ", text) + padding + fence


def delete_artifacts(ids: list[UUID]) -> None:
    for id in ids:
        with get_client(sync_client=True) as client:
            client.delete_artifact(id)


def remove_artifacts(run_id: UUID) -> None:
    with get_client(sync_client=True) as client:
        found = client.read_artifacts(
            artifact_filter=ArtifactFilter.model_validate({"flow_run_id": {"any_": [run_id]}})
        )
    delete_artifacts([artifact.id for artifact in found])


def publish_outcome(blend: str, result: BlendResult, superseded: Sequence[str] = ()) -> None:
    """Show the result, and send its events. `superseded` are the folders of earlier versions that got no event."""
    _emit_events(blend, result, superseded)
    rows, summary = _rows(result.sources), _summary(blend, result)
    with contextlib.suppress(Exception):  # the blend's fate does not depend on its picture
        if rows:
            create_table_artifact(rows, artifact_key(blend, "sources"), "Each source's status")
        create_markdown_artifact(summary, artifact_key(blend, "summary"), _headline(result))


def _rows(sources: list[SourceResult]) -> list[dict[str, object]]:
    """Describe the sources. The UI shows ten rows of about 80 characters, so errors come first, and are shortened."""
    has_errors = any(source.error for source in sources)
    has_teacher = any(source.teacher_tokens_computed or source.teacher_tokens_reused for source in sources)
    return [
        ({"error": ""} if has_errors else {})
        | {
            "source": source.name,
            "status": source.status,
            "tokens": f"{source.tokens:,}",
            "chunks tokenized": source.chunks_tokenized,
            **({"teacher tokens computed": f"{source.teacher_tokens_computed:,}"} if has_teacher else {}),
            "dropped": ", ".join(f"{count:,} {reason}" for reason, count in source.dropped.items()),
            "error": _file_and_reason(source.error or ""),
        }
        for source in sorted(sources, key=lambda source: not source.error)
    ]


def _file_and_reason(error: str) -> str:
    """Keep the first bad record that an error lists, and no folders. The summary has it whole."""
    first, *records = error.split("\n  ")
    return _FOLDER.sub("", records[0] if records else first)


def _headline(result: BlendResult) -> str:
    if not (result.version or result.variants):
        failed = sum(source.status == "failed" for source in result.sources)
        return f"{counted(failed, 'source')} failed. Nothing was published" if failed else "Nothing was published"
    what = f"version {result.version}" if result.version else counted(len(result.variants), "variant")
    warned = f", {counted(len(result.warnings), 'warning')}" if result.warnings else ""
    ending = ", and then failed" if result.status == "failed" else ""
    verb = "Published" if result.changed else "Unchanged:"
    return f"{verb} {short_count(result.tokens)} tokens, {what}{warned}{ending}"


def _summary(blend: str, result: BlendResult) -> str:
    arguments = result.trainer_arguments | {
        f"{name}, stage {as_text(stage.name)}": text
        for stage in result.stages
        for name, text in stage.trainer_arguments.items()
    }
    lines = [f"## {as_text(blend)}", f"{_headline(result)}. The output folder is {as_text(result.output_dir)}."]
    if result.error:
        lines.append(f"**Failed:** {as_text(result.error)}")
    lines += [
        f"**Failed:** {as_text(source.name)}: {as_text(source.error)}" for source in result.sources if source.error
    ]
    lines += [f"**Changed:** {as_text(change)}" for change in result.changes]
    if result.content_id:
        lines.append(f"**Content id:** {result.content_id}")
    lines += [f"**Warning:** {as_text(warning)}" for warning in result.warnings]
    lines += _variant_lines(result)
    lines += [f"**{name}:**\n\n{textwrap.indent(text, '    ', bool)}" for name, text in arguments.items()]
    return "\n\n".join(lines)


def _variant_lines(result: BlendResult) -> Iterator[str]:
    for variant in result.variants[:_MOST_VARIANTS]:
        shares = (f"{as_text(name)} {weight:.1%}" for name, weight in variant.weights.items())
        what = "Baseline" if variant.is_baseline else "Variant"
        yield f"**{what}** {as_text(variant.name)}, seed {variant.seed}: {some_of(shares, 8)}"
    if result.variants:
        yield f"{as_text(f'{result.output_dir}/report.html')} compares all {len(result.variants):,}."


def _emit_events(blend: str, result: BlendResult, superseded: Sequence[str]) -> None:
    resource = {"prefect.resource.id": f"tokenblend.blend.{blend}", "prefect.resource.name": blend}

    def announce(version: str | None, tokens: int, arguments: dict[str, str]) -> None:
        payload = {"version": version, "output_dir": result.output_dir, "tokens": tokens}
        emit_event("tokenblend.blend.published", resource, payload=payload | {"trainer_arguments": arguments})

    for source in result.sources:
        if source.error:
            emit_event("tokenblend.source.failed", resource, payload={"source": source.name, "error": source.error})
    for folder in superseded:
        with contextlib.suppress(TokenblendError):  # it is gone, so there is nothing to train on
            manifest = open_version(folder)[1]
            announce(manifest.version, manifest.tokens, arguments_for(folder).trainer_arguments)
    # After a failed write the files at the top may be stale. The run that mends them sends the event.
    if result.changed and result.status == "complete":
        announce(result.version, result.tokens, result.trainer_arguments)
