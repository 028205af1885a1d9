"""Defines the record of an export in the store, and its key."""

from collections.abc import Sequence

import msgspec

from tokenblend.fs.checksums import FileSum
from tokenblend.hashing import key_of
from tokenblend.spec.values import Section

EXPORT_VERSION = 1
"""Raise it when the same tokens and options would give other files."""
_FIRST_EXPORT_OPTIONS = {"name", "header", "shard_tokens", "pad_to", "seq_length"}


class Spacing(msgspec.Struct):
    """How a shard's delimiters lie, for a trainer that finds the documents by them."""

    delimiter_id: int
    longest_tokens: int
    """From one to the next."""
    most_documents: int
    """That start within any 16,385 tokens."""


class Shard(msgspec.Struct, omit_defaults=True):
    name: str
    split: str
    tokens: int
    file: FileSum
    side_files: dict[str, FileSum] = {}
    """The files that go with it and hold no ids: an index, a mask and the like."""
    spacing: Spacing | None = None
    """Of llm.c's shards. Earlier releases did not record it."""

    @property
    def files(self) -> dict[str, FileSum]:
        return {self.name: self.file} | self.side_files


class ExportCounts(msgspec.Struct):
    """Counts what an export holds of one source, and what it lost. Repeats count each time; padding does not."""

    documents: int = 0
    tokens: int = 0
    trainable_tokens: int = 0
    truncated: int = 0
    truncated_tokens: int = 0
    dropped: int = 0
    dropped_tokens: int = 0

    @property
    def lost_tokens(self) -> int:
        return self.truncated_tokens + self.dropped_tokens

    def add(self, other: "ExportCounts") -> None:
        for name in self.__struct_fields__:
            setattr(self, name, getattr(self, name) + getattr(other, name))


class FinishedShard(msgspec.Struct):
    """What a later run needs of a shard in order not to write it again."""

    shard_set: int = msgspec.field(name="stream")
    number: int
    shard: Shard | None
    """None if its documents were only counted."""
    sources: list[ExportCounts]
    """Of the documents that end in it, in the order of the set's sources."""
    counts: dict[str, int]


class Exported(msgspec.Struct):
    name: str
    shards: list[Shard]
    counts: dict[str, int]
    sources: dict[str, list[ExportCounts]] = {}
    """By split, in the key's order, since a renamed source finds the same export."""
    passes: list[float | None] = []
    """For each training source that rows cut: how often the export holds what is left of it."""

    @property
    def files(self) -> dict[str, FileSum]:
        return {name: file for shard in self.shards for name, file in shard.files.items()}


def export_key(
    options: Section,
    vocabulary: tuple[int, int, int],
    masked: bool,
    seed: int,
    splits: Sequence[Sequence[tuple[object, ...]]],
    format_parts: object = None,
    rows: object = None,
) -> str:
    """Key an export.

    `vocabulary` is its size, delimiter and pad id. A split has each source's `parts_key`, drawn tokens and end token.
    `format_parts` is whatever else a format writes; it is part of the key only if there is any. So is
    `rows`, which is what decides where documents are split or cut, if any can be.
    """
    in_use = options.model_dump(include=_FIRST_EXPORT_OPTIONS) | options.model_dump(exclude_defaults=True)
    parts = [] if format_parts is None else [format_parts]
    parts += [] if rows is None else [{"rows": rows}]
    return key_of(EXPORT_VERSION, in_use, vocabulary, masked, seed, splits, *parts)
