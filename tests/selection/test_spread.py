"""Representative and stable: the sample order."""

import gzip
import hashlib
import io
import random
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tokenblend
from support import SMOL, digest, jsonl, texts, texts_of
from tokenblend.limits import LIMITS
from tokenblend.sources.readers import streams
from tokenblend.sources.readers.streams import zstd

pytestmark = pytest.mark.usefixtures("small_chunks")
TOPICS, ROWS = 10, 12_000
SORTED = [text for topic in range(TOPICS) for text in texts(ROWS // TOPICS, f"t{topic}", words=12)]


def parquet(rows):
    pq.write_table(pa.table({"text": rows}), buffer := io.BytesIO(), row_group_size=3000)
    return buffer.getvalue()


def thirds(save, suffix):
    return {f"{n}.jsonl.{suffix}": save(jsonl(SORTED[n * ROWS // 3 : (n + 1) * ROWS // 3])) for n in range(3)}


LAYOUTS = {
    "jsonl": lambda: {"a.jsonl": jsonl(SORTED)},
    "large row groups": lambda: {"a.parquet": parquet(SORTED)},
    "one zstd file": lambda: {"a.jsonl.zst": zstd.compress(jsonl(SORTED))},
    "three gzip files": lambda: thirds(gzip.compress, "gz"),
    "numbered shards": lambda: {f"{n:03d}-of-200.jsonl": jsonl(SORTED[n * 60 : (n + 1) * 60]) for n in range(200)},
}


def write_layout(project, name):
    for file, content in LAYOUTS[name]().items():
        project.write(f"data/{file}", content)
    return "data"


def distance(sample):
    """The total variation distance of a sample's topics from the source's."""
    counts = Counter(text.split()[0] for text in sample)
    return sum(abs(counts[f"t{topic}"] / len(sample) - 1 / TOPICS) for topic in range(TOPICS)) / 2


def as_by_chance(size):
    rng = random.Random(size)
    return np.mean([distance(rng.sample(SORTED, size)) for _ in range(20)])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_samples_and_validation_have_the_mix_of_a_sorted_source_and_nest(project, layout):
    data, samples = write_layout(project, layout), []
    for documents in (120, 1200, 5000):
        result = project.run(data, max_samples=documents, validation={"documents": 300})
        samples.append(texts_of(result.sources[0]))
        assert len(samples[-1]) == documents
    for sample in (*samples, texts_of(result.sources[0], "valid")):
        assert distance(sample) < as_by_chance(len(sample)) + 0.1
    assert set(samples[0]) < set(samples[1]) < set(samples[2]) < set(SORTED)


RELEASED = {
    "jsonl": "c4e5214151b1e7c3",
    "large row groups": "6e91482ac84f7e88",
    "one zstd file": "e285e934f14223d6",
    "three gzip files": "92c45306e2d88cb9",
    "numbered shards": "908ecba2e87a56b4",
}


@pytest.mark.parametrize("layout", RELEASED)
def test_a_blend_takes_the_documents_that_it_took_in_earlier_releases(project, layout):
    """Users' validation sets rest on this."""
    source = project.source(write_layout(project, layout), max_samples=4000, validation={"documents": 300})
    taken = "".join(texts_of(source) + texts_of(source, "valid"))
    assert hashlib.sha256(taken.encode()).hexdigest()[:16] == RELEASED[layout]


@pytest.mark.parametrize(("layout", "topics"), [("one zstd file", {0}), ("large row groups", {0, 2, 3, 5, 7, 8})])
def test_quick_reads_the_heads_of_streams_and_row_groups(project, layout, topics):
    data = write_layout(project, layout)
    small, large = (texts_of(project.source(data, max_samples=count, sampling="quick")) for count in (20, 6000))
    assert {int(text[1]) for text in small} <= topics and set(small) < set(large)
    assert texts_of(project.source(data, max_samples=2 * ROWS, sampling="quick")) == SORTED


def test_quick_changes_nothing_where_any_chunk_can_be_read(project):
    data = write_layout(project, "jsonl")
    assert digest(project.run(data, max_samples=500, sampling="quick")) == digest(project.run(data, max_samples=500))


@pytest.mark.parametrize("sampling", ["spread", "quick"])
def test_many_streams_give_their_true_share_however_well_they_compress(project, monkeypatch, sampling):
    read = streams._SmallReads.readinto  # a decompressor's reads must shrink with the chunks
    monkeypatch.setattr(streams._SmallReads, "readinto", lambda self, buffer: read(self, memoryview(buffer)[:16]))
    monkeypatch.setattr(LIMITS, "smallest_sample_chunks", 8)
    monkeypatch.setattr(LIMITS, "small_file_bytes", 0)
    for number in range(24):
        rows = texts(600, f"prose {number}", words=12)
        if number % 2:
            rows = [f"code {number} {n} " + "x = f(x) + 1; " * 7 for n in range(600)]
        project.write(f"data/{number:02d}.jsonl.gz", gzip.compress(jsonl(rows), mtime=0))
    source = project.source("data", max_samples=24 * 300, sampling=sampling)
    assert source.unread_bytes > 0
    assert np.mean([text.startswith("code") for text in texts_of(source)]) == pytest.approx(0.5, abs=0.03)


def test_a_small_sample_tokenizes_64_chunks_and_plan_foretells_it(project):
    blend = project.blend(write_layout(project, "jsonl"), target_tokens=500)
    planned = tokenblend.plan(blend).bytes_to_read
    source = project.source("data", target_tokens=500)
    assert source.chunks_tokenized == 64 and planned == pytest.approx(64 * 4096, rel=0.01)


def test_plan_counts_what_is_read_on_the_way_to_the_chosen_chunks(project):
    for layout in ("large row groups", "one zstd file"):
        own = project.another(layout)
        [source] = tokenblend.plan(own.blend(write_layout(own, layout), target_tokens=500)).sources
        assert source.bytes_to_read > 0.9 * source.input_bytes


@pytest.mark.parametrize("layout", ["jsonl", "one zstd file"])
def test_deleting_a_row_changes_few_documents_of_a_sample(project, layout):
    """Each cut moves by a row. A real chunk has hundreds of rows, and one of these about 35."""
    save, name = {"jsonl": (bytes, "a.jsonl"), "one zstd file": (zstd.compress, "a.jsonl.zst")}[layout]
    before, after = (
        set(texts_of(project.source(project.write(name, save(jsonl(rows))), max_samples=1000)))
        for rows in (SORTED, SORTED[1:])
    )
    assert len(before - after) < 60


def test_a_validation_fraction_is_moved_by_no_tokenizer_or_option(project):
    data, keys = project.write("a.jsonl", texts(1000)), {"validation": {"fraction": 0.1}}

    def held_out(tokenizer=None, **more):
        source = project.source(data, **keys, **more, **({"tokenizer": tokenizer} if tokenizer else {}))
        return [text.split()[1] for text in texts_of(source, "valid", *([tokenizer] if tokenizer else []))]

    assert 70 < len(first := held_out()) < 130
    assert held_out(max_document_tokens=8) == held_out(SMOL) == held_out(seed=7, target_tokens=100) == first


def test_an_output_folder_does_not_remember_its_sampling(project):
    path = project.write("a.jsonl.zst", zstd.compress(jsonl(texts(300))))
    fresh = project.another("fresh").run(path, target_tokens=500)
    assert project.run(path, target_tokens=500, sampling="quick").content_id != fresh.content_id
    assert project.run(path, target_tokens=500).content_id == fresh.content_id
