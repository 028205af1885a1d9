"""`init` writes a blend file that runs, and that trains on what the user meant."""

import gzip
import json
import shutil

import numpy as np
import pytest
import yaml

from support import (
    EOS,
    GPT2,
    SMOL,
    expected_ids,
    ids_of,
    jsonl,
    loopback,
    loopback_hub,
    reference,
    run_steps,
    texts,
    texts_of,
)
from support.loopback import parquet, readme
from tokenblend.cli.main import main
from tokenblend.fs.folder import Folder
from tokenblend.sources.readers import llmc_header
from tokenblend.store.layout import Store
from tokenblend.tools.init import draft
from tokenblend.tools.init.search import search

hub, s3, only_loopback = loopback_hub.hub, loopback.s3, loopback.only_loopback
TURNS = [{"role": "user", "content": "Name a colour."}, {"role": "assistant", "content": "Blue."}]
PAIR = {"chosen_field": "chosen", "rejected_field": "rejected"}
PROSE = ["The ferry left at six.", "Rain is due; bring a coat, please."]


@pytest.fixture
def init(project, tokenizers, monkeypatch, capsys):
    """Call the command in the project's folder, with local copies of its default tokenizers."""
    monkeypatch.setattr(draft, "TEXT_TOKENIZER", tokenizers.folder(GPT2))
    monkeypatch.setattr(draft, "CHAT_TOKENIZER", tokenizers.folder(SMOL))
    monkeypatch.chdir(project.root)

    def call(*arguments, status=0):
        assert main(["init", *arguments, "--json"]) == status
        printed = json.loads(capsys.readouterr().out)
        return printed.get("error", printed)

    return call


def found_in(project, *paths):
    """Search without a tokenizer. Gives each source's keys, and each skipped path's reason."""
    findings = search([str(project.root / path) for path in paths], Store(Folder(str(project.store))))
    as_text = json.dumps(
        [{one.name: {"kind": one.kind, **one.keys} for one in findings.sources}, findings.skipped], default=vars
    )
    sources, skipped = json.loads(as_text.replace(f"{project.root}/", ""))
    return sources, {path: one["reason"] for one in skipped for path in one["paths"]}


def run(file="blend.yaml"):
    result = run_steps(file)
    assert result.status == "complete", result
    return {source.name: source for source in result.sources}


