"""Sources, store and output on S3 (the real s3fs against moto), in memory, and on a web server."""

import dataclasses
import gzip
import json
import subprocess
import sys
import uuid
from pathlib import Path

import fsspec
import numpy as np
import pytest

from support import EOS, SMOL, digest, jsonl, loopback, texts, texts_of
from support.loopback import ALWAYS, CUT, LOST, parquet, seeded
from tokenblend.cli.main import main
from tokenblend.errors import TransientError
from tokenblend.fs.folder import Folder
from tokenblend.fs.pieces import begin_pieces
from tokenblend.limits import LIMITS
from tokenblend.store.layout import Store
from tokenblend.tools.gc import Policy, collect
from tokenblend.tools.verify import verify

s3, web, only_loopback = loopback.s3, loopback.web, loopback.only_loopback

A, B, C = (texts(60, tag) for tag in "abc")
FILES = {
    "a.jsonl": jsonl(A),
    "deep/é +%20/b.jsonl.gz": gzip.compress(jsonl(B)),
    "deep/c.parquet": parquet(C),
    "deep/_SUCCESS": b"",
}
CHAT = [{"messages": [{"role": "user", "content": text}, {"role": "assistant", "content": "yes"}]} for text in A]
READS = r"GET /bucket/data/(?!\.huggingface\.yaml)"  # a run also asks whether the folder is a `records` export
SECRET = "s3cr3t-never-shown"


def read(url):
    with fsspec.open(url, "rb") as file:
        return file.read()


def token_files(result):
    prefixes = [prefix for source in result.sources for prefix in source.train + source.valid]
    assert prefixes
    return [read(prefix + suffix) for prefix in prefixes for suffix in (".bin", ".idx")]


@pytest.fixture
def in_parts(monkeypatch):
    """Upload even a small .bin in parts."""
    monkeypatch.setattr(LIMITS, "one_request_bytes", 0)


@pytest.fixture
def data(s3):
    for name, content in FILES.items():
        s3.put(f"s3://bucket/data/{name}", content)
    s3.put("s3://bucket/data/deep/", b"")  # the console's marker for a folder
    s3.put("s3://bucket/data-old/a.jsonl", jsonl(["a neighbour"]))
    return "s3://bucket/data"


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("data", A + C + B),
        ("data/a.jsonl", A),
        ("data/*", A + C + B),
        ("data/*.jsonl", A),
        ("data/**/*.jsonl*", A + B),
        ("data/*/*.parquet", C),
        ("data/{deep/,a.jsonl}", C + B + A),
        ("*/a.jsonl", ["a neighbour", *A]),
    ],
)
def test_objects_prefixes_and_globs(project, data, path, expected):
    assert texts_of(project.source(f"s3://bucket/{path}")) == expected


def test_a_prefix_behind_an_empty_object_of_its_name(project, s3, data):
    s3.put(data, b"")  # as Hadoop and ADLS mark a folder
    assert texts_of(project.source(f"{data}/*.jsonl")) == A
    assert texts_of(project.source(data)) == A + C + B


def test_only_a_changed_object_is_read_again(project, s3, data):
    project.run(data)
    s3.calls.clear()
    assert project.source(data).status == "cached" and not s3.matching(READS)
    s3.put(f"{data}/a.jsonl", jsonl(A[::-1]))
    source = project.source(data)
    assert (texts_of(source), source.chunks_tokenized) == (A[::-1] + C + B, 1)
    assert {call.line for call in s3.matching(READS)} == {"GET /bucket/data/a.jsonl"}


def test_what_cannot_be_listed_is_named(project, s3, data, monkeypatch):
    assert "There is no data file at s3://bucket/typo" in project.error("s3://bucket/typo")
    assert "s3://absent: its bucket does not exist" in project.error("s3://absent/*.jsonl")
    fault = s3.fail("prefix=data(/|%2F)deep", 403, ALWAYS)
    assert f"No access to {data}" in project.error(f"{data}/*/*")
    fault.pattern = ""
    assert f"No access to {data}" in project.error(data)
    fault.kind = 500
    assert f"Cannot reach {data}" in project.error(data)
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    error = project.error({"path": data, "storage_options": {"skip_instance_cache": True}})
    assert "Unable to locate credentials" in error and "anon: true" in error


def test_a_store_or_output_that_cannot_be_written_is_named(project, s3):
    path = project.write("a.jsonl", A)
    error = str(project.error(path, store="s3://absent/store"))
    assert "Cannot write s3://absent/store/" in error and "bucket does not exist" in error
    s3.fail("PUT", 403, ALWAYS)
    assert "No access to s3://bucket/out/" in project.error(
        path, store=str(project.store), output_dir="s3://bucket/out"
    )


