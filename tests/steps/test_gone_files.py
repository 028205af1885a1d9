"""Files that are gone since the current version stop a run, unless the source has `incomplete: allow`."""

import os

import pytest

from support import jsonl, locked_steps, loopback, loopback_hub, sweep_steps, texts
from tokenblend.tools.plan import plan

s3, hub, only_loopback = loopback.s3, loopback_hub.hub, loopback.only_loopback
LINE = "\n  incomplete: allow"


@pytest.fixture
def days(project):
    return [project.write(f"news/{day}.jsonl", texts(20, day)) for day in ("mon", "tue", "wed")]


@pytest.mark.parametrize(
    "changed", [{"path": "news"}, {"path": "news", "name": "renamed"}, {"path": ["news", "more.jsonl"]}]
)
def test_files_that_are_gone_keep_the_current_version(project, days, changed):
    first = project.run("news")
    os.unlink(days[1])
    for name in ("news/thu.jsonl", "more.jsonl"):
        project.write(name, texts(60, name))
    error = project.error(changed)
    assert f"1 file has gone since version {first.version}: tue.jsonl." in error and error.endswith(LINE)
    assert plan(project.root / "blend.yaml").sources[0].error == error
    assert project.manifest()["version"] == first.version
    assert any("tue.jsonl" in warning for warning in project.run(changed, incomplete="allow").warnings)
    assert project.run(changed).warnings == []


def test_files_that_are_renamed_or_left_out_on_purpose_are_not_gone(project, days):
    project.write("news/test.jsonl", texts(5, "test"))
    assert project.source("news", compat="modelopt").documents == 65
    os.rename(days[0], project.root / "news/monday.jsonl")
    assert project.source("news").documents == 60
    os.unlink(days[1])
    assert project.source({"path": "news/*.jsonl", "name": "news"}).documents == 40


def test_a_file_that_is_emptied_stops_the_run_and_one_that_is_edited_does_not(project, days):
    project.run("news")
    project.write("news/mon.jsonl", texts(15, "mon"))
    assert "mon.jsonl. Check that nothing was cut off" in project.run("news").warnings[0]
    project.write("news/mon.jsonl", b"")
    assert "1 file has become empty" in project.error("news")


def test_validation_and_benchmark_files_that_are_gone(project, days):
    data = project.write("a.jsonl", texts(20))
    for number, keys in enumerate([{"validation": {"path": "news"}}, {"decontaminate": [{"path": "news"}]}]):
        project.run(data, **keys)
        os.unlink(days[number])
        assert "1 file has gone" in project.error(data, **keys)


def test_files_that_are_gone_from_any_stage_or_from_a_sweep(project, days):
    sources = {"path": "news"}, {"path": project.write("a.jsonl", texts(60))}
    stages = [{"name": "main", "target_tokens": 500}, {"name": "end", "target_tokens": 300, "weights": {"news": 0}}]
    project.run(*sources, stages=stages)
    sweep = project.blend(*sources, file="sweep.yaml", output_dir="swept", target_tokens=500)
    assert sweep_steps(sweep, 2).status == "complete"
    os.unlink(days[0])
    assert "1 file has gone" in project.error(*sources, stages=stages)
    assert "1 file has gone" in sweep_steps(sweep, 2).sources[0].error


def test_a_locked_run_goes_back_to_a_version_with_fewer_files(project, days):
    first = project.run("news")
    added = project.write("news/thu.jsonl", texts(20, "thu"))
    project.run("news")
    os.unlink(added)
    assert locked_steps(project.out / "versions" / first.version).version == first.version


def test_an_object_that_is_gone(project, s3):
    for day in ("mon", "tue"):
        s3.put(f"s3://bucket/news/{day}.jsonl", jsonl(texts(5, day)))
    project.run("s3://bucket/news/*.jsonl")
    s3.client.delete_object(Bucket="bucket", Key="news/tue.jsonl")
    assert ": tue.jsonl." in project.error("s3://bucket/news/*.jsonl")


@pytest.mark.parametrize("keys", [{}, {"files": "data"}])
def test_a_commit_that_deletes_a_file(project, hub, keys):
    hub.commit("org/data", {f"data/{day}.jsonl": jsonl(texts(5, day)) for day in ("mon", "tue")})
    source = {"hf_dataset": "org/data", **keys}
    project.run(source)
    commit = hub.commit("org/data", {"data/tue.jsonl": None})
    assert ": data/tue.jsonl." in project.error(source)
    assert project.source(source | {"revision": commit}).documents == 5
