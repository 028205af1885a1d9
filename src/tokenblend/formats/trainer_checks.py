"""Finds what would stop or mislead the trainers of a version's outputs."""

from collections.abc import Iterator

from tokenblend.formats.exports import export_format, export_options
from tokenblend.formats.megatron_checks import megatron_problems
from tokenblend.fs.filesystems import protocol_of
from tokenblend.spec.model import Blend
from tokenblend.spec.outputs import Outputs
from tokenblend.store.manifest import ExportRecord, Manifest
from tokenblend.wording import some_of


def loading_problems(manifest: Manifest, blend: Blend, separated_by_pad: list[str]) -> Iterator[str]:
    if blend.outputs.megatron:
        yield from megatron_problems(manifest, blend, separated_by_pad)
    for name, export in manifest.exports.items():
        yield from export_format(name).problems(export_options(blend, name), blend.trainer, export.shards)
        if export_format(name).needs_validation and not any(source.valid for source in manifest.sources):
            yield f"The {name} trainer expects a validation file, and there is none. Add `validation`."
        yield from _losses(name, export)
    protocol = protocol_of(blend.output_dir)
    if unreadable := [name for name in manifest.exports if protocol not in export_format(name).protocols]:
        yield (
            f"The trainers of {some_of(unreadable)} cannot read {protocol}:// as printed. Bring the blend to a disk "
            "with `tokenblend copy DIR DEST`."
        )
    maskless = ["megatron"] * bool(blend.outputs.megatron)
    maskless += [name for name in manifest.exports if not export_format(name).carries_masks]
    if maskless and (masked := [source.name for source in manifest.sources if source.masked]):
        with_masks = ", ".join(f"`{name}`" for name in Outputs.export_names() if export_format(name).carries_masks)
        yield (
            f"The {' and '.join(maskless)} files cannot carry the loss mask of {some_of(masked)}, so prompts are "
            f"trained on too. For masks use your trainer's format among {with_masks}, or set `loss_mask: false` if "
            "this is what you want."
        )


def _losses(name: str, export: ExportRecord) -> Iterator[str]:
    """Warn of the tokens that did not fit the export's rows, naming first the sources that lost most."""
    for split, sources in export.sources.items():
        if not (lost := sum(one.lost_tokens for one in sources.values())):
            continue
        offered = lost + sum(one.tokens for one in sources.values())
        losers = some_of(
            f"{source} {one.lost_tokens:,} ({one.truncated:,} truncated and {one.dropped:,} dropped documents)"
            for source, one in sorted(sources.items(), key=lambda pair: -pair[1].lost_tokens)
            if one.lost_tokens
        )
        kind, effect = (
            ("training", " These sources get less than their share.") if split == "train" else ("validation", "")
        )
        yield (
            f"{name} leaves out {lost:,} of {offered:,} {kind} tokens ({lost / offered:.1%}): {losers}.{effect} "
            "A document is cut to fit a row, and dropped if nothing to train on is left. Longer rows keep more."
        )
