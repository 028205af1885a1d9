"""Shows how well samples stand for a sorted source, beside truly random ones, and what `where` and `dedup` cost."""

import io
import itertools
import json
import random
import tracemalloc
from concurrent.futures import Future
from unittest import mock

import numpy as np
import pyarrow.json
import pyarrow.parquet
from isal import igzip

import tokenblend
from bench import GPT2, row, size
from tokenblend.flows.dag import run_dag
from tokenblend.flows.launch import run_with
from tokenblend.flows.runners import InLine
from tokenblend.fs.folder import Folder
from tokenblend.hashing import HashSet
from tokenblend.run.context import make_context
from tokenblend.selection.origins import locate
from tokenblend.sources.readers.streams import zstd
from tokenblend.spec.loading import load_spec
from tokenblend.store.manifest import open_blend

TOPICS, COPIES, SHARDS = 20, 4, 120
BYTES_PER_TOKEN = 2.7
BUDGETS = (0.001, 0.01, 0.1)


def _lines(corpus, kinds=None):
    """Give four copies of the text, each row distinct and with a score, the copies of a row side by side."""
    for path in [corpus.text()] if kinds is None else map(corpus.kind, kinds):
        for number, text in enumerate(corpus.texts(path)):
            for copy in range(COPIES):
                record = {"score": (number + copy) % 10, "text": f"{copy} {number} {text}"}
                yield json.dumps(record, ensure_ascii=False).encode() + b"\n"


def _sorted_source(corpus, by):
    return corpus.from_lines(
        f"by-{by}.jsonl", lambda: sorted(_lines(corpus), key=len) if by == "length" else _lines(corpus)
    )


