"""A new column is one entry of the table: no other code knows of the two that these tests add."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import tokenblend
from support import EOS, ids_of, texts
from tokenblend.export.formats.hf import FORMAT as HF
from tokenblend.export.formats.llmq import FORMAT as LLMQ
from tokenblend.fs.folder import Folder
from tokenblend.limits import LIMITS
from tokenblend.store.columns import COLUMNS, Column
from tokenblend.tools.copy import copy
from tokenblend.tools.gc_names import own_files
from tokenblend.tools.verify import verify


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


@pytest.mark.parametrize(
    "output, format, options", [("hf", HF, {"seq_length": 64, "pack": True}), ("llmq", LLMQ, {"pad_to": 128})]
)
def test_a_format_that_asks_for_columns_is_given_them(project, sources, monkeypatch, output, format, options):
    given, write = [], format.write

    def noting(self, export, extent, rows):
        rows = list(rows)
        given.extend((export.sources, batch) for batch, _ in rows)
        return write(self, export, extent, rows)

    monkeypatch.setattr(format, "columns", (*format.columns, WEIGHT, NEARBY))
    monkeypatch.setattr(format, "write", noting)
    sources[1]["overlong"] = "truncate"
    result = project.run(*sources, target_tokens=3000, outputs=[{output: options}])
    merged, seen = {source.name: ids_of(source) for source in result.sources}, set()
    for mixed, batch in given:
        for number in range(len(batch)):
            fragment, name = batch[number : number + 1], mixed[batch.sources[number]].name
            whole = merged[name][batch.numbers[number]]
            ids = whole[batch.starts[number] :][: len(fragment.ids)]
            padding = len(fragment.ids) - len(ids)
            assert fragment.ids[: len(ids)].tolist() == ids
            assert fragment.values(WEIGHT).tolist() == weights_of(whole)[: len(ids)] + [0] * padding
            nearby = nearby_of(ids) if name == "pairs" else [[-1] * 3] * len(ids)
            assert fragment.values(NEARBY).tolist() == nearby + [[-2] * 3] * padding
            seen.add(name)
    assert seen == {"web", "pairs"}


def test_copy_verify_and_gc_know_their_files(project, sources):
    project.run(*sources, target_tokens=3000)
    merged = Folder(str(project.store / "merged"))
    assert sorted(own_files(merged, "merged")) == sorted(merged.files())
    copied = project.root / "copy"
    copy(str(project.out), str(copied))
    assert not verify(str(copied)).problems
    [file] = copied.rglob("*.nearby")
    data = file.read_bytes()
    file.unlink()  # it may be a link into the store
    file.write_bytes(data[::-1])
    [problem] = verify(str(copied)).problems
    assert file.name in problem


def test_other_values_are_never_taken_from_the_store(project, sources, monkeypatch):
    project.run(*sources, target_tokens=3000)
    before = project.manifest()["content_id"]
    halves = replace(WEIGHT, version=2, compute=lambda documents: np.full(len(documents.ids), 0.5))
    monkeypatch.setitem(COLUMNS, WEIGHT.name, halves)
    web, _ = project.run(*sources, target_tokens=3000).sources
    assert set(np.fromfile(f"{web.train[0]}.weight", "<f4")) == {0.5}
    assert project.manifest()["content_id"] != before


def test_values_of_the_wrong_shape_are_refused(project, sources, monkeypatch):
    monkeypatch.setitem(COLUMNS, WEIGHT.name, replace(WEIGHT, compute=lambda documents: documents.lengths))
    assert "The column `weight` was computed with shape" in project.error(*sources)
