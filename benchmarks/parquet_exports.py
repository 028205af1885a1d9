"""Measures the Parquet exports in one process, beside the same exports with pyarrow's writer.

    parquet_exports.py CORPUS_FOLDER [--tokens 30M] [--tokenizer NAME] [--seq-length 4096]

The tokens are merged already. A time is the best of the rounds, in nanoseconds of CPU a token: seconds for 1B tokens.
"""

import argparse
import itertools
import shutil
import tempfile
import time
from pathlib import Path
from unittest import mock

import pyarrow.parquet as pq

from choosing import InThisProcess
from corpus import KINDS, Corpus
from tokenblend.export.formats import parquet_rows
from tokenblend.flows.dag import run_dag
from tokenblend.flows.launch import run_with
from tokenblend.flows.runners import InLine
from tokenblend.run.context import make_context
from tokenblend.spec.loading import load_spec


def with_pyarrow(file, row_groups, schema):
    """The fastest of its settings that keep the files small, and that every reader takes."""
    with pq.ParquetWriter(file, schema, compression="zstd", use_dictionary=False, write_statistics=False) as writer:
        for rows in row_groups:
            writer.write_batch(rows)


def cpu_seconds(work):
    started = time.process_time()
    work()
    return time.process_time() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Corpus)
    parser.add_argument("--tokens", default="30M")
    parser.add_argument("--tokenizer", action="append", help="repeatable (default: GPT-2's and SmolLM3's)")
    parser.add_argument("--seq-length", type=int, default=4096)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    sources = [{"path": str(arguments.corpus.kind(kind)), "weight": 1} for kind in KINDS]
    tokenizers = arguments.tokenizer or ["openai-community/gpt2", "HuggingFaceTB/SmolLM3-3B"]
    writers = {"pyarrow": with_pyarrow, "ours": parquet_rows.write_parquet}

    def run(work, tokenizer, outputs):
        for folder in (work / "out", work / "tokenblend-store/exports"):
            shutil.rmtree(folder, ignore_errors=True)
        blend = {"tokenizer": tokenizer, "output_dir": f"{work}/out", "target_tokens": arguments.tokens}
        context = make_context(load_spec(blend | {"sources": sources, "outputs": outputs}), backend=InThisProcess)
        result = run_with(context, lambda: run_dag(context, InLine()))
        if result.status == "failed":
            raise SystemExit(result.error or result.sources[0].error)

    def measured(work, tokenizer, name, writer):
        with mock.patch.object(parquet_rows, "write_parquet", writer):
            export = cpu_seconds(lambda: run(work, tokenizer, {name: {"seq_length": arguments.seq_length}}))
        files = list((work / "out/current" / name).glob("*.parquet"))
        groups = [(file, n) for file in map(pq.ParquetFile, files) for n in range(file.num_row_groups)]
        tokens = sum(file.metadata.row_group(n).column(0).num_values for file, n in groups)
        read = cpu_seconds(lambda: sum(len(file.read_row_group(n, use_threads=False)) for file, n in groups))
        return export * 1e9 / tokens, read * 1e9 / tokens, sum(file.stat().st_size for file in files) / tokens

    print(f"{'tokenizer':26} {'output':15} {'writer':8} {'export, ns':>10} {'read, ns':>9} {'bytes':>6}   a token")
    with tempfile.TemporaryDirectory() as scratch:
        for tokenizer in tokenizers:
            run(Path(scratch), tokenizer, ["megatron"])
            rounds = {case: [] for case in itertools.product(("hf", "packed_parquet"), writers)}
            for name, writer in list(rounds) * arguments.rounds:  # in turn, so that other load hits all alike
                rounds[name, writer].append(measured(Path(scratch), tokenizer, name, writers[writer]))
            for (name, writer), figures in rounds.items():
                export, read, size = map(min, zip(*figures, strict=True))
                print(f"{tokenizer:26} {name:15} {writer:8} {export:10.1f} {read:9.1f} {size:6.2f}", flush=True)


if __name__ == "__main__":
    main()
