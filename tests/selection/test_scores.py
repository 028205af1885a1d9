"""`scores` and `keep_best`, with functions as the scorers. tests/models/test_scoring.py has the models."""

import collections
import gzip
import io
import json
import re
import shutil
import zlib
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tokenblend
from support import ROOT, SMOL, InThisProcess, digest, jsonl, locked_steps, run_steps, sweep_steps, texts, texts_of
from tokenblend import BlendFileError
from tokenblend.fs.folder import Folder
from tokenblend.limits import LIMITS, Limits
from tokenblend.run.context import make_context
from tokenblend.spec.loading import load_spec
from tokenblend.store.layout import Store
from tokenblend.tools.copy import copy
from tokenblend.tools.gc import Policy, collect
from tokenblend.tools.inspect import inspect
from tokenblend.tools.preview import preview
from tokenblend.tools.verify import verify
from tokenblend.tools.warm import warm

pytestmark = pytest.mark.usefixtures("small_chunks")
RULES = """
import json, os, zlib

def quality(record):
    with open(os.environ["CALLS"], "a") as calls:
        calls.write(json.dumps(record) + "\\n")
    if record["text"] == os.environ.get("FAILS_ON"):
        raise ValueError("no good")
    return zlib.crc32(record["text"].encode()) / 2**32

def stars(record):
    return record["stars"]
"""
SCORES = {"q": {"function": "./rules.py:quality"}, "stars": {"function": "./rules.py:stars"}}
BEST_HALF = {"by": "scores.q", "share": 0.5}


def rows_of(count, tag="doc"):
    return [
        {"text": text, "lang": ("en", "de", "fr")[number % 3], "stars": number % 4}
        for number, text in enumerate(texts(count, tag, words=12))
    ]


ROWS = rows_of(900)


def quality(text):
    return zlib.crc32(text.encode()) / 2**32


@pytest.fixture(autouse=True)
def calls(project, monkeypatch):
    """Gives the records that `quality` has been called with since it was last asked."""
    monkeypatch.setattr(LIMITS, "scored_sample_documents", 200)
    monkeypatch.setattr(LIMITS, "smallest_sample_chunks", 8)
    monkeypatch.setattr(LIMITS, "scoring_job_bytes", 3000)
    log = project.root / "calls"
    monkeypatch.setenv("CALLS", project.write("calls", b""))
    project.write("rules.py", RULES.encode())

    def since():
        records = list(map(json.loads, log.read_text().splitlines()))
        log.write_text("")
        return records

    return since


def parquet(rows):
    pq.write_table(pa.Table.from_pylist(rows), buffer := io.BytesIO(), row_group_size=200)
    return buffer.getvalue()


SAVERS = {
    "jsonl": jsonl,
    "jsonl.gz": lambda rows: gzip.compress(jsonl(rows)),
    "parquet": lambda rows: parquet([row | {"picture": b"\xff\xd8"} for row in rows]),
}


@pytest.mark.parametrize("kind", SAVERS)
def test_where_keeps_what_scores_enough_and_a_new_threshold_calls_nothing(project, calls, kind):
    data = project.write(f"a.{kind}", SAVERS[kind](ROWS))
    for threshold, scored in ((0.7, ROWS), (0.2, [])):
        source = project.source(data, scores=SCORES, where=f"scores.q >= {threshold}")
        kept = [row["text"] for row in ROWS if quality(row["text"]) >= threshold]
        assert (texts_of(source), source.dropped) == (kept, {"filtered": 900 - len(kept)})
        assert sorted(calls(), key=ROWS.index) == scored
        assert source.documents_scored == len(scored) and not list(project.store.glob("memos/to-score/*"))


def test_a_sample_is_the_start_of_the_order_and_little_else_is_scored(project, calls):
    data = project.write("a.jsonl", ROWS)
    source = project.source(data, scores=SCORES, where="scores.q > 0.75", target_tokens=2000)
    reached = source.documents + source.dropped["filtered"]
    start = texts_of(project.source(data, max_samples=reached))
    assert texts_of(source) == [text for text in start if quality(text) > 0.75]
    assert reached <= len(calls()) == source.documents_scored < 1.25 * reached
    assert source.records == reached + source.not_sampled


def test_a_small_budget_scores_little_more_than_twice_what_it_keeps(project):
    data = project.write("a.jsonl", rows_of(20_000))
    source = project.source(data, scores=SCORES, keep_best=BEST_HALF, max_samples=200)
    assert source.documents == 200 and 150 < source.dropped["not_best"] < 250
    assert source.documents_scored <= 2.5 * 200


