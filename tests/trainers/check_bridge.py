"""Megatron-Bridge's launcher, loaders and collators on the printed arguments, and ModelOpt's distill.py on its own."""

import itertools
from collections import Counter

import datasets
import pytest

from support import SMOL, reference, texts
from support import models as tiny
from tokenblend.cli.main import main

models = tiny.models

WITHOUT_EVALUATION = "validation.eval_iters=0 validation.eval_interval=0"
CUDA_GRAPHS = "dataset.offline_packing_specs.pad_cu_seqlens=true ++dataset.dataset_kwargs={pad_to_max_length:true}"


@pytest.fixture
def launch(project, trainer, checkout):
    folder = str(checkout("Megatron-Bridge"))
    return lambda arguments, *recipe: trainer("launch", folder, arguments, project.tokenizers.folder(), *recipe)


@pytest.fixture
def distil(models, trainer, checkout):
    folder = str(checkout("Model-Optimizer"))
    return lambda arguments: trainer("distil", folder, arguments, models.folder(SMOL))


def fruit(project, documents=100):
    return [
        {
            "path": project.write(f"{name}.jsonl", [f" {name}" * 20 + f" {n}" for n in range(documents)]),
            "weight": weight,
        }
        for name, weight in (("apple", 3), ("pear", 1))
    ]


def share_of_apples(rows, tokenizer):
    counts = Counter(id for row in rows for id in row["tokens"])
    apples, pears = (counts[id] for id in tokenizer(" apple pear").input_ids)
    return apples / (apples + pears)


def pairs(project):
    rows = [{"q": f"Say {n}.", "a": " " + text} for n, text in enumerate(texts(40, "short", 2) + texts(40, "long", 9))]
    return {"path": project.write("pairs.jsonl", rows), "prompt_field": "q", "response_field": "a"}


def trained(rows):
    """Give what is trained on in each example that the collator marks, or in each row."""
    examples = []
    for row in rows:
        bounds = row.get("cu_seqlens_q_padded") or row.get("cu_seqlens_q") or [0, len(row["labels"])]
        for start, stop in itertools.pairwise(bounds):
            examples.append(list(itertools.compress(row["labels"][start:stop], row["loss_mask"][start:stop])))
    return sorted(filter(None, examples))


def labelled(project, split):
    """Give the same by the `hf` output."""
    rows = datasets.load_dataset(str((project.out / "current/hf").resolve()), split=split)
    return sorted([id for id in labels[1:] if id != -100] for labels in rows["labels"])


@pytest.mark.parametrize(
    ("keys", "evaluates"),
    [
        ({}, False),
        ({"trainer": {"split": "80,20,0", "seed": 7}}, True),
        ({"validation": {"documents": 10}, "store": "my, [store]"}, True),
    ],
)
def test_pretraining_draws_the_mix_and_evaluates_only_what_was_held_out(project, launch, keys, evaluates):
    arguments = project.run(*fruit(project), **keys).trainer_arguments["megatron_bridge"]
    served = launch(arguments, "pretrain", None, WITHOUT_EVALUATION if evaluates else "")
    assert share_of_apples(served["train"], reference()) == pytest.approx(0.75, abs=0.02)
    assert bool(served["valid"]) == evaluates


def packs(project):
    outputs = {"packed_parquet": {"seq_length": 64, "pad_seq_to_mult": 4}, "hf": {}}
    return project.run(pairs(project), outputs=outputs, validation={"documents": 10}).trainer_arguments[
        "packed_parquet"
    ]


def test_fine_tuning_serves_each_example_once_whatever_the_recipes_data(project, trainer, launch):
    arguments, recipes = packs(project), trainer("fine_tuning_recipes")
    expected, files = [labelled(project, "train"), labelled(project, "validation")], set(project.store.rglob("*"))
    assert len(recipes) > 10
    for recipe in recipes:
        served = launch(arguments, "sft", recipe)
        assert [trained(served["train"]), trained(served["valid"])] == expected, recipe
    assert set(project.store.rglob("*")) == files


def test_for_cuda_graphs_every_batch_has_one_shape(project, launch):
    served = launch(packs(project), "sft", None, CUDA_GRAPHS)
    assert trained(served["train"]) == labelled(project, "train")
    rows = served["train"] + served["valid"]
    assert len({(len(row["cu_seqlens_q"]), row["max_seqlen_q"]) for row in rows}) == 1
    assert all(b - a <= row["max_seqlen_q"] for row in rows for a, b in itertools.pairwise(row["cu_seqlens_q"]))


def test_fine_tuning_without_validation_evaluates_nothing(project, launch):
    result = project.run(pairs(project), outputs={"packed_parquet": {"seq_length": 64}}, output_dir="my, [out]")
    served = launch(result.trainer_arguments["packed_parquet"], "sft")
    assert (len(trained(served["train"])), served["valid"]) == (80, None)


@pytest.mark.parametrize("keys", [{}, {"validation": {"documents": 10}}])
def test_modelopt_draws_the_mix_and_does_not_evaluate_on_its_tail(project, distil, keys):
    documents = 51 + 10 * bool(keys)
    result = project.run(*fruit(project, documents), tokenizer=SMOL, trainer={"seq_length": 32}, **keys)
    served = distil(result.trainer_arguments["modelopt"])
    assert share_of_apples(served["train"], reference(SMOL)) == pytest.approx(0.75, abs=0.02)
    assert (len(served["train"][0]["tokens"]), served["valid"]) == (32, None)


def test_modelopt_would_hang_on_the_blend_whose_arguments_are_withheld(project, distil):
    result = project.run(*fruit(project, 50), tokenizer=SMOL)
    assert result.trainer_arguments["modelopt"].startswith("# No arguments")
    with pytest.raises(RuntimeError, match=r"(?s)_get_num_epochs.*It hangs"):
        distil(f"--data_paths {(project.out / 'data_blend.txt').read_text()} --eval_iters 0 --seq_length 32")


@pytest.mark.parametrize("validation", [None, {"documents": 10}])
def test_modelopt_distils_on_the_answers_of_records(project, distil, validation):
    chats = [
        {"messages": [{"role": "user", "content": f"Say {number}"}, {"role": "assistant", "content": text}]}
        for number, text in enumerate(texts(30, "reply", 6))
    ]
    source = {"path": project.write("chat.jsonl", chats), "content_field": "messages"}
    keys = {"outputs": {"records": {"layout": "modelopt"}, "hf": {}}, "trainer": {"seq_length": 128}}
    result = project.run(source, tokenizer=SMOL, validation=validation, **keys)
    served = distil(result.trainer_arguments["records"])
    assert main(["verify", str(project.out)]) == 0  # though it has written its index beside the files
    assert trained(served["train"]) == labelled(project, "train")
    assert (served["valid"] and trained(served["valid"])) == (validation and labelled(project, "validation"))
