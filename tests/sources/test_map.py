"""`map`: a user's function between the reader and everything else."""

import gzip
import json
import os
import shutil
import textwrap

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tokenblend
from support import expected_ids, ids_of, jsonl, locked_steps, run_steps, texts, texts_of
from tokenblend.errors import BlendFileError, DataError
from tokenblend.tools.preview import preview
from tokenblend.tools.trace import Version, trace_document

SHOUT = """
    def clean(record):
        if int(record["text"].split()[1]) % 3 == 0:
            return None
        return {"text": record["text"].upper(), "even": int(record["text"].split()[1]) % 2 == 0}
"""
ROWS = texts(200)
SHOUTED = [text.upper() for number, text in enumerate(ROWS) if number % 3]


def code(project, source, name="rules.py"):
    return project.write(name, textwrap.dedent(source).lstrip().encode())


def mapped(path="a.jsonl", function="./rules.py:clean", **keys):
    return {"path": path, "map": function, **keys}


@pytest.fixture
def calls(project, monkeypatch):
    """A function that notes each record, and what counts those since it was last asked."""
    log = project.root / "calls"
    monkeypatch.setenv("CALLS", str(log))
    source = """
        import os
        def clean(record):
            with open(os.environ["CALLS"], "a") as log:
                log.write(".")
            return record
    """
    code(project, source)

    def count():
        found = len(log.read_text()) if log.exists() else 0
        log.unlink(missing_ok=True)
        return found

    return count


def test_it_changes_and_drops_records_before_where_and_every_record_is_counted(project, small_chunks):
    code(project, SHOUT)
    project.write("a.jsonl", ROWS)
    source = project.source(mapped())
    assert (texts_of(source), source.dropped) == (SHOUTED, {"mapped_out": 67})
    source = project.source(mapped(where="even"))
    assert texts_of(source) == [text for text in SHOUTED if int(text.split()[1]) % 2 == 0]
    assert source.dropped == {"mapped_out": 67, "filtered": 67}
    source = project.another("cold").source(mapped("../a.jsonl", "../rules.py:clean", where="'DOC 199 ' in text"))
    assert source.dropped == {"mapped_out": 67, "filtered": 132}  # most segments have no chunk


@pytest.mark.parametrize("name", ["a.parquet", "a.csv", "a.json", "a.jsonl.gz", "a.arrow"])
def test_it_gets_every_field_and_may_make_the_content(project, name):
    rows = [{"Title": f"t{number}", "body": f"b {number}"} for number in range(5)]
    table = pa.Table.from_pylist(rows).append_column("picture", pa.array([b"\xff\xd8"] * 5))
    path = project.write(f"lang=de/{name}", b"")
    if name == "a.parquet":
        pq.write_table(table, path)
    elif name == "a.arrow":
        with pa.ipc.new_stream(path, table.schema) as writer:
            writer.write(table)
    else:
        csv = "Title;body\n" + "".join(f"{row['Title']};{row['body']}\n" for row in rows)
        content = {"a.csv": csv.encode(), "a.json": json.dumps(rows).encode(), "a.jsonl.gz": gzip.compress(jsonl(rows))}
        project.write(f"lang=de/{name}", content[name])
    code(project, "def clean(row):\n    return {'text': ' '.join(row[key] for key in sorted(row))}")
    assert texts_of(project.source(mapped(path))) == [f"t{number} b {number} de" for number in range(5)]


def test_plain_text_can_become_pairs(project):
    project.write("a.txt", b"one?yes\ntwo?no\n")
    code(project, "def clean(row):\n    return dict(zip('qa', row['text'].split('?')))")
    source = project.source(mapped("a.txt", text_unit="line", prompt_field="q", response_field="a"))
    assert texts_of(source) == ["one\nyes", "two\nno"]


def test_no_record_gets_past_it_and_bad_lines_stay_bad(project):
    lines = [b'\xef\xbb\xbf{"text": "a"}', b'{"text": "b", "x": NaN}', b'{"text": "c\\ud800"}', b"{broken", b'"bare"']
    project.write("a.jsonl", b"\r\n".join(lines) + b"\n")
    code(project, "import numpy\ndef clean(row):\n    return row | {'text': row['text'].upper(), 'n': numpy.int8(1)}")
    source = project.source(mapped(max_bad_fraction=0.5, where="n == 1"))
    assert (texts_of(source), source.dropped) == (["A", "B", "C\ufffd", "BARE"], {"bad": 1})