@pytest.mark.parametrize(
    ("where", "is_scored", "is_kept"),
    [
        ("lang == 'en' and scores.q > 0.5", lambda row: row["lang"] == "en", lambda row, q: q > 0.5),
        (
            "(lang == 'de' and scores['q'] > 0.9) or (stars == 1 and not (scores.q > 0.5 or lang == 'or'))",
            lambda row: row["lang"] == "de" or row["stars"] == 1,
            lambda row, q: (row["lang"] == "de" and q > 0.9) or (row["stars"] == 1 and q <= 0.5),
        ),
        ("stars > 0 and scores.q * 4 < stars", lambda row: row["stars"], lambda row, q: q * 4 < row["stars"]),
        ("not (lang == 'en' and scores.q > 0.5)", bool, lambda row, q: not (row["lang"] == "en" and q > 0.5)),
    ],
)
def test_the_fields_of_a_mixed_where_are_tested_first(project, calls, where, is_scored, is_kept):
    source = project.source({"path": project.write("a.jsonl", ROWS), "where": where}, scores=SCORES, where="stars < 3")
    scored = [row for row in ROWS if row["stars"] < 3 and is_scored(row)]
    assert sorted(calls(), key=ROWS.index) == scored
    assert texts_of(source) == [row["text"] for row in scored if is_kept(row, quality(row["text"]))]


def test_a_constant_beside_a_score_holds(project):
    source = {"path": project.write("a.jsonl", ROWS[:9]), "each": ["x", "y"], "where": "'{each}' == 'x' and scores.q"}
    first, second = project.attempt(source, scores=SCORES).sources
    assert first.error is None and "9 filtered" in second.error


def test_patterns_mean_the_same_beside_scores_and_in_keep_best(project):
    rows = ROWS[:30]
    path, german = project.write("a.jsonl", rows), [row["text"] for row in rows if row["lang"] == "de"]
    where = r"lang is search('\x{64}e') and scores.q >= 0"
    assert texts_of(project.source(path, scores=SCORES, where=where)) == german
    best = {"by": r"(lang is search('\bde\b')) | int", "share": 1 / 3}
    assert texts_of(project.source(path, keep_best=best)) == german
    with pytest.raises(BlendFileError, match=r"`keep_best\.by` is not a valid"):
        project.run(path, keep_best={"by": "stars | no_such", "share": 0.5})


def test_a_store_that_is_no_disk(project):
    data, keys = project.write("a.jsonl", ROWS[:200]), {"scores": SCORES, "store": "memory://scores/store"}
    for threshold, scored in ((0.5, 200), (0.6, 0)):
        source = project.source(data, where=f"scores.q > {threshold}", **keys)
        kept = sum(quality(row["text"]) > threshold for row in ROWS[:200])
        assert (source.documents, source.documents_scored) == (kept, scored)


def test_keep_best_is_asked_only_about_what_the_other_filters_leave(project, calls):
    keys = {"where": "scores.stars == 3", "keep_best": {"by": "-scores.q", "share": 0.25}}
    source = project.source(project.write("a.jsonl", ROWS), scores=SCORES, **keys)
    left = [row["text"] for row in ROWS if row["stars"] == 3]
    assert len(calls()) == len(left)
    assert set(texts_of(source)) == set(sorted(left, key=quality)[:56])
    assert source.dropped == {"filtered": 675, "not_best": 225 - 56}


def test_samples_are_nested_and_follow_from_neither_workers_nor_cache(project, monkeypatch):
    data = project.write("a.jsonl", ROWS)
    keys = {"keep_best": BEST_HALF, "validation": {"documents": 10}}
    large, small = (project.run(data, scores=SCORES, target_tokens=tokens, **keys) for tokens in (6000, 500))
    assert set(texts_of(small.sources[0])) < set(texts_of(large.sources[0]))
    held_out = texts_of(small.sources[0], "valid")
    assert held_out == texts_of(large.sources[0], "valid") and min(map(quality, held_out)) > 0.4
    assert small.sources[0].documents_scored == 0

    monkeypatch.setattr(LIMITS, "candidate_documents", 1)
    monkeypatch.setattr(LIMITS, "scanned_at_once_scores", 7)
    for tokens, before in ((500, small), (6000, large)):
        store, backend = f"store-{tokens}", partial(InThisProcess, 9)
        project.tokenizers.seed(project.root / store)
        again = project.run(data, scores=SCORES, target_tokens=tokens, store=store, backend=backend, **keys)
        assert (digest(again), again.sources[0].dropped) == (digest(before), before.sources[0].dropped)


