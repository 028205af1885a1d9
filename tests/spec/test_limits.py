"""Small blends that describe huge ones are refused, and ordinary anchors are not."""

import pytest
import yaml

from tokenblend import BlendFileError
from tokenblend.experiments.variants import as_sweep
from tokenblend.limits import LIMITS
from tokenblend.spec.budget import shares
from tokenblend.spec.loading import load_spec

HEAD = "tokenizer: org/model\noutput_dir: out\n"
TRIPLINGS = ",".join(["&a0 [x]", *(f"&a{n + 1} [*a{n},*a{n},*a{n}]" for n in range(30))])


def numbers(count):
    return ",".join(map(str, range(count)))


def load(folder, text, name="blend.yaml"):
    (folder / name).write_text(text)
    return load_spec(folder / name)


RUNAWAYS = {
    "aliases as a key": (f"? [{TRIPLINGS}]\n: 1", "line 3: a key must be a name"),
    "a large scalar as a key": (f"separator: &s {'x' * 2000}\nweights: {{*s : 1}}", "a key must be a name"),
    "a large scalar": (
        f"separator: &s {'x' * 20_000}\nexclude: [{'*s,' * 2000}]",
        "line 4: `exclude` expands to over 200,000 values or 32,000,000 characters",
    ),
    "merge keys": (
        "caps:\n  a0: &a0 {x: 1}\n" + "".join(f"  a{n + 1}: &a{n + 1} {{<<: [{f'*a{n},' * 9}]}}\n" for n in range(9)),
        "line 3: `caps` expands to over",
    ),
    "each over aliases": (
        f"sources: [&e {{path: 'a{{each}}', each: [{numbers(1000)}]}}, {'*e,' * 20}]",
        "line 3: `sources[10]` takes the blend over 10,000 sources",
    ),
    "each in benchmarks": (
        f"sources: [{{path: a}}]\ndecontaminate: [&e {{path: 'a{{each}}', each: [{numbers(500)}]}}, {'*e,' * 20}]",
        "`decontaminate[19]` takes the blend over 10,000 sources",
    ),
    "each over many paths": (
        f"sources: [{{each: &n [{numbers(1100)}], path: *n, where: '{{each}}'}}]",
        "`sources[0].each` repeats its entry to over",
    ),
    "each in many places": (
        f"sources: [{{path: a, where: '{'{each}' * 5000}', each: [{'x' * 9000}]}}]",
        "`sources[0].each` repeats its entry to over",
    ),
    "groups": ("sources: " + "[{sources: " * 40 + "[{path: a}]" + "}]" * 40, "line 3: `sources` nests over 64 levels"),
    "a long path": (f"sources: [{{path: '{'[' * 9000}'}}]", "at most 8,192 characters"),
    "a huge weight": ("sources: [{path: a, weight: 1e999999999}]", "between 1e-18 and 1e18"),
    "a long weight": (f"sources: [{{path: a, weight: 1.{'3' * 200}}}]", "at most 100 digits"),
    "a huge budget": ("sources: [{path: a}]\ntarget_tokens: 1e999999999", "line 4: `target_tokens`"),
}


@pytest.mark.parametrize("kind", RUNAWAYS)
def test_a_runaway_is_refused_with_its_place(tmp_path, kind):
    text, message = RUNAWAYS[kind]
    with pytest.raises(BlendFileError) as raised:
        load(tmp_path, HEAD + text)
    assert message in str(raised.value)


def test_anchors_and_merge_keys_mean_what_they_do_in_pyyaml(tmp_path):
    text = """sources:
    - &a {name: a, path: &files [x, y], weight: 1, separator: first}
    - &b {name: b, path: *files, weight: 2, separator: second, max_samples: 7}
    - {<<: [*a, *b], name: c}
    """
    found = [
        one.model_dump(include={"name", "separator", "max_samples", "weight"}, exclude_unset=True)
        for one in load(tmp_path, HEAD + text).blend.sources
    ]
    assert found == [{key: one[key] for key in one if key != "path"} for one in yaml.safe_load(text)["sources"]]


def test_a_chain_of_bases_has_an_end(tmp_path):
    (tmp_path / "0.yaml").write_text(HEAD + "sources: [{path: a}]")
    for number in range(1, 34):
        (tmp_path / f"{number}.yaml").write_text(f"extends: {number - 1}.yaml")
    assert list(load_spec(tmp_path / "32.yaml").sources) == ["a"]
    with pytest.raises(BlendFileError, match=r"33\.yaml: `extends` leads through over 32 files"):
        load_spec(tmp_path / "33.yaml")


def test_mappings_and_overrides_have_limits_too():
    blend = {"tokenizer": "org/model", "output_dir": "out", "sources": [{"path": "a"}]}
    with pytest.raises(BlendFileError, match=r"argument: `exclude\[\d+\]` takes it over"):
        load_spec(blend, {"exclude": ["x" * 100_000] * 1000})
    blend["sources"].append({"sources": blend["sources"]})
    with pytest.raises(BlendFileError, match="blend: `sources` nests over 64 levels deep, or contains itself"):
        load_spec(blend)


def test_a_version_whose_aliases_are_spelled_out_can_be_read_again(tmp_path, monkeypatch):
    monkeypatch.setattr(LIMITS, "blend_file_bytes", 1000)
    sources = f"sources: [{{path: a, separator: &s {'x' * 400}}}, {{path: b, separator: *s}}, "
    config = load(tmp_path, HEAD + sources + "{path: c, separator: *s}]").as_yaml("spread")
    assert len(config) > 1000
    assert list(load(tmp_path, config, "config.yaml").sources) == ["a", "b", "c"]


def test_stages_share_their_entries_and_a_sweep_counts_its_weights(tmp_path):
    sources = f"sources: [{{name: g, path: 'a{{each}}', each: [{numbers(200)}], weight: 1}}, {{path: b, weight: 3}}]\n"
    stages = "stages: [{name: one, target_tokens: 1M, weights: {g: 0}}, {name: two, target_tokens: 1M}]"
    one, two = load(tmp_path, HEAD + sources + stages).stages.values()
    assert one.sources["b"].entry is two.sources["b"].entry
    assert [shares(stage.tree, dict.fromkeys(two.sources, 1))["b"] for stage in (one, two)] == [1, 0.75]
    with pytest.raises(BlendFileError, match="Make at most 4,975 variants"):
        as_sweep(load(tmp_path, HEAD + sources + "target_tokens: 1M"), 5000, None)
