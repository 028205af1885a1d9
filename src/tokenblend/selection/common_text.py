"""Finds the text that many documents of a source share, such as an instruction or a site's menu, for `dedup: near`.

It looks at a fixed sample, so no budget or seed moves the answer.
"""

import itertools
import math
from collections.abc import Iterator

import msgspec
import numpy as np

from tokenblend.fs.spill import batched
from tokenblend.hashing import Hashes, key_of
from tokenblend.limits import LIMITS
from tokenblend.selection.filters.filter import Records
from tokenblend.selection.filters.listed import joined
from tokenblend.selection.filters.signer import Signer, parts_by_line
from tokenblend.selection.filters.where import fields_read_by, matching_lines
from tokenblend.selection.looks import every_look, looks_at, opened_range, share_of, spread_points
from tokenblend.selection.near.shingles import shingles_of
from tokenblend.selection.near.signatures import SIGNATURE_VERSION
from tokenblend.selection.source import ResolvedSource
from tokenblend.sources.read_loop import naming_file
from tokenblend.sources.segments import TokenRows

_READ_BYTES, _MOST_SEGMENTS = 16 << 20, 1024
_SAMPLE_BYTES = 4 << 20
_LEAST_DOCUMENTS, _LEAST_SHARE = 12, 0.005
_MOST_SHINGLES = 1 << 15
"""They travel with every job."""


class _Common(msgspec.Struct):
    packed: bytes


def signer_for(resolved: ResolvedSource) -> Signer:
    key = key_of("near", SIGNATURE_VERSION, resolved.reading_key, resolved.listing_key(), resolved.source.entry.where)
    memo = resolved.store.memo("boilerplate", key, _Common)
    return Signer(memo.read_or_make(lambda: _Common(_common_shingles(resolved).astype("<u8").tobytes())).packed)


def _common_shingles(resolved: ResolvedSource) -> Hashes:
    distinct: list[Hashes] = []
    for records in _sample(resolved):
        for batch in batched(parts_by_line(records, resolved.recipe), 256):
            shingles = shingles_of([text for _, parts in batch for text in parts])
            starts = shingles.bounds[:: len(batch[0][1])]
            distinct += map(np.unique, np.split(shingles.hashes, starts[1:-1]))
    hashes, counts = np.unique(joined(distinct), return_counts=True)
    common = np.flatnonzero(counts >= max(_LEAST_DOCUMENTS, _LEAST_SHARE * len(distinct)))
    return np.sort(hashes[common[np.argsort(-counts[common], kind="stable")[:_MOST_SHINGLES]]])


def _sample(resolved: ResolvedSource) -> Iterator[Records]:
    """Yield some records of each of a few segments: the more, the smaller the files are."""
    catalog, where = resolved.catalog(resolved.listing, resolved.load_memo()), resolved.source.entry.where
    sizes = np.fromiter((file.size_bytes for file in catalog.files), np.int64)
    if not sizes.any():
        return
    count = int(min(_READ_BYTES / np.average(np.minimum(sizes, LIMITS.chunk_bytes), weights=sizes), _MOST_SEGMENTS))
    every_nth = math.ceil(min(catalog.size_bytes, _READ_BYTES) / _SAMPLE_BYTES)
    for look in dict.fromkeys(every_look(catalog, count) or looks_at(catalog, spread_points(0, count))):
        with opened_range(catalog, look, fields_read_by(where)) as segments, naming_file(catalog.files[look.file]):
            for segment in itertools.islice(segments, math.ceil(count * share_of(catalog, look))):
                yield _thinned(matching_lines(segment, where)[0], every_nth)


def _thinned(records: bytes | TokenRows, every_nth: int) -> Records:
    if isinstance(records, TokenRows):
        return TokenRows(records.ids, records.starts[::every_nth], records.ends[::every_nth])
    lines = [line for line in records.split(b"\n") if 0 < len(line) <= _SAMPLE_BYTES // 4]
    return b"".join(line + b"\n" for line in lines[::every_nth])
