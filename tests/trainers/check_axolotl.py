"""axolotl's own dataset loading, collators, trainer and distillation losses, on the printed lines."""

import math

import pytest

from support import SMOL, texts
from support import models as tiny

models = tiny.models


def printed_lines(project, **keys):
    chats = [
        {"messages": [{"role": "user", "content": f"Say {number}"}, {"role": "assistant", "content": text}]}
        for number, text in enumerate(texts(8, "reply", 6))
    ]
    sources = [
        {"path": project.write("chat.jsonl", chats), "content_field": "messages", "overlong": "truncate"},
        {"path": project.write("text.jsonl", texts(10, words=20))},
    ]
    keys |= {"outputs": ["hf"], "trainer": {"seq_length": 64}, "validation": {"documents": 2}}
    result = project.run(*sources, tokenizer=SMOL, **keys)
    return result.trainer_arguments["hf"].split("\n\n")[-1], result.exports["hf"]


@pytest.mark.parametrize("sample_packing", [False, True])
def test_it_trains_and_evaluates_on_the_printed_lines(project, models, trainer, sample_packing):
    lines, _ = printed_lines(project)
    losses = trainer("train", lines, models.folder(SMOL), sample_packing=sample_packing, eval_sample_packing=False)
    assert math.isfinite(losses["loss"]) and math.isfinite(losses["eval_loss"])


def test_the_teachers_loss_against_itself_is_near_zero_unless_shifted(project, models, trainer):
    lines, export = printed_lines(project, teacher={"model": models.folder(SMOL)})
    found = trainer("distil", lines, models.folder(SMOL))
    print(found)
    assert found["tokens"] > export.trainable_tokens / 2
    for loss in ("trainer", "forward_kl"):
        assert abs(found["losses"][f"{loss}, as collated"]) < 0.005
        assert found["losses"][f"{loss}, shifted"] > 0.5


def test_the_printed_lines_turn_packing_off_since_the_kd_collator_joins_documents(project, models, trainer):
    """It adds a mask of ones, under which transformers ignores where the positions start again."""
    lines, _ = printed_lines(project, teacher={"model": models.folder(SMOL)})
    assert "sample_packing: false" in lines
    losses = trainer("distil", lines, models.folder(SMOL), sample_packing=True, eval_sample_packing=False)["losses"]
    print(losses)
    assert losses["trainer, as collated"] > 0.02 and abs(losses["trainer, without attention_mask"]) < 0.005
