"""megatron-core's own loaders on our output."""

import argparse
import json
import re
import shlex
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import yaml
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
from megatron.core.datasets.indexed_dataset import IndexedDataset, IndexedDatasetBuilder
from megatron.core.datasets.object_storage_utils import ObjectStorageConfig
from megatron.core.datasets.utils import get_blend_from_list

from support import EOS, GPT2, expected_ids, ids_of, loopback, reference, texts
from tokenblend.limits import LIMITS
from tokenblend.store import prefixes as megatron
from tokenblend.store.prefixes import Prefix

s3, only_loopback = loopback.s3, loopback.only_loopback

WEIGHTS = {"apple": 6, "lemon": 3, "cherry": 1}


def build(sizes, **blend):
    tokenizer = SimpleNamespace(eod=EOS, vocab_size=50_257, unique_identifiers={"name": "gpt2"})
    masks = {"reset_position_ids": False, "reset_attention_mask": False, "eod_mask_loss": False}
    config = GPTDatasetConfig(
        random_seed=1, sequence_length=64, tokenizer=tokenizer, path_to_cache=None, **masks, **blend
    )
    return BlendedMegatronDatasetBuilder(GPTDataset, sizes, lambda: True, config).build()


def fruit_sources(project):
    return [
        {"path": project.write(f"{fruit}.jsonl", [f" {fruit}" * 20 + f" {n}" for n in range(400)]), "weight": weight}
        for fruit, weight in WEIGHTS.items()
    ]


def drawn_shares(dataset):
    words = {reference().encode(f" {fruit}")[0]: fruit for fruit in WEIGHTS}
    counts = Counter(words[int(np.bincount(dataset[n]["tokens"]).argmax())] for n in range(len(dataset)))
    return [counts[fruit] / len(dataset) for fruit in WEIGHTS]


def config_from(arguments):
    """The data's config and the validation sets' names, by the rules of Megatron-LM's arguments.py."""
    parser = argparse.ArgumentParser()
    for flag in ("data-path", "train-data-path", "valid-data-path"):
        parser.add_argument(f"--{flag}", nargs="*")
    for flag in ("split", "per-split-data-args-path", "eval-iters"):
        parser.add_argument(f"--{flag}")
    for flag in ("multiple-validation-sets", "full-validation"):
        parser.add_argument(f"--{flag}", action="store_true")
    parser.add_argument("--validation-set-names", nargs="+")
    given = parser.parse_args(shlex.split(arguments))
    lists = [given.train_data_path, given.valid_data_path, None]
    if given.per_split_data_args_path:
        lists = json.loads(Path(given.per_split_data_args_path).read_text()).values()
    config = {key: getattr(given, key) for key in ("split", "multiple_validation_sets", "full_validation")}
    config |= {"blend": get_blend_from_list(given.data_path), "blend_per_split": list(map(get_blend_from_list, lists))}
    return config, given.validation_set_names


def test_indexed_dataset_reads_every_document(project):
    dataset = IndexedDataset(project.source(project.write("a.jsonl", texts(200))).train[0])
    assert [dataset[n].tolist() for n in range(len(dataset))] == expected_ids(texts(200))
    assert dataset.document_indices.tolist() == list(range(201))


@pytest.mark.parametrize("part_bytes", [128 << 30, 5000])
def test_the_blend_builder_draws_the_sources_in_their_weights(project, small_chunks, monkeypatch, part_bytes):
    monkeypatch.setattr(LIMITS, "part_bytes", part_bytes)
    result = project.run(*fruit_sources(project))
    assert (len(result.sources[0].train) > 1) == (part_bytes == 5000)
    _, path, _, split, *rest = shlex.split(result.trainer_arguments["megatron"])
    blend = get_blend_from_list(Path(path).read_text().split())
    train, valid, _ = build([1000, 0, 0], blend=blend, split=split, mid_level_dataset_surplus=0.5)
    assert drawn_shares(train) == pytest.approx([0.6, 0.3, 0.1], abs=0.01)
    assert (valid, rest) == (None, ["--eval-iters", "0"])
    assert sum(len(prefix.indices) for prefix in train.datasets) == 1200


@pytest.mark.parametrize("store", ["store", "a store"])
def test_a_split_that_the_blend_states_is_printed(project, store):
    result = project.run(*fruit_sources(project), trainer={"split": "90,10,0"}, store=store)
    assert "eval" not in result.trainer_arguments["megatron"] + result.trainer_arguments["modelopt"]
    assert "validation.eval_iters=32" in result.trainer_arguments["megatron_bridge"]
    flag, *words, _, split = shlex.split(result.trainer_arguments["megatron"])
    blend = get_blend_from_list(words if flag == "--data-path" else Path(*words).read_text().split())
    _, valid, _ = build([1000, 20, 0], blend=blend, split=split, mid_level_dataset_surplus=0.5)
    assert [len(prefix.indices) for prefix in valid.datasets] == [40, 40, 40]


