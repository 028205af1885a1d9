"""Writes and reads llmq's BIN.TOK files, version 2.

BIN.TOK\\n, then int32: version, bytes per token, token count, vocabulary size, has masks; zeros up to byte 1024
the int32 tokens; then, if masked, a bit per token, lowest first. Bit i covers the *target* of input i: token i + 1.
"""

import shlex
import struct
from collections.abc import Iterable, Iterator
from typing import IO

import numpy as np

from tokenblend.errors import DataError
from tokenblend.export.batches import Batch, Export, Rows, row_each
from tokenblend.export.formats.advice import Obstacle, Problem, c_glob_text
from tokenblend.export.formats.format import ExportFormat, PublishedExport
from tokenblend.export.sharding import ShardPlace, ShardRule, own_tokens
from tokenblend.fs.checksums import sum_of_stream
from tokenblend.spec.outputs import LlmqOutput, Trainer
from tokenblend.store.exports import Shard
from tokenblend.store.prefixes import Document

MAGIC = b"BIN.TOK\n"

_HEADER = struct.Struct("<8s5i")

_HEADER_BYTES = 1024

_MOST_TOKENS = 2**31 - 2**25

_READ_TOKENS = 1 << 20


def shard_rule(options: LlmqOutput, split: str) -> ShardRule:
    row, tokens = options.pad_to, options.shard_tokens if split == "train" else _MOST_TOKENS
    return ShardRule(max(tokens // row, 1) * row if row else tokens, splits_documents=True, row_tokens=row)


def layout(export: Export, options: LlmqOutput, place: ShardPlace, batches: Iterable[Batch]) -> Iterator[Rows]:
    for batch in batches:
        row = options.pad_to
        yield row_each(batch.padded(np.full(len(batch), row), export.vocabulary.pad_id) if row else batch)


def _closing_tokens(options: LlmqOutput) -> int:
    """The loader reaches a padded row only if one more token follows it."""
    return 1 if options.pad_to else 0


def write(export: Export, options: LlmqOutput, place: ShardPlace, rows: Iterable[Rows]) -> Shard:
    if place.number and export.split != "train":
        raise DataError("The validation set is over the 2^31 tokens that llmq's eval.bin can hold. Hold out less.")
    name = f"train-{place.number:03d}.bin" if export.split == "train" else "eval.bin"
    masked, closing = export.masked or bool(options.pad_to), _closing_tokens(options)
    tokens, packed, rest = place.tokens + closing, [], np.empty(0, np.uint8)
    with export.folder.writing(name) as file:
        file.write(_HEADER.pack(MAGIC, 2, 4, tokens, export.vocabulary.size, masked).ljust(_HEADER_BYTES, b"\0"))
        for (batch, _), own in own_tokens(place, rows):
            file.write(batch.ids[own].astype("<i4", copy=False).data)
            if masked:
                bits = np.concatenate([rest, batch.target_mask()[own]])
                whole, rest = np.split(bits, [len(bits) // 8 * 8])
                packed.append(np.packbits(whole, bitorder="little").data)
        file.write(np.full(closing, export.vocabulary.pad_id, "<i4").data)
        file.writelines([*packed, np.packbits(np.append(rest, np.zeros(closing, np.uint8)), bitorder="little").data])
        return Shard(name, export.split, tokens, sum_of_stream(file))


def read(path: str, file: IO[bytes], size_bytes: int) -> tuple[int, Iterator[Document]]:
    """Give the token count and the tokens in stretches, with the mask moved back onto the tokens that are trained."""
    head = file.read(_HEADER_BYTES)
    if len(head) < _HEADER_BYTES or not head.startswith(MAGIC):
        raise DataError(f"{path} is not an llmq file: it lacks a 1024-byte header that starts with BIN.TOK.")
    _, version, token_bytes, tokens, _, has_masks = _HEADER.unpack_from(head)
    masked = version == 2 and has_masks == 1
    if version not in (1, 2) or token_bytes != 4 or tokens < 0:
        raise DataError(
            f"{path} has version {version}, {token_bytes} bytes per token and {tokens} tokens: it is damaged."
        )
    if size_bytes != (expected := _HEADER_BYTES + 4 * tokens + masked * -(-tokens // 8)):
        raise DataError(
            f"{path} has {size_bytes:,} bytes where its header implies {expected:,}. It is cut off or damaged."
        )

    def stretches() -> Iterator[Document]:
        carried = np.zeros(1, np.uint8)
        for start in range(0, tokens, _READ_TOKENS):
            count, mask = min(_READ_TOKENS, tokens - start), None
            if masked:
                file.seek(_HEADER_BYTES + 4 * tokens + start // 8)
                bits = np.unpackbits(np.frombuffer(file.read(-(-count // 8)), np.uint8), count=count, bitorder="little")
                mask, carried = np.concatenate([carried, bits[:-1]]), bits[-1:]
            file.seek(_HEADER_BYTES + 4 * start)
            yield Document(np.frombuffer(file.read(4 * count), "<i4"), mask)

    return tokens, stretches()


def trainer_arguments(options: LlmqOutput, export: PublishedExport) -> str:
    folder = c_glob_text(f"{export.version}/llmq")
    valid = [f"--eval-file={folder}/eval.bin"] if export.shards("valid") else []
    length = [f"--seq-len={options.pad_to}"] if options.pad_to else []
    return shlex.join([f"--train-file={folder}/train-*.bin", *valid, *length])


def problems(options: LlmqOutput, trainer: Trainer, shards: list[Shard]) -> Iterator[Problem]:
    length = trainer.seq_length or options.pad_to or 1024
    if options.pad_to and options.pad_to != length:
        yield Obstacle(
            f"llmq would cut rows of {options.pad_to:,} tokens every {length:,}. Make `pad_to` equal "
            "`trainer.seq_length`."
        )
    for split, sequences, fix in (
        ("train", trainer.world_size + 1, "`target_tokens` or `shard_tokens`"),
        ("valid", trainer.world_size * trainer.batch_size + 1, "`validation`"),
    ):
        needed = sequences * length + 1
        if small := next((shard for shard in shards if shard.split == split and shard.tokens < needed), None):
            reason = f"llmq cannot load {small.name}: it has {small.tokens:,} tokens and needs {needed:,}. Raise {fix}."
            is_known = trainer.seq_length or options.pad_to
            yield Obstacle(reason) if is_known else f"With sequences of 1,024 tokens, {reason}"
    if not any(shard.split == "valid" for shard in shards):
        yield Obstacle("llmq needs a validation file, and there is none. Add `validation`.", ("llmq",))


FORMAT = ExportFormat[LlmqOutput](
    shard_rule=shard_rule,
    layout=layout,
    write=write,
    recognizes=lambda _, file: file.read(len(MAGIC)) == MAGIC,
    read=read,
    trainer_arguments=trainer_arguments,
    problems=problems,
    longest_document=lambda options: options.pad_to,
    closing_tokens=_closing_tokens,
    carries_masks=True,
    marks_documents=False,
)
