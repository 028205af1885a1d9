"""Writes and reads llm.c's token shards.

A shard is 256 little-endian int32 (magic, version, token count, spare words), then the tokens.
A delimiter comes before each document, and documents run on from one shard into the next.
"""

import glob
import itertools
import shlex
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import IO

import numpy as np
from numpy.typing import NDArray

from tokenblend.arrays import Integers, bounds_of
from tokenblend.errors import BlendFileError
from tokenblend.export.batches import Batch, Export, Rows, Vocabulary, row_each
from tokenblend.export.formats.advice import Obstacle, Problem, c_glob_text, first_smaller
from tokenblend.export.formats.format import ExportFormat, PublishedExport, Size
from tokenblend.export.formats.modded_nanogpt import SpacingCounter, modded_nanogpt_lines
from tokenblend.export.sharding import ShardExtent, ShardRule, own_tokens
from tokenblend.fs.checksums import sum_of_stream
from tokenblend.sources.readers.llmc_header import HEADER_BYTES, VARIANTS, Variant, header, is_shard, parse_header
from tokenblend.spec.outputs import LlmcOutput, Trainer
from tokenblend.store.exports import Shard
from tokenblend.store.manifest import SourceRecord
from tokenblend.store.prefixes import Document

_MOST_TOKENS = 2**30 - 512  # the C loader seeks with an int


class Llmc(ExportFormat[LlmcOutput]):
    suffix = ".bin"
    changes_lengths = True

    def check_options(self, vocabulary: Vocabulary) -> None:
        _variant(self.options, vocabulary)

    def shard_rule(self, split: str) -> ShardRule:
        tokens = self.options.shard_tokens if split == "train" else _MOST_TOKENS * 9 // 10
        return ShardRule(tokens, splits_documents=True)

    def added_tokens(self, export: Export, batch: Batch) -> Integers:
        gains, loses = _delimiter_changes(export, batch)
        return gains.astype(np.int64) - loses

    def layout(self, export: Export, extent: ShardExtent, batches: Iterable[Batch]) -> Iterator[Rows]:
        """Put the delimiter before each document, in place of its end token."""
        for batch in batches:
            gains, loses = _delimiter_changes(export, batch)
            if gains.all() and loses.all():  # the usual case, and several times faster
                ids = np.roll(batch.ids, 1)
                ids[batch.bounds[:-1]] = export.vocabulary.delimiter_id
            else:
                starts = bounds_of(batch.lengths - loses)[:-1]
                bodies = np.delete(batch.ids, batch.bounds[1:][loses] - 1)
                ids = np.insert(bodies, starts[gains], export.vocabulary.delimiter_id)
            yield row_each(replace(batch, ids=ids, lengths=batch.lengths + gains - loses))

    def write(self, export: Export, extent: ShardExtent, rows: Iterable[Rows]) -> Shard:
        variant = _variant(self.options, export.vocabulary)
        ending = f"train_{extent.number + 1:06d}" if export.split == "train" else f"val_{extent.number:06d}"
        name = f"{self.options.name}_{ending}.bin"
        counter = SpacingCounter(export.vocabulary.delimiter_id)
        with export.folder.writing(name) as file:
            file.write(header(variant, extent.tokens))
            for (batch, _), own in own_tokens(extent, rows):
                file.write(batch.ids[own].astype(variant.dtype, copy=False).data)
                counter.add(batch.ids[own])
            return Shard(name, export.split, extent.tokens, sum_of_stream(file), spacing=counter.spacing)

    def size(self, vocabulary: Vocabulary, source: SourceRecord) -> Size:
        is_wide = self.options.header == "llama3" or vocabulary.size > 2**16
        usual = source.supplied_tokens * (4 if is_wide else 2)
        return Size(0.9 * usual, usual)  # a document that starts with the delimiter loses its end token

    @classmethod
    def recognizes(cls, name: str, file: IO[bytes]) -> bool:
        return is_shard(file.read(4))

    @staticmethod
    def read(path: str, file: IO[bytes], size_bytes: int) -> tuple[int, Iterator[Document]]:
        """Give the token count, and the tokens in stretches."""
        variant, tokens = parse_header(path, file.read(HEADER_BYTES), size_bytes)
        contents = iter(lambda: file.read(4 << 20), b"")
        return tokens, (Document(np.frombuffer(data, variant.dtype)) for data in contents)

    def trainer_arguments(self, export: PublishedExport) -> str:
        """Give the C trainer's flags or, for 32-bit shards, those of train_llama3.py, which alone reads them."""
        if _is_32_bit(export.record.shards):
            return _for_python(self.options, export)
        return _flags(("-i", "-j"), _patterns(self.options, export, c_glob_text))

    def other_arguments(self, export: PublishedExport) -> dict[str, str]:
        if _is_32_bit(export.record.shards):
            return {}
        return {
            "llmc_python": _for_python(self.options, export),
            "modded_nanogpt": modded_nanogpt_lines(export, _patterns(self.options, export, glob.escape)),
        }

    def problems(self, trainer: Trainer, shards: list[Shard]) -> Iterator[Problem]:
        needed = trainer.world_size * trainer.batch_size * (trainer.seq_length or 1024) + 1
        for split, fix in (("train", "the budget or `shard_tokens`"), ("valid", "`validation`")):
            small = first_smaller(shards, split, needed)
            if small:
                reason = (
                    f"llm.c refuses {small.name}: it has {small.tokens:,} tokens, and every shard needs {needed:,} "
                    f"(processes x batch x sequence length + 1). Raise {fix}."
                )
                yield Obstacle(reason) if trainer.seq_length else f"With sequences of 1,024 tokens, {reason}"
        if not _is_32_bit(shards) and not any(shard.split == "valid" for shard in shards):
            reason = "llm.c's C trainer needs a validation file, and there is none. Add `validation`."
            yield Obstacle(reason, (self.name,))
        if _is_32_bit(shards) and not self.options.header:
            yield (
                "llm.c's C loader refuses 32-bit shards; train_llama3.py reads them, and the printed arguments are "
                "for it. For the C trainer, use a vocabulary of up to 65,536."
            )


