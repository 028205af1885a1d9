"""A model's key follows its weights, wherever they lie, and a teacher that does not fit is refused."""

import json
import os
import shutil
from pathlib import Path

import msgspec
import pytest

from support import SMOL, loopback, loopback_hub
from support import models as tiny
from support.models import assert_direct, predictions_of, random_contexts, tiny_network
from tokenblend.errors import BlendFileError, DataError
from tokenblend.fs.folder import Folder
from tokenblend.models.pinning import pin_model
from tokenblend.models.weights import folder_stamp, folder_weights, pinned_folder
from tokenblend.spec.loading import load_spec
from tokenblend.spec.models import ModelOptions
from tokenblend.store.layout import Store

models, hub, only_loopback = tiny.models, loopback_hub.hub, loopback.only_loopback


@pytest.fixture
def store(tmp_path):
    return Store(Folder(str(tmp_path / "store")))


def weights(folder, store, trust_remote_code=False):
    return folder_weights(str(folder), folder_stamp(str(folder)), trust_remote_code, store)


def edit_config(folder, **keys):
    config = Path(folder, "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | keys))


def test_a_folders_key_is_that_of_its_weights_config_and_trusted_code(tmp_path, store):
    folder = tmp_path / "model"
    tiny_network("llama", 300).save_pretrained(folder, max_shard_size="20KB")
    first = weights(folder, store).key
    edit_config(folder, transformers_version="9")
    assert weights(shutil.copytree(folder, tmp_path / "copy"), store).key == first

    last = max(folder.glob("*.safetensors"))
    status, content = last.stat(), last.read_bytes()
    last.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    os.utime(last, ns=(status.st_atime_ns, status.st_mtime_ns))
    keys = [first, weights(folder, store).key]
    edit_config(folder, rms_norm_eps=0.1, auto_map={"AutoModel": "own.Model"})
    for code in ("a = 1", "a = 2"):
        (folder / "own.py").write_text(code)
        keys.append(weights(folder, store, trust_remote_code=True).key)
    assert len(set(keys)) == 4

    edit_config(folder, rope_scaling={"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024})
    assert weights(folder, store).context_tokens == 4096


def test_a_folder_without_whole_safetensors_is_refused(tmp_path, store):
    folder = tmp_path / "model"

    def refusal():
        with pytest.raises(BlendFileError) as raised:
            pin_model(str(folder), ModelOptions(), store)
        return str(raised.value)

    assert "has no config.json" in refusal()
    tiny_network("llama", 300).save_pretrained(folder)
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    assert "Only safetensors" in refusal()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": "pytorch_model.bin"}}))
    assert "must list safetensors" in refusal()
    (folder / "config.json").write_text("[")
    assert "Cannot read config.json" in refusal()
    (folder / "adapter_config.json").write_text("{}")
    assert "is an adapter" in refusal()


def test_a_worker_takes_a_copy_of_the_pinned_folder_and_no_other(models, tmp_path, store):
    model = pin_model(models.folder(), ModelOptions(), store)
    assert pin_model(models.folder(), ModelOptions(device="cpu"), store).key == model.key
    assert pin_model(models.folder(), ModelOptions(dtype="bfloat16"), store).key != model.key
    elsewhere = msgspec.structs.replace(model, name=str(shutil.copytree(model.name, tmp_path / "copy")))
    with pytest.raises(DataError, match="changed while it was being loaded"), pinned_folder(elsewhere):
        tiny_network(seed=1).save_pretrained(elsewhere.name)
    with pytest.raises(DataError, match="has other weights"), pinned_folder(elsewhere):
        pass


@pytest.mark.slow
def test_a_hub_model_is_pinned_without_its_weights_and_again_offline(models, hub, store, monkeypatch):
    from huggingface_hub import constants

    files = {file.name: file.read_bytes() for file in Path(models.folder()).iterdir()}
    commit = hub.commit("org/teacher", files)
    model = pin_model("org/teacher", ModelOptions(dtype="float32"), store)
    assert model.commit == commit and not hub.matching("resolve.*safetensors")
    assert model.key == pin_model(models.folder(), model.options, store).key

    hub.commit("org/teacher", {"model.safetensors": b"later weights"})
    (context,) = random_contexts([5])
    assert_direct(models.folder(), context, *predictions_of(model, [context])[0])

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.calls.clear()
    assert pin_model("org/teacher", model.options, store) == model
    shutil.rmtree(store.memos("models").url)
    assert pin_model("org/teacher", model.options, store) == model
    with pinned_folder(model) as folder:
        assert Path(folder, "model.safetensors").read_bytes() == files["model.safetensors"]
    assert not hub.calls


def test_a_teacher_that_does_not_fit_is_refused_before_any_work(project, models):
    def refusal(seq_length=32, top_k=8, **keys):
        teacher = {"model": os.path.relpath(models.folder(), project.root), "top_k": top_k}
        with pytest.raises(BlendFileError) as raised:
            project.run(project.write("a.jsonl", ["a"]), teacher=teacher, trainer={"seq_length": seq_length}, **keys)
        return str(raised.value)

    assert "trainer: {seq_length: 1024}" in refusal(seq_length=None)
    assert "reads at most 2,048 tokens" in refusal(seq_length=2049)
    assert "id 0 is '<|endoftext|>', and '!' to the teacher" in refusal(tokenizer=SMOL)
    assert not (project.store / "chunks").exists()


@pytest.mark.slow
def test_added_tokens_must_be_the_teachers_who_may_have_more(project, models, tmp_path):
    from transformers import AutoTokenizer

    longer = models.save(tiny_network(vocab_size=50304), tmp_path / "longer")
    tokenizer = AutoTokenizer.from_pretrained(longer)
    tokenizer.add_tokens(["<think>"])
    tokenizer.save_pretrained(longer)
    source, keys = project.write("a.jsonl", ["a"]), {"trainer": {"seq_length": 32}}
    with pytest.raises(BlendFileError, match="id 50257 is '<think>', and unknown to the teacher"):
        project.run(source, tokenizer=longer, teacher={"model": models.folder()}, **keys)
    project.run(source, teacher={"model": longer}, **keys)


def test_only_a_local_model_is_a_path(project):
    def model_of(**teacher):
        return load_spec(project.blend("a.jsonl", teacher=teacher, trainer={"seq_length": 8})).blend.teacher.model

    assert model_of(model="./big") == str(project.root / "big")
    assert model_of(model="./big", url="http://127.0.0.1:1") == "./big"
    with pytest.raises(BlendFileError, match="`revision` goes with a Hub id"):
        model_of(model="./big", revision="main")
