"""Reads and indexes the benchmarks of `decontaminate`, and suits them to each source."""

import contextlib
import itertools
import logging
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import msgspec
import numpy as np
import xxhash

from tokenblend.documents.kinds import contents_of
from tokenblend.documents.records import BadRecordError, read_records
from tokenblend.documents.tokenizer.pinning import PinnedTokenizer
from tokenblend.errors import DataError
from tokenblend.fs.overlap import at_once, each
from tokenblend.hashing import among, checksum, key_of
from tokenblend.limits import LIMITS
from tokenblend.run.context import Context
from tokenblend.selection.benchmarks.common_phrases import find_boilerplate
from tokenblend.selection.benchmarks.index import SCAN_VERSION, build_index
from tokenblend.selection.benchmarks.items import BenchmarkItem, Part, read_item
from tokenblend.selection.benchmarks.stored import Benchmarks, Item, StoredBenchmarks, load_benchmarks, load_items
from tokenblend.selection.filters.where import Where, fields_read_by, matching_lines
from tokenblend.selection.looks import Look, looks_at, opened_range, spread_points
from tokenblend.selection.source import ResolvedSource, resolve_source
from tokenblend.sources.read_loop import naming_file, read_segments
from tokenblend.sources.record_lines import blocks_of
from tokenblend.sources.segments import Segment, TokenRows
from tokenblend.spec.model import Benchmark
from tokenblend.store import keys
from tokenblend.store.chunks import Tally
from tokenblend.store.options import Recipe
from tokenblend.wording import counted, legible

ITEM_CHARS = 120
_RULE_VERSION = 2
_SAMPLE_BYTES = 16 << 20
_LEAST_POINTS, _MOST_POINTS = 32, 1024
"""The places of the input that are sampled: the more, the smaller its files are."""
_SEGMENTS_PER_POINT, _DEEP_LOOKS, _DEEP_SEGMENTS = 4, 2, 128
"""How far files are read that can only be read from their start. A few are read far, since they may be sorted."""
_LONGEST_LINE_BYTES = 4 << 20
_log = logging.getLogger("tokenblend")


def resolve_benchmarks(context: Context, pinned: PinnedTokenizer) -> list[ResolvedSource]:
    resolved = []
    for source in context.spec.benchmarks:
        with _naming(source.name):
            # It is never tokenized, so a tokenizer without an EOS token must not stop it.
            as_text = replace(source, entry=source.entry.model_copy(update={"append_eod": False}))
            resolved.append(resolve_source(context, as_text, pinned))
    return resolved


def index_benchmarks(context: Context, resolved: list[ResolvedSource]) -> Benchmarks | None:
    """Find the index in the store, or build it."""
    spec, store = context.spec, context.store
    entries = {source.name: source.entry for source in spec.benchmarks if isinstance(source.entry, Benchmark)}
    if not entries:
        return None
    described = []
    for benchmark in resolved:
        name = benchmark.source.name
        entry = entries[name]
        described.append((name, entry.ngram, entry.action, benchmark.reading_key, benchmark.listing_key()))
    key = keys.benchmarks_key(SCAN_VERSION, described)
    memo = store.memo("benchmarks", key, Benchmarks)
    folder = memo.folder
    known = None if context.force else memo.read()
    if known and all(folder.size_bytes(known.name(file)) == size for file, (size, _) in known.files.items()):
        return msgspec.structs.replace(known, folder=folder.url)
    listed, items = [], []
    for benchmark in sorted(resolved, key=lambda benchmark: entries[benchmark.source.name].action != "drop"):
        context.raise_if_stopped()
        name = benchmark.source.name
        with _naming(name):
            for place, text, parts in _items_of(benchmark):
                listed.append(Item(name, place, text[:ITEM_CHARS], entries[name].action == "drop"))
                items.append(BenchmarkItem(text, entries[name].ngram, parts, name))
    index = build_index(items, preferred=sum(item.is_dropped for item in listed))
    warnings = _check_short_items(listed, index.unmatchable)
    contents = {
        "index": msgspec.msgpack.encode(StoredBenchmarks(listed, index.to_bytes())),
        "items": msgspec.msgpack.encode(items),
    }
    benchmarks = Benchmarks("", key, {file: (len(raw), checksum(raw)) for file, raw in contents.items()}, warnings)
    for file, raw in contents.items():
        folder.write(benchmarks.name(file), raw)
    memo.write(benchmarks)
    return msgspec.structs.replace(benchmarks, folder=folder.url)


