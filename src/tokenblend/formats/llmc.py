"""Writes and reads llm.c's token shards.

A shard is 256 little-endian int32 (magic, version, token count, spare words), then the tokens.
A delimiter comes before each document, and documents run on from one shard into the next.
"""

import glob
import itertools
import shlex
import struct
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import IO

import numpy as np

from tokenblend.errors import BlendFileError, DataError
from tokenblend.formats.documents import Document, Export, TokenArrays, cut_into_shards
from tokenblend.formats.exports import ExportFormat, PublishedExport
from tokenblend.formats.quoting import c_glob_text
from tokenblend.fs.checksums import sum_of_stream
from tokenblend.spec.outputs import LlmcOutput, Trainer
from tokenblend.store.exports import Shard

HEADER_BYTES = 1024
_MOST_TOKENS = 2**30 - 512  # the C loader seeks with an int
_GPT2_VOCABULARY_SIZE = 50_257
_MODDED_NANOGPT_VALID_TOKENS = 10_485_760


@dataclass(frozen=True)
class Variant:
    magic: int
    version: int
    dtype: str


VARIANTS = {"gpt2": Variant(20240520, 1, "<u2"), "llama3": Variant(20240801, 7, "<u4")}


def is_shard(head: bytes) -> bool:
    return any(head.startswith(struct.pack("<i", variant.magic)) for variant in VARIANTS.values())


def header(variant: Variant, tokens: int) -> bytes:
    return struct.pack("<3i", variant.magic, variant.version, tokens).ljust(HEADER_BYTES, b"\0")


def parse_header(path: str, head: bytes, size_bytes: int) -> tuple[Variant, int]:
    """Check a shard's header, and give its variant and its token count."""
    if len(head) < HEADER_BYTES or not is_shard(head):
        raise DataError(f"{path} is not an llm.c shard: it lacks a 1024-byte header with magic 20240520 or 20240801.")
    magic, version, tokens = struct.unpack_from("<3i", head)
    variant = next(variant for variant in VARIANTS.values() if variant.magic == magic)
    if version != variant.version:
        raise DataError(f"{path} has version {version}, and shards with magic {magic} have {variant.version}.")
    if size_bytes != (expected := HEADER_BYTES + tokens * np.dtype(variant.dtype).itemsize):
        raise DataError(
            f"{path} has {size_bytes:,} bytes where its header implies {expected:,}. "
            "It is cut off or damaged: download it again."
        )
    return variant, tokens


def _variant(options: LlmcOutput, vocabulary_size: int) -> Variant:
    fits = vocabulary_size <= 2**16
    if options.header == "gpt2" and not fits:
        raise BlendFileError(f"`outputs.llmc.header`: gpt2 holds 65,536 ids, not {vocabulary_size:,}. Use llama3.")
    return VARIANTS[options.header or ("gpt2" if fits else "llama3")]


def _delimited(documents: Iterable[Document], delimiter_id: int, dtype: str) -> Iterator[TokenArrays]:
    """Put the delimiter before each document, in place of its end token. A conversation keeps its own ending."""
    delimiter = (np.array([delimiter_id], dtype),)
    for ids, _, eod_id, _, _ in documents:
        body = ids[:-1] if ids[-1] == eod_id else ids
        if not len(body) or body[0] != delimiter_id:
            yield delimiter
        yield (body,)


def layout(export: Export, options: LlmcOutput, split: str, documents: Iterable[Document]) -> Iterator[list[Document]]:
    for document in documents:
        pieces = [ids for (ids,) in _delimited([document], export.vocabulary.delimiter_id, "<i4")]
        yield [document._replace(ids=np.concatenate(pieces), mask=None)]