def test_a_mixed_folder_becomes_a_blend_that_runs(project, init):
    web, held_out = texts(40, "web"), texts(5, "valid")
    project.write("data/web/train-00000-of-00002.parquet", parquet(web[:20]))
    project.write("data/web/train-00001-of-00002.parquet", parquet(web[20:]))
    project.write("data/web/validation-00000-of-00001.parquet", parquet(held_out))
    project.write("data/web/test-00000-of-00001.parquet", parquet(texts(5, "test")))
    project.write("data/chat.jsonl.gz", gzip.compress(jsonl([{"id": 1, "messages": TURNS}])))
    alpaca = [{"instruction": "Shout.", "input": "green door", "output": "GREEN DOOR", "text": "### Shout."}]
    project.write("data/alpaca.json", json.dumps(alpaca, indent=1).encode())
    for number, text in enumerate(PROSE):
        project.write(f"data/books/{'ab'[number]}.txt", text.encode())
    project.write("data/README.md", b"# My data")
    found = init("data")
    assert sorted(path.name for path in project.root.iterdir()) == ["blend.yaml", "data"]
    assert [path for one in found["skipped"] for path in one["paths"]] == [
        str(project.root / name) for name in ("data/README.md", "data/web/test-00000-of-00001.parquet")
    ]
    sources = run()
    assert {one["name"]: (one["kind"], one["tokens"]) for one in found["sources"]} == {
        name: (kind, sources[name].tokens)
        for name, kind in (("alpaca", "alpaca"), ("books", "text"), ("chat", "chat"), ("web", "text"))
    }
    assert (texts_of(sources["web"], name=SMOL), texts_of(sources["web"], "valid", SMOL)) == (web, held_out)
    assert texts_of(sources["books"], name=SMOL) == PROSE
    assert ids_of(sources["chat"]) == [reference(SMOL).apply_chat_template(TURNS)["input_ids"]]
    assert "user\nShout.\n\ngreen door<|im_end|>" in texts_of(sources["alpaca"], name=SMOL)[0]
    assert yaml.safe_load((project.root / "blend.yaml").read_text())["outputs"] == ["hf"]  # Megatron has no masks

    # What a run has written is no source, and its folder is not taken again.
    before = (project.root / "blend.yaml").read_bytes()
    assert "never overwrites" in init("data", status=2) and (project.root / "blend.yaml").read_bytes() == before
    (project.root / "blend.yaml").unlink()
    assert [one["name"] for one in init(".")["sources"]] == list(sources)
    assert yaml.safe_load((project.root / "blend.yaml").read_text())["output_dir"] == "out/blend-2"


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.jsonl", [{"url": "http://" + "x" * 99, "Content": "Hi there."}], {"content_field": "Content"}),
        ("a.jsonl", [{"id": "x" * 99, "doc": {"words": PROSE[0]}, "title": "A b"}], {"content_field": "doc.words"}),
        ("a.parquet", parquet([{"words": PROSE[0], "digest": b"\xff\0"}]), {"content_field": "words"}),
        ("a.json", json.dumps(PROSE).encode(), {"content_field": "text"}),
        (
            "a.json",
            json.dumps({"version": 1, "data": [{"body": one} for one in PROSE]}).encode(),
            {"records_field": "data", "content_field": "body"},
        ),
        (
            "a.csv",
            f'Export;\r\n\r\nId;Review\r\n1;{PROSE[0]}\r\n2;"{PROSE[1]}"\r\n'.encode("utf-16"),
            {"content_field": "review"},
        ),
        ("a.csv", f',text\n0,{PROSE[0]}\n1,"{PROSE[1]}"\n'.encode(), {"content_field": "text"}),
        ("a.csv", f'text\n{PROSE[0]}\n"{PROSE[1]}"\n'.encode(), {"content_field": "text"}),
        (
            "a.tsv",
            b"Question\tAnswer\nWhat, now?\tIt is 4\n",
            {"kind": "pairs", "prompt_field": "question", "response_field": "answer"},
        ),
        (
            "a.jsonl",
            [{"conversations": [{"from": "human", "value": "Hi"}]}],
            {"kind": "prompts", "prompt_field": "conversations"},
        ),
        ("a.jsonl", [{"messages": [*TURNS, TURNS[0]]}], {"kind": "chat", "content_field": "messages"}),
        ("a.jsonl", [{"id": "a1", "prompt": PROSE[0]}], {"kind": "prompts", "prompt_field": "prompt"}),
        ("a.jsonl", [{"question": "Why so?", "words": PROSE[1]}], {"content_field": "words"}),
        ("a.jsonl", [{"dialog": json.dumps(TURNS)}], {"kind": "chat", "content_field": "dialog"}),
        (
            "a.jsonl",
            [{"prompt": TURNS[:1], "chosen": TURNS[1:], "rejected": TURNS[1:]}],
            {"kind": "preference", "prompt_field": "prompt", **PAIR},
        ),
        ("a.jsonl", [{"rejected": PROSE[1], "chosen": PROSE[0]}], {"kind": "preference", **PAIR}),
        (
            "a.jsonl",
            [{"score_chosen": 2, "score_rejected": 1, "text_rejected": PROSE[1], "text_chosen": PROSE[0]}],
            {"kind": "preference", "chosen_field": "text_chosen", "rejected_field": "text_rejected"},
        ),
        ("a.txt", b"One line.\nAnother.\n\n" * 5000, {"text_unit": "file"}),
        ("a.txt", b"Chapter 1\nA line that is\nwrapped.\n" * 5000, {"text_unit": "file"}),
        ("a.txt.gz", gzip.compress(b"One line.\nAnother.\n\n" * 200_000, 0), {"text_unit": "paragraph"}),
        ("a.txt", b"One line.\nAnother.\n" * 5000, {"text_unit": "line"}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_fields_and_kinds(project, name, content, expected):
    project.write(name, content)
    assert found_in(project, name) == ({"a": {"kind": "text", "path": name, **expected}}, {})


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["web_000.jsonl", "web_001.jsonl", "code.jsonl"], {"code": "d/code.jsonl", "web": "d/web_*.jsonl"}),
        (["train/a.jsonl", "train/b.jsonl", "test/a.jsonl"], {"a": "d/train/a.jsonl", "b": "d/train/b.jsonl"}),
        (
            ["data/en/x/a.jsonl", "data/en/b.jsonl", "data/fr/a.jsonl"],
            {"en": "d/data/en/**/*.jsonl", "fr": "d/data/fr/a.jsonl"},
        ),
        (["year=2020/part-0.jsonl", "year=2021/part-0.jsonl"], {"d": "d/**/*.jsonl"}),
        (["web.jsonl", "gsm8k_test.jsonl"], {"web": "d/web.jsonl"}),
        (["test.jsonl"], {"d": "d/test.jsonl"}),
        (["test-0.jsonl", "test-1.jsonl"], {"d": "d/test-*.jsonl"}),
        (["web-dev.jsonl", "web-design.jsonl"], {"web-dev": "d/web-dev.jsonl", "web-design": "d/web-design.jsonl"}),
        ([f"{a}{b}.jsonl" for a in "abcdefgh" for b in "abcdefgh"], {"d": "d/*.jsonl"}),
    ],
)
def test_files_are_sorted_into_sources(project, names, expected):
    for name in names:
        project.write(f"d/{name}", PROSE)
    assert {name: keys["path"] for name, keys in found_in(project, "d")[0].items()} == expected


