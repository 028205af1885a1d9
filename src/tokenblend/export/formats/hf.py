"""Writes and reads Parquet for Hugging Face's trainers: a row per document, or per pack of documents.

input_ids       list<int32>
labels          list<int32>  the id where the token is trained on, else -100; the model shifts them
attention_mask  list<int8>   all ones; axolotl takes a dataset for tokenized only if it has this column
source          string; for a pack, a list with each document's
seq_lengths     list<int32>  packs only: each document's length
"""

import glob
import json
from collections.abc import Iterable, Iterator
from typing import IO

import numpy as np
import pyarrow as pa

from tokenblend.export.batches import Batch, Export, Rows, regroup, row_each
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
from tokenblend.export.rows import UNLIMITED
from tokenblend.export.sharding import ShardPlace, ShardRule
from tokenblend.spec.outputs import HfOutput, Trainer
from tokenblend.store.exports import Shard
from tokenblend.store.prefixes import Document

_IGNORED_LABEL = -100

_TOKENS = {"input_ids": pa.list_(pa.int32()), "labels": pa.list_(pa.int32()), "attention_mask": pa.list_(pa.int8())}

_SCHEMA = pa.schema(_TOKENS | {"source": pa.string()})

_PACKED_SCHEMA = pa.schema(_TOKENS | {"source": pa.list_(pa.string()), "seq_lengths": pa.list_(pa.int32())})

_SPLITS = {"train": "train", "valid": "validation"}
"""`load_dataset` finds the splits by these words in the files' names."""


def shard_rule(options: HfOutput, split: str) -> ShardRule:
    return window_shard_rule((options.seq_length or 0) if options.pack else 0)


def layout(export: Export, options: HfOutput, place: ShardPlace, batches: Iterable[Batch]) -> Iterator[Rows]:
    if options.pack:
        return packed_windows(export, place, batches, options.seq_length or 0)
    return map(row_each, regroup(batches, window_shard_rule().tokens))


def _table(export: Export, rows: Rows, packed: bool) -> pa.Table:
    batch = rows.batch
    ids = batch.ids.astype(np.int32, copy=False)
    labels = ids if batch.mask is None else np.where(batch.mask, ids, np.int32(_IGNORED_LABEL))
    columns = [token_column(rows, values) for values in (ids, labels, np.ones(len(ids), np.int8))]
    sources = pa.array([source.name for source in export.sources]).take(batch.sources)
    if not packed:
        return pa.table([*columns, sources], schema=_SCHEMA)
    per_document = (document_column(rows, values) for values in (sources, batch.lengths.astype(np.int32)))
    return pa.table([*columns, *per_document], schema=_PACKED_SCHEMA)


def write(export: Export, options: HfOutput, place: ShardPlace, rows: Iterable[Rows]) -> Shard:
    name = f"{_SPLITS[export.split]}-{place.number:05d}.parquet"
    tables = (_table(export, one, options.pack) for one in rows)
    return write_tables(export, name, tables, _PACKED_SCHEMA if options.pack else _SCHEMA)


def read(path: str, file: IO[bytes], size_bytes: int) -> tuple[int, Iterator[Document]]:
    """Give the token count and each document, with its labels as a mask."""
    tokens, rows = read_rows(path, file, ["input_ids", "labels", "seq_lengths"])

    def documents() -> Iterator[Document]:
        for ids, labels, *lengths in rows:
            cuts = np.cumsum(lengths, dtype=np.int64)[:-1]
            yield from map(Document, np.split(ids, cuts), np.split((labels != _IGNORED_LABEL).view(np.uint8), cuts))

    return tokens, documents()


def trainer_arguments(options: HfOutput, export: PublishedExport) -> str:
    """Give the lines for TRL, Trainer and axolotl, with an empty line between the three."""
    version, shards, has_validation = export.version, export.record.shards, bool(export.shards("valid"))
    loading = [
        f"data = datasets.load_dataset({_dataset_arguments(version + '/hf', shards)})",
        f"tokenizer = transformers.AutoTokenizer.from_pretrained({version + '/tokenizer'!r})",
    ]
    splits = 'train_dataset=data["train"]' + ', eval_dataset=data["validation"]' * has_validation
    blocks = (
        _for_trl(options, loading, splits),
        _for_trainer(options, loading, splits),
        _for_axolotl(options, version, has_validation),
    )
    return "\n\n".join("\n".join(lines) for lines in blocks)


