"""tokenblend beside its baselines, whole process, two workers. Prints Markdown; see docs/performance.md."""

import argparse
import contextlib
import filecmp
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import yaml

from corpus import KINDS, Corpus
from measure import measure, warm
from tokenblend.sources.segments import CHUNK_BYTES

GPT2, SMOL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
HERE = Path(__file__).parent
TOKENBLEND = [sys.executable, "-m", "tokenblend.cli.main"]


class Bench:
    def __init__(self, corpus, scratch, repeats):
        self.corpus, self.scratch, self.repeats = corpus, Path(scratch), repeats
        self.work = self.scratch / "work"
        self.env = {
            name: value for name, value in os.environ.items() if not name.startswith(("PREFECT_", "TOKENBLEND_"))
        }
        self.env |= {
            "PREFECT_HOME": str(self.scratch / "prefect"),
            "DO_NOT_TRACK": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }

    def empty(self):
        shutil.rmtree(self.work, ignore_errors=True)
        self.work.mkdir()

    def tokenblend(self, sources, command="run", **keys):
        entries = [one if isinstance(one, dict) else {"path": str(one)} for one in sources]
        blend = {"tokenizer": GPT2, "output_dir": "out", "workers": 2, **keys, "sources": entries}
        (self.work / "blend.yaml").write_text(yaml.safe_dump(blend))
        measured = measure([*TOKENBLEND, command, self.work / "blend.yaml", "--json"], self.env)
        measured.result = json.loads(measured.stdout)
        return measured

    def median(self, once):
        """The last run, whose files are still there, with the figures of the median one."""
        runs = [once() for _ in range(self.repeats)]
        middle = sorted(runs, key=lambda run: run.seconds)[len(runs) // 2]
        runs[-1].seconds, runs[-1].cpu_seconds = middle.seconds, middle.cpu_seconds
        return runs[-1]

    @contextlib.contextmanager
    def serving(self):
        """`run` finds this server and starts none."""
        blend = {"tokenizer": GPT2, "output_dir": "idle", "sources": [{"path": str(self.corpus.text())}]}
        (path := self.scratch / "idle.yaml").write_text(yaml.safe_dump(blend))
        command = [*TOKENBLEND, "serve", path, "--port", "0"]
        env = self.env | {"PREFECT_LOGGING_LEVEL": "WARNING"}
        with subprocess.Popen(command, stdout=subprocess.PIPE, env=env) as server:
            try:
                if b"Serving" not in server.stdout.readline():
                    raise SystemExit("`tokenblend serve` did not start.")
                yield
            finally:
                server.terminate()

    def cold(self, *sources, **keys):
        """From an empty store."""
        warm(*(one["path"] if isinstance(one, dict) else one for one in sources))
        return self.median(lambda: self.empty() or self.tokenblend(sources, **keys))

    def baseline(self, method, path, tokenizer=GPT2):
        warm(path)
        for leftover in self.scratch.glob("baseline*"):
            leftover.unlink()
        return measure(
            [sys.executable, HERE / "baselines.py", method, tokenizer, path, self.scratch / "baseline"], self.env
        )

    def copy(self, files):
        """With a flush to disk, as tokenblend does for what it publishes."""
        warm(*files)
        (target := self.scratch / "copy").mkdir()
        measured = measure(["sh", "-c", 'cp --reflink=never "$@" "$0" && sync "$0"/*', target, *files])
        shutil.rmtree(target)
        return measured

    def same_bytes(self, ours):
        [prefix] = ours.result["sources"][0]["train"]
        same = all(
            filecmp.cmp(f"{prefix}{suffix}", self.scratch / f"baseline{suffix}", False) for suffix in (".bin", ".idx")
        )
        return "same bytes" if same else "OTHER BYTES"

    def head(self, path, lines=100):
        """A file so small that preparing it is all start-up."""
        with path.open("rb") as file:
            (tiny := self.scratch / f"tiny-{path.name}").write_bytes(b"".join(file.readline() for _ in range(lines)))
        return tiny


def row(case, measured, note=""):
    memory = f"{measured.largest_mb:,.0f} / {measured.together_mb:,.0f} MB" if measured.largest_mb else ""
    print(f"| {case} | {measured.seconds:.1f} s | {memory} | {note} |", flush=True)


def size(path):
    return f"{path.stat().st_size / 1e6:,.0f} MB"


def bins(measured):
    return [f"{prefix}.bin" for source in measured.result["sources"] for prefix in source["train"]]


def small(bench):
    text = bench.corpus.text()
    row(f"bare loop, {size(text)}", bench.median(lambda: bench.baseline("bare", text)))
    row("peer's method", bench.baseline("peer", text))
    row("`transformers` pool", pool := bench.baseline("pool", text))
    ours = bench.cold(text, compat="megatron")
    row("**tokenblend**", ours, f"{pool.seconds / ours.seconds:.1f}x the pool's speed; {bench.same_bytes(ours)}")


def large(bench):
    text = bench.corpus.ten_copies()
    bare = bench.median(lambda: bench.baseline("bare", text))
    row(f"bare loop, {size(text)}", bare, f"{sum(bare.cpu_seconds.values()):.1f} s of CPU")
    row("peer's method", peer := bench.baseline("peer", text))
    ours = bench.cold(text, compat="megatron")
    against = (
        f"{ours.seconds / bare.seconds:.2f}x the bare loop's time; {peer.seconds / ours.seconds:.2f}x the peer's speed"
    )
    cpu = ", ".join(f"{kind} {seconds:.1f} s" for kind, seconds in ours.cpu_seconds.most_common())
    row("**tokenblend**", ours, f"{against}; {bench.same_bytes(ours)}. CPU: {cpu}")
    again = bench.median(lambda: bench.tokenblend([text], compat="megatron"))
    row("nothing changed", again, f"{again.seconds / bare.seconds:.3f}x the bare loop's time")
    tokens, budgets = ours.result["tokens"], iter(range(1, 100))
    start = bench.median(lambda: bench.tokenblend([text], compat="megatron", target_tokens=1000 * next(budgets)))
    row("start-up, chunks cached", start)
    new = bench.median(
        lambda: bench.tokenblend([text], compat="megatron", target_tokens=tokens * 9 // 10 + next(budgets) * 10**5)
    )
    copy = bench.median(lambda: bench.copy(bins(new)))
    copies = max(new.seconds - start.seconds, 0) / copy.seconds  # the merge runs while Prefect starts
    note = f"start-up + {copies:.1f}x a copy of the output ({copy.seconds:.1f} s)"
    row(
        "a new cap (90%), chunks cached",
        new,
        f"{note}; {new.result['sources'][0]['chunks_tokenized']} chunks tokenized",
    )
    sample = bench.cold(text, target_tokens=tokens // 100)
    read = sample.result["sources"][0]["chunks_tokenized"] * CHUNK_BYTES
    row("1% budget, empty store", sample, f"reads {read / text.stat().st_size:.1%} of the input")
    with bench.serving():
        served = bench.cold(text, compat="megatron")
        row("all of it, beside `serve`", served, f"{served.seconds / bare.seconds:.2f}x the bare loop's time")
        row("100 documents, beside `serve`", bench.cold(bench.head(text)))


def shapes(bench):
    corpus = bench.corpus
    row("start-up, empty store", start := bench.cold(bench.head(corpus.text())))
    row(f"plain JSONL, {size(corpus.text())}", plain := bench.cold(corpus.text()))
    for name, path in {"zstd": corpus.zstd(), "gzip": corpus.gzip(), "Parquet": corpus.parquet()}.items():
        ours = bench.cold(path)
        net = (plain.seconds - start.seconds) / (ours.seconds - start.seconds)
        row(
            f"{name}, one file",
            ours,
            f"{plain.seconds / ours.seconds:.0%} of plain JSONL's rate; {net:.0%} start-up aside",
        )
    for name, path in {
        "20,000 files": corpus.small_files(20_000),
        "5 million one-line documents": corpus.one_line_documents(),
    }.items():
        row(name, ours := bench.cold(path), f"{ours.seconds / plain.seconds:.1f}x plain JSONL's time")


def chat(bench):
    path = bench.corpus.chat()
    pool_start = bench.baseline("chat_pool", bench.head(path), SMOL)
    start = bench.cold({"path": str(bench.head(path)), "content_field": "messages"}, tokenizer=SMOL)
    row(
        f"chat, {size(path)}: `transformers` pool",
        pool := bench.baseline("chat_pool", path, SMOL),
        f"start-up is {pool_start.seconds:.1f} s",
    )
    ours = bench.cold({"path": str(path), "content_field": "messages"}, tokenizer=SMOL)
    speed = (pool.seconds - pool_start.seconds) / (ours.seconds - start.seconds)
    row(
        "chat with loss masks",
        ours,
        f"{speed:.1f}x the pool's speed, start-up ({start.seconds:.1f} s) aside; {bench.same_bytes(ours)}",
    )


def shards(bench):
    folder = bench.corpus.shards(lambda: bins(bench.cold(bench.corpus.ten_copies()))[0])
    source = {"path": str(folder), "format": "llmc"}
    start, ours = bench.cold(source, target_tokens=1000), bench.cold(source)
    copy = bench.median(lambda: bench.copy(sorted(folder.iterdir())))
    copies = (ours.seconds - start.seconds) / copy.seconds
    note = f"start-up ({start.seconds:.1f} s) + {copies:.1f}x a copy ({copy.seconds:.1f} s)"
    note += f"; {ours.seconds / copy.seconds:.1f}x in all"
    row(f"import of {ours.result['tokens'] / 1e6:,.0f}M tokens in llm.c shards", ours, note)


def exports(bench):
    sources = [{"path": str(bench.corpus.kind(kind)), "weight": weight} for weight, kind in enumerate(KINDS, 1)]
    bench.empty()
    bench.tokenblend(sources, target_tokens="1B")
    for name, options in {"llmc": {}, "llmq": {}, "packed_parquet": {"seq_length": 32768}}.items():
        row(f"export of 1B tokens: {name}", bench.tokenblend(sources, target_tokens="1B", outputs={name: options}))
        for folder in (bench.work / "out", bench.work / "tokenblend-store/exports"):
            shutil.rmtree(folder)


def plan(bench):
    corpus = bench.corpus
    paths = [*map(corpus.kind, KINDS), corpus.text(), corpus.zstd(), corpus.gzip(), corpus.parquet()]
    bench.empty()
    planned = bench.tokenblend(paths, "plan")
    pairs = zip(planned.result["sources"], bench.tokenblend(paths).result["sources"], strict=True)
    errors = [guess["available_tokens"] / real["tokens"] - 1 for guess, real in pairs]
    row(
        f"`plan` of {len(paths)} sources, empty store",
        planned,
        f"estimates are off by {min(errors):+.1%} to {max(errors):+.1%}",
    )
    for count in (7_500, 15_000, 30_000):
        bench.empty()
        bench.tokenblend([bench.head(corpus.text())], "plan")
        row(f"`plan` of {count:,} files", bench.tokenblend([corpus.small_files(count)], "plan"))


def driver(bench):
    for files in (7_500, 15_000, 30_000):
        bench.empty()
        measured = measure([sys.executable, HERE / "driver.py", files, bench.work], bench.env)
        row(f"driver alone, {files:,} files", measured, measured.stdout.strip())


SUITES = {suite.__name__: suite for suite in (small, large, shapes, chat, shards, exports, plan, driver)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of: {', '.join(SUITES)} (default: all)")
    parser.add_argument("--corpus", default=HERE / "corpus", help="where the inputs are kept (6 GB)")
    parser.add_argument("--repeats", type=int, default=3, help="runs to take the median of")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=Corpus(arguments.corpus).folder) as scratch:
        bench = Bench(Corpus(arguments.corpus), scratch, arguments.repeats)
        bench.empty()
        first = bench.tokenblend([bench.head(bench.corpus.text())])
        print("| Case | Time | Memory: largest process / all | |\n|---|--:|--:|---|")
        row("first use on a machine, 100 documents", first, "Prefect creates its database")
        for name in arguments.suites or SUITES:
            SUITES[name](bench)