def test_an_edit_of_it_or_of_what_it_imports_is_never_stale(project):
    """All runs share this process, as they would a Dask worker's."""
    project.write("a.jsonl", ["x"])
    code(project, "def clean(row):\n    from tools.marks import mark\n    return {'text': mark(row['text'])}")
    code(project, "from . import signs\ndef mark(text):\n    return text + signs.END", "tools/marks.py")
    for end in "!?!":
        path = code(project, f"END = {end!r}", "tools/signs.py")
        os.utime(path, (0, 0))  # which would fool a .pyc file
        result = project.run(mapped())
        assert texts_of(result.sources[0]) == [f"x{end}"]
    assert f"The code of {project.root}/rules.py:clean, or of what it imports, has changed." in result.changes
    assert texts_of(project.source(mapped(function="rules:clean"))) == ["x!"]


def test_nor_is_an_edit_of_a_file_that_it_names(project):
    project.write("a.jsonl", ["x", "y"])
    source = """
        from pathlib import Path
        BLOCKED = (Path(__file__).parent / "lists" / "blocked.txt").read_text()
        def clean(row):
            return None if row["text"] in BLOCKED else row
    """
    code(project, source)
    for blocked, kept in ("xy", "yx"):
        project.write("lists/blocked.txt", blocked.encode())
        assert texts_of(project.source(mapped())) == [kept]


@pytest.mark.parametrize(
    ("file", "reading"),
    [
        ("lists/en.txt", '(HERE / "lists" / f"{LANGUAGE}.txt").read_text()'),
        ("lists/en.txt", 'open(f"{HERE}/lists/{LANGUAGE}.txt").read()'),
        ("lists/en.txt", '"".join(path.read_text() for path in (HERE / "lists").glob("*.txt"))'),
        ("lists/en.txt", 'open(str(HERE) + "/lists/en.txt").read()'),
        ("a/b/c/en.txt", '(HERE / "a" / "b" / "c" / "en.txt").read_text()'),
        ("../en.txt", '(HERE.parent / "en.txt").read_text()'),
        ("../home/en.txt", 'Path("~/en.txt").expanduser().read_text()'),
        ("judge/weights", 'max((HERE / "judge").iterdir()).read_text()'),
    ],
)
def test_however_it_names_the_file_and_though_it_writes_a_log(project, monkeypatch, file, reading):
    project.write("a.jsonl", ["x"])
    project.write("code/judge/config.json", b"{}")
    source = f"""
        from pathlib import Path
        HERE, LANGUAGE = Path(__file__).parent, "en"
        LOG = HERE / "calls.log"
        def clean(row):
            with open(LOG, "a") as log:
                log.write(".")
            return {{"text": {reading}}}
    """
    code(project, source, "code/rules.py")
    blend = project.blend(mapped(function="./code/rules.py:clean"))
    monkeypatch.setenv("HOME", str(project.root / "home"))
    for text in ("one", "two", "two"):
        project.write(os.path.normpath(f"code/{file}"), text.encode())
        assert ids_of(run_steps(blend).sources[0]) == expected_ids([text])
    assert (project.root / "code/calls.log").read_text() == ".."


def test_a_locked_run_names_the_data_file_that_has_changed(project):
    project.write("a.jsonl", ["x"])
    words = project.write("words.txt", b"one")
    code(project, f"def clean(row):\n    return {{'text': open({words!r}).read()}}")
    project.run(mapped())
    project.write("words.txt", b"two")
    assert f"uses has changed or is gone: {words}." in locked_steps(project.out, trust_code=True).error


def test_a_package_may_import_its_own_modules_by_their_full_names(project):
    project.write("a.jsonl", ["x"])
    code(project, "import tools\ndef clean(row):\n    return {'text': tools.signs.END}")
    code(project, "import tools.signs", "tools/__init__.py")
    code(project, "import rules\nEND = '!'", "tools/signs.py")
    assert texts_of(project.source(mapped())) == ["!"]


