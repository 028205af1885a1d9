"""The events that Prefect's automations can act on."""

import contextlib
from collections.abc import Sequence

from prefect.events import emit_event

from tokenblend.errors import TokenblendError
from tokenblend.results import BlendResult
from tokenblend.store.manifest import open_version
from tokenblend.tools.args import arguments_for


def emit_events(blend: str, result: BlendResult, superseded: Sequence[str]) -> None:
    """`superseded` are the folders of earlier versions that got no event."""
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