def _dataset_arguments(folder: str, shards: list[Shard]) -> str:
    """Name the data for `load_dataset`, which takes a folder's path for a glob."""
    if (escaped := glob.escape(folder)) == folder:
        return repr(folder)
    files = {_SPLITS[shard.split]: f"{escaped}/{_SPLITS[shard.split]}-*.parquet" for shard in shards}
    return f'"parquet", data_files={files!r}'


def _for_trl(options: HfOutput, loading: list[str], splits: str) -> list[str]:
    packs = ["# Leave packing off, which would discard seq_lengths. TRL before 1.20 may need padding_free=True."]
    return [
        "# TRL. Keep max_length=None: the default cuts rows at 1,024 tokens. The labels hold the mask already,",
        "# so leave assistant_only_loss off.",
        *(packs if options.pack else []),
        "import datasets, transformers, trl",
        *loading,
        'args = trl.SFTConfig("checkpoints", max_length=None)',
        f"trainer = trl.SFTTrainer(model, args, processing_class=tokenizer, {splits})",
    ]


def _for_trainer(options: HfOutput, loading: list[str], splits: str) -> list[str]:
    if options.pack:
        why = "Its own collators ignore seq_lengths, and would let a pack's documents attend to each other."
        imports, arguments = ", trl.trainer.sft_trainer", ", remove_unused_columns=False"
        collator = "trl.trainer.sft_trainer.DataCollatorForLanguageModeling(tokenizer.pad_token_id)"
    else:
        why = "Do not use DataCollatorForLanguageModeling: it replaces the labels, and trains on every prompt."
        imports, arguments, collator = "", "", "transformers.DataCollatorForSeq2Seq(tokenizer)"
    return [
        f"# Trainer. {why}",
        f"import datasets, transformers{imports}",
        *loading,
        "tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token",
        f"collator = {collator}",
        f'args = transformers.TrainingArguments("checkpoints"{arguments})',
        f"trainer = transformers.Trainer(model, args, data_collator=collator, {splits})",
    ]


def _for_axolotl(options: HfOutput, version: str, has_validation: bool) -> list[str]:
    if options.pack:
        return ["# axolotl ignores seq_lengths. Export without `pack` for it, and set its `sample_packing: true`."]
    path, tokenizer = (json.dumps(f"{version}/{name}", ensure_ascii=False) for name in ("hf", "tokenizer"))
    return [
        "# axolotl. Leave `type` empty. It drops every row that is longer than its `sequence_len`.",
        f"tokenizer_config: {tokenizer}",
        f"datasets: [{{path: {path}, split: train, type: null}}]",
        *([f"test_datasets: [{{path: {path}, split: validation, type: null}}]"] if has_validation else []),
        f"sequence_len: {options.seq_length}"
        if options.seq_length
        else "# Give the blend that length as `trainer.seq_length`, so that long texts are split and not lost.",
    ]


def problems(options: HfOutput, trainer: Trainer, shards: list[Shard]) -> Iterator[str]:
    if trainer.seq_length and (options.seq_length or 0) > trainer.seq_length:
        yield f"Rows of up to {options.seq_length:,} tokens in hf do not fit `trainer.seq_length`. Make them equal."


FORMAT = ExportFormat[HfOutput](
    shard_rule=shard_rule,
    layout=layout,
    write=write,
    recognizes=lambda _, file: has_columns(file, "input_ids", "labels"),
    read=read,
    trainer_arguments=trainer_arguments,
    problems=problems,
    longest_document=lambda options: options.seq_length or UNLIMITED,
    key_parts=lambda _, __, sources: sources,
    carries_masks=True,
    marks_documents=True,
)
