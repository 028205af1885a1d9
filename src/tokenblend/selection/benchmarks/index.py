"""An index of the phrases of benchmarks' items, and the scan of documents for them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from tokenblend.arrays import joined_ranges
from tokenblend.hashing import among
from tokenblend.selection.benchmarks.evidence import LENGTH_BITS, LONGEST_SPAN, find_evidence, starts_group
from tokenblend.selection.benchmarks.items import BenchmarkItem, texts_of
from tokenblend.selection.benchmarks.letters import Hashes, Integers, Window, letters_of, unescaped, windows

_BITS_PER_KEY = 24
_KEYS_PER_BUCKET = 2
_KEYS_AT_ONCE = 1 << 18
SCAN_VERSION = 2
"""Raise it when the same items and texts could give other hits, or the index other bytes: both are stored."""
MOST_ITEMS_PER_TEXT = 4
_HEAD_LETTERS = (8, 16, 32)
_GROUP_CHARACTERS = 200_000  # most groups of texts then fit one window
_LENGTH_MASK = np.uint64(LONGEST_SPAN)
_MOST_ITEMS_PER_SPAN = 2 * MOST_ITEMS_PER_TEXT  # an item may have thousands of copies


def _slots(hashes: Hashes, count: int) -> Integers:
    """Map hashes to slots by their high bits. `count` is a power of two."""
    return (hashes >> np.uint64(65 - count.bit_length())).view(np.int64)


def _bit_places(hashes: Hashes, size_bytes: int) -> tuple[Integers, NDArray[np.uint8]]:
    slots = _slots(hashes, 8 * size_bytes)
    return slots >> 3, np.uint8(1) << (slots.astype(np.uint8) & np.uint8(7))


class HashTable(NamedTuple):
    """Sorted keys behind a bit set. Buckets stand in for a binary search, which would miss the cache at each step."""

    keys: Hashes
    bits: NDArray[np.uint8]
    bucket_starts: NDArray[np.uint32]

    @classmethod
    def of(cls, sorted_keys: Hashes) -> "HashTable":
        bits = np.zeros(1 << max(16, (len(sorted_keys) * _BITS_PER_KEY // 8).bit_length()), np.uint8)
        np.bitwise_or.at(bits, *_bit_places(sorted_keys, len(bits)))
        buckets = 1 << max(1, (len(sorted_keys) // _KEYS_PER_BUCKET).bit_length())
        sizes = np.bincount(_slots(sorted_keys, buckets), minlength=buckets)
        return cls(sorted_keys, bits, np.concatenate([[0], np.cumsum(sizes)]).astype(np.uint32))

    def find(self, hashes: Hashes, ignored_bits: int = 0) -> Iterator[tuple[Integers, Integers]]:
        """Yield places in `hashes` and in `keys` that are equal but for so many low bits, in batches."""
        places, bits = _bit_places(hashes, len(self.bits))
        passed = np.flatnonzero((self.bits.take(places, mode="clip") & bits) != 0)
        buckets = _slots(hashes[passed], len(self.bucket_starts) - 1)
        firsts = self.bucket_starts.take(buckets).astype(np.int64)
        counts = self.bucket_starts.take(buckets + 1) - firsts
        step = max(1, _KEYS_AT_ONCE // int(counts.max(initial=1)))
        for some in (slice(start, start + step) for start in range(0, len(passed), step)):
            asked, held = np.repeat(passed[some], counts[some]), joined_ranges(firsts[some], counts[some])
            equal = np.flatnonzero((hashes.take(asked) ^ self.keys.take(held)) < np.uint64(1 << ignored_bits))
            yield asked[equal], held[equal]

    def to_buffers(self) -> list[memoryview]:
        return [np.asarray(self.keys, "<u8").data, self.bits.data, np.asarray(self.bucket_starts, "<u4").data]

    @classmethod
    def from_buffers(cls, keys: bytes, bits: bytes, bucket_starts: bytes) -> "HashTable":
        return cls(np.frombuffer(keys, "<u8"), np.frombuffer(bits, np.uint8), np.frombuffer(bucket_starts, "<u4"))


@dataclass(frozen=True, eq=False)
class BenchmarkIndex:
    """The spans to look for."""

    heads: dict[int, HashTable]
    """By their number of letters. A key is a head's hash, with the length of a span that it begins in the low bits."""
    spans: HashTable
    """A span that several items have stands several times."""
    owners: NDArray[np.uint32]
    """For each span, twice the item's number, plus one if the span is the whole of the item or of a field that asks."""
    longest_span: int
    unmatchable: list[int]
    """Items that can never be found, being too short to be told from ordinary text."""
    boilerplate_ngrams: int
    """Different runs of words that are not looked for, because many items share most of their words."""

    def to_bytes(self) -> bytes:
        heads = {letters: table.to_buffers() for letters, table in self.heads.items()}
        arrays = heads, self.spans.to_buffers(), np.asarray(self.owners, "<u4").data
        return msgspec.msgpack.encode((*arrays, self.longest_span, self.unmatchable, self.boilerplate_ngrams))

    @classmethod
    def from_bytes(cls, data: bytes) -> "BenchmarkIndex":
        heads, spans, owners, *rest = msgspec.msgpack.decode(data)
        heads = {letters: HashTable.from_buffers(*buffers) for letters, buffers in heads.items()}
        return cls(heads, HashTable.from_buffers(*spans), np.frombuffer(owners, "<u4"), *rest)


