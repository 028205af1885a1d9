"""`where`, `min_document_tokens` and `exclude`."""

import csv
import gzip
import io
import json
import re

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
import xxhash

import tokenblend
from support import expected_ids, jsonl, texts, texts_of
from tokenblend import BlendFileError
from tokenblend.tools.preview import preview

pytestmark = pytest.mark.usefixtures("small_chunks")
ROWS = [
    {"text": text, "score": n % 5, "meta": {"topic": ("law", "science", "children's")[n % 3]}}
    for n, text in enumerate(texts(900))
]


def as_table(write):
    def save(rows):
        write(pa.Table.from_pylist(rows), buffer := io.BytesIO())
        return buffer.getvalue()

    return save


def as_csv(rows):
    csv.writer(buffer := io.StringIO()).writerows([("Score", "text"), *((row["score"], row["text"]) for row in rows)])
    return buffer.getvalue().encode()


SAVERS = {
    "jsonl": jsonl,
    "jsonl.gz": lambda rows: gzip.compress(jsonl(rows)),
    "json": lambda rows: json.dumps(rows, indent=1).encode(),
    "parquet": as_table(lambda table, to: pq.write_table(table, to, row_group_size=200)),
    "arrow": as_table(pyarrow.feather.write_feather),
    "csv": as_csv,
}


def those(test, rows=ROWS):
    return [row["text"] for row in rows if test(row)]


@pytest.mark.parametrize("kind", SAVERS)
def test_a_filter_keeps_the_matching_rows_and_a_new_threshold_tokenizes_nothing(project, kind):
    data = project.write(f"a.{kind}", SAVERS[kind](ROWS))
    source = project.source(data, where="score >= 3")
    assert (texts_of(source), source.records, source.dropped) == (
        those(lambda row: row["score"] >= 3),
        900,
        {"filtered": 540},
    )
    for where, least in (("score >= 1", 1), (None, 0)):
        again = project.source(data, where=where)
        assert texts_of(again) == those(lambda row, least=least: row["score"] >= least)
        assert again.chunks_tokenized <= 1  # the last chunk may have had no match


def test_a_changed_score_beside_the_same_text_is_noticed(project):
    for rows in (ROWS, [row | {"score": 4 - row["score"]} for row in ROWS]):
        source = project.source(project.write("a.parquet", SAVERS["parquet"](rows)), where="score == 4")
        assert texts_of(source) == those(lambda row: row["score"] == 4, rows)
    assert source.chunks_tokenized == 0


@pytest.mark.parametrize("sampling", ["spread", "quick"])
def test_the_cap_and_validation_are_met_by_matching_rows_and_plan_knows(project, sampling):
    data, wanted = project.write("a.jsonl", ROWS), those(lambda row: row["score"] == 0)
    keys = {"where": "score == 0", "target_tokens": 3000, "validation": {"documents": 10}, "sampling": sampling}
    [planned] = tokenblend.plan(project.blend(data, where="score == 0")).sources
    source = project.source(data, **keys)
    assert (
        source.tokens >= 3000
        and set(texts_of(source) + texts_of(source, "valid")) < set(wanted)
        and source.held_out == 10
    )
    assert planned.available_tokens == sum(map(len, expected_ids(wanted)))


def test_each_slices_one_file_which_is_tokenized_once(project):
    entry = {
        "name": "web",
        "path": project.write("a.jsonl", ROWS),
        "where": "meta.topic == '{each}'",
        "each": ["law", "children's"],
    }
    law, children = project.run(entry).sources
    assert texts_of(law) == those(lambda row: row["meta"]["topic"] == "law")
    assert texts_of(children) == those(lambda row: row["meta"]["topic"] == "children's")
    assert law.chunks_tokenized + children.chunks_tokenized == len(list(project.store.glob("chunks/*/*/*")))