def test_a_missing_extra_is_named(project, monkeypatch):
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    monkeypatch.delitem(sys.modules["fsspec.registry"]._registry, "gs", raising=False)
    assert "Install tokenblend with its `gcs` extra" in project.error("gs://bucket/data")


@pytest.mark.slow
@pytest.mark.parametrize("extension", ["jsonl", "parquet"])
def test_a_small_budget_transfers_a_small_part_and_a_rerun_nothing(project, s3, extension):
    rows, copies = texts(1000, words=600), 120
    content = jsonl(rows) if extension == "jsonl" else parquet(rows, row_group_size=100, compression="none")
    budget = copies * project.source(project.write(f"one.{extension}", content)).tokens // 100
    for number in range(copies):
        s3.put(f"s3://bucket/data/{number}.{extension}", content)
    assert project.source("s3://bucket/data", target_tokens=budget).tokens >= budget
    share = s3.sent_bytes(READS) / (copies * len(content))
    print(f"{extension}: {share:.2%} of {copies * len(content):,} bytes")
    assert 0.01 <= share < 0.4  # 64 chunks, of 240
    s3.calls.clear()
    assert project.source("s3://bucket/data", target_tokens=budget).status == "cached"
    assert not s3.matching(READS)


@pytest.mark.slow
@pytest.mark.parametrize("root", ["s3://bucket", "memory://"])
def test_everything_remote_gives_the_local_bytes(project, s3, root, capsys):
    root = f"{root.removesuffix('/')}/{uuid.uuid4().hex}"
    for name, content in {**FILES, "chat.ndjson": jsonl(CHAT)}.items():
        project.write(f"data/{name}", content)
        Folder(root).write(f"data/{name}", content)

    def run(base, target_tokens=4000, **keys):
        sources = [f"{base}/data/deep", {"path": f"{base}/data/chat.ndjson", "content_field": "messages"}]
        outputs = ["megatron", "llmc", "llmq", {"packed_parquet": {"seq_length": 256}}]
        keys |= {"tokenizer": SMOL, "outputs": outputs, "validation": {"documents": 5}}
        return project.run(*sources, target_tokens=target_tokens, **keys)

    places = {"output_dir": f"{root}/out", "store": seeded(project, f"{root}/store")}
    local, old, remote = run(project.root), run(root, 3000, **places), run(root, **places)
    assert token_files(remote) == token_files(local)
    exports = [file for name in ("llmc", "llmq", "packed_parquet") for file in project.out.glob(f"current/{name}/*")]
    assert len(exports) == 9
    for file in exports:
        assert read(f"{root}/out/versions/{remote.version}/{file.parent.name}/{file.name}") == file.read_bytes()
    assert read(f"{root}/out/data_blend.txt").decode().split()[1::2] == [one.train[0] for one in remote.sources]
    assert not [file.name for file in Folder(root).files() if file.name.endswith(".tmp") or "leases/" in file.name]

    assert main(["gc", "--store", places["store"], "--keep-versions", "1", "--delete"]) == 0
    assert Folder(old.sources[0].train[0].rpartition("/")[0]).files() == []
    assert Folder(f"{root}/out/versions/{old.version}").files() == []
    assert main(["verify", f"{root}/out"]) == 0
    again = run(root, **places)
    assert (again.changed, {source.status for source in again.sources}) == (False, {"cached"})
    capsys.readouterr()
    for target in (f"{root}/out", remote.sources[1].train[0]):
        assert main(["inspect", target, "--tokenizer", project.tokenizers.folder(SMOL)]) == 0
        assert "yes<|im_end|>" in capsys.readouterr().out

    folder, _, name = f"{remote.sources[0].train[0]}.bin".rpartition("/")
    Folder(folder).write(name, read(f"{folder}/{name}")[::-1])
    assert main(["verify", f"{root}/out"]) == 1
    assert f"{name} fails its checksum" in capsys.readouterr().err


@pytest.mark.parametrize("remote", ["store", "output_dir"])
def test_store_and_output_may_be_on_different_storage(project, s3, remote):
    places = {"store": str(project.store), "output_dir": str(project.out), remote: "s3://bucket/remote"}
    if remote == "store":
        seeded(project, places["store"])
    project.run(project.write("a.jsonl", A), outputs=["llmq"], **places)
    verdict = verify(places["output_dir"])
    assert verdict.files > 5 and not verdict.problems


