"""Several runs, trainers and `gc` on one store."""

import contextlib
import json
import os
import shutil
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support import COMMAND, InThisProcess, digest, run_steps, texts
from support.processes import Background, until
from tokenblend import BlendFileError
from tokenblend.fs import leases
from tokenblend.fs.folder import Folder
from tokenblend.limits import LIMITS
from tokenblend.run.context import make_context
from tokenblend.spec.loading import load_spec
from tokenblend.store.layout import Store
from tokenblend.tools import gc as collection
from tokenblend.tools.gc import Policy, collect
from tokenblend.tools.verify import verify
from tokenblend.tools.warm import warm

EXPORTS = ["megatron", "llmc", "llmq", {"packed_parquet": {"seq_length": 512}}]


def gc(project, **policy):
    return collect(Store(Folder(str(project.store))), Policy(**policy))


def contents(*folders):
    return {path: path.read_bytes() for folder in folders for path in folder.rglob("*") if path.is_file()}


def chunks(project):
    return set(project.store.glob("chunks/*/*/*"))


def versions(project):
    return {folder.name for folder in project.out.glob("versions/*")}


def assert_intact(project):
    for folder in (project.out, *project.out.glob("versions/*")):
        assert verify(str(folder)).problems == []


def publish(project, tag, **keys):
    """A version whose one source is unlike any other tag's."""
    result = project.run(project.write("a.jsonl", texts(100, tag)), **keys)
    time.sleep(0.02)  # versions are ordered by file times, which are coarse
    return result


@pytest.mark.slow
def test_processes_at_once_on_one_store_and_one_output_while_gc_runs(project):
    paths = [project.write(f"data/{number}.jsonl", texts(300, f"file{number}")) for number in range(40)]
    caps = ["200k", "200k", "300k"]
    alone = project.another("alone")
    expected = [digest(alone.run({"path": paths}, target_tokens=cap, outputs=EXPORTS[:2])) for cap in caps]
    blend = project.blend({"path": paths}, outputs=EXPORTS[:2])
    script = "import sys, support; print(support.digest(support.run_steps(sys.argv[1], target_tokens=sys.argv[2])))"
    blocked = []
    with contextlib.ExitStack() as stack:
        with leases.lease(Folder(str(project.store / "leases")), "gc"):  # a starting gate
            commands = ([sys.executable, "-c", script, blend, cap] for cap in caps)
            runs = [stack.enter_context(Background(command, Path(__file__).parents[1])) for command in commands]
            until(lambda: len(list(project.store.glob("leases/run-*"))) == len(runs))
        while any(run.poll() is None for run in runs):
            blocked.append(gc(project, delete=True).blocked_by_runs)
            time.sleep(0.05)
        assert [run.finish().strip() for run in runs] == expected
    assert max(blocked) == 3 and len(versions(project)) == 2
    assert_intact(project)
    assert list(project.root.rglob("*.tmp")) == []


def test_gc_deletes_nothing_during_a_run_and_can_wait_for_its_end(project, small_chunks, caplog):
    publish(project, "old")
    blend = project.blend(project.write("a.jsonl", texts(100, "new")))
    with ThreadPoolExecutor(2) as pool:
        with leases.lease(Folder(str(project.out / ".locks")), "publish"):
            running = pool.submit(run_steps, blend)
            until(lambda: "Waiting for another run" in caplog.text)
            before = chunks(project)
            done = project.cli("gc", "--store", project.store, "--delete", "--keep-versions", 1)
            assert "1 run may need" in done.stderr and "Nothing was deleted" in done.stdout
            waiting = pool.submit(gc, project, delete=True, keep_versions=1, wait_seconds=120)
            time.sleep(0.2)
            assert chunks(project) == before
        assert waiting.result().deleted
    assert versions(project) == {running.result().version} and chunks(project) < before
    assert_intact(project)


def test_a_run_that_starts_during_gc_waits_for_it(project, monkeypatch):
    first = publish(project, "same")
    shutil.rmtree(project.out)
    decided, go_on = threading.Event(), threading.Event()
    delete = collection.delete_leftover
    monkeypatch.setattr(collection, "delete_leftover", lambda *given: (decided.set(), go_on.wait(120), delete(*given)))
    with ThreadPoolExecutor(2) as pool:
        collecting = pool.submit(gc, project, delete=True, forget=(str(project.out),))
        assert decided.wait(120)
        running = pool.submit(run_steps, str(project.root / "blend.yaml"))
        until(lambda: list(project.store.glob("leases/run-*")))
        time.sleep(1)  # a run that did not wait would now have published what is about to go
        go_on.set()
        assert collecting.result().deleted
        assert running.result().sources[0].chunks_tokenized == 1
    assert running.result().version == first.version
    assert_intact(project)


