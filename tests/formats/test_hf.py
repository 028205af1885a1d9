"""The `hf` export, as `datasets`, TRL and Trainer take it."""

import functools
import math

import numpy as np
import pytest
import yaml

from support import EOS, expected_ids, texts
from support.trainers import hf_documents
from tokenblend.errors import BlendFileError
from tokenblend.limits import LIMITS

PAIRS = [{"q": f"Question {n}?", "a": text.strip()} for n, text in enumerate(texts(120, "answer", words=12))]
PAIR_IDS = expected_ids(f"{pair['q']}\n{pair['a']}" for pair in PAIRS)
LABELS = [
    [-100] * (len(ids) - len(response)) + response
    for ids, response in zip(PAIR_IDS, expected_ids(pair["a"] for pair in PAIRS), strict=True)
]
both_layouts = pytest.mark.parametrize("options", [{}, {"pack": True, "seq_length": 128}], ids=["rows", "packs"])


@pytest.fixture(autouse=True)
def own_datasets_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets")


def pairs(project, rows=PAIRS):
    return {"path": project.write("pairs.jsonl", rows), "prompt_field": "q", "response_field": "a"}


def load(project, config=None):
    import datasets

    return datasets.load_dataset(str((project.out / "current/hf").resolve()), config)


@both_layouts
def test_both_splits_hold_each_document_with_its_labels_and_source(project, options):
    project.run(
        pairs(project), project.write("a.jsonl", texts(99)), outputs={"hf": options}, validation={"documents": 5}
    )
    data = load(project)
    train, valid = ({repr(one) for one in hf_documents(data[split])} for split in ("train", "validation"))
    expected = [("pairs", ids, labels) for ids, labels in zip(PAIR_IDS, LABELS, strict=True)]
    expected += [("a", ids, ids) for ids in expected_ids(texts(99))]
    assert (train | valid, train & valid, len(valid)) == (set(map(repr, expected)), set(), 10)
    if options:
        lengths = list(map(len, data["train"]["input_ids"]))
        assert max(lengths) <= 128 and np.mean(lengths) > 120


def test_rows_are_mixed_by_weight_across_files(project, monkeypatch):
    monkeypatch.setattr(LIMITS, "packing_tokens", 300)
    a, b = (project.write(f"{tag}.jsonl", texts(1000, tag)) for tag in "ab")
    project.run({"path": a, "weight": 3}, b, outputs=["hf"], target_tokens=50_000)
    data = load(project)
    assert list(data) == ["train"] and len(list(project.out.glob("current/hf/*.parquet"))) == 3
    from_b = np.concatenate([[source == "b"] * len(ids) for source, ids, _ in hf_documents(data["train"])])
    assert all(abs(stretch.mean() - 0.25) < 0.02 for stretch in np.array_split(from_b, 10))


def test_renaming_a_source_writes_hf_again_and_no_other_export(project):
    project.run(pairs(project), outputs=["hf", "llmq"])
    result = project.run(pairs(project) | {"name": "renamed"}, outputs=["hf", "llmq"])
    assert set(load(project)["train"]["source"]) == {"renamed"}
    assert sorted(entry.name.split("-")[0] for entry in project.store.glob("exports/*")) == ["hf", "hf", "llmq"]
    assert [one.name for one in result.exports["llmq"].sources] == ["renamed"]


def test_the_config_for_axolotl_has_no_text_and_no_config_serves_an_earlier_versions_rows(project):
    for rows in (PAIRS[:5], PAIRS[5:10]):
        project.run(pairs(project, rows), outputs=["hf"], validation={"documents": 1})
        for config, more in ((None, ["source", "id"]), ("tokens", [])):
            data = load(project, config)
            assert data["validation"].column_names == ["input_ids", "labels", "attention_mask", *more]
            expected = expected_ids(f"{pair['q']}\n{pair['a']}" for pair in rows)
            assert sorted(row["input_ids"] for split in data.values() for row in split) == sorted(expected)


def test_pack_without_a_size_is_refused_before_any_work(project):
    with pytest.raises(BlendFileError, match=r"line \d+: `outputs.hf`: `pack` needs the size of a pack"):
        project.run(pairs(project), outputs={"hf": {"pack": True}})


def test_axolotls_lines_are_yaml_that_names_the_splits(project):
    keys = {"outputs": ["hf"], "trainer": {"seq_length": 64}, "validation": {"documents": 5}, "output_dir": 'a: "b" #c'}
    result = project.run(pairs(project), **keys)
    version = f"{result.output_dir}/versions/{result.version}"
    assert yaml.safe_load(result.trainer_arguments["hf"].split("\n\n")[2]) == {
        "tokenizer_config": f"{version}/tokenizer",
        "datasets": [{"path": f"{version}/hf", "name": "tokens", "split": "train", "type": None}],
        "test_datasets": [{"path": f"{version}/hf", "name": "tokens", "split": "validation", "type": None}],
        "sequence_len": 64,
    }