@pytest.mark.parametrize("kind", [429, 503, CUT])
@pytest.mark.slow
def test_passing_faults_change_nothing(project, s3, data, in_parts, kind):
    expected = token_files(project.run(data, outputs=["megatron", "llmq"]))
    store = seeded(project, "s3://bucket/store")
    places = [READS, r"GET /bucket\?.*prefix=data", r"GET /bucket\?.*prefix=store", "GET /bucket/store/chunks"]
    if kind != CUT:  # these have no body to cut
        places += ["HEAD /bucket/data/a", "PUT .*/chunks/", "POST .*uploads", "PUT .*partNumber", "POST .*uploadId"]
        places += [r"PUT .*\.idx", "PUT .*/llmq/", "PUT .*/current", "DELETE .*upload.tmp"]
    faults = [s3.fail(place, kind, times=2) for place in places]
    result = project.run(data, store=store, output_dir="s3://bucket/out", outputs=["megatron", "llmq"])
    assert [fault.pattern for fault in faults if fault.times] == []
    assert token_files(result) == expected and not verify("s3://bucket/out").problems and not s3.open_uploads()


def test_a_lost_answer_to_a_finished_upload_is_no_failure(project, s3, data, in_parts):
    fault = s3.fail("POST .*uploadId", LOST)
    s3.fail("POST .*uploadId", 404, ALWAYS)  # what S3 may say of an upload that it has completed
    result = project.run(data, store=seeded(project, "s3://bucket/store"))
    assert fault.times == 0 and token_files(result) == token_files(project.run(data))


@pytest.mark.slow
@pytest.mark.parametrize("where", ["PUT .*upload.tmp", "PUT .*partNumber", "POST .*uploadId", "PUT .*/versions/.*llmq"])
def test_a_failure_shows_no_partial_object_and_leaks_no_upload(project, s3, data, in_parts, where):
    keys = {"store": seeded(project, "s3://bucket/store"), "output_dir": "s3://bucket/out", "outputs": ["llmq"]}
    before = project.run(f"{data}/a.jsonl", **keys)
    fault = s3.fail(where, 500, ALWAYS)
    assert project.attempt(data, **keys).status == "failed"
    assert not s3.open_uploads() and verify("s3://bucket/out").version == before.version
    visible = {url: s3.get(url) for url in s3.urls("s3://bucket") if url.endswith((".bin", ".idx", ".tmp"))}
    fault.times = 0
    after = project.run(data, **keys)
    assert after.sources[0].chunks_tokenized == 0 and not verify("s3://bucket/out").problems
    assert visible == {url: s3.get(url) for url in visible}


