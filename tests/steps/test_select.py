"""What needs several sources: validation that no source trains on, and duplicates."""

import gzip
import json
import random
import shutil

import numpy as np
import pytest

import tokenblend
from support import InThisProcess, digest, jsonl, texts, texts_of
from tokenblend.fs.folder import Folder
from tokenblend.hashing import HashSet
from tokenblend.limits import LIMITS
from tokenblend.selection.origins import locate
from tokenblend.store.layout import Store
from tokenblend.store.manifest import open_blend
from tokenblend.tools.gc import Policy, collect
from tokenblend.tools.verify import verify

pytestmark = pytest.mark.usefixtures("small_chunks")
both_orders = pytest.mark.parametrize("sampling", ["spread", "quick"])


@both_orders
@pytest.mark.parametrize("rule", [{"documents": 40}, {"fraction": 0.1}])
def test_no_source_trains_on_any_sources_validation_and_each_meets_its_cap(project, sampling, rule):
    a = project.write("a.jsonl", texts(400))
    b = {"path": project.write("b.jsonl", texts(400)[::-1]), "validation": None, "max_document_tokens": 12}
    result = project.run(a, b, validation=rule, target_tokens=6000, sampling=sampling)
    first, second = result.sources
    held_out = {text.split()[1] for text in texts_of(first, "valid")}
    assert held_out and not held_out & {text.split()[1] for text in texts_of(first) + texts_of(second)}
    assert second.tokens >= second.cap and second.dropped["in_validation"] > 0
    assert (verdict := verify(str(project.out))).problems + verdict.warnings == []


def test_texts_that_are_the_same_once_cut_are_not_on_both_sides(project):
    rows = [f"{text} {'and so on ' * 9} {ending}" for text in texts(100, words=2) for ending in "abc"]
    source = project.source(project.write("a.jsonl", rows), validation={"fraction": 0.1}, max_document_tokens=12)
    assert source.held_out and not {*texts_of(source, "valid")} & {*texts_of(source)}
    assert source.documents + source.held_out + source.dropped["in_validation"] == len(rows)


@both_orders
@pytest.mark.parametrize("cap", [None, 100, 250])
def test_dedup_within_a_source_keeps_one_of_each_and_meets_the_cap(project, sampling, cap):
    rows = texts(300) * 3
    random.Random(0).shuffle(rows)
    source = project.source(project.write("a.jsonl", rows), dedup="exact", max_samples=cap, sampling=sampling)
    assert len(set(texts_of(source))) == source.documents == (cap or 300)
    assert source.records == source.documents + source.not_sampled + source.dropped.get("duplicate", 0)
    assert cap or source.dropped == {"duplicate": 600}


def test_dedup_across_sources_lets_the_later_one_read_on(project):
    sources = [{"path": project.write(f"{name}.jsonl", texts(1000)), "max_samples": 300} for name in "ab"]
    plain = project.run(*sources)
    assert any(
        "Duplicates: 300 of the 600 selected documents (300 of b are also in a)" in one for one in plain.warnings
    )
    assert "300" in (project.out / "report.html").read_text().partition("<h2>Duplicates")[2]
    result = project.run(*sources, dedup="exact")
    a, b = map(texts_of, result.sources)
    assert (a, len(set(a + b)), result.sources[1].dropped) == (texts_of(plain.sources[0]), 600, {"duplicate": 300})
    assert not any("Duplicates" in warning for warning in result.warnings)
    assert all(source.cached for source in tokenblend.plan(project.root / "blend.yaml").sources)


def test_a_source_that_is_all_duplicates_fails_and_says_why(project):
    sources = [project.write(f"{name}.jsonl", texts(50)) for name in "ab"]
    result = project.attempt(*sources, dedup="exact")
    assert [source.status for source in result.sources] == ["complete", "failed"]
    assert "other sources" in result.sources[1].error and "50 duplicate" in result.sources[1].error


