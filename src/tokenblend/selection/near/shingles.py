"""Texts as shingles: a hash of every five words in a row. Also, which of those are boilerplate.

A word is a run of letters and digits, with the signs up to the next: `a + b` has two, and differs from `a - b`. In a
script without spaces, each character is a word. The amount of white space and the case of ASCII letters do not count.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenblend.arrays import Integers, bounds_of, joined_ranges
from tokenblend.hashing import Hashes, among, checksum, mix
from tokenblend.selection.benchmarks.letters import hash_spans

Flags = NDArray[np.bool_]

_WORDS = 5
_LONGEST_WORD_BYTES = 1 << 16
_LONGEST_TEXT_BYTES = 8 << 20
"""A longer one counts as one word, and so is near no other: the arrays take some 20 times a text's size."""
_FOLDED = bytes(0 if code <= ord(" ") else code for code in bytes(range(256)).lower())
_LETTER = 2
_RANKS = bytes(_LETTER if code >= 0x80 or bytes([code]).isalnum() else min(code, 1) for code in range(256))
"""Space, sign, letter. A piece begins where the rank rises."""
_UNSPACED = np.zeros(1 << 16, bool)
"""By a character's first two bytes in UTF-8: Thai to Myanmar, Khmer, Chinese and Japanese, their signs, and emoji."""
_UNSPACED[np.r_[0xE0B8:0xE183, 0xE19E:0xE1A0, 0xE300:0xEA00, 0xEFA4:0xEFAC, 0xEFBC:0xEFC0, 0xF000:0xF100]] = True

_LEGAL_STEMS = (
    *(b"licens", b"licenc", b"sublic", b"copyri", b"permis", b"redist", b"warran", b"mercha", b"infrin", b"noninf"),
    *(b"discla", b"liabil", b"liable", b"damage", b"dealin"),
)
_LEGAL = np.sort(np.array([int.from_bytes(stem, "little") for stem in _LEGAL_STEMS], np.uint64))
_LEGAL_REACH = 120
"""Three such words within so many make a licence."""
_LEGAL_MARGIN = 50
"""Common text this close to a licence is a part of it."""

_LEAST_OWN_SHINGLES, _LEAST_OWN_SHARE = 20, 0.05
"""A text with no such stretch of its own is a copy of the common text, with a footer or a few edits."""


class Shingles(NamedTuple):
    hashes: Hashes
    bounds: Integers
    """Text i has hashes[bounds[i]:bounds[i + 1]]. One of under five words has a single shingle."""
    is_legal: Flags
    """Whether the shingle begins with a word that is typical of licences."""

    @property
    def texts(self) -> Integers:
        """The number of each shingle's text."""
        return np.repeat(np.arange(len(self.bounds) - 1), np.diff(self.bounds))


def shingles_of(texts: Sequence[str]) -> Shingles:
    encoded = [text.strip().encode(errors="replace") for text in texts]
    encoded = [text if len(text) <= _LONGEST_TEXT_BYTES else checksum(text).encode() for text in encoded]
    byte_bounds = bounds_of(np.fromiter(map(len, encoded), np.int64, len(encoded)))
    data = b"".join([*encoded, bytes(8)]).translate(_FOLDED)
    starts, begins_word = _pieces(data, byte_bounds)
    lengths = np.minimum(np.diff(starts, append=byte_bounds[-1]), _LONGEST_WORD_BYTES)
    pieces = mix(hash_spans(np.frombuffer(data, np.uint8), starts, lengths))  # spaces are 0, and add nothing
    first_pieces = np.flatnonzero(begins_word)
    words, starts = np.add.reduceat(pieces, first_pieces), starts[first_pieces]
    word_bounds = np.searchsorted(starts, byte_bounds)
    word_counts = np.diff(word_bounds)
    counts = np.maximum(word_counts - (_WORDS - 1), word_counts > 0)
    firsts = joined_ranges(word_bounds[:-1], counts)
    hashes = mix(hash_spans(words, firsts, np.repeat(np.minimum(word_counts, _WORDS), counts)))
    eight_bytes = np.ndarray(len(data) - 7, "<u8", data, strides=(1,))
    return Shingles(hashes, bounds_of(counts), among(eight_bytes[starts[firsts]] & np.uint64((1 << 48) - 1), _LEGAL))


def _pieces(data: bytes, text_bounds: Integers) -> tuple[Integers, Flags]:
    """Cut words at their spaces. Gives where the pieces start, and which of them begin a word."""
    codes, ranks = np.frombuffer(data, np.uint8), np.frombuffer(data.translate(_RANKS), np.uint8)
    begins = np.zeros(len(data), bool)
    begins[1:] = ranks[1:] > ranks[:-1]
    wide = np.flatnonzero(codes >= 0xE0)
    unspaced = wide[_UNSPACED[codes[wide].astype(np.intp) << 8 | codes[wide + 1]]]
    begins[unspaced] = begins[text_bounds[:-1]] = True
    starts = np.flatnonzero(begins[: text_bounds[-1]])
    begins_word = ranks[starts] == _LETTER
    begins_word[np.searchsorted(starts, text_bounds[:-1][np.diff(text_bounds) > 0])] = True
    return starts, begins_word


def own_shingles(shingles: Shingles, common: Hashes, is_prompt: Flags) -> Flags:
    """Flag what is left of each text without licences, and without what many documents have in `common`.

    A prompt always loses the common text, since its question may be one word. A text that would lose all keeps all.
    """
    texts, sizes = shingles.texts, np.diff(shingles.bounds)
    is_common = among(shingles.hashes, common)
    is_own = ~_in_licences(shingles, texts, 0)
    if is_common.any():
        is_own &= ~(is_common & _in_licences(shingles, texts, _LEGAL_MARGIN))
        least = np.maximum(_LEAST_OWN_SHINGLES, _LEAST_OWN_SHARE * sizes)
        loses_common = is_prompt | (_longest_runs(is_own & ~is_common, texts, len(sizes)) >= least)
        is_own &= ~(is_common & loses_common[texts])
    return is_own | (np.bincount(texts[is_own], minlength=len(sizes)) == 0)[texts]


def _in_licences(shingles: Shingles, texts: Integers, margin: int) -> Flags:
    legal = np.flatnonzero(shingles.is_legal)
    firsts, thirds = legal[:-2], legal[2:]
    are_close = (thirds - firsts <= _LEGAL_REACH) & (texts[firsts] == texts[thirds])
    firsts, thirds = firsts[are_close], thirds[are_close]
    steps = np.zeros(len(texts) + 1, np.int32)
    np.add.at(steps, np.maximum(firsts - margin, shingles.bounds[texts[firsts]]), 1)
    np.add.at(steps, np.minimum(thirds + margin, shingles.bounds[texts[firsts] + 1]), -1)
    return np.cumsum(steps[:-1], dtype=np.int32) > 0


def _longest_runs(flags: Flags, texts: Integers, count: int) -> Integers:
    starts = np.flatnonzero(np.diff(2 * texts + flags, prepend=-1))
    longest = np.zeros(count, np.int64)
    np.maximum.at(longest, texts[starts], np.diff(starts, append=len(flags)) * flags[starts])
    return longest
