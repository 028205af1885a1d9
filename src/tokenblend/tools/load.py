"""`tokenblend.load`: a version as a map-style dataset. It imports neither torch, Prefect nor transformers."""

import bisect
import itertools
import logging
import numbers
import operator
import os
from typing import Any, SupportsIndex, TypedDict

import numpy as np
from numpy.typing import NDArray

from tokenblend.errors import BlendFileError, DataError, explaining, redact
from tokenblend.formats.mixing import Mixture, apportion, sample_start
from tokenblend.fs.checksums import FileSum, check_files
from tokenblend.fs.folder import Folder
from tokenblend.hashing import seed_of
from tokenblend.spec.loading import absolute
from tokenblend.store.keys import parts_key
from tokenblend.store.layout import STAGES
from tokenblend.store.manifest import Manifest, SourceRecord, open_blend, open_version, repair_advice
from tokenblend.wording import counted, some_of

_IGNORED_LABEL = -100
_MOST_HASHED_BYTES = 1 << 30
_SPLITS = {"train": "train", "valid": "valid", "validation": "valid"}


class Sample(TypedDict):
    input_ids: NDArray[np.int64]
    labels: NDArray[np.int64]
    """The id where the token is trained on, else -100. They are not shifted."""
    source_id: int
    """Its source's place in the dataset's `sources`."""


class _ArrayFile:
    """An array in a file: mapped on first use if it is on a disk, and read by ranges otherwise."""

    def __init__(self, folder: Folder, name: str, dtype: str, length: int) -> None:
        self._folder, self._name, self._dtype, self._length = folder, name, np.dtype(dtype), length
        self._mapped: NDArray[np.integer] | None = None
        size, expected = folder.size_bytes(name), length * self._dtype.itemsize
        if size != expected:
            fault = "is missing" if size is None else f"has {size:,} bytes, and should have {expected:,}"
            raise DataError(
                f"{redact(folder.path(name))} {fault}. Run the blend again, or take the version from where it was "
                "made with `tokenblend copy`."
            )

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_mapped": None}

    def read(self, start: int, stop: int) -> NDArray[np.integer]:
        if not self._folder.is_local:
            width = self._dtype.itemsize
            return np.frombuffer(self._folder.read(self._name, start * width, stop * width), self._dtype)
        if self._mapped is None:
            self._mapped = np.asarray(np.memmap(self._folder.path(self._name), self._dtype, "r", shape=self._length))
        return self._mapped[start:stop]


class _SourceTokens:
    """One split of a source, its parts joined."""

    def __init__(self, manifest: Manifest, number: int, source: SourceRecord, split: str, seed: int) -> None:
        parts = source.train if split == "train" else source.valid
        self.number, self.key = number, parts_key(parts)
        # Stages that hold the same tokens, of a source that has run out, must not all begin with the same ones.
        self.seed = seed_of(seed, self.key, *([manifest.stage] if manifest.stage and split == "train" else []))
        self._starts = list(itertools.accumulate((part.tokens for part in parts), initial=0))
        self.tokens = self._starts[-1]
        self._ids, self._masks = [], []
        for part in parts:
            parent, _, name = manifest.prefix(source, part).rpartition("/")
            self._ids.append(_ArrayFile(Folder(parent), f"{name}.bin", source.dtype, part.tokens))
            if source.masked:
                self._masks.append(_ArrayFile(Folder(parent), f"{name}.mask", "u1", part.tokens))

    def read_into(self, ids: NDArray[np.int64], labels: NDArray[np.int64], start: int) -> None:
        """Fill the arrays with the tokens from `start` on. After the last token comes the first."""
        done = 0
        while done < len(ids):
            position = (start + done) % self.tokens
            part = bisect.bisect_right(self._starts, position) - 1
            count, offset = min(len(ids) - done, self._starts[part + 1] - position), position - self._starts[part]
            place = slice(done, done + count)
            labels[place] = ids[place] = self._ids[part].read(offset, offset + count)
            if self._masks:
                labels[place][self._masks[part].read(offset, offset + count) == 0] = _IGNORED_LABEL
            done += count


