"""Prompts alone, preference pairs and KTO's rows: every layout, every rule of a blend, and TRL as the judge."""

import json

import pytest

import tokenblend
from support import SMOL, ids_of, reference, texts
from support.loopback import parquet
from tokenblend.cli.main import main
from tokenblend.errors import BlendFileError, DataError
from tokenblend.report.decoding import with_brackets
from tokenblend.spec.loading import load_spec
from tokenblend.tools.args import arguments_for
from tokenblend.tools.preview import preview

from .chat_support import TOOLS, TRL_TEMPLATES, assistant, call, result, user

PROMPT = {"prompt_field": "prompt"}
IMPLICIT = {"chosen_field": "chosen", "rejected_field": "rejected"}
PAIR = PROMPT | IMPLICIT
RESPONSE = PROMPT | {"response_field": "completion"}
KTO = RESPONSE | {"label_field": "label"}
CHAT = {"prompt_format": "chat"}
ASKED, GOOD, BAD = [user("Hi."), assistant("Hello."), user("A colour?")], assistant("Blue."), assistant("Seven.")
QWEN = str(TRL_TEMPLATES / "qwen3.jinja")


def rows_of(project, split="train"):
    files = sorted((project.out / "current/records").glob(f"{split}-*.jsonl"))
    return [json.loads(line) for file in files for line in file.read_text().splitlines()]


def source(project, rows, keys, name="a.jsonl"):
    return {"path": project.write(name, rows), **keys}


def sharegpt(message):
    return {"from": {"user": "human", "assistant": "gpt"}[message["role"]], "value": message["content"]}


def as_one_text(messages):
    return "".join(f"\n\n{'Human' if one['role'] == 'user' else 'Assistant'}: {one['content']}" for one in messages)


def test_every_layout_of_a_pair_is_the_same_record(project):
    whole = {"chosen": [*ASKED, GOOD], "rejected": [*ASKED, BAD]}
    shared = {"conversations": list(map(sharegpt, ASKED)), "chosen": sharegpt(GOOD), "rejected": sharegpt(BAD)}
    of_sharegpt = IMPLICIT | {"prompt_field": "conversations"}
    layouts = [
        ([{"prompt": ASKED, "chosen": [GOOD], "rejected": [BAD]}], PAIR),
        ([{"prompt": ASKED, "chosen": "Blue.", "rejected": "Seven."}], PAIR),
        ([whole], IMPLICIT),
        ([whole | {"prompt": "Hi."}], PAIR),
        ([whole | {"prompt": ASKED}], PAIR),
        ([shared], of_sharegpt),
        ([{name: json.dumps(value) for name, value in shared.items()}], of_sharegpt),
        ([{name: as_one_text(messages) for name, messages in whole.items()}], IMPLICIT | CHAT),
        ([{"prompt": f"{as_one_text(ASKED)}\n\nAssistant:", "chosen": " Blue.", "rejected": " Seven."}], PAIR),
        (parquet([shared]), of_sharegpt),
    ]
    found = project.run(*(source(project, *layout, f"{n}.data") for n, layout in enumerate(layouts)), tokenizer=SMOL)
    rows = rows_of(project)
    assert len(rows) == len(layouts) and len({row["id"] for row in rows}) == 1
    assert all((row["prompt"], row["chosen"], row["rejected"]) == (ASKED, [GOOD], [BAD]) for row in rows)

    def ids(messages, **keys):
        return reference(SMOL).apply_chat_template(messages, **keys)["input_ids"]

    prompt = ids(ASKED, add_generation_prompt=True)
    expected = ids(whole["chosen"]) + ids(whole["rejected"])[len(prompt) :]
    assert all(ids_of(one) == [expected] for one in found.sources)


