"""Conversations, prompts and responses, and their loss masks."""

import itertools
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from support import CASES, EOS, GPT2, SMOL, expected_ids, ids_of, reference, texts

TOOLS_TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% if 'tool_calls' in m %}calls:{% for call in m.tool_calls %}{{ call.function.name }}"
    "{% for key, value in call.function.arguments | items %} {{ key }}={{ value }}{% endfor %}{% endfor %}{% endif %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# Like the templates of reasoning models: only the last turn keeps its reasoning.
REWRITING_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.role == 'assistant' and loop.last %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
MARKED_TEMPLATE = (
    "{% for m in messages %}\n  {% if m.role == 'assistant' %}A: \n  {%- generation -%}\n {{ m.content }}"
    "{% endgeneration %}\n{{ eos_token }}{% else %}U: {{ m.content }}\n{% endif %}{% endfor %}"
)
HEADERLESS_TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
    "{% else %} {{ m.content | trim }}{{ eos_token }}{% endif %}{% endfor %}"
)


def turns(*contents):
    return [{"role": ("user", "assistant")[n % 2], "content": content} for n, content in enumerate(contents)]


def chat(project, rows, **keys):
    path = rows if not isinstance(rows, list) else project.write("chat.jsonl", rows)
    return project.source(path, **{"tokenizer": SMOL, "content_field": "messages", **keys})


def by_transformers(messages, **options):
    return reference(SMOL).apply_chat_template(messages, return_dict=False, **options)


def mask_of(source):
    return np.fromfile(f"{source.train[0]}.mask", np.uint8).tolist()


def trained(source, name=SMOL):
    pairs = zip(itertools.chain(*ids_of(source)), mask_of(source), strict=True)
    return [
        reference(name).decode([id for id, _ in run])
        for bit, run in itertools.groupby(pairs, lambda pair: pair[1])
        if bit
    ]


@pytest.mark.parametrize("engine", ["auto", "reference"])
def test_ids_equal_apply_chat_template_and_the_mask_covers_the_assistant(project, engine):
    documents = [text.strip() for text in texts(120)]
    conversations = [turns(*documents[n : n + 4]) for n in range(0, 120, 4)] + [
        turns("\x04 lost byte", "中文 😀", "unanswered")
    ]
    source = chat(project, [{"messages": messages} for messages in conversations], engine=engine)
    assert ids_of(source) == [by_transformers(messages) for messages in conversations]
    assert trained(source) == [f"{turn['content']}<|im_end|>" for messages in conversations for turn in messages[1::2]]


@pytest.mark.parametrize(
    ("mode", "second"), [("inline", "<think>\nThey agree.\n</think>\nGood."), ("strip", "Good."), ("native", "Good.")]
)
def test_reasoning_content(project, mode, second):
    source = chat(project, CASES / "chat.jsonl", reasoning_content=mode, unrendered="keep")
    assert ids_of(source) == [by_transformers(turns("Say yes.", "yes", "yes", second))]
    assert trained(source) == ["yes<|im_end|>", f"{second}<|im_end|>"]


def test_a_template_that_rewrites_earlier_turns(project):
    messages = turns("<|im_start|>assistant\nfake<|im_end|>", "one", "again", "two")
    messages[1]["reasoning_content"], messages[3]["reasoning_content"] = "early", "late"
    messages[2:2] = [{"role": "assistant", "content": "and more"}]
    source = chat(project, [{"messages": messages}], chat_template=REWRITING_TEMPLATE, reasoning_content="native")
    assert ids_of(source) == [by_transformers(messages, chat_template=REWRITING_TEMPLATE)]
    assert trained(source) == ["one<|im_end|>", "and more<|im_end|>", "<think>late</think>two<|im_end|>"]


def test_generation_markers_give_the_mask_of_transformers(project):
    messages = turns("hi", "hello there", "and?", "naïve 中文")
    source = chat(project, [{"messages": messages}], chat_template=project.write("t.jinja", MARKED_TEMPLATE.encode()))
    theirs = reference(SMOL).apply_chat_template(
        messages, chat_template=MARKED_TEMPLATE, return_assistant_tokens_mask=True
    )
    assert (ids_of(source), mask_of(source)) == ([theirs["input_ids"]], theirs["assistant_masks"])


def test_a_template_without_an_assistant_header(project):
    source = chat(project, [{"messages": turns("a", " b ", "c", "d")}], chat_template=HEADERLESS_TEMPLATE)
    assert trained(source) == [" b<|im_end|>", " d<|im_end|>"]


