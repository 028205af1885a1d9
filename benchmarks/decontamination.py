"""Measures the scan behind `decontaminate`: its speed per second of CPU, what it finds, and its false hits.

    decontamination.py [--items N] [--megabytes N] [--same-text] INPUT.jsonl...

Each input is scanned in turn, as a source. The items are passages and sentences of the other inputs, word problems from
templates, and one that begins with the paragraph that the scanned input repeats most: in code, a licence header.
Nothing is screened out, and every hit on a document in which nothing was planted counts as false.

With --same-text the passages come from the first part of the scanned input, and the rest is scanned. A paragraph that
both parts have makes no item. Text that repeats itself, as editions of a manual and dictionaries do, still holds edited
copies of items, which count as false too.
"""

import argparse
import collections
import json
import random
import re
import statistics
import string
import sys
import time

from tokenblend.selection.benchmarks.common_phrases import find_boilerplate
from tokenblend.selection.benchmarks.index import build_index, find_items
from tokenblend.selection.benchmarks.items import BenchmarkItem

NGRAM = 13
CHUNK_BYTES = 2 << 20
HELD_OUT = 0.3
SAMPLE_BYTES = 16 << 20
PLANTED = 2000
COPIES = 200
MOST_FALSE = 0.005
BASELINE_ITEMS = 10_000
SHOWN = 3
TRIALS = 3

TASK = "Complete the function below, so that it returns the longest ladder of words that differ by a single letter."
INSTRUCTIONS = [
    "Read the following passage with care, and then answer the question that comes after it.\n\n{}",
    "The following are multiple choice questions (with answers) about computing.\n{}\nA. Yes\nB. No\nC. Both\nD. None",
    "Is this statement true or false? {}",
    "{}",
]
PROBLEMS = [
    "{name} has {a} {things} and buys {b} more every day for {c} days. How many {things} does {name} have in the end?",
    "A shop sells {things} for ${c} each. {name} pays with ${a} and takes {b}. How much change is due?",
    "What is the remainder when {a} is divided by {b}?",
    "{name}有{a}本书，又买了{b}本，然后平均分给{c}个同学，每个同学能分到多少本书？",
]
NAMES = ["Ada", "Bilal", "Chen", "Dolores", "Emeka", "Freya", "Gus", "Hana"]
THINGS = ["apples", "marbles", "stamps", "pencils", "tickets", "shells"]
REWRITES = [
    lambda text: text,
    str.upper,
    lambda text: text.lower().translate(str.maketrans("", "", string.punctuation)),
    lambda text: re.sub(r"\s+", "\n  ", text),
    json.dumps,
    lambda text: "> **" + text.replace(",", " ;").replace("'", "’") + "**",
]
TO_SPACES = str.maketrans(string.punctuation, " " * len(string.punctuation))


def read_texts(path):
    with open(path, "rb") as file:
        return [json.loads(line)["text"] for line in file]


def some_of(texts, size_bytes, rng):
    return rng.sample(texts, min(len(texts), round(len(texts) * size_bytes / size_of(texts))))


def most_repeated_paragraph(texts):
    counts = collections.Counter(one for one in paragraphs_of(texts) if len(re.findall(r"[a-z]{2,}", one)) >= 20)
    return counts.most_common(1)[0][0]


def paragraphs_of(texts):
    return (" ".join(part.split()) for text in texts for part in re.split(r"\n\s*\n", text))


