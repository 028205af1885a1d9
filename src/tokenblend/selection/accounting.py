"""Where every consumed record went, and where the bad ones are."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence

from tokenblend.errors import DataError
from tokenblend.fs.filesystems import is_local
from tokenblend.selection.choose import DocumentSelection
from tokenblend.selection.fetch import FetchedChunk
from tokenblend.selection.order import Place
from tokenblend.sources.files import InputFile
from tokenblend.sources.segments import CHUNK_BYTES
from tokenblend.store.records import BadLine, Counts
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
    found = itertools.chain.from_iterable(_bad_lines(*one) for one in inputs)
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


def _bad_lines(files: Sequence[InputFile], consumed: dict[Place, FetchedChunk]) -> Iterator[tuple[InputFile, BadLine]]:
    for number, places in itertools.groupby(sorted(consumed), lambda place: place.file):
        file, lines_before, next_slot = files[number], 0, 0
        for place in places:
            chunk = consumed[place]
            first = chunk.memo.first_line
            if first is None and place.slot == next_slot:
                first = lines_before
            if first is None and chunk.summary.tally.bad:
                first = _count_lines(file, next_slot * CHUNK_BYTES, lines_before, place.slot * CHUNK_BYTES)
            for bad in chunk.summary.tally.bad:
                after_byte = place.slot * CHUNK_BYTES if first is None else None
                yield file, BadLine(legible(file.name), (first or 0) + bad.line + 1, bad.reason, after_byte)
            if first is not None:
                lines_before, next_slot = first + chunk.summary.tally.lines, place.slot + 1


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
