"""Where every consumed record went, and where the bad ones are."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

import msgspec

from tokenblend.documents.findings import describe_finding
from tokenblend.errors import DataError
from tokenblend.fs.filesystems import is_local
from tokenblend.selection.choose import DocumentSelection
from tokenblend.selection.fetch import FetchedChunk
from tokenblend.selection.order import Place
from tokenblend.sources.files import InputFile
from tokenblend.sources.segments import CHUNK_BYTES
from tokenblend.store.chunks import Tally
from tokenblend.store.records import BadLine, Counts, SourceFinding
from tokenblend.wording import counted, legible

MOST_BAD_LISTED = 10_000
_COUNT_LINES_WITHIN_BYTES = 256 << 20
Consumed = tuple[Sequence[InputFile], dict[Place, FetchedChunk]]


def count(
    train: DocumentSelection, valid: DocumentSelection, inputs: list[Consumed], own_validation_files: bool
) -> Counts:
    summaries = [chunk.summary for _, consumed in inputs for chunk in consumed.values()]
    dropped: Counter[str] = Counter()
    for summary in summaries:
        dropped.update(summary.tally.dropped)
    held_here = 0 if own_validation_files else sum(p.documents for at, p in valid.picks.items() if at in train.consumed)
    copies = sum(chunk.summary.excluded_documents for chunk in train.consumed.values()) - held_here
    documents = sum(summary.documents for summary in summaries)
    files, consumed = inputs[0]
    unread = sum(file.size_bytes for file in files) - sum(chunk.memo.input_bytes for chunk in consumed.values())
    return Counts(
        tokens=train.tokens,
        documents=train.documents,
        valid_tokens=valid.tokens,
        records=documents + dropped.total(),
        held_out=valid.documents,
        not_sampled=documents - train.documents - valid.documents - copies,
        dropped=dict(sorted((dropped + Counter(in_validation=copies)).items())),
        repaired=sum(summary.tally.repaired for summary in summaries),
        truncated=sum(summary.tally.truncated for summary in summaries),
        unread_bytes=0 if train.exhausted else max(0, unread),
    )


def check_bad_records(counts: Counts, inputs: list[Consumed], tolerance: float) -> list[BadLine]:
    def bad_lines(tally: Tally) -> list[tuple[int, str]]:
        return [(bad.line, bad.reason) for bad in tally.bad]

    found = ((file, line) for one in inputs for file, _, line in _place_lines(*one, bad_lines))
    bad = counts.dropped.get("bad", 0)
    if bad <= tolerance * counts.records:
        return [line for _, line in itertools.islice(found, MOST_BAD_LISTED)]
    first = [(line.place(file.shown), line.reason) for file, line in itertools.islice(found, 3)]
    fix = "Set `content_field`" if first[0][1].startswith("no field") else "Mend them"
    raise DataError(
        f"{counted(bad, 'bad record')} in {counts.records:,} is over the tolerance of {tolerance:g}. "
        f"{fix}, or raise `max_bad_fraction` to skip them."
        + "".join(f"\n  {place}: {reason}" for place, reason in first)
    )


def findings(inputs: list[Consumed]) -> list[SourceFinding]:
    """Add up the chunks' findings by kind, and place the first of each."""
    totals = Counter[str]()
    firsts: dict[str, BadLine] = {}

    def new_kinds(tally: Tally) -> list[tuple[int, str]]:
        totals.update({kind: finding.count for kind, finding in tally.findings.items()})
        return [(finding.line, kind) for kind, finding in tally.findings.items() if kind not in firsts]

    for files, consumed in inputs:
        for _, tally, line in _place_lines(files, consumed, new_kinds):
            firsts[line.reason] = msgspec.structs.replace(line, reason=tally.findings[line.reason].detail)
    return [SourceFinding(kind, totals[kind], firsts[kind]) for kind in sorted(firsts)]


def _place_lines(
    files: Sequence[InputFile], consumed: dict[Place, FetchedChunk], lines_of: Callable[[Tally], list[tuple[int, str]]]
) -> Iterator[tuple[InputFile, Tally, BadLine]]:
    """Turn the lines that `lines_of` picks in each chunk, each with a reason, into lines of their files."""
    for number, places in itertools.groupby(sorted(consumed), lambda place: place.file):
        file, lines_before, next_slot = files[number], 0, 0
        for place in places:
            first, tally = consumed[place].memo.first_line, consumed[place].summary.tally
            lines = lines_of(tally)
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
        position = stream.seek(max(start - 1, 0))
        newlines = sum(
            stream.read(min(CHUNK_BYTES, end - 1 - at)).count(b"\n") for at in range(position, end - 1, CHUNK_BYTES)
        )
    return lines_before_start + newlines + (start == 0)


def describe_findings(found: list[SourceFinding], records: int) -> list[str]:
    texts = (
        describe_finding(one.kind, one.count, records, one.first.place(one.first.file), one.first.reason)
        for one in found
    )
    return [text for text in texts if text]
