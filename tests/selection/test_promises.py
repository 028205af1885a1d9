"""Each promise under its name. Exact is in tests/tokenizer, and crash-safe in tests/store and tests/e2e."""

import gzip
import io
import json
import os
import shutil
import tracemalloc
from collections import Counter
from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import tokenblend
from support import SMOL, InThisProcess, Project, digest, expected_ids, ids_of, jsonl, texts, texts_of
from tokenblend.fs.folder import Folder
from tokenblend.sources.readers import streams
from tokenblend.store.chunks import read_chunk

pytestmark = pytest.mark.usefixtures("small_chunks")


def parquet(documents, rows=20):
    pq.write_table(pa.table({"text": documents}), buffer := io.BytesIO(), row_group_size=rows)
    return buffer.getvalue()


SAVERS = {"jsonl": jsonl, "jsonl.gz": lambda documents: gzip.compress(jsonl(documents), mtime=0), "parquet": parquet}


def tokenized(result):
    return sum(source.chunks_tokenized for source in result.sources)


def numbers(source):
    return [int(text.split()[1]) for text in texts_of(source)]


def assert_accounted(project, source, rows):
    """Compare the latest run's counts with `rows`, the distinct texts that the test wrote, by finding each of them."""
    record = json.loads((project.store / project.manifest()["sources"][0]["tokenized"] / "manifest.json").read_text())
    keys = msgspec.msgpack.decode((project.store / record["name"] / "selection.msgpack").read_bytes())["consumed"]
    chunks = [read_chunk(Folder(str(project.store / record["chunks"])), key) for key in keys]
    consumed = {tuple(ids.tolist()) for one in chunks for ids in np.split(one.ids, np.cumsum(one.index.lengths)[:-1])}
    trained, held_out = (set(map(tuple, ids_of(source, split))) for split in ("train", "valid"))
    fates = Counter(
        "trained" if ids in trained else "held out" if ids in held_out else "left" if ids in consumed else "unread"
        for ids in map(tuple, expected_ids(rows))
    )
    assert (source.documents, source.held_out, source.not_sampled) == (
        fates["trained"],
        fates["held out"],
        fates["left"],
    )
    assert (source.records, source.dropped) == (len(rows) - fates["unread"], {})
    assert source.tokens == sum(map(len, trained))


@pytest.mark.parametrize("kind", SAVERS)
@pytest.mark.parametrize("target", [pytest.param(None, marks=pytest.mark.slow), 30_000])
def test_deterministic_whatever_the_workers_or_the_store_held(project, kind, target):
    data = project.write(f"a.{kind}", SAVERS[kind](texts(2000)))
    keys = {"target_tokens": target, "validation": {"documents": 20}}
    first = project.run(data, backend=lambda: InThisProcess(1), **keys)
    used = project.another("used")
    used.run(data, target_tokens=5000, seed=1)
    assert digest(used.run(data, backend=lambda: InThisProcess(7), **keys)) == digest(first)
    assert digest(project.run(data, force=True, **keys)) == digest(first)


def test_never_twice_for_a_new_weight_budget_name_order_or_format(project):
    a, b = ({"path": project.write(f"{tag}.jsonl", texts(600, tag))} for tag in "ab")
    assert tokenized(project.run(a, b)) > 40
    capped = project.run(a | {"weight": 3}, b, target_tokens=20_000)
    assert tokenized(capped) == 0
    renamed = project.run(b | {"name": "new"}, a | {"weight": 3}, target_tokens=20_000, outputs=["llmc", "llmq"])
    assert [source.status for source in renamed.sources] == ["cached", "cached"]
    assert renamed.sources[0].train == capped.sources[1].train


@pytest.mark.parametrize("kind", SAVERS)
@pytest.mark.parametrize("sampling", ["spread", "quick"])
def test_never_twice_when_the_budget_grows(project, monkeypatch, kind, sampling):
    read = streams._SmallReads.readinto  # a decompressor's reads must shrink with the chunks
    monkeypatch.setattr(streams._SmallReads, "readinto", lambda self, buffer: read(self, memoryview(buffer)[:64]))
    data = project.write(f"a.{kind}", SAVERS[kind](texts(4000)))
    costs = [tokenized(project.run(data, target_tokens=target, sampling=sampling)) for target in (2000, 100_000, None)]
    assert 0 < costs[0] <= 70 and costs[2]
    assert sum(costs) == tokenized(project.another("fresh").run(data))
    assert tokenblend.plan(project.blend(data, target_tokens="1B")).bytes_to_read == 0


