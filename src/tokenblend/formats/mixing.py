"""The order of `tokenblend.load`: integer arithmetic on a position, so any sample is found without those before it."""

import itertools
from collections.abc import Sequence

import xxhash

_ROUNDS = 8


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
    k += position >= start_of(k + 1)
    inner_start, inner_stop = -(-k * n // a), (k + 1) * n // a
    chance = _noise(3 * k + 1, seed) % n
    if chance < a and start_of(k) < inner_start:
        chosen = inner_start - 1
    elif chance >= n - a and start_of(k + 1) > inner_stop:
        chosen = inner_stop
    else:
        chosen = inner_start + _noise(3 * k + 2, seed) % (inner_stop - inner_start)
    return position == chosen, k + (chosen < position)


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
        if (number := left << bits | right) < count:
            return number


def row_of(sample: int, rows: int, seed: int) -> int:
    """Give the row that is a source's sample. Each pass is shuffled anew, and no row comes again within one."""
    epoch, number = divmod(sample, rows)
    return permuted(number, rows, _noise(epoch, seed))
