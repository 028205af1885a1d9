"""How many tokens a run would have the teacher compute: counted where a source is merged, and estimated elsewhere."""

import math
from collections.abc import Iterable
from dataclasses import replace

from tokenblend.annotation.teacher import Share
from tokenblend.export.formats.megatron_logits import ENTRY_BYTES
from tokenblend.selection.estimate import estimate, held_out_tokens
from tokenblend.selection.source import ResolvedSource
from tokenblend.spec.model import Blend
from tokenblend.steps.annotate import Annotate
from tokenblend.store.manifest import Manifest, TeacherRecord


def count_missing(steps: Iterable[Annotate], counted: set[str]) -> int:
    """Compare merged tokens with the cache. `counted` are the keys of contexts that another stage or source has."""
    tokens = 0
    for step in steps:
        for contexts in step.wanted().values():
            if contexts.key not in counted and not step.teacher.find(contexts):
                hashed, others = step.teacher.hashed(contexts), step.teacher.other_caches()
                tokens += step.teacher.missing(hashed, Share(), others).tokens
            counted.add(contexts.key)
    return tokens


def estimate_missing(source: ResolvedSource, train_tokens: int, teacher: TeacherRecord, last: list[Manifest]) -> int:
    """Samples are nested, so what the stages of the last version had of the same sample is cached."""
    missing = {"train": train_tokens, "valid": _validation_tokens(source)}
    for manifest in last:
        is_same = manifest.teacher and manifest.teacher.identity == teacher.identity
        if is_same and manifest.tokenizer.key == source.recipe.tokenizer_key:
            for before in manifest.sources:
                if (before.name, before.options_key) != (source.source.name, source.reading_key):
                    continue
                if (manifest.seed, manifest.sampling) == (source.seed, source.sampling):
                    missing["train"] -= before.counts.tokens
                    missing["valid"] -= before.counts.valid_tokens
    return sum(max(tokens, 0) for tokens in missing.values())


def estimate_for_megatron(blend: Blend, source: ResolvedSource, drawn_tokens: int) -> int:
    """Count the first piece of each sample, which runs from a random token to the end of its document or sample."""
    if not (blend.outputs.megatron_logits and blend.trainer.seq_length):
        return 0
    found = estimate(source)
    mean_length = max(found.tokens / max(found.sampled.documents, 1), 1)
    samples_to_end = mean_length * (1 + found.sampled.length_variation**2) / 2 / blend.trainer.seq_length
    return round(drawn_tokens * samples_to_end * -math.expm1(-1 / samples_to_end))  # as if that were exponential


def megatron_logits_bytes(blend: Blend, drawn_tokens: int) -> int:
    return (
        round(drawn_tokens * blend.teacher.top_k * ENTRY_BYTES)
        if blend.teacher and blend.outputs.megatron_logits
        else 0
    )


def _validation_tokens(source: ResolvedSource) -> int:
    if source.valid_listing:
        return estimate(replace(source, listing=source.valid_listing, valid_listing=None)).tokens
    return held_out_tokens(source, estimate(source)) if source.source.entry.validation else 0
