"""Writes and reads Parquet for Hugging Face's trainers: a row per document, or per pack of documents.

input_ids       list<int32>
labels          list<int32>  the id where the token is trained on, else -100; the model shifts them
attention_mask  list<int8>   all ones; axolotl takes a dataset for tokenized only if it has this column
source          string; for a pack, a list with each document's
id              the same, of 16 hexadecimal digits
seq_lengths     list<int32>  packs only: each document's length

With a teacher, axolotl's target_token_ids, target_logprobs and target_mask have a list of k for each token.
"""

import glob
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import IO

import numpy as np
import pyarrow as pa
import yaml

from tokenblend.export.batches import Batch, Export, Rows, Vocabulary, regroup, row_each
from tokenblend.export.formats.format import ExportFormat, PublishedExport, Size, least_kept_share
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
from tokenblend.limits import LIMITS
from tokenblend.spec.outputs import HfOutput, Trainer
from tokenblend.store.columns import IGNORED_LABEL, LOSS_MASK
from tokenblend.store.document_ids import as_text
from tokenblend.store.exports import Shard
from tokenblend.store.manifest import SourceRecord
from tokenblend.store.prefixes import Document

_TOKENS = {"input_ids": pa.list_(pa.int32()), "labels": pa.list_(pa.int32()), "attention_mask": pa.list_(pa.int8())}

_SCHEMA = pa.schema(_TOKENS | dict.fromkeys(["source", "id"], pa.string()))

_PACKED_SCHEMA = pa.schema(
    _TOKENS | dict.fromkeys(["source", "id"], pa.list_(pa.string())) | {"seq_lengths": pa.list_(pa.int32())}
)

_TARGETS = {"target_token_ids": pa.int32(), "target_logprobs": pa.float32(), "target_mask": pa.int8()}

_TARGET_BYTES = Size(least=1, usual=6)
"""In Parquet, for each of a token's k predictions."""

_CONFIGS = ".huggingface.yaml"
"""`load_dataset` reads it as it would a README.md. It is hidden, so other readers see a folder of Parquet alone."""

_AXOLOTL_DISTILLATION = (
    "# The log-probs are over the whole vocabulary and at temperature 1, and axolotl does not rescale them.",
    "plugins: [axolotl.integrations.kd.KDPlugin]",
    "kd_trainer: true",
    "kd_alpha: 1.0",
    "kd_ce_alpha: 0.0",
    "kd_temperature: 1.0",
    "kd_normalize_topk: false",
    "sample_packing: false  # its KD collator would let a pack's documents attend to each other",
)

_BLIND_TO_PACKS = (
    "bart big_bird bigbird_pegasus blenderbot-small bloom cpmant deepseek_v4 falcon_mamba inkling_text jamba mamba "
    "marian mbart megatron-bert minimax mpt mvp openai-gpt pegasus recurrent_gemma rembert roformer rwkv trocr xlm "
    "xlstm zaya"
)
"""In transformers 5.27, these let a document see those before it in a pack, and raise no error."""

_AFTER_PACKS = (
    "config = trainer.model.config.get_text_config()",
    f"if config.model_type in {_BLIND_TO_PACKS!r}.split():",
    '    raise ValueError("This model cannot keep the documents of a pack apart. Export without `pack`.")',
    "# Recurrent and convolutional layers take a batch as one row. They need causal-conv1d and their other kernels.",
    'other_layers = set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}',
    "trainer.data_collator.padding_free |= bool(other_layers)",
)
"""TRL does the last only under its own `packing`. For attention alone, one long row would only make the mask larger."""

_SPLITS = {"train": "train", "valid": "validation"}
"""`load_dataset` finds the splits by these words in the files' names."""


