"""`where` over cells that are text matches what it does over typed values."""

import itertools

import pytest

from support import jsonl, texts_of
from tokenblend.errors import DataError
from tokenblend.limits import LIMITS
from tokenblend.selection.filters.expression import compile_filter

NUMBERS = [-1, 0, 2, 2.5, 3, 3.0, 9, 10, 11, 100, 1e-05]
ROWS = [{"a": a, "b": b, "flag": a > b, "m": {"a": a}} for a, b in itertools.product(NUMBERS, repeat=2)]
CELLS = [{key: str(row[key]) for key in ("a", "b", "flag")} | {"m": {"a": str(row["a"])}} for row in ROWS]


def matching(where, rows):
    return compile_filter(where).sort_lines(jsonl(rows))[0]


@pytest.mark.parametrize(
    ("where", "test"),
    [
        ("a >= 3", lambda a, b: a >= 3),
        ("a == 3", lambda a, b: a == 3),
        ("3 != a", lambda a, b: a != 3),
        ("a > '10'", lambda a, b: a > 10),
        ("a in [3, 10]", lambda a, b: a in (3, 10)),
        ("2 < m.a <= 10", lambda a, b: 2 < a <= 10),
        ("a > b", lambda a, b: a > b),
        ("a + b > 11", lambda a, b: a + b > 11),
        ("2 * a - b / 2 >= -a", lambda a, b: 2 * a - b / 2 >= -a),
        ("a % 2 == 1", lambda a, b: a % 2 == 1),
        ("[a, b] | max < 10", lambda a, b: max(a, b) < 10),
        ("a | float >= 3 and b | int == 2", lambda a, b: a >= 3 and int(b) == 2),
        ("a is gt(9)", lambda a, b: a > 9),
        ("not a", lambda a, b: not a),
        ("flag", lambda a, b: a > b),
        ("flag == false", lambda a, b: a <= b),
    ],
)
def test_text_and_typed_values_match_alike(where, test):
    expected = [number for number, row in enumerate(ROWS) if test(row["a"], row["b"])]
    assert 0 < len(expected) < len(ROWS)
    assert matching(where, ROWS) == matching(where, CELLS) == expected


@pytest.mark.parametrize(
    ("where", "cells", "expected"),
    [
        ("a == '01234'", ["01234", "1234"], [0]),
        ("a.startswith('01') and a | length == 3", ["012", "12", "0123"], [0]),
        ("a + '-x' == '1-x'", ["1", "2"], [0]),
        ("a >= '2020'", ["2019-12-31", "2020-01-01", "2021-03-01T08:00", "n/a"], [1, 2]),
        ("a < '2020-06-01'", ["2020-05-31", "2020-10-01", "2020"], [0, 2]),
        ("a < 'm'", ["1984", "emma", "ulysses"], [0, 1]),
        ("a > 3", ["inf", "-inf", "nan"], [0]),
        ("a != 3", ["n/a", " 4 ", "3"], [1]),
        ("a | replace(',', '.') | float > 3", ["3,5", "2,5"], [0]),
    ],
)
def test_what_is_meant_as_text_stays_text(where, cells, expected):
    assert matching(where, [{"a": cell} for cell in cells]) == expected


@pytest.mark.parametrize("where", ["a >= 3", "a > '3'", "a | float >= 3", "a | int >= 3", "a + 1 > 3"])
@pytest.mark.parametrize("cell", ["3,5", "1,000", "40%"])
def test_a_number_in_another_spelling_is_never_guessed(where, cell):
    with pytest.raises(DataError, match=f"a row has '{cell}'"):
        matching(where, [{"a": cell}])


def test_a_csv_file_is_filtered_by_its_numbers(project):
    data = project.write("a.csv", b"text;score\nnine;9\neleven;11\nhundred;100\n")
    assert texts_of(project.source(data, where="score > '10'")) == ["eleven", "hundred"]
    for line, rows in ((2, b"one;3,5\n"), (3, b"nine;9\none;3,5\n")):
        error = project.error(project.write("b.csv", b"text;score\n" + rows), where="score >= 3")
        assert "b.csv cannot be filtered: `where` needs a number, and a row has '3,5'" in error
        assert f"The row is on line {line}." in error


@pytest.mark.parametrize("where", ["d >= '2024-01-01'", "'2024-01-01' <= d"])
def test_a_number_beside_a_date_gives_the_seconds(project, where):
    data = project.write("a.jsonl", [{"text": "new", "d": 1709625600}])
    error = project.error(data, where=where)
    assert "a number with a date" in error and "write 1704067200" in error


def test_a_record_of_too_many_values_is_not_built(monkeypatch):
    monkeypatch.setattr(LIMITS, "record_values", 50)
    data = jsonl([{"a": 1}, {"a": 1, "b": [[]] * 100}, {"a": 2}]) + b"oops\n"
    assert compile_filter("a == 1").sort_lines(data)[:3] == ([0], [2], [1, 3])


def test_a_field_of_too_many_values_is_refused_only_if_it_is_read(monkeypatch):
    monkeypatch.setattr(LIMITS, "record_values", 50)
    rows = [{"a": 2}, {"a": 1, "b": [[]] * 100}]
    assert matching("a == 1", rows) == [1]
    with pytest.raises(DataError, match="`b` has over 50 values"):
        matching("b | length > 1", rows)


@pytest.mark.parametrize(
    ("where", "matching"),
    [
        ("a is true", [0]),
        ("a is not true", [1, 2, 3]),
        ("a is false", [1]),
        ("a is number", [0, 1, 2]),
        ("a is integer", [2]),
    ],
)
def test_a_test_of_type_sees_what_a_text_spells(where, matching):
    for values in (["true", "false", "3", '"x"'], ['"TRUE"', '"false"', '"3"', '"x"']):
        assert compile_filter(where).sort_lines("".join(f'{{"a": {one}}}\n' for one in values).encode())[0] == matching
