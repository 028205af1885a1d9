"""`where` on flags, dates, lists, narrow floats and partitions, and on rows and files that lack its fields."""

import csv
import io
import itertools
import operator
import zipfile
from datetime import date, datetime, timedelta

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
import yaml

import tokenblend
from support import jsonl, texts, texts_of
from tokenblend import BlendFileError
from tokenblend.errors import DataError
from tokenblend.selection.filters.expression import compile_filter

DAYS = [datetime(2023, 9, 20), datetime(2024, 1, 2), datetime(2024, 3, 5), datetime(2024, 11, 30)]
ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge, "==": operator.eq}


def matching(where, values):
    return compile_filter(where).sort_lines(jsonl({"a": value} for value in values)).matching


def as_csv(*rows):
    csv.writer(buffer := io.StringIO()).writerows(rows)
    return buffer.getvalue().encode()


@pytest.mark.parametrize("where", ["not attributes.dup", "attributes.dup is not true and not attributes.dup"])
def test_a_flag_that_is_not_there_is_false(project, where):
    flags = [{}, {"dup": []}, {"dup": None}, {"dup": float("nan")}, {"dup": "[]"}, {"dup": [[0, 4, 1.0]]}]
    rows = [{"text": f"row {number}", "attributes": flag} for number, flag in enumerate(flags)]
    project.write("data/a.jsonl", [*rows, {"text": "bare"}])
    project.write("data/b.jsonl", ["never flagged"])
    result = project.run("data", where=where)
    assert texts_of(result.sources[0]) == [*(f"row {number}" for number in range(5)), "bare", "never flagged"]
    assert not any("`where`" in warning for warning in result.warnings)


@pytest.mark.parametrize("cell", ["no", "N", "f", "None"])
def test_a_flag_that_may_spell_false_is_never_taken_for_true(cell):
    with pytest.raises(DataError, match=f"a row has '{cell}'.*`a != '{cell}'`"):
        matching("not a", [cell])


def test_rows_that_leave_only_because_a_value_is_missing_are_counted(project):
    rows = [{"text": "kept", "a": 2}, {"text": "low", "a": 0}, {"text": "missing"}, {"text": "odd", "a": "n/a"}]
    path = project.write("a.jsonl", rows)
    [warning] = [warning for warning in project.run(path, where="a > 1").warnings if "`where`" in warning]
    assert "In 2 of 4 records `where` compares `a`" in warning and "a.jsonl, line 3" in warning
    assert not any("`where`" in warning for warning in project.run(path, where="a is number and a > 1").warnings)


@pytest.mark.parametrize(
    "spelling",
    [
        "%Y-%m-%d",
        "%Y/%-m/%-d",
        "%Y-%-m-%-d",
        "%Y.%m.%d",
        "%Y%m%d",
        "%Y-%m-%d %H:%M:%S",
        "%Y-%m-%dT%H:%M:%SZ",
        " %Y-%m-%d",
        "%-d %b %Y",
        "%B %-d, %Y",
        "%d-%b-%Y",
        "%a, %d %b %Y %H:%M:%S GMT",
    ],
)
def test_a_date_with_one_meaning_is_compared_as_a_date(spelling):
    cells = [day.strftime(spelling) for day in DAYS]
    for sign, compare in ORDERS.items():
        expected = [number for number, day in enumerate(DAYS) if compare(day, DAYS[2])]
        assert matching(f"a {sign} '2024-03-05'", cells) == matching(f"a | trim {sign} '2024-03-05'", cells) == expected
    assert matching("'2024-01' <= a < '2024-03-05 08:00'", [*cells, "unknown"]) == [1, 2]
    assert matching("a in ['2024-01-02']", cells) == [1]
    if not cells[0].isdigit():  # beside a number, those are numbers
        assert matching("a >= '2024'", cells) == [1, 2, 3]


def test_two_fields_and_two_zones_are_compared_as_moments():
    rows = [{"a": "2024/9/1", "b": "2024-10-01"}, {"a": "2024-01-01T10:00+02:00", "b": "2024-01-01 09:00Z"}]
    assert compile_filter("a < b").sort_lines(jsonl(rows)).matching == [0, 1]
    assert matching("a >= '2024-01-01'", ["2024-01-01T00:00+01:00", "2023-12-31T23:59-05:00"]) == [0]


@pytest.mark.parametrize("where", ["a >= '2024-01-01'", "'2024-01' < a", "a == '2024-01-02'", "a is ge('2024-01-01')"])
@pytest.mark.parametrize("cell", ["01/02/2024", "1.2.2024", "13/2/24", "5-Mar-24", "45356", "1701011200000"])
def test_a_date_with_no_one_meaning_is_never_guessed(where, cell):
    with pytest.raises(DataError, match=f"needs a date, and a row has '{cell}'.*strptime"):
        matching(where, [cell])


