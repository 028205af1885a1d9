"""verify, inspect, trace and gc on the exports whose files have no header, and have other files beside them."""

import json

import numpy as np
import pytest

from support import ids_of, reference, texts
from tokenblend.cli.main import main
from tokenblend.formats.interleave import SourceTokens, interleave

OUTPUTS = {"nanotron": {"shard_tokens": 3000}, "olmo_core": {"shard_tokens": 3000}}
PAIRS = [{"q": f"Question {n}?", "a": text.strip()} for n, text in enumerate(texts(100, "answer"))]


@pytest.fixture
def run(project):
    pairs = {"path": project.write("pairs.jsonl", PAIRS), "prompt_field": "q", "response_field": "a"}
    text = project.write("a.jsonl", texts(100))
    return lambda **keys: project.run(pairs, text, outputs=OUTPUTS, validation={"documents": 5}, **keys)


@pytest.fixture
def command(capsys):
    def call(*words, status=0):
        assert main([*map(str, words)]) == status
        return "".join(capsys.readouterr())

    return call


def test_verify_checks_every_file_and_a_run_restores_them(project, run, command):
    run()
    command("verify", project.out)
    files = [path for format in OUTPUTS for path in (project.out / "current" / format).rglob("*") if path.is_file()]
    by_suffix = {path.suffix: path for path in files}
    assert set(by_suffix) == {".ds", ".index", ".metadata", ".npy", ".mask", ".gz"}
    originals = {path: path.read_bytes() for path in by_suffix.values()}
    for path, content in originals.items():
        path.write_bytes(content[:-1])  # the store's file too, since the two are one on this disk
    problems = command("verify", project.out, status=1)
    assert all(path.name in problems for path in originals)
    run()
    assert {path: path.read_bytes() for path in originals} == originals


def test_inspect_decodes_them_with_their_masks(project, run, command):
    result, version = run(), project.out / "current"
    assert "olmo_core/valid-pairs-00000.uint16.npy" in command("inspect", project.out)
    for target in ("nanotron", "nanotron/train", "nanotron/train/00000.uint16.ds", "olmo_core"):
        found = json.loads(command("inspect", version / target, "--json"))["datasets"]
        assert "Question" in json.dumps(found[0]["samples"]) and found[0]["format"] == target.partition("/")[0]
    assert sum(one["tokens"] for one in found if "train" in one["name"]) == result.exports["olmo_core"].tokens
    pieces = [(one["text"], one["trained"]) for sample in found[0]["samples"] for one in sample["stretches"]]
    assert {trained for text, trained in pieces if "Question" in text} == {False}
    assert {trained for text, trained in pieces if "answer" in text} == {True}


@pytest.mark.parametrize(
    "name",
    [
        "nanotron/train/00001.uint16.ds",
        "nanotron/valid/00000.uint16.ds",
        "olmo_core/train-00002.uint16.npy",
        "olmo_core/valid-a-00000.uint16.npy",
        "olmo_core/valid-pairs-00000.uint16.npy",
    ],
)
def test_trace_leads_from_each_document_of_a_file_to_its_row(project, run, command, name):
    path = project.out / "versions" / run().version / name
    ids = np.fromfile(path, "<u2")
    traced = json.loads(command("trace", project.out, "--export", path, "--offset", 0, "--length", len(ids), "--json"))
    rows = {"a.jsonl": texts(100), "pairs.jsonl": [f"{pair['q']}\n{pair['a']}" for pair in PAIRS]}
    found = [rows[one["file"].rpartition("/")[2]][one["row"] - 1] for one in traced["samples"][0]["documents"]]
    assert "".join(f"{text}<|endoftext|>" for text in found) == reference().decode(ids)


def test_gc_frees_a_forgotten_version_whole_and_keeps_the_current_one(project, run, command):
    run()
    current = run(seed=1).version
    command("gc", "--store", project.store, "--keep-versions", 1, "--delete")
    assert [path.name for path in (project.out / "versions").iterdir()] == [current]
    kept = {export["entry"] for export in project.manifest()["exports"].values()}
    assert {f"exports/{path.name}" for path in (project.store / "exports").iterdir()} == kept
    command("verify", project.out)


def test_a_source_with_more_tokens_than_are_drawn_gives_a_spread_sample(project):
    source = project.source(project.write("a.jsonl", texts(2000)))
    supply = SourceTokens(source.train, source.tokens, 10_000, None, "identity", "a")
    documents, stored = list(interleave([supply], seed=0)), ids_of(source)
    lengths, numbers = [len(one.ids) for one in documents], [one.number for one in documents]
    assert sum(lengths[:-1]) < 10_000 <= sum(lengths) and len(set(numbers)) == len(numbers)
    assert all(one.ids.tolist() == stored[one.number] for one in documents)
    assert set(np.histogram(numbers, 4, (0, 2000))[0] > len(numbers) / 8) == {True}
