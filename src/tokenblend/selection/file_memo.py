"""A disposable record of what reading each file revealed, valid for as long as the file's stamp holds.

In the store it is a log of small files, so that ranks and concurrent runs can add to it without a lock.
"""

import contextlib
import itertools
import operator
import threading
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import msgspec

from tokenblend.fs.folder import TEMPORARY_SUFFIX, Folder
from tokenblend.fs.overlap import ahead, at_once
from tokenblend.fs.owners import unique_name
from tokenblend.fs.spill import DiskTable
from tokenblend.hashing import checksum
from tokenblend.limits import LIMITS
from tokenblend.selection.jobs import ChunkMemo
from tokenblend.sources.files import InputFile
from tokenblend.sources.segments import Layout, ReadRange, read_ranges_of

_SAVE_EVERY_SECONDS = 10
_ITEM_BYTES = 50
"""An item of the log is a chunk's memo, or this much of a layout."""
_COMPACT_ABOVE_FILES = 8
_READS_AT_ONCE = 16


class ChunkAddress(NamedTuple):
    """Where a chunk comes from. Addresses sort in input order."""

    file: int
    """The file's number in its listing."""
    range_start: int = 0
    """Where its read range starts in the file, in units of `LIMITS.chunk_bytes`."""
    number: int = 0
    """How many chunks come before it in that range."""


class RangeMemo(msgspec.Struct, array_like=True):
    """What is known of one read range."""

    chunks: dict[int, ChunkMemo] = {}
    """By their numbers in the range."""
    count: int | None = None
    """How many chunks it has, if only reading it could tell."""

    def joined(self, news: "RangeMemo") -> "RangeMemo":
        return RangeMemo(self.chunks | news.chunks, self.count if news.count is None else news.count)


class _Entry(msgspec.Struct, array_like=True):
    """What a file of the log says of one input file."""

    origin: str
    stamp: str
    layout: Layout | None = None
    ranges: list[tuple[int, RangeMemo]] = []
    """Each after its start."""

    def items(self) -> int:
        layout_items = len(msgspec.msgpack.encode(self.layout)) // _ITEM_BYTES if self.layout else 0
        return layout_items + sum(len(memo.chunks) or 1 for _, memo in self.ranges)


