"""The teacher's cache. The loopback server lists what it was asked, and a direct forward pass is the answer."""

import json
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import tokenblend
from support import ROOT, InThisProcess, locked_steps, loopback, read_prefix, run_steps, sweep_steps, texts
from support import models as tiny
from support.processes import Background, until
from tokenblend.cli.main import main
from tokenblend.errors import Damaged
from tokenblend.experiments.variants import as_sweep
from tokenblend.flows.ranks import annotate_share
from tokenblend.fs.folder import Folder
from tokenblend.limits import LIMITS
from tokenblend.models.predict import predict as real_predict
from tokenblend.run.context import make_context
from tokenblend.spec.loading import load_spec
from tokenblend.store.annotations import PredictionReader
from tokenblend.store.layout import Store
from tokenblend.store.manifest import open_blend
from tokenblend.tools.copy import copy
from tokenblend.tools.diff import diff
from tokenblend.tools.gc import Policy, collect
from tokenblend.tools.inspect import inspect
from tokenblend.tools.verify import verify

models, vllm, only_loopback, s3 = tiny.models, tiny.vllm, loopback.only_loopback, loopback.s3
ROW = 32


@pytest.fixture(autouse=True)
def small_jobs(monkeypatch):
    """Several jobs, files and sorted runs for each source."""
    for name, value in {"least_teacher_job_tokens": 50, "teacher_job_seconds": 0, "sorted_at_once_rows": 4}.items():
        monkeypatch.setattr(LIMITS, name, value)
    monkeypatch.setattr(LIMITS, "lease_poll_seconds", 0.02)


@pytest.fixture
def keys(vllm):
    return {"teacher": vllm.teacher(top_k=4), "trainer": {"seq_length": ROW}}


def source(project, name, count=12, **entry):
    return {"path": project.write(f"{name}.jsonl", texts(count, name, words=6)), **entry}


def documents_of(*results):
    prefixes = [prefix for result in results for one in result.sources for prefix in one.train + one.valid]
    return {tuple(ids) for prefix in prefixes for ids in read_prefix(prefix)}


def asked(vllm):
    """Pinning tries the server on two ids."""
    return [ids for ids in vllm.contexts if ids != [0, 1]]


def assert_each_once(vllm, documents):
    assert sorted(map(tuple, asked(vllm))) == sorted(documents)


def computed(result):
    return sum(one.teacher_tokens_computed for one in result.sources)


def cache_files(store):
    return sorted(store.glob("predictions/*/[0-9a-f]*"))


def reader_of(version, split="train", number=0):
    manifest = open_blend(str(version))[1]
    return PredictionReader(Folder(manifest.store), manifest.sources[number].predictions[split].entry)


def assert_rows(version, documents, model, split="train"):
    reader = reader_of(version, split)
    for number, ids in enumerate(documents):
        tiny.assert_direct(model, ids, *reader.read([number], [0], [len(ids)]))


def flip(path, position):
    data = bytearray(path.read_bytes())
    data[position] ^= 1
    path.write_bytes(data)


