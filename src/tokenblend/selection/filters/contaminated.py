"""`decontaminate`: documents that hold an item of a benchmark."""

import msgspec

from tokenblend.hashing import key_of
from tokenblend.selection.benchmarks.stored import Benchmarks, load_benchmarks
from tokenblend.selection.filters.filter import (
    Answer,
    ChunkFacts,
    Records,
    TextFilter,
    pack_lines,
    texts_by_line,
    unpack_lines,
)
from tokenblend.selection.filters.where import Where
from tokenblend.store.options import Recipe


class Hit(msgspec.Struct, array_like=True):
    """A document of a chunk that holds a benchmark's item."""

    document: int
    line: int
    id: int
    item: int
    is_dropped: bool


class _ItemsFound(Answer):
    items: list[tuple[int, int, bool]]
    """Each with its record's line, its number, and whether its benchmark drops the record."""


class Contaminated(TextFilter, frozen=True):
    reason = "contaminated"
    answer_type = _ItemsFound
    benchmarks: Benchmarks

    def key(self) -> str:
        return key_of(self.reason, self.version, self.benchmarks.key)

    def examine(self, records: Records, recipe: Recipe) -> Answer:
        benchmarks = load_benchmarks(self.benchmarks)
        found = []
        for texts in texts_by_line(records, recipe):
            lines = list(texts)
            for number, item in benchmarks.find(list(texts.values())):
                found.append((lines[number], item, benchmarks.items[item].is_dropped))
        return _ItemsFound(pack_lines([line for line, _, is_dropped in found if is_dropped]), found)


def hits_in(chunk: ChunkFacts) -> list[Hit]:
    """List the items found in those records that became documents and match `where`."""
    found, matches = chunk.answers.get(Contaminated), chunk.answers.get(Where)
    if not isinstance(found, _ItemsFound) or not found.items:
        return []
    unwanted = set(unpack_lines(matches.packed_dropped).tolist()) if matches else set()
    documents = {line: number for number, line in enumerate(chunk.index.lines.tolist()) if line not in unwanted}
    return [
        Hit(documents[line], line, int(chunk.index.text_hashes[documents[line]]), item, is_dropped)
        for line, item, is_dropped in found.items
        if line in documents
    ]
