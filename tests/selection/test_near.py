"""`dedup: near`, against exact Jaccard similarity."""

import gzip
import html
import json
import random
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest

import tokenblend
from support import EOS, SMOL, InThisProcess, digest, expected_ids, jsonl, texts_of
from tokenblend.limits import LIMITS
from tokenblend.tools.copy import copy
from tokenblend.tools.preview import preview

NEAR = {"dedup": "near"}
LICENCE = """\
# Permission is hereby granted, free of charge, to any person obtaining a copy of this software and associated
# documentation files (the "Software"), to deal in the Software without restriction, including without limitation the
# rights to use, copy, modify, merge, publish, distribute, sublicense, and/or sell copies of the Software, and to permit
# persons to whom the Software is furnished to do so, subject to the following conditions:
#
# The above copyright notice and this permission notice shall be included in all copies or substantial portions of the
# Software.
#
# THE SOFTWARE IS PROVIDED "AS IS", WITHOUT WARRANTY OF ANY KIND, EXPRESS OR IMPLIED, INCLUDING BUT NOT LIMITED TO THE
# WARRANTIES OF MERCHANTABILITY, FITNESS FOR A PARTICULAR PURPOSE AND NONINFRINGEMENT. IN NO EVENT SHALL THE AUTHORS OR
# COPYRIGHT HOLDERS BE LIABLE FOR ANY CLAIM, DAMAGES OR OTHER LIABILITY, WHETHER IN AN ACTION OF CONTRACT, TORT OR
# OTHERWISE, ARISING FROM, OUT OF OR IN CONNECTION WITH THE SOFTWARE OR THE USE OR OTHER DEALINGS IN THE SOFTWARE.
"""


def prose(seed, count=150):
    rng = random.Random(str(seed))
    return " ".join("".join(rng.choices("abcdefghijklmnopqrstuvwxyz", k=rng.randint(2, 5))) for _ in range(count))


def page(body, footer):
    """It starts with the name of its body."""
    return f"{body} {prose(body)}\nServed to you by mirror {footer}."


def bodies(source, split="train"):
    return [text.split()[0] for text in texts_of(source, split)]


def jaccard(a, b):
    a, b = ({tuple(words[n : n + 5]) for n in range(len(words) - 4)} for words in (a.split(), b.split()))
    return len(a & b) / len(a | b)


