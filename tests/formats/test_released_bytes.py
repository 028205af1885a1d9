"""Exports keep their bytes, however the work is shared out.

Where no document is longer than a row, the sums are those of the last release.
"""

import gzip
import hashlib

import pyarrow.parquet as pq
import pytest

from support import texts
from tokenblend.limits import LIMITS

LONG = texts(150, "long", words=400)
TINY = [str(number) for number in range(9000)]
PAIRS = [{"q": question, "a": "Yes."} for question in texts(400, "pair", words=20)]
SUMS = {
    "many_windows": {"llmc": "4 d61fff2966fbf459", "packed_parquet": "1 e128879ef24b0d07"},
    "masked": {"llmc": "31 b5b6627cc2b1eeb4", "llmq": "10 097e27c4c298e90b", "packed_parquet": "2 1a97b124b811ec1f"},
    "padded": {"llmq": "9 040e4c3d12d9778b"},
    "later_formats": {
        "packed_parquet": "2 826077d4bdc8fd5e",
        "hf": "2 222fde3dc5372fb3",
        "olmo_core": "27 1db1b4b83daf268e",
    },
}


def many_windows(project):
    """`tiny` has two windows of blocks and `long` has many passes. The packs come from two windows of documents."""
    sources = [
        {"path": project.write("long.jsonl", LONG), "weight": 49},
        {"path": project.write("tiny.jsonl", TINY), "weight": 1},
    ]
    outputs = {"llmc": {"shard_tokens": 1_000_003}, "packed_parquet": {"seq_length": 2048}}
    return sources, {"target_tokens": 4_300_000, "max_epochs": 100, "outputs": outputs}


def masked(project):
    """Some pairs are dropped, one source has no end token, and documents span several shards."""
    pairs = {"prompt_field": "q", "response_field": "a", "overlong": "truncate"}
    sources = [
        {"path": project.write("pairs.jsonl", PAIRS), "weight": 2, **pairs},
        {"path": project.write("bare.jsonl", LONG[:20]), "weight": 1, "append_eod": False},
    ]
    outputs = {
        "llmc": {"shard_tokens": 2001, "header": "llama3"},
        "llmq": {"shard_tokens": 7001},
        "packed_parquet": {"seq_length": 40},
    }
    return sources, {"target_tokens": 60_000, "validation": {"documents": 5}, "seed": 7, "outputs": outputs}


def padded(project):
    sources, keys = masked(project)
    return sources, keys | {"outputs": {"llmq": {"shard_tokens": 9000, "pad_to": 35}}}


def later_formats(project):
    sources, keys = masked(project)
    outputs = {
        "packed_parquet": {"seq_length": 40, "pad_seq_to_mult": 4},
        "hf": {"seq_length": 50, "pack": True},
        "olmo_core": {"shard_tokens": 9001},
    }
    return sources, keys | {"outputs": outputs}


def content(path):
    """Leave out what depends on the release of a library."""
    if path.suffix == ".parquet":
        table = pq.read_table(path).combine_chunks()
        table = table.select([name for name in table.schema.names if name != "id"])  # it came later
        parts = [str(table.schema.names).encode()]
        for column in (column.chunk(0) for column in table.columns):
            values = column.values.to_numpy(zero_copy_only=False)
            parts += [
                column.offsets.to_numpy().tobytes(),
                "".join(values).encode() if values.dtype == object else values,
            ]
        return b"".join(parts)
    return gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()


def sum_of(folder):
    files = [f"{path.name} {hashlib.sha256(content(path)).hexdigest()}" for path in sorted(folder.glob("[!.]*"))]
    return f"{len(files)} {hashlib.sha256(str(files).encode()).hexdigest()[:16]}"


@pytest.mark.parametrize("blend", [many_windows, masked, padded, later_formats])
def test_the_bytes_are_the_released_ones_whatever_the_size_of_jobs(project, monkeypatch, blend):
    sources, keys = blend(project)
    small_jobs = {
        "span_bytes": keys["target_tokens"] // 7,
        "held_windows": 1,
        "blocks_sorted_at_once": 11,
        "batch_tokens": keys["target_tokens"] // 53,
        "spans_at_once": 2,
        "export_job_tokens": 1,
    }
    records = []
    for limits in ({}, small_jobs):
        for name, value in limits.items():
            monkeypatch.setattr(LIMITS, name, value)
        for manifest in project.store.glob("exports/*/manifest.json"):
            manifest.unlink()
        project.run(*sources, output_dir=f"out{len(limits)}", **keys)
        version = project.root / f"out{len(limits)}/current"
        assert {name: sum_of(version / name) for name in keys["outputs"]} == SUMS[blend.__name__]
        records.append([path.read_bytes() for path in sorted(project.store.glob("exports/*/manifest.json"))])
    assert records[0] == records[1]
