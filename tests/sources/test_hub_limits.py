"""What the Hub's limits ask of us: few requests, no secrets, and no wait without a word or an end."""

import gzip
import json
import logging
import random
import shutil
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from support import COMMAND, InThisProcess, jsonl, loopback, loopback_hub, texts, texts_of
from support.loopback import ALWAYS, parquet
from tokenblend.errors import Stopped
from tokenblend.fs.folder import Folder
from tokenblend.limits import LIMITS
from tokenblend.run.context import make_context
from tokenblend.sources import hub_downloads
from tokenblend.sources.files import InputFile, read_bytes_between
from tokenblend.sources.listing.hub import list_dataset
from tokenblend.sources.opening import open_input
from tokenblend.sources.read_loop import layout_of, open_file, segments_of
from tokenblend.sources.readers import parquet as parquet_reader
from tokenblend.sources.segments import read_ranges_of
from tokenblend.spec.loading import load_spec
from tokenblend.spec.model import Entry
from tokenblend.steps.resolve import Resolve
from tokenblend.store.layout import Store
from tokenblend.tools.warm import warm

hub, only_loopback = loopback_hub.hub, loopback.only_loopback

REPO = "org/corpus"
FOLDER = {"hf_dataset": REPO, "files": "data"}
RESOLVES = "GET .*/resolve/.*/data/"


def as_a_new_process():
    hub_downloads._locations.clear()
    parquet_reader._in_memory.clear()


def without_the_tokens(project):
    """Make the next run read its input again."""
    for kind in ("chunks", "tokenized", "merged"):
        shutil.rmtree(project.store / kind, ignore_errors=True)
    return project