def test_two_functions_may_each_have_a_module_of_one_name(project):
    for name in "ab":
        project.write(f"{name}.jsonl", ["x"])
        code(project, "import helpers\ndef clean(row):\n    return {'text': helpers.TEXT}", f"{name}/rules.py")
        code(project, f"TEXT = {name!r}", f"{name}/helpers.py")
    result = project.run(*(mapped(f"{name}.jsonl", f"./{name}/rules.py:clean") for name in "ab"))
    assert [texts_of(source) for source in result.sources] == [["a"], ["b"]]


def test_an_installed_package_is_keyed_by_its_version_and_an_editable_one_by_its_code(project, monkeypatch):
    project.write("a.jsonl", ["x"])
    monkeypatch.syspath_prepend(project.root / "site")
    code(project, "def clean(row):\n    return {'text': 'one'}", "site/acme_cleaning/__init__.py")
    source = mapped(function="acme_cleaning:clean")
    assert texts_of(project.source(source)) == ["one"]
    code(project, "def clean(row):\n    return {'text': 'two'}", "site/acme_cleaning/__init__.py")
    assert texts_of(project.source(source)) == ["two"]
    project.write("site/acme-1.0.dist-info/RECORD", b"acme_cleaning/__init__.py,,\n")
    project.write("site/acme-1.0.dist-info/METADATA", b"Name: acme\nVersion: 1.0\n")
    assert texts_of(project.source(source)) == ["two"]
    assert not (project.out / "current/code").exists()
    project.write("site/acme-1.0.dist-info/METADATA", b"Name: acme\nVersion: 1.1\n")
    assert "uses acme 1.1, and a worker has 1.0" in project.error(source)  # this process has imported the old one


def test_a_module_that_is_in_no_key_cannot_be_imported(project):
    project.write("a.jsonl", ["x"])
    code(project, "TEXT = 'far'", "far/far_away.py")
    code(project, f"import sys\nsys.path.append({str(project.root / 'far')!r})\nimport far_away")
    assert "No module named 'far_away' beside the file" in project.error(mapped())


def test_it_is_called_once_for_a_record_whatever_else_changes(project, calls, small_chunks):
    project.write("a.jsonl", ROWS)
    project.write("b.jsonl", texts(200, "other"))
    project.run(mapped(where="text"), "b.jsonl")
    assert calls() == len(ROWS)
    project.run(mapped(where="text", weight=3), "b.jsonl", target_tokens=4000)
    project.run(mapped(where="text | length > 50", append_eod=False))
    assert calls() == 0
    project.run(mapped(), force=True)
    assert calls() == len(ROWS)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (
            "return helpers.check(row)",
            "ZeroDivisionError: division by zero\n  ROOT/helpers.py, line 2, in check: 1 / 0",
        ),
        ("raise SystemExit(3)", "SystemExit: 3\n  ROOT/rules.py, line 4, in clean: raise SystemExit(3)"),
        ("return row['text']", "must return a record or None, but it returned str"),
        ("return {'text': b'x'}", "a field holds bytes"),
        ("return {'text': object()}", "a field holds object"),
    ],
)
def test_a_failure_names_the_file_the_row_and_the_users_line(project, small_chunks, body, words):
    project.write("a.jsonl", ROWS)
    code(project, "def check(row):\n    1 / 0", "helpers.py")
    code(project, f"import helpers\ndef clean(row):\n    if 'doc 150 ' in row['text']:\n        {body}\n    return row")
    error = project.error(mapped())
    assert f"{project.root}/a.jsonl, row 151: `rules:clean`" in error
    assert words.replace("ROOT", str(project.root)) in error


def test_mistakes_in_naming_it(project):
    project.write("a.jsonl", ["x"])
    code(project, "def clean(row):\n    pass")
    code(project, "\ndef clean(:", "broken.py")
    for name, words in {
        "rules.py": "expected ./file.py:function",
        "./gone.py:clean": "there is no file",
        "no_such_package.rules:clean": "there is no module",
        "./broken.py:clean": "broken.py, line 1",
    }.items():
        with pytest.raises(BlendFileError, match=words):
            project.run(mapped(function=name))
    error = project.error(mapped(function="./rules.py:claen"))
    assert error.startswith("`rules` has no function `claen`. Did you mean `clean`")
    assert "1 mapped_out). Check `map`" in project.error(mapped())


