"""One file of several blocks, to a disk and to S3, with faults on the way."""

import io
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support import loopback
from support.loopback import ALWAYS, LOST
from tokenblend.errors import DataError, TransientError
from tokenblend.fs import checksums
from tokenblend.fs.folder import Folder
from tokenblend.fs.transfer import Transfer
from tokenblend.limits import LIMITS

s3, only_loopback = loopback.s3, loopback.only_loopback
MIB = 1 << 20
DATA = random.Random(0).randbytes(11 * MIB)


@pytest.fixture
def send(tmp_path, monkeypatch):
    """Copy DATA, whose blocks have 5, 5 and 1 MiB, and give the MiB that had to be sent."""
    monkeypatch.setattr(LIMITS, "checksum_bytes", MIB)
    (tmp_path / "a.bin").write_bytes(DATA)
    expected = checksums.sum_of_stream(io.BytesIO(DATA))

    def send(url):
        noted = Counter()
        with ThreadPoolExecutor(1) as pool:
            transfer = Transfer(Folder(str(tmp_path)), Folder(str(url)), "a.bin", expected)
            transfer.run(pool, lambda size, was_sent: noted.update({was_sent: size // MIB}))
        assert noted.total() == 11 and Folder(str(url)).read("a.bin") == DATA
        assert [file.name for file in Folder(str(url)).files()] == ["a.bin"]
        return noted[True]

    return send


def flip(path, offset):
    data = bytearray(Path(path).read_bytes())
    data[offset] ^= 1
    Path(path).write_bytes(data)


def test_on_a_disk_only_what_is_missing_or_damaged_is_sent(send, tmp_path):
    flip(tmp_path / "a.bin", 10 * MIB + 5)
    with pytest.raises(DataError, match="checksum between bytes 10,485,760 and"):
        send(tmp_path / "to")
    assert not (tmp_path / "to/a.bin").exists()
    flip(tmp_path / "a.bin", 10 * MIB + 5)
    flip(tmp_path / "to/a.bin.partial", 7 * MIB)
    assert [send(tmp_path / "to"), send(tmp_path / "to")] == [6, 0]
    flip(tmp_path / "to/a.bin", 0)
    assert send(tmp_path / "to") == 11


def test_other_storage_takes_whole_files(send, tmp_path):
    assert [send(f"memory://{tmp_path.name}") for _ in range(2)] == [11, 0]
    Folder(f"memory://{tmp_path.name}").delete("a.bin")


@pytest.mark.slow
@pytest.mark.parametrize("has_expired", [False, True])
def test_an_upload_goes_on_from_its_last_part(send, s3, has_expired):
    fault = s3.fail(r"PUT .*partNumber=3", 503, ALWAYS)
    with pytest.raises(TransientError):
        send("s3://bucket/to")
    [upload] = s3.open_uploads()
    if has_expired:
        s3.client.abort_multipart_upload(Bucket="bucket", Key=upload["Key"], UploadId=upload["UploadId"])
    fault.times = 0
    s3.fail(r"POST .*uploadId", LOST)
    assert send("s3://bucket/to") == (11 if has_expired else 1) and not s3.open_uploads()


def test_unequal_pieces_are_uploaded_as_equal_parts(s3, tmp_path):
    (tmp_path / "a.bin").write_bytes(data := DATA + DATA[: 2 * MIB])
    pieces = [data[: 6 * MIB + 1], data[6 * MIB + 1 : 12 * MIB], data[12 * MIB :]]
    expected = checksums.FileSum([checksums.sum_of_bytes(piece).pieces[0] for piece in pieces])
    with ThreadPoolExecutor(2) as pool:
        Transfer(Folder(str(tmp_path)), Folder("s3://bucket/to"), "a.bin", expected).run(pool, lambda *_: None)
    assert s3.get("s3://bucket/to/a.bin") == data and len(s3.matching("PUT .*partNumber")) == 3


def test_storage_that_changes_bytes_is_found_out(send, tmp_path, monkeypatch):
    def upload(folder, local_path, name):
        flip(local_path, 3)
        original(folder, local_path, name)

    original = Folder._upload
    monkeypatch.setattr(Folder, "_upload", upload)
    with pytest.raises(DataError, match="does not hold what was written"):
        send(f"memory://{tmp_path.name}")
    Folder(f"memory://{tmp_path.name}").delete("a.bin")
