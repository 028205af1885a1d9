"""A source whose files cannot all be listed fails; it never goes on with those that could."""

import errno
import os

import pytest

from support import jsonl, loopback, texts_of
from support.disk_faults import LISTING, STATUS, fail_disk
from support.loopback import ALWAYS, readme

s3, web, only_loopback = loopback.s3, loopback.web, loopback.only_loopback


@pytest.fixture
def data(project):
    for name in "ab":
        project.write(f"data/{name}/train.jsonl", [name])
    project.blend("data")  # so that no fault meets the tokenizer's download


@pytest.mark.parametrize("code", [errno.EIO, errno.EACCES])
@pytest.mark.parametrize("path", ["data", "data/*/*.jsonl", "data/{a,b}/*"])
@pytest.mark.parametrize(("calls", "place"), [(LISTING, "data/b$"), (STATUS, "b/train.jsonl$")])
def test_a_disk_that_fails_is_named(project, data, monkeypatch, code, path, calls, place):
    fail_disk(monkeypatch, calls, place, code)
    error = str(project.error({"path": path, "name": "data"}))
    assert os.strerror(code) in error and "data/b" in error


def test_a_folder_that_cannot_be_seen_is_not_said_to_be_absent(project, data, monkeypatch):
    fail_disk(monkeypatch, STATUS, "data/b$")
    assert "Input/output error" in str(project.error("data/b/*.jsonl"))


@pytest.mark.parametrize("path", ["data", "data/*/*.jsonl", "data/**/*.jsonl", "data/**.jsonl"])
def test_a_link_to_a_folder_that_is_not_mounted(project, data, path):
    (project.root / "data/c").symlink_to("unmounted")
    assert "data/c is a broken link" in project.error(path)
    assert texts_of(project.source("data/[ab]/*.jsonl")) == ["a", "b"]


@pytest.mark.parametrize(("calls", "place"), [(LISTING, "data/b/?$"), (STATUS, "README.md$")])
def test_a_dataset_folder_that_fails(project, data, only_loopback, monkeypatch, calls, place):
    project.write("data/README.md", readme({"default": {"train": "*/train.jsonl"}}))
    fail_disk(monkeypatch, calls, place, errno.EACCES)
    assert "Permission denied" in str(project.error({"hf_dataset": "./data"}))


@pytest.mark.parametrize("status", [403, 404, 500])
def test_a_prefix_on_s3_that_fails(project, s3, status):
    for name in "ab":
        s3.put(f"s3://bucket/data/{name}/train.jsonl", jsonl([name]))
    assert texts_of(project.source("s3://bucket/data/*/*")) == ["a", "b"]
    s3.fail("prefix=data(/|%2F)b", status, ALWAYS)
    error = project.error("s3://bucket/data/*/*")
    assert "bucket/data" in error and "No data file" not in error


def test_a_retry_is_logged_without_secrets(project, web, caplog):
    web.files["/a.jsonl"] = jsonl(["a"])
    web.fail("HEAD|GET", 503, times=2)
    assert texts_of(project.source(f"{web.url}/a.jsonl?Signature=s3cr3t")) == ["a"]
    logged = " ".join(record.getMessage() for record in caplog.records if record.name == "tokenblend")
    assert "a.jsonl?*** failed: 503" in logged and "Trying again in 0 s" in logged and "s3cr3t" not in logged
