"""A disposable record of what reading each file revealed, valid for as long as the file's stamp holds.

It is a log of small files, so that ranks and concurrent runs can add to it without a lock.
"""

import contextlib
import itertools
import operator
import time
from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import Generic, TypeVar

import msgspec

from tokenblend.fs.folder import TEMPORARY_SUFFIX, Folder
from tokenblend.fs.overlap import ahead, at_once
from tokenblend.fs.owners import unique_name
from tokenblend.fs.spill import Scratch, Spool
from tokenblend.hashing import checksum
from tokenblend.selection.jobs import ChunkMemo
from tokenblend.sources.files import InputFile
from tokenblend.sources.segments import Layout, Strand, slot_count, strands_of

_SAVE_EVERY_SECONDS = 10
_MOST_ITEMS_A_FILE = 20_000
"""An item is a chunk's memo, or as many bytes of a layout."""
_ITEM_BYTES = 50
_COMPACT_ABOVE = 8
_READS_AT_ONCE = 16
T = TypeVar("T")


class StrandMemo(msgspec.Struct, array_like=True):
    chunks: dict[int, ChunkMemo] = {}
    """By segment."""
    count: int | None = None

    def joined(self, news: "StrandMemo") -> "StrandMemo":
        return StrandMemo(self.chunks | news.chunks, self.count if news.count is None else news.count)


class _Entry(msgspec.Struct, array_like=True):
    """What a file of the log says of one input file."""

    origin: str
    stamp: str
    layout: Layout | None = None
    strands: list[tuple[int, StrandMemo]] = []
    """Each with its slot."""


def _items(layout: Layout | None, strands: Iterable[tuple[int, StrandMemo]]) -> int:
    of_layout = len(msgspec.msgpack.encode(layout)) // _ITEM_BYTES if layout else 0
    return of_layout + sum(len(memo.chunks) or 1 for _, memo in strands)


def _latest(entries: Iterable[_Entry]) -> Iterator[_Entry]:
    """Join one input file's entries since its stamp last changed, and give them a strand at a time."""
    origin, stamp, layout = "", "", None
    strands: dict[int, StrandMemo] = {}
    for entry in entries:
        if entry.stamp != stamp:
            origin, stamp, layout, strands = entry.origin, entry.stamp, None, {}
        layout = entry.layout or layout
        for slot, news in entry.strands:
            strands[slot] = strands.get(slot, StrandMemo()).joined(news)
    yield _Entry(origin, stamp, layout)
    yield from (_Entry(origin, stamp, None, [strand]) for strand in strands.items())