def test_ties_are_split_and_a_field_needs_no_scores(project):
    source = project.source(project.write("a.jsonl", ROWS), keep_best={"by": "stars", "share": 0.4})
    stars = collections.Counter(int(text.split()[1]) % 4 for text in texts_of(source))
    assert stars.keys() == {2, 3} and stars[3] == 225 and 300 < stars.total() < 420


@pytest.mark.parametrize(("count", "share", "kept"), [(1, 0.1, 1), (5, 0.4, 2), (7, 0.01, 1), (300, 1, 300)])
def test_a_small_source_keeps_exactly_its_share(project, count, share, kept):
    source = project.source(
        project.write("a.jsonl", ROWS[:count]), scores=SCORES, keep_best=BEST_HALF | {"share": share}
    )
    assert set(texts_of(source)) == set(sorted((row["text"] for row in ROWS[:count]), key=quality)[-kept:])


def test_a_document_without_a_score_is_not_kept(project):
    data = project.write(
        "a.jsonl", [{"text": text, "stars": stars} for text, stars in (("a", 1), ("b", None), ("c", 2))]
    )
    assert texts_of(project.source(data, scores=SCORES, where="not scores.stars > 1")) == ["a"]
    assert texts_of(project.source(data, scores=SCORES, where="scores.stars is none")) == ["b"]
    assert texts_of(project.source(data, scores=SCORES, keep_best={"by": "scores.stars", "share": 1})) == ["a", "c"]


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
def test_a_function_is_called_again_only_for_a_record_or_code_that_has_changed(project, calls, kind):
    def run(rows, **keys):
        source = project.source(project.write(f"a.{kind}", SAVERS[kind](rows)), scores=SCORES, **keys)
        return source, calls()

    where = "scores.stars == 3 and scores.q >= 0"
    run(ROWS[:200], where=where)
    changed = [ROWS[900 - 1], ROWS[0] | {"stars": 3}]
    source, called = run([*changed, *ROWS[1:200]], where=where)
    assert sorted(called, key=changed.index) == changed and texts_of(source)[:2] == [row["text"] for row in changed]
    assert run(ROWS[:200], where=where, tokenizer=SMOL)[1] == []
    assert len(run(ROWS[:200], where=where, force=True)[1]) == 200
    project.write("rules.py", RULES.replace("2**32", "-1").encode())
    assert "no tokens to train on" in project.error(f"a.{kind}", scores=SCORES, where=where)


def test_a_function_gets_what_map_and_the_folders_give(project, calls):
    project.write("clean.py", b"def upper(record):\n    return record | {'text': record['text'].upper()}\n")
    project.write("data/lang=en/a.jsonl", b'"bare"\n')
    for keys, text in (({}, "bare"), ({"map": "./clean.py:upper"}, "BARE")):
        project.run("data", scores=SCORES, where="scores.q >= 0", **keys)
        assert calls() == [{"lang": "en", "text": text}]


def test_a_failure_names_the_row_and_keeps_what_was_scored(project, calls, monkeypatch):
    data = project.write("a.jsonl", ROWS)
    monkeypatch.setenv("FAILS_ON", ROWS[700]["text"])
    error = project.error(data, scores=SCORES, where="scores.q > 0.5")
    assert "a.jsonl, row 701: `rules:quality` raised ValueError: no good" in error
    monkeypatch.delenv("FAILS_ON")
    assert project.source(data, scores=SCORES, where="scores.q > 0.5").documents_scored < 400


def test_a_damaged_file_of_scores_is_not_believed(project):
    data = project.write("a.jsonl", ROWS[:50])
    before = project.source(data, scores=SCORES, where="scores.q > 0.5")
    [file] = project.store.glob("scores/*/*")
    file.write_bytes(file.read_bytes()[:-8] + bytes(8))
    after = project.source(data, scores=SCORES, where="0.5 < scores.q")
    assert (texts_of(after), after.documents_scored) == (texts_of(before), 50)


def test_stages_and_sweeps_score_nothing_twice(project, calls):
    a, b = (project.write(f"{name}.jsonl", rows_of(600, name)) for name in "ab")
    stages = [{"name": name, "target_tokens": 5000} for name in ("main", "anneal")]
    result = project.run(a, b, scores=SCORES, keep_best=BEST_HALF, stages=stages, dedup="exact")
    first, second = (texts_of(stage.sources[0]) for stage in result.stages)
    assert not set(first) & set(second) and min(map(quality, first + second)) > 0.4
    called = calls()
    assert len(called) == sum(source.documents_scored for source in result.sources)
    assert len(called) == sum(source.documents_scored for stage in result.stages for source in stage.sources)
    sweep_steps(project.blend(a, b, scores=SCORES, keep_best=BEST_HALF, target_tokens=8000, output_dir="sweep"), 3)
    called += calls()
    assert len(called) == len({row["text"] for row in called})


