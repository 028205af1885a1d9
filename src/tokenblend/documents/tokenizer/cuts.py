"""Finds the places where a long text can be cut without changing its ids.

A cut lies between a letter or digit and a *separator*, such as a space, which this tokenizer never puts in one token
with it. The part after a cut is tokenized with that one character before it, whose ids are then removed. Whatever the
tokenizer does at the start of a text, such as adding a space, thus happens to the character and not to the part.
"""

import functools
import re
from collections.abc import Iterable

import msgspec

from tokenblend.documents.tokenizer.engines import EXACT_BY_DEFINITION, PYTHON_ENGINES, TokenizerFiles, backend_parts
from tokenblend.documents.tokenizer.structures import BYTE_LEVEL_NORMALIZERS, BYTE_LEVEL_SPLITS, Json, fast_engine_for
from tokenblend.limits import LIMITS

_LETTER = (
    "[0-9A-Za-z\u03b1-\u03c9\u0410-\u044f\u05d0-\u05ea\u0621-\u063a\u0641-\u064a\u0905-\u0939\u0e01-\u0e2e"
    "\u3041-\u3096\u30a1-\u30fa\u4e00-\u9fa5\uac00-\ud7a3]"
)
"""Letters and digits in every version of Unicode, which NFC leaves as they are."""

_SEPARATORS = ' \n\t,.;:!?"/+\u3001\u3002\uff0c'

_LOCAL_NORMALIZERS = ("NFC", "NFD", "NFKC", "NFKD", "Lowercase", "StripAccents", "BertNormalizer", "Precompiled")

_EDGE_NORMALIZERS = ("Strip", "Prepend")

_TAG = re.compile(r"[!-~]*[>\]]")


def most_uncut_bytes(engine: str) -> int:
    return LIMITS.slow_uncut_bytes if engine in EXACT_BY_DEFINITION else LIMITS.fast_uncut_bytes


def most_whole_chars(engine: str) -> int:
    """Give the length up to which a text need not be cut, whatever its characters."""
    return most_uncut_bytes(engine) // 4


def cut_points(text: str, engine: str, files: TokenizerFiles) -> list[int] | None:
    """Give the bounds of the text's parts, from 0 to its length. None means that a part would be too long."""
    if len(text) <= most_whole_chars(engine):
        return [0, len(text)]
    pattern = None if engine in PYTHON_ENGINES else _pattern_of(files)
    limit = most_uncut_bytes(engine)
    places = [0]
    while places[-1] < len(text):
        start = places[-1] + (LIMITS.text_part_chars if pattern else 0)
        found = pattern.search(text, start, start + limit + 2) if pattern else None
        end = found.start() + 1 if found else len(text)
        if end - start > limit or len(text[start:end].encode()) > limit:
            return None
        places.append(end)
    return places


@functools.lru_cache(maxsize=4)
def _pattern_of(files: TokenizerFiles) -> re.Pattern[str] | None:
    """Give the pattern of the two characters around a cut; None if no place is known to be safe."""
    parts = backend_parts(files)
    model = msgspec.json.decode(parts.pop("model"), type=dict[str, msgspec.Raw])
    structure: Json = _decoded(parts) | {"model": _decoded(model | {"merges": msgspec.Raw(b"[]")})}
    added = [token["content"] for token in structure["added_tokens"]]
    if structure["model"].get("byte_fallback") and fast_engine_for(structure):
        # The whole text is one word here, but a merge never joins two characters that no token holds side by side.
        spaced = (token.replace("\u2581", " ") for token in structure["model"]["vocab"])
        return _pattern(_SEPARATORS, added, spaced)
    separators = _word_separators(_steps(structure["pre_tokenizer"], "pretokenizers"))
    if structure["normalizer"] in BYTE_LEVEL_NORMALIZERS:
        return _pattern(separators, added)
    # These normalizers change letters and separators, but keep a lone space between two letters.
    is_local = all(
        step["type"] in (*_LOCAL_NORMALIZERS, *_EDGE_NORMALIZERS) or step.get("pattern") == {"Regex": " {2,}"}
        for step in _steps(structure["normalizer"], "normalizers")
    )
    are_tags = all(_TAG.fullmatch(token["content"]) for token in structure["added_tokens"] if token["normalized"])
    return _pattern(" ", added, then=f"(?={_LETTER})") if separators and is_local and are_tags else None


def _decoded(parts: dict[str, msgspec.Raw]) -> Json:
    return {name: msgspec.json.decode(part) for name, part in parts.items()}


def _steps(stage: Json | None, key: str) -> list[Json]:
    if stage and key in stage:
        return [step for inner in stage[key] for step in _steps(inner, key)]
    return [stage] if stage else []


def _word_separators(steps: list[Json]) -> str:
    """Give the separators before which a pre-tokenizer always ends a word. Later steps work on each word alone."""
    if any(splits and steps[: len(splits)] == splits for splits in BYTE_LEVEL_SPLITS.values()):
        return _SEPARATORS
    first: Json = next((step for step in steps if step["type"] not in ("Digits", "Punctuation")), {"type": None})
    if first["type"] == "ByteLevel" and first["use_regex"]:
        return _SEPARATORS
    if first["type"] in ("Whitespace", "WhitespaceSplit", "BertPreTokenizer"):
        return " \n\t"
    return " " if first["type"] == "Metaspace" and first["split"] else ""


def _pattern(
    separators: str, added: list[str], vocabulary: Iterable[str] = (), then: str = ""
) -> re.Pattern[str] | None:
    """Match a letter and a separator, unless a token holds the two, or an added token ends in the letter."""
    if not separators:
        return None
    pair = f"{_LETTER}[{re.escape(separators)}]"
    endings = [token[-1:] + separator for token in added for separator in separators]
    held = sorted(set(re.findall(pair, "\0".join([*added, *endings, *vocabulary]))))
    return re.compile(pair + (f"(?<!{'|'.join(map(re.escape, held))})" if held else "") + then)
