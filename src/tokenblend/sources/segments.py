"""Defines how a file is cut, by a rule that depends on that file alone.

A file has one *slot* per 2 MiB of its size. A *read range* covers one or more slots and can be read without the
rest of the file. It yields *segments*, from its start only. Each segment becomes one chunk of the store.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import IO, Any, Protocol

import msgspec
import numpy as np
from numpy.typing import NDArray

from tokenblend.fs.folder import Folder
from tokenblend.limits import LIMITS
from tokenblend.sources.files import InputFile
from tokenblend.sources.record_lines import SpooledLines
from tokenblend.store.options import Reading

EXPANSION = 3.5
"""How much text usually grows when it is decompressed."""


class ReadRange(msgspec.Struct, frozen=True, array_like=True):
    start: int
    size: int = 1
    """These two are in units of `LIMITS.chunk_bytes`."""
    segments: int | None = 1
    """None until the end has been read."""
    expected_segments: float = 1.0
    first: int = 0
    last: int = 0
    """`first` and `last` are the reader's own bounds: row groups, or documents."""


class Layout(msgspec.Struct, frozen=True):
    format: str
    compression: str | None = None
    encoding: str = "utf-8"
    crlf: bool = False
    read_ranges: tuple[ReadRange, ...] | None = msgspec.field(default=None, name="strands")
    """None means one read range of one segment per slot."""


@dataclass(frozen=True)
class TokenRows:
    """Documents that are tokenized already: number i is ids[starts[i]:ends[i]]."""

    ids: NDArray[np.integer]
    starts: NDArray[np.int64]
    ends: NDArray[np.int64]


class OddRows(msgspec.Struct, frozen=True, array_like=True):
    """What a segment's JSON Lines do not show of a table's rows. Its chunk, which other files may share, lacks it."""

    empty: int
    repeated_headers: int
    first_header_line: int
    """Lines count from 0 within the segment."""
    short: int = 0
    """Rows that have the content, but fewer cells than the header."""
    first_short_line: int = 0


@dataclass(frozen=True)
class Segment:
    load: Callable[[], bytes | TokenRows]
    """Text comes as JSON Lines, whatever the file held. Deferred, so that a skipped segment costs little."""
    input_bytes: int
    first_line: int | None
    """The lines or rows before it, where the reader knows."""
    load_filter_fields: Callable[[], bytes] | None = None
    """From a reader that leaves fields out: the fields that `where` reads, line for line with `load`."""
    odd_rows: OddRows | None = None
    load_spooled: Callable[[], bytes | SpooledLines] | None = None
    """From a reader whose segments can be very large: as `load`, but such a one stays in a temporary file."""
    content_fields: tuple[str, ...] = ()
    partition_fields: Mapping[str, str | None] | None = None
    """These two are for `where`: the fields that hold documents, and those that the file's folders give each record."""
    input_checksum: str = ""
    """Under `map`, where `first_line` is unknown: of the file's own lines, by which `trace` knows them again."""

    def load_bounded(self) -> bytes | SpooledLines | TokenRows:
        """Load it without holding a very large one in memory."""
        return (self.load_spooled or self.load)()

    def filter_lines(self) -> bytes:
        data = (self.load_filter_fields or self.load)()
        assert isinstance(data, bytes)
        return data


@dataclass(frozen=True)
class OpenFile:
    file: InputFile
    stream: IO[bytes]
    layout: Layout
    reading: Reading
    filter_fields: tuple[str, ...] | None = ()
    """The top-level fields that `where` reads; None means all. They move no cut, and are in no chunk's key."""
    footers: Folder | None = None
    """Where the footers of the Hub's Parquet files are kept, for the other processes."""
    trims_cells: bool = True
    """Whether a CSV file's `filter_fields` lose the spaces around them."""

    def filtered_among(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if self.filter_fields is None or name in self.filter_fields]


class Reader(Protocol):
    """A module that reads one type of file."""

    def read_ranges(self, opened: OpenFile) -> tuple[ReadRange, ...] | None: ...

    def segments(self, opened: OpenFile, read_range: ReadRange) -> Iterator[Segment]: ...


def slot_count(file: InputFile) -> int:
    return max(1, -(-file.size_bytes // LIMITS.chunk_bytes))


@dataclass(frozen=True)
class _OnePerSlot(Sequence[ReadRange]):
    """Makes each read range when it is asked for: a file of 1 TiB has half a million."""

    slots: range

    def __len__(self) -> int:
        return len(self.slots)

    def __iter__(self) -> Iterator[ReadRange]:
        return map(ReadRange, self.slots)

    def __getitem__(self, index: Any) -> Any:
        return _OnePerSlot(self.slots[index]) if isinstance(index, slice) else ReadRange(self.slots[index])


def read_ranges_of(file: InputFile, layout: Layout) -> Sequence[ReadRange]:
    return _OnePerSlot(range(slot_count(file))) if layout.read_ranges is None else layout.read_ranges


def whole_file(opened: OpenFile) -> tuple[ReadRange, ...]:
    """Make the one read range of a file that can only be read from its start."""
    expansion = EXPANSION if opened.layout.compression else 1.0
    return (
        ReadRange(0, slot_count(opened.file), None, max(1.0, opened.file.size_bytes * expansion / LIMITS.chunk_bytes)),
    )


def loaded(data: bytes | TokenRows, input_bytes: int, first_line: int | None) -> Segment:
    return Segment(lambda: data, input_bytes, first_line)
