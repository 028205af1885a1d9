"""The responses to one prompt stay on one side of the validation split, and a common prompt ties nothing together."""

import random
import re

import pytest

from support import SMOL, ids_of, reference

pytestmark = pytest.mark.usefixtures("small_chunks")

LAYOUTS = {
    "pairs": {"prompt_field": "q", "response_field": "a"},
    "chat": {"content_field": "messages"},
}


def record(question, answer, before=()):
    said = [*before, question, answer]
    turns = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(said)]
    return {"q": question, "a": answer, "messages": [{"role": "system", "content": "Be brief."}, *turns]}


def responses(prompts=100, each=4, tag="answer", before=()):
    rows = [record(f"question {n}?", f"{tag} {n}.{k}", before) for n in range(prompts) for k in range(each)]
    random.Random(0).shuffle(rows)
    return rows


def decoded(source, split="train"):
    return reference(SMOL).batch_decode(ids_of(source, split))


def questions(source, split="train"):
    return {match[0] for text in decoded(source, split) for match in re.finditer(r"question \d+\?", text)}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("rule", [{"documents": 40}, {"tokens": 600}, {"fraction": 0.1}, {"path": "held.jsonl"}])
def test_a_prompt_is_on_one_side_and_training_keeps_the_rest(project, layout, rule):
    project.write("held.jsonl", responses(10, 1, "other"))
    entry = {"path": project.write("a.jsonl", responses()), **LAYOUTS[layout]}
    whole, capped = (project.source(entry, tokenizer=SMOL, validation=rule, target_tokens=cap) for cap in (None, 500))
    held = questions(whole, "valid")
    assert held and not held & (questions(whole) | questions(capped))
    assert decoded(capped, "valid") == decoded(whole, "valid")
    assert whole.documents == 400 - 4 * len(held)
    assert whole.held_out == rule.get("documents", whole.held_out) and whole.valid_tokens >= rule.get("tokens", 1)
    assert whole.dropped.get("in_validation", 0) <= (40 if "path" in rule else 8)
    assert whole.records == whole.documents + whole.held_out + sum(whole.dropped.values())


def test_conversations_that_go_on_differently_share_their_first_question(project):
    rows = [record(f"more {n}.{k}", "fine", [f"question {n}?", f"answer {k}"]) for n in range(60) for k in range(3)]
    source = project.source(
        project.write("a.jsonl", rows), tokenizer=SMOL, validation={"fraction": 0.2}, **LAYOUTS["chat"]
    )
    assert questions(source, "valid") and not questions(source, "valid") & questions(source)


@pytest.mark.parametrize("rule", [{"documents": 20}, {"fraction": 0.1}, {"path": "held.jsonl"}])
def test_a_common_opener_ties_nothing_together_and_the_question_after_it_does(project, rule):
    project.write("held.jsonl", responses(10, 1, "other", ["Hi", "Hello!"]))
    path = project.write("a.jsonl", responses(100, 2, before=["Hi", "Hello!"]))
    source = project.source(path, tokenizer=SMOL, validation=rule, **LAYOUTS["chat"])
    held = questions(source, "valid")
    assert 3 < len(held) <= 20 and not held & questions(source) and source.documents == 200 - 2 * len(held)


@pytest.mark.parametrize("rule", [{"documents": 20}, {"fraction": 0.1}])
@pytest.mark.parametrize("others", [0, 200])
def test_a_prompt_that_much_of_the_source_has_does_not_swallow_it(project, rule, others):
    rows = [record("Hi", f"greeting {n}") for n in range(100)] + responses(others, 1)
    source = project.source(project.write("a.jsonl", rows), tokenizer=SMOL, validation=rule, **LAYOUTS["pairs"])
    assert source.held_out > 3 and source.documents + source.held_out == len(rows)
    assert any("greeting" in text for text in decoded(source, "valid")) == (not others)


@pytest.mark.parametrize("rule", [{"documents": 20}, {"fraction": 0.2}])
def test_prompts_with_many_responses_that_make_up_the_source_stay_on_one_side(project, rule):
    rows = responses(8, 64) + [record(f"question {n}?", f"rare {k}") for n in range(8, 40) for k in range(2)]
    source = project.source(project.write("a.jsonl", rows), tokenizer=SMOL, validation=rule, **LAYOUTS["pairs"])
    held = questions(source, "valid")
    assert held and not held & questions(source) and source.documents > len(rows) / 2


def test_no_source_trains_on_a_prompt_that_another_holds_out(project):
    project.write("held.jsonl", [*responses(10, 1, "held"), record("Hi", "Hello!")])
    holder = {"path": project.write("a.jsonl", responses(50, 1)), "validation": {"path": "held.jsonl"}}
    rows = responses(50, 2, "other") + [record("Hi", f"greeting {n}") for n in range(50)]
    other = {"path": project.write("b.jsonl", rows), **LAYOUTS["chat"]}
    first, second = project.run(holder | LAYOUTS["pairs"], other, tokenizer=SMOL).sources
    assert not questions(first, "valid") & questions(second)
    assert (second.documents, second.dropped) == (130, {"in_validation": 20})


def test_a_later_blend_keeps_each_prompt_on_the_side_that_it_was_on(project):
    keys = {"tokenizer": SMOL, **LAYOUTS["chat"]}
    earlier = project.source(project.write("a.jsonl", responses(40, 1)), validation={"documents": 10}, **keys)
    path = project.write("b.jsonl", responses(80, 1, "other"))
    later = project.source(path, validation={"documents": 15}, after="out", output_dir="later", **keys)
    assert not questions(later) & questions(earlier, "valid") and not questions(later, "valid") & questions(earlier)
    assert later.held_out == 15 and questions(later) >= questions(earlier)
