"""What a released version stored must open in every later one. Never regenerate a fixture: add another."""

import json
import shutil
from pathlib import Path

import pytest

import tokenblend
from support import digest, rewrite_record, run_steps, sweep_steps, texts
from tokenblend.cli.main import main
from tokenblend.fs.folder import Folder
from tokenblend.store.layout import Store
from tokenblend.store.manifest import open_version
from tokenblend.store.records import SEAL
from tokenblend.tools.gc import Policy, collect
from tokenblend.tools.inspect import inspect
from tokenblend.tools.trace import Version, trace_document
from tokenblend.tools.verify import verify

FIXTURES = Path(__file__).parents[1] / "fixtures"
MADE_IN = "/tmp/tokenblend-fixture"


def unpack(fixture, tmp_path):
    """Copy a fixture, and make it look as if it had been made in its new place."""
    root = shutil.copytree(FIXTURES / fixture, tmp_path / "old", symlinks=True)
    for file in [*root.glob("**/manifest.json"), *root.glob("store/published/*")]:
        if file.is_relative_to(root / "copy") or MADE_IN not in file.read_text():
            continue
        file.write_text(text := file.read_text().replace(MADE_IN, str(root)))
        if SEAL in text:
            rewrite_record(file, json.loads(text))
    return root


@pytest.fixture(params=["format-1", pytest.param("format-1-experiment", marks=pytest.mark.slow)])
def old(request, tmp_path):
    return unpack(request.param, tmp_path)


@pytest.fixture
def experiment(tmp_path):
    """Beside its blend, it has stages, a blend made `after` it, a sweep and a copy."""
    return unpack("format-1-experiment", tmp_path)


@pytest.fixture
def first(tmp_path):
    return unpack("format-1", tmp_path)


def assert_opens_whole(version, scratch):
    verdict = verify(str(version))
    assert verdict.files > 25 and not verdict.problems
    samples = {one.name: one.samples for one in inspect(str(version), 1, None)}
    assert [stretch.trained for stretch in samples["chat (train)"][0].stretches] == [False, True]
    assert len(tokenblend.load(version, seq_length=64)[0]["input_ids"]) == 64
    assert main(["args", str(version)]) == 0
    assert main(["copy", str(version), str(scratch)]) == 0 and not verify(str(scratch)).problems


def test_an_old_version_opens_whole_also_after_a_run_and_gc_on_its_store(old, tmp_path):
    [version], store = old.glob("blend/versions/*"), Store(Folder(str(old / "store")))
    assert_opens_whole(version, tmp_path / "before")
    assert not collect(store, Policy()).files.keys() & {"merged", "exports", "origins", "tokenizers"}
    assert run_steps(old / "blend.yaml", outputs=["megatron", "llmc"]).status == "complete"
    collect(store, Policy(delete=True))
    assert_opens_whole(version, tmp_path / "after")
    assert not verify(str(old / "blend")).problems


def test_an_old_store_gives_what_an_empty_one_gives(old):
    results = [
        run_steps(old / "blend.yaml", outputs=["megatron"], store=old / store) for store in ("store", "new-store")
    ]
    assert results[0].content_id == results[1].content_id and digest(results[0]) == digest(results[1])


def test_plain_text_is_neither_tokenized_again_nor_sampled_otherwise(experiment):
    [before] = [one for one in open_version(str(experiment / "blend"))[1].sources if one.name == "text"]
    now = run_steps(experiment / "blend.yaml", outputs=["megatron"]).sources[0]
    assert now.chunks_tokenized == 0
    assert [Path(prefix).name for prefix in now.train + now.valid] == [
        part.name for part in before.train + before.valid
    ]


def test_what_the_first_release_never_recorded_is_refused_in_one_line(first, capsys):
    version = str(first / "blend")
    later = first / "later.yaml"
    later.write_text((first / "blend.yaml").read_text().replace("output_dir: blend", "output_dir: next\nafter: blend"))
    for command in (["diff", version, version], ["run", "--locked", version], ["plan", str(later)]):
        assert main(command) in (1, 2)
        [line] = capsys.readouterr().err.splitlines()
        assert "records no" in line


def test_shards_that_were_never_measured_are_not_given_to_modded_nanogpt(first, capsys):
    assert main(["args", str(first / "blend"), "--json"]) == 0
    assert "Give `llmc` another `name`" in json.loads(capsys.readouterr().out)["trainer_arguments"]["modded_nanogpt"]
    renamed = run_steps(first / "blend.yaml", outputs=[{"llmc": {"name": "new"}}])
    assert "two or more training shards" in renamed.trainer_arguments["modded_nanogpt"]


@pytest.mark.parametrize("folder", ["blend", "staged/stages/anneal", "later", "proxy/sweep/run-001", "copy"])
def test_every_kind_of_version_opens_loads_and_traces(experiment, folder):
    assert not verify(str(experiment / folder)).problems
    assert len(tokenblend.load(experiment / folder, seq_length=16)[0]["input_ids"]) == 16
    [traced] = trace_document(Version.open(str(experiment / folder)), "text", "train", 0).samples[0].documents
    assert traced.text.startswith(f"Note {traced.row - 1}:")


def test_an_old_sweep_keeps_its_weights_and_gains_the_baseline(experiment):
    table = experiment / "proxy/sweep/weights.csv"
    before, result = table.read_text(), sweep_steps(experiment / "proxy.yaml", 4)
    assert [variant.is_baseline for variant in result.variants] == [False, False, True, False]
    assert table.read_text().startswith(before) and len(table.read_text().splitlines()) == 5
    assert result.variants[1].weights["text"] == pytest.approx(float(before.splitlines()[2].split(",")[1]))
    assert not verify(result.variants[1].output_dir).problems
    assert not verify(str(experiment / "proxy/sweep/run-001/versions/f16f442cf74ebec3a9ed")).problems


def test_the_cache_keys_are_pinned(project):
    """If this fails, every user's store has become useless: be sure that is meant."""
    source = project.source(project.write("a.jsonl", texts(2000, words=400)), target_tokens=5000)
    chunks = sorted(str(file.relative_to(project.store)) for file in project.store.glob("chunks/*/*/*"))
    assert (len(chunks), chunks[0]) == (3, "chunks/91a427d6938f2052/44/442bfdb0d7aa12dbb73388595dbba917")
    merged = "merged/a/openai-community--gpt2/tokens5000-a8ad76332db97a0128ba0f97b43dba78"
    assert source.train == [f"{project.store}/{merged}/train-93dd5c66924b0080"]
