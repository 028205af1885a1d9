"""The annotate step as a task of Prefect, on Dask's workers."""

import contextlib
import json

from support import models as tiny
from support import read_prefix, texts
from support.cluster import Dask
from support.service import history
from tokenblend.fs.folder import Folder
from tokenblend.limits import LIMITS
from tokenblend.store.annotations import PredictionReader

models, vllm = tiny.models, tiny.vllm


def test_dask_computes_what_is_new_and_prefect_tries_again(project, vllm, prefect_server, monkeypatch):
    keys = {"teacher": vllm.teacher(top_k=4), "trainer": {"seq_length": 64}}
    old, new = project.write("old.jsonl", texts(3, "old", 6)), project.write("new.jsonl", texts(1, "new", 6))
    project.run(old, **keys)
    vllm.contexts.clear()
    refusals, complete = [], vllm._complete

    def refuse_every_try_of_one_request(body):
        if isinstance(body["prompt"][0], int) and len(refusals) <= len(LIMITS.request_retry_seconds):
            refusals.append(body)
            raise tiny.Refused(503, "Busy.")
        return complete(body)

    monkeypatch.setattr(vllm, "_complete", refuse_every_try_of_one_request)
    blend = project.blend(old, new, file="taught.yaml", **keys)
    with contextlib.ExitStack() as stack:
        dask = Dask(stack)
        dask.scheduler()
        dask.worker()
        flags = "--scheduler", dask.address, "--json", "--verbose"
        done = project.cli("run", blend, *flags, env={"PREFECT_API_URL": prefect_server})
    assert done.returncode == 0, done.stderr
    assert "Trying `annotate new` again" in done.stderr and "new: annotating, 0 of" in done.stderr
    cached, made = json.loads(done.stdout)["sources"]
    assert (cached["teacher_tokens_computed"], cached["teacher_tokens_reused"]) == (0, cached["tokens"])
    assert (made["teacher_tokens_computed"], made["teacher_tokens_reused"]) == (made["tokens"], 0)
    [ids] = read_prefix(made["train"][0])
    assert vllm.contexts == [ids]
    reader = PredictionReader(
        Folder(str(project.store)), project.manifest()["sources"][1]["predictions"]["train"]["entry"]
    )
    tiny.assert_direct(vllm.folder, ids, *reader.read([0], [0], [len(ids)]))
    [(_, tasks)] = history(prefect_server, "taught")
    assert (tasks["annotate old"], tasks["annotate new"]) == ("Cached", "Completed")
