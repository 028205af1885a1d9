"""What the commands print: the result, one snippet, few warnings, and mistakes that a person or a program can read."""

import json
import re
import time
from types import SimpleNamespace

import pytest

from support import texts
from tokenblend.cli import progress
from tokenblend.cli.arguments import build_parser
from tokenblend.cli.main import main
from tokenblend.run.progress import SourceProgress

COMMANDS = list(build_parser()._subparsers._group_actions[0].choices)


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(*words, status=0):
        capsys.readouterr()
        assert main([*map(str, words)]) == status, capsys.readouterr().err
        return capsys.readouterr()

    return run


@pytest.mark.parametrize("word", ["--help", "help"])
def test_help_lists_each_command_once_under_a_job(capsys, word):
    with pytest.raises(SystemExit, match="0"):
        main([word])
    jobs = dict(re.findall(r"(?m)^([A-Z].*):\n((?:  .*\n)+)", capsys.readouterr().out))
    listed = {job: re.findall(r"(?m)^  (\w+)", lines) for job, lines in jobs.items()}
    assert sorted(name for names in listed.values() for name in names) == sorted(COMMANDS)
    assert listed["Find good weights"] == ["sweep", "fit"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("rn blend.yaml", "unknown command `rn`. Did you mean `run`?\nSee `tokenblend --help`."),
        ("run a.yaml --worker 3", "unknown flag --worker. Did you mean `--workers`?\nSee `tokenblend run --help`."),
        ("verify a b", "too many arguments: b"),
        ("trace", "required: DIR"),
        ("sweep a.yaml --variants many", "--variants: expected a whole number"),
        ("plan nowhere.yaml", "There is no blend file"),
        *((f"{name} a b --zzz", "") for name in COMMANDS),
    ],
)
def test_a_mistake_takes_two_lines_and_with_json_is_an_object(command, words, message):
    out, err = command(*words.split(), status=2)
    assert (out, message in err, err.count("\n") <= 2) == ("", True, True)
    told = json.loads(command(*words.split(), "--json", status=2).out)
    assert told == {"status": "failed", "error": err.removeprefix("error: ").removesuffix("\n")}


def test_a_failure_is_an_object_too(command):
    assert "holds no blend" in json.loads(command("verify", ".", "--json", status=1).out)["error"]


def test_a_log_gets_no_progress_of_a_short_run_and_little_of_a_long_one(monkeypatch, capsys):
    sources = {f"s{number}": SourceProgress("tokenizing", 500, cap_tokens=1000, fraction=0.5) for number in range(40)}
    sources["s0"].stage, sources["s1"].stage = "complete", "failed"
    with progress.showing_progress(sources, verbose=False):
        time.sleep(0.3)
    assert capsys.readouterr().err == ""

    clock = SimpleNamespace(seconds=0)

    def pass_time(seconds):
        clock.seconds += seconds
        return clock.seconds > 3600

    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: clock.seconds))
    monkeypatch.setattr(progress, "alongside", lambda work: work(SimpleNamespace(wait=pass_time)))
    progress.showing_progress(sources, verbose=False)
    lines = capsys.readouterr().err.splitlines()
    assert 12 <= len(lines) <= 21 and lines[0].count("tokenizing") == 3
    assert lines[0].startswith("0:00:10  1 of 40 sources read | failed: s1 | s2: tokenizing, 500 of 1.0k tokens")


def test_gc_gives_a_row_for_each_blend_and_the_totals(project, command):
    sources = [project.write(f"{name}.jsonl", texts(30, name)) for name in "abc"]
    versions = [project.run(*sources, target_tokens=tokens).version for tokens in (500, 600, 700)]
    flags = "gc", project.out, "--keep-versions", 1
    found = json.loads(command(*flags, "--json").out)
    stored = [path for path in project.store.glob("*/**/*") if path.is_file() and "published" not in path.parts]
    unused = sum(size for kind, size in found["size_bytes"].items() if kind != "versions")
    assert found["kept_bytes"] + unused == sum(path.stat().st_size for path in stored)
    assert sum(row["kept_bytes"] for row in found["usage_by_blend"]) == found["kept_bytes"]

    shown = command(*flags).out
    assert len(shown.splitlines()) <= 8 and versions[0] in shown and versions[2] not in shown
    assert re.search(
        rf"for 1 version\.\nWould forget 2 .*\n.*would free .* in {sum(found['files'].values())} files", shown
    )
    assert versions[2] in command(*flags, "--verbose").out
    assert re.fullmatch(r"The store .*\nForgot 2 .*\nFreed .*\n", command(*flags, "--delete").out)
