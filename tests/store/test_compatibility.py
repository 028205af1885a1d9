"""What a released version stored must open in every later one. Never regenerate a fixture: add another."""

import json
import shutil
from pathlib import Path

import pytest

import tokenblend
from support import digest, locked_steps, rewrite_record, run_steps, sweep_steps, texts
from tokenblend.fs.folder import Folder
from tokenblend.store.layout import Store
from tokenblend.store.manifest import open_version
from tokenblend.store.seals import SEAL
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


def large_entries(store):
    """List the merges and exports. Not nanotron's, which holds the tokenizer's path, and so is new after a move."""
    return {entry for entry in [*store.glob("merged/*/*/*"), *store.glob("exports/*")] if "nanotron" not in entry.name}


def test_an_old_blend_opens(old):
    verdict = verify(str(old / "blend/current"))
    assert verdict.files > 25 and not verdict.problems
    samples = {one.name: one.samples for one in inspect(str(old / "blend"), 1, None)}
    assert [stretch.trained for stretch in samples["chat (train)"][0].stretches] == [False, True]
    assert not collect(Store(Folder(str(old / "store"))), Policy()).files.total()


def test_an_old_store_is_reused_whole(old):
    entries = large_entries(old / "store")
    assert [source.status for source in run_steps(old / "blend.yaml").sources] == ["cached"] * 3
    assert large_entries(old / "store") == entries
    assert [source.chunks_tokenized for source in run_steps(old / "blend.yaml", target_tokens=900).sources] == [0] * 3


def test_old_chunks_serve_the_new_order_and_masks_untokenized(old):
    result = run_steps(old / "blend.yaml", sampling="spread", dedup="exact")
    assert result.status == "complete" and [source.chunks_tokenized for source in result.sources] == [0] * 3
    assert not verify(str(old / "blend")).problems


def test_the_same_blend_still_gives_the_same_bytes(old):
    before = digest(run_steps(old / "blend.yaml"))
    exported = {file.name: file.read_bytes() for file in old.glob("blend/current/llm*/*")}
    assert digest(run_steps(old / "blend.yaml", store=old / "new-store")) == before
    assert {file.name: file.read_bytes() for file in old.glob("blend/current/llm*/*")} == exported


@pytest.mark.parametrize("folder", ["blend", "staged/stages/anneal", "later", "proxy/sweep/run-001", "copy"])
def test_every_kind_of_version_opens_loads_and_traces(experiment, folder):
    assert not verify(str(experiment / folder)).problems
    assert len(tokenblend.load(experiment / folder, seq_length=16)[0]["input_ids"]) == 16
    [traced] = trace_document(Version.open(str(experiment / folder)), "text", "train", 0).samples[0].documents
    assert traced.text.startswith(f"Note {traced.row - 1}:")


@pytest.mark.slow
@pytest.mark.parametrize("store", ["store", "new-store"])
def test_an_old_experiment_comes_out_the_same_and_finds_its_store_warm(experiment, store):
    def content_ids():
        folders = ["blend", "staged/stages/main", "staged/stages/anneal", "later", "proxy/sweep/run-001"]
        return [open_version(str(experiment / folder))[1].content_id for folder in folders]

    before, store = content_ids(), experiment / store
    is_warm, entries = store.exists(), large_entries(store)
    results = [run_steps(experiment / f"{name}.yaml", store=store) for name in ("blend", "staged", "later")]
    results.append(sweep_steps(experiment / "proxy.yaml", variants=2, store=store))
    assert [result.status for result in results] == ["complete"] * 4 and content_ids() == before
    assert any(source.chunks_tokenized for result in results for source in result.sources) != is_warm
    assert not is_warm or large_entries(store) == entries


@pytest.mark.slow
def test_an_old_copy_is_made_again_from_its_recorded_inputs(experiment):
    places = {"output_dir": experiment / "again", "store": experiment / "new-store"}
    again = locked_steps(experiment / "copy", experiment / "blend.yaml", **places)
    assert again.content_id == open_version(str(experiment / "copy"))[1].content_id


def test_the_cache_keys_are_pinned(project):
    """If this fails, every user's store has become useless: be sure that is meant."""
    source = project.source(project.write("a.jsonl", texts(16_000, words=400)), target_tokens=5000, sampling="quick")
    chunks = sorted(str(file.relative_to(project.store)) for file in project.store.glob("chunks/*/*/*"))
    assert (len(chunks), chunks[0]) == (16, "chunks/91a427d6938f2052/04/04908876063dd6b15886b762212496d9")
    merged = "merged/a/openai-community--gpt2/tokens5000-38ea3f140ed9d91f8a17a7c70f599016"
    assert source.train == [f"{project.store}/{merged}/train-4986fd0899e51fad"]