class BlendDataset:
    """Samples of `seq_length` tokens. Sample i depends only on the version, the split, that length and the seed."""

    def __init__(self, folder: Folder, manifest: Manifest, split: str, seq_length: int, seed: int) -> None:
        self.version, self.split, self.seq_length = manifest.version, split, seq_length
        self.sources = [source.name for source in manifest.sources]
        self.vocabulary_size = manifest.tokenizer.vocabulary_size
        self.tokenizer_folder = folder.path("tokenizer")
        held = [
            _SourceTokens(manifest, number, source, split, seed)
            for number, source in enumerate(manifest.sources)
            if (source.train if split == "train" else source.valid)
        ]
        if split == "train":
            drawn = [manifest.sources[one.number].drawn_tokens for one in held]
            counts = apportion(sum(drawn) // seq_length, drawn)
        else:
            first = {one.key: one for one in reversed(held)}  # sources may share one validation file
            held = [one for one in held if first[one.key] is one]
            counts = [-(-one.tokens // seq_length) for one in held]
        self.samples_by_source = {self.sources[one.number]: count for one, count in zip(held, counts, strict=True)}
        self._held, self._mixture = held, Mixture(counts)

    def __len__(self) -> int:
        return len(self._mixture)

    def __getitem__(self, index: SupportsIndex) -> Sample:
        position = operator.index(index)
        if not -len(self) <= position < len(self):
            raise IndexError(f"Sample {position:,} was asked for, and the dataset has {len(self):,}.")
        number, sample = self._mixture.locate(position % len(self))
        source = self._held[number]
        start = sample_start(sample, self.seq_length, source.tokens, source.seed)
        real = self.seq_length if self.split == "train" else min(self.seq_length, source.tokens - start)
        ids, labels = np.empty(self.seq_length, np.int64), np.empty(self.seq_length, np.int64)
        source.read_into(ids[:real], labels[:real], start)
        ids[real:], labels[real:] = ids[real - 1], _IGNORED_LABEL
        return {"input_ids": ids, "labels": labels, "source_id": source.number}

    def __repr__(self) -> str:
        return f"<version {self.version}, {self.split}: {counted(len(self), 'sample')} of {self.seq_length:,} tokens>"


def _open(url: str, stage: str | None) -> tuple[Folder, Manifest]:
    folder, manifest = open_version(url)
    if manifest.stages and stage is None:
        names = [one.name for one in manifest.stages]
        raise BlendFileError(f"{redact(url)} has stages: {some_of(names, 20)}. Name one, as in stage={names[0]!r}.")
    if not manifest.stages and stage is not None:
        raise BlendFileError(f"{redact(url)} has no stages. Leave out stage={stage!r}.")
    return (folder, manifest) if stage is None else open_blend(f"{url}/{STAGES}/{stage}")


def _check_tokens(folder: Folder, manifest: Manifest, split: str) -> None:
    """Hash a small dataset on a disk. Every process of a trainer opens it, so a larger one is left to `verify`."""
    store, files = Folder(manifest.store), dict[str, FileSum]()
    for source in manifest.sources:
        for part in source.train if split == "train" else source.valid:
            files |= {f"{source.merged}/{name}": file for name, file in part.files.items() if not name.endswith(".idx")}
    if store.is_local and sum(file.size_bytes for file in files.values()) <= _MOST_HASHED_BYTES:
        check_files(store, files, repair_advice(folder))


@explaining()
def load(
    dir: str | os.PathLike[str],
    split: str = "train",
    *,
    seq_length: int,
    stage: str | None = None,
    seed: int | None = None,
) -> BlendDataset:
    """Open a blend as a map-style dataset of `input_ids`, `labels` and `source_id`.

    `dir` is an output folder, a version or a copy. Training data is mixed by weight and shuffled by `seed`, by default
    the blend's. The split "valid" gives each validation token once, and pads each source's last sample.
    """
    if split not in _SPLITS:
        raise BlendFileError(f'split={split!r}: expected "train" or "valid".')
    if not isinstance(seq_length, numbers.Integral) or seq_length < 1:
        raise BlendFileError(f"seq_length={seq_length!r}: expected a whole number of 1 or more.")
    if seed is not None and not isinstance(seed, numbers.Integral):
        raise BlendFileError(f"seed={seed!r}: expected a whole number.")
    url = absolute(os.fspath(dir), os.getcwd())
    folder, manifest = _open(url, stage)
    if _SPLITS[split] == "valid" and not any(source.valid for source in manifest.sources):
        raise DataError(f"{redact(url)} has no validation data. Add `validation` to the blend, and run it again.")
    dataset = BlendDataset(
        folder, manifest, _SPLITS[split], int(seq_length), manifest.seed if seed is None else int(seed)
    )
    _check_tokens(folder, manifest, _SPLITS[split])
    if not len(dataset):
        drawn = counted(sum(source.drawn_tokens for source in manifest.sources), "token")
        raise DataError(f"{redact(url)} draws {drawn}, less than one sample of {seq_length:,}. Lower seq_length.")
    if unused := [name for name, count in dataset.samples_by_source.items() if not count]:
        logging.getLogger(__name__).warning(
            "No sample comes from %s: the blend draws less than %s from each. Lower seq_length, or raise the weight.",
            some_of(unused),
            counted(dataset.seq_length, "token"),
        )
    return dataset