class Hf(ExportFormat[HfOutput]):
    suffix = ".parquet"
    columns = (LOSS_MASK,)
    marks_documents = True
    names_documents = True
    carries_teacher = True

    def shard_rule(self, split: str) -> ShardRule:
        rule = parquet_shard_rule((self.options.seq_length or 0) if self.options.pack else 0)
        return rule._replace(repeats=1) if self.top_k else rule  # predictions are some 100 times the tokens' size

    def longest_document(self) -> int:
        return self.options.seq_length or UNLIMITED

    def layout(self, export: Export, extent: ShardExtent, batches: Iterable[Batch]) -> Iterator[Rows]:
        if self.options.pack:
            return packed_rows(export, extent, self.shard_rule(export.split), batches, self.options.seq_length or 0)
        return map(row_each, regroup(batches, parquet_shard_rule().tokens))

    def write(self, export: Export, extent: ShardExtent, rows: Iterable[Rows]) -> Shard:
        name = f"{_SPLITS[export.split]}-{extent.number:05d}.parquet"
        schema = _PACKED_SCHEMA if self.options.pack else _SCHEMA
        if self.top_k:
            targets = {name: pa.list_(pa.list_(type, self.top_k)) for name, type in _TARGETS.items()}
            schema = pa.unify_schemas([schema, pa.schema(targets)])
            rows = (few for many in rows for few in _in_groups(many, LIMITS.batch_tokens // self.top_k + 1))
        tables = (pa.table(self._columns(export, some_rows), schema=schema) for some_rows in rows)
        shard = write_tables(export, name, tables, schema)
        if (export.split, extent.number) == ("train", 0):
            configs = _configs(export, schema)
            export.folder.write(_CONFIGS, configs)
            shard.side_files = {_CONFIGS: sum_of_bytes(configs)}
        return shard

    def _columns(self, export: Export, rows: Rows) -> list[pa.Array]:
        batch = rows.batch
        ids = batch.ids.astype(np.int32, copy=False)
        labels = ids if batch.mask is None else np.where(batch.mask, ids, np.int32(IGNORED_LABEL))
        columns = [token_column(rows, values) for values in (ids, labels, np.ones(len(ids), np.int8))]
        sources = pa.array([source.name for source in export.sources]).take(batch.sources)
        names = [sources, pa.array(as_text(batch.document_ids)).cast(pa.string())]
        if self.options.pack:
            names = [document_column(rows, values) for values in (*names, batch.lengths.astype(np.int32))]
        return [*columns, *names, *(_targets(export, rows, self.top_k) if self.top_k else [])]

    def key_parts(self, vocabulary: Vocabulary, sources: dict[str, list[str]]) -> object:
        return sources

    def size(self, vocabulary: Vocabulary, source: SourceRecord) -> Size:
        ids, predictions = parquet_size(source), source.supplied_tokens * self.top_k
        least = predictions * _TARGET_BYTES.least * least_kept_share(source) / max(source.epochs, 1)
        return Size(ids.least + least, ids.usual + predictions * _TARGET_BYTES.usual)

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
                mask = (labels != IGNORED_LABEL).view(np.uint8)
                cuts = np.cumsum(lengths, dtype=np.int64)[:-1]
                yield from map(Document, np.split(ids, cuts), np.split(mask, cuts))

        return tokens, documents()

    def trainer_arguments(self, export: PublishedExport) -> str:
        """Give the lines for TRL, Trainer and axolotl, with an empty line between the three."""
        if self.top_k:  # the other two would train without the teacher
            return "\n".join(_for_axolotl(self.options, export, distils=True))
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
            _for_axolotl(self.options, export, distils=False),
        )
        return "\n\n".join("\n".join(lines) for lines in blocks)

    def problems(self, trainer: Trainer, shards: list[Shard]) -> Iterator[str]:
        row_tokens = self.options.seq_length or 0
        if trainer.seq_length and row_tokens > trainer.seq_length:
            yield f"Rows of up to {row_tokens:,} tokens in hf do not fit `trainer.seq_length`. Make them equal."


def _in_groups(rows: Rows, tokens: int) -> Iterator[Rows]:
    """Yield together the rows that start within the same `tokens`."""
    starts = rows.batch.bounds[rows.bounds[:-1]] // tokens
    for first, stop in itertools.pairwise(np.flatnonzero(np.diff(starts, prepend=-1, append=-1)).tolist()):
        bounds = rows.bounds[first : stop + 1]
        yield Rows(rows.batch[bounds[0] : bounds[-1]], bounds - bounds[0])


def _targets(export: Export, rows: Rows, top_k: int) -> list[pa.Array]:
    """Row t is about token t + 1. Its mask is on if that token is trained on, and is of the same document."""
    batch = rows.batch
    ids, logprobs = (np.empty((len(batch.ids), top_k), dtype) for dtype in (np.int32, np.float32))
    for number in np.unique(batch.sources).tolist():
        is_own, reader = batch.sources == number, export.sources[number].predictions
        assert reader
        own = reader.read(batch.numbers[is_own], batch.starts[is_own], batch.lengths[is_own])
        is_own_token = is_own.repeat(batch.lengths)
        ids[is_own_token], logprobs[is_own_token] = own.ids, own.logprobs
    flat = ids.ravel(), logprobs.ravel(), batch.target_mask().view(np.int8).repeat(top_k)
    return [token_column(rows, pa.FixedSizeListArray.from_arrays(values, top_k)) for values in flat]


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
        *(_AFTER_PACKS if options.pack else ()),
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
        *(_AFTER_PACKS if options.pack else ()),
    ]


def _for_axolotl(options: HfOutput, export: PublishedExport, distils: bool) -> list[str]:
    if options.pack and distils:
        return ["# axolotl ignores seq_lengths. Export without `pack` for it, or distil with `tokenblend.load`."]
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
    return [*lines, *_AXOLOTL_DISTILLATION] if distils else lines


FORMAT = Hf
