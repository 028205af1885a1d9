"""What the commands print: the result, one snippet, few warnings, and mistakes that a person or a program can read."""

import functools
import json
import re
import time
from types import SimpleNamespace

import pytest

from support import InThisProcess, texts
from tokenblend.cli import progress
from tokenblend.cli.arguments import build_parser
from tokenblend.cli.main import main
from tokenblend.flows.dag import run_dag
from tokenblend.flows.launch import run_with
from tokenblend.flows.runners import InLine
from tokenblend.run.context import make_context
from tokenblend.run.progress import SourceProgress

COMMANDS = list(build_parser()._subparsers._group_actions[0].choices)


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs a command in the project's folder. A blend's steps run in this process, without Prefect."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tokenblend.run.context.make_context", functools.partial(make_context, backend=InThisProcess))
    monkeypatch.setattr("tokenblend.flows.launch.launch", lambda run, _: run_with(run, lambda: run_dag(run, InLine())))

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
    sources["s39"].begin_annotating(100)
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
    assert lines[0].startswith("0:00:10  2 of 40 sources read | failed: s1 | s2: tokenizing, 500 of 1.0k tokens")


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


def pairs(project):
    rows = [{"q": "Go on.", "a": text} for text in texts(40)]
    return {"path": project.write("pairs.jsonl", rows), "prompt_field": "q", "response_field": "a"}


def test_a_run_counts_repeats_and_shows_one_trainers_arguments(project, command):
    sources = project.write("a.jsonl", texts(200)), project.write("b.jsonl", texts(20, "b"))
    blend = project.blend(*sources, target_tokens=4000, validation={"documents": 2})
    assert "would get about 4.0k tokens, or " in command("plan", blend).out
    out, err = command("run", blend)
    result = json.loads(command("run", blend, "--json").out)
    assert f"Published 4,000 tokens for megatron in out.\nThat counts repeats: {result['tokens']:,} tokens" in out
    assert re.findall("Arguments for (.+):", out) == ["megatron"] and result["trainer_arguments"]["megatron"] in out
    assert len(out.splitlines()) <= 14 and re.fullmatch(r"warning: b has .* epochs\.\n", err)

    names, hint = re.search(r"For another trainer \((.*)\): tokenblend (.*) NAME", out).groups()
    assert {"megatron_bridge", "gpt_neox"} <= set(names.split(", "))
    for name in names.split(", "):
        assert command(*hint.split(), name).out == result["trainer_arguments"][name] + "\n"
    assert "Did you mean `gpt_neox`?" in command(*hint.split(), "neox", status=2).err


def test_the_first_output_of_the_file_is_shown_and_each_other_snippet_can_be_asked_for(project, command):
    out, err = command("run", project.blend(pairs(project), outputs=["hf", "megatron"]))
    found = json.loads(command("args", "out", "--json").out)["trainer_arguments"]
    trl, trainer, axolotl = found["hf"].split("\n\n")
    assert re.findall("Arguments for (.+):", out) == ["hf"] and trl in out and not (trainer in out or axolotl in out)
    assert re.search(r"another trainer \(megatron, .*trainer, axolotl\)", out) and "cannot carry the loss mask" in err
    assert command("args", "out", "--for", "axolotl") == (axolotl + "\n", "")
    assert "cannot carry the loss mask" in command("args", "out", "--for", "megatron").err
    assert all(text in command("args", "out").out for text in found.values())
    asked = json.loads(command("args", "out", "--for", "trainer", "--json").out)
    assert asked["trainer_arguments"] == {"trainer": trainer}


def test_a_trainer_that_cannot_read_packs_is_not_offered(project, command):
    out = command("run", project.blend(pairs(project), outputs={"hf": {"pack": True, "seq_length": 128}})).out
    assert "axolotl" not in out and "without `pack`" in command("args", "out", "--for", "axolotl", status=1).err


def test_records_are_counted_as_records(project, command):
    out = command("run", project.blend(pairs(project), outputs=["records"])).out
    assert re.search(r"Published 40 records \([\d,]+ tokens\) in out\.", out)


def test_stages_take_one_table_and_the_first_ones_arguments(project, command):
    stages = [{"name": name, "target_tokens": 1000} for name in ("main", "late")]
    out = command("run", project.blend(project.write("a.jsonl", texts(200)), stages=stages)).out
    assert "Published 2,000 tokens for megatron over 2 stages in out." in out
    assert re.findall("Arguments for (.+):", out) == ["megatron in stage main"]
    shown = command(*re.search("For stage late: tokenblend (.*)", out)[1].split()).out
    assert re.fullmatch(r"# Stage main\n--data-args-path .*\n\n# Stage late\n--data-args-path .*\n", shown)
    refusal = command("args", "out", "--for", "gpt_neox", status=1)
    assert refusal.out == "" and "insists on validation data" in refusal.err


def test_a_stage_with_masks_is_counted_and_shown_for_the_trainer_that_gets_them(project, command):
    stages = [
        {"name": "pre", "target_tokens": 2000, "weights": {"a": 1, "pairs": 0}},
        {"name": "sft", "target_tokens": 1000, "weights": {"a": 0, "pairs": 1}},
    ]
    blend = project.blend(project.write("a.jsonl", texts(200)), pairs(project), stages=stages)
    out = command("run", blend).out
    sft = json.loads(command("run", blend, "--json").out)["stages"][1]["exports"]["hf"]
    amount = f"{2000 + sft['tokens']:,} tokens ({2000 + sft['trainable_tokens']:,} trainable)"
    assert f"Published {amount} for megatron and hf over 2 stages" in out
    shown, err = command(*re.search("For stage sft: tokenblend (.*)", out)[1].split())
    assert shown.startswith("# Stage sft\n# TRL.") and "# Stage pre" not in shown and err == ""


def test_a_sweep_tells_the_worst_warning_of_a_kind_and_verbose_all(project, command):
    sources = project.write("a.jsonl", texts(200)), project.write("b.jsonl", texts(12, "b"))
    blend = project.blend(*sources, target_tokens=4000, max_epochs=20, validation={"documents": 2})
    out, err = command("sweep", blend, "--variants", 6)
    every = command("sweep", blend, "--variants", 6, "--verbose").err
    epochs = [float(figure) for figure in re.findall(r"([\d.]+) epochs", every)]
    assert len(epochs) > 2 and "Published 6 variants with a budget of 4,000 tokens in out/sweep." in out
    assert re.fullmatch(rf"warning: .* {max(epochs):.2f} epochs\. \({len(epochs) - 1} more like it\.\)\n", err)


def test_a_plan_names_the_sources_that_would_repeat_most(project, command):
    sizes = {"a": 20, "b": 16, "c": 5, "d": 12, "e": 8}
    sources = [{"path": project.write(f"{name}.jsonl", texts(size, name)), "weight": 1} for name, size in sizes.items()]
    err = command("plan", project.blend(*sources, target_tokens=10_000, max_epochs=40)).err
    assert re.findall(r"warning: (\w+) ", err) == ["c", "e", "and"] and "and 3 more, which --verbose shows" in err


def test_many_failed_sources_take_few_lines(project, command):
    blend = project.blend(*(f"gone-{number}.jsonl" for number in range(9)))
    for name in ("plan", "run"):
        err = command(name, blend, status=1).err
        assert err.count("error: source gone-") == 5 and "and 4 more, which --verbose shows" in err
        assert command(name, blend, "--verbose", status=1).err.count("error: source gone-") == 9