@pytest.mark.parametrize(
    ("where", "kept"),
    [
        ("a > 1", "big"),
        ("a != 2", "small"),
        ("not a > 1", "small"),
        ("a > 1 or b", "big null"),
        ("not (a > 1 and b)", "small missing text"),
        ("a is none", "null missing"),
        ("a == none", "null missing"),
        ("a is not defined", "null missing"),
        ("(a or 0) in [0, 1]", "small null missing"),
        ("a | default(0, true) in [0, 1]", "small null missing"),
        ("'x' in tags", "big"),
        ("url.startswith('https') or a == 1", "big small"),
        ("record['first name'] | lower == 'ada'", "text"),
    ],
)
def test_null_missing_and_mistyped_fields_match_neither_way(project, where, kept):
    rows = [
        {"text": "big", "a": 2, "b": True, "tags": ["x"], "url": "https://"},
        {"text": "small", "a": 1, "b": False, "tags": []},
        {"text": "null", "a": None, "b": True, "tags": None, "url": None},
        {"text": "missing", "b": False},
        {"text": "text", "a": "many", "first name": "Ada"},
    ]
    assert texts_of(project.source(project.write("a.jsonl", rows), where=where)) == kept.split()


def test_a_row_that_does_not_match_is_never_bad_and_a_chunk_of_such_is_not_tokenized(project):
    others = [{"kind": "image", "n": n} for n in range(1000)]
    rows = [*others, *({"kind": "page", "text": text} for text in texts(5)), {"kind": "image", "text": 7}]
    source = project.source(project.write("a.jsonl", rows), where="kind == 'page'")
    assert (texts_of(source), source.dropped) == (texts(5), {"filtered": 1001})
    assert source.chunks_tokenized <= 2
    assert "line 1007: not valid JSON" in project.error(
        project.write("a.jsonl", jsonl(rows) + b"{]}\n"), where="kind == 'page'", max_bad_fraction=0
    )


@pytest.mark.parametrize(
    ("kind", "where", "message"),
    [
        (
            "jsonl",
            "scroe >= 3",
            "no row has the field `scroe`. The 900 rows looked at have: text (text), score (number), meta.topic",
        ),
        ("parquet", "meta.subject == 'law'", "no row has the field `meta.subject`"),
        ("parquet", "scroe >= 3", "score (number)"),
        ("csv", "text != 3", "the test of `text` fails on every row (it compares str with 3)"),
        ("jsonl", "text + 1 > 3", "the test of `text` fails on every row"),
    ],
)
def test_a_filter_that_cannot_work_is_named_before_any_tokenizing(project, kind, where, message):
    assert message in project.error(project.write(f"a.{kind}", SAVERS[kind](ROWS)), where=where)
    assert message in tokenblend.plan(project.root / "blend.yaml").sources[0].error
    assert not (project.store / "chunks").exists()


@pytest.mark.parametrize("where", ["score = 3", "{{ score }}", "a }} {{ b", "true", "[1, 2] | random > a"])
def test_a_filter_that_is_no_expression_over_fields_is_a_mistake_of_the_blend(project, where):
    with pytest.raises(BlendFileError, match="`where`"):
        project.run(project.write("a.jsonl", ROWS), where=where)


def test_a_filter_that_matches_nothing_says_so(project):
    assert "900 filtered). Check `where`" in project.error(project.write("a.jsonl", ROWS), where="score > 9")


def test_a_lower_bound_on_length_tokenizes_nothing_again(project):
    data = project.write("a.jsonl", texts(300))
    project.run(data)
    source = project.source(data, min_document_tokens=50)
    long = [text for text, ids in zip(texts(300), expected_ids(texts(300)), strict=True) if len(ids) >= 50]
    assert (texts_of(source), source.dropped, source.chunks_tokenized) == (long, {"too_short": 300 - len(long)}, 0)


def id_of(text):
    return xxhash.xxh3_64_hexdigest(text.encode())


