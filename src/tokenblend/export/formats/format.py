"""What a format provides, and how it is found.

The table of formats is `spec.outputs.Outputs`. For each export there, this package has a module of the same name whose
`FORMAT` is a subclass of `ExportFormat`. A module is imported only when its format is needed.
"""

import importlib
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import IO, Any, ClassVar, Generic, NamedTuple, Self, TypeVar

import numpy as np

from tokenblend.arrays import Fragments, Integers, Table
from tokenblend.export.batches import Batch, Export, Rows, Vocabulary, row_each
from tokenblend.export.formats.advice import Problem
from tokenblend.export.rows import Overlong, RowRule, overlong_of
from tokenblend.export.sharding import ShardExtent, ShardRule
from tokenblend.fs.folder import Folder
from tokenblend.spec.checked import Spec
from tokenblend.spec.model import Blend
from tokenblend.spec.outputs import ExportOptions, Outputs, Trainer
from tokenblend.store.columns import LOSS_MASK, Column
from tokenblend.store.exports import Shard
from tokenblend.store.manifest import ExportRecord, SourceRecord, TokenizerRecord
from tokenblend.store.prefixes import Document
from tokenblend.store.tokenizers import Tokenizer

Options = TypeVar("Options", bound=ExportOptions)


@dataclass(frozen=True)
class PublishedExport:
    """An export in a version's folder, with what its trainer's arguments are made from."""

    version: str
    """The version's folder."""
    record: ExportRecord
    tokenizer: TokenizerRecord
    blend: Blend
    sources: list[SourceRecord]

    @property
    def trainer(self) -> Trainer:
        return self.blend.trainer

    def shards(self, split: str) -> list[Shard]:
        return [shard for shard in self.record.shards if shard.split == split]


class Size(NamedTuple):
    """In bytes. A run is refused if `least` does not fit on the disk, and warned if `usual` does not."""

    least: float = 0
    usual: float = 0


class OwnContexts(NamedTuple):
    """What a trainer's student reads of a source's training documents that is no fragment of a row."""

    key: str
    blocks: Callable[[], Iterable[Fragments]]


def least_kept_share(source: SourceRecord) -> float:
    """Give how little of a source rows may keep. They split a long text, but cut or drop a long conversation."""
    return 1 if overlong_of(source) == "split" else 0.05


