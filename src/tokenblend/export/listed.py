"""Plans and reads the shards of a format that lists their documents itself, as `mixing` does for the others."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from tokenblend.arrays import Table
from tokenblend.export.batches import Batch
from tokenblend.export.rows import Cuts
from tokenblend.export.shard_set import ShardSet, add_counts
from tokenblend.export.sharding import ShardExtent
from tokenblend.store.exports import ExportCounts


@dataclass(frozen=True)
class ListedReader:
    """Reads one shard, as one batch."""

    shard_set: ShardSet
    extents: Sequence[ShardExtent]
    documents: Table

    def batches(self, extent: ShardExtent, counts: Sequence[ExportCounts]) -> Iterator[Batch]:
        batch = self.shard_set.read(self.documents)
        add_counts(counts, self.documents, batch)
        yield batch


@dataclass(frozen=True)
class ListedPlan:
    shard_set: ShardSet

    @property
    def cuts(self) -> list[Cuts]:
        return [Cuts() for _ in self.shard_set.export.sources]

    def _listed(self) -> Iterator[tuple[int, Table]]:
        return enumerate(self.shard_set.format.listed_shards(self.shard_set.export))

    def extents(self) -> Iterator[ShardExtent]:
        first = 0
        for number, documents in self._listed():
            yield ShardExtent(number, first, first + len(documents), int(documents["length"].sum()))
            first += len(documents)

    def readers(self, groups: Iterable[Sequence[ShardExtent]]) -> Iterator[ListedReader]:
        """Give a reader for each shard, since neighbours share no reads."""
        listed = self._listed()
        for extent in itertools.chain.from_iterable(groups):
            documents = next(documents for number, documents in listed if number == extent.number)
            yield ListedReader(self.shard_set, [extent], documents)