def test_the_fix_for_an_ambiguous_date_works(project):
    path = project.write("a.csv", b"text,date\nold,9/20/2023\nmarch,3/5/2024\njanuary,1/2/2024\n")
    for where in ("date >= '2024-01-01'", "date >= '2024'"):
        error = project.error(path, where=where)
        assert "a row has '3/5/2024'" in error and "`date | strptime('%m/%d/%Y')`" in error and "line 3" in error
    assert texts_of(project.source(path, where="date | strptime('%m/%d/%Y') >= '2024-01-01'")) == ["march", "january"]
    assert "a row has '9/20/2023'" in project.error(path, where="date | strptime('%d/%m/%Y') >= '2024-01-01'")
    with pytest.raises(BlendFileError, match="the date '1/2/2024'"):
        project.run(path, where="date >= '1/2/2024'")


def test_texts_that_only_resemble_dates_stay_texts():
    assert matching("a >= '2023-06'", ["2023-50", "2023-14", "2022-49"]) == [0, 1]
    assert matching("a == '3/5/2024'", ["3/5/2024", "1/2/2024"]) == [0]
    assert matching("a < 'm'", ["3/5/2024", "zebra"]) == [0]


def test_a_parquet_files_dates_and_timestamps_match_as_in_pandas(project):
    stamps = pd.to_datetime([DAYS[2] + timedelta(hours=hours) for hours in (-1, 0, 1)]).as_unit("ns")
    frame = pd.DataFrame({"text": texts(3), "at": stamps, "day": [date(2024, 3, day) for day in (4, 5, 6)]})
    frame.to_parquet(path := project.root / "a.parquet")
    for where in ("at <= '2024-03-05'", "day <= '2024/3/5'"):
        assert texts_of(project.source(path, where=where)) == list(frame.text[frame["at"] <= "2024-03-05"])


@pytest.mark.parametrize(
    "spell",
    [list, str, lambda items: str(np.array(items)), lambda items: str(items).replace("'", '"')],
    ids=["list", "python", "numpy", "json"],
)
@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ("'nano' in a", [0]),
        ("'nano' not in a", [1, 2]),
        ("a | length == 2", [0]),
        ("a[0] == 'nano_v2'", [1]),
        ("a == ['nano_v2']", [1]),
        ("not a", [2]),
        ("a | select('eq', 'super') | list", [0]),
    ],
)
def test_a_list_that_was_saved_as_a_text_is_a_list(spell, where, expected):
    assert matching(where, map(spell, (["nano", "super"], ["nano_v2"], []))) == expected


def test_a_csv_files_lists_and_objects_are_read_and_its_documents_stay_texts(project):
    rows = [("['a nano']", "['nano', 'super']", "{'k': 1}"), ("other", "['nano_v2']", '{"k": 2}')]
    path = project.write("a.csv", as_csv(("text", "used_in", "meta"), *rows))
    for where in ("'nano' in used_in", "meta.k + 1 == 2", "'nano' in text", "text | length > 5"):
        assert texts_of(project.source(path, where=where)) == ["['a nano']"]


def test_spaces_around_a_cell_do_not_hide_its_value(project):
    path = project.write("a.csv", b"text,lang,used_in\none,en  , ['nano']\ntwo,en, ['nano_v2']\n")
    assert texts_of(project.source(path, where="lang == 'en' and 'nano' in used_in")) == ["one"]


@pytest.mark.parametrize("cell", ["nano_v2,super", "nano_v2; super", "super|nano_v2", "{nano_v2}", "[nano_v2, x]"])
def test_joined_words_that_match_only_as_a_text_stop_with_both_fixes(cell):
    with pytest.raises(DataError, match="as a text but not as a list") as raised:
        matching("'nano' in a", [cell])
    as_list, as_text = str(raised.value).split("`")[1::2]
    cells = [cell, cell.replace("_v2", "")]
    assert (matching(as_list, cells), matching(as_text, cells), matching("'nano' in a", cells[1:])) == (
        [1],
        [0, 1],
        [0],
    )


@pytest.mark.parametrize(("name", "write"), [("a.parquet", pq.write_table), ("a.arrow", pyarrow.feather.write_feather)])
def test_a_narrow_float_on_the_threshold_matches_as_in_pandas(project, name, write):
    scores = pa.array([0.1, 0.7, 0.9], pa.float32())
    columns = {
        "score": scores,
        "half": pa.array(np.array([0.1, 0.7, 0.9], np.float16)),
        "meta": pa.StructArray.from_arrays([scores], ["score"]),
        "scores": pa.ListArray.from_arrays([0, 1, 2, 3], scores),
    }
    write(table := pa.table({"text": texts(3), **columns}), path := project.root / name)
    frame = table.to_pandas()
    for field, sign in itertools.product(("score", "half", "meta.score", "scores[0]"), (">=", "<=")):
        expected = list(frame.text[ORDERS[sign](frame.score, 0.7)])
        assert texts_of(project.source(path, where=f"{field} {sign} 0.7")) == expected and len(expected) == 2


