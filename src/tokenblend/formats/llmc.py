"""Writes and reads llm.c's token shards.

A shard is 256 little-endian int32 (magic, version, token count, spare words), then the tokens.
A delimiter comes before each document, and documents run on from one shard into the next.
"""

import itertools
import shlex
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import IO

import numpy as np

from tokenblend.errors import BlendFileError, DataError
from tokenblend.formats.documents import Document, Export, TokenArrays, cut_into_shards
from tokenblend.formats.exports import ExportFormat
from tokenblend.fs.checksums import sum_of_stream
from tokenblend.spec.outputs import LlmcOutput, Trainer
from tokenblend.store.exports import Shard

HEADER_BYTES = 1024
_MOST_TOKENS = 2**30 - 512  # the C loader seeks with an int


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


def trainer_arguments(options: LlmcOutput, version: str, shards: list[Shard]) -> str:
    folder = f"{version}/llmc"
    valid = ["-j", f"{folder}/{options.name}_val_*.bin"] if any(shard.split == "valid" for shard in shards) else []
    return shlex.join(["-i", f"{folder}/{options.name}_train_*.bin", *valid])


def problems(options: LlmcOutput, trainer: Trainer, shards: list[Shard]) -> Iterator[str]:
    needed = trainer.world_size * trainer.batch_size * (trainer.seq_length or 1024) + 1
    for split, fix in (("train", "`target_tokens` or `shard_tokens`"), ("valid", "`validation`")):
        if small := next((shard for shard in shards if shard.split == split and shard.tokens < needed), None):
            yield (
                f"llm.c refuses {small.name}: it has {small.tokens:,} tokens, and every shard needs {needed:,} "
                f"(processes x batch x sequence length + 1). Raise {fix}."
            )
    if any(shard.file.size_bytes > HEADER_BYTES + 2 * shard.tokens for shard in shards):
        yield (
            "llm.c's C loader refuses 32-bit shards; train_llama3.py reads them. For the C trainer, use a "
            "vocabulary of up to 65,536."
        )


FORMAT = ExportFormat[LlmcOutput](
    write=write,
    layout=layout,
    recognizes=lambda file: is_shard(file.read(4)),
    read=read,
    trainer_arguments=trainer_arguments,
    problems=problems,
    carries_masks=False,
    marks_documents=False,
    needs_validation=True,
)
