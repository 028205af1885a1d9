"""A long text is tokenized in parts, and must get the ids that `tokenizers` gives for the whole."""

import functools
import itertools
import json
import random

import numpy as np
import pytest
from tokenizers import Tokenizer, pre_tokenizers
from transformers import AutoTokenizer

from support import SMOL, expected_ids, ids_of, reference, texts, vocabularies
from tokenblend.documents.tokenizer import cuts
from tokenblend.documents.tokenizer.engines import TokenizerFiles
from tokenblend.documents.tokenizer.structures import BYTE_LEVEL_SPLITS, SPACE_RULES
from tokenblend.limits import LIMITS
from tokenblend.store.tokenizers import BACKEND

BITS = [
    *" \n\t\r,.;:!?\"/+'1aAsSb<>\u2581\u00e9\u4e2d\u3042\u3002\uff0c\u0301\u0338\u00a0\u0439\uac00\u11a8\u0915\u093c",
    *("  ", "\n\n", "'s", "'LL", "the", " the", "1234", "</", "> </", "a b", "\u4e2d\u3002"),
]
ADDED = [("<s>", True, False), ("b a", False, False), ("Sb", False, False), ("<t>", False, True)]
ON_THE_HUB = ["google-t5/t5-small", "google-bert/bert-base-uncased", "FacebookAI/roberta-base", SMOL]


@pytest.fixture
def small_limits(monkeypatch):
    for name, value in {"text_part_chars": 50, "fast_uncut_bytes": 800, "slow_uncut_bytes": 800}.items():
        monkeypatch.setattr(LIMITS, name, value)


def made_up(alphabet, pairs, normalizer, pre_tokenizer, **model):
    """A vocabulary in which any of `pairs` merges, so that a wrong cut changes the ids."""
    random.Random(0).shuffle(pairs)
    vocabulary = {token: id for id, token in enumerate([*alphabet, *map("".join, pairs)])}
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
    added = [
        flags | {"id": len(vocabulary) + n, "content": content, "special": special, "lstrip": strips, "rstrip": strips}
        for n, (content, special, strips) in enumerate(ADDED)
        if not (strips and model)
    ]
    model = {"type": "BPE", "vocab": vocabulary, "merges": pairs, **model}
    return json.dumps({"added_tokens": added, "normalizer": normalizer, "pre_tokenizer": pre_tokenizer, "model": model})


def byte_level(splits, normalizer=None, **options):
    last = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": not splits} | options
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    [(used, _)] = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str("".join(BITS))
    pairs = list(itertools.product(sorted(set(used)), repeat=2))
    return made_up(alphabet, pairs, normalizer, {"type": "Sequence", "pretokenizers": [*splits, last]})


def sentencepiece(normalizer, pre_tokenizer):
    letters = sorted(set("".join(BITS)) - {" "})
    pairs = [pair for pair in itertools.product(letters, repeat=2) if pair[1] not in "\u2581\n"]
    alphabet = [*letters, *(f"<0x{byte:02X}>" for byte in range(256))]
    return made_up(alphabet, pairs, normalizer, pre_tokenizer, byte_fallback=True)


def saved(name):
    name = vocabularies.tokenizer_of(name) if name in vocabularies.FAMILIES else name
    return AutoTokenizer.from_pretrained(name).backend_tokenizer.to_str()


STRUCTURES = {
    **{name: functools.partial(byte_level, splits, {"type": "NFC"}) for name, splits in BYTE_LEVEL_SPLITS.items()},
    **{name: functools.partial(sentencepiece, *rule) for name, rule in SPACE_RULES.items()},
    "prefix space": functools.partial(byte_level, [], add_prefix_space=True),
    "digits": functools.partial(byte_level, [{"type": "Digits", "individual_digits": False}], use_regex=True),
    "NFKD": functools.partial(byte_level, BYTE_LEVEL_SPLITS["llama3"], {"type": "NFKD"}),
}
REAL = [
    pytest.param(functools.partial(saved, name), id=name, marks=pytest.mark.slow)
    for name in [*ON_THE_HUB, "pythia", "gemma"]
]


def files_of(backend, tmp_path):
    (tmp_path / BACKEND).write_text(backend)
    return TokenizerFiles.at(str(tmp_path))


@pytest.mark.parametrize("make", [*(pytest.param(make, id=name) for name, make in STRUCTURES.items()), *REAL])
def test_every_cut_keeps_the_ids(tmp_path, monkeypatch, make):
    tokenizer, files = Tokenizer.from_str(backend := make()), files_of(backend, tmp_path)
    monkeypatch.setattr(LIMITS, "text_part_chars", 1)
    monkeypatch.setattr(LIMITS, "slow_uncut_bytes", 8000)
    added = [token.content for token in tokenizer.get_added_tokens_decoder().values()]
    text = "".join(random.Random(0).choices([*BITS, *added[:4], *added[-4:]], k=6000))
    places = cuts.cut_points(text, "tokenizers", files)
    assert len(places) > 20

    def ids(text):
        return tokenizer.encode(text, add_special_tokens=False).ids

    for tokenizer.encode_special_tokens in (False, True):
        parts = [
            ids(text[start - 1 : end])[len(ids(text[start - 1])) :] for start, end in itertools.pairwise(places[1:])
        ]
        assert [*ids(text[: places[1]]), *itertools.chain(*parts)] == ids(text)


def test_an_unknown_rule_is_never_cut(tmp_path, small_limits):
    unknown = [{"type": "Split", "pattern": {"Regex": "[a-z ]+"}, "behavior": "Isolated", "invert": False}]
    files = files_of(byte_level(unknown), tmp_path)
    assert cuts.cut_points("a b " * 200, "tokenizers", files) == [0, 800]
    assert cuts.cut_points("a b " * 201, "tokenizers", files) is None


@pytest.mark.parametrize("engine", ["auto", "reference"])
def test_a_long_text_is_exact_and_one_that_cannot_be_cut_is_a_bad_record(project, small_limits, engine):
    documents = ["short", *texts(2, words=900), "x" * 790 + " y" * 200, "x" * 900, "last"]
    source = project.source(project.write("a.jsonl", documents), engine=engine, max_bad_fraction=0.5)
    assert ids_of(source) == expected_ids(documents[:4] + documents[5:])
    [bad] = map(json.loads, (project.out / "bad_records.jsonl").read_text().splitlines())
    assert bad["line"] == 5 and "no place where this tokenizer can cut it" in bad["reason"]


def test_the_mask_of_a_long_text_is_in_its_place(project, small_limits):
    prompt, response = texts(2, words=900)
    path = project.write("a.jsonl", [{"q": prompt, "a": response}])
    source = project.source(path, engine="reference", prompt_field="q", response_field="a", separator="\n")
    mask = np.fromfile(f"{source.train[0]}.mask", bool)
    assert reference().decode(np.array(ids_of(source)[0])[mask]) == response + "<|endoftext|>"
