"""The samples of `tokenblend.load` and their order. Any sample is found without those before it."""

import bisect
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from tokenblend.arrays import Fragments, Integers, bounds_of
from tokenblend.export.rows import Cuts, RowRule, best_fit, endings, fragments_of, masks_in, trainable_in

_PACKED_AT_ONCE_TOKENS = 1 << 28
"""The documents that start within so many tokens are packed together. It bounds the memory that packing takes."""
ReadMask = Callable[[int, int], NDArray[np.integer]]
"""Gives a part's loss mask from one token to another."""
_ROUNDS = 8


class Row(NamedTuple):
    """Its arrays have a value for each fragment."""

    part: int
    offsets: Integers
    """In the part's files."""
    fragments: Fragments
    """Their documents are numbered over all parts."""


class _Packed(NamedTuple):
    """The rows of documents that were packed together."""

    part: int
    start_tokens: int
    first_document: int
    document_starts: NDArray[np.uint32]
    starts: NDArray[np.uint32]
    lengths: NDArray[np.integer]
    """These two are of its fragments, row after row. All starts count from `start_tokens`."""
    bounds: NDArray[np.uint32]
    """Each row's first fragment, and the count of all."""


@dataclass
class RowIndex:
    documents: int = 0
    tokens: int = 0
    lost_trainable_tokens: int = 0
    endings: int = 0
    """The conversations of which it holds the end, and not the start."""
    document_ids: NDArray[np.uint64] | None = None
    _packed: list[_Packed] = field(default_factory=list)
    _rows_before: list[int] = field(default_factory=lambda: [0])

    def __len__(self) -> int:
        return self._rows_before[-1]

    def row(self, number: int) -> Row:
        group = bisect.bisect_right(self._rows_before, number) - 1
        packed, number = self._packed[group], number - self._rows_before[group]
        own = slice(*packed.bounds[number : number + 2].tolist())
        documents = packed.document_starts.searchsorted(packed.starts[own], "right") - 1
        starts, lengths = packed.starts[own].astype(np.int64), packed.lengths[own].astype(np.int64)
        fragments = Fragments(packed.first_document + documents, starts - packed.document_starts[documents], lengths)
        return Row(packed.part, packed.start_tokens + starts, fragments)

    def add(self, part: int, start_tokens: int, lengths: Integers, read_mask: ReadMask | None, rule: RowRule) -> None:
        """Pack consecutive documents."""
        bounds, first_document = bounds_of(lengths), self.documents
        self.documents += len(lengths)
        mask = None
        if read_mask and lengths.max() > rule.longest:  # it matters only to what is cut
            mask = read_mask(start_tokens, start_tokens + bounds[-1])
        fragments = self._fragments(lengths, mask, rule)
        is_kept = fragments.lengths > 0
        if not is_kept.any():
            return
        starts, lengths = (bounds[fragments.documents] + fragments.starts)[is_kept], fragments.lengths[is_kept]
        longest_first, rows = best_fit(lengths, int, rule.length)
        order = longest_first[np.argsort(rows, kind="stable")]
        row_bounds = bounds_of(np.bincount(rows)).astype(np.uint32)
        short_lengths = lengths[order].astype(np.min_scalar_type(rule.length))
        document_starts, starts = bounds[:-1].astype(np.uint32), starts[order]
        self._packed.append(
            _Packed(
                part, start_tokens, first_document, document_starts, starts.astype(np.uint32), short_lengths, row_bounds
            )
        )
        self._rows_before.append(len(self) + len(row_bounds) - 1)
        self.tokens += int(lengths.sum())

    def _fragments(self, lengths: Integers, mask: NDArray[np.integer] | None, rule: RowRule) -> Fragments:
        """An export's rows are chosen with the blend, and a run can stop at them. These are not, so they keep more."""
        cuts, read_masks = Cuts(), masks_in(mask, lengths)
        kept = cuts.add(lengths, mask, rule)
        fragments = fragments_of(kept, rule)
        self.lost_trainable_tokens += cuts.lost_trainable_tokens
        if rule.overlong != "unstated" or read_masks is None:
            return fragments
        ends = endings(lengths, kept, rule, read_masks)
        self.endings += len(ends.documents)
        self.lost_trainable_tokens -= int(trainable_in(read_masks, *ends).sum())
        return Fragments(*map(np.append, fragments, ends))


