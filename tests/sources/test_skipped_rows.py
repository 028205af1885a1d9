"""Rows of a CSV file that are empty, repeat the header, lack cells, or are swallowed by a stray quote."""

import csv
import io

import pytest

from support import texts_of

ROWS = [f"{number},document {number}\n" for number in range(900)]
CLEAN = "".join(["id,text\n", *ROWS])
UNTIDY = "".join(["id,text\n", *ROWS[:700], ",\n\n", "id,text\n", *ROWS[700:], "\ufeffid,text\n", ",\n", "\x1a"])


@pytest.mark.parametrize("separator", ",\t")
def test_they_are_counted_and_change_no_token(project, small_chunks, separator):
    clean = project.source(project.write("clean.csv", CLEAN.encode()))
    path = project.write("a.csv", UNTIDY.replace(",", separator).encode())
    for seed in (1, 2):  # the second run does not read the file
        result = project.run(path, seed=seed)
        assert texts_of(result.sources[0]) == texts_of(clean)
        assert result.sources[0].dropped == {"empty": 3, "repeated_header": 2}
        assert "the row repeats the header, and is dropped (first: a.csv, line 704)" in "".join(result.warnings)
    assert not clean.dropped


def test_they_are_counted_where_no_row_matches_the_filter(project, small_chunks):
    path = project.write("a.csv", UNTIDY.encode())
    for seed in (1, 2):
        source = project.source({"path": path, "where": "text == 'document 1'"}, seed=seed)
        assert source.dropped == {"empty": 3, "filtered": 899, "repeated_header": 2}


def test_files_that_share_a_chunk_keep_their_own_counts(project):
    blank = project.source(project.write("a.csv", b"id,text\n1,a\n,\n2,b\n"))
    joined = project.source(project.write("b.csv", b"id,text\n1,a\nid,text\n2,b\n"))
    assert (blank.dropped, joined.dropped) == ({"empty": 1}, {"repeated_header": 1})
    assert (blank.chunks_tokenized, joined.chunks_tokenized) == (1, 0)


def test_a_second_header_with_other_columns_stops_the_run(project):
    error = project.error(project.write("a.csv", f"{CLEAN}Text,id\nlast,900\n".encode()))
    assert "a.csv, line 902: a second header has other columns" in error


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (b"id,text,score\n1,whole,3\n2,broken\nby a line, and a comma,3\n3,whole,1\n", "a.csv, line 4"),
        (b"text,score\nwhole,3\nbroken\nby a line,3\n", "a.csv, line 3"),
        (b"id,text,score\n1,whole,3\n2,cut of", "a.csv is cut off"),
    ],
)
def test_a_row_that_is_cut_stops_the_run(project, table, message):
    error = project.error(project.write("a.csv", table))
    assert "fewer cells than the header" in error and message in error


def test_empty_cells_may_be_left_off_the_end_of_a_row(project):
    result = project.run(project.write("a.csv", b"id,text,note\n1,one\n2,two\n3,three,x\n4,four"))
    assert texts_of(result.sources[0]) == ["one", "two", "three", "four"]
    assert not any("fewer cells" in warning for warning in result.warnings)


@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize("between", [0, 1, 300])
@pytest.mark.parametrize("columns", ["id text", "text label", "id text label"])
def test_a_stray_quote_that_swallows_rows_stops_the_run(project, separator, between, columns):
    cells = ["first row", '"An open quote', *(f"good row {n}" for n in range(between)), 'a disk of 5"', "last row"]
    rows = [{"id": str(number), "text": text, "label": "ok"} for number, text in enumerate(cells)]
    lines = [columns.split(), *([row[name] for name in columns.split()] for row in rows)]
    path = project.write("a.tsv", "".join(separator.join(line) + "\n" for line in lines).encode())
    error = project.error(path)
    assert "a.tsv, line 3: a quote opens a cell" in error and "`quoted: false`" in error
    assert texts_of(project.source(path, quoted=False)) == cells


def test_a_stray_quote_in_a_table_of_one_column_stops_the_run(project):
    path = project.write("a.tsv", b'text\n"open\ngood\nshut"\nhe said "no"\n')
    assert "a.tsv, line 2: a quote opens a cell" in project.error(path)


@pytest.mark.parametrize("separator", ",\t")
@pytest.mark.parametrize("columns", ["text", "id text", "text id", "title text"])
def test_cells_with_line_breaks_and_separators_are_ordinary(project, separator, columns):
    cells = [
        "Dear Bob\nThanks, Al",
        "Add them\nWe get 1,000",
        "def f(a,b):\n\treturn g(a,b)",
        'He said\n"no"',
        "a\n\nb",
    ]
    writer = csv.DictWriter(table := io.StringIO(), columns.split(), extrasaction="ignore", delimiter=separator)
    writer.writeheader()
    writer.writerows({"id": number, "title": "A title", "text": text} for number, text in enumerate(cells))
    assert texts_of(project.source(project.write("a.csv", table.getvalue().encode()))) == cells


def test_a_cell_that_holds_a_table_is_read_once_the_blend_says_so(project):
    path = project.write("a.csv", b'id,text\n1,"a\n2,b\n3,c"\n')
    assert "`quoted: true`" in project.error(path)
    assert texts_of(project.source(path, quoted=True)) == ["a\n2,b\n3,c"]
