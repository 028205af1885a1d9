"""Writes and reads Megatron-Bridge's packed fine-tuning format: a Parquet row per pack.

    input_ids     list<int32>  examples end to end
    loss_mask     list<int8>   entry i decides the loss on predicting token i + 1
    seq_start_id  list<int32>  where each example starts

The collator drops each example's last position, so a pack holds examples whose lengths less one fit the sequence.
For CUDA graphs, Bridge pads every batch to the sizes in `.metadata.json`. It lists those of each `.SHARD.json`.
"""

import glob
import json
import shlex
from collections.abc import Iterable, Iterator
from typing import IO

import numpy as np
import pyarrow as pa

from tokenblend.errors import BlendFileError
from tokenblend.export.batches import Batch, Export, Rows, Vocabulary
from tokenblend.export.formats.advice import Obstacle, Problem, hydra_value
from tokenblend.export.formats.format import ExportFormat, PublishedExport, Size
from tokenblend.export.formats.megatron import bridge_evaluation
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
from tokenblend.export.sharding import ShardExtent, ShardRule
from tokenblend.fs.checksums import sum_of_bytes
from tokenblend.fs.folder import Folder
from tokenblend.spec.outputs import PackedParquetOutput, Trainer
from tokenblend.store.columns import LOSS_MASK
from tokenblend.store.exports import Shard
from tokenblend.store.manifest import SourceRecord
from tokenblend.store.prefixes import Document

_SCHEMA = pa.schema(
    {"input_ids": pa.list_(pa.int32()), "loss_mask": pa.list_(pa.int8()), "seq_start_id": pa.list_(pa.int32())}
)

_METADATA = ".metadata.json"

_WITHOUT_THE_RECIPES_DATA = {
    **dict.fromkeys(["hf_dataset", "hf_validation_dataset", "hf_test_dataset", "hf_validation_proportion"]),
    "hf_output_root": None,
    "max_train_samples": None,
    "do_test": False,
}
"""Bridge would download a recipe's data set even beside packs, and take no more packs than the recipe's limit."""


