"""Counts where every record that a selection read went, and finds the lines of those that a run must speak of."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tokenblend.documents.findings import describe_finding, too_many_bad_bytes, too_many_bad_records
from tokenblend.errors import DataError
from tokenblend.fs.filesystems import is_local
from tokenblend.fs.folder import Folder
from tokenblend.fs.spill import DiskList
from tokenblend.limits import LIMITS
from tokenblend.selection.benchmarks.stored import Item
from tokenblend.selection.fetch import FetchedChunk
from tokenblend.selection.filters.filter import NOT_SAMPLED
from tokenblend.selection.filters.in_validation import InValidation
from tokenblend.selection.take import ConsumedChunk, DocumentSelection
from tokenblend.sources.files import InputFile
from tokenblend.sources.readers.jsonl import count_lines_between
from tokenblend.store.chunks import read_chunk
from tokenblend.store.origins import ChunkOrigin, OriginFile
from tokenblend.store.records import BadLine, BenchmarkHit, Counts, NearPair, SelectionRow, SourceFinding, ends_of
from tokenblend.wording import legible

_COUNT_LINES_WITHIN_BYTES = 256 << 20
RowsWithOrigins = DiskList[tuple[SelectionRow, ChunkOrigin]]
MOST_LISTED = 10_000
_NOTABLE_LENGTHS = 10
"""A bad line as long as so many average records may be a hole."""


class ChunkUse(NamedTuple):
    """A consumed chunk, and the row that each split's selection has for its address."""

    chunk: FetchedChunk
    train: SelectionRow | None
    valid: SelectionRow | None


class _FileLines:
    """Follows a file's consumed chunks in input order, to know at which line of the file each begins.

    Some readers know that. In JSON Lines, it is known only if all the lines before were read.
    """

    def __init__(self, file: InputFile) -> None:
        self.file = file
        self.start_bytes = 0
        self.first_line: int | None = None
        """These two are of the current chunk."""
        self._chunk_lines = 0
        self._counted_bytes = self._counted_lines = 0
        """So many lines start in the file's first so many bytes."""

    def move_to(self, chunk: FetchedChunk) -> None:
        if self.first_line is not None:
            self._counted_bytes = self.start_bytes + LIMITS.chunk_bytes
            self._counted_lines = self.first_line + self._chunk_lines
        self.start_bytes = chunk.address.range_start * LIMITS.chunk_bytes
        self.first_line, self._chunk_lines = chunk.memo.first_line, chunk.summary.tally.lines
        if self.first_line is None and self.start_bytes == self._counted_bytes:
            self.first_line = self._counted_lines

    def locate(self, line: int, reason: str = "") -> BadLine:
        """Turn a line of the current chunk into one of the file. It counts the lines before, where that is cheap."""
        if self.first_line is None and is_local(self.file.url) and self.start_bytes <= _COUNT_LINES_WITHIN_BYTES:
            with open(self.file.url, "rb") as file:
                self.first_line = self._counted_lines + count_lines_between(file, self._counted_bytes, self.start_bytes)
        if self.first_line is None:
            return BadLine(legible(self.file.name), line + 1, reason, after_byte=self.start_bytes)
        return BadLine(legible(self.file.name), self.first_line + line + 1, reason)


@dataclass(frozen=True)
class Consumed:
    """A listing, and the chunks that were consumed of it."""

    files: Sequence[InputFile]
    train: DocumentSelection
    valid: DocumentSelection
    splits: tuple[str, ...]
    """Those that come from this listing."""

    def by_file(self) -> Iterator[tuple[InputFile, Iterator[ChunkUse]]]:
        """Go through the chunks in input order. One that both splits consumed comes as training saw it."""
        for number, uses in itertools.groupby(self._uses(), lambda use: use.chunk.address.file):
            yield self.files[number], uses

    def _uses(self) -> Iterator[ChunkUse]:
        for train, valid in self.train.beside(self.valid):
            if train and "train" in self.splits:
                chunk = train.chunk
            elif valid and "valid" in self.splits:
                chunk = valid.chunk
            else:
                continue
            yield ChunkUse(chunk, train.row if train else None, valid.row if valid else None)


def _with_lines(inputs: list[Consumed]) -> Iterator[tuple[ChunkUse, _FileLines]]:
    """Go through the chunks in input order, each with what locates its lines."""
    for consumed in inputs:
        for file, uses in consumed.by_file():
            lines = _FileLines(file)
            for use in uses:
                lines.move_to(use.chunk)
                yield use, lines


