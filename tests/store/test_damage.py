"""A flipped bit in any file of a store or a version is found, and never reaches what is made of it."""

import json
import os
import re
import shutil
import time
from pathlib import Path

import pytest

import tokenblend
from support import ROOT, Project, jsonl, loopback, run_steps, texts
from tokenblend import TokenblendError
from tokenblend.fs.folder import Folder
from tokenblend.store import records as seals
from tokenblend.store.layout import MANIFEST, Store
from tokenblend.store.manifest import open_version
from tokenblend.store.records import EntryLink, read_record, write_record
from tokenblend.tools.args import arguments_for
from tokenblend.tools.concatenate import join_prefixes
from tokenblend.tools.copy import copy
from tokenblend.tools.gc import Policy, collect
from tokenblend.tools.verify import verify

s3, only_loopback = loopback.s3, loopback.only_loopback
RELEASED = ROOT / "tests/fixtures/format-1"
BYTES = {"tokenizer": str(RELEASED / "bytes.json"), "eod_token": "<e>"}
PAIRS = [{"q": text, "a": f"Reply {n}"} for n, text in enumerate(texts(20, "ask", 9))]
WEB = [{"text": text, "score": n % 5} for n, text in enumerate(texts(120, "web", 24))]
NEEDED = r"out/|origins/|tokenizers/|tokenized/.*json|merged/.*(bin|idx|mask)$"
"""The files that `verify` must name."""