def test_rows_are_those_of_each_fragment_alone_over_several_parts(project, models, monkeypatch, small_chunks):
    monkeypatch.setattr(LIMITS, "part_documents", 3)
    monkeypatch.setattr(LIMITS, "chunk_bytes", 256)
    path = project.write("a.jsonl", texts(8, words=20))
    keys = {"teacher": {"model": models.folder(), "top_k": 8}, "trainer": {"seq_length": ROW}}
    result = project.source(path, validation={"documents": 2}, **keys)
    assert len(result.train) > 1
    for split in ("valid", "train"):
        reader, losses, masses = reader_of(project.out, split), [], []
        for number, ids in enumerate(ids for prefix in getattr(result, split) for ids in read_prefix(prefix)):
            cuts = [min(start, len(ids) - 2) for start in range(0, len(ids), ROW)]
            for start, stop in zip(cuts, [*cuts[1:], len(ids)], strict=True):
                context, rows = ids[start:stop], reader.read([number], [start], [stop - start])
                tiny.assert_direct(models.folder(), context, *rows)
                direct = tiny.direct_logprobs(models.folder(), context)
                losses += list(-direct[np.arange(len(context) - 1), context[1:]])
                masses += list(np.exp(np.take_along_axis(direct, rows.ids, 1)).sum(1))
                np.testing.assert_allclose(np.exp(rows.logprobs).sum(1), masses[-len(context) :], atol=1e-4)
                assert (reader.read([number], [start], [1]).ids == rows.ids[:1]).all()
    assert reader.annotated.contexts > result.documents
    assert result.teacher_tokens_computed == result.tokens + result.valid_tokens
    for other_context in [([0], [1], [2]), ([0], [0], [ROW + 1]), ([99], [0], [2])]:
        with pytest.raises(Damaged, match="The teacher has not seen"):
            reader.read(*other_context)
    shown = inspect(str(project.out), 0, None)[0]
    assert (shown.teacher_loss, shown.teacher_kept_mass) == pytest.approx((np.mean(losses), np.mean(masses)), rel=1e-3)
    assert f"{shown.teacher_loss:.3f}" in (project.out / "report.html").read_text()


@pytest.mark.parametrize("overlong", [None, "truncate", "drop"])
def test_a_pair_is_computed_as_rows_hold_it(project, vllm, keys, overlong):
    rows = [{"q": "Why?", "a": "Because."}, {"q": "How?", "a": "so " * 40}, {"q": "and " * 40, "a": "Yes."}]
    entry = {"path": project.write("a.jsonl", rows), "prompt_field": "q", "response_field": "a"}
    entry |= {"overlong": overlong, "max_document_tokens": 100} if overlong else {}
    outputs = {"outputs": ["megatron", "olmo_core"]}  # they have no rows, and so refuse no cut
    short, long_answer, long_prompt = map(tuple, read_prefix(project.source(entry, **outputs, **keys).train[0]))
    cut = {None: [long_answer[:ROW], long_prompt[-ROW:]], "truncate": [long_answer[:ROW]], "drop": []}
    assert_each_once(vllm, [short, *cut[overlong]])


def test_a_new_weight_budget_format_or_stage_computes_only_new_contexts(project, vllm, keys):
    a, b, results = source(project, "a", 30), source(project, "b", 30), []
    keys["validation"] = {"documents": 1}

    def run(*sources, **more):
        before = len(asked(vllm))
        results.append(result := project.run(*sources, **keys, **more))
        assert_each_once(vllm, documents_of(*results))
        assert computed(result) == sum(map(len, asked(vllm)[before:]))
        return result

    first = run(a, b, target_tokens=100)
    assert [one.teacher_tokens_reused for one in first.sources] == [0, 0]
    more_a, less_b = run(a | {"weight": 3}, b, target_tokens=120).sources
    assert more_a.teacher_tokens_reused == first.sources[0].teacher_tokens_computed
    assert (less_b.teacher_tokens_computed, less_b.teacher_tokens_reused) == (0, less_b.tokens + less_b.valid_tokens)
    assert computed(run(a, b, target_tokens=200))
    assert not computed(run(a, b, target_tokens=200, outputs=["hf"]))
    assert not computed(run(a, b, target_tokens=200, force=True))
    stages = [{"name": "main", "target_tokens": 150}, {"name": "end", "target_tokens": 150}]
    staged = run(a, b, stages=stages)
    assert [bool(computed(stage)) for stage in staged.stages] == [False, True]
    assert_rows(project.out / "stages/end", read_prefix(staged.stages[1].sources[0].train[0]), vllm.folder)
    assert {one.status for one in run(a, b, stages=stages).sources} == {"cached"}


def test_equal_contexts_are_computed_once_and_only_for_the_sources_asked_for(project, vllm, keys):
    rows = texts(6, words=6)
    a, b = project.write("a.jsonl", rows[:4] * 3), project.write("b.jsonl", rows[2:])
    assert_each_once(vllm, documents_of(only := project.run(a, b, only=["a"], **keys)))
    assert only.sources[0].teacher_tokens_reused == 2 * computed(only) > 0
    assert_each_once(vllm, documents_of(project.run(a, b, **keys)))


