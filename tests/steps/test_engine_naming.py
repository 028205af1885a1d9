"""`run`, `plan` and the report name the engine."""

import pytest

import tokenblend
from support import GPT2, texts


@pytest.mark.parametrize(
    ("keys", "engine", "is_warned"),
    [
        ({"tokenizer": GPT2}, "fastokens", False),
        ({"engine": "reference"}, "tokenizers", False),
        ({"tokenizer": "google-bert/bert-base-uncased"}, "tokenizers", True),
    ],
)
def test_the_slow_engine_is_called_so_and_warned_of_unless_asked_for(project, keys, engine, is_warned):
    result = project.run(project.write("a.jsonl", texts(9)), **keys)
    for told in (result, tokenblend.plan(project.root / "blend.yaml")):
        assert (told.engine, any("the slow one" in warning for warning in told.warnings)) == (engine, is_warned)
    named = "fastokens" if engine == "fastokens" else "tokenizers, the slow one"
    assert f"engine: {named}" in (project.out / "report.html").read_text()
    assert f"Engine: {named}" in project.cli("run", "blend.yaml").stdout
    assert f"Engine: {named}" in project.cli("plan", "blend.yaml").stdout
