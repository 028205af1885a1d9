"""Each export, read back as its trainer reads it."""

import glob
import itertools
import json
import shlex
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import yaml

from support import EOS, expected_ids, ids_of, reference, texts
from support.trainers import bridge_packs, llmc_tokens, llmq_chunks, llmq_file
from tokenblend.limits import LIMITS

PAIRS = [{"q": f"Question {n}?", "a": text.strip()} for n, text in enumerate(texts(300, "answer", words=12))]
PAIR_IDS = expected_ids(f"{pair['q']}\n{pair['a']}" for pair in PAIRS)
RESPONSE_IDS = expected_ids(pair["a"] for pair in PAIRS)


def files(project, pattern):
    found = sorted((project.out / "current").glob(pattern))
    assert found
    return found


def split_after(tokens, end=EOS):
    cuts = [0, *(position + 1 for position, token in enumerate(tokens) if token == end)]
    assert cuts[-1] == len(tokens)
    return [tokens[a:b] for a, b in itertools.pairwise(cuts)]


def two_sources(project, counts=(2500, 1500)):
    return [
        {"path": project.write(f"{tag}.jsonl", texts(count, tag)), "weight": weight}
        for tag, count, weight in zip("ab", counts, (3, 1), strict=True)
    ]


def pairs(project):
    return {"path": project.write("pairs.jsonl", PAIRS), "prompt_field": "q", "response_field": "a"}


@pytest.mark.parametrize("header", ["gpt2", "llama3"])
def test_llmc_holds_exactly_the_documents_with_the_delimiter_first(project, header):
    options = {"header": header, "shard_tokens": 20_000, "name": "my.blend"}
    result = project.run(
        *two_sources(project), target_tokens=100_000, validation={"documents": 30}, outputs={"llmc": options}
    )
    shards = files(project, "llmc/*_train_*")
    assert [shard.name for shard in files(project, "llmc/*")] == [
        *(f"my.blend_train_00000{n}.bin" for n in range(1, 6)),
        "my.blend_val_000000.bin",
    ]
    assert [len(llmc_tokens(shard)) for shard in shards] == [20_000] * 4 + [result.tokens - 80_000]
    assert shards[0].read_bytes()[4] == (1 if header == "gpt2" else 7)
    for split, paths in (("train", shards), ("valid", files(project, "llmc/*_val_*"))):
        tokens = [token for path in paths for token in llmc_tokens(path)]
        assert tokens[0] == EOS
        assert sorted(split_after([*tokens[1:], EOS])) == sorted(
            ids for source in result.sources for ids in ids_of(source, split)
        )


@pytest.mark.slow
def test_llmc_starts_documents_with_the_bos_of_a_tokenizer_that_adds_one(project):
    name = "FacebookAI/roberta-base"
    project.run(project.write("a.jsonl", ["one two"]), tokenizer=name, outputs=["llmc"])
    assert llmc_tokens(*files(project, "llmc/*")) == reference(name).encode("one two")[:-1]


def test_every_stretch_has_the_mix_and_a_short_source_repeats_evenly(project):
    result = project.run(*two_sources(project, (5000, 400)), target_tokens=200_000, outputs=["llmq"])
    tokens, bits, vocabulary = llmq_file(*files(project, "llmq/train-000.bin"))
    assert (bits, vocabulary) == (None, 50_257)
    documents, b = split_after(tokens), reference().encode("b")[0]
    from_b = np.repeat([ids[0] == b for ids in documents], list(map(len, documents)))
    assert all(abs(stretch.mean() - 0.25) < 0.01 for stretch in np.array_split(from_b, 20))
    assert sorted(ids for ids in documents if ids[0] != b) == sorted(ids_of(result.sources[0]))
    repeats, epochs = Counter(tuple(ids) for ids in documents if ids[0] == b), result.sources[1].epochs
    assert len(repeats) == 400 and set(repeats.values()) == {int(epochs), int(epochs) + 1} and epochs > 2
    numbers = [int(reference().decode(ids).split()[1]) for ids in documents if ids[0] != b]
    assert abs(np.corrcoef(numbers, range(len(numbers)))[0, 1]) < 0.1


def test_without_a_budget_every_document_is_exported(project):
    project.run(*two_sources(project, (100, 100)), outputs=["llmq"])
    documents = split_after(llmq_file(*files(project, "llmq/*"))[0])
    assert set(map(tuple, documents)) == set(map(tuple, expected_ids(texts(100, "a") + texts(100, "b"))))
    a, b = two_sources(project, (100, 100))
    assert "`max_epochs`" in project.error(a, b | {"weight": 1e-6}, outputs=["llmq"])


def test_the_order_depends_on_the_seed_and_not_on_names_or_positions(project):
    def exported(*sources, **keys):
        project.run(*sources, outputs=["llmq"], **keys)
        return files(project, "llmq/*")[0].read_bytes()

    a, b = two_sources(project, (300, 100))
    assert exported(a, b) == exported(b | {"name": "z"}, a) != exported(a, b, seed=1)


@pytest.mark.parametrize("format", ["llmc", "llmq"])
def test_a_document_longer_than_a_shard_is_written_whole(project, format):
    result = project.run(project.write("a.jsonl", ["word " * 5200]), outputs={format: {"shard_tokens": 1000}})
    lengths = [
        len(llmc_tokens(path) if format == "llmc" else llmq_file(path)[0]) for path in files(project, f"{format}/*")
    ]
    assert lengths == [1000] * 4 + [result.tokens - 4000]


def test_llmq_trains_on_exactly_the_responses(project):
    project.run(pairs(project), outputs=["llmq"])
    [path] = files(project, "llmq/*")
    tokens = llmq_file(path)[0]
    [(_, targets)] = llmq_chunks(path, len(tokens) - 1)
    assert sorted(split_after(tokens)) == sorted(PAIR_IDS)
    assert sorted(split_after([target for target in targets if target != -100])) == sorted(RESPONSE_IDS)


