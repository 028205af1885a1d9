"""Measures the scan behind `decontaminate`: its speed per second of CPU, what it finds, and its false hits.

    decontamination.py [--items N] [--megabytes N] INPUT.jsonl...

The first part of each input is held out, and gives passages and sentences for the items; the other items are word
problems from templates. The rest of each input is the clean text. A paragraph that both parts have makes no item.
They still share runs of words (licences, edited copies), and a hit on one counts as false, as nobody planted it.
"""

import argparse
import collections
import json
import random
import re
import string
import sys
import time

from tokenblend.selection.contamination import BenchmarkItem, build_index, find_items

NGRAM = 13
CHUNK_BYTES = 2 << 20
HELD_OUT = 0.3
PLANTED = 2000
BASELINE_ITEMS = 10_000
SHOWN = 8
TRIALS = 3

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
    lambda text: "> **" + text.replace(",", " ;").replace("'", "’") + "**",
]
TO_SPACES = str.maketrans(string.punctuation, " " * len(string.punctuation))


def read_corpus(paths, clean_bytes, rng):
    """Return held-out paragraphs and clean documents. One cut in each input keeps a file's pieces on one side."""
    held_out, clean = [], []
    for path in paths:
        with open(path, "rb") as file:
            texts = [json.loads(line)["text"] for line in file]
        cut = int(len(texts) * HELD_OUT)
        held_out += texts[:cut]
        clean += texts[cut:]
    clean = rng.sample(clean, min(len(clean), round(len(clean) * clean_bytes / size_of(clean))))
    shared = set(paragraphs_of(clean))
    return [one for one in dict.fromkeys(paragraphs_of(held_out)) if one not in shared], clean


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


def scan(index, texts):
    """Scan chunk by chunk, as a run does. Returns each hit text's items, and MB per second of CPU."""
    step = max(1, len(texts) * CHUNK_BYTES // size_of(texts))
    hits, started = collections.defaultdict(list), time.process_time()
    for start in range(0, len(texts), step):
        for text, item in find_items(index, texts[start : start + step]):
            hits[start + text].append(item)
    seconds = time.process_time() - started
    return hits, size_of(texts) / 1e6 / seconds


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


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("inputs", nargs="+", help="JSON Lines with a `text` field")
    parser.add_argument("--items", type=int, default=100_000)
    parser.add_argument("--megabytes", type=float, default=50, help="of clean text")
    options, rng = parser.parse_args(), random.Random(0)
    paragraphs, clean = read_corpus(options.inputs, options.megabytes * 1e6, rng)
    kinds, items = zip(*make_items(paragraphs, options.items, rng), strict=True)

    started = time.process_time()
    index = build_index([BenchmarkItem(item, NGRAM) for item in items])
    print(f"items: {dict(collections.Counter(kinds))}, {size_of(items) / 1e6:.0f} MB")
    print(
        f"index: {time.process_time() - started:.1f} s of CPU, {len(index.to_bytes()) / 1e6:.0f} MB, "
        f"{index.boilerplate_ngrams:,} boilerplate n-grams, {len(index.unmatchable):,} unmatchable items"
    )

    print(f"scan of {size_of(clean) / 1e6:.0f} MB, in MB/s a core:")
    some_items = rng.sample(items, min(len(items), BASELINE_ITEMS))
    for _ in range(TRIALS):
        false_hits, rate = scan(index, clean)
        print(f"{rate:6.1f}; a Python set of n-grams: {plain_rate(some_items, clean[: len(clean) // 10 + 1]):.1f}")

    chosen = rng.sample(sorted(set(range(len(items))) - set(index.unmatchable)), min(PLANTED, len(items) // 2))
    hosts = [text for number, text in enumerate(clean) if number not in false_hits]
    hits, rate = scan(index, [plant(items[item], rng.choice(hosts), rng) for item in chosen])
    named = sum(items[item] in [items[one] for one in hits.get(number, [])] for number, item in enumerate(chosen))
    print(f"planted and reformatted: {len(chosen):,}; found {len(hits):,}, by name {named:,}; {rate:.0f} MB/s a core")

    best = {text: found[0] for text, found in false_hits.items()}
    by_kind = dict(collections.Counter(kinds[item] for item in best.values()))
    print(f"false hits: {len(best):,} of {len(clean):,} clean documents ({len(best) / len(clean):.2%}), {by_kind}")
    verbatim = sum(
        not set(plain_ngrams(items[item])).isdisjoint(plain_ngrams(clean[text])) for text, item in best.items()
    )
    print(f"{verbatim:,} of them share {NGRAM} words with their item by the plain method too. The most frequent:")
    for item, count in collections.Counter(best.values()).most_common(SHOWN):
        text = next(clean[number] for number in best if best[number] == item)
        print(f"{count:6} {kinds[item]:9}{shared_words(items[item], text)}")
    return 0 if len(hits) == len(chosen) else 1


if __name__ == "__main__":
    sys.exit(main())
