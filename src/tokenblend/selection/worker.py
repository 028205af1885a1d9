"""What a worker does with a job: read segments, get their chunks, and apply the masks."""

import bisect
import contextlib
import functools
import itertools
import math
from collections.abc import Container, Iterator
from typing import IO

import numpy as np
from numpy.typing import NDArray

from tokenblend.documents.identity import contents_of
from tokenblend.documents.where import compile_filter
from tokenblend.errors import DataError, TransientError
from tokenblend.executors.backend import Preload
from tokenblend.executors.dask_copies import once_confirmed
from tokenblend.fs.filesystems import is_local
from tokenblend.hashing import key_of
from tokenblend.selection.benchmarks import Benchmarks, load_benchmarks
from tokenblend.selection.chunk_maker import ChunkMaker
from tokenblend.selection.jobs import ChunkMemo, ChunkSummary, Found, Hit, Job, Request, RequestResult
from tokenblend.selection.marks import (
    FILTER_VERSION,
    FilterMarks,
    HitMarks,
    mark_filter,
    mark_hits,
    read_marks,
    with_unmatched_as_filtered,
    write_marks,
)
from tokenblend.selection.masks import ChunkFacts, apply_masks
from tokenblend.sources.files import InputFile, check_unchanged
from tokenblend.sources.opening import open_input
from tokenblend.sources.readers.detect import probe, reader_for
from tokenblend.sources.segments import OpenFile, Segment, TokenRows, strands_of
from tokenblend.store.chunks import ChunkIndex, Tally
from tokenblend.store.options import Recipe
from tokenblend.tokenizer.engines import TokenizerFiles, load_engine, reference


def preload_for(job: Job) -> Preload | None:
    """Give the call that loads the job's tokenizer, if the job may need it and it can be shared."""
    recipe = job.recipe
    is_known = all(
        len(request.memos) >= min(len(request.segments), request.count or math.inf) for request in job.requests
    )
    if is_known or recipe.shard_format or recipe.engine in ("transformers", "remote_code"):
        return None
    # Reading from object storage starts a thread, after which a process cannot fork.
    return functools.partial(_load_tokenizer, recipe) if is_local(recipe.tokenizer_folder) else None


def _load_tokenizer(recipe: Recipe) -> None:
    files = TokenizerFiles.at(recipe.tokenizer_folder)
    for engine in (load_engine(recipe.engine, files), reference(files)):
        engine.encode(["a"], recipe.parse_special_tokens)


def run_job(job: Job) -> list[RequestResult]:
    results = []
    for _, requests in itertools.groupby(job.requests, lambda request: request.number):
        with contextlib.ExitStack() as stack:
            reader = _FileWork(job, stack)
            results += [reader.result(request) for request in requests]
    return results


@contextlib.contextmanager
def _unchanged(file: InputFile) -> Iterator[None]:
    """Check afterwards that the file is as listed. After an error too: one being rewritten looks damaged."""
    try:
        yield
    except (DataError, TransientError, OSError):
        check_unchanged(file)
        raise
    check_unchanged(file)


