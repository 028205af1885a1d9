"""A prefix's name holds a hash of its tokens."""

import gzip
import os
import re

from support import ids_of, jsonl, loopback, texts
from tokenblend.limits import LIMITS

s3, only_loopback = loopback.s3, loopback.only_loopback


def names(result):
    """What Megatron identifies the data by."""
    prefixes = [prefix for source in result.sources for prefix in source.train + source.valid]
    return [os.path.splitext(os.path.basename(prefix))[0] for prefix in prefixes]


def test_the_name_follows_the_tokens_and_nothing_else(project, small_chunks):
    rows = texts(400)
    first = project.run(project.write("a.jsonl", rows))
    other = project.another("other")
    other.write("data/1.jsonl.gz", gzip.compress(jsonl(rows[:77])))
    other.write("data/2.jsonl", rows[77:])
    cut_otherwise = other.run("data", seed=7)
    assert ids_of(cut_otherwise.sources[0]) == ids_of(first.sources[0])
    assert names(cut_otherwise) == names(first) and re.fullmatch("train-[0-9a-f]{16}", names(first)[0])
    variants = [rows[:-1], rows[::-1], [*rows[:-1], rows[-1] + "!"], [rows[0] + rows[1], *rows[2:]]]
    others = [names(project.run(project.write("a.jsonl", one)))[0] for one in variants]
    assert len({*others, *names(first)}) == 5


def test_each_part_is_named_after_its_own_documents(project, small_chunks, monkeypatch):
    monkeypatch.setattr(LIMITS, "part_documents", 150)
    monkeypatch.setattr(LIMITS, "origins_file_chunks", 3)
    rows = texts(400)
    parts = names(project.run(project.write("a.jsonl", rows)))
    assert [name[:11] for name in parts] == ["train-0000-", "train-0001-", "train-0002-"]
    first, second, _ = (part["documents"] for part in project.manifest()["sources"][0]["train"])
    monkeypatch.setattr(LIMITS, "part_documents", 1000)
    assert names(project.run(project.write("b.jsonl", rows[first : first + second]))) == [f"train-{parts[1][11:]}"]
