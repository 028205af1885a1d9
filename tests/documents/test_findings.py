"""Doubtful records stop a run with the line that says what is meant, and ordinary ones do not."""

import itertools
import json

import pytest
import yaml

from support import SMOL, expected_ids, ids_of, reference, texts, texts_of

from .chat_support import TOOLS, assistant, call, user
from .test_chat import TOOLS_TEMPLATE, by_transformers, trained
from .test_records import written
from .test_turns import END, chatml

PAIR = {"prompt_field": "ask", "response_field": "output"}
CHAT = {"tokenizer": SMOL, "content_field": "messages"}
TURNS = [user("Hi"), assistant("Hello.")]


def pasted(error):
    """The groups of indented lines in an error, each as the keys that it sets."""
    groups = itertools.groupby(error.splitlines(), lambda line: line.startswith("  "))
    return [yaml.safe_load("\n".join(lines)) for is_indented, lines in groups if is_indented]


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
@pytest.mark.parametrize(
    ("beside", "prompt"),
    [
        ({"input": "1 2"}, "Which?\n\n1 2"),
        ({"passage": "It rained.", "context": ["a b", "c d"]}, "It rained.\n\nWhich?\n\na b\nc d"),
        ({"choices": ["chalk", "tin"]}, "Which?\n\nA. chalk\nB. tin"),
        ({"choices": {"text": ["chalk", "tin"], "label": ["1", "2"]}}, "Which?\n\n1. chalk\n2. tin"),
        ({"options": {"a": "chalk", "b": "tin"}}, "Which?\n\na. chalk\nb. tin"),
        ({"input": 7}, "Which?\n\n7"),
        ({"sql_context": "CREATE TABLE x"}, "CREATE TABLE x\n\nWhich?"),
        ({"A": "chalk", "B": "tin"}, "Which?\n\nA. chalk\nB. tin"),
        ({"option1": "chalk", "option2": "tin"}, "Which?\n\nA. chalk\nB. tin"),
        ({"history": [["Hi", "Yo"]], "system": "Be kind."}, "Be kind.\n\nHi\nYo\n\nWhich?"),
        ({"documents": [{"title": "T"}]}, '[{"title": "T"}]\n\nWhich?'),
    ],
)
def test_a_part_of_the_prompt_that_is_left_out_stops_the_run_and_both_lines_work(project, kind, beside, prompt):
    rows = [{"ask": "Which?", "output": "B", **beside}, {"ask": "More?", "output": "No.", **dict.fromkeys(beside)}]
    path = written(project, kind, rows)
    with_it, without = pasted(project.error(path, **PAIR))
    assert texts_of(project.source(path, response_field="output", **with_it)) == [f"{prompt}\nB", "More?\nNo."]
    assert texts_of(project.source(path, response_field="output", **without)) == ["Which?\nB", "More?\nNo."]


@pytest.mark.parametrize(
    ("kind", "beside", "shown"),
    [
        ("csv", {"input": "x y"}, "x y"),
        ("csv", {"Context": "x y"}, "x y"),
        ("csv", {"Option A": "x", "Option B": "y"}, "A. x\nB. y"),
        ("jsonl", {"input": 0}, "0"),
        ("jsonl", {"choices": ["Sun", "Moon"]}, "A. Sun\nB. Moon"),
        ("jsonl", {"option1": "Moon", "option2": "Sun"}, "1. Moon\n2. Sun"),
    ],
)
def test_the_pasted_line_shows_a_part_once(project, kind, beside, shown):
    path = written(project, kind, [{"ask": "Sun or Moon?", "output": "1", **beside}])
    with_it, _ = pasted(project.error(path, **PAIR))
    assert texts_of(project.source(path, response_field="output", **with_it)) == [f"Sun or Moon?\n\n{shown}\n1"]


def test_options_that_the_prompt_shows_and_ids_stop_nothing(project):
    rows = [
        {"ask": "Sun or Moon? (A) Moon (B) Sun", "choices": ["Moon", "Sun"], "output": "B"},
        {"ask": "Sun or Moon?", "A": "Moon", "B": "Sun", "output": "The Sun."},
        {"ask": "5-3?", "a": 5, "b": 3, "output": "2", "document": 17},
    ]
    assert project.source(project.write("a.jsonl", rows), **PAIR).documents == 3
    assert "`choices`" in project.error(project.write("b.jsonl", [rows[0] | {"choices": ["Sun", "Moon"]}]), **PAIR)