class _FileWork:
    """Answers a job's requests for one file, which it opens only if the store cannot."""

    def __init__(self, job: Job, stack: contextlib.ExitStack) -> None:
        self.job, self.stack, self.chunks = job, stack, ChunkMaker(job)
        self.stream: IO[bytes] | None = None

    def result(self, request: Request) -> RequestResult:
        result, numbers = RequestResult({}, request.count), request.segments
        if request.count is not None:
            numbers = numbers[: bisect.bisect_left(numbers, request.count)]
        wanted = numbers if isinstance(numbers, range) else set(numbers)
        for number in numbers if request.count is not None else [one for one in request.memos if one in wanted]:
            if found := self._from_store(request, number):
                result.found[number] = found
        if len(result.found) < len(numbers) and self.job.is_wanted:
            self._read(request, wanted, numbers[-1], result)
        return result

    def _from_store(self, request: Request, number: int) -> Found | None:
        marks, memo = self._stored_filter_marks(request, number), request.memos.get(number)
        if marks and marks.is_void:
            return _without_chunk(marks)
        if memo is None or (self.job.where and marks is None):
            return None
        if not memo.key:
            return memo, None
        index, hits = self.chunks.stored(memo.key), self._stored_hits(memo.key)
        if index is None or index.packed_ids is None or (self.job.benchmarks and hits is None):
            return None
        return memo, self._summary(index, marks, hits, is_new=False)

    def _read(self, request: Request, wanted: Container[int], last: int, result: RequestResult) -> None:
        job, file = self.job, request.file
        if self.stream is None:
            self.stack.enter_context(_unchanged(file))
            self.stream = self.stack.enter_context(open_input(file))
        layout = request.layout or probe(file, self.stream, job.reading)
        filter_fields = compile_filter(job.where).fields if job.where else ()
        opened = OpenFile(file, self.stream, layout, job.reading, filter_fields, job.footers)
        count = 0
        for strand in [request.strand] if request.layout else strands_of(file, layout):
            for segment in reader_for(layout).segments(opened, strand):
                if count in wanted and count not in result.found:
                    result.found[count] = self._from_segment(request, count, segment)
                count += 1
                if count > last or not job.is_wanted:
                    return
        result.count = count

    def _from_segment(self, request: Request, number: int, segment: Segment) -> Found:
        job, marks, memo = self.job, None, request.memos.get(number)
        load = functools.cache(segment.load)
        with _naming(request.file):
            if job.where:
                marks = mark_filter(job.where, segment)
                once_confirmed(functools.partial(write_marks, job.marks, self._filter_name(request, number), marks))
                if marks.is_void:
                    return _without_chunk(marks)
            if memo and memo.key and (index := self.chunks.stored(memo.key)) and index.packed_ids is not None:
                key, is_new = memo.key, False
            elif len(data.starts) if isinstance(data := load(), TokenRows) else data:
                key, index, is_new = self.chunks.chunk_of(data)
            else:
                return ChunkMemo("", segment.input_bytes, segment.first_line), None
            hits = self._stored_hits(key)
            if job.benchmarks and hits is None:
                hits = mark_hits(job.benchmarks, contents_of(load(), job.recipe, Tally()))
                write_marks(job.marks, f"{job.benchmarks.key}/{key}", hits)
        return ChunkMemo(key, segment.input_bytes, segment.first_line), self._summary(index, marks, hits, is_new)

    def _filter_name(self, request: Request, number: int) -> str:
        """Name a filter's marks by their place: a table's chunk holds only the content, and says nothing of a score."""
        file = request.file
        place = key_of(self.job.reading_key, file.origin, file.full_stamp, request.strand.slot, number)
        return f"{key_of(FILTER_VERSION, self.job.where)}/{place}"

    def _stored_filter_marks(self, request: Request, number: int) -> FilterMarks | None:
        may_reuse = self.job.where and self.job.trust != "nothing"
        return read_marks(self.job.marks, self._filter_name(request, number), FilterMarks) if may_reuse else None

    def _stored_hits(self, key: str) -> HitMarks | None:
        benchmarks = self.job.benchmarks if self.job.trust != "nothing" else None
        return read_marks(self.job.marks, f"{benchmarks.key}/{key}", HitMarks) if benchmarks else None

    def _summary(
        self, index: ChunkIndex, marks: FilterMarks | None, hits: HitMarks | None, is_new: bool
    ) -> ChunkSummary:
        unmatched = np.frombuffer(marks.packed_unmatched + marks.packed_unreadable if marks else b"", "<u4")
        found = _hits_in(index, hits, unmatched, self.job.benchmarks) if hits and self.job.benchmarks else []
        facts = ChunkFacts(index, unmatched, np.array([hit.line for hit in found if hit.is_dropped], np.uint32))
        covered, counts = apply_masks(self.job.masks, facts)
        lengths = index.lengths
        return ChunkSummary(
            tally=with_unmatched_as_filtered(index.tally, marks, index.lines) if marks else index.tally,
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


@contextlib.contextmanager
def _naming(file: InputFile) -> Iterator[None]:
    """Put the file's name before an error that is about its records."""
    try:
        yield
    except DataError as error:
        raise (error if file.shown in str(error) else DataError(f"{file.shown} {error}")) from None


def _without_chunk(marks: FilterMarks) -> Found:
    filtered = len(marks.unmatched)
    summary = ChunkSummary(Tally(marks.lines, {"filtered": filtered})) if filtered else None
    return ChunkMemo("", marks.input_bytes, marks.first_line), summary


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
