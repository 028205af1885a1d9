"""What a student reads: the teacher's rows in `load` and in `hf`, the loss, and the printed lines."""

import itertools
import json
import pickle
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import yaml

import tokenblend
from support import GPT2, SMOL, Project, texts
from support import models as tiny
from tokenblend import BlendFileError, TokenblendError
from tokenblend.export.trainers import main_outputs
from tokenblend.limits import LIMITS
from tokenblend.spec.loading import load_spec
from tokenblend.tools.copy import copy

models = tiny.models
LENGTH, TOP_K = 48, 8
PAIRS = [{"q": "Why?", "a": "Because."}, {"q": "And" + " why" * 60, "a": "So."}, {"q": "Who?", "a": "I" + " do" * 60}]


def sources(project):
    """Short texts that share a row, one that is split, and pairs: whole, with only its end kept, and cut."""
    rows = [*texts(5, words=4), *texts(1, "long", words=40)]
    pairs = {"path": project.write("pairs.jsonl", PAIRS), "prompt_field": "q", "response_field": "a"}
    return {"path": project.write("web.jsonl", rows), "weight": None}, pairs | {"weight": None}


def keys(models, **more):
    return {"teacher": {"model": models.folder(), "top_k": TOP_K}, "trainer": {"seq_length": LENGTH}, **more}


@pytest.fixture(scope="module")
def store(tmp_path_factory, tokenizers):
    return Project(tmp_path_factory.mktemp("distillation"), tokenizers)


@pytest.fixture
def blend(store, models):
    """Its tests share one store, so the teacher runs once."""
    web, pairs = sources(store)
    return store, store.run(
        web | {"validation": {"path": store.write("v.jsonl", ["Held out."])}}, pairs, **keys(models)
    )


def contexts_in_load(dataset):
    """Each fragment's tokens, with the teacher's ids and log-probs."""
    for sample in dataset:
        end = int((sample["teacher_logprobs"][:, 0] > -1000).sum())
        assert (sample["labels"][end:] == -100).all()
        for start, stop in itertools.pairwise([*np.flatnonzero(sample["position_ids"] == 0), end]):
            yield tuple(sample[name][start:stop] for name in ("input_ids", "teacher_ids", "teacher_logprobs"))


def contexts_in_hf(folder):
    for row in pq.read_table(folder / "current/hf").to_pylist():
        bounds = itertools.accumulate(row.get("seq_lengths", [len(row["input_ids"])]), initial=0)
        for own in itertools.starmap(slice, itertools.pairwise(bounds)):
            is_target = [label != -100 for label in row["labels"][own][1:]] + [False]
            assert row["target_mask"][own] == [[is_on] * len(row["target_mask"][0]) for is_on in is_target]
            yield tuple(np.array(row[name][own]) for name in ("input_ids", "target_token_ids", "target_logprobs"))


def one_batch(dataset):
    import torch

    return torch.utils.data.default_collate(list(dataset))


def logits_of(model, batch):
    import torch

    with torch.no_grad():
        return model(input_ids=batch["input_ids"], position_ids=batch["position_ids"], use_cache=False).logits


def test_load_gives_each_fragment_the_rows_of_a_direct_pass_also_from_a_copy(blend, models, tmp_path):
    copy(str(blend[0].out), str(tmp_path / "copy"))
    for folder, split, count in ((blend[0].out, "valid", 1), (tmp_path / "copy", "train", 10)):
        dataset = pickle.loads(pickle.dumps(tokenblend.load(folder, split, seq_length=LENGTH)))
        assert dataset[0]["teacher_ids"].shape == dataset[0]["teacher_logprobs"].shape == (LENGTH, TOP_K)
        contexts = list(contexts_in_load(dataset))
        assert len(contexts) >= count
        for context in contexts:
            tiny.assert_direct(models.folder(), *context)


@pytest.mark.parametrize("options", [{}, {"pack": True, "seq_length": LENGTH}], ids=["rows", "packs"])
def test_hf_has_those_rows_in_small_groups_and_in_the_order_without_a_teacher(store, models, monkeypatch, options):
    monkeypatch.setattr(LIMITS, "batch_tokens", LENGTH * TOP_K)
    monkeypatch.setattr(LIMITS, "packing_tokens", 100)
    blend = keys(models, outputs={"hf": options}, overlong="truncate")
    store.run(*sources(store), **blend)
    contexts = list(contexts_in_hf(store.out))
    for context in contexts:
        tiny.assert_direct(models.folder(), *context)
    files = [pq.ParquetFile(path) for path in store.out.glob("current/hf/*.parquet")]
    groups = [file.read_row_group(number) for file in files for number in range(file.num_row_groups)]
    assert len(groups) > 2 and max(sum(map(len, group["input_ids"].to_pylist())) for group in groups) <= 2 * LENGTH

    with_teacher = pq.read_table(store.out / "current/hf")
    store.run(*sources(store), **blend | {"teacher": None})
    without = pq.read_table(store.out / "current/hf")
    assert with_teacher.select(without.column_names) == without