def test_messages_in_a_json_object_are_a_conversation(project):
    wrapped = json.dumps({"id": 1, "system": "Be kind.", "messages": TURNS})
    path = project.write("a.jsonl", [{"content": wrapped, "text": wrapped}])
    source = project.source(path, tokenizer=SMOL, content_field="content")
    assert ids_of(source) == [by_transformers([{"role": "system", "content": "Be kind."}, *TURNS])]
    assert "`content_type: messages`" in project.error(path, tokenizer=SMOL)
    assert texts_of(project.source(path, content_field="content", content_type="text")) == [wrapped]


def test_an_unknown_flag_is_named(project):
    path = project.write("a.jsonl", [{"messages": [user("Hi"), assistant("Yes.", keep=False)]}])
    assert "the flag `keep`" in str(project.run({"path": path, "content_field": "messages"}, tokenizer=SMOL).warnings)


def test_the_lines_work_for_any_name_and_for_a_field_of_two_shapes(project):
    rows = [{"the ask": "Which?", "output": "B", "input": value} for value in ("x y", ["x y"])]
    path = project.write("a.jsonl", rows)
    with_it, _ = pasted(project.error(path, prompt_field="the ask", response_field="output"))
    source = project.source(path, response_field="output", **with_it)
    assert texts_of(source) == ["Which?\n\nx y\nB", 'Which?\n\n["x y"]\nB']


def test_parts_that_are_blank_in_the_prompt_or_filtered_out_stop_nothing(project):
    rows = [{"ask": "Add 1 2.", "output": "3", "input": value} for value in ("", " ", None, "1 2", [])]
    assert project.source(project.write("a.jsonl", rows), **PAIR).documents == 5
    path = project.write("b.jsonl", [*rows[:1], {"ask": "Add.", "output": "7", "input": "3 4"}])
    assert project.source(path, where="not input", **PAIR).documents == 1
    assert project.source(path, compat="megatron", **PAIR).documents == 2


def test_a_part_beside_a_prompt_of_messages(project):
    path = project.write("a.jsonl", [{"ask": TURNS[:1], "output": "Hello.", "context": "At sea."}])
    [without] = pasted(project.error(path, tokenizer=SMOL, **PAIR))
    assert ids_of(project.source(path, tokenizer=SMOL, response_field="output", **without)) == [by_transformers(TURNS)]
    source = project.source(path, tokenizer=SMOL, system_field="context", **PAIR)
    assert ids_of(source) == [by_transformers([{"role": "system", "content": "At sea."}, *TURNS])]


@pytest.mark.parametrize("kind", ["jsonl", "csv"])
def test_reasoning_beside_a_pair_is_trained_on_as_in_a_message(project, kind):
    rows = [{"ask": "2+2?", "reasoning": thought, "output": "4"} for thought in ("Add them up.", "on")]
    path, answer = written(project, kind, rows), "<think>\nAdd them up.\n</think>\n4"
    source = project.source(path, tokenizer=SMOL, prompt_format="chat", **PAIR)
    assert trained(source) == [answer + END, "4" + END]
    assert texts_of(project.source(path, **PAIR)) == [f"2+2?\n{answer}", "2+2?\n4"]
    assert texts_of(project.source(path, reasoning_content="strip", **PAIR)) == ["2+2?\n4"] * 2


def test_an_answer_beside_the_conversation(project):
    asked = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Earlier."}, {"from": "human", "value": "And?"}]
    path = written(project, "parquet", [{"conversations": asked, "chosen": {"from": "gpt", "value": "Teal."}}])
    with_it, without = pasted(project.error(path, tokenizer=SMOL, content_field="conversations"))
    assert trained(project.source(path, tokenizer=SMOL, **with_it)) == [f"Teal.{END}"]
    assert trained(project.source(path, tokenizer=SMOL, **without)) == [f"Earlier.{END}"]


