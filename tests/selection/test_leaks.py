"""`decontaminate` in whole runs: which documents hold an item, and which only share boilerplate with one."""

import gzip
import json
import random

import pytest

from support import SMOL, InThisProcess, digest, jsonl, texts_of

FERRY = (
    "A ferry crosses a lake of nine kilometres against a steady wind and returns with the wind behind it in half the "
    "time. What is the speed of the wind?"
)
INSTRUCTION = "Read the following question with care and answer it with the letter of the single best choice below:"
LICENCE = (
    "Copyright the authors of this program. You may use, change and pass on this file, provided that this notice stays "
    "with it and that you hold nobody liable for whatever may follow from its use, in any country and at any time."
)
PAIR = {"prompt_field": "question", "response_field": "answer"}
TEMPLATE = {"content_template": "{{ question }}\n{{ answer }}"}


def prose(seed, count):
    rng = random.Random(str(seed))
    return " ".join("".join(rng.choices("abcdefghijklmnopqrstuvwxyz", k=rng.randint(4, 9))) for _ in range(count))


def dropped(project, documents, items, **keys):
    """The documents that a run leaves out, read from the tokens that it writes."""
    benchmark = {"path": project.write("evals.jsonl", items), **keys}
    source = project.source(project.write("data.jsonl", ["Clean.", *documents]), decontaminate=[benchmark])
    kept = set(texts_of(source))
    missing = [document for document in documents if document not in kept]
    assert source.dropped.get("contaminated", 0) == len(missing)
    return missing


@pytest.mark.parametrize(
    "keys", [PAIR, TEMPLATE, {"content_field": "messages"}, {"content_field": "as_json"}, {}], ids=str
)
def test_a_question_on_five_rows_is_found(project, keys):
    items = [
        {
            "question": FERRY,
            "answer": answer,
            "text": f"{FERRY} {answer}",
            "messages": [{"role": "user", "content": FERRY}, {"role": "assistant", "content": answer}],
        }
        for answer in (f"{number} knots" for number in ("two", "three", "four", "five", "six"))
    ]
    items = [item | {"as_json": json.dumps(item["messages"], indent=1)} for item in items]
    leak = f"From a forum: {FERRY} Any ideas?"
    assert dropped(project, [leak, prose(1, 40)], items, **keys) == [leak]


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"prompt_field": "text", "response_field": "answer"},
        {"prompt_field": "instruction", "response_field": "answer"},
        {"content_template": "{{ instruction }} {{ input }} {{ answer }}"},
        {"content_field": "messages"},
    ],
    ids=str,
)
def test_an_instruction_of_many_questions_is_no_hit_and_each_question_is(project, keys):
    questions = [prose(number, 10) for number in range(6)]
    items = [
        {
            "instruction": INSTRUCTION,
            "input": question,
            "answer": answer,
            "text": f"{INSTRUCTION} {question}",
            "messages": [{"role": "user", "content": INSTRUCTION}, {"role": "user", "content": question}],
        }
        for question in questions
        for answer in "ABCDE"
    ]
    leak = f"So: {questions[2]}?"
    assert dropped(project, [f"{INSTRUCTION} {prose('other', 20)}", leak], items, **keys) == [leak]


@pytest.mark.parametrize("keys", [{"content_field": "question"}, PAIR, TEMPLATE], ids=str)
def test_a_short_question_is_found_whatever_its_answer_and_a_short_answer_is_no_hit(project, keys):
    items = [
        {"question": "Which river flows through the old town of Varnhold?", "answer": "The Little Essel"},
        {"question": "Which country bought Alaska from Russia?", "answer": "the United States of America"},
        {"question": "Who keeps the key of the northern lighthouse?", "answer": ""},
        {"question": "How many ravens live in the tower of Varnhold?", "answer": None},
    ]
    leaks = [f"Question: {item['question']}\nAnswer: {item['answer']}" for item in items]
    assert dropped(project, [*leaks, "She moved to the United States of America."], items, **keys) == leaks


