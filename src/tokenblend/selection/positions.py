"""The `spread` sample order: a position in [0, 1) for every document, such that those below t stand for the source.

Within a file, chunk j comes in the order of frac(hash + j x 0.618...), which is even at every prefix and stable when
the file grows. The chunks go in rounds of as many as the file has lanes, and a round's documents share its stretch of
[0, 1) by a hash of their text. A source has about PLACES lanes in all, shared among its files by size. Files too small
for a lane of their own take turns. So every file gives a sample the same share of itself, and nothing depends on a
document's place in its chunk.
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
from tokenblend.sources.extensions import COMPRESSED_NAME, EXTENSIONS, extension_of
from tokenblend.sources.files import InputFile
from tokenblend.sources.segments import CHUNK_BYTES, EXPANSION

PLACES = 64
_STREAM_PLACES = 256
"""Compressed files take turns only beyond so many: each is sampled at one place, and they may differ in kind."""
MOST_READ_THROUGH_BYTES = 8 << 30
"""Streams that are larger than this together are sampled from their heads."""
_GOLDEN = 0x9E3779B97F4A7C15
_LEAST_CHUNKS = 1 / 8
"""What a tiny file counts for, so that the smallest sample opens hundreds of files and not all."""
_PARQUET_EXPANSION = 2.5
_NUMBERED = re.compile(r"(.*?)(\d{1,18})((?:-of-\d+)?\D*)", re.DOTALL)


@dataclass(frozen=True, slots=True)
class FileShare:
    """A file's part in the order. It follows from sizes and names alone, so files stay unopened until their turn."""

    lanes: int
    periods: int
    groups: int
    group: int
    """In each of `periods` equal stretches of [0, 1), the file has turn number `group` of `groups`."""
    reads_through: bool
    """Whether, if it is a stream, it is worth reading to its end to sample all of it."""

    def position(self, within_file: Any) -> Any:
        """Map positions among the file's documents to positions in the source. It keeps their order and density."""
        scaled = within_file * self.periods
        return (scaled // 1 + (self.group + scaled % 1) / self.groups) / self.periods


def expected_chunks(file: InputFile) -> float:
    """Guess a file's chunks from its name and size. A wrong guess costs some reading, and skews no share."""
    is_parquet = EXTENSIONS.get(extension_of(file.name)) == "parquet"
    expansion = EXPANSION if COMPRESSED_NAME.search(file.name) else _PARQUET_EXPANSION if is_parquet else 1.0
    return max(file.size_bytes * expansion / CHUNK_BYTES, _LEAST_CHUNKS)


def round_width(files: Sequence[InputFile]) -> float:
    """Give the part of the source that a round of chunks covers, and so the smallest sample reads."""
    return PLACES / sum(map(expected_chunks, files))


def file_shares(seed: int, files: Sequence[InputFile]) -> list[FileShare]:
    width, sizes = round_width(files), list(map(expected_chunks, files))
    has_lane = [chunks * width >= 1 or width >= 1 for chunks in sizes]
    affordable = (
        sum(file.size_bytes for file, own in zip(files, has_lane, strict=True) if own) <= MOST_READ_THROUGH_BYTES
    )
    shares, shared = [], functools.cache(FileShare)  # most files are like many others
    for file, chunks, own in zip(files, sizes, has_lane, strict=True):
        periods = max(1, round(chunks))
        turns = 1 / (periods * width) * (PLACES / _STREAM_PLACES if COMPRESSED_NAME.search(file.name) else 1)
        groups = 1 if own else max(1, math.ceil(turns - 0.2))
        lanes = max(1, math.floor(max(chunks, 1) * width + 0.2))
        shares.append(shared(lanes, periods, groups, int(_turn(seed, file.name) * groups), own and affordable))
    return shares


def _turn(seed: int, name: str) -> float:
    """Place a file in [0, 1). Numbered shards are spaced evenly, since their numbers often follow a topic or a date."""
    numbered = _NUMBERED.fullmatch(name)
    start = seed_of(seed, "turn", numbered[1]) if numbered else seed_of(seed, "turn", name)
    return ((start + (int(numbered[2]) if numbered else 0) * _GOLDEN) % 2**64 >> 11) / 2**53


def chunk_order(seed: int, file: InputFile, chunks: int) -> NDArray[np.intp]:
    steps = np.arange(chunks, dtype=np.uint64) * np.uint64(_GOLDEN)
    return np.argsort(steps + np.uint64(seed_of(seed, "chunks", file.name)))


def round_of(number: int, lanes: int, chunks: int) -> tuple[float, float]:
    """Give the stretch of [0, 1) over which a file's `number`-th chunk in order spreads its documents."""
    first = number // lanes * lanes
    return first / chunks, min(first + lanes, chunks) / chunks


def document_positions(
    seed: int, share: FileShare, start: float, end: float, ids: NDArray[np.uint64]
) -> NDArray[np.float64]:
    ranks = (mix(ids ^ np.uint64(seed_of(seed, "documents"))) >> np.uint64(11)) / 2.0**53
    return share.position(start + ranks * (end - start))


def read_fraction(files: Sequence[InputFile], fraction: float) -> float:
    """Estimate how much of the input a sample of that size reads."""
    width, read_bytes = round_width(files), 0.0
    for file, share in zip(files, file_shares(0, files), strict=True):
        is_whole = share.reads_through and COMPRESSED_NAME.search(file.name)
        step = max(width, share.lanes / expected_chunks(file) / share.groups if share.lanes == 1 else 0)
        read_bytes += file.size_bytes * (1 if is_whole else min(1, max(1, math.ceil(fraction / step)) * step))
    return read_bytes / max(sum(file.size_bytes for file in files), 1)
