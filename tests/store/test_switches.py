"""A write that fails around the switch of `current`: the run says what happened, and each version is announced once."""

import contextlib
import errno
import os

import httpx
import pytest

import tokenblend
from support import run_steps, texts
from support.processes import until
from tokenblend.errors import BlendFailed
from tokenblend.flows.dag import run_dag
from tokenblend.flows.runners import InLine
from tokenblend.run.context import make_context
from tokenblend.spec.loading import load_spec
from tokenblend.tools.verify import verify

STAGES = [{"name": "main", "target_tokens": 500}, {"name": "end", "target_tokens": 500}]


@pytest.fixture
def data(project):
    return project.write("a.jsonl", texts(100))


@contextlib.contextmanager
def failing(path, error=errno.ENOSPC, times=1000):
    """Make the writes of one file fail."""
    replace, left = os.replace, iter(range(times))

    def replace_or_fail(source, target):
        if str(target) == str(path) and next(left, None) is not None:
            raise OSError(error, os.strerror(error))
        replace(source, target)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "replace", replace_or_fail)
        yield


def post(api_url, path, **body):
    password = tuple(os.environ["PREFECT_API_AUTH_STRING"].split(":", 1))
    return httpx.post(api_url + path, json=body, auth=password).raise_for_status().json()


def current(project):
    return os.readlink(project.out / "current").removeprefix("versions/")


@pytest.mark.parametrize("name", ["data_blend.txt", "manifest.json"])
def test_a_failure_after_the_switch_is_told_as_such_and_the_next_run_finishes(project, data, name):
    old = project.run(data, stages=STAGES)
    with failing(project.out / name):
        failed = project.attempt(data)
    assert (failed.status, failed.changed) == ("failed", True) and failed.version == current(project) != old.version
    assert f"Version {failed.version} is current in {project.out}" in failed.error and "No space left" in failed.error
    mended = project.run(data)
    assert (mended.version, mended.changed) == (failed.version, True) and mended.changes
    assert project.manifest()["version"] == failed.version and not verify(str(project.out)).problems
    assert not list(project.out.glob("stages/*"))
    assert not project.run(data).changed


def test_a_switch_that_failed_is_no_news(project, data):
    old = project.run(data)
    with failing(project.out / "current"):
        failed = project.attempt(data, target_tokens=500)
    assert (failed.status, failed.version, failed.changed, current(project)) == ("failed", None, False, old.version)
    assert not project.run(data).changed and not list(project.out.glob(".unannounced*"))


def test_a_run_leaves_the_news_to_one_that_is_at_work_but_not_to_one_that_died(project, data):
    first = make_context(load_spec(blend := project.blend(data, workers=1)))
    with pytest.raises(KeyboardInterrupt), first.opened():
        assert run_dag(first, InLine()).published.changed
        assert not run_steps(blend).changed
        raise KeyboardInterrupt
    assert [run_steps(blend).changed for _ in range(2)] == [True, False]


@pytest.mark.slow
def test_each_versions_event_is_sent_once(project, data, prefect_server, monkeypatch):
    def prepare(tokens):
        return tokenblend.prepare(project.blend(data, file="announced.yaml", target_tokens=tokens, workers=1))

    def fail(tokens):
        with failing(project.out / "manifest.json"), pytest.raises(BlendFailed) as raised:
            prepare(tokens)
        return raised.value.result

    def events():
        wanted = {"event": {"name": ["tokenblend.blend.published"]}, "resource": {"id": ["tokenblend.blend.announced"]}}
        found = post(prefect_server, "/events/filter", filter=wanted | {"order": "ASC"})
        return [event["payload"] for event in found["events"]]

    monkeypatch.setenv("PREFECT_API_URL", prefect_server)
    with failing(project.out / "manifest.json", errno.EIO, times=1):
        retried = prepare(500)
    mended = fail(700)
    assert retried.changed and prepare(700).changed and not prepare(700).changed
    results = [retried, mended, fail(900), prepare(1100)]
    until(lambda: results[-1].version in [event["version"] for event in events()])
    assert [(event["version"], event["tokens"], event["trainer_arguments"]) for event in events()] == [
        (result.version, result.tokens, result.trainer_arguments) for result in results
    ]


@pytest.mark.slow
def test_the_ui_shows_the_reason_in_place_of_arguments_and_a_failure_after_the_switch(
    project, data, prefect_server, monkeypatch
):
    monkeypatch.setenv("PREFECT_API_URL", prefect_server)
    with failing(project.out / "manifest.json"), pytest.raises(BlendFailed):
        tokenblend.prepare(project.blend(data, file="shown.yaml", trainer={"split": "969,30,1"}, workers=1))
    [card] = post(prefect_server, "/artifacts/filter", artifacts={"key": {"any_": ["shown-summary"]}})
    assert f"version {current(project)}" in card["data"] and "and then failed.**" in card["data"]
    assert "**megatron:**\n\n    # No arguments: a has 100 documents" in card["data"]
    assert "--data-args-path" not in card["data"]
