"""A teacher in whole runs: real workers, Dask, stopping, and --locked."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import tokenblend
from support import locked_steps, texts
from support import models as tiny
from support.models import assert_direct, tiny_network
from support.processes import alive, until, workers_among
from tokenblend.errors import BlendFileError
from tokenblend.flows.dag import run_dag
from tokenblend.flows.launch import run_with
from tokenblend.flows.runners import InLine
from tokenblend.fs.folder import Folder
from tokenblend.limits import LIMITS
from tokenblend.models import forward
from tokenblend.models.pinning import pin_model
from tokenblend.run.context import make_context
from tokenblend.spec.loading import load_spec
from tokenblend.spec.models import ModelOptions
from tokenblend.store.layout import Store

models, vllm = tiny.models, tiny.vllm
TRAINER = {"seq_length": 32}


def sources_of(project):
    return [project.write(f"{tag}.jsonl", texts(3, tag, words=6)) for tag in "ab"]


def computed(result):
    assert result.status == "complete", [result.error, *(source.error for source in result.sources)]
    return sum(source.teacher_tokens_computed for source in result.sources)


def check_first_document(project, folder):
    sample = tokenblend.load(project.out, seq_length=32)[0]
    is_padding = sample["teacher_logprobs"][:, 0] <= -1000
    length = int(((sample["document_ids"] == sample["document_ids"][0]) & ~is_padding).sum())
    assert length > 2
    assert_direct(folder, *(sample[key][:length] for key in ("input_ids", "teacher_ids", "teacher_logprobs")))


@pytest.mark.slow
def test_one_worker_loads_the_teacher_for_all_sources_and_ends_with_the_run(project, models):
    blend = project.blend(*sources_of(project), teacher={"model": models.folder()}, trainer=TRAINER, workers=1)
    context, workers = make_context(load_spec(blend)), []

    def run():
        outcome = run_dag(context, InLine())
        workers.extend(workers_among(psutil.Process().children(recursive=True)))
        assert sum(any("libtorch" in map.path for map in worker.memory_maps()) for worker in workers) == 1
        return outcome

    assert computed(run_with(context, run))
    assert len(workers) == 2 and not alive(workers)
    check_first_document(project, models.folder())


def test_stopping_a_run_ends_the_teachers_worker(project, models, tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text(f"open({str(tmp_path / 'began')!r}, 'w'); import time; time.sleep(600)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    teacher = {"model": models.folder(), "device": "cpu"}
    blend = project.blend(*sources_of(project), teacher=teacher, trainer=TRAINER, workers=1)
    context = make_context(load_spec(blend))
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(run_with, context, lambda: run_dag(context, InLine()))
        until(lambda: (tmp_path / "began").exists() or running.done(), pause=0.05)
        workers = workers_among(psutil.Process().children(recursive=True))
        context.stop()
        assert running.result(30).status == "failed"
    assert len(workers) == 2 and not alive(workers) and not (project.out / "current").exists()


def test_threads_share_a_loaded_model_as_those_of_a_dask_worker_do(models, project):
    model = pin_model(models.folder(), ModelOptions(), Store(Folder(str(project.store))))
    contexts = tiny.random_contexts(range(20, 36))
    with ThreadPoolExecutor(4) as pool:
        assert len(set(map(id, pool.map(forward.load, [model] * 4)))) == 1
        answers = pool.map(lambda context: tiny.predictions_of(model, [context])[0], contexts)
    for context, rows in zip(contexts, answers, strict=True):
        assert_direct(models.folder(), context, *rows, tolerance=1e-3)


@pytest.mark.slow
def test_locked_needs_the_weights_only_to_compute_and_then_the_same(project, models, tmp_path):
    folder = shutil.copytree(models.folder(), tmp_path / "teacher")
    project.run(*sources_of(project), teacher={"model": str(folder)}, trainer=TRAINER)
    folder.rename(tmp_path / "moved")
    assert computed(locked_steps(project.out)) == 0

    def elsewhere(name, model):
        """On another `device`, so that this process has yet to load it."""
        today = project.blend(*sources_of(project), teacher={"model": str(model), "device": "cpu"}, trainer=TRAINER)
        return locked_steps(project.out, today, output_dir=str(tmp_path / name), store=str(tmp_path / f"{name}-store"))

    tiny_network(seed=1).save_pretrained(folder)
    assert "has other weights" in elsewhere("other", folder).sources[0].error
    assert computed(elsewhere("again", tmp_path / "moved"))


def test_a_server_is_needed_only_to_compute_and_must_have_a_versions_weights(project, vllm, tmp_path, monkeypatch):
    monkeypatch.setattr(LIMITS, "request_retry_seconds", (0,))
    monkeypatch.setenv("VLLM_API_KEY", "made-up-key")
    keys, vllm.api_key = {"teacher": vllm.teacher(top_k=4), "trainer": TRAINER}, "made-up-key"
    first = computed(project.run(*sources_of(project), **keys))
    check_first_document(project, vllm.folder)
    assert not any(b"made-up-key" in file.read_bytes() for file in project.root.rglob("*") if file.is_file())
    down = vllm.fail("", 502, 100)
    assert computed(project.run(*sources_of(project), **keys)) == 0
    down.times = 0

    def elsewhere(name, **trust):
        return locked_steps(
            project.out, output_dir=str(tmp_path / name), store=str(tmp_path / f"{name}-store"), **trust
        )

    with pytest.raises(BlendFileError, match=r"`url`.*--trust-code"):
        elsewhere("untrusted")
    assert computed(elsewhere("same", trust_code=True)) == first
    tiny_network(seed=1).save_pretrained(tmp_path / "tuned")
    vllm.folder = str(tmp_path / "tuned")
    assert "has other weights" in elsewhere("other", trust_code=True).sources[0].error
    assert computed(project.run(*sources_of(project), **keys)) == first
    check_first_document(project, vllm.folder)
