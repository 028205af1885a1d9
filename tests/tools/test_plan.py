"""`plan`, weights by size, and epochs."""

import gzip
import json

import pytest

import tokenblend
from support import SMOL, jsonl, texts

pytestmark = pytest.mark.usefixtures("small_chunks")


@pytest.mark.parametrize("save", [jsonl, lambda rows: gzip.compress(jsonl(rows))])
def test_a_plan_foretells_the_run_and_publishes_nothing(project, save):
    for number in range(6):
        project.write(f"big/{number}.jsonl", save(texts(400 if save is jsonl else 25, f"big{number}")))
    blend = project.blend("big", project.write("small.jsonl", save(texts(40))), target_tokens=10_000)
    big, small = tokenblend.plan(blend).sources
    assert not project.out.exists() and not (project.store / "chunks").exists()
    full = project.run("big", "small.jsonl").sources
    assert (big.cap, big.weight, big.cached, big.files) == (5000, 0.5, False, 6)
    assert big.available_tokens == pytest.approx(full[0].tokens, rel=0.1)
    assert (small.available_tokens, small.epochs) == (full[1].tokens, 5000 / full[1].tokens)
    assert small.bytes_to_read == small.input_bytes and 0 < big.bytes_to_read <= big.input_bytes


def test_a_plan_says_why_a_source_is_not_cached(project):
    def plan(**keys):
        [source] = tokenblend.plan(project.blend("data", **{"target_tokens": 3000, **keys})).sources
        return source.cached, source.bytes_to_read > 0, source.reason

    project.write("data/a.jsonl", texts(3000))
    assert plan() == (False, True, "these files have not been read into this store")
    project.run("data", target_tokens=3000)
    assert plan() == (True, False, None)
    assert plan(target_tokens=1000) == (False, False, "its chunks are cached; selecting and merging are left")
    assert plan(target_tokens=90_000) == (False, True, "the cap or the seed reaches chunks not read before")
    assert plan(tokenizer=SMOL) == (False, True, "the tokenizer changed")
    assert plan(append_eod=False) == (False, True, "an option or the chat template changed")
    project.write("data/a.jsonl", texts(3001))
    assert plan()[2].startswith("1 of 1 files changed")


def test_the_plan_command_reports_a_source_that_cannot_be_read(project):
    done = project.cli("plan", project.blend("missing.jsonl", project.write("a.jsonl", texts(9))), "--json")
    missing, fine = json.loads(done.stdout)["sources"]
    assert done.returncode == 1 and "no data file" in missing["error"] and fine["available_tokens"] > 0
    assert "failed" in project.cli("plan", "blend.yaml").stdout


def test_weights_by_size(project):
    sources = [{"path": project.write(f"{count}.jsonl", texts(count)), "weight": None} for count in (1600, 100)]
    full = project.run(*sources)
    assert [(source.weight, source.epochs) for source in full.sources] == [
        (source.tokens / full.tokens, 1) for source in full.sources
    ]
    caps = [source.cap for source in project.run(*sources, target_tokens=10_000, temperature=2).sources]
    assert caps == pytest.approx([8000, 2000], rel=0.05)
    assert [
        source.cap for source in project.another("fresh").run(*sources, target_tokens=10_000, temperature=2).sources
    ] == caps


def test_a_short_source_keeps_its_weight_up_to_max_epochs(project):
    data = project.write("a.jsonl", texts(100))
    tokens = project.run(data).tokens
    result = project.run(data, target_tokens=3 * tokens, max_epochs=3)
    assert result.sources[0].epochs == 3 and "so it repeats: 3.00 epochs" in result.warnings[0]
    assert "over `max_epochs` of 2.5" in project.error(data, target_tokens=3 * tokens, max_epochs=2.5)
    assert "the run would fail" in tokenblend.plan(project.root / "blend.yaml").warnings[0]
    assert project.manifest()["version"] == result.version


@pytest.mark.parametrize(("rows", "is_read_through"), [(2500, True), (12_000, False)])
def test_a_compressed_file_whose_head_is_unlike_its_rest_is_read_through_or_named(project, rows, is_read_through):
    repetitive = [f"{number} " + "the same old words " * 10 for number in range(rows // 2)]
    data = project.write("a.jsonl.gz", gzip.compress(jsonl(texts(rows // 2) + repetitive)))
    plan = tokenblend.plan(project.blend(data))
    assert any("estimated from the heads" in warning for warning in plan.warnings) != is_read_through
    assert (plan.tokens == pytest.approx(project.run(data).tokens, rel=0.1)) == is_read_through
    assert not tokenblend.plan(project.blend(data)).warnings