def test_the_upload_of_a_killed_process_is_aborted_and_a_live_one_is_not(s3):
    folder = Folder("s3://bucket/merged")
    live = begin_pieces(folder, "train.bin", 1 << 30)
    code = (
        "import os; from tokenblend.fs.pieces import Folder, begin_pieces; "
        f"begin_pieces(Folder({folder.url!r}), 'train.bin', 1 << 30).put(0, [b'half']); os._exit(0)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
    assert len(s3.open_uploads()) == 2 and folder.size_bytes("train.bin") is None
    begin_pieces(folder, "valid.bin", 1 << 30).discard()
    live.commit(live.put(0, [b"whole"]))
    assert not s3.open_uploads() and s3.urls(folder.url) == [folder.path("train.bin")]


def test_gc_aborts_the_upload_of_a_run_that_died_elsewhere(s3):
    store = Store(Folder("s3://bucket/store"))
    store.tokenizer("0" * 32).write("manifest.json", b"{}")
    begin_pieces(store.root / f"merged/a/b/full-{'0' * 32}", "train.bin", 1 << 30).put(0, [b"half"])
    assert s3.open_uploads()
    collect(store, Policy(delete=True))
    assert not s3.open_uploads() and not s3.urls(store.root.url)


@pytest.mark.slow
def test_the_command_merges_several_pieces_through_worker_processes(project, s3, prefect_server):
    ids = np.random.default_rng(0).integers(0, EOS, 2 * LIMITS.piece_tokens + (3 << 20), dtype="<u2")
    ids[::1000] = EOS
    shard = np.array([20240520, 1, len(ids), *[0] * 253], "<i4").tobytes() + ids.tobytes()
    local = project.run({"path": project.write("data/a.bin", shard), "format": "llmc"})
    blend = project.blend({"path": s3.put("s3://bucket/data/a.bin", shard), "format": "llmc"})
    seeded(project, "s3://bucket/tokenblend-store")
    fault = s3.fail(r"PUT .*partNumber=2", 503, times=4)  # every try that one task makes
    flags = ("--output-dir", "s3://bucket/out", "--workers", 2, "--json")
    done = project.cli("run", blend, *flags, env={"PREFECT_API_URL": prefect_server})
    assert done.returncode == 0, done.stderr
    [prefix] = json.loads(done.stdout)["sources"][0]["train"]
    assert [s3.get(prefix + suffix) for suffix in (".bin", ".idx")] == token_files(local)
    assert fault.times == 0 and len(s3.matching("POST .*uploads")) == 2 and s3.matching("PUT .*partNumber=3")
    assert not s3.open_uploads() and not verify("s3://bucket/out").problems


def test_gc_keeps_a_blend_whose_storage_cannot_be_reached(project, s3):
    keys = {"store": str(project.store), "output_dir": "s3://bucket/out"}
    source = project.source(project.write("a.jsonl", A), **keys)
    s3.fail("", 503, ALWAYS)
    with pytest.raises(TransientError, match="s3://bucket/out"):
        collect(Store(Folder(keys["store"])), Policy(delete=True, keep_versions=1))
    assert Path(f"{source.train[0]}.bin").exists()


@pytest.mark.parametrize("ranges", [True, False])
def test_a_web_server_as_a_source(project, web, small_chunks, ranges):
    web.files, web.ranges = {"/a.jsonl": jsonl(texts(600)), "/c.parquet": parquet(C)}, ranges
    faults = [web.fail("HEAD /a", 503), web.fail("GET /a", 503), web.fail("GET /a", CUT), web.fail("GET /c", 429)]
    paths = [project.write(name[1:], content) for name, content in web.files.items()]
    remote = project.run({"path": f"{web.url}/{{a.jsonl,c.parquet}}"})
    assert digest(remote) == digest(project.another("local").run({"path": paths}))
    assert not any(fault.times for fault in faults)
    web.calls.clear()
    assert project.source({"path": f"{web.url}/{{a.jsonl,c.parquet}}"}).status == "cached"
    assert not web.matching("GET")


def test_a_web_servers_faults_are_told_apart(project, web):
    url = f"{web.url}/a.jsonl"
    assert f"There is no data file at {url}" in project.error(url)
    web.files["/a.jsonl"], web.ranges = jsonl(A) * 3000, False
    assert "cannot send part of a file" in project.error(url)
    fault = web.fail("", 403, ALWAYS)
    assert f"No access to {url}" in project.error(url)
    fault.kind = 503
    assert f"Cannot reach {url}" in project.error(url)


def test_urls_that_differ_only_in_their_query_are_two_files(project, web):
    web.files = {"/get?id=1": jsonl(["one"]), "/get?id=2": jsonl(["two"])}
    web.headers = {"ETag": '"size-and-time"'}
    assert [texts_of(project.source(f"{web.url}/get?id={id}")) for id in (1, 2)] == [["one"], ["two"]]


def secret_sources(s3, web):
    web.files["/a.jsonl"] = jsonl(A) + b"a bad line\n"
    options = {"key": "id", "secret": SECRET, "client_kwargs": {"aws_session_token": SECRET}, "endpoint_url": s3.url}
    return [
        {"path": s3.put("s3://bucket/data/a.jsonl", web.files["/a.jsonl"]), "storage_options": options},
        {"path": f"{web.url}/a.jsonl?X-Amz-Signature={SECRET}&b=/{SECRET}"},
        {"path": f"{web.url}/a.jsonl".replace("://", f"://user:{SECRET}@")},
        {"path": f"{web.url}/a.jsonl", "storage_options": {"headers": {"Authorization": f"Bearer {SECRET}"}}},
    ]


def test_secrets_are_used_and_written_nowhere(project, s3, web, capsys):
    result = project.run(*secret_sources(s3, web), max_bad_fraction=0.5, validation={"documents": 3})
    assert web.matching(SECRET) and {f"Bearer {SECRET}", "Basic"} <= {
        call.authorization if SECRET in call.authorization else call.authorization.split()[0]
        for call in web.calls
        if call.authorization
    }
    assert main(["plan", str(project.root / "blend.yaml"), "--json"]) == 0
    assert SECRET not in json.dumps(dataclasses.asdict(result)) + "".join(capsys.readouterr())
    written = [file for folder in (project.out, project.store) for file in folder.rglob("*") if file.is_file()]
    assert {"manifest.json", "config.yaml", "report.html", "bad_records.jsonl"} <= {file.name for file in written}
    assert [file for file in written if SECRET.encode() in bytes(file) + file.read_bytes()] == []


@pytest.mark.parametrize(("where", "kind"), [("", 403), ("", 500), ("GET", 403), ("GET", 500), ("GET", CUT), ("^$", 0)])
def test_secrets_appear_in_no_message(project, s3, web, monkeypatch, where, kind):
    monkeypatch.setattr("s3fs.S3FileSystem.retries", 1)
    sources = secret_sources(s3, web)
    for server in (s3, web):
        server.fail(where, kind, ALWAYS)
    errors = [source.error for source in project.attempt(*sources).sources]
    assert all("a.jsonl" in error and SECRET not in error for error in errors), errors
