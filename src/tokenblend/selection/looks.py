"""Looking at some of a source's records, from all over it, without storing anything.

What is looked at follows from the input and the seed, and never from what the store holds.
"""

import bisect
import contextlib
import itertools
import math
import operator
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenblend.hashing import scramble, seed_of
from tokenblend.limits import LIMITS
from tokenblend.selection.catalog import Catalog
from tokenblend.selection.order import expected_chunks
from tokenblend.sources.files import InputFile
from tokenblend.sources.read_loop import open_file, segments_of
from tokenblend.sources.segments import ReadRange, Segment

_MOST_READ_THROUGH = 8
_PROBES_AHEAD = 7


class Look(NamedTuple):
    """A read range, and the number of its file."""

    file: int
    read_range: ReadRange


def spread_points(seed: int, count: int) -> NDArray[np.float64]:
    """Give points in [0, 1), of which the first 2 ** k lie at random in as many equal stretches, for any k.

    Equal steps would meet shards of equal size at the same place in each.
    """
    jitter = (scramble(seed_of(seed, "looks"), 2 * count) >> np.uint64(32)) / 2.0**32
    points = jitter[:1]
    while len(points) < count:
        stretches = 2 * len(points)
        empty = (points * stretches).astype(np.int64) ^ 1
        points = np.concatenate([points, (empty + jitter[len(points) : stretches]) / stretches])
    return points[:count]


def looks_at(catalog: Catalog, points: NDArray[np.float64]) -> Iterator[Look]:
    """Yield the read range at each point of the source's bytes. A file is opened when its point's turn comes."""
    ends = np.cumsum([file.size_bytes for file in catalog.files])
    offsets = (points * ends[-1]).astype(np.int64)
    numbers = np.minimum(ends.searchsorted(offsets, "right"), len(ends) - 1).tolist()
    for turn, number in enumerate(numbers):
        read_ranges = catalog.read_ranges(number, set(numbers[turn + 1 : turn + 1 + _PROBES_AHEAD]) - {number})
        range_start = (offsets[turn] - ends[number] + catalog.files[number].size_bytes) // LIMITS.chunk_bytes
        after = bisect.bisect_right(read_ranges, range_start, key=operator.attrgetter("start"))
        yield Look(number, read_ranges[after - 1] if after else ReadRange(0, segments=0))


def every_look(catalog: Catalog, most_chunks: int) -> Iterator[Look] | None:
    """Give all the read ranges of a source that has no more chunks than that."""
    if sum(map(expected_chunks, catalog.files)) > most_chunks:
        return None
    return itertools.starmap(Look, catalog.all_ranges())


def share_of(catalog: Catalog, look: Look) -> float:
    """Give the read range's part of the source's bytes."""
    size_bytes = min(catalog.files[look.file].size_bytes, look.read_range.size * LIMITS.chunk_bytes)
    return size_bytes / max(catalog.size_bytes, 1)


@contextlib.contextmanager
def opened_range(catalog: Catalog, look: Look, filter_fields: tuple[str, ...] | None) -> Iterator[Iterator[Segment]]:
    """Give a read range's segments, from its start. `filter_fields` are for `Segment.filter_lines`; None means all."""
    file = catalog.files[look.file]
    layout = catalog.memo.layout(file)
    read_range = look.read_range if layout else None  # a small file is one read range
    if look.read_range.segments == 0:
        yield iter(())
        return
    with (
        open_file(file, catalog.reading, filter_fields, layout, catalog.footers) as opened,
        contextlib.closing(segments_of(opened, read_range)) as segments,
    ):
        yield segments


def segments_across(
    catalog: Catalog, chunks: int, filter_fields: tuple[str, ...] | None = ()
) -> Iterator[tuple[InputFile, Segment]]:
    """Yield about `chunks` segments from all over the source, or all that it has. It reads only as far as it is asked.

    It is for finding things, and is no fair sample: past the first few streams, it reads only their heads.
    """
    everything, seen = every_look(catalog, chunks), set[Look]()
    for look in everything or looks_at(catalog, spread_points(catalog.seed, chunks)):
        if look in seen:
            continue
        seen.add(look)
        wanted = max(1, math.ceil(chunks * share_of(catalog, look)))
        with opened_range(catalog, look, filter_fields) as segments:
            if everything:
                chosen = segments
            elif len(seen) <= _MOST_READ_THROUGH and not catalog.heads_only:
                chosen = itertools.islice(segments, 0, None, math.ceil(look.read_range.expected_segments / wanted))
            else:
                chosen = itertools.islice(segments, wanted)
            yield from ((catalog.files[look.file], segment) for segment in chosen)
