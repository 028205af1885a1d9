"""Suits the benchmarks to one source, from a sample of it that depends on its files and `where` alone."""

import itertools
import logging
from collections import Counter
from collections.abc import Iterator

import msgspec
import numpy as np
import xxhash

from tokenblend.documents.identity import contents_of
from tokenblend.documents.where import compile_filter
from tokenblend.fs.overlap import at_once, each
from tokenblend.hashing import key_of
from tokenblend.limits import LIMITS
from tokenblend.selection.benchmarks import Benchmarks, load_benchmarks, load_items
from tokenblend.selection.common_phrases import find_boilerplate
from tokenblend.selection.hash_set import among
from tokenblend.selection.looks import Look, looks_at, opened_strand, spread_points
from tokenblend.selection.marks import matching_lines
from tokenblend.sources.files import naming_file
from tokenblend.sources.large_lines import blocks_of
from tokenblend.sources.segments import Segment, TokenRows
from tokenblend.steps.source import ResolvedSource
from tokenblend.store import keys
from tokenblend.store.chunks import Tally
from tokenblend.store.records import read_record, write_record
from tokenblend.wording import counted

_RULE_VERSION = 2
_SAMPLE_BYTES = 16 << 20
_LEAST_POINTS, _MOST_POINTS = 32, 1024
"""The places of the input that are sampled: the more, the smaller its files are."""
_SEGMENTS_PER_POINT, _DEEP_LOOKS, _DEEP_SEGMENTS = 4, 2, 128
"""How far files are read that can only be read from their start. A few are read far, since they may be sorted."""
_LONGEST_LINE_BYTES = 4 << 20
_log = logging.getLogger("tokenblend")


class _Ignored(msgspec.Struct):
    packed: bytes


def benchmarks_for(resolved: ResolvedSource, benchmarks: Benchmarks | None) -> Benchmarks | None:
    """Give the benchmarks without the phrases that are boilerplate in this source."""
    if benchmarks is None or resolved.recipe.shard_format:
        return benchmarks
    folder, where = resolved.store.memos("boilerplate"), resolved.source.entry.where
    name = key_of(
        _RULE_VERSION, benchmarks.index_key, resolved.reading_key, resolved.listing_key(), keys.filter_key(where)
    )
    known = read_record(folder, name, _Ignored)
    if known is None:
        loaded = load_benchmarks(benchmarks)
        ignored = find_boilerplate(loaded.index, lambda: load_items(benchmarks), _sample(resolved))
        numbers = np.unique(loaded.index.owners[among(loaded.index.spans.keys, ignored)] >> 1)
        if len(numbers):
            first = loaded.items[numbers[0]]
            _log.warning(
                "%s: a phrase of %s is common in this source, and is no hit by itself (first: %s: %s).",
                *(resolved.source.name, counted(len(numbers), "benchmark item"), first.benchmark, first.place),
            )
        known = _Ignored(ignored.astype("<u8").tobytes())
        write_record(folder, name, known)
    return msgspec.structs.replace(benchmarks, packed_ignored=known.packed)


def _sample(resolved: ResolvedSource) -> list[str]:
    """Read some documents at each of many points of the input. The blend's seed plays no part."""
    files, where = resolved.listing.files, resolved.source.entry.where
    sizes = np.fromiter((file.size_bytes for file in files), np.int64)
    if not sizes.any():
        return []
    bytes_per_read = np.average(np.minimum(sizes, LIMITS.chunk_bytes), weights=sizes)
    count = int(min(_LEAST_POINTS * LIMITS.chunk_bytes / bytes_per_read, _MOST_POINTS))
    catalog = resolved.catalog(resolved.listing, resolved.load_memo())
    points = Counter(looks_at(catalog, spread_points(0, count)))
    deep_looks = list(points)[:_DEEP_LOOKS]

    def read(look: Look) -> bytes:
        lines: list[bytes] = []
        depth = points[look] * _SEGMENTS_PER_POINT + (_DEEP_SEGMENTS if look in deep_looks else 0)
        with opened_strand(catalog, look, compile_filter(where).fields if where else ()) as segments:
            for segment in itertools.islice(segments, depth):
                with naming_file(files[look.file]):
                    lines = _first_by_hash([*lines, *_lines_of(segment, where)], points[look] * _SAMPLE_BYTES // count)
        return b"\n".join([*lines, b""])

    sample: list[str] = []
    for look, block in zip(points, each(read, points, at_once(files[0].url, most=8)), strict=True):
        with naming_file(files[look.file]):
            sample += contents_of(block, resolved.recipe, Tally()).values()
    return sample


def _lines_of(segment: Segment, where: str | None) -> Iterator[bytes]:
    data = matching_lines(segment, where)[0] if where else (segment.load_bounded or segment.load)()
    assert not isinstance(data, TokenRows)
    for _, block in blocks_of(data):
        yield from (line for line in block.split(b"\n") if 0 < len(line) <= _LONGEST_LINE_BYTES)


def _first_by_hash(lines: list[bytes], wanted_bytes: int) -> list[bytes]:
    """Keep a random part of the lines, with at least one. Every n-th line could miss what every n-th has."""
    lines = sorted(dict.fromkeys(lines), key=xxhash.xxh3_64_intdigest)
    return lines[: np.searchsorted(np.cumsum([len(line) for line in lines]), wanted_bytes) + 1]
