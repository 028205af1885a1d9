"""Missing and empty shards stop a run, unless the source has `incomplete: allow`."""

import gzip
import struct

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from support import EOS, ids_of, jsonl, locked_steps, loopback, loopback_hub, run_steps, texts, texts_of
from support.loopback import parquet, readme
from tokenblend.errors import DataError
from tokenblend.fs.folder import Folder
from tokenblend.sources.listing.source import list_source
from tokenblend.spec.model import Entry
from tokenblend.store.layout import Store
from tokenblend.tools.plan import plan
from tokenblend.tools.preview import preview

s3, hub, only_loopback, put = loopback.s3, loopback_hub.hub, loopback.only_loopback, loopback.put
ROW = jsonl(["a"])
LINE = "\n  incomplete: allow"


def shards(*numbers, total=4, folder=""):
    return [f"{folder}t-{number:05}-of-{total:05}.jsonl" for number in numbers]


def listing(project, **keys):
    return list_source(Entry(**keys), Store(Folder(str(project.store))), [])[0]


def test_a_missing_or_empty_shard_is_refused_unless_the_pattern_leaves_it_out(project, put):
    names = {
        "zero": shards(0, 1, 2, 3),
        "one": shards(1, 2, 3, 4),
        "gap": shards(0, 1, 3),
        "late": shards(1, 2, 4),
        "last": shards(0, 1, 2),
        "first": shards(2, 3, total=100),
        "hashed": [f"t-0000{number}-of-00003-{number}f11bb22cc33dd45.jsonl" for number in (0, 2)],
        "dclm": [f"shard_{number:08}_processed.jsonl" for number in (0, 1, 3)],
        "versioned": [f"part-{number}-v1.5.jsonl" for number in (0, 1, 3)],
        "plain": [f"part-{number}.jsonl" for number in (8, 9, 11)],
        "padded": [f"web_{number:03}.jsonl.bz2" for number in (1, 3)],
    }
    files = {f"{folder}/{name}": ROW * 9 for folder, own in names.items() for name in own}
    files |= {"empty/t-0-of-3.jsonl": b"", "empty/t-1-of-3.jsonl.gz": gzip.compress(b""), "empty/t-2-of-3.jsonl": ROW}
    keys = put(files | {"void/0.jsonl": ROW, "void/1.jsonl": b""})
    for pattern in ("zero", "one/*", "gap/t-0000[01]-*", "gap/t-0000{0,3}-*", f"gap/{shards(1)[0]}", "plain/part-?.*"):
        assert listing(project, **keys(f"in/{pattern}")).warnings == []
    for pattern, fault in {
        "gap": "1 shard is missing: gap/t-00002-of-00004.jsonl.",
        "gap/t-0000[123]-*": "1 shard is missing: gap/t-00002-of-00004.jsonl.",
        "lat*/*.jsonl": "1 shard is missing: late/t-00003-of-00004.jsonl.",
        "last": "1 shard is missing: last/t-00003-of-00004.jsonl.",
        "first": "2 shards are missing: first/t-00000-of-00100.jsonl, first/t-00001-of-00100.jsonl.",
        "hashed": "1 shard is missing: hashed/t-00001-of-00003-*.",
        "dclm": "1 shard is missing: dclm/shard_00000002_processed.jsonl.",
        "versioned": "1 shard is missing: versioned/part-2-v1.5.jsonl.",
        "plain": "1 shard is missing: plain/part-10.jsonl.",
        "padded": "1 shard is missing: padded/web_002.jsonl.bz2.",
        "empty": "2 shards are empty: empty/t-0-of-3.jsonl, empty/t-1-of-3.jsonl.gz.",
        "void": "1 shard is empty: void/1.jsonl.",
    }.items():
        with pytest.raises(DataError) as raised:
            listing(project, **keys(f"in/{pattern}"))
        assert fault in str(raised.value) and str(raised.value).endswith(LINE)
        assert fault in listing(project, **keys(f"in/{pattern}"), incomplete="allow").warnings[-1]


