"""A loss mask reaches a trainer, or the run says why it cannot."""

import pyarrow.parquet as pq
import pytest

from support import SMOL, locked_steps, reference, texts

TURNS = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello."}]
MARKED = [TURNS[0], {"role": "assistant", "content": "Wrong.", "weight": 0}, *TURNS]


def chat(project, turns=TURNS, **keys):
    return {"path": project.write("chat.jsonl", [{"messages": turns}]), "content_field": "messages", **keys}


def text(project):
    return project.write("text.jsonl", texts(2))


@pytest.mark.parametrize(("turns", "keys"), [(TURNS, {}), (TURNS, {"loss_mask": True}), (MARKED, {})])
def test_masked_sources_alone_get_hf_too(project, turns, keys):
    result = project.run(chat(project, turns, **keys), tokenizer=SMOL)
    [labels] = pq.read_table(next(project.out.glob("current/hf/train*.parquet")))["labels"].to_pylist()
    assert reference(SMOL).decode([label for label in labels if label != -100]) == "Hello.<|im_end|>"
    assert "hf" in result.trainer_arguments and (project.out / "data_blend.txt").read_text()
    again = locked_steps(project.out)
    assert (again.version, again.changed) == (result.version, False)


def test_no_other_blend_gets_an_export_unasked(project):
    assert not project.run(chat(project), text(project), tokenizer=SMOL).exports
    assert not project.run(chat(project, loss_mask=False), tokenizer=SMOL).exports
    assert not project.run(chat(project, compat="modelopt"), tokenizer=SMOL).exports
    assert not project.run(chat(project), tokenizer=SMOL, outputs=["megatron"]).exports


def test_each_stage_gets_what_its_sources_need(project):
    stages = [
        {"name": "main", "target_tokens": 40, "weights": {"chat": 0}},
        {"name": "tune", "target_tokens": 40, "weights": {"text": 0}},
    ]
    result = project.run(chat(project), text(project), tokenizer=SMOL, stages=stages)
    assert [list(stage.exports) for stage in result.stages] == [[], ["hf"]]


@pytest.mark.parametrize("outputs", [{}, {"outputs": ["megatron", "nanotron"]}])
@pytest.mark.parametrize(
    ("turns", "keys", "cause"), [(TURNS, {"loss_mask": True}, "`loss_mask: true`"), (MARKED, {}, "chat.jsonl, line 1")]
)
def test_a_mask_that_was_asked_for_and_that_no_output_carries_stops_the_run(project, outputs, turns, keys, cause):
    error = project.error(chat(project, turns, **keys), text(project), tokenizer=SMOL, **outputs)
    assert cause in error and "`outputs: [hf]`" in error and not (project.out / "current").exists()
    assert project.run(chat(project, turns, **keys), text(project), tokenizer=SMOL, outputs=["hf"]).exports
    assert project.run(chat(project, turns, loss_mask=False), text(project), tokenizer=SMOL).version