@pytest.mark.parametrize(
    ("record", "named"),
    [
        ({"messages": [user("Hi"), {"role": "Narrator", "content": "Then."}, assistant("Yes.")]}, "`Narrator`"),
        ({"messages": [user("Hi", context="At sea."), assistant("Yes.")]}, "message's `context`"),
        ({"messages": [user("Hi", notes="The sea was calm all day, and nobody came."), assistant("Yes.")]}, "`notes`"),
        ({"messages": TURNS, "tools": TOOLS}, "tool definitions"),
        ({"messages": TURNS, "functions": [TOOLS[0]["function"]]}, "tool definitions"),
        ({"messages": [{"role": "system", "content": "One."}, *TURNS], "system": "Two."}, "another system prompt"),
        ({"messages": [user("Hi"), assistant("Yes.", use_in_loss=False)]}, "`use_in_loss` does not say"),
        ({"messages": [user("Hi"), assistant("Yes.", mask=1)]}, "`mask` does not say"),
        ({"messages": [user("Hi"), assistant("Yes.", tool_calls=[call("Oslo")])]}, "a tool call"),
    ],
)
def test_what_is_not_rendered_counts_against_the_tolerance(project, record, named):
    path = project.write("a.jsonl", [{"messages": TURNS}] * 9 + [record])
    error = project.error(path, **CHAT)
    assert named in error and "a.jsonl, line 10" in error and "`unrendered: drop`" in error
    for keys in ({"unrendered": "drop"}, {"max_bad_fraction": 0.1}):
        source = project.source(path, **CHAT, **keys)
        assert (source.documents, source.dropped) == (9, {"not_rendered": 1})
    assert project.source(path, unrendered="keep", **CHAT).documents == 10
    assert project.source(path, compat="modelopt", **CHAT).documents == 10
    assert project.error(path, **CHAT) == error


def test_metadata_and_tools_that_the_prompt_spells_out_are_ordinary(project):
    declared = {"role": "system", "content": f"Tools: {json.dumps(TOOLS)}"}
    rows = [
        {"messages": [user("Hi", language="English", header={"agent": "x"}), assistant("Yes.", refusal=None)]},
        {"messages": [declared, *TURNS], "tools": TOOLS},
    ]
    source = project.source(project.write("a.jsonl", rows), **CHAT)
    assert (source.documents, source.dropped) == (2, {})


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
def test_functions_are_tools(project, kind):
    path = written(project, kind, [{"messages": TURNS, "functions": json.dumps([TOOLS[0]["function"]])}])
    source = project.source(path, chat_template=TOOLS_TEMPLATE, **CHAT)
    assert ids_of(source) == [by_transformers(TURNS, tools=TOOLS, chat_template=TOOLS_TEMPLATE)]


def test_a_template_that_never_stops_is_refused_and_the_line_mends_it(project):
    template = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}{% endfor %}"
    path = project.write("a.jsonl", [{"messages": TURNS}])
    error = project.error(path, chat_template=template, **CHAT)
    ending = error[error.index("{{") : error.index("}}") + 2]
    assert trained(project.source(path, chat_template=template + ending, **CHAT)) == ["Hello.<|im_start|>"]
    assert trained(project.source(path, chat_template=template, unrendered="keep", **CHAT)) == ["Hello."]


def test_a_misspelt_field_in_a_test_stops_the_run(project):
    path = project.write("a.jsonl", [{"text": "a", "title": "b"}])
    assert "name is `title`" in project.error(path, content_template="{{ '# ' if titel }}{{ text }}")


@pytest.mark.parametrize("field", ["text", "messages", "chosen"])
def test_a_python_repr_is_a_bad_record(project, field):
    path = project.write("a.jsonl", [{field: repr(TURNS)}])
    assert "Python list of messages" in project.error(path, content_field=field)
    assert texts_of(project.source(path, content_field=field, content_type="text")) == [repr(TURNS)]


def as_json(count):
    return [json.dumps([user(f"question {n}"), assistant(f"answer {n}")]) for n in range(count)]


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("field", ["data", "messages", "text"])
@pytest.mark.parametrize("files", [("jp",), ("j", "p"), ("p", "j", "p", "p"), ("j", "p", "j", "j"), ("ppppj",)])
def test_a_mixture_of_json_messages_and_prose_stops_the_run(project, field, files):
    for number, kinds in enumerate(files):
        values = [value for kind in kinds for value in (as_json(60) if kind == "j" else texts(60, words=9))]
        project.write(f"data/{number}.jsonl", [{field: value} for value in values])
    assert "`content_type: text`" in project.error("data", tokenizer=SMOL, content_field=field)
    source = project.source("data", content_field=field, content_type="text")
    assert source.documents == 60 * len("".join(files))


