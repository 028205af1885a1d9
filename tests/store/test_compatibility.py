"""What a released version stored must open in every later one. Never regenerate a fixture: add another."""

import shutil
from pathlib import Path

import pytest

from support import digest, run_steps, texts
from tokenblend.fs.folder import Folder
from tokenblend.store.layout import Store
from tokenblend.tools.gc import Policy, collect
from tokenblend.tools.inspect import inspect
from tokenblend.tools.verify import verify

FIXTURES = Path(__file__).parents[1] / "fixtures"
MADE_IN = "/tmp/tokenblend-fixture"


@pytest.fixture(params=sorted(folder.name for folder in FIXTURES.iterdir()))
def old(request, tmp_path):
    root = shutil.copytree(FIXTURES / request.param, tmp_path / "old", symlinks=True)
    for file in [*root.glob("blend/versions/*/manifest.json"), *root.glob("store/published/*")]:
        file.write_text(file.read_text().replace(MADE_IN, str(root)))
    return root


def test_an_old_blend_opens(old):
    verdict = verify(str(old / "blend/current"))
    assert verdict.files > 25 and not verdict.problems
    samples = {one.name: one.samples for one in inspect(str(old / "blend"), 1, None)}
    assert [stretch.trained for stretch in samples["chat (train)"][0].stretches] == [False, True]
    assert not collect(Store(Folder(str(old / "store"))), Policy()).files.total()


def test_an_old_store_is_reused_whole(old):
    entries = sorted(old.glob("store/exports/*"))
    assert [source.status for source in run_steps(old / "blend.yaml").sources] == ["cached"] * 3
    assert sorted(old.glob("store/exports/*")) == entries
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


def test_the_cache_keys_are_pinned(project):
    """If this fails, every user's store has become useless: be sure that is meant."""
    source = project.source(project.write("a.jsonl", texts(16_000, words=400)), target_tokens=5000, sampling="quick")
    chunks = sorted(str(file.relative_to(project.store)) for file in project.store.glob("chunks/*/*/*"))
    assert (len(chunks), chunks[0]) == (16, "chunks/91a427d6938f2052/04/04908876063dd6b15886b762212496d9")
    merged = "merged/a/openai-community--gpt2/tokens5000-38ea3f140ed9d91f8a17a7c70f599016"
    assert source.train == [f"{project.store}/{merged}/train-4986fd0899e51fad"]
