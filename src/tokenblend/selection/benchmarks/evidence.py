"""Which spans of benchmark items are evidence that a document holds the item.

Each text of an item is evidence whole, unless it is very short or an answer. So is each run of `ngram` of its words
that says enough once numbers, repeated words and boilerplate are left out.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenblend.hashing import among
from tokenblend.selection.benchmarks.letters import (
    IDEOGRAPH,
    UNSPACED,
    Hashes,
    Integers,
    Letters,
    hash_spans,
    letters_of,
)

Flags = NDArray[np.bool_]


LENGTH_BITS = 24

LONGEST_SPAN = (1 << LENGTH_BITS) - 1

_LEAST_LETTERS = 16  # an ideograph counts as two

_LEAST_WORDS = 4  # of a whole item, unless it has twice the least letters

_LETTERS_PER_WORD = 2  # a run needs more than this on average, in words that count

_REPEAT_DISTANCE = 4

# Boilerplate is a phrase of this many words that more than so many different items have. It is shorter than a run so
# that a short template is seen too, whatever follows it.
_PHRASE_WORDS, MOST_SHARING = 8, 4

# Up to so many texts with less than this share of their own are one question, with each of its options.
_MOST_VARIANTS, _LEAST_OWN_SHARE = 12, 0.2

_QUARTERS = 4  # of a word: an ideograph is half a word, and a letter of another script without spaces a quarter


class Text(NamedTuple):
    """An item, or a field of it."""

    text: str
    item: int
    group: int
    """Boilerplate is what the texts of one group share. Those of group -1 have none."""
    ngram: int
    is_answer: bool


class Spans(NamedTuple):
    """Spans of the items' letters, in the order of their starts."""

    starts: Integers
    lengths: Integers
    items: Integers


class Evidence(NamedTuple):
    codes: NDArray[np.uint32]
    wholes: Spans
    runs: Spans
    boilerplate_ngrams: int
    """Different runs that would be evidence if they held no boilerplate."""

    def hash(self, most_letters: int = LONGEST_SPAN) -> Hashes:
        """Hash the first letters of the wholes, and then of the runs."""
        cut = ((spans.starts, np.minimum(spans.lengths, most_letters)) for spans in (self.wholes, self.runs))
        return np.concatenate([hash_spans(self.codes, *spans) for spans in cut])


def starts_group(*columns: NDArray[np.generic]) -> Flags:
    """Mark the rows of sorted columns that differ from the row before."""
    differs = np.ones(len(columns[0]), np.bool_)
    differs[1:] = np.logical_or.reduce([column[1:] != column[:-1] for column in columns])
    return differs


def _totals(values: NDArray[np.generic]) -> Integers:
    """Sum the values before each position, and then all."""
    return np.concatenate([[0], np.cumsum(values, dtype=np.int64)])


class _Words:
    """The words of all texts. A run of them is given by its first word and the word after its last."""

    def __init__(self, letters: Letters) -> None:
        self.codes = letters.codes
        self.starts = np.flatnonzero(letters.begins_word)
        self.text_stops = np.searchsorted(self.starts, letters.text_ends)
        self.text_firsts = np.concatenate([[0], self.text_stops + 1])[:-1]
        self.texts = np.repeat(np.arange(len(self.text_stops), dtype=np.int32), self.text_stops + 1 - self.text_firsts)
        initials, lengths = self.codes[self.starts], np.diff(self.starts, append=len(self.codes))
        is_ideograph = (initials & IDEOGRAPH) != 0
        self.quarters_before = _totals(np.select([is_ideograph, (initials & UNSPACED) != 0], [2, 1], _QUARTERS))
        self.sizes = (lengths + is_ideograph).astype(np.int32)
        self.is_telling = (initials < ord("0")) | (initials > ord("9"))
        hashes = hash_spans(self.codes, self.starts, lengths)
        for distance in range(1, _REPEAT_DISTANCE + 1):
            in_other_text = self.texts[distance:] != self.texts[:-distance]
            self.is_telling[distance:] &= (hashes[distance:] != hashes[:-distance]) | in_other_text

    def runs(self, words_by_text: Integers) -> tuple[Integers, Integers]:
        """List every run of so many words that lies within a text."""
        stops = np.searchsorted(self.quarters_before, self.quarters_before[:-1] + _QUARTERS * words_by_text[self.texts])
        firsts = np.flatnonzero(stops <= self.text_stops[self.texts])
        return firsts, stops[firsts]

    def spans(self, firsts: Integers, stops: Integers, item_of_text: Integers) -> Spans:
        return Spans(self.starts[firsts], self.starts[stops] - self.starts[firsts], item_of_text[self.texts[firsts]])

    def hash(self, firsts: Integers, stops: Integers) -> Hashes:
        return hash_spans(self.codes, self.starts[firsts], self.starts[stops] - self.starts[firsts])

    def count_letters(self, firsts: Integers, stops: Integers, counted: Flags | bool) -> Integers:
        before = _totals(self.sizes * counted)
        return before[stops] - before[firsts]

    def count_quarters(self, firsts: Integers, stops: Integers) -> Integers:
        return self.quarters_before[stops] - self.quarters_before[firsts]

    def within(self, firsts: Integers, stops: Integers) -> Flags:
        """Mark the words of these runs."""
        opened, closed = (np.bincount(edges, minlength=len(self.starts)) for edges in (firsts, stops))
        return np.cumsum(opened - closed) > 0


