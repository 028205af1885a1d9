"""Collects the text to paste into each trainer that can read a version."""

from collections.abc import Mapping

from tokenblend.formats.exports import PublishedExport, export_format, export_options
from tokenblend.formats.megatron_arguments import megatron_arguments
from tokenblend.formats.megatron_checks import advised_split
from tokenblend.spec.model import Blend
from tokenblend.spec.outputs import Outputs
from tokenblend.store.manifest import Manifest


def trainer_arguments(manifest: Manifest, blend: Blend, version_folder: str) -> dict[str, str]:
    """Give the text to paste for each output, and for the other trainers that read the same files."""
    arguments = {}
    if blend.outputs.megatron and manifest.sources:
        arguments = megatron_arguments(manifest, version_folder, advised_split(manifest, blend.trainer))
    for name, record in manifest.exports.items():
        format, options = export_format(name), export_options(blend, name)
        export = PublishedExport(version_folder, record, manifest.tokenizer, blend.trainer)
        arguments |= {name: format.trainer_arguments(options, export), **format.other_arguments(options, export)}
    return arguments


def main_arguments(arguments: Mapping[str, str]) -> dict[str, str]:
    """Keep the entries that every run shows: those of the outputs that the blend names."""
    return {name: text for name, text in arguments.items() if name in Outputs.model_fields}