@pytest.mark.parametrize("sampling", ["spread", "quick"])
def test_excluding_a_document_swaps_just_that_one(project, sampling):
    data, keys = project.write("a.jsonl", texts(3000)), {"max_samples": 200, "sampling": sampling}
    before = texts_of(project.source(data, **keys))
    project.write("spikes.txt", f"\ufeff# from step 9\r\n\r\n{id_of(before[7]).upper()}  # this one\r\n".encode())
    for exclude in ("spikes.txt", [id_of(before[7])]):
        source = project.source(data, exclude=exclude, **keys)
        assert (set(before) - set(texts_of(source)), source.documents) == ({before[7]}, 200)
        assert (source.dropped, source.chunks_tokenized) == ({"excluded": 1}, 0)
    project.write("spikes.txt", b"")
    assert texts_of(project.source(data, exclude="spikes.txt", **keys)) == before


def test_a_wrong_list_of_ids_is_named(project):
    data = project.write("a.jsonl", texts(3))
    project.write("ids.txt", b"0123456789abcdef\nrow 7\n")
    for exclude, message in (("ids.txt", "ids.txt, line 2"), ("none.txt", "there is no file"), (["abc"], "item 1")):
        with pytest.raises(BlendFileError, match=message):
            project.run(data, exclude=exclude)


def test_inspect_shows_only_what_a_run_would_use(project):
    keys = {"where": "score == 2", "exclude": [id_of(ROWS[2]["text"])]}
    [shown] = preview(project.blend(project.write("a.parquet", SAVERS["parquet"](ROWS[:20])), **keys), 1, (), {})
    assert (shown.documents, shown.dropped) == (3, {"excluded": 1, "filtered": 16})
    assert shown.samples[0].stretches[0].text.startswith("doc 7 ")


def test_an_exclusion_that_meets_no_document_is_warned_of(project):
    result = project.run(project.write("a.jsonl", texts(20)), exclude=["00000000000000ff"])
    assert any(warning.startswith("`exclude` has 1 id and left out 0 documents") for warning in result.warnings)


def test_a_file_of_ids_that_is_empty_is_warned_of(project):
    result = project.run(project.write("a.jsonl", texts(3)), exclude=project.write("ids.txt", b""))
    assert f"`exclude`: {project.root}/ids.txt lists no id, so nothing is excluded." in result.warnings


@pytest.mark.parametrize(
    ("where", "keeps"),
    [
        (r"text is search('\bdoc \d*7\b')", lambda row: re.search(r"\bdoc \d*7\b", row["text"])),
        (r"text is search('\\bdoc \\d*7\\b')", lambda row: re.search(r"\bdoc \d*7\b", row["text"])),
        (r"text is not search('\p{Han}')", lambda row: "中" not in row["text"]),
        (r"meta.topic is match('(?i)LA|children\'')", lambda row: row["meta"]["topic"] != "science"),
        (
            "score is fullmatch('[13]') and meta.topic | upper is search('^S')",
            lambda row: row["score"] in (1, 3) and row["meta"]["topic"] == "science",
        ),
    ],
)
def test_regular_expressions(project, where, keeps):
    rows = ROWS[:90]
    assert texts_of(project.source(project.write("a.jsonl", rows), where=where)) == those(keeps, rows) != []


def test_no_pattern_runs_away_and_a_wrong_one_stops_the_run_at_once(project):
    path = project.write("a.jsonl", ["a" * 5000 + "!", "aaa"])
    assert texts_of(project.source(path, where="text is fullmatch('(a+)+')")) == ["aaa"]
    for pattern in ("(a", "(?=a)", r"(a)\1"):
        with pytest.raises(BlendFileError, match="regular expression that is not valid"):
            project.run(path, where=f"text is search('{pattern}')")


def test_a_filter_that_keeps_nothing_shows_the_values(project):
    path = project.write("a.jsonl", [row | {"rank": n / 2} for n, row in enumerate(ROWS[:90])])
    where = "meta.topic == 'Law' or rank > 100"
    for error in (project.error(path, where=where), tokenblend.plan(project.blend(path, where=where)).sources[0].error):
        assert '`meta.topic` is "law" (30), "science" (30), "children\'s" (30).' in error
        assert "In 90 rows looked at, `rank` is between 0.0 and 44.5." in error
