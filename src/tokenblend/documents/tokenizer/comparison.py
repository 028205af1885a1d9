"""The texts on which a fast engine is compared with the reference: by the tests, and when its release is untested."""

import functools
import itertools
import random
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

COMPARISON_VERSION = 1
"""Raise it when a text is added, so that releases which have passed are compared again."""

PROBES = [
    "Hello, world! It's 12345.678 o'clock; I'LL go.",
    "  two leading spaces, trailing  \n\n\tand tabs\r\n",
    "caf\u00e9 cafe\u0301 \u4e2d\u6587 \u0420\u0443\u0441 \u0639\u0631\u0628 \U0001f600\u200d\u2640\ufe0f "
    "\u180e\u00a0\u2028x",
    "def f(x):\n    return {'a': x[0] ** 2}  # <FILL_ME>\n",
    " ",
]
_BITS = (
    *" \n\t\r\0\x1c\x85.'/1aAsS<>\u2581\u00e9\u4e2d\u3042\u0301\u0338\u180e\u00a0\u2000\u017f\u01c5\u02b0\u0663",
    *("  ", "     ", " " * 30, "\n\n", "\r\n", "'s", "'LL", "the", "The", "1234", "<0x41>", "</", "> </", ">\u2581</"),
)
_UNIFORM_BLOCKS = [(0x3410, 0x4DB0), (0x4E10, 0x9FA0), (0xAC10, 0xD7A0), (0xE010, 0xF8F0), (0x20010, 0x2A6D0)]
_UNIFORM_BLOCKS += [(0x34000, 0xE0000), (0xE0200, 0x10FFF0)]


def code_points(every: bool = False) -> list[str]:
    """All that differ in kind. Of unassigned planes, private use, ideographs and Hangul, one in 97 unless `every`."""
    wanted = np.ones(0x110000, bool)
    for start, stop in [] if every else _UNIFORM_BLOCKS:
        wanted[start:stop] = np.arange(start, stop) % 97 == 0
    wanted[0xD800:0xE000] = False
    return list(map(chr, np.flatnonzero(wanted).tolist()))


def code_point_texts(characters: list[str]) -> list[str]:
    each = [f"a{c}'{c} {c}{c}1{c}\u0301\n" for c in characters]
    return ["".join(each[start : start + 50]) for start in range(0, len(each), 50)]


def mark_texts(characters: list[str]) -> list[str]:
    """What NFC reorders or composes. Python does not know the newest marks, so low unassigned code points count too."""
    odd = [c for c in characters if unicodedata.category(c)[0] == "M" or unicodedata.decomposition(c)]
    odd += [c for c in characters if unicodedata.category(c) == "Cn" and c < "\U00012000"]
    return [f"a{c}\u0334\u0345{c}{unicodedata.normalize('NFD', c)}" for c in odd]


def contraction_texts() -> list[str]:
    """Split rules match 's and its like in any case, so try all that folds to their letters, such as a long s."""
    letters = [c for c in map(chr, range(0x10000)) if c.casefold()[0] in "strevmld"]
    endings = [*letters, *map("".join, itertools.product("rvlRVL", letters))]
    return [f"{before}'{ending}{after}" for ending in endings for before in ("", "a") for after in ("", "a")]


def added_token_texts(tokens: Iterable[str]) -> list[str]:
    return [f"{token}{token}a \n{token}\n  {token}" for token in tokens]


def mixed_texts(tokens: Iterable[str], count: int, bits: Sequence[str] = _BITS) -> list[str]:
    """Short strings, of which a third of the parts are added tokens."""
    rng = random.Random(0)
    parts = [bits, bits, list(tokens) or bits]
    return ["".join(rng.choice(rng.choice(parts)) for _ in range(rng.randint(0, 9))) for _ in range(count)]


def vocabulary_texts(decode: Callable[[list[int]], str], ids: Iterable[int]) -> Iterator[list[str]]:
    """Every token beside random others. Then very long words and a very long text, which engines treat apart."""
    shuffled = list(ids)
    random.Random(0).shuffle(shuffled)
    texts = [decode(shuffled[start : start + 32]) for start in range(0, len(shuffled), 32)]
    yield texts
    whole = "".join(texts)
    yield [*(bit * (5000 // len(bit)) for bit in _BITS), "".join(filter(str.isalpha, whole))[:20_000], whole]


@functools.cache
def _byte_letters() -> list[str]:
    """How a byte-level vocabulary spells each byte: as itself if that is visible, else from U+0100 on."""
    spare = itertools.count(0x100)
    return [chr(byte if byte != 32 and chr(byte).isprintable() else next(spare)) for byte in range(256)]


def boundary_merges() -> list[tuple[str, str]]:
    """Merge each pair of bytes that can meet between two characters of these texts.

    With them, a word boundary that has moved always changes the ids. A real vocabulary often hides it.
    """
    common = sorted(byte for byte in set("".join(_BITS).encode()) if byte < 128)
    pairs = {*itertools.product([*common, *range(0x80, 0xC0)], [*common, *range(0xC2, 0xF5)])}
    pairs |= {*itertools.product(range(128), b"a' 1\xcc"), *itertools.product(b"a' 1", range(128))}
    merges = [(_byte_letters()[left], _byte_letters()[right]) for left, right in sorted(pairs)]
    random.Random(0).shuffle(merges)
    return merges


def boundary_model() -> dict[str, object]:
    merges = boundary_merges()
    tokens = [*_byte_letters(), *map("".join, merges)]
    return {"type": "BPE", "vocab": {token: id for id, token in enumerate(tokens)}, "merges": merges}