def test_a_sweep_computes_what_some_variant_has(project, vllm, keys):
    weights = project.write("weights.csv", b"run,a,b,c\nx,1,3,0\ny,3,1,0\nz,1,0,0\n")
    sources = [source(project, name, 20, weight=int(name != "c")) for name in "abc"]
    blend = project.blend(*sources, target_tokens=100, caps={"c": 50}, validation={"documents": 1}, **keys)
    result = sweep_steps(blend, weights=weights)
    versions = [open_blend(variant.output_dir)[1] for variant in result.variants]
    prefixes = {
        prefix for one in versions for split in ("train", "valid") for _, prefix in one.weighted_prefixes(split)
    }
    assert_each_once(vllm, {tuple(ids) for prefix in prefixes for ids in read_prefix(prefix)})
    assert computed(result) == sum(map(len, asked(vllm)))
    assert [set(one.predictions) for one in versions[2].sources] == [{"train", "valid"}, {"valid"}, {"valid"}]
    assert not any(verify(variant.output_dir).problems for variant in result.variants)


def test_variants_that_choose_their_own_documents_get_their_own_predictions(project, vllm, keys):
    rows = texts(16, words=6)
    sources = project.write("a.jsonl", rows[:12]), project.write("b.jsonl", rows[4:])
    table = project.write("weights.csv", b"run,a,b\nx,1,0\ny,0,1\nz,3,1\n")
    result = sweep_steps(project.blend(*sources, target_tokens=120, dedup="exact", **keys), weights=table)
    versions = [open_blend(variant.output_dir)[1] for variant in result.variants]
    prefixes = {prefix for version in versions for _, prefix in version.weighted_prefixes("train")}
    assert_each_once(vllm, {tuple(ids) for prefix in prefixes for ids in read_prefix(prefix)})
    assert len(prefixes) > 2 and computed(result) == sum(map(len, asked(vllm)))
    assert all(one.predictions["train"].tokens == one.counts.tokens for version in versions for one in version.sources)


def test_ranks_and_runs_at_the_same_time_compute_nothing_twice(project, vllm, keys):
    rows = texts(16, words=6)
    sources = project.write("a.jsonl", rows[:12]), project.write("b.jsonl", rows[8:])
    blend = project.blend(*sources, target_tokens=150, **keys)

    def rank(number):
        context = make_context(as_sweep(load_spec(blend), 3, None), backend=InThisProcess)
        assert not annotate_share(context, number, 3)
        return context.teacher_work.computed_tokens.total()

    with ThreadPoolExecutor() as pool:
        shares = list(pool.map(rank, range(3)))
        assert all(shares) and not project.out.exists()
        swept = sweep_steps(blend, 3)
        assert (swept.status, computed(swept)) == ("complete", 0)
        assert_each_once(vllm, documents_of(swept))
        other = project.blend(source(project, "c"), **keys)
        runs = list(pool.map(lambda name: run_steps(other, output_dir=str(project.root / name)), "xy"))
    assert_each_once(vllm, documents_of(swept, *runs))


def test_a_kill_loses_only_the_job_in_flight(project, vllm, keys, monkeypatch):
    blend, choice, killed = project.blend(source(project, "a", 20), **keys), vllm._choice, threading.Event()

    def stall_after_two_files(ids, body):
        if len(cache_files(project.store)) == 2 and ids in asked(vllm):
            stalled.append(ids)
            killed.wait(60)
        return choice(ids, body)

    stalled = []
    monkeypatch.setattr(vllm, "_choice", stall_after_two_files)
    script = "import support; from tokenblend.limits import LIMITS as L; "
    script += f"L.least_teacher_job_tokens, L.teacher_job_seconds = 50, 0; support.run_steps({blend!r})"
    with Background([sys.executable, "-c", script], cwd=ROOT / "tests") as run:
        until(lambda: stalled or run.poll() is not None)
        assert run.poll() is None
    killed.set()
    lost = {tuple(ids) for ids in stalled}
    kept = {tuple(ids) for ids in asked(vllm)} - lost
    assert kept and not project.out.exists()
    left, before = tokenblend.plan(blend).teacher_tokens_to_compute, len(asked(vllm))
    result = run_steps(blend)
    assert {tuple(ids) for ids in asked(vllm)[before:]} == documents_of(result) - kept
    assert left == computed(result)
    assert not verify(str(project.out)).problems


