"""The order of `tokenblend.load`: integer arithmetic on a position, so any sample is found without those before it."""

import itertools
from collections.abc import Sequence

import xxhash

_ROUNDS = 8


def apportion(total: int, amounts: Sequence[int]) -> list[int]:
    """Share out `total` in proportion to `amounts`. What rounding down leaves goes to the largest remainders."""
    whole = sum(amounts)
    counts = [total * amount // whole for amount in amounts]
    by_remainder = sorted(range(len(amounts)), key=lambda number: -(total * amounts[number] % whole))
    for number in by_remainder[: total - sum(counts)]:
        counts[number] += 1
    return counts


class Mixture:
    """Interleaves sources of `counts` samples, so that every stretch of positions has their mix.

    The sources are halved until one is left. If the first half has a of n samples, it gets round(p a / n) of the
    first p positions. So position p is the first half's exactly if that number grows at p + 1.
    """

    def __init__(self, counts: Sequence[int]) -> None:
        self._before = list(itertools.accumulate(counts, initial=0))

    def __len__(self) -> int:
        return self._before[-1]

    def locate(self, position: int) -> tuple[int, int]:
        """Give the source at a position, and how many samples it gave before."""
        low, high = 0, len(self._before) - 1
        while high - low > 1:
            middle = (low + high) // 2
            first, both = self._before[middle] - self._before[low], self._before[high] - self._before[low]
            taken = (position * first + both // 2) // both
            if ((position + 1) * first + both // 2) // both > taken:
                position, high = taken, middle
            else:
                position, low = position - taken, middle
        return low, position


def permuted(number: int, count: int, seed: int) -> int:
    """Give item `number` of a seeded permutation of range(count).

    A Feistel network permutes the numbers below a power of four. It is applied until the result is below `count`.
    """
    bits = max(((count - 1).bit_length() + 1) // 2, 2)
    mask = (1 << bits) - 1
    while True:
        left, right = number >> bits, number & mask
        for step in range(_ROUNDS):
            noise = xxhash.xxh3_64_intdigest((right * _ROUNDS + step).to_bytes(8, "little"), seed)
            left, right = right, left ^ (noise & mask)
        if (number := left << bits | right) < count:
            return number


def sample_start(sample: int, seq_length: int, tokens: int, seed: int) -> int:
    """Give the token at which a source's sample begins. The sample may run over the end, and on from the start.

    The source, repeated without end, is cut every `seq_length` tokens. The samples that lie within one pass are
    shuffled, and one that spans two passes stays between them. So no token comes again before all have come.
    """
    epoch = sample * seq_length // tokens
    first, stop = -(-epoch * tokens // seq_length), (epoch + 1) * tokens // seq_length
    if sample < stop:
        epoch_seed = xxhash.xxh3_64_intdigest(epoch.to_bytes(8, "little"), seed)
        sample = first + permuted(sample - first, stop - first, epoch_seed)
    return sample * seq_length % tokens