@pytest.mark.parametrize(
    ("record", "keys", "expected"),
    [
        (
            {"prompt": "The sky is", "chosen": " blue.", "rejected": " green."},
            PAIR,
            ("The sky is", " blue.", " green."),
        ),
        ({"prompt": "Sky?", "chosen": "Blue", "rejected": 7}, PAIR | {"separator": "\n"}, ("Sky?\n", "Blue", "7")),
        (
            {"chosen": "The sky is blue.", "rejected": "The sky is black."},
            IMPLICIT,
            ("The sky is", " blue.", " black."),
        ),
        ({"chosen": "Die Größe", "rejected": "Die Größte"}, IMPLICIT, ("Die", " Größe", " Größte")),
        ({"chosen": "天空是蓝色", "rejected": "天空是绿色"}, IMPLICIT, ("天空是", "蓝色", "绿色")),
        (
            {
                "chosen": "\n\nHuman: Sky?\n\nAssistant: It is blue",
                "rejected": "\n\nHuman: Sky?\n\nAssistant: It is red",
            },
            IMPLICIT,
            ("\n\nHuman: Sky?\n\nAssistant:", " It is blue", " It is red"),
        ),
    ],
)
def test_texts_stay_as_they_are(project, record, keys, expected):
    assert not project.run(source(project, [record], keys)).warnings
    [row] = rows_of(project)
    assert (row["prompt"], row["chosen"], row["rejected"]) == expected


def test_an_answer_that_says_nothing_is_empty_as_a_message_too(project):
    rows = [{"prompt": ASKED, "chosen": [answer], "rejected": [BAD]} for answer in (GOOD, assistant(None))]
    assert project.source(source(project, rows, PAIR), tokenizer=SMOL).dropped == {"empty": 1}


@pytest.mark.parametrize("keys", [IMPLICIT, IMPLICIT | CHAT])
def test_a_pair_that_prefers_nothing_is_dropped(project, keys):
    asked = "\n\nHuman: Sky?\n\nAssistant:"
    rows = [{"chosen": f"{asked} Blue.", "rejected": asked + answer} for answer in (" Red.", " Blue.", " ", "")]
    assert project.source(source(project, rows, keys), tokenizer=SMOL).dropped == {"same_answers": 1, "empty": 2}


def test_a_prompt_ends_in_the_users_turn(project):
    rows = [
        {"prompt": f"{as_one_text(ASKED)}\n\nAssistant: "},
        {"prompt": [user("Why?"), assistant("The reference.")]},
        {"prompt": []},
    ]
    found = project.run(source(project, rows, PROMPT | CHAT), tokenizer=SMOL)
    prompts = [ASKED, [user("Why?")]]
    assert sorted((row["prompt"] for row in rows_of(project)), key=len, reverse=True) == prompts
    assert (
        ids_of(found.sources[0])
        == reference(SMOL).apply_chat_template(prompts, add_generation_prompt=True)["input_ids"]
    )
    assert any("In 1 of 3 records the conversation ends in an answer" in warning for warning in found.warnings)


THOUGHT = [user("Weather?"), assistant("", tool_calls=[call("Oslo")]), result("Rain")]
ROUND_TRIPS = [
    ({"text": "Some words."}, {}, {}),
    ({"prompt": "Sky?"}, PROMPT, PROMPT),
    ({"prompt": "Sky?", "system": "Be brief.", "tools": TOOLS}, PROMPT | CHAT, PROMPT),
    ({"prompt": "Sky?", "chosen": "Blue.", "rejected": "No."}, PAIR | {"separator": "\nA: "}, PAIR),
    (
        {"chosen": [*THOUGHT, GOOD | {"reasoning": "Let me see."}], "rejected": [*THOUGHT, BAD], "tools": TOOLS},
        IMPLICIT,
        PAIR,
    ),
    ({"prompt": "Sky?", "completion": " No.", "label": "FALSE"}, KTO, KTO),
    ({"messages": [*ASKED, GOOD], "label": 1}, {"content_field": "messages", "label_field": "label"}, KTO),
    ({"prompt": ASKED, "completion": "Blue."}, RESPONSE, RESPONSE),
    (
        {"messages": [*THOUGHT, GOOD | {"weight": 0}, *ASKED, BAD], "tools": json.dumps(TOOLS)},
        {"content_field": "messages"},
        {"content_field": "messages"},
    ),
]


@pytest.mark.parametrize(("record", "keys", "keys_of_columns"), ROUND_TRIPS)
def test_the_columns_read_back_as_the_same_document(project, record, keys, keys_of_columns):
    def made(rows, keys, name):
        found = project.source(source(project, rows, keys, name), tokenizer=SMOL, chat_template=QWEN, outputs="records")
        [row] = rows_of(project)
        del row["source"]
        return row, ids_of(found), found.trainable_tokens

    first = made([record], keys, "a.jsonl")
    assert (
        made([{name: value for name, value in first[0].items() if name != "id"}], keys_of_columns, "b.jsonl") == first
    )