@contextlib.contextmanager
def _naming(benchmark: str) -> Iterator[None]:
    try:
        yield
    except DataError as error:
        raise DataError(f"`decontaminate`, {benchmark}: {error}") from None


def _items_of(benchmark: ResolvedSource) -> Iterator[tuple[str, str, tuple[Part, ...]]]:
    """Yield each item's place, text and parts. A bad record fails the run: its item would be trained on unnoticed."""
    found = 0
    for file in benchmark.listing.files:
        lines_before = 0
        with read_segments(file, benchmark.reading) as segments:
            for segment in segments:
                items, tally = _read_segment(segment, benchmark.recipe)
                if tally.bad:
                    bad = min(tally.bad, key=lambda bad: bad.line)
                    fix = " Set the benchmark's `content_field`." if bad.reason.startswith("no field") else ""
                    raise DataError(f"{file.shown}, line {lines_before + bad.line + 1}: {bad.reason}.{fix}")
                for line, (text, parts) in items.items():
                    yield f"{legible(file.name)}, row {lines_before + line + 1}", text, parts
                lines_before += tally.lines
                found += len(items)
    if not found:
        raise DataError("it has no item. Check `content_field`.")


def _read_segment(segment: Segment, recipe: Recipe) -> tuple[dict[int, tuple[str, tuple[Part, ...]]], Tally]:
    data = segment.load()
    if not isinstance(data, bytes):
        raise DataError("holds tokens, and a benchmark must be text.")
    tally, items = Tally(), {}
    for line, record in read_records(data, recipe, tally).items():
        try:
            items[line] = read_item(record, recipe)
        except BadRecordError as error:
            tally.reject(line, str(error))
    return items, tally


def _check_short_items(items: list[Item], too_short: list[int]) -> list[str]:
    """Stop at a benchmark that is mostly too short to look for, since it would seem clean. Warn of the others."""
    totals, warnings = Counter(item.benchmark for item in items), []
    first_places = {items[number].benchmark: items[number].place for number in reversed(too_short)}
    for benchmark, count in Counter(items[number].benchmark for number in too_short).items():
        reason = f"too short to be told from ordinary text (first: {first_places[benchmark]})"
        fix = 'Name more of each item, as in `content_template: "{{ question }} {{ answer }}"`'
        if 2 * count > totals[benchmark]:
            raise DataError(
                f"`decontaminate`, {benchmark}: {count:,} of its {counted(totals[benchmark], 'item')} cannot be "
                f"looked for, being empty or {reason}. {fix}, or remove the benchmark."
            )
        warnings.append(f"`decontaminate` does not look for {counted(count, 'item')} of {benchmark}, {reason}. {fix}.")
    return warnings


class _Ignored(msgspec.Struct):
    packed: bytes


def benchmarks_for(resolved: ResolvedSource, benchmarks: Benchmarks | None) -> Benchmarks | None:
    """Give the benchmarks without the phrases that are boilerplate in this source."""
    if benchmarks is None or resolved.recipe.shard_format:
        return benchmarks
    where = resolved.source.entry.where
    where_key = Where(where).key() if where else None
    name = key_of(_RULE_VERSION, benchmarks.index_key, resolved.reading_key, resolved.listing_key(), where_key)
    memo = resolved.store.memo("boilerplate", name, _Ignored)
    known = memo.read()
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
        memo.write(known)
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
        with opened_range(catalog, look, fields_read_by(where)) as segments:
            for segment in itertools.islice(segments, depth):
                lines = _first_by_hash([*lines, *_lines_of(segment, where)], points[look] * _SAMPLE_BYTES // count)
        return b"\n".join([*lines, b""])

    sample: list[str] = []
    for look, block in zip(points, each(read, points, at_once(files[0].url, most=8)), strict=True):
        with naming_file(files[look.file]):
            sample += contents_of(block, resolved.recipe, Tally()).values()
    return sample


def _lines_of(segment: Segment, where: str | None) -> Iterator[bytes]:
    data = matching_lines(segment, where)[0] if where else segment.load_bounded()
    assert not isinstance(data, TokenRows)
    for _, block in blocks_of(data):
        yield from (line for line in block.split(b"\n") if 0 < len(line) <= _LONGEST_LINE_BYTES)


def _first_by_hash(lines: list[bytes], wanted_bytes: int) -> list[bytes]:
    """Keep a random part of the lines, with at least one. Every n-th line could miss what every n-th has."""
    lines = sorted(dict.fromkeys(lines), key=xxhash.xxh3_64_intdigest)
    return lines[: np.searchsorted(np.cumsum([len(line) for line in lines]), wanted_bytes) + 1]
