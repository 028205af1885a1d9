"""The tokenizer structures on which the tests have seen a fast engine agree with `tokenizers`.

A fast engine can differ silently on anything else: fastokens does on U+180E under some split rules.
"""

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


def fast_engine_for(structure: dict[str, Any]) -> str | None:
    return "fastokens" if _is_byte_level_bpe(structure) else None


def _is_byte_level_bpe(structure: dict[str, Any]) -> bool:
    model, normalizer = structure["model"], structure["normalizer"]
    extras = ("dropout", "continuing_subword_prefix", "end_of_word_suffix", "byte_fallback")
    return (
        model["type"] == "BPE"
        and not any(model.get(extra) for extra in extras)
        and normalizer in (None, {"type": "NFC"}, {"type": "Sequence", "normalizers": []})
        and _is_known_split(structure["pre_tokenizer"] or {})
        and not any(_is_unusual(token, normalizer) for token in structure["added_tokens"])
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