def index_rows(parts: Sequence[tuple[Iterable[Integers], ReadMask | None]], rule: RowRule) -> RowIndex:
    """Each part comes as the lengths of its documents, in blocks, and a reader of its loss mask if it has one."""
    index = RowIndex()
    for part, (blocks, read_mask) in enumerate(parts):
        start_tokens = 0
        for lengths in blocks:
            bounds = bounds_of(lengths)
            cuts = np.flatnonzero(np.diff(bounds[:-1] // _PACKED_AT_ONCE_TOKENS, prepend=-1, append=-1))
            for first, stop in itertools.pairwise(cuts.tolist()):
                index.add(part, start_tokens + int(bounds[first]), lengths[first:stop], read_mask, rule)
            start_tokens += int(bounds[-1])
    return index


def _noise(number: int, seed: int) -> int:
    return xxhash.xxh3_64_intdigest(number.to_bytes(8, "little"), seed)


class Mixture:
    """Interleaves sources of `counts` samples, so that every stretch of positions has their mix, and so has every rank.

    The sources are halved until one is left. If the smaller half has a of n samples, the positions are cut into a
    strata, and it gets one position of each, by chance. A fixed place would give some ranks one source for ever.
    """

    def __init__(self, counts: Sequence[int], seed: int) -> None:
        self._before, self._seed = list(itertools.accumulate(counts, initial=0)), seed

    def __len__(self) -> int:
        return self._before[-1]

    def locate(self, position: int) -> tuple[int, int]:
        """Give the source at a position, and how many samples it gave before."""
        low, high = 0, len(self._before) - 1
        while high - low > 1:
            middle = (low + high) // 2
            first, second = self._before[middle] - self._before[low], self._before[high] - self._before[middle]
            is_smaller, taken = _stratified(position, min(first, second), first + second, _noise(middle, self._seed))
            position = taken if is_smaller else position - taken
            low, high = (low, middle) if is_smaller == (first <= second) else (middle, high)
        return low, position


def _stratified(position: int, a: int, n: int, seed: int) -> tuple[bool, int]:
    """Choose a of n positions, at most half. Tell whether this one is chosen, and how many before it are.

    Stratum k reaches from k n / a to (k + 1) n / a. Every position is chosen with a chance of exactly a / n, so no
    stride sees another mix: one that lies across two strata joins either, by how much of it lies there, and is then
    chosen with that chance. The rest of a stratum's chance is shared by the positions that lie wholly within it.
    """
    if not a:
        return False, 0

    def start_of(stratum: int) -> int:
        return (stratum * n + _noise(3 * stratum, seed) % a) // a

    k = position * a // n
    if position >= start_of(k + 1):
        k += 1
    inner_start, inner_stop = -(-k * n // a), (k + 1) * n // a
    chance = _noise(3 * k + 1, seed) % n
    if chance < a and start_of(k) < inner_start:
        chosen = inner_start - 1
    elif chance >= n - a and start_of(k + 1) > inner_stop:
        chosen = inner_stop
    else:
        chosen = inner_start + _noise(3 * k + 2, seed) % (inner_stop - inner_start)
    return position == chosen, k + 1 if chosen < position else k


def permuted(number: int, count: int, seed: int) -> int:
    """Give item `number` of a seeded permutation of range(count).

    A Feistel network permutes the numbers below a power of four. It is applied until the result is below `count`.
    """
    bits = max(((count - 1).bit_length() + 1) // 2, 2)
    mask = (1 << bits) - 1
    while True:
        left, right = number >> bits, number & mask
        for step in range(_ROUNDS):
            left, right = right, left ^ (_noise(right * _ROUNDS + step, seed) & mask)
        number = left << bits | right
        if number < count:
            return number


def row_of(sample: int, rows: int, seed: int) -> int:
    """Give the row that is a source's sample. Each pass is shuffled anew, and no row comes again within one."""
    epoch, number = divmod(sample, rows)
    return permuted(number, rows, _noise(epoch, seed))
