"""What each key holds, and the rules on which stored bytes rest."""

import hashlib
import json
import shutil

import msgspec
import pytest

from support import run_steps, texts
from tokenblend.export.merge import split_into_pieces
from tokenblend.fs.folder import Folder
from tokenblend.store import keys
from tokenblend.store.layout import MANIFEST
from tokenblend.store.records import BadLine, BenchmarkHit, SelectionRow, SourceFinding, Tokenized, read_record
from tokenblend.versions.warnings import Concern


def other(value):
    """Another value of the same kind."""
    if isinstance(value, bool):
        return not value
    if isinstance(value, dict):
        return value | {"other": 1}
    return {int: 1, str: "x"}[type(value)] + value if isinstance(value, int | str) else "other"


def test_every_field_of_a_selections_manifest_moves_its_key(project):
    project.run(project.write("a.jsonl", texts(9)))
    [folder] = project.store.glob("tokenized/*/*/*")
    record = read_record(Folder(str(folder)), MANIFEST, Tokenized)
    replace = msgspec.structs.replace
    changes = {
        name: replace(record, **{name: other(value)})
        for name, value in msgspec.structs.asdict(record).items()
        if name not in ("name", "counts", "bad", "findings", "hits", "hit_counts")
    }
    del changes["distributions"]  # they vary between devices, so `score_filters_key` stands for them
    changes |= {
        f"counts.{name}": replace(record, counts=replace(record.counts, **{name: other(value)}))
        for name, value in msgspec.structs.asdict(record.counts).items()
    }
    changes["bad"] = replace(record, bad=[BadLine("a.jsonl", 1, "why")])
    changes["findings"] = replace(record, findings=[SourceFinding("kind", 1, BadLine("a.jsonl", 1, ""))])
    changes["hits"] = replace(record, hits=[BenchmarkHit("b", "item", "", "a.jsonl", 1, None, "id", True)])
    assert [name for name, one in changes.items() if keys.tokenized_key(one) == keys.tokenized_key(record)] == []


def test_a_piece_ends_with_the_row_that_brings_it_to_8_mi_tokens():
    sizes = [2**23 - 1, 1, 2**23 - 2, 1, 5, 2**24, 7]
    pieces = split_into_pieces([SelectionRow("key", 0, 1, tokens, None) for tokens in sizes])
    assert [[row.tokens for row in piece] for piece in pieces] == [sizes[:2], sizes[2:5], sizes[5:6], sizes[6:]]


def test_the_order_of_an_export_of_several_pieces_is_the_first_releases(project):
    project.run(project.write("a.jsonl", texts(16_000, words=400)), outputs=["llmc"])
    [part] = project.manifest()["sources"][0]["train"]
    exported = (project.out / "current/llmc/blend_train_000001.bin").read_bytes()
    assert (len(part["files"][part["name"] + ".bin"]["pieces"]), hashlib.sha256(exported).hexdigest()[:16]) == (
        2,
        "894893283fbb5276",
    )


def test_rewording_a_warning_publishes_no_new_version(project, monkeypatch):
    monkeypatch.setattr("tokenblend.versions.warnings.loading_problems", lambda *_: [Concern("In these words.")])
    first = project.run(project.write("a.jsonl", texts(9)))
    monkeypatch.setattr("tokenblend.versions.warnings.loading_problems", lambda *_: [Concern("In other words.")])
    again = run_steps(project.root / "blend.yaml")
    assert first.warnings and (again.version, again.changed, again.warnings) == (
        first.version,
        False,
        ["In other words."],
    )
    shutil.rmtree(project.out)
    assert run_steps(project.root / "blend.yaml").version == first.version


@pytest.mark.slow
def test_a_change_to_the_tokenizers_saved_files_publishes_one(project):
    folder = shutil.copytree(project.tokenizers.folder(), project.root / "tokenizer")
    data, config = project.write("a.jsonl", texts(9)), folder / "tokenizer_config.json"
    first = project.run(data, tokenizer=str(folder))
    config.write_text(json.dumps(json.loads(config.read_text()) | {"model_max_length": 2048}))  # of the same length
    second = project.run(data, tokenizer=str(folder))
    assert (second.changed, second.sources[0].train) == (True, first.sources[0].train)
    assert json.loads((project.out / "current/tokenizer/tokenizer_config.json").read_text())["model_max_length"] == 2048