def _layouts(corpus, by):
    """Give the rows' sizes, and each way of saving the source, with the rows that each of its files holds."""

    def parquet(path):
        table = pyarrow.json.read_json(plain, pyarrow.json.ReadOptions(block_size=16 << 20))
        ends = np.searchsorted(np.cumsum(sizes), np.arange(0, sizes.sum() + 10**8, 10**8))
        with pyarrow.parquet.ParquetWriter(path, table.schema) as writer:
            for start, end in itertools.pairwise(ends):
                writer.write_table(table[start:end], row_group_size=len(table))

    def shards(name, extension, parts):
        def make(folder):
            folder.mkdir(exist_ok=True)
            for file, part in files.items():
                (folder / file).write_bytes(compress(b"".join(lines[number] for number in part), 1))

        compress = {"gz": igzip.compress, "zst": zstd.compress}[extension]
        files = {f"{number}.jsonl.{extension}": part for number, part in enumerate(parts)}
        return corpus.once(f"{plain.stem}-{name}", make), files

    def stretches(count):
        return np.split(rows, np.searchsorted(np.cumsum(sizes), sizes.sum() * np.arange(1, count) // count))

    def dealt(count):
        return [rows[first::count] for first in range(count)]

    plain = _sorted_source(corpus, by)
    with plain.open("rb") as file:
        lines = file.readlines()
    sizes, rows = np.array(list(map(len, lines))), np.arange(len(lines))
    table = corpus.once(f"{plain.stem}.parquet", parquet)
    stream = corpus.from_lines(f"{plain.name}.zst", lambda: [zstd.compress(b"".join(lines), 1)])
    layouts = {
        "JSON Lines": (plain, {plain.name: rows}),
        "Parquet, 100 MB row groups": (table, {table.name: rows}),
        "one zstd file": (stream, {stream.name: rows}),
        "three gzip files": shards("thirds", "gz", stretches(3)),
        "200 gzip shards, each sorted": shards("200-sorted", "gz", dealt(200)),
    }
    if by == "topic":
        mixed = random.Random(0).sample(stretches(400), 400)
        layouts["500 zstd shards, each sorted"] = shards("500-sorted", "zst", dealt(500))
        layouts["400 gzip shards, in order"] = shards("400-in-order", "gz", stretches(400))
        layouts["400 gzip shards, out of order"] = shards("400-shuffled", "gz", mixed)
    return sizes, layouts


class _CountedFile(io.FileIO):
    read_bytes = 0

    def readinto(self, buffer):
        count = super().readinto(buffer)
        _CountedFile.read_bytes += count
        return count


class _OneWorkerHere:
    """Runs jobs in this process, where the bytes that they read can be counted."""

    count = 1

    def submit(self, function, *arguments, preload=None):
        with mock.patch("tokenblend.sources.read_loop.open_input", _open_counted):
            (future := Future()).set_result(function(*arguments))
        return future

    def close(self):
        pass


def _open_counted(file):
    return io.BufferedReader(_CountedFile(file.url))


def _blend(bench, path, **keys):
    return {"tokenizer": GPT2, "output_dir": bench.work / "out", "sources": [{"path": path}], **keys}


def _run(bench, path, **keys):
    """Prepare a blend without Prefect."""
    context = make_context(load_spec(_blend(bench, path, **keys)), backend=_OneWorkerHere)
    if (result := run_with(context, lambda: run_dag(context, InLine()))).status == "failed":
        raise SystemExit(result.error or result.sources[0].error)
    return result


def _sample(bench, path, **keys):
    """Give the origins of a blend's training and validation documents."""
    manifest = open_blend(_run(bench, path, **keys).output_dir)[1]
    [source] = manifest.sources
    counts = {"train": source.counts.documents, "valid": source.counts.held_out}
    return [locate(Folder(manifest.store), source, split, range(count)) for split, count in counts.items()]


def _distance(rows, sizes):
    """Give the total variation distance from the source, by bytes, over 20 equal stretches of it."""
    topics = np.minimum((np.cumsum(sizes) - sizes / 2) * TOPICS // sizes.sum(), TOPICS - 1).astype(int)
    shares, true = (np.bincount(topics[some], sizes[some], TOPICS) for some in (rows, slice(None)))
    return np.abs(shares / shares.sum() - true / true.sum()).sum() / 2


def _beside_chance(origins, files, sizes):
    rows, rng = np.array([files[origin.file][origin.row - 1] for origin in origins]), np.random.default_rng(0)
    orders = (rng.permutation(len(sizes)) for _ in range(20))
    chance = [
        _distance(order[: np.searchsorted(np.cumsum(sizes[order]), sizes[rows].sum()) + 1], sizes) for order in orders
    ]
    return f"{_distance(rows, sizes):.2f} / {np.mean(chance):.2f}"


def _measure(bench, path, files, sizes, tokens):
    """Give a layout's cells: its samples' distances, and then what was read and how far off its estimate is."""
    budgets = [round(sizes.sum() / BYTES_PER_TOKEN * share) for share in BUDGETS]
    keys = {"validation": {"tokens": "1M"}}
    bench.empty()
    _CountedFile.read_bytes = 0
    with mock.patch("tokenblend.sources.read_loop.open_input", _open_counted):
        [whole] = tokenblend.plan(_blend(bench, path)).sources
    estimate_bytes, _CountedFile.read_bytes = _CountedFile.read_bytes, 0
    planned_bytes = tokenblend.plan(_blend(bench, path, target_tokens=budgets[-1], **keys)).bytes_to_read
    largest = _sample(bench, path, target_tokens=budgets[-1], **keys)
    read = [f"{count / whole.input_bytes:.0%}" for count in (planned_bytes, _CountedFile.read_bytes, estimate_bytes)]
    drawn = [*(_sample(bench, path, target_tokens=budget, **keys)[0] for budget in budgets[:-1]), *largest]
    assert set(drawn[0]) < set(drawn[1]) < set(drawn[2]), "the samples are not nested"
    drawn.append(_sample(bench, path, target_tokens=budgets[1], sampling="quick")[0])
    distances = [_beside_chance(origins, files, sizes) for origins in drawn]
    return [*distances, *read, f"{whole.available_tokens / tokens - 1:+.1%}"]


def samples(bench):
    columns = ["0.1%", "1%", "10%", "Validation", "1%, `quick`", "10%: to read, by `plan`", "10%: read"]
    columns += ["Estimate: read", "Estimate: off by"]
    print(f"\n| Distance: ours / by chance | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
    bench.empty()
    tokens = _run(bench, _sorted_source(bench.corpus, "topic")).tokens
    for by in ("topic", "length"):
        sizes, layouts = _layouts(bench.corpus, by)
        for name, (path, files) in layouts.items():
            print(f"| By {by}: {name} | {' | '.join(_measure(bench, path, files, sizes, tokens))} |", flush=True)
    _compressible(bench)
    _stable(bench)
    print("\n| Case | Time | Memory: largest process / all | |\n|---|--:|--:|---|")


def _compressible(bench):
    """Shards of one kind each, in a shuffled order: code compresses far better than the dictionaries do."""

    def make(folder):
        folder.mkdir(exist_ok=True)
        shards = []
        for kind in ("code", "reference"):
            random.Random(0).shuffle(lines := list(_lines(bench.corpus, [kind])))
            shards += [(kind, lines[number :: SHARDS // 2]) for number in range(SHARDS // 2)]
        random.Random(0).shuffle(shards)
        for number, (kind, lines) in enumerate(shards):
            (folder / f"{number:03d}.{kind}.jsonl.zst").write_bytes(zstd.compress(b"".join(lines)))

    folder = bench.corpus.once("shuffled-shards", make)
    rows = {kind: sum(1 for _ in bench.corpus.texts(bench.corpus.kind(kind))) for kind in ("code", "reference")}
    bench.empty()
    print(f"\nCode is {rows['code'] / sum(rows.values()):.1%} of the documents in {SHARDS} zstd shards. It gets:")
    for sampling in ("spread", "quick"):
        drawn = (
            _sample(bench, folder, max_samples=COPIES * sum(rows.values()) * part // 100, sampling=sampling)[0]
            for part in (5, 20, 50)
        )
        shares = ", ".join(f"{np.mean(['code' in one.file for one in origins]):.1%}" for origins in drawn)
        print(f"- {shares} of a 5%, 20% and 50% sample under `{sampling}`")


def _stable(bench):
    plain = _sorted_source(bench.corpus, "topic")
    bench.empty()
    (shorter := bench.work / plain.name).write_bytes(plain.read_bytes().partition(b"\n")[2])
    before, after = ({one.id for one in _sample(bench, path, target_tokens="3500k")[0]} for path in (plain, shorter))
    print(f"\nDeleting the first row changes {len(before - after) / len(before):.1%} of a 1% sample.")


def filters(bench):
    path = _sorted_source(bench.corpus, "topic")
    row(f"{size(path)} with scores", plain := bench.cold(path))
    for name, keys in {"`where`, keeping 90%": {"where": "score >= 1"}, "`dedup: exact`": {"dedup": "exact"}}.items():
        row(name, ours := bench.cold(path, **keys), f"{ours.seconds / plain.seconds - 1:+.0%}")
    ids, rng, batches, batch = HashSet(), np.random.default_rng(0), 500, 40_000
    tracemalloc.start()
    for _ in range(batches):
        ids.add(rng.integers(0, 2**64, batch, np.uint64))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    print(
        f"| `dedup`'s set of {batches * batch:,} ids | | | {peak_bytes / batches / batch:.1f} bytes each at its peak |"
    )