def test_a_mixture_stops_the_run_under_any_cap(project):
    project.write("data/a.jsonl", [{"data": value} for value in as_json(40)])
    project.write("data/b.jsonl", [{"data": value} for value in texts(60)])
    assert "40 of the 100" in project.error("data", tokenizer=SMOL, content_field="data", max_samples=1)


def test_a_source_is_text_or_messages_throughout(project):
    project.write("code/a.jsonl", [{"content": text} for text in texts(300)])
    project.write("code/b.jsonl", [{"content": as_json(1)[0]}])
    assert texts_of(project.source("code", content_field="content")) == [*texts(300), *as_json(1)]
    path = project.write("chat.jsonl", [{"content": value} for value in as_json(3)])
    source = project.source(path, tokenizer=SMOL, content_field="content")
    assert ids_of(source) == [by_transformers(json.loads(value)) for value in as_json(3)]
    path = project.write("prose.jsonl", [{"messages": "[Laughs] A: Hi"}, {"messages": "B: Yo"}])
    assert texts_of(project.source(path, content_field="messages")) == ["[Laughs] A: Hi", "B: Yo"]


def test_rendered_chat_stops_the_run_and_either_value_settles_it(project):
    rendered = [reference(SMOL).apply_chat_template(json.loads(value), tokenize=False) for value in as_json(40)]
    path = project.write("a.jsonl", documents := [*rendered, *texts(60)])
    assert "`parse_special_tokens: true`" in project.error(path, tokenizer=SMOL)
    as_text = project.source(path, tokenizer=SMOL, parse_special_tokens=False)
    assert (ids_of(as_text), as_text.chunks_tokenized) == (expected_ids(documents, SMOL), 0)
    assert "`parse_special_tokens: true`" in project.error(path, tokenizer=SMOL)
    parsed = project.source(path, tokenizer=SMOL, parse_special_tokens=True)
    assert ids_of(parsed)[0][:-1] == by_transformers(json.loads(as_json(1)[0]))


def test_texts_that_mention_a_token_stay_text(project):
    mentions = [f"<|im_start|> opens a turn, and {END} closes it.", f"A turn ends in {END}", f"<b>{END} is it</b>"]
    documents = [*mentions, *texts(20)]
    assert ids_of(project.source(project.write("a.jsonl", documents), tokenizer=SMOL)) == expected_ids(documents, SMOL)


def test_one_conversation_in_any_layout_is_one_document(project):
    thought, system = "Think it over.", {"role": "system", "content": "Be kind."}
    sharegpt = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello.", "thinking": thought}]
    parts = [
        system,
        user([{"type": "text", "text": "Hi"}], lang="en"),
        assistant("Hello.", reasoning=thought, weight=1),
    ]
    inline = [system, user("Hi"), assistant(f"<think>\n{thought}\n</think>\nHello.")]
    pair = {"ask": "Hi", "output": "Hello.", "reasoning": thought, "system_prompt": "Be kind."}
    others = [[*TURNS, *TURNS], [user("Hi"), assistant("Hello.", masked=True), *TURNS]]
    result = project.run(
        {
            "path": project.write("a.jsonl", [{"messages": one} for one in (inline, parts, *others)]),
            "content_field": "messages",
        },
        {"path": project.write("b.jsonl", [{"c": sharegpt, "system": "Be kind."}, {"c": TURNS}]), "content_field": "c"},
        {"path": project.write("c.jsonl", [pair, {"ask": "Yo", "output": "Yo."}]), "prompt_format": "chat", **PAIR},
        tokenizer=SMOL,
        chat_template=chatml(),
        dedup="exact",
    )
    counts = [(source.documents, source.dropped) for source in result.sources]
    assert counts == [(3, {"duplicate": 1}), (1, {"duplicate": 1}), (1, {"duplicate": 1})]
