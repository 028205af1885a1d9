"""How many requests the work on S3 takes, and that they wait at the same time."""

import contextvars
import gzip
import itertools
import threading

import pytest

from support import InThisProcess, jsonl, loopback, texts, texts_of
from support.loopback import ALWAYS, seeded
from tokenblend.errors import DataError, TransientError
from tokenblend.flows.launch import launch
from tokenblend.fs.folder import Folder
from tokenblend.fs.overlap import HomeThread, ahead, at_once, each
from tokenblend.run.context import make_context
from tokenblend.selection import chunk_maker
from tokenblend.sources.listing.globs import find_files
from tokenblend.spec.loading import load_spec
from tokenblend.store.layout import Store
from tokenblend.tools.gc import Policy, collect
from tokenblend.tools.verify import verify

s3, only_loopback = loopback.s3, loopback.only_loopback
CHUNK = r"/store/chunks/\w+/\w+/\w+$"


def helper_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith(("tokenblend-req", "tokenblend-sou"))]


def test_only_storage_that_gains_from_it_gets_several_requests():
    assert [at_once(url) for url in ("/disk", "ftp://a", "memory://a")] == [1, 1, 1]
    assert at_once("s3://a", "ftp://a") == 1 < at_once("s3://a", "/disk") == at_once("https://a")


def test_results_keep_their_order_and_few_are_made_ahead():
    made = []
    with ahead(lambda number: made.append(number) or number, itertools.count(), 3) as results:
        assert list(itertools.islice(results, 5)) == [0, 1, 2, 3, 4]
    assert sorted(made) == list(range(7)) and not helper_threads()


def test_the_first_error_is_raised_once_every_call_has_ended():
    second_failed = threading.Event()

    def fail(number):
        if number == 0:
            second_failed.wait(20)
        second_failed.set()
        raise DataError(str(number))

    with pytest.raises(DataError, match="0"):
        each(fail, range(100), 2)
    assert not helper_threads()


def test_helpers_compute_in_the_home_thread():
    home = HomeThread()
    assert set(home.serve(lambda: each(lambda _: home.call(threading.get_ident), range(9), 3))) == {
        threading.get_ident()
    }
    with pytest.raises(ZeroDivisionError):
        home.serve(lambda: home.call(divmod, 1, 0))


def test_helpers_see_their_callers_context():
    (variable := contextvars.ContextVar("job")).set("mine")
    assert HomeThread().serve(lambda: each(lambda _: variable.get(), range(2), 2)) == ["mine", "mine"]


def test_a_small_read_is_one_request_also_when_nothing_is_there(s3):
    (folder := Folder("s3://bucket/a")).write("b", b"12")
    s3.calls.clear()
    assert [folder.read("b"), folder.read_if_there("c"), folder.size_bytes("b")] == [b"12", None, 2]
    assert (folder.size_bytes("c"), (folder / "c").files(), len(s3.calls)) == (None, [], 5)


@pytest.mark.parametrize(
    ("pattern", "names", "prefixes"),
    [
        ("2024-*/**", ["2024-01/a/x.jsonl", "2024-01/b/y.jsonl", "2024-02/a/z.jsonl"], ["2024-"]),
        ("2024-*/a/*", ["2024-01/a/x.jsonl", "2024-02/a/z.jsonl"], None),
        ("202?-01/b/**.jsonl", ["2024-01/b/y.jsonl"], None),
        ("2024-*.jsonl", ["2024-notes.jsonl"], ["2024-"]),
        ("2024-02*", ["2024-02/a/z.jsonl"], ["2024-02"]),
    ],
)
def test_a_glob_lists_only_what_it_can_match(s3, pattern, names, prefixes):
    for name in ("2024-01/a/x", "2024-01/b/y", "2024-02/a/z", "2024-notes", "2023-12/a/x", "other/a/x"):
        s3.put(f"s3://bucket/{name}.jsonl", b"{}")
    found = find_files(f"s3://bucket/{pattern}", {})
    asked = [call.line.partition("prefix=")[2].partition("&")[0] for call in s3.matching("list-type")]
    assert [file.name for file in found] == names and asked == (prefixes or asked)
    assert all(prefix.startswith("202") and "2023" not in prefix for prefix in asked)
    assert [file.stamp for file in found] == [find_files(file.url, {})[0].stamp for file in found]
    s3.fail("list-type", 500, ALWAYS)
    with pytest.raises(TransientError):
        find_files(f"s3://bucket/{pattern}", {})


@pytest.mark.parametrize("files", [1, pytest.param(24, marks=pytest.mark.slow)])
def test_chunks_wait_together_and_are_tokenized_in_one_thread(project, s3, small_chunks, monkeypatch, files):
    rows, threads, encode = texts(336 if files > 1 else 120), set(), chunk_maker.encode_segment
    for number, start in enumerate(range(0, len(rows), step := len(rows) // files)):
        s3.put(f"s3://bucket/data/{number:02d}.jsonl.gz", gzip.compress(jsonl(rows[start : start + step])))
    monkeypatch.setattr(chunk_maker, "encode_segment", lambda *a: threads.add(threading.get_ident()) or encode(*a))
    store = seeded(project, "s3://bucket/store")
    gates = [s3.gather(f"PUT .*{CHUNK}", 3), s3.gather(f"GET .*{CHUNK}", 6)]
    source = project.source("s3://bucket/data", store=store, backend=lambda: InThisProcess(1))
    assert all(gate.was_full for gate in gates) and threads == {threading.get_ident()} and not helper_threads()
    assert len(s3.matching(CHUNK)) <= 6 * source.chunks_tokenized  # three look-ups, a write, its index, its tokens
    assert len(s3.matching(r"(GET|HEAD) .*/merged/.*-\w+\.(bin|idx|mask)")) <= 4  # the report's samples
    assert s3.get(f"{source.train[0]}.bin") == Folder("").read(f"{project.source('s3://bucket/data').train[0]}.bin")
    assert texts_of(project.source("s3://bucket/data")) == rows


@pytest.mark.slow
def test_a_rerun_verify_and_gc_ask_about_all_sources_at_once(project, s3):
    sources = [s3.put(f"s3://bucket/data/{name}.jsonl", jsonl(texts(20, name))) for name in "abcd"]
    keys = {"store": seeded(project, "s3://bucket/store"), "output_dir": "s3://bucket/out"}
    project.run(*sources, **keys)
    s3.calls.clear()
    gates = [s3.gather(pattern, 4) for pattern in ("GET .*/memos/selections/", "GET .*/merged/.*manifest")]
    result = launch(make_context(load_spec(str(project.root / "blend.yaml"), {})))
    assert (result.status, result.changed) == ("complete", False) and not helper_threads()
    assert len(s3.calls) <= 50 + 15 * len(sources)

    gates.append(s3.gather(r"GET .*/merged/.*\.bin", 4))
    assert not verify(keys["output_dir"]).problems

    project.run(sources[0], **keys)
    s3.calls.clear()
    gates.append(s3.gather(r"DELETE .*/merged/.*\.(bin|idx)", 4))
    collect(Store(Folder(keys["store"])), Policy(delete=True, keep_versions=1))
    assert [gate.was_full for gate in gates] == [True] * 4
    is_manifest = [call.line.endswith("manifest.json") for call in s3.matching("DELETE .*/merged/")]
    assert is_manifest == sorted(is_manifest, reverse=True) and is_manifest.count(True) >= 3