@pytest.mark.parametrize("seed", range(4))
def test_naming_more_of_an_item_never_finds_less(project, seed):
    rng, items, documents = random.Random(seed), [], []
    for number in range(60):
        passage, question = prose((seed, number // 6), 30), prose((seed, number, "q"), rng.randint(4, 25))
        for row in range(rng.choice([1, 1, 2, 5, 9])):
            answer = prose((seed, number, row), rng.randint(0, 25))
            items.append({"passage": passage, "question": question, "answer": answer})
        words = f"{passage} {question} {answer}".split()
        start = rng.randrange(len(words))
        for quote in (question, f"{question} Answer: {answer}", " ".join(words[start : start + rng.randint(8, 30)])):
            documents.append(f"{prose(len(documents), 5)} {quote} {prose(-len(documents), 5)}")

    def found(**keys):
        return set(dropped(project, documents, items, **keys))

    by_question, by_passage = found(content_field="question"), found(content_field="passage")
    assert by_question >= {*documents[0::3], *documents[1::3]} and by_passage
    by_prompt = found(content_template="{{ passage }} {{ question }}")
    assert by_question <= found(**PAIR) and by_question <= found(**TEMPLATE) and by_question | by_passage <= by_prompt
    assert by_prompt <= found(prompt_template="{{ passage }} {{ question }}", response_field="answer")
    assert by_prompt <= found(content_template="{{ passage }} {{ question }} {{ answer }}")


def test_json_escapes_hide_nothing(project):
    lines = "A mason lays bricks along a garden wall\nand stops each hour to mix fresh mortar\twhile his helper waits"
    chinese, latex = "小明家里有三只猫和两条狗，请问一共有几条腿？", r"Simplify \frac{\theta}{2} \times \beta \neq nine"
    items = [lines, chinese, latex, "Où est passé le célèbre 𝐀𝐁𝐂 de Noël ?"]
    spellings = [json.dumps, lambda text: json.dumps(json.dumps({"page": text})), str]
    leaks = [f"result: {spell(item)}" for item in items for spell in spellings] + [latex.replace("\\", "")]
    clean = [json.dumps(prose(1, 30).replace(" ", "\n")), "\\" * 200_000 + r"u12 \ud800 \\u"]
    assert dropped(project, leaks + clean, items) == leaks
    assert dropped(project, [lines, chinese], [json.dumps(lines), json.dumps(chinese)]) == [lines, chinese]


def test_an_item_is_found_in_the_arguments_and_results_of_tools(project):
    item = FERRY.replace(" and ", "\nand ").replace(" in ", "\nin ").replace(" of ", "\nof ")

    def conversation(arguments, result):
        call = {"type": "function", "function": {"name": "lookup", "arguments": arguments}}
        turns = [("user", "Look it up."), ("assistant", ""), ("tool", result), ("assistant", "Done.")]
        messages = [{"role": role, "content": content} for role, content in turns]
        messages[1]["tool_calls"] = [call]
        return {"messages": messages}

    template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content or '' }}{% for c in m.tool_calls or [] %}"
        "<call>{{ c.function.name }} {{ c.function.arguments | tojson }}</call>{% endfor %}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    held, other = {"query": item}, {"query": "CLEAN"}
    rows = [(json.dumps(held), "none"), (held, "none"), ({"query": "x"}, json.dumps(held)), (other, "none")]
    data = project.write("chat.jsonl", [conversation(*row) for row in rows])
    source = project.source(
        {"path": data, "content_field": "messages", "chat_template": template},
        tokenizer=SMOL,
        outputs=["megatron", "hf"],
        decontaminate=[{"path": project.write("evals.jsonl", [item])}],
    )
    [kept] = texts_of(source, name=SMOL)
    assert source.dropped == {"contaminated": 3} and "CLEAN" in kept


def licensed_files(count, words=30):
    return [f"{LICENCE if number % 3 == 0 else ''}\n{prose(number, words)}" for number in range(count)]