def _find_boilerplate(words: _Words, ngrams: Integers, groups: Integers) -> Flags:
    """Mark the words of phrases that many texts of a group share. Copies of one text count as one."""
    firsts, stops = words.runs(np.where(groups < 0, LONGEST_SPAN, np.minimum(ngrams, _PHRASE_WORDS)))
    _, originals = np.unique(words.hash(words.text_firsts, words.text_stops), return_inverse=True)
    hashes = words.hash(firsts, stops) + groups.astype(np.uint64)[words.texts[firsts]]
    ordered = np.sort(hashes)
    frequent = ordered[MOST_SHARING:][ordered[MOST_SHARING:] == ordered[:-MOST_SHARING]]
    if not len(frequent):
        return np.zeros(len(words.starts), np.bool_)
    frequent = frequent[starts_group(frequent)]
    phrases = np.searchsorted(frequent, hashes)
    found = frequent.take(phrases, mode="clip") == hashes
    firsts, stops, phrases = firsts[found], stops[found], phrases[found]
    texts = words.texts[firsts]

    def count_sharing(counted: Flags) -> Integers:
        pairs = np.sort((phrases * len(ngrams) + originals[texts])[counted[texts]])
        return np.bincount(pairs[starts_group(pairs)] // len(ngrams), minlength=len(frequent))[phrases]

    sharing = count_sharing(np.ones(len(ngrams), np.bool_))
    is_shared = words.within(firsts[sharing > MOST_SHARING], stops[sharing > MOST_SHARING])
    own, whole = (words.count_letters(words.text_firsts, words.text_stops, counted) for counted in (~is_shared, True))
    is_boilerplate = (sharing > _MOST_VARIANTS) | (count_sharing(own >= _LEAST_OWN_SHARE * whole) > MOST_SHARING)
    return words.within(firsts[is_boilerplate], stops[is_boilerplate])


def _short_runs(words: _Words, is_own: Flags, ngrams: Integers) -> tuple[Integers, Integers]:
    """List the texts' own words, where they all stand together and make a phrase that is shorter than `ngram`."""
    before = _totals(is_own)
    firsts = np.searchsorted(before, before[words.text_firsts], "right") - 1
    stops = np.searchsorted(before, before[words.text_stops])
    quarters = words.count_quarters(firsts, stops)
    are_together = stops - firsts == before[words.text_stops] - before[words.text_firsts]
    chosen = are_together & (quarters >= _QUARTERS * _PHRASE_WORDS) & (quarters < _QUARTERS * ngrams)
    return firsts[chosen], stops[chosen]


def find_evidence(texts: Sequence[Text], common: Hashes | None = None) -> Evidence:
    """Choose the spans to look for. `common` are the hashes of runs that are boilerplate in the corpus."""
    words = _Words(letters_of([text.text for text in texts]))
    items, groups, ngrams, answers = np.array([text[1:] for text in texts], np.int64).reshape(-1, 4).T
    firsts, stops = words.text_firsts, words.text_stops
    sizes = words.count_letters(firsts, stops, True)
    has_words = words.count_quarters(firsts, stops) >= _QUARTERS * np.minimum(ngrams, _LEAST_WORDS)
    is_distinct = (sizes >= np.where(has_words, 1, 2) * _LEAST_LETTERS) & (sizes <= LONGEST_SPAN) & (answers == 0)
    wholes = words.spans(firsts[is_distinct], stops[is_distinct], items)

    is_own = ~_find_boilerplate(words, ngrams, groups)
    firsts, stops = np.hstack([words.runs(ngrams), _short_runs(words, is_own, ngrams)])
    order = np.argsort(firsts, kind="stable")
    firsts, stops = firsts[order], stops[order]
    if common is not None:
        is_common = among(words.hash(firsts, stops), common)
        is_own &= ~words.within(firsts[is_common], stops[is_common])
    needed = np.maximum(_LEAST_LETTERS, _LETTERS_PER_WORD * ngrams + 1)[words.texts[firsts]]
    is_strong = words.count_letters(firsts, stops, is_own & words.is_telling) >= needed
    is_boilerplate = ~is_strong & (words.count_letters(firsts, stops, words.is_telling) >= needed)
    boilerplate = np.sort(words.hash(firsts[is_boilerplate], stops[is_boilerplate]))
    is_strong &= words.starts[stops] - words.starts[firsts] <= LONGEST_SPAN
    runs = words.spans(firsts[is_strong], stops[is_strong], items)
    return Evidence(words.codes, wholes, runs, int(starts_group(boilerplate).sum()))
