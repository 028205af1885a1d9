"""llmq's scripts/train.py on the printed arguments."""

import re

import pytest

from support import texts
from support.trainers import shell_words

SIZES = {"seq_length": 16, "batch_size": 2, "world_size": 2}
FLAGS = ["--seq-len=16", "--batch-size=2", "--gpus=2", "--grad-accumulation=1"]


def prepare(project, valid_tokens):
    valid = {"path": project.write("valid.jsonl", ["b" + " a" * (valid_tokens - 2)])}
    keys = {"outputs": ["llmq"], "trainer": SIZES, "validation": valid, "output_dir": "it's [a] {b,c}*"}
    return project.run(project.write("a.jsonl", texts(20)), **keys)


def test_it_trains_evaluates_and_saves_with_the_least_validation_that_gets_arguments(
    project, checkout, trainer, monkeypatch
):
    folder = str(checkout("llmq"))
    assert "needs 129" in prepare(project, 128).trainer_arguments["llmq_python"]
    result = prepare(project, 129)
    lines = result.trainer_arguments["llmq_python"]
    (start := project.root / "elsewhere").mkdir()
    monkeypatch.chdir(start)
    words, edit = shell_words(lines) + FLAGS, re.findall("`(.+?)`", lines)

    found = trainer("train", folder, str(start), words, edit)
    files = f"{result.output_dir}/versions/{result.version}/llmq"
    assert found["files"] == [f"{files}/train-000.bin", f"{files}/eval.bin"]
    assert found["calls"] == {"step": result.sources[0].tokens // 64, "validate": 1, "export_model": 1}

    with pytest.raises(RuntimeError, match="No more files to load"):
        trainer("train", folder, str(start), words, ["", ""])
    with pytest.raises(RuntimeError, match="Non-relative patterns"):
        trainer("train", folder, str(start), shell_words(result.trainer_arguments["llmq"]) + FLAGS, edit)