class SourceMemo:
    """What the log says of `files`. Other files' entries are only carried along when the log is compacted."""

    def __init__(self, folder: Folder, files: Iterable[InputFile]) -> None:
        self._folder = folder
        self._files: list[InputFile] = []
        self._numbers: dict[str, int] = {}
        for file in files:
            if self._numbers.setdefault(self._name(file), len(self._files)) == len(self._files):
                self._files.append(file)
        self._strands = PlaceTable(StrandMemo, self._files)
        self._layouts, self._layout_addresses = Scratch(), array("q", bytes(8 * len(self._files)))
        self._last_layout: tuple[int, Layout | None] = (0, None)
        self._outdated = bytearray(len(self._files))
        self._unsaved: list[_Entry] = []
        self._unsaved_items = self._distinct_items = 0
        self._saved_at = time.monotonic()
        self._loaded = [file.name for file in folder.files() if not file.name.endswith(TEMPORARY_SUFFIX)]
        for number, entry in self._read_log():
            self._load(number, entry)

    def _name(self, file: InputFile) -> str:
        """Name a file by its URL, which costs no memory, unless it is listed again with another stamp."""
        first = self._files[self._numbers[file.url]] if file.url in self._numbers else file
        return file.url if first is file or first.full_stamp == file.full_stamp else f"{file.url}\0{file.full_stamp}"

    def _number(self, file: InputFile) -> int:
        number = self._numbers[file.url]
        return number if self._files[number] is file else self._numbers[self._name(file)]

    def _read_log(self) -> Iterator[tuple[int | None, _Entry]]:
        """Yield the entries, oldest first, each with its file's number."""
        numbers = {file.origin: number for number, file in enumerate(self._files)} if self._loaded else {}
        with ahead(
            self._folder.read_if_there, self._loaded, at_once(self._folder.url, most=_READS_AT_ONCE)
        ) as contents:
            for name, raw in zip(self._loaded, contents, strict=True):
                if raw and name.endswith(checksum(raw)):
                    for entry in msgspec.msgpack.decode(raw, type=list[_Entry]):
                        yield numbers.get(entry.origin), entry

    def _load(self, number: int | None, entry: _Entry) -> None:
        if number is None:
            self._distinct_items += _items(entry.layout, entry.strands)
            return
        self._outdated[number] = entry.stamp != self._files[number].full_stamp
        if self._outdated[number]:
            self._strands.forget(number)
            self._layout_addresses[number] = 0
            return
        if entry.layout:
            self._keep_layout(number, entry.layout)
        for slot, news in entry.strands:
            self._keep_strand(number, slot, news)

    def _keep_layout(self, number: int, layout: Layout) -> None:
        self._distinct_items += 0 if self._layout_addresses[number] else _items(layout, ())
        self._layout_addresses[number] = self._layouts.add(msgspec.msgpack.encode(layout))

    def _keep_strand(self, number: int, slot: int, news: StrandMemo) -> None:
        if known := self._strands.get(number, slot, 0):
            self._distinct_items -= len(known.chunks)
            news = known.joined(news)
        self._distinct_items += len(news.chunks)
        self._strands.put(number, slot, 0, news)

    def has_layout(self, file: InputFile) -> bool:
        return bool(self._layout_addresses[self._number(file)])

    def layout(self, file: InputFile) -> Layout | None:
        address, last = self._layout_addresses[self._number(file)], self._last_layout
        if address != last[0]:  # a file's strands are asked for in a row, and its layout may list thousands
            layout = msgspec.msgpack.decode(self._layouts.get(address), type=Layout) if address else None
            self._last_layout = last = (address, layout)
        return last[1]

    def strand(self, file: InputFile, slot: int) -> StrandMemo:
        return self._strands.get(self._number(file), slot, 0) or StrandMemo()

    def chunks(self, file: InputFile) -> Iterator[ChunkMemo]:
        return (chunk for _, memo in self._strands.of_file(self._number(file)) for chunk in memo.chunks.values())

    def read_bytes(self, file: InputFile) -> int:
        """Count the bytes of the file that need not be read again."""

        def is_known(strand: Strand) -> bool:
            memo = self.strand(file, strand.slot)
            count = strand.segments if memo.count is None else memo.count
            return count is not None and len(memo.chunks) >= count

        layout = self.layout(file)
        if all(map(is_known, strands_of(file, layout) if layout else [Strand(0, segments=None)])):
            return file.size_bytes
        return min(file.size_bytes, sum(chunk.input_bytes for chunk in self.chunks(file)))

    def has_outdated(self, file: InputFile) -> bool:
        return bool(self._outdated[self._number(file)])

    def add_layout(self, file: InputFile, layout: Layout) -> None:
        self._keep_layout(self._number(file), layout)
        self._log(file, layout, [])

    def add_strand(self, file: InputFile, slot: int, news: StrandMemo) -> None:
        self._keep_strand(self._number(file), slot, news)
        self._log(file, None, [(slot, news)])

    def _log(self, file: InputFile, layout: Layout | None, strands: list[tuple[int, StrandMemo]]) -> None:
        self._append(_Entry(file.origin, file.full_stamp, layout, strands))

    def _append(self, entry: _Entry) -> None:
        last = self._unsaved[-1] if self._unsaved else None
        if last and (last.origin, last.stamp) == (entry.origin, entry.stamp) and not entry.layout:
            last.strands += entry.strands
        else:
            self._unsaved.append(entry)
        self._unsaved_items += _items(entry.layout, entry.strands)
        if self._unsaved_items >= _MOST_ITEMS_A_FILE:
            self._write()

    def _write(self) -> None:
        if self._unsaved:
            raw = msgspec.msgpack.encode(self._unsaved)
            self._folder.write(f"{time.time_ns()}-{unique_name()}-{checksum(raw)}", raw, durable=False)
            self._unsaved, self._unsaved_items = [], 0

    def save_if_due(self) -> None:
        if time.monotonic() - self._saved_at > _SAVE_EVERY_SECONDS:
            self.save()

    @contextlib.contextmanager
    def saved_afterwards(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            with contextlib.suppress(Exception):  # the first error is the one to report
                self.save()
            raise
        self.save()

    def save(self) -> None:
        if self._unsaved and len(self._loaded) > _COMPACT_ABOVE + 2 * self._distinct_items // _MOST_ITEMS_A_FILE:
            self._compact()
        self._write()
        self._saved_at = time.monotonic()

    def _compact(self) -> None:
        """Write all that is known, and then delete the files that said it."""
        self._unsaved, self._unsaved_items = [], 0
        origin = operator.attrgetter("origin")
        others = Spool(_Entry, (entry for number, entry in self._read_log() if number is None), origin)
        for _, entries in itertools.groupby(others, origin):
            for entry in _latest(entries):
                self._append(entry)
        for number, file in enumerate(self._files):
            if layout := self.layout(file):
                self._log(file, layout, [])
            for strand in self._strands.of_file(number):
                self._log(file, None, [strand])
        self._write()
        self._folder.delete(*self._loaded)
        self._loaded = []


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