def make_items(paragraphs, count, rng):
    """Draw passages in instruction templates, short sentences, and word problems, as (kind, text)."""
    prose = [one for one in paragraphs if len(one) < 900 and sum(map(str.isalpha, one)) > 0.7 * len(one)]
    sentences = [one for one in prose if 6 <= len(one.split()) < NGRAM and one[-1] in ".?"]
    passages = [one for one in prose if len(one) >= 100]
    items = [("sentence", one) for one in rng.sample(sentences, min(len(sentences), count // 10))]
    for passage in rng.sample(passages, min(len(passages), count * 6 // 10)):
        items.append(("passage", rng.choice(INSTRUCTIONS).format(passage)))
    while len(items) < count:
        numbers = {"a": rng.randint(100, 9999), "b": rng.randint(2, 99), "c": rng.randint(2, 30)}
        items.append(
            ("problem", rng.choice(PROBLEMS).format(name=rng.choice(NAMES), things=rng.choice(THINGS), **numbers))
        )
    return items


def size_of(texts):
    return sum(len(text.encode()) for text in texts)


def scan(index, texts, ignored):
    """Scan chunk by chunk, as a run does. Returns each hit text's items, and the seconds of CPU."""
    step = max(1, len(texts) * CHUNK_BYTES // size_of(texts))
    hits, started = collections.defaultdict(list), time.process_time()
    for start in range(0, len(texts), step):
        for text, item in find_items(index, texts[start : start + step], ignored=ignored):
            hits[start + text].append(item)
    return hits, time.process_time() - started


def plain_ngrams(text):
    words = text.lower().translate(TO_SPACES).split()
    return (" ".join(words[start : start + NGRAM]) for start in range(len(words) - NGRAM + 1))


def plain_rate(items, texts):
    """Time the usual method, a Python set of n-grams. It gets fewer items, which only makes it faster."""
    ngrams = {ngram for item in items for ngram in plain_ngrams(item)}
    started = time.process_time()
    for text in texts:
        ngrams.isdisjoint(plain_ngrams(text))
    seconds = time.process_time() - started
    return size_of(texts) / 1e6 / seconds


def plant(item, text, rng):
    at = rng.randrange(len(text) + 1)
    return f"{text[:at]}\n{rng.choice(REWRITES)(item)}\n{text[at:]}"


def shared_words(item, text):
    """Show where an item and a text agree."""
    ngrams = set(plain_ngrams(text))
    return next((ngram for ngram in plain_ngrams(item) if ngram in ngrams), " ".join(item.split()))[:100]


def measure(kinds, items, clean, rng):
    """Print the figures for one source. Returns its false hits, the planted items that it missed, and the CPU time."""
    started, indexed = time.process_time(), [BenchmarkItem(item, NGRAM) for item in items]
    index = build_index(indexed)
    print(f"  items: {dict(collections.Counter(kinds))}, {size_of(items) / 1e6:.0f} MB")
    print(f"  index: {time.process_time() - started:.1f} s of CPU, {len(index.to_bytes()) / 1e6:.0f} MB")

    # The item with the licence is planted many times, and the sample is taken after the planting, as a run's is.
    chosen = rng.sample(sorted(set(range(len(items))) - set(index.unmatchable)), min(PLANTED, len(items) // 2))
    chosen += [kinds.index("licence")] * COPIES
    planted = [plant(items[item], rng.choice(clean), rng) for item in chosen]
    sample, started = some_of(clean + planted, SAMPLE_BYTES, rng), time.process_time()
    ignored = find_boilerplate(index, lambda: indexed, sample)
    print(f"  boilerplate: {len(ignored):,} runs of words, found in {time.process_time() - started:.1f} s of CPU")

    trials = [scan(index, clean, ignored) for _ in range(TRIALS)]
    rates = ", ".join(f"{size_of(clean) / 1e6 / seconds:.0f}" for _, seconds in trials)
    plain = plain_rate(rng.sample(items, min(len(items), BASELINE_ITEMS)), clean[: len(clean) // 10 + 1])
    print(f"  scan of {size_of(clean) / 1e6:.0f} MB: {rates} MB/s a core; a Python set of n-grams: {plain:.0f}")

    hits, _ = scan(index, planted, ignored)
    named = sum(items[item] in [items[one] for one in hits.get(number, [])] for number, item in enumerate(chosen))
    print(f"  planted and reformatted: {len(chosen):,}; found {len(hits):,}, by name {named:,}")

    best = {text: found[0] for text, found in trials[0][0].items()}
    print(
        f"  false hits: {len(best):,} of {len(clean):,} documents ({len(best) / len(clean):.2%}); "
        f"{len(scan(index, clean, None)[0]):,} if nothing were taken for the corpus's boilerplate"
    )
    for item, count in collections.Counter(best.values()).most_common(SHOWN):
        text = next(clean[number] for number in best if best[number] == item)
        print(f"{count:8} {kinds[item]:9}{shared_words(items[item], text)}")
    return len(best), len(chosen) - len(hits), statistics.median(seconds for _, seconds in trials)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("inputs", nargs="+", help="JSON Lines with a `text` field")
    parser.add_argument("--items", type=int, default=100_000)
    parser.add_argument("--megabytes", type=float, default=50, help="of each input, at most")
    parser.add_argument("--same-text", action="store_true", help="cut the items from the input that is scanned")
    options, rng = parser.parse_args(), random.Random(0)
    if len(options.inputs) < 2 and not options.same_text:
        parser.error("give two inputs or more, or --same-text")
    inputs, totals = {path: read_texts(path) for path in options.inputs}, []
    for path, texts in inputs.items():
        print(path)
        cut = int(len(texts) * HELD_OUT) if options.same_text else 0
        held_out = texts[:cut] or [text for other in inputs if other != path for text in inputs[other]]
        clean = some_of(texts[cut:], options.megabytes * 1e6, rng)
        shared = set(paragraphs_of(clean)) if options.same_text else set()
        paragraphs = [one for one in dict.fromkeys(paragraphs_of(held_out)) if one not in shared]
        drawn = make_items(paragraphs, options.items - 1, rng)
        drawn.append(("licence", f"{most_repeated_paragraph(clean)}\n\n{TASK}"))
        totals.append((len(clean), size_of(clean), *measure(*zip(*drawn, strict=True), clean, rng)))
    documents, size_bytes, false_hits, missed, seconds = map(sum, zip(*totals, strict=True))
    print(
        f"in all: {missed:,} planted items missed, {false_hits:,} of {documents:,} other documents hit "
        f"({false_hits / documents:.2%}), {size_bytes / 1e6 / seconds:.0f} MB/s a core"
    )
    return 1 if missed or (false_hits >= MOST_FALSE * documents and not options.same_text) else 0


if __name__ == "__main__":
    sys.exit(main())
