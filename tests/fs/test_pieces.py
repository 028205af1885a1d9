"""A merge's pieces end anywhere, while what is written must end at a page or at a part of an upload."""

import builtins
import itertools
from pathlib import Path

import pytest

from support import SMOL, loopback, texts
from support.loopback import seeded
from tokenblend.errors import DataError
from tokenblend.fs import pieces
from tokenblend.fs.folder import Folder
from tokenblend.fs.s3 import part_bytes
from tokenblend.hashing import checksum
from tokenblend.limits import LIMITS
from tokenblend.store.manifest import open_version

s3, only_loopback = loopback.s3, loopback.only_loopback
CHAT = [
    {"messages": [{"role": "user", "content": text}, {"role": "assistant", "content": text[::-1]}]}
    for text in texts(500, words=60)
]


def merged(project, rows=CHAT, **keys):
    """Give the part's checksums and bytes, by file."""
    source = {"path": project.write("chat.jsonl", rows), "content_field": "messages"}
    prefix = project.source(source, tokenizer=SMOL, validation={"documents": 7}, **keys).train[0]
    sums = open_version(str(project.out))[1].sources[0].train[0].files
    return {name: (one.pieces, Folder(prefix.rpartition("/")[0]).read(name)) for name, one in sums.items()}


class NfsClient:
    """A machine that fetched its pages before any other machine wrote, and sends them back whole."""

    def __init__(self, file, page_bytes):
        self._file, self._page_bytes = file, page_bytes

    def __getattr__(self, name):
        return getattr(self._file, name)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._file.close()

    def writelines(self, parts):
        start, data = self._file.tell(), b"".join(parts)
        end = start + len(data)
        after = min(-end % self._page_bytes, max(0, self._file.seek(0, 2) - end))
        self._file.seek(start - start % self._page_bytes)
        self._file.write(bytes(start % self._page_bytes) + data + bytes(after))
        self._file.seek(end)


@pytest.mark.parametrize("page_bytes", [pytest.param(4096, marks=pytest.mark.slow), 65536])
def test_machines_whose_clients_write_whole_pages(project, small_chunks, monkeypatch, page_bytes):
    expected, clients = merged(project), []

    def open_on_nfs(path, mode):
        clients.append(NfsClient(builtins.open(path, mode), page_bytes))  # noqa: SIM115
        return clients[-1]

    monkeypatch.setattr(pieces, "open", open_on_nfs, raising=False)
    assert merged(project, force=True) == expected
    assert len(clients) > 10 and all(len(data) > 65536 for name, (_, data) in expected.items() if ".idx" not in name)


@pytest.mark.slow
@pytest.mark.parametrize("least_bytes", [3001, 50_000])  # less than a piece, and several pieces
def test_an_upload_has_equal_parts_and_the_checksums_of_a_local_merge(
    project, s3, small_chunks, monkeypatch, least_bytes
):
    monkeypatch.setattr(LIMITS, "least_upload_part_bytes", least_bytes)
    monkeypatch.setattr("moto.s3.models.S3_UPLOAD_PART_MIN_SIZE", least_bytes)
    monkeypatch.setattr(LIMITS, "one_request_bytes", least_bytes)
    rows = CHAT[: 60 if least_bytes < 5000 else 180]
    local = merged(project, rows)
    assert merged(project, rows, store=seeded(project, "s3://bucket/store")) == local
    for name, (sums, data) in local.items():
        ends = list(itertools.accumulate((size for size, _ in sums), initial=0))
        assert [checksum(data[start:end]) for start, end in itertools.pairwise(ends)] == [one for _, one in sums]
        if Path(name).suffix != ".idx" and len(data) > least_bytes:
            assert len(sums) > 2 and len(s3.matching(f"PUT .*{name}.*partNumber")) == -(-len(data) // least_bytes)
    assert s3.matching(r"\.bin.*partNumber=3")


def test_the_mock_refuses_unequal_parts(s3, monkeypatch):
    monkeypatch.setattr("moto.s3.models.S3_UPLOAD_PART_MIN_SIZE", 1)
    file = pieces.begin_pieces(Folder("s3://bucket/a"), "b", 1 << 30)
    sent = [file.upload.send(number, body) for number, body in enumerate([b"12", b"123", b"1"], 1)]
    with pytest.raises(DataError, match="Unequal parts"):
        file.commit(sent)


@pytest.mark.parametrize("size_bytes", [1, 50_000 << 20, (50_000 << 20) + 1, 2 * LIMITS.part_bytes, 5 << 40])
def test_parts_are_within_the_limits_of_s3(size_bytes):
    assert 5 << 20 <= part_bytes(size_bytes) <= 5 << 30 and size_bytes <= 10_000 * part_bytes(size_bytes)
