"""Compares the fast engines with `transformers` on every structure that gets one."""

import functools
import itertools
import json
import os
import random

import numpy as np
import pytest
from tokenizers import Tokenizer, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from support import ROOT, texts, vocabularies
from tokenblend.documents.tokenizer.comparison import (
    boundary_merges,
    code_point_texts,
    code_points,
    contraction_texts,
    mark_texts,
    mixed_texts,
)
from tokenblend.documents.tokenizer.describe import agrees_on_probes
from tokenblend.documents.tokenizer.engines import ENGINES, TokenizerFiles
from tokenblend.documents.tokenizer.structures import (
    BYTE_LEVEL_NORMALIZERS,
    BYTE_LEVEL_SPLITS,
    SPACE_RULES,
    fast_engine_for,
)

EVERY_CODE_POINT = bool(os.environ.get("EVERY_CODE_POINT"))
NFC = {"type": "NFC"}
CODE_POINTS = code_points(EVERY_CODE_POINT)


def mismatches(engine, theirs, batch, parse):
    ids, offsets = engine.encode(batch, parse)
    options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
    expected = theirs(batch, split_special_tokens=not parse, **options)["input_ids"]
    rows = zip(batch, np.split(ids, offsets[1:-1]), expected, strict=True)
    return sorted((text for text, ours, right in rows if ours.tolist() != right), key=len)[:5]


def added(content, *flags):
    return {"content": content} | {
        flag: flag in flags for flag in ("single_word", "lstrip", "rstrip", "normalized", "special")
    }


def _structure(normalizer, pre_tokenizer, letters, merges, added_tokens, **options):
    vocabulary = {token: id for id, token in enumerate(dict.fromkeys([*letters, *map("".join, merges)]))}
    numbered = [token | {"id": id} for id, token in enumerate(added_tokens, len(vocabulary))]
    model = {"type": "BPE", "vocab": vocabulary, "merges": merges, **options}
    parts = {"normalizer": normalizer, "pre_tokenizer": pre_tokenizer, "model": model, "added_tokens": numbered}
    return json.loads(Tokenizer.from_str(json.dumps(parts)).to_str())  # as `tokenizers` spells it, with its ids


