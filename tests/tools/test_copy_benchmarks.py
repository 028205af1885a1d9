"""A copy of a decontaminated blend spreads no benchmark item."""

import gzip
import json
import shutil

import pytest

from support import ROOT, rewrite_record, texts
from tokenblend.errors import DataError
from tokenblend.store.records import SEAL
from tokenblend.tools.copy import copy
from tokenblend.tools.verify import verify

ITEM = 'How many <b>"candles"</b> fit on a shelf\nthat is nine hands wide?'


def files_with_the_item(folder):
    def text(file):
        return gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes()

    return {file.name for file in folder.rglob("*") if file.is_file() and b"nine hands wide" in text(file)}


def assert_is_clean_and_whole(folder):
    assert not files_with_the_item(folder) and not verify(str(folder)).problems
    lists = list(folder.rglob("contamination.jsonl"))
    assert lists
    for file in lists:
        hit = json.loads(file.read_text().splitlines()[0])
        assert hit["item"] == "benchmark.jsonl, row 1" and hit["item"] in file.with_name("report.html").read_text()


@pytest.mark.parametrize(
    "keys", [{}, {"stages": [{"name": name, "target_tokens": 900} for name in "ab"]}], ids=["plain", "stages"]
)
def test_a_copy_names_the_items_and_holds_none_of_their_text(project, keys):
    data = project.write("web.jsonl", [*texts(60), f"Quiz: {ITEM}"])
    benchmarks = [{"path": project.write("benchmark.jsonl", [ITEM])}]
    project.run(data, decontaminate=benchmarks, outputs=["megatron", "hf"], **keys)
    assert files_with_the_item(project.out) == {"contamination.jsonl", "report.html"}
    for _ in range(2):
        copy(str(project.out), str(project.root / "copy"))
        assert_is_clean_and_whole(project.root / "copy")


def test_a_damaged_list_of_hits_is_not_passed_on(project):
    data = project.write("web.jsonl", [*texts(9), ITEM])
    project.run(data, decontaminate=[{"path": project.write("benchmark.jsonl", [ITEM])}])
    file = project.out / "current/contamination.jsonl"
    file.write_text(file.read_text().replace("row 1", "row 2"))
    with pytest.raises(DataError, match=r"contamination\.jsonl is missing or damaged"):
        copy(str(project.out), str(project.root / "copy"))


@pytest.mark.parametrize(("version", "dest"), [("blend", "new"), ("staged", "new"), ("copy", "new"), ("blend", "copy")])
def test_so_for_what_an_earlier_release_published_or_copied(tmp_path, version, dest):
    root = shutil.copytree(ROOT / "tests/fixtures/format-1-experiment", tmp_path / "old", symlinks=True)
    for file in [*root.glob("blend/**/manifest.json"), *root.glob("staged/**/manifest.json")]:
        manifest = json.loads(file.read_text())
        assert SEAL in manifest
        rewrite_record(file, manifest | {"store": str(root / "store")})
    assert "contamination.jsonl" in files_with_the_item(root / version)
    copy(str(root / version), str(root / dest))
    assert_is_clean_and_whole(root / dest)
