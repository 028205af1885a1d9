"""The sample order: a position in [0, 1) for every document, such that those below t stand for the source.

A sample is the documents of lowest position. No position depends on the cap, so a smaller sample is part of a larger.
This module is the arithmetic. `walk` goes through the chunks by position, and `take` stops at the cap.

A document gets its position in three steps:

1. Its file's chunks are shuffled (`chunk_order`). Chunk j comes in the order of frac(hash + j x 0.618...), which is
   even at every prefix, and stable when the file grows.
2. The shuffled chunks go in rounds of a few. A round has an interval of [0, 1) as wide as its part of the file
   (`chunk_bounds`), over which a hash of their text spreads its documents (`document_positions`).
3. The files' first rounds hold about 64 chunks in all, shared by size. A file too small for one of them takes turns
   with others, which moves its positions into its turns (`FileShare.position`).

So every document is as likely as any other to be in a sample, wherever it lies, and a small sample reads few chunks.
"""

import functools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenblend.hashing import mix, seed_of
from tokenblend.limits import LIMITS
from tokenblend.sources.extensions import COMPRESSED_NAME, EXTENSIONS, extension_of
from tokenblend.sources.files import InputFile
from tokenblend.sources.segments import EXPANSION

_STREAMS_IN_A_TURN = 256
"""Streams take turns only beyond so many: even a large sample may hold no more, and they may differ in kind."""

_GOLDEN, _ROOT_TWO = 0x9E3779B97F4A7C15, 0x6A09E667F3BCC909
"""The fractional parts of two unrelated irrational numbers, in 64 bits."""

_LEAST_CHUNKS = 1 / 8
"""What a tiny file counts for, so that the smallest sample opens hundreds of files and not all."""

_PARQUET_EXPANSION = 2.5

_STREAM_FORMATS = ("csv", "tsv", "text", "arrow")

_NUMBERED = re.compile(r"(.*?)(\d{1,18})((?:-of-\d+)?\D*)", re.DOTALL)


@dataclass(frozen=True, slots=True)
class FileShare:
    """A file's part in the order. It follows from sizes and names alone, so files stay unopened until they are due."""

    round_chunks: int
    is_large: bool
    """Whether its size gives it a chunk of the smallest sample. Then it takes no turns."""
    periods: int
    turns: int
    turn: int
    """[0, 1) has `periods` equal parts, and each of those has `turns`. The file has the same turn in each period."""

    def position(self, within_file: Any) -> Any:
        """Map positions among the file's documents to positions in the source. It keeps their order and density."""
        period, within_period = divmod(within_file * self.periods, 1)
        return (period + (self.turn + within_period) / self.turns) / self.periods


def expected_chunks(file: InputFile) -> float:
    """Guess a file's chunks from its name and size. A wrong guess costs some reading, and skews no share."""
    expansion = 1.0
    if COMPRESSED_NAME.search(file.name):
        expansion = EXPANSION
    elif EXTENSIONS.get(extension_of(file.name)) == "parquet":
        expansion = _PARQUET_EXPANSION
    return max(file.size_bytes * expansion / LIMITS.chunk_bytes, _LEAST_CHUNKS)


def smallest_sample(files: Sequence[InputFile]) -> float:
    """Give the part of the source that even the smallest sample reads: the first round of chunks."""
    return LIMITS.smallest_sample_chunks / sum(map(expected_chunks, files))


def looks_like_stream(file: InputFile) -> bool:
    """Guess from its name whether a file can only be read from its start."""
    return bool(COMPRESSED_NAME.search(file.name)) or EXTENSIONS.get(extension_of(file.name)) in _STREAM_FORMATS


def file_shares(seed: int, files: Sequence[InputFile], heads_only: bool) -> list[FileShare]:
    smallest = smallest_sample(files)
    shared = functools.cache(FileShare)  # most files are like many others, and there may be a million
    shares = []
    for file in files:
        chunks = expected_chunks(file)
        is_large = chunks * smallest >= 1 or smallest >= 1
        periods, turns = max(1, round(chunks)), 1
        if not is_large:
            is_stream = looks_like_stream(file) if periods > 1 else bool(COMPRESSED_NAME.search(file.name))
            exact_turns = 1 / (periods * smallest)
            if is_stream:
                exact_turns *= LIMITS.smallest_sample_chunks / _STREAMS_IN_A_TURN
            turns = max(1, math.ceil(exact_turns - 0.2))
            if turns > 1 and is_stream and not heads_only:
                periods = 1  # any chunk of it costs reading all of it, so it gives all of them in its one turn
        round_chunks = max(1, math.floor(max(chunks, 1) * smallest + 0.2))
        turn = int(_spaced(seed, "turn", file.name, _GOLDEN) * turns)
        shares.append(shared(round_chunks, is_large, periods, turns, turn))
    return shares


def _spaced(seed: int, purpose: str, name: str, step: int) -> float:
    """Put a file in [0, 1). Numbered shards are spaced evenly, since their numbers often follow a topic or a date."""
    stem, number = name, 0
    if numbered := _NUMBERED.fullmatch(name):
        stem, number = numbered[1], int(numbered[2])
    bits = (seed_of(seed, purpose, stem) + number * step) % 2**64
    return (bits >> 11) / 2**53


def chunk_order(seed: int, file: InputFile, chunks: int) -> NDArray[np.intp]:
    return _golden_order(seed_of(seed, "chunks", file.name), chunks)


def stream_order(seed: int, file: InputFile, share: FileShare, chunks: int) -> NDArray[np.intp]:
    """Order a stream's chunks. Many streams begin at evenly spaced depths, since all may be sorted in the same way."""
    if share.is_large or not chunks:
        return chunk_order(seed, file, chunks)
    depth = int(_spaced(seed, "depth", file.name, _ROOT_TWO) * chunks)
    return (_golden_order(0, chunks) + depth) % chunks


def _golden_order(start: int, count: int) -> NDArray[np.intp]:
    return np.argsort(np.arange(count, dtype=np.uint64) * np.uint64(_GOLDEN) + np.uint64(start))


def chunk_bounds(share: FileShare, rank: int, chunks: int) -> tuple[float, float]:
    """Give the interval of a file's positions that its `rank`-th chunk in order shares with the rest of its round."""
    first = rank - rank % share.round_chunks
    return first / chunks, min(first + share.round_chunks, chunks) / chunks


def document_positions(
    seed: int, share: FileShare, start: float, end: float, ids: NDArray[np.uint64]
) -> NDArray[np.float64]:
    """Spread a chunk's documents, given by their ids, between the chunk's bounds."""
    bits = mix(ids ^ np.uint64(seed_of(seed, "documents")))
    fractions = (bits >> np.uint64(11)) / 2.0**53
    return share.position(start + fractions * (end - start))


def chunks_before(share: FileShare, chunks: int, horizon: float, at_least: int = 1) -> int:
    """Count how many of a file's `chunks` begin before the position `horizon`. The first round always counts."""
    count = max(at_least, min(share.round_chunks, chunks))
    while count < chunks and share.position(chunk_bounds(share, count, chunks)[0]) < horizon:
        count += 1
    return count


def part_tokenized(file: InputFile, share: FileShare, smallest: float, fraction: float) -> float:
    """Give the part of a file that a sample of that fraction tokenizes: whole rounds, on average over the seeds."""
    step = smallest
    if share.round_chunks == 1:
        step = max(step, 1 / expected_chunks(file) / share.turns)
    return min(1, max(1, math.ceil(fraction / step)) * step)
