"""What a worker does with a job: read segments, get their chunks, and apply the filters."""

import bisect
import contextlib
import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any

import msgspec
import numpy as np

from tokenblend.documents.tokenizer.engines import PYTHON_ENGINES, TokenizerFiles, load_engine, reference
from tokenblend.executors.backend import Preload
from tokenblend.executors.dask_copies import once_confirmed
from tokenblend.fs.filesystems import is_local
from tokenblend.fs.overlap import HomeThread, ahead, at_once, each
from tokenblend.hashing import key_of
from tokenblend.selection.chunk_maker import ChunkMaker
from tokenblend.selection.filters.contaminated import hits_in
from tokenblend.selection.filters.filter import (
    Answer,
    ChunkFacts,
    Filter,
    RecordFilter,
    Records,
    TextFilter,
    apply_filters,
)
from tokenblend.selection.filters.where import FieldFilter, Matches
from tokenblend.selection.jobs import ChunkMemo, ChunkSummary, Found, Job, Request, RequestResult
from tokenblend.sources.read_loop import open_file, segments_of
from tokenblend.sources.segments import OpenFile, Segment, TokenRows
from tokenblend.store.chunks import ChunkIndex, Finding, Tally
from tokenblend.store.options import Recipe

_FILES_AT_ONCE = 32
_SEGMENTS_AT_ONCE = 8
_Answers = dict[type[Filter], Answer]
_Rest = Callable[[], Found]
"""What is left to do for a segment once it has been read. Any thread may call it."""


def preload_for(job: Job) -> Preload | None:
    """Give the call that loads the job's tokenizer, if the job may need it and it can be shared."""
    is_known = all(
        len(request.memos) >= min(len(request.segments), request.count or math.inf) for request in job.requests
    )
    recipe = job.recipe
    if is_known or recipe.shard_format or recipe.engine in PYTHON_ENGINES:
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
        self.request = request
        self.result = RequestResult({}, request.count)
        self.numbers = request.segments
        if request.count is not None:
            self.numbers = self.numbers[: bisect.bisect_left(self.numbers, request.count)]
        self.wanted: Container[int] = self.numbers if isinstance(self.numbers, range) else set(self.numbers)

    def maybe_stored(self) -> Sequence[int]:
        if self.request.count is not None:
            return self.numbers
        return [number for number in self.request.memos if number in self.wanted]


def _finish(read: tuple[RequestResult, int, _Rest]) -> tuple[RequestResult, int, Found]:
    result, number, rest = read
    return result, number, _with_odd_rows(rest())


