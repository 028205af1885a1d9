"""gc deletes nothing on the word of a listing or a record that it could not read."""

import functools
import json
import os
import shutil

import msgspec
import pytest

from support import loopback, run_steps, sweep_steps, texts
from support.disk_faults import LISTING, READING, STATUS, fail_disk
from support.loopback import ALWAYS
from tokenblend.cli.main import main
from tokenblend.errors import BlendFileError, DataError, TokenblendError
from tokenblend.fs.folder import Folder
from tokenblend.fs.leases import reserve
from tokenblend.store.layout import Store, registration_name
from tokenblend.store.records import Registration, read_record, write_record
from tokenblend.tools.gc import Policy, collect
from tokenblend.tools.verify import verify

s3, only_loopback = loopback.s3, loopback.only_loopback


def gc(store, **policy):
    return collect(Store(Folder(str(store))), Policy(delete=True, **policy))


def publish(project, tag, **keys):
    return project.run(project.write("a.jsonl", texts(20, tag)), **keys)


def files(project):
    return {path for path in project.root.rglob("*") if path.is_file() and path.parent.name != "leases"}


@pytest.mark.parametrize(
    ("calls", "place"),
    [
        (LISTING, "/published$"),
        (LISTING, "/leases$"),
        (LISTING, "/versions/"),
        (LISTING, "/chunks/"),
        (STATUS, "/published/"),
        (STATUS, "/current$"),
        (LISTING, "/memos/uses$"),
        (READING, "/memos/uses/"),
        (READING, "/published/"),
        (READING, "/tokenized/.*manifest"),
        (READING, "/selection"),
    ],
)
def test_a_disk_fault_stops_it_before_anything_is_deleted(project, monkeypatch, calls, place):
    for tag in ("old", "new"):
        publish(project, tag)
    before = files(project)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="Input/output"):
        fail_disk(patch, calls, place)
        gc(project.store, keep_versions=1)
    assert files(project) == before
    assert len(gc(project.store, keep_versions=1).forgotten) == 1 and files(project) < before


def test_registrations_on_a_disk_that_is_not_mounted(project):
    publish(project, "only")
    shutil.rmtree(project.store / "published")
    (project.store / "published").symlink_to("unmounted")
    before = files(project)
    with pytest.raises(DataError, match="published is a broken link"):
        gc(project.store)
    assert files(project) == before


@pytest.mark.parametrize("name", ["manifest.json", "selection.msgpack"])
@pytest.mark.parametrize("harm", [os.unlink, lambda path: path.write_bytes(b"{")], ids=["missing", "damaged"])
def test_a_kept_version_with_a_bad_record_keeps_its_chunks(project, name, harm):
    publish(project, "only")
    [chunk], [record] = project.store.glob("chunks/*/*/*"), project.store.glob(f"tokenized/*/*/*/{name}")
    harm(record)
    [warning] = gc(project.store).warnings
    assert chunk.exists() and record.parent.name in warning
    assert not gc(project.store, drop_chunks=True).warnings and not chunk.exists()


@pytest.mark.parametrize("copied", [False, True])
def test_no_version_is_forgotten_while_the_current_one_is_unknown(project, copied):
    for tag in ("old", "new"):
        publish(project, tag)
    (project.out / "current").unlink()
    project.write("out/current/manifest.json" if copied else "out/current", b"")
    before = files(project)
    with pytest.raises(DataError, match="current is damaged"):
        gc(project.store, keep_versions=1)
    assert files(project) == before


def test_a_damaged_lease_of_a_run_elsewhere_blocks_it(project):
    publish(project, "only")
    project.write(project.store / "leases/run-0badc0de-1-0123456789ab", b"")
    found = gc(project.store)
    assert (found.deleted, found.blocked_by_runs) == (False, 1)


def test_a_missing_version_is_listed_and_named_once(project, monkeypatch):
    old = publish(project, "old").version
    publish(project, "new")
    shutil.rmtree(project.out / "versions" / old)
    listed, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: (listed.append(str(path)), scandir(path))[1])
    [warning] = gc(project.store, keep_versions=1).warnings
    assert warning.count(old) == listed.count(str(project.out / "versions" / old)) == 1


@pytest.mark.slow
def test_a_fault_of_s3_stops_it_before_anything_is_deleted(project, s3):
    project.blend("a.jsonl")
    store = loopback.seeded(project, "s3://bucket/store")
    for tag in ("old", "new"):
        publish(project, tag, store=store, output_dir="s3://bucket/out")
    gc(store)  # the tokenizers that these versions do not use
    reserve(Folder(f"{store}/leases"), "reserved-a-b", 600)
    before = s3.urls("s3://bucket")
    listings = [f"prefix={name}" for name in ("store.*published", "store.*leases", "out.*versions")]
    faults = [(place, status) for place in listings for status in (403, 404, 500)]
    faults += [(f"GET /bucket/.*{name}", 403) for name in ("published/", "leases/", "selection", "current")]
    for place, status in faults:
        fault = s3.fail(place, status, ALWAYS)
        if (place, status) == (listings[2], 404):  # the output's bucket is gone
            assert not gc(store, keep_versions=1).forgotten
        else:
            with pytest.raises(TokenblendError):
                gc(store, keep_versions=1)
        fault.times = 0
        assert s3.urls("s3://bucket") == before, (place, status)
    assert len(gc(store, keep_versions=1).forgotten) == 1


