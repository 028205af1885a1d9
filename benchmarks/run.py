"""Times tokenblend beside its baselines, whole process, two workers. Prints Markdown; see docs/performance.md."""

import argparse
import tempfile
from pathlib import Path

import samples
import suites
from bench import HERE, Bench, row
from corpus import Corpus
from families import families
from handing_over import handing_over
from latency import latency
from loop import loop
from memory import memory
from previous import previous
from records import records
from scoring import scoring
from student import student
from sweeps import sweep
from teacher_pass import teacher_pass


def main():
    usual = (suites.small, suites.large, suites.shapes, suites.chat, suites.shards, suites.exports, suites.plan)
    by_name = {suite.__name__: suite for suite in (*usual, suites.driver, samples.samples, samples.filters)}
    by_name["peers"] = lambda bench: suites.peers(bench, arguments.megatron)
    by_name["parquet"] = suites.parquet
    by_name["families"] = lambda bench: families(bench, arguments.family)
    by_name |= {"turns": suites.turns, "scan": suites.scan, "sweep": sweep, "loop": loop}
    by_name["handing_over"] = handing_over
    by_name["student"] = student
    by_name["teacher_pass"] = teacher_pass
    by_name["records"] = lambda bench: records(bench, arguments.megabytes)
    by_name["latency"] = latency
    by_name["scoring"] = scoring
    by_name["choosing"] = suites.choosing
    by_name["memory"] = lambda bench: memory(bench, arguments.against, arguments.shape)
    by_name["previous"] = lambda bench: previous(bench, arguments.against)

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of: {', '.join(by_name)} (default: all)")
    parser.add_argument("--corpus", default=HERE / "corpus", help="where the inputs are kept (9 GB)")
    parser.add_argument("--repeats", type=int, default=3, help="runs to take the median of")
    parser.add_argument("--family", action="append", help="for `families`: only this one, beside GPT-2; repeatable")
    parser.add_argument("--shape", action="append", help="for `memory`: only the cases with this word; repeatable")
    parser.add_argument("--against", type=Path, metavar="CHECKOUT", help="for `previous`, `memory`: another checkout")
    parser.add_argument(
        "--megatron",
        type=Path,
        metavar="CHECKOUT",
        help="for `peers`: time Megatron-LM's own script, which needs triton and einops, in place of its method",
    )
    parser.add_argument("--megabytes", type=int, default=1000, help="for `records`: how much text")
    arguments = parser.parse_args()
    names = arguments.suites or [name for name in by_name if name != "previous" or arguments.against]
    if unknown := set(names) - set(by_name):
        parser.error(f"there is no suite {', '.join(sorted(unknown))}")
    # Or the installed tokenblend would silently be timed against itself.
    if "previous" in names and not (arguments.against and (arguments.against / "src/tokenblend").is_dir()):
        parser.error("`previous` needs --against, with a folder that holds src/tokenblend")

    corpus = Corpus(arguments.corpus)
    with tempfile.TemporaryDirectory(dir=corpus.folder) as scratch:
        bench = Bench(corpus, scratch, arguments.repeats)
        bench.empty()
        first = bench.tokenblend([bench.head(corpus.text())])
        print("Unless a row says otherwise, the tokenizer is in the per-user cache.\n")
        print("| Case | Time | Memory: largest process / all | |\n|---|--:|--:|---|")
        row("first use on a machine, 100 documents", first, "Prefect creates its database; tokenizer not cached")
        for name in names:
            by_name[name](bench)


if __name__ == "__main__":
    main()
