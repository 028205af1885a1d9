"""The ids in samples of `load` and in rows of `hf`, against the texts and against what `exclude` then leaves out."""

import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest

import tokenblend
from support import expected_ids, texts
from tokenblend import TokenblendError
from tokenblend.limits import LIMITS
from tokenblend.store.prefixes import Index, write_document_index
from tokenblend.tools.copy import copy
from tokenblend.tools.trace import Version, trace_document

TEXTS = texts(150)


def tokens_in_load(folder):
    tokens = {}
    for sample in tokenblend.load(folder, seq_length=64):
        is_text = sample["labels"] != -100
        for id, token in zip(sample["document_ids"][is_text], sample["input_ids"][is_text], strict=True):
            tokens.setdefault(f"{id:016x}", []).append(token)
    return {id: sorted(own) for id, own in tokens.items()}


def tokens_in_hf(folder):
    tokens = {}
    for row in pq.read_table(folder / "current/hf").to_pylist():
        ids = np.repeat(row["id"], row.get("seq_lengths", len(row["input_ids"])))
        for id, token in zip(ids.tolist(), row["input_ids"], strict=True):
            tokens.setdefault(id, []).append(token)
    return {id: sorted(own) for id, own in tokens.items()}


@pytest.mark.parametrize("pack", [False, True])
def test_every_token_has_the_id_of_its_document_with_empty_and_split_ones_in_many_parts(
    project, small_chunks, monkeypatch, pack
):
    monkeypatch.setattr(LIMITS, "part_bytes", 6000)
    monkeypatch.setattr(LIMITS, "origins_file_chunks", 2)
    rows = [*TEXTS[:40], "", "", *TEXTS[40:]]
    keys = {"keep_empty": True, "append_eod": False, "max_document_tokens": 40, "overlong": "split"} if pack else {}
    result = project.run(project.write("a.jsonl", rows), outputs={"hf": {"pack": pack, "seq_length": 64}}, **keys)
    assert len(result.sources[0].train) > 1
    version, expected = Version.open(str(project.out)), {}
    for number in range(result.sources[0].documents):
        [traced] = trace_document(version, "a", "train", number).samples[0].documents
        if text := rows[traced.row - 1]:
            expected[traced.id] = sorted(expected_ids([text])[0][: -1 if pack else None])
    assert len(expected) == 150 and tokens_in_hf(project.out) == expected

    copy(str(project.out), str(project.root / "copy"))
    shutil.rmtree(project.store)
    assert tokens_in_load(project.root / "copy") == expected


def test_exclude_takes_them(project):
    data = project.write("a.jsonl", TEXTS)
    project.run(data)
    before = tokens_in_load(project.out)
    id = max(before)  # its highest bit is set
    project.run(data, exclude=[id])
    assert before.keys() - tokens_in_load(project.out).keys() == {id}


def test_other_texts_with_the_same_tokens_get_their_own_ids(project):
    found = []
    for ending in (" a", " b"):
        project.run(project.write("a.jsonl", [text + ending for text in TEXTS]), outputs=["hf"], max_document_tokens=6)
        found.append(tokens_in_hf(project.out))
    assert list(found[0].values()) == list(found[1].values()) and not found[0].keys() & found[1].keys()


@pytest.mark.parametrize("is_deleted", [False, True])
def test_damaged_origins_stop_load_and_are_made_again_for_an_export(project, is_deleted):
    data = project.write("a.jsonl", TEXTS)
    project.run(data)
    expected = tokens_in_load(project.out)
    [block] = project.store.glob("origins/*/train-*")
    if is_deleted:
        block.unlink()
    else:
        block.write_bytes(block.read_bytes()[:-999] + bytes(999))
    with pytest.raises(TokenblendError, match="train-00000"):
        tokenblend.load(project.out, seq_length=64)
    project.run(data, outputs=["hf"])
    assert tokens_in_hf(project.out) == expected


def test_sequences_find_their_documents_in_a_large_index(tmp_path):
    counts = np.random.default_rng(0).integers(0, 3, 400_000)
    with open(tmp_path / "a.idx", "wb") as file:
        write_document_index(file, "<u2", lambda: [counts * 4], split_tokens=4)
    data = (tmp_path / "a.idx").read_bytes()
    index, expected = (
        Index.open("a.idx", lambda start, end: data[start:end], len(data)),
        np.arange(400_000).repeat(counts),
    )
    assert (index.documents_with(np.arange(len(expected))[::-1], range(400_000)) == expected[::-1]).all()
