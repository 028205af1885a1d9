"""Rows of a CSV file that are empty, or repeat the header."""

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


def test_rows_that_lack_cells_are_kept_with_a_warning(project):
    path = project.write("a.csv", b"id,text,score,\n1,whole,3\n2,broken\nby a line, and a comma,3\n4,cut of")
    for seed in (1, 2):
        result = project.run(path, seed=seed)
        assert result.sources[0].documents == 4
        [warning] = [one for one in result.warnings if "fewer cells" in one]
        assert "In 2 of 4 records" in warning and "a.csv, line 3" in warning
