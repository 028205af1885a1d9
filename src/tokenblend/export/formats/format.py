"""Finds the export formats. Each is a field of `spec.outputs.Outputs`, and the module of that name in this package."""

import importlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import IO, Any, Generic, TypeVar

from tokenblend.arrays import Integers
from tokenblend.export.batches import Batch, Export, Rows, Vocabulary
from tokenblend.export.formats.advice import Problem
from tokenblend.export.rows import Overlong, RowRule
from tokenblend.export.sharding import ShardPlace, ShardRule
from tokenblend.fs.folder import Folder
from tokenblend.spec.model import Blend
from tokenblend.spec.outputs import ExportOptions, HfOutput, Outputs, Trainer
from tokenblend.store.exports import Shard
from tokenblend.store.manifest import ExportRecord, TokenizerRecord
from tokenblend.store.prefixes import Document

Options = TypeVar("Options", bound=ExportOptions)


@dataclass(frozen=True)
class PublishedExport:
    """An export in a version's folder, with what its trainer's arguments are made from."""

    version: str
    """The version's folder."""
    record: ExportRecord
    tokenizer: TokenizerRecord
    trainer: Trainer

    def shards(self, split: str) -> list[Shard]:
        return [shard for shard in self.record.shards if shard.split == split]


@dataclass(frozen=True, kw_only=True)
class ExportFormat(Generic[Options]):
    """Describes a format to the rest of tokenblend. Its module holds one, as `FORMAT`."""

    shard_rule: Callable[[Options, str], ShardRule]
    """Give the rule for the shards of a split, "train" or "valid"."""
    layout: Callable[[Export, Options, ShardPlace, Iterable[Batch]], Iterable[Rows]]
    """Arrange a shard's documents in rows, with the ids as they are stored."""
    write: Callable[[Export, Options, ShardPlace, Iterable[Rows]], Shard]
    """Write those rows as one shard. Any worker may do so, in any order of shards."""
    added_tokens: Callable[[Export, Batch], Integers] | None = None
    """Give -1, 0 or 1 for each document, if `layout` changes lengths by what the tokens are."""
    check_options: Callable[[Options, Vocabulary], object] = lambda *_: None
    """Raise if the options cannot hold this vocabulary."""
    recognizes: Callable[[str, IO[bytes]], bool]
    """Tell whether a file has this format, from its name and its content. It is opened at its start."""
    read: Callable[[str, IO[bytes], int], tuple[int, Iterator[Document]]]
    """Give a file's token count and its tokens, from its path, its content and its size in bytes."""
    with_masks: Callable[[Folder, str, Iterator[Document]], Iterator[Document]] = lambda _, __, stretches: stretches
    """Add the masks to what `read` gave of a file in a folder, if the format keeps them in another file."""
    trainer_arguments: Callable[[Options, PublishedExport], str]
    """Give the text to paste into the trainer."""
    other_arguments: Callable[[Options, PublishedExport], dict[str, str]] = lambda *_: {}
    """Give the same for other trainers that read these files, by their names."""
    problems: Callable[[Options, Trainer, list[Shard]], Iterator[Problem]]
    """Say what would stop or surprise the trainers of these files, and what to change."""
    longest_document: Callable[[Options], int | None] = lambda _: None
    """Give the most tokens of a document that a row holds. The export step lays documents into such rows."""
    spare_tokens: int = 0
    """How many of those take no position in the row."""
    closing_tokens: Callable[[Options], int] = lambda _: 0
    """Give the number of tokens at the end of each file that belong to no document."""
    key_parts: Callable[[Options, Vocabulary, dict[str, list[str]]], object] = lambda *_: None
    """Give what else its bytes depend on, beyond `store.exports.export_key`. It gets each split's sources too."""
    carries_masks: bool
    marks_documents: bool
    """Whether `read` yields whole documents, and not arbitrary stretches of tokens."""
    validation_by_source: bool = False
    """Whether each source's validation documents get shards of their own, and are not mixed."""
    protocols: tuple[str, ...] = ("file",)
    """The kinds of storage that its trainer reads."""
    note: str | None = None
    """A caution that is shown beside the trainer's arguments."""

    def row_rule(self, options: Options, overlong: Overlong) -> RowRule | None:
        if (longest := self.longest_document(options)) is None:
            return None
        length = max(longest - self.spare_tokens, 2)
        return RowRule(length, overlong, longest - length)


def export_format(name: str) -> ExportFormat[Any]:
    found: ExportFormat[Any] = importlib.import_module(f"tokenblend.export.formats.{name}").FORMAT
    return found


def export_options(blend: Blend, name: str) -> ExportOptions:
    """Give a format's options, with the defaults that come from `trainer` filled in."""
    options: ExportOptions = getattr(blend.outputs, name) or HfOutput()  # which a blend may get unasked
    return options.for_trainer(blend.trainer)


def format_of(file_name: str, file: IO[bytes]) -> str | None:
    """Name the format that a file has, and leave the file at its start."""
    for name in reversed(Outputs.export_names()):  # those without a header first: their ids may look like one
        is_it = export_format(name).recognizes(file_name, file)
        file.seek(0)
        if is_it:
            return name
    return None
