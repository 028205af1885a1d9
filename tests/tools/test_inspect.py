"""`inspect` of a blend file, before any run."""

import json

import pytest

from support import texts
from tokenblend.cli import examine
from tokenblend.cli.arguments import build_parser
from tokenblend.tools.inspect import inspect
from tokenblend.tools.preview import is_blend_file, preview

PAIRS = [{"q": f"Ask {n}", "a": f"Reply {n}"} for n in range(20)]


def pairs(project, rows=PAIRS, **keys):
    return {"path": project.write("pairs.jsonl", rows), "prompt_field": "q", "response_field": "a", **keys}


def command(capsys, *words):
    status = examine.inspect(build_parser().parse_args(["inspect", *words]))
    return status, *capsys.readouterr()


def test_it_shows_what_a_run_then_makes_and_stores_no_tokens(project):
    sources = pairs(project), {"path": project.write("a.jsonl", [*texts(9), ""]), "max_document_tokens": 30}
    found = preview(project.blend(*sources), 50, [], {})
    assert not project.out.exists() and not [*project.store.glob("chunks"), *project.store.glob("tokenized")]
    fields = ("name", "records", "documents", "tokens", "trainable_tokens", "dropped", "truncated")
    assert [[getattr(one, name) for name in fields] for one in found] == [
        [getattr(one, name) for name in fields] for one in project.run(*sources, outputs=["hf"]).sources
    ]
    assert [one.samples for one in found] == [one.samples for one in inspect(str(project.out), 50, None)[:2]]


def test_the_command_marks_masks_and_tells_of_bad_records_and_cuts(project, capsys):
    rows = [*PAIRS, {"q": "No answer"}, {"q": "Long", "a": "word " * 99}]
    blend = project.blend(pairs(project, rows, max_bad_fraction=0.1), outputs={"hf": {"seq_length": 32}})
    status, shown, told = command(capsys, blend)
    assert status == 0 and "\u27e6Ask 0\n  \u27e7Reply 0<|endoftext|>" in shown and "1 bad" in shown
    assert "pairs.jsonl, line 21" in told and "of its trainable tokens do not fit the hf rows of 32 tokens" in told


def test_a_source_that_would_fail_is_an_error_and_the_others_are_shown(project, capsys):
    wrong = {"path": project.write("wrong.jsonl", texts(5)), "content_field": "body"}
    blend = project.blend(wrong, project.root / "missing.jsonl", pairs(project))
    status, shown, told = command(capsys, blend, "--json")
    assert [bool(one["error"]) for one in json.loads(shown)["datasets"]] == [True, True, False]
    assert status == 1 and "source wrong: 5 bad records" in told and "body" in told
    assert command(capsys, blend, "--only", "pairs")[0] == 0


def test_of_a_large_source_only_the_start_is_read(project, small_chunks):
    [found] = preview(project.blend(project.write("a.jsonl", texts(2000))), 1, [], {})
    assert 0 < found.records < 100 and found.samples[0].stretches[0].text.startswith("doc 0 ")


def test_data_that_has_a_shipped_blends_name_stays_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert is_blend_file("quickstart") and not is_blend_file("out")
    (tmp_path / "quickstart").mkdir()
    assert not is_blend_file("quickstart")


@pytest.mark.slow
def test_a_shipped_blend_is_shown_without_prefect(project):
    done = project.cli("inspect", "quickstart", env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert done.returncode == 0 and "records read" in done.stdout
    assert " tokenblend.tools.preview" in done.stderr and " prefect" not in done.stderr
    assert not list(project.root.rglob("current"))
