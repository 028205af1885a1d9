"""Times `copy` beside cp, and `tokenblend.load` beside bare slices of a memory map."""

import shutil
import sys

from bench import TOKENBLEND, bins, row
from corpus import KINDS
from measure import measure, warm

_SAMPLES, _LENGTH = 100_000, 4096
_LOAD = f"""
import sys, tokenblend
dataset = tokenblend.load(sys.argv[1], seq_length={_LENGTH})
for index in range({_SAMPLES}):
    dataset[index]
"""
_SLICES = f"""
import random, sys, numpy as np
tokens = np.asarray(np.memmap(sys.argv[1], "<u2", "r"))
for _ in range({_SAMPLES}):
    start = random.randrange(len(tokens) - {_LENGTH})
    tokens[start : start + {_LENGTH}].astype(np.int64).copy()
"""


def handing_over(bench):
    sources = [{"path": str(bench.corpus.kind(kind)), "weight": weight} for weight, kind in enumerate(KINDS, 1)]
    bench.empty()
    made = bench.tokenblend(sources, target_tokens="1B", outputs=["megatron", "llmc"])
    out, copy = bench.work / "out", bench.work / "copy"
    files = [*bins(made), *out.glob("current/llmc/*")]

    def run(*command):
        warm(*files)
        return measure(command, bench.env)

    def fresh_copy():
        shutil.rmtree(copy, ignore_errors=True)
        return run(*TOKENBLEND, "copy", out, copy)

    row("1B tokens as llmc, and their pairs: cp and sync", bench.median(lambda: bench.copy(files)))
    row("the same: `copy`", bench.median(fresh_copy), "checks both ends")
    row("the same: `copy` once more", bench.median(lambda: run(*TOKENBLEND, "copy", out, copy)), "checks the copy")
    case = f"{_SAMPLES:,} samples of {_LENGTH:,} tokens"
    row(f"{case}: bare slices", bench.median(lambda: run(sys.executable, "-c", _SLICES, bins(made)[0])))
    row(f"{case}: `tokenblend.load`", bench.median(lambda: run(sys.executable, "-c", _LOAD, copy)), "one process")