def test_every_field_counts(project):
    [item], words = texts(1, "item", 60), " ".join(["word"] * 200)
    pair = {"prompt": "Which?", "chosen": " This.", "rejected": " That."}
    swapped = pair | {"chosen": pair["rejected"], "rejected": pair["chosen"]}
    kept = [pair, swapped, pair | {"rejected": " Neither."}]
    rows = [
        *kept,
        pair,
        pair | {"rejected": None},
        pair | {"prompt": ""},
        {"prompt": "A", "chosen": " b", "rejected": " c"},
    ]
    rows += [pair | {side: f" {text}"} for side in pair for text in (item, words)]
    bounds = {"max_document_tokens": 200, "min_document_tokens": 6}
    benchmark = {"path": project.write("exam.jsonl", [item])}
    found = project.source(source(project, rows, PAIR | bounds), dedup="exact", decontaminate=[benchmark])
    assert found.dropped == {"duplicate": 1, "empty": 2, "too_short": 1, "too_long": 3, "contaminated": 3}
    assert sorted(row["chosen"] + row["rejected"] for row in rows_of(project)) == sorted(
        row["chosen"] + row["rejected"] for row in kept
    )
    long_rejections = [pair | {"prompt": f"Which of {n}?", "rejected": f" {words}"} for n in range(30)]
    assert project.source(source(project, long_rejections, PAIR), target_tokens=1000).documents == 5


@pytest.mark.parametrize("layout", ["explicit", "implicit", "messages", "kto"])
def test_a_prompt_stays_on_one_side_of_the_split(project, layout):
    def record(prompt, n):
        good, bad = f" It is {n} for sure.", f" It is {n} or not."
        return {
            "explicit": ({"prompt": prompt, "chosen": good, "rejected": bad}, PAIR),
            "implicit": ({"chosen": f"{prompt}\n{good}", "rejected": f"{prompt}\n{bad}"}, IMPLICIT),
            "messages": ({"chosen": [user(prompt), assistant(good)], "rejected": [user(prompt), BAD]}, IMPLICIT),
            "kto": ({"prompt": prompt, "completion": good, "label": n % 2 == 0}, KTO),
        }[layout]

    rows, keys = zip(*(record(f"Question {q}?", n) for n in range(4) for q in range(30)), strict=True)
    project.run(source(project, rows, keys[0]), tokenizer=SMOL, validation={"documents": 12})
    train, valid = (
        {str(row["prompt"]).partition("?")[0] for row in rows_of(project, split)} for split in ("train", "validation")
    )
    assert valid and not train & valid and len(train | valid) == 30


def test_the_marks_of_a_conversation_in_one_text_are_no_part_of_its_question(project):
    questions = [f"Question {number}?" for number in range(30)]
    marked = [f"\n\nHuman: {question}\n\nAssistant:" for question in questions]
    answers = {"chosen": " Yes.", "rejected": " No."}
    sources = [
        source(project, [{"prompt": question} | answers for question in questions], PAIR, "bare.jsonl"),
        source(project, [{"prompt": f"{text} So?\n\nHuman: Say.\n\nAssistant:"} | answers for text in marked], PAIR),
        source(
            project, [{name: text + said for name, said in answers.items()} for text in marked], IMPLICIT, "hh.jsonl"
        ),
    ]
    project.run(*sources, validation={"documents": 3})
    train, valid = (
        {row["prompt"].partition("?")[0].split()[-1] for row in rows_of(project, split)}
        for split in ("train", "validation")
    )
    assert valid and not train & valid and len(train | valid) == 30


