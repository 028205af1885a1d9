"""What a worker does: read segments, and tokenize those that the store lacks."""

import contextlib
import functools
import itertools
from collections.abc import Iterator
from typing import IO, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from tokenblend.documents.encode import encode_segment
from tokenblend.errors import DamagedChunk, DataError, TransientError
from tokenblend.fs.folder import Folder
from tokenblend.hashing import checksum
from tokenblend.sources.files import InputFile, check_unchanged
from tokenblend.sources.opening import open_input
from tokenblend.sources.readers.detect import probe, reader_for
from tokenblend.sources.segments import Layout, OpenFile, Segment, Strand, TokenRows, strands_of
from tokenblend.store.chunks import ChunkIndex, Tally, read_chunk, read_index, write_chunk
from tokenblend.store.options import Reading, Recipe, chat_key, chunk_key, text_key
from tokenblend.tokenizer.engines import EXACT_BY_DEFINITION

Trust = Literal["index", "checksum", "nothing"]
"""How much of a stored chunk is checked before it is reused. With "nothing", only a request's notes are believed."""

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
    notes: dict[int, ChunkMemo]
    count: int | None


class Job(msgspec.Struct):
    requests: list[Request]
    reading: Reading
    recipe: Recipe
    chunks: Folder
    held_out: HeldOut | None
    trust: Trust


class RequestResult(msgspec.Struct):
    found: dict[int, tuple[ChunkMemo, ChunkSummary | None]]
    count: int | None


def run_job(job: Job) -> list[RequestResult]:
    results = []
    for _, requests in itertools.groupby(job.requests, lambda request: request.number):
        with contextlib.ExitStack() as stack:
            reader = _FileWork(job, stack)
            results += [reader.result(request) for request in requests]
    return results


@contextlib.contextmanager
def _unchanged(file: InputFile) -> Iterator[None]:
    """A file that is being rewritten looks damaged, so its change is the better explanation of any error."""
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
        for number, note in request.notes.items():
            if number in wanted and (not note.key or (index := self._stored(note.key))):
                result.found[number] = (note, self._summary(index, False) if note.key and index else None)
        if len(result.found) < len(wanted):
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
                if count > wanted[-1]:
                    return
        result.count = count

    def _chunk(self, file: InputFile, segment: Segment) -> tuple[ChunkMemo, ChunkSummary | None]:
        data = segment.load()
        if not (len(data.starts) if isinstance(data, TokenRows) else data):
            return ChunkMemo("", segment.input_bytes, segment.first_line), None
        content = _content_hash(data)
        as_text, as_chat = (chunk_key(key, content) for key in self.keys)
        for key in (as_text, as_chat):
            if self.job.trust != "nothing" and (index := self._stored(key)):
                return ChunkMemo(key, segment.input_bytes, segment.first_line), self._summary(index, False)
        try:
            chunk = encode_segment(data, self.job.recipe, _cross_check_is_due(data))
        except DataError as error:
            raise DataError(f"{file.shown} {error}") from None
        key = as_chat if chunk.index.tally.has_chat else as_text
        write_chunk(self.job.chunks, key, chunk)
        return ChunkMemo(key, segment.input_bytes, segment.first_line), self._summary(chunk.index, True)

    def _stored(self, key: str) -> ChunkIndex | None:
        job = self.job
        try:
            index = read_chunk(job.chunks, key).index if job.trust == "checksum" else read_index(job.chunks, key)
        except DamagedChunk:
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
    """For a worker's first text, and then by volume: counting chunks would make small files slow."""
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
