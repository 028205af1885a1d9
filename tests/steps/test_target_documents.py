"""`target_documents` is exact in every output, and its weights are shares of documents."""

import json
import re
from collections import Counter

import numpy as np
import pyarrow.parquet as pq
import pytest

import tokenblend
from support import EOS, SMOL, locked_steps, reference, sweep_steps, texts, texts_of
from tokenblend.cli.main import main
from tokenblend.errors import BlendFileError
from tokenblend.limits import LIMITS
from tokenblend.spec.loading import load_spec
from tokenblend.tools.verify import verify


def sources(project, **counts_and_weights):
    """The documents of each source are longer than those of the one before."""
    return [
        {"name": name, "path": project.write(f"{name}.jsonl", texts(count, name, 6 * 4**number)), "weight": weight}
        for number, (name, (count, weight)) in enumerate(counts_and_weights.items())
    ]


def rows_of(folder):
    version = folder / "current" if (folder / "current").exists() else folder
    return [row for file in sorted(version.glob("hf/train-*.parquet")) for row in pq.read_table(file).to_pylist()]


def tags(rows):
    return [reference().decode(row["input_ids"][:3]).split()[0] for row in rows]


def test_weights_are_shares_of_documents(project, small_chunks):
    blend = sources(project, short=(300, 1), mid=(200, 1), long=(100, 1))
    result = project.run(*blend, target_documents=100, outputs=["megatron", "hf"], validation={"documents": 5})
    assert [(one.cap, len(texts_of(one)), one.weight, one.epochs) for one in result.sources] == [
        (34, 34, 0.34, 1),
        (33, 33, 0.33, 1),
        (33, 33, 0.33, 1),
    ]
    assert result.unit == "documents" and not any("gets" in warning for warning in result.warnings)
    order = tags(rows_of(project.out))
    assert Counter(order) == {"short": 34, "mid": 33, "long": 33}
    assert all(9 <= count <= 11 for count in Counter(order[:30]).values())
    # Megatron's weights are shares of tokens, so that it too sees each document once.
    weights = [float(line.split()[0]) for line in (project.out / "data_blend.txt").read_text().splitlines()]
    assert weights == pytest.approx([one.tokens / result.tokens for one in result.sources])
    dataset = tokenblend.load(project.out, seq_length=1024)
    assert sum(int((dataset[n]["labels"] == EOS).sum()) for n in range(len(dataset))) == 100
    assert not verify(str(project.out)).problems
    assert "Budget, documents" in (project.out / "report.html").read_text()
    assert locked_steps(project.out).content_id == result.content_id

    larger = project.run(*blend, target_documents=150, validation={"documents": 5})
    assert all(set(texts_of(a)) < set(texts_of(b)) for a, b in zip(result.sources, larger.sources, strict=True))


def test_the_same_number_in_tokens_is_another_selection(project):
    blend = sources(project, a=(80, 1))
    assert project.source(*blend, target_documents=40).documents == 40
    assert project.source(*blend, target_tokens=40).documents < 10


@pytest.mark.parametrize("span_bytes", [300, 1 << 20])
def test_a_small_source_repeats_to_its_exact_share(project, monkeypatch, span_bytes):
    monkeypatch.setattr(LIMITS, "span_bytes", span_bytes)
    result = project.run(*sources(project, few=(7, 1), many=(90, 2)), target_documents=75, outputs=["hf"])
    rows = rows_of(project.out)
    assert Counter(tags(rows)) == {"few": 25, "many": 50} and result.sources[0].epochs == 25 / 7
    assert Counter(Counter(row["id"] for row in rows).values()) == {1: 50, 3: 3, 4: 4}
    assert "few has 7 documents and its weight draws 25, so it repeats: 3.57 epochs." in result.warnings


def test_every_export_holds_the_budget_and_the_commands_know_it(project):
    blend, outputs = sources(project, few=(7, 1), many=(90, 2)), ["records", "nanotron", "olmo_core", "llmc", "llmq"]
    project.run(*blend, target_tokens=500)
    result = project.run(*blend, target_documents=75, outputs=outputs, validation={"documents": 2})
    assert any("target_documents" in change for change in result.changes)
    counts = {name: [one.documents for one in export.sources] for name, export in result.exports.items()}
    assert counts == {name: [25, 50] for name in outputs}
    lines = (project.out / "current/records/train-00000.jsonl").read_text().splitlines()
    assert Counter(json.loads(line)["source"] for line in lines) == {"few": 25, "many": 50}
    [shard] = (project.out / "current/nanotron/train").glob("*.ds")
    assert np.count_nonzero(np.fromfile(shard, "<u2") == EOS) == 75
    copy = str(project.root / "copy")
    assert [main(["copy", str(project.out), copy]), main(["verify", copy])] == [0, 0]


