"""Token shards as sources, and `tokenblend merge`."""

import json
import shutil
import struct

import numpy as np
import pytest

from support import CASES, EOS, GPT2, SMOL, digest, expected_ids, ids_of, read_prefix, texts

DOCUMENTS = expected_ids([*texts(400), "long " * 9000, *texts(20, "after")])
STREAM = [token for ids in DOCUMENTS for token in (EOS, *ids[:-1])]
SHARDS = {"path": "shards/train_*.bin", "format": "llmc"}


def shard(tokens, magic=20240520, version=1, dtype="<u2"):
    return struct.pack("<4i", magic, version, len(tokens), 99).ljust(1024, b"\0") + np.array(tokens, dtype).tobytes()


def write_shards(project, stream=STREAM, size=2500, **header):
    """Numbered without padding, so that 10 sorts before 2."""
    for number, start in enumerate(range(0, len(stream), size), 1):
        project.write(f"shards/train_{number}.bin", shard(stream[start : start + size], **header))


@pytest.mark.parametrize("header", [{}, {"magic": 20240801, "version": 7, "dtype": "<u4"}])
def test_shards_are_split_back_into_documents_across_their_edges(project, small_chunks, header):
    write_shards(project, **header)
    source = SHARDS | ({"tokenized_with": project.tokenizers.folder(GPT2)} if header else {})
    assert ids_of(project.source(source)) == DOCUMENTS
    sample = project.source(source, target_tokens=2000, validation={"documents": 5})
    assert sample.chunks_tokenized == 0 and all(ids in DOCUMENTS for ids in ids_of(sample) + ids_of(sample, "valid"))


def test_a_shard_limit_and_a_first_shard_that_starts_inside_a_document(project):
    write_shards(project, STREAM[5:])
    found = ids_of(project.source(SHARDS, max_shards=2))
    assert found[0] == DOCUMENTS[0][4:] and found[1:-1] == DOCUMENTS[1 : len(found) - 1]
    assert sum(map(len, found)) == 5001


def test_a_changed_next_shard_changes_the_document_that_runs_into_it(project):
    for ending in (7, 8):
        project.write("shards/train_2.bin", shard([ending, EOS, 9]))
        if ending == 7:
            project.write("shards/train_1.bin", shard([EOS, 5, 6]))
        assert ids_of(project.source(SHARDS)) == [[5, 6, ending, EOS], [9, EOS]]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("train_2.bin", shard([EOS, 1], magic=1), "is not an llm.c shard"),
        ("train_2.bin", shard([EOS, 1], version=7), "has version 7"),
        ("train_2.bin", shard([EOS, 1])[:-1], "where its header implies 1,028"),
        ("train_2.bin", shard([EOS, 1]) + b"\0\0", "where its header implies 1,028"),
        ("train_2.bin", shard([EOS, 60_000]), "holds the token id 60000"),
        ("train_2.bin", shard([EOS, 1], 20240801, 7, "<u4"), "Add `tokenized_with`"),
        ("train_3.bin", shard([EOS, 1]), "Shard number 2 is missing"),
        ("train_1.bin", shard([1, 2, 3]), "has no document delimiter"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_faulty_shard_is_named(project, name, content, message):
    project.write("shards/train_1.bin", shard([EOS, 5, 6]))
    project.write(f"shards/{name}", content)
    error = project.error(SHARDS)
    assert message in error and name in error


def test_the_vocabulary_must_match(project):
    write_shards(project)
    assert "another vocabulary" in project.error(SHARDS, tokenizer=SMOL)
    assert "another vocabulary" in project.error(SHARDS | {"tokenized_with": project.tokenizers.folder(SMOL)})
    assert "Add `format: llmc`" in project.error("shards")


def test_a_megatron_prefix_as_a_source(project, small_chunks):
    first = project.run(project.write("a.jsonl", texts(500)))
    [prefix], other = first.sources[0].train, project.another("other")
    keys = {"format": "megatron", "tokenized_with": project.tokenizers.folder(GPT2)}
    for path in (prefix, f"{prefix}.bin", f"{prefix}.*", prefix.rpartition("/")[0]):
        assert digest(other.run({"path": path, **keys})) == digest(first)
    assert 1000 <= other.source({"path": prefix, **keys}, target_tokens=1000).tokens < 1100
    for suffix, cut in ((".idx", None), (".bin", -2)):
        other.write(f"cut{suffix}", (project.root / f"{prefix}{suffix}").read_bytes()[:cut])
    assert "cut off" in other.error({"path": "cut", **keys})


def test_merge_joins_prefixes_in_the_order_given(project):
    a = project.source(project.write("a.jsonl", texts(30))).train[0]
    b = project.source(CASES / "megatron_vector.jsonl", compat="megatron").train[0]
    assert project.cli("merge", b, f"{a}.bin", f"{a}.idx", "--output", "joined/qwen2.5_train").returncode == 0
    assert read_prefix(project.root / "joined/qwen2.5_train") == read_prefix(b) + read_prefix(a)
    boundaries = np.frombuffer((project.root / "joined/qwen2.5_train.idx").read_bytes()[-8 * 36 :], "<i8")
    assert boundaries.tolist() == [0, 1, 1, *range(2, 35)]
    again = project.cli("merge", a, "--output", "joined/qwen2.5_train")
    assert again.returncode == 2 and "Choose a new --output" in again.stderr
    assert project.cli("merge", a, "nothing", "--output", "joined/b").returncode == 1
    assert len(list((project.root / "joined").iterdir())) == 2


@pytest.mark.slow
def test_shards_are_split_at_their_own_tokenizers_end_token(project):
    instruct = project.tokenizers.folder(SMOL)
    config = shutil.copytree(instruct, project.root / "base") / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"eos_token": "<|endoftext|>"}))
    project.write("shards/train_1.bin", shard([0, 50, 2, 51, 0, 52]))
    source = project.source(SHARDS | {"tokenized_with": "base"}, tokenizer=SMOL)
    assert ids_of(source) == [[50, 2, 51, 2], [52, 2]]


def test_a_validation_prefix_inside_the_sources_folder(project):
    first = project.source(project.write("a.jsonl", texts(20)), validation={"documents": 3})
    keys = {"format": "megatron", "tokenized_with": project.tokenizers.folder(GPT2)}
    folder = first.train[0].rpartition("/")[0]
    again = project.another("other").source({"path": folder, "validation": {"path": first.valid[0]}, **keys})
    assert (ids_of(again), ids_of(again, "valid")) == (ids_of(first), ids_of(first, "valid"))