def test_files_that_a_shell_names_one_by_one_are_sorted_too(project):
    names = [f"d/{name}.jsonl" for name in ("train-0", "train-1", "train-2", "dev")]
    for name in names:
        project.write(name, PROSE)
    [source] = found_in(project, *names[1:])[0].values()
    assert (source["path"], source["validation"]) == (names[1:3], {"path": names[3]})


def test_an_empty_shard_leaves_the_glob_as_it_is(project, init):
    for number, rows in enumerate([PROSE[:1], [], PROSE[1:]]):
        project.write(f"d/part-{number}.jsonl", rows)
    found = init("d")
    assert found["sources"][0]["keys"]["path"] == f"{project.root}/d/*.jsonl"
    assert "empty: d/part-1.jsonl" in found["warnings"][0] and "`incomplete: allow`" in found["warnings"][1]
    assert texts_of(run()["d"]) == PROSE


def test_a_gap_in_the_shards_is_named_and_allowed_in_the_file(project, init):
    for number in (0, 2):
        project.write(f"d/train-{number}-of-3.jsonl", texts(2, str(number)))
    found = init("d")
    assert found["sources"][0]["keys"]["incomplete"] == "allow"
    assert any("missing: d/train-1-of-3.jsonl" in warning for warning in found["warnings"])
    assert run()["d"].documents == 4


def trained_on(project, init, name, content):
    """Give each document of the blend that `init` writes for a file: what is not trained on, and what is."""
    project.write(f"d/{name}", content)
    init("d")
    [source] = run().values()
    masks = np.fromfile(f"{source.train[0]}.mask", bool)
    documents, decode = [], reference(SMOL).decode
    for ids in map(np.array, ids_of(source)):
        mask, masks = masks[: len(ids)], masks[len(ids) :]
        documents.append((decode(ids[~mask]), decode(ids[mask]).removesuffix("<|im_end|>")))
    return documents


def turn(role, text):
    return {"role": role, "content": text}


def rated(flag, good, bad):
    return [{"prompt": "Add 2 and 2.", "completion": text, flag: mark} for text, mark in (("5", bad), ("4", good))]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", rated("is_rejected", None, True)),
        ("a.csv", b"prompt,completion,correct\nAdd 2 and 2.,It is 5,False\nAdd 2 and 2.,4,True\n"),
        ("a.jsonl", [{"messages": [TURNS[0], turn("assistant", text)], "correct": text == "4"} for text in "54"]),
    ],
)
def test_an_answer_that_is_marked_as_bad_is_not_trained_on(project, init, name, content):
    assert [answer for _, answer in trained_on(project, init, name, content)] == ["4"]


