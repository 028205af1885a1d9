"""The `where`s of a file, a group, a source and a variant."""

import itertools
import json

import pytest
import yaml

from support import locked_steps, rewrite_record, run_steps, texts_of
from tokenblend import BlendFileError
from tokenblend.hashing import checksum

ROWS = [
    {"text": f"{lang} {score} {year}", "lang": lang, "score": score, "year": year}
    for lang, score, year in itertools.product(("en", "de"), range(4), (2023, 2024))
]


def those(test):
    return [row["text"] for row in ROWS if test(**row)]


def test_the_filters_of_the_file_the_group_and_the_source_all_hold(project):
    a, b, c = (project.write(f"{name}.jsonl", ROWS) for name in "abc")
    members = [
        {"path": a, "where": "year == 2024 or score == 3"},
        {"path": b},
        {"name": "exempt", "path": c, "where": None},
    ]
    slices = {"name": "slice", "path": a, "each": ["de"], "where": "lang == '{each}'"}
    result = project.run({"sources": members, "where": "lang == 'en'"}, slices, where="score >= 2")
    expected = [
        those(lambda lang, score, year, **_: score >= 2 and lang == "en" and (year == 2024 or score == 3)),
        those(lambda lang, score, **_: score >= 2 and lang == "en"),
        those(lambda **_: True),
        those(lambda lang, score, **_: score >= 2 and lang == "de"),
    ]
    assert list(map(texts_of, result.sources)) == expected
    for again in (run_steps(project.out / "config.yaml"), locked_steps(project.out)):
        assert list(map(texts_of, again.sources)) == expected


def test_a_config_that_was_published_with_two_filters_keeps_its_meaning(project):
    project.run({"path": project.write("a.jsonl", ROWS), "where": "lang == 'en'"})
    version = (project.out / "current").resolve()
    config = (version / "config.yaml").read_bytes() + b"where: score >= 2\n"
    manifest = json.loads((version / "manifest.json").read_text())
    manifest["files"]["config.yaml"] = {"pieces": [[len(config), checksum(config)]]}
    (version / "config.yaml").write_bytes(config)
    rewrite_record(version / "manifest.json", manifest)
    for again in (
        locked_steps(version, output_dir=str(project.root / "locked")),
        run_steps(version / "config.yaml", output_dir=str(project.root / "again")),
    ):
        assert texts_of(again.sources[0]) == those(lambda lang, **_: lang == "en")


def test_a_users_own_config_in_the_output_folder_is_a_blend_file(project):
    source = {"path": project.write("a.jsonl", ROWS), "where": "lang == 'en'"}
    blend = project.blend(source, where="score >= 2", file="out/config.yaml", output_dir=".")
    for _ in range(2):
        assert texts_of(run_steps(blend).sources[0]) == those(lambda lang, score, **_: lang == "en" and score >= 2)


def variant_of(project, sources, variant, **keys):
    base = project.blend(*sources, file="base.yaml", **keys)
    blend = project.write("variant.yaml", yaml.safe_dump({"extends": base, "output_dir": "other", **variant}).encode())
    return [texts_of(source) for source in run_steps(blend).sources]


@pytest.mark.parametrize(
    ("own", "variant", "test"),
    [
        ("score >= 3", {"where": "score >= 1"}, lambda score, **_: score >= 1),
        ("score >= 1", {"where": "score >= 3"}, lambda score, **_: score >= 3),
        ("lang == 'en'", {"where": "score >= 3"}, lambda lang, score, **_: lang == "en" and score >= 3),
        ("score >= 3", {"where": None}, lambda **_: True),
        (None, {"where": "score >= 3"}, lambda score, **_: score >= 3),
        ("score >= 3", {"sources": [{"name": "a", "where": None}]}, lambda year, **_: year == 2024),
        (
            "score >= 3 and lang == 'en'",
            {"where": "score >= 1", "sources": [{"name": "a", "where": "lang == 'en'"}]},
            lambda lang, score, **_: lang == "en" and score >= 1,
        ),
    ],
)
def test_a_variants_filter_replaces_the_bases_tests_of_the_same_fields(project, own, variant, test):
    source = {"path": project.write("a.jsonl", ROWS), "where": own}
    assert variant_of(project, [source], variant, where="year == 2024") == [those(test)]


def test_a_variants_filter_leaves_the_slices_of_one_input_apart(project):
    data = project.write("a.jsonl", ROWS)
    slices = [{"path": data, "where": "score < 2"}, {"path": data, "where": "score >= 2"}]
    assert variant_of(project, slices, {"where": "score >= 1"}) == [
        those(lambda score, **_: score == 1),
        those(lambda score, **_: score >= 2),
    ]


def test_a_variants_filter_that_may_replace_a_part_of_another_stops(project):
    source = {"path": project.write("a.jsonl", ROWS), "where": "score >= 3 and lang == 'en'"}
    with pytest.raises(BlendFileError, match=r"`a` has `where: score >= 3 and .* also tests `score`, but not `lang`"):
        variant_of(project, [source], {"where": "score >= 1"})


@pytest.mark.parametrize("kind", ["each", "slices"])
def test_a_variants_filter_does_not_lose_to_a_threshold_beside_a_slice(project, kind):
    source = {"name": "a", "path": project.write("a.jsonl", ROWS)}
    sources = {
        "each": [source | {"each": ["en", "de"], "where": "score >= 3 and lang == '{each}'"}],
        "slices": [source | {"name": lang, "where": f"score >= 3 and lang == '{lang}'"} for lang in ("en", "de")],
    }[kind]
    for where in ("score >= 1", None):
        with pytest.raises(BlendFileError, match="divides an input among sources and also tests `score`"):
            variant_of(project, sources, {"where": where})
    assert variant_of(project, sources, {"where": "year == 2024"}) == [["en 3 2024"], ["de 3 2024"]]
    restated = [{"name": own["name"], "where": own["where"].partition(" and ")[2]} for own in sources]
    assert list(map(len, variant_of(project, sources, {"where": "score >= 1", "sources": restated}))) == [6, 6]


def test_a_variants_filter_replaces_that_of_a_group_of_slices(project):
    slices = [
        {"name": lang, "path": project.write("a.jsonl", ROWS), "where": f"lang == '{lang}'"} for lang in ("en", "de")
    ]
    group = {"name": "both", "sources": slices, "where": "score >= 3"}
    assert list(map(len, variant_of(project, [group], {"where": "score >= 1"}))) == [6, 6]


def test_token_shards_must_be_exempt_from_the_files_filter(project):
    with pytest.raises(BlendFileError, match="Set `where: null` on this source"):
        project.run({"path": "shards", "format": "llmc"}, where="score >= 2")