def write(export: Export, options: LlmcOutput, split: str, documents: Iterable[Document]) -> None:
    variant = _variant(options, export.vocabulary.size)
    stretches = _delimited(documents, export.vocabulary.delimiter_id, variant.dtype)
    shards = cut_into_shards(stretches, options.shard_tokens if split == "train" else _MOST_TOKENS * 9 // 10)
    for number, batches in itertools.groupby(shards, lambda pair: pair[0]):
        name = (
            f"{options.name}_train_{number + 1:06d}.bin" if split == "train" else f"{options.name}_val_{number:06d}.bin"
        )
        with export.folder.writing(name) as file:
            file.seek(HEADER_BYTES)
            tokens = sum(file.write(ids.astype(variant.dtype, copy=False).data) for _, (ids,) in batches)
            tokens //= np.dtype(variant.dtype).itemsize
            file.seek(0)
            file.write(header(variant, tokens))
            export.shards.append(Shard(name, split, tokens, sum_of_stream(file)))


def read(path: str, file: IO[bytes], size_bytes: int) -> tuple[int, Iterator[Document]]:
    """Give the token count, and the tokens in stretches."""
    variant, tokens = parse_header(path, file.read(HEADER_BYTES), size_bytes)
    return tokens, (Document(np.frombuffer(data, variant.dtype)) for data in iter(lambda: file.read(4 << 20), b""))


def _is_32_bit(shards: list[Shard]) -> bool:
    return any(shard.file.size_bytes > HEADER_BYTES + 2 * shard.tokens for shard in shards)


def _patterns(options: LlmcOutput, export: PublishedExport, escape: Callable[[str], str]) -> list[str]:
    """Give the glob of the training shards, then that of the validation shards if there are any."""
    splits = ["train", "val"] if export.shards("valid") else ["train"]
    return [f"{escape(export.version)}/llmc/{options.name}_{split}_*.bin" for split in splits]


def _flags(names: tuple[str, str], patterns: list[str]) -> str:
    return shlex.join(itertools.chain.from_iterable(zip(names, patterns, strict=False)))


def _for_python(options: LlmcOutput, export: PublishedExport) -> str:
    return _flags(("--input_bin", "--input_val_bin"), _patterns(options, export, glob.escape))


def trainer_arguments(options: LlmcOutput, export: PublishedExport) -> str:
    """Give the C trainer's flags or, for 32-bit shards, those of train_llama3.py, which alone reads them."""
    if _is_32_bit(export.record.shards):
        return _for_python(options, export)
    return _flags(("-i", "-j"), _patterns(options, export, c_glob_text))


def other_arguments(options: LlmcOutput, export: PublishedExport) -> dict[str, str]:
    if _is_32_bit(export.record.shards):
        return {}
    return {"llmc_python": _for_python(options, export), "modded_nanogpt": _for_modded_nanogpt(options, export)}


def _for_modded_nanogpt(options: LlmcOutput, export: PublishedExport) -> str:
    """Give the lines that name the data in its source, since it takes no flags, and say what would stop it."""
    lines = ["# In train_gpt.py, replace these fields of the class Hyperparameters."]
    if export.tokenizer.vocabulary_size != _GPT2_VOCABULARY_SIZE:
        lines.append("# It is written for GPT-2's tokenizer: also change BOS_ID and the model's vocabulary size.")
    if len(export.shards("train")) < 2:
        lines.append("# It needs two or more training shards, and there is one. Lower `llmc.shard_tokens`.")
    if (tokens := sum(shard.tokens for shard in export.shards("valid"))) <= _MODDED_NANOGPT_VALID_TOKENS + 1:
        lines.append(
            f"# It needs over {_MODDED_NANOGPT_VALID_TOKENS + 1:,} validation tokens, and there are {tokens:,}. "
            "Raise `validation`."
        )
    fields = zip(("train_files", "val_files"), _patterns(options, export, glob.escape), strict=False)
    return "\n".join(lines + [f"{name}: str = {pattern!r}" for name, pattern in fields])


def problems(options: LlmcOutput, trainer: Trainer, shards: list[Shard]) -> Iterator[str]:
    needed = trainer.world_size * trainer.batch_size * (trainer.seq_length or 1024) + 1
    for split, fix in (("train", "`target_tokens` or `shard_tokens`"), ("valid", "`validation`")):
        if small := next((shard for shard in shards if shard.split == split and shard.tokens < needed), None):
            yield (
                f"llm.c refuses {small.name}: it has {small.tokens:,} tokens, and every shard needs {needed:,} "
                f"(processes x batch x sequence length + 1). Raise {fix}."
            )
    if _is_32_bit(shards):
        yield (
            "llm.c's C loader refuses 32-bit shards; train_llama3.py reads them, and the printed arguments are "
            "for it. For the C trainer, use a vocabulary of up to 65,536."
        )


FORMAT = ExportFormat[LlmcOutput](
    write=write,
    layout=layout,
    recognizes=lambda _, file: is_shard(file.read(4)),
    read=read,
    trainer_arguments=trainer_arguments,
    other_arguments=other_arguments,
    problems=problems,
    carries_masks=False,
    marks_documents=False,
    needs_validation=True,
)
