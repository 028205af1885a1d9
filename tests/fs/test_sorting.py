import numpy as np
import pytest

from tokenblend.fs.sorting import DiskSort
from tokenblend.limits import LIMITS


@pytest.mark.parametrize(("held", "count"), [(5, 0), (5, 300), (8192, 50_000)])
@pytest.mark.parametrize("key", ["<i8", "S16"])
def test_rows_come_back_sorted_in_bounded_blocks_that_keep_equal_keys_together(monkeypatch, held, count, key):
    monkeypatch.setattr(LIMITS, "sorted_at_once_rows", held)
    random, rows = np.random.default_rng(0), np.zeros(count, [("key", key), ("number", "<i8")])
    words = random.integers(0, 1 + count // 2, count)  # as bytes, they end in zeros
    rows["key"], rows["number"] = words if key == "<i8" else words.view("S8"), np.arange(count)
    blocks = list(DiskSort(rows.dtype, "key", np.array_split(rows, 70)))
    assert [row for block in blocks for row in block.tolist()] == sorted(rows.tolist())
    assert sum(len(set(block["key"].tolist())) for block in blocks) == len(set(rows["key"].tolist()))
    assert all(len(block) < 1.1 * held + 12 for block in blocks)
