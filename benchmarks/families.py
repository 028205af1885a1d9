"""Times a whole run with each family of tokenizers beside GPT-2's, and each engine alone beside `tokenizers`."""

import runpy
import sys

from bench import HERE, row, size
from measure import measure


def families(bench, only=None):
    vocabularies = runpy.run_path(str(HERE.parent / "tests/support/vocabularies.py"))
    text, seconds = bench.corpus.text(), {}
    for family in dict.fromkeys(["gpt2", *(only or vocabularies["FAMILIES"])]):
        tokenizer = vocabularies["tokenizer_of"](family)
        ours = bench.cold(text, tokenizer=tokenizer)
        seconds[family] = ours.seconds
        alone = measure([sys.executable, HERE / "engine_alone.py", tokenizer, text], bench.env).stdout.strip()
        note = f"{ours.seconds / seconds['gpt2']:.2f}x GPT-2's time. Per core: {alone}"
        row(f"{family}, {size(text)}, empty store, tokenizer cached", ours, note)