def flip(path, at=None):
    """Flip a bit in place, and keep the file's date. A digit stays a digit, so the file still parses."""
    data, status = bytearray(path.read_bytes()), path.stat()
    digits = [found.end() - 1 for found in re.finditer(rb"[0-9]", data)] if data[:1] in (b"{", b"0") else []
    data[at if at is not None else digits[len(digits) * 2 // 3] if digits else len(data) // 2] ^= 1
    path.write_bytes(data)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def given_to_trainers(output):
    """Everything that a trainer gets of a version, as it lies on the disk."""
    version = output / "current"
    files = [file for file in version.rglob("*") if file.is_file()]
    splits = json.loads((version / "per_split.json").read_text())
    prefixes = [Path(prefix) for words in splits.values() if words for prefix in words[1::2]]
    files += [file for prefix in prefixes for file in prefix.parent.glob(f"{prefix.name}.*")]
    files += [output / name for name in ("data_blend.txt", "per_split.json", "config.yaml", MANIFEST)]
    return {file: file.read_bytes() for file in files}


class Damageable:
    """A blend with many features, the runs that may follow it, and the means to undo them."""

    def __init__(self, project):
        self.project, self.kept = project, project.root / "kept"
        web = {"path": project.write("web.jsonl", jsonl(WEB) + b"{\n"), "where": "score > 0", "max_bad_fraction": 0.1}
        pairs = {"path": project.write("pairs.jsonl", PAIRS), "prompt_field": "q", "response_field": "a"}
        echo = project.write("echo.jsonl", [*WEB[:60], *texts(20, "echo", 9)])
        keys = {
            **BYTES,
            "target_tokens": 9000,
            "validation": {"documents": 2},
            "dedup": "exact",
            "decontaminate": [{"path": project.write("test.jsonl", WEB[1:40:5])}],
            "outputs": ["megatron", "llmq"],
        }
        sources, more = (web, pairs, echo), project.write("more.jsonl", texts(30, "more", 9))
        changes = {
            "same": (sources, {}),
            "cap": ((web | {"weight": 2}, pairs, echo), {"target_tokens": 14_000}),
            "export": (sources, {"outputs": ["megatron", "llmq", "llmc"]}),
            "input": ((*sources, more), {"target_tokens": 12_000}),
            "after": ((web,), {"after": "out", "output_dir": "next", "target_tokens": 2000}),
        }
        self.blends = {
            name: project.blend(*own, file=f"{name}.yaml", **keys | changed) for name, (own, changed) in changes.items()
        }
        for store in project.store.glob("*"):  # the other tests' tokenizers, which are links
            shutil.rmtree(store)
        assert run_steps(self.blends["same"]).status == "complete"
        for folder in (project.out, project.store):
            shutil.copytree(folder, self.kept / folder.name, symlinks=True)
        self.clean = {}
        for name in self.blends:
            self.restore()
            assert run_steps(self.blends[name]).status == "complete"
            self.clean[name] = self.given(name)
        self.restore()

    def given(self, name):
        return given_to_trainers(self.project.root / ("next" if name == "after" else "out"))

    def restore(self):
        shutil.rmtree(self.project.root / "next", ignore_errors=True)
        for folder in (self.project.out, self.project.store):
            shutil.rmtree(folder)
            shutil.copytree(self.kept / folder.name, folder, symlinks=True)

    def one_file_of_each_kind(self):
        manifest = self.project.manifest()
        used = {source[key] for source in manifest["sources"] for key in ("tokenized", "merged", "origins")}
        files = sorted(file for folder in (self.project.out, self.project.store) for file in folder.rglob("*"))
        kinds = {}
        for file in (file for file in files if file.is_file() and "locks" not in file.parts):
            name = str(file.relative_to(self.project.root)).removeprefix(f"{self.project.store.name}/")
            if not name.startswith(("tokenized", "merged", "origins")) or name.rpartition("/")[0] in used:
                kind = re.sub(r"(web|echo|pairs)\b|(?<=/)\w\w(?=/)|[0-9a-f-]{16,}|\d+", "", name)
                kinds[kind] = kinds[kind] if "/pairs/" in kinds.get(kind, ("",))[0] else (name, file)
        return list(kinds.values())


@pytest.fixture(scope="module")
def _damageable(tmp_path_factory, tokenizers):
    return Damageable(Project(tmp_path_factory.mktemp("damage"), tokenizers))


@pytest.fixture
def blend(_damageable):
    _damageable.restore()
    return _damageable


def test_verify_names_every_file_that_a_version_needs(blend):
    files = [file for name, file in blend.one_file_of_each_kind() if re.match(NEEDED, name)]
    assert len(files) > 30 and not verify(str(blend.project.out)).problems
    for file in (file for file in files if file != blend.project.out / "config.yaml"):  # that may be the user's own
        original = file.read_bytes()
        flip(file)
        problems = verify(str(blend.project.out)).problems
        file.write_bytes(original)
        assert any(str(file) in problem for problem in problems), (file, problems)


@pytest.mark.slow
def test_deleting_what_verify_names_and_running_again_repairs_it_without_tokenizing(blend):
    for name, file in blend.one_file_of_each_kind():
        if re.match(NEEDED, name):
            file.unlink()
            assert not any(source.chunks_tokenized for source in run_steps(blend.blends["same"]).sources), name
            assert file.exists() and blend.given("same") == blend.clean["same"], name
    assert not verify(str(blend.project.out)).problems


@pytest.mark.slow
@pytest.mark.parametrize("change", ["same", "cap", "export", "input", "after"])
def test_a_later_run_gives_the_clean_bytes_or_names_the_file(blend, change, caplog):
    kinds = blend.one_file_of_each_kind()
    assert {name.split("/")[1] for name, _ in kinds if name.startswith("memos/")} >= {
        "benchmarks",
        "filters",
        "selects",
    }
    for name, file in kinds:
        is_tokens = re.match(r"merged/.*(bin|idx|mask)$|out/.*llmq/", name)
        if (change == "same" and is_tokens) or (change in ("cap", "export", "input") and name.startswith("out/")):
            continue  # a run with nothing to do reads no tokens, and a new version reads nothing of the last one
        if change == "after" and not re.match(r"origins/|out/.*/manifest", name):
            continue
        blend.restore()
        original = file.read_bytes()
        flip(file)
        caplog.clear()
        seals._log_once.cache_clear()
        try:
            result = run_steps(blend.blends[change])
            errors = [result.error, *(source.error for source in result.sources)]
        except TokenblendError as error:
            errors = [str(error)]
        if said := " ".join(filter(None, errors)):
            assert str(file.parent) in said and re.search("run .*again|run --locked", said), (name, said)
            continue
        assert blend.given(change) == blend.clean[change], name
        if file.exists() and file.read_bytes() == original and not name.startswith("memos/"):
            assert str(file.parent) in caplog.text, f"{name} was repaired in silence"


def test_every_flipped_bit_of_a_record_is_noticed(tmp_path):
    write_record(folder := Folder(str(tmp_path)), "record", link := EntryLink("merged/a-12", "origins/34"))
    original = folder.read("record")
    assert read_record(folder, "record", EntryLink) == link
    for bit in range(8 * len(original)):
        (tmp_path / "record").write_bytes((int.from_bytes(original) ^ 1 << bit).to_bytes(len(original)))
        try:
            assert read_record(folder, "record", EntryLink) is None
        except TokenblendError as error:
            assert "format version" in str(error) and "damaged" in str(error)


def test_a_damaged_twin_is_not_linked_and_is_repaired_when_it_is_next_used(project, caplog):
    data = project.write("a.jsonl", texts(20))
    file = Path(project.source(data, **BYTES, target_tokens=9000).train[0] + ".bin")
    original = file.read_bytes()
    flip(file)
    assert Path(project.source(data, **BYTES, target_tokens=9500).train[0] + ".bin").read_bytes() == original
    assert f"{file} fails its checksum" in caplog.text
    project.run(data, **BYTES, target_tokens=9000)
    assert file.read_bytes() == original


def test_tokens_are_hashed_only_for_a_new_version(project, monkeypatch):
    data, read, hashed = project.write("a.jsonl", texts(20)), Folder.read, []

    def reading(folder, name, start=0, end=None):
        hashed.extend([name] if name.endswith(".bin") and end == folder.size_bytes(name) and not start else [])
        return read(folder, name, start, end)

    def hashes(**keys):
        hashed.clear()
        project.run(data, **BYTES, **keys)
        return len(hashed)

    monkeypatch.setattr(Folder, "read", reading)
    assert [hashes(), hashes(), hashes(trainer={"seq_length": 8}), hashes(trainer={"seq_length": 8})] == [0, 0, 1, 0]


def test_a_later_stage_checks_the_earlier_ones(project, caplog):
    data, main = project.write("a.jsonl", texts(60)), {"name": "main", "target_tokens": 2000}
    project.run(data, stages=[main, {"name": "cool", "target_tokens": 500}], **BYTES)
    [file] = project.store.glob("merged/a/*/tokens2000-*/train-*.bin")
    original = file.read_bytes()
    flip(file)
    flip(manifest := (project.out / "stages/cool" / MANIFEST).resolve())
    assert f"{manifest} is damaged" in verify(str(project.out)).problems[0]
    project.run(data, stages=[main, {"name": "cool", "target_tokens": 900}], **BYTES)
    assert caplog.text.count(f"{file} fails its checksum") == 1 and file.read_bytes() == original
    assert not verify(str(project.out)).problems


def test_going_back_to_an_earlier_version_checks_it(blend, caplog):
    [shard] = blend.project.out.glob("versions/*/llmq/train-000.bin")
    [merged] = blend.project.store.glob("merged/web/*/tokens3000-*/train-*.bin")
    for file in (shard, merged):
        run_steps(blend.blends["cap"])
        flip(file)
        run_steps(blend.blends["same"])
        assert f"{file} fails its checksum" in caplog.text and blend.given("same") == blend.clean["same"]


def test_an_extra_shard_is_named_and_set_aside(blend, caplog):
    out = blend.project.out
    shards = (out / "current/llmq").resolve()
    stray = Path(shutil.copy(shards / "train-000.bin", shards / "train-001.bin"))
    (shards / "notes.txt").write_text("mine")
    [problem] = verify(str(out)).problems
    assert problem.startswith(f"{stray} is no part of this version")
    with pytest.raises(TokenblendError, match=r"train-001\.bin is no part"):
        arguments_for(str(out))
    run_steps(blend.blends["same"])
    [moved] = out.glob(".set-aside/*/llmq/train-001.bin")
    assert str(moved) in caplog.text and not stray.exists() and (shards / "notes.txt").exists()
    assert not verify(str(out)).problems


@pytest.mark.parametrize(
    ("pattern", "commands"),
    [
        ("out/versions/*/manifest.json", "load args copy"),
        ("out/versions/*/config.yaml", "args copy"),
        ("out/versions/*/per_split.json", "args"),
        ("*/merged/pairs/*/*/train-*.bin", "load copy merge"),
        ("*/merged/pairs/*/*/train-*.mask", "load copy"),
        ("*/origins/*/train-00000", "copy"),
    ],
)
def test_the_other_commands_refuse_what_is_damaged(blend, tmp_path, pattern, commands):
    out, [prefix] = str(blend.project.out), blend.project.store.glob("merged/pairs/*/*/train-*.bin")
    calls = {
        "load": lambda: tokenblend.load(out, seq_length=8),
        "args": lambda: arguments_for(out),
        "copy": lambda: copy(out, str(tmp_path / "copy")),
        "merge": lambda: join_prefixes([str(prefix.with_suffix(""))], str(tmp_path / "joined")),
    }
    for file in (files := list(blend.project.root.glob(pattern))):
        flip(file)
    for command in commands.split():
        with pytest.raises(
            TokenblendError, match=f"({'|'.join(re.escape(str(one)) for one in files)}).* run the blend"
        ):
            calls[command]()


def test_a_copy_is_checked_as_its_original_is(blend, tmp_path):
    copy(str(blend.project.out), dest := str(tmp_path / "copy"))
    [file] = Path(dest).glob("data/merged/pairs/*/*/train-*.bin")
    flip(file)
    with pytest.raises(TokenblendError, match=r"fails its checksum.*tokenblend copy"):
        join_prefixes([str(file.with_suffix(""))], str(tmp_path / "joined"))
    flip(Path(dest) / MANIFEST)
    assert re.search(r"copy/manifest\.json is damaged.*tokenblend copy", verify(dest).problems[0])


def test_a_released_manifest_is_checked_by_its_versions_name(tmp_path):
    [version] = shutil.copytree(RELEASED / "blend/versions", tmp_path / "versions").iterdir()
    original = (version / MANIFEST).read_text()
    assert open_version(str(version))[1].version == version.name
    for field in ("weight", "drawn_tokens", "seed", "trainable_tokens", "vocabulary_size"):
        (version / MANIFEST).write_text(original)
        flip(version / MANIFEST, re.search(rf'"{field}": [\d.]+', original).end() - 1)
        assert "manifest.json is damaged" in verify(str(version)).problems[0], field
    moved = original.replace("/tmp/tokenblend-fixture", str(tmp_path))
    (version / MANIFEST).write_text(moved)
    assert open_version(str(version))[1].store == f"{tmp_path}/store"
    flip(version / MANIFEST, re.search(r'"weight": [\d.]+', moved).end() - 1)
    with pytest.raises(TokenblendError, match=r"manifest\.json is damaged"):
        open_version(str(version))


@pytest.fixture
def old(tmp_path):
    root = shutil.copytree(RELEASED, tmp_path / "old", symlinks=True)
    for file in root.glob("blend/versions/*/manifest.json"):
        file.write_text(file.read_text().replace("/tmp/tokenblend-fixture", str(root)))
    return root


def test_gc_keeps_the_tokens_that_a_damaged_released_registration_misnames(old):
    [file] = old.glob("store/published/*")
    file.write_text(text := file.read_text().replace("/tmp/tokenblend-fixture", str(old)))
    flip(file, text.index("merged/text") + len("merged/"))
    collect(Store(Folder(str(old / "store"))), Policy(delete=True))
    assert not verify(str(old / "blend/current")).problems


@pytest.mark.slow
def test_an_object_that_was_written_over_is_merged_again(project, s3):
    data, keys = project.write("a.jsonl", texts(20)), {**BYTES, "store": "s3://bucket/store"}
    url = project.source(data, **keys).train[0] + ".bin"
    original = s3.get(url)
    time.sleep(1.1)  # S3 dates its objects to the second
    s3.put(url, bytes(len(original)))
    project.run(data, trainer={"seq_length": 8}, **keys)
    assert s3.get(url) == original