def test_llmq_padded_rows_line_up_and_the_last_is_reachable(project):
    result = project.run(pairs(project), outputs={"llmq": {"pad_to": 32, "shard_tokens": 3000}})
    rows = [row for path in files(project, "llmq/train-*") for row in llmq_chunks(path, 32)]
    found = sorted((inputs, [target for target in targets if target != -100]) for inputs, targets in rows)
    prompts = [len(ids) - len(response) for ids, response in zip(PAIR_IDS, RESPONSE_IDS, strict=True)]
    assert found == sorted(
        ((ids + [EOS] * 32)[:32], ids[prompt:32]) for ids, prompt in zip(PAIR_IDS, prompts, strict=True)
    )
    cut = sum(len(ids) > 32 for ids in PAIR_IDS)
    assert cut and any(f"{cut} truncated" in warning for warning in result.warnings)


def test_packed_parquet_holds_each_example_once_and_trains_on_the_responses(project):
    project.run(pairs(project), outputs=["packed_parquet"], trainer={"seq_length": 256}, validation={"documents": 10})
    packs = [
        pack
        for name in ("train", "valid")
        for pack in bridge_packs(*files(project, f"packed_parquet/{name}-000.idx.parquet"))
    ]
    assert sorted(example for pack in packs for example in pack) == sorted(zip(PAIR_IDS, RESPONSE_IDS, strict=True))
    filled = [sum(len(ids) - 1 for ids, _ in pack) for pack in packs]
    efficiency = project.manifest()["exports"]["packed_parquet"]["packing_efficiency"]
    assert max(filled) <= 256 and efficiency == pytest.approx(sum(filled) / 256 / len(packs)) and efficiency > 0.93


def test_packed_parquet_pads_each_example_to_the_multiple_with_masked_eos(project):
    result = project.run(pairs(project), outputs={"packed_parquet": {"seq_length": 256, "pad_seq_to_mult": 8}})
    packs = list(bridge_packs(*files(project, "packed_parquet/*.parquet")))
    padded = [ids + [EOS] * (-(len(ids) - 1) % 8) for ids in PAIR_IDS]
    assert sorted(example for pack in packs for example in pack) == sorted(zip(padded, RESPONSE_IDS, strict=True))
    assert max(sum(len(ids) - 1 for ids, _ in pack) for pack in packs) <= 256
    assert result.exports["packed_parquet"].tokens == sum(map(len, PAIR_IDS))


def bridge_overrides(result):
    pairs = (word.split("=", 1) for word in shlex.split(result.trainer_arguments["packed_parquet"]))
    return {key.rpartition(".")[2]: yaml.safe_load(value) for key, value in pairs}  # here Hydra's grammar is YAML's


def test_bridges_overrides_lead_to_the_files_and_away_from_the_recipes_data(project, monkeypatch):
    monkeypatch.setattr(LIMITS, "packing_tokens", 1)
    monkeypatch.setattr(LIMITS, "packings_per_file", 2)
    options = {"packed_parquet": {"seq_length": 40, "pad_seq_to_mult": 4}}
    result = project.run(pairs(project), outputs=options, validation={"documents": 9}, output_dir="my [out]")
    overrides, folder = bridge_overrides(result), Path(result.output_dir, "versions", result.version, "packed_parquet")
    train, valid = (sorted(glob.glob(overrides[f"packed_{key}_data_path"])) for key in ("train", "val"))
    assert len(train) > 1 and train + valid == sorted(map(str, folder.glob("*.parquet")))
    assert valid == [f"{folder}/valid-000.idx.parquet"]
    assert overrides["do_validation"] and overrides["eval_iters"] and overrides["eval_interval"]
    assert (overrides["hf_dataset"], overrides["max_train_samples"], overrides["do_test"]) == (None, None, False)
    assert (overrides["seq_length"], overrides["packed_sequence_size"], overrides["pad_seq_to_mult"]) == (40, 40, 4)
    for path, sizes in zip(train + valid, json.loads(Path(overrides["packed_metadata_path"]).read_text()), strict=True):
        packs = [[len(ids) - 1 for ids, _ in pack] for pack in bridge_packs(path)]
        assert sizes == {
            "max_samples_per_bin": max(map(len, packs)),
            "dataset_max_seqlen": max(map(max, packs)),
            "min_packed_seqlen": min(map(sum, packs)),
        }
    overrides = bridge_overrides(project.run(pairs(project), outputs=options))
    assert (overrides["do_validation"], overrides["eval_iters"]) == (False, 0)


def test_text_beside_masked_sources_is_trained_on_whole(project):
    project.run(pairs(project), project.write("a.jsonl", texts(200)), outputs={"packed_parquet": {"seq_length": 512}})
    examples = {
        tuple(ids): labels for pack in bridge_packs(*files(project, "packed_parquet/*.parquet")) for ids, labels in pack
    }
    assert all(examples[tuple(ids)] == ids[1:] for ids in expected_ids(texts(200)))


@pytest.mark.slow
def test_llmc_keeps_the_end_of_a_conversation_and_a_shared_validation_file_comes_once(project):
    name, template = "FacebookAI/roberta-base", "{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"
    paths = [project.write(f"{tag}.jsonl", [{"text": [{"role": "assistant", "content": tag}]}]) for tag in "abv"]
    keys = {"chat_template": template, "loss_mask": False, "validation": {"path": paths[2]}}
    project.run(*paths[:2], tokenizer=name, outputs=["llmc"], **keys)
    assert llmc_tokens(*files(project, "llmc/*_val_*")) == reference(name).encode("v")
