"""Writes and reads Megatron-Bridge's packed fine-tuning format: a Parquet row per pack.

    input_ids     list<int32>  examples end to end
    loss_mask     list<int8>   entry i decides the loss on predicting token i + 1
    seq_start_id  list<int32>  where each example starts

The collator drops each example's last position, so a pack holds examples whose lengths less one fit the sequence.
"""

import glob
import shlex
from collections.abc import Iterable, Iterator
from typing import IO

import numpy as np
import pyarrow as pa

from tokenblend.errors import BlendFileError
from tokenblend.export.batches import Batch, Export, Rows
from tokenblend.export.formats.advice import Obstacle, Problem, hydra_value
from tokenblend.export.formats.format import ExportFormat, PublishedExport
from tokenblend.export.formats.parquet_rows import (
    document_column,
    has_columns,
    packed_windows,
    read_rows,
    token_column,
    window_shard_rule,
    write_tables,
)
from tokenblend.export.sharding import ShardPlace
from tokenblend.spec.outputs import PackedParquetOutput, Trainer
from tokenblend.store.exports import Shard
from tokenblend.store.prefixes import Document

_SCHEMA = pa.schema(
    {"input_ids": pa.list_(pa.int32()), "loss_mask": pa.list_(pa.int8()), "seq_start_id": pa.list_(pa.int32())}
)


def longest_document(options: PackedParquetOutput) -> int:
    seq_length, multiple = options.seq_length or 0, options.pad_seq_to_mult
    if multiple > seq_length:
        raise BlendFileError(
            f"`outputs.packed_parquet.pad_seq_to_mult` is {multiple:,}, more than a pack of {seq_length:,}. Lower it."
        )
    return seq_length // multiple * multiple + 1


def layout(export: Export, options: PackedParquetOutput, place: ShardPlace, batches: Iterable[Batch]) -> Iterator[Rows]:
    """Pad each example until its length less one is a multiple. Bridge knows padding by the EOS id."""
    multiple, eos_id = options.pad_seq_to_mult, export.vocabulary.eos_id
    for batch, bounds in packed_windows(export, place, batches, options.seq_length or 0, unused=1, multiple=multiple):
        missing = -(batch.lengths - 1) % multiple
        yield Rows(batch.padded(batch.lengths + missing, eos_id) if missing.any() else batch, bounds)


def _table(packs: Rows) -> pa.Table:
    batch = packs.batch
    starts = batch.bounds[:-1] - np.repeat(batch.bounds[packs.bounds[:-1]], np.diff(packs.bounds))
    columns = [
        token_column(packs, batch.ids.astype(np.int32, copy=False)),
        token_column(packs, batch.target_mask().view(np.int8)),
        document_column(packs, starts.astype(np.int32)),
    ]
    return pa.table(columns, schema=_SCHEMA)


def write(export: Export, options: PackedParquetOutput, place: ShardPlace, rows: Iterable[Rows]) -> Shard:
    return write_tables(export, f"{export.split}-{place.number:03d}.idx.parquet", map(_table, rows), _SCHEMA)


def read(path: str, file: IO[bytes], size_bytes: int) -> tuple[int, Iterator[Document]]:
    """Give the token count and each example, with the mask moved back onto the tokens that are trained."""
    tokens, rows = read_rows(path, file, _SCHEMA.names)

    def examples() -> Iterator[Document]:
        for ids, mask, starts in rows:
            unshifted = np.roll(mask.astype(np.uint8), 1)
            yield from map(Document, np.split(ids, starts[1:]), np.split(unshifted, starts[1:]))

    return tokens, examples()


def trainer_arguments(options: PackedParquetOutput, export: PublishedExport) -> str:
    folder = glob.escape(f"{export.version}/packed_parquet")
    specs: dict[str, object] = {
        "packed_sequence_size": options.seq_length,
        "pad_seq_to_mult": options.pad_seq_to_mult,
        "packed_train_data_path": hydra_value(f"{folder}/train-*.idx.parquet"),
    }
    if export.shards("valid"):
        specs["packed_val_data_path"] = hydra_value(f"{folder}/valid-*.idx.parquet")
    overrides = {
        "enable_offline_packing": "true",
        "seq_length": options.seq_length,  # Bridge's launcher copies it over `packed_sequence_size`
        **{f"offline_packing_specs.{key}": value for key, value in specs.items()},
    }
    words = [f"dataset.{key}={value}" for key, value in overrides.items()]
    words.append(f"model.seq_length={options.seq_length}")
    if not export.shards("valid"):
        words.append("validation.eval_iters=0")  # or Bridge validates on the recipe's own data
    return shlex.join(words)


def problems(options: PackedParquetOutput, trainer: Trainer, shards: list[Shard]) -> Iterator[Problem]:
    if trainer.seq_length and (options.seq_length or 0) > trainer.seq_length:
        yield Obstacle(
            f"Packs of {options.seq_length:,} do not fit `trainer.seq_length`, and Megatron-Bridge does not cut "
            "them. Make them equal."
        )
    if (options.seq_length or 0) % options.pad_seq_to_mult:
        yield (
            f"Packs of {options.seq_length:,} are no multiple of `pad_seq_to_mult`, so context parallelism cannot "
            "split the padding at their end. Change one of the two."
        )
    if trainer.batch_size != 1:
        yield Obstacle("Megatron-Bridge takes packs only with a micro batch of 1. Set `trainer.batch_size: 1`.")


FORMAT = ExportFormat[PackedParquetOutput](
    shard_rule=lambda options, _: window_shard_rule(options.seq_length or 0),
    layout=layout,
    write=write,
    recognizes=lambda _, file: has_columns(file, *_SCHEMA.names),
    read=read,
    trainer_arguments=trainer_arguments,
    problems=problems,
    longest_document=longest_document,
    spare_tokens=1,
    key_parts=lambda options, vocabulary, _: vocabulary.eos_id if options.pad_seq_to_mult > 1 else None,
    carries_masks=True,
    marks_documents=True,
    note="For Megatron-Bridge only. TRL ignores its mask and trains on every prompt: use the `hf` output there.",
)
