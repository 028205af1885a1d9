"""What a worker does: read segments, and tokenize those that the store lacks."""

import contextlib
import functools
import itertools
import logging
import math
import os
from collections.abc import Iterator
from typing import IO, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from tokenblend.documents.encode import encode_segment
from tokenblend.documents.reuse import renew
from tokenblend.errors import DamagedChunk, DataError, TransientError, redact
from tokenblend.executors.backend import Preload
from tokenblend.fs.filesystems import is_local
from tokenblend.fs.folder import Folder
from tokenblend.hashing import checksum
from tokenblend.sources.files import InputFile, check_unchanged
from tokenblend.sources.opening import open_input
from tokenblend.sources.readers.detect import probe, reader_for
from tokenblend.sources.segments import Layout, OpenFile, Segment, Strand, TokenRows, strands_of
from tokenblend.store.chunks import Chunk, ChunkIndex, Tally, read_chunk, read_index, write_chunk
from tokenblend.store.options import Reading, Recipe, chat_key, chunk_key, first_chat_key, text_key
from tokenblend.tokenizer.engines import EXACT_BY_DEFINITION, TokenizerFiles, load_engine, reference

Trust = Literal["index", "checksum", "nothing"]
"""How much of a stored chunk is checked before it is reused. With "nothing", only a request's memos are believed."""

_CROSS_CHECK_BYTES = 32 << 20
_unchecked_bytes = _CROSS_CHECK_BYTES


class ChunkMemo(msgspec.Struct, frozen=True, array_like=True):
    """What reading a segment revealed. With it, an unchanged file is not read again."""

    key: str
    """Empty when no record starts in the segment."""
    input_bytes: int
    first_line: int | None


class HeldOut(msgspec.Struct, frozen=True):
    """Which documents belong to validation, by their hash."""

    below: int = 0
    folder: str = ""
    name: str = ""
    """A file of sorted hashes."""

    def covers(self, hashes: NDArray[np.uint64]) -> NDArray[np.bool_]:
        if not self.name:
            return hashes < np.uint64(self.below)
        known = _held_out_hashes(self.folder, self.name)
        return known[np.minimum(np.searchsorted(known, hashes), len(known) - 1)] == hashes


@functools.lru_cache(maxsize=16)
def _held_out_hashes(folder: str, name: str) -> NDArray[np.uint64]:
    return np.frombuffer(Folder(folder).read(name), "<u8")


class ChunkSummary(msgspec.Struct):
    """All that the driver learns of a chunk."""

    content: int
    masked: bool
    documents: int
    tokens: int
    excluded: bytes | None
    """A bit for each document, set if `HeldOut` covers it; None if it covers none."""
    excluded_documents: int
    excluded_tokens: int
    tally: Tally
    is_new: bool


class Request(msgspec.Struct):
    """Some segments of one strand."""

    number: int
    file: InputFile
    layout: Layout | None
    strand: Strand
    segments: range
    """May reach past the strand's end."""
    memos: dict[int, ChunkMemo]
    count: int | None


class Job(msgspec.Struct):
    requests: list[Request]
    reading: Reading
    recipe: Recipe
    chunks: Folder
    held_out: HeldOut | None
    trust: Trust
    while_exists: str | None = None
    """A local file. Once it is gone, the job ends at the next chunk, with what it has."""

    @property
    def is_wanted(self) -> bool:
        return self.while_exists is None or os.path.exists(self.while_exists)


