"""A prefix's name holds a hash of its tokens, and the names of the first release stay valid."""

import gzip
import json
import os
import re
import shutil
from pathlib import Path

import pytest

from support import ids_of, jsonl, loopback, run_steps, texts
from tokenblend.fs.folder import Folder
from tokenblend.steps import merge
from tokenblend.store.layout import Store
from tokenblend.tools.gc import Policy, collect
from tokenblend.tools.verify import verify

s3, only_loopback = loopback.s3, loopback.only_loopback
RELEASED = Path(__file__).parents[1] / "fixtures/format-1"


def names(result):
    """What Megatron identifies the data by."""
    prefixes = [prefix for source in result.sources for prefix in source.train + source.valid]
    return [os.path.splitext(os.path.basename(prefix))[0] for prefix in prefixes]


@pytest.fixture
def old(tmp_path):
    root = shutil.copytree(RELEASED, tmp_path / "old", symlinks=True)
    for file in [*root.glob("blend/versions/*/manifest.json"), *root.glob("store/published/*")]:
        file.write_text(file.read_text().replace("/tmp/tokenblend-fixture", str(root)))
    # One path for all tests, so that the tokenizer is loaded once.
    (root / "blend.yaml").write_text((root / "blend.yaml").read_text().replace("bytes.json", f"{RELEASED}/bytes.json"))
    return root


def test_the_name_follows_the_tokens_and_nothing_else(project, small_chunks):
    rows = texts(400)
    first = project.run(project.write("a.jsonl", rows))
    other = project.another("other")
    other.write("data/1.jsonl.gz", gzip.compress(jsonl(rows[:77])))
    other.write("data/2.jsonl", rows[77:])
    cut_otherwise = other.run("data", seed=7)
    assert ids_of(cut_otherwise.sources[0]) == ids_of(first.sources[0])
    assert names(cut_otherwise) == names(first) and re.fullmatch("train-[0-9a-f]{16}", names(first)[0])
    variants = [rows[:-1], rows[::-1], [*rows[:-1], rows[-1] + "!"], [rows[0] + rows[1], *rows[2:]]]
    others = [names(project.run(project.write("a.jsonl", one)))[0] for one in variants]
    assert len({*others, *names(first)}) == 5


def test_each_part_is_named_after_its_own_documents(project, small_chunks, monkeypatch):
    monkeypatch.setattr("tokenblend.store.pieces.PART_DOCUMENTS", 150)
    monkeypatch.setattr("tokenblend.selection.origins._BLOCK_CHUNKS", 3)
    rows = texts(400)
    parts = names(project.run(project.write("a.jsonl", rows)))
    assert [name[:11] for name in parts] == ["train-0000-", "train-0001-", "train-0002-"]
    first, second, _ = (part["documents"] for part in project.manifest()["sources"][0]["train"])
    monkeypatch.setattr("tokenblend.store.pieces.PART_DOCUMENTS", 1000)
    assert names(project.run(project.write("b.jsonl", rows[first : first + second]))) == [f"train-{parts[1][11:]}"]


def test_a_released_store_gains_the_names_as_links_and_keeps_its_own(old):
    [released] = old.glob("blend/versions/*")
    result = run_steps(old / "blend.yaml")
    assert [(one.status, one.chunks_tokenized) for one in result.sources] == [("cached", 0)] * 3
    assert names(result) == names(
        run_steps(old / "blend.yaml", store=old / "new-store", output_dir=old / "new", sampling="quick")
    )
    for prefix in result.sources[2].train + result.sources[2].valid:
        assert all(os.path.samefile(prefix + end, prefix[:-17] + end) for end in (".bin", ".idx", ".mask"))
    assert not verify(str(released)).problems and not verify(str(old / "blend")).problems
    assert not run_steps(old / "blend.yaml").changed
    shutil.rmtree(old / "blend")
    collect(Store(Folder(str(old / "store"))), Policy(delete=True, forget=(str(old / "blend"),)))
    assert not list(old.glob("store/merged/*"))


def test_the_names_are_the_same_when_read_from_the_files(old):
    """That is how a released merge whose chunks are gone is named."""
    result = run_steps(old / "blend.yaml")
    manifest = json.loads((old / "blend/manifest.json").read_text())
    for source, record in zip(result.sources, manifest["sources"], strict=True):
        hashes = merge.Prefix(source.train[0]).document_hashes()
        assert merge.part_names("train", [source.documents], hashes) == [record["train"][0]["name"]]


@pytest.mark.parametrize("links_made", [1, 3])
def test_a_run_that_dies_while_renaming_loses_nothing(old, monkeypatch, links_made):
    [released], link, calls = old.glob("blend/versions/*"), Folder.copy_from, []

    def dying(*arguments):
        if len(calls) == links_made:
            raise KeyboardInterrupt
        calls.append(link(*arguments))

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Folder, "copy_from", dying)
        run_steps(old / "blend.yaml")
    assert not verify(str(released)).problems
    assert [one.status for one in run_steps(old / "blend.yaml").sources] == ["cached"] * 3
    assert not verify(str(old / "blend")).problems


@pytest.mark.parametrize("force", [False, True])
def test_a_repair_reaches_the_released_names(old, force):
    [released] = old.glob("blend/versions/*")
    [prefix] = run_steps(old / "blend.yaml").sources[0].train
    Path(f"{prefix}.bin").write_bytes(bytes(os.path.getsize(f"{prefix}.bin")) if force else b"")
    assert verify(str(released)).problems
    run_steps(old / "blend.yaml", force=force)
    assert not verify(str(released)).problems and os.path.samefile(f"{prefix}.bin", f"{prefix[:-17]}.bin")


def test_a_released_twin_is_linked_under_the_new_names(old):
    [entry] = old.glob("store/merged/text/bytes/*")
    entry = entry.rename(entry.with_name(entry.name.replace("tokens400", "tokens500")))
    name = str(entry.relative_to(old / "store"))
    (entry / "manifest.json").write_text(json.dumps(json.loads((entry / "manifest.json").read_text()) | {"name": name}))
    Folder(str(old / "store/memos/merges")).write(name[-32:], json.dumps({"format_version": 1, "name": name}).encode())
    [prefix] = run_steps(old / "blend.yaml").sources[0].train
    assert re.search("/tokens400-.*/train-[0-9a-f]{16}$", prefix) and os.path.samefile(
        f"{prefix}.bin", entry / "train.bin"
    )


@pytest.mark.slow
def test_a_released_store_on_s3_is_copied_within_the_bucket(old, s3):
    for file in filter(Path.is_file, (old / "store").rglob("*")):
        s3.put(f"s3://bucket/store/{file.relative_to(old / 'store')}", file.read_bytes())
    result = run_steps(old / "blend.yaml", store="s3://bucket/store")
    assert [one.status for one in result.sources] == ["cached"] * 3 and not s3.matching(r"GET .*/merged/.*train\.bin")
    [prefix] = result.sources[0].train
    assert s3.get(f"{prefix}.bin") == s3.get(f"{prefix[:-17]}.bin")
    assert names(result) == names(run_steps(old / "blend.yaml"))
