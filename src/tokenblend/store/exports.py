"""The record of an export in the store, and its key."""

from collections.abc import Sequence

import msgspec

from tokenblend.fs.checksums import FileSum
from tokenblend.hashing import key_of
from tokenblend.spec.values import Section

EXPORT_VERSION = 1
"""Raise it when the same tokens and options would give other files."""
_FIRST_EXPORT_OPTIONS = {"name", "header", "shard_tokens", "pad_to", "seq_length"}


class Shard(msgspec.Struct):
    name: str
    split: str
    tokens: int
    file: FileSum


class Exported(msgspec.Struct):
    name: str
    shards: list[Shard]
    counts: dict[str, int]

    @property
    def files(self) -> dict[str, FileSum]:
        return {shard.name: shard.file for shard in self.shards}


def export_key(
    options: Section,
    vocabulary: tuple[int, int, int],
    masked: bool,
    seed: int,
    splits: Sequence[Sequence[tuple[str, int, int | None]]],
) -> str:
    """Key an export.

    `vocabulary` is its size, delimiter and pad id. A split has each source's `parts_key`, drawn tokens and end token.
    """
    in_use = options.model_dump(include=_FIRST_EXPORT_OPTIONS) | options.model_dump(exclude_defaults=True)
    return key_of(EXPORT_VERSION, in_use, vocabulary, masked, seed, splits)
