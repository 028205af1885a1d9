"""Exports in parallel: resuming, unfinished work, damaged input, and the order at any size of job."""

import errno
import io
import itertools
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support import EOS, InThisProcess, ids_of, loopback, texts
from support.trainers import llmc_tokens
from tokenblend.export import shards as export_worker
from tokenblend.export.formats.format import all_formats
from tokenblend.export.sharding import ShardRule, shard_extents
from tokenblend.export.shuffle import BLOCK, Spilled, shuffled
from tokenblend.fs.folder import Folder
from tokenblend.hashing import scramble
from tokenblend.limits import LIMITS
from tokenblend.store.layout import Store
from tokenblend.tools.gc import Policy, collect
from tokenblend.tools.verify import verify

s3, only_loopback = loopback.s3, loopback.only_loopback

OPTIONS = {
    "llmc": {"shard_tokens": 3001},
    "llmq": {"shard_tokens": 3001, "pad_to": 24},
    "packed_parquet": {"seq_length": 24},
    "hf": {"seq_length": 24, "pack": True},
    "nanotron": {"shard_tokens": 3001},
    "olmo_core": {"shard_tokens": 3001},
}


def run(project, format, attempt=False, **keys):
    rows = [{"q": text, "a": "Yes."} for text in texts(200, "pair", words=12)]
    pairs = {
        "path": str(project.root / "pairs.jsonl"),
        "prompt_field": "q",
        "response_field": "a",
        "overlong": "truncate",
    }
    if not Path(pairs["path"]).exists():
        project.write("pairs.jsonl", rows)
        project.write("a.jsonl", texts(200))
    keys |= {"outputs": {format: OPTIONS[format]}, "target_tokens": 20_000, "validation": {"documents": 3}}
    return (project.attempt if attempt else project.run)(pairs, project.root / "a.jsonl", **keys)


def contents(folder):
    return {file.name: Folder(str(folder)).read(file.name) for file in Folder(str(folder)).files()}


class Writes:
    """Notes the shards that workers begin, and lets the disk fill up at one of them."""

    def __init__(self, monkeypatch):
        self.begun, self.failing = [], None
        for format in all_formats().values():
            monkeypatch.setattr(format, "write", self.noting(format.write))
        monkeypatch.setattr(LIMITS, "packing_tokens", 1)
        monkeypatch.setattr(LIMITS, "packings_per_file", 1)

    def noting(self, real):
        def write(format, export, extent, rows):
            if len(self.begun) == self.failing:
                raise OSError(errno.ENOSPC, "No space left on device")
            self.begun.append((export.split, {source.name for source in export.sources}, extent.number))
            return real(format, export, extent, rows)

        return write

    def of(self, call, failing=None):
        self.begun, self.failing = [], failing
        assert call().status == ("complete" if failing is None else "failed")
        return self.begun


@pytest.fixture
def writes(monkeypatch):
    return Writes(monkeypatch)


@pytest.mark.parametrize("format", OPTIONS)
def test_a_failed_export_goes_on_with_the_missing_shards(project, writes, format):
    every = writes.of(lambda: run(project, format))
    [folder] = project.store.glob("exports/*")
    whole = contents(folder)
    for done in (folder, project.out):
        shutil.rmtree(done)

    assert writes.of(lambda: run(project, format, attempt=True), failing=3) == every[:3]
    assert not (folder / "manifest.json").exists() and not (project.out / "current").exists()
    lost = sorted(name for name in contents(folder) if not name.startswith("shard-"))[0]
    (folder / lost).write_bytes(whole[lost][::-1])
    assert writes.of(lambda: run(project, format)) == [every[0], *every[3:]]
    assert contents(folder) == whole and not verify(str(project.out)).problems


@pytest.mark.slow
def test_force_writes_the_shards_of_an_unfinished_export_again(project, writes):
    begun = writes.of(lambda: run(project, "llmc", attempt=True), failing=3)
    assert writes.of(lambda: run(project, "llmc", force=True))[:3] == begun


def test_gc_frees_an_unfinished_export(project, writes):
    run(project, "llmq")
    [published] = project.store.glob("exports/*")
    writes.of(lambda: run(project, "nanotron", attempt=True), failing=2)
    assert collect(Store(Folder(str(project.store))), Policy(delete=True)).files["exports"] == 2 * 4
    assert list(project.store.glob("exports/*")) == [published]


