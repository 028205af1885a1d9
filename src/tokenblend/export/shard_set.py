"""The documents that one numbered series of shards holds, and reading any of them. This runs in the workers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenblend.arrays import Integers, Table, bounds_of
from tokenblend.export.batches import Batch, Export, gather, gather_column
from tokenblend.export.formats.format import ExportFormat
from tokenblend.export.sharding import ShardRule
from tokenblend.export.shuffle import LONGER, PLAIN, SHORTER
from tokenblend.store.columns import COLUMNS
from tokenblend.store.exports import ExportCounts


@dataclass(frozen=True)
class ShardSet:
    """The mixed documents of one split, or of one source's validation set."""

    format: ExportFormat[Any]
    export: Export

    @property
    def shard_rule(self) -> ShardRule:
        return self.format.shard_rule(self.export.split)

    @property
    def columns(self) -> list[str]:
        """Name the columns that the format asks for and that any of its sources has."""
        stored = {name for source in self.export.sources for part in source.parts for name in part.columns}
        return [column.name for column in self.format.columns if column.name in stored]

    def changes(self, batch: Batch) -> NDArray[np.uint8]:
        """Give a bit for each document: the format stores it a token shorter, a token longer or as it is.

        Neighbours nearly always have the same bit, so most sizes follow from the index, without the tokens.
        """
        return np.array([SHORTER, PLAIN, LONGER], np.uint8)[self.format.added_tokens(self.export, batch) + 1]

    def sizes(self, documents: Table) -> NDArray[np.int32]:
        """Give the tokens that each document takes by the rule for shards."""
        changes = documents["changes"]
        is_unknown = np.bitwise_count(changes) > 1
        if is_unknown.any():
            changes[is_unknown] = self.changes(self.read(documents[is_unknown]))
        sizes = self.row_lengths(documents).astype(np.int32)
        sizes[changes == LONGER] += 1
        sizes[changes == SHORTER] -= 1
        return sizes

    def row_lengths(self, documents: Table) -> Integers:
        """Give the documents' lengths once they are padded."""
        lengths, row_tokens = documents["length"], self.shard_rule.row_tokens
        return np.where(lengths > 0, row_tokens, 0) if row_tokens else lengths

    def read(self, documents: Table) -> Batch:
        """Read what the shuffle listed, but for the documents that are dropped."""
        documents = documents if documents["length"].all() else documents[documents["length"] > 0]
        sources, lengths = self.export.sources, documents["length"]
        parts = [part for source in sources for part in source.parts]
        files = bounds_of(np.array([len(source.parts) for source in sources]))[documents["source"]] + documents["part"]
        starts = documents["offset_tokens"]
        ids = gather([f"{part.prefix}.bin" for part in parts], parts[0].dtype, files, starts, lengths)
        columns = {name: gather_column(COLUMNS[name], parts, files, starts, lengths) for name in self.columns}
        document_ids = np.zeros(len(documents), np.uint64)
        for number, source in enumerate(sources):
            if source.document_ids and (is_own := documents["source"] == number).any():
                document_ids[is_own] = source.document_ids.ids(documents["number"][is_own])
        return Batch(lengths, ids, columns, documents["source"], documents["number"], documents["start"], document_ids)


def add_counts(counts: Sequence[ExportCounts], documents: Table, batch: Batch) -> None:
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
        "truncated_tokens": np.where(is_kept, cut_off, 0),
        "dropped": ~is_kept,
        "dropped_tokens": np.where(is_kept, 0, cut_off),
    }
    for name, amount in amounts.items():
        sums = np.bincount(documents["source"], amount)
        for source in np.flatnonzero(sums).tolist():
            setattr(counts[source], name, getattr(counts[source], name) + int(sums[source]))