def test_plan_scores_nothing_and_weights_by_size_allow_for_scores(project, calls):
    a, b = ({"path": project.write(f"{name}.jsonl", rows_of(900, name)), "weight": None} for name in "ab")
    blend = project.blend(a | {"where": "scores.q > 0.75"}, b, scores=SCORES, target_tokens=3000)
    planned = tokenblend.plan(blend)
    assert calls() == [] and "a: `plan` scores nothing" in "".join(planned.warnings)
    source = run_steps(blend).sources[0]
    assert 0.15 < source.weight < 0.25 and source.documents_scored == len(calls()) == 200
    planned = tokenblend.plan(blend)
    assert (planned.sources[0].cap, planned.sources[0].cached, planned.warnings) == (source.cap, True, [])


@pytest.mark.parametrize("kind", ["jsonl", "jsonl.gz"])
def test_ranks_score_about_what_the_run_needs(project, calls, kind):
    data = project.write(f"a.{kind}", SAVERS[kind](rows_of(3000)))
    blend = project.blend(data, scores=SCORES, keep_best=BEST_HALF, target_tokens=12_000)
    for rank in range(2):
        assert warm(make_context(load_spec(blend), backend=InThisProcess), rank, 2) == {}
    by_ranks = len(calls())
    source = run_steps(blend).sources[0]
    assert source.documents_scored < 0.25 * by_ranks and by_ranks < 2.5 * source.documents


def test_inspect_and_the_report_show_the_ends_and_the_threshold_and_a_copy_quotes_none(project, monkeypatch):
    for name in ("chunk_bytes", "small_file_bytes"):  # `inspect` starts workers, which have the usual sizes
        monkeypatch.setattr(LIMITS, name, getattr(Limits(), name))
    rows = [row | {"text": f"<b>{row['text']}"} for row in ROWS[:60]]
    blend = project.blend(project.write("a.jsonl", rows), scores=SCORES, keep_best=BEST_HALF, outputs=["olmo_core"])
    ranked = sorted((row["text"] for row in rows), key=quality)
    [stars, previewed] = preview(blend, 1, (), {})[0].scores
    assert (stars.name, stars.percentiles[0], stars.percentiles[-1]) == ("scores.stars", 0, 3)
    result = run_steps(blend)
    assert (result.sources[0].error, result.sources[0].documents_scored) == (None, 0)
    [score] = inspect(str(project.out), 1, None)[0].scores
    assert score == previewed and (score.kept, sum(score.dropped_histogram)) == (30, 30)
    shown = [(ranked[number], number >= 30) for number in (0, 1, 29, 30, 58, 59)]
    assert [(example.text, example.is_kept) for example in score.examples] == shown

    def quotes_the_worst(folder):
        start = ranked[0].removeprefix("<b>")[:12].encode()
        return [file.name for file in folder.rglob("*") if file.is_file() and start in file.read_bytes()]

    report = (project.out / "report.html").read_text()
    assert "keep_best: {by: scores.q, share: 0.5}" in report and "<b>" not in report
    assert "report.html" in quotes_the_worst(project.out)
    copy(str(project.out), str(project.root / "copy"))
    assert not quotes_the_worst(project.root / "copy") and not verify(str(project.root / "copy")).problems


@pytest.mark.parametrize("kind", ["jsonl", "jsonl.gz"])
def test_records_carry_scores_and_only_the_selected_are_scored_for_that(project, calls, kind):
    data = project.write(f"a.{kind}", SAVERS[kind]([{"text": "long " * 3000, "stars": None}, *ROWS[:300]]))
    keys = {"scores": SCORES, "where": "scores.stars != 1", "validation": {"documents": 5}, "max_samples": 100}
    for fields in (["scores.stars"], ["scores.q", "lang", "scores.stars"]):
        project.run(data, outputs=[{"records": {"fields": fields}}], **keys)
        shutil.rmtree(project.store / "memos/files", ignore_errors=True)
    files = project.out.glob("current/records/*.jsonl")
    written = [json.loads(line) for file in files for line in file.read_text().split("\n")[:-1]]
    by_text = {row["text"]: (quality(row["text"]), row["lang"], row["stars"]) for row in ROWS}
    assert [tuple(map(row.get, fields)) for row in written] == [by_text[row["text"]] for row in written]
    assert len(written) == len(calls()) == 105


