"""`tokenblend.load`, against tokens that are read without tokenblend's reader."""

import itertools
import json
import os
import pickle
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import tokenblend
from support import ROOT, SMOL, Project, ids_of, reference, sweep_steps, texts
from tokenblend import TokenblendError
from tokenblend.limits import LIMITS

LENGTH = 128
CHAT = [
    {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}
    for question, answer in zip(texts(40, "ask", 9), texts(40, "say", 9), strict=True)
]


@pytest.fixture(scope="module")
def blend(tmp_path_factory, tokenizers):
    """`web` is capped, `small` repeats, and `chat` has a mask."""
    project = Project(tmp_path_factory.mktemp("load"), tokenizers)
    result = project.run(
        {"path": project.write("web.jsonl", texts(400, "web")), "weight": 6},
        {"path": project.write("small.jsonl", texts(30, "small")), "weight": 3},
        {"path": project.write("chat.jsonl", CHAT), "content_field": "messages"},
        tokenizer=SMOL,
        target_tokens=16_000,
        validation={"documents": 5},
    )
    return project.out, result.sources


def pieces_of(source, split="train", length=LENGTH):
    """A source's documents as ids and labels, in pieces if they are text."""
    documents = ids_of(source, split)
    masks = [Path(f"{prefix}.mask") for prefix in getattr(source, split)]
    if not masks[0].exists():
        cuts = (np.minimum(range(length, len(ids), length), len(ids) - 2).astype(int) for ids in documents)
        pieces = (piece for ids, own in zip(documents, cuts, strict=True) for piece in np.split(np.array(ids), own))
        return [(tuple(ids.tolist()),) * 2 for ids in pieces]
    mask = iter(np.concatenate([np.fromfile(one, np.uint8) for one in masks]))
    return [(tuple(ids), tuple(id if next(mask) else -100 for id in ids)) for ids in documents]


def pieces_in(samples, source_id=None):
    """The documents and pieces that samples hold, without the padding."""
    pieces = []
    for sample in (one for one in samples if source_id in (None, one["source_id"])):
        ids, labels, positions = (sample[name].tolist() for name in ("input_ids", "labels", "position_ids"))
        end = max(place for place, label in enumerate(labels) if label != -100) + 1
        end += ids[end : end + 1] == reference(SMOL).encode("\n")  # it follows a conversation's last turn
        assert set(ids[end - 1 :]) == {ids[end - 1]}
        starts = [place for place, position in enumerate(positions) if position == 0]
        assert positions == [at for a, b in itertools.pairwise([*starts, len(ids)]) for at in range(b - a)]
        pieces += [(tuple(ids[a:b]), tuple(labels[a:b])) for a, b in itertools.pairwise([*starts, end])]
    return pieces


def rows(samples, source_id=None):
    return [
        (tuple(one["input_ids"].tolist()), tuple(one["labels"].tolist()))
        for one in samples
        if source_id in (None, one["source_id"])
    ]


def test_training_has_the_weights_and_repeats_nothing_early(blend):
    out, sources = blend
    dataset = tokenblend.load(out, seq_length=LENGTH)
    samples = list(dataset)
    assert {one[name].dtype for one in samples for name in ("input_ids", "labels", "position_ids")} == {np.dtype("i8")}
    assert Counter(dataset.sources[one["source_id"]] for one in samples) == dataset.samples_by_source
    for stretch in np.array_split([one["source_id"] for one in samples], 4):
        expected = np.array(list(dataset.samples_by_source.values())) / 4
        assert abs(np.bincount(stretch) - expected).max() < 3
    assert sources[1].epochs > 2
    for number, (source, share) in enumerate(zip(sources, (9600, 4800, 1600), strict=True)):
        served, in_order = pieces_in(samples, number), pieces_of(source)
        assert sum(len(ids) for ids, _ in served) == pytest.approx(share, abs=LENGTH)
        for start in range(0, len(served), len(in_order)):
            assert not Counter(served[start : start + len(in_order)]) - Counter(in_order)
        assert served[:10] != in_order[:10]
    trained = reference(SMOL).decode([id for _, labels in rows(samples, 2) for id in labels if id != -100])
    assert "say" in trained and "ask" not in trained


def test_validation_gives_each_token_once(blend):
    out, sources = blend
    samples = list(tokenblend.load(out, "valid", seq_length=LENGTH))
    for number, source in enumerate(sources):
        assert sorted(pieces_in(samples, number)) == sorted(pieces_of(source, "valid"))


@pytest.mark.parametrize("weights", [(1, 1), (3, 1), (2, 1, 1)])
def test_every_rank_sees_the_mix(project, weights):
    sources = [{"path": project.write(f"{n}.jsonl", texts(400, f"{n}")), "weight": w} for n, w in enumerate(weights)]
    project.run(*sources, target_tokens=32_000)
    served = np.array([one["source_id"] for one in tokenblend.load(project.out, seq_length=8)])
    for ranks in (2, 3, 4, 6, 8, 16):
        for rank in range(ranks):
            shares = np.bincount(served[rank::ranks]) / len(served[rank::ranks])
            assert shares == pytest.approx(np.array(weights) / sum(weights), abs=0.1)