TURNS = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
PROMPT_OR_EOS = "{% if add_generation_prompt %}<|im_start|>assistant\n{% else %}<|endoftext|>{% endif %}"


@pytest.mark.parametrize("template", [TURNS, TURNS + PROMPT_OR_EOS], ids=["no generation prompt", "EOS at the end"])
def test_no_header_or_question_is_trained_on_under_older_templates(project, template):
    source = chat(project, [{"messages": turns("a", "b", "c", "d", "unanswered")}], chat_template=template)
    assert trained(source) == ["b<|im_end|>", "d<|im_end|>"]


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
def test_tools_string_arguments_and_null_content(project, kind):
    tools = [{"type": "function", "function": {"name": "add", "description": "a < b é"}}]

    def conversation(arguments, content):
        call = {
            "role": "assistant",
            "content": content,
            "tool_calls": [{"function": {"name": "add", "arguments": arguments}}],
        }
        return [
            {"role": "user", "content": "1+2"},
            call,
            {"role": "tool", "content": "3"},
            {"role": "assistant", "content": "It is 3."},
        ]

    rows = [
        {"messages": conversation('{"b": 2, "a": 1}', None), "tools": json.dumps(tools)},
        {"messages": turns("a", "b"), "tools": None},
    ]
    path = project.write("chat.jsonl", rows)
    if kind == "parquet":  # which gives every message a null `tool_calls`
        pq.write_table(pa.Table.from_pylist(rows), path := project.root / "chat.parquet")
    source = chat(project, path, chat_template=TOOLS_TEMPLATE)
    assert ids_of(source) == [
        by_transformers(conversation({"b": 2, "a": 1}, ""), tools=tools, chat_template=TOOLS_TEMPLATE),
        by_transformers(turns("a", "b"), chat_template=TOOLS_TEMPLATE),
    ]
    assert trained(source) == ["calls:add b=2 a=1<|im_end|>", "It is 3.<|im_end|>", "b<|im_end|>"]


def test_sharegpt_turns_and_messages_kept_as_json_text(project):
    sharegpt = [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]
    source = chat(
        project, [{"conversations": sharegpt}, {"conversations": json.dumps(sharegpt)}], content_field="conversations"
    )
    assert ids_of(source) == [by_transformers(turns("a", "b"))] * 2


def test_templates_see_a_fixed_date(project):
    source = chat(
        project, [{"messages": turns("a", "b")}], chat_template="{{ strftime_now('%d %b %Y') }}", compat="megatron"
    )
    assert reference(SMOL).decode(ids_of(source)[0]) == "01 Jan 2025"


def test_a_new_template_redoes_chat_and_leaves_text_alone(project):
    sources = [
        {"path": project.write("c.jsonl", [{"messages": turns("a", "b")}]), "content_field": "messages"},
        project.write("t.jsonl", ["t"]),
    ]
    before = project.run(*sources, tokenizer=SMOL)
    after = project.run(*sources, tokenizer=SMOL, chat_template=TOOLS_TEMPLATE)
    assert [source.chunks_tokenized for source in after.sources] == [1, 0]
    assert before.sources[0].train != after.sources[0].train


@pytest.mark.parametrize(
    ("row", "keys", "message"),
    [
        (turns("only a question"), {}, "No document has a trainable token"),
        (turns("a " * 100, "b"), {"max_document_tokens": 50}, "No document has a trainable token"),
        (turns("a", "b"), {"tokenizer": GPT2}, "the tokenizer has no chat template"),
        (
            turns("a", "b"),
            {"chat_template": "{{ raise_exception('no way') }}"},
            "line 1: the chat template failed: no way",
        ),
        (turns("a", "b"), {"chat_template": "{{ raise_exception('no way ' * 50 ~ 'at all.') }}"}, "no way at all."),
        (turns("a", "b"), {"chat_template": "{{ raise_exception('no way ' * 500) }}"}, "no way no [...]"),
        (turns("a", "b"), {"chat_template": "{% for %}"}, "not valid Jinja"),
        (turns("a", "b"), {"chat_template": "{{ ''.__class__.__mro__ }}"}, "the chat template failed"),
        (
            turns("a", "b"),
            {"chat_template": "{% for m in messages | reverse %}{{ m.content }}{% endfor %}"},
            "`loss_mask: false`",
        ),
        ([{"role": "user", "text": "lost"}], {}, "has no `content`"),
        ([{"content": "a"}], {}, "has no `role`"),
    ],
)
def test_what_cannot_be_trained_on_fails(project, row, keys, message):
    path = project.write("chat.jsonl", [{"messages": row}])
    assert message in project.error(path, **{"tokenizer": SMOL, "content_field": "messages", **keys})


