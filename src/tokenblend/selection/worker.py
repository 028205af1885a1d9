"""What a worker does with a job: read segments, get their chunks, and apply the masks."""

import bisect
import contextlib
import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Container, Iterator, Sequence

import msgspec
import numpy as np
from numpy.typing import NDArray

from tokenblend.documents.tokenizer.engines import PYTHON_ENGINES, TokenizerFiles, load_engine, reference
from tokenblend.executors.backend import Preload
from tokenblend.executors.dask_copies import once_confirmed
from tokenblend.fs.filesystems import is_local
from tokenblend.fs.overlap import HomeThread, ahead, at_once, each
from tokenblend.hashing import key_of
from tokenblend.selection.benchmarks.stored import Benchmarks, load_benchmarks
from tokenblend.selection.chunk_maker import ChunkMaker
from tokenblend.selection.filters.expression import compile_filter
from tokenblend.selection.filters.filter import ChunkFacts, apply_masks
from tokenblend.selection.filters.marks import (
    FilterMarks,
    HitMarks,
    mark_filter,
    mark_hits,
    needs_recount,
    read_marks,
    recount,
    tally_of_matching,
    write_marks,
)
from tokenblend.selection.jobs import ChunkMemo, ChunkSummary, Found, Hit, Job, Request, RequestResult
from tokenblend.sources.read_loop import open_file, segments_of
from tokenblend.sources.segments import OpenFile, Segment, TokenRows
from tokenblend.store.chunks import ChunkIndex, Finding, Tally
from tokenblend.store.keys import filter_key
from tokenblend.store.options import Recipe

_FILES_AT_ONCE = 32
_SEGMENTS_AT_ONCE = 8
_Rest = Callable[[], Found]
"""What is left to do for a segment once it has been read. Any thread may call it."""


def preload_for(job: Job) -> Preload | None:
    """Give the call that loads the job's tokenizer, if the job may need it and it can be shared."""
    is_known = all(
        len(request.memos) >= min(len(request.segments), request.count or math.inf) for request in job.requests
    )
    return None if is_known else preload_of(job.recipe)


def preload_of(recipe: Recipe) -> Preload | None:
    if recipe.shard_format or recipe.engine in PYTHON_ENGINES:
        return None
    # Reading from object storage starts a thread, after which a process cannot fork.
    return functools.partial(_load_tokenizer, recipe) if is_local(recipe.tokenizer_folder) else None


def _load_tokenizer(recipe: Recipe) -> None:
    files = TokenizerFiles.at(recipe.tokenizer_folder)
    for engine in (load_engine(recipe.engine, files), reference(files)):
        engine.encode(["a"], recipe.parse_special_tokens)


def run_job(job: Job) -> list[RequestResult]:
    """Answer the requests. With remote storage, helper threads wait for it while this one tokenizes."""
    by_file = [list(requests) for _, requests in itertools.groupby(job.requests, lambda request: request.number)]
    count = at_once(job.chunks.url, *(requests[0].file.url for requests in by_file), most=_FILES_AT_ONCE)
    home = HomeThread()

    def work() -> list[RequestResult]:
        answers = each(lambda requests: _FileWork(job, home).results(requests), by_file, count)
        return [result for results in answers for result in results]

    return work() if count == 1 else home.serve(work)


class _Asked:
    """A request, the numbers of its segments that may exist, and its result so far."""

    def __init__(self, request: Request) -> None:
        self.request, self.result, self.numbers = request, RequestResult({}, request.count), request.segments
        if request.count is not None:
            self.numbers = self.numbers[: bisect.bisect_left(self.numbers, request.count)]
        self.wanted: Container[int] = self.numbers if isinstance(self.numbers, range) else set(self.numbers)

    def maybe_stored(self) -> Sequence[int]:
        return self.numbers if self.request.count is not None else [n for n in self.request.memos if n in self.wanted]


def _finish(read: tuple[RequestResult, int, _Rest]) -> tuple[RequestResult, int, Found]:
    result, number, rest = read
    return result, number, _with_odd_rows(rest())


