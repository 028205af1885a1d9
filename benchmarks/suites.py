"""Times tokenblend beside its baselines, and on inputs and outputs of different shapes."""

import functools
import shutil
import sys

from huggingface_hub import HfApi

from bench import GPT2, HEADLINE, HERE, SMOL, bins, row, size
from corpus import KINDS
from measure import measure
from tokenblend.limits import LIMITS

_AS_MEGATRON = {"tokenizer": HEADLINE, "compat": "megatron"}


def peers(bench, checkout):
    """Start-up is what a contender takes for 100 documents."""
    peer = ("megatron", checkout.absolute()) if checkout else ("peer",)
    peer_name = "Megatron's script" if checkout else "peer's method"
    for tokenizer in (GPT2, HEADLINE):
        bench.cache_tokenizer(tokenizer)  # so that no contender pays for the download
        start = _race(bench, bench.head(bench.corpus.text()), tokenizer, *peer)
        for text in (bench.corpus.text(), bench.corpus.ten_copies()):
            whole = _race(bench, text, tokenizer, *peer)
            net = {name: whole[name].seconds - start[name].seconds for name in whole}
            notes = {name: f"{net[name]:.1f} s without start-up" for name in whole}
            ours = whole["ours"]
            notes["ours"] += (
                f"; {whole['peer'].seconds / ours.seconds:.2f}x the peer's speed ({net['peer'] / net['ours']:.2f}x); "
                f"{ours.seconds / whole['bare'].seconds:.2f}x the bare loop's time ({net['ours'] / net['bare']:.2f}x); "
                f"{bench.same_bytes(ours)}"
            )
            for name, label in {"bare": "bare loop", "peer": peer_name, "ours": "**tokenblend**"}.items():
                cpu = ", ".join(f"{kind} {seconds:.1f} s" for kind, seconds in whole[name].cpu_seconds.most_common())
                cpu = cpu if name == "ours" else f"{whole[name].all_cpu_seconds:.1f} s"
                row(f"{tokenizer}, {size(text)}: {label}", whole[name], f"{notes[name]}. CPU: {cpu}")


def _race(bench, text, tokenizer, peer, *checkout):
    return bench.in_turns(
        {
            "bare": lambda: bench.baseline("bare", text, tokenizer),
            "peer": lambda: bench.baseline(peer, text, tokenizer, *checkout),
            "ours": lambda: bench.empty() or bench.tokenblend([text], tokenizer=tokenizer, compat="megatron"),
        }
    )


def small(bench):
    text = bench.corpus.text()
    bench.cache_tokenizer(HEADLINE)
    row(f"SmolLM3, {size(text)}: `transformers` pool", pool := bench.baseline("pool", text, HEADLINE))
    for case, run in (("tokenizer cached", bench.cold), ("tokenizer not cached", bench.first_use)):
        ours = run(text, **_AS_MEGATRON)
        note = f"{pool.seconds / ours.seconds:.1f}x the pool's speed; {bench.same_bytes(ours)}"
        row(f"**tokenblend**, empty store, {case}", ours, note)


def large(bench):
    text = bench.corpus.ten_copies()
    row(f"SmolLM3, {size(text)}: empty store", ours := bench.cold(text, **_AS_MEGATRON))
    row("nothing changed", bench.median(lambda: bench.tokenblend([text], **_AS_MEGATRON)))
    pinned = _AS_MEGATRON | {"tokenizer": f"{HEADLINE}@{HfApi().model_info(HEADLINE).sha}"}
    bench.tokenblend([text], **pinned)
    row("nothing changed, the tokenizer named by its commit", bench.median(lambda: bench.tokenblend([text], **pinned)))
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
        row("all of it, beside `serve`", bench.cold(text, **_AS_MEGATRON))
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
    formats = {"llmc": {}, "llmq": {}, "packed_parquet": {"seq_length": 32768}, "hf": {"seq_length": 4096}}
    for name, options in formats.items():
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


def parquet(bench):
    _script(bench, "parquet_exports.py", bench.corpus.folder)


def choosing(bench):
    _script(bench, "choosing.py", bench.corpus.folder)


def scan(bench):
    _script(bench, "decontamination.py", *map(bench.corpus.kind, KINDS))
