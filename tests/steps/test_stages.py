"""Stages and `after`: what one part of a run has trained on, no later part does."""

import json
import shutil
from collections import Counter
from pathlib import Path

import pytest
import yaml

import tokenblend
from support import SMOL, InThisProcess, digest, ids_of, run_steps, texts, texts_of
from tokenblend import BlendFileError
from tokenblend.errors import DataError
from tokenblend.flows.dag import run_dag
from tokenblend.flows.launch import run_with
from tokenblend.flows.runners import InLine
from tokenblend.run.context import make_context
from tokenblend.spec.loading import load_spec
from tokenblend.store.manifest import open_blend
from tokenblend.tools.copy import copy

MAIN = {"name": "main", "target_tokens": 6000}
ANNEAL = {"name": "anneal", "target_tokens": 3000, "weights": {"web": 1, "math": 2}}
HELD = {"validation": {"documents": 5}}


@pytest.fixture
def sources(project):
    return [
        {"path": project.write("web.jsonl", texts(400, "web"))},
        {"path": project.write("math.jsonl", texts(300, "math")), "weight": 0},
    ]


def by_name(stage):
    return {source.name: source for source in stage.sources}


def trained(stage):
    return [text for source in stage.sources for text in texts_of(source)]


def files_of(folder):
    return {file: (file.read_bytes(), file.stat().st_mtime_ns) for file in folder.rglob("*") if file.is_file()}


def is_up_to_date(blend):
    context = make_context(load_spec(blend), backend=InThisProcess)
    return run_with(context, lambda: run_dag(context, InLine(may_work=False))).status == "complete"


@pytest.mark.parametrize("sampling", ["spread", "quick"])
def test_stages_take_consecutive_ranges_of_the_sample_order(project, sources, small_chunks, sampling):
    result = project.run(*sources, stages=[MAIN, ANNEAL], sampling=sampling, **HELD)
    main, anneal = result.stages
    assert (main.name, anneal.name, result.trainer_arguments) == ("main", "anneal", {})
    assert [(one.weight, one.cap) for one in anneal.sources] == [(1 / 3, 1000), (2 / 3, 2000)]
    assert not set(trained(main)) & set(trained(anneal))
    web = [by_name(stage)["web"] for stage in result.stages]
    budget = sum(one.tokens for one in web)
    at_once = project.source(sources[0], target_tokens=budget, sampling=sampling, output_dir="plain", **HELD)
    assert sorted(texts_of(at_once)) == sorted(texts_of(web[0]) + texts_of(web[1]))
    assert at_once.chunks_tokenized == 0
    for one in [*result.sources, *main.sources, *anneal.sources]:
        assert one.records == one.documents + one.held_out + one.not_sampled and not one.dropped
    assert (result.sources[0].tokens, result.sources[0].documents) == (budget, at_once.documents)


def test_every_stage_has_the_same_validation_with_the_same_weights(project, sources):
    result = project.run(*sources, stages=[MAIN, ANNEAL], outputs=["megatron", "llmc"], **HELD)
    splits = [json.loads((project.out / f"stages/{name}/per_split.json").read_text()) for name in ("main", "anneal")]
    assert [len(one["train"]) for one in splits] == [2, 4]
    valid = [[Path(word).name for word in one["valid"]] for one in splits]
    assert valid[0] == valid[1] and len(valid[0]) == 4
    assert (
        len({(project.out / f"stages/{name}/llmc/blend_val_000000.bin").read_bytes() for name in ("main", "anneal")})
        == 1
    )
    held = [[ids_of(source, "valid") for source in stage.sources] for stage in result.stages]
    assert held[0] == held[1] and [len(one) for one in held[0]] == [5, 5]
    assert not (project.out / "data_blend.txt").exists()  # a trainer would take it for the whole run
    with pytest.raises(DataError, match=r"has stages: main, anneal. Name one"):
        open_blend(str(project.out))


def test_adding_a_stage_leaves_the_earlier_one_as_it_is(project, sources):
    [before] = project.run(*sources, stages=[MAIN], **HELD).stages
    files = files_of(project.out / f"versions/{before.version}")
    result = project.run(*sources, stages=[MAIN, ANNEAL], **HELD)
    assert result.changed and (result.stages[0].version, result.stages[0].trainer_arguments) == (
        before.version,
        before.trainer_arguments,
    )
    assert files_of(project.out / f"versions/{before.version}") == files
    assert [one.status for one in result.stages[0].sources] == ["cached", "cached"]
    assert is_up_to_date(project.root / "blend.yaml") and not run_steps(project.root / "blend.yaml").changed
    assert not is_up_to_date(project.blend(*sources, stages=[MAIN, ANNEAL | {"target_tokens": 3500}], **HELD))
    again = run_steps(project.out / "stages/anneal/config.yaml", output_dir=project.root / "again")
    assert digest(again.stages[1]) == digest(result.stages[1])
    project.run(*sources, stages=[MAIN], **HELD)
    assert [link.name for link in (project.out / "stages").iterdir()] == ["main"]


