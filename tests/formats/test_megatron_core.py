"""megatron-core's own loaders on our output."""

import json
import shlex
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
from megatron.core.datasets.indexed_dataset import IndexedDataset, IndexedDatasetBuilder
from megatron.core.datasets.utils import get_blend_from_list

from support import EOS, GPT2, expected_ids, ids_of, reference, texts
from tokenblend.formats import megatron
from tokenblend.formats.prefix import Prefix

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


def test_indexed_dataset_reads_every_document(project):
    dataset = IndexedDataset(project.source(project.write("a.jsonl", texts(200))).train[0])
    assert [dataset[n].tolist() for n in range(len(dataset))] == expected_ids(texts(200))
    assert dataset.document_indices.tolist() == list(range(201))


@pytest.mark.parametrize("part_bytes", [128 << 30, 5000])
def test_the_blend_builder_draws_the_sources_in_their_weights(project, small_chunks, monkeypatch, part_bytes):
    monkeypatch.setattr("tokenblend.store.pieces.PART_BYTES", part_bytes)
    result = project.run(*fruit_sources(project))
    assert (len(result.sources[0].train) > 1) == (part_bytes == 5000)
    _, path, _, split = shlex.split(result.trainer_arguments["megatron"])
    blend = get_blend_from_list(Path(path).read_text().split())
    train, valid, _ = build([1000, 20, 0], blend=blend, split=split, mid_level_dataset_surplus=0.5)
    assert drawn_shares(train) == pytest.approx([0.6, 0.3, 0.1], abs=0.01)
    assert len(valid) >= 20


def test_per_split_json_builds_training_and_validation(project):
    result = project.run(*fruit_sources(project), target_tokens=12_000, validation={"documents": 10}, store="a store")
    splits = json.loads(Path(shlex.split(result.trainer_arguments["megatron"])[1]).read_text())
    train, valid, test = build(
        [1000, 200, 0], blend_per_split=[get_blend_from_list(splits[name]) for name in ("train", "valid", "test")]
    )
    assert drawn_shares(train) == pytest.approx([0.6, 0.3, 0.1], abs=0.01) == drawn_shares(valid)
    assert test is None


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
        megatron.write_document_index(index, "<u2", lengths)
        sparse.seek(6 << 30)
        sparse.write(np.array([7, 8, 9], "<u2").data)
    theirs, ours = IndexedDataset(str(tmp_path / "big")), Prefix(str(tmp_path / "big"))
    assert theirs[3].tolist() == ours.document(3).ids.tolist() == [7, 8, 9]
    (tmp_path / "big.bin").unlink()