def test_a_version_whose_bucket_is_gone_is_kept_until_it_is_forgotten(project, s3):
    s3.client.create_bucket(Bucket="other")
    result = publish(project, "only", store=str(project.store), output_dir="s3://other/out")
    for url in s3.urls("s3://other"):
        s3.client.delete_object(Bucket="other", Key=url.removeprefix("s3://other/"))
    s3.client.delete_bucket(Bucket="other")
    tokens = f"{result.sources[0].train[0]}.bin"
    assert result.version in gc(project.store).warnings[0] and os.path.exists(tokens)
    assert gc(project.store, forget=(result.version,)).forgotten and not os.path.exists(tokens)


def test_a_blend_file_or_an_output_folder_names_the_store_and_sizes_are_by_blend_and_source(project, capsys):
    def size(*patterns):
        return sum(
            path.stat().st_size for pattern in patterns for path in project.store.glob(pattern) if path.is_file()
        )

    web = {"name": "web", "path": project.write("a.jsonl", texts(50))}
    project.run(web)
    web_bytes = size("chunks/**/*", "tokenized/**/*", "merged/**/*", "origins/**/*")
    project.run(web, {"name": "code", "path": project.write("b.jsonl", texts(9, "b"))}, output_dir="other")
    project.run(project.write("c.jsonl", texts(9, "c")), project.write("d.jsonl", []), only=["c"], output_dir="third")
    printed = []
    for target in (project.root / "blend.yaml", project.out, project.out / "current"):
        assert main(["gc", str(target), "--json"]) == 0
        printed.append(json.loads(capsys.readouterr().out))
    assert printed[0] == printed[1] == printed[2] and printed[0]["store"] == str(project.store)
    rows = {(row.pop("blend"), row.pop("source")): tuple(row.values()) for row in printed[0]["usage"]}
    other = str(project.root / "other")
    assert rows[str(project.out), "web"] == rows[other, "web"] == (web_bytes, web_bytes, 0)
    assert rows[other, "code"][0] > 0 == rows[other, "code"][1]
    assert list(printed[0]["usage"][0]) == ["kept_bytes", "shared_bytes", "unused_bytes"]
    assert rows[None, "c"] == (0, 0, size("tokenized/c/**/*", "merged/c/**/*"))
    assert main(["gc", str(project.out)]) == 0 and "of that shared" in capsys.readouterr().out
    assert main(["gc"]) == 2 and main(["gc", str(project.root / "missing.yaml")]) == 2


def test_a_stage_is_kept_exactly_as_long_as_a_kept_version_has_it(project):
    def change(version, **fields):
        folder, name = Folder(str(project.store / "published")), registration_name(str(project.out), version)
        before = os.stat(folder.path(name))
        write_record(folder, name, msgspec.structs.replace(read_record(folder, name, Registration), **fields))
        os.utime(folder.path(name), ns=(before.st_atime_ns, before.st_mtime_ns))

    def kept(**policy):
        return {url.rpartition("/")[2] for url in gc(project.store, **policy).kept_versions}

    orphan, own, old, shared, new = (publish(project, tag).version for tag in "abcde")
    for stage in (orphan, own, shared):
        change(stage, is_stage=True)
    change(old, stages=[shared, own])
    change(new, stages=[shared])
    assert kept() == kept(keep_versions=2) == {own, old, shared, new}
    with pytest.raises(BlendFileError, match=f"is a stage of version {old}"):
        kept(forget=(own,))
    assert kept(keep_versions=1) == {shared, new} == set(os.listdir(project.out / "versions"))