def test_a_dry_run_changes_nothing_and_says_what_delete_then_frees(project, small_chunks):
    publish(project, "old", outputs=EXPORTS)
    new = publish(project, "new", outputs=EXPORTS)
    before = contents(project.store, project.out / "versions")
    arguments = ["gc", "--store", project.store, "--keep-versions", 1, "--json"]
    dry = json.loads(project.cli(*arguments).stdout)
    assert not dry["deleted"] and contents(project.store, project.out / "versions") == before
    assert json.loads(project.cli(*arguments, "--delete").stdout) == dry | {"deleted": True}
    gone = before.keys() - contents(project.store, project.out / "versions").keys()
    assert len(gone) == sum(dry["files"].values())
    assert sum(len(before[path]) for path in gone if path.parent.name != "published") == sum(dry["size_bytes"].values())
    assert versions(project) == {new.version}
    assert [len(list(project.store.glob(entries))) for entries in ("merged/*/*/*", "exports/*")] == [1, 3]
    assert_intact(project)


def test_gc_keeps_every_version_and_the_chunks_that_new_weights_need(project, small_chunks):
    path = project.write("a.jsonl", texts(600))
    project.run(path, validation={"documents": 5})
    used = chunks(project)
    project.attempt(project.write("unpublished.jsonl", texts(50, "other")), "missing.jsonl")
    project.write(f"{next(iter(used)).parent}/.0badc0de-1-0123456789ab.tmp", b"a killed worker's")
    found = gc(project, delete=True)
    assert chunks(project) == used and found.files["chunks"] > 1 and found.files["merged"] > 0
    assert project.source(path, validation={"documents": 5}).status == "cached"
    assert project.source(path, validation={"documents": 5}, target_tokens="9k").chunks_tokenized == 0
    assert gc(project, delete=True).forgotten == [] and len(versions(project)) == 2
    assert_intact(project)


def test_drop_chunks_keeps_the_blend_and_a_new_cap_tokenizes_again(project, small_chunks):
    path = project.write("a.jsonl", texts(600))
    expected = digest(project.another("alone").run(path, target_tokens="9k"))
    project.run(path)
    gc(project, delete=True, drop_chunks=True)
    assert not (project.store / "chunks").exists()
    assert_intact(project)
    assert project.source(path).status == "cached"
    capped = project.run(path, target_tokens="9k")
    assert capped.sources[0].chunks_tokenized > 0 and digest(capped) == expected


def test_keep_versions_counts_from_when_each_was_last_current_and_for_each_output(project):
    elsewhere = publish(project, "elsewhere", output_dir="other")
    first, _, _, last = (publish(project, tag) for tag in ("first", "second", "first", "last"))
    gc(project, delete=True, keep_versions=2)
    assert versions(project) == {first.version, last.version}
    assert verify(elsewhere.output_dir).problems == []
    assert_intact(project)


def test_forget_takes_an_old_version_or_a_deleted_output_and_never_the_current_one(project):
    old, new = publish(project, "old"), publish(project, "new")
    for name, message in ((new.version, "current version"), (new.output_dir, "current version"), ("0" * 20, "no vers")):
        with pytest.raises(BlendFileError, match=message):
            gc(project, delete=True, forget=(name,))
    assert project.cli("gc", "--store", project.store, "--delete", "--forget", old.version).returncode == 0
    assert versions(project) == {new.version} and not os.path.exists(f"{old.sources[0].train[0]}.bin")
    assert_intact(project)
    shutil.rmtree(project.out)
    gc(project, delete=True)
    assert os.path.exists(f"{new.sources[0].train[0]}.bin")  # its disk may only be unmounted
    gc(project, delete=True, forget=(new.output_dir,))
    assert {path.name for path in project.store.iterdir()} <= {"leases", "memos"}


def test_the_current_version_is_known_in_a_copy_that_followed_the_link(project):
    result = publish(project, "only")
    (project.out / "current").unlink()
    shutil.copytree(project.out / "versions" / result.version, project.out / "current")
    with pytest.raises(BlendFileError, match="current version"):
        gc(project, delete=True, forget=(result.version,))


def test_gc_on_a_copy_of_the_store_leaves_the_originals_versions(project):
    for tag in "ab":
        publish(project, tag)
    before = contents(project.out, project.store)
    copy = shutil.copytree(project.store, project.root / "copy")
    found = collect(Store(Folder(str(copy))), Policy(delete=True, keep_versions=1))
    assert contents(project.out, project.store) == before and "another store" in found.warnings[0]
    assert len(list(copy.glob("merged/*/*/*"))) == 1
    (link := project.root / "link").symlink_to(project.store)
    assert not collect(Store(Folder(str(link))), Policy(delete=True, keep_versions=1)).warnings
    assert len(versions(project)) == 1