def test_their_tokens_reach_no_trainer(project, capsys):
    pairs = source(project, [{"prompt": "Sky?", "chosen": " Blue.", "rejected": " <b>Seven."}], PAIR)
    for keys in ({"outputs": ["records", "hf"]}, {"outputs": ["megatron"]}, {"teacher": {"model": "none"}}):
        with pytest.raises(BlendFileError, match=r"a holds preference pairs, and .* only tokens to train on"):
            project.run(pairs, trainer={"seq_length": 8}, **keys)
    assert not (project.store / "chunks").exists()
    found = project.run(pairs)
    assert list(found.exports) == ["records"] and not found.warnings
    assert not any("megatron" in name for name in arguments_for(str(project.out)).trainer_arguments)
    assert not (project.out / "data_blend.txt").exists()
    with pytest.raises(DataError, match="no tokens to train on"):
        tokenblend.load(project.out, seq_length=4)

    shown = "[prompt] Sky?\n[chosen] Blue.\n[rejected] <b>Seven."
    assert shown.replace("<b>", "&lt;b&gt;") in (project.out / "report.html").read_text()
    assert with_brackets(preview(project.root / "blend.yaml", 1, (), {})[0].samples[0]) == shown
    for command in (["inspect"], ["trace", "--source", "a", "--document", "0"]):
        assert main([*command, str(project.out), "--json"]) == 0
        assert json.dumps(shown) in capsys.readouterr().out


def test_a_label_is_never_ignored_in_silence(project):
    rows = [{"prompt": "Sky?", "completion": answer, "label": answer == " Blue."} for answer in (" Blue.", " Seven.")]
    plain = source(project, parquet(rows), RESPONSE, "a.parquet")
    assert "label_field: label" in project.error(plain)
    assert project.source(plain | {"where": "label == true"}).documents == 1
    assert project.source(plain | {"label_field": None}).documents == 2
    project.run(plain, outputs=["records"])
    assert {row["completion"]: row["label"] for row in rows_of(project)} == {" Blue.": True, " Seven.": False}
    assert "[prompt and completion, label false] Sky? Seven." in (project.out / "report.html").read_text()


def test_a_rejected_answer_is_never_ignored_in_silence(project):
    chosen = source(project, [{"chosen": "Blue sky.", "rejected": "Green sky."}], {"content_field": "chosen"})
    assert "plain fine-tuning" in project.run(chosen).warnings[0]
    assert "plain fine-tuning" not in str(project.run(chosen | {"rejected_field": None}).warnings)


@pytest.mark.parametrize(
    ("record", "keys", "message"),
    [
        ({"prompt": "Sky?", "chosen": "It is blue", "rejected": "It is red"}, IMPLICIT, "Add `prompt_field: prompt`"),
        ({"chosen": "Blue", "rejected": "Red"}, IMPLICIT, "do not start with the same prompt"),
        ({"chosen": [GOOD], "rejected": [BAD]}, IMPLICIT, "no turn of the user"),
        ({"chosen": [*ASKED, GOOD], "rejected": [*ASKED[:2], user("Else?"), BAD]}, IMPLICIT, "after the same prompt"),
        ({"prompt": "Sky?", "chosen": "Sky? Blue", "rejected": "Sky? Red"}, PAIR, "Remove `prompt_field`"),
        ({"prompt": "Shout.", "input": "green door"}, PROMPT, "`input` is filled"),
        ({"prompt": "Sky?", "completion": "Blue", "label": 0.7}, KTO, "`label` is 0.7, not true or false"),
        (
            {"prompt": ASKED, "chosen": [GOOD], "rejected": [assistant("", tool_calls=[call("Oslo")])]},
            PAIR,
            "tool call",
        ),
    ],
)
def test_doubtful_records_stop_the_run(project, record, keys, message):
    assert message in project.error(source(project, [record], keys), tokenizer=SMOL)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"chosen_field": "a"}, "both `chosen_field` and `rejected_field`"),
        (PAIR | {"response_field": "a"}, "a preference pair has no"),
        (PROMPT | {"label_field": "a"}, "Add `response_field`"),
        (IMPLICIT | {"content_field": "a"}, "give `content_field` or `chosen_field`"),
    ],
)
def test_keys_that_make_no_kind(keys, message):
    with pytest.raises(BlendFileError, match=message):
        load_spec({"tokenizer": "t", "output_dir": "out", "sources": [{"path": "a", **keys}]})


def test_a_sources_own_keys_put_aside_those_of_another_kind():
    entries = [{"path": "a", **IMPLICIT}, {"path": "b", "response_field": None}]
    spec = load_spec({"tokenizer": "t", "output_dir": "out", **RESPONSE, "sources": entries})
    assert [(one.entry.prompt_field, one.entry.response_field) for one in spec.sources.values()] == [
        ("prompt", None)
    ] * 2
