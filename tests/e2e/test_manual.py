"""Follows the README, the tutorial and the recipes as they are written.

A code block is a file if the text before it ends in "`NAME`:". In a `console` block, a line that starts with `$ ` is a
command, and the lines below it must be in its output, in that order. There, `…` stands for any text.

The reader starts in an empty folder, so a page can use no file of the checkout. A tiny model stands in for the teacher
and for the models that score by loss, on a server so that no worker imports torch. The student has one epoch.
"""

import contextlib
import io
import json
import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

import tokenblend
from support import SMOL
from support import models as tiny
from tokenblend.cli.main import main

models = tiny.models
ROOT = Path(__file__).parents[2]
BLOCK = re.compile(r"(?:`(?P<name>[\w./-]+\.\w+)`:\n\n)?^```(?P<language>\w*)\n(?P<text>.*?)^```$", re.M | re.S)


def execute(command):
    """Gives what a terminal would show. Ours and Python's run in this process, which saves their start-up."""
    program, *arguments = shlex.split(command, comments=True)
    shown = io.StringIO()
    with contextlib.redirect_stdout(shown), contextlib.redirect_stderr(shown):
        if program == "tokenblend":
            assert main(arguments) == 0, f"{command}\n{shown.getvalue()}"
        elif program == "python" and arguments[0] == "-c":
            exec(arguments[1], {})
        elif program == "python":
            with mock.patch.object(sys, "argv", arguments):
                runpy.run_path(arguments[0], run_name="__main__")
        elif program == "cd":
            os.chdir(*arguments)
        else:
            shown.write(subprocess.check_output(command, shell=True, text=True))
    return shown.getvalue()


def missing_lines(expected, output):
    """Runs of spaces count as one, because a table's columns are as wide as its paths."""
    lines = [" ".join(line.split()) for line in output.splitlines()]
    missing = []
    for line in expected.splitlines():
        if line.strip() in ("", "…"):
            continue
        pattern = ".*".join(map(re.escape, " ".join(line.split()).split("…")))
        found = next((index for index, real in enumerate(lines) if re.fullmatch(pattern, real)), None)
        if found is None:
            missing.append(line)
        else:
            lines = lines[found + 1 :]
    return missing


def follow(markdown):
    """Writes a page's files and runs its commands. Yields each command with the shown and the real output."""
    for block in BLOCK.finditer(markdown):
        if block["language"] == "console":
            for step in re.split(r"^\$ ", block["text"], flags=re.M)[1:]:
                command, _, expected = step.partition("\n")
                yield command, expected, execute(command)
        elif block["name"]:
            Path(block["name"]).write_text(block["text"])


@pytest.fixture
def empty_folder(tmp_path, monkeypatch, prefect_server):
    from prefect.logging.handlers import APILogHandler
    from prefect.settings import PREFECT_API_URL, temporary_settings

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PREFECT_API_URL", prefect_server)
    with temporary_settings({PREFECT_API_URL: prefect_server}):
        yield tmp_path
        APILogHandler().flush()  # While the server is still there.


@pytest.fixture
def read_page(models):
    with contextlib.closing(tiny.Vllm(models.folder(SMOL))) as server:
        scorer = {"loss": server.NAME, "url": server.url}
        stand_ins = {
            "EPOCHS = 4": "EPOCHS = 1",
            f"{{model: {SMOL}}}": json.dumps(server.teacher()),
            "{loss: openai-community/gpt2}": json.dumps(scorer | {"max_tokens": 8}),
            "{loss: distilbert/distilgpt2}": json.dumps(scorer | {"max_tokens": 6}),
        }

        def read(name):
            text = (ROOT / name).read_text()
            for real, stand_in in stand_ins.items():
                text = text.replace(real, stand_in)
            return text

        yield read


def test_the_readme_runs_as_written(empty_folder, read_page):
    for block in BLOCK.finditer(read_page("README.md")):
        if block["name"]:
            Path(block["name"]).write_text(block["text"])
        for command in re.findall(r"^tokenblend .*", block["text"], flags=re.M):
            execute(command)
        if block["language"] == "python":
            student = tiny.tiny_network("llama", len(tiny.reference(SMOL)), seed=1)
            exec(block["text"], {"student": student})

    assert student.lm_head.weight.grad.any()
    assert sorted(tokenblend.load("out/quickstart", seq_length=100).sources) == ["arithmetic", "code", "stories"]
    trained = sum((sample["labels"] != -100).sum() for sample in tokenblend.load("out/mix", seq_length=128))
    assert trained == pytest.approx(2000, abs=128)


@pytest.mark.parametrize("page", ["tutorial", "recipes"])
def test_a_page_gives_the_output_that_it_shows(empty_folder, read_page, page):
    markdown = read_page(f"docs/{page}.md")

    steps = list(follow(markdown))

    assert len(steps) == markdown.count("\n$ ") > 0
    for command, expected, output in steps:
        assert not missing_lines(expected, output), f"$ {command}\n{output}"
    if page == "tutorial":
        before, after = map(float, re.findall(r"KL to the teacher \w+: (.*)", output))
        assert after < 0.9 * before


def test_output_that_differs_or_comes_in_another_order_is_noticed():
    output = "web   12\ncode  7 in /tmp/out\n"

    assert missing_lines("web 12\n…\ncode 7 in …/out", output) == []
    assert missing_lines("web 1", output) == ["web 1"]
    assert missing_lines("code …\nweb 12", output) == ["web 12"]