def test_never_twice_for_a_touched_moved_or_grown_input(project):
    project.write("data/a.jsonl", texts(500))
    first = project.run("data")
    os.utime(project.root / "data/a.jsonl")
    assert project.source("data").status == "cached"
    shutil.move(project.root / "data", project.root / "moved")
    assert (tokenized(moved := project.run("moved")), digest(moved)) == (0, digest(first))
    project.write("moved/b.jsonl", texts(5, "b"))
    assert tokenized(project.run("moved")) == 1
    project.write("moved/a.jsonl", texts(500) + texts(3, "more"))
    grown = project.run("moved")
    assert tokenized(grown) <= 2
    assert texts_of(grown.sources[0]) == texts(500) + texts(3, "more") + texts(5, "b")


def test_a_source_smaller_than_its_cap_is_not_copied_for_each_budget(project):
    data = project.write("a.jsonl", texts(50))
    first, second = (project.source(data, target_tokens=target) for target in (10_000, 20_000))
    assert first.train != second.train and texts_of(second) == texts(50)
    assert os.path.samefile(f"{first.train[0]}.bin", f"{second.train[0]}.bin")
    with open(f"{second.train[0]}.bin", "r+b") as damaged:
        damaged.write(b"\1\1")
    assert texts_of(project.source(data, target_tokens=20_000, force=True)) == texts(50)
    assert texts_of(project.source(data, target_tokens=30_000)) == texts(50)
    os.truncate(f"{project.source(data, target_tokens=30_000).train[0]}.bin", 10)
    assert texts_of(project.source(data, target_tokens=40_000)) == texts(50)


def test_only_takes_a_group_for_its_sources(project):
    a, b, c = ({"path": project.write(f"{tag}.jsonl", texts(5, tag))} for tag in "abc")
    result = project.run({"name": "both", "sources": [a, b]}, c, only=["both"])
    assert ([source.name for source in result.sources], result.version) == (["a", "b"], None)


def test_an_unchanged_input_is_not_even_opened(project, monkeypatch):
    data = project.write("a.jsonl", texts(500))
    project.run(data)
    monkeypatch.setattr("tokenblend.sources.read_loop.open_input", lambda file: pytest.fail(f"opened {file.url}"))
    assert project.source(data, target_tokens=3000).tokens >= 3000


def test_never_stale_after_any_change_that_affects_the_output(project):
    data = project.write("a.jsonl", texts(100))
    first = project.run(data)
    before = digest(first)
    changes = [{"tokenizer": SMOL}, {"append_eod": False}, {"flatten_newlines": True}, {"max_document_tokens": 20}]
    changes += [
        {"eod_token": "."},
        {"max_samples": 50},
        {"max_samples": 50, "seed": 1},
        {"validation": {"documents": 5}},
    ]
    results = [first, *(project.run(data, **change) for change in changes)]
    # The same size, and the old time put back, as `cp -p` and `rsync -t` do.
    status = os.stat(data)
    Path(data).write_bytes(Path(data).read_bytes().replace(b"doc 50 ", b"DOC 50 "))
    os.utime(data, ns=(status.st_atime_ns, status.st_mtime_ns))
    results.append(project.run(data))
    assert len({result.sources[0].train[0] for result in results}) == len(set(map(digest, results))) == len(results)
    assert digest(first) == before


