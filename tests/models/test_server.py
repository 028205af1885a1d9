"""A teacher on a vLLM server: the same rows as in process, and never those of other weights."""

import contextlib
import functools
import logging
import shutil
import threading

import numpy as np
import pytest

from support import SMOL, loopback
from support import models as tiny
from support.loopback import ALWAYS, CUT
from support.models import Vllm, assert_direct, direct_logprobs, predictions_of, random_contexts, tiny_network
from tokenblend.errors import BlendFileError, DataError, TransientError
from tokenblend.fs.folder import Folder
from tokenblend.limits import LIMITS
from tokenblend.models.pinning import pin_model
from tokenblend.models.predict import predict
from tokenblend.spec.models import ModelOptions
from tokenblend.store.layout import Store

models, vllm, only_loopback = tiny.models, tiny.vllm, loopback.only_loopback
pytestmark = pytest.mark.usefixtures("only_loopback")
KEY = "made-up-key-for-loopback"


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setattr(LIMITS, "lease_poll_seconds", 0)
    return Store(Folder(str(tmp_path / "store")))


def pin(server, store, vocabulary_size=None, **options):
    return pin_model(
        server.NAME, ModelOptions(url=f"{server.url}/v1/", **options), store, vocabulary_size=vocabulary_size
    )


def serve(server, network, folder):
    network.save_pretrained(folder)
    server.folder = str(folder)


def refusal(project, teacher, seq_length=32, **keys):
    with pytest.raises(BlendFileError) as raised:
        project.run(project.write("a.jsonl", ["a text"]), teacher=teacher, trainer={"seq_length": seq_length}, **keys)
    assert not (project.store / "chunks").exists()
    return str(raised.value)


@pytest.mark.parametrize("top_k", [0, 8])
def test_rows_are_those_of_a_direct_pass_despite_faults(vllm, store, top_k):
    model, contexts = pin(vllm, store), random_contexts([1, 2, 20, 7])
    likeliest = direct_logprobs(vllm.folder, contexts[2]).argmax(axis=1)
    contexts.append(np.append(contexts[2][:5], likeliest[4]))  # a row with k entries, among those with k + 1
    faults = [vllm.fail("completions", kind) for kind in (503, 429, CUT)]
    for context, rows in zip(contexts, predictions_of(model, contexts, top_k), strict=True):
        assert_direct(vllm.folder, context, *rows, tolerance=1e-4)
    assert not any(fault.times for fault in faults)
    vllm.fail("completions", 500, ALWAYS)
    with pytest.raises(TransientError, match=f"server at {vllm.url}.*500"):
        predictions_of(model, contexts)


def test_requests_are_made_together(vllm, store):
    model, answer, together = pin(vllm, store), vllm.answer, threading.Barrier(8, timeout=30)

    def once_all_have_come(request):
        if isinstance(request.json["prompt"][0], int):
            together.wait()
        return answer(request)

    vllm.answer = once_all_have_come
    assert len(predictions_of(model, random_contexts([2] * 8))) == 8


def test_ids_that_the_student_lacks_give_their_places_to_ones_without_mass(vllm, store):
    (context,) = random_contexts([20], 40000)
    (rows,) = predictions_of(pin(vllm, store, vocabulary_size=40000), [context])
    expected = direct_logprobs(vllm.folder, context)
    top = np.argsort(-expected)[:, :8]
    assert top.max() >= 40000 > rows.ids.max() and (np.diff(np.sort(rows.ids)) > 0).all()
    has_mass = rows.logprobs > -100
    assert not has_mass.all() and (has_mass.sum(axis=1) >= (top < 40000).sum(axis=1)).all()
    np.testing.assert_allclose(rows.logprobs[has_mass], np.take_along_axis(expected, rows.ids, 1)[has_mass], atol=1e-4)