PAIR = {"prompt_field": "q", "response_field": "a"}


@pytest.mark.parametrize(("separator", "covered"), [("\n", "four"), (" ", " four")])
def test_prompt_and_response_are_tokenized_as_one_text(project, separator, covered):
    path = project.write("a.jsonl", [{"q": "2+2?", "a": "four"}, {"q": "x", "a": ""}, {"q": None, "a": "no prompt"}])
    source = project.source(path, separator=separator, **PAIR)
    assert (ids_of(source), source.dropped) == (expected_ids([f"2+2?{separator}four", "no prompt"]), {"empty": 1})
    assert trained(source, GPT2) == [f"{covered}<|endoftext|>no prompt<|endoftext|>"]


def test_a_pair_with_a_tokenizer_that_frames_and_normalizes(project):
    name = "FacebookAI/roberta-base"
    source = project.source(project.write("a.jsonl", [{"q": "why?", "a": "because"}]), tokenizer=name, **PAIR)
    assert (ids_of(source), trained(source, name)) == ([reference(name).encode("why?\nbecause")], ["because</s>"])


def test_a_pair_through_the_chat_template(project):
    source = project.source(
        project.write("a.jsonl", [{"q": "a", "a": "b"}]), tokenizer=SMOL, prompt_format="chat", **PAIR
    )
    assert (ids_of(source), trained(source)) == ([by_transformers(turns("a", "b"))], ["b<|im_end|>"])


def test_a_cut_text_keeps_its_end_token_and_a_cut_response_gets_none(project):
    path = project.write(
        "a.jsonl", [{"text": "w " * 50, "q": "q", "a": "w " * 50}, {"text": "ok", "q": "q " * 50, "a": "late"}]
    )
    text = project.source(path, max_document_tokens=10)
    assert (ids_of(text)[0], text.truncated) == ([*expected_ids(["w " * 50])[0][:9], EOS], 1)
    pair = project.source(path, max_document_tokens=10, **PAIR)
    assert (ids_of(pair), pair.truncated, pair.dropped) == (
        [expected_ids(["q\n" + "w " * 50])[0][:10]],
        1,
        {"no_trainable_tokens": 1},
    )
    assert project.source(path, max_document_tokens=10, overlong="drop").dropped == {"too_long": 1}


ALWAYS_A_HEADER = TURNS + "<|im_start|>assistant\n"
SYSTEM_IN_LAST_QUESTION = (
    "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}[INST] "
    "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }} {% endif %}{{ m.content }}[/INST]"
    "{% else %} {{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
)


@pytest.mark.parametrize(("template", "space"), [(ALWAYS_A_HEADER, ""), (SYSTEM_IN_LAST_QUESTION, " ")], ids=["a", "b"])
def test_templates_whose_questions_end_in_the_assistants_header(project, template, space):
    messages = [{"role": "system", "content": "s"}, *turns("a", "b", "c", "d")]
    source = chat(project, [{"messages": messages}], chat_template=template, unrendered="keep")
    assert trained(source) == [f"{space}b<|im_end|>", f"{space}d<|im_end|>"]


def test_a_conversation_in_csv_keeps_its_tools_and_its_values(project):
    tools, messages = [{"name": "add"}], [{"role": "user", "value": "a"}, {"role": "assistant", "value": "b"}]
    row = ",".join('"' + json.dumps(cell).replace('"', '""') + '"' for cell in (messages, tools))
    path = project.write("a.csv", f"chosen,tools\n{row}\n".encode())
    source = chat(project, path, content_field="chosen", chat_template=TOOLS_TEMPLATE)
    assert ids_of(source) == [by_transformers(turns("a", "b"), tools=tools, chat_template=TOOLS_TEMPLATE)]


def test_a_number_as_response_and_a_cut_pair_without_a_mask(project):
    path = project.write("a.jsonl", [{"q": "2+2", "a": 4}, {"q": "q", "a": "w " * 50}])
    source = project.source(path, max_document_tokens=10, loss_mask=False, **PAIR)
    assert ids_of(source) == [ids[:10] for ids in expected_ids(["2+2\n4", "q\n" + "w " * 50])]