@pytest.mark.parametrize("kind", SAVERS)
@pytest.mark.parametrize("sampling", ["spread", "quick"])
def test_nested_and_drawn_from_across_the_source(project, kind, sampling):
    documents = texts(6000)
    for number in range(12):
        project.write(f"data/{number:02d}.{kind}", SAVERS[kind](documents[number * 500 : (number + 1) * 500]))
    caps = (1, 3000, 40_000, 150_000)
    samples = [numbers(project.source("data", target_tokens=cap, sampling=sampling)) for cap in caps]
    assert len(samples[0]) == 1
    assert set(samples[0]) < set(samples[1]) < set(samples[2]) < set(samples[3])
    assert all(sample == sorted(sample) for sample in samples)
    assert len({number // 1500 for number in samples[1]}) == 4


@pytest.mark.parametrize("sampling", ["spread", "quick"])
def test_nested_sampling_reaches_across_one_plain_file(project, sampling):
    source = project.source(project.write("a.jsonl", texts(6000)), target_tokens=3000, sampling=sampling)
    assert len({number // 1500 for number in numbers(source)}) == 4
    assert source.unread_bytes > 0.6 * (project.root / "a.jsonl").stat().st_size


def test_accounted_for_every_record(project):
    rows = jsonl([*texts(300), "", {"text": None}, "long " * 500, *texts(300)]) + b"{broken}\n\n"
    keys = {"max_document_tokens": 200, "overlong": "drop", "max_bad_fraction": 0.01, "validation": {"documents": 11}}
    source = project.source(project.write("a.jsonl", rows), **keys)
    assert (source.records, source.held_out, source.not_sampled, source.unread_bytes) == (604, 11, 0, 0)
    assert source.dropped.pop("in_validation") == 589 - source.documents == 1  # the copy of the eleventh
    assert source.dropped == {"bad": 1, "empty": 2, "too_long": 1}
    capped = project.source(project.write("b.jsonl", texts(4000)), target_tokens=2000, **keys)
    assert_accounted(project, capped, texts(4000))
    assert capped.not_sampled > 0 and capped.unread_bytes > 0


@pytest.mark.slow
def test_bounded_memory(project):
    def peak_bytes(count):
        data = project.write(f"{count}.jsonl", texts(count, f"n{count}", words=300))
        tracemalloc.start()
        project.run(data)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak, os.path.getsize(data)

    peak_bytes(10)
    (small_peak, small_size), (large_peak, large_size) = peak_bytes(500), peak_bytes(2500)
    # What grows is a record per chunk. Here a chunk is 4 KiB; in earnest it is 512 times that.
    assert (large_peak - small_peak) / ((large_size - small_size) / 4096) < 3000


def test_weights_need_not_sum_to_100(project):
    sources = [{"path": project.write(f"{n}.jsonl", texts(200, f"s{n}")), "weight": 10 * n} for n in (1, 2, 3)]
    assert [source.cap for source in project.run(*sources, target_tokens=6000).sources] == [1000, 2000, 3000]
    weights = [float(line.split()[0]) for line in (project.out / "data_blend.txt").read_text().splitlines()]
    assert weights == pytest.approx([1 / 6, 2 / 6, 3 / 6])


def test_a_tiny_share_gives_no_empty_prefix(project):
    a, b = ({"path": project.write(f"{tag}.jsonl", texts(100, tag))} for tag in "ab")
    tiny = project.run(a, b | {"weight": 1e-12}, target_tokens=1000).sources[1]
    assert (tiny.cap, len(ids_of(tiny))) == (1, 1)


def test_a_cached_source_does_not_shift_the_caps_on_resume(project):
    sources = [{"path": project.write(f"{tag}.jsonl", texts(200, tag))} for tag in "abc"]
    clean = project.another("clean").run(*sources, target_tokens=10_000)
    assert project.run(*sources, target_tokens=10_000, only=["a"]).version is None
    resumed = project.run(*sources, target_tokens=10_000)
    assert [(source.status, source.cap) for source in resumed.sources] == [
        ("cached", 3334),
        ("complete", 3334),
        ("complete", 3334),
    ]
    assert digest(resumed) == digest(clean)


@pytest.mark.parametrize("targets", [(1000, None), (None, 1000)])
def test_a_capped_output_is_not_reused_for_a_full_run_nor_the_reverse(project, targets):
    data = project.write("a.jsonl", texts(300))
    for target in targets:
        result = project.run(data, target_tokens=target)
        assert digest(result) == digest(project.another(str(target)).run(data, target_tokens=target))
        assert f"/a/openai-community--gpt2/{'tokens1000' if target else 'full'}-" in result.sources[0].train[0]


@pytest.mark.slow
@settings(max_examples=15, phases=[Phase.generate])  # shrinking a failure would take many minutes
@given(
    files=st.lists(st.tuples(st.sampled_from(list(SAVERS)), st.integers(1, 400)), min_size=1, max_size=4),
    caps=st.lists(st.integers(1, 30_000), min_size=2, max_size=2, unique=True).map(sorted),
    seed=st.integers(0, 9),
    validation=st.sampled_from([None, {"documents": 3}, {"tokens": 200}, {"fraction": 0.1}]),
    workers=st.integers(1, 5),
)
def test_the_promises_hold_for_random_blends(tmp_path_factory, tokenizers, files, caps, seed, validation, workers):
    project = Project(tmp_path_factory.mktemp("random"), tokenizers)
    documents = [texts(count, f"f{number}") for number, (_, count) in enumerate([*files, ("", 40)])]
    for number, (kind, _) in enumerate([*files, ("jsonl", 40)]):
        project.write(f"data/{number}.{kind}", SAVERS[kind](documents[number]))
    keys = {"seed": seed, "validation": validation}

    def accounted(cap):
        source = project.source("data", target_tokens=cap, **keys)
        assert_accounted(project, source, [text for file in documents for text in file])
        return source

    small, large, full = map(accounted, (*caps, None))
    chosen = [set(map(tuple, ids_of(source))) for source in (small, large, full)]
    held_out = set(map(tuple, ids_of(full, "valid")))
    assert chosen[0] <= chosen[1] <= chosen[2] and not chosen[2] & held_out
    assert chosen[2] | held_out == {tuple(ids) for file in documents for ids in expected_ids(file)}
    for source in (small, large):
        assert min(source.cap, full.tokens) <= source.tokens < source.cap + max(map(len, ids_of(source)))
        assert ids_of(source, "valid") == ids_of(full, "valid")
    fresh = project.another("fresh").source(
        project.root / "data", target_tokens=caps[1], backend=lambda: InThisProcess(workers), **keys
    )
    assert (ids_of(fresh), fresh.records, fresh.unread_bytes) == (ids_of(large), large.records, large.unread_bytes)
