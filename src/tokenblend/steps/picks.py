"""Chosen documents of chunks, and a worker's part of a merge: writing them out. Its imports are kept light."""

from dataclasses import dataclass

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from tokenblend.chunks import read_chunk
from tokenblend.errors import DamagedChunk
from tokenblend.hashing import Bytes
from tokenblend.storage.folder import Folder
from tokenblend.storage.pieces import PiecedFile


class Pick(msgspec.Struct, frozen=True, array_like=True):
    """The chosen documents of one chunk."""

    key: str
    content: int
    documents: int
    tokens: int
    bits: bytes | None
    """A bit for each document of the chunk; None means all."""

    def chosen(self, documents: int) -> NDArray[np.bool_]:
        return np.ones(documents, bool) if self.bits is None else unpacked(self.bits, documents)


def unpacked(bits: bytes | None, count: int) -> NDArray[np.bool_]:
    return np.unpackbits(np.frombuffer(bits, np.uint8), count=count).view(bool) if bits else np.zeros(count, bool)


@dataclass(frozen=True)
class PieceJob:
    number: int
    offset_tokens: int
    picks: list[Pick]
    chunks: Folder
    files: dict[str, PiecedFile]


@dataclass(frozen=True)
class Piece:
    lengths: NDArray[np.int32]
    trainable_tokens: int
    written: dict[str, tuple[str, int, str]]
    """Receipt, size and checksum, by suffix."""


def write_piece(job: PieceJob) -> Piece:
    lengths, trainable = [], 0
    data: dict[str, list[Bytes]] = {suffix: [] for suffix in job.files}
    for pick in job.picks:
        chunk = read_chunk(job.chunks, pick.key)
        if chunk.index.content != pick.content:
            raise DamagedChunk(f"The chunk {pick.key} was made again with other tokens.")
        all_lengths = chunk.index.lengths
        chosen = pick.chosen(len(all_lengths))
        tokens = slice(None) if pick.bits is None else np.repeat(chosen, all_lengths)
        lengths.append(all_lengths[chosen].astype(np.int32))
        data[".bin"].append(chunk.ids[tokens].view(np.uint8).data)
        if ".mask" in data:
            data[".mask"].append((mask := chunk.mask[tokens]).data)
            trainable += int(np.count_nonzero(mask))
    piece_tokens = sum(pick.tokens for pick in job.picks)
    written = {}
    for suffix, parts in data.items():
        digest, size = xxhash.xxh3_128(), sum(map(len, parts))
        for part in parts:
            digest.update(part)
        receipt = job.files[suffix].put(job.number, job.offset_tokens * (size // max(piece_tokens, 1)), parts)
        written[suffix] = (receipt, size, digest.hexdigest())
    return Piece(np.concatenate(lengths), trainable if ".mask" in data else piece_tokens, written)
