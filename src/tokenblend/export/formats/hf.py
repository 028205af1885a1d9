"""Writes and reads Parquet for Hugging Face's trainers: a row per document, or per pack of documents.

input_ids       list<int32>
labels          list<int32>  the id where the token is trained on, else -100; the model shifts them
attention_mask  list<int8>   all ones; axolotl takes a dataset for tokenized only if it has this column
source          string; for a pack, a list with each document's
id              the same, of 16 hexadecimal digits
seq_lengths     list<int32>  packs only: each document's length
"""

import glob
import json
import re
from collections.abc import Iterable, Iterator
from typing import IO

import numpy as np
import pyarrow as pa
import yaml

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
from tokenblend.fs.checksums import sum_of_bytes
from tokenblend.spec.outputs import HfOutput, Trainer
from tokenblend.store.columns import LOSS_MASK
from tokenblend.store.document_ids import as_text
from tokenblend.store.exports import Shard
from tokenblend.store.manifest import SourceRecord
from tokenblend.store.prefixes import Document

_IGNORED_LABEL = -100

_TOKENS = {"input_ids": pa.list_(pa.int32()), "labels": pa.list_(pa.int32()), "attention_mask": pa.list_(pa.int8())}

_SCHEMA = pa.schema(_TOKENS | dict.fromkeys(["source", "id"], pa.string()))

_PACKED_SCHEMA = pa.schema(
    _TOKENS | dict.fromkeys(["source", "id"], pa.list_(pa.string())) | {"seq_lengths": pa.list_(pa.int32())}
)

_CONFIGS = ".huggingface.yaml"
"""`load_dataset` reads it as it would a README.md. It is hidden, so other readers see a folder of Parquet alone."""

_SPLITS = {"train": "train", "valid": "validation"}
"""`load_dataset` finds the splits by these words in the files' names."""


class Hf(ExportFormat[HfOutput]):
    suffix = ".parquet"
    columns = (LOSS_MASK,)
    marks_documents = True
    names_documents = True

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
        schema = _PACKED_SCHEMA if self.options.pack else _SCHEMA
        shard = write_tables(export, name, tables, schema)
        if (export.split, extent.number) == ("train", 0):
            configs = _configs(export, schema)
            export.folder.write(_CONFIGS, configs)
            shard.side_files = {_CONFIGS: sum_of_bytes(configs)}
        return shard

    def key_parts(self, vocabulary: Vocabulary, sources: dict[str, list[str]]) -> object:
        return sources

    def size(self, vocabulary: Vocabulary, source: SourceRecord) -> Size:
        return parquet_size(source)

    @classmethod
    def file_pattern(cls) -> str:
        return f"{super().file_pattern()}|{re.escape(_CONFIGS)}"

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
        loading = [
            f"data = datasets.load_dataset({_dataset_arguments(version + '/hf', shards)})",
            f"tokenizer = transformers.AutoTokenizer.from_pretrained({version + '/tokenizer'!r})",
        ]
        splits = 'train_dataset=data["train"]'
        if export.shards("valid"):
            splits += ', eval_dataset=data["validation"]'
        blocks = (
            _for_trl(self.options, loading, splits),
            _for_trainer(self.options, loading, splits),
            _for_axolotl(self.options, export),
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
    document_ids = pa.array(as_text(batch.document_ids)).cast(pa.string())
    if not packed:
        return pa.table([*columns, sources, document_ids], schema=_SCHEMA)
    per_document = (document_column(rows, values) for values in (sources, document_ids, batch.lengths.astype(np.int32)))
    return pa.table([*columns, *per_document], schema=_PACKED_SCHEMA)


def _configs(export: Export, schema: pa.Schema) -> bytes:
    """Offer the rows without their text too: axolotl's `sample_packing` makes a tensor of every column."""
    # `datasets` keys its cache of a folder with configs by them alone, and would serve another export's rows.
    described = {"description": export.folder.url.rpartition("/")[2]}
    numeric = [name for name in schema.names if name not in ("source", "id")]
    configs = [{"config_name": "default", **described}, {"config_name": "tokens", "columns": numeric, **described}]
    return yaml.safe_dump({"configs": configs}, sort_keys=False).encode()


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


def _for_axolotl(options: HfOutput, export: PublishedExport) -> list[str]:
    if options.pack:
        return ["# axolotl ignores seq_lengths. Export without `pack` for it, and set its `sample_packing: true`."]
    path, tokenizer = (json.dumps(f"{export.version}/{name}", ensure_ascii=False) for name in ("hf", "tokenizer"))
    config = ", name: tokens" if _CONFIGS in export.record.shards[0].side_files else ""
    lines = [
        "# axolotl. Leave `type` empty. It drops every row that is longer than its `sequence_len`.",
        f"tokenizer_config: {tokenizer}",
        f"datasets: [{{path: {path}{config}, split: train, type: null}}]",
    ]
    if export.shards("valid"):
        lines.append(f"test_datasets: [{{path: {path}{config}, split: validation, type: null}}]")
    if options.seq_length:
        lines.append(f"sequence_len: {options.seq_length}")
    else:
        lines.append("# Give the blend that length as `trainer.seq_length`, so that long texts are split and not lost.")
    return lines


FORMAT = Hf