def rows_with_origins(inputs: list[Consumed]) -> dict[str, RowsWithOrigins]:
    """Pair the rows of each split's selection, in input order, with where their chunks lie in their files."""
    found = {split: DiskList(tuple[SelectionRow, ChunkOrigin]) for split in ("train", "valid")}
    for consumed in inputs:
        splits = [split for split in consumed.splits if split == "train" or consumed.valid.tokens]
        for input_file, uses in consumed.by_file():
            file = OriginFile(legible(input_file.name), input_file.shown, input_file.size_bytes)
            lines = _FileLines(input_file)
            for use in uses:
                lines.move_to(use.chunk)
                for split in splits:
                    row = use.train if split == "train" else use.valid
                    if row:
                        place = file, lines.start_bytes, lines.first_line
                        origin = ChunkOrigin(*place, row.key, row.documents, use.chunk.memo.input_checksum)
                        found[split].append((row, origin))
    return found


@dataclass
class Totals:
    """What one pass over the consumed chunks adds up."""

    train: DiskList[SelectionRow] = field(default_factory=lambda: DiskList(SelectionRow))
    valid: DiskList[SelectionRow] = field(default_factory=lambda: DiskList(SelectionRow))
    keys: DiskList[str] = field(default_factory=lambda: DiskList(str))
    """Of the chunks. One comes as often as the input repeats it."""
    dropped: Counter[str] = field(default_factory=Counter)
    skipped: Counter[str] = field(default_factory=Counter)
    """Those of the dropped that were decided one by one, and so were sound documents."""
    records: int = 0
    not_sampled: int = 0
    unreadable: int = 0
    repaired: int = 0
    truncated: int = 0
    input_bytes: int = 0
    """Of training's listing."""
    masked: bool = False
    has_chat: bool = False
    has_bad: bool = False
    has_findings: bool = False

    def add(self, consumed: ConsumedChunk) -> None:
        summary, tally = consumed.chunk.summary, consumed.chunk.summary.tally
        self.not_sampled += summary.documents - (consumed.row.documents if consumed.row else 0)
        self.records += summary.documents
        self.skipped.update(consumed.skipped)
        for reason, documents in (*summary.left_out_documents.items(), *consumed.skipped.items()):
            if documents and reason != NOT_SAMPLED:
                self.dropped[reason] += documents
                self.not_sampled -= documents
        for reason, records in tally.dropped.items():
            self.dropped[reason] += records
            self.records += records
        self.unreadable += summary.unreadable
        self.repaired += tally.repaired
        self.truncated += tally.truncated
        self.masked |= summary.masked
        self.has_chat |= tally.has_chat
        self.has_bad |= bool(tally.bad)
        self.has_findings |= bool(tally.findings)
        if consumed.chunk.memo.key:
            self.keys.append(consumed.chunk.memo.key)


def add_up(train: DocumentSelection, valid: DocumentSelection, own_validation_files: bool) -> Totals:
    """Say where each consumed record went. A chunk that both passes consumed counts as training saw it."""
    totals = Totals()
    for trained, held in train.beside(valid):
        if trained:
            totals.add(trained)
            totals.input_bytes += trained.chunk.memo.input_bytes
            if trained.row:
                totals.train.append(trained.row)
        if held and held.row and valid.tokens:
            totals.valid.append(held.row)
        if held and (own_validation_files or not trained):
            totals.add(held)
            if not own_validation_files:
                totals.input_bytes += held.chunk.memo.input_bytes
        elif held and held.row:  # training's filter leaves out these and their copies, and only copies are dropped
            totals.dropped[InValidation.reason] -= held.row.documents
    return totals


def count(totals: Totals, train: DocumentSelection, valid: DocumentSelection, size_bytes: int) -> Counts:
    return Counts(
        tokens=train.tokens,
        documents=train.documents,
        valid_tokens=valid.tokens,
        records=totals.records,
        held_out=valid.documents,
        not_sampled=totals.not_sampled,
        dropped=dict(sorted((+totals.dropped).items())),
        repaired=totals.repaired,
        truncated=totals.truncated,
        unread_bytes=0 if train.exhausted else max(0, size_bytes - totals.input_bytes),
    )


def check_bad_records(
    counts: Counts, totals: Totals, inputs: list[Consumed], tolerance: float, content_field: str | None
) -> list[BadLine]:
    """Hold the records that match `where` to the tolerance. The unreadable ones match as often as the rest do."""
    found = (
        (lines.file, lines.locate(record.line, record.reason))
        for use, lines in _with_lines(inputs)
        for record in use.chunk.summary.tally.bad
    )
    bad, filtered = counts.dropped.get("bad", 0), counts.dropped.get("filtered", 0) - totals.skipped["filtered"]
    wanted = counts.records - filtered
    if bad - totals.unreadable * filtered / counts.records <= tolerance * wanted:
        holds_holes = bool(notable_bad_bytes(counts, inputs))
        if problem := too_many_bad_bytes(*_weigh_bad_records(counts, inputs), tolerance, holds_holes):
            raise DataError("\n  ".join([problem, *_worst_lines(inputs)]))
        return [line for _, line in itertools.islice(found, MOST_LISTED)]
    first = [(line.place(file.shown), line.reason) for file, line in itertools.islice(found, 3)]
    raise DataError(too_many_bad_records(bad, f"{wanted:,}", tolerance, first, content_field))


