"""A Dask worker whose copy of the input has another inode and other times than the driver's."""

import contextlib
import gzip
import io
import os
import pickle
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import feather

from support import InThisProcess, digest, jsonl, texts
from tokenblend.executors.dask_copies import confirm, with_receipt
from tokenblend.limits import LIMITS

ROWS = [{"text": text, "score": 10 + number % 9} for number, text in enumerate(texts(200))]


class OnAnotherNode(InThisProcess):
    """Shows each job the folder `node` at the path of `data`."""

    def __init__(self, root, meanwhile=lambda: None):
        super().__init__()
        self.root, self.meanwhile = root, meanwhile

    @contextlib.contextmanager
    def _its_files(self):
        for old, new in (("data", "driver"), ("node", "data")):
            os.rename(self.root / old, self.root / new)
        yield
        for old, new in (("data", "node"), ("driver", "data")):
            os.rename(self.root / old, self.root / new)

    def submit(self, function, *arguments, preload=None):
        with self._its_files():
            job = super().submit(with_receipt, function, *arguments)
        self.meanwhile()
        return super().submit(lambda: confirm(pickle.loads(pickle.dumps(job.result()))))


def _parquet(rows):
    pq.write_table(pa.Table.from_pylist(rows), file := io.BytesIO(), row_group_size=20)
    return file.getvalue()


@pytest.fixture
def on_node(project, small_chunks):
    project.write("data/a.jsonl", ROWS)
    shutil.copytree(project.root / "data", project.root / "node")
    return lambda: OnAnotherNode(project.root)


def test_the_same_files_give_the_same_tokens(project, on_node):
    for folder in ("data", "node"):
        project.write(f"{folder}/b.jsonl.gz", gzip.compress(jsonl(ROWS), mtime=0))
        project.write(f"{folder}/c.parquet", _parquet(ROWS))
    sources = [{"path": str(file), "where": "score > 12"} for file in sorted((project.root / "data").iterdir())]
    alone = project.another("alone")
    assert digest(project.run(*sources, backend=on_node)) == digest(alone.run(*sources))
    answers = [sorted(file.name for file in one.store.glob("memos/filters/*/*")) for one in (project, alone)]
    assert answers[0] == answers[1] != []


def test_one_other_byte_under_the_same_size_and_mtime_is_caught_and_leaves_no_trace(project, on_node):
    source, ours = {"path": str(project.root / "data"), "where": "score > 12"}, project.root / "data/a.jsonl"
    theirs = project.write("node/a.jsonl", [*ROWS[:100], ROWS[100] | {"score": 19}, *ROWS[101:]])
    shutil.copystat(ours, theirs)
    error = project.error(source, backend=on_node)
    assert f"{ours} is not the same on the Dask worker" in error and "they differ between bytes" in error
    assert digest(project.run(source)) == digest(project.another("alone").run(source))


def test_a_wrong_copys_parquet_footer_is_not_remembered(project, on_node, monkeypatch):
    monkeypatch.setattr(LIMITS, "small_file_bytes", 1 << 20)  # so the driver reads no footer
    file = project.write("data/c.parquet", _parquet(ROWS[:40]))
    project.write("node/c.parquet", _parquet(ROWS[:20]))
    assert "is not the same on the Dask worker" in project.error(file, backend=on_node)
    shutil.copy(file, project.root / "node/c.parquet")
    assert project.source(file, backend=on_node).documents == 40


@pytest.mark.parametrize(("content", "message"), [(None, "it is missing there"), (b"\0junk", "it has 5 bytes there")])
def test_a_missing_or_unreadable_copy_is_blamed_on_its_node(project, on_node, content, message):
    os.remove(project.root / "node/a.jsonl")
    if content:
        project.write("node/a.jsonl", content)
    assert message in project.error(project.root / "data", backend=on_node)


def test_a_file_that_changes_on_the_driver_is_still_caught(project, on_node):
    def backend():
        return OnAnotherNode(project.root, lambda: project.write("data/a.jsonl", ROWS[::-1]))

    assert "changed while it was being read" in project.error(project.root / "data", backend=backend)


def test_a_large_arrow_batch_is_read_from_a_copy(project, on_node, monkeypatch):
    monkeypatch.setattr(LIMITS, "large_arrow_batch_bytes", 100)
    for folder in ("data", "node"):
        feather.write_feather(pa.Table.from_pylist(ROWS), project.root / folder / "b.arrow", compression="uncompressed")
    assert project.source(project.root / "data/b.arrow", backend=on_node).documents == len(ROWS)