def test_the_stages_of_a_run_outlive_its_earlier_version(project, capsys):
    data, first = project.write("a.jsonl", texts(100)), {"name": "main", "target_tokens": 900}
    for tokens in (300, 400):
        project.run(data, stages=[first, {"name": "anneal", "target_tokens": tokens}])
    assert main(["gc", str(project.out), "--keep-versions", "1", "--delete", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (len(found["kept_versions"]), len(found["forgotten"])) == (3, 2)
    assert main(["verify", str(project.out)]) == 0


def test_a_version_that_has_lost_its_record_is_not_collected_unawares(project, capsys):
    version = publish(project, "a").version
    [record] = (project.store / "published").iterdir()
    record.write_text("x")
    with pytest.raises(DataError, match=f"keeps the tokens of version {version}"):
        gc(project.store)
    record.unlink()
    before = files(project)
    for target in (project.out, project.root / "blend.yaml"):
        assert main(["gc", str(target), "--delete"]) == 1 and "has no intact record" in capsys.readouterr().err
    assert files(project) == before and "has no intact record" in "".join(verify(str(project.out)).warnings)
    publish(project, "a")
    assert main(["gc", str(project.out), "--delete"]) == 0 and not verify(str(project.out)).warnings


def versions_in(folder):
    return {path.name for path in folder.glob("versions/*")}


@pytest.mark.parametrize("target", ["blend.yaml", "out", "out/current", "link"])
def test_keep_versions_forgets_only_those_of_the_blend_that_is_named(project, target):
    others = {publish(project, tag, output_dir="out-other", file="other.yaml").version for tag in "ab"}
    sources = [project.write(f"{name}.jsonl", texts(60, name)) for name in "xy"]
    for tokens in (1000, 2000):
        sweep_steps(project.blend(*sources, target_tokens=tokens), variants=2)
    *_, current = (publish(project, tag).version for tag in "cd")
    (project.root / "link").symlink_to("out")
    assert main(["gc", str(project.root / target), "--keep-versions", "1", "--delete"]) == 0
    assert (versions_in(project.out), versions_in(project.root / "out-other")) == ({current}, others)
    assert len(versions_in(project.out / "sweep/run-001")) == 1
    assert not any(verify(f"{project.root}/out-other/versions/{version}").problems for version in others)
    assert main(["gc", "--store", str(project.store), "--keep-versions", "1", "--delete"]) == 0
    assert len(versions_in(project.root / "out-other")) == 1


def test_keep_versions_spares_what_a_kept_version_came_after(project):
    data = project.write("a.jsonl", texts(300))
    project.run(data, stages=[{"name": "main", "target_tokens": 2000}], output_dir="first")
    needed = versions_in(project.root / "first")
    project.run(data, target_tokens=2000, after="first", output_dir="second")
    *_, current = (project.run(data, target_tokens=tokens, output_dir="first").version for tokens in (500, 900))
    gc(project.store, keep_versions=1)
    assert versions_in(project.root / "first") == needed | {current}
    assert project.source(data, target_tokens=2000, after="second").documents


def decontaminated(project, tag):
    """Give the keys of a blend whose benchmark is unlike any other tag's."""
    benchmark = project.write(f"{tag}.jsonl", texts(3, tag, words=60))
    return {"decontaminate": [{"path": benchmark}], "target_tokens": 1000}


def indexes(project):
    return set(project.store.glob("memos/benchmarks/index-*"))


def stamps(project):
    return {path: path.stat().st_mtime_ns for path in files(project)}


def test_the_memos_of_a_version_go_with_it(project):
    data = project.write("a.jsonl", texts(60))
    project.run(data, **decontaminated(project, "old"))
    old = indexes(project)
    project.run(data, **decontaminated(project, "new"))
    both = indexes(project)
    assert not gc(project.store).files["memos"] and len(both) == 2
    gc(project.store, keep_versions=1)
    assert indexes(project) == both - old
    for kind, count in {"benchmarks": 3, "selections": 1, "selects": 1, "uses": 1}.items():
        assert len(list(project.store.glob(f"memos/{kind}/*"))) == count, kind


@pytest.mark.parametrize("kind", ["plain", "stages", "sweep"])
def test_a_rerun_after_it_writes_nothing(project, kind):
    sources = [{"path": project.write(f"{name}.jsonl", texts(60, name)), "max_epochs": 0.9} for name in "ab"]
    keys = decontaminated(project, "items")
    if kind == "stages":
        del keys["target_tokens"]
        keys["stages"] = [{"name": name, "target_tokens": 500} for name in ("main", "anneal")]
    blend = project.blend(*sources, **keys)
    run = functools.partial(sweep_steps, blend, 2) if kind == "sweep" else functools.partial(run_steps, blend)
    assert run().changed
    gc(project.store, keep_versions=1, drop_chunks=True)
    before = stamps(project)
    again = run()
    assert (again.status, again.changed) == ("complete", False) and stamps(project) == before


def test_a_new_budget_after_it_opens_no_input(project, monkeypatch):
    sources = [project.write(f"{name}.jsonl", texts(60, name)) for name in "ab"]
    project.run(*sources, target_tokens=1000)
    project.run(*sources, target_tokens=1000, outputs=["megatron", "llmc"])  # it finds the sources finished
    gc(project.store, keep_versions=1)
    fail_disk(monkeypatch, READING, r"/[ab]\.jsonl$")
    assert project.run(*sources, target_tokens=1500).changed


def test_memos_stay_while_a_blend_has_not_said_which_it_uses(project):
    data = project.write("a.jsonl", texts(60))
    for tag in ("old", "new"):
        project.run(data, **decontaminated(project, tag))
    shutil.rmtree(project.store / "memos/uses")  # as earlier releases leave a store
    gc(project.store, keep_versions=1)
    assert len(indexes(project)) == 2
    assert not run_steps(str(project.root / "blend.yaml")).changed
    gc(project.store)
    assert len(indexes(project)) == 1
