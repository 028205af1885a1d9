"""Sources of many files that can only be read from their start: their samples, what is read, and their estimates."""

import csv
import io
import random
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tokenblend
from support import InThisProcess, digest, expected_ids, jsonl, texts, texts_of
from tokenblend.sources.read_loop import open_file
from tokenblend.sources.readers.streams import zstd

pytestmark = pytest.mark.usefixtures("small_chunks")


def prose(tag, count):
    return texts(count, f"prose {tag}", words=40)


def code(tag, count):
    """It is about as long as the prose, and has several times the tokens for each compressed byte."""
    return [f"code {tag} {number} " + "x = f(x) + 1; " * 21 for number in range(count)]


def as_zstd(rows):
    return zstd.compress(jsonl(rows))


def as_csv(rows):
    csv.writer(buffer := io.StringIO()).writerows([["text"], *([row] for row in rows)])
    return buffer.getvalue().encode()


def as_parquet(rows):
    pq.write_table(pa.table({"text": rows}), buffer := io.BytesIO())
    return buffer.getvalue()


SAVERS = {"jsonl.zst": as_zstd, "csv": as_csv, "parquet": as_parquet}


def write_shards(project, shards, kind="jsonl.zst", folder="data"):
    for number, rows in enumerate(shards):
        project.write(f"{folder}/{number:04d}.{kind}", SAVERS[kind](rows))
    return folder