def _among_first(ordered: NDArray[np.integer], most: int) -> NDArray[np.bool_]:
    """Mark the first `most` of each value in a sorted array."""
    marks = np.ones(len(ordered), np.bool_)
    marks[most:] = ordered[most:] != ordered[:-most]
    return marks


def _head_table(hashes: Hashes, lengths: Integers) -> HashTable:
    keys = np.sort((hashes & ~_LENGTH_MASK) | lengths.astype(np.uint64))
    return HashTable.of(keys[starts_group(keys)])


def build_index(items: Sequence[BenchmarkItem], preferred: int = 0) -> BenchmarkIndex:
    """Index the items. Hits name them by their place in this list. No other item hides one of the first `preferred`."""
    if any(item.ngram < 1 for item in items):
        raise ValueError("ngram must be at least 1.")
    evidence = find_evidence(texts_of(items))
    wholes, runs = evidence.wholes, evidence.runs
    lengths = np.concatenate([wholes.lengths, runs.lengths])
    sizes = np.searchsorted(_HEAD_LETTERS, lengths, "right") - 1
    heads = {}
    for size, head_letters in enumerate(_HEAD_LETTERS):
        chosen = sizes == size
        if chosen.any():
            heads[head_letters] = _head_table(evidence.hash(head_letters)[chosen], lengths[chosen])
    owners = np.concatenate([2 * wholes.items + 1, 2 * runs.items]).astype(np.uint32)
    unmatchable = np.flatnonzero(np.bincount(owners // 2, minlength=len(items)) == 0).tolist()
    hashes = evidence.hash()
    is_mixed = 0 < preferred < len(items)
    order = np.lexsort((owners >> 1 >= preferred, hashes)) if is_mixed else np.argsort(hashes, kind="stable")
    order = order[starts_group(hashes[order], owners[order])]
    order = order[_among_first(hashes[order], _MOST_ITEMS_PER_SPAN)]
    longest_span = int(lengths.max(initial=0))
    return BenchmarkIndex(
        heads, HashTable.of(hashes[order]), owners[order], longest_span, unmatchable, evidence.boilerplate_ngrams
    )


def _candidates(
    index: BenchmarkIndex, begins_word: NDArray[np.bool_], window: Window
) -> Iterator[tuple[Integers, Integers]]:
    """Yield the starts and lengths of a window's runs of words that begin like a span of the index, and are as long."""
    words = np.flatnonzero(begins_word[window.start : window.stop])
    for heads, hashes in zip(index.heads.values(), window.hash_heads(words, index.heads), strict=True):
        for asked, held in heads.find(hashes, LENGTH_BITS):
            starts, lengths = words[asked], (heads.keys[held] & _LENGTH_MASK).view(np.int64)
            stops = window.start + starts + lengths
            ends_word = (stops < len(begins_word)) & begins_word.take(stops, mode="clip")
            if ends_word.any():
                yield starts[ends_word], lengths[ends_word]


class Matches(NamedTuple):
    """Each time that a text holds a span."""

    texts: Integers
    places: Integers
    """In the index."""
    starts: Integers
    """In letters. Only their differences within a text have a meaning."""
    lengths: Integers


def find_spans(index: BenchmarkIndex, texts: Sequence[str]) -> Matches:
    texts, found = list(map(unescaped, texts)), [np.empty((4, 0), np.int64)]
    order = np.argsort([text.isascii() for text in texts], kind="stable")  # a group that is all ASCII is faster
    groups = np.cumsum([len(texts[number]) for number in order.tolist()]) // _GROUP_CHARACTERS
    for group in np.split(order, np.flatnonzero(np.diff(groups)) + 1):
        letters = letters_of([texts[number] for number in group.tolist()])
        for window in windows(letters.codes, index.longest_span):
            for starts, lengths in _candidates(index, letters.begins_word, window):
                for asked, held in index.spans.find(window.hash(starts, lengths)):
                    firsts = window.start + starts[asked]
                    numbers = group[np.searchsorted(letters.text_ends, firsts)]
                    found.append(np.stack([numbers, held, firsts, lengths[asked]]))
    return Matches(*np.hstack(found))


def find_items(
    index: BenchmarkIndex, texts: Sequence[str], preferred: int = 0, ignored: Hashes | None = None
) -> list[tuple[int, int]]:
    """List the hits as (text number, item number), in the order of the texts. `ignored` are sorted hashes of spans.

    A text has at most MOST_ITEMS_PER_TEXT: first those among the first `preferred` items, then those that it holds
    whole, then those that it shares most with.
    """
    numbers, places, _, lengths = find_spans(index, texts)
    if ignored is not None:
        counts = ~among(index.spans.keys[places], ignored)
        numbers, places, lengths = numbers[counts], places[counts], lengths[counts]
    _, distinct = np.unique(numbers << 32 | places, return_index=True)
    owners = index.owners[places[distinct]]
    pairs, pair_of_span = np.unique(numbers[distinct] << 32 | owners >> 1, return_inverse=True)
    is_whole = np.bincount(pair_of_span, owners & 1) > 0
    shared_letters = np.bincount(pair_of_span, lengths[distinct])
    pairs = pairs[np.lexsort((-shared_letters, ~is_whole, pairs & 0xFFFFFFFF >= preferred, pairs >> 32))]
    return [divmod(pair, 1 << 32) for pair in pairs[_among_first(pairs >> 32, MOST_ITEMS_PER_TEXT)].tolist()]
