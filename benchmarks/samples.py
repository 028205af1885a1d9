"""Shows how well samples stand for a sorted source, beside truly random ones, and what `where` and `dedup` cost."""

import itertools
import json
import random
import tracemalloc

import numpy as np
import pyarrow.json
import pyarrow.parquet
from isal import igzip

from bench import GPT2, row, size
from tokenblend.flows.dag import run_dag
from tokenblend.flows.launch import run_with
from tokenblend.flows.runners import InLine
from tokenblend.fs.folder import Folder
from tokenblend.selection.hash_set import HashSet
from tokenblend.selection.origins import locate
from tokenblend.sources.readers.streams import zstd
from tokenblend.spec.loading import load_spec
from tokenblend.steps.context import make_context
from tokenblend.store.manifest import open_blend

TOPICS, COPIES, SHARDS = 20, 4, 120
BYTES_PER_TOKEN = 2.7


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


def _layouts(corpus, plain):
    """Give each way of saving the source, with the rows before each of its files."""

    def parquet(path):
        table = pyarrow.json.read_json(plain, pyarrow.json.ReadOptions(block_size=16 << 20))
        ends = np.searchsorted(np.cumsum(sizes), np.arange(0, sum(sizes) + 10**8, 10**8))
        with pyarrow.parquet.ParquetWriter(path, table.schema) as writer:
            for start, end in itertools.pairwise(ends):
                writer.write_table(table[start:end], row_group_size=len(table))

    def thirds(folder):
        folder.mkdir(exist_ok=True)
        for name, start, end in zip(firsts, cuts, cuts[1:], strict=False):
            (folder / name).write_bytes(igzip.compress(b"".join(lines[start:end])))

    with plain.open("rb") as file:
        lines = file.readlines()
    sizes = list(map(len, lines))
    cuts = [0, *np.searchsorted(np.cumsum(sizes), [sum(sizes) // 3, 2 * sum(sizes) // 3]).tolist(), len(lines)]
    firsts = {f"{number}.jsonl.gz": cuts[number] for number in range(3)}
    return np.array(sizes), {
        "JSON Lines": (plain, {}),
        "Parquet, 100 MB row groups": (corpus.once(f"{plain.stem}.parquet", parquet), {}),
        "one zstd file": (corpus.from_lines(f"{plain.name}.zst", lambda: [zstd.compress(b"".join(lines), 1)]), {}),
        "three gzip files": (corpus.once(f"{plain.stem}-thirds", thirds), firsts),
    }


def _sample(bench, path, **keys):
    """Prepare a blend without Prefect, and give the origins of its training and validation documents."""
    blend = {"tokenizer": GPT2, "output_dir": bench.work / "out", "workers": 2, "sources": [{"path": path}], **keys}
    context = make_context(load_spec(blend))
    if (result := run_with(context, lambda: run_dag(context, InLine()))).status == "failed":
        raise SystemExit(result.error or result.sources[0].error)
    [source] = open_blend(result.output_dir)[1].sources
    counts = {"train": source.counts.documents, "valid": source.counts.held_out}
    return [locate(Folder(context.spec.store), source, split, range(count)) for split, count in counts.items()]


def _distance(rows, sizes):
    """Give the total variation distance from the source, by bytes, over 20 equal stretches of it."""
    topics = np.minimum((np.cumsum(sizes) - sizes / 2) * TOPICS // sizes.sum(), TOPICS - 1).astype(int)
    shares, true = (np.bincount(topics[some], sizes[some], TOPICS) for some in (rows, slice(None)))
    return np.abs(shares / shares.sum() - true / true.sum()).sum() / 2


def _beside_chance(origins, firsts, sizes):
    rows, rng = np.array([firsts.get(one.file, 0) + one.row - 1 for one in origins]), np.random.default_rng(0)
    orders = (rng.permutation(len(sizes)) for _ in range(20))
    chance = [
        _distance(order[: np.searchsorted(np.cumsum(sizes[order]), sizes[rows].sum()) + 1], sizes) for order in orders
    ]
    return f"{_distance(rows, sizes):.2f} / {np.mean(chance):.2f}"


def samples(bench):
    print("\n| Distance: ours / by chance | 0.1% | 1% | 10% | Validation | 1%, `quick` |\n|---|--:|--:|--:|--:|--:|")
    for by in ("topic", "length"):
        sizes, layouts = _layouts(bench.corpus, _sorted_source(bench.corpus, by))
        budgets = [round(sizes.sum() / BYTES_PER_TOKEN * share) for share in (0.001, 0.01, 0.1)]
        for name, (path, firsts) in layouts.items():
            bench.empty()
            runs = [_sample(bench, path, target_tokens=one, validation={"tokens": "1M"}) for one in budgets]
            drawn = [train for train, _ in runs]
            assert set(drawn[0]) < set(drawn[1]) < set(drawn[2]), "the samples are not nested"
            drawn += [runs[0][1], _sample(bench, path, target_tokens=budgets[1], sampling="quick")[0]]
            print(
                f"| By {by}: {name} | {' | '.join(_beside_chance(one, firsts, sizes) for one in drawn)} |", flush=True
            )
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
