"""Finds what would hang, crash or slow down Megatron, and the --split that is safe for a blend."""

import itertools
from collections.abc import Iterator

import numpy as np

from tokenblend.formats.megatron_arguments import LOSS_PER_SOURCE
from tokenblend.formats.megatron_order import DEFAULT_SURPLUS
from tokenblend.fs.filesystems import protocol_of
from tokenblend.spec.model import Blend
from tokenblend.spec.outputs import Trainer
from tokenblend.store.manifest import Manifest, SourceRecord
from tokenblend.wording import counted, short_bytes, some_of

_COMMON_SPLIT = "99,1,0"
_MOST_PREFIXES = 32_766
_PREFIXES_PER_1024_FILES = 110
_S3_READ_BYTES = 256 << 20
_COPY = "`tokenblend copy DIR DEST`"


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
    return not manifest.is_copy and len(manifest.store.split()) > 1


def advised_split(manifest: Manifest, trainer: Trainer) -> str | None:
    """Give the --split that goes with data_blend.txt, or None if Megatron should read per_split.json."""
    if _has_validation(manifest) or _has_spaces(manifest):
        return None
    split = trainer.split or _COMMON_SPLIT
    return "100,0,0" if _hanging(manifest, split) else split


def megatron_problems(manifest: Manifest, blend: Blend, separated_by_pad: list[str]) -> Iterator[str]:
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
            f"--split {split}: one split would be empty. Use --split 100,0,0, or add `validation` and use "
            "per_split.json, or give it more tokens."
        )
    for source in manifest.sources:
        for kind, parts in (("training", source.train), ("validation", source.valid)):
            if parts and (tokens := min(part.tokens for part in parts)) <= (trainer.seq_length or 1):
                yield (
                    f"{source.name} has {counted(tokens, f'{kind} token')}, no more than one sequence, so Megatron "
                    "would loop its text within a sample, or abort. Give it more tokens, or leave it out."
                )
    yield from _short_validation(manifest, trainer)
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
            f"IndexError. Pass --mid-level-dataset-surplus {2 * prefixes / samples:.2g}."
        )
    if _has_spaces(manifest):
        yield (
            "The store's path has a space, and Megatron splits data_blend.txt on spaces. Use per_split.json, or "
            "another --store."
        )
    if (protocol := protocol_of(manifest.store)) == "s3":
        yield _s3_reads(manifest, trainer)
    elif protocol != "file":
        yield f"Megatron cannot read {protocol}:// prefixes. Bring the blend to a disk with {_COPY}."
    if separated_by_pad:
        yield (
            f"{some_of(separated_by_pad)} ends documents with the pad token, which Megatron masks out. Change "
            "`eod_token`."
        )


def _short_validation(manifest: Manifest, trainer: Trainer) -> Iterator[str]:
    """Under --full-validation, a process that gets no sample of some validation set raises RuntimeError."""
    if length := trainer.seq_length:
        needed = trainer.world_size * length + 1
        if short := [one.name for one in manifest.sources if any(length < part.tokens < needed for part in one.valid)]:
            yield (
                f"For a loss per source, Megatron needs {needed:,} validation tokens of each source (a sample for each "
                f"process). These have fewer: {some_of(short)}. Raise `validation` before you use {LOSS_PER_SOURCE}."
            )


def _s3_reads(manifest: Manifest, trainer: Trainer) -> str:
    """Warn of Megatron's S3 reader. It keeps one block of each .bin, and a sample's documents lie all over the file."""
    length, fetched_bytes = trainer.seq_length or 4096, 0.0
    for weight, source, part in manifest.weighted_parts("train"):
        share_missed = max(0.0, 1 - _S3_READ_BYTES / (part.tokens * np.dtype(source.dtype).itemsize))
        documents = 1 + length * part.sequences / part.tokens
        fetched_bytes += weight * documents * share_missed * _S3_READ_BYTES
    cost = (
        f"would fetch about {short_bytes(fetched_bytes)} for each sample of {length:,} tokens"
        if fetched_bytes
        else "holds these small files in the memory of every loader process, and is far too slow for larger ones"
    )
    return (
        f"Megatron reads S3 in blocks of 256 MiB and shuffles documents, so it {cost}. Bring the blend to a disk with "
        f"{_COPY}, and train on that."
    )
