"""A new column is one entry of the table: no other code knows of the two that these tests add."""

from pathlib import Path

import numpy as np
import pytest

import tokenblend
from support import EOS, ids_of, texts
from tokenblend.limits import LIMITS
from tokenblend.store.columns import COLUMNS, Column


def equal_documents(documents):
    """Weigh the tokens so that each document counts once."""
    return np.repeat(1 / documents.lengths, documents.lengths)


WEIGHT = Column(name="weight", dtype="<f4", fill=1, compute=equal_documents)

# This one has several values for each token, as a teacher's would, and only some sources have it.
NEARBY = Column(
    name="nearby",
    dtype="<i4",
    shape=(3,),
    fill=-1,
    padding=-2,
    compute=lambda documents: documents.ids[:, None] + np.arange(3),
    wanted_by=lambda entry: entry.prompt_field is not None,
)
PAIRS = [{"q": question, "a": answer} for question, answer in zip(texts(60, "q", 9), texts(60, "a", 9), strict=True)]


def weights_of(ids):
    return [np.float32(1 / len(ids))] * len(ids)


def nearby_of(ids):
    return [[id, id + 1, id + 2] for id in ids]


@pytest.fixture
def sources(project, monkeypatch):
    monkeypatch.setitem(COLUMNS, WEIGHT.name, WEIGHT)
    monkeypatch.setitem(COLUMNS, NEARBY.name, NEARBY)
    monkeypatch.setattr(LIMITS, "chunk_bytes", 4096)
    monkeypatch.setattr(LIMITS, "piece_tokens", 500)
    return [
        {"name": "web", "path": project.write("web.jsonl", texts(120, words=18))},
        {"name": "pairs", "path": project.write("pairs.jsonl", PAIRS), "prompt_field": "q", "response_field": "a"},
    ]


@pytest.mark.parametrize("in_blocks", [False, True])
def test_columns_reach_the_merged_files(project, sources, monkeypatch, in_blocks):
    if in_blocks:
        monkeypatch.setattr(LIMITS, "large_segment_bytes", 1000)
        monkeypatch.setattr(LIMITS, "line_group_bytes", 1000)
    web, pairs = project.run(*sources, target_tokens=3000, validation={"documents": 4}).sources
    for source in (web, pairs):
        for split in ("train", "valid"):
            [prefix] = getattr(source, split)
            expected = [weight for ids in ids_of(source, split) for weight in weights_of(ids)]
            assert np.fromfile(f"{prefix}.weight", "<f4").tolist() == expected
    ids = np.concatenate(ids_of(pairs)).tolist()
    assert np.fromfile(f"{pairs.train[0]}.nearby", "<i4").reshape(-1, 3).tolist() == nearby_of(ids)
    assert 0 < np.fromfile(f"{pairs.train[0]}.mask", "u1").sum() < len(ids)
    assert not Path(f"{web.train[0]}.nearby").exists()


def test_columns_reach_the_samples_of_load(project, sources):
    project.run(*sources, target_tokens=3000)
    dataset, seen = tokenblend.load(project.out, seq_length=256), set()
    for sample in dataset:
        source = dataset.sources[sample["source_id"]]
        seen.add(source)
        end = np.flatnonzero(sample["labels"] == EOS)[-1] + 1
        ids = sample["input_ids"][:end]
        documents = np.split(ids, np.flatnonzero(sample["position_ids"] == 0)[1:])
        assert sample["weight"].tolist() == [w for own in documents for w in weights_of(own)] + [0] * (256 - end)
        nearby = nearby_of(ids.tolist()) if source == "pairs" else [[-1] * 3] * end
        assert sample["nearby"].tolist() == nearby + [[-2] * 3] * (256 - end)
    assert seen == {"web", "pairs"}
