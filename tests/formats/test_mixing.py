import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tokenblend.export.samples import Mixture, permuted, row_of


@settings(max_examples=40)
@given(st.lists(st.integers(0, 60), min_size=1, max_size=12).filter(any), st.integers(0, 99))
def test_every_prefix_has_the_mix_and_each_source_counts_up(counts, seed):
    mixture, seen = Mixture(counts, seed), Counter()
    for position in range(sum(counts)):
        source, sample = mixture.locate(position)
        assert sample == seen[source]
        seen[source] += 1
        errors = [abs(seen[one] - (position + 1) * count / sum(counts)) for one, count in enumerate(counts)]
        assert max(errors) <= math.ceil(math.log2(len(counts))) + 1e-9
    assert [seen[one] for one in range(len(counts))] == counts


@pytest.mark.parametrize("weights", [(1, 1), (1, 3), (2, 3), (3, 4), (5, 3, 2), (1, 1, 1, 1), (63, 1), (8, 4, 2, 1, 1)])
def test_every_rank_has_the_mix_as_closely_as_a_random_sample(weights):
    counts = [weight * (40_000 // sum(weights)) for weight in weights]
    mixture = Mixture(counts, seed=0)
    sources = np.array([mixture.locate(position)[0] for position in range(len(mixture))])
    shares = np.array(weights) / sum(weights)
    for ranks in (*range(2, 17), 21, 24, 32, 48, 55, 64):
        for rank in range(ranks):
            own = sources[rank::ranks]
            errors = np.bincount(own, minlength=len(weights)) / len(own) - shares
            assert (abs(errors) < 4.5 * np.sqrt(shares * (1 - shares) / len(own))).all(), (ranks, rank)


def test_a_permutation_is_whole_and_has_no_trend():
    for count in (1, 2, 3, 16, 17, 3000):
        order = [permuted(number, count, seed=7) for number in range(count)]
        assert sorted(order) == list(range(count))
    assert abs(np.corrcoef(order, range(count))[0, 1]) < 0.06 and abs(np.corrcoef(order[1:], order[:-1])[0, 1]) < 0.06
    assert set(Counter(permuted(0, 5, seed) for seed in range(1000)).values()) <= set(range(160, 240))


def test_no_row_comes_again_before_all_have_come():
    passes = [[row_of(50 * epoch + sample, 50, seed=1) for sample in range(50)] for epoch in range(3)]
    assert all(sorted(rows) == list(range(50)) for rows in passes) and passes[0] != passes[1] != passes[2]


def test_the_order_is_pinned():
    """A run that resumes after an upgrade must go on in the same order."""
    assert [row_of(sample, 10**13 // 4096, seed=0) for sample in (0, 10**9, 10**10)] == [
        2245726046,
        1596997103,
        1105202934,
    ]
    mixture = Mixture([5 * 10**9, 3 * 10**9, 2 * 10**9], seed=0)
    assert [mixture.locate(position)[0] for position in range(10**9, 10**9 + 12)] == [
        2,
        0,
        0,
        1,
        1,
        0,
        2,
        0,
        0,
        1,
        1,
        0,
    ]