def test_a_narrow_float_of_a_streamed_dataset_matches_too(project):
    features = [{"name": "text", "dtype": "string"}, {"name": "score", "dtype": "float32"}]
    project.write("folder/README.md", f"---\n{yaml.safe_dump({'dataset_info': {'features': features}})}---\n".encode())
    with zipfile.ZipFile(project.root / "folder/train.zip", "w") as archive:
        archive.writestr("a.jsonl", jsonl([{"text": "low", "score": 0.1}, {"text": "edge", "score": 0.7}]))
    assert texts_of(project.source({"hf_dataset": "./folder", "split": "train"}, where="score >= 0.7")) == ["edge"]


def test_the_columns_of_a_partitioned_table_are_in_its_folders(project):
    frame = pd.DataFrame({"text": texts(4), "lang": ["en", "de", "pt/br", None], "year": [9, 10, 10, 10]})
    frame.to_parquet(project.root / "data", partition_cols=["lang", "year"])
    project.write("lines/lang=en/a.jsonl", ["from the folder", {"text": "its own", "lang": "de"}])
    for path, where, expected in (
        ("data", "lang is defined and lang == 'en'", texts(4)[:1]),
        ("data/*/year=10", "year > 9 and lang | default('') == 'pt/br'", texts(4)[2:3]),
        ("data", "lang is none", texts(4)[3:]),
        ("lines", "lang == 'en'", ["from the folder"]),
    ):
        assert texts_of(project.source(path, where=where)) == expected
    assert tokenblend.plan(project.root / "blend.yaml").sources[0].error is None


SAVERS = {
    "jsonl": jsonl,
    "csv": lambda rows: as_csv(rows[0], *(row.values() for row in rows)),
    "parquet": lambda rows: pd.DataFrame(rows).to_parquet(),
}


@pytest.mark.parametrize("kind", SAVERS)
@pytest.mark.parametrize(("where", "values"), [("a >= 3", (1, 4)), ("a", (False, True)), ("not a", (True, False))])
def test_a_file_with_another_name_for_the_field_stops_the_run(project, kind, where, values):
    for name, field in (("one", "a"), ("two", "rating")):
        rows = [{"text": f"{name} {number}", field: value} for number, value in enumerate(values)]
        project.write(f"data/{name}.{kind}", SAVERS[kind](rows))
    lead, keep, drop = project.error("data", where=where).split("\n")
    assert f"data/two.{kind}: in its 2 rows read, `a` is always missing" in lead
    assert not project.out.joinpath("current").exists()
    assert texts_of(project.source("data", **yaml.safe_load(keep))) == ["one 1", "two 0", "two 1"]
    assert texts_of(project.source("data", **yaml.safe_load(drop))) == ["one 1"]


def test_a_file_that_lacks_a_field_which_decides_nothing_is_ordinary(project):
    project.write("data/pages.jsonl", [{"text": "page", "kind": "page", "a": 4}])
    project.write("data/images.jsonl", [{"kind": "image"}])
    assert texts_of(project.source("data", where="kind == 'page' and a > 3")) == ["page"]


def test_a_file_whose_field_has_another_type_stops_the_run(project):
    project.write("data/one.jsonl", [{"text": "one", "a": 4}])
    project.write("data/two.jsonl", [{"text": "two", "a": "high"}])
    assert "two.jsonl: in its 1 row read, `a` is never of the type" in project.error("data", where="a > 3")


@pytest.mark.parametrize("is_warm", [False, True])
def test_the_tolerance_is_decided_from_the_exact_count_of_matching_bad_records(project, is_warm):
    rows = [*[{"text": 7, "a": 0}] * 1000, *[{"text": 7, "a": 1}] * 900, *({"text": one, "a": 1} for one in texts(100))]
    path = project.write("a.jsonl", rows + [{"text": "", "a": 0}] * 900)
    if is_warm:
        project.run(path, max_bad_fraction=1)
    error = project.error(path, where="a == 1", max_bad_fraction=0.89)
    assert "900 bad records in 1,000 is over" in error and "a.jsonl, line 1001" in error
    assert project.source(path, where="a == 1", max_bad_fraction=0.9).dropped == {"bad": 900, "filtered": 1900}


def test_rows_that_are_filtered_out_neither_dilute_nor_add_to_the_damage(project):
    others = jsonl([{"text": "\0" * 64, "a": 0}] * 3000)
    good, bad = jsonl([{"text": "good", "a": 1}]), jsonl([{"text": 7, "a": 1}])
    assert "1 bad record in 2 " in project.error(project.write("a.jsonl", others + good + bad), where="a == 1")
    source = project.source(project.write("a.jsonl", others + b"{]}\n" + good), where="a == 1")
    assert (texts_of(source), source.dropped) == (["good"], {"bad": 1, "filtered": 3000})