def test_conversations_are_duplicates_only_if_all_of_them_is_equal(project):
    def chat(answer, **beside):
        return {"text": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": answer}], **beside}

    rows = [chat("Yes"), chat("Yes", id=2), chat("No"), chat("Yes", system="Be brief.")]
    source = project.source(
        project.write("a.jsonl", rows), dedup="exact", tokenizer="HuggingFaceTB/SmolLM2-135M-Instruct"
    )
    assert (source.documents, source.dropped) == (3, {"duplicate": 1})


def test_the_duplicates_of_a_large_blend_are_estimated_from_a_bounded_sample(project, monkeypatch):
    monkeypatch.setattr(LIMITS, "sampled_ids", 400)
    monkeypatch.setattr(LIMITS, "origins_file_chunks", 7)
    rows = texts(3000, words=6)
    project.run(project.write("a.jsonl", rows + rows[:1000]), project.write("b.jsonl", rows[1500:]))
    found = {
        (one["source"], one["same_as"], one["estimated"]): one["documents"] for one in project.manifest()["duplicates"]
    }
    assert found == pytest.approx({("a", "a", True): 1000, ("b", "a", True): 1500}, rel=0.2)


def test_a_hash_set_answers_as_a_set_does():
    rng, ours, theirs = np.random.default_rng(0), HashSet(), set()
    pool = np.append(rng.integers(0, 2**64, 5000, np.uint64), np.array([0, 2**61, 2**64 - 1], np.uint64))
    for size in rng.integers(0, 200, 60):
        ours.add(added := rng.choice(pool, size))
        theirs.update(added.tolist())
        assert ours.holds(pool).tolist() == [one in theirs for one in pool.tolist()]


@pytest.fixture
def everything(project):
    """Three overlapping sources, with every way of leaving documents out."""
    rows = [{"text": text, "score": n % 4} for n, text in enumerate(texts(900))]
    project.write("evals.jsonl", [row["text"] for row in rows[::50]])
    sources = [
        {"path": project.write("a.jsonl", rows[:600] * 2), "where": "score > 0"},
        {"path": project.write("b.jsonl.gz", gzip.compress(jsonl(rows[300:]), mtime=0)), "min_document_tokens": 30},
        {"path": project.write("c.jsonl", texts(300, "c"))},
    ]
    keys = {"dedup": "exact", "validation": {"documents": 15}, "target_tokens": 30_000}
    return sources, keys | {"decontaminate": [{"path": str(project.root / "evals.jsonl")}]}


@pytest.mark.slow
def test_the_bytes_do_not_depend_on_workers_the_store_only_or_force(project, everything):
    sources, keys = everything
    first = project.run(*sources, backend=lambda: InThisProcess(1), **keys)
    assert {"filtered", "too_short", "duplicate", "contaminated", "in_validation"} <= {
        reason for source in first.sources for reason in source.dropped
    }
    other = project.another("other")
    other.run(*sources, **keys | {"target_tokens": 5000, "seed": 3})
    for name in "cba":
        last = other.run(*sources, only=[name], backend=lambda: InThisProcess(5), **keys)
    assert digest(last) == digest(first) == digest(project.run(*sources, force=True, **keys))
    assert [source.dropped for source in last.sources] == [source.dropped for source in first.sources]


def test_a_failed_source_leaves_the_others_cached_unless_their_choice_changes(project, everything):
    sources, keys = everything
    mended = (project.root / "c.jsonl").read_bytes()
    project.write("c.jsonl", b"oops\n")
    assert [source.status for source in project.attempt(*sources, **keys).sources] == ["complete", "complete", "failed"]
    project.write("c.jsonl", mended)
    assert [source.status for source in project.run(*sources, **keys).sources] == ["cached", "cached", "complete"]


def test_after_gc_drops_the_chunks_nothing_is_redone_and_documents_can_still_be_traced(project, everything):
    sources, keys = everything
    first = project.run(*sources, **keys)
    collect(Store(Folder(str(project.store))), Policy(delete=True, drop_chunks=True))
    again = project.run(*sources, **keys)
    assert (again.version, {source.status for source in again.sources}) == (first.version, {"cached"})
    record = open_blend(str(project.out))[1].sources[1]
    origins = locate(Folder(str(project.store)), record, "train", range(record.counts.documents))
    assert [texts(900)[300:][origin.row - 1] for origin in origins] == texts_of(first.sources[1])


def test_a_damaged_chunk_of_a_source_that_chose_again_is_repaired(project, everything):
    sources, keys = everything
    expected = digest(project.run(*sources, **keys))
    shutil.rmtree(project.store / "merged")
    for file in project.store.glob("chunks/*/*/*"):
        file.write_bytes((data := file.read_bytes())[:-1] + bytes([data[-1] ^ 1]))
    assert digest(project.run(*sources, **keys)) == expected


@pytest.mark.parametrize("action", ["drop", "report"])
def test_a_benchmark_item_is_found_in_text_and_chat_and_named_with_its_rows(project, action):
    question = "A ferry leaves Brest at noon with forty crates, and unloads a third at each of two islands. How many?"
    project.write(
        "evals/ferry.jsonl",
        [{"question": "What is the tallest tower in the old town of Ghent called?"}, {"question": question}],
    )
    rows = texts(200)
    rows[120] = f"{rows[120]} {question.upper().replace(' ', chr(10), 5).replace(',', '')} {rows[121]}"
    chat = [
        [{"role": "user", "content": text}, {"role": "assistant", "content": "Ten."}] for text in ("Hello?", question)
    ]
    sources = (
        project.write("web.jsonl", rows),
        {"path": project.write("chat.jsonl", [{"m": one} for one in chat]), "content_field": "m"},
    )
    keys = {"tokenizer": "HuggingFaceTB/SmolLM2-135M-Instruct", "max_epochs": 1000}
    project.run(*sources, **keys)
    result = project.run(
        *sources, decontaminate=[{"path": "evals/ferry.jsonl", "content_field": "question", "action": action}], **keys
    )
    assert [(one.documents, one.dropped, one.chunks_tokenized) for one in result.sources] == (
        [(199, {"contaminated": 1}, 0), (1, {"contaminated": 1}, 0)] if action == "drop" else [(200, {}, 0), (2, {}, 0)]
    )
    hits = map(json.loads, (project.out / "contamination.jsonl").read_text().splitlines())
    assert [
        (hit["source"], hit["benchmark"], hit["item"], hit["file"], hit["row"], hit["dropped"]) for hit in hits
    ] == [
        (name, "ferry", "ferry.jsonl, row 2", f"{name}.jsonl", row, action == "drop")
        for name, row in (("web", 121), ("chat", 2))
    ]
    assert "web: 1 document with an item of ferry; see contamination.jsonl." in result.warnings
    report = (project.out / "report.html").read_text()
    assert "web.jsonl, row 121" in report and "ferry.jsonl, row 2" in report and "A ferry leaves Brest" in report


def test_a_benchmark_that_cannot_be_read_whole_fails_the_run_and_unusable_items_are_named(project):
    data, keys = project.write("a.jsonl", texts(9)), {"decontaminate": [{"path": "evals.jsonl"}]}
    assert "`decontaminate`, evals: There is no data file" in project.error(data, **keys)
    project.write("evals.jsonl", jsonl(["What is the tallest tower in Ghent called?"]) + b"{]}\n")
    assert "evals.jsonl, line 2: not valid JSON" in project.error(data, **keys)
    project.write("evals.jsonl", ["What is the tallest tower in Ghent called?", "Yes"])
    assert any("does not look for 1 item of evals" in warning for warning in project.run(data, **keys).warnings)


def test_items_that_are_only_reported_never_hide_one_that_drops(project):
    *reported, dropping = (" ".join(f"word{item}x{number}" for number in range(40)) for item in range(10))
    part = " ".join(dropping.split()[5:25])
    project.write("watched.jsonl", [*reported, *[part] * 9])
    project.write("banned.jsonl", [dropping])
    benchmarks = [{"path": "watched.jsonl", "action": "report"}, {"path": "banned.jsonl"}]
    data = project.write("a.jsonl", ["Clean.", " ".join([*reported, part])])
    assert project.source(data, decontaminate=benchmarks).dropped == {"contaminated": 1}
