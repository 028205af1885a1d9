"""A key of a variant wins over the base's, wherever the base sets them."""

import itertools

import pytest
import xxhash
import yaml

from support import run_steps, texts, texts_of
from tokenblend import BlendFileError
from tokenblend.spec.loading import load_spec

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


def test_the_variants_way_to_the_text_wins(extending):
    def at(depth, keys):
        return {"sources": [{"name": "a", "path": "a", **keys}]} if depth else keys

    for (old, new), old_depth, new_depth in itertools.product(itertools.permutations(TEXTS, 2), (0, 1), (0, 1)):
        entry = extending(at(old_depth, old), at(new_depth, new)).sources["a"].entry
        assert {key: getattr(entry, key) for key in new} == new
        assert not entry.given(*old.keys() - {"content_field"})


def test_a_run_reads_the_variants_field(project):
    base = project.blend(
        project.write("a.jsonl", [{"q": "why", "r": "so", "body": "text"}]), file="base.yaml", **TEXTS[2]
    )
    variant = {"extends": base, "output_dir": str(project.root / "variant"), "content_field": "body"}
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


def test_an_option_reaches_every_source_but_those_that_the_variant_sets_it_on(extending):
    members = [{"name": name, "path": name, "min_document_tokens": 5} for name in "ab"]
    base = {"sources": [{"name": "g", "sources": members}, {"name": "c", "path": "c", "min_document_tokens": 6}]}

    def least_tokens(variant):
        return [source.entry.min_document_tokens for source in extending(base, variant).sources.values()]

    assert least_tokens({"min_document_tokens": 9}) == [9, 9, 9]
    assert least_tokens({"min_document_tokens": None}) == [None] * 3
    assert least_tokens({"sources": [{"name": "g", "min_document_tokens": 9}]}) == [9, 9, 6]
    assert least_tokens({"min_document_tokens": 9, "sources": [{"name": "c", "min_document_tokens": 7}]}) == [9, 9, 7]


@pytest.mark.parametrize("variant", [{"weights": {"b": 0}}, {"sources": [{"name": "b", "weight": 0}]}])
def test_the_variants_weight_holds_in_every_stage(extending, variant):
    sources = [{"name": name, "path": name, "weight": 1} for name in "abc"]
    stages = [*STAGES, {"name": "two", "target_tokens": 5, "weights": {"a": 3, "b": 2}}]
    spec = extending({"sources": sources, "stages": stages, "weights": {"b": 4}}, variant)
    weights = [{source.name: source.weight for source in stage.tree.leaves()} for stage in spec.stages.values()]
    assert weights == [{"a": 1, "c": 1}, {"a": 3, "c": 1}]


def test_the_bases_exclusions_and_benchmarks_stay(project):
    documents = texts(6)
    ids = [xxhash.xxh3_64_hexdigest(text.encode()) for text in documents]
    first, second = (project.write(f"quiz{n}.jsonl", [documents[n]]) for n in (2, 3))
    project.write("ids.txt", ids[0].encode())
    base = project.blend(project.write("a.jsonl", documents), exclude="ids.txt", decontaminate=[{"path": first}])

    def kept(**keys):
        result = run_steps({"extends": base, "output_dir": str(project.root / "variant"), **keys})
        return [documents.index(text) for text in texts_of(result.sources[0])]

    assert kept(exclude=[ids[1]], decontaminate=[{"path": second}]) == [4, 5]
    assert texts_of(run_steps(project.root / "variant/config.yaml").sources[0]) == documents[4:]
    assert kept(decontaminate=[{"path": first, "action": "report"}]) == [1, 2, 3, 4, 5]
    assert kept(exclude=[], decontaminate=[]) == [0, 1, 2, 3, 4, 5]


def test_an_entry_for_a_source_inside_a_group_is_told_the_way(extending):
    base = {"sources": [{"name": "group", "sources": [{"name": "m", "path": "m"}]}]}
    with pytest.raises(BlendFileError, match=r"`m` has no `path`.*\(group\).*use `weights`"):
        extending(base, {"sources": [{"name": "m", "weight": 5}]})
