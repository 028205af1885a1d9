"""`where`: the one filter that runs before tokenizing, so that a segment with no match is never tokenized.

Its answer is cached by the segment's address in its file, and not by chunk: a table's chunk holds only the content.
"""

import itertools
from collections import Counter

import msgspec
import numpy as np
from numpy.typing import NDArray

from tokenblend.documents.encode import encode_segment
from tokenblend.documents.findings import can_stop
from tokenblend.selection.filters.expression import Gaps, SortedLines, compile_filter
from tokenblend.selection.filters.filter import Answer, RecordFilter, Records, pack_lines, unpack_lines
from tokenblend.sources.record_lines import MAPPED_OUT, blocks_of, count_lines
from tokenblend.sources.segments import OddRows, Segment, TokenRows
from tokenblend.store.chunks import ChunkIndex, Finding, Tally
from tokenblend.store.options import Recipe


class Matches(Answer):
    """Which of a segment's records match. It drops the unmatched, and after them the lines that are not valid JSON."""

    matching: int
    unreadable: int
    lines: int
    gaps: Gaps
    input_bytes: int
    first_line: int | None
    odd_rows: OddRows | None
    """These three are the segment's, which may have no chunk, and so no other memo."""
    matching_tally: Tally | None = None
    """Of the matching records alone, where the chunk's tally does not say which of its records it speaks of."""
    mapped_out: int = 0

    @property
    def unmatched(self) -> NDArray[np.uint32]:
        dropped = unpack_lines(self.packed_dropped)
        return dropped[: len(dropped) - self.unreadable]

    @property
    def is_void(self) -> bool:
        """Whether the segment holds nothing that is worth tokenizing or reporting."""
        return not self.matching and not self.unreadable

    def needs_recount(self, tally: Tally) -> bool:
        """Tell whether records that could stop the run may be among the unmatched, and the tally does not list them."""
        is_unlisted = tally.dropped.get("bad", 0) > len(tally.bad) or any(map(can_stop, tally.findings))
        return is_unlisted and len(self.unmatched) > 0

    def recount(self, records: Records, recipe: Recipe) -> Tally:
        return encode_segment(_blanked(records, self.unmatched.tolist()), recipe, cross_check=False).index.tally

    def tally(self, index: ChunkIndex | None) -> Tally:
        """Count the records that did not become documents as filtered if they do not match: nobody asked for them."""
        if index is None:
            tally = Tally(
                self.lines, dict(+Counter({Where.reason: len(self.unmatched), "mapped_out": self.mapped_out}))
            )
        elif self.matching_tally:
            exact = self.matching_tally
            unmatched = Counter({Where.reason: len(np.setdiff1d(self.unmatched, index.lines))})
            dropped = dict(Counter(exact.dropped) + unmatched)
            tally = msgspec.structs.replace(index.tally, dropped=dropped, bad=exact.bad, findings=exact.findings)
        else:
            tally = self._without_unmatched_bad(index.tally)
        if not self.gaps.undecided:
            return tally
        undecided = Finding(self.gaps.undecided, self.gaps.first_line, self.gaps.first_field)
        return msgspec.structs.replace(tally, findings=tally.findings | {"undecided": undecided})

    def _without_unmatched_bad(self, tally: Tally) -> Tally:
        if not tally.bad:
            return tally
        is_unmatched = np.isin([record.line for record in tally.bad], self.unmatched)
        moved = int(is_unmatched.sum())
        dropped = Counter(tally.dropped) + Counter({Where.reason: moved}) - Counter(bad=moved)
        bad = list(itertools.compress(tally.bad, ~is_unmatched))
        return msgspec.structs.replace(tally, dropped=dict(dropped), bad=bad)


class FieldFilter(RecordFilter, frozen=True):
    """Reads records' fields before they are tokenized. A source has at most one."""

    answer_type = Matches

    @property
    def fields(self) -> tuple[str, ...] | None:
        """Those at the top of a record that it reads. None means all."""
        raise NotImplementedError

    def examine(self, filter_lines: bytes, segment: Segment) -> Matches:
        raise NotImplementedError


class Where(FieldFilter, frozen=True):
    reason = "filtered"
    expression: str

    @property
    def fields(self) -> tuple[str, ...] | None:
        return fields_read_by(self.expression)

    def examine(self, filter_lines: bytes, segment: Segment) -> Matches:
        matching, unmatched, unreadable, gaps = 0, b"", b"", Gaps()
        for lines_before, block in blocks_of(filter_lines):
            lines = _sort_lines(self.expression, block, segment, lines_before)
            matching += len(lines.matching)
            unmatched += pack_lines(lines.unmatched, lines_before)
            unreadable += pack_lines(lines.unreadable, lines_before)
            gaps = gaps.then(lines.gaps, lines_before)
        return Matches(
            packed_dropped=unmatched + unreadable,
            matching=matching,
            unreadable=len(unpack_lines(unreadable)),
            lines=count_lines(filter_lines),
            gaps=gaps,
            input_bytes=segment.input_bytes,
            first_line=segment.first_line,
            odd_rows=segment.odd_rows,
            mapped_out=filter_lines.count(MAPPED_OUT),
        )


def fields_read_by(where: str | None) -> tuple[str, ...] | None:
    """Give the `filter_fields` with which to open a file."""
    return compile_filter(where).fields if where else ()


def matching_lines(segment: Segment, where: str | None) -> tuple[bytes | TokenRows, int]:
    """Give a segment with the records that do not match left blank, and how many those are."""
    records = segment.load()
    if not where:
        return records, 0
    unmatched = _sort_lines(where, segment.filter_lines(), segment).unmatched
    return _blanked(records, unmatched), len(unmatched)


def _sort_lines(where: str, block: bytes, segment: Segment, lines_before: int = 0) -> SortedLines:
    first_line = None if segment.first_line is None else segment.first_line + lines_before
    return compile_filter(where, segment.content_fields).sort_lines(block, first_line, segment.partition_fields)


def _blanked(records: Records, blank_lines: list[int]) -> bytes:
    assert not isinstance(records, TokenRows)
    lines = (records if isinstance(records, bytes) else records.whole()).split(b"\n")
    for line in blank_lines:
        lines[line] = b""
    return b"\n".join(lines)
