"""How many tokens a run would have the teacher compute: counted where a source is merged, and estimated elsewhere."""

from collections.abc import Iterable
from dataclasses import replace

from tokenblend.annotation.teacher import Share
from tokenblend.selection.estimate import estimate, held_out_tokens
from tokenblend.selection.source import ResolvedSource
from tokenblend.steps.annotate import Annotate
from tokenblend.store.manifest import Manifest, TeacherRecord


def count_missing(steps: Iterable[Annotate], counted: set[str]) -> int:
    """Compare merged tokens with the cache. `counted` are the keys of contexts that another stage or source has."""
    tokens = 0
    for step in steps:
        for contexts in step.wanted().values():
            if contexts.key not in counted and not step.teacher.find(contexts):
                tokens += step.teacher.missing(step.teacher.hashed(contexts), Share()).tokens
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


def _validation_tokens(source: ResolvedSource) -> int:
    if source.valid_listing:
        return estimate(replace(source, listing=source.valid_listing, valid_listing=None)).tokens
    return held_out_tokens(source, estimate(source)) if source.source.entry.validation else 0