@pytest.mark.slow
@both_layouts
@pytest.mark.parametrize("trainer", ["TRL", "Trainer"])
def test_the_printed_lines_train_on_exactly_the_responses(project, monkeypatch, trainer, options):
    import torch

    rows = [*PAIRS[:24], {"q": "long " * 1100, "a": "past TRL's default length"}]
    options = options and options | {"seq_length": 1200}
    folder = "it's [out]" if options else "it's out"
    valid = {"path": project.write("valid.jsonl", PAIRS[24:26])}
    result = project.run(pairs(project, rows), outputs={"hf": options}, validation=valid, output_dir=folder)
    model = tiny_model("llama")
    before, batches = model.lm_head.weight.detach().clone(), []
    model.register_forward_pre_hook(lambda _, __, inputs: batches.append(inputs), with_kwargs=True)
    monkeypatch.chdir(project.root)
    made = printed_trainer(result, trainer, model, batch_size=1 if options else 2)
    trained = made.train()
    assert trained.global_step >= 2 and math.isfinite(trained.training_loss)
    assert not torch.equal(before, model.lm_head.weight)

    prompts_and_responses = zip(
        expected_ids(f"{row['q']}\n{row['a']}" for row in rows), expected_ids(row["a"] for row in rows), strict=True
    )
    expected = [(ids, [-100] * (len(ids) - len(response)) + response) for ids, response in prompts_and_responses]
    assert sorted(document for batch in batches for document in _documents_of(batch)) == sorted(expected)
    assert math.isfinite(made.evaluate()["eval_loss"])


@pytest.mark.slow
@pytest.mark.parametrize("trainer", ["TRL", "Trainer"])
def test_packs_stay_apart_in_convolutional_layers_or_are_refused(project, monkeypatch, trainer):
    import torch
    from transformers.models.lfm2 import modeling_lfm2

    monkeypatch.chdir(project.root)
    keys = {"validation": {"documents": 6}}
    rows, packs = (
        project.run(pairs(project, PAIRS[:12]), outputs={"hf": options}, **keys)
        for options in ({}, {"pack": True, "seq_length": 64})
    )
    hybrid = tiny_model("lfm2", layer_types=["conv", "full_attention"], initializer_range=1.0)
    apart = printed_trainer(rows, trainer, hybrid, batch_size=8).evaluate()["eval_loss"]
    with pytest.raises(ValueError, match="can't keep packed sequences apart"):
        printed_trainer(packs, trainer, hybrid, batch_size=8).evaluate()
    with pytest.raises(ValueError, match="Export without `pack`"):
        printed_trainer(packs, trainer, tiny_model("mamba"), batch_size=8)
    assert not printed_trainer(packs, trainer, tiny_model("llama"), batch_size=8).data_collator.padding_free

    plain = modeling_lfm2.causal_conv1d_fn

    def in_place_of_the_gpu_kernel(states, *arguments, seq_idx, activation, **_):
        [row] = seq_idx
        documents = states.split(row.unique_consecutive(return_counts=True)[1].tolist(), -1)
        return torch.cat([plain(document, *arguments, activation=activation) for document in documents], -1)

    monkeypatch.setattr(modeling_lfm2, "causal_conv1d_fn", in_place_of_the_gpu_kernel)
    made = printed_trainer(packs, trainer, hybrid, batch_size=8)
    assert 1 < len(made.eval_dataset) < 6
    assert made.evaluate()["eval_loss"] == pytest.approx(apart, rel=1e-5)
    assert math.isfinite(made.train().training_loss)


def tiny_model(model_type, **keys):
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": len(keys.get("layer_types", [0]))}
    sizes |= {"num_attention_heads": 1, "num_key_value_heads": 1, "vocab_size": 50_257}
    return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(model_type, **sizes | keys))


def printed_trainer(result, trainer, model, batch_size):
    """Run the lines, which leave every other setting to the user."""
    import transformers
    import trl

    [lines] = [block for block in result.trainer_arguments["hf"].split("\n\n") if block.startswith(f"# {trainer}.")]
    small = {"use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no", "num_train_epochs": 1}
    module, name = (trl, "SFTConfig") if trainer == "TRL" else (transformers, "TrainingArguments")
    make = functools.partial(getattr(module, name), **small, per_device_train_batch_size=batch_size)
    exec(lines.replace(f"{module.__name__}.{name}", "make"), scope := {"model": model, "make": make})
    return scope["trainer"]


def _documents_of(batch):
    """The documents as the model is told to see them: by the attention mask, or else by their positions."""
    for number, (ids, labels) in enumerate(zip(batch["input_ids"].numpy(), batch["labels"].numpy(), strict=True)):
        if "attention_mask" in batch:
            cuts = [int(batch["attention_mask"][number].sum())]
        else:
            cuts = np.flatnonzero(batch["position_ids"][number].numpy() == 0)[1:]
        for some_ids, some_labels in zip(np.split(ids, cuts), np.split(labels, cuts), strict=True):
            is_padding = (some_ids == EOS).all() and (some_labels == -100).all()
            if not is_padding:
                yield some_ids.tolist(), some_labels.tolist()
