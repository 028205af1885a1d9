"""The nanotron export, through datatrove's loader and the printed config."""

import glob
import os
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import yaml
from datatrove.utils.dataset import DatatroveFolderDataset
from transformers import AutoTokenizer

from support import EOS, GPT2, expected_ids, ids_of, reference, run_steps, texts
from tokenblend.export.batches import Vocabulary


def dataset_config(result):
    """The dataset's keys, after the checks of nanotron's config.py."""
    config = yaml.safe_load(result.trainer_arguments["nanotron"])
    [stage] = config["data_stages"]
    dataset = stage["data"]["dataset"]
    [folder] = dataset["dataset_folder"]
    for path in glob.glob(os.path.join(folder, "*.metadata")):
        assert Path(path).read_text().splitlines()[0].split("|") == [
            dataset["tokenizer_name"],
            str(dataset["token_size_in_bytes"]),
        ]
    assert config["tokenizer"]["tokenizer_name_or_path"] == dataset["tokenizer_name"]
    assert (stage["start_training_step"], dataset["dataset_weights"]) == (1, [1.0])
    return dataset


def loader(folder, seq_len, token_size=2):
    return DatatroveFolderDataset(folder, seq_len, "*.ds", False, token_size, return_positions=True)


def stored(folder, dtype="<u2"):
    """The documents of each file, by its index."""
    for path in sorted(Path(folder).glob("*.ds")):
        ids, ends = np.fromfile(path, dtype), np.fromfile(f"{path}.index", "<u8").astype(int)
        assert int(Path(f"{path}.metadata").read_text().splitlines()[1]) == len(ids) == ends[-1]
        yield [document.tolist() for document in np.split(ids, ends[:-1])]


def test_the_loader_serves_the_shuffled_mix_with_its_repeats_and_without_validation(project):
    sources = [
        {"path": project.write(f"{tag}.jsonl", texts(count, tag)), "weight": weight}
        for tag, count, weight in (("a", 1200, 3), ("b", 110, 1))
    ]
    keys = {"target_tokens": 50_000, "validation": {"documents": 10}, "trainer": {"seq_length": 63}}
    result = project.run(*sources, outputs={"nanotron": {"shard_tokens": 20_000}}, **keys)
    [folder] = dataset_config(result)["dataset_folder"]
    files, dataset = list(stored(folder)), loader(folder, 63)
    windows = []
    for documents in files:
        pairs = [(id, position) for document in documents for position, id in enumerate(document)]
        windows += [pairs[start : start + 64] for start in range(0, len(pairs) - 63, 64)]
    assert len(files) == 3 and f"{len(dataset)} samples of 63 tokens" in result.trainer_arguments["nanotron"]
    for number, window in zip(range(len(dataset)), windows, strict=True):
        assert dataset[number]["input_ids"].tolist() == [id for id, _ in window]
        # Positions restart with each document, and with each sample.
        assert dataset[number]["positions"].tolist() == [min(n, position) for n, (_, position) in enumerate(window)]

    documents, b = [document for file in files for document in file], reference().encode("b")[0]
    from_a, from_b = ([ids for ids in documents if (ids[0] == b) == is_b] for is_b in (False, True))
    assert sorted(from_a) == sorted(ids_of(result.sources[0]))
    assert {*map(tuple, documents)} < {*map(tuple, expected_ids(texts(1200, "a") + texts(110, "b")))}
    repeats, epochs = Counter(map(tuple, from_b)), result.sources[1].epochs
    assert len(repeats) == 100 and set(repeats.values()) == {int(epochs), int(epochs) + 1} and epochs > 2
    assert all(abs(np.mean([ids[0] == b for ids in file for _ in ids]) - 0.25) < 0.01 for file in files)
    numbers = [int(reference().decode(ids).split()[1]) for ids in from_a]
    assert abs(np.corrcoef(numbers, range(len(numbers)))[0, 1]) < 0.15
    [held_out] = stored(Path(folder).with_name("valid"))
    assert sorted(held_out) == sorted(ids for source in result.sources for ids in ids_of(source, "valid"))
    assert not result.warnings[1:] and "repeats" in result.warnings[0]


def test_a_large_vocabulary_has_4_bytes_an_id(project, monkeypatch):
    monkeypatch.setattr("tokenblend.export.job.Vocabulary", lambda _, *rest: Vocabulary(2**16 + 1, *rest))
    result = project.run(project.write("a.jsonl", ["one two three"]), outputs=["nanotron"])
    assert dataset_config(result)["token_size_in_bytes"] == 4
    [metadata] = project.out.glob("current/nanotron/train/*.metadata")
    assert metadata.read_text() == f"{project.tokenizers.folder()}|4\n4\n4.00 T"
    assert [loader(str(metadata.parent), 3, 4)[0]["input_ids"].tolist()] == expected_ids(["one two three"])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["hub id", "revision", "tokenizer.json", "folder with a |"])
def test_nanotron_can_load_the_tokenizer_however_the_blend_names_it(project, kind):
    folder = shutil.copytree(project.tokenizers.folder(), project.root / kind) if "|" in kind else None
    name = {
        "hub id": GPT2,
        "revision": f"{GPT2}@main",
        "tokenizer.json": f"{project.tokenizers.folder()}/tokenizer.json",
    }.get(kind, str(folder))
    blend = project.blend(project.write("a.jsonl", ["one two three"]), outputs=["nanotron"])
    config = dataset_config(run_steps(blend, tokenizer=name))
    tokenizer = AutoTokenizer.from_pretrained(config["tokenizer_name"])
    assert (len(tokenizer), tokenizer.eos_token_id) == (config["vocab_size"], EOS)
    assert (config["tokenizer_name"] == name) == (kind == "hub id")
    assert [loader(*config["dataset_folder"], 3)[0]["input_ids"].tolist()] == expected_ids(["one two three"])


def test_the_run_warns_of_lost_masks_unread_ends_and_a_path_like_a_pattern(project):
    data = {"path": project.write("a.jsonl", texts(20)), "prompt_field": "text", "response_field": "text"}
    result = project.run(data, outputs=["nanotron"], trainer={"seq_length": 999}, output_dir="[out]")
    assert "fails on a path with" in result.trainer_arguments["nanotron"]
    assert f"{result.tokens % 1000} of {result.tokens:,} training tokens" in result.warnings[1]
    assert "The nanotron files cannot carry the loss mask" in result.warnings[0]
