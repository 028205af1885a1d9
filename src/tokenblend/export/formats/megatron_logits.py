"""Writes the teacher's predictions as Megatron's cached logits, version 2, for its run with the printed arguments.

dpRANK__START-END.tar has a data-parallel rank's share of the samples from START up to END:

_meta.json        the hash of the run's data, and the batch sizes
FIRST-END.pt.zst  one sample's `values`, `indices_low` and `bit_17`, named by the samples that all ranks take with it
FIRST-END.npy     that sample's tokens, for `inspect`, `trace` and `verify`. Megatron passes over it

A batch is saved as one sample for each rank. Megatron joins those into any global batch, and a writer holds only one.
There is no `cu_seqlens_padded`, so Megatron refuses context parallelism, under which it would misplace the rows.
"""

import functools
import glob
import hashlib
import io
import itertools
import json
import shlex
import sys
import tarfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import IO, Self

import numpy as np
from numpy.typing import NDArray

from tokenblend.arrays import Table
from tokenblend.errors import BlendFileError, DataError
from tokenblend.export.batches import Batch, Export, Rows, Vocabulary
from tokenblend.export.formats.advice import Problem
from tokenblend.export.formats.format import ExportFormat, OwnContexts, PublishedExport, Size
from tokenblend.export.formats.megatron import run_flags, seed_of
from tokenblend.export.formats.megatron_pieces import NO_RUN, StudentRun
from tokenblend.export.formats.torch_files import saved
from tokenblend.export.sharding import ShardExtent
from tokenblend.fs.checksums import sum_of_stream
from tokenblend.fs.folder import Folder
from tokenblend.hashing import key_of
from tokenblend.spec.checked import Spec
from tokenblend.spec.outputs import MegatronLogitsOutput, Trainer
from tokenblend.store.annotations import PredictionReader
from tokenblend.store.exports import Shard
from tokenblend.store.manifest import SourceRecord
from tokenblend.store.prefixes import Document
from tokenblend.store.tokenizers import Tokenizer

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_META = "_meta.json"
_FORMAT_VERSION = 2
_MOST_IDS = 1 << 17
ENTRY_BYTES = 4.125
"""A log-prob of 16 bits and an id of 17, before compression."""