@pytest.mark.parametrize("split", ["train", "valid"])
def test_every_sample_has_a_label_even_if_prompts_fill_a_sample(project, caplog, split):
    pairs = [{"q": f"{n}" + " why" * 200, "a": f"It is {n}."} for n in range(12)]
    data = {"path": project.write("a.jsonl", pairs), "prompt_field": "q", "response_field": "a"}
    source = project.source(data, validation={"documents": 6})
    samples = list(tokenblend.load(project.out, split, seq_length=64))
    assert sorted(rows(samples)) == sorted((ids[-64:], labels[-64:]) for ids, labels in pieces_of(source, split))
    assert all((one["labels"][1:] != -100).sum() == 5 for one in samples)
    assert "only the end of 6 conversations" in caplog.text and "do not fit" not in caplog.text
    project.run(data, validation={"documents": 6}, overlong="truncate")
    with pytest.raises(TokenblendError, match="trainable token within 64 tokens"):
        tokenblend.load(project.out, split, seq_length=64)


def test_cutting_much_of_the_responses_is_named(project, caplog):
    pairs = [{"q": f"{n}", "a": "so" + " so" * 98} for n in range(12)]
    project.run({"path": project.write("a.jsonl", pairs), "prompt_field": "q", "response_field": "a"})
    assert len(tokenblend.load(project.out, seq_length=62)) == 12
    assert "a: 40% of its trainable tokens do not fit samples of 62 tokens" in caplog.text


def test_a_validation_file_that_sources_share_is_served_once(project):
    paths = [project.write(f"{name}.jsonl", texts(9, name)) for name in ("a", "b", "held")]
    result = project.run(*paths[:2], validation={"path": paths[2]})
    samples = tokenblend.load(project.out, "validation", seq_length=LENGTH)
    assert sum((one["labels"] != -100).sum() for one in samples) == result.sources[0].valid_tokens


def test_the_seed_alone_decides_the_order(blend):
    first, again, other = (tokenblend.load(blend[0], seq_length=LENGTH, seed=seed) for seed in (1, 1, np.int64(2)))
    assert rows(again[index] for index in np.arange(-1, -len(first) - 1, -1)) == rows(first)[::-1]
    assert rows(first) != rows(other)
    assert len(pickled := pickle.dumps(first)) < 4000 and rows(pickle.loads(pickled)) == rows(first)


def test_stages_share_their_validation_and_no_training_text(project):
    web, math = (project.write(f"{name}.jsonl", texts(300, name)) for name in ("web", "math"))
    stages = [{"name": name, "target_tokens": 3200, "weights": {"math": n}} for n, name in enumerate(("main", "end"))]
    result = project.run(web, math, stages=stages, validation={"documents": 3})
    main, end = (tokenblend.load(project.out, seq_length=LENGTH, stage=name) for name in ("main", "end"))
    assert (list(main.samples_by_source), list(end.samples_by_source)) == (["web"], ["web", "math"])
    assert not set(pieces_in(main)) & set(pieces_in(end))
    for dataset, stage in zip((main, end), result.stages, strict=True):
        for number, source in enumerate(one for one in stage.sources if one.train):
            assert sorted(pieces_in(dataset, number)) == sorted(pieces_of(source))
    valid = [tokenblend.load(project.out, "valid", seq_length=LENGTH, stage=name) for name in ("main", "end")]
    assert rows(valid[0]) == rows(valid[1]) and rows(valid[0], 1)
    for stage, message in ((None, "stage='main'"), ("mian", "Did you mean `main`")):
        with pytest.raises(TokenblendError, match=message):
            tokenblend.load(project.out, seq_length=LENGTH, stage=stage)


def test_the_trainers_seed_moves_the_order_of_training_and_nothing_else(project):
    def made(name, **trainer):
        keys = {"validation": {"documents": 9}, "outputs": ["megatron", "olmo_core"], "trainer": trainer}
        result = project.run(project.write("a.jsonl", texts(99)), output_dir=name, **keys)
        found = {"merged": result.sources[0].train}
        for split in ("train", "valid"):
            samples = tokenblend.load(result.output_dir, split, seq_length=LENGTH)
            found[f"load {split}"] = [sample["input_ids"].tolist() for sample in samples]
            [shard] = Path(result.output_dir).glob(f"current/olmo_core/**/{split}*.npy")
            found[f"export {split}"] = shard.read_bytes()
        return found, result.trainer_arguments

    (plain, plain_arguments), (seeded, arguments) = made("plain"), made("seeded", seed=7)
    assert [what for what in plain if plain[what] != seeded[what]] == ["load train", "export train"]
    assert sorted(plain["load train"]) == sorted(seeded["load train"])
    assert arguments["megatron"].endswith(" --seed 7") and "--seed" not in plain_arguments["megatron"]
    assert " dataset.random_seed=7" in arguments["megatron_bridge"] and arguments["gpt_neox"].endswith("\nseed: 7")