def test_gc_frees_scores_only_when_asked_and_never_those_in_use(project):
    data, store = project.write("a.jsonl", ROWS[:50]), Store(Folder(str(project.store)))
    project.run(data, scores=SCORES, where="scores.q > 0.5")
    project.run(data, scores={"stars": SCORES["stars"]}, where="scores.stars > 1")
    collect(store, Policy(delete=True, keep_versions=1, drop_chunks=True, drop_predictions=True))
    assert len(list(project.store.glob("scores/*/*"))) == 2
    collect(store, Policy(delete=True, drop_scores=True))
    assert project.source(data, scores=SCORES, where="scores.stars > 2").documents_scored == 0
    assert project.source(data, scores=SCORES, where="scores.q > 0.6").documents_scored == 50


def test_the_recipes_are_valid(project):
    recipes = re.findall(r"(?ms)^```yaml\n([^`]*^scores:.*?)^```", (ROOT / "docs/recipes.md").read_text())
    assert [len(load_spec(project.write("recipe.yaml", recipe.encode())).blend.scores) for recipe in recipes] == [1, 2]


def test_changes_are_named_and_locked_runs_the_recorded_code(project):
    data = project.write("a.jsonl", ROWS[:50])
    first = project.run(data, scores=SCORES, where="scores.q > 0.5")
    version = (project.out / "current").resolve()
    project.write("rules.py", RULES.replace("2**32", "2**31").encode())
    changes = "\n".join(project.run(data, scores=SCORES, where="scores.q > 0.6").changes)
    assert '`where` "scores.q > 0.5" -> "scores.q > 0.6"' in changes and "`scores.q`: its model or its code" in changes
    with pytest.raises(BlendFileError, match="--trust-code"):
        locked_steps(version)
    assert digest(locked_steps(version, trust_code=True, store=str(project.root / "new"))) == digest(first)


def test_a_variant_adds_to_the_scores_and_without_any_the_name_is_a_field(project):
    data = project.write("a.jsonl", [{"text": text, "scores": {"q": q}} for text, q in (("a", 1), ("b", 2))])
    assert texts_of(project.source(data, where="scores.q > 1")) == ["b"]
    assert texts_of(project.source(data, keep_best={"by": "-scores.q", "share": 0.5})) == ["a"]
    base = project.blend(data, scores={"q": SCORES["q"]})
    variant = {"extends": base, "scores": {"s": {"function": f"{project.root}/rules.py:stars"}}}
    assert list(load_spec(variant).blend.scores) == ["q", "s"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"where": "scores.star > 1"}, "`where` reads `scores.star`, which `scores` does not define. Did you mean"),
        ({"keep_best": {"by": "scores.q -", "share": 0.5}}, "`by` must be an expression"),
        ({"keep_best": {"by": "scores.q"}}, "`keep_best.share` is missing"),
        ({"keep_best": {"by": "scores.q", "share": 50}}, "less than or equal to 1"),
        ({"scores": {"a": {"los": "gpt2"}}}, "unknown key `scores.a.los`. Did you mean"),
        ({"scores": {"a": {}}}, "exactly one of"),
        ({"scores": {"a-b": {"loss": "gpt2"}}}, "expected another name"),
        ({"scores": {"a": SCORES["q"] | {"device": "cpu"}}}, "`device` goes with a model"),
        ({"scores": {"a": {"classifier": "b", "url": "http://127.0.0.1:1", "label": "x"}}}, "number of `label`"),
        ({"format": "llmc", "keep_best": BEST_HALF}, "token shards have no fields for `keep_best`"),
    ],
)
def test_mistakes_in_the_blend_file(project, keys, message):
    with pytest.raises(BlendFileError, match=re.escape(message)):
        load_spec(project.blend("a.jsonl", **{"scores": SCORES} | keys))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"where": "scores.stars > 7"}, "In 20 documents, `scores.stars` is between 0 and 3."),
        ({"where": "scores.q > strs"}, "no row has the field `strs`"),
        ({"keep_best": {"by": "lang", "share": 0.5}}, "`lang` is no number for any of the source's first 20"),
        ({"scores": {"q": {"function": "builtins:repr"}}, "where": "scores.q"}, "but it returned str"),
    ],
)
def test_mistakes_that_the_data_shows(project, keys, message):
    assert message in project.error(project.write("a.jsonl", ROWS[:20]), **{"scores": SCORES} | keys)


def test_what_scores_drop_does_not_make_the_bad_records_weigh_more(project):
    data = project.write("a.jsonl", jsonl(ROWS[:200]) + b'{"other": 1}\n')
    assert project.source(data, scores=SCORES, where="scores.q > 0.9", max_bad_fraction=0.01).dropped["bad"] == 1
