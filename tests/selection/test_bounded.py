"""What the driver keeps of each chunk: spilling it changes nothing, and a source loads only its own memos."""

import gzip

import pytest

from support import jsonl, texts
from tokenblend.fs.folder import Folder
from tokenblend.hashing import key_of
from tokenblend.limits import LIMITS
from tokenblend.run.chunk_counts import ChunkCounts
from tokenblend.selection.file_memo import RangeMemo, SourceMemo
from tokenblend.selection.jobs import ChunkMemo
from tokenblend.sources.files import InputFile
from tokenblend.sources.segments import Layout


def input_file(name, stamp="1"):
    return InputFile(f"/data/{name}", name, 3 * LIMITS.chunk_bytes, stamp)


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("sampling", ["quick", "spread"])
def test_spilling_everything_gives_the_same_entries(project, monkeypatch, sampling):
    project.write("data/a.jsonl", texts(900, "a", words=12))
    project.write("data/b.jsonl.gz", gzip.compress(jsonl(texts(900, "b", words=12) + texts(50, "a", words=12))))
    keys = {"sampling": sampling, "target_tokens": 12_000, "dedup": "exact", "validation": {"fraction": 0.05}}

    def entries(store):
        [source] = project.run("data", store=store, **keys).sources
        [record] = project.manifest()["sources"]
        return source.chunks_tokenized, [record[name] for name in ("tokenized", "origins", "merged", "train", "valid")]

    held = entries("tokenblend-store")
    project.tokenizers.seed(project.root / "other")
    monkeypatch.setattr(LIMITS, "memo_file_items", 3)
    monkeypatch.setattr(LIMITS, "recent_chunk_keys", 3)
    monkeypatch.setattr(LIMITS, "disk_table_held_bytes", 700)
    assert entries("other") == held


def test_sources_whose_paths_end_alike_load_only_their_own_memos(project, monkeypatch):
    languages = ["de", "en", "fr"]
    for language in languages:
        project.write(f"lang/{language}/train/a.jsonl", texts(50, language))
    project.run({"name": "lang", "path": "lang/{each}/train", "each": languages})
    loaded, load = [], SourceMemo._load
    monkeypatch.setattr(SourceMemo, "_load", lambda *arguments: (loaded.append(arguments[1]), load(*arguments)))
    # Another glob for the same files finds the same memos.
    monkeypatch.setattr("tokenblend.selection.worker.open_file", None)
    project.run({"name": "lang", "path": "lang/{each}/train/*.jsonl", "each": languages}, target_tokens=300)
    assert set(loaded) == {0}  # the number of a source's one file; another source's has none


def test_compacting_keeps_each_files_latest_memos_once(tmp_path):
    folder, own, other = Folder(str(tmp_path)), input_file("own"), input_file("other", "2")

    def note(file, segment, memo=None):
        memo = memo or SourceMemo(folder, [file])
        with memo.saved_afterwards():
            memo.add_layout(file, Layout("jsonl"))
            memo.add_range(file, 1, RangeMemo({segment: ChunkMemo(f"{file.name}{segment}", 1, None)}))

    def keys(file):
        return sorted(chunk.key for chunk in SourceMemo(folder, [file]).chunks(file))

    note(input_file("other", "1"), 9)
    assert SourceMemo(folder, [other]).has_outdated(other)
    for segment in range(4):
        note(other, segment)
        note(own, segment)
    ranks = [SourceMemo(folder, [own]) for _ in range(2)]
    for segment, memo in enumerate(ranks, 4):
        note(own, segment, memo)
    assert len(folder.files()) == len(ranks)
    assert keys(own) == [f"own{segment}" for segment in range(6)]
    assert keys(other) == [f"other{segment}" for segment in range(4)]
    assert SourceMemo(folder, [other]).layout(other) == Layout("jsonl")
    assert keys(input_file("other", "1")) == []


def test_a_file_that_is_listed_with_two_stamps_has_two_memos(tmp_path):
    files = [input_file("a", "1"), input_file("a", "2"), input_file("a", "1")]
    memo = SourceMemo(Folder(str(tmp_path)), files)
    memo.add_layout(files[1], Layout("csv"))
    memo.add_layout(files[2], Layout("jsonl"))
    assert [memo.layout(file).format for file in files] == ["jsonl", "csv", "jsonl"]


def test_a_chunk_counts_once_however_often_it_is_used(monkeypatch):
    monkeypatch.setattr(LIMITS, "recent_chunk_keys", 7)
    counts = ChunkCounts()
    for number in [*range(100), *range(50, 120)]:
        counts.note(key_of(number), is_new=number % 4 == 0)
    assert (len(counts.seen), len(counts.tokenized), counts.reused) == (120, 30, 90)
    assert [number for number in range(130) if key_of(number) in counts.tokenized] == list(range(0, 120, 4))
