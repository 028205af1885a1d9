"""Has the workers write a source's selected documents as .bin/.idx pairs, with one more file for each column.

A part is one such pair. A piece is what one worker writes of it, at a known offset, and has its own checksum. The rules
for both are part of the stored format: the checksums seed the shuffle, so another rule would give other exports.
"""

import contextlib
import itertools
import math
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from tokenblend.documents.framing import split_tokens
from tokenblend.errors import DamagedChunk
from tokenblend.executors.workers import Workers
from tokenblend.fs.checksums import FileSum, sum_of_stream
from tokenblend.fs.folder import Folder
from tokenblend.fs.overlap import ahead, at_once
from tokenblend.fs.pieces import PiecedFile, begin_pieces, cut
from tokenblend.fs.spill import DiskList, DiskTable
from tokenblend.hashing import Bytes, key_of
from tokenblend.limits import LIMITS
from tokenblend.selection.recording import TokenizedSource
from tokenblend.store import keys
from tokenblend.store.annotations import Annotated
from tokenblend.store.chunks import read_chunk
from tokenblend.store.columns import COLUMNS, LOSS_MASK
from tokenblend.store.gathered import Gathered
from tokenblend.store.prefixes import write_document_index
from tokenblend.store.records import Merged, Part, SelectionRow

_NO_LENGTHS = np.empty(0, np.int32)


class MergedSource(msgspec.Struct, frozen=True):
    tokenized: TokenizedSource
    record: Merged
    cached: bool
    predictions: dict[str, Annotated] = {}
    """By split, once the annotate step has added them."""
    predictions_cached: bool = True
    gathered: Gathered | None = None
    """Its records, once the gather step has added them."""

    @property
    def is_all_cached(self) -> bool:
        return self.tokenized.cached and self.cached and self.predictions_cached


def _columns_of(source: TokenizedSource) -> list[str]:
    names = [LOSS_MASK.name] if source.record.masked else []
    return [*names, *source.resolved.recipe.columns]


def bytes_per_token(source: TokenizedSource) -> dict[str, int]:
    """Give what a token takes in each of a merged source's files but the index, by suffix."""
    widths = {COLUMNS[name].suffix: COLUMNS[name].token_bytes for name in _columns_of(source)}
    return {".bin": np.dtype(source.record.dtype).itemsize} | widths


@dataclass
class PartSize:
    rows: int = 0
    documents: int = 0
    tokens: int = 0


def split_into_parts(rows: DiskList[SelectionRow], token_bytes: int) -> list[PartSize]:
    """Group the rows into parts of about equal size: a short last one could hang Megatron's split."""

    def load_of(row: SelectionRow) -> float:
        return max(row.tokens * token_bytes / LIMITS.part_bytes, row.documents / LIMITS.part_documents)

    total, end = sum(map(load_of, rows)), 0.0
    parts: list[PartSize] = []
    previous = None
    for row in rows:
        load = load_of(row)
        end += load
        number = int((end - load / 2) / total * math.ceil(total))
        if number != previous:
            parts.append(PartSize())
        part, previous = parts[-1], number
        part.rows += 1
        part.documents += row.documents
        part.tokens += row.tokens
    return parts


def split_into_pieces(rows: Iterable[SelectionRow]) -> Iterator[list[SelectionRow]]:
    """Group a part's rows into pieces. A piece ends with the row that brings it to LIMITS.piece_tokens."""
    piece: list[SelectionRow] = []
    tokens = 0
    for row in rows:
        piece.append(row)
        tokens += row.tokens
        if tokens >= LIMITS.piece_tokens:
            yield piece
            piece, tokens = [], 0
    if piece:
        yield piece


