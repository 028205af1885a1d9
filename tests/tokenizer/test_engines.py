"""Runs whole blends through each engine."""

import json
import unicodedata

import numpy as np
import pytest
from transformers import ByT5Tokenizer, LlamaTokenizer

from support import digest, expected_ids, ids_of, reference, texts
from tokenblend import BlendFileError
from tokenblend.documents.tokenizer import engines
from tokenblend.documents.tokenizer.pinning import pin_tokenizer
from tokenblend.fs.folder import Folder
from tokenblend.store.layout import Store


def byte_level():
    return json.loads(reference().backend_tokenizer.to_str()) | {"post_processor": None}


def like_llama2():
    merges = [("\u2581", "d"), ("o", "c"), ("\u2581d", "oc"), ("e", "r")]
    tokens = [
        "<unk>",
        "<s>",
        "</s>",
        *(f"<0x{byte:02X}>" for byte in range(256)),
        *"\u2581docer",
        *map("".join, merges),
    ]
    return LlamaTokenizer(vocab={token: id for id, token in enumerate(tokens)}, merges=merges, add_bos_token=True)


@pytest.mark.parametrize(
    ("make", "engine"),
    [(like_llama2, "gigatoken"), pytest.param(ByT5Tokenizer, "transformers", marks=pytest.mark.slow)],
)
def test_exact_from_end_to_end(project, make, engine):
    tokenizer, documents, folder = make(), [*texts(20), " lead", "a</s>b"], str(project.root / "tokenizer")
    tokenizer.save_pretrained(folder)
    source = project.source(project.write("a.jsonl", documents), tokenizer=folder)
    start = [tokenizer.bos_token_id] if engine == "gigatoken" else []
    bodies = [tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True) for text in documents]
    assert ids_of(source) == [[*start, *body, tokenizer.eos_token_id] for body in bodies]
    assert pin_tokenizer(folder, Store(Folder(str(project.store))), False).tokenizer.engine == engine


@pytest.mark.slow
@pytest.mark.parametrize(("added", "code"), [(65_536 - 50_257, 8), (65_537 - 50_257, 4)])
def test_the_dtype_follows_the_highest_id_added_tokens_included(project, added, code):
    structure = byte_level()
    structure["added_tokens"] += [
        structure["added_tokens"][0] | {"id": 50_257 + n, "content": f"<x{n}>", "special": False} for n in range(added)
    ]
    path = project.write("big/tokenizer.json", json.dumps(structure).encode())
    source = project.source(project.write("a.jsonl", [f"<x{added - 1}>"]), tokenizer=path, eod_token="<|endoftext|>")
    assert ids_of(source) == [[50_256 + added, 50_256]]
    assert (project.root / f"{source.train[0]}.idx").read_bytes()[17] == code


@pytest.mark.slow
def test_a_mask_is_right_when_the_normalizer_changes_the_text(project):
    path = project.write("qwen/tokenizer.json", json.dumps(byte_level() | {"normalizer": {"type": "NFC"}}).encode())
    rows = [{"q": unicodedata.normalize("NFD", "é" * 9), "a": "answer"}]
    source = project.source(
        project.write("a.jsonl", rows), tokenizer=path, eod_token="<|endoftext|>", prompt_field="q", response_field="a"
    )
    mask = np.fromfile(f"{source.train[0]}.mask", bool)
    assert reference().decode(np.array(ids_of(source)[0])[mask]) == "answer<|endoftext|>"


def test_a_fast_engine_that_is_wrong_fails_the_source_and_the_reference_mends_it(project, monkeypatch):
    data, right = project.write("a.jsonl", texts(50)), engines.Fastokens.encode
    monkeypatch.setattr(
        engines.Fastokens, "encode", lambda *arguments: (right(*arguments)[0] ^ 1, right(*arguments)[1])
    )
    monkeypatch.setattr(
        "tokenblend.selection.chunk_maker._unchecked_bytes", 1 << 30
    )  # the next chunk is checked, and no other
    assert "`engine: reference`" in project.error(data)
    unnoticed = project.run(data)
    mended = project.run(data, engine="reference")
    assert ids_of(mended.sources[0]) == expected_ids(texts(50))
    assert mended.sources[0].train != unnoticed.sources[0].train and digest(mended) != digest(unnoticed)


@pytest.mark.slow
def test_a_tokenizers_own_code_runs_only_when_asked_for(project, monkeypatch):
    monkeypatch.setenv("HF_MODULES_CACHE", str(project.root / "modules"))
    code = "from transformers import ByT5Tokenizer\nclass Own(ByT5Tokenizer): pass\n"
    code += f"open({str(project.root / 'ran')!r}, 'w').close()\n"
    project.write("own/own.py", code.encode())
    project.write(
        "own/tokenizer_config.json",
        json.dumps({"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}).encode(),
    )
    data, tokenizer = project.write("a.jsonl", ["a"]), str(project.root / "own")
    with pytest.raises(BlendFileError, match="trust_remote_code: true"):
        project.run(data, tokenizer=tokenizer)
    assert not (project.root / "ran").exists()
    assert ids_of(project.source(data, tokenizer=tokenizer, trust_remote_code=True, backend=None)) == [[100, 1]]
    with pytest.raises(BlendFileError, match="trust_remote_code: true"):  # though the store and the cache now hold it
        project.run(data, tokenizer=tokenizer)
