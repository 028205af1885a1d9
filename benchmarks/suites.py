"""Times tokenblend beside its baselines, and on inputs and outputs of different shapes."""

import functools
import shutil
import sys

from bench import GPT2, HEADLINE, HERE, SMOL, bins, row, size
from corpus import KINDS
from measure import measure
from tokenblend.limits import LIMITS

_AS_MEGATRON = {"tokenizer": HEADLINE, "compat": "megatron"}


def small(bench):
    text = bench.corpus.text()
    bench.cache_tokenizer(HEADLINE)  # so that no contender pays for the download
    row(f"SmolLM3, {size(text)}: bare loop", bench.median(lambda: bench.baseline("bare", text, HEADLINE)))
    row("peer's method", peer := bench.median(lambda: bench.baseline("peer", text, HEADLINE)))
    row("`transformers` pool", pool := bench.baseline("pool", text, HEADLINE))
    for case, run in (("tokenizer cached", bench.cold), ("tokenizer not cached", bench.first_use)):
        ours = run(text, **_AS_MEGATRON)
        note = f"{peer.seconds / ours.seconds:.2f}x the peer's speed, "
        note += f"{pool.seconds / ours.seconds:.1f}x the pool's; {bench.same_bytes(ours)}"
        row(f"**tokenblend**, empty store, {case}", ours, note)


