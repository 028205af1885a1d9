"""Where every consumed record went, and where the bad ones are."""

import itertools
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence

import msgspec
import numpy as np

from tokenblend.documents.bad_bytes import too_many_bad_bytes
from tokenblend.documents.findings import describe_finding
from tokenblend.errors import DataError
from tokenblend.fs.filesystems import is_local
from tokenblend.selection.benchmarks import Item
from tokenblend.selection.choose import DocumentSelection
from tokenblend.selection.fetch import FetchedChunk
from tokenblend.selection.jobs import Hit
from tokenblend.selection.order import Place
from tokenblend.selection.used import IN_OTHER_STAGE
from tokenblend.selection.validation import IN_VALIDATION, LEFT_FOR_TRAINING
from tokenblend.sources.files import InputFile
from tokenblend.sources.readers.jsonl import count_lines_between
from tokenblend.sources.segments import CHUNK_BYTES, MAX_RECORD_BYTES
from tokenblend.store.chunks import Tally
from tokenblend.store.origins import ChunkOrigin, OriginFile
from tokenblend.store.records import BadLine, BenchmarkHit, Counts, Pick, SourceFinding
from tokenblend.wording import counted, legible

MOST_BAD_LISTED = 10_000
_NOTABLE_LENGTHS = 10
"""A bad line as long as so many average records may be a hole."""
_COUNT_LINES_WITHIN_BYTES = 256 << 20
Consumed = tuple[Sequence[InputFile], dict[Place, FetchedChunk]]


def count(
    train: DocumentSelection, valid: DocumentSelection, inputs: list[Consumed], own_validation_files: bool
) -> Counts:
    """Say where each consumed record went. A chunk that both passes consumed counts as training saw it."""
    shared = set() if own_validation_files else valid.consumed.keys() & train.consumed.keys()
    passes = [(train, place) for place in train.consumed] + [(valid, place) for place in valid.consumed.keys() - shared]
    dropped: Counter[str] = Counter()
    records = not_sampled = repaired = truncated = 0
    for selection, place in passes:
        summary, pick = selection.consumed[place].summary, selection.picks.get(place)
        masked = Counter(summary.covered_documents | {"duplicate": selection.duplicates.get(place, 0)})
        del masked[LEFT_FOR_TRAINING], masked[IN_OTHER_STAGE]
        not_sampled += summary.documents - masked.total() - (pick.documents if pick else 0)
        if (
            place in shared and place in valid.picks
        ):  # its mask covers these and their copies, and only copies are dropped
            masked[IN_VALIDATION] -= valid.picks[place].documents
        dropped.update(masked)
        dropped.update(summary.tally.dropped)
        records += summary.documents + sum(summary.tally.dropped.values())
        repaired, truncated = repaired + summary.tally.repaired, truncated + summary.tally.truncated
    files, consumed = inputs[0]
    unread = sum(file.size_bytes for file in files) - sum(chunk.memo.input_bytes for chunk in consumed.values())
    return Counts(
        tokens=train.tokens,
        documents=train.documents,
        valid_tokens=valid.tokens,
        records=records,
        held_out=valid.documents,
        not_sampled=not_sampled,
        dropped=dict(sorted((+dropped).items())),
        repaired=repaired,
        truncated=truncated,
        unread_bytes=0 if train.exhausted else max(0, unread),
    )