class SourceMemo:
    """What the log says of `files`. Other files' entries are only carried along when the log is compacted."""

    def __init__(self, folder: Folder, files: Iterable[InputFile]) -> None:
        self._files: list[InputFile] = []
        self._numbers: dict[str, int] = {}
        for file in files:
            name = self._name(file)
            if name not in self._numbers:
                self._numbers[name] = len(self._files)
                self._files.append(file)
        self._layouts = DiskTable(Layout)
        self._ranges = DiskTable(tuple[int, RangeMemo])
        """By the address of each one's first chunk."""
        self._range_ends = [0] * len(self._files)
        """By file: no known range starts here or later. It saves asking the table while a file is first read."""
        self._has_layout = bytearray(len(self._files))
        self._is_outdated = bytearray(len(self._files))
        self._latest_layout: tuple[int, Layout | None] = (-1, None)
        self._layout_lock = threading.Lock()
        self._log = _Log(folder)
        self._distinct_items = 0
        for number, entry in self._read_log():
            self._load(number, entry)

    def _name(self, file: InputFile) -> str:
        """Name a file by its URL, which costs no memory, unless it is listed again with another stamp."""
        if file.url in self._numbers and self._files[self._numbers[file.url]].full_stamp != file.full_stamp:
            return f"{file.url}\0{file.full_stamp}"
        return file.url

    def _number(self, file: InputFile) -> int:
        number = self._numbers[file.url]
        return number if self._files[number] is file else self._numbers[self._name(file)]

    def _read_log(self) -> Iterator[tuple[int | None, _Entry]]:
        """Yield the entries, oldest first, each after its file's number if it has one."""
        if not self._log.found_names:
            return
        numbers = {file.origin: number for number, file in enumerate(self._files)}
        for entry in self._log.read():
            yield numbers.get(entry.origin), entry

    def _load(self, number: int | None, entry: _Entry) -> None:
        if number is None:
            self._distinct_items += entry.items()
            return
        self._is_outdated[number] = entry.stamp != self._files[number].full_stamp
        if self._is_outdated[number]:
            self._ranges.delete_between(ChunkAddress(number), ChunkAddress(number + 1))
            self._has_layout[number] = False
            return
        if entry.layout:
            self._keep_layout(number, entry.layout)
        for start, news in entry.ranges:
            self._keep_range(number, start, news)

    def _keep_layout(self, number: int, layout: Layout) -> None:
        if not self._has_layout[number]:
            self._distinct_items += _Entry("", "", layout).items()
        self._layouts.put(number, layout)
        self._has_layout[number], self._latest_layout = True, (number, layout)

    def _keep_range(self, number: int, start: int, news: RangeMemo) -> None:
        if known := self._known_range(number, start):
            self._distinct_items -= len(known.chunks)
            news = known.joined(news)
        self._distinct_items += len(news.chunks)
        self._ranges.put(ChunkAddress(number, start), (start, news))
        self._range_ends[number] = max(self._range_ends[number], start + 1)

    def _known_range(self, number: int, start: int) -> RangeMemo | None:
        found = self._ranges.get(ChunkAddress(number, start)) if start < self._range_ends[number] else None
        return found[1] if found else None

    def _known_ranges(self, number: int) -> list[tuple[int, RangeMemo]]:
        return self._ranges.between(ChunkAddress(number), ChunkAddress(number + 1))

    def has_layout(self, file: InputFile) -> bool:
        return bool(self._has_layout[self._number(file)])

    def layout(self, file: InputFile) -> Layout | None:
        number = self._number(file)
        if not self._has_layout[number]:
            return None
        with self._layout_lock:  # an estimate asks from several threads
            # A file's read ranges are asked for in a row, and its layout may list thousands.
            if self._latest_layout[0] != number:
                self._latest_layout = (number, self._layouts.get(number))
            return self._latest_layout[1]

    def of_range(self, file: InputFile, start: int) -> RangeMemo:
        return self._known_range(self._number(file), start) or RangeMemo()

    def chunks(self, file: InputFile) -> Iterator[ChunkMemo]:
        for _, memo in self._known_ranges(self._number(file)):
            yield from memo.chunks.values()

    def read_bytes(self, file: InputFile) -> int:
        """Count the bytes of the file that need not be read again."""
        known = dict(self._known_ranges(self._number(file)))

        def is_known(read_range: ReadRange) -> bool:
            memo = known.get(read_range.start, RangeMemo())
            count = read_range.segments if memo.count is None else memo.count
            return count is not None and len(memo.chunks) >= count

        layout = self.layout(file)
        if all(map(is_known, read_ranges_of(file, layout) if layout else [ReadRange(0, segments=None)])):
            return file.size_bytes
        return min(file.size_bytes, sum(chunk.input_bytes for memo in known.values() for chunk in memo.chunks.values()))

    def has_outdated(self, file: InputFile) -> bool:
        return bool(self._is_outdated[self._number(file)])

    def add_layout(self, file: InputFile, layout: Layout) -> None:
        self._keep_layout(self._number(file), layout)
        self._log.append(_Entry(file.origin, file.full_stamp, layout))

    def add_range(self, file: InputFile, start: int, news: RangeMemo) -> None:
        self._keep_range(self._number(file), start, news)
        self._log.append_range(file, start, news)

    def save_if_due(self) -> None:
        if time.monotonic() - self._log.saved_at > _SAVE_EVERY_SECONDS:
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
        most_files = _COMPACT_ABOVE_FILES + 2 * self._distinct_items // LIMITS.memo_file_items
        if self._log.unsaved and len(self._log.found_names) > most_files:
            self._log.replace_with(self._all_that_is_known())
        self._log.save()

    def _all_that_is_known(self) -> Iterator[_Entry]:
        of_other_files = DiskTable(_Entry)
        for age, (number, entry) in enumerate(self._read_log()):
            if number is None:
                of_other_files.put((entry.origin, age), entry)
        for _, entries in itertools.groupby(of_other_files, operator.attrgetter("origin")):
            yield from _latest(entries)
        for number, file in enumerate(self._files):
            yield from _in_small_entries(file.origin, file.full_stamp, self.layout(file), self._known_ranges(number))


