"""Finds what would hang, crash, mislead or slow down the trainers that read Megatron's pairs."""

import itertools
from collections.abc import Iterator

import numpy as np

from tokenblend.formats.megatron_arguments import LOSS_PER_SOURCE, NEOX, has_spaces, has_validation
from tokenblend.formats.obstacles import Obstacle, Problem
from tokenblend.fs.filesystems import protocol_of
from tokenblend.limits import LIMITS
from tokenblend.spec.outputs import Trainer
from tokenblend.store.manifest import Manifest
from tokenblend.wording import counted, short_bytes, some_of

_MODELOPT_SPLIT = "99,1,0"
_MOST_PREFIXES, _MOST_NEOX_PREFIXES = 32_766, 254
_PREFIXES_PER_1024_FILES = 110
_COPY = "`tokenblend copy DIR DEST`"


def split_hangs(split: str, sequences: int) -> bool:
    """Tell whether --split leaves a part empty, on which Megatron loops for ever. It cuts at rounded fractions."""
    shares = [float(share) for share in split.split(",")]
    ends = [
        round(end * sequences) for end in itertools.accumulate((share / sum(shares) for share in shares), initial=0.0)
    ]
    return any(share and start == end for share, (start, end) in zip(shares, itertools.pairwise(ends), strict=True))


def megatron_problems(manifest: Manifest, trainer: Trainer) -> Iterator[Problem]:
    yield from _split_problems(manifest, trainer)
    yield from _short_prefixes(manifest, trainer)
    yield from _many_prefixes(manifest)
    yield from _storage_problems(manifest, trainer)
    if manifest.ends_in_pad:
        yield Obstacle(
            f"{some_of(manifest.ends_in_pad)} ends documents with the pad token, which Megatron replaces by id 0 and "
            "does not train on. Change `eod_token`, or use a tokenizer whose EOS is that token."
        )


def _split_problems(manifest: Manifest, trainer: Trainer) -> Iterator[Problem]:
    if has_validation(manifest):
        if trainer.split:
            yield "Megatron takes no --split beside the validation set that `validation` makes. Remove `trainer.split`."
        return
    yield Obstacle("GPT-NeoX insists on validation data, and there is none. Add `validation: {tokens: 1M}`.", (NEOX,))
    split = trainer.split or _MODELOPT_SPLIT
    hanging = some_of(
        f"{source.name} has {counted(source.counts.documents, 'document')}"
        for source in manifest.sources
        if any(split_hangs(split, part.sequences) for part in source.train)
    )
    if hanging and trainer.split:
        yield Obstacle(
            f"{hanging}, so Megatron would hang with --split {split}: one split would be empty. Remove "
            "`trainer.split`, and add `validation` if you want some."
        )
    elif hanging:
        yield (
            f"{hanging}, so ModelOpt's distill.py would hang with --split {split}, which it always uses. It needs "
            "over 50 of each source. The printed arguments are not affected."
        )


def _short_prefixes(manifest: Manifest, trainer: Trainer) -> Iterator[Problem]:
    length = trainer.seq_length or 1
    for source in manifest.sources:
        for kind, parts in (("training", source.train), ("validation", source.valid)):
            if not parts or (tokens := min(part.tokens for part in parts)) > length:
                continue
            size, fix = f"{source.name} has {counted(tokens, f'{kind} token')}", "Give it more, or leave it out."
            if tokens == 1:
                yield Obstacle(f"{size}, on which Megatron aborts. {fix}")
            else:
                yield f"{size}, no more than one sequence, so Megatron repeats its text within a sample. {fix}"
    # Under --full-validation, a process that gets no sample of some validation set raises RuntimeError.
    needed = trainer.world_size * length + 1
    if short := [source.name for source in manifest.sources if any(part.tokens < needed for part in source.valid)]:
        yield Obstacle(
            f"For a loss per source, Megatron needs {needed:,} validation tokens of each source (a sample for each "
            f"process). These have fewer: {some_of(short)}. Raise `validation`.",
            (LOSS_PER_SOURCE,),
        )


def _many_prefixes(manifest: Manifest) -> Iterator[Problem]:
    prefixes = max(len(manifest.weighted_prefixes(split)) for split in ("train", "valid"))
    too_many = f"prefixes, and this blend has {prefixes:,}. Join sources with a glob."
    if prefixes > _MOST_PREFIXES:
        yield Obstacle(f"Megatron takes at most {_MOST_PREFIXES:,} {too_many}")
        return
    if prefixes > _MOST_NEOX_PREFIXES:
        yield Obstacle(f"GPT-NeoX takes at most {_MOST_NEOX_PREFIXES} {too_many}", (NEOX,))
    if prefixes > _PREFIXES_PER_1024_FILES:
        yield (
            f"Megatron keeps 9 files open for each of the {prefixes} prefixes. Run `ulimit -n "
            f"{9 * prefixes + 1024}` before it."
        )


def _storage_problems(manifest: Manifest, trainer: Trainer) -> Iterator[Problem]:
    if has_spaces(manifest):
        yield (
            "The store's path has a space, and Megatron splits data_blend.txt on spaces. Use the printed arguments, "
            "which do without that file, or another --store."
        )
    protocol, fix = protocol_of(manifest.store), f"Bring the blend to a disk with {_COPY}."
    if protocol == "s3":
        yield _s3_reads(manifest, trainer)
        yield Obstacle(f"GPT-NeoX reads local files only. {fix}", (NEOX,), until_copied=True)
    elif protocol != "file":
        yield Obstacle(f"Megatron cannot read {protocol}:// prefixes. {fix}", until_copied=True)


def _s3_reads(manifest: Manifest, trainer: Trainer) -> str:
    """Warn of Megatron's S3 reader. It keeps one block of each .bin, and a sample's documents lie all over the file."""
    length, fetched_bytes = trainer.seq_length or 4096, 0.0
    for weight, source, part in manifest.weighted_parts("train"):
        share_missed = max(0.0, 1 - LIMITS.megatron_s3_read_bytes / (part.tokens * np.dtype(source.dtype).itemsize))
        documents = 1 + length * part.sequences / part.tokens
        fetched_bytes += weight * documents * share_missed * LIMITS.megatron_s3_read_bytes
    cost = (
        f"would fetch about {short_bytes(fetched_bytes)} for each sample of {length:,} tokens"
        if fetched_bytes
        else "holds these small files in the memory of every loader process, and is far too slow for larger ones"
    )
    return (
        f"Megatron reads S3 in blocks of 256 MiB and shuffles documents, so it {cost}. Bring the blend to a disk with "
        f"{_COPY}, and train on that."
    )
