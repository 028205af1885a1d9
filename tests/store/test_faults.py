"""Crash-safe: whatever goes wrong, there is a clear message or a repair, and nothing wrong is published."""

import errno
import itertools
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from support import digest, expected_ids, ids_of, read_prefix, run_steps, texts
from support.scenes import SCENES
from tokenblend.limits import LIMITS
from tokenblend.selection import chunk_maker as jobs
from tokenblend.tools.verify import verify


@pytest.mark.slow
@pytest.mark.parametrize("name", SCENES)
def test_crash_safe_when_any_one_write_fails(project, monkeypatch, name):
    """`make faults` tries every write. Here, the scenes but the first try every ninth."""
    scene, replace, seen = SCENES[name](project, 40), os.replace, []
    step = 1 if name == "plain" or os.environ.get("EVERY_WRITE") else 9
    for failing in itertools.count(0, step):
        scene.reset()
        writes = itertools.count()

        def replace_or_fail(source, target, failing=failing, writes=writes):
            if next(writes) >= failing:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            replace(source, target)

        with monkeypatch.context() as patch:
            patch.setattr(os, "replace", replace_or_fail)
            message = scene.run()
        if message is None:
            break
        assert str(project.root) in message and "No space left on device. Free some space" in message
        assert name == "copy" or not list(project.root.rglob("*.tmp"))  # a copy goes on from its partial files
        seen.append(scene.check_what_a_reader_sees())
        scene.check_a_rerun()
    assert scene.check_what_a_reader_sees() == "new"
    assert seen == sorted(seen, reverse=True) and seen.count("old") * step > 25


@pytest.fixture
def small_disk(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=12m", "tmpfs", disk], capture_output=True).returncode:
        pytest.skip("mounting a tmpfs needs root")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_disk_that_fills_up_or_is_read_only(project, small_disk):
    data = project.write("a.jsonl", texts(8000, words=300))
    assert "No space left on device. Free some space" in project.error(data, store=str(small_disk))
    assert not project.out.exists()
    subprocess.run(["mount", "-o", "remount,ro", small_disk], check=True)
    assert "Read-only file system. Choose a writable place" in project.error(data, store=str(small_disk))
    subprocess.run(["mount", "-o", "remount,rw,size=64m", small_disk], check=True)
    assert digest(project.run(data, store=str(small_disk))) == digest(project.run(data))


DAMAGE = {
    "deleted": Path.unlink,
    "emptied": lambda file: file.write_bytes(b""),
    "cut": lambda file: file.write_bytes(file.read_bytes()[:-2]),
    "flipped early": lambda file: file.write_bytes(
        (data := file.read_bytes())[:40] + bytes([data[40] ^ 1]) + data[41:]
    ),
    "flipped late": lambda file: file.write_bytes((data := file.read_bytes())[:-1] + bytes([data[-1] ^ 1])),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_chunk_is_made_again(project, small_chunks, caplog, damage):
    data = project.write("a.jsonl", texts(300))
    project.run(data)
    shutil.rmtree(project.store / "merged")  # or it would be linked, and no chunk read
    DAMAGE[damage](sorted(project.store.glob("chunks/*/*/*"))[3])
    source = project.source(data, target_tokens="100k")
    assert (source.chunks_tokenized, ids_of(source)) == (1, expected_ids(texts(300)))
    assert ("Making it again" in caplog.text) == (damage != "deleted")  # `gc` deletes chunks on purpose


@pytest.mark.parametrize("damage", ["deleted", "emptied", "cut"])
def test_any_other_file_of_the_store_may_be_lost(project, damage):
    data, keys = project.write("a.jsonl", texts(100)), {"outputs": ["llmq"], "validation": {"documents": 2}}
    clean = project.run(data, **keys)
    files = [file for file in project.store.rglob("*") if file.is_file() and "tokenizers" not in file.parts]
    assert len(files) > 12
    for file in files:
        DAMAGE[damage](file)
        assert run_steps(project.root / "blend.yaml").version == clean.version, file
        assert not verify(str(project.out)).problems, file


def test_an_input_that_changes_while_it_is_read_publishes_nothing(project, small_chunks, monkeypatch):
    data, write_chunk = project.write("a.jsonl", texts(300)), jobs.write_chunk

    def rewrite_the_input(*arguments):
        project.write("a.jsonl", texts(290, "new"))
        write_chunk(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(jobs, "write_chunk", rewrite_the_input)
        assert "a.jsonl changed while it was being read" in project.error(data)
    assert ids_of(project.source(data)) == expected_ids(texts(290, "new"))


@pytest.mark.parametrize(("limit", "value"), [("part_bytes", 20_000), ("part_documents", 250)])
def test_a_large_source_is_merged_into_even_parts(project, small_chunks, monkeypatch, limit, value):
    monkeypatch.setattr(LIMITS, limit, value)
    source = project.source(project.write("a.jsonl", texts(1030)), outputs=["megatron", "llmq"])
    tokens = [sum(map(len, read_prefix(prefix))) for prefix in source.train]
    assert len(tokens) >= 4 and min(tokens) > 0.8 * max(tokens) and ids_of(source) == expected_ids(texts(1030))
    weights = [float(word) for word in (project.out / "data_blend.txt").read_text().split()[::2]]
    assert weights == pytest.approx([count / source.tokens for count in tokens])
    assert project.manifest()["exports"]["llmq"]["shards"][0]["tokens"] == source.tokens
