"""The sample order: a position in [0, 1) for every document, such that those below t stand for the source.

Within a file, chunk j comes in the order of frac(hash + j x 0.618...), which is even at every prefix and stable when
the file grows. The chunks go in rounds of as many as the file has lanes, and a round's documents share its stretch of
[0, 1) by a hash of their text. A source has about 64 lanes in all, shared among its files by size. Files too small
for a lane of their own take turns. So every document is as likely as any other to be in a sample, wherever it lies.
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

_STREAM_PLACES = 256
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
    """A file's part in the order. It follows from sizes and names alone, so files stay unopened until their turn."""

    lanes: int
    periods: int
    groups: int
    group: int
    """In each of `periods` equal stretches of [0, 1), the file has turn number `group` of `groups`."""
    has_lane: bool

    def position(self, within_file: Any) -> Any:
        """Map positions among the file's documents to positions in the source. It keeps their order and density."""
        scaled = within_file * self.periods
        return (scaled // 1 + (self.group + scaled % 1) / self.groups) / self.periods


def expected_chunks(file: InputFile) -> float:
    """Guess a file's chunks from its name and size. A wrong guess costs some reading, and skews no share."""
    is_parquet = EXTENSIONS.get(extension_of(file.name)) == "parquet"
    expansion = EXPANSION if COMPRESSED_NAME.search(file.name) else _PARQUET_EXPANSION if is_parquet else 1.0
    return max(file.size_bytes * expansion / LIMITS.chunk_bytes, _LEAST_CHUNKS)


def round_width(files: Sequence[InputFile]) -> float:
    """Give the part of the source that a round of chunks covers, and so the smallest sample reads."""
    return LIMITS.sample_places / sum(map(expected_chunks, files))


def looks_like_stream(file: InputFile) -> bool:
    """Guess from its name whether a file can only be read from its start."""
    return bool(COMPRESSED_NAME.search(file.name)) or EXTENSIONS.get(extension_of(file.name)) in _STREAM_FORMATS


def file_shares(seed: int, files: Sequence[InputFile], heads_only: bool) -> list[FileShare]:
    width = round_width(files)
    shares, shared = [], functools.cache(FileShare)  # most files are like many others
    for file in files:
        chunks = expected_chunks(file)
        has_lane, periods = chunks * width >= 1 or width >= 1, max(1, round(chunks))
        is_stream = looks_like_stream(file) if periods > 1 else COMPRESSED_NAME.search(file.name)
        turns = 1 / (periods * width) * (LIMITS.sample_places / _STREAM_PLACES if is_stream else 1)
        groups = 1 if has_lane else max(1, math.ceil(turns - 0.2))
        if groups > 1 and is_stream and not heads_only:
            periods = 1  # any chunk of it costs reading all of it, so it gives all of them in its one turn
        lanes = max(1, math.floor(max(chunks, 1) * width + 0.2))
        group = int(_spaced(seed, "turn", file.name, _GOLDEN) * groups)
        shares.append(shared(lanes, periods, groups, group, has_lane))
    return shares


def _spaced(seed: int, purpose: str, name: str, step: int) -> float:
    """Place a file in [0, 1). Numbered shards are spaced evenly, since their numbers often follow a topic or a date."""
    numbered = _NUMBERED.fullmatch(name)
    start = seed_of(seed, purpose, numbered[1] if numbered else name)
    return ((start + (int(numbered[2]) if numbered else 0) * step) % 2**64 >> 11) / 2**53


def chunk_order(seed: int, file: InputFile, chunks: int) -> NDArray[np.intp]:
    return _golden_order(seed_of(seed, "chunks", file.name), chunks)


def stream_order(seed: int, file: InputFile, share: FileShare, chunks: int) -> NDArray[np.intp]:
    """Order a stream's chunks. Many streams begin at evenly spaced depths, since all may be sorted in the same way."""
    if share.has_lane or not chunks:
        return chunk_order(seed, file, chunks)
    return (_golden_order(0, chunks) + int(_spaced(seed, "depth", file.name, _ROOT_TWO) * chunks)) % chunks


def _golden_order(start: int, count: int) -> NDArray[np.intp]:
    return np.argsort(np.arange(count, dtype=np.uint64) * np.uint64(_GOLDEN) + np.uint64(start))


def round_of(number: int, lanes: int, chunks: int) -> tuple[float, float]:
    """Give the stretch of [0, 1) over which a file's `number`-th chunk in order spreads its documents."""
    first = number // lanes * lanes
    return first / chunks, min(first + lanes, chunks) / chunks


def chunks_before(share: FileShare, chunks: int, horizon: float, at_least: int = 1) -> int:
    """Count how many of a file's `chunks` begin before `horizon`. The first round always counts."""
    count = at_least
    while count < chunks and (count < share.lanes or share.position(round_of(count, share.lanes, chunks)[0]) < horizon):
        count += 1
    return count


def document_positions(
    seed: int, share: FileShare, start: float, end: float, ids: NDArray[np.uint64]
) -> NDArray[np.float64]:
    ranks = (mix(ids ^ np.uint64(seed_of(seed, "documents"))) >> np.uint64(11)) / 2.0**53
    return share.position(start + ranks * (end - start))