class _FileWork:
    """Answers a job's requests for one file, which it opens only if the store cannot."""

    def __init__(self, job: Job, home: HomeThread) -> None:
        self.job, self.home, self.chunks = job, home, ChunkMaker(job, home)

    def results(self, requests: list[Request]) -> list[RequestResult]:
        job, file = self.job, requests[0].file
        asked = [_Asked(request) for request in requests]
        known = [(one, number) for one in asked for number in one.maybe_stored()]
        stored = job.chunks.each(lambda pair: self._from_store(pair[0].request, pair[1]), known)
        for (one, number), found in zip(known, stored, strict=True):
            if found:
                one.result.found[number] = _with_odd_rows(found)
        if unanswered := [one for one in asked if len(one.result.found) < len(one.numbers)]:
            filter_fields = compile_filter(job.where).fields if job.where else ()
            with open_file(file, job.reading, filter_fields, requests[0].layout, job.footers) as opened:
                read = (rest for one in unanswered for rest in self._read(one, opened))
                count = _SEGMENTS_AT_ONCE if self.home.is_serving else 1
                with contextlib.closing(read), ahead(_finish, read, count) as finished:
                    for result, number, found in finished:
                        result.found[number] = found
        return [one.result for one in asked]

    def _from_store(self, request: Request, number: int) -> Found | None:
        marks, memo = self._stored_filter_marks(request, number), request.memos.get(number)
        if marks and marks.is_void:
            return _without_chunk(marks)
        if memo is None or (self.job.where and marks is None):
            return None
        if not memo.key:
            return memo, None
        index, hits = self.chunks.stored(memo.key), self._stored_hits(memo.key)
        if index is None or (self.job.benchmarks and hits is None):
            return None
        return memo, self.home.call(self._summary, index, marks, hits, False)

    def _read(self, asked: _Asked, opened: OpenFile) -> Iterator[tuple[RequestResult, int, _Rest]]:
        request, result = asked.request, asked.result
        count = 0
        for segment in segments_of(opened, request.strand if request.layout else None):  # a small file is one strand
            if count in asked.wanted and count not in result.found:
                yield result, count, self._load(request, count, segment)
            count += 1
            if count > asked.numbers[-1]:
                return
        result.count = count

    def _load(self, request: Request, number: int, segment: Segment) -> _Rest:
        """Read as much of a segment as is needed, which only the thread that has the stream may do."""
        job, memo = self.job, request.memos.get(number)
        marks = self.home.call(mark_filter, job.where, segment.filter_lines(), segment) if job.where else None
        is_void = bool(marks and marks.is_void)
        index = self.chunks.stored(memo.key) if memo and memo.key and not is_void else None
        stored = (memo.key, index, False) if memo and index else None
        hits = self._stored_hits(stored[0]) if stored else None
        needs_data = not is_void and (
            not stored or (job.benchmarks and hits is None) or (marks and needs_recount(stored[1].tally, marks))
        )
        data = (segment.load_bounded or segment.load)() if needs_data else b""
        place = (segment.input_bytes, segment.first_line, segment.odd_rows)

        def save(marks: FilterMarks) -> None:
            once_confirmed(functools.partial(write_marks, job.marks, self._filter_name(request, number), marks))

        def rest() -> Found:
            if marks and is_void:
                save(marks)
                return _without_chunk(marks)
            if not stored and not (len(data.starts) if isinstance(data, TokenRows) else data):
                return ChunkMemo("", *place), None
            key, index, is_new = stored or self.chunks.chunk_of(data)
            if marks:
                if needs_recount(index.tally, marks):
                    marks.matching_tally = self.home.call(recount, marks, data, job.recipe)
                save(marks)
            found = hits if stored else self._stored_hits(key)
            if (benchmarks := job.benchmarks) and found is None:
                found = self.home.call(mark_hits, benchmarks, data, job.recipe)
                write_marks(job.marks, f"{benchmarks.key}/{key}", found)
            return ChunkMemo(key, *place), self.home.call(self._summary, index, marks, found, is_new)

        return rest

    def _filter_name(self, request: Request, number: int) -> str:
        """Name a filter's marks by their place: a table's chunk holds only the content, and says nothing of a score."""
        file = request.file
        place = key_of(self.job.reading_key, file.origin, file.full_stamp, request.strand.slot, number)
        return f"{filter_key(self.job.where)}/{place}"

    def _stored_filter_marks(self, request: Request, number: int) -> FilterMarks | None:
        may_reuse = self.job.where and not self.job.force
        return read_marks(self.job.marks, self._filter_name(request, number), FilterMarks) if may_reuse else None

    def _stored_hits(self, key: str) -> HitMarks | None:
        benchmarks = self.job.benchmarks if not self.job.force else None
        return read_marks(self.job.marks, f"{benchmarks.key}/{key}", HitMarks) if benchmarks else None

    def _summary(
        self, index: ChunkIndex, marks: FilterMarks | None, hits: HitMarks | None, is_new: bool
    ) -> ChunkSummary:
        unmatched = np.frombuffer(marks.packed_unmatched + marks.packed_unreadable if marks else b"", "<u4")
        found = _hits_in(index, hits, unmatched, self.job.benchmarks) if hits and self.job.benchmarks else []
        facts = ChunkFacts(index, unmatched, np.array([hit.line for hit in found if hit.is_dropped], np.uint32))
        covered, counts = apply_masks(self.job.masks, facts)
        lengths = index.lengths
        summary = ChunkSummary(
            tally=tally_of_matching(index.tally, marks, index.lines) if marks else index.tally,
            content=index.content,
            masked=index.masked,
            documents=len(lengths),
            tokens=int(lengths.sum()),
            covered=np.packbits(covered).tobytes() if counts else None,
            covered_documents=counts,
            covered_tokens=int(lengths[covered].sum()),
            hits=found or (),
            is_new=is_new,
        )
        return _with_gaps(summary, marks) if marks else summary


