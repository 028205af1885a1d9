"""A hole in a file never passes as one bad record."""

import gzip

import pytest

from support import jsonl, texts, texts_of
from tokenblend.documents.records import weigh_lines
from tokenblend.limits import LIMITS
from tokenblend.tools.plan import plan
from tokenblend.tools.preview import preview

WHOLE = jsonl(texts(4000, words=3))


def with_hole(content, start=0.25, end=0.75):
    start, end = int(start * len(content)), int(end * len(content))
    return content[:start] + bytes(end - start) + content[end:]


@pytest.mark.parametrize("save", [bytes, gzip.compress])
def test_a_file_whose_middle_half_is_zeros_fails_in_every_command(project, save):
    path = project.write("a.jsonl", save(with_hole(WHOLE)))
    line = WHOLE[: len(WHOLE) // 4].count(b"\n") + 1
    for error in (project.error(path), plan(project.blend(path)).sources[0].error):
        assert "(50.0%), which is over the limit" in error and f"a.jsonl, line {line}: " in error
    assert any("(50.0%)" in warning for warning in preview(project.blend(path), 0, (), {})[0].warnings)
    result = project.run(path, max_bad_fraction=0.26)
    assert result.sources[0].dropped == {"bad": 1}
    assert any(f"bad records take up {len(WHOLE) / 2000:.0f}" in warning for warning in result.warnings)


def test_the_plan_of_a_large_source_sees_a_hole(project, small_chunks, monkeypatch):
    for name in ("estimate_bytes", "least_estimate_bytes"):
        monkeypatch.setattr(LIMITS, name, 256)
    monkeypatch.setattr(LIMITS, "rehearsed_chunks", 0)
    path = project.write("a.jsonl", with_hole(WHOLE[: WHOLE.index(b"\n", 100_000) + 1], 0.41, 0.43))
    assert "over the limit of 1.0%" in plan(project.blend(path, max_bad_fraction=0.005)).sources[0].error


def test_a_record_past_the_limit_counts_with_all_its_bytes(project, small_chunks, monkeypatch):
    monkeypatch.setattr(LIMITS, "record_bytes", 8192)
    error = project.error(project.write("a.jsonl", with_hole(WHOLE)), max_bad_fraction=0.1)
    assert 46 < float(error.split("(")[1].split("%")[0]) < 51


def test_a_long_record_that_can_be_parsed_is_one_record(project):
    path = project.write("a.jsonl", WHOLE + jsonl([{"other": "x" * len(WHOLE)}]))
    assert project.source(path).dropped == {"bad": 1}


@pytest.mark.parametrize("unit", ["file", "paragraph", "line"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_text_file_that_is_half_a_hole_stops_the_run(project, unit, encoding):
    whole = "".join(f"Paragraph {number}.\n\n" for number in range(4000))
    quarter = len(whole) // 4
    path = project.write("a.txt", (whole[:quarter] + "\0" * 2 * quarter + whole[-quarter:]).encode(encoding))
    ends = {"file": 0, "paragraph": whole.rindex("\n\n", 0, quarter) + 2, "line": quarter}
    line = whole[: ends[unit]].count("\n") + 1
    assert f"a.txt, line {line}: a run of NUL bytes" in project.error(path, text_unit=unit)


def test_a_book_with_a_hole_is_never_trained_on(project):
    project.write("books/a.txt", b"One " + bytes(64) + b"book")
    project.write("books/b.txt", b"Another\0book")
    source = project.source("books", max_bad_fraction=0.5)
    assert (texts_of(source), source.dropped) == (["Another\0book"], {"bad": 1})


def test_texts_that_were_converted_with_their_holes_stop_the_run(project):
    path = project.write("a.jsonl", ["one", "tw" + "\0" * 300 + "o"])
    assert "In 1 of 2 records there is a run of NUL bytes" in project.error(path)


def test_a_small_hole_counts_for_the_records_that_it_swallowed(project):
    path = project.write("a.jsonl", with_hole(WHOLE, 0.5, 0.508))
    assert "(0.8%), which is over the limit of 0.2%" in project.error(path)


@pytest.mark.parametrize("row", [b"1%b1,text,x", b"1,te%bxt,x", b"1,text,x%bx", b"1,text,%b,text,x"])
def test_a_hole_in_any_column_of_a_csv_counts_with_its_size(project, row):
    rows = b"1,text,x\n" * 2000
    path = project.write("a.csv", b"id,text,other\n" + rows + row % bytes(9000) + b"\n" + rows)
    error = project.error(path)
    assert "Bad records take up 9.1 kB" in error and "line 2002: a run of NUL" in error


def test_the_plan_of_a_file_of_bare_texts_with_a_broken_line(project, monkeypatch):
    monkeypatch.setattr(LIMITS, "rehearsed_chunks", 0)
    path = project.write("a.jsonl", b'"one"\n"two"\noops\n"three"\n')
    assert [one.line for one in weigh_lines((project.root / "a.jsonl").read_bytes()).bad] == [2]
    assert "a.jsonl, line 3" in plan(project.blend(path)).sources[0].error


def test_a_hole_at_the_start_is_named(project):
    assert "a.jsonl starts with NUL bytes" in project.error(project.write("a.jsonl", bytes(4096) + jsonl(texts(50))))