def _variant(options: LlmcOutput, vocabulary: Vocabulary) -> Variant:
    fits = vocabulary.size <= 2**16
    if options.header == "gpt2" and not fits:
        raise BlendFileError(f"`outputs.llmc.header`: gpt2 holds 65,536 ids, not {vocabulary.size:,}. Use llama3.")
    return VARIANTS[options.header or ("gpt2" if fits else "llama3")]


def _delimiter_changes(export: Export, batch: Batch) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Tell which documents gain the delimiter, and which lose their end token. A conversation keeps its own ending."""
    eod_ids = np.array([-1 if source.eod_id is None else source.eod_id for source in export.sources])
    loses = batch.ids[batch.bounds[1:] - 1] == eod_ids[batch.sources]
    lacks_delimiter = batch.ids[batch.bounds[:-1]] != export.vocabulary.delimiter_id
    becomes_empty = loses & (batch.lengths == 1)
    return lacks_delimiter | becomes_empty, loses


def _is_32_bit(shards: list[Shard]) -> bool:
    return any(shard.file.size_bytes > HEADER_BYTES + 2 * shard.tokens for shard in shards)


def _patterns(options: LlmcOutput, export: PublishedExport, escape: Callable[[str], str]) -> list[str]:
    """Give the glob of the training shards, then that of the validation shards if there are any."""
    splits = ["train", "val"] if export.shards("valid") else ["train"]
    return [f"{escape(export.version)}/llmc/{options.name}_{split}_*.bin" for split in splits]


def _flags(names: tuple[str, str], patterns: list[str]) -> str:
    return shlex.join(itertools.chain.from_iterable(zip(names, patterns, strict=False)))


def _for_python(options: LlmcOutput, export: PublishedExport) -> str:
    """By default, both scripts train on their first batch again and again."""
    files = _flags(("--input_bin", "--input_val_bin"), _patterns(options, export, glob.escape))
    return f"{files} --overfit_single_batch 0"


FORMAT = Llmc
