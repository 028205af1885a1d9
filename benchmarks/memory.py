"""The peak memory of the largest process on inputs of awkward shapes, and how each ends, with one worker.

It runs `tokenblend tokenize`, which starts no Prefect. `--against` adds another checkout, and `--shape` picks shapes.
"""

import contextlib
import functools
import gzip
import itertools
import json
import random
import re
import runpy
import subprocess
import time
from pathlib import Path

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import yaml
from pyarrow import feather

from bench import GPT2, HEADLINE, HERE, SMOL, TOKENBLEND, Bench

MB = 10**6
_MOST_MB, _MOST_CPU_SECONDS = 4500, 120
"""A run is stopped past these, so that an unbounded one does not take the machine with it."""


def _shapes(corpus, benchmark):
    """Give each shape's file name, the function that writes it, and the keys of its blend."""

    @functools.cache
    def prose():
        with corpus.text().open("rb") as file:
            texts = (json.loads(line)["text"] for line in itertools.islice(file, 0, None, 3))
            return "\n\n".join(texts).encode()[: 50 * MB]

    def text(size, start=0):
        return prose()[start : start + size].decode(errors="ignore")

    def word(size):
        return random.Random(0).randbytes(size).translate(bytes(b"etaoinshrdlucmfw" * 16)).decode()

    def by_length():
        return pa.table({"text": [text(size, 900 * n) for n, size in enumerate([100] * 39_800 + [MB] * 200)]})

    def repeated(rows):
        return pa.table({"text": pa.DictionaryArray.from_arrays(pa.array([0] * rows), [text(100_000)])})

    def saved(make):
        return lambda path: path.write_text(make())

    def record(make):
        return saved(lambda: json.dumps(make(), ensure_ascii=False) + "\n")

    def dictionary(rows):
        return lambda path: pq.write_table(repeated(rows), path, store_schema=False)

    def arrow(make, **options):
        return lambda path: feather.write_feather(make(), path, **options)

    def turns(count, content):
        return {"messages": [{"role": ("user", "assistant")[n % 2], "content": content} for n in range(count)]}

    def bomb(path):
        path.write_bytes(gzip.compress(b'{"text": "' + b"a" * 100 * MB, 1) * 20 + gzip.compress(b'"}\n'))

    family = runpy.run_path(str(HERE.parent / "tests/support/vocabularies.py"))["tokenizer_of"]
    document, no_spaces = record(lambda: {"text": text(50 * MB)}), record(lambda: {"text": word(50 * MB)})
    chat = {"tokenizer": SMOL, "content_field": "messages"}
    return {
        "200 MB of Parquet, sorted by length": ("a.parquet", lambda path: pq.write_table(by_length(), path), {}),
        "200 MB of Arrow, sorted by length": ("a.arrow", arrow(by_length, chunksize=1000), {}),
        "Parquet dictionary, 200 MB of text": ("a.parquet", dictionary(2000), {}),
        "Parquet dictionary, 6 GB of text": ("a.parquet", dictionary(60_000), {}),
        "Arrow dictionary, 600 MB of text": ("a.arrow", arrow(lambda: repeated(6000)), {}),
        "Arrow, one batch of 1 GB": (
            "a.arrow",
            arrow(lambda: repeated(10_000).cast(pa.schema({"text": pa.string()})), compression="uncompressed"),
            {},
        ),
        "Arrow, one compressed batch of 1 GB": (
            "a.arrow",
            arrow(lambda: repeated(10_000).cast(pa.schema({"text": pa.string()})), compression="zstd"),
            {},
        ),
        "CSV, an unclosed quote": ("a.csv", saved(lambda: 'id,text\n1,"' + text(50 * MB).replace('"', "") * 4), {}),
        "CSV, a row of 30M cells": ("a.csv", saved(lambda: "id,text\n1," + "," * 30 * MB + "\n"), {}),
        "CSV, a cell of 30 MB": ("a.csv", saved(lambda: f'id,text\n1,"{text(30 * MB).replace(chr(34), "")}"\n'), {}),
        "50 MB document, fastokens": ("a.jsonl", document, {}),
        "50 MB document, gigatoken": ("a.jsonl", document, {"tokenizer": family("mistral")}),
        "50 MB document, tokenizers": ("a.jsonl", document, {"tokenizer": GPT2, "engine": "reference"}),
        "50 MB document with an emoji, decontaminated": (
            "a.jsonl",
            record(lambda: {"text": text(50 * MB) + "\N{GRINNING FACE}"}),
            {"decontaminate": [{"path": str(benchmark)}]},
        ),
        "50 MB without spaces, fastokens": ("a.jsonl", no_spaces, {}),
        "50 MB without spaces, gigatoken": ("a.jsonl", no_spaces, {"tokenizer": family("mistral")}),
        "8 MB without spaces, fastokens": ("a.jsonl", record(lambda: {"text": word(8 * MB)}), {}),
        "50 MB text file": ("a.txt", saved(lambda: text(50 * MB)), {}),
        "JSON array, an element of 50 MB": ("a.json", record(lambda: [{"text": text(50 * MB)}]), {}),
        "JSON, 60 MB of empty objects": ("a.json", record(lambda: [{"text": "a", "b": [{}] * 15 * MB}]), {}),
        "JSON Lines, 60 MB of empty objects": ("a.jsonl", record(lambda: {"text": [{}] * 15 * MB}), {}),
        "gzip, a line of 2 GB": ("a.jsonl.gz", bomb, {}),
        "conversation of 7 MB": ("a.jsonl", record(lambda: turns(100, text(65_000))), chat),
        "conversation of 50 MB": ("a.jsonl", record(lambda: turns(MB, "Yes, it is.")), chat),
        "template that repeats 1,000 times": (
            "a.jsonl",
            saved(lambda: (json.dumps({"text": text(1000)}) + "\n") * 2000),
            {"content_template": "{{ text * 1000 }}"},
        ),
    }


