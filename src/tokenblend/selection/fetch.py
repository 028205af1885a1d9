"""Getting a listing's chunks from the workers: in jobs of a good size, noting what they reveal."""

import math
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from tokenblend.fs.filesystems import is_local
from tokenblend.limits import LIMITS
from tokenblend.run.chunk_counts import ChunkCounts
from tokenblend.run.context import Context
from tokenblend.run.progress import SourceProgress
from tokenblend.selection.catalog import Catalog
from tokenblend.selection.file_memo import ChunkAddress, RangeMemo
from tokenblend.selection.filters.filter import Filter
from tokenblend.selection.jobs import ChunkMemo, ChunkSummary, Job, Request, RequestResult
from tokenblend.selection.worker import preload_for, run_job
from tokenblend.sources.segments import ReadRange

EVERY_CHUNK = range(sys.maxsize)
_PAST_THE_END = EVERY_CHUNK[-1:]
_JOB_CHUNKS = 8
_MOST_WORKERS_A_RANGE = 8


class Wanted(NamedTuple):
    """Some chunks of one read range."""

    file: int
    read_range: ReadRange
    numbers: Sequence[int]
    """In rising order. They may reach past the range's end."""


class FetchedChunk(msgspec.Struct, frozen=True, array_like=True):
    address: ChunkAddress
    memo: ChunkMemo
    summary: ChunkSummary


@dataclass(frozen=True)
class ChunkFetcher:
    catalog: Catalog
    blank_job: Job
    context: Context
    source_name: str

    @property
    def counts(self) -> ChunkCounts:
        return self.context.chunk_counts[self.source_name]

    @property
    def progress(self) -> SourceProgress:
        return self.context.progress[self.source_name]

    def everything(self, filters: Sequence[Filter]) -> Iterator[FetchedChunk]:
        """Fetch every chunk, in no particular order."""
        wanted = (Wanted(file, read_range, EVERY_CHUNK) for file, read_range in self.catalog.all_ranges())
        return self.share(filters, wanted)

    def share(self, filters: Sequence[Filter], wanted: Iterable[Wanted]) -> Iterator[FetchedChunk]:
        """Fetch the wanted chunks, showing progress by the source's bytes."""
        total_bytes = self.catalog.size_bytes
        for chunk in self._fetch(wanted, total_bytes / LIMITS.chunk_bytes, filters):
            self._show(chunk, chunk.memo.input_bytes / max(total_bytes, 1))
            yield chunk

    def towards(
        self, tokens: float, documents: float, filters: Sequence[Filter], wanted: Iterable[Wanted], chunks: int
    ) -> Iterator[FetchedChunk]:
        """Fetch the wanted chunks, of which there are about `chunks`, showing progress by the limits."""
        for chunk in self._fetch(wanted, chunks, filters):
            of_limit = max(chunk.summary.free_tokens / tokens, chunk.summary.free_documents / documents)
            # Under a small cap, one chunk would meet it, but all that are wanted have to be fetched.
            self._show(chunk, min(of_limit, 1 / max(chunks, 1)))
            yield chunk

    def count_chunks(self, streams: Mapping[int, ReadRange]) -> None:
        """Read through streams, given by their files' numbers, and tokenize nothing. The memo notes their lengths."""
        if streams:
            wanted = [Wanted(file, read_range, _PAST_THE_END) for file, read_range in streams.items()]
            list(self._fetch(wanted, len(wanted), ()))

    def _show(self, chunk: FetchedChunk, fraction: float) -> None:
        self.progress.advance(chunk.summary.tokens if chunk.summary.is_new else 0, fraction)

    def _fetch(
        self, wanted: Iterable[Wanted], total_chunks: float, filters: Sequence[Filter]
    ) -> Iterator[FetchedChunk]:
        jobs = (
            msgspec.structs.replace(self.blank_job, requests=requests, filters=filters)
            for requests in self._in_jobs(wanted, total_chunks)
        )
        for job, results in self.context.workers.run(run_job, jobs, preload_for):
            for request, result in zip(job.requests, results, strict=True):
                self._remember(request, result)
                for number, (memo, summary) in result.found.items():
                    if summary is None:  # no record starts there
                        continue
                    if memo.key:
                        self.counts.note(memo.key, summary.is_new)
                    yield FetchedChunk(ChunkAddress(request.number, request.read_range.start, number), memo, summary)
            self.catalog.memo.save_if_due()

    def _remember(self, request: Request, result: RequestResult) -> None:
        """Add to the source's memo what the worker learnt."""
        memos = {
            number: memo
            for number, (memo, summary) in result.found.items()
            # If `where` matched nothing, there is a summary and no chunk. Another filter may need that chunk.
            if request.memos.get(number) != memo and (memo.key or not summary)
        }
        count = None if result.count == request.count else result.count
        if memos or count is not None:
            self.catalog.memo.add_range(request.file, request.read_range.start, RangeMemo(memos, count))

    def _in_jobs(self, all_wanted: Iterable[Wanted], total_chunks: float) -> Iterator[list[Request]]:
        """Group the work into jobs large enough to hide their overhead, and small enough to keep every worker busy."""
        job_chunks = min(_JOB_CHUNKS, total_chunks / (4 * self.context.workers.count))
        requests: list[Request] = []
        size = 0.0
        for wanted in all_wanted:
            number, read_range, numbers = wanted
            file = self.catalog.files[number]
            most_chunks = max(4 * file.size_bytes / LIMITS.chunk_bytes, 1 / 32)  # a small file is little work
            chunks = min(len(numbers), read_range.expected_segments, most_chunks)
            workers = self._workers_for(wanted, chunks, total_chunks)
            layout, count = self.catalog.memo.layout(file), self.catalog.count(number, read_range)
            memos = self._trusted(self.catalog.memo.of_range(file, read_range.start).chunks)
            for worker in range(workers):
                requests.append(Request(number, file, layout, read_range, numbers[worker::workers], memos, count))
                size += chunks / workers
                if size >= job_chunks or workers > 1:
                    yield requests
                    requests, size = [], 0.0
        if requests:
            yield requests

    def _workers_for(self, wanted: Wanted, chunks: float, total_chunks: float) -> int:
        """Say how many workers share a read range. Each reads all of it, and tokenizes every n-th chunk.

        Decompressing is several times faster than tokenizing, so that pays for workers that would otherwise idle.
        """
        numbers = wanted.numbers
        if chunks < 4 or not is_local(self.catalog.files[wanted.file].url):
            return 1
        if numbers[-1] - numbers[0] >= 4 * len(numbers):  # most of what they read would be skipped
            return 1
        own_chunks = wanted.read_range.size if numbers == EVERY_CHUNK else chunks
        idle = math.ceil(self.context.workers.count * own_chunks / max(total_chunks, own_chunks) - 0.25)
        return max(min(idle, _MOST_WORKERS_A_RANGE, int(chunks) // 2), 1)

    def _trusted(self, memos: dict[int, ChunkMemo]) -> dict[int, ChunkMemo]:
        """Keep the memos that a worker may rely on. Under --force, those are of the chunks that this run has made."""
        if not self.blank_job.force:
            return memos
        return {number: memo for number, memo in memos.items() if memo.key and memo.key in self.counts.tokenized}
