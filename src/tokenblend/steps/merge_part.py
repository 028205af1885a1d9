"""Has the workers write one .bin in pieces at known offsets, and writes its .idx."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from tokenblend.executors.workers import Workers
from tokenblend.formats.megatron import write_document_index
from tokenblend.fs.checksums import FileSum, sum_of_stream
from tokenblend.fs.folder import Folder
from tokenblend.fs.pieces import begin_pieces
from tokenblend.fs.spill import Scratch
from tokenblend.steps.merge_worker import Piece, Target, piece_jobs, write_piece
from tokenblend.store.pieces import PartSize
from tokenblend.store.records import Part, Pick, Tokenized

_NO_LENGTHS = np.empty(0, np.int32)


class _Lengths:
    """The lengths of a part's documents, piece by piece. They wait in a scratch file: a part may have a billion."""

    def __init__(self) -> None:
        self._scratch = Scratch()
        self._addresses: dict[int, int] = {}
        self.histogram = np.zeros(31, np.int64)

    def take_from(self, piece: Piece, number: int) -> Piece:
        """Keep a piece's lengths, and give the piece without them."""
        self._addresses[number] = self._scratch.add(piece.lengths.tobytes())
        self.histogram += np.bincount(np.log2(piece.lengths[piece.lengths > 0]).astype(int), minlength=31)
        return replace(piece, lengths=_NO_LENGTHS)

    def blocks(self) -> Iterator[NDArray[np.int32]]:
        return (np.frombuffer(self._scratch.get(address), np.int32) for _, address in sorted(self._addresses.items()))


def write_part(
    folder: Folder,
    name: str,
    picks: Iterator[Pick],
    size: PartSize,
    chunks: Folder,
    tokenized: Tokenized,
    split_tokens: int | None,
    workers: Workers,
) -> Part:
    tokens, lengths = size.tokens, _Lengths()
    token_bytes = {".bin": np.dtype(tokenized.dtype).itemsize} | ({".mask": 1} if tokenized.masked else {})
    with contextlib.ExitStack() as on_failure:
        targets = {}
        for suffix, width in token_bytes.items():
            targets[suffix] = Target(begin_pieces(folder, name + suffix, tokens * width), width, tokens * width)
            on_failure.callback(targets[suffix].file.discard)
        written = workers.run(write_piece, piece_jobs(picks, chunks, targets))
        done = {job.number: lengths.take_from(piece, job.number) for job, piece in written}
        pieces = [done[number] for number in range(len(done))]
        for suffix, target in targets.items():
            target.file.commit([receipt for piece in pieces for receipt in piece.receipts[suffix]])
        on_failure.pop_all()
    sums = {name + suffix: FileSum([piece.sums[suffix] for piece in pieces]) for suffix in targets}
    with folder.writing(f"{name}.idx") as index:
        sequences = write_document_index(index, tokenized.dtype, lengths.blocks, split_tokens)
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
