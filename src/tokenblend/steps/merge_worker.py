"""A worker's part of a merge: writing one piece. Its imports are kept light."""

from dataclasses import dataclass

import numpy as np
import xxhash
from numpy.typing import NDArray

from tokenblend.errors import DamagedChunk
from tokenblend.fs.folder import Folder
from tokenblend.fs.pieces import PiecedFile
from tokenblend.hashing import Bytes
from tokenblend.store.chunks import read_chunk
from tokenblend.store.records import Pick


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
