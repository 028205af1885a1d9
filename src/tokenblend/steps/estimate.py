"""A source's size in tokens, estimated from a thin sample. It depends on the input alone, and stores no chunk."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import msgspec

from tokenblend.encoding.encode import encode_segment
from tokenblend.errors import DataError
from tokenblend.hashing import key_of
from tokenblend.sources.files import open_input
from tokenblend.sources.layout import CHUNK_BYTES, OpenFile, TokenRows, strands_of
from tokenblend.sources.readers import probe, reader_for
from tokenblend.steps.catalog import Catalog
from tokenblend.steps.feed import Wanted, by_strand
from tokenblend.steps.resolve import Resolved
from tokenblend.store import read_record, write_record

ESTIMATE_VERSION = 1
_SAMPLE_CHUNKS = 32
_SAMPLE_FILES = 512
_TOKENIZED_BYTES_PER_CHUNK = 96 << 10


class Estimate(msgspec.Struct):
    tokens: int
    documents: int

    def within(self, max_samples: int | None) -> int:
        """The tokens that `max_samples` leaves."""
        return self.tokens * min(max_samples or self.documents, self.documents) // max(self.documents, 1)


def _memo_name(resolved: Resolved) -> str:
    return key_of(ESTIMATE_VERSION, resolved.reading_key, resolved.listing_key(), resolved.seed)


def estimate(resolved: Resolved) -> Estimate:
    if known := read_record(resolved.store.memos("estimates"), _memo_name(resolved), Estimate):
        return known
    catalog = resolved.catalog(resolved.listing, resolved.load_memo())
    places, sampled_chunks = [], 0.0
    # Unlike a run, ignore what the memo knows of where strands end: the sample must not depend on the store.
    for place, strand in itertools.islice(catalog.in_sample_order(remembered_counts=False), _SAMPLE_FILES):
        places.append((place, strand))
        sampled_chunks += min(1.0, 4 * catalog.files[place.file].size_bytes / CHUNK_BYTES)
        if sampled_chunks >= _SAMPLE_CHUNKS:
            break
    with ThreadPoolExecutor(4) as pool:
        samples = list(pool.map(lambda wanted: _sample(resolved, catalog, wanted), by_strand(places)))
    input_bytes, tokens, documents = (sum(column) for column in zip(*samples, (0, 0, 0), strict=True))
    scale = resolved.listing.size_bytes / max(input_bytes, 1)
    found = Estimate(round(tokens * scale), round(documents * scale))
    write_record(resolved.store.memos("estimates"), _memo_name(resolved), found)
    return found


def _sample(resolved: Resolved, catalog: Catalog, wanted: Wanted) -> tuple[float, float, float]:
    """The input bytes of some segments, and their estimated tokens and documents."""
    number, strand, segments = wanted
    file = catalog.files[number]
    input_bytes, tokens, documents, count = 0, 0.0, 0.0, 0
    with open_input(file) as stream:
        known = catalog.memo.of(file).layout
        opened = OpenFile(file, stream, known or probe(file, stream, resolved.reading), resolved.reading)
        for one in [strand] if known else strands_of(file, opened.layout):
            for segment in itertools.islice(reader_for(opened.layout).segments(opened, one), segments.stop):
                data, scale = _thinned(segment.load())
                try:
                    lengths = encode_segment(data, resolved.recipe, cross_check=False).index.lengths
                except DataError as error:
                    raise DataError(f"{file.shown} {error}") from None
                input_bytes, count = input_bytes + segment.input_bytes, count + 1
                tokens, documents = tokens + scale * int(lengths.sum()), documents + scale * len(lengths)
    read_whole = strand.slots * CHUNK_BYTES >= file.size_bytes and (count < segments.stop or count == strand.segments)
    return file.size_bytes if read_whole else input_bytes, tokens, documents


def _thinned(data: bytes | TokenRows) -> tuple[bytes | TokenRows, float]:
    """Every n-th line, and how much more there is."""
    if isinstance(data, TokenRows) or len(data) <= 2 * _TOKENIZED_BYTES_PER_CHUNK:
        return data, 1.0
    lines = [line for line in data.split(b"\n") if line.strip()]
    thin = b"\n".join(lines[:: len(data) // _TOKENIZED_BYTES_PER_CHUNK]) + b"\n"
    return thin, len(data) / len(thin)
