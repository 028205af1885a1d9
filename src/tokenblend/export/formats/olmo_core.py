"""Writes OLMo-core's token files. Its evaluator gives a loss for each file's label, so validation is kept by source.

X.npy     bare ids; despite the name, there is no NumPy header
X.mask    if any source has a loss mask: a byte per token, 1 where it is trained on; not shifted
X.csv.gz  a line per document, in Dolma's columns: start, exclusive end, id, source, place in the source from 1
"""

import functools
import gzip
import re
from collections.abc import Iterable, Iterator

import numpy as np

from tokenblend.arrays import Integers
from tokenblend.errors import DataError, redact
from tokenblend.export.batches import Batch, Export, Rows, Vocabulary
from tokenblend.export.formats import bare_ids
from tokenblend.export.formats.advice import Problem, safe_names
from tokenblend.export.formats.format import PublishedExport
from tokenblend.export.sharding import ShardExtent
from tokenblend.fs.folder import Folder
from tokenblend.spec.outputs import Trainer
from tokenblend.store.columns import LOSS_MASK
from tokenblend.store.exports import Shard
from tokenblend.store.prefixes import Document

_COMMON_SEQ_LENGTH = 4096


class OlmoCore(bare_ids.BareIds):
    suffix = ".npy"
    columns = (LOSS_MASK,)
    validation_by_source = True
    protocols = ("file", "s3", "gs")

    def write(self, export: Export, extent: ShardExtent, rows: Iterable[Rows]) -> Shard:
        names = sorted(export.split_sources)
        label_of = dict(zip(names, safe_names(names), strict=True))
        labels = [label_of[source.name] for source in export.sources]
        stem = "train" if export.split == "train" else f"valid-{labels[0]}"
        name = f"{stem}-{extent.number:05d}.{bare_ids.dtype_name(export.vocabulary.size)}.npy"
        # OLMo-core finds the table by this very replacement.
        side_files: dict[str, bare_ids.SideFile] = {name.replace(".npy", ".csv.gz"): functools.partial(_table, labels)}
        if export.masked:
            side_files[_mask_name(name)] = lambda batch, _: batch.values(LOSS_MASK).tobytes()
        return bare_ids.write_shard(export, name, rows, side_files)

    def key_parts(self, vocabulary: Vocabulary, sources: dict[str, list[str]]) -> object:
        return [sources, vocabulary.eos_id]

    @classmethod
    def file_pattern(cls) -> str:
        return r"[^/]+\.uint\d+\.(npy|mask|csv\.gz)"

    @staticmethod
    def with_masks(folder: Folder, name: str, stretches: Iterator[Document]) -> Iterator[Document]:
        mask_name, start = _mask_name(name), 0
        if folder.size_bytes(mask_name) is None:
            yield from stretches
            return
        for stretch in stretches:
            mask = np.frombuffer(folder.read(mask_name, start, start + len(stretch.ids)), np.uint8)
            if len(mask) != len(stretch.ids):
                raise DataError(f"{redact(folder.path(mask_name))} is cut off: it has fewer bytes than its tokens.")
            yield Document(stretch.ids, mask)
            start += len(mask)

    def trainer_arguments(self, export: PublishedExport) -> str:
        """Give Python lines that define `dataset_config` and, with validation, `eval_dataset_config`."""
        size, masked = export.tokenizer.vocabulary_size, _is_masked(export.record.shards)
        dtype = bare_ids.dtype_of(export.record.shards[0]).name
        length = export.trainer.seq_length or _COMMON_SEQ_LENGTH
        tokenizer = f"vocab_size={size}, eos_token_id={export.record.eos_id}, pad_token_id={export.record.pad_id}"
        lines = [
            "# Python for an OLMo-core script. The files hold the mix and its repeats, so train for one epoch.",
            "from olmo_core import data as olmo",
            f"folder = {export.version + '/olmo_core'!r}",
            f"tokenizer_config = olmo.TokenizerConfig({tokenizer}, identifier={export.version + '/tokenizer'!r})",
            f"dtype = olmo.NumpyDatasetDType.{dtype}",
            "def data_options(names):",
            f'    options = dict(tokenizer=tokenizer_config, sequence_length={length}, work_dir="dataset-cache")',
            *(['    options["label_mask_paths"] = [f"{folder}/{name}.mask" for name in names]'] if masked else []),
            '    return dict(options, paths=[f"{folder}/{name}.npy" for name in names], dtype=dtype)',
            f'train_names = [f"train-{{n:05d}}.{dtype}" for n in range({len(export.shards("train"))})]',
        ]
        return "\n".join(lines + _training_lines(masked) + _validation_lines(export.shards("valid")))

    def problems(self, trainer: Trainer, shards: list[Shard]) -> Iterator[Problem]:
        if trainer.seq_length and not _is_masked(shards):
            yield from bare_ids.unread_ends("OLMo-core", shards, trainer.seq_length)


def _mask_name(name: str) -> str:
    return name.removesuffix(".npy") + ".mask"


def _table(labels: list[str], batch: Batch, ends: Integers) -> bytes:
    columns = (ends - batch.lengths, ends, batch.sources, batch.numbers)
    lines = (
        f"{start},{end},{labels[source]}/{number},{labels[source]},{number + 1}\n"
        for start, end, source, number in zip(*(column.tolist() for column in columns), strict=True)
    )
    return gzip.compress("".join(lines).encode(), compresslevel=1, mtime=0)


def _is_masked(shards: list[Shard]) -> bool:
    return _mask_name(shards[0].name) in shards[0].side_files


def _training_lines(masked: bool) -> list[str]:
    if not masked:
        return ["dataset_config = olmo.NumpyFSLDatasetConfig(**data_options(train_names))"]
    return [
        "# Keep use_array_if_local=False: by default every EOS ends a document, and conversations fall apart.",
        "# A document that is longer than a sequence is split, so no token is lost.",
        "dataset_config = olmo.NumpyPackedFSLDatasetConfig(",
        "    **data_options(train_names), use_array_if_local=False, generate_doc_lengths=True,",
        "    long_doc_strategy=olmo.LongDocStrategy.fragment,",
        ")",
    ]


def _validation_lines(shards: list[Shard]) -> list[str]:
    if not shards:
        return []
    labels = {
        shard.name.removesuffix(".npy"): re.sub(r"^valid-|-\d+\.uint\d+\.npy$", "", shard.name) for shard in shards
    }
    return [
        "# For LMEvaluatorCallbackConfig: a loss per source, on the first sequence of each document.",
        'import os; os.environ["OLMO_DATA_PREP_USE_ARRAY_IF_LOCAL"] = "false"  # documents end where the .csv.gz says',
        f"labels = {labels!r}",
        'metadata = [{"label": label} for label in labels.values()]',
        "eval_dataset_config = olmo.NumpyPaddedFSLDatasetConfig(**data_options(labels), metadata=metadata)",
    ]


FORMAT = OlmoCore
