"""Exact: every engine gives the ids of `transformers`."""

import functools
import json
import os
import random
import unicodedata

import numpy as np
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import ByT5Tokenizer, LlamaTokenizer, PreTrainedTokenizerFast

from support import GPT2, ROOT, SMOL, digest, expected_ids, ids_of, reference, texts
from tokenblend import BlendFileError
from tokenblend.fs.folder import Folder
from tokenblend.tokenizer import engines
from tokenblend.tokenizer.structures import LLAMA2_SPACE_RULES, SPLIT_RULES, fast_engine_for

# Planes 4 to 13 are unassigned, and 15 and 16 private: CI samples them, and `make faults` takes every code point.
_STEP = 1 if os.environ.get("EVERY_CODE_POINT") else 97
CODE_POINTS = [*range(0xD800), *range(0xE000, 0x34000), *range(0xE0000, 0xE0200), *range(0x34000, 0x110000, _STEP)]
_BITS = [
    *" \n\t\r\0.'/1aA\u2581\u00e9\u4e2d\u0301\u180e\u00a0\u017f",
    "  ",
    "'s",
    "'LL",
    "the",
    "123",
    "<0x41>",
    "<s>",
    "</s>",
    "<|endoftext|>",
    "<tool>",
]


@functools.cache
def awkward_texts():
    rng = random.Random(0)
    each = [f"a{c}'{c} {c}{c}1{c}\u0301\n" for c in map(chr, CODE_POINTS)]
    mixed = ["".join(rng.choices(_BITS, k=rng.randint(0, 9))) for _ in range(5000)]
    return ["".join(each[start : start + 50]) for start in range(0, len(each), 50)], mixed + texts(50)


def byte_level(rule=None, name=GPT2):
    structure = json.loads(reference(name).backend_tokenizer.to_str()) | {"post_processor": None}
    if rule:
        split = {
            "type": "Split",
            "pattern": {"Regex": SPLIT_RULES.get(rule, rule)},
            "behavior": "Isolated",
            "invert": False,
        }
        structure["pre_tokenizer"] = {
            "type": "Sequence",
            "pretokenizers": [split, structure["pre_tokenizer"] | {"use_regex": False}],
        }
        structure["normalizer"] = {"type": "NFC"} if rule == "qwen2" else None
        structure["model"]["ignore_merges"] = rule != "qwen2"
        structure["added_tokens"][0]["normalized"] = False
        structure["added_tokens"].append(
            structure["added_tokens"][0] | {"id": 50257, "content": "<tool>", "special": False}
        )
    return structure


@functools.cache
def like_llama2():
    """Trained here, with the merges that converting a SentencePiece model gives: every split of a token."""
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    lines = [line for file in sorted((ROOT / "src").rglob("*.py")) for line in file.read_text().splitlines()]
    trained.train_from_iterator(lines + texts(200), trainers.BpeTrainer(vocab_size=3000, show_progress=False))
    learnt = sorted(trained.get_vocab(), key=trained.token_to_id)
    tokens = [
        "<unk>",
        "<s>",
        "</s>",
        *(f"<0x{byte:02X}>" for byte in range(256)),
        *learnt,
        *("\u2581" * n for n in (2, 4, 3)),
    ]
    vocabulary = {token: id for id, token in enumerate(dict.fromkeys(tokens))}
    merges = [(token[:n], token[n:]) for token in list(vocabulary)[259:] for n in range(1, len(token))]
    return LlamaTokenizer(
        vocab=vocabulary, merges=[pair for pair in merges if set(pair) <= vocabulary.keys()], add_bos_token=True
    )


def llama2_structure(rule):
    normalizer, pre_tokenizer = LLAMA2_SPACE_RULES[rule]
    structure = json.loads(like_llama2().backend_tokenizer.to_str())
    return structure | {"normalizer": normalizer, "pre_tokenizer": pre_tokenizer, "post_processor": None}


STRUCTURES = {
    "gpt2": ("fastokens", byte_level),
    "smollm2": ("fastokens", lambda: byte_level(name=SMOL)),
    **{rule: ("fastokens", functools.partial(byte_level, rule)) for rule in SPLIT_RULES},
    **{f"llama2-{rule}": ("gigatoken", functools.partial(llama2_structure, rule)) for rule in LLAMA2_SPACE_RULES},
}


@pytest.mark.parametrize("name", STRUCTURES)
def test_exact_on_every_structure_that_gets_a_fast_engine(tmp_path, name):
    engine_name, structure = STRUCTURES[name][0], STRUCTURES[name][1]()
    assert fast_engine_for(structure) == engine_name
    (tmp_path / "backend.json").write_text(json.dumps(structure))
    engine = engines.ENGINES[engine_name](engines.TokenizerFiles(name, Folder(str(tmp_path))))
    theirs = PreTrainedTokenizerFast(tokenizer_file=str(tmp_path / "backend.json"))
    code_points, mixed = awkward_texts()
    for batch, parse in ((code_points, False), (mixed, False), (mixed, True)):
        ids, offsets = engine.encode(batch, parse)
        expected = theirs(batch, split_special_tokens=not parse, return_attention_mask=False)["input_ids"]
        different = [
            text
            for text, ours, right in zip(batch, np.split(ids, offsets[1:-1]), expected, strict=True)
            if ours.tolist() != right
        ]
        assert not different


def test_any_other_structure_gets_the_reference():
    assert fast_engine_for(byte_level(r"\s+|\S+")) is None
    assert fast_engine_for(byte_level() | {"normalizer": {"type": "Lowercase"}}) is None
    spanning = llama2_structure("first")
    spanning["model"]["vocab"]["of\u2581the"] = 9999
    assert fast_engine_for(spanning) is None


def engine_used(project):
    [manifest] = (
        json.loads(file.read_text())
        for file in project.store.glob("tokenizers/*/manifest.json")
        if file.stat().st_nlink == 1
    )
    return manifest["engine"]


@pytest.mark.parametrize(("make", "engine"), [(like_llama2, "gigatoken"), (ByT5Tokenizer, "transformers")])
def test_exact_from_end_to_end(project, make, engine):
    tokenizer, documents = make(), [*texts(20), " lead", "a</s>b"]
    tokenizer.save_pretrained(project.root / "tokenizer")
    source = project.source(project.write("a.jsonl", documents), tokenizer=str(project.root / "tokenizer"))
    start = [tokenizer.bos_token_id] if engine == "gigatoken" else []
    bodies = [tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True) for text in documents]
    assert (engine_used(project), ids_of(source)) == (
        engine,
        [[*start, *body, tokenizer.eos_token_id] for body in bodies],
    )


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


def test_a_mask_is_right_when_the_normalizer_changes_the_text(project):
    path = project.write("qwen/tokenizer.json", json.dumps(byte_level("qwen2")).encode())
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
        "tokenblend.selection.worker._unchecked_bytes", 1 << 30
    )  # the next chunk is checked, and no other
    assert "`engine: reference`" in project.error(data)
    unnoticed = project.run(data)
    mended = project.run(data, engine="reference")
    assert ids_of(mended.sources[0]) == expected_ids(texts(50))
    assert mended.sources[0].train != unnoticed.sources[0].train and digest(mended) != digest(unnoticed)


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
