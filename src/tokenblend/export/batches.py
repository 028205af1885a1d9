"""What the formats' writers are given: an export's sources, and its documents as arrays."""

import functools
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from tokenblend.arrays import Integers, bounds_of
from tokenblend.errors import redact
from tokenblend.export.rows import RowRule
from tokenblend.fs.checksums import DamagedFile
from tokenblend.fs.folder import Folder
from tokenblend.fs.overlap import ahead, at_once

_GAP_BYTES = 64 << 10
"""Up to this much is read and thrown away to save a request."""
_REQUEST_BYTES = 2 << 20


class Vocabulary(msgspec.Struct, frozen=True):
    size: int
    delimiter_id: int
    pad_id: int
    eos_id: int
    tokenizer_name: str


class MergedPart(msgspec.Struct, frozen=True):
    """A .bin/.idx pair, described so fully that reading it takes no look at its header."""

    prefix: str
    dtype: str
    masked: bool
    documents: int
    """Its sequences, which an export takes for documents: an empty document has none, and a split one several."""


class SourceTokens(msgspec.Struct, frozen=True):
    parts: list[MergedPart]
    tokens: int
    drawn_tokens: int
    """What goes beyond `tokens` comes from further passes."""
    eod_id: int | None
    """The token that was appended to its texts."""
    identity: str
    """A hash of its tokens. It seeds the shuffle, so that names and paths do not."""
    name: str
    share_tokens: int
    """What its weight asks for. `drawn_tokens` may be more, so that its last document is kept."""
    rows: RowRule | None
    """None if the format has no rows."""
    most_overshoot: int | None = None
    """If its last text would pass `drawn_tokens` by more than this, the text is cut there."""


@dataclass
class Export:
    """Tells a writer where its files go, and collects what it counts."""

    folder: Folder
    vocabulary: Vocabulary
    masked: bool
    seed: int
    has_budget: bool
    split: str
    split_sources: list[str]
    """The names of all the split's sources."""
    sources: list[SourceTokens]
    """Those that are mixed into these files."""
    counts: Counter[str] = field(default_factory=Counter)


@dataclass(frozen=True)
class Batch:
    ids: NDArray[np.integer]
    mask: NDArray[np.uint8] | None
    """1 where the token is trained on; None means everywhere."""
    lengths: Integers
    sources: Integers
    """Each document's place in `Export.sources`."""
    numbers: Integers
    """Each document's place in its source's split, from 0. Empty documents are not counted."""
    starts: Integers
    """Where each starts in that document, of which it may be one piece."""

    def __len__(self) -> int:
        return len(self.lengths)

    @functools.cached_property
    def bounds(self) -> Integers:
        """Give where each document starts, and where the last one ends."""
        return bounds_of(self.lengths)

    def __getitem__(self, documents: slice) -> "Batch":
        first, stop, _ = documents.indices(len(self))
        tokens = slice(self.bounds[first], self.bounds[stop])
        mask = None if self.mask is None else self.mask[tokens]
        return self._with(self.ids[tokens], mask, documents)

    def take(self, order: NDArray[np.integer]) -> "Batch":
        """Give the documents at these places, of which there is at least one."""
        spans = list(map(slice, self.bounds[order].tolist(), self.bounds[order + 1].tolist()))
        ids = np.concatenate([self.ids[span] for span in spans])
        mask = None if self.mask is None else np.concatenate([self.mask[span] for span in spans])
        return self._with(ids, mask, order)

    def _with(
        self, ids: NDArray[np.integer], mask: NDArray[np.uint8] | None, at: slice | NDArray[np.integer]
    ) -> "Batch":
        return Batch(ids, mask, self.lengths[at], self.sources[at], self.numbers[at], self.starts[at])

    def padded(self, lengths: Integers, pad_id: int) -> "Batch":
        """Lengthen the documents with tokens that are not trained on."""
        runs = np.column_stack([self.lengths, lengths - self.lengths]).ravel()
        is_own = np.repeat(np.tile([True, False], len(self)), runs)
        ids, mask = np.full(len(is_own), pad_id, np.int32), np.zeros(len(is_own), np.uint8)
        ids[is_own], mask[is_own] = self.ids, 1 if self.mask is None else self.mask
        return replace(self, ids=ids, mask=mask, lengths=lengths)

    def whole_mask(self) -> NDArray[np.uint8]:
        return np.ones(len(self.ids), np.uint8) if self.mask is None else self.mask

    def target_mask(self) -> NDArray[np.uint8]:
        """Shift the mask so that entry i covers predicting token i + 1. A document's last entry is 0."""
        shifted = np.ones(len(self.ids), np.uint8)
        if self.mask is not None:
            shifted[:-1] = self.mask[1:]
        shifted[self.bounds[1:] - 1] = 0
        return shifted


