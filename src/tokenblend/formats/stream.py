"""Reads any part of an export's stream of documents from the merged files. This runs in the workers."""

import bisect
import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenblend.formats.batches import Batch, Integers, bounds_of
from tokenblend.formats.blocks import Table
from tokenblend.formats.documents import Export
from tokenblend.formats.exports import ExportFormat, export_format
from tokenblend.formats.gathering import gather
from tokenblend.formats.interleave import Span, documents_in
from tokenblend.formats.sharding import ShardPlace, ShardRule
from tokenblend.formats.truncation import add_counts, is_dropped, truncated_lengths
from tokenblend.spec.outputs import ExportOptions
from tokenblend.store.exports import ExportCounts

_BATCH_TOKENS = 1 << 20
_SHORTER, PLAIN, _LONGER, _DROPPED = 1, 2, 4, 8
ANY_KIND = _SHORTER | PLAIN | _LONGER | _DROPPED


@dataclass(frozen=True)
class Stream:
    """The mixed documents of one split, or of one source's validation set."""

    format_name: str
    options: ExportOptions
    export: Export

    @property
    def format(self) -> ExportFormat[Any]:
        return export_format(self.format_name)

    @property
    def shard_rule(self) -> ShardRule:
        return self.format.shard_rule(self.options, self.export.split)

    @property
    def longest(self) -> int | None:
        return self.format.longest_document(self.options)

    def kinds(self, batch: Batch) -> NDArray[np.uint8]:
        """Give a bit for each document: the format drops it, or stores it a token shorter, a token longer or as it is.

        Nearly all blocks have one kind, so the sizes of their documents follow from the index, without the tokens.
        """
        added = self.format.added_tokens(self.export, batch) if self.format.added_tokens else 0
        kinds = np.array([_SHORTER, PLAIN, _LONGER], np.uint8)[added + 1]
        return np.where(is_dropped(batch, self.longest), np.uint8(_DROPPED), kinds)

    def sizes(self, span: Span) -> NDArray[np.int32]:
        """Give the tokens that each of a span's documents takes by the rule for shards."""
        documents = documents_in(span, self.export.sources)
        kinds = documents["kinds"]
        if (is_unknown := np.bitwise_count(kinds) > 1).any():
            kinds[is_unknown] = self.kinds(self.read(documents[is_unknown]))
        sizes = self.row_lengths(documents) + (kinds == _LONGER) - (kinds == _SHORTER)
        return np.where(kinds == _DROPPED, 0, sizes).astype(np.int32)

    def row_lengths(self, documents: Table) -> Integers:
        """Give the documents' lengths once they are cut or padded."""
        if row_tokens := self.shard_rule.row_tokens:
            return np.full(len(documents), row_tokens)
        return truncated_lengths(documents["length"], self.longest)

    def read(self, documents: Table) -> Batch:
        """Read documents that `documents_in` listed, each as far as a row holds it."""
        sources, lengths = self.export.sources, truncated_lengths(documents["length"], self.longest)
        parts = [part for source in sources for part in source.parts]
        files = bounds_of(np.array([len(source.parts) for source in sources]))[documents["source"]] + documents["part"]
        read = functools.partial(gather, files=files, starts=documents["offset_tokens"], lengths=lengths)
        ids = read([f"{part.prefix}.bin" for part in parts], parts[0].dtype)
        masks = [f"{part.prefix}.mask" if part.masked else None for part in parts]
        mask = read(masks, "u1").view(np.uint8) if self.format.carries_masks and any(masks) else None
        return Batch(ids, mask, lengths, documents["source"], documents["number"])


class ShardReader:
    """Reads the documents of consecutive shards. It holds one span at a time, and reads each once."""

    def __init__(self, stream: Stream, spans: Sequence[tuple[range, Span]], places: Sequence[ShardPlace]) -> None:
        """Each span comes with the numbers of its documents in the stream."""
        self._stream, self._spans = stream, spans
        self._wanted = range(places[0].first, places[-1].stop + places[-1].splits_last)
        self._held: tuple[range, Table, Batch] | None = None

    def batches(self, place: ShardPlace, counts: Sequence[ExportCounts]) -> Iterator[Batch]:
        """Yield the documents that a shard has any of, and count those that end in it."""
        for documents, batch in self._between(place.first, place.stop):
            dropped = is_dropped(batch, self._stream.longest)
            add_counts(counts, batch, documents["length"], dropped)
            if not dropped.all():
                yield batch.take(np.flatnonzero(~dropped)) if dropped.any() else batch
        yield from (batch for _, batch in self._between(place.stop, place.stop + place.splits_last))

    def _between(self, first: int, stop: int) -> Iterator[tuple[Table, Batch]]:
        while first < stop:
            numbers, documents, batch = self._span_with(first)
            own = slice(first - numbers.start, min(stop, numbers.stop) - numbers.start)
            starts = bounds_of(self._stream.row_lengths(documents[own]))[:-1] // _BATCH_TOKENS
            cuts = own.start + np.flatnonzero(np.diff(starts, prepend=-1, append=-1))
            for start, end in itertools.pairwise(cuts.tolist()):
                yield documents[start:end], batch[start:end]
            first = numbers.stop

    def _span_with(self, number: int) -> tuple[range, Table, Batch]:
        if self._held is None or number not in self._held[0]:
            numbers, span = self._spans[bisect.bisect_right(self._spans, number, key=lambda one: one[0].stop)]
            own = range(max(numbers.start, self._wanted.start), min(numbers.stop, self._wanted.stop))
            documents = documents_in(span, self._stream.export.sources)[own.start - numbers.start :][: len(own)]
            self._held = (own, documents, self._stream.read(documents))
        return self._held
