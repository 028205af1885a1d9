"""Reading the benchmarks of `decontaminate`, as any source is read, and indexing their items."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import msgspec

from tokenblend.documents.records import BadRecordError, parse_records, split_lines
from tokenblend.errors import DataError
from tokenblend.hashing import checksum
from tokenblend.selection.benchmarks import Benchmarks, Item, StoredBenchmarks
from tokenblend.selection.contamination import SCAN_VERSION, build_index
from tokenblend.selection.items import BenchmarkItem, Part, read_item
from tokenblend.sources.files import naming_file
from tokenblend.sources.opening import open_input
from tokenblend.sources.readers.detect import probe, reader_for
from tokenblend.sources.segments import OpenFile, Segment, strands_of
from tokenblend.spec.model import Benchmark
from tokenblend.steps.context import Context
from tokenblend.steps.source import ResolvedSource, resolve_source
from tokenblend.store import keys
from tokenblend.store.chunks import Tally
from tokenblend.store.options import Recipe
from tokenblend.store.records import read_record, write_record
from tokenblend.tokenizer.pinning import PinnedTokenizer
from tokenblend.wording import counted, legible

_SHOWN_CHARS = 120


def resolve_benchmarks(context: Context, pinned: PinnedTokenizer) -> list[ResolvedSource]:
    resolved = []
    for source in context.spec.benchmarks:
        with _naming(source.name):
            # It is never tokenized, so a tokenizer without an EOS token must not stop it.
            as_text = replace(source, entry=source.entry.model_copy(update={"append_eod": False}))
            resolved.append(resolve_source(as_text, context.spec, pinned, context.store, context.locked))
    return resolved


def index_benchmarks(context: Context, resolved: list[ResolvedSource]) -> Benchmarks | None:
    """Find the index in the store, or build it."""
    spec, store = context.spec, context.store
    if not (entries := {one.name: one.entry for one in spec.benchmarks if isinstance(one.entry, Benchmark)}):
        return None
    key = keys.benchmarks_key(
        SCAN_VERSION,
        (
            (name := one.source.name, entries[name].ngram, entries[name].action, one.reading_key, one.listing_key())
            for one in resolved
        ),
    )
    folder = store.memos("benchmarks")
    known = None if context.force else read_record(folder, key, Benchmarks)
    if known and all(folder.size_bytes(known.name(file)) == size for file, (size, _) in known.files.items()):
        return msgspec.structs.replace(known, folder=folder.url)
    listed, items = [], []
    for benchmark in sorted(resolved, key=lambda one: entries[one.source.name].action != "drop"):
        context.raise_if_stopped()
        name = benchmark.source.name
        with _naming(name):
            for place, text, parts in _items_of(benchmark):
                listed.append(Item(name, place, text[:_SHOWN_CHARS], entries[name].action == "drop"))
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
    write_record(folder, key, benchmarks)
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
        with open_input(file) as stream:
            opened = OpenFile(file, stream, probe(file, stream, benchmark.reading), benchmark.reading)
            for strand in strands_of(file, opened.layout):
                for segment in reader_for(opened.layout).segments(opened, strand):
                    with naming_file(file):
                        items, tally = _read_segment(segment, benchmark.recipe)
                    for bad in sorted(tally.bad, key=lambda bad: bad.line):
                        fix = " Set the benchmark's `content_field`." if bad.reason.startswith("no field") else ""
                        raise DataError(f"{file.shown}, line {lines_before + bad.line + 1}: {bad.reason}.{fix}")
                    for line, (text, parts) in items.items():
                        yield f"{legible(file.name)}, row {lines_before + line + 1}", text, parts
                    lines_before, found = lines_before + tally.lines, found + len(items)
    if not found:
        raise DataError("it has no item. Check `content_field`.")


def _read_segment(segment: Segment, recipe: Recipe) -> tuple[dict[int, tuple[str, tuple[Part, ...]]], Tally]:
    data = segment.load()
    if not isinstance(data, bytes):
        raise DataError("holds tokens, and a benchmark must be text.")
    lines = split_lines(data)
    tally, items = Tally(len(lines)), {}
    required = tuple(field for field in recipe.fields if field not in recipe.record_templates)
    records = parse_records(lines, data.endswith(b"\n"), required, tally, len(recipe.fields) == len(required) == 1)
    for line, record in records.items():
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