@pytest.mark.slow
def test_an_export_on_s3_goes_on_after_a_failed_upload(project, s3, writes):
    run(project, "llmq")
    keys = {"store": loopback.seeded(project, "s3://bucket/store"), "output_dir": "remote"}
    fault = s3.fail(r"PUT .*/exports/.*train-002\.bin", 403, loopback.ALWAYS)
    assert run(project, "llmq", attempt=True, **keys).status == "failed"
    fault.times = 0
    begun = writes.of(lambda: run(project, "llmq", **keys))
    assert begun == [("train", {"pairs", "a"}, number) for number in range(2, 8)]
    assert contents(project.root / "remote/current/llmq") == contents(project.out / "current/llmq")


@pytest.mark.parametrize("pattern", ["train-*.bin", "train-*.idx", "train-*.mask", "valid-*.bin"])
def test_a_damaged_merged_file_is_named_and_not_exported(project, caplog, pattern):
    run(project, "llmq")
    expected = contents(project.out / "current/llmq")
    shutil.rmtree(project.store / "exports")
    [path] = project.store.glob(f"merged/pairs*/*/*/{pattern}")
    data = bytearray(path.read_bytes())
    data[len(data) // 4] ^= 1
    path.write_bytes(data)
    result = run(project, "llmq", output_dir="again")
    assert f"{path} fails its checksum" in caplog.text and not any(one.chunks_tokenized for one in result.sources)
    assert contents(project.root / "again/current/llmq") == expected
    assert not verify(str(project.root / "again")).problems


def test_blocks_that_lie_across_pieces_and_parts_keep_the_order(project, small_chunks, monkeypatch):
    monkeypatch.setattr(LIMITS, "part_bytes", 60_000)
    data, found = project.write("a.jsonl", texts(2000)), []
    for pieces in (1000, 1):
        monkeypatch.setattr(LIMITS, "survey_job_pieces", pieces)
        [source] = project.run(data, outputs=["llmc"], output_dir=f"out{pieces}").sources
        found.append(llmc_tokens(project.root / f"out{pieces}/current/llmc/blend_train_000001.bin"))
        shutil.rmtree(project.store / "exports")
    documents = [list(ids) for is_end, ids in itertools.groupby(found[0], EOS.__eq__) if not is_end]
    assert len(source.train) > 1 and found[0] == found[1]
    assert sorted(documents) == sorted(ids[:-1] for ids in ids_of(source))


def test_the_shards_are_shared_among_jobs(project, monkeypatch):
    class Counting(InThisProcess):
        def submit(self, function, *arguments, preload=None):
            jobs.extend(job for job in arguments if isinstance(job, export_worker.ShardJob))
            return super().submit(function, *arguments)

    jobs = []
    monkeypatch.setattr(LIMITS, "export_job_tokens", 6000)
    run(project, "llmc", backend=Counting)
    assert [[extent.number for extent in job.reader.extents] for job in jobs] == [[0, 1], [2, 3], [4, 5], [6], [0]]


@given(st.integers(1, 300), st.integers(1, 40), st.integers(0, 2**64 - 1))
def test_blocks_that_do_not_fit_in_memory_get_the_same_order(count, held, seed):
    blocks = np.zeros(count, BLOCK)
    blocks["first"] = range(count)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LIMITS, "blocks_sorted_at_once", 70)
        found = np.concatenate(list(shuffled(Spilled.of(io.BytesIO(), BLOCK, [blocks]), seed, held, io.BytesIO())))
    assert found["first"].tolist() == np.argsort(scramble(seed, count)).tolist()


@given(st.lists(st.lists(st.integers(0, 30), max_size=5), max_size=8), st.integers(1, 20))
def test_shards_cut_at_a_count_hold_every_token_once(blocks, shard_tokens):
    sizes = [size for block in blocks for size in block]
    tokens = [(document, at) for document, size in enumerate(sizes) for at in range(size)]
    extents = list(
        shard_extents((np.array(block, np.int32) for block in blocks), ShardRule(shard_tokens, splits_documents=True))
    )
    held = [[one for one in tokens if extent.first <= one[0] < extent.stop + extent.splits_last] for extent in extents]
    assert [
        token for extent, own in zip(extents, held, strict=True) for token in own[extent.skip_tokens :][: extent.tokens]
    ] == tokens
    assert [number for extent in extents for number in range(extent.first, extent.stop)] == list(range(len(sizes)))
    assert all(extent.tokens == shard_tokens for extent in extents[:-1])
    assert min(len(tokens), shard_tokens // 2) <= extents[-1].tokens < shard_tokens + max(shard_tokens // 2, 1)
