"""A worker's part of a merge: writing one piece. Its imports are kept light."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from tokenblend.errors import DamagedChunk
from tokenblend.fs.folder import Folder
from tokenblend.fs.overlap import ahead, at_once
from tokenblend.fs.pieces import PiecedFile, cut
from tokenblend.hashing import Bytes
from tokenblend.store.chunks import read_chunk
from tokenblend.store.pieces import split_into_pieces
from tokenblend.store.records import Pick


class Target(NamedTuple):
    """A .bin or a .mask that is being written."""

    file: PiecedFile
    token_bytes: int
    size_bytes: int

    def boundary_bytes(self, tokens: int) -> int:
        """Give the first place at or after a token at which a write may start or end."""
        grain = self.file.grain_bytes
        return min(-(-tokens * self.token_bytes // grain) * grain, self.size_bytes)


@dataclass(frozen=True)
class PieceJob:
    """A piece is summed as it is, but what the job writes starts and ends at the boundaries that follow its ends."""

    number: int
    offset_tokens: int
    picks: list[Pick]
    following: list[Pick]
    """The picks after the piece that reach as far as those boundaries."""
    chunks: Folder
    targets: dict[str, Target]


@dataclass(frozen=True)
class Piece:
    lengths: NDArray[np.int32]
    trainable_tokens: int
    sums: dict[str, tuple[int, str]]
    """Size and checksum, by suffix."""
    receipts: dict[str, list[str]]


def piece_jobs(picks: Iterable[Pick], chunks: Folder, targets: dict[str, Target]) -> Iterator[PieceJob]:
    start_tokens, unread = 0, iter(picks)
    looked_at: deque[Pick] = deque()  # the picks after the piece that have been read
    rest = iter(lambda: looked_at.popleft() if looked_at else next(unread, None), None)
    for number, piece in enumerate(split_into_pieces(rest)):
        end_tokens = reach_tokens = start_tokens + sum(pick.tokens for pick in piece)
        following: list[Pick] = []
        for target in targets.values():
            end_bytes = target.boundary_bytes(end_tokens)
            while target.boundary_bytes(start_tokens) < end_bytes > reach_tokens * target.token_bytes:
                if len(following) == len(looked_at):
                    looked_at.append(next(unread))
                following.append(looked_at[len(following)])
                reach_tokens += following[-1].tokens
        yield PieceJob(number, start_tokens, piece, following, chunks, targets)
        start_tokens = end_tokens


def _read_pick(job: PieceJob, pick: Pick) -> tuple[NDArray[np.int32], dict[str, Bytes]]:
    """Give the chosen documents' lengths, and their bytes by suffix."""
    chunk = read_chunk(job.chunks, pick.key)
    if chunk.index.content != pick.content:
        raise DamagedChunk(f"The chunk {pick.key} was made again with other tokens.")
    lengths = chunk.index.lengths
    chosen = pick.chosen(len(lengths))
    tokens = slice(None) if pick.bits is None else np.repeat(chosen, lengths)
    data: dict[str, Bytes] = {".bin": chunk.ids[tokens].view(np.uint8).data}
    if ".mask" in job.targets:
        data[".mask"] = chunk.mask[tokens].data
    return lengths[chosen].astype(np.int32), data


def write_piece(job: PieceJob) -> Piece:
    picks = itertools.chain(job.picks, job.following)
    with ahead(lambda pick: _read_pick(job, pick), picks, at_once(job.chunks.url)) as results:
        read = list(results)
    own, tokens = read[: len(job.picks)], sum(pick.tokens for pick in job.picks)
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
    masks = (np.frombuffer(data[".mask"], np.uint8) for _, data in own)
    trainable = sum(map(np.count_nonzero, masks)) if ".mask" in job.targets else tokens
    return Piece(np.concatenate([lengths for lengths, _ in own]), int(trainable), sums, receipts)
