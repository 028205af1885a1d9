"""Find benchmark items in documents.

The index holds a 64-bit hash of each span of letters that is evidence of an item. A text holds a span if it has those
letters from the start of a word to the end of one, however it spaces them in between. At each word of a text:

    1. a bit set says whether a span may begin with the next 8, 16 or 32 letters, its "head";
    2. a sorted list of heads gives the lengths of the spans that do;
    3. the sorted hashes of the spans say whether the text has one, and of which items.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from tokenblend.selection.evidence import LONGEST_SPAN, find_evidence, starts_group
from tokenblend.selection.letters import Hashes, Integers, Letters, Window, hash_spans, letters_of, ranges, windows

SCAN_VERSION = 1
"""Raise it when the same items and texts could give other hits: stored hits are keyed by it."""
MOST_ITEMS_PER_TEXT = 4

_HEAD_LETTERS = (8, 16, 32)
_LENGTH_BITS = np.uint64(LONGEST_SPAN)
_BITS_PER_HEAD = 16
_PROBES = (np.uint64(1), np.uint64(0xBF58476D1CE4E5B9))
_SPANS_AT_ONCE = 1 << 18


class BenchmarkItem(NamedTuple):
    text: str
    ngram: int


class _Heads(NamedTuple):
    """The heads of one size."""

    letters: int
    entries: Hashes
    """Sorted. The high bits are those of a head's hash, and the low bits the length of a span that it begins."""
    bits: NDArray[np.uint8]


@dataclass(frozen=True, eq=False)
class BenchmarkIndex:
    """The spans to look for."""

    heads: list[_Heads]
    hashes: Hashes
    """Of the spans, sorted. One that several items have stands several times."""
    owners: NDArray[np.uint32]
    """For each hash, twice the item's number, plus one if the span is the whole item."""
    longest_span: int
    unmatchable: list[int]
    """Items that can never be found, being too short to be told from ordinary text."""
    boilerplate_ngrams: int
    """Different runs of words that are not looked for, because many items share most of their words."""

    def to_bytes(self) -> bytes:
        heads = [(one.letters, _stored(one.entries, "<u8"), one.bits.data) for one in self.heads]
        spans = _stored(self.hashes, "<u8"), _stored(self.owners, "<u4")
        return msgspec.msgpack.encode((heads, *spans, self.longest_span, self.unmatchable, self.boilerplate_ngrams))

    @classmethod
    def from_bytes(cls, data: bytes) -> "BenchmarkIndex":
        heads, hashes, owners, *rest = msgspec.msgpack.decode(data)
        heads = [_Heads(size, np.frombuffer(one, "<u8"), np.frombuffer(bits, np.uint8)) for size, one, bits in heads]
        return cls(heads, np.frombuffer(hashes, "<u8"), np.frombuffer(owners, "<u4"), *rest)


def _stored(array: NDArray[np.generic], dtype: str) -> memoryview:
    return np.asarray(array, dtype).data


def _bit_places(hashes: Hashes, probe: np.uint64, size_bytes: int) -> tuple[Integers, NDArray[np.uint8]]:
    """Give the byte and the bit for each hash, in a bit set whose size is a power of two."""
    places = ((hashes * probe) >> np.uint64(62 - size_bytes.bit_length())).view(np.int64)
    return places >> 3, np.uint8(1) << (places.astype(np.uint8) & np.uint8(7))