class PackedParquet(ExportFormat[PackedParquetOutput]):
    suffix = ".parquet"
    columns = (LOSS_MASK,)
    marks_documents = True
    spare_tokens = 1
    note = "For Megatron-Bridge only. TRL ignores its mask and trains on every prompt: use the `hf` output there."

    def shard_rule(self, split: str) -> ShardRule:
        return parquet_shard_rule(self.options.seq_length or 0)

    def longest_document(self) -> int:
        seq_length, multiple = self.options.seq_length or 0, self.options.pad_seq_to_mult
        if multiple > seq_length:
            raise BlendFileError(
                f"`outputs.packed_parquet.pad_seq_to_mult` is {multiple:,}, more than a pack of {seq_length:,}. "
                "Lower it."
            )
        return seq_length // multiple * multiple + 1

    def layout(self, export: Export, extent: ShardExtent, batches: Iterable[Batch]) -> Iterator[Rows]:
        """Pad each example until its length less one is a multiple. Bridge knows padding by the EOS id."""
        multiple, eos_id = self.options.pad_seq_to_mult, export.vocabulary.eos_id
        rule = self.shard_rule(export.split)
        packs = packed_rows(export, extent, rule, batches, self.options.seq_length or 0, unused=1, multiple=multiple)
        for batch, bounds in packs:
            missing = -(batch.lengths - 1) % multiple
            yield Rows(batch.padded(batch.lengths + missing, eos_id) if missing.any() else batch, bounds)

    def write(self, export: Export, extent: ShardExtent, rows: Iterable[Rows]) -> Shard:
        sizes: list[tuple[int, int, int]] = []

        def tables() -> Iterator[pa.Table]:
            for packs in rows:
                examples = np.diff(packs.bounds)
                positions = np.diff(packs.batch.bounds[packs.bounds]) - examples
                sizes.append((int(examples.max()), int(packs.batch.lengths.max()) - 1, int(positions.min())))
                yield _table(packs)

        shard = write_tables(export, f"{export.split}-{extent.number:03d}.idx.parquet", tables(), _SCHEMA)
        most, longest, least = zip(*sizes, strict=True)
        own = {"max_samples_per_bin": max(most), "dataset_max_seqlen": max(longest), "min_packed_seqlen": min(least)}
        name, content = f".{shard.name}.json", json.dumps(own).encode()
        export.folder.write(name, content)
        shard.side_files = {name: sum_of_bytes(content)}
        return shard

    def summaries(self, folder: Folder, shards: list[Shard]) -> dict[str, bytes]:
        return {_METADATA: b"[%b]" % b", ".join(folder.read(f".{shard.name}.json") for shard in shards)}

    def key_parts(self, vocabulary: Vocabulary, sources: dict[str, list[str]]) -> object:
        return [_METADATA, vocabulary.eos_id if self.options.pad_seq_to_mult > 1 else None]

    def size(self, vocabulary: Vocabulary, source: SourceRecord) -> Size:
        return parquet_size(source)

    @classmethod
    def file_pattern(cls) -> str:
        return super().file_pattern() + r"|\.(metadata|[^/]+\.parquet)\.json"

    @classmethod
    def recognizes(cls, name: str, file: IO[bytes]) -> bool:
        return has_columns(file, *_SCHEMA.names)

    @staticmethod
    def read(path: str, file: IO[bytes], size_bytes: int) -> tuple[int, Iterator[Document]]:
        """Give the token count and each example, with the mask moved back onto the tokens that are trained."""
        tokens, rows = read_rows(path, file, _SCHEMA.names)

        def examples() -> Iterator[Document]:
            for ids, mask, starts in rows:
                unshifted = np.roll(mask.astype(np.uint8), 1)
                yield from map(Document, np.split(ids, starts[1:]), np.split(unshifted, starts[1:]))

        return tokens, examples()

    def trainer_arguments(self, export: PublishedExport) -> str:
        folder, validates = f"{export.version}/packed_parquet", bool(export.shards("valid"))
        dataset = _WITHOUT_THE_RECIPES_DATA | {
            "dataset_root": folder,
            "do_validation": validates,
            "enable_offline_packing": True,
            "seq_length": self.options.seq_length,  # Bridge's launcher copies it over `packed_sequence_size`
        }
        specs: dict[str, object] = {
            "packed_sequence_size": self.options.seq_length,
            "max_single_sequence_length": None,  # a recipe's may exceed these packs, which Bridge refuses
            "pad_seq_to_mult": self.options.pad_seq_to_mult,
            "packed_train_data_path": f"{glob.escape(folder)}/train-*.idx.parquet",
            "packed_val_data_path": f"{glob.escape(folder)}/valid-*.idx.parquet" if validates else None,
            "packed_metadata_path": f"{folder}/{_METADATA}",  # without one, Bridge makes folders in `dataset_root`
        }
        if _METADATA not in export.record.shards[0].side_files:  # an earlier release wrote it
            specs["pad_cu_seqlens"] = False
        words = [f"dataset.{key}={hydra_value(value)}" for key, value in dataset.items()]
        # `++` adds a key that the recipe lacks.
        words += [f"++dataset.offline_packing_specs.{key}={hydra_value(value)}" for key, value in specs.items()]
        words.append(f"model.seq_length={self.options.seq_length}")
        return shlex.join(words + bridge_evaluation(validates, interval_steps=100))

    def problems(self, trainer: Trainer, shards: list[Shard]) -> Iterator[Problem]:
        if trainer.seq_length and (self.options.seq_length or 0) > trainer.seq_length:
            yield Obstacle(
                f"Packs of {self.options.seq_length:,} do not fit `trainer.seq_length`, and Megatron-Bridge does not "
                "cut them. Make them equal."
            )
        if (self.options.seq_length or 0) % self.options.pad_seq_to_mult:
            yield (
                f"Packs of {self.options.seq_length:,} are no multiple of `pad_seq_to_mult`, so context parallelism "
                "cannot split the padding at their end. Change one of the two."
            )
        if trainer.batch_size != 1:
            yield Obstacle("Megatron-Bridge takes packs only with a micro batch of 1. Set `trainer.batch_size: 1`.")


def _table(packs: Rows) -> pa.Table:
    batch = packs.batch
    starts = batch.bounds[:-1] - np.repeat(batch.bounds[packs.bounds[:-1]], np.diff(packs.bounds))
    columns = [
        token_column(packs, batch.ids.astype(np.int32, copy=False)),
        token_column(packs, batch.target_mask().view(np.int8)),
        document_column(packs, starts.astype(np.int32)),
    ]
    return pa.table(columns, schema=_SCHEMA)


FORMAT = PackedParquet
