"""Measures `dedup: near` against exact Jaccard similarity and beside datatrove's MinHash, and what `map` costs.

    choosing.py CORPUS_FOLDER [found] [speed] [memory] [map]

Blends run without Prefect, and times are CPU times. For `found` and `speed`, the workers' jobs run in this process.
"""

import itertools
import json
import os
import random
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from concurrent.futures import Future
from pathlib import Path

import xxhash

from corpus import KINDS, Corpus
from tokenblend.flows.dag import run_dag
from tokenblend.flows.launch import run_with
from tokenblend.flows.runners import InLine
from tokenblend.fs.folder import Folder
from tokenblend.limits import LIMITS
from tokenblend.run.context import make_context
from tokenblend.selection.origins import locate
from tokenblend.spec.loading import load_spec
from tokenblend.store.manifest import open_blend

WORD = re.compile(r"[\u3040-\u9fff]|[^\W\u3040-\u9fff]+")
WORD_AND_SIGNS = re.compile(rf"(?:{WORD.pattern})\W*")
"""datatrove ignores signs, and tokenblend does not."""
PAIRS_OF_A_KIND = 500
MEMORY_DOCUMENTS = (150_000, 650_000)


class InThisProcess:
    count = 1

    def submit(self, function, *arguments, preload=None):
        (future := Future()).set_result(function(*arguments))
        return future

    def close(self):
        pass


def write(path, texts):
    with path.open("w") as file:
        file.writelines(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts)
    return path


def run(path, scratch, backend=InThisProcess, **keys):
    """Prepare one source from an empty store. Gives the CPU time too, with that of any workers."""
    shutil.rmtree(work := scratch / "work", ignore_errors=True)
    blend = {"tokenizer": "openai-community/gpt2", "output_dir": f"{work}/out", "sources": [{"path": str(path)}]}
    context, started = make_context(load_spec(blend | keys), backend=backend), sum(os.times()[:4])
    result = run_with(context, lambda: run_dag(context, InLine()))
    if result.status == "failed":
        raise SystemExit(result.error or result.sources[0].error)
    return result, sum(os.times()[:4]) - started


def kept_by_tokenblend(path, scratch):
    manifest = open_blend(run(path, scratch, dedup="near")[0].output_dir)[1]
    [source] = manifest.sources
    origins = locate(Folder(manifest.store), source, "train", range(source.counts.documents))
    return {origin.row - 1 for origin in origins}


def kept_by_datatrove(path, scratch):
    """Run its four stages with its defaults, but split words at spaces, which is faster than its spaCy."""
    from datatrove.data import Document
    from datatrove.pipeline.dedup import minhash
    from datatrove.utils.logging import logger
    from datatrove.utils.word_tokenizers import WordTokenizer

    class Spaces(WordTokenizer):
        word_tokenize, sent_tokenize, span_tokenize = staticmethod(str.split), None, None

    def documents():
        with path.open("rb") as file:
            yield from (Document(json.loads(line)["text"], str(number)) for number, line in enumerate(file))

    logger.remove()
    shutil.rmtree(work := scratch / "datatrove", ignore_errors=True)
    signatures, pairs, removed = (str(work / name) for name in ("signatures", "pairs", "removed"))
    started, buckets = time.process_time(), minhash.MinhashConfig().num_buckets
    signing = minhash.MinhashDedupSignature(signatures, language=Spaces())
    signing._hash_func = lambda text: xxhash.xxh64_intdigest(text.encode())  # its own needs an xxhash older than 4
    signing.run(documents())
    for bucket in range(buckets):
        minhash.MinhashDedupBuckets(signatures, pairs).run(None, bucket, buckets)
    minhash.MinhashDedupCluster(pairs, removed).run()
    kept = {int(document.id) for document in minhash.MinhashDedupFilter(removed).run(documents())}
    return kept, time.process_time() - started


def shingles(text, word=WORD):
    words = ["".join(found.split()) for found in word.findall(text.lower())]
    return {hash(tuple(words[start : start + 5])) for start in range(max(1, len(words) - 4))}


def edited(text, rng):
    """Replace up to a tenth of the words, here and there or in one stretch, or add a footer."""
    words, how = list(WORD.finditer(text)), rng.choice(["scattered", "scattered", "stretch", "footer"])
    count = max(1, round(len(words) * 10 ** rng.uniform(-3, -1)))
    if how == "footer":
        return f"{text}\n" + " ".join(f"w{rng.getrandbits(20)}" for _ in range(3 * count))
    start = rng.randrange(len(words) - 3 * count)
    chosen = words[start : start + 3 * count] if how == "stretch" else rng.sample(words, count)
    for word in sorted(chosen, key=re.Match.start, reverse=True):
        text = f"{text[: word.start()]}w{rng.getrandbits(20)}{text[word.end() :]}"
    return text


