"""Text reduced to its letters and digits, and hashes of any span of them.

Case, accents, punctuation and spacing are gone, so two ways to write a sentence give the same letters. Where words
begin is kept beside them. In a script without spaces, every character begins a word.
"""

import functools
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple
from unicodedata import ucd_3_2_0 as unicode_data  # frozen, so every Python gives the same letters

import numpy as np
from numpy.typing import NDArray

from tokenblend.arrays import joined_ranges

Integers = NDArray[np.int64]

Hashes = NDArray[np.uint64]


# A letter is its code point, with one of these flags if its script has no spaces.
IDEOGRAPH, UNSPACED = 1 << 21, 1 << 22

_GAP, _END_OF_TEXT, _EXPANDS = 0, 1, 1 << 23

_IDEOGRAPH_BLOCKS = [(0x3005, 0x3008), (0x3040, 0x3130), (0x31F0, 0x3200), (0x3400, 0xA4D0), (0x20000, 0x40000)]

_UNSPACED_BLOCKS = [(0x0E00, 0x10A0), (0x1780, 0x1800)]  # Thai, Lao, Tibetan, Myanmar; Khmer

# Characters newer than Unicode 3.2 count as letters, except in these blocks.
_SYMBOL_BLOCKS = [(0x2000, 0x2C00), (0x2E00, 0x2E80), (0xFE00, 0xFE70), (0x1F000, 0x20000), (0x40000, 0x110000)]

_NEWER_CASED_BLOCKS = [(0x0180, 0x0530), (0x1C90, 0x1CC0), (0x1E00, 0x1F00)]


# JSON within JSON doubles the backslashes. Each pattern takes a whole row of them, and starts with a literal for speed.
_CODE_ESCAPES = re.compile(r"\\(?<!\\\\)\\*+u[0-9a-fA-F]{4}(?:\\++u[0-9a-fA-F]{4})*+")

_OTHER_ESCAPE = re.compile(r"\\\\*+[bfnrt]?")


_BASE = 0x9E3779B97F4A7C15

WINDOW = 1 << 18  # characters at a time, so that the arrays stay in the processor's cache


class Letters(NamedTuple):
    """The letters of several texts, each text followed by a mark that is a word of its own."""

    codes: NDArray[np.uint32]
    begins_word: NDArray[np.bool_]
    text_ends: Integers
    """Where the marks are."""


def unescaped(text: str) -> str:
    """Undo JSON's escapes, as far as letters go: the n of an escaped line break is no letter."""
    if "\\" not in text:
        return text
    return _OTHER_ESCAPE.sub(" ", _CODE_ESCAPES.sub(_decode_escapes, text))


def _decode_escapes(escapes: re.Match[str]) -> str:
    return bytes.fromhex(escapes[0].replace("\\", "").replace("u", "")).decode("utf-16-be", "surrogatepass")


def _is_ignored(character: str) -> bool:
    """Say whether this is an accent or an invisible character. The vowel signs of Asian scripts are neither."""
    if unicode_data.category(character) == "Mn":
        return character < "\u0700" or character in "\u3099\u309a" or "\ufe00" <= character <= "\ufe2f"
    return character == "\xad" or (unicode_data.category(character) == "Cf" and character != "\u200b")


def _fold(character: str) -> str:
    """Spell a letter in lower case and without accents, and anything else as a space."""
    if unicode_data.category(character)[0] in "PSZ" and not _is_ignored(character):
        return " "
    folded = unicode_data.normalize("NFKD", character).casefold().replace("ı", "i")
    kinds = ((letter, unicode_data.category(letter)) for letter in folded if not _is_ignored(letter))
    return "".join(letter if kind[0] in "LMN" or kind == "Cn" else " " for letter, kind in kinds)


@functools.cache
def _tables() -> tuple[NDArray[np.uint32], NDArray[np.uint32], Integers]:
    """Map each code point to its letter, or to the number of its expansion; list the expansions and their bounds."""
    plain = np.arange(0x110000, dtype=np.uint32)
    for flag, blocks in ((IDEOGRAPH, _IDEOGRAPH_BLOCKS), (UNSPACED, _UNSPACED_BLOCKS)):
        for start, stop in blocks:
            plain[start:stop] |= flag
    for start, stop in [(ord(" "), ord(" ") + 1), *_SYMBOL_BLOCKS]:
        plain[start:stop] = _GAP
    old = (*range(0x3400), *range(0xA490, 0x10500), *range(0x1D000, 0x1D800), *range(0x2F800, 0x2FA20))
    codes = [code for code in old if unicode_data.category(chr(code)) != "Cn"]
    codes += [code for start, stop in _NEWER_CASED_BLOCKS for code in range(start, stop)]
    table, expansions = plain.copy(), list[str]()
    for code in codes:
        folded = _fold(chr(code))
        if len(folded) == 1:
            table[code] = plain[ord(folded)]
        else:
            table[code] = _EXPANDS + len(expansions)
            expansions.append(folded)
    table[0] = _END_OF_TEXT
    return table, plain[_code_points("".join(expansions))], np.cumsum([0, *map(len, expansions)])


