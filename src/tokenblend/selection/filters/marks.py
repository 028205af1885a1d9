"""What masks need of a segment's records, beyond its chunk: which match `where`, and which hold benchmark items.

Each finding is a memo of its own, apart from the chunk, so a new filter or benchmark reads again and tokenizes nothing.
"""

import itertools
from collections import Counter
from typing import TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from tokenblend.documents.encode import encode_segment
from tokenblend.documents.findings import can_stop
from tokenblend.documents.kinds import contents_of
from tokenblend.fs.folder import Folder
from tokenblend.hashing import checksum
from tokenblend.selection.benchmarks.stored import Benchmarks, load_benchmarks
from tokenblend.selection.filters.expression import Gaps, SortedLines, compile_filter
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
    odd_rows: OddRows | None
    gaps: Gaps
    matching_tally: Tally | None = None
    """Of the matching records alone, where the chunk's tally does not say which of its records it speaks of."""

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


def _sort_lines(where: str, data: bytes, segment: Segment, lines_before: int = 0) -> SortedLines:
    first_line = None if segment.first_line is None else segment.first_line + lines_before
    return compile_filter(where, segment.content_fields).sort_lines(data, first_line, segment.partition_fields)


def mark_filter(where: str, data: bytes, segment: Segment) -> FilterMarks:
    """Mark the records of a segment. `data` is its `filter_lines`."""
    matching, unmatched, unreadable, gaps = 0, b"", b"", Gaps()
    for before, block in blocks_of(data):
        lines = _sort_lines(where, block, segment, before)
        matching += len(lines.matching)
        unmatched += (np.array(lines.unmatched, "<u4") + before).tobytes()
        unreadable += (np.array(lines.unreadable, "<u4") + before).tobytes()
        gaps = gaps.then(lines.gaps, before)
    place = (segment.input_bytes, segment.first_line, segment.odd_rows)
    return FilterMarks(matching, unmatched, unreadable, count_lines(data), *place, gaps)


def matching_lines(segment: Segment, where: str) -> tuple[bytes | TokenRows, int]:
    """Give a segment with the records that do not match left blank, and how many those are."""
    data, unmatched = segment.load(), _sort_lines(where, segment.filter_lines(), segment).unmatched
    return _blanked(data, unmatched), len(unmatched)


def _blanked(data: bytes | SpooledLines | TokenRows, blank_lines: list[int]) -> bytes:
    assert not isinstance(data, TokenRows)
    lines = (data if isinstance(data, bytes) else data.whole()).split(b"\n")
    for line in blank_lines:
        lines[line] = b""
    return b"\n".join(lines)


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


def needs_recount(tally: Tally, marks: FilterMarks) -> bool:
    """Tell whether records that could stop the run may be among the unmatched, and the tally does not list them."""
    is_unlisted = tally.dropped.get("bad", 0) > len(tally.bad) or any(map(can_stop, tally.findings))
    return is_unlisted and bool(marks.packed_unmatched)


def recount(marks: FilterMarks, data: bytes | SpooledLines | TokenRows, recipe: Recipe) -> Tally:
    return encode_segment(_blanked(data, marks.unmatched.tolist()), recipe, cross_check=False).index.tally


def tally_of_matching(tally: Tally, marks: FilterMarks, document_lines: NDArray[np.uint32]) -> Tally:
    """Count the records that did not become documents as filtered if they do not match: nobody asked for them."""
    if exact := marks.matching_tally:
        dropped = Counter(exact.dropped) + Counter(filtered=len(np.setdiff1d(marks.unmatched, document_lines)))
        return msgspec.structs.replace(tally, dropped=dict(dropped), bad=exact.bad, findings=exact.findings)
    if not tally.bad:
        return tally
    is_unmatched = np.isin([record.line for record in tally.bad], marks.unmatched)
    moved = int(is_unmatched.sum())
    dropped = Counter(tally.dropped) + Counter(filtered=moved) - Counter(bad=moved)
    return msgspec.structs.replace(tally, dropped=dict(dropped), bad=list(itertools.compress(tally.bad, ~is_unmatched)))
