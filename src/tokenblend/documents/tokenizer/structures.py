"""Decides which tokenizers get a fast engine: those whose structure the tests have seen it tokenize exactly.

A fast engine can differ silently on anything else, so split rules are matched by their exact text: fastokens differs
on U+180E when Llama 3's rule is spelled with real CR and LF characters. After a change here, raise `PINNING_VERSION`.
"""

import itertools
import re
import unicodedata
from collections import defaultdict
from typing import Any

Json = dict[str, Any]


_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"

_LEAD = r"[^\r\n\p{L}\p{N}]?"

_UPPER, _LOWER = r"\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}", r"\p{Ll}\p{Lm}\p{Lo}\p{M}"

_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"

_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"


def _cased_words(without: str = "", ending: str = "") -> str:
    upper, lower = f"[{_UPPER}{without}]", f"[{_LOWER}{without}]"
    return f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"


_O200K_WORDS = _cased_words(ending=f"{_CONTRACTIONS}?")

_KIMI_WORDS = _cased_words(without=r"&&[^\p{Han}]", ending=f"{_CONTRACTIONS}?")

SPLIT_RULES = {
    "llama3": [rf"{_CONTRACTIONS}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_SYMBOLS}[\r\n]*|{_SPACES}"],
    "qwen2": [rf"{_CONTRACTIONS}|{_LEAD}\p{{L}}+|\p{{N}}|{_SYMBOLS}[\r\n]*|{_SPACES}"],
    "qwen3.5": [rf"{_CONTRACTIONS}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"],
    "tekken": [rf"{_cased_words()}|\p{{N}}|{_SYMBOLS}[\r\n/]*|{_SPACES}"],
    "o200k": [rf"{_O200K_WORDS}|\p{{N}}{{1,3}}|{_SYMBOLS}[\r\n/]*|{_SPACES}"],
    "kimi": [rf"[\p{{Han}}]+|{_KIMI_WORDS}|\p{{N}}{{1,3}}|{_SYMBOLS}[\r\n]*|{_SPACES}"],
    # Not raw strings: DeepSeek's file holds these characters themselves.
    "deepseek": [
        "\\p{N}{1,3}",
        "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
        "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+"
        "| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
    ],
}


def _splits(rules: list[str], behavior: str = "Isolated", invert: bool = False) -> list[Json]:
    return [{"type": "Split", "pattern": {"Regex": rule}, "behavior": behavior, "invert": invert} for rule in rules]


BYTE_LEVEL_SPLITS = {
    "gpt2": [],  # its rule is built into the ByteLevel step
    **{name: _splits(rules) for name, rules in SPLIT_RULES.items()},
    "cl100k": _splits(SPLIT_RULES["llama3"], "Removed", invert=True),
}
"""The pre-tokenizer's steps before its last, ByteLevel."""

BYTE_LEVEL_NORMALIZERS = [None, {"type": "NFC"}, {"type": "Sequence", "normalizers": []}]


_METASPACE = {"type": "Metaspace", "replacement": "\u2581", "split": False}

_MARK_START = {"type": "Prepend", "prepend": "\u2581"}

_MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": "\u2581"}

_SPLIT_AT_SPACES = {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False}

SPACE_RULES = {
    "first": [None, _METASPACE | {"prepend_scheme": "first"}],
    "always": [None, _METASPACE | {"prepend_scheme": "always"}],
    "never": [None, _METASPACE | {"prepend_scheme": "never"}],
    "legacy": [{"type": "Sequence", "normalizers": [_MARK_START, _MARK_SPACES]}, None],
    "gemma": [_MARK_SPACES, _SPLIT_AT_SPACES],
    "gemma-unsplit": [_MARK_SPACES, None],
}
"""The normalizer and the pre-tokenizer of SentencePiece-style BPE."""

_SPANS_WORDS = re.compile("[^\u2581]\u2581")

_GEMMA_SPANNING_TOKEN = ">\u2581</"


def fast_engine_for(structure: Json) -> str | None:
    """Name the fast engine that is exact for the content of a tokenizer.json, if there is one."""
    model, added = structure["model"], structure["added_tokens"]
    extras = ("dropout", "continuing_subword_prefix", "end_of_word_suffix")
    if model["type"] != "BPE" or any(model.get(extra) for extra in extras):
        return None
    if any(token["single_word"] for token in added) or _can_strip_a_token(added):
        return None
    if model.get("byte_fallback"):
        return "gigatoken" if _suits_gigatoken(structure) else None
    return "fastokens" if _suits_fastokens(structure) else None


def _suits_fastokens(structure: Json) -> bool:
    pre_tokenizer, added = structure["pre_tokenizer"] or {}, structure["added_tokens"]
    *splits, last = pre_tokenizer.get("pretokenizers") or [pre_tokenizer]
    return (
        last.get("type") == "ByteLevel"
        and not last["add_prefix_space"]
        and last["use_regex"] == (not splits)
        and splits in BYTE_LEVEL_SPLITS.values()
        and structure["normalizer"] in BYTE_LEVEL_NORMALIZERS
        and all(unicodedata.is_normalized("NFC", token["content"]) for token in added if token["normalized"])
        and not _kinds_overlap(added, "normalized")
    )


def _suits_gigatoken(structure: Json) -> bool:
    vocabulary, added = structure["model"]["vocab"], structure["added_tokens"]
    return (
        [structure["normalizer"], structure["pre_tokenizer"]] in SPACE_RULES.values()
        and not structure["model"].get("ignore_merges")
        # Gemma has a tab in place of <0x09>.
        and all(f"<0x{byte:02X}>" in vocabulary or (byte < 128 and chr(byte) in vocabulary) for byte in range(256))
        and set(filter(_SPANS_WORDS.search, vocabulary)) <= {_GEMMA_SPANNING_TOKEN}
        and not (structure["normalizer"] and any(token["normalized"] for token in added))
        and not _kinds_overlap(added, "normalized")
        and not _kinds_overlap(added, "special")
    )


def _can_strip_a_token(added: list[Json]) -> bool:
    """Tell whether one added token strips whitespace that another could match. The engines settle that differently."""
    strips = any(token["lstrip"] or token["rstrip"] for token in added)
    return strips and any(token["content"] != token["content"].strip() for token in added)


def _kinds_overlap(added: list[Json], flag: str) -> bool:
    """Tell whether an added token with `flag` and one without can claim the same character of a text.

    `tokenizers` looks for normalized tokens in a second pass, and lets a special token hide others even when it is
    read as plain text. The fast engines do not always do the same.
    """
    kinds: dict[bool, set[str]] = defaultdict(set)
    for token in added:
        kinds[token[flag]].add(token["content"])
    return any(_starts_inside(inner, outer) for inner, outer in itertools.permutations(kinds.values(), 2))


def _starts_inside(inner: set[str], outer: set[str]) -> bool:
    """Tell whether a token of `inner` can begin at some character of a token of `outer`."""
    tails = {token[start:] for token in outer for start in range(len(token))}
    return not (tails.isdisjoint(_prefixes(inner)) and inner.isdisjoint(_prefixes(tails)))


def _prefixes(texts: set[str]) -> set[str]:
    return {text[:end] for text in texts for end in range(1, len(text) + 1)}
