"""Getting a listing's chunks from the workers: all of them, or window by window until a limit is met."""

import itertools
import math
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import msgspec

from tokenblend.errors import Stopped
from tokenblend.executors.workers import Workers
from tokenblend.fs.filesystems import is_local
from tokenblend.selection.catalog import Catalog
from tokenblend.selection.memo import FileMemo
from tokenblend.selection.order import WINDOW_CHUNKS, WINDOW_TOKENS, Place
from tokenblend.selection.progress import SourceProgress
from tokenblend.selection.worker import (
    ChunkMemo,
    ChunkSummary,
    HeldOut,
    Job,
    Request,
    RequestResult,
    preload_for,
    run_job,
)
from tokenblend.sources.segments import CHUNK_BYTES, Strand

EVERY_SEGMENT = range(sys.maxsize)
_JOB_CHUNKS = 8
_MOST_LANES = 8
_MOST_GROWTH = 64
Wanted = tuple[int, Strand, range]


@dataclass(frozen=True, slots=True)
class FetchedChunk:
    place: Place
    memo: ChunkMemo
    summary: ChunkSummary
    from_head: bool
    """Whether its strand has other segments, which a sample cannot reach without reading this one."""


@dataclass(frozen=True)
class ChunkFetcher:
    catalog: Catalog
    blank_job: Job
    workers: Workers
    progress: SourceProgress

    def everything(self, held_out: HeldOut | None) -> Iterator[FetchedChunk]:
        """Fetch every chunk, in no particular order."""
        return self.share(held_out, ((number, strand, EVERY_SEGMENT) for number, strand in self.catalog.all_strands()))

    def share(self, held_out: HeldOut | None, wanted: Iterable[Wanted]) -> Iterator[FetchedChunk]:
        total_bytes = sum(file.size_bytes for file in self.catalog.files)
        self.progress.restart()
        for chunk in self._fetch(wanted, total_bytes / CHUNK_BYTES, held_out):
            self.progress.advance(chunk.summary.tokens, chunk.memo.input_bytes / max(total_bytes, 1))
            yield chunk

    def windows(self, held_out: HeldOut | None, tokens: float, documents: float) -> Iterator[list[FetchedChunk]]:
        """Fetch windows in sample order. The limits only say how far to work ahead, never what comes."""
        order = self.catalog.in_sample_order()
        window: list[FetchedChunk] = []
        seen = _Seen()
        self.progress.restart()
        while places := list(itertools.islice(order, seen.next_round(tokens, documents, len(window)))):
            fetched = {}
            for chunk in self._fetch(by_strand(places), len(places), held_out):
                fetched[chunk.place] = chunk
                self.progress.advance(
                    chunk.summary.tokens, max(chunk.summary.tokens / tokens, chunk.summary.documents / documents)
                )
            for chunk in (fetched[place] for place, _ in places if place in fetched):
                seen.add(chunk.summary)
                window.append(chunk)
                if len(window) == WINDOW_CHUNKS or sum(one.summary.tokens for one in window) >= WINDOW_TOKENS:
                    yield window
                    window = []
        if window:
            yield window

    def _fetch(self, wanted: Iterable[Wanted], total_chunks: float, held_out: HeldOut | None) -> Iterator[FetchedChunk]:
        jobs = (
            msgspec.structs.replace(self.blank_job, requests=requests, held_out=held_out)
            for requests in itertools.takewhile(lambda _: self.blank_job.is_wanted, self._batches(wanted, total_chunks))
        )
        for job, results in self.workers.run(run_job, jobs, preload_for):
            for request, result in zip(job.requests, results, strict=True):
                yield from self._absorb(request, result)
            self.catalog.memo.save_if_due()
        if not self.blank_job.is_wanted:
            raise Stopped

    def _absorb(self, request: Request, result: RequestResult) -> Iterator[FetchedChunk]:
        slot = request.strand.slot
        memos = {number: memo for number, (memo, _) in result.found.items() if request.memos.get(number) != memo}
        counts = {} if result.count is None or result.count == request.count else {slot: result.count}
        if memos or counts:
            self.catalog.memo.add(request.file, FileMemo(request.file.full_stamp, None, {slot: memos}, counts))
        for number, (memo, summary) in result.found.items():
            if summary:
                self.progress.chunks.seen.add(memo.key)
                self.progress.chunks.tokenized.update([memo.key] if summary.is_new else [])
                yield FetchedChunk(
                    Place(request.number, slot, number), memo, summary, request.strand.expected_segments > 2
                )

    def _trusted_memos(self, memos: dict[int, ChunkMemo]) -> dict[int, ChunkMemo]:
        """Keep the memos that a worker may rely on. Under --force, those are of the chunks that this run has made."""
        forced = self.blank_job.trust == "nothing"
        return {
            number: memo for number, memo in memos.items() if not forced or memo.key in self.progress.chunks.tokenized
        }

    def _batches(self, wanted: Iterable[Wanted], total_chunks: float) -> Iterator[list[Request]]:
        """Group the work into jobs large enough to hide their overhead, and small enough to keep every worker busy."""
        workers = self.workers.count
        job_chunks = min(_JOB_CHUNKS, total_chunks / (4 * workers))
        batch: list[Request] = []
        size = 0.0
        for number, strand, segments in wanted:
            file = self.catalog.files[number]
            known = self.catalog.memo.of(file)
            chunks = min(len(segments), strand.expected_segments, max(4 * file.size_bytes / CHUNK_BYTES, 1 / 32))
            # Decompressing is several times faster than tokenizing, so workers that would idle can each
            # decompress one local stream and take every n-th segment.
            share = strand.slots if segments == EVERY_SEGMENT else chunks
            lanes = min(math.ceil(workers * share / max(total_chunks, share) - 0.25), _MOST_LANES, int(chunks) // 2)
            lanes = max(lanes, 1) if is_local(file.url) else 1
            memos, count = self._trusted_memos(known.chunks.get(strand.slot, {})), self.catalog.count(number, strand)
            for lane in range(lanes):
                batch.append(Request(number, file, known.layout, strand, segments[lane::lanes], memos, count))
                size += chunks / lanes
                if size >= job_chunks or lanes > 1:
                    yield batch
                    batch, size = [], 0.0
        if batch:
            yield batch


def by_strand(places: Iterable[tuple[Place, Strand]]) -> list[Wanted]:
    segments: dict[tuple[int, int], list[int]] = defaultdict(list)
    strands = {}
    for place, strand in places:
        segments[place[:2]].append(place.segment)
        strands[place[:2]] = strand
    return [(at[0], strands[at], range(numbers[0], numbers[-1] + 1)) for at, numbers in sorted(segments.items())]


@dataclass
class _Seen:
    chunks: int = 0
    tokens: int = 0
    documents: int = 0
    excluded_tokens: int = 0
    excluded_documents: int = 0

    def add(self, summary: ChunkSummary) -> None:
        self.chunks += 1
        self.tokens += summary.tokens
        self.documents += summary.documents
        self.excluded_tokens += summary.excluded_tokens
        self.excluded_documents += summary.excluded_documents

    def next_round(self, tokens: float, documents: float, in_window: int) -> int:
        """Guess how many more chunks meet the limits, judging by those so far, in whole windows."""
        by_tokens = (tokens - self.tokens + self.excluded_tokens) / max(self.tokens, 1)
        by_documents = (documents - self.documents + self.excluded_documents) / max(self.documents, 1)
        chunks = self.chunks * min(by_tokens, by_documents, _MOST_GROWTH) if self.chunks else 0
        return max(1, math.ceil((in_window + chunks) / WINDOW_CHUNKS)) * WINDOW_CHUNKS - in_window