def test_a_long_job_publishes_as_it_goes_and_an_error_loses_nothing(project, models, monkeypatch):
    monkeypatch.setattr(LIMITS, "least_teacher_job_tokens", 10**6)
    monkeypatch.setattr(LIMITS, "sorted_at_once_rows", 100)
    monkeypatch.setattr(LIMITS, "unpublished_predictions_seconds", 0)
    seen = []

    def predict(model, contexts, top_k):
        for number, ids in enumerate(contexts[:3]):
            seen.append(len(cache_files(project.store)))
            monkeypatch.setattr(LIMITS, "unpublished_predictions_seconds", 1e9 * number)
            yield [(number, batch[0][1]) for batch in real_predict(model, [ids], top_k)]
        raise RuntimeError("the GPU fell off the bus")

    keys = {"teacher": {"model": models.folder()}, "trainer": {"seq_length": ROW}}
    with monkeypatch.context() as patch:
        patch.setattr("tokenblend.annotation.jobs.predict", predict)
        assert "fell off" in project.error(source(project, "a", 5), **keys)
    assert (seen, len(cache_files(project.store))) == ([0, 1, 1], 2)
    result = project.source(source(project, "a", 5), **keys)
    assert result.teacher_tokens_reused == sum(sorted(map(len, read_prefix(result.train[0])))[-3:])


def test_damage_is_found_and_only_its_contexts_are_computed_again(project, vllm, keys):
    entry = source(project, "a")
    documents = read_prefix(project.source(entry, **keys).train[0])
    [table] = project.store.glob("annotations/*/table-*")

    def cut(path):
        path.write_bytes(path.read_bytes()[:-9])

    ways = [
        (lambda path: flip(path, 20), {"max_epochs": 2}),
        (lambda path: flip(path, -3), {"force": True}),
        (lambda path: flip(path, 30), {"outputs": ["hf"]}),
        (cut, {}),
        (lambda path: path.unlink(), {}),
    ]
    for damage, more in ways:
        [file, *_], before = reader_of(project.out).annotated.files, len(asked(vllm))
        damage(next(project.store.glob(f"predictions/*/{file.name}")))
        assert [file.name in problem for problem in verify(str(project.out)).problems] == [True]
        project.run(entry, **keys, **more)
        assert len(asked(vllm)) - before == file.contexts < len(documents)
        assert not verify(str(project.out)).problems
    for name in (reader_of(project.out).annotated.table, "manifest.json"):
        flip(table.parent / name, 40)
        assert [name in problem for problem in verify(str(project.out)).problems] == [True]
        assert not computed(project.run(entry, max_epochs=len(name), **keys))
        assert not verify(str(project.out)).problems
    assert_rows(project.out, documents, vllm.folder)


def test_no_flipped_bit_of_a_table_gives_another_contexts_rows(project, keys):
    lengths = list(map(len, read_prefix(project.source(source(project, "a", 3), **keys).train[0])))
    reader, [table] = reader_of(project.out), project.store.glob("annotations/*/table-*")
    expected, refused = reader.read(range(3), [0] * 3, lengths), 0
    for position in range(table.stat().st_size):
        flip(table, position)
        try:
            assert (reader.read(range(3), [0] * 3, lengths).ids == expected.ids).all()
        except Damaged:
            refused += 1
        flip(table, position)
    assert refused