def large(bench):
    text = bench.corpus.ten_copies()
    row(f"GPT-2, {size(text)}: bare loop", bare := bench.median(lambda: bench.baseline("bare", text)))
    ours = bench.cold(text, compat="megatron")
    row("tokenblend, empty store, tokenizer cached", ours, f"{ours.seconds / bare.seconds:.2f}x the bare loop's time")
    bench.cache_tokenizer(HEADLINE)
    bare = bench.median(lambda: bench.baseline("bare", text, HEADLINE))
    row(f"SmolLM3, {size(text)}: bare loop", bare, f"{sum(bare.cpu_seconds.values()):.1f} s of CPU")
    row("peer's method", peer := bench.median(lambda: bench.baseline("peer", text, HEADLINE)))
    for case, run in (("tokenizer cached", bench.cold), ("tokenizer not cached", bench.first_use)):
        ours = run(text, **_AS_MEGATRON)
        against = (
            f"{ours.seconds / bare.seconds:.2f}x the bare loop's time; "
            f"{peer.seconds / ours.seconds:.2f}x the peer's speed"
        )
        cpu = ", ".join(f"{kind} {seconds:.1f} s" for kind, seconds in ours.cpu_seconds.most_common())
        row(f"**tokenblend**, empty store, {case}", ours, f"{against}; {bench.same_bytes(ours)}. CPU: {cpu}")
    again = bench.median(lambda: bench.tokenblend([text], **_AS_MEGATRON))
    row("nothing changed", again, f"{again.seconds / bare.seconds:.3f}x the bare loop's time")
    tokens, budgets = ours.result["tokens"], iter(range(1, 100))
    start = bench.median(lambda: bench.tokenblend([text], **_AS_MEGATRON, target_tokens=1000 * next(budgets)))
    row("start-up, chunks cached", start)
    new = bench.median(
        lambda: bench.tokenblend([text], **_AS_MEGATRON, target_tokens=tokens * 9 // 10 + next(budgets) * 10**5)
    )
    copy = bench.median(lambda: bench.copy(bins(new)))
    copies = max(new.seconds - start.seconds, 0) / copy.seconds
    note = f"start-up + {copies:.1f}x a copy of the output ({copy.seconds:.1f} s)"
    row(
        "a new cap (90%), chunks cached",
        new,
        f"{note}; {new.result['sources'][0]['chunks_tokenized']} chunks tokenized",
    )
    sample = bench.cold(text, tokenizer=HEADLINE, target_tokens=tokens // 100)
    read = sample.result["sources"][0]["chunks_tokenized"] * LIMITS.chunk_bytes
    row("1% budget, empty store, tokenizer cached", sample, f"reads {read / text.stat().st_size:.1%} of the input")
    with bench.serving(HEADLINE):
        served = bench.cold(text, **_AS_MEGATRON)
        row("all of it, beside `serve`", served, f"{served.seconds / bare.seconds:.2f}x the bare loop's time")
        row("100 documents, beside `serve`", bench.cold(bench.head(text), tokenizer=HEADLINE))


def shapes(bench):
    corpus = bench.corpus
    row("GPT-2: start-up, empty store, tokenizer cached", bench.cold(bench.head(corpus.text())))
    row(f"plain JSONL, {size(corpus.text())}", plain := bench.cold(corpus.text()))
    for name, path in {"zstd": corpus.zstd(), "gzip": corpus.gzip(), "Parquet": corpus.parquet()}.items():
        ours = bench.cold(path)
        row(f"{name}, one file", ours, f"{plain.seconds / ours.seconds:.0%} of plain JSONL's rate")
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

    def export(outputs, tokens="1B"):
        for folder in (bench.work / "out", bench.work / "tokenblend-store/exports"):
            shutil.rmtree(folder, ignore_errors=True)
        return bench.tokenblend(sources, target_tokens=tokens, outputs=outputs)

    bench.empty()
    export(["megatron"])
    budgets = iter(range(1, 100))
    row("start-up: an export of a few tokens", start := bench.median(lambda: export(["llmc"], 1000 * next(budgets))))
    for name, options in {"llmc": {}, "llmq": {}, "packed_parquet": {"seq_length": 32768}}.items():
        ours = bench.median(functools.partial(export, {name: options}))
        files = sorted((bench.work / "out/current" / name).iterdir())
        copy = bench.median(functools.partial(bench.copy, files))
        copies, cpu_seconds = (ours.seconds - start.seconds) / copy.seconds, sum(ours.cpu_seconds.values())
        note = f"start-up + {copies:.1f}x a copy of the output ({copy.seconds:.1f} s); {cpu_seconds:.1f} s of CPU"
        row(f"export of 1B tokens: {name}", ours, note)


def plan(bench):
    corpus = bench.corpus
    paths = [*map(corpus.kind, KINDS), corpus.text(), corpus.zstd(), corpus.gzip(), corpus.parquet()]
    bench.cache_tokenizer(GPT2)
    planned = bench.tokenblend(paths, "plan")
    pairs = zip(planned.result["sources"], bench.tokenblend(paths).result["sources"], strict=True)
    errors = [guess["available_tokens"] / real["tokens"] - 1 for guess, real in pairs]
    row(
        f"`plan` of {len(paths)} sources, empty store, tokenizer cached",
        planned,
        f"estimates are off by {min(errors):+.1%} to {max(errors):+.1%}",
    )
    for count in (7_500, 15_000, 30_000):
        bench.empty()
        bench.tokenblend([bench.head(corpus.text())], "plan")
        row(f"`plan` of {count:,} files", bench.tokenblend([corpus.small_files(count)], "plan"))


def driver(bench):
    capped = {"cold": [], "a new cap": ["--cap", 0.9], "nothing changed": ["--cap", 0.9]}
    whole = {"cold": [], "nothing changed": []}
    for files, chunks, runs in ((30_000, 240_000, capped), (3, 240_000, capped), (300_000, 2_400_000, whole)):
        bench.empty()
        for name, options in runs.items():
            measured = measure([sys.executable, HERE / "driver.py", files, chunks, bench.work, *options], bench.env)
            row(f"driver alone, {files:,} files, {name}", measured, measured.stdout.strip())


def _script(bench, name, *arguments):
    print(f"\n```\n{measure([sys.executable, HERE / name, *arguments], bench.env).stdout}```\n", flush=True)


def turns(bench):
    _script(bench, "chat_turns.py", bench.corpus.kind("prose"))


def choosing(bench):
    _script(bench, "choosing.py", bench.corpus.folder)


def scan(bench):
    _script(bench, "decontamination.py", *map(bench.corpus.kind, KINDS))
