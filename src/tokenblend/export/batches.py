"""What the formats' writers are given: an export's sources, and its documents as arrays."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from tokenblend.arrays import Integers, bounds_of
from tokenblend.errors import redact
from tokenblend.export.rows import RowRule
from tokenblend.fs.checksums import DamagedFile
from tokenblend.fs.folder import Folder
from tokenblend.fs.overlap import ahead, at_once
from tokenblend.store.annotations import PredictionReader
from tokenblend.store.columns import LOSS_MASK, Column, Documents, Values, joined_columns
from tokenblend.store.document_ids import DocumentIds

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
    columns: list[str]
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
    keeps_order: bool = False
    """Whether it is shuffled already, so that its first pass is in input order."""
    document_ids: DocumentIds | None = None
    """None unless the format names documents."""
    predictions: PredictionReader | None = None
    """None unless the format carries the blend's teacher."""
    drawn_documents: int | None = None
    """Under a budget in documents: how many an export holds. `drawn_tokens` then only sizes the work."""

    @property
    def drawn(self) -> int:
        """How much an export holds of it, in the unit by which the sources are mixed."""
        return self.drawn_documents or self.drawn_tokens

    @property
    def passes(self) -> float:
        return self.drawn_tokens / max(self.tokens, 1)


@dataclass
class Export:
    """Tells a writer where its files go, and collects what it counts."""

    folder: Folder
    vocabulary: Vocabulary
    columns: list[str]
    """Those that any source has, in either split."""
    seed: int
    has_budget: bool
    split: str
    split_sources: list[str]
    """The names of all the split's sources."""
    sources: list[SourceTokens]
    """Those that are mixed into these files."""
    counts: Counter[str] = field(default_factory=Counter)

    @property
    def masked(self) -> bool:
        return LOSS_MASK.name in self.columns


@dataclass(frozen=True)
class Batch(Documents):
    """Documents of an export, with where each comes from. It has the columns that the format asks for, if stored."""

    sources: Integers
    """Each document's number in `Export.sources`."""
    numbers: Integers
    """Each document's number in its source's split, from 0. Empty documents are not counted."""
    starts: Integers
    """Where each starts in that document, of which it may be one piece."""
    document_ids: NDArray[np.uint64]
    """Zeros unless the format names documents."""

    def _subset(self, documents: slice | NDArray[Any], tokens_of: Callable[[Values], Values]) -> Self:
        return replace(
            super()._subset(documents, tokens_of),
            sources=self.sources[documents],
            numbers=self.numbers[documents],
            starts=self.starts[documents],
            document_ids=self.document_ids[documents],
        )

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
    """The first document of each row, and the count of all. A format without rows has one for each document."""


def row_each(batch: Batch) -> Rows:
    return Rows(batch, np.arange(len(batch) + 1))


def _joined(batches: Sequence[Batch]) -> Batch:
    return Batch(
        lengths=np.concatenate([batch.lengths for batch in batches]),
        ids=np.concatenate([batch.ids for batch in batches]),
        columns=joined_columns(batches),
        sources=np.concatenate([batch.sources for batch in batches]),
        numbers=np.concatenate([batch.numbers for batch in batches]),
        starts=np.concatenate([batch.starts for batch in batches]),
        document_ids=np.concatenate([batch.document_ids for batch in batches]),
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
    data = Folder(folder).read(name, start_bytes, end_bytes)
    if len(data) != end_bytes - start_bytes:
        raise DamagedFile(f"{redact(path)} is cut off.")
    return data


def gather_column(
    column: Column, parts: Sequence[MergedPart], files: Integers, starts: Integers, lengths: Integers
) -> Values:
    """Join a column's values for the `lengths` tokens at `starts` of `parts[files]`, or its fill if they lack it."""
    paths = [part.prefix + column.suffix if column.name in part.columns else None for part in parts]
    return gather(paths, column.token_dtype, files, starts, lengths, fill=column.full(1, column.fill).tobytes())


def gather(
    paths: Sequence[str | None],
    dtype: str | np.dtype,
    files: Integers,
    starts: Integers,
    lengths: Integers,
    header_bytes: int = 0,
    fill: bytes = b"",
) -> Values:
    """Join the stretches of `lengths` items at `starts` of `paths[files]`. Without a path, every item is `fill`."""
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
        return memoryview(read_exactly(path, begin, end) if path else fill * ((end - begin) // width))

    requests = zip(files[firsts].tolist(), begins[firsts].tolist(), ends.tolist(), strict=True)
    counts = np.diff(firsts, append=len(files))
    copies = zip(targets.tolist(), (begins - np.repeat(begins[firsts], counts)).tolist(), sizes.tolist(), strict=True)
    into = joined.reshape(-1).view(np.uint8).data
    with ahead(read, requests, at_once(next(filter(None, paths)))) as contents:
        for data, count in zip(contents, counts.tolist(), strict=True):
            for target, begin, size in itertools.islice(copies, count):
                into[target : target + size] = data[begin : begin + size]
    return joined