def test_another_top_k_writes_hf_again(store, models):
    for top_k in (TOP_K, 2):
        teacher = {"model": models.folder(), "top_k": top_k}
        store.run(store.write("two.jsonl", ["Two words"]), **keys(models, outputs=["hf"]) | {"teacher": teacher})
        assert {ids.shape[1] for _, ids, _ in contexts_in_hf(store.out)} == {top_k}


def test_another_row_length_is_refused(blend, models):
    with pytest.raises(BlendFileError, match=f"Give seq_length={LENGTH}"):
        tokenblend.load(blend[0].out, seq_length=LENGTH + 1)
    with pytest.raises(BlendFileError, match="give `hf` the same `seq_length`"):
        blend[0].run(*sources(blend[0]), **keys(models, outputs={"hf": {"seq_length": 32}}))


def test_the_teachers_loss_against_itself_is_zero_and_not_when_shifted_or_when_documents_see_each_other(blend, models):
    batch, teacher = one_batch(tokenblend.load(blend[0].out, seq_length=LENGTH)), tiny.network_of(models.folder())
    logits = logits_of(teacher, batch)
    assert abs(tokenblend.distillation_loss(logits, batch)) < 1e-4
    assert tokenblend.distillation_loss(logits.roll(1, 1), batch) > 0.2
    cached = teacher(input_ids=batch["input_ids"], position_ids=batch["position_ids"], use_cache=True).logits
    assert tokenblend.distillation_loss(cached, batch) > 0.02


def test_the_printed_loop_trains_a_student_that_attends_as_the_teacher_did(blend, models, monkeypatch):
    store, result = blend
    assert main_outputs(load_spec(str(store.root / "blend.yaml")).blend, result.exports) == ["load"]
    assert not [warning for warning in result.warnings if "mask" in warning]
    student, loss, losses = (
        tiny.tiny_network(resid_pdrop=0, embd_pdrop=0, attn_pdrop=0),
        tokenblend.distillation_loss,
        [],
    )

    def noting(logits, batch):
        losses.append(loss(logits, batch))
        return 0 * losses[-1]  # so the student stays the teacher

    monkeypatch.setattr(tokenblend, "distillation_loss", noting, raising=False)
    exec(result.trainer_arguments["load"], {"model": student})
    assert len(losses) == len(tokenblend.load(store.out, seq_length=LENGTH)) and max(losses) < 1e-3


def test_axolotls_lines_distil_from_columns_without_text(store, models, tmp_path):
    import datasets

    result = store.run(*sources(store), **keys(models, outputs=["hf"], overlong="truncate"))
    config = yaml.safe_load(result.trainer_arguments["hf"])
    assert config["kd_trainer"] and config["sequence_len"] == LENGTH
    assert json.loads(Path(config["tokenizer_config"], "tokenizer_config.json").read_text())["padding_side"] == "right"
    [data] = config["datasets"]
    row = datasets.load_dataset(data["path"], data["name"], split=data["split"], cache_dir=str(tmp_path))[0]
    assert [np.shape(row[name]) for name in row] == [(len(row["labels"]),)] * 3 + [(len(row["labels"]), TOP_K)] * 3


def random_batch(vocabulary, top_k, sharpness=1.0, tokens=7):
    """Two rows: two documents and padding, and a prompt with its response."""
    import torch

    torch.manual_seed(0)
    top = (sharpness * torch.randn(2, tokens, vocabulary, dtype=torch.float64)).log_softmax(-1).topk(top_k)
    labels, positions = torch.ones(2, tokens, dtype=torch.int64), torch.arange(tokens).repeat(2, 1)
    labels[0, -1], labels[1, :3], positions[0, 3:] = -100, -100, torch.arange(tokens - 3)
    return {"teacher_ids": top.indices, "teacher_logprobs": top.values, "labels": labels, "position_ids": positions}


