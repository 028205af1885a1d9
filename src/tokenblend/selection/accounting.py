"""Counts where every record that a selection read went, and places those that a run must speak of."""

import itertools
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import msgspec
import numpy as np

from tokenblend.documents.bad_bytes import too_many_bad_bytes
from tokenblend.documents.findings import describe_finding
from tokenblend.errors import DataError
from tokenblend.fs.filesystems import is_local
from tokenblend.fs.spill import Spool
from tokenblend.limits import LIMITS
from tokenblend.selection.benchmarks.stored import Item
from tokenblend.selection.fetch import FetchedChunk
from tokenblend.selection.jobs import Hit
from tokenblend.selection.take import ConsumedChunk, DocumentSelection
from tokenblend.selection.used import IN_OTHER_STAGE
from tokenblend.selection.validation import IN_VALIDATION, LEFT_FOR_TRAINING
from tokenblend.sources.files import InputFile
from tokenblend.sources.readers.jsonl import count_lines_between
from tokenblend.store.chunks import Tally
from tokenblend.store.origins import ChunkOrigin, OriginFile
from tokenblend.store.records import BadLine, BenchmarkHit, Counts, Pick, SourceFinding
from tokenblend.wording import counted, legible

_COUNT_LINES_WITHIN_BYTES = 256 << 20
_Row = tuple[FetchedChunk, Pick | None, Pick | None]
"""A consumed chunk, and what training and validation picked at its place."""
PlacedPicks = Spool[tuple[Pick, ChunkOrigin]]
MOST_LISTED = 10_000
_NOTABLE_LENGTHS = 10
"""A bad line as long as so many average records may be a hole."""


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


@dataclass
class Totals:
    """What one pass over the consumed chunks adds up."""

    train: Spool[Pick] = field(default_factory=lambda: Spool(Pick))
    valid: Spool[Pick] = field(default_factory=lambda: Spool(Pick))
    keys: Spool[str] = field(default_factory=lambda: Spool(str, key=str))
    """Sorted, and a key comes once for each place that gave it."""
    dropped: Counter[str] = field(default_factory=Counter)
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

    def add(self, one: ConsumedChunk) -> None:
        summary, tally = one.chunk.summary, one.chunk.summary.tally
        self.not_sampled += summary.documents - (one.pick.documents if one.pick else 0)
        self.records += summary.documents
        for reason, documents in (summary.covered_documents | {"duplicate": one.duplicates}).items():
            if documents and reason not in (LEFT_FOR_TRAINING, IN_OTHER_STAGE):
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
        if one.chunk.memo.key:
            self.keys.append(one.chunk.memo.key)


def add_up(train: DocumentSelection, valid: DocumentSelection, own_validation_files: bool) -> Totals:
    """Say where each consumed record went. A chunk that both passes consumed counts as training saw it."""
    totals = Totals()
    for trained, held in train.beside(valid):
        if trained:
            totals.add(trained)
            totals.input_bytes += trained.chunk.memo.input_bytes
            if trained.pick:
                totals.train.append(trained.pick)
        if held and held.pick and valid.tokens:
            totals.valid.append(held.pick)
        if held and (own_validation_files or not trained):
            totals.add(held)
            totals.input_bytes += 0 if own_validation_files else held.chunk.memo.input_bytes
        elif held and held.pick:  # training's mask covers these and their copies, and only copies are dropped
            totals.dropped[IN_VALIDATION] -= held.pick.documents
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
