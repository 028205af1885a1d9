"""The `quick` sample order: a seeded order of a source's chunks and documents that does not depend on the token cap.

Every slot has a position in [0, 1): a hash of the seed, the file's name and the slot's number. A strand starts at
the lowest position of its slots, and its segments follow at steps of 1 / expected segments, so that a sample takes
from each strand in proportion to its size. Chunks form windows in that order, and within a window documents are
ordered by a hash of their place. A cap takes a prefix of all this, which is why samples nest.
"""

import heapq
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenblend.hashing import scramble, seed_of
from tokenblend.sources.extensions import COMPRESSED_NAME
from tokenblend.sources.files import InputFile
from tokenblend.sources.segments import EXPANSION, Strand, slot_count

WINDOW_CHUNKS = 16
WINDOW_TOKENS = 32 << 20
"""Closes a window early when chunks are large."""


class Place(NamedTuple):
    """Where a chunk comes from. Places sort in input order."""

    file: int
    slot: int
    segment: int


def slot_positions(seed: int, file: InputFile) -> NDArray[np.float64]:
    return (scramble(seed_of(seed, file.name), slot_count(file)) >> np.uint64(11)) / 2.0**53


def _lead(file: InputFile) -> float:
    """Give how much sooner a file's first segment must come: a compressed one has more segments than slots."""
    return EXPANSION if COMPRESSED_NAME.search(file.name) else 1.0


def first_touches(seed: int, files: Sequence[InputFile]) -> list[tuple[float, int]]:
    """List each file's lowest position and its number, in order. It needs sizes only, so no file is opened."""
    return sorted((float(slot_positions(seed, file).min()) / _lead(file), number) for number, file in enumerate(files))


def sample_order(
    seed: int,
    files: Sequence[InputFile],
    touches: list[tuple[float, int]],
    strands_of: Callable[[int], Sequence[Strand]],
    count_of: Callable[[int, Strand], int | None],
    until: float,
) -> Iterator[tuple[Place, Strand]]:
    """Yield the places in order. While a strand's length is unknown, places past its end come too, with no chunk."""
    heap: list[tuple[float, Place, float, Strand]] = []
    upcoming = touches[::-1]
    while heap or upcoming:
        if upcoming and (not heap or upcoming[-1][0] <= heap[0][0]):
            number = upcoming.pop()[1]
            positions = slot_positions(seed, files[number]).tolist()
            for strand in strands_of(number):
                start = min(positions[strand.slot : strand.slot + strand.slots])
                start /= min(max(strand.expected_segments / strand.slots, 1), _lead(files[number]))
                heapq.heappush(heap, (start, Place(number, strand.slot, 0), start, strand))
            continue
        position, place, start, strand = heapq.heappop(heap)
        if position >= until:
            return
        count = count_of(place.file, strand)
        if count is None or place.segment < count:
            yield place, strand
        if count is None or place.segment + 1 < count:
            following = place._replace(segment=place.segment + 1)
            heapq.heappush(heap, (start + following.segment / strand.expected_segments, following, start, strand))


def document_ranks(seed: int, file: InputFile, place: Place, documents: int) -> NDArray[np.uint64]:
    return scramble(seed_of(seed, file.name, place.slot, place.segment), documents)