def test_the_key_follows_the_weights_behind_the_name(vllm, store, tmp_path, caplog):
    import torch

    first, folder, network = pin(vllm, store).key, vllm.folder, tiny_network()
    network.lm_head.weight.data += 0.003 * torch.randn_like(network.lm_head.weight)  # as another batch or GPU would
    serve(vllm, network, tmp_path / "noisy")
    assert pin(vllm, store).key == first and not caplog.text
    network.lm_head.weight.data += 0.05 * torch.randn_like(network.lm_head.weight)
    serve(vllm, network, tmp_path / "tuned")
    tuned = pin(vllm, store).key
    assert tuned != first and "now has other weights" in caplog.text
    vllm.fail("", 502, 1)
    assert pin(vllm, store).key == tuned and "taken to be what it was last" in caplog.text
    shutil.rmtree(store.memos("models").url)
    with contextlib.closing(Vllm(folder)) as elsewhere:
        elsewhere.folder = str(tmp_path / "noisy")
        assert pin(elsewhere, store).key == first != pin(elsewhere, store, revision="again").key
    vllm.folder = folder
    assert pin(vllm, store).key == first


def test_answers_are_not_kept_once_the_weights_have_changed(vllm, store, tmp_path, monkeypatch):
    monkeypatch.setattr(LIMITS, "gpu_batch_tokens", 4)
    batches = predict(pin(vllm, store), random_contexts([4, 4]), 4)
    assert len(next(batches)) == 1
    serve(vllm, tiny_network(seed=1), tmp_path / "other")
    with pytest.raises(DataError, match="has other weights"):
        next(batches)


def test_the_key_is_sent_and_never_shown(vllm, store, monkeypatch, caplog):
    caplog.set_level(logging.DEBUG)
    vllm.api_key = KEY
    with pytest.raises(DataError, match="Set VLLM_API_KEY"):
        pin(vllm, store)
    monkeypatch.setenv("VLLM_API_KEY", f"{KEY}\n")
    model = pin(vllm, store)

    def quoting(body):
        raise tiny.Refused(400, f"{KEY} may not do that")

    vllm.routes = lambda: {"/v1/completions": quoting}
    with pytest.raises(DataError, match="may not do that") as quoted:
        predictions_of(model, random_contexts([2]))
    monkeypatch.setenv("VLLM_API_KEY", f"{KEY}\n{KEY}")
    with pytest.raises(DataError, match="cannot be sent") as broken:
        predictions_of(model, random_contexts([2]))
    stored = b"".join(store.root.read(file.name) for file in store.root.files()).decode()
    assert KEY not in f"{quoted.value} {broken.value} {caplog.text} {model} {stored}"


def test_a_server_that_does_not_fit_is_refused_before_any_work(project, vllm, monkeypatch):
    monkeypatch.setattr(LIMITS, "lease_poll_seconds", 0)
    refused = functools.partial(refusal, project, vllm.teacher())
    assert "--max-model-len 2049" in refused(seq_length=2048)
    assert "id 0 is '<|endoftext|>', and '!' to the teacher" in refused(tokenizer=SMOL)
    assert "VLLM_API_KEY" in refusal(project, vllm.teacher(url="http://me:secret@127.0.0.1:1"))
    assert "the server chooses" in refusal(project, vllm.teacher(dtype="float16"))

    def error(**keys):
        return project.error("a.jsonl", teacher=vllm.teacher(**keys), trainer={"seq_length": 32})

    assert f"no model `./other`. It has: {vllm.NAME}" in error(model="./other")
    assert "`--max-logprobs 100`, or set `top_k: 64`" in error(top_k=100)
    vllm.logprobs_mode = "raw_logits"
    assert "--logprobs-mode" in error()
    decode = vllm.tokenizer.decode
    monkeypatch.setattr(vllm.tokenizer, "decode", lambda ids: decode([id + (id == 31373) for id in ids]))
    assert "id 31373 is 'hello'" in refused()
    assert not (project.store / "chunks").exists()
