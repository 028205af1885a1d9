"""The chunks that a source consumed, in input order, and where their lines lie in their files."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from tokenblend.fs.filesystems import is_local
from tokenblend.fs.spill import Spool
from tokenblend.limits import LIMITS
from tokenblend.selection.choose import DocumentSelection
from tokenblend.selection.fetch import FetchedChunk
from tokenblend.sources.files import InputFile
from tokenblend.sources.readers.jsonl import count_lines_between
from tokenblend.store.chunks import Tally
from tokenblend.store.origins import ChunkOrigin, OriginFile
from tokenblend.store.records import BadLine, Pick
from tokenblend.wording import legible

_COUNT_LINES_WITHIN_BYTES = 256 << 20
_Row = tuple[FetchedChunk, Pick | None, Pick | None]
"""A consumed chunk, and what training and validation picked at its place."""
PlacedPicks = Spool[tuple[Pick, ChunkOrigin]]


@dataclass(frozen=True)
class Consumed:
    """A listing, and the chunks that were consumed of it."""

    files: Sequence[InputFile]
    train: DocumentSelection
    valid: DocumentSelection
    splits: tuple[str, ...]
    """Those that come from this listing."""

    def by_file(self) -> Iterator[tuple[InputFile, Iterator[_Row]]]:
        """Go through the chunks in input order. One that both splits consumed comes as training saw it."""
        groups = itertools.groupby(self._rows(), lambda row: row[0].place.file)
        return ((self.files[number], rows) for number, rows in groups)

    def _rows(self) -> Iterator[_Row]:
        has_train, has_valid = "train" in self.splits, "valid" in self.splits
        for train, valid in self.train.beside(self.valid):
            if one := (has_train and train) or (has_valid and valid):
                yield one.chunk, train.pick if train else None, valid.pick if valid else None


def place_picks(inputs: list[Consumed]) -> dict[str, PlacedPicks]:
    """Pair each split's picks, in input order, with their chunks' places in their files."""
    found = {split: Spool(tuple[Pick, ChunkOrigin]) for split in ("train", "valid")}
    for consumed in inputs:
        has_train, has_valid = "train" in consumed.splits, "valid" in consumed.splits and consumed.valid.tokens
        for input_file, rows in consumed.by_file():
            file = OriginFile(legible(input_file.name), input_file.shown, input_file.size_bytes)
            lines_before, next_slot = 0, 0
            for chunk, train, valid in rows:
                first, slot = chunk.memo.first_line, chunk.place.slot
                if first is None and slot == next_slot:
                    first = lines_before
                for split, pick in (("train", has_train and train), ("valid", has_valid and valid)):
                    if pick:
                        origin = ChunkOrigin(file, slot * LIMITS.chunk_bytes, first, pick.key, pick.documents)
                        found[split].append((pick, origin))
                if first is not None:
                    lines_before, next_slot = first + chunk.summary.tally.lines, slot + 1
    return found


def place_lines(
    consumed: Consumed, lines_of: Callable[[FetchedChunk, Pick | None, Pick | None], list[tuple[int, str]]]
) -> Iterator[tuple[InputFile, Tally, BadLine]]:
    """Turn the lines that `lines_of` picks in each chunk, each with a reason, into lines of their files."""
    for file, rows in consumed.by_file():
        lines_before, next_slot = 0, 0
        for chunk, train, valid in rows:
            place, first, tally = chunk.place, chunk.memo.first_line, chunk.summary.tally
            lines = lines_of(chunk, train, valid)
            if first is None and place.slot == next_slot:
                first = lines_before
            if first is None and lines:
                first = _count_lines(
                    file, next_slot * LIMITS.chunk_bytes, lines_before, place.slot * LIMITS.chunk_bytes
                )
            for line, reason in lines:
                after_byte = place.slot * LIMITS.chunk_bytes if first is None else None
                yield file, tally, BadLine(legible(file.name), (first or 0) + line + 1, reason, after_byte)
            if first is not None:
                lines_before, next_slot = first + tally.lines, place.slot + 1


def _count_lines(file: InputFile, start: int, lines_before_start: int, end: int) -> int | None:
    """Count the lines that start before byte `end`, where finding out is cheap."""
    if not is_local(file.url) or end > _COUNT_LINES_WITHIN_BYTES:
        return None
    with open(file.url, "rb") as stream:
        return lines_before_start + count_lines_between(stream, start, end)