def records_of(project, init, name, content, *arguments):
    """Give the rows of the blend that `init` writes for a file, without their source and id."""
    project.write(f"d/{name}", content)
    init("d", *arguments)
    run()
    lines = (project.root / "out/blend/current/records/train-00000.jsonl").read_text().splitlines()
    return [{key: value for key, value in json.loads(line).items() if key not in ("source", "id")} for line in lines]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", rated("kto_tag", True, False)),
        ("a.csv", b"prompt,completion,label\nAdd 2 and 2.,5,0\nAdd 2 and 2.,4,1\n"),
        (
            "a.jsonl",
            [{"messages": [turn("user", "Add 2 and 2."), turn("assistant", n)], "label": n == "4"} for n in "54"],
        ),
    ],
)
def test_labelled_answers_keep_their_labels(project, init, name, content):
    assert sorted(records_of(project, init, name, content), key=lambda row: row["label"]) == [
        {"prompt": [turn("user", "Add 2 and 2.")], "completion": [turn("assistant", n)], "label": n == "4"}
        for n in "54"
    ]


@pytest.mark.parametrize(
    ("record", "kept"),
    [
        ({"problem": "Halve 1.", "answer": "\\frac{1}{2}", "url": "x"}, {"answer": "\\frac{1}{2}"}),
        ({"prompt": [turn("user", "Halve 1.")], "solution": "One half"}, {"solution": "One half"}),
        ({"question": "Halve 1.", "reward_model": {"ground_truth": "half"}}, {"reward_model.ground_truth": "half"}),
    ],
)
def test_a_prompt_keeps_its_reference_answer_beside_it(project, init, record, kept):
    assert records_of(project, init, "a.jsonl", [record]) == [{"prompt": [turn("user", "Halve 1.")], **kept}]


@pytest.mark.parametrize(
    "rest",
    [
        {"choices": ["chalk", "tin"], "answer": "B"},
        {"options": ["chalk", "tin"], "answer": 1},
        {"choices": ["chalk", "tin"], "answer": 2},
        {"choices": {"text": ["chalk", "tin"], "label": ["A", "B"]}, "answerKey": "B"},
        {"options": {"A": "chalk", "B": "tin"}, "answer": "B"},
        {"option1": "chalk", "option2": "tin", "answer": "2"},
        {"option_a": "chalk", "option_b": "tin", "option_c": None, "answer": "B"},
    ],
)
def test_the_prompt_shows_the_options_that_the_answer_refers_to(project, init, rest):
    [(prompt, answer)] = trained_on(project, init, "a.jsonl", [{"question": "Which is a metal?", **rest}])
    assert "user\nWhich is a metal?\n\nA. chalk\nB. tin<|im_end|>" in prompt and answer == "B"


def test_a_text_beside_a_pair_that_is_not_read_is_named(project, init):
    project.write("a.jsonl", [{"question": "When?", "timetable": PROSE[0], "answer": "At six."}])
    assert "The text in `timetable` is left out" in json.dumps(init("a.jsonl"))


def test_a_part_of_the_prompt_that_is_first_filled_far_into_the_file(project, init):
    rows = [{"instruction": "Shout.", "input": "", "output": "HEY"}] * 300
    documents = trained_on(project, init, "a.jsonl", [*rows, rows[0] | {"input": "green door"}])
    assert "Shout.\n\ngreen door<|im_end|>" in documents[-1][0]


def test_a_system_prompt_without_a_chat_template(project, init):
    project.write("a.jsonl", [{"system": "Be brief.", "question": "Why not?", "answer": "Yes."}])
    init("a.jsonl", "--tokenizer", draft.TEXT_TOKENIZER)
    assert texts_of(run()["a"]) == ["Be brief.\n\nWhy not?\nYes."]