def test_a_copy_has_only_its_own_contexts_and_gc_frees_others_only_if_asked(project, vllm, keys):
    entry, store, dest = source(project, "a", 24), Store(Folder(str(project.store))), project.root / "copy"
    project.run(entry, **keys)
    documents = read_prefix(project.source(entry, target_tokens=30, **keys).train[0])
    copied = copy(str(project.out), str(dest))
    assert copied.sent_bytes == copied.size_bytes
    assert sum(int(file.name.rpartition("-")[2]) for file in cache_files(dest / "data")) == len(documents)
    flip(damaged := cache_files(dest / "data")[0], 20)
    assert verify(str(dest)).problems
    assert copy(str(project.out), str(dest)).sent_bytes == damaged.stat().st_size

    files = cache_files(project.store)
    assert collect(store, Policy(delete=True, keep_versions=1)).files["annotations"] == 2
    assert cache_files(project.store) == files
    freed = collect(store, Policy(delete=True, drop_predictions=True)).files["predictions"]
    assert 0 < freed == len(files) - len(cache_files(project.store))
    assert not verify(str(project.out)).problems
    assert project.source(entry, target_tokens=30, **keys).status == "cached"

    shutil.rmtree(project.store)
    copy(str(dest), str(second := project.root / "second"))
    assert not verify(str(second)).problems
    assert_rows(second, documents, vllm.folder)
    project.tokenizers.seed(project.store)
    again = locked_steps(second, output_dir=str(project.root / "again"))
    assert (again.status, again.store, computed(again)) == ("complete", str(project.store), 0)


def test_a_lower_top_k_is_cut_from_a_higher_one(project, vllm, keys):
    entry = source(project, "a")
    documents = read_prefix(project.source(entry, **keys).train[0])
    wide = reader_of(project.out).read([0], [0], [len(documents[0])])
    flip(cache_files(project.store)[0], 20)
    vllm.contexts.clear()
    keys["teacher"]["top_k"] = 2
    assert tokenblend.plan(project.blend(entry, **keys)).teacher_tokens_to_compute == 0
    result = project.run(entry, **keys)
    [damaged] = asked(vllm)
    assert computed(result) == len(damaged)
    assert_rows(project.out, documents, vllm.folder)
    assert np.array_equal(reader_of(project.out).read([0], [0], [len(documents[0])]).ids, wide.ids[:, :2])
    keys["teacher"]["top_k"] = 5
    assert computed(project.run(entry, **keys)) == sum(map(len, documents))


@pytest.mark.parametrize("pattern", ["predictions/*/[0-9a-f]*", "annotations/*/table-*", "annotations/*/manifest.json"])
def test_load_refuses_cut_off_predictions_before_training(project, keys, pattern):
    project.run(source(project, "a"), **keys)
    file = next(project.store.glob(pattern))
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(Damaged, match=f"{file.name} .*[Rr]un"):
        tokenblend.load(project.out, seq_length=ROW)


def test_the_teacher_is_part_of_what_a_version_is(project, models):
    entry, folder = source(project, "a", 3), project.root / "teacher"
    shutil.copytree(models.folder(), folder)
    keys = {"teacher": {"model": str(folder)}, "trainer": {"seq_length": ROW}}
    plain, first = project.run(entry), project.run(entry, **keys)
    version = project.out / "versions" / first.version
    assert plain.sources[0].train == first.sources[0].train and plain.content_id != first.content_id
    shutil.rmtree(project.store / "predictions")
    again = locked_steps(version)
    assert (again.version, again.content_id, computed(again)) == (first.version, first.content_id, computed(first))

    tiny.tiny_network(seed=1).save_pretrained(project.root / "other")
    shutil.copy(project.root / "other/model.safetensors", folder)
    other = project.run(entry, **keys)
    assert other.content_id != first.content_id and computed(other) == computed(first)
    assert diff(str(version), str(project.out)).changes == [f"Teacher: {folder} has other weights or another config."]
    assert locked_steps(version).version == first.version