def _peak_mb(process):
    """The kernel's own high-water mark, which no sampling can miss while the process lives."""
    found = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
    return int(found[1]) * 1024 / MB if found else 0


def _tokenize(bench, path, keys):
    """Give the peak in MB, the seconds of CPU, and what became of the input."""
    bench.empty()
    own = {key: keys[key] for key in keys if key.startswith("content_")}
    blend = {"tokenizer": HEADLINE, "output_dir": "out", "workers": 1} | {key: keys[key] for key in keys - own.keys()}
    (file := bench.work / "blend.yaml").write_text(yaml.safe_dump(blend | {"sources": [{"path": str(path), **own}]}))
    peak, seconds, is_stopped, log = 0, {}, False, bench.work / "log"
    with log.open("w") as out:
        command = [*TOKENBLEND, "tokenize", file, "--rank", "0", "--world-size", "1"]
        child = psutil.Popen(command, stdout=out, stderr=subprocess.STDOUT, env=bench.env)
        while child.poll() is None:
            with contextlib.suppress(psutil.Error, OSError):
                family = [child, *child.children(recursive=True)]
                # Loading a tokenizer for the first time is not a worker's doing.
                for one in (one for one in family if not re.search(r"\.(describe|pinning) ", " ".join(one.cmdline()))):
                    peak, seconds[one.pid] = max(peak, _peak_mb(one)), sum(one.cpu_times()[:2])
                is_stopped = peak > _MOST_MB or sum(seconds.values()) > _MOST_CPU_SECONDS
                for one in family if is_stopped else ():
                    one.kill()
            time.sleep(0.05)
    written = sum(one.stat().st_size for one in bench.work.glob("*store/**/chunks/**/*") if one.is_file())
    error = log.read_text().strip().rpartition(path.name)[2].lstrip(" ,:")[:90]
    outcome = f"fails: {error}" if child.returncode else f"{written / MB:,.0f} MB of chunks"
    return peak, sum(seconds.values()), "stopped" if is_stopped else outcome


def memory(bench, checkout=None, only=None):
    other = checkout and Bench(bench.corpus, bench.scratch / "other", 1, checkout)
    for case, (name, write, keys) in _shapes(bench.corpus, bench.head(bench.corpus.kind("prose"))).items():
        if only and not any(word in case for word in only):
            continue
        write(path := bench.scratch / name)
        peak, seconds, note = _tokenize(bench, path, keys)
        if other:
            note += ". The other checkout: {:,.0f} MB, {:.1f} s, {}".format(*_tokenize(other, path, keys))
        print(f"| {case} | {seconds:.1f} s of CPU | {peak:,.0f} MB | {note} |", flush=True)
        path.unlink()
