"""Counts the documents that a budget of 1% scores, and times that beside a run with no score."""

from bench import row

_RULES = """
import zlib

def density(record):
    text = record["text"].encode()
    return len(zlib.compress(text)) / len(text)
"""


def scoring(bench):
    path = bench.corpus.text()
    (rules := bench.scratch / "rules.py").write_text(_RULES)
    bench.empty()
    budget = bench.tokenblend([path], "plan").result["tokens"] // 100
    keys = {"target_tokens": budget, "scores": {"density": {"function": f"{rules}:density"}}}

    def report(case, measured):
        [source] = measured.result["sources"]
        kept, scored = source["documents"], source["documents_scored"]
        row(case, measured, f"{kept:,} documents kept, {scored:,} scored; {measured.all_cpu_seconds:.1f} s of CPU")

    report(f"1% of the text, {budget:,} tokens", bench.cold(path, target_tokens=budget))
    report("with `keep_best` at 0.5", bench.cold(path, keep_best={"by": "scores.density", "share": 0.5}, **keys))
    report("then at 0.6", bench.tokenblend([path], keep_best={"by": "scores.density", "share": 0.6}, **keys))
