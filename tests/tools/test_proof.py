"""`verify`, `inspect` and report.html."""

import json
import os
from html.parser import HTMLParser
from pathlib import Path

import pytest

from support import GPT2, Project, rewrite_record, texts
from tokenblend.cli import examine
from tokenblend.cli.arguments import build_parser
from tokenblend.tools.verify import verify

HOSTILE = '</pre><script>alert(1)</script><img src="http://x/">\x1b[2J'
PAIRS = [{"q": f"Ask {n} {HOSTILE}", "a": f"Reply {n}"} for n in range(80)]


@pytest.fixture(scope="module")
def blend(tmp_path_factory, tokenizers):
    project = Project(tmp_path_factory.mktemp("proof"), tokenizers)
    pairs = {
        "name": "<b>pairs</b>",
        "path": project.write("p.jsonl", PAIRS),
        "prompt_field": "q",
        "response_field": "a",
    }
    outputs = [
        "megatron",
        "llmc",
        "llmq",
        {"hf": {"pack": True, "seq_length": 256}},
        {"packed_parquet": {"seq_length": 256}},
    ]
    project.result = project.run(
        project.write("a.jsonl", [*texts(100), ""]), pairs, outputs=outputs, validation={"documents": 5}
    )
    return project


@pytest.mark.slow
def test_an_intact_blend_verifies(blend):
    for folder in ("out", "out/current", f"out/versions/{blend.result.version}"):
        done = blend.cli("verify", folder)
        assert (done.returncode, "is intact" in done.stdout) == (0, True)
    assert blend.cli("verify", ".").returncode == 1


@pytest.mark.parametrize("damage", ["flip", "cut", "remove"])
def test_verify_catches_damage_to_any_file(blend, damage):
    merged = [file for file in blend.store.glob("merged/*/*/*/*") if file.suffix != ".json"]
    published = [file for file in (blend.out / f"versions/{blend.result.version}").rglob("*") if file.is_file()]
    assert len(merged) == 10 and len(published) > 12
    for file in [*merged, *(file for file in published if file.name != "manifest.json"), blend.out / "data_blend.txt"]:
        data = file.read_bytes()
        middle = len(data) // 2
        file.rename(kept := blend.root / "kept")
        if damage != "remove":
            file.write_bytes(
                data[:middle] + (bytes([data[middle] ^ 1]) + data[middle + 1 :] if damage == "flip" else b"")
            )
        problems = verify(str(blend.out)).problems
        os.replace(kept, file)
        assert any(str(file) in problem for problem in problems), file


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda manifest: manifest["tokenizer"].update(vocabulary_size=100), "ids outside the vocabulary"),
        (lambda manifest: manifest["sources"][0].update(weight=0.4), "does not have the share"),
        (lambda manifest: manifest["sources"][0]["train"][0].update(documents=1), "the manifest says otherwise"),
    ],
)
def test_verify_checks_ids_shares_and_counts(blend, change, message):
    path = blend.out / "current/manifest.json"
    original = path.read_text()
    change(manifest := json.loads(original))
    rewrite_record(path, manifest)
    problems = verify(str(blend.out)).problems
    path.write_text(original)
    assert message in "\n".join(problems)


def test_verify_finds_validation_text_in_another_source(project, monkeypatch):
    # As in a blend whose run compared no sources.
    monkeypatch.setattr("tokenblend.steps.select._holds_any", lambda *_: False)
    a, b = project.write("a.jsonl", texts(100)), project.write("b.jsonl", texts(100))
    project.run(a, {"path": b, "validation": None}, validation={"documents": 7})
    verdict = verify(str(project.out))
    assert not verdict.problems and "b trains on 7 documents of the validation set of a." in verdict.warnings[0]


@pytest.mark.slow
def test_force_repairs_what_verify_found(project):
    data = project.write("a.jsonl", texts(100))
    prefix = project.source(data, outputs=["llmq"]).train[0]
    for path in (Path(f"{prefix}.bin"), project.out / "current/llmq/train-000.bin"):
        path.write_bytes(path.read_bytes()[:-2] + b"\1\0")
    verdict = verify(str(project.out))
    assert len(verdict.problems) == 2 and "--force" in verdict.fix
    assert project.source(data, outputs=["llmq"], force=True).train == [prefix]
    assert not verify(str(project.out)).problems


@pytest.mark.parametrize(
    "target", ["out", "out/current/llmq", "out/current/hf", "out/current/packed_parquet/train-000.idx.parquet"]
)
def test_inspect_marks_the_masked_spans(blend, capsys, target):
    examine.inspect(build_parser().parse_args(["inspect", str(blend.root / target), "--samples", "60"]))
    shown = capsys.readouterr().out
    assert "\\x1b[2J\n  \u27e7Reply" in shown and "\x1b" not in shown


@pytest.mark.slow
def test_inspect_reads_anyones_prefix(blend):
    source = blend.result.sources[0]
    for suffix in (".bin", ".idx"):
        blend.write(f"theirs/data{suffix}", Path(source.train[0] + suffix).read_bytes())
    [found] = json.loads(
        blend.cli("inspect", "theirs/data", "--json", "--tokenizer", blend.tokenizers.folder(GPT2)).stdout
    )["datasets"]
    assert (found["tokens"], found["documents"]) == (source.tokens, source.documents)
    assert found["samples"][0]["stretches"][0]["text"].removesuffix("<|endoftext|>") in texts(100)
    assert " 50256 " in blend.cli("inspect", "theirs/data.bin").stdout
    assert "<|endoftext|>doc " in blend.cli("inspect", "out/current/llmc/blend_train_000001.bin").stdout


def test_the_report_is_offline_and_shows_users_text_as_text(blend):
    tags, words = [], []
    parser = HTMLParser()
    parser.handle_starttag, parser.handle_data = (
        lambda tag, attributes: tags.append((tag, dict(attributes))),
        words.append,
    )
    parser.feed((blend.out / "report.html").read_text())
    assert not [tag for tag, attributes in tags if tag in ("script", "img", "b", "link") or "src" in attributes]
    assert all((blend.out / attributes["href"]).is_file() for _, attributes in tags if "href" in attributes)
    assert all(
        text in "".join(words)
        for text in (HOSTILE, "<b>pairs</b>", "50.00%", "1 empty", "Packing efficiency", "a.jsonl")
    )
