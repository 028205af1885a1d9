"""What would hang, crash or mislead a trainer, and what to pass to it."""

import itertools
import shlex
from collections.abc import Iterator

from tokenblend.formats.exports import export_format
from tokenblend.fs.filesystems import is_local, protocol_of
from tokenblend.spec.model import Blend
from tokenblend.spec.values import Section
from tokenblend.store.manifest import Manifest, SourceRecord
from tokenblend.wording import counted, some_of

_COMMON_SPLIT = "99,1,0"
_MOST_PREFIXES = 32_766
_PREFIXES_PER_1024_FILES = 110
_DEFAULT_SURPLUS = 0.005


def export_options(blend: Blend, name: str) -> Section:
    options = getattr(blend.outputs, name)
    if name == "packed_parquet" and not options.seq_length:
        return options.model_copy(update={"seq_length": blend.trainer.seq_length})
    return options


def split_hangs(split: str, sequences: int) -> bool:
    """Megatron cuts each prefix at round(fraction x sequences), and loops for ever over a cut with no tokens."""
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


def trainer_arguments(manifest: Manifest, blend: Blend, version_folder: str) -> dict[str, str]:
    arguments = {
        name: export_format(name).trainer_arguments(
            export_options(blend, name), f"{version_folder}/{name}", export.shards
        )
        for name, export in manifest.exports.items()
    }
    if blend.outputs.megatron:
        split = blend.trainer.split or _COMMON_SPLIT
        megatron = [
            "--data-args-path",
            f"{version_folder}/data_blend.txt",
            "--split",
            "100,0,0" if _hanging(manifest, split) else split,
        ]
        if _has_validation(manifest) or _has_spaces(manifest):
            megatron = ["--per-split-data-args-path", f"{version_folder}/per_split.json"]
        if protocol_of(manifest.store) == "s3":
            megatron += [
                "--no-mmap-bin-files",
                "--object-storage-cache-path",
                "idx-cache",
                "--data-cache-path",
                "data-cache",
            ]
        arguments = {"megatron": megatron, **arguments}
    return {name: shlex.join(words) for name, words in arguments.items()}


def loading_problems(manifest: Manifest, blend: Blend, separated_by_pad: list[str]) -> Iterator[str]:
    if blend.outputs.megatron:
        yield from _megatron_problems(manifest, blend, separated_by_pad)
    for name, export in manifest.exports.items():
        yield from export_format(name).problems(export_options(blend, name), blend.trainer, export.shards)
        if name != "packed_parquet" and not _has_validation(manifest):
            yield f"The {name} trainer expects a validation file, and there is none. Add `validation`."
        if lost := [f"{count:,} {what}" for what in ("truncated", "dropped") if (count := export.counts.get(what))]:
            yield (
                f"Documents that do not fit a row of {name}: {', '.join(lost)}. Their sources get less than their "
                "share. Make the rows longer to keep them "
                "whole."
            )
    if manifest.exports and not is_local(blend.output_dir):
        yield (
            f"The trainers of {some_of(manifest.exports)} read local files only. Copy the version's folder to a "
            "disk first."
        )
    maskless = ["megatron"] * bool(blend.outputs.megatron)
    maskless += [name for name in manifest.exports if not export_format(name).CARRIES_MASKS]
    if maskless and (masked := [source.name for source in manifest.sources if source.masked]):
        yield (
            f"The {' and '.join(maskless)} files cannot carry the loss mask of {some_of(masked)}, so prompts are "
            "trained "
            "on too. Use `packed_parquet` or `llmq` for masks, or set `loss_mask: false` if this is what you want."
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
    if samples and prefixes > 1 and prefixes / samples > _DEFAULT_SURPLUS:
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
