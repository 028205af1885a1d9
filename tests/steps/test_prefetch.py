"""The work that is done while Prefect starts."""

import gzip
import threading

import pytest

from support import InThisProcess, digest, jsonl, texts
from support.processes import until
from tokenblend.flows.dag import run_dag
from tokenblend.flows.launch import run_with
from tokenblend.flows.runners import InLine
from tokenblend.run.context import make_context
from tokenblend.selection import chunk_maker
from tokenblend.spec.loading import load_spec
from tokenblend.steps.prefetch import Prefetch

pytestmark = pytest.mark.usefixtures("small_chunks")


@pytest.mark.parametrize("force", [False, True])
@pytest.mark.parametrize("save", [bytes, gzip.compress], ids=["plain", "one stream"])
@pytest.mark.slow
def test_it_ends_at_the_next_chunk_decides_nothing_and_no_chunk_is_made_twice(project, monkeypatch, save, force):
    data = project.write("a.jsonl", save(jsonl(texts(1000))))
    alone = project.another("alone").run(data)
    written, write_chunk, asked_to_end = [], chunk_maker.write_chunk, threading.Event()

    def counted(folder, key, chunk):
        write_chunk(folder, key, chunk)
        written.append(key)
        if len(written) == 5:
            asked_to_end.wait(60)

    monkeypatch.setattr(chunk_maker, "write_chunk", counted)
    context = make_context(load_spec(project.blend(data)), force=force, backend=lambda: InThisProcess(1))

    def run():
        prefetch = Prefetch(context, None)
        until(lambda: len(written) == 5, pause=0.01)
        threading.Timer(0.2, asked_to_end.set).start()
        resolved = prefetch.finish()
        assert len(written) == 5 and not project.out.exists()
        assert {one.name for one in project.store.iterdir()} == {"tokenizers", "memos", "leases", "chunks"}
        return run_dag(context, InLine(), resolved)

    result = run_with(context, run)
    assert digest(result) == digest(alone)
    assert len(written) == result.sources[0].chunks_tokenized == alone.sources[0].chunks_tokenized
