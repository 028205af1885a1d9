"""Which spans of benchmark items are evidence that a document holds the item.

An item is evidence whole, unless it is very short. So is each run of `ngram` of its words that says enough once
numbers, repeated words and boilerplate are left out.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenblend.selection.letters import IDEOGRAPH, UNSPACED, Hashes, Integers, Letters, hash_spans

LENGTH_BITS = 24
LONGEST_SPAN = (1 << LENGTH_BITS) - 1
_LEAST_LETTERS = 16  # an ideograph counts as two
_LEAST_WORDS = 4  # of a whole item, unless it has twice the least letters
_LETTERS_PER_WORD = 2  # a run needs more than this on average, in words that count
_REPEAT_DISTANCE = 4
# Boilerplate is a phrase of this many words that more than so many different items have. It is shorter than a run so
# that a short template is seen too, whatever follows it.
_PHRASE_WORDS, _MOST_SHARING = 8, 4
_QUARTERS = 4  # of a word: an ideograph is half a word, and a letter of another script without spaces a quarter


class Spans(NamedTuple):
    """Spans of the items' letters, in the order of their starts."""

    starts: Integers
    lengths: Integers
    items: NDArray[np.int32]


class Evidence(NamedTuple):
    wholes: Spans
    runs: Spans
    boilerplate_ngrams: int
    """Different runs that would be evidence if they held no boilerplate."""


def starts_group(*columns: NDArray[np.generic]) -> NDArray[np.bool_]:
    """Mark the rows of sorted columns that differ from the row before."""
    differs = np.ones(len(columns[0]), np.bool_)
    differs[1:] = np.logical_or.reduce([column[1:] != column[:-1] for column in columns])
    return differs


def _totals(values: NDArray[np.generic]) -> Integers:
    """Sum the values before each position, and then all."""
    return np.concatenate([[0], np.cumsum(values, dtype=np.int64)])


class _Words:
    """The words of all items. A run of them is given by its first word and the word after its last."""

    def __init__(self, letters: Letters) -> None:
        self.codes = letters.codes
        self.starts = np.flatnonzero(letters.begins_word)
        self.item_stops = np.searchsorted(self.starts, letters.text_ends)
        self.item_firsts = np.concatenate([[0], self.item_stops + 1])[:-1]
        self.items = np.repeat(np.arange(len(self.item_stops), dtype=np.int32), self.item_stops + 1 - self.item_firsts)
        initials, lengths = self.codes[self.starts], np.diff(self.starts, append=len(self.codes))
        is_ideograph = (initials & IDEOGRAPH) != 0
        self.quarters_before = _totals(np.select([is_ideograph, (initials & UNSPACED) != 0], [2, 1], _QUARTERS))
        self.sizes = (lengths + is_ideograph).astype(np.int32)
        self.is_telling = (initials < ord("0")) | (initials > ord("9"))
        hashes = hash_spans(self.codes, self.starts, lengths)
        for distance in range(1, _REPEAT_DISTANCE + 1):
            in_other_item = self.items[distance:] != self.items[:-distance]
            self.is_telling[distance:] &= (hashes[distance:] != hashes[:-distance]) | in_other_item

    def runs(self, words_by_item: Integers) -> tuple[Integers, Integers]:
        """List every run of so many words that lies within an item."""
        stops = np.searchsorted(self.quarters_before, self.quarters_before[:-1] + _QUARTERS * words_by_item[self.items])
        firsts = np.flatnonzero(stops <= self.item_stops[self.items])
        return firsts, stops[firsts]

    def spans(self, firsts: Integers, stops: Integers) -> Spans:
        return Spans(self.starts[firsts], self.starts[stops] - self.starts[firsts], self.items[firsts])

    def hash(self, firsts: Integers, stops: Integers) -> Hashes:
        starts, lengths, _ = self.spans(firsts, stops)
        return hash_spans(self.codes, starts, lengths)

    def count_letters(self, firsts: Integers, stops: Integers, counted: NDArray[np.bool_] | bool) -> Integers:
        before = _totals(self.sizes * counted)
        return before[stops] - before[firsts]


def _find_boilerplate(words: _Words, ngrams: Integers) -> NDArray[np.bool_]:
    """Mark the words of phrases that many items share. Copies of one item count as one."""
    firsts, stops = words.runs(np.minimum(ngrams, _PHRASE_WORDS))
    _, originals = np.unique(words.hash(words.item_firsts, words.item_stops), return_inverse=True)
    hashes, owners = words.hash(firsts, stops), originals[words.items[firsts]]
    ordered = np.sort(hashes)
    frequent = ordered[_MOST_SHARING:][ordered[_MOST_SHARING:] == ordered[:-_MOST_SHARING]]
    if not len(frequent):
        return np.zeros(len(words.starts), np.bool_)
    frequent = frequent[starts_group(frequent)]
    phrases = np.searchsorted(frequent, hashes)
    found = np.flatnonzero(frequent.take(phrases, mode="clip") == hashes)
    pairs = np.sort(phrases[found] * len(ngrams) + owners[found])
    sharing = np.bincount(pairs[starts_group(pairs)] // len(ngrams))
    shared = found[sharing[phrases[found]] > _MOST_SHARING]
    opened, closed = (np.bincount(edges[shared], minlength=len(words.starts)) for edges in (firsts, stops))
    return np.cumsum(opened - closed) > 0


def find_evidence(letters: Letters, ngrams: Integers) -> Evidence:
    """Choose the spans to look for, given each item's letters and `ngram`."""
    words = _Words(letters)
    firsts, stops = words.item_firsts, words.item_stops
    sizes = words.count_letters(firsts, stops, True)
    quarters = words.quarters_before[stops] - words.quarters_before[firsts]
    has_words = quarters >= _QUARTERS * np.minimum(ngrams, _LEAST_WORDS)
    is_distinct = (sizes >= np.where(has_words, 1, 2) * _LEAST_LETTERS) & (sizes <= LONGEST_SPAN)
    wholes = words.spans(firsts[is_distinct], stops[is_distinct])

    is_own = words.is_telling & ~_find_boilerplate(words, ngrams)
    firsts, stops = words.runs(ngrams)
    needed = np.maximum(_LEAST_LETTERS, _LETTERS_PER_WORD * ngrams + 1)[words.items[firsts]]
    is_strong = words.count_letters(firsts, stops, is_own) >= needed
    is_boilerplate = ~is_strong & (words.count_letters(firsts, stops, words.is_telling) >= needed)
    boilerplate = np.sort(words.hash(firsts[is_boilerplate], stops[is_boilerplate]))
    is_strong &= words.starts[stops] - words.starts[firsts] <= LONGEST_SPAN
    return Evidence(wholes, words.spans(firsts[is_strong], stops[is_strong]), int(starts_group(boilerplate).sum()))
