"""The file that holds one tokenized chunk.

    preamble   magic, format version, then the index's size and xxh3-64
    index      MessagePack: counts, bad records, and each document's length, hash, line and id, the payload's hash
    payload    the token ids; then each column's values, those of a flag as bits, lowest bit first

The index has its own checksum, so that selecting documents never reads tokens.
"""

import math
import struct
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from tokenblend.errors import DamagedChunk
from tokenblend.fs.folder import Folder
from tokenblend.hashing import Bytes
from tokenblend.store.columns import COLUMNS, LOSS_MASK, Column, Documents, Values

_PREAMBLE = struct.Struct("<8sIQQ")
_MAGIC, _VERSION = b"TBCHUNK\0", 1
_FIRST_READ_BYTES = 32 << 10
_PLAUSIBLE_INDEX_BYTES = 64 << 20
_MOST_BAD_KEPT = 1000
_SHORT_BYTES = 1024


class BadRecord(msgspec.Struct, array_like=True):
    line: int
    """Counted from 0 within the chunk."""
    reason: str


class Finding(msgspec.Struct):
    """Records of one kind that stop the run, or that it should warn of."""

    count: int
    line: int
    """Of the first, counted from 0 within the chunk."""
    detail: str
    """Data about the first, such as a field's name. It is stored, so it holds no wording."""


class Tally(msgspec.Struct):
    """What happened to a chunk's records, other than becoming documents."""

    lines: int = 0
    dropped: dict[str, int] = {}
    repaired: int = 0
    truncated: int = 0
    has_chat: bool = False
    bad: list[BadRecord] = []
    findings: dict[str, Finding] = {}
    size_bytes: int = 0
    """Of the records, as JSON Lines."""
    bad_bytes: int = 0
    """Of the lines that cannot be parsed. In both, a record that is too large to load counts as the limit."""
    full_lines: list[int] = []
    """Of the documents that reach `max_document_tokens` without a cut."""

    def drop(self, reason: str) -> None:
        self.dropped[reason] = self.dropped.get(reason, 0) + 1

    def reject(self, line: int, reason: str) -> None:
        self.drop("bad")
        if len(self.bad) < _MOST_BAD_KEPT:
            self.bad.append(BadRecord(line, reason))

    def note(self, kind: str, line: int, detail: str = "") -> None:
        """Count a record under a kind. `documents/findings.py` has the kinds, their effects and their wording."""
        self.findings.setdefault(kind, Finding(0, line, detail)).count += 1


class ChunkIndex(msgspec.Struct):
    dtype: str
    engine: str
    masked: bool
    tally: Tally
    packed_lengths: bytes
    packed_hashes: bytes
    content: int
    """A hash of the payload, so that whatever is built from the chunk is keyed by its tokens."""
    packed_lines: bytes
    packed_ids: bytes
    packed_prompts: bytes = b""
    """Empty if all documents are texts."""
    computed: list[str] | msgspec.UnsetType = msgspec.UNSET
    """The columns that follow the loss mask."""

    @property
    def columns(self) -> list[str]:
        """Name the payload's columns, in its order."""
        names = [LOSS_MASK.name] if self.masked else []
        return names + (self.computed or [])

    @property
    def lines(self) -> NDArray[np.uint32]:
        """Each document's line, counted from 0 within the segment."""
        return np.frombuffer(self.packed_lines, "<u4")

    @property
    def text_hashes(self) -> NDArray[np.uint64]:
        """Each document's id."""
        return np.frombuffer(self.packed_ids, "<u8")

    @property
    def prompts(self) -> NDArray[np.uint64]:
        """For each document, the keys of its first question and of its whole prompt. A text has its id for both."""
        if not self.packed_prompts:
            return np.repeat(self.text_hashes, 2).reshape(-1, 2)
        return np.frombuffer(self.packed_prompts, "<u8").reshape(-1, 2)

    @property
    def lengths(self) -> NDArray[np.int64]:
        return np.frombuffer(self.packed_lengths, "<u4").astype(np.int64)

    @property
    def truncated(self) -> NDArray[np.bool_]:
        """Flag the documents that were cut, in a chunk that has any."""
        lengths = self.lengths
        return np.logical_and(lengths == lengths.max(), ~np.isin(self.lines, self.tally.full_lines))

    @property
    def hashes(self) -> NDArray[np.uint64]:
        return np.frombuffer(self.packed_hashes, "<u8")