@pytest.mark.parametrize("dedup", [None, "exact"])
def test_a_source_that_runs_out_starts_again_with_what_was_used_least(project, small_chunks, dedup):
    rows = texts(100)
    size = project.source(path := project.write("a.jsonl", rows), output_dir="whole").tokens
    stages = [{"name": f"s{number}", "target_tokens": size * 6 // 10} for number in range(4)]
    result, seen = project.run(path, stages=stages, dedup=dedup), Counter(dict.fromkeys(rows, 0))
    for stage in result.stages:
        own = trained(stage)
        assert len(set(own)) == len(own) == stage.sources[0].documents
        assert 0 <= stage.tokens - size * 6 // 10 < 150
        seen.update(own)
        assert max(seen.values()) - min(seen.values()) <= 1
    assert [round(stage.sources[0].epochs, 1) for stage in result.stages] == [1.0, 1.2, 1.8, 2.4]
    assert round(result.sources[0].epochs, 1) == 2.4 and result.sources[0].documents == 100
    assert sum("has run out" in warning for warning in result.warnings) == 3
    assert "the stages up to s3 ask for" in project.error(path, stages=stages, max_epochs=2)
    assert "2.4 epochs" in tokenblend.plan(project.root / "blend.yaml").sources[0].error


def test_max_samples_bounds_the_whole_run(project):
    path = project.write("a.jsonl", texts(200))
    stages = [{"name": name, "target_tokens": 1500} for name in "abc"]
    result = project.run({"path": path, "max_samples": 40}, stages=stages)
    assert len({text for stage in result.stages for text in trained(stage)}) == 40


def test_a_text_that_another_source_had_in_an_earlier_stage_is_not_repeated(project):
    rows = texts(200)
    entries = {"path": project.write("all.jsonl", rows)}, {"path": project.write("best.jsonl", rows[::2]), "weight": 0}
    late = {"name": "late", "target_tokens": 1000, "weights": {"all": 0, "best": 1}}
    main, late = project.run(*entries, stages=[MAIN, late]).stages
    assert trained(late) and not set(trained(main)) & set(trained(late))


def test_a_failure_in_a_later_stage_publishes_no_stage(project, sources):
    project.write("math.jsonl", b"oops\n")
    result = project.attempt(*sources, stages=[MAIN, ANNEAL])
    assert result.status == "failed" and result.sources[1].error.startswith("stage anneal: ")
    assert not project.out.exists()
    project.write("math.jsonl", texts(300, "math"))
    assert [one.sources[0].status for one in project.run(*sources, stages=[MAIN, ANNEAL]).stages] == ["cached"] * 2


def test_megatron_is_told_where_the_stages_end(project, sources):
    flags = "--seq-length 50 --global-batch-size 8 --train-samples 176 --phase-transition-iterations 15"
    for trainer in ({"global_batch_size": 8, "world_size": 2}, {"world_size": 4, "batch_size": 2}):
        result = project.run(*sources, stages=[MAIN, ANNEAL], trainer={"seq_length": 50, **trainer})
        assert all(stage.trainer_arguments["megatron"].endswith(flags) for stage in result.stages)
    result = project.run(*sources, stages=[MAIN, ANNEAL], trainer={"seq_length": 50})
    assert "--phase" not in result.stages[0].trainer_arguments["megatron"]


def test_plan_foresees_each_stage(project, sources):
    blend = project.blend(*sources, stages=[MAIN, ANNEAL], **HELD)
    planned, result = tokenblend.plan(blend), run_steps(blend)
    assert [one.cap for one in planned.sources] == [7000, 2000] and planned.store == result.store == str(project.store)
    for foreseen, stage in zip(planned.stages, result.stages, strict=True):
        assert [(one.weight, one.cap) for one in foreseen.sources] == [(one.weight, one.cap) for one in stage.sources]
    assert [[one.cached for one in plan.sources] for plan in (planned, tokenblend.plan(blend))] == [
        [False] * 2,
        [True] * 2,
    ]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"stages": [MAIN], "target_tokens": 5}, "give `stages` or `target_tokens`"),
        ({"stages": [MAIN, MAIN | {"name": "Main"}]}, "two `stages` are named `main`"),
        ({"stages": [MAIN | {"name": "../up"}]}, r"stages\[0\].name"),
        ({"stages": [{"name": "a"}]}, "target_tokens` is missing"),
        ({"stages": [MAIN | {"weights": {"wbe": 1}}]}, r"line \d+, stage main: .*Did you mean `web`"),
        ({"stages": [MAIN | {"weights": {"web": 0}}]}, "stage main: .*every weight is 0"),
        ({"after": "nowhere"}, "`after`: .*nowhere holds no blend"),
        ({"after": "out"}, "this blend's own output folder"),
    ],
)
def test_mistakes_are_named(project, sources, keys, message):
    with pytest.raises(BlendFileError, match=message):
        project.run(*sources, **keys)


