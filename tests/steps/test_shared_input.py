"""Sources that read the same files take different documents for as long as there are any."""

import shutil
from collections import Counter

import pytest

from support import digest, expected_ids, run_steps, texts, texts_of

ROWS = texts(300)
TOKENS = sum(map(len, expected_ids(ROWS)))


def twice(path, **keys):
    return [{"name": name, "path": path, **keys} for name in ("replay", "extra")]


def times_taken(*results):
    return Counter(text for result in results for source in result.sources for text in texts_of(source))


@pytest.mark.parametrize(
    ("source_keys", "keys"), [({}, {"target_tokens": TOKENS // 3}), ({"max_samples": 100}, {})], ids=["cap", "samples"]
)
def test_no_document_comes_twice_while_its_input_has_unused_ones(project, small_chunks, source_keys, keys):
    path = project.write("a.jsonl", ROWS)
    result = project.run(*twice(path, **source_keys), **keys)
    assert set(times_taken(result).values()) == {1}
    assert all(source.tokens >= source.cap if source.cap else source.documents == 100 for source in result.sources)
    assert all(source.records == source.documents + source.not_sampled for source in result.sources)
    assert not any("Duplicates" in warning for warning in result.warnings)


def test_the_first_source_keeps_what_it_takes_alone(project):
    path = project.write("a.jsonl", ROWS)
    alone = project.another("alone").source(path, target_tokens=1000)
    assert texts_of(project.run(*twice(path), target_tokens=2000).sources[0]) == texts_of(alone)


def test_documents_repeat_only_once_all_are_taken_and_then_evenly(project, small_chunks):
    path = project.write("a.jsonl", ROWS)
    result = project.run(*twice(path), {"name": "third", "path": path}, target_tokens=TOKENS * 18 // 10)
    taken = times_taken(result)
    assert (taken.keys(), set(taken.values())) == (set(ROWS), {1, 2})
    assert [round(source.epochs, 1) for source in result.sources] == [1.0] * 3


def test_a_wide_source_leaves_a_narrow_one_its_documents(project):
    path = project.write("a.jsonl", [{"text": text, "good": number < 100} for number, text in enumerate(ROWS)])
    sources = {"name": "all", "path": path}, {"name": "good", "path": path, "where": "good"}
    assert set(times_taken(project.run(*sources, target_tokens=TOKENS * 6 // 10)).values()) == {1}


def test_globs_that_overlap_share_their_common_files(project):
    for number in range(3):
        project.write(f"data/{'abc'[number]}.jsonl", ROWS[number::3])
    sources = {"name": "first", "path": "data/[ab].jsonl"}, {"name": "last", "path": "data/[bc].jsonl"}
    assert set(times_taken(project.run(*sources, target_tokens=TOKENS // 2)).values()) == {1}


def test_stages_share_an_input_too(project):
    stages = [{"name": name, "target_tokens": TOKENS * 4 // 10} for name in ("main", "anneal")]
    result = project.run(*twice(project.write("a.jsonl", ROWS)), stages=stages)
    assert set(times_taken(*result.stages).values()) == {1}


def test_the_choice_is_cached_and_comes_out_the_same_after_damage(project):
    first = project.run(*twice(project.write("a.jsonl", ROWS)), target_tokens=TOKENS * 3 // 2)
    before, again = digest(first), run_steps(project.root / "blend.yaml")
    assert (again.changed, [source.status for source in again.sources]) == (False, ["cached"] * 2)
    for folder in ("merged", "chunks"):
        shutil.rmtree(project.store / folder)
    assert digest(run_steps(project.root / "blend.yaml")) == before