@pytest.mark.parametrize("numbers", [(0,), (0, 1, 2), (1, 2)])
def test_the_first_few_shards_of_many_are_read(project, put, numbers):
    found = listing(project, **put(shards(*numbers, total=1024))("in"))
    assert len(found.files) == len(numbers) and f"the first {len(numbers)} of 1,024 shards" in found.warnings[0]


@pytest.mark.parametrize(
    "names",
    [
        ["2019.jsonl", "2020.jsonl", "2022.jsonl"],
        ["news-2024-03-01.jsonl", "news-2024-03-04.jsonl", "news-2024-03-05.jsonl"],
        ["2024/03/01.jsonl", "2024/03/02.jsonl", "2024/03/04.jsonl"],
        ["00011.txt", "00012.txt", "00015.txt"],
        ["grade_1.jsonl", "grade_2.jsonl", "grade_4.jsonl"],
        ["chunk_0.jsonl", "chunk_1000.jsonl", "chunk_2000.jsonl"],
        [f"part-0000{number}-3f2a9c1e-77b0-c000.json" for number in (0, 1, 3)],  # Spark skips empty partitions
        ["train_2019.jsonl", "train_2021.jsonl", "train_2022.jsonl"],
        ["train_202401.jsonl", "train_202402.jsonl", "train_202404.jsonl"],
        ["train_20240101.jsonl", "train_20240102.jsonl", "train_20240104.jsonl"],
        ["train_01_2024.jsonl", "train_02_2024.jsonl", "train_04_2024.jsonl"],
        ["train_1k.jsonl", "train_2k.jsonl", "train_4k.jsonl"],
        ["0.jsonl", "1.ndjson", "2.jsonl"],
        ["000_00000.jsonl", "000_00001.jsonl", "002_00000.jsonl"],
    ],
)
def test_numbers_that_do_not_count_shards_may_have_gaps(project, names):
    for name in names:
        project.write(f"in/{name}", ROW)
    found = listing(project, path=f"{project.root}/in")
    assert (len(found.files), found.warnings) == (3, [])


@pytest.mark.parametrize("is_local", [False, True])
def test_a_split_that_lacks_a_shard(project, hub, is_local):
    card = readme({"default": {"train": "b/t-00000-*", "test": "a/t-*"}})
    files = dict.fromkeys([*shards(0, 1, 3, folder="a/"), *shards(0, 1, 2, 3, folder="b/")], ROW) | {"README.md": card}
    hub.commit("org/data", files)
    for name, data in files.items():
        project.write(f"data/{name}", data)
    dataset = f"{project.root}/data" if is_local else "org/data"
    with pytest.raises(DataError, match="missing: a/t-00002-of-00004"):
        listing(project, hf_dataset=dataset, split="test")
    assert len(listing(project, hf_dataset=dataset, split="test", incomplete="allow").files) == 3
    assert len(listing(project, hf_dataset=dataset).files) == 1


def test_a_plain_dataset_folder_is_checked_as_a_path_is(project):
    for name in [*shards(0, 1, 3, folder="data/"), "data/test.jsonl"]:
        project.write(name, ROW)
    with pytest.raises(DataError, match="missing: data/t-00002-of-00004"):
        listing(project, hf_dataset=f"{project.root}/data")
    found = listing(project, hf_dataset=f"{project.root}/data", incomplete="allow")
    assert [file.name for file in found.files] == shards(0, 1, 3)


def test_a_broken_link_in_a_dataset_folder(project, only_loopback):
    project.write("data/README.md", readme({"default": {"train": "a/*"}}))
    project.write("data/a/x.jsonl", ROW)
    (project.root / "data/a/y.jsonl").symlink_to("unmounted")
    assert "Broken links, or not regular files: a/y.jsonl" in project.error({"hf_dataset": "./data"})


