"""Streamed selections and keys have the bytes that encoding them at once gives."""

import random
from types import SimpleNamespace

import msgspec
import pytest

from tokenblend.fs.folder import Folder
from tokenblend.fs.spill import DiskList
from tokenblend.hashing import checksum, key_of, streamed_key_of
from tokenblend.limits import LIMITS
from tokenblend.store.records import SelectionRow
from tokenblend.store.selections import Selection, has_selection, read_selection, write_selection


def stored(tmp_path, train, valid, bits_bytes):
    rng = random.Random(train)

    def row():
        numbers = (rng.getrandbits(rng.choice([7, 8, 16, 32, 64])) for _ in range(3))
        return SelectionRow(rng.randbytes(16).hex(), *numbers, rng.randbytes(rng.choice(bits_bytes)) or None)

    lists = {"train": [row() for _ in range(train)], "valid": [row() for _ in range(valid)]}
    lists["consumed"] = sorted(one.key for one in lists["train"])
    selection = Selection(
        DiskList(SelectionRow, lists["train"]), DiskList(SelectionRow, lists["valid"]), DiskList(str, lists["consumed"])
    )
    write_selection(Folder(f"{tmp_path}/a"), selection)
    raw = (tmp_path / "a/selection.msgpack").read_bytes()
    assert raw == msgspec.msgpack.encode(lists)
    return lists, raw, SimpleNamespace(name="a", selection_checksum=checksum(raw))


@pytest.mark.parametrize(
    ("train", "valid", "bits_bytes"), [(0, 0, [0]), (15, 16, [255, 256, 70_000]), (600, 1, [0, 9]), (65_536, 0, [0])]
)
def test_a_selection_is_read_as_it_was_written(tmp_path, monkeypatch, train, valid, bits_bytes):
    lists, raw, record = stored(tmp_path, train, valid, bits_bytes)
    for block_bytes in [8 << 20] if train > 600 else [101, len(raw), len(raw) + 1]:
        monkeypatch.setattr(LIMITS, "selection_read_bytes", block_bytes)
        read = read_selection(Folder(str(tmp_path)), record)
        assert {name: list(values) for name, values in read._asdict().items()} == lists
        assert has_selection(Folder(str(tmp_path)), record)


def test_a_damaged_or_missing_selection_is_not_read(tmp_path, monkeypatch):
    monkeypatch.setattr(LIMITS, "selection_read_bytes", 64)
    _, raw, record = stored(tmp_path, 2, 1, [3])
    root, path = Folder(str(tmp_path)), tmp_path / "a/selection.msgpack"
    flipped = [raw[:at] + bytes([raw[at] ^ 1 << at % 8]) + raw[at + 1 :] for at in range(len(raw))]
    for damaged in [*flipped, *(raw[:end] for end in range(len(raw))), raw + b"\0", raw + bytes(1000)]:
        path.write_bytes(damaged)
        assert read_selection(root, record) is None
        assert not has_selection(root, record)
    path.unlink()
    assert read_selection(root, record) is None
    assert not has_selection(root, record)


@pytest.mark.parametrize("count", [0, 1, 1024, 1025])
def test_a_streamed_key_is_the_key_of_the_lists(count):
    rows = [("é\udcff", number, None, {"b": 1, "a": [2.5]}) for number in range(count)]
    assert streamed_key_of(1, iter(rows), [iter(rows), iter([])], []) == key_of(1, rows, [rows, []], [])
