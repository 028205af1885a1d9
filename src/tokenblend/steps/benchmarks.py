"""Reading the benchmarks of `decontaminate`, as any source is read, and indexing their items."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import msgspec

from tokenblend.documents.identity import contents_of
from tokenblend.errors import DataError
from tokenblend.hashing import checksum
from tokenblend.selection.benchmarks import Benchmarks, Item, StoredBenchmarks
from tokenblend.selection.contamination import SCAN_VERSION, BenchmarkItem, build_index
from tokenblend.sources.opening import open_input
from tokenblend.sources.readers.detect import probe, reader_for
from tokenblend.sources.segments import OpenFile, strands_of
from tokenblend.spec.model import Benchmark
from tokenblend.steps.context import Context
from tokenblend.steps.source import ResolvedSource, resolve_source
from tokenblend.store import keys
from tokenblend.store.chunks import Tally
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
    if known and folder.size_bytes(known.name) == known.size_bytes:
        return msgspec.structs.replace(known, folder=folder.url)
    items, texts = [], []
    for one in sorted(resolved, key=lambda one: entries[one.source.name].action != "drop"):
        context.raise_if_stopped()
        entry = entries[one.source.name]
        with _naming(one.source.name):
            for place, text in _items_of(one):
                items.append(Item(one.source.name, place, text[:_SHOWN_CHARS], entry.action == "drop"))
                texts.append(BenchmarkItem(text, entry.ngram))
    index = build_index(texts, preferred=sum(item.is_dropped for item in items))
    raw = msgspec.msgpack.encode(StoredBenchmarks(items, index.to_bytes()))
    warnings = list(_unmatchable([items[number] for number in index.unmatchable]))
    benchmarks = Benchmarks("", key, len(raw), checksum(raw), warnings)
    folder.write(benchmarks.name, raw)
    write_record(folder, key, benchmarks)
    return msgspec.structs.replace(benchmarks, folder=folder.url)


@contextlib.contextmanager
def _naming(benchmark: str) -> Iterator[None]:
    try:
        yield
    except DataError as error:
        raise DataError(f"`decontaminate`, {benchmark}: {error}") from None


def _items_of(benchmark: ResolvedSource) -> Iterator[tuple[str, str]]:
    """Yield each item's place and text. A bad record fails the run, since its item would be trained on unnoticed."""
    found = 0
    for file in benchmark.listing.files:
        lines_before = 0
        with open_input(file) as stream:
            opened = OpenFile(file, stream, probe(file, stream, benchmark.reading), benchmark.reading)
            for strand in strands_of(file, opened.layout):
                for segment in reader_for(opened.layout).segments(opened, strand):
                    try:
                        contents = contents_of(segment.load(), benchmark.recipe, tally := Tally())
                    except DataError as error:
                        raise DataError(f"{file.shown} {error}") from None
                    for bad in tally.bad:
                        fix = " Set the benchmark's `content_field`." if bad.reason.startswith("no field") else ""
                        raise DataError(f"{file.shown}, line {lines_before + bad.line + 1}: {bad.reason}.{fix}")
                    yield from (
                        (f"{legible(file.name)}, row {lines_before + line + 1}", text)
                        for line, text in contents.items()
                    )
                    lines_before, found = lines_before + tally.lines, found + len(contents)
    if not found:
        raise DataError("it has no item. Check `content_field`.")


def _unmatchable(items: list[Item]) -> Iterator[str]:
    firsts = {item.benchmark: item for item in reversed(items)}
    for benchmark, count in Counter(item.benchmark for item in items).items():
        yield (
            f"`decontaminate` does not look for {counted(count, 'item')} of {benchmark}, too short to be told from "
            f"ordinary text (first: {firsts[benchmark].place}). Make items longer with `content_template`."
        )
