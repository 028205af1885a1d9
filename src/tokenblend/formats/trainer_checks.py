"""Finds what would hang, crash or mislead a trainer, and words what to pass to it."""

import itertools
import shlex
from collections.abc import Iterator

from tokenblend.formats.exports import export_format, export_options
from tokenblend.formats.megatron_order import DEFAULT_SURPLUS
from tokenblend.fs.filesystems import is_local, protocol_of
from tokenblend.spec.model import Blend
from tokenblend.spec.outputs import Outputs, Trainer
from tokenblend.store.manifest import ExportRecord, Manifest, SourceRecord
from tokenblend.wording import counted, some_of

_COMMON_SPLIT = "99,1,0"
_MOST_PREFIXES = 32_766
_PREFIXES_PER_1024_FILES = 110


def split_hangs(split: str, sequences: int) -> bool:
    """Tell whether --split leaves a part empty, on which Megatron loops for ever. It cuts at rounded fractions."""
    shares = [float(share) for share in split.split(",")]
    ends = [
        round(end * sequences) for end in itertools.accumulate((share / sum(shares) for share in shares), initial=0.0)
    ]
    return any(share and start == end for share, (start, end) in zip(shares, itertools.pairwise(ends), strict=True))


def _has_validation(manifest: Manifest) -> bool:
    return any(source.valid for source in manifest.sources)


def _hanging(manifest: Manifest, split: str) -> list[SourceRecord]:
    return [source for source in manifest.sources if any(split_hangs(split, part.sequences) for part in source.train)]


def _has_spaces(manifest: Manifest) -> bool:
    return len(manifest.store.split()) > 1


def advised_split(manifest: Manifest, trainer: Trainer) -> str | None:
    """Give the --split that goes with data_blend.txt, or None if Megatron should read per_split.json."""
    if _has_validation(manifest) or _has_spaces(manifest):
        return None
    split = trainer.split or _COMMON_SPLIT
    return "100,0,0" if _hanging(manifest, split) else split


def trainer_arguments(manifest: Manifest, blend: Blend, version_folder: str) -> dict[str, str]:
    arguments = {
        name: export_format(name).trainer_arguments(export_options(blend, name), version_folder, export.shards)
        for name, export in manifest.exports.items()
    }
    if blend.outputs.megatron:
        if split := advised_split(manifest, blend.trainer):
            megatron = ["--data-args-path", f"{version_folder}/data_blend.txt", "--split", split]
        else:
            megatron = ["--per-split-data-args-path", f"{version_folder}/per_split.json"]
        if protocol_of(manifest.store) == "s3":
            megatron += [
                "--no-mmap-bin-files",
                "--object-storage-cache-path",
                "idx-cache",
                "--data-cache-path",
                "data-cache",
            ]
        arguments = {"megatron": shlex.join(megatron), **arguments}
    return arguments


def loading_problems(manifest: Manifest, blend: Blend, separated_by_pad: list[str]) -> Iterator[str]:
    if blend.outputs.megatron:
        yield from _megatron_problems(manifest, blend, separated_by_pad)
    for name, export in manifest.exports.items():
        yield from export_format(name).problems(export_options(blend, name), blend.trainer, export.shards)
        if export_format(name).needs_validation and not _has_validation(manifest):
            yield f"The {name} trainer expects a validation file, and there is none. Add `validation`."
        yield from _losses(name, export)
    if manifest.exports and not is_local(blend.output_dir):
        yield (
            f"The trainers of {some_of(manifest.exports)} read local files only. Copy the version's folder to a "
            "disk first."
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


def _megatron_problems(manifest: Manifest, blend: Blend, separated_by_pad: list[str]) -> Iterator[str]:
    trainer, prefixes = blend.trainer, len(manifest.weighted_prefixes("train"))
    split = trainer.split or _COMMON_SPLIT
    if trainer.split and _has_validation(manifest):
        yield (
            "Megatron takes either --split or per_split.json, and `validation` needs the latter. Remove "
            "`trainer.split`."
        )
    for source in _hanging(manifest, split) if trainer.split or not _has_validation(manifest) else []:
        yield (
            f"{source.name} has {counted(source.counts.documents, 'document')}, so Megatron would hang with "
            f"--split {split}: "
            "one split would be empty. Use --split 100,0,0, or add `validation` and use per_split.json, or give "
            "it more tokens."
        )
    for source in manifest.sources:
        for kind, parts in (("training", source.train), ("validation", source.valid)):
            if parts and (tokens := min(part.tokens for part in parts)) <= (trainer.seq_length or 1):
                yield (
                    f"{source.name} has {counted(tokens, f'{kind} token')}, no more than one sequence, so Megatron "
                    "would "
                    "loop its text within a sample, or abort. Give it more tokens, or leave it out."
                )
    if prefixes > _MOST_PREFIXES:
        yield (
            f"Megatron takes at most {_MOST_PREFIXES:,} prefixes, and this blend has {prefixes:,}. Join sources "
            "with a glob."
        )
    elif prefixes > _PREFIXES_PER_1024_FILES:
        yield (
            f"Megatron keeps 9 files open for each of the {prefixes} prefixes. Run `ulimit -n "
            f"{9 * prefixes + 1024}` before it."
        )
    samples = sum(source.drawn_tokens for source in manifest.sources) // trainer.seq_length if trainer.seq_length else 0
    if samples and prefixes > 1 and prefixes / samples > DEFAULT_SURPLUS:
        yield (
            f"With {prefixes} prefixes and {counted(samples, 'sample')}, Megatron may overdraw one and raise "
            "IndexError. "
            f"Pass --mid-level-dataset-surplus {2 * prefixes / samples:.2g}."
        )
    if _has_spaces(manifest):
        yield (
            "The store's path has a space, and Megatron splits data_blend.txt on spaces. Use per_split.json, or "
            "another --store."
        )
    if protocol_of(manifest.store) not in ("file", "s3"):
        yield f"Megatron cannot read {protocol_of(manifest.store)}:// prefixes. Use a --store on a disk or on s3://."
    if separated_by_pad:
        yield (
            f"{some_of(separated_by_pad)} ends documents with the pad token, which Megatron masks out. Change "
            "`eod_token`."
        )
