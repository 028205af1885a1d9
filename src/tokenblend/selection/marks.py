"""What masks need of a segment's records, beyond its chunk: which match `where`, and which hold benchmark items.

Each finding is a memo of its own, apart from the chunk, so a new filter or benchmark reads again and tokenizes nothing.
"""

from collections import Counter
from typing import TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from tokenblend.documents.identity import contents_of
from tokenblend.documents.where import compile_filter
from tokenblend.fs.folder import Folder
from tokenblend.hashing import checksum
from tokenblend.selection.benchmarks import Benchmarks, load_benchmarks
from tokenblend.sources.large_lines import SpooledLines, blocks_of
from tokenblend.sources.record_lines import count_lines
from tokenblend.sources.segments import OddRows, Segment, TokenRows
from tokenblend.store.chunks import Tally
from tokenblend.store.options import Recipe

T = TypeVar("T")


class FilterMarks(msgspec.Struct):
    matching: int
    packed_unmatched: bytes
    """The lines of the records that do not match."""
    packed_unreadable: bytes
    """The lines that are not valid JSON."""
    lines: int
    input_bytes: int
    first_line: int | None
    odd_rows: OddRows | None = None

    @property
    def unmatched(self) -> NDArray[np.uint32]:
        return np.frombuffer(self.packed_unmatched, "<u4")

    @property
    def is_void(self) -> bool:
        """Whether the segment holds nothing that is worth tokenizing or reporting."""
        return not self.matching and not self.packed_unreadable


class HitMarks(msgspec.Struct):
    hits: list[tuple[int, int]]
    """Line and item."""


def mark_filter(where: str, data: bytes, segment: Segment) -> FilterMarks:
    """Mark the records of a segment. `data` is its `filter_lines`."""
    groups: tuple[list[int], ...] = ([], [], [])
    for before, block in blocks_of(data):
        first_line = None if segment.first_line is None else segment.first_line + before
        for group, lines in zip(groups, compile_filter(where).sort_lines(block, first_line), strict=True):
            group += [before + line for line in lines] if before else lines
    matching, *others = groups
    unmatched, unreadable = (np.array(lines, "<u4").tobytes() for lines in others)
    place = (segment.input_bytes, segment.first_line, segment.odd_rows)
    return FilterMarks(len(matching), unmatched, unreadable, count_lines(data), *place)


def matching_lines(segment: Segment, where: str) -> tuple[bytes | TokenRows, int]:
    """Give a segment with the records that do not match left blank, and how many those are."""
    data, unmatched = segment.load(), compile_filter(where).sort_lines(segment.filter_lines(), segment.first_line)[1]
    assert isinstance(data, bytes)
    lines = data.split(b"\n")
    for line in unmatched:
        lines[line] = b""
    return b"\n".join(lines), len(unmatched)


def mark_hits(benchmarks: Benchmarks, data: bytes | SpooledLines | TokenRows, recipe: Recipe) -> HitMarks:
    assert not isinstance(data, TokenRows)
    hits = []
    for before, block in blocks_of(data):
        lines = list(contents := contents_of(block, recipe, Tally()))
        hits += [(before + lines[text], item) for text, item in load_benchmarks(benchmarks).find([*contents.values()])]
    return HitMarks(hits)


def read_marks(folder: Folder, name: str, kind: type[T]) -> T | None:
    raw = folder.read_if_there(name) or b""
    is_intact = raw[:32] == checksum(raw[32:]).encode()
    return msgspec.msgpack.decode(raw[32:], type=kind) if is_intact else None


def write_marks(folder: Folder, name: str, marks: FilterMarks | HitMarks) -> None:
    raw = msgspec.msgpack.encode(marks)
    folder.write(name, checksum(raw).encode(), raw, durable=False)


def with_unmatched_as_filtered(tally: Tally, marks: FilterMarks, document_lines: NDArray[np.uint32]) -> Tally:
    """Count bad records that do not match `where` as filtered: nobody asked for them."""
    if not (bad := tally.dropped.get("bad")):
        return tally
    unmatched = np.setdiff1d(marks.unmatched, document_lines)
    listed = [
        one
        for one, is_out in zip(tally.bad, np.isin([one.line for one in tally.bad], unmatched), strict=True)
        if not is_out
    ]
    # A chunk lists only so many. The unmatched lines after the last listed stand for the rest.
    unlisted = min(bad - len(tally.bad), int(np.count_nonzero(unmatched > tally.bad[-1].line)))
    moved = len(tally.bad) - len(listed) + unlisted
    dropped = +(Counter(tally.dropped) + Counter(filtered=moved) - Counter(bad=moved))
    return msgspec.structs.replace(tally, dropped=dict(dropped), bad=listed)