class RequestResult(msgspec.Struct):
    found: dict[int, tuple[ChunkMemo, ChunkSummary | None]]
    count: int | None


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
    def __init__(self, job: Job, stack: contextlib.ExitStack) -> None:
        self.job, self.stack = job, stack
        self.stream: IO[bytes] | None = None
        self.keys = (text_key(job.recipe), chat_key(job.recipe))

    def result(self, request: Request) -> RequestResult:
        result = RequestResult({}, request.count)
        wanted = request.segments
        if request.count is not None:
            wanted = range(wanted.start, min(wanted.stop, request.count), wanted.step)
        for number, memo in request.memos.items():
            if number not in wanted:
                continue
            if not memo.key:
                result.found[number] = (memo, None)
            elif index := self._stored(memo.key):
                result.found[number] = (memo, self._summary(index, False))
        if len(result.found) < len(wanted) and self.job.is_wanted:
            self._read(request, wanted, result)
        return result

    def _read(self, request: Request, wanted: range, result: RequestResult) -> None:
        if self.stream is None:
            self.stack.enter_context(_unchanged(request.file))
            self.stream = self.stack.enter_context(open_input(request.file))
        layout = request.layout or probe(request.file, self.stream, self.job.reading)
        opened = OpenFile(request.file, self.stream, layout, self.job.reading)
        count = 0
        for strand in [request.strand] if request.layout else strands_of(request.file, layout):
            for segment in reader_for(layout).segments(opened, strand):
                if count in wanted and count not in result.found:
                    result.found[count] = self._chunk(request.file, segment)
                count += 1
                if count > wanted[-1] or not self.job.is_wanted:
                    return
        result.count = count

    def _chunk(self, file: InputFile, segment: Segment) -> tuple[ChunkMemo, ChunkSummary | None]:
        data = segment.load()
        if not (len(data.starts) if isinstance(data, TokenRows) else data):
            return ChunkMemo("", segment.input_bytes, segment.first_line), None
        content = _content_hash(data)
        as_text, as_chat = (chunk_key(key, content) for key in self.keys)
        recipe, chunk = self.job.recipe, None
        keys = dict.fromkeys((as_text, as_chat, chunk_key(first_chat_key(recipe), content)))
        older = []
        for key in keys:
            if self.job.trust == "nothing" or not (index := self._stored(key)):
                continue
            if index.packed_lines is None and isinstance(data, bytes):
                older.append((key, index))
            elif key in (as_text, as_chat):
                return ChunkMemo(key, segment.input_bytes, segment.first_line), self._summary(index, False)
        try:
            for key, index in older:
                assert isinstance(data, bytes)
                with contextlib.suppress(DamagedChunk):  # it is made again below
                    renewed = renew(data, recipe, index, functools.partial(read_chunk, self.job.chunks, key))
                    if renewed is index:
                        return ChunkMemo(key, segment.input_bytes, segment.first_line), self._summary(index, False)
                    chunk = renewed if isinstance(renewed, Chunk) else chunk
            is_new = chunk is None
            chunk = chunk or encode_segment(data, recipe, _cross_check_is_due(data))
        except DataError as error:
            raise DataError(f"{file.shown} {error}") from None
        key = as_chat if chunk.index.tally.has_chat else as_text
        write_chunk(self.job.chunks, key, chunk)
        return ChunkMemo(key, segment.input_bytes, segment.first_line), self._summary(chunk.index, is_new)

    def _stored(self, key: str) -> ChunkIndex | None:
        job = self.job
        try:
            index = read_chunk(job.chunks, key).index if job.trust == "checksum" else read_index(job.chunks, key)
        except DamagedChunk as damage:
            if not isinstance(damage.__context__, FileNotFoundError):
                logging.getLogger(__name__).warning("%s Making it again.", redact(str(damage)))
            return None
        # Whoever asks for the reference has reason to doubt what a fast engine made.
        return None if job.recipe.engine in EXACT_BY_DEFINITION and index.engine not in EXACT_BY_DEFINITION else index

    def _summary(self, index: ChunkIndex, is_new: bool) -> ChunkSummary:
        lengths = index.lengths
        excluded = self.job.held_out.covers(index.hashes) if self.job.held_out else np.zeros(len(lengths), bool)
        return ChunkSummary(
            content=index.content,
            masked=index.masked,
            documents=len(lengths),
            tokens=int(lengths.sum()),
            excluded=np.packbits(excluded).tobytes() if excluded.any() else None,
            excluded_documents=int(excluded.sum()),
            excluded_tokens=int(lengths[excluded].sum()),
            tally=index.tally,
            is_new=is_new,
        )


def _cross_check_is_due(data: bytes | TokenRows) -> bool:
    """Tell whether to check the engine: on a worker's first text, then by volume, so that small files stay fast."""
    global _unchecked_bytes
    if not isinstance(data, bytes):
        return False
    is_due = _unchecked_bytes >= _CROSS_CHECK_BYTES
    _unchecked_bytes = len(data) + (0 if is_due else _unchecked_bytes)
    return is_due


def _content_hash(data: bytes | TokenRows) -> list[str]:
    if isinstance(data, bytes):
        return [checksum(data)]
    return [data.ids.dtype.str, *(checksum(array.data) for array in (data.ids, data.starts, data.ends))]
