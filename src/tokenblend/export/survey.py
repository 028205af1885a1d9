"""Goes once through the merged files that an export reads: checks them by hash, and outlines them for the shuffle."""

import bisect
import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from tokenblend.arrays import Integers
from tokenblend.export.batches import Batch, MergedPart, read_exactly
from tokenblend.export.rows import Cuts
from tokenblend.export.shard_set import ShardSet
from tokenblend.export.shuffle import ANY_CHANGE, PLAIN, Outline, outline_of
from tokenblend.fs.checksums import FileSum, check_piece
from tokenblend.limits import LIMITS
from tokenblend.store.columns import COLUMNS, LOSS_MASK
from tokenblend.store.prefixes import Index

_JOB_DOCUMENTS = 1 << 21


class SummedRange(NamedTuple):
    """A stretch of a file that has a checksum. Those of a .bin and of its columns hold the same whole documents."""

    path: str
    start_bytes: int
    size_bytes: int
    checksum: str


def ranges_of(path: str, sums: Mapping[str, FileSum]) -> Iterator[SummedRange]:
    start_bytes = 0
    for size_bytes, checksum in sums[path].pieces:
        if size_bytes:
            yield SummedRange(path, start_bytes, size_bytes, checksum)
        start_bytes += size_bytes


def _read_checked(summed: SummedRange) -> bytes:
    data = read_exactly(summed.path, summed.start_bytes, summed.start_bytes + summed.size_bytes)
    check_piece(summed.path, summed.start_bytes, (summed.size_bytes, summed.checksum), data)
    return data


def check(summed: SummedRange) -> None:
    """Check a range, without sending its bytes back from the worker."""
    _read_checked(summed)


@dataclass(frozen=True)
class SurveyJob:
    shard_set: ShardSet
    """With only the source in question."""
    part_number: int
    ids: list[SummedRange]
    columns: dict[str, list[SummedRange]]
    """Those that the export reads."""
    reads_tokens: bool

    @property
    def part(self) -> MergedPart:
        return self.shard_set.export.sources[0].parts[self.part_number]


def survey_jobs(
    shard_set: ShardSet, source: int, sums: Mapping[str, FileSum], reads_tokens: bool
) -> Iterator[SurveyJob]:
    """Share out one source's ranges. `sums` has each merged file's checksums, by its path."""
    alone = replace(shard_set, export=replace(shard_set.export, sources=[shard_set.export.sources[source]]))
    for number, part in enumerate(alone.export.sources[0].parts):
        ids = list(ranges_of(f"{part.prefix}.bin", sums))
        columns = {name: list(ranges_of(part.prefix + COLUMNS[name].suffix, sums)) for name in alone.columns}
        step = max(1, min(LIMITS.survey_job_pieces, _JOB_DOCUMENTS * len(ids) // max(part.documents, 1)))
        for start in range(0, len(ids), step):
            own = slice(start, start + step)
            own_columns = {name: ranges[own] for name, ranges in columns.items()}
            yield SurveyJob(alone, number, ids[own], own_columns, reads_tokens)


class Survey(NamedTuple):
    outline: Outline
    cuts: Cuts


def survey(job: SurveyJob) -> Survey:
    """Outline the documents in some ranges, and count what rows cut. Whatever it reads of the ranges, it checks."""
    path, end_bytes = f"{job.part.prefix}.idx", job.ids[-1].start_bytes + job.ids[-1].size_bytes
    index = Index(path, functools.partial(read_exactly, path), job.part.dtype, job.part.documents, job.part.documents)

    def document_at(offset_bytes: int) -> int:
        return bisect.bisect_left(range(index.sequences), offset_bytes, key=lambda n: index.starts_bytes(n, n + 1)[0])

    first = document_at(job.ids[0].start_bytes) if job.ids[0].start_bytes else 0
    starts = index.starts_bytes(max(first - 1, 0), document_at(end_bytes)) // index.token_bytes
    bounds = np.append(starts[1:] if first else starts, end_bytes // index.token_bytes)
    rule, cuts, kept = job.shard_set.export.sources[0].rows, Cuts(), np.diff(bounds)
    changes = np.full(len(kept), ANY_CHANGE if job.shard_set.format.changes_lengths else PLAIN, np.uint8)
    if job.reads_tokens or (rule and LOSS_MASK.name in job.columns):
        for documents, batch in _checked_batches(job, bounds):
            changes[documents] = job.shard_set.changes(batch)
            if rule:
                kept[documents] = cuts.add(batch.lengths, batch.mask, rule)
    elif rule:
        kept = cuts.add(kept, None, rule)
    return Survey(outline_of(job.part_number, first, bounds, int(starts[0]), kept, changes), cuts)


def _checked_batches(job: SurveyJob, bounds: Integers) -> Iterator[tuple[slice, Batch]]:
    for number, summed in enumerate(job.ids):
        ids = np.frombuffer(_read_checked(summed), job.part.dtype)
        columns = {
            name: np.frombuffer(_read_checked(ranges[number]), COLUMNS[name].token_dtype)
            for name, ranges in job.columns.items()
        }
        start = summed.start_bytes // ids.itemsize
        first, stop = np.searchsorted(bounds, [start, start + len(ids)])
        zeros = np.zeros(stop - first, np.int64)
        lengths = np.diff(bounds[first : stop + 1])
        yield slice(first, stop), Batch(lengths, ids, columns, zeros, zeros, zeros, zeros.view(np.uint64))