class Target(NamedTuple):
    """The .bin, or a column's file, that is being written."""

    file: PiecedFile
    token_bytes: int
    size_bytes: int

    def boundary_bytes(self, tokens: int) -> int:
        """Give the first offset at or after a token at which a write may start or end."""
        grain = self.file.grain_bytes
        return min(-(-tokens * self.token_bytes // grain) * grain, self.size_bytes)


@dataclass(frozen=True)
class PieceJob:
    """A piece is summed as it is, but what the job writes starts and ends at the boundaries that follow its ends."""

    number: int
    offset_tokens: int
    rows: list[SelectionRow]
    following: list[SelectionRow]
    """The rows after the piece that reach as far as those boundaries."""
    chunks: Folder
    columns: list[str]
    targets: dict[str, Target]


@dataclass(frozen=True)
class Piece:
    lengths: NDArray[np.int32]
    trainable_tokens: int
    sums: dict[str, tuple[int, str]]
    """Size and checksum, by suffix."""
    receipts: dict[str, list[str]]


def piece_jobs(
    rows: Iterable[SelectionRow], chunks: Folder, columns: list[str], targets: dict[str, Target]
) -> Iterator[PieceJob]:
    start_tokens, unread = 0, iter(rows)
    looked_at: deque[SelectionRow] = deque()  # the rows after the piece that have been read
    rest = iter(lambda: looked_at.popleft() if looked_at else next(unread, None), None)
    for number, piece in enumerate(split_into_pieces(rest)):
        end_tokens = reach_tokens = start_tokens + sum(row.tokens for row in piece)
        following: list[SelectionRow] = []
        for target in targets.values():
            end_bytes = target.boundary_bytes(end_tokens)
            if target.boundary_bytes(start_tokens) == end_bytes:  # an earlier job writes all of this piece
                continue
            while reach_tokens * target.token_bytes < end_bytes:
                if len(following) == len(looked_at):
                    looked_at.append(next(unread))
                following.append(looked_at[len(following)])
                reach_tokens += following[-1].tokens
        yield PieceJob(number, start_tokens, piece, following, chunks, columns, targets)
        start_tokens = end_tokens


def _read_row(job: PieceJob, row: SelectionRow) -> tuple[NDArray[np.int32], dict[str, Bytes]]:
    """Give the chosen documents' lengths, and their bytes by suffix."""
    chunk = read_chunk(job.chunks, row.key)
    if chunk.index.content != row.content:
        raise DamagedChunk(f"The chunk {row.key} was made again with other tokens.")
    documents = chunk.documents
    if row.bits is not None:
        documents = documents.where(row.chosen(len(documents)))
    arrays = {COLUMNS[name].suffix: documents.values(COLUMNS[name]) for name in job.columns} | {".bin": documents.ids}
    data: dict[str, Bytes] = {suffix: array.reshape(-1).view(np.uint8).data for suffix, array in arrays.items()}
    return documents.lengths.astype(np.int32), data


def write_piece(job: PieceJob) -> Piece:
    rows = itertools.chain(job.rows, job.following)
    with ahead(lambda row: _read_row(job, row), rows, at_once(job.chunks.url)) as results:
        read = list(results)
    own, tokens = read[: len(job.rows)], sum(row.tokens for row in job.rows)
    sums, receipts = {}, {}
    for suffix, target in job.targets.items():
        digest = xxhash.xxh3_128()
        for _, data in own:
            digest.update(data[suffix])
        sums[suffix] = (tokens * target.token_bytes, digest.hexdigest())
        start, end = (target.boundary_bytes(job.offset_tokens + at) for at in (0, tokens))
        first = job.offset_tokens * target.token_bytes
        parts = cut([data[suffix] for _, data in read], start - first, end - first)
        receipts[suffix] = target.file.put(start, parts) if parts or not job.number else []
    trainable = tokens
    if LOSS_MASK.name in job.columns:
        trainable = sum(int(np.count_nonzero(np.frombuffer(data[LOSS_MASK.suffix], np.uint8))) for _, data in own)
    return Piece(np.concatenate([lengths for lengths, _ in own]), trainable, sums, receipts)


class _Lengths:
    """The lengths of a part's documents, piece by piece. They wait on disk: a part may have a billion."""

    def __init__(self) -> None:
        self._by_piece = DiskTable(bytes)
        self.histogram = np.zeros(31, np.int64)

    def take_from(self, piece: Piece, number: int) -> Piece:
        """Keep a piece's lengths, and give the piece without them."""
        self._by_piece.put(number, piece.lengths.tobytes())
        self.histogram += np.bincount(np.log2(piece.lengths[piece.lengths > 0]).astype(int), minlength=31)
        return replace(piece, lengths=_NO_LENGTHS)

    def blocks(self) -> Iterator[NDArray[np.int32]]:
        return (np.frombuffer(packed, np.int32) for packed in self._by_piece)


def write_part(
    folder: Folder, name: str, rows: Iterator[SelectionRow], size: PartSize, source: TokenizedSource, workers: Workers
) -> Part:
    tokens, lengths = size.tokens, _Lengths()
    chunks = source.resolved.store.root / source.record.chunks
    with contextlib.ExitStack() as on_failure:
        targets = {}
        for suffix, width in bytes_per_token(source).items():
            targets[suffix] = Target(begin_pieces(folder, name + suffix, tokens * width), width, tokens * width)
            on_failure.callback(targets[suffix].file.discard)
        written = workers.run(write_piece, piece_jobs(rows, chunks, _columns_of(source), targets))
        done = {job.number: lengths.take_from(piece, job.number) for job, piece in written}
        pieces = [done[number] for number in range(len(done))]
        for suffix, target in targets.items():
            target.file.commit([receipt for piece in pieces for receipt in piece.receipts[suffix]])
        on_failure.pop_all()
    sums = {name + suffix: FileSum([piece.sums[suffix] for piece in pieces]) for suffix in targets}
    with folder.writing(f"{name}.idx") as index:
        sequences = write_document_index(
            index, source.record.dtype, lengths.blocks, split_tokens(source.resolved.recipe)
        )
        sums[f"{name}.idx"] = sum_of_stream(index)
    return Part(
        name=name,
        tokens=tokens,
        documents=size.documents,
        sequences=sequences,
        trainable_tokens=sum(piece.trainable_tokens for piece in pieces),
        length_histogram=np.trim_zeros(lengths.histogram, "b").tolist(),
        files=sums,
    )


def merged_key(tokenized: TokenizedSource) -> str:
    key, most_tokens = keys.merged_key(tokenized.record), split_tokens(tokenized.resolved.recipe)
    return key_of(key, most_tokens) if most_tokens else key
