"""Writes and reads files of token ids that have no header, as nanotron and OLMo-core take them.

Nothing in such a file tells the ids' type, so its name does: `train-00000.uint16.npy`. A file holds whole documents.
"""

import contextlib
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import IO

import numpy as np

from tokenblend.arrays import Integers
from tokenblend.errors import DataError
from tokenblend.export.batches import Batch, Export, Rows, Vocabulary, regroup, row_each
from tokenblend.export.formats.advice import Obstacle, Problem
from tokenblend.export.formats.format import ExportFormat, Size
from tokenblend.export.sharding import ShardExtent, ShardRule
from tokenblend.fs.checksums import sum_of_stream
from tokenblend.spec.outputs import NanotronOutput, OlmoCoreOutput
from tokenblend.store.exports import Shard
from tokenblend.store.manifest import SourceRecord
from tokenblend.store.prefixes import Document

_DTYPES = {"uint16": "<u2", "uint32": "<u4"}

_BATCH_TOKENS = 1 << 18

_READ_BYTES = 4 << 20

_NOTABLE_LOSS = 0.01


SideFile = Callable[[Batch, Integers], bytes]
"""Gives what a file beside the ids gains from a batch of documents, and from where each ends among the ids."""


class BareIds(ExportFormat[NanotronOutput | OlmoCoreOutput]):
    def shard_rule(self, split: str) -> ShardRule:
        return ShardRule(self.options.shard_tokens, splits_documents=False)

    def layout(self, export: Export, extent: ShardExtent, batches: Iterable[Batch]) -> Iterator[Rows]:
        return map(row_each, regroup(batches, _BATCH_TOKENS))

    def size(self, vocabulary: Vocabulary, source: SourceRecord) -> Size:
        size_bytes = source.supplied_tokens * np.dtype(dtype_name(vocabulary.size)).itemsize
        return Size(size_bytes, size_bytes)

    @classmethod
    def recognizes(cls, name: str, file: IO[bytes]) -> bool:
        return name.endswith(cls.suffix) and dtype_in(name) is not None

    @staticmethod
    def read(path: str, file: IO[bytes], size_bytes: int) -> tuple[int, Iterator[Document]]:
        """Give the token count, and the tokens in stretches."""
        dtype = dtype_in(path)
        if dtype is None or size_bytes % dtype.itemsize:
            raise DataError(
                f"{path} does not hold a whole number of ids of the type in its name. It is cut off or renamed."
            )
        stretches = (Document(np.frombuffer(data, dtype)) for data in iter(lambda: file.read(_READ_BYTES), b""))
        return size_bytes // dtype.itemsize, stretches


def dtype_name(vocabulary_size: int) -> str:
    return "uint16" if vocabulary_size <= 2**16 else "uint32"


def dtype_in(name: str) -> np.dtype | None:
    """Give the type that a file's name states."""
    match = re.search(r"\.(uint16|uint32)\.\w+$", name)
    return np.dtype(_DTYPES[match[1]]) if match else None


def dtype_of(shard: Shard) -> np.dtype:
    dtype = dtype_in(shard.name)
    assert dtype is not None
    return dtype


def write_shard(export: Export, name: str, rows: Iterable[Rows], side_files: Mapping[str, SideFile]) -> Shard:
    """Write a file of ids and the files beside it."""
    dtype, tokens = dtype_in(name), 0
    with contextlib.ExitStack() as stack:
        files = {own_name: stack.enter_context(export.folder.writing(own_name)) for own_name in (name, *side_files)}
        for batch, _ in rows:
            files[name].write(batch.ids.astype(dtype, copy=False).data)
            for side_name, content in side_files.items():
                files[side_name].write(content(batch, tokens + batch.bounds[1:]))
            tokens += len(batch.ids)
        sums = {own_name: sum_of_stream(file) for own_name, file in files.items()}
    return Shard(name, export.split, tokens, sums.pop(name), sums)


def whole_samples(shards: list[Shard], sample_tokens: int) -> int:
    """Count the training samples of a loader that cuts each file on its own, and skips the rest at its end."""
    return sum(shard.tokens // sample_tokens for shard in shards if shard.split == "train")


def unread_ends(trainer: str, shards: list[Shard], sample_tokens: int) -> Iterator[Problem]:
    """Warn if such a loader skips much of the data."""
    tokens = sum(shard.tokens for shard in shards if shard.split == "train")
    samples = whole_samples(shards, sample_tokens)
    unread = tokens - samples * sample_tokens
    if not samples:
        yield Obstacle(
            f"{trainer} finds no sample: each file has fewer than {sample_tokens:,} tokens. Raise the budget or "
            "`shard_tokens`."
        )
    elif unread > _NOTABLE_LOSS * tokens:
        yield (
            f"{trainer} skips the end of each file that does not fill a sample: {unread:,} of {tokens:,} training "
            "tokens. Raise the budget or `shard_tokens`."
        )