def test_a_variant_draws_its_own_share_of_the_tokens_that_a_sweep_shares(project):
    paths = [project.write(f"{name}.jsonl", texts(300, name)) for name in ("web", "math")]
    for variant in sweep_steps(project.blend(*paths, target_tokens=6400), 3).variants:
        dataset = tokenblend.load(variant.output_dir, seq_length=LENGTH)
        assert len(set(pieces_in(dataset))) == len(pieces_in(dataset))
        for number, name in enumerate(dataset.sources):
            tokens = sum(len(ids) for ids, _ in pieces_in(dataset, number))
            assert tokens == pytest.approx(6400 * variant.weights[name], abs=LENGTH)


def test_samples_come_from_all_of_a_sources_parts(project, small_chunks, monkeypatch):
    monkeypatch.setattr(LIMITS, "part_bytes", 4000)
    source = project.source(project.write("a.jsonl", texts(150)))
    assert len(source.train) > 2
    assert sorted(pieces_in(tokenblend.load(project.out, seq_length=LENGTH))) == sorted(pieces_of(source))


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "workers", "start"), [(1, 0, None), (2, 2, "fork"), (1, 1, "spawn")])
def test_torch_gives_the_same_batches_for_any_workers_and_ranks(blend, ranks, workers, start):
    import torch
    from torch.utils.data import DataLoader, DistributedSampler

    dataset = tokenblend.load(blend[0], seq_length=LENGTH)
    expected = rows(dataset)
    loaders = [
        DataLoader(
            dataset,
            batch_size=20 // ranks,
            sampler=DistributedSampler(dataset, ranks, rank, shuffle=False, drop_last=True),
            num_workers=workers,
            multiprocessing_context=start,
        )
        for rank in range(ranks)
    ]
    steps = list(zip(*loaders, strict=True))
    expected = expected[: len(expected) // ranks * ranks]
    assert len(steps) == -(-len(expected) // 20)
    assert steps[0][0]["document_ids"][0].tolist() == dataset[0]["document_ids"].tolist()
    assert {column.dtype for name, column in steps[0][0].items() if name != "document_ids"} == {torch.int64}
    for step, batches in enumerate(steps):
        served = [dict(zip(one, row, strict=True)) for one in batches for row in zip(*one.values(), strict=True)]
        assert sorted(rows(served)) == sorted(expected[20 * step : 20 * step + 20])


def test_it_imports_no_heavy_library(blend):
    code = "import sys, tokenblend; tokenblend.load(sys.argv[1], seq_length=8)[0]; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code, blend[0]], text=True).split()
    assert "tokenblend.tools.load" in modules
    assert not {"torch", "prefect", "transformers", "datasets", "pyarrow"} & set(modules)


def test_a_released_version_loads_and_a_cut_off_file_does_not(tmp_path):
    root = shutil.copytree(ROOT / "tests/fixtures/format-1", tmp_path / "old", symlinks=True)
    file = root / "blend/current/manifest.json"
    file.write_text(file.read_text().replace("/tmp/tokenblend-fixture", str(root)))
    sources = json.loads(file.read_text())["sources"]
    dataset = tokenblend.load(root / "blend", seq_length=8)
    assert len(dataset) > 20 and all((one["labels"][1:] != -100).any() for one in dataset)
    assert "document_ids" not in dataset[0]
    files = [root / "store" / source["merged"] / "train.bin" for source in sources]
    for sample in dataset:
        trained = sample["input_ids"][: np.flatnonzero(sample["labels"] != -100)[-1] + 1].astype("<u2")
        pieces = np.split(trained, np.flatnonzero(sample["position_ids"] == 0)[1:])
        assert all(ids.tobytes() in files[sample["source_id"]].read_bytes() for ids in pieces)
    os.truncate(files[0], 10)
    with pytest.raises(TokenblendError, match=r"train\.bin has 10 bytes"):
        tokenblend.load(root / "blend", seq_length=8)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"seq_length": 1}, "seq_length=1"),
        ({"seq_length": "32"}, "seq_length='32'"),
        ({"seq_length": 10**12}, "draws 16,000 tokens"),
        ({"seq_length": 8, "split": "test"}, "split='test'"),
        ({"seq_length": 8, "stage": "main"}, "has no stages"),
    ],
)
def test_wrong_arguments_are_named(blend, arguments, message):
    with pytest.raises(TokenblendError, match=message):
        tokenblend.load(blend[0], **arguments)


def test_a_source_that_gets_no_sample_is_named(project, caplog):
    web, rare = (project.write(f"{name}.jsonl", texts(99, name)) for name in ("web", "rare"))
    project.run({"path": web, "weight": 99}, rare, target_tokens=2000, caps={"rare": 2000})
    assert tokenblend.load(project.out, seq_length=LENGTH).samples_by_source["rare"] == 0
    assert "No sample comes from rare" in caplog.text