def byte_level(splits=(), normalizer=None, added_tokens=(), merging=None):
    """A vocabulary that merges across any two characters, so that it shows a moved boundary that a real one hides."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    merges = list(itertools.product(merging, repeat=2)) if merging else boundary_merges()
    random.Random(0).shuffle(merges)
    last = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": not splits}
    pre_tokenizer = {"type": "Sequence", "pretokenizers": [*splits, last]} if splits else last
    return _structure(normalizer, pre_tokenizer, alphabet, merges, added_tokens)


def sentencepiece(rule, added_tokens=(), spanning=(">", "\u2581</")):
    letters = [*(f"<0x{byte:02X}>" for byte in range(256) if byte != 9), *"\t\u2581abthe1<>/.\u00e9\u4e2d"]
    merges = [("<", "/"), ("\u2581", "</"), spanning, *itertools.product("\u2581abthe1>.", "abthe1.\u4e2d")]
    merges += [("\u2581", "\u2581"), ("\u2581\u2581", "\u2581"), ("\u2581\u2581", "a")]
    return _structure(*SPACE_RULES[rule], letters, merges, added_tokens, byte_fallback=True, fuse_unk=True)


def both_ways(structure, folder, name):
    """The engine of that name and `transformers`, on one structure."""
    (folder / "backend.json").write_text(json.dumps(structure))
    theirs = PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_file(str(folder / "backend.json")))
    return ENGINES[name](TokenizerFiles.at(str(folder))), theirs


_USUAL = [added("<|end|>", "special"), added("<tool>"), added("\n\n\n")]
STRUCTURES = {
    **{name: ("fastokens", functools.partial(byte_level, splits, None)) for name, splits in BYTE_LEVEL_SPLITS.items()},
    "nfc": ("fastokens", functools.partial(byte_level, BYTE_LEVEL_SPLITS["qwen2"], NFC)),
    **{f"spaces-{rule}": ("gigatoken", functools.partial(sentencepiece, rule)) for rule in SPACE_RULES},
}


# A space rule treats all other characters alike, so one of them stands for the rest.
_SWEPT = [name for name in STRUCTURES if EVERY_CODE_POINT or not name.startswith("spaces") or name == "spaces-gemma"]


@pytest.mark.parametrize(
    ("name", "step"),
    [*((name, 101) for name in STRUCTURES), *(pytest.param(name, 1, marks=pytest.mark.slow) for name in _SWEPT)],
)
def test_exact_on_a_made_up_vocabulary(tmp_path, name, step):
    engine_name, structure = STRUCTURES[name][0], STRUCTURES[name][1](_USUAL)
    assert fast_engine_for(structure) == engine_name
    engine, theirs = both_ways(structure, tmp_path, engine_name)
    assert not mismatches(engine, theirs, code_point_texts(CODE_POINTS[::step]), False)
    for parse in (True, False):
        assert not mismatches(engine, theirs, mixed_texts(theirs.get_added_vocab(), 1500), parse)


@pytest.mark.parametrize("rule", ["llama3", "o200k"])
def test_exact_on_contractions_in_any_case(tmp_path, rule):
    engine, theirs = both_ways(byte_level(BYTE_LEVEL_SPLITS[rule]), tmp_path, "fastokens")
    assert {"a'\u017f", "'\u017fa"} <= set(batch := contraction_texts())
    assert not mismatches(engine, theirs, batch, False)


def test_exact_on_marks_that_nfc_reorders_or_composes(tmp_path):
    engine, theirs = both_ways(byte_level(normalizer=NFC, merging="a"), tmp_path, "fastokens")
    assert not mismatches(engine, theirs, mark_texts(CODE_POINTS), False)


@pytest.mark.slow
@pytest.mark.parametrize("family", vocabularies.FAMILIES)
def test_exact_on_the_makers_vocabulary(tmp_path, family):
    theirs = AutoTokenizer.from_pretrained(vocabularies.tokenizer_of(family))
    structure = json.loads(theirs.backend_tokenizer.to_str()) | {"post_processor": None}
    (tmp_path / "backend.json").write_text(json.dumps(structure))
    chosen = fast_engine_for(structure)
    assert chosen == ("gigatoken" if family in vocabularies.SENTENCEPIECE_FAMILIES else "fastokens")
    engine = ENGINES[chosen](TokenizerFiles.at(str(tmp_path)))
    assert agrees_on_probes(engine, theirs)
    real = [file.read_text() for file in [*ROOT.glob("docs/*.md"), *ROOT.glob("src/tokenblend/report/*.*")]]
    swept = code_point_texts(CODE_POINTS[:: 1 if EVERY_CODE_POINT else 47])
    assert not mismatches(engine, theirs, swept + real + texts(50), False)
    for parse in (True, False):
        assert not mismatches(engine, theirs, mixed_texts(theirs.get_added_vocab(), 2500), parse)


_SHAPES = {
    **{
        f"normalizer-{n}": functools.partial(byte_level, (), one, merging="ab<>Ġ")
        for n, one in enumerate(BYTE_LEVEL_NORMALIZERS)
    },
    **{f"spaces-{rule}": functools.partial(sentencepiece, rule) for rule in SPACE_RULES},
}
_CONTENTS = [
    "<a>",
    "<b>",
    "[ab]",
    "<a>b",
    "<a>>",
    "a>[",
    "  ",
    "   ",
    "\n\n",
    " <a",
    "\u2581\u2581",
    "a\u0301",
    "<\u00e1>",
]


@pytest.mark.parametrize("shape", _SHAPES)
def test_exact_on_any_added_tokens_that_get_a_fast_engine(tmp_path, shape):
    rng, accepted = random.Random(shape), 0
    bits = [*"ab<>[ \n\u2581\u00a0\u0338\u0301\u2000\x1c\x85\u180e"]
    while accepted < (300 if EVERY_CODE_POINT else 12):
        contents = rng.sample(_CONTENTS, 3)
        flags = rng.sample(["special", "normalized", "lstrip", "rstrip"], rng.randint(1, 3))
        tokens = [added(content, *(flag for flag in flags if rng.random() < 0.5)) for content in contents]
        if name := fast_engine_for(structure := _SHAPES[shape](tokens)):
            accepted += 1
            engine, theirs = both_ways(structure, tmp_path, name)
            for parse in (True, False):
                assert not mismatches(engine, theirs, mixed_texts(contents, 150, bits), parse), (tokens, parse)


_SMALL = functools.partial(byte_level, merging="a")


@pytest.mark.parametrize(
    ("name", "make", "text"),
    [
        ("fastokens", lambda: _SMALL(added_tokens=[added("  "), added("   ", "normalized")]), "   "),
        ("gigatoken", lambda: sentencepiece("first", [added("<a>", "special"), added("<a")]), "<a>"),
        ("gigatoken", lambda: sentencepiece("gemma", [added("<a>", "rstrip"), added("\n\n")]), "<a>\n\n"),
    ],
)
def test_added_tokens_on_which_a_fast_engine_differs_get_the_reference(tmp_path, name, make, text):
    assert mismatches(*both_ways(make(), tmp_path, name), [text], False)
    assert fast_engine_for(make()) is None


def test_the_made_up_vocabulary_shows_one_moved_boundary(tmp_path):
    engine, _ = both_ways(byte_level(BYTE_LEVEL_SPLITS["qwen2"]), tmp_path, "fastokens")
    _, theirs = both_ways(byte_level(BYTE_LEVEL_SPLITS["qwen3.5"]), tmp_path, "fastokens")
    assert mismatches(engine, theirs, ["\u4e2d\u0301", "\u4e2d\u4e2d"], False) == ["\u4e2d\u0301"]


def test_any_untested_structure_gets_the_reference():
    [llama3] = BYTE_LEVEL_SPLITS["llama3"]
    respelled = llama3 | {"pattern": {"Regex": llama3["pattern"]["Regex"].replace(r"\r\n", "\r\n")}}
    assert fast_engine_for(_SMALL([llama3])) == "fastokens"
    assert fast_engine_for(_SMALL([respelled])) is None
    assert fast_engine_for(_SMALL([llama3 | {"behavior": "Removed"}])) is None
    assert fast_engine_for(_SMALL(normalizer={"type": "Lowercase"})) is None
    assert fast_engine_for(_SMALL(added_tokens=[added("<a>", "single_word")])) is None
    assert fast_engine_for(sentencepiece("first", spanning=("a", "\u2581"))) is None
