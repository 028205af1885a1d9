"""The driver's own work per chunk, with workers that result at once: driver.py FILES FOLDER

The files do not exist. Jobs and results are pickled both ways, as they are for real workers, and only the time that
is not the workers' is counted.
"""

import dataclasses
import pickle
import sys
import time
from concurrent.futures import Future
from pathlib import Path

from tokenblend.hashing import key_of
from tokenblend.selection.jobs import ChunkMemo, ChunkSummary, RequestResult
from tokenblend.selection.memo import FileMemo
from tokenblend.sources.files import InputFile, Listing
from tokenblend.sources.segments import CHUNK_BYTES, Layout
from tokenblend.spec.loading import load_spec
from tokenblend.steps.choosing import SourceRequest, choose_documents
from tokenblend.steps.context import make_context
from tokenblend.steps.recording import describe_selection
from tokenblend.steps.resolve import resolve
from tokenblend.store.chunks import Tally

CHUNKS_PER_FILE = 8


class InstantWorkers:
    count = 64
    own_seconds = 0.0

    def submit(self, guard, function, job, preload=None):
        sent = pickle.dumps(job)
        started = time.process_time()
        results = pickle.dumps([self._answer(request) for request in pickle.loads(sent).requests])
        InstantWorkers.own_seconds += time.process_time() - started
        (future := Future()).set_result(pickle.loads(results))
        return future

    def _answer(self, request):
        memo = ChunkMemo(key_of(request.number, request.strand.slot), CHUNK_BYTES, None)
        return RequestResult({0: (memo, ChunkSummary(Tally(500), 1, documents=500, tokens=500_000, is_new=True))}, 1)

    def close(self):
        pass


def main(count, folder):
    Path(folder, "a.jsonl").write_text('{"text": "a"}\n')
    blend = {
        "tokenizer": "openai-community/gpt2",
        "output_dir": f"{folder}/out",
        "sources": [{"path": f"{folder}/a.jsonl"}],
    }
    context = make_context(load_spec(blend), backend=InstantWorkers)
    files = [
        InputFile(f"{folder}/{n}.jsonl", f"{n}.jsonl", CHUNKS_PER_FILE * CHUNK_BYTES, "stamp") for n in range(count)
    ]
    resolved = dataclasses.replace(resolve(context).source("a"), listing=Listing(files))
    memo = resolved.load_memo()
    for file in files:
        memo.add(file, FileMemo(file.full_stamp, Layout("jsonl")))
    memo.save()
    started = time.process_time()
    request = SourceRequest(resolved, resolve(context).rules, None)
    describe_selection(request, *choose_documents(context, request, "index"))
    chunks = len(context.progress["a"].chunks.seen)
    print(
        f"{chunks:,} chunks, {(time.process_time() - started - InstantWorkers.own_seconds) / chunks * 1e6:.0f} µs "
        "of CPU each"
    )


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
