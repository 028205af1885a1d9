"""`tokenblend.load`: a version as a map-style dataset. It imports neither torch, Prefect nor transformers."""

import functools
import logging
import numbers
import operator
import os
from collections.abc import Iterator
from typing import Any, NotRequired, SupportsIndex, TypedDict, cast

import numpy as np
from numpy.typing import NDArray

from tokenblend.arrays import Fragments, Integers
from tokenblend.errors import BlendFileError, DataError, explaining, redact
from tokenblend.export.rows import MOST_LOST_SHARE, Draw, RowRule, drawn_after_cuts, overlong_of
from tokenblend.export.samples import Mixture, Row, RowIndex, index_rows, row_of
from tokenblend.fs.checksums import DamagedFile, FileSum, all_present, check_files
from tokenblend.fs.folder import Folder
from tokenblend.hashing import seed_of
from tokenblend.spec.loading import absolute
from tokenblend.store.annotations import PredictionReader, check_annotated_sizes
from tokenblend.store.columns import COLUMNS, IGNORED_LABEL, LOSS_MASK, Column, Values
from tokenblend.store.document_ids import DocumentIds
from tokenblend.store.keys import parts_key
from tokenblend.store.layout import STAGES
from tokenblend.store.manifest import (
    Manifest,
    SourceRecord,
    open_blend,
    open_version,
    repair_advice,
    require_token_output,
)
from tokenblend.store.origins import open_origins, origin_files
from tokenblend.store.prefixes import LENGTHS_OFFSET_BYTES
from tokenblend.store.records import Part
from tokenblend.wording import counted, some_of

_PADDING_LOGPROB = -1e4
"""A probability of 0 that stays finite, also in float16."""
_MOST_HASHED_BYTES = 1 << 30
_LENGTHS_AT_ONCE = 1 << 20
_SPLITS = {"train": "train", "valid": "valid", "validation": "valid"}
_log = logging.getLogger(__name__)


class Sample(TypedDict):
    """It also has each column of the version by its name, but for the loss mask, which is in `labels`."""

    input_ids: NDArray[np.int64]
    labels: NDArray[np.int64]
    """The id where the token is trained on, else -100. They are not shifted."""
    position_ids: NDArray[np.int64]
    """They start at 0 with each document, or piece of one."""
    document_ids: NotRequired[NDArray[np.uint64]]
    """`f"{id:016x}"` is the id that `trace` prints. The first release recorded none."""
    source_id: int
    """Its source's number in the dataset's `sources`."""
    teacher_ids: NotRequired[NDArray[np.int64]]
    teacher_logprobs: NotRequired[NDArray[np.float32]]
    """These two are [seq_length, k]. Row t is about token t + 1, and is normalised over the whole vocabulary."""


def _unreadable(folder: Folder, name: str, fault: str) -> DataError:
    return DataError(
        f"{redact(folder.path(name))} {fault}. Run the blend again, or take the version from where it was made with "
        "`tokenblend copy`."
    )


class _ArrayFile:
    """An array in a file: mapped on first use if it is on a disk, and read by ranges otherwise."""

    def __init__(self, folder: Folder, name: str, dtype: str | np.dtype, length: int) -> None:
        self._folder, self._name, self._dtype, self._length = folder, name, np.dtype(dtype), length
        self._mapped: Values | None = None
        size, expected = folder.size_bytes(name), length * self._dtype.itemsize
        if size != expected:
            fault = "is missing" if size is None else f"has {size:,} bytes, and should have {expected:,}"
            raise _unreadable(folder, name, fault)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_mapped": None}

    def read(self, start: int, stop: int) -> Values:
        if not self._folder.is_local:
            width = self._dtype.itemsize
            return np.frombuffer(self._folder.read(self._name, start * width, stop * width), self._dtype)
        if self._mapped is None:
            self._mapped = np.asarray(np.memmap(self._folder.path(self._name), self._dtype, "r", shape=self._length))
        return self._mapped[start:stop]

    def join(self, fragments: list[tuple[int, int]]) -> Values:
        """Read from each start for its length."""
        return np.concatenate([self.read(start, start + length) for start, length in fragments])


