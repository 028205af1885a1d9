"""Values that wait in a temporary file come back as a list or a dictionary would give them."""

import random
import sqlite3

import pytest

from tokenblend.errors import TokenblendError
from tokenblend.fs.spill import DiskList, DiskTable, sorted_distinct
from tokenblend.limits import LIMITS


@pytest.fixture(autouse=True)
def little_held(monkeypatch):
    monkeypatch.setattr(LIMITS, "disk_table_held_bytes", 3000)


@pytest.mark.parametrize("count", [0, 1, 256, 1000])
def test_a_list_reads_in_order_any_number_of_times(count):
    rng = random.Random(count)
    values = [(rng.randrange(50), rng.randbytes(rng.choice([0, 10, 20_000]))) for _ in range(count)]
    stored = DiskList(tuple[int, bytes], values)
    assert len(stored) == count
    assert list(zip(stored, stored, strict=True)) == list(zip(values, values, strict=True))


def test_a_table_answers_as_a_sorted_dictionary():
    rng, table, expected = random.Random(0), DiskTable(int), {}
    numbers = [0, 1, 127, 128, 255, 256, 65_535, 65_536, 2**32 - 1, 2**32]  # around each width of MessagePack
    for value in range(2000):
        key = (rng.choice(numbers), rng.choice(numbers))
        assert table.get(key) == expected.get(key)
        table.put(key, value)
        expected[key] = value
        if value % 100 == 0:
            assert list(table) == [expected[key] for key in sorted(expected)]
            start, stop = (key[0], 0), (key[0] + 1, 0)
            assert table.between(start, stop) == [expected.pop(key) for key in sorted(expected) if start <= key < stop]
            table.delete_between(start, stop)


def test_texts_are_sorted_and_come_once():
    rng = random.Random(0)
    texts = [f"{rng.randrange(700):x}" for _ in range(1000)]
    assert list(sorted_distinct(texts)) == sorted(set(texts))


def test_a_full_temporary_folder_says_what_to_do(monkeypatch):
    connect = sqlite3.connect

    def with_little_room(*arguments, **options):
        connection = connect(*arguments, **options)
        connection.execute("PRAGMA max_page_count = 10")
        return connection

    monkeypatch.setattr(sqlite3, "connect", with_little_room)
    with pytest.raises(TokenblendError, match=r"is full.*TMPDIR"):
        DiskTable(bytes).put(0, bytes(100_000))
