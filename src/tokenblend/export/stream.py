"""Reads any part of an export's documents from the merged files. This runs in the workers."""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenblend.arrays import Integers, bounds_of
from tokenblend.export.batches import Batch, Export, gather, gather_column
from tokenblend.export.formats.format import ExportFormat
from tokenblend.export.sharding import ShardExtent, ShardRule
from tokenblend.export.shuffle import LONGER, PLAIN, SHORTER, Span, Table, documents_in
from tokenblend.limits import LIMITS
from tokenblend.store.columns import COLUMNS
from tokenblend.store.exports import ExportCounts


@dataclass(frozen=True)
class Stream:
    """The mixed documents of one split, or of one source's validation set."""

    format: ExportFormat[Any]
    export: Export

    @property
    def shard_rule(self) -> ShardRule:
        return self.format.shard_rule(self.export.split)

    @property
    def columns(self) -> list[str]:
        """Name the columns that the format asks for and that a source of the stream has."""
        stored = {name for source in self.export.sources for part in source.parts for name in part.columns}
        return [column.name for column in self.format.columns if column.name in stored]

    def kinds(self, batch: Batch) -> NDArray[np.uint8]:
        """Give a bit for each document: the format stores it a token shorter, a token longer or as it is.

        Nearly all blocks have one kind, so the sizes of their documents follow from the index, without the tokens.
        """
        return np.array([SHORTER, PLAIN, LONGER], np.uint8)[self.format.added_tokens(self.export, batch) + 1]

    def sizes(self, span: Span) -> NDArray[np.int32]:
        """Give the tokens that each of a span's documents takes by the rule for shards."""
        documents = documents_in(span, self.export.sources)
        kinds = documents["kinds"]
        if (is_unknown := np.bitwise_count(kinds) > 1).any():
            kinds[is_unknown] = self.kinds(self.read(documents[is_unknown]))
        return (self.row_lengths(documents) + (kinds == LONGER) - (kinds == SHORTER)).astype(np.int32)

    def row_lengths(self, documents: Table) -> Integers:
        """Give the documents' lengths once they are padded."""
        lengths, row_tokens = documents["length"], self.shard_rule.row_tokens
        return np.where(lengths > 0, row_tokens, 0) if row_tokens else lengths

    def read(self, documents: Table) -> Batch:
        """Read what `documents_in` listed, but for the documents that are dropped."""
        documents = documents if documents["length"].all() else documents[documents["length"] > 0]
        sources, lengths = self.export.sources, documents["length"]
        parts = [part for source in sources for part in source.parts]
        files = bounds_of(np.array([len(source.parts) for source in sources]))[documents["source"]] + documents["part"]
        starts = documents["offset_tokens"]
        ids = gather([f"{part.prefix}.bin" for part in parts], parts[0].dtype, files, starts, lengths)
        columns = {name: gather_column(COLUMNS[name], parts, files, starts, lengths) for name in self.columns}
        return Batch(lengths, ids, columns, documents["source"], documents["number"], documents["start"])


class _Held(NamedTuple):
    numbers: range
    documents: Table
    batch: Batch
    indexes: Integers
    """Each document's index in the batch, which lacks the dropped ones."""


def _add_counts(counts: Sequence[ExportCounts], documents: Table, batch: Batch) -> None:
    """Add documents to the counts of their sources. `batch` has those that are not dropped."""
    is_kept, cut_off = documents["length"] > 0, documents["cut_off"]
    trainable = documents["length"].copy()
    if batch.mask is not None and len(batch):
        trainable[is_kept] = np.add.reduceat(batch.mask, batch.bounds[:-1], dtype=np.int32)
    amounts = {
        "documents": is_kept & (documents["start"] == 0),
        "tokens": documents["length"],
        "trainable_tokens": trainable,
        "truncated": is_kept & (cut_off > 0),
        "truncated_tokens": is_kept * cut_off,
        "dropped": ~is_kept,
        "dropped_tokens": ~is_kept * cut_off,
    }
    for name, amount in amounts.items():
        sums = np.bincount(documents["source"], amount)
        for source in np.flatnonzero(sums).tolist():
            setattr(counts[source], name, getattr(counts[source], name) + int(sums[source]))


class ShardReader:
    """Reads the documents of consecutive shards. It holds one span at a time, and reads each once."""

    def __init__(self, stream: Stream, spans: Sequence[tuple[range, Span]], extents: Sequence[ShardExtent]) -> None:
        """Each span comes with the numbers of its documents in the stream."""
        self._stream, self._spans = stream, spans
        self._wanted = range(extents[0].first, extents[-1].stop + extents[-1].splits_last)
        self._held: _Held | None = None

    def batches(self, extent: ShardExtent, counts: Sequence[ExportCounts]) -> Iterator[Batch]:
        """Yield the documents that a shard has any of, and count those that end in it."""
        for documents, batch in self._between(extent.first, extent.stop):
            _add_counts(counts, documents, batch)
            if len(batch):
                yield batch
        yield from (batch for _, batch in self._between(extent.stop, extent.stop + extent.splits_last))

    def _between(self, first: int, stop: int) -> Iterator[tuple[Table, Batch]]:
        while first < stop:
            numbers, documents, batch, indexes = self._span_with(first)
            own = slice(first - numbers.start, min(stop, numbers.stop) - numbers.start)
            starts = bounds_of(self._stream.row_lengths(documents[own]))[:-1] // LIMITS.batch_tokens
            cuts = own.start + np.flatnonzero(np.diff(starts, prepend=-1, append=-1))
            for start, end in itertools.pairwise(cuts.tolist()):
                yield documents[start:end], batch[indexes[start] : indexes[end]]
            first = numbers.stop

    def _span_with(self, number: int) -> _Held:
        if self._held is None or number not in self._held.numbers:
            numbers, span = self._spans[bisect.bisect_right(self._spans, number, key=lambda one: one[0].stop)]
            own = range(max(numbers.start, self._wanted.start), min(numbers.stop, self._wanted.stop))
            documents = documents_in(span, self._stream.export.sources)[own.start - numbers.start :][: len(own)]
            self._held = _Held(own, documents, self._stream.read(documents), bounds_of(documents["length"] > 0))
        return self._held
