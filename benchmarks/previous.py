"""Times another checkout of tokenblend side by side with this one, with GPT-2's tokenizer.

The two take turns, so that a busy machine slows both. A run from an empty store also starts with an empty per-user
cache, which would otherwise hide a slower run behind a quicker start.
"""

import filecmp
import functools
import itertools
import statistics

from bench import Bench, bins, row, size
from measure import warm


def _from_nothing(bench, turn, path):
    bench.empty()
    bench.empty_cache()
    return bench.tokenblend([path])


def _compare(case, ours, theirs, once):
    """Print a row for `once(bench, turn)`, and return this checkout's last run."""
    runs = {ours: [], theirs: []}
    for turn in range(ours.repeats):
        for bench in (theirs, ours) if turn % 2 else (ours, theirs):
            runs[bench].append(once(bench, turn))
    now, before = (statistics.median(run.seconds for run in runs[bench]) for bench in (ours, theirs))
    last, their_last = runs[ours][-1], runs[theirs][-1]
    pairs = itertools.zip_longest(bins(last), bins(their_last))
    same = all(one and other and filecmp.cmp(one, other, False) for one, other in pairs)
    cpu, their_cpu = (statistics.median(run.all_cpu_seconds for run in runs[bench]) for bench in (ours, theirs))
    last.seconds = now
    note = f"{now / before:.2f}x the other checkout's {before:.2f} s; CPU {cpu / their_cpu:.2f}x its {their_cpu:.1f} s"
    row(case, last, f"{note}; {'same' if same else 'OTHER'} bytes")
    return last


def previous(bench, checkout):
    corpus, other = bench.corpus, Bench(bench.corpus, bench.scratch / "other", bench.repeats, checkout)
    tiny, large = bench.head(corpus.text()), corpus.ten_copies()
    _from_nothing(other, 0, tiny)  # its Prefect creates a database, as this checkout's has
    inputs = {
        "100 documents": tiny,
        size(corpus.text()): corpus.text(),
        "zstd": corpus.zstd(),
        "20,000 files": corpus.small_files(20_000),
        size(large): large,
    }
    for case, path in inputs.items():
        warm(path)
        once = functools.partial(_from_nothing, path=path)
        last = _compare(f"{case}, empty store, tokenizer not cached", bench, other, once)
    _compare("nothing changed", bench, other, lambda one, turn: one.tokenblend([large]))
    cap_tokens = last.result["tokens"] * 9 // 10
    _compare(
        "a new cap (90%), chunks cached",
        bench,
        other,
        lambda one, turn: one.tokenblend([large], target_tokens=cap_tokens + turn * 10**5),
    )

    def reweighted(one, turn):
        sources = [{"path": str(path), "weight": 1 + turn * number} for number, path in enumerate(small)]
        return one.tokenblend(sources, target_tokens=20_000)

    small = [bench.head(corpus.kind(kind)) for kind in ("prose", "code")]
    for one in (bench, other):
        reweighted(one, bench.repeats)
    _compare("a small blend with new weights", bench, other, reweighted)
    other.empty()