def _with_gaps(summary: ChunkSummary, marks: FilterMarks) -> ChunkSummary:
    tally, gaps = summary.tally, marks.gaps
    if gaps.undecided:
        finding = Finding(gaps.undecided, gaps.first_line, gaps.first_field)
        tally = msgspec.structs.replace(tally, findings=tally.findings | {"undecided": finding})
    return msgspec.structs.replace(summary, tally=tally, gaps=gaps, unreadable=len(marks.packed_unreadable) // 4)


def _without_chunk(marks: FilterMarks) -> Found:
    filtered = len(marks.unmatched)
    summary = _with_gaps(ChunkSummary(Tally(marks.lines, {"filtered": filtered})), marks) if filtered else None
    return ChunkMemo("", marks.input_bytes, marks.first_line, marks.odd_rows), summary


def _with_odd_rows(found: Found) -> Found:
    memo, summary = found
    if not (odd := memo.odd_rows):
        return found
    summary = summary or ChunkSummary(Tally())
    dropped = Counter(summary.tally.dropped) + Counter(empty=odd.empty, repeated_header=odd.repeated_headers)
    findings = dict(summary.tally.findings)
    if odd.repeated_headers:
        findings["repeated_header"] = Finding(odd.repeated_headers, odd.first_header_line, "")
    if odd.short:
        findings["short_row"] = Finding(odd.short, odd.first_short_line, "")
    tally = msgspec.structs.replace(summary.tally, dropped=dict(dropped), findings=findings)
    return memo, msgspec.structs.replace(summary, tally=tally)


def _hits_in(index: ChunkIndex, marks: HitMarks, unmatched: NDArray[np.uint32], benchmarks: Benchmarks) -> list[Hit]:
    """Keep the hits whose record became a document and matches `where`."""
    if not marks.hits:
        return []
    items, left_out = load_benchmarks(benchmarks).items, set(unmatched.tolist())
    documents = {line: number for number, line in enumerate(index.lines.tolist()) if line not in left_out}
    return [
        Hit(documents[line], line, int(index.text_hashes[documents[line]]), item, items[item].is_dropped)
        for line, item in marks.hits
        if line in documents
    ]
