import csv
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tokenblend import BlendFileError
from tokenblend.experiments.tables import MAX_BYTES, name_key, read_shares, read_table, table_bytes

CLEAN = "run,web,code\na,0.75,0.25\nb,0.125,0.875\n"
SHARES = {"a": {"web": 0.75, "code": 0.25}, "b": {"web": 0.125, "code": 0.875}}


def table_of(tmp_path, content):
    (tmp_path / "t.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_table(tmp_path / "t.csv")


SAVED = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "quoted decimal commas": 'run,web,code\na,"0,75","0,25"\nb,"0,125","0,875"\n',
    "mark and CRLF": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "UTF-16": CLEAN.encode("utf-16"),
    "CR": CLEAN.replace("\n", "\r"),
    "titles": "sep=,\nSweep 3, small models, May\nSeed,4\n,,\n" + CLEAN,
    "empty rows and columns": ",run,,web,code,\n\n,a,,0.75,0.25,\n,,,,,\n,b,,0.125,0.875,\n",
    "case and spaces": " Run , WEB ,Code\xa0\n a , 0.75, 0.25\nb,.125,8.75E-1",
    "percent": "run;web;code\na;75%;25 %\nb;12,5%;87,5%\n",
    "unscaled": "run,web,code\na,3,1\nb,125,875\n",
    "thousands": 'run,web,code\na,"3,000,000","1,000,000"\nb,1 000,7 000\n',
    "notes and totals": "run,web,note,code,Total\na,0.75,ok,0.25,1\n# later\nb,0.125,,0.875,1\nTotal,0.875,,1.125,2\n",
    "pandas": ",run,web,code\n0,a,0.75,0.25\n1,b,0.125,0.875\n",
    "the runs' names last": "web,code,run\n0.75,0.25,a\n0.125,0.875,b\n",
    "an unused first column": "notes,run,web,code\n,a,0.75,0.25\n,b,0.125,0.875\n",
    "fenced": f"```csv\n{CLEAN}```\n",
    "two files joined": "run,web,code\na,0.75,0.25\nrun,web,code\nb,0.125,0.875\n",
    "markdown": "| run | web | code |\n|---|--:|--:|\n| a | 0.75 | 0.25 |\n| b | 0.125 | 0.875 |\n",
}


@pytest.mark.parametrize("way", SAVED)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, way):
    assert read_shares(table_of(tmp_path, SAVED[way]), ["web", "code", "math"]) == SHARES


def test_failed_runs_have_no_value(tmp_path):
    table = table_of(tmp_path, "Losses;May\nrun;loss\na;crashed\nb;NaN\nc\nd;3,125\ne;#N/A\nf;inf\ng;\n")
    assert list(table.rows) == list("abcdefg")
    assert {run: loss for run, loss in table.numbers("loss").items() if not math.isnan(loss)} == {"d": 3.125}


def test_an_empty_weight_is_zero_if_the_others_make_a_whole(tmp_path):
    assert read_shares(table_of(tmp_path, "run,2023,2024\na,1,\nb,40,60\n"))["a"] == {"2023": 1, "2024": 0}


def test_sources_that_differ_in_case_keep_their_columns(tmp_path):
    assert read_shares(table_of(tmp_path, "run,Web,web\na,3,1\n"), ["web", "Web"]) == {"a": {"Web": 0.75, "web": 0.25}}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN + "A ,1,0\n", "line 4: the run `A` is also on line 2"),
        ("web,code\n0.75,0.25\n", "the first column, `web`, holds values"),
        ("web,code\n3,1\n", "the first column is the source `web`"),
        (CLEAN + ",1,0\n", "line 4: the first column is empty"),
        (CLEAN + "c,0,5,0,5\n", "line 4: '0' is in column 4"),
        (CLEAN + "c,0.5x,1\n", "line 4: '0.5x' under `web` is not a number"),
        (CLEAN + 'c,"1,250",1\n', "line 4: '1,250' under `web` could mean 1.25 or 1250"),
        (CLEAN + "c,0.5,\n", "line 4: `c` has no weight for `code`"),
        (CLEAN + "c,-1,2\n", "line 4: the weights of `c` must be 0 or more"),
        (CLEAN + "c,25%,75\n", "line 4: only some weights of `c` have a percent sign"),
        (CLEAN.replace("code", "cod"), "`cod` names no source. Did you mean `code`?"),
        (CLEAN.replace("code", "WEB"), "`web` and `WEB` are both `web`"),
        (CLEAN.replace("code", "web"), "line 1: two columns are named `web`"),
        (CLEAN.partition("\n")[2], "line 1: no header"),
        (CLEAN.replace(".", ","), "decimal commas"),
        (CLEAN.replace("\nb,", "\né,").encode("cp1252"), "line 3: this is not UTF-8"),
        (b"PK\x03\x04\x14\0", "spreadsheet"),
        ("", "no rows of numbers"),
        pytest.param(b"a,1\n" * (MAX_BYTES // 4 + 1), "over 8 MiB", id="large"),
    ],
)
def test_a_mistake_is_named_with_its_place(tmp_path, content, message):
    with pytest.raises(BlendFileError) as raised:
        read_shares(table_of(tmp_path, content), ["web", "code"])
    assert "t.csv" in str(raised.value) and message in str(raised.value)


NAMES = st.one_of(
    st.sampled_from(["=1+1", "@SUM(A1)", "-a", "+1", "'=x", "# a", "total", "1.5", "2024", "nan", "\t=x"]),
    st.text("ab1=-+@'\",;|# é", min_size=1, max_size=6).filter(lambda name: name == name.rstrip()),
)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.lists(NAMES, min_size=2, max_size=6, unique_by=name_key), st.data())
def test_what_is_written_reads_back_exactly_and_holds_no_formula(tmp_path_factory, names, data):
    path = tmp_path_factory.getbasetemp() / "written.csv"
    columns, runs = names[::2], names[1::2]
    rows = {run: [data.draw(st.floats(0, 1e6)) for _ in columns] for run in runs}
    path.write_bytes(table_bytes(columns, rows))
    table = read_table(path)
    assert table.columns == columns
    assert {run: [table.numbers(column)[run] for column in columns] for run in table.rows} == rows
    assert not any(cell.lstrip()[0] in "=+-@" for row in csv.reader(path.read_text().splitlines()) for cell in row)