def test_pairs_above_90_percent_are_found_and_none_below_60_is_dropped(project):
    rng, pairs = random.Random(0), []
    for number in range(400):
        words = prose(number, rng.randint(120, 300)).split()
        edited = list(words)
        for place in rng.sample(range(len(words)), rng.choice([1, len(words) // 16])):
            edited[place] = "EDITED"
        pairs.append((" ".join(words), " ".join(edited)))
    kept = set(texts_of(project.source(project.write("a.jsonl", [text for pair in pairs for text in pair]), **NEAR)))
    high = [len(kept.intersection(pair)) for pair in pairs if jaccard(*pair) > 0.9]
    low = [len(kept.intersection(pair)) for pair in pairs if jaccard(*pair) < 0.6]
    assert min(len(high), len(low)) > 150
    assert (set(high), set(low)) == ({1}, {2})


def test_pages_that_differ_in_their_footer_become_one_and_the_report_shows_them(project):
    rows = [page("<b>same</b>", number) for number in range(10)]
    source = project.source(project.write("a.jsonl", [*rows, rows[0], prose("other")]), **NEAR)
    assert (source.documents, source.dropped) == (2, {"duplicate": 1, "near_duplicate": 9})
    [kept] = [number for number, row in enumerate(rows) if row in texts_of(source)]
    section = (project.out / "report.html").read_text().partition("Near-duplicates")[2].partition("</section>")[0]
    assert section.count(f"a: a.jsonl, row {kept + 1}<") == 9 and "<b>" not in section
    assert all(f"mirror {number}." in html.unescape(section) for number in range(10))


def test_chinese_and_code(project):
    rng = random.Random(0)
    chinese = ["".join(chr(rng.randrange(0x4E00, 0x5000)) for _ in range(300)) for _ in range(2)]
    code = Path(json.decoder.__file__).read_text()[2000:6000]
    near = [chinese[0][:100] + "改" + chinese[0][100:], code.replace("    ", "\t").replace("end", "stop", 1)]
    distinct = [*chinese, code, "What is 12 + 7?", "What is 12 - 7?", "?!", "!?"]
    source = project.source(project.write("a.jsonl", distinct + near), **NEAR)
    assert source.dropped == {"near_duplicate": 2} and set(distinct[3:]) < set(texts_of(source))


@pytest.mark.parametrize(
    ("shared", "count", "words"), [(LICENCE, 3, 10), (prose("menu", 300), 30, 25)], ids=["licence", "menu"]
)
def test_boilerplate_makes_no_two_texts_near(project, shared, count, words):
    rows = [f"{shared}\n{prose(number, words)}" for number in range(count)]
    long = f"{shared}\n{prose('long')}"
    assert jaccard(*rows[:2]) > 0.8
    source = project.source(project.write("a.jsonl", [*rows, long, f"{long} and more"]), **NEAR)
    assert source.dropped == {"near_duplicate": 1} and set(rows) < set(texts_of(source))


def test_a_shared_system_prompt_or_instruction_makes_no_two_near(project):
    def chat(question, answer):
        turns = {"system": prose("system", 400), "user": question, "assistant": answer}
        return {"messages": [{"role": role, "content": content} for role, content in turns.items()]}

    chats = [
        chat("2 + 2?", "4"),
        chat("2 + 3?", "5"),
        chat("2 + 2?", "Four."),
        chat("Hi", page("x", 1)),
        chat("Hi", page("x", 2)),
    ]
    tasks = [{"q": f"{prose('task')} Word: w{number}", "a": "yes"} for number in range(20)]
    result = project.run(
        {"path": project.write("chat.jsonl", chats), "content_field": "messages"},
        {"path": project.write("tasks.jsonl", tasks), "prompt_field": "q", "response_field": "a"},
        tokenizer=SMOL,
        **NEAR,
    )
    assert [source.dropped for source in result.sources] == [{"near_duplicate": 1}, {}]


def test_preference_pairs_are_near_only_if_all_their_sides_are(project):
    good, bad, prompt = prose("good", 30), prose("bad", 30), prose("prompt", 500)
    sides = [(good, bad), (bad, good), (good, prose("worse", 30)), (f"{good} indeed", bad)]
    rows = [{"prompt": prompt, "chosen": f" {chosen}", "rejected": f" {rejected}"} for chosen, rejected in sides]
    keys = {f"{part}_field": part for part in rows[0]}
    source = project.source({"path": project.write("a.jsonl", rows), **keys}, outputs=["records"], **NEAR)
    assert (source.documents, source.dropped) == (3, {"near_duplicate": 1})


def test_a_large_cluster_becomes_one(project, small_chunks):
    words = prose("cluster", 200).split()
    rows = [" ".join([*words[: number % 200], f"edit{number}", *words[number % 200 :]]) for number in range(600)]
    assert project.source(project.write("a.jsonl", rows), **NEAR).dropped == {"near_duplicate": 599}


@pytest.fixture
def mirrors(project):
    """Two sources that have the same 60 bodies, twice each, and 60 of their own."""

    def rows(name):
        shared = [page(f"both{number}", f"{name}{twin}") for number in range(60) for twin in range(2)]
        return shared + [page(f"{name}{number}", name) for number in range(60)]

    return project.write("a.jsonl", rows("a")), project.write("b.jsonl.gz", gzip.compress(jsonl(rows("b"))))


def test_across_sources_and_validation_with_the_budget_met(project, mirrors, small_chunks):
    result = project.run(*mirrors, target_tokens=30_000, validation={"documents": 10}, **NEAR)
    trained = [body for source in result.sources for body in bodies(source)]
    held = {body for source in result.sources for body in bodies(source, "valid")}
    assert len(trained) == len(set(trained)) and not held.intersection(trained)
    assert all(source.tokens >= 15_000 and source.dropped["near_duplicate"] for source in result.sources)


def test_neither_the_workers_nor_the_cache_move_the_result(project, mirrors, small_chunks, monkeypatch):
    first = project.run(*mirrors, target_tokens=30_000, **NEAR)
    other = project.another("other")
    smaller = other.run(*mirrors, target_tokens=10_000, **NEAR)
    assert set(texts_of(smaller.sources[0])) < set(texts_of(first.sources[0]))
    shutil.rmtree(other.store / "memos/filters")
    monkeypatch.setattr(LIMITS, "deduplicated_at_once_documents", 3)
    again = other.run(*mirrors, target_tokens=30_000, backend=lambda: InThisProcess(7), **NEAR)
    assert digest(again) == digest(first)
    assert [source.dropped for source in again.sources] == [source.dropped for source in first.sources]


def test_a_later_stage_takes_no_near_copy_and_repeats_when_it_runs_out(project, mirrors):
    stages = [{"name": "main", "target_tokens": 20_000}, {"name": "anneal", "target_tokens": 30_000}]
    main, anneal = (stage.sources[0] for stage in project.run(mirrors[0], stages=stages, **NEAR).stages)
    assert len({*texts_of(main), *texts_of(anneal)}) == len({*bodies(main), *bodies(anneal)}) == 120
    assert anneal.tokens >= 30_000 and set(texts_of(main)) & set(texts_of(anneal))


def test_after_needs_only_a_copy_of_the_earlier_version(project, mirrors):
    earlier = project.another("earlier")
    used = bodies(earlier.source(mirrors[0], **NEAR))
    copy(str(earlier.out), str(project.root / "copy"))
    earlier.run(mirrors[0], output_dir="plain")
    [warning] = [text for text in project.run(mirrors[1], after="earlier/plain", **NEAR).warnings if "after" in text]
    assert "only its exact copies" in warning
    shutil.rmtree(earlier.root)
    later = project.source(mirrors[1], after="copy", validation={"documents": 5}, **NEAR)
    assert later.documents == 55 and not {*bodies(later), *bodies(later, "valid")} & set(used)


def test_plan_says_why_it_reads_again_and_inspect_works(project, mirrors):
    project.run(mirrors[0])
    blend = project.blend(mirrors[0], **NEAR)
    assert "`dedup` has to look at the text" in tokenblend.plan(blend).sources[0].reason
    assert preview(blend, 1, (), {})[0].documents == 180


def test_token_shards_are_compared_with_text(project):
    rows = [page("x", 1), page("y", 1), page("y", 2), page("z", 1)]
    tokens = [token for ids in expected_ids(rows) for token in (EOS, *ids[:-1])]
    header = struct.pack("<3i", 20240520, 1, len(tokens)).ljust(1024, b"\0")
    shard = {"path": project.write("a.bin", header + np.array(tokens, "<u2").tobytes()), "format": "llmc"}
    result = project.run(project.write("a.jsonl", [page("x", 0)]), shard, **NEAR)
    assert [bodies(source) for source in result.sources] == [["x"], ["y", "z"]]