def _latest(entries: Iterable[_Entry]) -> Iterator[_Entry]:
    """Join one input file's entries since its stamp last changed."""
    origin, stamp, layout = "", "", None
    ranges: dict[int, RangeMemo] = {}
    for entry in entries:
        if entry.stamp != stamp:
            origin, stamp, layout, ranges = entry.origin, entry.stamp, None, {}
        layout = entry.layout or layout
        for start, news in entry.ranges:
            ranges[start] = ranges.get(start, RangeMemo()).joined(news)
    return _in_small_entries(origin, stamp, layout, ranges.items())


def _in_small_entries(
    origin: str, stamp: str, layout: Layout | None, ranges: Iterable[tuple[int, RangeMemo]]
) -> Iterator[_Entry]:
    """Give an entry for each read range, so that a file of the log can end between any two."""
    if layout:
        yield _Entry(origin, stamp, layout)
    for known in ranges:
        yield _Entry(origin, stamp, None, [known])


class _Log:
    """A folder of files that each hold some entries. A file's name has its age and its checksum."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self.found_names = [file.name for file in folder.files() if not file.name.endswith(TEMPORARY_SUFFIX)]
        """The files that were there at the start."""
        self.unsaved: list[_Entry] = []
        self._unsaved_items = 0
        self._latest_file: tuple[InputFile, str, str] | None = None
        self.saved_at = time.monotonic()

    def read(self) -> Iterator[_Entry]:
        count = at_once(self._folder.url, most=_READS_AT_ONCE)
        with ahead(self._folder.read_if_there, self.found_names, count) as contents:
            for name, raw in zip(self.found_names, contents, strict=True):
                if raw and name.endswith(checksum(raw)):
                    yield from msgspec.msgpack.decode(raw, type=list[_Entry])

    def append_range(self, file: InputFile, start: int, news: RangeMemo) -> None:
        # A file's ranges come in a row, and its origin takes a while to work out.
        if self._latest_file is None or self._latest_file[0] is not file:
            self._latest_file = (file, file.origin, file.full_stamp)
        _, origin, stamp = self._latest_file
        self.append(_Entry(origin, stamp, None, [(start, news)]))

    def append(self, entry: _Entry) -> None:
        last = self.unsaved[-1] if self.unsaved else None
        if last and (last.origin, last.stamp) == (entry.origin, entry.stamp) and not entry.layout:
            last.ranges += entry.ranges
        else:
            self.unsaved.append(entry)
        self._unsaved_items += entry.items()
        if self._unsaved_items >= LIMITS.memo_file_items:
            self.save()

    def save(self) -> None:
        if self.unsaved:
            raw = msgspec.msgpack.encode(self.unsaved)
            self._folder.write(f"{time.time_ns()}-{unique_name()}-{checksum(raw)}", raw, durable=False)
        self.unsaved, self._unsaved_items, self.saved_at = [], 0, time.monotonic()

    def replace_with(self, entries: Iterable[_Entry]) -> None:
        """Write the entries in place of the unsaved ones, and then delete the files that were found."""
        self.unsaved, self._unsaved_items = [], 0
        for entry in entries:
            self.append(entry)
        self.save()
        self._folder.delete(*self.found_names)
        self.found_names = []
