"""Values by a chunk's place. They lie in a temporary file, and memory holds an address for each."""

from array import array
from collections.abc import Iterator, Sequence
from typing import Generic, TypeVar

import msgspec

from tokenblend.fs.spill import Scratch
from tokenblend.sources.files import InputFile
from tokenblend.sources.segments import slot_count

T = TypeVar("T")


class PlaceTable(Generic[T]):
    """A tree of rows in one array: files, then a file's slots, then a slot's segments.

    A row is its length and then its cells. A cell is 0 when empty, a value's address, or minus the start of a row.
    An address stands for a row of that one cell, so that a slot with one segment needs no row of its own.
    """

    def __init__(self, kind: type[T], files: Sequence[InputFile]) -> None:
        self._files, self._scratch, self._cells = files, Scratch(), array("q", [0])
        self._decode = msgspec.msgpack.Decoder(kind).decode

    def _row(self, cell: int) -> Sequence[int]:
        return [cell] if cell >= 0 else self._cells[1 - cell : 1 - cell + self._cells[-cell]]

    def _position(self, parent: int, index: int, expected: int) -> int:
        """Find a cell of the row that the cell at `parent` leads to. A row that is too short moves to the end."""
        cells = self._cells
        if cells[parent] >= 0 or index >= cells[-cells[parent]]:
            row = self._row(cells[parent])
            length = max(index + 1, expected if expected > index else 2 * len(row))
            cells[parent] = -len(cells)
            cells.extend([length, *row])
            cells.frombytes(bytes(cells.itemsize * (length - len(row))))
        return 1 - cells[parent] + index

    def put(self, file: int, slot: int, segment: int, value: T) -> None:
        at = self._position(0, file, len(self._files))
        at = self._position(at, slot, 0 if self._cells[at] else slot_count(self._files[file]))
        if segment or self._cells[at] < 0:
            at = self._position(at, segment, 0)
        self._cells[at] = self._scratch.add(msgspec.msgpack.encode(value))

    def get(self, file: int, slot: int, segment: int) -> T | None:
        cells, cell = self._cells, self._cells[0]
        for index in (file, slot, segment):
            if cell < 0:
                cell = cells[1 - cell + index] if index < cells[-cell] else 0
            elif index:
                return None
        return self._decode(self._scratch.get(cell)) if cell else None

    def of_file(self, file: int) -> Iterator[tuple[int, T]]:
        """Yield a file's values in input order, each with its slot."""
        for slot, cell in enumerate(self._row(self._cells[self._position(0, file, len(self._files))])):
            for address in filter(None, self._row(cell)):
                yield slot, self._decode(self._scratch.get(address))

    def forget(self, file: int) -> None:
        self._cells[self._position(0, file, len(self._files))] = 0