def test_max_epochs_and_redistribution_count_documents(project):
    blend = sources(project, few=(7, 1), mid=(90, 1), long=(90, 1))
    keys = {"target_documents": 90, "max_epochs": 2, "outputs": ["hf"]}
    assert "has 7 documents and its weight asks for 30" in project.error(*blend, **keys)
    planned = tokenblend.plan(project.blend(*blend, over_max_epochs="redistribute", **keys))
    assert [(one.cap, one.available_documents) for one in planned.sources] == [(14, 7), (38, 90), (38, 90)]
    project.run(*blend, over_max_epochs="redistribute", **keys)
    assert Counter(tags(rows_of(project.out))) == {"few": 14, "mid": 38, "long": 38}


def test_weights_by_size_and_a_share_below_one_document(project):
    result = project.run(*sources(project, a=(90, None), b=(30, None), c=(1, None)), target_documents=20)
    assert [one.documents for one in result.sources] == [15, 5, 0]
    assert any(warning.startswith("c gets no document") for warning in result.warnings)


def test_rows_that_drop_conversations_still_hold_the_budget(project):
    rows = [{"q": f"Question {n}?", "a": "long " * 90 if n % 3 == 0 else "Short."} for n in range(90)]
    source = {"path": project.write("a.jsonl", rows), "prompt_field": "q", "response_field": "a", "overlong": "drop"}
    project.run(source, tokenizer=SMOL, target_documents=40, outputs=[{"hf": {"seq_length": 32}}])
    ids = [row["id"] for row in rows_of(project.out)]
    assert len(ids) == len(set(ids)) == 40


def test_a_long_text_counts_once_in_however_many_rows(project):
    project.run(*sources(project, a=(30, 1), b=(30, 1)), target_documents=21, outputs=[{"hf": {"seq_length": 8}}])
    rows = rows_of(project.out)
    assert len(rows) > 40 and len({row["id"] for row in rows}) == sum(EOS in row["input_ids"] for row in rows) == 21


def test_stages_take_new_documents(project):
    stages = [{"name": "first", "target_documents": 30}, {"name": "last", "target_documents": 21, "weights": {"a": 2}}]
    blend = project.blend(*(both := sources(project, a=(25, 1), b=(60, 1))), stages=stages, outputs=["hf"])
    assert [[one.cap for one in stage.sources] for stage in tokenblend.plan(blend).stages] == [[15, 15], [14, 7]]
    result = project.run(*both, stages=stages, outputs=["hf"])
    first, last = (rows_of(project.out / "stages" / name) for name in ("first", "last"))
    assert (Counter(tags(first)), Counter(tags(last))) == ({"a": 15, "b": 15}, {"a": 14, "b": 7})
    assert len({row["id"] for row in first + last}) == 25 + 22 and result.sources[0].epochs == 29 / 25
    assert not verify(str(project.out)).problems


def test_each_variant_of_a_sweep_holds_the_budget(project):
    blend = project.blend(*sources(project, a=(60, 1), b=(60, 1)), target_documents=40, outputs=["hf"])
    result = sweep_steps(blend, weights=project.write("w.csv", b"run,a,b\nx,1,3\ny,4,1\n"))
    assert [one.documents for one in result.sources] == [32, 30]
    found = [Counter(tags(rows_of(project.out / "sweep" / name))) for name in "xy"]
    assert found == [{"a": 10, "b": 30}, {"a": 32, "b": 8}]
    assert not verify(str(project.out / "sweep" / "x")).problems


def test_a_flag_replaces_the_files_budget_in_either_unit(project, capsys):
    blend = project.blend(*sources(project, a=(60, 1)), target_tokens=100)
    assert main(["plan", blend, "--target-documents", "12"]) == 0
    assert re.search(r"a +100.00% +12 +60 .*count documents", capsys.readouterr().out, re.DOTALL)
    variant = project.write("v.yaml", json.dumps({"extends": blend, "target_documents": 5}).encode())
    assert (load_spec(variant).blend.target, load_spec(variant, {"target_tokens": 9}).blend.target) == (5, 9)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"target_documents": 5, "target_tokens": 5}, "not both"),
        ({"target_documents": 5, "simulate_tokens": 500}, "needs a budget in tokens"),
        ({"stages": [{"name": "a", "target_documents": 5}, {"name": "b", "target_tokens": 5}]}, "give all `stages`"),
    ],
)
def test_mistakes(keys, message):
    with pytest.raises(BlendFileError, match=message):
        load_spec({"tokenizer": "t", "output_dir": "out", "sources": [{"path": "a"}], **keys})