@pytest.mark.parametrize(
    "change", [{}, {"seed": 7}, {"tokenizer": SMOL}, {"store": "other-store", "sampling": "quick"}]
)
def test_after_holds_when_the_input_has_grown(project, small_chunks, change):
    rows, name = texts(400), change.get("tokenizer", "openai-community/gpt2")
    main = project.source(path := project.write("a.jsonl", rows[100:]), target_tokens=9000, output_dir="main", **HELD)
    project.write("a.jsonl", rows)
    late = project.source(path, after="main", **HELD, **change)
    used, held = set(texts_of(main)), set(texts_of(main, "valid"))
    assert set(texts_of(late, name=name)) == set(rows) - used - held - set(texts_of(late, "valid", name))
    assert not used & set(texts_of(late, "valid", name))
    assert late.dropped == {"already_used": 400 - late.documents - 5}


def test_after_keeps_the_validation_and_names_the_very_version(project):
    path = project.write("a.jsonl", texts(300))
    main = project.run(path, target_tokens=12_000, output_dir="main", **HELD)
    late = project.run(path, target_tokens=2000, after="main/current", **HELD)
    assert ids_of(late.sources[0], "valid") == ids_of(main.sources[0], "valid") and not late.warnings
    config = yaml.safe_load((project.out / "config.yaml").read_text())
    assert config["after"] == [f"{project.root}/main/versions/{main.version}"]
    reseeded = project.run(path, target_tokens=2000, after="main", seed=1, output_dir="other", **HELD)
    assert any("validation of a is not that of the blend in `after`" in warning for warning in reseeded.warnings)
    project.run(path, output_dir="main")
    assert "already_used). Check `after`" in project.error(path, after="main")


def test_after_follows_stages_and_the_blends_that_came_before(project, sources):
    first = project.run(*sources, stages=[MAIN, ANNEAL], output_dir="first")
    second = project.run(sources[0], target_tokens=2000, after="first", output_dir="second")
    third = project.run(sources[0], target_tokens=2000, after=["second"], output_dir="third")
    everything = [text for part in (*first.stages, second, third) for text in trained(part)]
    assert len(everything) == len(set(everything))
    only_main = project.run(sources[0], target_tokens=1000, after="first/stages/main")
    assert texts_of(only_main.sources[0]) == texts_of(first.stages[1].sources[0])


@pytest.mark.parametrize("first_is", ["a version", "in stages", "a copy", "replaced since", "made again"])
def test_after_stops_when_an_earlier_blend_has_moved_until_that_is_named(project, sources, first_is):
    budget = {"stages": [MAIN, ANNEAL]} if first_is == "in stages" else {"target_tokens": 6000}
    first, place = project.run(*sources, **budget, output_dir="first"), project.root / "first"
    if first_is == "a copy":
        copy(str(place), str(place := project.root / "copy"))
    second = project.run(sources[0], target_tokens=2000, after=str(place), output_dir="second")
    if first_is == "replaced since":
        project.run(sources[0], target_tokens=500, output_dir="first")
    if first_is == "made again":
        shutil.rmtree(place)
        assert project.run(*sources, **budget, output_dir="moved").version != first.version
    else:
        place.rename(project.root / "moved")
    project.run(sources[0], target_tokens=900, output_dir="unrelated")
    for after in ("second", ["second", "unrelated"]):
        with pytest.raises(BlendFileError, match=f"came after {place}.*, which is no longer there"):
            project.run(sources[0], target_tokens=2000, after=after)
    assert not (project.out / "current").exists()
    third = project.run(sources[0], target_tokens=2000, after=["second", "moved"])
    fourth = project.run(sources[0], target_tokens=1000, after="out", output_dir="fourth")
    everything = [text for part in (*(first.stages or [first]), second, third, fourth) for text in trained(part)]
    assert len(everything) == len(set(everything))
