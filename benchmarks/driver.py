"""The driver's own work per chunk, from resolve to assemble, with workers that answer at once.

The input files do not exist, and the .bin files are holes. Jobs and results are pickled both ways, as they are for real
workers, and only the time that is not the workers' is counted. Run it again on the same folder for a warm store.
"""

import argparse
import os
import pickle
import resource
import time
from concurrent.futures import Future
from pathlib import Path
from unittest import mock

import numpy as np

from tokenblend.export.merge import Piece
from tokenblend.flows.dag import run_dag
from tokenblend.flows.runners import InLine
from tokenblend.hashing import key_of, scramble
from tokenblend.limits import LIMITS
from tokenblend.run.context import make_context
from tokenblend.selection.jobs import ChunkMemo, ChunkSummary, RequestResult
from tokenblend.sources.files import InputFile, Listing
from tokenblend.sources.segments import Layout
from tokenblend.spec.loading import load_spec
from tokenblend.steps.resolve import Resolve
from tokenblend.store.chunks import ChunkIndex, Tally

CHUNK_TOKENS = 500_000
DOCUMENTS = 4
"""In a chunk. Real chunks have hundreds, but their origins and .idx files would fill the disk."""
LENGTHS = np.full(DOCUMENTS, CHUNK_TOKENS // DOCUMENTS, "<u4")
LINES = np.arange(DOCUMENTS, dtype="<u4").tobytes()


def read_index(folder, key):
    ids = scramble(int(key[:16], 16), DOCUMENTS).tobytes()
    return ChunkIndex("<u2", "", False, Tally(DOCUMENTS), LENGTHS.tobytes(), ids, 1, LINES, ids)


def run_job(job):
    def answer(request):
        memo = request.memos.get(0) or ChunkMemo(
            key_of(request.number, request.read_range.start), LIMITS.chunk_bytes, None
        )
        content = int(memo.key[:16], 16)
        summary = ChunkSummary(Tally(DOCUMENTS), content, False, DOCUMENTS, CHUNK_TOKENS, is_new=not request.memos)
        return RequestResult({0: (memo, summary)}, 1)

    return list(map(answer, job.requests))


def write_piece(job):
    tokens, target = sum(row.tokens for row in job.rows), job.targets[".bin"]
    os.truncate(target.file.temporary, target.size_bytes)
    lengths = np.full(sum(row.documents for row in job.rows), LENGTHS[0], np.int32)
    return Piece(lengths, tokens, {".bin": (2 * tokens, key_of(job.rows[0].key))}, {".bin": []})


class InstantWorkers:
    count = 64
    own_seconds = 0.0

    def submit(self, guarded, job, preload=None):
        function = guarded.args[0]
        sent = pickle.dumps(job)
        started = time.process_time()
        stand_in = {"run_job": run_job, "write_piece": write_piece}.get(function.__name__, function)
        results = pickle.dumps(stand_in(pickle.loads(sent)))
        InstantWorkers.own_seconds += time.process_time() - started
        (future := Future()).set_result(pickle.loads(results))
        return future

    def close(self):
        pass


def main(options):
    def list_source(*_):
        names = (f"shard-{number:07d}.jsonl" for number in range(options.files))
        size = options.chunks // options.files * LIMITS.chunk_bytes
        return Listing([InputFile(f"{folder}/in/{name}", name, size, f"{size}:{0:040d}") for name in names]), None

    folder = Path(options.folder).absolute()
    blend = {
        "tokenizer": "openai-community/gpt2",
        "output_dir": f"{folder}/out",
        "sources": [{"name": "a", "path": f"{folder}/in/*.jsonl"}],
    }
    if options.cap:
        blend["target_tokens"] = round(options.cap * options.chunks * CHUNK_TOKENS)
    context = make_context(load_spec(blend), backend=InstantWorkers)
    with (
        mock.patch("tokenblend.selection.source.list_source", list_source),
        mock.patch("tokenblend.selection.catalog.Catalog._probe", lambda *_: Layout("jsonl")),
        mock.patch("tokenblend.selection.take.read_index", read_index),
        mock.patch("tokenblend.selection.origins.read_index", read_index),
        mock.patch("tokenblend.report.page.render_report", lambda *_: ""),
        mock.patch.dict(os.environ, TOKENBLEND_IGNORE_FREE_SPACE="1"),
        context.opened(),
    ):
        resolved = Resolve(context).run()  # pinning the tokenizer is no work per chunk
        started = time.process_time()
        outcome = run_dag(context, InLine(), resolved)
        seconds = time.process_time() - started - InstantWorkers.own_seconds
    for error in filter(None, [outcome.error, *outcome.failures.values()]):
        raise error
    record = outcome.merged["a"].tokenized.record
    peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000
    print(
        f"{record.chunk_count:,} chunks, {seconds / record.chunk_count * 1e6:.0f} µs of CPU each, {peak_mb:.0f} MB, "
        f"selection {record.name[-8:]}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=int)
    parser.add_argument("chunks", type=int)
    parser.add_argument("folder")
    parser.add_argument("--cap", type=float, help="the part of the tokens to take; all by default")
    main(parser.parse_args())
