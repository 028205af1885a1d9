"""Measures the teacher's cache. Prints Markdown; see docs/performance.md.

teacher_cache.py sweep [--corpus DIR]    what 16 variants compute with GPT-2, and what the store holds of that
teacher_cache.py driver CONTEXTS         the driver's memory and CPU, with workers that answer at once
"""

import argparse
import resource
import tempfile
import time
from concurrent.futures import Future
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from bench import GPT2, HERE, Bench
from corpus import KINDS, Corpus
from tokenblend.annotation.contexts import Contexts
from tokenblend.annotation.jobs import Computed, TeacherJob
from tokenblend.annotation.teacher import CachedTeacher, Share
from tokenblend.arrays import Fragments
from tokenblend.export.batches import MergedPart
from tokenblend.hashing import mix
from tokenblend.run.context import make_context
from tokenblend.spec.loading import load_spec
from tokenblend.store.manifest import open_blend
from tokenblend.store.predictions import INDEX_ROW, file_with
from tokenblend.store.prefixes import Prefix

_VARIANTS, _BUDGET_TOKENS, _TOP_K = 16, 3000, 32
_CONTEXT_TOKENS, _FILE_CONTEXTS = 500, 1600


def sweep(scratch, arguments):
    bench = Bench(Corpus(arguments.corpus), scratch, 1)
    bench.empty()
    sources = [{"name": kind, "path": str(bench.head(bench.corpus.kind(kind), 300)), "weight": 1} for kind in KINDS]
    keys = {"teacher": {"model": GPT2, "top_k": _TOP_K}, "trainer": {"seq_length": 1024}, "workers": 1}
    keys |= {"target_tokens": _BUDGET_TOKENS, "max_document_tokens": 512}
    result = bench.tokenblend(sources, "sweep", "--variants", _VARIANTS, **keys).result
    computed = sum(source["teacher_tokens_computed"] for source in result["sources"])
    manifests = [open_blend(variant["output_dir"])[1] for variant in result["variants"]]
    prefixes = {prefix for manifest in manifests for _, prefix in manifest.weighted_prefixes("train")}
    distinct = sum(map(len, {tuple(ids) for prefix in prefixes for ids in Prefix(prefix).documents()}))
    files = [file for kind in ("predictions", "annotations") for file in Path(result["store"], kind).glob("*/*")]
    entry_bytes = sum(file.stat().st_size for file in files) / computed / _TOP_K
    print(
        "| Variants draw | Distinct | Computed | Of the distinct | Bytes for each kept entry |\n|--:|--:|--:|--:|--:|"
    )
    drawn = f"{_VARIANTS} x {_BUDGET_TOKENS:,}"
    print(f"| {drawn} | {distinct:,} | {computed:,} | {computed / distinct:.2f}x | {entry_bytes:.2f} |")


def _hashes(fragments):
    return mix(np.repeat(fragments.documents.astype(np.uint64) + np.uint64(1), 2)).view("S16")


class _AtOnce:
    """Workers that read no tokens, and publish files that are only an index."""

    count = 8

    def submit(self, function, job, preload=None):
        future = Future()
        future.set_result(self._compute(job) if isinstance(job, TeacherJob) else _hashes(job))
        return future

    def _compute(self, job):
        index, files = np.zeros(len(job.fragments.lengths), INDEX_ROW), []
        index["hash"], index["tokens"] = _hashes(job.fragments), job.fragments.lengths
        for start in range(0, len(index), _FILE_CONTEXTS):
            files.append(file_with(own := index[start : start + _FILE_CONTEXTS]))
            job.cache.write(files[-1].name, own.tobytes(), durable=False)
        return Computed(files, 1e-3)

    def close(self):
        pass


def driver(scratch, arguments):
    count = arguments.contexts

    def blocks():
        for first in range(0, count, 1 << 14):
            numbers = np.arange(first, min(first + (1 << 14), count))
            yield Fragments(numbers, np.zeros_like(numbers), np.full_like(numbers, _CONTEXT_TOKENS))

    blend = {"tokenizer": GPT2, "output_dir": f"{scratch}/out", "sources": [{"path": f"{scratch}/unread.jsonl"}]}
    contexts = Contexts("", [MergedPart("", "<u2", [], count)], blocks)
    print("| Contexts | Cache | The driver's CPU for each | Its memory |\n|--:|---|--:|--:|")
    for case in ("Empty", "Full"):
        context, started = make_context(load_spec(blend), backend=_AtOnce), time.process_time()
        teacher = CachedTeacher(context, SimpleNamespace(key=""), _TOP_K)
        hashed = teacher.hashed(contexts)
        computed = sum(teacher.compute(contexts, teacher.missing(hashed, Share())))
        assert teacher.write_table(contexts, hashed).contexts == count and bool(computed) == (case == "Empty")
        microseconds = (time.process_time() - started) / count * 1e6
        peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
        print(f"| {count:,} | {case} | {microseconds:.1f} µs | {peak_mb:.0f} MB |")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    suites = parser.add_subparsers(dest="suite", required=True)
    suites.add_parser("sweep").add_argument("--corpus", default=HERE / "corpus")
    suites.add_parser("driver").add_argument("contexts", type=int)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        {"sweep": sweep, "driver": driver}[arguments.suite](scratch, arguments)


if __name__ == "__main__":
    main()