@pytest.mark.parametrize("key", ["reasoning", "thinking", "rationale", "Complex_CoT"])
def test_reasoning_is_trained_on_before_the_answer(project, init, key):
    [(_, answer)] = trained_on(project, init, "a.jsonl", [{"question": "Double 3.", key: "Add 3 to 3.", "answer": "6"}])
    assert answer == "<think>\nAdd 3 to 3.\n</think>\n6"


@pytest.mark.parametrize(
    "record",
    [
        {
            "conversations": [{"from": "human", "value": "Name a colour."}],
            "chosen": {"from": "gpt", "value": "Blue."},
            "rejected": {"from": "gpt", "value": "Seven."},
        },
        {"messages": TURNS[:1], "chosen": "Blue.", "rejected": "Seven."},
        {
            "question": "Name a colour.",
            "chosen": "Blue.",
            "rejected": "Seven.",
            "chosen_model": "a",
            "rejected_model": "b",
        },
        {
            name: f"\n\nHuman: Name a colour.\n\nAssistant: {said}"
            for name, said in (("chosen", "Blue."), ("rejected", "Seven."))
        },
        {"prompt": "Name a colour.", "chosen": TURNS, "rejected": [TURNS[0], turn("assistant", "Seven.")]},
        {"chosen": TURNS, "rejected": [TURNS[0], turn("assistant", "Seven.")]},
    ],
)
def test_preference_pairs_stay_pairs(project, init, record):
    expected = {"prompt": TURNS[:1], "chosen": TURNS[1:], "rejected": [turn("assistant", "Seven.")]}
    assert records_of(project, init, "a.jsonl", [record]) == [expected]


def test_preference_pairs_without_a_chat_template(project, init):
    record = {"system": "Be brief.", "prompt": "Why?", "chosen": "So.", "rejected": "No."}
    [row] = records_of(project, init, "a.jsonl", [record], "--tokenizer", draft.TEXT_TOKENIZER)
    assert row == {"prompt": "Be brief.\n\nWhy?\n", "chosen": "So.", "rejected": "No."}


def test_a_response_ends_its_conversation(project, init):
    record = {"messages": [TURNS[0], turn("assistant", "Earlier."), turn("user", "Again.")], "response": "Blue."}
    [(prompt, answer)] = trained_on(project, init, "a.jsonl", [record])
    assert answer == "Blue." and prompt.count("Name a colour.") == 1


def test_data_for_another_trainer_is_named_and_left_out(project, init):
    project.write("d/web.jsonl", texts(9))
    project.write("d/pairs.jsonl", [{"prompt": "Why?", "chosen": "So.", "rejected": "No."}])
    found = init("d")
    [skipped] = found["skipped"]
    assert skipped["paths"][0].endswith("pairs.jsonl") and skipped["reason"].startswith("Preference pairs, for another")
    assert list(run()) == ["web"]


def test_evaluation_files_are_kept_out_of_training(project, init):
    questions, clean = texts(3, "question", 60), texts(6, "web")
    project.write("d/web.jsonl", [*clean, f"As they ask: {questions[1]}"])
    project.write("d/exam_test.jsonl", [{"question": question, "answer": "7"} for question in questions])
    assert [entry["name"] for entry in init("d")["decontaminate"]] == ["exam"]
    assert texts_of(run()["web"]) == clean

    project.write("d/web.jsonl", questions)
    assert "only as a comment" in init("d", "--output", "b.yaml")["warnings"][0]
    assert "# decontaminate:\n#   - name: exam\n" in (project.root / "b.yaml").read_text()
    assert run("b.yaml")["web"].documents == 3


def test_the_stand_in_tokenizer_gets_a_template_for_tools(project, init):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "tide", "arguments": {"port": "Brest"}}}]}
    record = {"messages": [TURNS[0], call], "tools": [{"name": "tide", "description": "When it turns"}]}
    [(prompt, answer)] = trained_on(project, init, "a.jsonl", [record])
    assert "When it turns" in prompt
    assert answer == '<tool_call>{"name": "tide", "arguments": {"port": "Brest"}}</tool_call>'
    assert "remove `chat_template`" in run_steps("blend.yaml", tokenizer=draft.TEXT_TOKENIZER).sources[0].error


