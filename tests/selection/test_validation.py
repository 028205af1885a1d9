"""Validation never moves with a weight or a budget, and never leaks."""

import json

import pytest

import tokenblend
from support import texts, texts_of

pytestmark = pytest.mark.usefixtures("small_chunks")


@pytest.mark.parametrize(
    "rule", [{"tokens": 3000}, {"tokens": 30_000}, {"documents": 40}, {"fraction": 0.05}, {"path": "held.jsonl"}]
)
def test_it_is_the_same_at_every_budget_and_shares_no_text_with_training(project, rule):
    project.write("held.jsonl", texts(700)[::20])
    data = project.write("a.jsonl", texts(700) * 2)
    sources = [project.source(data, validation=rule, target_tokens=target) for target in (500, 20_000, None)]
    held_out = texts_of(sources[0], "valid")
    for source in sources:
        assert texts_of(source, "valid") == held_out and not set(texts_of(source)) & set(held_out)
        assert source.records == source.documents + source.held_out + source.not_sampled + sum(source.dropped.values())
    assert set(texts_of(sources[2]) + held_out) == set(texts(700))
    assert sources[0].tokens >= 500 and sources[0].valid_tokens >= rule.get("tokens", 1)
    assert len(held_out) == rule.get("documents", len(held_out))


def test_a_fraction_does_not_leak_as_the_source_grows_and_a_moved_head_is_named(project):
    by_fraction, warnings = [], []
    for count in (300, 3000):
        data = project.write("a.jsonl", texts(count))
        by_fraction.append(set(texts_of(project.source(data, validation={"fraction": 0.1}, output_dir="f"), "valid")))
        warnings.append(" ".join(project.run(data, validation={"documents": 20}).warnings))
    assert by_fraction[0] == by_fraction[1] & set(texts(300)) and 250 < len(by_fraction[1]) < 350
    assert ["with it the validation set" in text for text in warnings] == [False, True]


def test_a_seed_that_moves_it_is_named(project):
    data = project.write("a.jsonl", texts(300))
    assert not project.run(data, validation={"documents": 20}).warnings
    assert "The seed of a changed" in project.run(data, validation={"documents": 20}, seed=7).warnings[0]
    assert not project.run(data, validation={"documents": 30}, seed=7).warnings


def test_a_validation_file_inside_the_training_folder_is_not_trained_on(project):
    project.write("data/train.jsonl", ["t"])
    project.write("data/valid.jsonl", ["v"])
    source = project.source("data", validation={"path": "data/valid.jsonl"})
    assert (texts_of(source), texts_of(source, "valid"), source.dropped) == (["t"], ["v"], {})


def test_over_half_a_source_is_refused(project):
    data = project.write("a.jsonl", texts(100))
    assert project.source(data, validation={"documents": 50}).documents == 50
    for rule in ({"documents": 51}, {"tokens": "1M"}):
        assert "over half of the source" in project.error(data, validation=rule, target_tokens=10)
        assert "over half of the source" in tokenblend.plan(project.blend(data, validation=rule)).sources[0].error
    assert not tokenblend.plan(project.blend(data, validation={"documents": 50}, target_tokens=10)).warnings


def test_per_split_json_leaves_out_a_source_without_validation(project):
    a, b = (project.write(f"{tag}.jsonl", texts(100, tag)) for tag in "ab")
    result = project.run({"path": a, "weight": 3}, {"path": b, "validation": None}, validation={"documents": 5})
    first, second = result.sources
    expected = {"train": ["0.75", *first.train, "0.25", *second.train], "valid": ["0.75", *first.valid], "test": None}
    assert json.loads((project.out / "per_split.json").read_text()) == expected
