"""The blend file: what it accepts, and how its mistakes are worded."""

from fractions import Fraction

import pytest
import yaml

from tokenblend import BlendFileError
from tokenblend.spec.budget import cap_of, shares
from tokenblend.spec.loading import load_spec

HEAD = "tokenizer: org/model\noutput_dir: out\n"
ONE = "sources:\n  - path: a.jsonl\n    weight: 1\n"


@pytest.fixture
def load(tmp_path):
    def load(text, name="blend.yaml", **overrides):
        (path := tmp_path / name).parent.mkdir(exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_spec(path, overrides)

    return load


@pytest.mark.parametrize(
    "count", ["1B", "1e9", "1.0E+9", "1_000_000_000", "1000M", "1,000,000,000", "1 b", "'1000000000'"]
)
def test_a_count_as_people_write_it(load, count):
    assert load(f"{HEAD}target_tokens: {count}\n{ONE}").blend.target_tokens == 10**9


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: f"---\n{text}\n\n",
    ],
)
def test_a_file_as_editors_save_it(load, save):
    assert load(save(HEAD + ONE)).blend == load(HEAD + ONE).blend


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"{HEAD}target_token: 5\n{ONE}", "line 3: unknown key `target_token`. Did you mean `target_tokens`?"),
        (f"{HEAD}{ONE}    wieght: 2\n", r"line 6: unknown key `sources[0].wieght`. Did you mean `weight`?"),
        (f"{HEAD}{ONE}    weight: 2\n", "line 6: duplicate key `weight`, first given on line 5"),
        (f"{HEAD}{ONE}    seed: 2\n", "`sources[0].seed` belongs at the top"),
        (f"{HEAD}{ONE}    fields: [a]\n", "`sources[0].fields` belongs to an output"),
        (
            f"{HEAD}target_tokens: lots\n{ONE}",
            "`target_tokens` is 'lots': expected a positive whole number, such as 500M",
        ),
        (f"{HEAD}target_tokens: 1.000\n{ONE}", "`target_tokens` is '1.000'"),
        (f"{HEAD}target_tokens: 0\n{ONE}", "`target_tokens` is '0'"),
        (f"{HEAD}sources: [{{path: a, weight: -1}}]", "`sources[0].weight` is '-1': expected a positive number"),
        (f"{HEAD}sources: [{{path: a, weight: 1e999999}}]", "between 1e-18 and 1e18"),
        (f"{HEAD}sources: [{{path: a, weight: .nan}}]", "expected a number"),
        (f"{HEAD}sources: [{{path: a, weight: 0}}]", "every weight is 0"),
        (f"{HEAD}sources: [{{path: a, weight: 1}}, {{path: b}}]", "`b` has no `weight` but its siblings do"),
        (f"{HEAD}sources: [{{path: a, hf_dataset: b/c}}]", "exactly one of `path`, `hf_dataset`"),
        (f"{HEAD}sources: [{{path: a, split: train}}]", "`split` goes with `hf_dataset`"),
        (f"{HEAD}sources: [{{path: a, response_field: a}}]", "`response_field` needs `prompt_field`"),
        (f"{HEAD}sources: [{{path: a, name: x}}, {{path: b, name: x}}]", "two sources are named `x`"),
        (f"{HEAD}sources: [{{path: a, format: megatron}}]", "Add `tokenized_with`"),
        (f"{HEAD}sources: [{{path: a, each: [x]}}]", "no value holds `{each}`"),
        (f"{HEAD}outputs: [llmcc]\n{ONE}", "Did you mean `llmc`?"),
        (f"{HEAD}outputs: [packed_parquet]\n{ONE}", "needs a pack size"),
        (f"{HEAD}overlong: cut\n{ONE}", "expected 'truncate', 'drop' or 'split'"),
        (f"{HEAD}validation: {{fraction: 0.6}}\n{ONE}", "less than or equal to 0.5"),
        (f"{HEAD}validation: {{tokens: 5, documents: 5}}\n{ONE}", "give one of"),
        (f"{HEAD}weights: {{aa: 2}}\n{ONE}", "Did you mean `a`?"),
        (f"{HEAD}schedule: daily\n{ONE}", "expected a cron line"),
        (f"{HEAD}extends: blend.yaml\n{ONE}", "goes in a circle"),
        (f"{HEAD}sources:\n\t- path: a\n", "line 4: not valid YAML"),
        (f"output_dir: out\n{ONE}", "`tokenizer` is missing"),
        ("", "is not a blend file"),
        (f"```yaml\n{HEAD}{ONE}```\n", "Remove the ``` lines"),
        (f"{HEAD}{ONE}stages: [{{name: long context, target_tokens: 1M}}]", "`-`, `_` and `.`, without spaces"),
        (f"{HEAD}{ONE}content_template: {{{{ title }}}}", "Put quotes around a value that starts with `{`"),
        ("a: &a [*a]", "an alias contains itself"),
        (
            "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(30)),
            "expands to over",
        ),
        pytest.param("#" * 2**21, "over 1 MiB", id="huge"),
    ],
)
def test_a_mistake_names_its_key_and_the_fix(load, text, message):
    with pytest.raises(BlendFileError) as raised:
        load(text)
    assert message in str(raised.value)


