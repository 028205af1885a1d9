"""Getting a listing's chunks from the workers: in jobs of a good size, noting what they reveal."""

import math
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from tokenblend.executors.workers import Workers
from tokenblend.fs.filesystems import is_local
from tokenblend.limits import LIMITS
from tokenblend.run.progress import SourceProgress
from tokenblend.selection.catalog import Catalog
from tokenblend.selection.file_memo import StrandMemo
from tokenblend.selection.filters.filter import Mask
from tokenblend.selection.jobs import ChunkMemo, ChunkSummary, Job, Request, RequestResult
from tokenblend.selection.worker import preload_for, run_job
from tokenblend.sources.segments import Strand

EVERY_SEGMENT = range(sys.maxsize)
_PAST_THE_END = EVERY_SEGMENT[-1:]
_JOB_CHUNKS = 8
_MOST_LANES = 8
Wanted = tuple[int, Strand, Sequence[int]]
"""A file's number, one of its strands, and some of that strand's segments in rising order."""


class Place(NamedTuple):
    """Where a chunk comes from. Places sort in input order."""

    file: int
    slot: int
    segment: int


class FetchedChunk(msgspec.Struct, frozen=True, array_like=True):
    place: Place
    memo: ChunkMemo
    summary: ChunkSummary


@dataclass(frozen=True)
class ChunkFetcher:
    catalog: Catalog
    blank_job: Job
    workers: Workers
    progress: SourceProgress

    def everything(self, masks: Sequence[Mask]) -> Iterator[FetchedChunk]:
        """Fetch every chunk, in no particular order."""
        return self.share(masks, ((number, strand, EVERY_SEGMENT) for number, strand in self.catalog.all_strands()))

    def share(self, masks: Sequence[Mask], wanted: Iterable[Wanted]) -> Iterator[FetchedChunk]:
        """Fetch the wanted chunks, counting progress by the source's bytes."""
        total_bytes = sum(file.size_bytes for file in self.catalog.files)
        for chunk in self._fetch(wanted, total_bytes / LIMITS.chunk_bytes, masks):
            self.progress.advance(
                chunk.summary.tokens * chunk.summary.is_new, chunk.memo.input_bytes / max(total_bytes, 1)
            )
            yield chunk

    def towards(
        self, tokens: float, documents: float, masks: Sequence[Mask], wanted: Iterable[Wanted], chunks: int
    ) -> Iterator[FetchedChunk]:
        """Fetch the wanted chunks, of which there are about `chunks`, counting progress by the limits."""
        for chunk in self._fetch(wanted, chunks, masks):
            summary = chunk.summary
            of_limit = max(summary.free_tokens / tokens, summary.free_documents / documents)
            # Under a small cap, one chunk would meet it, but all that are wanted have to be fetched.
            self.progress.advance(summary.tokens * summary.is_new, min(of_limit, 1 / max(chunks, 1)))
            yield chunk

    def count_segments(self, streams: Mapping[int, Strand]) -> None:
        """Read through streams, given by their files' numbers, and tokenize nothing. The memo notes their lengths."""
        wanted = [(number, strand, _PAST_THE_END) for number, strand in streams.items()]
        for _ in self._fetch(wanted, len(wanted), ()) if wanted else ():
            pass

    def _fetch(self, wanted: Iterable[Wanted], total_chunks: float, masks: Sequence[Mask]) -> Iterator[FetchedChunk]:
        jobs = (
            msgspec.structs.replace(self.blank_job, requests=requests, masks=masks)
            for requests in self._batches(wanted, total_chunks)
        )
        for job, results in self.workers.run(run_job, jobs, preload_for):
            for request, result in zip(job.requests, results, strict=True):
                yield from self._absorb(request, result)
            self.catalog.memo.save_if_due()

    def _absorb(self, request: Request, result: RequestResult) -> Iterator[FetchedChunk]:
        slot = request.strand.slot
        memos = {
            number: memo
            for number, (memo, summary) in result.found.items()
            # A segment in which `where` matched nothing has a summary and no chunk, which another filter may need.
            if request.memos.get(number) != memo and (memo.key or not summary)
        }
        count = None if result.count == request.count else result.count
        if memos or count is not None:
            self.catalog.memo.add_strand(request.file, slot, StrandMemo(memos, count))
        for number, (memo, summary) in result.found.items():
            if summary:
                if memo.key:
                    self.progress.chunks.note(memo.key, summary.is_new)
                yield FetchedChunk(Place(request.number, slot, number), memo, summary)

    def _trusted_memos(self, memos: dict[int, ChunkMemo]) -> dict[int, ChunkMemo]:
        """Keep the memos that a worker may rely on. Under --force, those are of the chunks that this run has made."""
        if not self.blank_job.force:
            return memos
        return {
            number: memo for number, memo in memos.items() if memo.key and memo.key in self.progress.chunks.tokenized
        }

    def _batches(self, wanted: Iterable[Wanted], total_chunks: float) -> Iterator[list[Request]]:
        """Group the work into jobs large enough to hide their overhead, and small enough to keep every worker busy."""
        workers = self.workers.count
        job_chunks = min(_JOB_CHUNKS, total_chunks / (4 * workers))
        batch: list[Request] = []
        size = 0.0
        for number, strand, segments in wanted:
            file = self.catalog.files[number]
            layout, known = self.catalog.memo.layout(file), self.catalog.memo.strand(file, strand.slot)
            chunks = min(len(segments), strand.expected_segments, max(4 * file.size_bytes / LIMITS.chunk_bytes, 1 / 32))
            lanes = 1
            if chunks >= 4 and is_local(file.url) and segments[-1] < 4 * len(segments) + segments[0]:
                # Decompressing is several times faster than tokenizing, so workers that would idle can each
                # decompress one local stream and take every n-th segment.
                share = strand.slots if segments == EVERY_SEGMENT else chunks
                idle = math.ceil(workers * share / max(total_chunks, share) - 0.25)
                lanes = max(min(idle, _MOST_LANES, int(chunks) // 2), 1)
            memos, count = self._trusted_memos(known.chunks), self.catalog.count(number, strand)
            for lane in range(lanes):
                batch.append(Request(number, file, layout, strand, segments[lane::lanes], memos, count))
                size += chunks / lanes
                if size >= job_chunks or lanes > 1:
                    yield batch
                    batch, size = [], 0.0
        if batch:
            yield batch
