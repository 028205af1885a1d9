"""Free disk. The disk's answer is made up, so that no test fills one."""

import shutil
from types import SimpleNamespace

import pytest

from support import sweep_steps, texts
from tokenblend.errors import DataError
from tokenblend.fs.folder import Folder
from tokenblend.fs.space import free_bytes
from tokenblend.tools.concatenate import join_prefixes
from tokenblend.tools.copy import copy


@pytest.fixture
def set_free(monkeypatch):
    def set_free(free, total=10**15):
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=total, used=total - free, free=free))

    return set_free


def size_of(folder, pattern="*"):
    return sum(file.stat().st_size for file in folder.rglob(pattern) if file.is_file())


@pytest.fixture
def no_export(monkeypatch):
    """Keep a broken check from writing terabytes."""
    monkeypatch.setattr("tokenblend.steps.export.Export.make", lambda *_: pytest.fail("the export started"))


def test_a_budget_whose_export_cannot_fit_is_refused(project, set_free, no_export):
    set_free(50 * 10**9)
    error = project.error(project.write("a.jsonl", texts(50)), target_tokens="1T", max_epochs=1e9, outputs=["llmc"])
    assert f"The exports (llmc) would take about 2.0 TB, and the disk of {project.store} has 50.0 GB free" in error
    assert project.run(project.root / "a.jsonl", target_tokens="1T", max_epochs=1e9)  # Megatron repeats without a copy


@pytest.mark.parametrize(
    "keys",
    [
        {"target_tokens": "1T", "outputs": ["hf"]},
        {"target_tokens": "1M", "outputs": {"llmq": {"pad_to": 2**24}}},
        {"stages": [{"name": f"s{n}", "target_tokens": f"{n}00M"} for n in (2, 3, 4)], "outputs": ["nanotron"]},
    ],
)
def test_what_only_the_documents_tell_is_refused_before_the_export(project, set_free, no_export, keys):
    set_free(10**9)
    data = project.write("a.jsonl", texts(300))
    assert "The exports" in project.error(data, max_epochs=1e9, **keys)


def test_records_that_cannot_fit_are_not_gathered(project, set_free):
    data = project.write("a.jsonl", texts(300))
    project.run(data)
    set_free(5000)
    assert "The records would take about" in project.error(data, outputs="records")
    assert not list(project.store.glob("gathered/*/*"))
    set_free(10**9)
    project.run(data, outputs="records")
    set_free(5000)
    assert project.source(data, outputs="records").status == "cached"


def test_a_sweep_counts_each_variant(project, set_free, no_export):
    set_free(500_000)
    sources = [project.write(f"{name}.jsonl", texts(50, name)) for name in "ab"]
    result = sweep_steps(project.blend(*sources, target_tokens="100k", outputs=["olmo_core"]), variants=3)
    assert "The variants' exports (olmo_core) would take about 600.0 kB" in result.error


@pytest.mark.parametrize("format", ["llmc", "llmq", "nanotron", "olmo_core", "hf", "packed_parquet"])
def test_an_export_that_just_fits_is_made_and_a_stored_one_needs_no_room(project, set_free, format):
    keys = {"target_tokens": "30k", "outputs": [format], "trainer": {"seq_length": 64}, "validation": {"documents": 9}}
    data = project.write("a.jsonl", texts(60))
    project.run(data, **keys)
    set_free(size_of(project.store / "exports"))
    shutil.rmtree(project.store / "exports")
    project.run(data, **keys)
    set_free(0)
    assert not project.run(data, **keys).changed


def test_a_merge_that_cannot_fit_is_refused_and_counts_what_is_stored(project, set_free, caplog):
    data = project.write("a.jsonl", texts(200))
    set_free(1000)
    assert "The merged files would take about" in project.error(data)
    assert size_of(project.store / "chunks") and not size_of(project.store / "merged")
    set_free(10**6)
    project.run(data)
    caplog.clear()
    set_free(0)
    project.run(data, target_tokens="100k")  # the same tokens, under another name
    assert not caplog.text


def test_an_output_on_another_disk_needs_its_own_room(project, monkeypatch, no_export):
    monkeypatch.setattr("tokenblend.export.room.on_one_disk", lambda *_: False)
    monkeypatch.setattr("tokenblend.export.room.free_bytes", lambda at: 1000 if at.url == str(project.out) else None)
    error = project.error(project.write("a.jsonl", texts(50)), target_tokens="1M", max_epochs=1e9, outputs=["llmq"])
    assert f"4.0 MB, and the disk of {project.out} has 1.0 kB free" in error


def test_copy_and_concatenate_write_nothing_that_cannot_fit(project, set_free):
    source, target = project.source(project.write("a.jsonl", texts(200))), project.root / "copy"
    set_free(1000)
    with pytest.raises(DataError, match=r"The copy would take about .* has 1\.0 kB free"):
        copy(str(project.out), str(target))
    with pytest.raises(DataError, match="The joined files would take"):
        join_prefixes(source.train * 2, f"{target}/joined")
    assert not target.exists()
    set_free(10**9)
    copy(str(project.out), str(target))
    set_free(0)
    assert copy(str(project.out), str(target)).sent_bytes == 0


def test_storage_that_cannot_say_has_no_limit(tmp_path, set_free, monkeypatch):
    folder = Folder(str(tmp_path / "not/there"))
    assert 0 < free_bytes(folder) <= shutil.disk_usage(tmp_path).total
    set_free(0, total=0)
    assert free_bytes(folder) is None
    set_free(5)
    assert (free_bytes(folder), free_bytes(Folder("s3://bucket/store"))) == (5, None)
    monkeypatch.setenv("TOKENBLEND_IGNORE_FREE_SPACE", "1")
    assert free_bytes(folder) is None