class _PartFiles:
    def __init__(self, manifest: Manifest, source: SourceRecord, part: Part) -> None:
        parent, _, name = manifest.prefix(source, part).rpartition("/")
        self._folder, self._part = Folder(parent), part
        self.ids = _ArrayFile(self._folder, f"{name}.bin", source.dtype, part.tokens)
        self.columns = {
            column.name: _ArrayFile(self._folder, name + column.suffix, column.token_dtype, part.tokens)
            for column in COLUMNS.values()
            if column.name in part.columns
        }
        self.mask = self.columns.get(LOSS_MASK.name)
        self._index = _ArrayFile(self._folder, f"{name}.idx", "u1", part.files[f"{name}.idx"].size_bytes)

    def lengths(self) -> Iterator[Integers]:
        """Yield the lengths of the sequences, in blocks."""
        tokens, sequences = 0, self._part.sequences
        for first in range(0, sequences, _LENGTHS_AT_ONCE):
            stop = min(first + _LENGTHS_AT_ONCE, sequences)
            data = self._index.read(LENGTHS_OFFSET_BYTES + 4 * first, LENGTHS_OFFSET_BYTES + 4 * stop).data
            lengths = np.frombuffer(data, "<u4").astype(np.int64)
            tokens += int(lengths.sum())
            if tokens > self._part.tokens or (first + len(lengths) == sequences and tokens < self._part.tokens):
                raise _unreadable(self._folder, f"{self._part.name}.idx", "is damaged")
            yield lengths

    def row_values(self, column: Column, fragments: list[tuple[int, int]], row_tokens: int) -> Values:
        values, end = column.full(row_tokens, column.padding), sum(length for _, length in fragments)
        file = self.columns.get(column.name)
        values[:end] = file.join(fragments) if file else column.fill
        return values


class _SourceRows:
    """One split of a source, laid into rows."""

    def __init__(self, manifest: Manifest, number: int, split: str, seq_length: int, seed: int) -> None:
        record = manifest.sources[number]
        parts = record.train if split == "train" else record.valid
        self.number, self.name = number, record.name
        self.key, self.trainable_tokens = parts_key(parts), sum(part.trainable_tokens for part in parts)
        # Stages that hold the same tokens, of a source that has run out, must not all begin with the same ones.
        self.seed = seed_of(seed, self.key, *([manifest.stage] if manifest.stage and split == "train" else []))
        self.rule = RowRule(seq_length, overlong_of(record))
        self._parts = [_PartFiles(manifest, record, part) for part in parts]
        self._document_ids = DocumentIds.of(Folder(manifest.store), record, split)
        predictions = record.predictions.get(split)
        self._predictions = predictions and PredictionReader(Folder(manifest.store), predictions.entry)
        # Every sample has the same keys, so that any of them can be collated.
        self._columns = [name for name in manifest.columns if name != LOSS_MASK.name]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "index"}

    @functools.cached_property
    def index(self) -> RowIndex:
        index = index_rows([(part.lengths(), part.mask.read if part.mask else None) for part in self._parts], self.rule)
        if self._document_ids:
            index.document_ids = np.empty(index.documents, np.uint64)
            for first in range(0, index.documents, _LENGTHS_AT_ONCE):
                stop = min(first + _LENGTHS_AT_ONCE, index.documents)
                index.document_ids[first:stop] = self._document_ids.ids(np.arange(first, stop))
        return index

    def sample(self, row: Row) -> Sample:
        """Join a row's fragments, and fill it up with its last token."""
        part, positions = self._parts[row.part], np.arange(self.rule.length)
        fragments = list(zip(row.offsets.tolist(), row.fragments.lengths.tolist(), strict=True))
        ids, position_ids, end = np.empty_like(positions), np.empty_like(positions), 0
        for start, length in fragments:
            first, end = end, end + length
            ids[first:end] = part.ids.read(start, start + length)
            position_ids[first:end] = positions[:length]
        ids[end:], position_ids[end:] = ids[end - 1], positions[end:] - first
        labels = ids.copy()
        labels[end:] = IGNORED_LABEL
        if part.mask:
            labels[:end][part.mask.join(fragments) == 0] = IGNORED_LABEL
        sample = {"input_ids": ids, "labels": labels, "position_ids": position_ids, "source_id": self.number}
        if self.index.document_ids is not None:
            padded_lengths = row.fragments.lengths.copy()
            padded_lengths[-1] += self.rule.length - end
            sample["document_ids"] = self.index.document_ids[row.fragments.documents].repeat(padded_lengths)
        if self._predictions:
            teacher = self._predictions.read(*row.fragments)
            sample["teacher_ids"] = _padded(teacher.ids, self.rule.length, np.int64(0))
            sample["teacher_logprobs"] = _padded(teacher.logprobs, self.rule.length, np.float32(_PADDING_LOGPROB))
        for name in self._columns:
            sample[name] = part.row_values(COLUMNS[name], fragments, self.rule.length)
        return cast(Sample, sample)

    def losses(self) -> Iterator[str]:
        """Describe what the rows cut from its conversations, unless the blend says what to do with them."""
        index, rows = self.index, f"samples of {self.rule.length:,} tokens"
        if self.rule.overlong != "unstated":
            return
        if index.lost_trainable_tokens > MOST_LOST_SHARE * self.trainable_tokens:
            yield f"{index.lost_trainable_tokens / self.trainable_tokens:.0%} of its trainable tokens do not fit {rows}"
        if index.endings:
            yield f"{rows} hold only the end of {counted(index.endings, 'conversation')}, whose prompt alone fills one"