def test_a_moved_output_folder_keeps_its_data_until_it_is_forgotten_by_name(project):
    old = publish(project, "a").version
    archive = project.out.rename(project.root / "archive")
    publish(project, "b")
    assert old in gc(project, delete=True, keep_versions=1).warnings[0]
    assert not verify(str(archive)).problems
    assert not gc(project, delete=True, forget=(old,)).warnings
    assert verify(str(archive)).problems


def test_a_lease_holds_until_it_expires_or_its_process_dies(project):
    publish(project, "one")
    folder, far_away = Folder(str(project.store / "leases")), "run-0badc0de-1-0123456789ab"
    leases.reserve(folder, far_away, 600)
    assert gc(project, delete=True).blocked_by_runs == 1
    leases.reserve(folder, far_away, -1)
    assert gc(project, delete=True).deleted
    with leases.lease(folder, "gc"), Background([*COMMAND, "run", "blend.yaml"], project.root) as run:
        until(lambda: leases.live_leases(folder, "run"))
        run.destroy()
    assert len(folder.files()) == 1
    assert gc(project, delete=True).deleted and folder.files() == []


def test_a_long_run_renews_its_lease(project, monkeypatch):
    monkeypatch.setattr(LIMITS, "lease_seconds", 0.5)
    folder = Folder(str(project.store / "leases"))
    with leases.lease(folder, "run") as name:
        first = json.loads(folder.read(name))["expires"]
        until(lambda: json.loads(folder.read(name))["expires"] > first + 1, seconds=60)


def _warm(blend):
    assert warm(make_context(load_spec(blend), backend=InThisProcess), 0, 1) == {}
    time.sleep(0.02)


def test_ranks_chunks_are_reserved_until_their_blend_is_published(project, small_chunks):
    path = project.write("a.jsonl", texts(300))
    _warm(project.blend(path))
    warmed = chunks(project)
    project.run(project.write("b.jsonl", ["another blend"]), output_dir="other")
    gc(project, delete=True, drop_chunks=True)
    assert warmed and chunks(project) >= warmed
    assert project.source(path).chunks_tokenized == 0
    gc(project, delete=True, drop_chunks=True)
    assert chunks(project) == set()


def test_a_reservation_that_no_run_follows_expires(project, monkeypatch):
    monkeypatch.setattr(LIMITS, "reserved_chunks_seconds", -1)
    _warm(project.blend(project.write("a.jsonl", texts(9))))
    assert gc(project, delete=True).files["chunks"] == 1


def test_a_trainers_version_is_undisturbed_by_a_new_one_and_by_gc(project):
    project.write("data/1.jsonl", texts(100, "one"))
    old = project.run("data", outputs=EXPORTS)
    folders = [project.out / "versions" / old.version, Path(old.sources[0].train[0]).parent]

    def as_read():
        return {path: (data, path.stat().st_ino, path.stat().st_mtime_ns) for path, data in contents(*folders).items()}

    before = as_read()
    project.write("data/2.jsonl", texts(100, "two"))
    new = project.run("data", outputs=EXPORTS)
    assert new.changed and (new.sources[0].chunks_tokenized, new.sources[0].chunks_reused) == (1, 1)
    gc(project, delete=True, drop_chunks=True)
    assert as_read() == before
    assert not any("/current/" in arguments for arguments in old.trainer_arguments.values())


def test_gc_touches_nothing_that_is_not_tokenblends(project):
    old = publish(project, "old", outputs=EXPORTS)
    publish(project, "new")
    kinds = ["chunks", "merged", "tokenized", "exports", "tokenizers", "memos", "memos/held-out", "published", "leases"]
    places = [project.store, project.out, project.out / "versions/mine", project.out / "versions" / old.version]
    places += [Path(old.sources[0].train[0]).parent, *(project.store / kind for kind in kinds)]
    names = ("notes.json", "draft.tmp", "a/b/c/train.bin")
    theirs = [Path(project.write(place / name, b"mine")) for place in places for name in names]
    (empty := project.store / "exports/empty").mkdir()
    found = gc(project, delete=True, keep_versions=1, drop_chunks=True)
    assert len(found.forgotten) == 1 and not os.path.exists(f"{old.sources[0].train[0]}.bin")
    assert [path for path in [*theirs, empty] if not path.exists()] == []


def test_gc_refuses_a_folder_that_is_no_store(project):
    project.write("tokenizers/mine/tokenizer.json", b"{}")
    done = project.cli("gc", "--store", ".", "--delete")
    assert done.returncode == 2 and "no tokenblend store" in done.stderr
    assert [path.name for path in project.root.iterdir()] == ["tokenizers"]