def _code_points(text: str) -> NDArray[np.uint32]:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")


def _look_up(text: str) -> NDArray[np.unsignedinteger]:
    table, expansions, bounds = _tables()
    if text.isascii():
        return np.frombuffer(text.encode().translate(table[:256].astype(np.uint8).tobytes()), np.uint8)
    codes = table.take(_code_points(text), mode="clip")  # here and below: twice as fast as checking the bounds
    places = np.flatnonzero(codes >= _EXPANDS)
    if not len(places):
        return codes
    numbers = codes[places] - _EXPANDS
    sizes = bounds[numbers + 1] - bounds[numbers]
    gaps = np.repeat(places - np.arange(len(places)), sizes)
    return np.insert(np.delete(codes, places), gaps, expansions[joined_ranges(bounds[numbers], sizes)])


def _in_windows(texts: Sequence[str]) -> Iterator[str]:
    """Yield the texts, each with a NUL after it, a window at a time. A long one is never copied whole."""
    for is_long, group in itertools.groupby(
        (text.replace("\0", " ") for text in texts), lambda text: len(text) > WINDOW
    ):
        for part in (part for text in group for part in (text, "\0")) if is_long else ["\0".join([*group, ""])]:
            yield from (part[start : start + WINDOW] for start in range(0, len(part), WINDOW))


def letters_of(texts: Sequence[str]) -> Letters:
    """Reduce texts to their letters."""
    codes, begins_word = bytearray(), bytearray()  # they grow in place, where joining arrays would hold a text twice
    joins = np.zeros(1, np.bool_)
    for window in map(_look_up, _in_windows(texts)):
        joins = np.concatenate([joins[-1:], window > _END_OF_TEXT])
        if window.itemsize > 1:
            joins[1:] &= window < IDEOGRAPH
        kept = np.flatnonzero(window != _GAP)
        codes += window.take(kept, mode="clip").astype(np.uint32, copy=False).data
        begins_word += (~(joins[:-1] & joins[1:]).take(kept, mode="clip")).data
    all_codes = np.frombuffer(codes, np.uint32)
    return Letters(all_codes, np.frombuffer(begins_word, np.bool_), np.flatnonzero(all_codes == _END_OF_TEXT))


@functools.lru_cache(maxsize=2)
def _powers(count: int) -> tuple[Hashes, Hashes]:
    """List the first powers of the hash's base and of its inverse, modulo 2**64."""
    forward, backward = np.full(count, _BASE, np.uint64), np.full(count, pow(_BASE, -1, 1 << 64), np.uint64)
    backward[0] = 1  # so that even a span's first letter is multiplied, and reaches the high bits
    return np.cumprod(forward, out=forward), np.cumprod(backward, out=backward)


class Window:
    """A polynomial hash of any span of some letters, at the price of two look-ups."""

    def __init__(self, codes: NDArray[np.uint32], start: int, reach: int) -> None:
        self.start, self.stop = start, min(start + WINDOW, len(codes))
        codes = codes[start : self.stop + reach]
        forward, self._backward = _powers(1 << (WINDOW + reach).bit_length())
        self._sums = np.empty(len(codes) + 1, np.uint64)
        self._sums[0] = 0
        np.multiply(codes, forward[: len(codes)], out=self._sums[1:])
        np.cumsum(self._sums, out=self._sums)

    def hash(self, starts: Integers, lengths: Integers) -> Hashes:
        """Hash spans whose starts count from the window's."""
        return (self._sums[starts + lengths] - self._sums[starts]) * self._backward[starts]

    def hash_heads(self, starts: Integers, lengths: Iterable[int]) -> Iterator[Hashes]:
        """Hash the spans of each length at all `starts`. One that runs past the last letter ends there."""
        before, scales = self._sums.take(starts, mode="clip"), self._backward.take(starts, mode="clip")
        for length in lengths:
            hashes = self._sums[min(length, len(self._sums) - 1) :].take(starts, mode="clip")
            hashes -= before
            hashes *= scales
            yield hashes


def windows(codes: NDArray[np.uint32], reach: int) -> Iterator[Window]:
    """Cover the letters with windows that can hash spans of up to `reach` letters."""
    return (Window(codes, start, reach) for start in range(0, len(codes), WINDOW))


def hash_spans(codes: NDArray[np.uint32], starts: Integers, lengths: Integers) -> Hashes:
    """Hash spans whose `starts` are in order."""
    hashes = np.empty(len(starts), np.uint64)
    for window in windows(codes, int(lengths.max(initial=0))):
        some = slice(*np.searchsorted(starts, [window.start, window.stop]))
        hashes[some] = window.hash(starts[some] - window.start, lengths[some])
    return hashes