def check_bad_records(counts: Counts, inputs: list[Consumed], tolerance: float) -> list[BadLine]:
    def bad_lines(chunk: FetchedChunk) -> list[tuple[int, str]]:
        return [(bad.line, bad.reason) for bad in chunk.summary.tally.bad]

    found = ((file, line) for one in inputs for file, _, line in _place_lines(*one, bad_lines))
    bad = counts.dropped.get("bad", 0)
    if bad <= tolerance * counts.records:
        if bad and (problem := too_many_bad_bytes(*_weigh_bad_records(counts, inputs), tolerance)):
            raise DataError("\n  ".join([problem, *_worst_places(inputs)]))
        return [line for _, line in itertools.islice(found, MOST_BAD_LISTED)]
    first = [(line.place(file.shown), line.reason) for file, line in itertools.islice(found, 3)]
    fix = "Set `content_field`" if first[0][1].startswith("no field") and "set `" not in first[0][1] else "Mend them"
    raise DataError(
        f"{counted(bad, 'bad record')} in {counts.records:,} is over the tolerance of {tolerance:g}. "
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
    for files, consumed in inputs:
        for number, places in itertools.groupby(sorted(consumed), lambda place: place.file):
            chunks = [consumed[place] for place in places]
            known = sum(chunk.summary.tally.bad_bytes for chunk in chunks)
            # No chunk has the rest of a record that is too large to load. If all was read, it is what the chunks leave.
            left = files[number].size_bytes - sum(chunk.memo.input_bytes for chunk in chunks)
            rest = max(0, left - known) if known >= MAX_RECORD_BYTES and not counts.unread_bytes else 0
            bad_bytes += known + rest
            read_bytes += rest + sum(chunk.summary.tally.size_bytes or chunk.memo.input_bytes for chunk in chunks)
    return bad_bytes, read_bytes


def _worst_places(inputs: list[Consumed]) -> list[str]:
    """Place the first few bad records of the chunk that has the most bad bytes."""
    worst = max(
        (one for _, consumed in inputs for one in consumed.values()), key=lambda one: one.summary.tally.bad_bytes
    )

    def bad_lines(chunk: FetchedChunk) -> list[tuple[int, str]]:
        return [(bad.line, bad.reason) for bad in chunk.summary.tally.bad[:3]] if chunk is worst else []

    found = (placed for one in inputs for placed in _place_lines(*one, bad_lines))
    return [f"{line.place(file.shown)}: {line.reason}" for file, _, line in found]


def findings(inputs: list[Consumed]) -> list[SourceFinding]:
    """Add up the chunks' findings by kind, and place the first of each."""
    totals = Counter[str]()
    firsts: dict[str, BadLine] = {}

    def new_kinds(chunk: FetchedChunk) -> list[tuple[int, str]]:
        tally = chunk.summary.tally
        totals.update({kind: finding.count for kind, finding in tally.findings.items()})
        return [(finding.line, kind) for kind, finding in tally.findings.items() if kind not in firsts]

    for files, consumed in inputs:
        for _, tally, line in _place_lines(files, consumed, new_kinds):
            firsts[line.reason] = msgspec.structs.replace(line, reason=tally.findings[line.reason].detail)
    return [SourceFinding(kind, totals[kind], firsts[kind]) for kind in sorted(firsts)]


def benchmark_hits(
    inputs: list[Consumed], selections: list[DocumentSelection], items: list[Item]
) -> tuple[list[BenchmarkHit], dict[str, int]]:
    """List the hits that were dropped and those that were taken all the same, and count documents by benchmark."""
    listed: list[BenchmarkHit] = []
    counts: Counter[str] = Counter()
    pending: deque[Hit] = deque()

    def noted(chunk: FetchedChunk) -> list[tuple[int, str]]:
        picks = [pick for one in selections if (pick := one.picks.get(chunk.place)) and pick.key == chunk.memo.key]
        is_taken = (
            sum((pick.chosen(chunk.summary.documents) for pick in picks), np.zeros(chunk.summary.documents))
            if chunk.summary.hits
            else ()
        )
        hits = [hit for hit in chunk.summary.hits if hit.is_dropped or is_taken[hit.document]]
        counts.update(benchmark for benchmark, _ in {(items[hit.item].benchmark, hit.document) for hit in hits})
        pending.extend(hits[: MOST_BAD_LISTED - len(listed)])
        return [(hit.line, "") for hit in pending]

    for files, consumed in inputs:
        for _, _, line in _place_lines(files, consumed, noted):
            item = items[(hit := pending.popleft()).item]
            place = (line.file, line.line, line.after_byte)
            listed.append(
                BenchmarkHit(item.benchmark, item.place, item.start, *place, f"{hit.id:016x}", hit.is_dropped)
            )
    return listed, dict(sorted(counts.items()))


def chunk_origins(
    files: Sequence[InputFile], consumed: dict[Place, FetchedChunk], picks: dict[Place, Pick]
) -> list[tuple[Pick, ChunkOrigin]]:
    """Pair each pick, in input order, with its chunk's place in its file."""
    found = []
    for number, places in itertools.groupby(sorted(consumed), lambda place: place.file):
        file = OriginFile(legible(files[number].name), files[number].shown, files[number].size_bytes)
        lines_before, next_slot = 0, 0
        for place in places:
            first = consumed[place].memo.first_line
            if first is None and place.slot == next_slot:
                first = lines_before
            if pick := picks.get(place):
                found.append((pick, ChunkOrigin(file, place.slot * CHUNK_BYTES, first, pick.key, pick.documents)))
            if first is not None:
                lines_before, next_slot = first + consumed[place].summary.tally.lines, place.slot + 1
    return found


def _place_lines(
    files: Sequence[InputFile],
    consumed: dict[Place, FetchedChunk],
    lines_of: Callable[[FetchedChunk], list[tuple[int, str]]],
) -> Iterator[tuple[InputFile, Tally, BadLine]]:
    """Turn the lines that `lines_of` picks in each chunk, each with a reason, into lines of their files."""
    for number, places in itertools.groupby(sorted(consumed), lambda place: place.file):
        file, lines_before, next_slot = files[number], 0, 0
        for place in places:
            first, tally = consumed[place].memo.first_line, consumed[place].summary.tally
            lines = lines_of(consumed[place])
            if first is None and place.slot == next_slot:
                first = lines_before
            if first is None and lines:
                first = _count_lines(file, next_slot * CHUNK_BYTES, lines_before, place.slot * CHUNK_BYTES)
            for line, reason in lines:
                after_byte = place.slot * CHUNK_BYTES if first is None else None
                yield file, tally, BadLine(legible(file.name), (first or 0) + line + 1, reason, after_byte)
            if first is not None:
                lines_before, next_slot = first + tally.lines, place.slot + 1


def _count_lines(file: InputFile, start: int, lines_before_start: int, end: int) -> int | None:
    """Count the lines that start before byte `end`, where finding out is cheap."""
    if not is_local(file.url) or end > _COUNT_LINES_WITHIN_BYTES:
        return None
    with open(file.url, "rb") as stream:
        return lines_before_start + count_lines_between(stream, start, end)


def describe_findings(found: list[SourceFinding], records: int) -> list[str]:
    texts = (
        describe_finding(one.kind, one.count, records, one.first.place(one.first.file), one.first.reason)
        for one in found
    )
    return [text for text in texts if text]
