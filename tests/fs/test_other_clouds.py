"""Google Cloud Storage and Azure, through their real clients against their emulators."""

import json
import uuid
from types import SimpleNamespace

import pytest

from support import emulators, jsonl, texts
from tokenblend import plan
from tokenblend.cli.main import main
from tokenblend.errors import DataError
from tokenblend.fs.filesystems import request_to
from tokenblend.fs.folder import Folder
from tokenblend.tools.verify import verify


@pytest.fixture(scope="module", params=[pytest.param(name, marks=pytest.mark.slow) for name in ("gcs", "azure")])
def bucket(request, tmp_path_factory):
    with getattr(emulators, request.param)(tmp_path_factory.mktemp(request.param)) as url:
        yield url


@pytest.fixture
def cloud(bucket):
    return Folder(f"{bucket}/{uuid.uuid4().hex}")


def _tokens(result):
    prefixes = [prefix.rpartition("/") for source in result.sources for prefix in source.train + source.valid]
    return [Folder(folder).read(name + suffix) for folder, _, name in prefixes for suffix in (".bin", ".idx")]


def test_source_store_and_output_with_verify_gc_and_copy(project, cloud, small_chunks, capsys):
    for name in "ab":
        cloud.write(f"data/{name}.jsonl", jsonl(texts(25, name)))
        project.write(f"data/{name}.jsonl", texts(25, name))
    keys = {"outputs": ["megatron", "llmc"], "validation": {"documents": 2}}
    local = project.run(project.root / "data", **keys)
    keys |= {"store": cloud.path("store"), "output_dir": (out := cloud.path("out"))}
    first = project.run(cloud.path("data/*.jsonl"), **keys)
    assert _tokens(first) == _tokens(local)
    assert plan(project.root / "blend.yaml").sources[0].cached

    cloud.write("data/b.jsonl", jsonl(texts(26, "b")))
    second = project.run(cloud.path("data/*.jsonl"), **keys)
    assert 0 < second.sources[0].chunks_tokenized <= 2 < first.sources[0].chunks_tokenized
    assert main(["gc", out, "--delete", "--keep-versions", "1", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["forgotten"] == [f"{out}/versions/{first.version}"]
    assert not Folder(f"{out}/versions/{first.version}").files()

    for source, target in ((out, cloud.path("copy")), (cloud.path("copy"), str(project.root / "copy"))):
        assert main(["copy", source, target]) == 0
    assert [verify(url).problems for url in (out, cloud.path("copy"), str(project.root / "copy"))] == [[], [], []]
    folder, _, name = second.sources[0].train[0].rpartition("/")
    Folder(folder).write(f"{name}.bin", Folder(folder).read(f"{name}.bin")[::-1])
    assert "fails its checksum" in verify(out).problems[0]


def test_an_empty_object_is_as_an_empty_file(project, cloud):
    for folder in (cloud, Folder(str(project.root))):
        folder.write("data/empty.jsonl", b"")
        folder.write("data/a.jsonl", jsonl(texts(3)))
    assert cloud.read("data/empty.jsonl") == b"" and cloud.size_bytes("data/empty.jsonl") == 0
    assert (cloud / "data/a.jsonl").files() == [] and cloud.size_bytes("data") is None
    assert project.source(cloud.path("data")).documents == 3
    there, here = (
        project.error(f"{root}/data/empty.jsonl").replace(root, "") for root in (cloud.url, str(project.root))
    )
    assert there == here


def test_a_missing_bucket_is_never_an_empty_one(project, cloud, capsys):
    absent, path = cloud.url.replace("://bucket/", "://absent/"), project.write("a.jsonl", texts(3))
    assert cloud.files() == []
    with pytest.raises(DataError, match="does not exist"):
        Folder(absent).files()
    for source in (absent, f"{absent}/*.jsonl", f"{absent}/**/*.jsonl", f"{absent}/a.jsonl"):
        assert "bucket does not exist" in project.error({"path": [path, source]})
    for key in ("store", "output_dir"):
        assert "bucket does not exist" in project.error(path, **{"store": str(project.store), key: absent})
    with pytest.raises(DataError, match="bucket does not exist"):
        plan(project.blend(path, store=absent))
    assert main(["gc", "--store", absent, "--delete"]) == 1
    assert "bucket does not exist" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("protocol", "options"),
    [("s3", "{anon: true}"), ("gs", "{token: anon}"), ("az", "{account_name: NAME, anon: true}")],
)
def test_each_client_gets_its_own_hint_for_public_data(protocol, options):
    def refuse():
        raise PermissionError("no")

    with pytest.raises(DataError, match="No access") as raised:
        request_to(f"{protocol}://bucket/a", refuse)
    assert f"`storage_options: {options}`" in str(raised.value)


def test_a_copy_on_azure_is_waited_for(monkeypatch):
    sizes = [0, 7]
    client = SimpleNamespace(cp_file=lambda *_: None)
    client.info = lambda path: {"type": "file", "size": sizes.pop(0) if path.startswith("to") else 7}
    monkeypatch.setattr("tokenblend.fs.folder.filesystem", lambda url: (client, url.removeprefix("az://")))
    Folder("az://to").copy_from(Folder("az://from"), "a.bin")
    assert not sizes