def test_texts_are_whole_documents_whatever_their_titles_and_a_readme_is_none(project, init):
    book = "\n\n".join(texts(400, "paragraph"))
    books = {"a book": book} | {
        title: title for title in ("driving test tips", "history of the train", "web-dev-notes")
    }
    for title, text in books.items():
        project.write(f"d/{title}.txt", text.encode())
    for name in ("README.md", "README_zh.md"):
        project.write(f"d/{name}", b"About the data.")
    init("d")
    [source] = run().values()
    assert len(book) > 70_000 and (texts_of(source), source.valid) == (list(books.values()), [])


def test_books_beside_their_catalog_are_a_source(project):
    for number in range(30):
        project.write(f"d/books/{number}.txt", b"Once upon a time.")
    for name in ("books/catalog", "web/a"):
        project.write(f"d/{name}.jsonl", PROSE)
    assert "d/books/*.txt" in [keys["path"] for keys in found_in(project, "d")[0].values()]


def test_validation_fits_each_source(project, init):
    project.write("d/large.jsonl", large := texts(400, "large"))
    project.write("d/small.jsonl", texts(10, "small"))
    project.write("d/copies.jsonl", large[:1] * 400)
    init("d")
    sources = run()
    held_out = texts_of(sources["large"], "valid")
    assert len(held_out) == 20 and sorted(held_out + texts_of(sources["large"])) == sorted(large)
    assert not sources["small"].valid and not sources["copies"].valid


def test_folders_that_are_splits_are_one_source(project):
    for split in ("train", "val"):
        project.write(f"d/{split}/0.jsonl", PROSE)
    [source] = found_in(project, "d/train", "d/val")[0].values()
    assert (source["path"], source["validation"]) == ("d/train/0.jsonl", {"path": "d/val/0.jsonl"})


