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

from tokenblend.export.batches import Batch, Export, Rows, Vocabulary, regroup, row_each
from tokenblend.export.formats.format import ExportFormat, PublishedExport, Size
from tokenblend.export.formats.parquet_rows import (
    document_column,
    has_columns,
    packed_rows,
    parquet_shard_rule,
    parquet_size,
    read_rows,
    token_column,
    write_tables,
)
from tokenblend.export.rows import UNLIMITED
from tokenblend.export.sharding import ShardExtent, ShardRule
from tokenblend.spec.outputs import HfOutput, Trainer
from tokenblend.store.columns import LOSS_MASK
from tokenblend.store.exports import Shard
from tokenblend.store.manifest import SourceRecord
from tokenblend.store.prefixes import Document

_IGNORED_LABEL = -100

_TOKENS = {"input_ids": pa.list_(pa.int32()), "labels": pa.list_(pa.int32()), "attention_mask": pa.list_(pa.int8())}

_SCHEMA = pa.schema(_TOKENS | {"source": pa.string()})

_PACKED_SCHEMA = pa.schema(_TOKENS | {"source": pa.list_(pa.string()), "seq_lengths": pa.list_(pa.int32())})

_SPLITS = {"train": "train", "valid": "validation"}
"""`load_dataset` finds the splits by these words in the files' names."""


class Hf(ExportFormat[HfOutput]):
    suffix = ".parquet"
    columns = (LOSS_MASK,)
    marks_documents = True

    def shard_rule(self, split: str) -> ShardRule:
        return parquet_shard_rule((self.options.seq_length or 0) if self.options.pack else 0)

    def longest_document(self) -> int:
        return self.options.seq_length or UNLIMITED

    def layout(self, export: Export, extent: ShardExtent, batches: Iterable[Batch]) -> Iterator[Rows]:
        if self.options.pack:
            return packed_rows(export, extent, batches, self.options.seq_length or 0)
        return map(row_each, regroup(batches, parquet_shard_rule().tokens))

    def write(self, export: Export, extent: ShardExtent, rows: Iterable[Rows]) -> Shard:
        name = f"{_SPLITS[export.split]}-{extent.number:05d}.parquet"
        tables = (_table(export, some_rows, self.options.pack) for some_rows in rows)
        return write_tables(export, name, tables, _PACKED_SCHEMA if self.options.pack else _SCHEMA)

    def key_parts(self, vocabulary: Vocabulary, sources: dict[str, list[str]]) -> object:
        return sources

    def size(self, vocabulary: Vocabulary, source: SourceRecord) -> Size:
        return parquet_size(source)

    @classmethod
    def recognizes(cls, name: str, file: IO[bytes]) -> bool:
        return has_columns(file, "input_ids", "labels")

    @staticmethod
    def read(path: str, file: IO[bytes], size_bytes: int) -> tuple[int, Iterator[Document]]:
        """Give the token count and each document, with its labels as a mask."""
        tokens, rows = read_rows(path, file, ["input_ids", "labels", "seq_lengths"])

        def documents() -> Iterator[Document]:
            for ids, labels, *lengths in rows:
                mask = (labels != _IGNORED_LABEL).view(np.uint8)
                cuts = np.cumsum(lengths, dtype=np.int64)[:-1]
                yield from map(Document, np.split(ids, cuts), np.split(mask, cuts))

        return tokens, documents()

    def trainer_arguments(self, export: PublishedExport) -> str:
        """Give the lines for TRL, Trainer and axolotl, with an empty line between the three."""
        version, shards = export.version, export.record.shards
        has_validation = bool(export.shards("valid"))
        loading = [
            f"data = datasets.load_dataset({_dataset_arguments(version + '/hf', shards)})",
            f"tokenizer = transformers.AutoTokenizer.from_pretrained({version + '/tokenizer'!r})",
        ]
        splits = 'train_dataset=data["train"]'
        if has_validation:
            splits += ', eval_dataset=data["validation"]'
        blocks = (
            _for_trl(self.options, loading, splits),
            _for_trainer(self.options, loading, splits),
            _for_axolotl(self.options, version, has_validation),
        )
        return "\n\n".join("\n".join(lines) for lines in blocks)

    def problems(self, trainer: Trainer, shards: list[Shard]) -> Iterator[str]:
        row_tokens = self.options.seq_length or 0
        if trainer.seq_length and row_tokens > trainer.seq_length:
            yield f"Rows of up to {row_tokens:,} tokens in hf do not fit `trainer.seq_length`. Make them equal."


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


def _dataset_arguments(folder: str, shards: list[Shard]) -> str:
    """Name the data for `load_dataset`, which takes a folder's path for a glob."""
    escaped = glob.escape(folder)
    if escaped == folder:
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
    lines = [
        "# axolotl. Leave `type` empty. It drops every row that is longer than its `sequence_len`.",
        f"tokenizer_config: {tokenizer}",
        f"datasets: [{{path: {path}, split: train, type: null}}]",
    ]
    if has_validation:
        lines.append(f"test_datasets: [{{path: {path}, split: validation, type: null}}]")
    if options.seq_length:
        lines.append(f"sequence_len: {options.seq_length}")
    else:
        lines.append("# Give the blend that length as `trainer.seq_length`, so that long texts are split and not lost.")
    return lines


FORMAT = Hf
