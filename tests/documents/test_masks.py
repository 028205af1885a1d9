"""Masks from the ids alone equal those from the offsets of `tokenizers`."""

import json
import random
from types import SimpleNamespace

import numpy as np
import pytest
from tokenizers import Tokenizer
from tokenizers.pre_tokenizers import ByteLevel

from tokenblend.documents.loss_masks import masks_at_once, token_mask
from tokenblend.documents.tokenizer.structures import SPACE_RULES
from tokenblend.store.tokenizers import BACKEND

BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
STRUCTURES = SPACE_RULES | {"bytes": [None, BYTE_LEVEL], "nfc": [{"type": "NFC"}, BYTE_LEVEL]}
WORDS = ["ab", " ab", "a", " ", "  ", "\n", "<e>", "<e>", "中", "\u00e9", "e\u0301", "\u2581", "b"]


@pytest.mark.parametrize("strips", [(), ("lstrip",), ("rstrip",), ("lstrip", "rstrip")], ids=str)
@pytest.mark.parametrize("name", STRUCTURES)
def test_no_second_tokenizing(tmp_path, monkeypatch, name, strips):
    marks_spaces = name in SPACE_RULES
    alphabet = [*(f"<0x{n:02X}>" for n in range(256)), *"\u2581ab"] if marks_spaces else sorted(ByteLevel.alphabet())
    merges = [["a", "b"], ["\u2581" if marks_spaces else "\u0120", "ab"]]
    vocab = {token: id for id, token in enumerate([*alphabet, *map("".join, merges)])}
    flags = {flag: flag in strips for flag in ("single_word", "lstrip", "rstrip", "normalized")}
    structure = dict(zip(("normalizer", "pre_tokenizer"), STRUCTURES[name], strict=True)) | {
        "added_tokens": [{"id": len(vocab), "content": "<e>", "special": True, **flags}],
        "model": {"type": "BPE", "vocab": vocab, "merges": merges, "byte_fallback": marks_spaces},
    }
    (tmp_path / BACKEND).write_text(json.dumps(structure))
    tokenizer, rng = Tokenizer.from_str(json.dumps(structure)), random.Random(0)
    recipe = SimpleNamespace(dtype="<u2", engine="fast", tokenizer_folder=str(tmp_path))
    monkeypatch.delattr("tokenblend.documents.loss_masks.reference")
    cases = []
    for _ in range(200):
        before, inside, after = ("".join(rng.choices(WORDS, k=rng.randint(1, 4))) for _ in range(3))
        text, start, end = before + inside + after, len(before), len(before + inside)
        encoding = tokenizer.encode(text)
        if rng.random() < 0.1:
            end = len(text) + 9  # as when `compat` has cut the text
        ids = np.array(encoding.ids, "<u2").tobytes()
        mask = token_mask(recipe, text, ids, [(start, end)], True)
        assert list(mask) == [first < end and last > start for first, last in encoding.offsets], (text, start, end)
        cases.append((text, ids, [(start, end)], mask))

    texts, ids, spans, masks = zip(*cases, strict=True)
    together = masks_at_once(recipe, texts, ids, spans)
    assert all(found in (mask, None) for found, mask in zip(together, masks, strict=True))
    assert marks_spaces or together.count(None) < (150 if strips else 10)
