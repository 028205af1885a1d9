import math
from collections import Counter

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tokenblend.formats.mixing import Mixture, apportion, permuted, sample_start


@settings(max_examples=40)
@given(st.lists(st.integers(0, 60), min_size=1, max_size=12).filter(any))
def test_every_prefix_has_the_mix_and_each_source_counts_up(counts):
    mixture, seen = Mixture(counts), Counter()
    for position in range(sum(counts)):
        source, sample = mixture.locate(position)
        assert sample == seen[source]
        seen[source] += 1
        errors = [abs(seen[one] - (position + 1) * count / sum(counts)) for one, count in enumerate(counts)]
        assert max(errors) <= math.ceil(math.log2(len(counts))) / 2 + 1e-9
    assert [seen[one] for one in range(len(counts))] == counts


def test_apportioning_rounds_to_the_nearest_where_it_can():
    assert apportion(10, [14, 27, 59]) == [1, 3, 6]
    assert apportion(10**13, [1, 1, 1]) == [3333333333334, 3333333333333, 3333333333333]


def test_a_permutation_is_whole_and_has_no_trend():
    for count in (1, 2, 3, 16, 17, 3000):
        order = [permuted(number, count, seed=7) for number in range(count)]
        assert sorted(order) == list(range(count))
    assert abs(np.corrcoef(order, range(count))[0, 1]) < 0.06 and abs(np.corrcoef(order[1:], order[:-1])[0, 1]) < 0.06
    assert set(Counter(permuted(0, 5, seed) for seed in range(1000)).values()) <= set(range(160, 240))


@settings(max_examples=40)
@given(st.integers(1, 90), st.integers(1, 30))
def test_no_token_comes_again_before_all_have_come(tokens, seq_length):
    uses = np.zeros(tokens, int)
    for sample in range(3 * tokens // seq_length + 2):
        start = sample_start(sample, seq_length, tokens, seed=1)
        np.add.at(uses, np.arange(start, start + seq_length) % tokens, 1)
        assert uses.max() - uses.min() <= 1


def test_the_order_is_pinned():
    """A run that resumes after an upgrade must go on in the same order."""
    assert [sample_start(sample, 4096, 10**13, seed=0) for sample in (0, 10**9, 10**10)] == [
        9198493884416,
        6541300133888,
        4526911217664,
    ]