def test_yaml_does_not_turn_names_into_other_things(load):
    entry = load(f"{HEAD}sources: [{{hf_dataset: a/b, config: no, split: 2020_01, revision: 0123e45}}]").blend.sources[
        0
    ]
    assert (entry.config, entry.split, entry.revision) == ("no", "2020_01", "0123e45")


def test_paths_start_at_the_file_and_overrides_at_the_working_directory(load, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/someone")
    monkeypatch.chdir("/")
    spec = load(f"{HEAD}sources: [{{path: [a.jsonl, ~/b.jsonl, 's3://c/d']}}]", store="elsewhere")
    assert spec.blend.sources[0].path == [f"{tmp_path}/a.jsonl", "/home/someone/b.jsonl", "s3://c/d"]
    assert (spec.blend.output_dir, spec.store) == (f"{tmp_path}/out", "/elsewhere")
    assert load(HEAD + ONE).store == f"{tmp_path}/tokenblend-store"
    monkeypatch.setenv("TOKENBLEND_STORE", "s3://bucket/store/")
    assert load(HEAD + ONE).store == "s3://bucket/store"


def test_groups_and_each_share_a_weight_and_pass_options_down(load):
    spec = load(f"""{HEAD}max_epochs: 2
sources:
  - name: web
    weight: 0.6
    content_field: body
    sources:
      - {{path: a.jsonl, weight: 1}}
      - {{path: b.jsonl, weight: 2, max_epochs: 5}}
      - {{path: off.jsonl, weight: 0}}
  - {{name: wiki, hf_dataset: org/wiki, config: "2023.{{each}}", each: [en, no], weight: 0.3}}
  - {{name: code, path: "code/{{each}}/*.jsonl", each: {{py: 3, go: 1}}, weight: 0.1}}
""")
    found = shares(spec.tree, {"wiki-en": 900, "wiki-no": 100})
    expected = {"a": "0.2", "b": "0.4", "wiki-en": "0.27", "wiki-no": "0.03", "code-py": "0.075", "code-go": "0.025"}
    assert found == {name: Fraction(share) for name, share in expected.items()}
    assert cap_of(10**18, found["wiki-en"]) == 27 * 10**16
    entries = [spec.sources[name].entry for name in ("a", "b", "wiki-no")]
    assert [(one.content_field, one.max_epochs, one.config) for one in entries] == [
        ("body", 2, None),
        ("body", 5, None),
        ("text", 2, "2023.no"),
    ]


def test_temperature_flattens_weights_by_size(load):
    spec = load(f"{HEAD}temperature: 2\nsources: [{{path: a}}, {{path: b}}]")
    assert shares(spec.tree, {"a": 1600, "b": 100}) == {"a": Fraction(4, 5), "b": Fraction(1, 5)}


def test_an_ablation_is_three_lines(load, tmp_path):
    load(f"{HEAD}seed: 7\nsources: [{{path: a.jsonl, weight: 1}}, {{path: b.jsonl, weight: 1}}]", "base/blend.yaml")
    spec = load("extends: base/blend.yaml\noutput_dir: no-b\nweights: {b: 0}\n")
    assert (list(spec.sources), spec.blend.seed, spec.blend.output_dir) == (["a"], 7, f"{tmp_path}/no-b")
    assert spec.sources["a"].entry.path == [f"{tmp_path}/base/a.jsonl"]


def test_an_extension_merges_sources_by_name_and_adds_the_rest(load):
    load(f"{HEAD}sources: [{{name: a, path: a.jsonl, weight: 1}}]", "base.yaml")
    spec = load("extends: base.yaml\nsources: [{name: a, max_samples: 5}, {path: c.jsonl, weight: 3}]\n")
    assert [(name, source.weight, source.entry.max_samples) for name, source in spec.sources.items()] == [
        ("a", 1, 5),
        ("c", 3, None),
    ]


@pytest.mark.parametrize(
    "entry",
    [
        "{name: g, sources: [{name: g-a, path: a, weight: %s}, {name: g-b, path: b, weight: 1}]}",
        "{name: g, sources: [{path: g-a, weight: %s}, {path: g-b, weight: 1}]}",
        "{name: g, path: '{each}', each: {a: %s, b: 1}}",
    ],
)
def test_a_variants_weight_wins_over_the_bases_weights_at_any_depth(load, entry):
    load(f"{HEAD}sources: [{entry % 1}]\nweights: {{g-a: 0}}", "base.yaml")
    spec = load(f"extends: base.yaml\nsources: [{entry % 9}]")
    assert shares(spec.tree, {}) == {"g-a": Fraction(9, 10), "g-b": Fraction(1, 10)}


def test_a_variant_does_not_repeat_an_input_by_accident(load):
    load(f"{HEAD}{ONE}", "base.yaml")
    with pytest.raises(BlendFileError, match="Add `name: a` to change that one"):
        load("extends: base.yaml\nsources: [{path: a.jsonl, weight: 9}]")
    assert list(load("extends: base.yaml\nsources: [{name: b, path: a.jsonl, weight: 9}]").sources) == ["a", "b"]


def test_a_variant_can_turn_the_temperature_off(load):
    load(f"{HEAD}temperature: 2\nsources: [{{path: a}}, {{path: b}}]", "base.yaml")
    spec = load("extends: base.yaml\ntemperature: null\nweights: {a: 3, b: 1}")
    assert shares(spec.tree, {}) == {"a": Fraction(3, 4), "b": Fraction(1, 4)}


def test_the_saved_config_is_the_same_blend_without_secrets(load):
    spec = load(f"""{HEAD}outputs: [megatron, {{llmq: {{pad_to: 512}}}}]
sources:
  - {{path: "s3://b/{{each}}", each: [x, y], weight: 39.9, storage_options: {{anon: false, secret: hunter2}}}}
  - {{path: "https://me:hunter2@example.org/a.jsonl?signature=hunter2", weight: 0.1, validation: {{tokens: 1M}}}}
""")
    saved = spec.as_yaml("spread")
    assert "hunter2" not in saved and "hunter2" not in "".join(spec.sources)
    assert yaml.safe_load(saved)["sources"][0]["storage_options"] == {"anon": False}
    again = load(saved, "again.yaml")
    assert (again.as_yaml("spread"), list(again.sources)) == (saved, list(spec.sources))


def test_an_extension_finds_a_derived_name_and_replaces_the_fields(load):
    load(f"{HEAD}sources: [{{path: a.jsonl, prompt_field: q, response_field: r}}]", "base.yaml")
    [source] = load("extends: base.yaml\nsources: [{name: a, content_field: body}]\n").sources.values()
    assert (source.entry.content_field, source.entry.prompt_field) == ("body", None)


def test_a_field_or_a_template_replaces_the_inherited_way_to_the_same_part():
    sources = [
        {"name": "field", "path": "a", "prompt_field": "q"},
        {"name": "text", "path": "a", "content_field": "body"},
        {"name": "same", "path": "a", "system_field": "persona"},
    ]
    top = {"tokenizer": "t", "output_dir": "out", "prompt_template": "{{ q }}?", "response_field": "a"}
    entries = [source.entry for source in load_spec(top | {"sources": sources}).sources.values()]
    assert [(one.prompt_field, one.prompt_template, one.response_field, one.system_field) for one in entries] == [
        ("q", None, "a", None),
        (None, None, None, None),
        (None, "{{ q }}?", "a", ["persona"]),
    ]


def test_a_chat_templates_variables_have_the_types_that_they_are_written_with(load):
    variables = "chat_template_kwargs: {enable_thinking: false, depth: [3, 0.5], effort: low, quoted: 'false'}\n"
    spec = load(f"{HEAD}{variables}sources: [{{path: '{{each}}.jsonl', each: [a], name: s}}]")
    expected = {"enable_thinking": False, "depth": [3, 0.5], "effort": "low", "quoted": "false"}
    for one in (spec, load(spec.as_yaml("spread"), "config.yaml")):
        assert one.sources["s-a"].entry.chat_template_kwargs == expected


def test_the_published_form_hides_a_paths_query_and_keeps_that_in_a_filter(load):
    where = "url == 'https://example.org/page?id=1'"
    spec = load(f'{HEAD}where: "{where}"\nsources: [{{path: "https://example.org/a.jsonl?sig=secret"}}]')
    assert "secret" not in (published := spec.as_yaml("spread"))
    assert load(published, "config.yaml").blend.where == where