def closest_kept(sets, kept):
    """Give each dropped document's exact similarity to the most similar one that was kept."""
    holders = defaultdict(list)
    for number in kept:
        for shingle in sets[number]:
            holders[shingle].append(number)
    for number in set(range(len(sets))) - kept:
        shared = Counter(itertools.chain.from_iterable(holders.get(shingle, ()) for shingle in sets[number]))
        yield max((both / (len(sets[number]) + len(sets[other]) - both) for other, both in shared.items()), default=0)


def found(corpus, scratch):
    print("| Text | Above 0.9 | Found | By datatrove | Below 0.6 | Dropped | By datatrove | Dropped, with signs |")
    for kind in KINDS:
        rng = random.Random(kind)
        pages = rng.sample(list(dict.fromkeys(corpus.texts(corpus.kind(kind)))), 2 * PAIRS_OF_A_KIND)
        pages = [page for page in pages if len(page) < 8000 and len(WORD.findall(page)) >= 50][:PAIRS_OF_A_KIND]
        texts = [text for page in pages for text in (page, edited(page, rng))]
        path, sets = write(scratch / "planted.jsonl", texts), list(map(shingles, texts))
        alike = {n: len(sets[n] & sets[n + 1]) / len(sets[n] | sets[n + 1]) for n in range(0, len(sets), 2)}
        high, low = [n for n in alike if alike[n] > 0.9], sum(similarity < 0.6 for similarity in alike.values())
        results = kept_by_tokenblend(path, scratch), kept_by_datatrove(path, scratch)[0]
        hits = [f"{sum(not {n, n + 1} <= kept for n in high) / len(high):.1%}" for kept in results]
        wrong = [sum(similarity < 0.6 for similarity in closest_kept(sets, kept)) for kept in results]
        with_signs = closest_kept([shingles(text, WORD_AND_SIGNS) for text in texts], results[0])
        wrong.append(sum(similarity < 0.6 for similarity in with_signs))
        print("|", " | ".join(map(str, [kind, len(high), *hits, low, *wrong])), "|", flush=True)


def some_of_each(corpus, scratch, megabytes):
    with (path := scratch / "some.jsonl").open("wb") as file:
        for kind in KINDS:
            with corpus.kind(kind).open("rb") as source:
                file.writelines(source.readlines(megabytes * 10**6 // len(KINDS)))
    return path


def speed(corpus, scratch):
    path = some_of_each(corpus, scratch, 24)
    plain, (result, near) = run(path, scratch)[1], run(path, scratch, dedup="near")
    kept, theirs = kept_by_datatrove(path, scratch)
    print(
        f"24 MB: a run takes {plain:.1f} s, with `dedup: near` {near:.1f} s, keeping {result.sources[0].documents:,}. "
        f"datatrove's MinHash alone takes {theirs:.1f} s ({theirs / near:.1f}x), keeping {len(kept):,}."
    )


def memory(corpus, scratch):
    """Compare the driver's peak at two sizes, which leaves out what does not grow."""
    peaks, rng = [], random.Random(0)
    for count in MEMORY_DOCUMENTS:
        path = write(scratch / "short.jsonl", (f"{rng.getrandbits(60)} {'of the ' * 16}" for _ in range(count)))
        command = [sys.executable, __file__, "--driver", path, scratch]
        peaks.append([int(word) for word in subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.split()])
    (few, low), (many, high) = peaks
    print(f"The driver: {low / 1e6:.0f} MB for {few:,} documents, {high / 1e6:.0f} MB for {many:,}", end=": ")
    print(f"{(high - low) / (many - few):.0f} bytes each.")


def driver(path, scratch):
    LIMITS.smallest_sample_chunks = 2  # or a small input would be one round, whose tables grow with it
    result = run(path, Path(scratch), backend=None, dedup="near", workers=2)[0]
    peak_kb = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]
    print(result.sources[0].documents, int(peak_kb) * 1024)


def map_cost(corpus, scratch):
    (scratch / "rules.py").write_text("def same(record):\n    return record\n")
    both = ({}, {"map": f"{scratch}/rules.py:same"})
    turns = [[run(corpus.text(), scratch, None, workers=2, **keys)[1] for keys in both] for _ in range(2)]
    plain, mapped = map(min, zip(*turns, strict=True))
    print(f"234 MB: {plain:.1f} s, and {mapped:.1f} s with a `map` that returns its record ({mapped / plain:.2f}x).")


def main(folder, *names):
    os.environ["TQDM_DISABLE"] = "1"
    parts, corpus = {"found": found, "speed": speed, "memory": memory, "map": map_cost}, Corpus(folder)
    with tempfile.TemporaryDirectory() as scratch:
        run(some_of_each(corpus, Path(scratch), 1), Path(scratch), dedup="near")  # loads the engine
        for name in names or parts:
            parts[name](corpus, Path(scratch))


if __name__ == "__main__":
    driver(*sys.argv[2:]) if sys.argv[1] == "--driver" else main(*sys.argv[1:])
