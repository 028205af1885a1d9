"""A listing or a lease that cannot be read never reads as an absent one."""

import errno
import os
import uuid

import pytest
from fsspec.implementations.memory import MemoryFileSystem

from support import loopback
from support.disk_faults import LISTING, READING, STATUS, fail_disk
from support.loopback import ALWAYS
from tokenblend.errors import DataError, TokenblendError, TransientError
from tokenblend.fs.folder import Folder
from tokenblend.fs.leases import live_leases, reserve
from tokenblend.limits import LIMITS

s3, web, only_loopback = loopback.s3, loopback.web, loopback.only_loopback

NAMES = ["a", "deep/b", "deep/er/c"]
ELSEWHERE = "run-0badc0de-1-0123456789ab"


def filled(url):
    folder = Folder(str(url))
    for name in NAMES:
        folder.write(name, b"12")
    assert [(file.name, file.size_bytes) for file in folder.files()] == [(name, 2) for name in NAMES]
    assert (folder / "absent").files() == (folder / "absent/too").files() == (folder / "a").files() == []
    return folder


@pytest.mark.parametrize("code", [errno.EIO, errno.EACCES])
@pytest.mark.parametrize(
    ("calls", "place"), [(LISTING, "/top$"), (LISTING, "/er$"), (STATUS, "/deep$"), (STATUS, "/b$")]
)
def test_a_disk_that_fails(tmp_path, monkeypatch, code, calls, place):
    folder = filled(tmp_path / "top")
    fail_disk(monkeypatch, calls, place, code)
    with pytest.raises(OSError, match=os.strerror(code)):
        folder.files()


def test_a_link_to_a_disk_that_is_not_mounted(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "unmounted")
    with pytest.raises(DataError, match="link is a broken link"):
        Folder(str(tmp_path / "link")).files()


def test_a_pointer_that_cannot_be_read_is_not_an_absent_one(tmp_path, monkeypatch):
    (folder := Folder(str(tmp_path))).point("current", "versions/1")
    assert (folder.pointer("current"), folder.pointer("absent")) == ("versions/1", None)
    fail_disk(monkeypatch, STATUS, "current$")
    with pytest.raises(OSError, match="Input/output"):
        folder.pointer("current")


@pytest.mark.parametrize("error", [OSError(errno.EIO, "I/O"), PermissionError("no"), FileNotFoundError("550")])
@pytest.mark.parametrize("place", ["top", "er"])
def test_a_file_system_whose_walk_skips_failures(monkeypatch, error, place):
    monkeypatch.setattr(LIMITS, "request_retry_seconds", (0,))
    folder, ls = filled(f"memory://{uuid.uuid4().hex}/top"), MemoryFileSystem.ls

    def failing(self, path, **options):
        if path.endswith(f"/{place}"):
            raise error
        return ls(self, path, **options)

    monkeypatch.setattr(MemoryFileSystem, "ls", failing)
    with pytest.raises(TokenblendError, match="top"):
        folder.files()


@pytest.mark.parametrize(("status", "message"), [(403, "No access"), (404, "does not exist"), (500, "Cannot reach")])
def test_s3_that_fails(s3, status, message):
    folder = filled("s3://bucket/top")
    s3.fail("list-type", status, ALWAYS)
    with pytest.raises(TokenblendError, match=message):
        folder.files()


def test_a_missing_bucket_is_no_empty_folder(s3):
    assert Folder("s3://bucket/store").files() == []
    with pytest.raises(DataError, match="s3://absent/store: its bucket does not exist"):
        Folder("s3://absent/store").files()


def test_a_missing_bucket_whose_client_finds_nothing_in_it(monkeypatch):
    class Client:
        def find(self, path, detail):
            return {}

        def info(self, path):
            if path != "bucket":
                raise FileNotFoundError(path)

    monkeypatch.setattr("tokenblend.fs.folder.filesystem", lambda url: (Client(), url.removeprefix("az://")))
    assert Folder("az://bucket/store").files() == []
    with pytest.raises(DataError, match="its bucket does not exist"):
        Folder("az://absent/store").files()


@pytest.mark.parametrize("content", [b"", b'{"exp', b"{}", b"[]", b'{"expires": null}', b"\xff"])
def test_a_damaged_lease_holds_until_its_holder_would_have_renewed_it(tmp_path, content, caplog):
    folder = Folder(str(tmp_path))
    for name in (ELSEWHERE, "reserved-a-b"):
        folder.write(name, content)
    assert live_leases(folder, "run") == [ELSEWHERE] and "is damaged" in caplog.text
    for file in folder.files():
        os.utime(folder.path(file.name), (0, file.modified - LIMITS.lease_seconds - 1))
    assert (live_leases(folder, "run"), live_leases(folder, "reserved")) == ([], ["reserved-a-b"])
    assert [file.name for file in folder.files()] == ["reserved-a-b"]


def test_a_lease_that_cannot_be_read_is_not_removed(tmp_path, monkeypatch):
    reserve(folder := Folder(str(tmp_path)), ELSEWHERE, 600)
    fail_disk(monkeypatch, READING, ELSEWHERE)
    with pytest.raises(OSError, match="Input/output"):
        live_leases(folder, "run")
    assert (tmp_path / ELSEWHERE).exists()


def test_leases_on_s3(s3):
    (folder := Folder("s3://bucket/leases")).write(ELSEWHERE, b"{")
    assert live_leases(folder, "run") == [ELSEWHERE]
    s3.fail(f"GET .*{ELSEWHERE}", 503, ALWAYS)
    with pytest.raises(TransientError):
        live_leases(folder, "run")
    assert s3.urls(folder.url) == [folder.path(ELSEWHERE)]