def test_the_printed_surplus_keeps_a_heavy_prefix_from_being_overdrawn(project):
    light = [{"path": project.write(f"{n}.jsonl", texts(9, f"light{n}")), "weight": 1} for n in range(19)]
    heavy = {"path": project.write("heavy.jsonl", [f" apple {n}" + " apple" * 5 for n in range(1000)]), "weight": 181}
    result = project.run(heavy, *light, target_tokens=110 * 64, trainer={"seq_length": 64})
    _, path, _, split, *_, flag, surplus = shlex.split(result.trainer_arguments["megatron"])
    assert flag == "--mid-level-dataset-surplus"
    assert f"dataset.mid_level_dataset_surplus={surplus}" in result.trainer_arguments["megatron_bridge"]
    config = {"blend": get_blend_from_list(Path(path).read_text().split()), "split": split}
    with pytest.raises(IndexError):
        build([105, 0, 0], **config)
    assert len(build([105, 0, 0], **config, mid_level_dataset_surplus=float(surplus))[0]) >= 105


def test_per_split_json_builds_training_and_validation(project):
    result = project.run(*fruit_sources(project), target_tokens=12_000, validation={"documents": 10}, store="a store")
    splits = json.loads(Path(shlex.split(result.trainer_arguments["megatron"])[1]).read_text())
    train, valid, test = build(
        [1000, 200, 0], blend_per_split=[get_blend_from_list(splits[name]) for name in ("train", "valid", "test")]
    )
    assert drawn_shares(train) == pytest.approx([0.6, 0.3, 0.1], abs=0.01) == drawn_shares(valid)
    assert test is None


def test_each_named_validation_set_is_its_sources(project):
    names = ["-red apples", "lemon", "red_apples"]
    sources = [source | {"name": name} for source, name in zip(fruit_sources(project), names, strict=True)]
    result = project.run(*sources, validation={"documents": 10})
    config, names = config_from(result.trainer_arguments["megatron_loss_per_source"])
    train, valid, _ = build([1000, None, 0], **config)
    assert drawn_shares(train) == pytest.approx([0.6, 0.3, 0.1], abs=0.01)
    assert dict(zip(names, map(drawn_shares, valid), strict=True)) == {
        "red_apples-2": [1, 0, 0],
        "lemon": [0, 1, 0],
        "red_apples": [0, 0, 1],
    }


def test_a_validation_set_in_several_pairs_has_a_name_for_each(project, small_chunks, monkeypatch):
    monkeypatch.setattr(LIMITS, "part_bytes", 5000)
    result = project.run(project.write("a.jsonl", texts(600)), validation={"documents": 300})
    config, names = config_from(result.trainer_arguments["megatron_loss_per_source"])
    assert len(set(names)) == len(names) == len(build([10, None, 0], **config)[1]) > 1


def test_a_validation_file_that_sources_share_is_evaluated_once(project):
    result = project.run(*fruit_sources(project)[:2], validation={"path": project.write("held.jsonl", texts(20))})
    config, names = config_from(result.trainer_arguments["megatron_loss_per_source"])
    assert (names, config["blend_per_split"][1]) == (["apple_and_lemon"], (result.sources[0].valid, None))


@pytest.mark.parametrize("validation", [None, {"documents": 10}])
def test_the_lists_of_a_remote_output_go_on_the_command_line(project, validation):
    keys = {"output_dir": f"memory://{project.root.name}/out", "store": str(project.store), "validation": validation}
    result = project.run(*fruit_sources(project), **keys)
    assert "memory://" not in result.trainer_arguments["megatron"]
    assert ("megatron_loss_per_source" in result.trainer_arguments) == bool(validation)
    config, _ = config_from(result.trainer_arguments["megatron"])
    train, valid, _ = build([1000, 20 if validation else 0, 0], mid_level_dataset_surplus=0.5, **config)
    assert drawn_shares(train) == pytest.approx([0.6, 0.3, 0.1], abs=0.01)
    assert len(valid) >= 20 if validation else valid is None


@pytest.mark.slow
def test_a_store_on_s3_is_read_with_the_printed_flags_and_a_warning(project, s3, monkeypatch):
    monkeypatch.setattr(LIMITS, "megatron_s3_read_bytes", 1000)
    store = loopback.seeded(project, "s3://bucket/store")
    result = project.run(
        fruit_sources(project)[0], store=store, output_dir="s3://bucket/out", trainer={"seq_length": 44}
    )
    flags, _, remote_flags = result.trainer_arguments["megatron"].partition(" --no-mmap-bin-files ")
    assert remote_flags == "--object-storage-cache-path idx-cache --data-cache-path data-cache"
    [prefix], _ = config_from(flags)[0]["blend"]
    dataset = IndexedDataset(prefix, mmap=False, object_storage_config=ObjectStorageConfig(str(project.root / "idx")))
    assert [dataset[7].tolist()] == expected_ids([" apple" * 20 + " 7"])
    # A sample of 44 tokens touches 3 documents of 22. Each costs a block, unless it is in the one of 17.6 that is held.
    [warning] = result.warnings
    assert "about 2.8 kB for each sample of 44 tokens" in warning and "`tokenblend copy DIR DEST`" in warning


