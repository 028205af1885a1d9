"""Lets `where` use a list or an object that was saved as a text, as in a cell of a CSV file."""

import ast
import functools
import re
from typing import Any

import msgspec

from tokenblend.errors import DataError

_LONGEST_CACHED = 256
_LONGEST = 1 << 20
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_NUMPY_ITEM = re.compile(rf"{_QUOTED}|[-+]?\d[-+\d.e]*+")
_NUMPY_LIST = re.compile(rf"\[\s*+(?:(?:{_NUMPY_ITEM.pattern})\s*+)*+\]")
_WORD = r"[\w.+-]++"
_JOINED_WORDS = re.compile(rf"[\[{{]{_WORD}(?:, ?{_WORD})*+[\]}}]|{_WORD}(?:(?:,|; ?| ?\| ?){_WORD})++")


def read_collection(text: str) -> Any:
    """Give the list or object that a text spells, as JSON, Python or NumPy write them. Any other text stays."""
    if not text.startswith(("[", "{", "('", '("')) or len(text) > _LONGEST:
        return text
    return _cached(text) if len(text) <= _LONGEST_CACHED else _parsed(text)


def _parsed(text: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except (ValueError, RecursionError):
        pass
    try:
        if _NUMPY_LIST.fullmatch(text):  # it has no commas, so Python would join its texts into one
            return [ast.literal_eval(item) for item in _NUMPY_ITEM.findall(text)]
        value = ast.literal_eval(text)
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return text
    return list(value) if isinstance(value, list | tuple | set) else value if isinstance(value, dict) else text


_cached = functools.lru_cache(maxsize=4096)(_parsed)


def holds(text: str, item: Any, field: str) -> bool:
    """Tell whether `item in text`, for a text that may be a list."""
    items = read_collection(text)
    if isinstance(items, list) and not any(isinstance(other, list | dict) for other in items):
        return item in items or str(item) in map(str, items)
    if (item := str(item)) not in text:
        return False
    if _JOINED_WORDS.fullmatch(text) and item not in re.findall(_WORD, text):
        mark = next((mark for mark in (", ", ",", "; ", ";", " | ", "|") if mark in text), ",")
        bare = field + (".strip('[]{}')" if text[0] in "[{" else "")
        raise DataError(
            f"cannot be filtered: a row has {text[:80]!r}, which holds {item!r} as a text but not as a list. Write "
            f"`{item!r} in {bare}.split({mark!r})` for a list, or `{item!r} in {field} | string` for a text."
        )
    return True