@dataclass(frozen=True)
class MegatronLogits(ExportFormat[MegatronLogitsOutput]):
    student: StudentRun = NO_RUN
    own_predictions: dict[str, PredictionReader] = field(default_factory=dict)
    """For each source's `own_contexts`, once they are computed."""
    replaced_id: int | None = None
    """The pad token, if Megatron gives its student id 0 in its place."""

    suffix = ".tar"
    marks_documents = True
    carries_teacher = True
    follows_trainer = True
    adds_to = "megatron"
    note = (
        "The rows fit these arguments only, in megatron-core 0.21 or newer. Add none that changes the data, such as "
        "--fim-data or --dataloader-type cyclic."
    )

    def for_blend(self, spec: Spec, store: Folder, tokenizer: Tokenizer, sources: list[SourceRecord]) -> Self:
        own_predictions = {
            source.name: PredictionReader(store, source.predictions[self.name].entry)
            for source in sources
            if self.name in source.predictions
        }
        return replace(
            self,
            student=StudentRun.of(spec, store, sources) if sources else NO_RUN,
            own_predictions=own_predictions,
            replaced_id=None if tokenizer.pad_id in (0, tokenizer.eod_id) else tokenizer.pad_id,
        )

    def check_options(self, vocabulary: Vocabulary) -> None:
        if vocabulary.size > _MOST_IDS:
            raise BlendFileError(
                f"`megatron_logits` has 17 bits for an id, which hold a vocabulary of {_MOST_IDS:,}, and "
                f"{vocabulary.tokenizer_name} has {vocabulary.size:,}. Use `hf`, or `tokenblend.load`."
            )
        if vocabulary.delimiter_id == self.replaced_id:
            raise _pad_error("The documents end with", "Change `eod_token`")

    def key_parts(self, vocabulary: Vocabulary, sources: dict[str, list[str]]) -> object:
        student = self.student  # the key has the teacher, and these decide the `own_contexts`
        return [student.order_parts(), student.first_sample, student.all_samples, student.ranks]

    def size(self, vocabulary: Vocabulary, source: SourceRecord) -> Size:
        tokens = source.weight * self.student.run.train_samples * self.student.run.seq_length
        return Size(tokens * self.top_k, tokens * (self.top_k * ENTRY_BYTES + np.dtype(source.dtype).itemsize))

    def own_contexts(self, source: str) -> OwnContexts | None:
        numbers = self.student.prefixes_of(source)
        if not numbers:
            return None
        key = key_of(self.student.order_parts(), numbers, self.student.prefixes[numbers[0]].overlong)
        return OwnContexts(key, functools.partial(self.student.new_contexts, source))

    def listed_shards(self, export: Export) -> Iterator[Table]:
        return self.student.shares([source.name for source in export.sources])

    def layout(self, export: Export, extent: ShardExtent, batches: Iterable[Batch]) -> Iterable[Rows]:
        for batch in batches:
            firsts = np.flatnonzero(batch.bounds % self.student.run.seq_length == 0)
            for first, stop in itertools.pairwise(firsts.tolist()):
                yield Rows(batch[first:stop], np.array([0, stop - first]))

    def write(self, export: Export, extent: ShardExtent, rows: Iterable[Rows]) -> Shard:
        student = self.student
        samples, rank = student.share(extent.number)
        start, end = student.first_sample + samples.start, student.first_sample + samples.stop
        name = f"dp{rank}__{start}-{end}.tar"
        with export.folder.writing(name) as file:
            _add_member(file, _META, json.dumps(self._meta(extent.tokens)).encode())
            for first, (sample, _) in zip(range(start, end, student.ranks), rows, strict=True):
                stem, tokens = f"{first}-{first + student.ranks}", io.BytesIO()
                np.save(tokens, sample.ids)
                _add_member(file, f"{stem}.pt.zst", _payload(*self._predictions(export, sample)))
                _add_member(file, f"{stem}.npy", tokens.getvalue())
            file.write(bytes(2 * tarfile.BLOCKSIZE))
            return Shard(name, export.split, extent.tokens, sum_of_stream(file))

    def _predictions(self, export: Export, sample: Batch) -> tuple[NDArray[np.int32], NDArray[np.float16]]:
        source = export.sources[sample.sources[0]]
        if self.replaced_id is not None and (sample.ids == self.replaced_id).any():
            raise _pad_error(f"{source.name} has", "Leave those documents out")
        assert source.predictions
        shape = len(sample.ids), self.top_k
        ids, logprobs = np.empty(shape, np.int32), np.empty(shape, np.float16)
        pieces, own = (sample.numbers, sample.starts, sample.lengths), self.own_predictions[source.name]
        is_own = own.holds(*pieces)
        for reader, is_read in ((source.predictions, ~is_own), (own, is_own)):
            predictions, positions = reader.read(*(part[is_read] for part in pieces)), is_read.repeat(sample.lengths)
            ids[positions], logprobs[positions] = predictions.ids, predictions.logprobs
        return ids, logprobs

    def _meta(self, tokens: int) -> dict[str, object]:
        student = self.student
        weighted = [[prefix.weight, prefix.name] for prefix in student.prefixes]
        if student.run.split:
            blend = {"kind": "blend", "blend": weighted}
        else:
            blend = {"kind": "blend_per_split", "train": weighted}
        identifiers = {"seed": student.run.seed, "train_samples": student.all_samples, "blend": blend}
        hashed = hashlib.md5(json.dumps(identifiers, separators=(",", ":")).encode(), usedforsecurity=False)
        saver = {"k": self.top_k, "p": None, "min_k": 1, "save_dtype": "fp16", "format_version": _FORMAT_VERSION}
        sizes = {"mbs_save": 1, "dp_size_save": student.ranks, "gbs_save": student.ranks, "cp_size_save": 1}
        return {"hash": hashed.hexdigest(), "identifiers": identifiers, "saver": saver | sizes, "tokens": tokens}

    @classmethod
    def file_pattern(cls) -> str:
        return r"dp\d+__\d+-\d+\.tar"

    @classmethod
    def recognizes(cls, name: str, file: IO[bytes]) -> bool:
        return name.endswith(cls.suffix) and file.read(len(_META) + 1) == f"{_META}\0".encode()

    @staticmethod
    def read(path: str, file: IO[bytes], size_bytes: int) -> tuple[int, Iterator[Document]]:
        members = _members(path, file)
        tokens = json.loads(next(members, b"{}")).get("tokens")
        if tokens is None:
            raise DataError(f"{path} holds no tokens: another program wrote these logits.")
        return tokens, (Document(np.load(io.BytesIO(data))) for data in members)

    def trainer_arguments(self, export: PublishedExport) -> str:
        folder = glob.escape(f"{export.version}/{self.name}")  # Megatron starts a pattern with it
        seed = "" if export.trainer.seed else f" --seed {seed_of(export.trainer)}"  # else `megatron` has given it
        return (
            f"{run_flags(export.blend, export.sources)}{seed} --micro-batch-size 1 "
            f"--dataloader-inter-document-masking --logits-load-dir {shlex.quote(folder)}"
        )

    def problems(self, trainer: Trainer, shards: list[Shard]) -> Iterator[Problem]:
        if trainer.batch_size > 1:
            yield (
                "The arguments of megatron_logits have --micro-batch-size 1, not `trainer.batch_size`. With documents "
                "kept apart, Megatron joins a micro batch into one sequence, on which its distillation loss fails."
            )


def _pad_error(subject: str, fix: str) -> DataError:
    return DataError(
        f"{subject} the pad token. Megatron gives its student id 0 in its place, which is not what the teacher read. "
        f"{fix}, or use a tokenizer whose pad token is its EOS."
    )


def _payload(ids: NDArray[np.int32], logprobs: NDArray[np.float16]) -> bytes:
    """Save one sample. The arrays' axes are position, sample and k."""
    tensors: dict[str, NDArray[np.generic]] = {
        "values": logprobs[:, None],
        "indices_low": ids.astype(np.uint16)[:, None],
        "bit_17": np.packbits(ids >= 1 << 16),
    }
    return zstd.compress(saved(tensors, {"format_version": _FORMAT_VERSION}), level=1)


def _add_member(file: IO[bytes], name: str, data: bytes) -> None:
    header = tarfile.TarInfo(name)
    header.size = len(data)
    file.writelines([header.tobuf(), data, bytes(-len(data) % tarfile.BLOCKSIZE)])


def _members(path: str, file: IO[bytes]) -> Iterator[bytes]:
    """Yield the first member, and then each sample's tokens."""
    try:
        with tarfile.open(fileobj=file, mode="r:") as archive:
            for member in archive:
                if member.name.endswith((_META, ".npy")) and (opened := archive.extractfile(member)):
                    yield opened.read()
    except tarfile.TarError as error:
        raise DataError(f"{path} is cut off or damaged: {error}.") from None


FORMAT = MegatronLogits
