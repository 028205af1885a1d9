"""llm.c's Python trainers, with their own parsers, loaders and loops, on the printed arguments."""

import math
from pathlib import Path

import pytest

from support import texts
from support.trainers import llmc_tokens, shell_words


@pytest.mark.parametrize(
    ("script", "header", "entry"), [("train_gpt2.py", "gpt2", "llmc_python"), ("train_llama3.py", "llama3", "llmc")]
)
def test_each_step_trains_on_the_next_tokens(project, checkout, trainer, script, header, entry):
    keys = {"outputs": {"llmc": {"header": header, "shard_tokens": 65}}, "validation": {"documents": 3}}
    result = project.run(project.write("a.jsonl", texts(20)), output_dir="it's [a]", **keys)
    batches = trainer("train", str(checkout("llm.c")), script, shell_words(result.trainer_arguments[entry]))
    first, second, *_, valid = map(llmc_tokens, sorted(Path(result.output_dir).glob("current/llmc/*.bin")))
    assert [ids for ids, _ in batches["train"]] == [first[:32], first[32:64], second[:32], second[32:64]]
    assert [ids for ids, _ in batches["valid"]] == [valid[:32]] * 2
    assert all(math.isfinite(loss) for split in batches.values() for _, loss in split)
