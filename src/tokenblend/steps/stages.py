"""The last step of a blend with stages: a version that lists them, so that all are published at once."""

from collections.abc import Mapping

import msgspec

from tokenblend.errors import explaining
from tokenblend.formats.phases import phase_problems
from tokenblend.steps.context import Context
from tokenblend.steps.versions import Published, write_version
from tokenblend.store.content import content_id_of_stages
from tokenblend.store.manifest import StageRecord
from tokenblend.wording import some_of


@explaining()
def assemble_stages(context: Context, stages: Mapping[str, Published]) -> Published:
    context.raise_if_stopped()
    spec, manifests = context.spec, {name: stage.manifest for name, stage in stages.items()}
    manifest = msgspec.structs.replace(
        next(iter(manifests.values())),
        tokens=sum(one.tokens for one in manifests.values()),
        target_tokens=spec.blend.target_tokens,
        sources=[],
        exports={},
        duplicates=[],
        content_id=content_id_of_stages(list(manifests.values())),
        inputs_key=None,
        stage=None,
        stages=[StageRecord(name, one.version) for name, one in manifests.items()],
        warnings=[
            *named_warnings({f"stage {name}": one.warnings for name, one in manifests.items()}),
            *phase_problems(spec),
        ],
    )
    config = spec.as_yaml(manifest.sampling, manifest.after).encode("utf-8", "surrogateescape")

    def report() -> str:
        from tokenblend.report.page import render_stages

        return render_stages(manifest, manifests)

    def check_tokens(_: bool) -> None:
        for revive in filter(None, (stage.revive for stage in stages.values())):
            revive()

    return write_version(context, manifest, {"config.yaml": config}, [], report, check_tokens=check_tokens)


def named_warnings(by_part: Mapping[str, list[str]]) -> list[str]:
    """Give each warning once. One that does not hold for every stage or variant says for which it does."""
    parts: dict[str, list[str]] = {}
    for part, warnings in by_part.items():
        for warning in warnings:
            parts.setdefault(warning, []).append(part)
    return [text if len(of) == len(by_part) else f"{some_of(of, 3)}: {text}" for text, of in parts.items()]
