"""The last step of a blend with stages: a version that lists them, so that all are published at once."""

from collections.abc import Mapping

import msgspec

from tokenblend.errors import explaining
from tokenblend.export.formats.megatron import phase_problems
from tokenblend.run.context import Context
from tokenblend.store.manifest import StageRecord, content_id_of_stages
from tokenblend.versions.warnings import named_warnings
from tokenblend.versions.write import Published, write_version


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
