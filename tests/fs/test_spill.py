"""Values that wait in a temporary file come back as a list would give them."""

import errno
import operator
import os
import random
import tempfile

import msgspec
import pytest

from tokenblend.fs.spill import Scratch, Spool, array_header


@pytest.fixture(autouse=True)
def little_held(monkeypatch):
    monkeypatch.setattr("tokenblend.fs.spill._HELD_BYTES", 10_000)


@pytest.mark.parametrize("count", [0, 1, 33, 1000])
def test_a_spool_reads_as_a_list_or_as_a_stable_sort_any_number_of_times(count):
    rng, first = random.Random(count), operator.itemgetter(0)
    values = [(rng.randrange(50), rng.randbytes(rng.choice([0, 10, 600]))) for _ in range(count)]
    plain, ordered = Spool(tuple[int, bytes], values), Spool(tuple[int, bytes], values, first)
    assert len(plain) == len(ordered) == count
    assert list(zip(plain, plain, strict=True)) == list(zip(values, values, strict=True))
    assert list(ordered) == list(ordered) == sorted(values, key=first)


def test_blocks_are_found_in_any_order_even_after_short_writes(monkeypatch):
    pwrite, rng, scratch = os.pwrite, random.Random(0), Scratch()
    monkeypatch.setattr(os, "pwrite", lambda descriptor, data, offset: pwrite(descriptor, data[:999], offset))
    blocks = [rng.randbytes(rng.choice([0, 507, 508, 509, 20_000])) for _ in range(100)]
    stored = [(scratch.add(block), block) for block in blocks]
    rng.shuffle(stored)
    assert all(scratch.get(address) == block for address, block in stored)


def test_a_full_temporary_folder_is_named(monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "pwrite", full)
    (scratch := Scratch()).add(bytes(9000))  # which needs no file
    with pytest.raises(OSError, match="No space") as raised:
        scratch.add(bytes(9000))
    assert raised.value.filename == tempfile.gettempdir()


@pytest.mark.parametrize("count", [0, 15, 16, 65_535, 65_536])
def test_array_headers_are_those_of_msgspec(count):
    assert array_header(count) + b"\xc0" * count == msgspec.msgpack.encode([None] * count)