@pytest.mark.parametrize("validation", [None, {"documents": 10}])
def test_the_lines_for_bridge_and_neox_hold_the_same_blend(project, validation):
    result = project.run(*fruit_sources(project), validation=validation, store="my, [store]" if validation else None)
    flag, preset, *overrides = shlex.split(result.trainer_arguments["megatron_bridge"])
    assert (flag, preset) == ("--dataset", "megatron-indexed")
    pairs = (word.removeprefix("dataset.").split("=", 1) for word in overrides)
    config = {key: yaml.safe_load(value) for key, value in pairs}  # for these values, Hydra's grammar is YAML's
    evaluation = config.pop("validation.eval_iters"), config.pop("validation.eval_interval", None)
    assert evaluation == ((32, 500) if validation else (0, None))
    train, valid, _ = build([1000, 20 if validation else 0, 0], mid_level_dataset_surplus=0.5, **config)
    assert drawn_shares(train) == pytest.approx([0.6, 0.3, 0.1], abs=0.01)
    neox = yaml.safe_load(result.trainer_arguments["gpt_neox"])
    if not validation:
        assert (valid, neox) == (None, None) and "Add `validation" in result.trainer_arguments["gpt_neox"]
        return
    assert len(valid) >= 20
    for split in ("train", "valid", "test"):
        held = [one.train if split == "train" else one.valid for one in result.sources]
        assert neox[f"{split}_data_paths"] == [prefix for [prefix] in held]
        assert neox[f"{split}_data_weights"] == [0.6, 0.3, 0.1]


def test_modelopt_draws_the_blend_and_is_kept_from_evaluating_on_its_tail(project):
    result = project.run(*fruit_sources(project), validation={"documents": 10}, store="a store", trainer={"seed": 7})
    flag, *words = shlex.split(result.trainer_arguments["modelopt"])
    assert (flag, words[6:]) == ("--data_paths", ["--eval_iters", "0", "--seed", "7"])
    train, _, _ = build([1000, 0, 0], blend=get_blend_from_list(words[:6]), split="99,1,0")
    assert drawn_shares(train) == pytest.approx([0.6, 0.3, 0.1], abs=0.01)


def test_documents_of_several_sequences_are_imported_and_merged(project):
    builder = IndexedDatasetBuilder(str(project.root / "theirs.bin"), np.int32)
    builder.add_document([1, 2, 3, EOS], [1, 3])
    builder.add_document([], [])
    builder.add_document([4, EOS], [2])
    builder.finalize(str(project.root / "theirs.idx"))
    source = project.source({"path": "theirs", "format": "megatron", "tokenized_with": project.tokenizers.folder(GPT2)})
    assert (ids_of(source), source.dropped) == ([[1, 2, 3, EOS], [4, EOS]], {"empty": 1})
    assert project.cli("merge", "theirs", source.train[0], "--output", "both").returncode == 0
    both = IndexedDataset(str(project.root / "both"))
    assert [both[n].tolist() for n in range(len(both))] == [[1], [2, 3, EOS], [4, EOS], [1, 2, 3, EOS], [4, EOS]]
    assert both.document_indices.tolist() == [0, 2, 2, 3, 4, 5]


def test_offsets_past_4_gib(tmp_path):
    lengths = np.array([2**30] * 3 + [3], np.int32)
    with open(tmp_path / "big.idx", "wb") as index, open(tmp_path / "big.bin", "wb") as sparse:
        megatron.write_document_index(index, "<u2", megatron.in_blocks(lengths))
        sparse.seek(6 << 30)
        sparse.write(np.array([7, 8, 9], "<u2").data)
    theirs, ours = IndexedDataset(str(tmp_path / "big")), Prefix(str(tmp_path / "big"))
    assert theirs[3].tolist() == ours.document(3).ids.tolist() == [7, 8, 9]
    (tmp_path / "big.bin").unlink()


def test_stages_share_no_document_and_serve_the_same_validation(project):
    sources = [project.write(f"{name}.jsonl", texts(400, name)) for name in ("web", "math")]
    stages = [
        {"name": "main", "target_tokens": 12_800},
        {"name": "late", "target_tokens": 6400, "weights": {"math": 4}},
    ]
    served, validation = [], []
    for stage, samples in zip(
        project.run(*sources, stages=stages, validation={"documents": 9}).stages, (200, 100), strict=True
    ):
        train, valid, _ = build([samples, 10, 0], **config_from(stage.trainer_arguments["megatron"])[0])
        text = reference().batch_decode([train[number]["tokens"].tolist() for number in range(samples)])
        served.append(set(re.findall(r"<\|endoftext\|>(\w+ \d+) ", "\n".join(text))))
        validation.append([valid[number]["tokens"].tolist() for number in range(10)])
    assert len(served[0]) > 150 and len(served[1]) > 75 and not served[0] & served[1]
    assert validation[0] == validation[1]