class _FileWork:
    """Answers a job's requests for one file, which it opens only if the store cannot."""

    def __init__(self, job: Job, home: HomeThread) -> None:
        self.job, self.home, self.chunks = job, home, ChunkMaker(job, home)
        self.field_filter = next((filter for filter in job.own_filters if isinstance(filter, FieldFilter)), None)
        self.text_filters = [filter for filter in job.own_filters if isinstance(filter, TextFilter)]

    def results(self, requests: list[Request]) -> list[RequestResult]:
        job, file = self.job, requests[0].file
        all_asked = [_Asked(request) for request in requests]
        known = [(asked, number) for asked in all_asked for number in asked.maybe_stored()]
        stored = job.chunks.each(lambda pair: self._from_store(pair[0].request, pair[1]), known)
        for (asked, number), found in zip(known, stored, strict=True):
            if found:
                asked.result.found[number] = _with_odd_rows(found)
        unanswered = [asked for asked in all_asked if len(asked.result.found) < len(asked.numbers)]
        if unanswered:
            filter_fields = self.field_filter.fields if self.field_filter else ()
            with open_file(file, job.reading, filter_fields, requests[0].layout, job.footers) as opened:
                read = (rest for asked in unanswered for rest in self._read(asked, opened))
                count = _SEGMENTS_AT_ONCE if self.home.is_serving else 1
                with contextlib.closing(read), ahead(_finish, read, count) as finished:
                    for result, number, found in finished:
                        result.found[number] = found
        return [asked.result for asked in all_asked]

    def _from_store(self, request: Request, number: int) -> Found | None:
        """Answer without the file, if the chunk and every filter's answer are stored."""
        matches: Matches | None = None
        if self.field_filter:
            matches = self._cached(self.field_filter, self._address(request, number))
            if matches is None:
                return None
            if matches.is_void:
                return _without_chunk(matches)
        memo = request.memos.get(number)
        if memo is None:
            return None
        if not memo.key:
            return memo, None
        index, answers = self.chunks.stored(memo.key), self._cached_answers(memo.key)
        if index is None or len(answers) < len(self.text_filters):
            return None
        return memo, self.home.call(self._summary, index, matches, answers, False)

    def _read(self, asked: _Asked, opened: OpenFile) -> Iterator[tuple[RequestResult, int, _Rest]]:
        request, result = asked.request, asked.result
        count = 0
        for segment in segments_of(
            opened, request.read_range if request.layout else None
        ):  # a small file is one read range
            if count in asked.wanted and count not in result.found:
                yield result, count, self._load(request, count, segment)
            count += 1
            if count > asked.numbers[-1]:
                return
        result.count = count

    def _load(self, request: Request, number: int, segment: Segment) -> _Rest:
        """Read as much of a segment as is needed, which only the thread that has the stream may do."""
        matches = (
            self.home.call(self.field_filter.examine, segment.filter_lines(), segment) if self.field_filter else None
        )
        if matches and matches.is_void:
            return functools.partial(self._pass_over, request, number, matches)
        memo = request.memos.get(number)
        stored_key = memo.key if memo else ""
        stored = self.chunks.stored(stored_key) if stored_key else None
        cached = self._cached_answers(stored_key) if stored else {}
        needs_records = (
            stored is None or len(cached) < len(self.text_filters) or (matches and matches.needs_recount(stored.tally))
        )
        records = segment.load_bounded() if needs_records else b""
        extent = (segment.input_bytes, segment.first_line, segment.odd_rows, segment.input_checksum)

        def rest() -> Found:
            if stored:
                key, index, is_new, answers = stored_key, stored, False, cached
            elif _is_empty(records):
                return ChunkMemo("", *extent), None
            else:
                key, index, is_new = self.chunks.chunk_of(records)
                answers = self._cached_answers(key)
            if matches:
                if matches.needs_recount(index.tally):
                    matches.matching_tally = self.home.call(matches.recount, records, self.job.recipe)
                self._save_matches(request, number, matches)
            for filter in self.text_filters:
                if type(filter) not in answers:
                    answers[type(filter)] = self.home.call(filter.examine, records, self.job.recipe)
                    filter.cache(self.job.filter_cache, key).write(answers[type(filter)])
            return ChunkMemo(key, *extent), self.home.call(self._summary, index, matches, answers, is_new)

        return rest

    def _pass_over(self, request: Request, number: int, matches: Matches) -> Found:
        self._save_matches(request, number, matches)
        return _without_chunk(matches)

    def _address(self, request: Request, number: int) -> str:
        file = request.file
        return key_of(self.job.reading_key, file.origin, file.full_stamp, request.read_range.start, number)

    def _save_matches(self, request: Request, number: int, matches: Matches) -> None:
        assert self.field_filter
        cache = self.field_filter.cache(self.job.filter_cache, self._address(request, number))
        once_confirmed(functools.partial(cache.write, matches))

    def _cached(self, filter: RecordFilter, name: str) -> Any:
        return None if self.job.force else filter.cache(self.job.filter_cache, name).read()

    def _cached_answers(self, chunk_key: str) -> _Answers:
        found = ((type(filter), self._cached(filter, chunk_key)) for filter in self.text_filters)
        return {kind: answer for kind, answer in found if answer is not None}

    def _summary(self, index: ChunkIndex, matches: Matches | None, answers: _Answers, is_new: bool) -> ChunkSummary:
        chunk = ChunkFacts(
            index, {**answers, type(self.field_filter): matches} if self.field_filter and matches else answers
        )
        dropped, counts = apply_filters([*self.job.own_filters, *self.job.filters], chunk)
        lengths = index.lengths
        return ChunkSummary(
            tally=matches.tally(index) if matches else index.tally,
            content=index.content,
            masked=index.masked,
            documents=len(lengths),
            tokens=int(lengths.sum()),
            left_out=np.packbits(dropped).tobytes() if counts else None,
            left_out_documents=counts,
            left_out_tokens=int(lengths[dropped].sum()),
            hits=hits_in(chunk) or (),
            is_new=is_new,
            gaps=matches.gaps if matches else None,
            unreadable=matches.unreadable if matches else 0,
            truncated=np.packbits(index.truncated).tobytes() if index.tally.truncated else None,
        )


def _is_empty(records: Records) -> bool:
    return len(records.starts) == 0 if isinstance(records, TokenRows) else not records


def _without_chunk(matches: Matches) -> Found:
    tally = matches.tally(None)
    summary = ChunkSummary(tally, gaps=matches.gaps) if tally.dropped else None
    return ChunkMemo("", matches.input_bytes, matches.first_line, matches.odd_rows), summary


def _with_odd_rows(found: Found) -> Found:
    memo, summary = found
    odd = memo.odd_rows
    if not odd:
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
