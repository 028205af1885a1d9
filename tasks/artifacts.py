"""A run's one artifact in Prefect's UI: a summary that is rewritten in place, through all of the run's tries.

An open Artifacts tab never refreshes. So the card says nothing that could become untrue, and its link stays alive.
"""

import contextlib
import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from uuid import UUID

from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import ArtifactCreate, ArtifactUpdate
from prefect.client.schemas.filters import ArtifactFilter
from prefect.client.schemas.objects import Artifact

from tokenblend.hashing import key_of
from tokenblend.results import BlendResult, SourceResult
from tokenblend.wording import counted, short_count, some_of

RUNNING = "**Running.**"
"""Starts a summary until its run has ended."""
_CARD = "Open for progress and result"
_MOST_VARIANTS = 100
_MOST_ROWS = 200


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


def as_table(sources: Mapping[str, Mapping[str, str]]) -> str:
    """Lay out each source's cells, by column. A `|` would end a cell even in a code span, so it gets a look-alike."""
    if not sources:
        return ""
    columns = ["Source", *next(iter(sources.values()))]
    rows = [[as_text(name).replace("|", "\N{DIVIDES}"), *cells.values()] for name, cells in sources.items()]
    lines = [f"| {' | '.join(row)} |" for row in (columns, ["---"] * len(columns), *rows[:_MOST_ROWS])]
    return "\n".join(lines) + (f"\n\nAnd {len(rows) - _MOST_ROWS:,} more." if len(rows) > _MOST_ROWS else "")


def _summary_of(client: SyncPrefectClient, run_id: UUID) -> Artifact | None:
    wanted = ArtifactFilter.model_validate({"flow_run_id": {"any_": [run_id]}, "type": {"any_": ["markdown"]}})
    return next(iter(client.read_artifacts(artifact_filter=wanted, limit=1)), None)


def write_summary(run_id: UUID, blend: str, text: str) -> None:
    """A server that is down fails neither this nor `end_summary`: the blend's fate does not depend on its picture."""
    with contextlib.suppress(Exception), get_client(sync_client=True) as client:
        if summary := _summary_of(client, run_id):
            client.update_artifact(summary.id, ArtifactUpdate(data=text, description=_CARD))
        else:
            key = artifact_key(blend, "summary")
            client.create_artifact(
                ArtifactCreate(key=key, type="markdown", description=_CARD, data=text, flow_run_id=run_id)
            )


def end_summary(run_id: UUID, ending: str) -> None:
    """Say that a run has ended without a result, above how far it got."""
    with contextlib.suppress(Exception), get_client(sync_client=True) as client:
        if (summary := _summary_of(client, run_id)) and (text := str(summary.data)).startswith(RUNNING):
            ended = f"**{ending}.** Finished work is kept for the next run.{text.removeprefix(RUNNING)}"
            client.update_artifact(summary.id, ArtifactUpdate(data=ended))


def describe_failure(error: str) -> str:
    """An error's later lines, such as its bad records, become a list."""
    return "**Failed:** " + "\n\n- ".join(as_text(line.strip()) for line in error.splitlines() if line.strip())


def headline(result: BlendResult) -> str:
    if not (result.version or result.variants):
        failed = sum(source.status == "failed" for source in result.sources)
        return f"{counted(failed, 'source')} failed. Nothing was published" if failed else "Nothing was published"
    what = f"version {result.version}" if result.version else counted(len(result.variants), "variant")
    warned = f", {counted(len(result.warnings), 'warning')}" if result.warnings else ""
    ending = ", and then failed" if result.status == "failed" else ""
    verb = "Published" if result.changed else "Unchanged:"
    return f"{verb} {what} from {short_count(result.tokens)} prepared tokens{warned}{ending}"


def describe_result(result: BlendResult) -> str:
    arguments = result.trainer_arguments | {
        f"{name}, stage {as_text(stage.name)}": text
        for stage in result.stages
        for name, text in stage.trainer_arguments.items()
    }
    lines = [f"**{headline(result)}.** The output folder is {as_text(result.output_dir)}."]
    lines += [describe_failure(f"source {one.name}: {one.error}") for one in result.sources if one.error]
    if result.error:
        lines.append(describe_failure(result.error))
    lines += [f"**Warning:** {as_text(warning)}" for warning in result.warnings]
    lines.append(_sources_table(result.sources))
    lines += [f"**Changed:** {as_text(change)}" for change in result.changes]
    if result.content_id:
        lines.append(f"**Content id:** {result.content_id}")
    lines += _variant_lines(result)
    lines += [f"**{name}:**\n\n{textwrap.indent(text, '    ', bool)}" for name, text in arguments.items()]
    return "\n\n".join(filter(None, lines))


def _sources_table(sources: Sequence[SourceResult]) -> str:
    has_teacher = any(source.teacher_tokens_computed or source.teacher_tokens_reused for source in sources)
    rows = {
        source.name: {
            "Status": source.status,
            "Tokens": f"{source.tokens:,}",
            "Chunks tokenized": f"{source.chunks_tokenized:,}",
            **({"Teacher's tokens computed": f"{source.teacher_tokens_computed:,}"} if has_teacher else {}),
            "Dropped": ", ".join(f"{count:,} {reason}" for reason, count in source.dropped.items()),
        }
        for source in sorted(sources, key=lambda source: not source.error)
    }
    return as_table(rows)


def _variant_lines(result: BlendResult) -> Iterator[str]:
    for variant in result.variants[:_MOST_VARIANTS]:
        shares = (f"{as_text(name)} {weight:.1%}" for name, weight in variant.weights.items())
        what = "Baseline" if variant.is_baseline else "Variant"
        yield f"**{what}** {as_text(variant.name)}, seed {variant.seed}: {some_of(shares, 8)}"
    if result.variants:
        yield f"{as_text(f'{result.output_dir}/report.html')} compares all {len(result.variants):,}."