def noise(count, size=2000):
    """Rows whose text does not compress away, between other columns."""
    draw = random.Random(0).randbytes
    return [{"id": n, "text": draw(size // 2).hex(), "url": draw(40).hex(), "score": n % 5} for n in range(count)]


LAYOUTS = {
    "a.jsonl": jsonl,
    "a.jsonl.gz": lambda rows: gzip.compress(jsonl(rows), 1),
    "a.csv": lambda rows: "\n".join(["text", *(row["text"] for row in rows)]).encode(),
    "small-groups.parquet": lambda rows: parquet(rows, row_group_size=20, compression="none"),
    "one-group.parquet": lambda rows: parquet(rows, compression="none"),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_worker_resolves_a_file_once_and_fetches_a_chunk_in_one_request(project, hub, name):
    rows = noise(4500)
    hub.commit(REPO, {f"data/{name}": (content := LAYOUTS[name](rows))})
    [source] = Resolve(make_context(load_spec(project.blend(FOLDER), {}))).run().sources.values()
    [file], footers = source.listing.files, source.store.memos("footers")
    layout = layout_of(file, source.reading, footers)
    as_a_new_process()
    hub.calls.clear()
    hub.cdn.calls.clear()
    chunks = []
    for read_range in read_ranges_of(file, layout):
        with open_file(file, source.reading, ("score",), layout, footers) as opened:
            chunks += [segment.load() for segment in segments_of(opened, read_range)]
    assert [json.loads(line)["text"] for line in b"".join(chunks).strip().splitlines()] == [row["text"] for row in rows]
    assert len(hub.matching(RESOLVES)) == 1 and len(hub.cdn.calls) <= len(chunks) > 3
    assert hub.cdn.sent_bytes() < 1.05 * len(content)


def test_a_footer_is_downloaded_once_and_again_if_its_copy_is_damaged(project, hub):
    rows = [{"text": text} | {f"c{n}": n for n in range(40)} for text in texts(150)]
    content = parquet(rows, row_group_size=1)
    footer_bytes = int.from_bytes(content[-8:-4], "little")
    hub.commit(REPO, {"data/a.parquet": content})

    class FreshWorkers(InThisProcess):
        def __init__(self):
            super().__init__()
            as_a_new_process()

    def footers_sent():
        hub.cdn.calls.clear()
        as_a_new_process()
        assert texts_of(without_the_tokens(project).source(FOLDER, backend=FreshWorkers)) == texts(150)
        return sum(call.sent_bytes == footer_bytes + 8 for call in hub.cdn.calls)

    assert (footers_sent(), footers_sent()) == (1, 0)
    [kept] = (project.store / "memos/footers").iterdir()
    kept.write_bytes(kept.read_bytes()[:-1])
    assert footers_sent() == 1


def test_a_signed_url_is_kept_until_it_expires(hub, caplog):
    content = random.Random(0).randbytes(400_000)
    commit = hub.commit(REPO, {"data/a.bin": content})
    pinned = InputFile(f"hub://{REPO}@{commit}/data/a.bin", "a.bin", len(content), "1")
    by_path = InputFile(f"hf://datasets/{REPO}/data/a.bin", "a.bin", len(content), commit)

    def read(file):
        with open_input(file) as stream:
            return read_bytes_between(stream, 1000, 2000)

    for resolves in (2, 4):
        with ThreadPoolExecutor(4) as pool:
            assert set(pool.map(read, [pinned] * 8 + [by_path] * 2)) == {content[1000:2000]}
        assert len(hub.matching(RESOLVES)) == resolves
        hub.cdn.now += 3600
    assert not caplog.text


def test_neither_the_token_nor_a_signature_leaks(project, hub, monkeypatch, caplog):
    caplog.set_level(logging.DEBUG)
    hub.commit(REPO, {"data/a.parquet": parquet(noise(200)), "data/b.jsonl": jsonl(["small"])})
    hub.gated.add(REPO)
    monkeypatch.setenv("HF_TOKEN", hub.TOKEN)
    hub.cdn.fail("GET", 503)
    assert project.source(FOLDER).documents == 201
    assert without_the_tokens(project).source(FOLDER).documents == 201 and len(hub.matching("resolve/.*b.jsonl")) == 1
    hub.cdn.fail("GET", 404, ALWAYS)
    error = without_the_tokens(project).error(FOLDER)
    assert len(hub.cdn.calls) > 4 and not any(call.authorization for call in hub.cdn.calls)
    written = b"".join(file.read_bytes() for file in project.root.rglob("*") if file.is_file())
    for secret in (hub.TOKEN, hub.cdn.SECRET):
        assert secret not in error + caplog.text and secret.encode() not in written


def test_a_refusal_of_the_cdn_is_tried_again_with_a_fresh_url(project, hub):
    hub.commit(REPO, {"data/a.parquet": parquet(["one"])})
    hub.cdn.fail("GET", 403, times=2)
    assert texts_of(project.source(FOLDER)) == ["one"]
    assert len({call.line for call in hub.cdn.calls}) == 3
    hub.cdn.fail("GET", 403, ALWAYS)
    error = without_the_tokens(project).error(FOLDER)
    assert "download server 127.0.0.1 refuses" in error and "a.parquet" in error and "TOKEN" not in error


@pytest.mark.parametrize("where", ["/tree/", RESOLVES])
@pytest.mark.parametrize(("status", "message"), [(402, "limit of its plan"), (400, "HF_ENDPOINT"), (403, "HF_TOKEN")])
def test_only_a_refused_token_is_blamed_on_the_token(project, hub, where, status, message):
    hub.commit(REPO, {"data/a.parquet": parquet(["one"])})
    fault = hub.fail(where, status, ALWAYS)
    error = project.error(FOLDER)
    assert message in error and ("HF_TOKEN" in error) == (status == 403) and fault.times == ALWAYS - 1


@pytest.mark.parametrize("released", [False, True])
def test_a_masked_hash_is_no_stamp(project, hub, monkeypatch, released):
    """With `released`, the listings are kept as the first release kept them."""
    hub.gated.add(REPO)
    for text in ("old", "new"):
        hub.commit(REPO, {"data/a.parquet": parquet([text]), "data/same.parquet": parquet(["same"])})
        monkeypatch.delenv("HF_TOKEN", raising=False)
        assert "is gated" in project.error(FOLDER)
        if released:
            [memo] = (project.store / "memos/datasets").iterdir()
            listing = json.loads(memo.read_text())
            listing["files"] = [file | {"stamp": "*" * 64} for file in listing["files"]]
            memo.write_text(json.dumps(listing))
        monkeypatch.setenv("HF_TOKEN", hub.TOKEN)
        hub.calls.clear()
        assert texts_of(project.source(FOLDER)) == [text, "same"]
    assert not hub.matching("resolve/.*same")


@pytest.mark.parametrize("entry", [FOLDER, {"hf_dataset": REPO}, {"hf_dataset": "./local", "split": "train"}])
def test_files_that_are_left_out_are_named(project, hub, entry):
    files = {f"data/train-{n}.jsonl": jsonl([str(n)]) for n in range(2)}
    files |= {"data/train-2.dat": b"?", "data/README.md": b"notes", "data/.keep": b"", "data/_SUCCESS": b""}
    hub.commit(REPO, files)
    for name, content in files.items():
        project.write(f"local/{name}", content)
    files_only = "Skipped 1 file that did not look like data: data/train-2.dat."
    for _ in range(2):  # the second listing is the remembered one
        assert any(files_only in warning for warning in project.run(entry).warnings)


def test_a_page_is_tried_again_aloud_and_no_folder_is_listed_twice(hub, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("time.sleep", (waits := []).append)
    names = [f"data/{n:03}.jsonl" for n in range(2 * hub.PAGE)]
    hub.commit(REPO, dict.fromkeys(names, b"{}"))
    hub.fail("cursor=", 429, headers={"RateLimit": '"api";r=0;t=7'})
    listing = list_dataset(Entry(hf_dataset=REPO, files=names), Store(Folder(str(tmp_path))), None)
    assert [file.name for file in listing.files] == names and len(hub.matching("/tree/")) == 3
    assert waits == [7] and "is limiting our requests" in caplog.text and "Trying again in 7 s" in caplog.text


def test_many_folders_are_listed_together_and_the_clients_wait_is_shown(hub, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("time.sleep", lambda _: None)
    hub.commit(REPO, {f"data/{n:02}/train.jsonl": b"{}" for n in range(20)})
    hub.fail("/tree/", 429, headers={"RateLimit": '"api";r=0;t=7'})
    assert len(list_dataset(Entry(hf_dataset=REPO), Store(Folder(str(tmp_path))), None).files) == 20
    assert len(hub.matching("/tree/")) < 10
    assert any(record.name == "tokenblend" and "Waiting 8" in record.message for record in caplog.records)


@pytest.mark.slow
@pytest.mark.parametrize("keys", [{}, {"target_tokens": 3000}, {"target_tokens": 3000, "sampling": "quick"}])
def test_ranks_list_once_and_each_opens_only_its_own_files(project, hub, small_chunks, monkeypatch, keys):
    monkeypatch.setattr(LIMITS, "lease_poll_seconds", 0.01)
    monkeypatch.setattr(hub, "PAGE", 10)
    hub.commit(REPO, {f"data/{n:02}.parquet": parquet(texts(10, f"f{n}")) for n in range(20)})
    spec, ranks = load_spec(project.blend(FOLDER, **keys), {}), 4

    together = threading.Barrier(ranks)
    contexts = [make_context(spec, backend=InThisProcess) for _ in range(ranks)]

    def resolve_together(context):
        together.wait()
        return Resolve(context).run()

    with ThreadPoolExecutor(ranks) as pool:
        list(pool.map(resolve_together, contexts))
    assert len(hub.matching("/tree/")) == 3  # the root, and two pages
    resolves = []
    for rank, context in enumerate(contexts):
        as_a_new_process()
        hub.calls.clear()
        assert not warm(context, rank, ranks)
        resolves.append(len(hub.matching(RESOLVES)))
    # Under a budget, the first rank also samples the source for its size.
    assert resolves[1:] == [5] * 3 and project.source(FOLDER, **keys).chunks_tokenized == 0


STALLS = [FOLDER, {"hf_dataset": REPO}, {"path": f"hf://datasets/{REPO}/data/*.jsonl"}]


@pytest.mark.slow
@pytest.mark.parametrize("entry", STALLS)
def test_a_stalled_listing_times_out(project, hub, monkeypatch, entry):
    monkeypatch.setattr(LIMITS, "hub_timeout_seconds", 0.02)
    monkeypatch.setattr("time.sleep", lambda _: None)
    hub.commit(REPO, {"data/train.jsonl": jsonl(["one"])})
    hub.stalled = "/tree/"
    assert "timed out. Try again later" in project.error(entry)


@pytest.mark.parametrize("entry", STALLS)
def test_a_cancelled_run_leaves_a_stalled_listing(project, hub, entry):
    hub.commit(REPO, {"data/train.jsonl": jsonl(["one"])})
    hub.stalled, context = "/tree/", make_context(load_spec(project.blend(entry), {}))
    with context.opened(), ThreadPoolExecutor(1) as pool:
        resolving = pool.submit(Resolve(context).run)
        assert hub.has_stalled.wait(60)
        context.stop()
        assert isinstance(resolving.exception(timeout=20), Stopped)


@pytest.mark.slow
@pytest.mark.parametrize(("command", "entry"), [("run", STALLS[1]), ("plan", STALLS[2])])
def test_sigterm_ends_a_stalled_listing(project, hub, command, entry):
    hub.commit(REPO, {"data/train.jsonl": jsonl(["one"])})
    hub.stalled = "/tree/"
    with subprocess.Popen([*COMMAND, command, project.blend(entry)], stderr=subprocess.PIPE, text=True) as process:
        try:
            assert hub.has_stalled.wait(300)
            process.send_signal(signal.SIGTERM)
            assert "Stopped." in process.communicate(timeout=120)[1] and process.returncode == 143
        finally:
            process.kill()
    assert not list((project.store / "leases").glob("listing-*"))