def _padded(values: Values, rows: int, padding: np.generic) -> Values:
    padded = np.empty((rows, values.shape[1]), padding.dtype)
    padded[: len(values)], padded[len(values) :] = values, padding
    return padded


def _sample_counts(manifest: Manifest, sources: list[_SourceRows]) -> list[int]:
    """Give each source the rows that hold its share of the tokens. Padding does not count."""
    for source in sources:
        if not len(source.index):
            raise DataError(
                f"{source.name}: no document has a trainable token within {source.rule.length:,} tokens. "
                "Raise seq_length."
            )
    if manifest.target_documents:  # each row as often as each document
        records = (manifest.sources[source.number] for source in sources)
        pairs = zip(sources, records, strict=True)
        return [round(len(source.index) * record.drawn / record.counts.documents) for source, record in pairs]
    draws = [Draw.of(manifest.sources[source.number], source.rule) for source in sources]
    drawn = drawn_after_cuts(draws, [source.index.tokens for source in sources], bool(manifest.target_tokens))
    return [
        round(tokens * len(source.index) / source.index.tokens) for source, tokens in zip(sources, drawn, strict=True)
    ]


class BlendDataset:
    """Samples of `seq_length` tokens. Sample i depends only on the version, the split, that length and the seed."""

    def __init__(self, folder: Folder, manifest: Manifest, split: str, seq_length: int, seed: int) -> None:
        self.version, self.split, self.seq_length = manifest.version, split, seq_length
        self.sources = [source.name for source in manifest.sources]
        self.vocabulary_size = manifest.tokenizer.vocabulary_size
        self.tokenizer_folder = folder.path("tokenizer")
        held = [
            _SourceRows(manifest, number, split, seq_length, seed)
            for number, source in enumerate(manifest.sources)
            if (source.train if split == "train" else source.valid)
        ]
        _check_files(folder, manifest, split)
        if split == "train":
            counts = _sample_counts(manifest, held)
        else:
            first = {source.key: source for source in reversed(held)}  # sources may share one validation file
            held = [source for source in held if first[source.key] is source]
            counts = [len(source.index) for source in held]
        for source in held:
            if losses := ", and ".join(source.losses()):
                _log.warning("%s: %s. Raise seq_length, or set `overlong` in the blend.", source.name, losses)
        self.samples_by_source = {source.name: count for source, count in zip(held, counts, strict=True)}
        self._held, self._mixture = held, Mixture(counts, seed_of(seed, "mixture"))

    def __len__(self) -> int:
        return len(self._mixture)

    def __getitem__(self, index: SupportsIndex) -> Sample:
        source, row = self._locate(operator.index(index))
        return source.sample(row)

    def fragments(self, index: int) -> tuple[str, Fragments]:
        """Give a sample's source, and which of its sequences the sample holds."""
        source, row = self._locate(index)
        return source.name, row.fragments

    def _locate(self, position: int) -> tuple[_SourceRows, Row]:
        if not -len(self) <= position < len(self):
            raise IndexError(f"Sample {position:,} was asked for, and the dataset has {len(self):,}.")
        number, sample = self._mixture.locate(position % len(self))
        source = self._held[number]
        return source, source.index.row(row_of(sample, len(source.index), source.seed))

    def __repr__(self) -> str:
        return f"<version {self.version}, {self.split}: {counted(len(self), 'sample')} of {self.seq_length:,} tokens>"


