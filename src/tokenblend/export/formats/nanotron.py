"""Writes datatrove's token files, which nanotron trains on. Its loader takes a whole folder, so each split has one.

X.ds           bare ids
X.ds.index     where each document ends, in tokens, as uint64
X.ds.metadata  three lines: TOKENIZER|BYTES_PER_ID, the token count, and that count for people
"""

import os
import re
from collections.abc import Iterable, Iterator

import numpy as np

from tokenblend.arrays import Integers
from tokenblend.export.batches import Batch, Export, Rows, Vocabulary
from tokenblend.export.formats import bare_ids
from tokenblend.export.formats.advice import Problem, withheld, yaml_lines
from tokenblend.export.formats.format import PublishedExport
from tokenblend.export.sharding import ShardExtent
from tokenblend.fs.checksums import sum_of_bytes
from tokenblend.fs.filesystems import is_local
from tokenblend.spec.outputs import Trainer
from tokenblend.store.exports import Shard
from tokenblend.wording import counted, legible


class Nanotron(bare_ids.BareIds):
    suffix = ".ds"
    protocols = ("file", "s3")

    def write(self, export: Export, extent: ShardExtent, rows: Iterable[Rows]) -> Shard:
        from humanize import metric

        dtype = bare_ids.dtype_name(export.vocabulary.size)
        first_line = f"{_name_in_metadata(export.vocabulary.tokenizer_name)}|{np.dtype(dtype).itemsize}"
        name = f"{export.split}/{extent.number:05d}.{dtype}.ds"
        shard = bare_ids.write_shard(export, name, rows, {f"{name}.index": _index})
        metadata = f"{first_line}\n{shard.tokens}\n{metric(shard.tokens, unit='T')}".encode()
        export.folder.write(f"{name}.metadata", metadata)
        shard.side_files[f"{name}.metadata"] = sum_of_bytes(metadata)
        return shard

    def key_parts(self, vocabulary: Vocabulary, sources: dict[str, list[str]]) -> object:
        return _name_in_metadata(vocabulary.tokenizer_name)

    @classmethod
    def file_pattern(cls) -> str:
        return r"(train|valid)/\d+\.uint\d+\.ds(\.index|\.metadata)?"

    def trainer_arguments(self, export: PublishedExport) -> str:
        tokenizer, folder = _tokenizer_and_folder(export)
        size = export.tokenizer.vocabulary_size
        if re.search(r"[*?\[]", folder):
            return withheld(
                "nanotron fails on a path with *, ? or [. First `tokenblend copy` the blend to another path."
            )
        dataset = {
            "dataset_folder": [folder],
            "dataset_weights": [1.0],
            "tokenizer_name": tokenizer,
            "vocab_size": size,
            "token_size_in_bytes": bare_ids.dtype_of(export.record.shards[0]).itemsize,
        }
        name = export.record.entry.rpartition("/")[2][:17]  # stages need different names
        stage = {"name": name, "start_training_step": 1, "data": {"seed": 42, "dataset": dataset}}
        tokens = sum(shard.tokens for shard in export.shards("train"))
        length = export.trainer.seq_length
        if length:
            count = bare_ids.whole_samples(export.record.shards, length + 1)
            samples = f"{counted(count, 'sample')} of {length:,} tokens"
        else:
            samples = f"{tokens:,} tokens; a sample takes one more than its length"
        comments = [
            f"# Keys for nanotron's config. The model's vocab_size must be {size}.",
            "# The folder holds the mix and its repeats, so train for no more than one pass.",
            f"# It has {samples}.",
        ]
        if export.shards("valid"):
            comments.append("# nanotron does not validate. The held-out documents are in the folder `valid` beside it.")
        return "\n".join(
            comments + yaml_lines({"tokenizer": {"tokenizer_name_or_path": tokenizer}, "data_stages": [stage]})
        )

    def problems(self, trainer: Trainer, shards: list[Shard]) -> Iterator[Problem]:
        if trainer.seq_length:
            yield from bare_ids.unread_ends("nanotron", shards, trainer.seq_length + 1)


def _name_in_metadata(tokenizer_name: str) -> str:
    """Leave out a Hub id's revision, which nanotron cannot take, and whatever would break the line's format."""
    name = tokenizer_name if os.path.isabs(tokenizer_name) else tokenizer_name.partition("@")[0]
    return re.sub(r"[|\r\n]", "_", legible(name)).strip()


def _index(batch: Batch, ends: Integers) -> bytes:
    return ends.astype("<u8").tobytes()


def _tokenizer_and_folder(export: PublishedExport) -> tuple[str, str]:
    """Name the tokenizer that nanotron should load, and the folder of the training data.

    nanotron insists on the name in the metadata. That may be a tokenizer.json, lack its revision, or be a folder of
    another machine. It does not look for metadata behind a URL, so then a file:// URL lets it take the version's copy.
    """
    name, folder = export.tokenizer.name, f"{export.version}/nanotron/train"
    loads = name == _name_in_metadata(name) and (not os.path.isabs(name) or os.path.isdir(name))
    if loads or not is_local(folder):
        return _name_in_metadata(name), folder
    return f"{export.version}/tokenizer", f"file://{folder}"


FORMAT = Nanotron
