"""Lists the records that a run must speak of: bad ones, those with a finding, and benchmark hits."""

import itertools
from collections import Counter, deque

import msgspec
import numpy as np

from tokenblend.documents.bad_bytes import too_many_bad_bytes
from tokenblend.documents.findings import describe_finding
from tokenblend.errors import DataError
from tokenblend.limits import LIMITS
from tokenblend.selection.benchmarks import Item
from tokenblend.selection.consumed import Consumed, place_lines
from tokenblend.selection.fetch import FetchedChunk
from tokenblend.selection.jobs import Hit
from tokenblend.store.records import BadLine, BenchmarkHit, Counts, Pick, SourceFinding
from tokenblend.wording import counted

MOST_LISTED = 10_000
_NOTABLE_LENGTHS = 10
"""A bad line as long as so many average records may be a hole."""


def check_bad_records(counts: Counts, unreadable: int, inputs: list[Consumed], tolerance: float) -> list[BadLine]:
    """Hold the records that match `where` to the tolerance. The `unreadable` ones match as often as the rest do."""

    def bad_lines(chunk: FetchedChunk, *_: Pick | None) -> list[tuple[int, str]]:
        return [(bad.line, bad.reason) for bad in chunk.summary.tally.bad]

    found = ((file, line) for one in inputs for file, _, line in place_lines(one, bad_lines))
    bad, filtered = counts.dropped.get("bad", 0), counts.dropped.get("filtered", 0)
    wanted = counts.records - filtered
    if bad - unreadable * filtered / counts.records <= tolerance * wanted:
        holds_holes = bool(notable_bad_bytes(counts, inputs))
        if problem := too_many_bad_bytes(*_weigh_bad_records(counts, inputs), tolerance, holds_holes):
            raise DataError("\n  ".join([problem, *_worst_places(inputs)]))
        return [line for _, line in itertools.islice(found, MOST_LISTED)]
    first = [(line.place(file.shown), line.reason) for file, line in itertools.islice(found, 3)]
    fix = "Set `content_field`" if first[0][1].startswith("no field") and "set `" not in first[0][1] else "Mend them"
    raise DataError(
        f"{counted(bad, 'bad record')} in {wanted:,} is over the tolerance of {tolerance:g}. "
        f"{fix}, or raise `max_bad_fraction` to skip them."
        + "".join(f"\n  {place}: {reason}" for place, reason in first)
    )


def notable_bad_bytes(counts: Counts, inputs: list[Consumed]) -> int:
    """Give the size of the lines that cannot be parsed, or 0 if they are no longer than records tend to be."""
    bad = counts.dropped.get("bad", 0)
    bad_bytes, read_bytes = _weigh_bad_records(counts, inputs) if bad else (0, 0)
    return bad_bytes if bad_bytes * counts.records > _NOTABLE_LENGTHS * bad * read_bytes else 0


def _weigh_bad_records(counts: Counts, inputs: list[Consumed]) -> tuple[int, int]:
    """Count the bytes of the lines that cannot be parsed, and those of all that was read."""
    bad_bytes = read_bytes = 0
    for consumed in inputs:
        for file, rows in consumed.by_file():
            known, left = 0, file.size_bytes
            for chunk, _, _ in rows:
                known, left = known + chunk.summary.tally.bad_bytes, left - chunk.memo.input_bytes
                read_bytes += chunk.summary.tally.size_bytes or chunk.memo.input_bytes
            # No chunk has the rest of a record that is too large to load. If all was read, it is what the chunks leave.
            rest = max(0, left - known) if known >= LIMITS.record_bytes and not counts.unread_bytes else 0
            bad_bytes += known + rest
            read_bytes += rest
    return bad_bytes, read_bytes


def _worst_places(inputs: list[Consumed]) -> list[str]:
    """Place the first few bad records of the chunk that has the most bad bytes."""
    chunks = ((one, row[0]) for one in inputs for _, rows in one.by_file() for row in rows)
    consumed, worst = max(chunks, key=lambda pair: pair[1].summary.tally.bad_bytes)

    def bad_lines(chunk: FetchedChunk, *_: Pick | None) -> list[tuple[int, str]]:
        return [(bad.line, bad.reason) for bad in chunk.summary.tally.bad[:3]] if chunk.place == worst.place else []

    found = place_lines(consumed, bad_lines)
    return [f"{line.place(file.shown)}: {line.reason}" for file, _, line in found]


def findings(inputs: list[Consumed]) -> list[SourceFinding]:
    """Add up the chunks' findings by kind, and place the first of each."""
    totals = Counter[str]()
    firsts: dict[str, BadLine] = {}

    def new_kinds(chunk: FetchedChunk, *_: Pick | None) -> list[tuple[int, str]]:
        tally = chunk.summary.tally
        totals.update({kind: finding.count for kind, finding in tally.findings.items()})
        return [(finding.line, kind) for kind, finding in tally.findings.items() if kind not in firsts]

    for consumed in inputs:
        for _, tally, line in place_lines(consumed, new_kinds):
            firsts[line.reason] = msgspec.structs.replace(line, reason=tally.findings[line.reason].detail)
    return [SourceFinding(kind, totals[kind], firsts[kind]) for kind in sorted(firsts)]


def benchmark_hits(inputs: list[Consumed], items: list[Item]) -> tuple[list[BenchmarkHit], dict[str, int]]:
    """List the hits that were dropped and those that were taken all the same, and count documents by benchmark."""
    listed: list[BenchmarkHit] = []
    counts: Counter[str] = Counter()
    pending: deque[Hit] = deque()

    def noted(chunk: FetchedChunk, *at_place: Pick | None) -> list[tuple[int, str]]:
        picks = [pick for pick in at_place if pick and pick.key == chunk.memo.key]
        is_taken = (
            sum((pick.chosen(chunk.summary.documents) for pick in picks), np.zeros(chunk.summary.documents))
            if chunk.summary.hits
            else ()
        )
        hits = [hit for hit in chunk.summary.hits if hit.is_dropped or is_taken[hit.document]]
        counts.update(benchmark for benchmark, _ in {(items[hit.item].benchmark, hit.document) for hit in hits})
        pending.extend(hits[: MOST_LISTED - len(listed)])
        return [(hit.line, "") for hit in pending]

    for consumed in inputs:
        for _, _, line in place_lines(consumed, noted):
            item = items[(hit := pending.popleft()).item]
            place = (line.file, line.line, line.after_byte)
            listed.append(
                BenchmarkHit(item.benchmark, item.place, item.start, *place, f"{hit.id:016x}", hit.is_dropped)
            )
    return listed, dict(sorted(counts.items()))


def describe_findings(found: list[SourceFinding], records: int) -> list[str]:
    texts = (
        describe_finding(one.kind, one.count, records, one.first.place(one.first.file), one.first.reason)
        for one in found
    )
    return [text for text in texts if text]
