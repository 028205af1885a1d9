"""Getting a segment's chunk: from the store if it is there, else by tokenizing."""

import logging

import msgspec

from tokenblend.documents.encode import encode_segment
from tokenblend.documents.tokenizer.engines import EXACT_BY_DEFINITION
from tokenblend.errors import DamagedChunk, redact
from tokenblend.fs.overlap import HomeThread
from tokenblend.hashing import checksum
from tokenblend.selection.jobs import Job
from tokenblend.sources.record_lines import SpooledLines
from tokenblend.sources.segments import TokenRows
from tokenblend.store.chunks import ChunkIndex, read_index, write_chunk
from tokenblend.store.options import chat_key, chunk_key, text_key

_CROSS_CHECK_BYTES = 32 << 20
_unchecked_bytes = _CROSS_CHECK_BYTES


class ChunkMaker:
    def __init__(self, job: Job, home: HomeThread) -> None:
        self._job, self._home = job, home
        self._options_keys = (text_key(job.recipe), chat_key(job.recipe))

    def stored(self, key: str) -> ChunkIndex | None:
        """Read a chunk's index, if the chunk is there and the job may use it."""
        job = self._job
        try:
            index = read_index(job.chunks, key)
        except DamagedChunk as damage:
            if not isinstance(damage.__context__, FileNotFoundError | msgspec.ValidationError):  # a mere miss
                logging.getLogger(__name__).warning("%s Making it again.", redact(str(damage)))
            return None
        # Whoever asks for the reference has reason to doubt what a fast engine made.
        return None if job.recipe.engine in EXACT_BY_DEFINITION and index.engine not in EXACT_BY_DEFINITION else index

    def chunk_of(self, data: bytes | SpooledLines | TokenRows) -> tuple[str, ChunkIndex, bool]:
        """Give the chunk's key and index, and whether it had to be tokenized."""
        job, content = self._job, content_hash(data)
        as_text, as_chat = keys = [chunk_key(key, content) for key in self._options_keys]
        if not job.force:
            indexes = map(self.stored, keys) if job.chunks.is_local else job.chunks.each(self.stored, keys)
            for key, index in zip(keys, indexes, strict=True):
                if index:
                    return key, index, False
        chunk = self._home.call(lambda: encode_segment(data, job.recipe, _cross_check_is_due(data)))
        key = as_chat if chunk.index.tally.has_chat else as_text
        write_chunk(job.chunks, key, chunk)
        return key, chunk.index, True


def _cross_check_is_due(data: bytes | SpooledLines | TokenRows) -> bool:
    """Tell whether to check the engine: on a worker's first text, then by volume, so that small files stay fast."""
    global _unchecked_bytes
    if not isinstance(data, bytes):
        return isinstance(data, SpooledLines)
    is_due = _unchecked_bytes >= _CROSS_CHECK_BYTES
    _unchecked_bytes = len(data) + (0 if is_due else _unchecked_bytes)
    return is_due


def content_hash(data: bytes | SpooledLines | TokenRows) -> list[str]:
    if isinstance(data, SpooledLines):
        return [data.checksum()]
    if isinstance(data, bytes):
        return [checksum(data)]
    return [data.ids.dtype.str, *(checksum(array.data) for array in (data.ids, data.starts, data.ends))]
