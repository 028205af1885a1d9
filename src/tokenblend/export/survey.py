"""Goes once through the merged files that an export reads: checks them by hash, and lists their blocks."""

import bisect
import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from tokenblend.arrays import Integers
from tokenblend.export.batches import Batch, MergedPart, read_exactly
from tokenblend.export.rows import Cuts
from tokenblend.export.shuffle import ANY_KIND, PLAIN, Table, blocks_of
from tokenblend.export.stream import Stream
from tokenblend.fs.checksums import FileSum, check_piece
from tokenblend.limits import LIMITS
from tokenblend.store.columns import COLUMNS, LOSS_MASK
from tokenblend.store.prefixes import Index

_JOB_DOCUMENTS = 1 << 21


class Piece(NamedTuple):
    """A stretch of a file that has a checksum. Those of a .bin and of its columns hold the same whole documents."""

    path: str
    start_bytes: int
    size_bytes: int
    checksum: str


def pieces_of(path: str, file: FileSum) -> Iterator[Piece]:
    start_bytes = 0
    for size_bytes, checksum in file.pieces:
        if size_bytes:
            yield Piece(path, start_bytes, size_bytes, checksum)
        start_bytes += size_bytes


def _read_checked(piece: Piece) -> bytes:
    data = read_exactly(piece.path, piece.start_bytes, piece.start_bytes + piece.size_bytes)
    check_piece(piece.path, piece.start_bytes, (piece.size_bytes, piece.checksum), data)
    return data


def check(piece: Piece) -> None:
    """Check a piece, without sending its bytes back from the worker."""
    _read_checked(piece)


@dataclass(frozen=True)
class SurveyJob:
    stream: Stream
    """With only the source in question."""
    part_number: int
    ids: list[Piece]
    columns: dict[str, list[Piece]]
    """Those that the export reads."""
    reads_tokens: bool

    @property
    def part(self) -> MergedPart:
        return self.stream.export.sources[0].parts[self.part_number]


def survey_jobs(stream: Stream, source: int, sums: Mapping[str, FileSum], reads_tokens: bool) -> Iterator[SurveyJob]:
    """Share out one source's pieces. `sums` has each merged file's checksums, by its path."""
    alone = replace(stream, export=replace(stream.export, sources=[stream.export.sources[source]]))
    for number, part in enumerate(alone.export.sources[0].parts):
        path = f"{part.prefix}.bin"
        ids = list(pieces_of(path, sums[path]))
        paths = {name: part.prefix + COLUMNS[name].suffix for name in alone.columns}
        columns = {name: list(pieces_of(path, sums[path])) for name, path in paths.items()}
        step = max(1, min(LIMITS.survey_job_pieces, _JOB_DOCUMENTS * len(ids) // max(part.documents, 1)))
        for start in range(0, len(ids), step):
            own = slice(start, start + step)
            own_columns = {name: pieces[own] for name, pieces in columns.items()}
            yield SurveyJob(alone, number, ids[own], own_columns, reads_tokens)


class Survey(NamedTuple):
    blocks: Table
    goes_on: bool
    """These two are as `blocks_of` gives them."""
    cuts: Cuts


def survey(job: SurveyJob) -> Survey:
    """List the blocks in some pieces, and count what rows cut. Whatever it reads of the pieces, it checks."""
    path, end_bytes = f"{job.part.prefix}.idx", job.ids[-1].start_bytes + job.ids[-1].size_bytes
    index = Index(path, functools.partial(read_exactly, path), job.part.dtype, job.part.documents, job.part.documents)

    def document_at(offset_bytes: int) -> int:
        return bisect.bisect_left(range(index.sequences), offset_bytes, key=lambda n: index.starts_bytes(n, n + 1)[0])

    first = document_at(job.ids[0].start_bytes) if job.ids[0].start_bytes else 0
    starts = index.starts_bytes(max(first - 1, 0), document_at(end_bytes)) // index.token_bytes
    bounds = np.append(starts[1:] if first else starts, end_bytes // index.token_bytes)
    rule, cuts, kept = job.stream.export.sources[0].rows, Cuts(), np.diff(bounds)
    kinds = np.full(len(kept), ANY_KIND if job.stream.format.changes_lengths else PLAIN, np.uint8)
    if job.reads_tokens or (rule and LOSS_MASK.name in job.columns):
        for documents, batch in _checked_batches(job, bounds):
            kinds[documents] = job.stream.kinds(batch)
            if rule:
                kept[documents] = cuts.add(batch.lengths, batch.mask, rule)
    elif rule:
        kept = cuts.add(kept, None, rule)
    return Survey(*blocks_of(job.part_number, first, bounds, int(starts[0]), kept, kinds), cuts)


def _checked_batches(job: SurveyJob, bounds: Integers) -> Iterator[tuple[slice, Batch]]:
    for number, piece in enumerate(job.ids):
        ids = np.frombuffer(_read_checked(piece), job.part.dtype)
        columns = {
            name: np.frombuffer(_read_checked(pieces[number]), COLUMNS[name].token_dtype)
            for name, pieces in job.columns.items()
        }
        start = piece.start_bytes // ids.itemsize
        first, stop = np.searchsorted(bounds, [start, start + len(ids)])
        zeros = np.zeros(stop - first, np.int64)
        yield slice(first, stop), Batch(np.diff(bounds[first : stop + 1]), ids, columns, zeros, zeros, zeros)