def test_plan_and_inspect_see_what_it_makes(project, capsys):
    code(project, SHOUT.replace("        if int", "        print('noise')\n        if int"))
    project.write("a.jsonl", ROWS)
    blend = project.blend(mapped())
    [seen] = preview(blend, 1, (), {})
    assert (seen.dropped, seen.documents) == ({"mapped_out": 67}, len(SHOUTED))
    assert tokenblend.plan(blend).tokens == run_steps(blend).tokens == seen.tokens
    assert capsys.readouterr().out == ""


def test_records_hold_what_it_made(project):
    code(project, SHOUT)
    project.write("a.jsonl", ROWS[:9])
    project.run(mapped(), outputs=[{"records": {"fields": ["even"]}}])
    rows = map(json.loads, (project.out / "current/records/train-00000.jsonl").read_text().splitlines())
    assert {row["text"]: row["even"] for row in rows} == {text: text[4] in "248" for text in SHOUTED[:6]}


def test_trace_leads_to_the_original_row_without_the_code(project, small_chunks):
    rules = code(project, SHOUT)
    project.write("a.jsonl", texts(6000))
    source = project.source(mapped(), target_tokens=2000)
    os.remove(rules)
    version = Version.open(str(project.out))
    for number, text in enumerate(texts_of(source)):
        [document] = trace_document(version, source.name, "train", number).samples[0].documents
        assert document.row == int(text.split()[1]) + 1


def test_a_version_records_the_code_and_runs_it_only_when_trusted(project):
    project.write("a.jsonl", ["x"])
    code(project, "import helpers\ndef clean(row):\n    return {'text': helpers.TEXT}")
    helpers = code(project, "TEXT = 'first'", "helpers.py")
    first = project.run(mapped())
    version = project.out / "versions" / first.version
    assert [file.read_text() for file in version.glob("code/*/helpers.py")] == ["TEXT = 'first'"]
    os.remove(helpers)
    shutil.rmtree(project.store / "memos")
    for untrusted in (lambda: locked_steps(version), lambda: run_steps(version / "config.yaml")):
        with pytest.raises(BlendFileError, match="--trust-code"):
            untrusted()
    again = locked_steps(version, trust_code=True)
    assert (again.version, texts_of(again.sources[0])) == (first.version, ["first"])
    next(version.glob("code/*/helpers.py")).write_text("TEXT = 'other'")
    with pytest.raises(DataError, match="is not what was published"):
        locked_steps(version, trust_code=True)


@pytest.mark.parametrize(
    "keys", [{"map": "./rules.py:clean"}, {"trust_remote_code": True}, {"cluster": {"type": "a.B"}}]
)
def test_a_blend_from_a_url_runs_code_only_when_trusted(project, keys):
    memory, folder = fsspec.filesystem("memory"), f"memory://{project.root.name}"
    with open(project.blend(project.write("a.jsonl", ["x"]), output_dir=str(project.out), **keys), "rb") as blend:
        memory.pipe({f"{folder}/blend.yaml": blend.read(), f"{folder}/rules.py": b"clean = lambda _: {'text': 'far'}"})
    memory.pipe(f"{folder}/leads-here.yaml", f"extends: {project.root}/blend.yaml".encode())
    extending = project.write("own.yaml", f"extends: {folder}/blend.yaml\noutput_dir: own".encode())
    for blend in (f"{folder}/blend.yaml", f"{folder}/leads-here.yaml", extending):
        with pytest.raises(BlendFileError, match=rf"`{min(keys)}` in memory://.* --trust-code"):
            run_steps(blend)
    with pytest.raises(BlendFileError, match="trust_code"):  # no file vouches for itself
        run_steps(project.write("own.yaml", f"extends: {folder}/blend.yaml\ntrust_code: true".encode()))
    if "map" in keys:
        assert texts_of(run_steps(f"{folder}/blend.yaml", trust_code=True).sources[0]) == ["far"]
        with pytest.raises(BlendFileError, match="--trust-code"):
            project.run(mapped(function=f"{folder}/rules.py:clean"))


@pytest.mark.slow
def test_a_worker_process_needs_no_file(project):
    rules = code(project, "import os\nos.path.exists(__file__) and os.remove(__file__)\n" + textwrap.dedent(SHOUT))
    project.write("a.jsonl", ROWS)
    project.write("b.jsonl", ROWS[::-1])
    result = project.run(mapped(), mapped("b.jsonl"), backend=None, workers=2)
    assert [texts_of(source) for source in result.sources] == [SHOUTED, SHOUTED[::-1]] and not os.path.exists(rules)