class Rows(NamedTuple):
    """Documents as a file stores them."""

    batch: Batch
    bounds: Integers
    """The first document of each row, and the count of all. In a plain stream, each document is a row."""


def row_each(batch: Batch) -> Rows:
    return Rows(batch, np.arange(len(batch) + 1))


def _joined(batches: Sequence[Batch]) -> Batch:
    masks = [one.mask for one in batches if one.mask is not None]
    return Batch(
        np.concatenate([one.ids for one in batches]),
        np.concatenate(masks) if masks else None,
        np.concatenate([one.lengths for one in batches]),
        np.concatenate([one.sources for one in batches]),
        np.concatenate([one.numbers for one in batches]),
        np.concatenate([one.starts for one in batches]),
    )


def regroup(batches: Iterable[Batch], tokens: int) -> Iterator[Batch]:
    """Yield the same documents in batches that each end with the document that brings it to `tokens`."""
    held: list[Batch] = []
    room = tokens
    for batch in batches:
        while len(batch.ids) >= room:
            stop = int(np.searchsorted(batch.bounds, room))
            yield _joined([*held, batch[:stop]])
            batch, held, room = batch[stop:], [], tokens
        if len(batch):
            held.append(batch)
            room -= len(batch.ids)
    if held:
        yield _joined(held)


def read_exactly(path: str, start_bytes: int, end_bytes: int) -> bytes:
    folder, _, name = path.rpartition("/")
    if len(data := Folder(folder).read(name, start_bytes, end_bytes)) != end_bytes - start_bytes:
        raise DamagedFile(f"{redact(path)} is cut off.")
    return data


def gather(
    paths: Sequence[str | None], dtype: str, files: Integers, starts: Integers, lengths: Integers, header_bytes: int = 0
) -> NDArray[np.integer]:
    """Join the stretches of `lengths` items at `starts` of `paths[files]`. Without a path, the items are ones."""
    width, bounds = np.dtype(dtype).itemsize, bounds_of(lengths)
    joined = np.empty(bounds[-1], dtype)
    if not len(files):
        return joined
    order = np.lexsort((starts, files))
    files, begins, targets = files[order], header_bytes + starts[order] * width, bounds[order] * width
    sizes = lengths[order] * width
    is_apart = (begins[1:] - (begins + sizes)[:-1] > _GAP_BYTES) | (np.diff(begins // _REQUEST_BYTES) != 0)
    firsts = np.flatnonzero(np.append(True, is_apart | (np.diff(files) != 0)))
    ends = np.maximum.reduceat(begins + sizes, firsts)

    def read(request: tuple[int, int, int]) -> memoryview:
        file, begin, end = request
        path = paths[file]
        return memoryview(read_exactly(path, begin, end) if path else np.ones((end - begin) // width, dtype).tobytes())

    requests = zip(files[firsts].tolist(), begins[firsts].tolist(), ends.tolist(), strict=True)
    counts = np.diff(firsts, append=len(files))
    copies = zip(targets.tolist(), (begins - np.repeat(begins[firsts], counts)).tolist(), sizes.tolist(), strict=True)
    into = joined.view(np.uint8).data
    with ahead(read, requests, at_once(next(filter(None, paths)))) as contents:
        for data, count in zip(contents, counts.tolist(), strict=True):
            for target, begin, size in itertools.islice(copies, count):
                into[target : target + size] = data[begin : begin + size]
    return joined
