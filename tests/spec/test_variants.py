"""A key of a variant wins over the base's keys that exclude it, or the run says that it does not."""

import itertools

import pytest
import yaml

from support import run_steps, texts_of
from tokenblend import BlendFileError
from tokenblend.spec.loading import load_spec
from tokenblend.steps.placement import placement_warnings

TEXTS = [
    {"content_field": "body"},
    {"content_template": "{{ body }}"},
    {"prompt_field": "q", "response_field": "r"},
    {"prompt_template": "{{ q }}", "response_template": "{{ r }}"},
]
INPUTS = [
    {"path": ["/a"]},
    {"hf_dataset": "a/b", "config": "c", "split": "s"},
    {"hf_dataset": "a/b", "files": ["f"]},
    {"sources": [{"name": "member", "path": ["/b"]}]},
]
STAGES = [{"name": "one", "target_tokens": 5}]


@pytest.fixture
def extending(tmp_path):
    def load(base, variant):
        head = {"tokenizer": "t", "output_dir": "base", "sources": [{"name": "a", "path": "a"}]}
        (tmp_path / "base.yaml").write_text(yaml.safe_dump(head | base))
        return load_spec({"extends": str(tmp_path / "base.yaml"), "output_dir": str(tmp_path / "out")} | variant)

    return load


def test_the_variants_way_to_the_text_wins_or_is_warned_of(extending):
    def at(depth, keys):
        return {"sources": [{"name": "a", "path": "a", **keys}]} if depth else keys

    for (old, new), old_depth, new_depth in itertools.product(itertools.permutations(TEXTS, 2), (0, 1), (0, 1)):
        spec = extending(at(old_depth, old), at(new_depth, new))
        entry, warnings = spec.sources["a"].entry, " ".join(placement_warnings(spec))
        if old_depth > new_depth:
            assert f"`{next(iter(new))}` is overruled by" in warnings and "every source (a)" in warnings
        else:
            assert {key: getattr(entry, key) for key in new} == new and not warnings
            assert not entry.given(*old.keys() - {"content_field"})


def test_a_run_reads_the_variants_field(project):
    base = project.blend(
        project.write("a.jsonl", [{"q": "why", "r": "so", "body": "text"}]), file="base.yaml", **TEXTS[2]
    )
    variant = {"extends": base, "content_field": "body"}
    assert texts_of(run_steps(variant).sources[0]) == ["text"]


def test_the_variants_input_replaces_the_bases(extending):
    for old, new in itertools.permutations(INPUTS, 2):
        [entry] = extending({"sources": [{"name": "a", **old}]}, {"sources": [{"name": "a", **new}]}).blend.sources
        assert entry.model_dump(exclude_unset=True) == {"name": "a", **new}


@pytest.mark.parametrize(
    ("old", "new"),
    [
        *itertools.permutations([{"scheduler": "tcp://a"}, {"cluster": {"type": "a.B"}}]),
        *itertools.permutations([{"target_tokens": 9}, {"stages": STAGES}]),
        ({"target_tokens": 9, "caps": {"a": 3}}, {"stages": STAGES}),
    ],
)
def test_the_variants_budget_or_cluster_replaces_the_bases(extending, old, new):
    assert extending(old, new).blend == extending({}, new).blend


def test_a_key_that_loses_to_a_member_or_a_stage_is_warned_of(extending):
    members = [{"name": "a", "path": "a", "weight": 1, "where": "x"}, {"name": "b", "path": "b", "weight": 1}]
    base = {"sources": [{"name": "g", "sources": members}], "stages": [STAGES[0] | {"weights": {"a": 2}}]}
    assert not list(placement_warnings(extending(base, {"where": "y", "weights": {"b": 2}})))
    members[1]["where"] = "x"
    spec = extending(base, {"sources": [{"name": "g", "where": "y"}], "weights": {"a": 0}})
    assert spec.base.overruled == [("where", "every source (a, b)"), ("weights.a", "its `stages` (one)")]


def test_an_entry_for_a_source_inside_a_group_is_told_the_way(extending):
    base = {"sources": [{"name": "group", "sources": [{"name": "m", "path": "m"}]}]}
    with pytest.raises(BlendFileError, match=r"`m` has no `path`.*\(group\).*use `weights`"):
        extending(base, {"sources": [{"name": "m", "weight": 5}]})
