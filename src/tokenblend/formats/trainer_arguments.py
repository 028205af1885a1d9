"""Collects the text to paste into each trainer that can read a version."""

from tokenblend.formats.exports import PublishedExport, export_format, export_options
from tokenblend.formats.megatron_arguments import megatron_arguments
from tokenblend.formats.obstacles import Obstacle, withheld
from tokenblend.formats.trainer_checks import problems_by_output
from tokenblend.spec.model import Blend
from tokenblend.store.manifest import Manifest


def trainer_arguments(manifest: Manifest, blend: Blend, version_folder: str) -> dict[str, str]:
    """Give the text to paste into each trainer of each output or, if that would fail, the reason and the fix."""
    arguments = {}
    for output, problems in problems_by_output(manifest, blend, version_folder).items():
        obstacles = [problem for problem in problems if isinstance(problem, Obstacle)]
        for entry, text in _unchecked_arguments(output, manifest, blend, version_folder).items():
            reasons = [obstacle.reason for obstacle in obstacles if obstacle.rules_out(entry)]
            arguments[entry] = withheld(*reasons) if reasons else text
    return arguments


def _unchecked_arguments(output: str, manifest: Manifest, blend: Blend, version_folder: str) -> dict[str, str]:
    if output == "megatron":
        return megatron_arguments(manifest, version_folder, blend.trainer)
    format, options = export_format(output), export_options(blend, output)
    export = PublishedExport(version_folder, manifest.exports[output], manifest.tokenizer, blend.trainer)
    return {output: format.trainer_arguments(options, export), **format.other_arguments(options, export)}