def test_plan_gives_the_tokens_and_the_disk(project, vllm, keys, capsys):
    entry = source(project, "a", 30)
    blend = project.blend(entry, target_tokens=100, validation={"tokens": 20}, **keys)
    planned = tokenblend.plan(blend)
    assert not asked(vllm)
    assert computed(run_steps(blend)) >= planned.teacher_tokens_to_compute == 120
    assert 120 * 4 * 2 < planned.teacher_bytes < 120 * 4 * 5
    assert tokenblend.plan(blend).teacher_tokens_to_compute == 0
    more = tokenblend.plan(blend, target_tokens=200).teacher_tokens_to_compute
    assert main(["plan", blend, "--target-tokens", "200"]) == 0
    assert f"The teacher would compute {more} tokens" in capsys.readouterr().out
    assert 0 <= computed(run_steps(blend, target_tokens=200)) - more < ROW


def test_what_cannot_fit_or_be_published_is_refused_before_the_teacher_works(project, vllm, keys, monkeypatch):
    a, b = source(project, "a", 200), source(project, "b", 200)
    assert "over `max_epochs`" in project.error(a, b, target_tokens="1M", **keys)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=10**12, free=200_000))
    keys["teacher"]["top_k"] = 40  # either source would fit
    assert "The teacher's predictions would take about" in project.error(a, b, **keys)
    assert not asked(vllm)


@pytest.mark.parametrize("budget", [{}, {"target_tokens": 100}])
def test_rows_that_cut_much_are_told_of_before_the_teacher_works(project, vllm, keys, caplog, budget):
    rows = [{"q": f"Why {number}?", "a": "so " * 40} for number in range(3)]
    pairs = {"path": project.write("a.jsonl", rows), "prompt_field": "q", "response_field": "a"}
    sources = source(project, "b", 40), pairs
    assert "do not fit the hf rows of 32 tokens" in project.error(*sources, outputs=["hf"], **budget, **keys)
    assert not asked(vllm)
    project.run(*sources, **budget, **keys)
    assert caplog.text.count("do not fit the teacher's rows of 32 tokens") == 1


def test_a_store_on_s3(project, vllm, keys, s3):
    entry = source(project, "a")
    keys |= {"store": loopback.seeded(project, "s3://bucket/store"), "output_dir": "s3://bucket/out"}
    first = project.run(entry, target_tokens=60, **keys)
    whole = project.run(entry, **keys)
    assert computed(first) + computed(whole) == whole.tokens == sum(map(len, asked(vllm)))
    s3.calls.clear()
    assert project.source(entry, **keys).status == "cached" and not s3.matching("GET /bucket/store/predictions/")
    assert not verify("s3://bucket/out").problems
    copy("s3://bucket/out", str(project.root / "copy"))
    [prefix] = [prefix for _, prefix in open_blend(str(project.root / "copy"))[1].weighted_prefixes("train")]
    for version in ("s3://bucket/out", project.root / "copy"):
        assert_rows(version, read_prefix(prefix), vllm.folder)
    wide = tokenblend.load("s3://bucket/out", seq_length=ROW)[0]
    keys["teacher"]["top_k"] = 2
    assert computed(project.run(entry, outputs=["hf"], **keys)) == 0
    narrow = tokenblend.load("s3://bucket/out", seq_length=ROW)[0]
    np.testing.assert_allclose(narrow["teacher_logprobs"], wide["teacher_logprobs"][:, :2], atol=1e-4)


def test_the_commands_show_the_work_and_a_run_with_none_imports_no_torch(project, models, keys):
    blend = project.blend(source(project, "a", 4), workers=1, **keys)
    done = project.cli("annotate", blend, "--json", env={"SLURM_PROCID": "0", "SLURM_NTASKS": "1"})
    assert json.loads(done.stdout)["sources"][0]["teacher_tokens_computed"] == run_steps(blend).tokens, done.stderr
    result = project.run(source(project, "a", 4), **keys | {"teacher": {"model": models.folder()}})
    done = project.cli("run", blend, env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert ["a", "0", str(result.tokens)] in map(str.split, done.stdout.splitlines())
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "numpy" in imported and not imported & {"torch", "transformers", "prefect"}