def halves(files, rows=100):
    return [prose(number, rows // 2) + code(number, rows // 2) for number in range(files)]


def code_share(source, split="train"):
    sample = texts_of(source, split)
    return sum(text.startswith("code") for text in sample) / len(sample)


def true_tokens(shards):
    return sum(map(len, expected_ids(row for rows in shards for row in rows)))


@pytest.mark.parametrize(
    ("files", "kind"), [(70, "jsonl.zst"), (100, "csv"), pytest.param(600, "jsonl.zst", marks=pytest.mark.slow)]
)
def test_files_that_are_each_half_prose_and_then_half_code_give_half_code(project, files, kind):
    data = write_shards(project, halves(files), kind)
    small, large = (project.source(data, max_samples=count, validation={"documents": 300}) for count in (400, 3000))
    assert [code_share(small), code_share(small, "valid"), code_share(large)] == pytest.approx([0.5] * 3, abs=0.08)
    assert set(texts_of(small)) < set(texts_of(large)) and texts_of(small, "valid") == texts_of(large, "valid")


@pytest.mark.slow
def test_hundreds_of_files_of_one_kind_each_give_their_shares(project):
    kinds = random.Random(0).sample([prose, code] * 300, 600)
    # Random words at the end keep the code's files from being small enough to be read in one go.
    data = write_shards(
        project, [kind(number, 59) + texts(1, f"end {number}", 400) for number, kind in enumerate(kinds)]
    )
    assert code_share(project.source(data, max_samples=2000)) == pytest.approx(0.5, abs=0.08)


@pytest.mark.slow
def test_a_sample_of_many_streams_depends_on_neither_the_store_nor_the_workers(project):
    data = str(project.root / write_shards(project, halves(70)))
    first = project.source(data, max_samples=2500, backend=lambda: InThisProcess(1))
    used = project.another("used")
    used.run(data, max_samples=4000, seed=1)
    second = used.source(data, max_samples=2500, backend=lambda: InThisProcess(7))
    assert (texts_of(second), second.records, second.unread_bytes) == (
        texts_of(first),
        first.records,
        first.unread_bytes,
    )


@pytest.fixture
def readings(monkeypatch):
    """Counts how often each file is opened for its records."""
    counts = Counter()

    def counted(file, *arguments):
        counts[file.url, file.size_bytes] += 1
        return open_file(file, *arguments)

    for module in ("worker", "looks"):
        monkeypatch.setattr(f"tokenblend.selection.{module}.open_file", counted)
    return counts


ONE_WORKER = {"backend": lambda: InThisProcess(1)}


def test_a_stream_is_read_three_times_and_little_more_than_the_sample_is_tokenized(project, readings):
    data = write_shards(project, [rows := prose("a", 5000)])
    taken = project.source(data, max_samples=2000, validation={"documents": 50}, **ONE_WORKER)
    assert readings.total() == 3
    assert taken.chunks_tokenized < 2050 / 5000 * len(jsonl(rows)) / 4096 + 64  # the last round of chunks is whole
    project.run(data, max_samples=1500, validation={"documents": 50}, **ONE_WORKER)
    assert readings.total() == 3


def test_quick_reads_a_head_only_a_few_times_though_the_rest_compresses_far_better(project, readings):
    data = write_shards(project, [prose("a", 1500) + code("a", 4000)])
    assert project.source(data, max_samples=4000, sampling="quick", **ONE_WORKER).documents == 4000
    assert readings.total() <= 10


@pytest.mark.slow
def test_duplicates_do_not_have_a_stream_read_over_and_over(project, readings):
    data = write_shards(project, [random.Random(0).sample(prose("a", 1200) * 10, 12_000)])
    assert project.source(data, max_samples=1199, dedup="exact", **ONE_WORKER).documents == 1199
    assert readings.total() <= 6


@pytest.mark.slow
def test_only_the_chosen_of_many_streams_are_read_and_plan_foretells_it(project, readings):
    data = write_shards(project, [prose(number, 40) for number in range(750)])
    for documents, files in ((300, 250), (15_000, 500)):
        planned = tokenblend.plan(project.blend(data, max_samples=documents)).bytes_to_read
        readings.clear()
        project.run(data, max_samples=documents)
        assert len(readings) == pytest.approx(files, rel=0.15) and max(readings.values()) <= 2
        assert planned == pytest.approx(sum(size for _, size in readings), rel=0.05)
        assert tokenblend.plan(project.blend(data, max_samples=documents // 2)).bytes_to_read == 0


@pytest.mark.parametrize(
    ("files", "rows", "kind"), [(1, 6000, "jsonl.zst"), (70, 100, "jsonl.zst"), (3, 2000, "parquet")]
)
def test_two_sources_with_their_rows_in_opposite_order_get_equal_weights_by_size(project, files, rows, kind):
    shards = halves(files, rows)
    sources = [
        {"path": write_shards(project, [shard[::step] for shard in shards], kind, name), "weight": None}
        for name, step in (("forward", 1), ("backward", -1))
    ]
    planned = tokenblend.plan(project.blend(*sources, target_tokens=10_000)).sources
    assert [source.available_tokens for source in planned] == pytest.approx([true_tokens(shards)] * 2, rel=0.05)
    assert [source.cap for source in project.run(*sources, target_tokens=10_000).sources] == pytest.approx(
        [5000, 5000], rel=0.03
    )


def test_simulate_tokens_repeats_a_sorted_source_as_often_as_the_long_run_would(project):
    shards = halves(70)
    tokens = true_tokens(shards)
    source = project.source(write_shards(project, shards), target_tokens=60_000, simulate_tokens=3 * tokens)
    assert source.epochs == pytest.approx(3, rel=0.05)


@pytest.mark.slow
def test_an_estimate_holds_for_files_that_differ_in_kind_and_depends_on_the_input_alone(project):
    kinds = random.Random(0).sample([prose, code] * 100, 200)
    shards = [kind(number, 39) + texts(1, f"end {number}", 400) for number, kind in enumerate(kinds)]
    data = str(project.root / write_shards(project, shards))
    [fresh] = tokenblend.plan(project.blend(data)).sources
    used = project.another("used")
    before = digest(used.run(data, max_samples=300))
    assert tokenblend.plan(used.blend(data)).sources[0].available_tokens == fresh.available_tokens
    assert fresh.available_tokens == pytest.approx(true_tokens(shards), rel=0.1)
    assert digest(project.run(data, max_samples=300)) == before


def test_an_estimate_of_like_files_reads_few_of_them_once(project, readings):
    tokenblend.plan(project.blend(write_shards(project, [prose(number, 100) for number in range(100)])))
    assert 16 <= len(readings) == readings.total() <= 32


def test_a_filter_on_a_field_that_only_the_end_of_a_stream_has_is_not_taken_for_a_mistake(project):
    rows = [{"text": text, "score": 3 if number > 5000 else None} for number, text in enumerate(prose("a", 6000))]
    source = project.source({"path": project.write("a.jsonl.zst", as_zstd(rows)), "where": "score > 2"})
    assert source.documents == 999