def test_a_job_that_is_still_writing(project):
    for name in ("part-0.json", "_temporary/0/part-1.json"):
        project.write(f"in/{name}", ROW)
    assert "has not finished writing: _temporary/0/part-1.json" in project.error("in")
    assert texts_of(project.source("in", incomplete="allow")) == ["a"]


def test_a_shard_that_is_held_out_is_not_missing(project):
    for number, name in enumerate(shards(0, 1, 2, 3, folder="in/")):
        project.write(name, texts(3, str(number)))
    assert project.run({"path": "in", "validation": {"path": "in/t-00001-*"}}).warnings == []


def test_validation_and_benchmarks_are_checked_too(project):
    for name in shards(0, 1, 3, folder="held/"):
        project.write(name, texts(2, name))
    data = project.write("a.jsonl", texts(5))
    assert "held/t-00002" in project.error(data, validation={"path": "held"})
    assert "held/t-00002" in project.error(data, decontaminate=[{"path": "held"}])


@pytest.mark.parametrize("root", ["", "s3://bucket/"])
def test_a_parquet_shard_without_rows_is_empty(project, s3, root):
    pq.write_table(pa.table({"text": pa.array([], pa.string())}), project.root / "none")
    for number, content in enumerate([parquet(["one"]), (project.root / "none").read_bytes(), parquet(texts(9))]):
        (s3.put if root else project.write)(f"{root}in/t-{number}-of-3.parquet", content)
    assert "1 shard is empty: in/t-1-of-3.parquet" in project.error(f"{root}in")


@pytest.mark.parametrize(
    ("ending", "full", "empty"),
    [
        (".csv", b"text\none\n", b"text\r\n"),
        (".tsv.gz", gzip.compress(b"text\none or two\n"), gzip.compress(b"text\n")),
        (".json", ROW, b"[]\n"),
        ("-3f2a9c1e-7b44-4c1d-9e55-0a1b2c3d4e5f-c000.json", ROW, b""),
    ],
    ids=["csv", "compressed", "array", "spark"],
)
def test_a_shard_without_rows_is_empty(project, ending, full, empty):
    for number, content in enumerate([full, empty, full * 2]):
        project.write(f"in/part-0000{number}{ending}", content)
    with pytest.raises(DataError, match=f"1 shard is empty: in/part-00001{ending}"):
        listing(project, path=f"{project.root}/in")


def test_sparks_first_part_may_be_empty(project):
    for number, content in {0: b"", 1: ROW, 4: ROW}.items():
        project.write(f"in/part-0000{number}-3f2a9c1e-7b44-4c1d-9e55-0a1b2c3d4e5f-c000.json", content)
    assert texts_of(project.source("in")) == ["a", "a"]


def test_no_document_runs_across_a_gap_in_token_shards(project):
    for number, ids in {1: [EOS, 5, 6], 3: [7, EOS, 8]}.items():
        header = struct.pack("<3i", 20240520, 1, len(ids)).ljust(1024, b"\0")
        project.write(f"in/train_{number}.bin", header + np.array(ids, "<u2").tobytes())
    source = {"path": "in", "format": "llmc"}
    assert project.error(source).endswith(LINE)
    assert ids_of(project.source(source, max_shards=1)) == [[5, 6, EOS]]
    assert ids_of(project.source(source, incomplete="allow")) == [[5, 6, EOS], [7, EOS], [8, EOS]]


def test_every_command_stops_before_it_reads_and_a_locked_run_takes_what_was_allowed(project):
    for name in shards(0, 1, 3, folder="in/"):
        project.write(name, texts(2, name))
    blend = project.blend("in")
    for source in (run_steps(blend).sources[0], plan(blend).sources[0], preview(blend, 0, (), {})[0]):
        assert "missing: in/t-00002-of-00004" in source.error
    assert not (project.store / "chunks").exists() and not (project.out / "current").exists()
    allowed = project.run("in", incomplete="allow")
    assert allowed.sources[0].documents == 6 and locked_steps(project.out).version == allowed.version
