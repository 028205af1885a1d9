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

LENGTH = 32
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


def tokens_of(source, split="train"):
    """A source's ids and labels."""
    ids = np.concatenate(ids_of(source, split))
    masks = [Path(f"{prefix}.mask") for prefix in getattr(source, split)]
    mask = np.concatenate([np.fromfile(one, np.uint8) for one in masks]) if masks[0].exists() else 1
    return ids, np.where(mask, ids, -100)


def rows(samples, source_id=None):
    return [
        (tuple(one["input_ids"].tolist()), tuple(one["labels"].tolist()))
        for one in samples
        if source_id in (None, one["source_id"])
    ]


def cut(ids, labels, count):
    """The first samples of a source that repeats without end."""
    columns = (np.resize(column, (count, LENGTH)).tolist() for column in (ids, labels))
    return [(tuple(one), tuple(other)) for one, other in zip(*columns, strict=True)]


def test_training_has_the_weights_and_repeats_nothing_early(blend):
    out, sources = blend
    dataset = tokenblend.load(out, seq_length=LENGTH)
    samples = list(dataset)
    assert len(samples) == 500 and dataset.samples_by_source == {"web": 300, "small": 150, "chat": 50}
    assert {one["input_ids"].dtype for one in samples} == {one["labels"].dtype for one in samples} == {np.dtype("i8")}
    for start in range(0, 500, 50):
        names = Counter(dataset.sources[one["source_id"]] for one in samples[start : start + 50])
        assert names == {"web": 30, "small": 15, "chat": 5}
    assert sources[1].epochs > 2
    for number, source in enumerate(sources):
        served, in_order = rows(samples, number), cut(*tokens_of(source), 1000)
        ends = [epoch * source.tokens // LENGTH for epoch in range(6)]
        for start, stop in itertools.pairwise(ends):
            assert not Counter(served[start:stop]) - Counter(in_order[start:stop])
        assert served[:20] != in_order[:20]
    trained = reference(SMOL).decode([id for _, labels in rows(samples, 2) for id in labels if id != -100])
    assert "say" in trained and "ask" not in trained


def test_validation_gives_each_token_once(blend):
    out, sources = blend
    samples = list(tokenblend.load(out, "valid", seq_length=LENGTH))
    for number, source in enumerate(sources):
        ids, labels = tokens_of(source, "valid")
        padding = (0, -len(ids) % LENGTH)
        padded = np.pad(ids, padding, "edge"), np.pad(labels, padding, constant_values=-100)
        assert sorted(rows(samples, number)) == sorted(cut(*padded, len(padded[0]) // LENGTH))


def test_a_validation_file_that_sources_share_is_served_once(project):
    paths = [project.write(f"{name}.jsonl", texts(9, name)) for name in ("a", "b", "held")]
    result = project.run(*paths[:2], validation={"path": paths[2]})
    samples = tokenblend.load(project.out, "validation", seq_length=LENGTH)
    assert sum((one["labels"] != -100).sum() for one in samples) == result.sources[0].valid_tokens


def test_the_seed_alone_decides_the_order(blend):
    first, again, other = (tokenblend.load(blend[0], seq_length=LENGTH, seed=seed) for seed in (1, 1, np.int64(2)))
    assert rows(again[index] for index in np.arange(-1, -501, -1)) == rows(first)[::-1]
    assert rows(first) != rows(other)
    assert len(pickled := pickle.dumps(first)) < 4000 and rows(pickle.loads(pickled)) == rows(first)


def test_stages_share_their_validation_and_no_training_text(project):
    web, math = (project.write(f"{name}.jsonl", texts(300, name)) for name in ("web", "math"))
    stages = [{"name": name, "target_tokens": 3200, "weights": {"math": n}} for n, name in enumerate(("main", "end"))]
    result = project.run(web, math, stages=stages, validation={"documents": 3})
    main, end = (tokenblend.load(project.out, seq_length=LENGTH, stage=name) for name in ("main", "end"))
    assert (main.samples_by_source, end.samples_by_source) == ({"web": 100}, {"web": 50, "math": 50})
    assert not set(rows(main)) & set(rows(end))
    assert set(rows(end, 0)) <= set(cut(*tokens_of(result.stages[1].sources[0]), 60))
    valid = [tokenblend.load(project.out, "valid", seq_length=LENGTH, stage=name) for name in ("main", "end")]
    assert rows(valid[0]) == rows(valid[1]) and rows(valid[0], 1)
    for stage, message in ((None, "stage='main'"), ("mian", "Did you mean `main`")):
        with pytest.raises(TokenblendError, match=message):
            tokenblend.load(project.out, seq_length=LENGTH, stage=stage)


def test_a_variant_draws_its_own_share_of_the_tokens_that_a_sweep_shares(project):
    paths = [project.write(f"{name}.jsonl", texts(300, name)) for name in ("web", "math")]
    for variant in sweep_steps(project.blend(*paths, target_tokens=6400), 3).variants:
        dataset = tokenblend.load(variant.output_dir, seq_length=LENGTH)
        served = Counter(dataset.sources[one["source_id"]] for one in dataset)
        assert len(set(rows(dataset))) == len(dataset) == 200
        assert all(abs(served[name] - 200 * weight) < 1 for name, weight in variant.weights.items())


def test_samples_run_across_a_sources_parts(project, small_chunks, monkeypatch):
    monkeypatch.setattr("tokenblend.store.pieces.PART_BYTES", 4000)
    source = project.source(project.write("a.jsonl", texts(150)))
    assert len(source.train) > 2
    expected = cut(*tokens_of(source), source.tokens // LENGTH)
    assert sorted(rows(tokenblend.load(project.out, seq_length=LENGTH))) == sorted(expected)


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
            sampler=DistributedSampler(dataset, ranks, rank, shuffle=False),
            num_workers=workers,
            multiprocessing_context=start,
        )
        for rank in range(ranks)
    ]
    steps = list(zip(*loaders, strict=True))
    assert len(steps) == 25 and {column.dtype for column in steps[0][0].values()} == {torch.int64}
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
    assert len(dataset) == sum(source["drawn_tokens"] for source in sources) // 8
    files = [root / "store" / source["merged"] / "train.bin" for source in sources]
    assert all(one["input_ids"].astype("<u2").tobytes() in 2 * files[one["source_id"]].read_bytes() for one in dataset)
    os.truncate(files[0], 10)
    with pytest.raises(TokenblendError, match=r"train\.bin has 10 bytes"):
        tokenblend.load(root / "blend", seq_length=8)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"seq_length": 0}, "seq_length=0"),
        ({"seq_length": "32"}, "seq_length='32'"),
        ({"seq_length": 10**12}, "draws 16,000 tokens"),
        ({"seq_length": 8, "split": "test"}, "split='test'"),
        ({"seq_length": 8, "stage": "main"}, "has no stages"),
    ],
)
def test_wrong_arguments_are_named(blend, arguments, message):
    with pytest.raises(TokenblendError, match=message):
        tokenblend.load(blend[0], **arguments)


def test_a_source_that_gets_no_sample_is_named(blend, caplog):
    assert len(tokenblend.load(blend[0], seq_length=8000)) == 2
    assert "No sample comes from chat" in caplog.text
