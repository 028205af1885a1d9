"""The `quick` sample order: a seeded order of a source's chunks and documents that does not depend on the token cap.

Every slot has a position in [0, 1): a hash of the seed, the file's name and the slot's number. A strand starts at
the lowest position of its slots, and its segments follow at steps of 1 / expected segments, so that a sample takes
from each strand in proportion to its size. Chunks form windows in that order, and within a window documents are
ordered by a hash of their place. A cap takes a prefix of all this, which is why samples nest.
"""

import heapq
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from tokenblend.fs.spill import Scratch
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


def first_touch(seed: int, file: InputFile) -> float:
    """Give a file's lowest position. It needs the size only, so the file is not opened."""
    return float(slot_positions(seed, file).min()) / _lead(file)


_Turn = tuple[float, int, int, int, int]
"""A position, the three numbers of a place, and the address of its _Waiting."""


class _Waiting(msgspec.Struct, array_like=True):
    """What goes with a turn. It waits in a scratch file, so that memory holds one turn a file and not one a strand."""

    strand: Strand
    start: float
    following: _Turn | None


def _first_turns(seed: int, file: InputFile, number: int, strands: Sequence[Strand], scratch: Scratch) -> list[_Turn]:
    """Give the first turn of each strand of unknown length, and the first of all others, which leads to the rest."""

    def turn(position: float, segment: int, waiting: _Waiting) -> _Turn:
        return position, number, waiting.strand.slot, segment, scratch.add(msgspec.msgpack.encode(waiting))

    positions, lead = slot_positions(seed, file).tolist(), _lead(file)
    streams, known = [], []
    for strand in strands:
        start = min(positions[strand.slot : strand.slot + strand.slots])
        start /= min(max(strand.expected_segments / strand.slots, 1), lead)
        if strand.segments is None:
            streams.append(turn(start, 0, _Waiting(strand, start, None)))
        for segment in range(strand.segments or 0):
            known.append((start + segment / strand.expected_segments, strand.slot, segment, strand))
    first = None
    for position, _, segment, strand in sorted(known, reverse=True):
        first = turn(position, segment, _Waiting(strand, 0.0, first))
    return [*streams, first] if first else streams


def sample_order(
    seed: int,
    files: Sequence[InputFile],
    touches: Iterable[tuple[float, int]],
    strands_of: Callable[[int], Sequence[Strand]],
    count_of: Callable[[int, Strand], int | None],
    until: float,
) -> Iterator[tuple[Place, Strand]]:
    """Yield the places in order. While a strand's length is unknown, places past its end come too, with no chunk.

    `touches` holds each file's lowest position and its number, in order.
    """
    heap: list[_Turn] = []
    scratch, decode = Scratch(), msgspec.msgpack.Decoder(_Waiting).decode
    touch = next(upcoming := iter(touches), None)
    while heap or touch:
        if touch and (not heap or touch[0] <= heap[0][0]):
            for turn in _first_turns(seed, files[touch[1]], touch[1], strands_of(touch[1]), scratch):
                heapq.heappush(heap, turn)
            touch = next(upcoming, None)
            continue
        position, file, slot, segment, address = heapq.heappop(heap)
        if position >= until:
            return
        waiting = decode(scratch.get(address))
        count = count_of(file, strand := waiting.strand)
        if count is None or segment < count:
            yield Place(file, slot, segment), strand
        if waiting.following:
            heapq.heappush(heap, waiting.following)
        elif strand.segments is None and (count is None or segment + 1 < count):
            position = waiting.start + (segment + 1) / strand.expected_segments
            heapq.heappush(heap, (position, file, slot, segment + 1, address))


def document_ranks(seed: int, file: InputFile, place: Place, documents: int) -> NDArray[np.uint64]:
    return scramble(seed_of(seed, file.name, place.slot, place.segment), documents)