def notable_bad_bytes(counts: Counts, inputs: list[Consumed]) -> int:
    """Give the size of the lines that cannot be parsed, or 0 if they are no longer than records tend to be."""
    bad = counts.dropped.get("bad", 0)
    bad_bytes, read_bytes = _weigh_bad_records(counts, inputs) if bad else (0, 0)
    return bad_bytes if bad_bytes * counts.records > _NOTABLE_LENGTHS * bad * read_bytes else 0


def _weigh_bad_records(counts: Counts, inputs: list[Consumed]) -> tuple[int, int]:
    """Count the bytes of the lines that cannot be parsed, and those of all that was read."""
    bad_bytes = read_bytes = 0
    for consumed in inputs:
        for file, uses in consumed.by_file():
            known, left = 0, file.size_bytes
            for chunk, _, _ in uses:
                known += chunk.summary.tally.bad_bytes
                left -= chunk.memo.input_bytes
                read_bytes += chunk.summary.tally.size_bytes or chunk.memo.input_bytes
            # No chunk has the rest of a record that is too large to load. If all was read, it is what the chunks leave.
            rest = max(0, left - known) if known >= LIMITS.record_bytes and not counts.unread_bytes else 0
            bad_bytes += known + rest
            read_bytes += rest
    return bad_bytes, read_bytes


def _worst_lines(inputs: list[Consumed]) -> list[str]:
    """Locate the first few bad records of the chunk that has the most bad bytes."""
    most_bytes = max(use.chunk.summary.tally.bad_bytes for use, _ in _with_lines(inputs))
    for use, lines in _with_lines(inputs):
        tally = use.chunk.summary.tally
        if tally.bad_bytes == most_bytes:
            return [f"{lines.locate(bad.line).place(lines.file.shown)}: {bad.reason}" for bad in tally.bad[:3]]
    return []


def findings(inputs: list[Consumed]) -> list[SourceFinding]:
    """Add up the chunks' findings by kind, and locate the first of each."""
    found: dict[str, SourceFinding] = {}
    for use, lines in _with_lines(inputs):
        for kind, finding in use.chunk.summary.tally.findings.items():
            if kind not in found:
                found[kind] = SourceFinding(kind, 0, lines.locate(finding.line, finding.detail))
            found[kind].count += finding.count
    return [found[kind] for kind in sorted(found)]


def benchmark_hits(inputs: list[Consumed], items: list[Item]) -> tuple[list[BenchmarkHit], dict[str, int]]:
    """List the hits that were dropped and those that were taken all the same, and count documents by benchmark."""
    listed: list[BenchmarkHit] = []
    counts: Counter[str] = Counter()
    for use, lines in _with_lines(inputs):
        summary = use.chunk.summary
        if not summary.hits:
            continue
        is_taken = np.zeros(summary.documents, bool)
        for row in (use.train, use.valid):
            if row and row.key == use.chunk.memo.key:
                is_taken |= row.chosen(summary.documents)
        hits = [hit for hit in summary.hits if hit.is_dropped or is_taken[hit.document]]
        documents = {(items[hit.item].benchmark, hit.document) for hit in hits}
        counts.update(benchmark for benchmark, _ in documents)
        for hit in hits[: MOST_LISTED - len(listed)]:
            item, line = items[hit.item], lines.locate(hit.line)
            listed.append(
                BenchmarkHit(
                    benchmark=item.benchmark,
                    item=item.place,
                    item_text=item.start,
                    file=line.file,
                    row=line.line,
                    after_byte=line.after_byte,
                    id=f"{hit.id:016x}",
                    dropped=hit.is_dropped,
                )
            )
    return listed, dict(sorted(counts.items()))


def near_pairs(consumed: Consumed, chunks: Folder) -> list[NearPair]:
    """Locate the first few documents that training has skipped as near others."""
    hits, found = consumed.train.near_hits, {}
    for use, lines in _with_lines([consumed]) if hits else ():
        for hit in (hit for hit in hits if hit.address == use.chunk.address):
            chunk = read_chunk(chunks, use.chunk.memo.key)
            ids = chunk.documents.where(chunk.index.lines == hit.line).ids
            found[hit] = NearPair(lines.locate(hit.line), ends_of(ids), f"{hit.kept_id:016x}", round(hit.similarity, 2))
    return list(found.values())


def describe_findings(found: list[SourceFinding], records: int) -> list[str]:
    texts = (
        describe_finding(each.kind, each.count, records, each.first.place(each.first.file), each.first.reason)
        for each in found
    )
    return [text for text in texts if text]