@dataclass(frozen=True)
class Chunk:
    index: ChunkIndex
    payload: bytes | memoryview

    @property
    def ids(self) -> NDArray[np.integer]:
        return np.frombuffer(self.payload, self.index.dtype, int(self.index.lengths.sum()))

    @property
    def documents(self) -> Documents:
        ids, columns = self.ids, {}
        rest = memoryview(self.payload)[ids.nbytes :]
        for name in self.index.columns:
            columns[name], size_bytes = _unpacked(COLUMNS[name], rest, len(ids))
            rest = rest[size_bytes:]
        return Documents(self.index.lengths, ids, columns)


def packed(column: Column, values: Values) -> bytes:
    """Give a column's values as a payload holds them."""
    return (np.packbits(values, bitorder="little") if column.is_flag else values).tobytes()


def _unpacked(column: Column, data: memoryview, tokens: int) -> tuple[Values, int]:
    """Give the values at the start of `data`, and how many bytes they take."""
    if not column.is_flag:
        return np.frombuffer(data, column.token_dtype, tokens), tokens * column.token_bytes
    count = tokens * math.prod(column.shape)
    bits = np.frombuffer(data, np.uint8, -(-count // 8))
    flags = np.unpackbits(bits, count=count, bitorder="little")
    return flags.astype(column.dtype, copy=False).reshape(tokens, *column.shape), len(bits)


def build_chunk(
    documents: list[bytes],
    masks: list[bytes] | None,
    dtype: str,
    engine: str,
    tally: Tally,
    lines: Sequence[int],
    ids: NDArray[np.uint64],
) -> Chunk:
    """Build a chunk. `documents` hold token ids; `masks` hold one byte per token."""
    lengths = np.fromiter(map(len, documents), np.int64, len(documents)) // np.dtype(dtype).itemsize
    names, parts = [], documents
    if masks:
        names = [LOSS_MASK.name]
        parts = [*documents, packed(LOSS_MASK, np.frombuffer(b"".join(masks), np.uint8))]
    return chunk_of_payload(b"".join(parts), lengths, names, dtype, engine, tally, lines, ids)


def slices(data: Bytes, starts: NDArray[np.int64], ends: NDArray[np.int64]) -> list[Bytes]:
    """Cut ranges out of `data`. Long ones are views, and short ones copies, which are quicker to make."""
    data = memoryview(data) if len(data) > _SHORT_BYTES * len(starts) else bytes(data)
    return [data[start:end] for start, end in zip(starts.tolist(), ends.tolist(), strict=True)]


def chunk_of_payload(
    payload: bytes,
    lengths: NDArray[np.int64],
    columns: Sequence[str],
    dtype: str,
    engine: str,
    tally: Tally,
    lines: Sequence[int],
    ids: NDArray[np.uint64],
) -> Chunk:
    sizes = lengths * np.dtype(dtype).itemsize
    ends = np.cumsum(sizes)
    hashes = np.fromiter(map(xxhash.xxh3_64_intdigest, slices(payload, ends - sizes, ends)), "<u8")
    index = ChunkIndex(
        dtype=dtype,
        engine=engine,
        masked=LOSS_MASK.name in columns,
        computed=[name for name in columns if name != LOSS_MASK.name] or msgspec.UNSET,
        tally=tally,
        packed_lengths=lengths.astype("<u4").tobytes(),
        packed_hashes=hashes.tobytes(),
        content=xxhash.xxh3_64_intdigest(payload),
        packed_lines=np.array(lines, "<u4").tobytes(),
        packed_ids=ids.astype("<u8").tobytes(),
    )
    return Chunk(index, payload)


def with_computed(chunk: Chunk, names: Collection[str]) -> Chunk:
    """Compute columns of a chunk's documents, and add them to it."""
    if not names:
        return chunk
    documents, parts = chunk.documents, [chunk.payload]
    for name in names:
        column = COLUMNS[name]
        assert column.compute
        values = np.asarray(column.compute(documents), column.dtype)
        expected = (len(documents.ids), *column.shape)
        if values.shape != expected:
            raise ValueError(f"The column `{name}` was computed with shape {values.shape}, and needs {expected}.")
        parts.append(packed(column, values))
    payload = b"".join(parts)
    index = msgspec.structs.replace(chunk.index, computed=list(names), content=xxhash.xxh3_64_intdigest(payload))
    return Chunk(index, payload)


def with_prompts(chunk: Chunk, prompts: NDArray[np.uint64] | None) -> Chunk:
    if prompts is None:
        return chunk
    return Chunk(msgspec.structs.replace(chunk.index, packed_prompts=prompts.tobytes()), chunk.payload)


def chunk_name(key: str) -> str:
    return f"{key[:2]}/{key}"


def write_chunk(folder: Folder, key: str, chunk: Chunk) -> None:
    index = msgspec.msgpack.encode(chunk.index)
    sums = (len(index), xxhash.xxh3_64_intdigest(index))
    folder.write(chunk_name(key), _PREAMBLE.pack(_MAGIC, _VERSION, *sums), index, chunk.payload, durable=False)


def read_index(folder: Folder, key: str) -> ChunkIndex:
    data = _read(folder, key, _FIRST_READ_BYTES)
    if len(data) == _FIRST_READ_BYTES:
        end = _PREAMBLE.size + _PREAMBLE.unpack_from(data)[2]
        if end > len(data):
            # A damaged preamble may claim any size.
            data = _read(folder, key, end if end < _PLAUSIBLE_INDEX_BYTES else None)
    return _parse(folder, key, data)[0]


def read_chunk(folder: Folder, key: str) -> Chunk:
    index, payload = _parse(folder, key, _read(folder, key, None))
    if xxhash.xxh3_64_intdigest(payload) != index.content:
        raise DamagedChunk(f"The chunk {folder.path(chunk_name(key))} fails its checksum.")
    return Chunk(index, payload)


def delete_damaged_chunks(folder: Folder, wanted: Sequence[tuple[str, int]]) -> tuple[bool, list[str]]:
    """Hash chunks, given by key and content. Tells whether all are as wanted, and what ailed those that it deleted."""
    are_usable, faults = True, []
    for key, content in wanted:
        try:
            are_usable &= read_chunk(folder, key).index.content == content
        except DamagedChunk as damage:
            are_usable = False
            if folder.size_bytes(chunk_name(key)) is not None:
                faults.append(str(damage))
                folder.delete(chunk_name(key))
    return are_usable, faults


def _read(folder: Folder, key: str, end: int | None) -> bytes:
    try:
        return folder.read(chunk_name(key), 0, end)
    except FileNotFoundError:
        raise DamagedChunk(f"The chunk {folder.path(chunk_name(key))} is missing.") from None


def _parse(folder: Folder, key: str, data: bytes) -> tuple[ChunkIndex, memoryview]:
    if len(data) >= _PREAMBLE.size:
        magic, version, index_bytes, index_sum = _PREAMBLE.unpack_from(data)
        body = memoryview(data)[_PREAMBLE.size :]
        if (magic, version, xxhash.xxh3_64_intdigest(body[:index_bytes])) == (_MAGIC, _VERSION, index_sum):
            try:
                return msgspec.msgpack.decode(body[:index_bytes], type=ChunkIndex), body[index_bytes:]
            except msgspec.ValidationError:
                raise DamagedChunk(f"The chunk {folder.path(chunk_name(key))} has another layout.") from None
    raise DamagedChunk(f"The chunk {folder.path(chunk_name(key))} is damaged.")