@pytest.mark.parametrize("words", [12, 200])
def test_a_licence_that_is_common_in_the_corpus_is_no_hit(project, caplog, words):
    item = f"{LICENCE}\n{FERRY}"
    leaks = [f"x {item} y", f"x {FERRY} y", f"{LICENCE}\n{' '.join(FERRY.split()[:15])}"]
    assert dropped(project, licensed_files(150, words) + leaks, [item]) == leaks
    assert "data: a phrase of 1 benchmark item is common in this source" in caplog.text


@pytest.mark.parametrize(
    "copy",
    [
        lambda n: f"{prose(n, 100)} {FERRY} {prose(-n, 100)}",
        lambda n: f"{prose(n, 8)} {FERRY.replace('nine', str(n))}",
        lambda n: f"Post {n}: {FERRY[:110]}",
        lambda n: f"{prose(0, 100)} {FERRY[:110]}",
    ],
    ids=["whole", "edited", "cut", "one page"],
)
def test_an_item_that_the_corpus_copies_many_times_is_found(project, copy):
    leaks = [*map(copy, range(100)), f"{prose('a', 50)} {FERRY[:110]}"]
    items = [{"question": FERRY, "answer": "Three knots, which is a third of the ferry's own speed in still water"}]
    assert dropped(project, leaks + licensed_files(100), items, **PAIR) == leaks


def test_a_licence_that_a_third_of_a_small_source_has_is_no_hit(project):
    leak = f"x {FERRY} y"
    assert dropped(project, [*licensed_files(45), leak], [f"{LICENCE}\n{FERRY}"]) == [leak]


def test_what_is_boilerplate_depends_on_the_source_alone(project):
    """Not on the cap, the workers, the store or the other sources, nor on how the files are laid out."""
    files, leak = licensed_files(300), f"So: {FERRY}"
    for number, text in enumerate([*files, leak]):
        project.write(f"files/{number}.txt", text.encode())
    sources = [
        {"path": str(project.root / "files"), "name": "files"},
        project.write("packed.jsonl.gz", gzip.compress(jsonl([f"{text}!" for text in [*files, leak]]))),
        project.write("prose.jsonl", [*(prose(("p", number), 30) for number in range(300)), f"Quoted: {LICENCE}"]),
    ]
    keys = {"decontaminate": [{"path": project.write("evals.jsonl", [f"{LICENCE}\n{FERRY}"])}]}
    capped = project.run(*sources, target_tokens=3000, backend=lambda: InThisProcess(1), **keys)
    assert all(any(LICENCE in text for text in texts_of(source)) for source in capped.sources[:2])
    assert [source.dropped for source in project.run(*sources, **keys).sources] == [{"contaminated": 1}] * 3
    other = project.another("other")
    other.run(*sources, **keys)
    assert digest(other.run(*sources, target_tokens=3000, backend=lambda: InThisProcess(5), **keys)) == digest(capped)


def test_hits_are_found_anew_when_a_new_file_makes_a_phrase_common(project):
    keys = {"decontaminate": [{"path": project.write("evals.jsonl", [f"{LICENCE}\n{FERRY}"])}]}
    project.write("code/a.jsonl", licensed_files(9))
    assert project.source("code", **keys).dropped == {"contaminated": 3}
    project.write("code/b.jsonl", licensed_files(150)[9:])
    assert project.source("code", **keys).dropped == {}


def test_a_benchmarks_test_split_is_looked_for(project):
    for split in ("train", "test"):
        project.write(f"evals/{split}.jsonl", [prose(split, 20)])
    data = project.write("a.jsonl", [prose(split, 20) for split in ("train", "test", "clean")])
    assert project.source(data, decontaminate=[{"path": "evals"}]).dropped == {"contaminated": 2}


def test_a_benchmark_that_is_mostly_too_short_to_look_for_stops_the_run(project):
    project.write("evals.jsonl", [{"question": prose(number, 9), "answer": "ABC"[number]} for number in range(3)])
    data = project.write("a.jsonl", [prose(0, 9)])
    error = project.error(data, decontaminate=[{"path": "evals.jsonl", "content_field": "answer"}])
    assert "evals: 3 of its 3 items cannot be looked for" in error and "content_template" in error
    assert not (project.out / "manifest.json").exists()