def _open(url: str, stage: str | None) -> tuple[Folder, Manifest]:
    folder, manifest = open_version(url)
    if manifest.stages and stage is None:
        names = [listed.name for listed in manifest.stages]
        raise BlendFileError(f"{redact(url)} has stages: {some_of(names, 20)}. Name one, as in stage={names[0]!r}.")
    if not manifest.stages and stage is not None:
        raise BlendFileError(f"{redact(url)} has no stages. Leave out stage={stage!r}.")
    return (folder, manifest) if stage is None else open_blend(f"{url}/{STAGES}/{stage}")


def _check_files(folder: Folder, manifest: Manifest, split: str) -> None:
    """Hash a small dataset on a disk. Every process of a trainer opens it, so a larger one is left to `verify`."""
    store, files, origins = Folder(manifest.store), dict[str, FileSum](), dict[str, FileSum]()
    for source in manifest.sources:
        for part in source.train if split == "train" else source.valid:
            files |= {f"{source.merged}/{name}": file for name, file in part.files.items()}
        origins |= origin_files(open_origins(store, source.origins)) if source.origins else {}
    files |= origins
    if store.is_local and sum(file.size_bytes for file in files.values()) <= _MOST_HASHED_BYTES:
        check_files(store, files, repair_advice(folder))
    elif not all_present(store, origins):
        check_files(store, origins, repair_advice(folder))  # which names the file
    entries = [source.predictions[split].entry for source in manifest.sources if split in source.predictions]
    try:
        check_annotated_sizes(store, entries)
    except DamagedFile as damage:
        raise DamagedFile(f"{damage} {repair_advice(folder)}") from None


@explaining()
def load(
    dir: str | os.PathLike[str],
    split: str = "train",
    *,
    seq_length: int,
    stage: str | None = None,
    seed: int | None = None,
) -> BlendDataset:
    """Open a blend as a dataset of `input_ids`, `labels`, `position_ids`, `document_ids` and `source_id`.

    `dir` is an output folder, a version or a copy. Training data is mixed by weight and shuffled by `seed`, by default
    the blend's `trainer.seed`, or else its `seed`. The split "valid" gives each validation document once. A sample
    holds whole documents of one source, or pieces of long texts, and then padding. With a `teacher`, it also has
    `teacher_ids` and `teacher_logprobs`.
    """
    if split not in _SPLITS:
        raise BlendFileError(f'split={split!r}: expected "train" or "valid".')
    if not isinstance(seq_length, numbers.Integral) or seq_length < 2:
        raise BlendFileError(f"seq_length={seq_length!r}: expected a whole number of 2 or more.")
    if seed is not None and not isinstance(seed, numbers.Integral):
        raise BlendFileError(f"seed={seed!r}: expected a whole number.")
    url = absolute(os.fspath(dir), os.getcwd())
    folder, manifest = _open(url, stage)
    if manifest.teacher and seq_length != manifest.teacher.seq_length:
        computed = manifest.teacher.seq_length
        raise BlendFileError(
            f"seq_length={seq_length}: the teacher read rows of {computed:,} tokens, and its predictions hold for no "
            f"others. Give seq_length={computed}, or change `trainer.seq_length` and run the blend again."
        )
    require_token_output(url, manifest)
    if _SPLITS[split] == "valid" and not any(source.valid for source in manifest.sources):
        raise DataError(f"{redact(url)} has no validation data. Add `validation` to the blend, and run it again.")
    drawn = sum(source.drawn_tokens for source in manifest.sources)
    too_few = f"{redact(url)} draws {counted(drawn, 'token')}, too few for samples of {seq_length:,}. Lower seq_length."
    if _SPLITS[split] == "train" and drawn < seq_length:
        raise DataError(too_few)
    if seed is None:
        seed = manifest.trainer_seed if manifest.trainer_seed and split == "train" else manifest.seed
    dataset = BlendDataset(folder, manifest, _SPLITS[split], int(seq_length), int(seed))
    if not len(dataset):
        no_label = f"No validation document has a trainable token within {seq_length:,} tokens. Raise seq_length."
        raise DataError(too_few if dataset.split == "train" else no_label)
    if unused := [name for name, count in dataset.samples_by_source.items() if not count]:
        why = "the blend draws under half a sample from each. Lower seq_length, or raise the weight"
        why = why if dataset.split == "train" else "no validation document has a label within one. Raise seq_length"
        _log.warning("No sample comes from %s: %s.", some_of(unused), why)
    return dataset
