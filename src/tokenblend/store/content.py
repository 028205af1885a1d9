"""A version's content id, which is equal wherever the same tokens were made at the same weights."""

from tokenblend.hashing import key_of
from tokenblend.store.manifest import Manifest
from tokenblend.store.prefix_names import hash_of
from tokenblend.store.records import Part

_DIGITS = 20


def content_id(manifest: Manifest) -> str:
    """Hash the tokens, loss masks and weights. No name, path, store or output format is part of it."""
    splits = [
        sorted([*part_content(part), f"{weight:.12g}"] for weight, _, part in parts)
        for parts in map(manifest.weighted_parts, ("train", "valid"))
    ]
    return key_of(splits)[:_DIGITS]


def content_id_of_stages(stages: list[Manifest]) -> str:
    return key_of([stage.content_id for stage in stages])[:_DIGITS]


def part_content(part: Part) -> list[object]:
    """Give what stands for a part's tokens and its loss mask."""
    mask = part.files[f"{part.name}.mask"].pieces if part.trainable_tokens < part.tokens else []
    return [hash_of(part.name), mask]