def _index_heads(letters: int, hashes: Hashes, lengths: Integers) -> _Heads:
    entries = np.sort((hashes & ~_LENGTH_BITS) | lengths.astype(np.uint64))
    bits = np.zeros(1 << max(14, (len(hashes) * _BITS_PER_HEAD // 8).bit_length()), np.uint8)
    for probe in _PROBES:
        np.bitwise_or.at(bits, *_bit_places(hashes, probe, len(bits)))
    return _Heads(letters, entries[starts_group(entries)], bits)


def build_index(items: Sequence[BenchmarkItem]) -> BenchmarkIndex:
    """Index the items. Hits name them by their place in this list."""
    if any(item.ngram < 1 for item in items):
        raise ValueError("ngram must be at least 1.")
    letters = letters_of([item.text for item in items])
    ngrams = np.array([min(item.ngram, LONGEST_SPAN) for item in items], np.int64)
    wholes, runs, boilerplate_ngrams = find_evidence(letters, ngrams)

    def hash_all(most_letters: int) -> Hashes:
        cut = ((spans.starts, np.minimum(spans.lengths, most_letters)) for spans in (wholes, runs))
        return np.concatenate([hash_spans(letters.codes, *spans) for spans in cut])

    lengths = np.concatenate([wholes.lengths, runs.lengths])
    sizes = np.searchsorted(_HEAD_LETTERS, lengths, "right") - 1
    heads = [
        _index_heads(head_letters, hash_all(head_letters)[chosen], lengths[chosen])
        for size, head_letters in enumerate(_HEAD_LETTERS)
        if (chosen := sizes == size).any()
    ]
    owners = np.concatenate([2 * wholes.items + 1, 2 * runs.items]).astype(np.uint32)
    unmatchable = np.flatnonzero(np.bincount(owners // 2, minlength=len(items)) == 0).tolist()
    hashes = hash_all(LONGEST_SPAN)
    order = np.argsort(hashes, kind="stable")
    hashes, owners = hashes[order], owners[order]
    kept = starts_group(hashes, owners)
    return BenchmarkIndex(
        heads, hashes[kept], owners[kept], int(lengths.max(initial=0)), unmatchable, boilerplate_ngrams
    )


def _candidates(heads: _Heads, window: Window, starts: Integers) -> Iterator[tuple[Integers, Integers]]:
    """Yield the starts and lengths of the spans of a window that begin as a span of the index does."""
    hashes = window.hash(starts, heads.letters)
    for probe in _PROBES:
        places, bits = _bit_places(hashes, probe, len(heads.bits))
        passed = np.flatnonzero((heads.bits.take(places) & bits) != 0)
        starts, hashes = starts[passed], hashes[passed]
    firsts = np.searchsorted(heads.entries, hashes & ~_LENGTH_BITS)
    counts = np.searchsorted(heads.entries, hashes | _LENGTH_BITS, "right") - firsts
    # A template begins items of many lengths.
    step = max(1, _SPANS_AT_ONCE // int(counts.max(initial=1) or 1))
    for some in (slice(at, at + step) for at in range(0, len(starts), step)):
        lengths = heads.entries[ranges(firsts[some], counts[some])] & _LENGTH_BITS
        yield np.repeat(starts[some], counts[some]), lengths.view(np.int64)


def _matches(index: BenchmarkIndex, letters: Letters) -> Iterator[Integers]:
    """Yield rows of text numbers, places in the index and lengths, for the spans that the texts hold."""
    for window in windows(letters.codes, index.longest_span):
        words = np.flatnonzero(letters.begins_word[window.start : window.stop]) + window.start
        for heads in index.heads:
            for starts, lengths in _candidates(heads, window, words):
                ends_word = letters.begins_word.take(starts + lengths, mode="clip")
                starts, lengths = starts[ends_word], lengths[ends_word]
                hashes = window.hash(starts, lengths)
                places = np.searchsorted(index.hashes, hashes)
                found = index.hashes.take(places, mode="clip") == hashes
                yield np.stack([np.searchsorted(letters.text_ends, starts[found]), places[found], lengths[found]])


def _among_first(groups: Integers, most: int) -> NDArray[np.bool_]:
    """Mark the first `most` of each value in a sorted array."""
    return np.arange(len(groups)) - np.searchsorted(groups, groups) < most


def find_items(index: BenchmarkIndex, texts: Sequence[str]) -> list[tuple[int, int]]:
    """List the hits as (text number, item number), in the order of the texts.

    A text has at most MOST_ITEMS_PER_TEXT, best first: items that it holds whole, then those that it shares most with.
    """
    numbers, places, lengths = np.hstack([np.empty((3, 0), np.int64), *_matches(index, letters_of(texts))])
    _, distinct = np.unique(numbers * len(index.hashes) + places, return_index=True)
    numbers, places, lengths = numbers[distinct], places[distinct], lengths[distinct]
    counts = np.searchsorted(index.hashes, index.hashes[places], "right") - places
    counts = np.minimum(counts, 2 * MOST_ITEMS_PER_TEXT)  # an item may have thousands of copies
    owners = index.owners[ranges(places, counts)]
    pairs, pair_of_span = np.unique(np.repeat(numbers, counts) << 32 | owners >> 1, return_inverse=True)
    is_whole = np.bincount(pair_of_span, owners & 1) > 0
    shared_letters = np.bincount(pair_of_span, np.repeat(lengths, counts))
    pairs = pairs[np.lexsort((-shared_letters, ~is_whole, pairs >> 32))]
    return [divmod(pair, 1 << 32) for pair in pairs[_among_first(pairs >> 32, MOST_ITEMS_PER_TEXT)].tolist()]