@dataclass(frozen=True)
class ExportFormat(ABC, Generic[Options]):
    """A format with a blend's options for it. It needs a `suffix` and the three abstract methods."""

    name: str
    options: Options
    top_k: int = 0
    """Of the teacher's predictions in its files. 0 means that they have none."""

    suffix: ClassVar[str]
    """How the names of its files of ids end."""
    columns: ClassVar[tuple[Column, ...]] = ()
    """The columns that its files hold beside the ids. The writer is given no others."""
    marks_documents: ClassVar[bool] = False
    """Whether `read` yields whole documents, and not arbitrary stretches of tokens."""
    names_documents: ClassVar[bool] = False
    """Whether its files hold the documents' ids."""
    carries_teacher: ClassVar[bool] = False
    """Whether its files hold the predictions, if the blend has a teacher. Its rows are then of `trainer.seq_length`."""
    holds_tokens: ClassVar[bool] = True
    """If not, `read` gives none, and its files are checked by their checksums alone."""
    validation_by_source: ClassVar[bool] = False
    """Whether each source's validation documents get shards of their own, and are not mixed."""
    follows_trainer: ClassVar[bool] = False
    """Whether its shards are the `listed_shards`, in a trainer's own order. Then it holds no validation."""
    changes_lengths: ClassVar[bool] = False
    """Whether `added_tokens` can be other than 0."""
    spare_tokens: ClassVar[int] = 0
    """How many tokens of the `longest_document` take no position in its row."""
    protocols: ClassVar[tuple[str, ...]] = ("file",)
    """The kinds of storage that its trainer reads."""
    adds_to: ClassVar[str | None] = None
    """The output whose files its trainer reads too. It has that one's problems, and its arguments follow that one's."""
    note: ClassVar[str | None] = None
    """A caution that is shown beside the trainer's arguments."""

    def for_blend(self, spec: Spec, store: Folder, tokenizer: Tokenizer, sources: list[SourceRecord]) -> Self:
        """Add what its writer needs to know of a version. Before any work, there are no `sources`."""
        return self

    # The writer.

    @abstractmethod
    def write(self, export: Export, extent: ShardExtent, rows: Iterable[Rows]) -> Shard:
        """Write the rows of `layout` as one shard. Any worker may do so, in any order of shards."""

    def summaries(self, folder: Folder, shards: list[Shard]) -> dict[str, bytes]:
        """Give the small files that describe all the shards, by name. They are written last."""
        return {}

    def layout(self, export: Export, extent: ShardExtent, batches: Iterable[Batch]) -> Iterable[Rows]:
        """Arrange a shard's documents in rows, with the ids as they are stored. `trace` calls this too."""
        return map(row_each, batches)

    def shard_rule(self, split: str) -> ShardRule:
        """Say where the shards of a split, "train" or "valid", end."""
        return ShardRule(10**8, splits_documents=False)

    def listed_shards(self, export: Export) -> Iterator[Table]:
        """Yield each shard's documents, as rows of `shuffle.FRAGMENT`, if it `follows_trainer`."""
        raise NotImplementedError

    def own_contexts(self, source: str) -> OwnContexts | None:
        """Ask the teacher for more of a source. They become that source's `predictions`, under the format's name."""
        return None

    def longest_document(self) -> int | None:
        """Give the most tokens of a document that a row holds. The export step lays documents into such rows."""
        return None

    def added_tokens(self, export: Export, batch: Batch) -> Integers:
        """Give -1, 0 or 1 for each document, by which `layout` changes its length."""
        return np.zeros(len(batch), np.int64)

    def check_options(self, vocabulary: Vocabulary) -> None:
        """Raise if the options contradict each other, or cannot hold this vocabulary."""
        self.longest_document()

    def key_parts(self, vocabulary: Vocabulary, sources: dict[str, list[str]]) -> object:
        """Give what else its bytes depend on, beyond `store.exports.export_key`. `sources` has each split's names."""
        return None

    def size(self, vocabulary: Vocabulary, source: SourceRecord) -> Size:
        """Give what a source's training documents add to the files. It has some."""
        return Size(0, source.supplied_tokens * 4)

    @classmethod
    def file_pattern(cls) -> str:
        """Give a regular expression for the names of all that `write` makes. `gc` deletes nothing else."""
        return "[^/]+" + re.escape(cls.suffix)

    # The reader, for `verify`, `inspect` and `trace`.

    @staticmethod
    @abstractmethod
    def read(path: str, file: IO[bytes], size_bytes: int) -> tuple[int, Iterator[Document]]:
        """Give a file's token count and its tokens. `path` is for messages."""

    @classmethod
    def recognizes(cls, name: str, file: IO[bytes]) -> bool:
        """Tell whether a file has this format. It is opened at its start."""
        return name.endswith(cls.suffix)

    @staticmethod
    def with_masks(folder: Folder, name: str, stretches: Iterator[Document]) -> Iterator[Document]:
        """Add the masks to what `read` gave of a file in a folder, if the format keeps them in another file."""
        return stretches

    def closing_tokens(self) -> int:
        """Count the tokens at the end of each file that belong to no document."""
        return 0

    # The trainer's advice.

    @abstractmethod
    def trainer_arguments(self, export: PublishedExport) -> str:
        """Give the text to paste into the trainer."""

    def other_arguments(self, export: PublishedExport) -> dict[str, str]:
        """Give the same for other trainers that read these files, by their names."""
        return {}

    def problems(self, trainer: Trainer, shards: list[Shard]) -> Iterable[Problem]:
        """Say what would stop or surprise the trainers of these files, and what to change."""
        return ()

    # What follows from the above.

    @classmethod
    def carries_masks(cls) -> bool:
        return LOSS_MASK in cls.columns

    def row_rule(self, overlong: Overlong) -> RowRule | None:
        longest = self.longest_document()
        if longest is None:
            return None
        length = max(longest - self.spare_tokens, 2)
        return RowRule(length, overlong, longest - length)


def format_class(name: str) -> type[ExportFormat[Any]]:
    found: type[ExportFormat[Any]] = importlib.import_module(f"tokenblend.export.formats.{name}").FORMAT
    return found


def all_formats() -> dict[str, type[ExportFormat[Any]]]:
    return {name: format_class(name) for name in Outputs.export_names()}


def export_format(blend: Blend, name: str) -> ExportFormat[Any]:
    """Give a format with the blend's options for it, or with the defaults if the blend gets it unasked."""
    options = getattr(blend.outputs, name) or Outputs.options_class(name)()
    format = format_class(name)
    top_k = blend.teacher.top_k if blend.teacher and format.carries_teacher else 0
    return format(name, options.for_trainer(blend.trainer), top_k)


def is_shard_name(name: str) -> bool:
    """Tell whether some format could have a file of ids by this name, in a folder of an export."""
    return any(
        name.endswith(format.suffix) and ("/" not in name or re.fullmatch(format.file_pattern(), name))
        for format in all_formats().values()
    )


def format_of(file_name: str, file: IO[bytes]) -> str | None:
    """Name the format that a file has, and leave the file at its start."""
    for name in reversed(Outputs.export_names()):  # those without a header first: their ids may look like one
        is_recognized = format_class(name).recognizes(file_name, file)
        file.seek(0)
        if is_recognized:
            return name
    return None
