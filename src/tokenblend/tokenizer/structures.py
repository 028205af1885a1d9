"""The tokenizer structures on which the tests have seen a fast engine agree with `tokenizers`.

A fast engine can differ silently on anything else: fastokens does on U+180E under some split rules, and gigatoken
on 359 code points with byte-level vocabularies.
"""

import re
from typing import Any

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
SPLIT_RULES = {
    "llama3": rf"{_CONTRACTIONS}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}",
    "qwen2": rf"{_CONTRACTIONS}|{_LEAD}\p{{L}}+|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}",
    "tekken": rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}",
}
_METASPACE = {"type": "Metaspace", "replacement": "\u2581", "split": False}
_MARK_SPACES = [
    {"type": "Prepend", "prepend": "\u2581"},
    {"type": "Replace", "pattern": {"String": " "}, "content": "\u2581"},
]
LLAMA2_SPACE_RULES = {
    "first": [None, _METASPACE | {"prepend_scheme": "first"}],
    "always": [None, _METASPACE | {"prepend_scheme": "always"}],
    "legacy": [{"type": "Sequence", "normalizers": _MARK_SPACES}, None],
}
"""Normalizer and pre-tokenizer."""
_SPANS_WORDS = re.compile("[^\u2581]\u2581")


def fast_engine_for(structure: dict[str, Any]) -> str | None:
    model = structure["model"]
    extras = ("dropout", "continuing_subword_prefix", "end_of_word_suffix")
    if model["type"] != "BPE" or any(model.get(extra) for extra in extras):
        return None
    if any(_is_unusual(token, structure["normalizer"]) for token in structure["added_tokens"]):
        return None
    if model.get("byte_fallback"):
        return "gigatoken" if _is_like_llama2(structure) else None
    normalizes_plainly = structure["normalizer"] in (None, {"type": "NFC"}, {"type": "Sequence", "normalizers": []})
    return "fastokens" if normalizes_plainly and _is_known_split(structure["pre_tokenizer"] or {}) else None


def _is_like_llama2(structure: dict[str, Any]) -> bool:
    vocabulary = structure["model"]["vocab"]
    return (
        [structure["normalizer"], structure["pre_tokenizer"]] in LLAMA2_SPACE_RULES.values()
        and not structure["model"].get("ignore_merges")
        and all(f"<0x{byte:02X}>" in vocabulary for byte in range(256))
        and not any(map(_SPANS_WORDS.search, vocabulary))
    )


def _is_unusual(token: dict[str, Any], normalizer: object) -> bool:
    return token["single_word"] or token["lstrip"] or token["rstrip"] or (token["normalized"] and bool(normalizer))


def _is_known_split(pre_tokenizer: dict[str, Any]) -> bool:
    *splits, last = pre_tokenizer.get("pretokenizers") or [pre_tokenizer]
    if last.get("type") != "ByteLevel" or last["add_prefix_space"]:
        return False
    known = [
        [{"type": "Split", "pattern": {"Regex": rule}, "behavior": "Isolated", "invert": False}]
        for rule in SPLIT_RULES.values()
    ]
    return not splits if last["use_regex"] else splits in known
