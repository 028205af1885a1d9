"""Prints the speed of a tokenizer's engine and of `tokenizers` per second of CPU: engine_alone.py TOKENIZER INPUT

The engine reads the whole input, as the workers do, and `tokenizers` an even sample. Each sees a text only once,
since they remember words.
"""

import itertools
import json
import os
import sys
import tempfile
import time

import numpy as np

from tokenblend.documents.tokenizer.engines import TokenizerFiles, load_engine, reference
from tokenblend.documents.tokenizer.pinning import pin_tokenizer
from tokenblend.fs.folder import Folder
from tokenblend.store.layout import Store

REFERENCE_BYTES = 5_000_000
BATCH_TEXTS = 400


def _sample(path, about_bytes):
    with open(path, "rb") as file:
        lines = itertools.islice(file, 0, None, max(1, round(os.path.getsize(path) / about_bytes)))
        return [json.loads(line)["text"] for line in lines]


def _megabytes_per_second(engine, texts):
    engine.encode(["a"], False)  # some build their tables on first use
    started = time.process_time()
    for start in range(0, len(texts), BATCH_TEXTS):
        engine.encode(texts[start : start + BATCH_TEXTS], False)
    seconds = time.process_time() - started
    return sum(len(text.encode()) for text in texts) / 1e6 / seconds


def main(tokenizer, path):
    os.environ |= {"RAYON_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
    with tempfile.TemporaryDirectory() as scratch:
        pinned = pin_tokenizer(tokenizer, Store(Folder(scratch)), False)
        name, files = pinned.tokenizer.engine, TokenizerFiles.at(pinned.folder)
        engine, texts = load_engine(name, files), _sample(path, REFERENCE_BYTES)
        fast = _megabytes_per_second(engine, _sample(path, os.path.getsize(path)))
        slow = _megabytes_per_second(reference(files), texts)
        same = all(map(np.array_equal, engine.encode(texts, False), reference(files).encode(texts, False)))
    print(f"{name} {fast:.0f} MB/s, tokenizers {slow:.1f} MB/s ({fast / slow:.0f}x); {'same' if same else 'OTHER'} ids")


if __name__ == "__main__":
    main(*sys.argv[1:])
