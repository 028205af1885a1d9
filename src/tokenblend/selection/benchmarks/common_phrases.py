"""Which spans of benchmark items are boilerplate in a corpus, such as a licence header, judged from a sample of it.

A span is common if many documents hold it among words of their own. A document that is a copy of the item says nothing
of that, so an item that has leaked a thousand times is looked for as keenly as any.
"""

from collections.abc import Callable, Sequence

import numpy as np

from tokenblend.hashing import among
from tokenblend.selection.benchmarks.evidence import Flags, find_evidence, starts_group
from tokenblend.selection.benchmarks.index import BenchmarkIndex, Matches, find_spans
from tokenblend.selection.benchmarks.items import BenchmarkItem, texts_of
from tokenblend.selection.benchmarks.letters import Hashes, Integers, letters_of, unescaped

_LEAST_DOCUMENTS, _LEAST_SHARE = 20, 0.005

_LEAST_IN_SMALL_SAMPLE, _SHARE_OF_SMALL_SAMPLE = 8, 0.25
"""Fewer documents will do if they are much of the sample."""

_FEW_LETTERS = 32


def find_boilerplate(
    index: BenchmarkIndex, load_items: Callable[[], Sequence[BenchmarkItem]], sample: Sequence[str]
) -> Hashes:
    """Give the sorted hashes of the index's spans that are no evidence in the corpus that `sample` stands for."""
    sample = list(dict.fromkeys(sample))
    floor = min(_LEAST_DOCUMENTS, max(_LEAST_IN_SMALL_SAMPLE, _SHARE_OF_SMALL_SAMPLE * len(sample)))
    least = max(floor, _LEAST_SHARE * len(sample))
    matches = find_spans(index, sample)
    if not len(_held_by(matches.texts, matches.places, least)):
        return np.empty(0, np.uint64)
    items = load_items()
    quotes = ~_in_copies(index, items, sample, matches)
    common = np.unique(index.spans.keys[_held_by(matches.texts[quotes], matches.places[quotes], least)])
    if not len(common):
        return common
    evidence = np.sort(find_evidence(texts_of(items), common).hash())
    return np.unique(index.spans.keys[~among(index.spans.keys, evidence)])


def _held_by(texts: Integers, places: Integers, least: float) -> Integers:
    """List the places of the index that so many different texts hold."""
    return np.flatnonzero(np.bincount(np.unique(places << 32 | texts) >> 32) >= least)


def _count_letters(text: str) -> int:
    return len(letters_of([unescaped(text)]).codes) - 1


def _in_copies(index: BenchmarkIndex, items: Sequence[BenchmarkItem], sample: Sequence[str], matches: Matches) -> Flags:
    """Mark the matches in documents that hold their item whole, hold little else, or are mostly a near copy of it."""
    owners = index.owners[matches.places].astype(np.int64)
    pairs, pair_of_match = np.unique(matches.texts << 32 | owners >> 1, return_inverse=True)
    order = np.lexsort((matches.starts, pair_of_match))
    starts = (pair_of_match << 32 | matches.starts)[order]  # each pair's letters lie apart from the others'
    reached = np.maximum.accumulate(starts + matches.lengths[order])
    before = np.where(starts_group(pair_of_match[order]), starts, np.maximum(starts, np.roll(reached, 1)))
    shared = np.bincount(pair_of_match[order], reached - before)
    is_copy = np.bincount(pair_of_match, owners & 1) > 0
    document_letters = {number: _count_letters(sample[number]) for number in np.unique(matches.texts).tolist()}
    for pair in np.flatnonzero(~is_copy).tolist():
        document, number = divmod(int(pairs[pair]), 1 << 32)
        other_letters, item = document_letters[document] - shared[pair], items[number]
        is_copy[pair] = other_letters < _FEW_LETTERS or (
            other_letters < shared[pair]
            and any(abs(_count_letters(text) - shared[pair]) < _FEW_LETTERS for text in (item.text, *item.question))
        )
    return is_copy[pair_of_match]