def test_what_cannot_be_a_source_is_named_with_its_reason(project, init):
    broken = {
        "shard-1.jsonl": (b"", "empty"),
        "shard-2.jsonl": (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS pointer"),
        "numbers.jsonl": (jsonl([{"x": 1, "id": "a1"}]), "no field holds texts"),
        "headless.csv": (b"A first row that is a sentence already,1\nThe second is one too,2\n", "Add a header"),
        "model.bin": (b"\0" * 2000, "llm.c header"),
        "photo.heic": (b"\0\1\2\3", "not a type of file"),
    }
    for name, (content, _) in broken.items():
        project.write(f"d/{name}", content)
    assert init("d", status=1)["file"] is None and not (project.root / "blend.yaml").exists()
    project.write("d/shard-0.jsonl", PROSE)
    project.write("d/shard-3.jsonl", jsonl(texts(50)) + b"{oops}\n")
    project.write("d/chat.jsonl", [{"messages": TURNS}])
    found = init("d", "--tokenizer", draft.TEXT_TOKENIZER)
    reasons = {path.rpartition("/")[2]: one["reason"] for one in found["skipped"] for path in one["paths"]}
    assert "has no chat template" in reasons.pop("chat.jsonl")
    assert {name: broken[name][1] in reason for name, reason in reasons.items()} == dict.fromkeys(broken, True)
    assert "shard-3.jsonl, line 51" in found["warnings"][0]
    assert (run()["d"].documents, run()["d"].dropped) == (52, {"bad": 1})
    assert "There is no file at" in init("d/missing", "--output", "b.yaml", status=2)


def test_json_names_the_fields_that_are_not_read(project, init):
    project.write("a.jsonl", [{"text": "Some words.", "url": "x", "meta": {"year": 1}}])
    [source] = init("a.jsonl")["sources"]
    assert (source["name"], source["files"], source["other_fields"]) == ("a", 1, ["url", "meta.year"])


def test_odd_names_stay_text(project, init, capsys):
    names = ["no", "1e3x", "a: b #c", "[x]{a,b}*", "~'q\"", "line\nbreak\u2028- path: x", "中文"]
    for name in names:
        project.write(f"{name}.jsonl", [{f"{name} ": f"The {name!a} text.", f"other\n{name}": 1}])
    project.write("skipped\nsources: []\n.xyz", b"\0")
    assert main(["init", "."]) == 0
    printed = capsys.readouterr().out
    assert "The 'no' text.<|endoftext|>" in printed and "Next: tokenblend run blend.yaml" in printed
    assert sorted(text for source in run().values() for text in texts_of(source)) == sorted(
        f"The {name!a} text." for name in names
    )


def test_token_shards(project, init):
    ids = np.array([id for document in expected_ids(PROSE) for id in (EOS, *document[:-1])], "<u2")
    for name, shard in (("fw_train_000001", ids), ("fw_val_000000", np.array([EOS, 7], "<u2"))):
        project.write(f"d/{name}.bin", llmc_header.header(llmc_header.VARIANTS["gpt2"], len(shard)) + shard.tobytes())
    [prefix] = project.source(project.write("a.jsonl", texts(3))).train
    for suffix in (".bin", ".idx"):
        shutil.copy(prefix + suffix, project.root / f"d/old{suffix}")
    [skipped] = init("d", "--output", "first.yaml")["skipped"]
    assert skipped["paths"] == [str(project.root / "d/old")] and "--tokenizer" in skipped["reason"]
    init("d", "--output", "sub/second.yaml", "--tokenizer", draft.TEXT_TOKENIZER)
    sources = run("sub/second.yaml")
    assert texts_of(sources["old"]) == texts(3) and texts_of(sources["fw"]) == PROSE
    assert ids_of(sources["fw"], "valid") == [[7, EOS]]


def test_a_hub_dataset(project, init, hub):
    configs = {"en": {"train": "en/a*", "validation": "en/b*", "test": "en/c*"}, "fr": {"train": "fr/*"}}
    files = {f"en/{name}.parquet": parquet([{"body": text} for text in texts(4, name)]) for name in "abc"}
    hub.commit("org/corpus", {"README.md": readme(configs), "fr/a.jsonl": jsonl(PROSE), **files})
    found = init("org/corpus")
    assert found["skipped"][0]["paths"] == ["org/corpus:en (split test)"]
    assert [(entry["config"], entry["split"]) for entry in found["decontaminate"]] == [("en", "test")]
    english, french = run().values()
    assert (texts_of(english), texts_of(english, "valid"), texts_of(french)) == (texts(4, "a"), texts(4, "b"), PROSE)
    assert [one["name"] for one in init("org/corpus:fr", "--output", "fr.yaml")["sources"]] == ["corpus-fr"]
    assert "There is no folder at" in init("org/missing", "--output", "none.yaml", status=2)


def test_a_saved_dataset_and_a_bucket(project, init, s3):
    import datasets

    splits = {name: datasets.Dataset.from_dict({"story": texts(3, name)}) for name in ("train", "validation")}
    datasets.DatasetDict(splits).save_to_disk(project.root / "d/saved")
    for number, text in enumerate(PROSE):
        s3.put(f"s3://bucket/web/{number}.jsonl", jsonl([text]))
    init("d", "s3://bucket")
    saved, web = run().values()
    assert (texts_of(saved), texts_of(saved, "valid"), texts_of(web)) == (
        texts(3, "train"),
        texts(3, "validation"),
        PROSE,
    )


@pytest.mark.parametrize("keys", [{}, {"response_field": "answer"}])
def test_a_folder_of_records_is_read_back_as_it_is(project, init, keys):
    rows = [{"problem": text, "answer": str(number)} for number, text in enumerate(texts(200))]
    teacher = project.another("teacher")
    entry = {"path": project.write("a.jsonl", rows), "name": "records", "prompt_field": "problem", **keys}
    teacher.run(entry, outputs={"records": {"fields": ["answer"]}})
    [found] = init(str(teacher.out / "current/records"))["sources"]
    assert list(found["keys"]) == ["path"]
    assert ("# target_documents: 100" in (project.root / "blend.yaml").read_text()) == (not keys)
    assert run_steps("blend.yaml", **({"outputs": "records"} if keys else {})).status == "complete"
    written = "current/records/train-00000.jsonl"
    assert (project.root / "out/blend" / written).read_text() == (teacher.out / written).read_text()