@pytest.mark.parametrize(("vocabulary", "top_k"), [(11, 3), (400_000, 3)], ids=["whole", "in slices"])
def test_the_loss_and_its_gradient_are_those_of_the_formula(vocabulary, top_k):
    import torch

    batch = random_batch(vocabulary, top_k)
    logits = torch.randn(2, 7, vocabulary, dtype=torch.float64, requires_grad=True)
    student = logits.softmax(-1).gather(2, batch["teacher_ids"])
    teacher, student = (torch.cat([p, 1 - p.sum(-1, True)], -1) for p in (batch["teacher_logprobs"].exp(), student))
    by_row = (teacher * (teacher / student).log()).sum(-1)
    expected = torch.cat([by_row[0, [0, 1, 3, 4]], by_row[1, 2:6]]).mean()
    found = tokenblend.distillation_loss(logits, batch)
    torch.testing.assert_close(found, expected, rtol=1e-6, atol=1e-12)
    torch.testing.assert_close(
        *(torch.autograd.grad(loss, logits) for loss in (found, expected)), rtol=1e-6, atol=1e-13
    )
    sample = {name: values[1].numpy() for name, values in batch.items()}
    torch.testing.assert_close(tokenblend.distillation_loss(logits[1], sample), by_row[1, 2:6].mean())


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize(("top_k", "sharpness"), [(3, 1), (3, 500), (11, 1)], ids=["flat", "certain", "no rest"])
def test_the_loss_is_finite_and_leads_back_where_either_side_is_certain(dtype, top_k, sharpness):
    import torch

    batch = random_batch(11, top_k, sharpness)
    batch["teacher_logprobs"] = batch["teacher_logprobs"].float()
    logits = torch.zeros(2, 7, 11).scatter(2, batch["teacher_ids"][..., 1:2], 300.0).to(getattr(torch, dtype))
    loss = tokenblend.distillation_loss(logits.requires_grad_(), batch)
    loss.backward()
    assert 100 < loss < 301 and logits.grad.isfinite().all()
    assert tokenblend.distillation_loss(logits - 100 * logits.grad, batch) < loss


def test_a_batch_without_targets_has_a_loss_of_zero_and_wrong_ones_are_named():
    import torch

    batch, logits = random_batch(11, 3), torch.randn(2, 7, 11, requires_grad=True)
    loss = tokenblend.distillation_loss(logits, batch | {"labels": torch.full((2, 7), -100)})
    assert loss == 0 and not torch.autograd.grad(loss, logits)[0].any()
    for arguments, message in (
        ((logits[:, :-1], batch), "not shifted"),
        (((logits,), batch), "`.logits`"),
        ((logits[..., :5], batch), "vocabulary_size"),
        ((logits, {"labels": batch["labels"]}), "a blend with a `teacher`"),
    ):
        with pytest.raises(TokenblendError, match=message):
            tokenblend.distillation_loss(*arguments)


@pytest.mark.slow
@pytest.mark.parametrize("teacher", [GPT2, SMOL])
def test_real_teachers_rows_equal_a_direct_pass(project, teacher):
    story = "The ferry left at dawn, and nobody on the quay knew when it would be back. "
    rows = ["It rained all day.", "def add(a, b):\n    return a + b", story * 4]
    turns = [{"role": "user", "content": "What is 2 + 3?"}, {"role": "assistant", "content": "It is 5."}]
    masked = {"path": project.write("pairs.jsonl", PAIRS[:1]), "prompt_field": "q", "response_field": "a"}
    if teacher == SMOL:
        masked = {"path": project.write("chat.jsonl", [{"messages": turns}]), "content_field": "messages"}
    project.run(
        {"path": project.write("web.jsonl", rows), "weight": None},
        masked | {"weight": None},
        tokenizer=teacher,
        teacher={"model": teacher},
        trainer={"seq_length": 56},
        outputs={"hf": {"pack": True, "seq_length": 56}},
    )
    dataset = tokenblend.load(project.out, seq_length=56)
    loaded = {context[0].tobytes(): context for context in contexts_in_load(dataset)}
    assert len(loaded) == 5 > len(dataset)
    for context in loaded.values():
        tiny.assert_direct(teacher, *context)
    for context in contexts_in_hf(project.out):
        assert all(map(np.allclose, context, loaded.pop(context[0].tobytes())))
    assert not loaded

    batch = one_batch(dataset)
    logits = logits_of(tiny.network_of(teacher), batch)
    assert abs(tokenblend.distillation_loss(logits, batch)) < 1e-4
    assert tokenblend.distillation_loss(logits.roll(1, 1), batch) > 2
