"""`serve` and `deploy`, against a real Prefect server and a real worker."""

import contextlib
import dataclasses
import datetime
import json
import logging
import os
import re
import shutil
import signal
import stat
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import httpx
import pytest
import yaml
from markdown_it import MarkdownIt

from support import COMMAND, ROOT, Project, digest, jsonl, loopback, loopback_hub, read_prefix, run_steps, texts
from support.processes import Background, alive, until, workers_among
from support.service import SOCKETS, open_routes, open_sockets, serving
from tokenblend import BlendFileError
from tokenblend.experiments.variants import as_sweep
from tokenblend.fs.folder import Folder
from tokenblend.fs.leases import lease
from tokenblend.spec.loading import load_spec
from tokenblend.tools.verify import verify

hub, web, only_loopback = loopback_hub.hub, loopback.web, loopback.only_loopback

PREFECT = [sys.executable, "-m", "prefect"]
PASSWORD = "team:grün-und-weiß"
FORM = "blend only force target_tokens variants weights around sweep_seed target_documents output_dir workers"


def _blend(project, name, *sources, **keys):
    paths = [project.write(f"{source}.jsonl", texts(200, source)) for source in sources]
    return project.blend(*paths, file=f"{name}.yaml", workers=1, **keys)


def _held_before_publishing(project):
    """Runs do all their work and then wait, as they would for another run that is publishing."""
    return lease(Folder(str(project.out / ".locks")), "publish")


def _have_come_to_publish(project, count=1):
    return len(list(project.out.glob("versions/*/manifest.json"))) >= count


def _worker(service, pool):
    command = [*PREFECT, "worker", "start", "--pool", pool, "--type", "process", "--install-policy", "never"]
    return Background(command, env=service.remote | {"PREFECT_WORKER_QUERY_SECONDS": "1"})


def _deploy(service, project, blend, pool):
    done = project.cli("deploy", blend, "--pool", pool, "--create-pool", env=service.remote)
    assert done.returncode == 0, done.stderr


@pytest.fixture(scope="module")
def served(tmp_path_factory, tokenizers):
    return Project(tmp_path_factory.mktemp("served"), tokenizers)


@pytest.fixture(scope="module")
def service(served):
    blend = _blend(served, "served", "a", "b")
    with serving(served.root / "home", blend, PREFECT_SERVER_API_AUTH_STRING=PASSWORD) as service:
        yield service


@pytest.fixture(scope="module")
def mended(service, served):
    """A run on a work pool that fails and is retried. The pool's machine then dies in the middle of another run."""
    project = served.another("pool")
    blend = _blend(project, "weekly", "web", "code", "news")
    project.write("news.jsonl", jsonl(texts(200, "news")) + b'{"text": "cut o\n')
    _deploy(service, project, blend, "machines")
    with _worker(service, "machines") as worker:
        run = service.start("weekly")
        failed = SimpleNamespace(state=service.ended(run), tasks=service.tasks(run, 7), table=service.table(run))
        failed.summary = service.summary(run)
        failed.published = (project.out / "current").exists()
        project.write("news.jsonl", texts(200, "news"))
        service.retry(run)
        service.ended(run)
        tasks = service.tasks(run, 16)
        with _held_before_publishing(project), _held_before_publishing(healthy := served.another("healthy")):
            command = [*COMMAND, "run", _blend(healthy, "healthy", "a")]
            with Background(command, env=service.remote) as waiting:
                until(lambda: _have_come_to_publish(healthy))
                lost = service.start("weekly", target_tokens="1k")
                until(lambda: _have_come_to_publish(project, 2))
                worker.destroy()
                yield SimpleNamespace(project=project, run=run, failed=failed, tasks=tasks, lost=lost, waiting=waiting)


def test_a_failed_source_leaves_the_others_to_finish_and_publishes_nothing(service, mended):
    failed = mended.failed
    assert (failed.state["type"], failed.published) == ("FAILED", False)
    assert failed.state["message"].startswith("source news")
    assert until(lambda: service.log(mended.run, logging.ERROR)) == [failed.state["message"]]
    assert [row["Status"] for row in failed.table.values()] == ["failed", "complete", "complete"]
    assert failed.tasks == {"resolve weekly": "Completed", "select weekly": "Completed", "tokenize news": "Failed"} | {
        f"{step} {source}": "Completed" for step in ("tokenize", "merge") for source in ("web", "code")
    }
    [event] = until(lambda: service.events("tokenblend.source.failed", "weekly"))
    record = f"{mended.project.root}/news.jsonl, line 201: not valid JSON: Unterminated string starting at column 10"
    assert f"- `{record}`" in failed.summary["data"].splitlines()
    assert event["source"] == "news" and event["error"] in failed.state["message"]


def test_retry_tokenizes_only_the_mended_source_and_publishes(service, mended):
    run, version = mended.run, mended.project.manifest()["version"]
    assert (service.state(run)["name"], service.state(run)["message"]) == ("Published", f"Published {version}")
    summary = service.summary(run)
    for shown in ("id", "key", "description"):  # an open tab still has the card of the try that failed
        assert summary[shown] == mended.failed.summary[shown]
    assert summary["key"] == "weekly-summary" and version in summary["data"] and "Failed" not in summary["data"]
    assert {name for name, state in mended.tasks.items() if state == "Cached"} == {
        f"{step} {source}" for step in ("tokenize", "merge") for source in ("web", "code")
    }
    assert {name: (row["Status"], int(row["Chunks tokenized"])) for name, row in service.table(run).items()} == {
        "web": ("cached", 0),
        "code": ("cached", 0),
        "news": ("complete", 1),
    }
    assert verify(str(mended.project.out)).problems == []
    [event] = until(lambda: service.events("tokenblend.blend.published", "weekly"))
    assert (event["version"], event["output_dir"]) == (version, str(mended.project.out))
    logs = service.post("/logs/filter", logs={"flow_run_id": {"any_": [run]}})
    assert logs and not any("Traceback" in line["message"] for line in logs)


def test_the_server_has_its_ui_and_wants_its_password_and_serves_no_other_site(service, served):
    with httpx.Client(base_url=service.url, trust_env=False, follow_redirects=True, timeout=60) as stranger:
        assert "<title>Prefect" in stranger.get("/", headers={"Accept": "text/html"}).text
        assert stranger.post("/api/deployments/filter").status_code == 401
        answer = stranger.get("/api/health", headers={"Origin": "http://127.0.0.1:9"})
        assert answer.status_code == 200 and "access-control-allow-origin" not in answer.headers
    form = service.deployment("served")["parameter_openapi_schema"]["properties"]
    assert list(form) == FORM.split()
    second = served.cli("serve", "served.yaml", "--port", 0, env=service.same_machine)
    assert second.returncode == 2 and "is running already" in second.stderr


@pytest.mark.parametrize("encoding", ["utf-8", "latin-1"])  # as Prefect's client sends it, and its UI
def test_a_password_may_have_accents(service, encoding):
    for password, status in {PASSWORD: 200, PASSWORD.replace("ü", "ö"): 401, "team:guess": 401}.items():
        auth = tuple(password.encode(encoding).split(b":"))
        assert httpx.post(f"{service.url}/api/flows/filter", auth=auth, trust_env=False).status_code == status


def test_a_password_that_the_ui_cannot_send_is_refused(served, project):
    variables = {"PREFECT_SERVER_API_AUTH_STRING": "team:5€", "PREFECT_HOME": str(project.root)}
    done = served.cli("serve", "served.yaml", "--port", 0, env=variables)
    assert done.returncode == 2 and "AUTH_STRING has a character outside Latin-1" in done.stderr
    assert "€" not in done.stderr


def test_no_route_answers_without_the_password(service, served):
    assert open_routes(service.url, service.get("/openapi.json")) == ["GET /health", "GET /ready"]
    assert open_sockets(service.url, None) == open_sockets(service.url, "tokenblend:guess") == []
    assert open_sockets(service.url, service.password) == SOCKETS


def test_the_password_is_in_one_private_file_and_nowhere_else(service, mended, served):
    home, secret = served.root / "home/tokenblend", service.password.partition(":")[2]
    [file] = [file for file in served.root.rglob("*") if file.is_file() and secret.encode() in file.read_bytes()]
    assert (file.parent, stat.S_IMODE(file.stat().st_mode), stat.S_IMODE(home.stat().st_mode)) == (home, 0o600, 0o700)
    commands = [part for process in alive(service.process.family()) for part in process.cmdline()]
    assert secret not in " ".join([service.process.out, service.process.err, *commands])


def test_the_password_goes_to_no_other_server_and_through_no_proxy(service, served, web):
    local = service.same_machine | {"PREFECT_API_AUTH_STRING": "", "PREFECT_CLIENT_MAX_RETRIES": "0"}
    done = served.cli("deploy", "served.yaml", env=local | {"PREFECT_API_URL": f"{web.url}/api"})
    assert done.returncode == 1 and {call.authorization for call in web.calls} == {None}
    web.calls.clear()
    local |= {"PREFECT_API_URL": f"{service.url}/api/".replace("127.0.0.1", "localhost")}
    local |= {"http_proxy": web.url, "HTTP_PROXY": web.url, "no_proxy": "", "NO_PROXY": ""}
    done = served.cli("deploy", "served.yaml", "--pool", "absent", env=local)
    assert "no work pool `absent`" in done.stderr and web.calls == []


def test_deploy_names_what_it_lacks(service, served):
    for environment, message in ((None, "Set PREFECT_API_URL"), (service.same_machine, "no work pool `absent`")):
        done = served.cli("deploy", "served.yaml", "--pool", "absent", env=environment)
        assert done.returncode == 2 and message in done.stderr


def test_blends_that_cannot_be_deployed_are_named(project):
    from tokenblend.flows.deployments import deployments_for

    twins = [load_spec(project.blend("a.jsonl", file=f"{folder}/mix.yaml")) for folder in "ab"]
    [sweep] = deployments_for([as_sweep(load_spec(project.blend("a.jsonl", "b.jsonl", target_tokens=9)), 3, None)])
    assert (sweep.name, sweep.parameters["variants"]) == ("blend-sweep", 3)
    for specs, message in (
        (twins, "Two blend files are named mix"),
        ([load_spec(project.blend("a.jsonl", schedule="99 3 * * 1"))], "not a valid cron line"),
        ([dataclasses.replace(twins[0], file="https://me:hunter2@127.0.0.1/mix.yaml")], "holds a secret"),
    ):
        with pytest.raises(BlendFileError, match=message) as raised:
            deployments_for(specs)
        assert "hunter2" not in str(raised.value) and "\n" not in str(raised.value)


def test_a_deployments_run_beside_a_command_line_run_on_one_store(service, served):
    command = [*COMMAND, "run", "served.yaml", "--target-tokens", "6k", "--json"]
    with contextlib.ExitStack() as stack:
        with _held_before_publishing(served):
            deployed = service.start("served", target_tokens="4k")
            by_hand = stack.enter_context(Background(command, served.root, service.same_machine))
            until(lambda: _have_come_to_publish(served, 2))
        result = json.loads(by_hand.finish())
    assert service.ended(deployed)["type"] == "COMPLETED"
    # `run` found the server by itself.
    assert sorted((bool(run["deployment_id"]), run["state_name"]) for run in service.runs("served")) == [
        (False, "Published"),
        (True, "Published"),
    ]
    alone = served.another("alone")
    assert digest(result) == digest(alone.run(served.root / "a.jsonl", served.root / "b.jsonl", target_tokens="6k"))
    assert [verify(str(folder)).problems for folder in (served.out, *served.out.glob("versions/*"))] == [[], [], []]


def test_cancel_stops_the_workers(service, project):
    data = project.write("long.jsonl", jsonl(texts(100, words=3000)) * 60)
    blend = project.blend(data, engine="reference", workers=1, file="slow.yaml")
    idle = service.process.family()
    run = service.start("served", blend=blend)

    def at_work():
        started = [one for one in alive(service.process.family()) if one not in idle]
        return any(one.cpu_times().user > 1 for one in workers_among(started)) and started

    started = until(at_work)
    until(lambda: any(re.match(r"long: \w+ing, \d+%, .* tokens", line) for line in service.log(run)))
    until(lambda: re.match(r"\d+%", service.table(run)["long"]["Progress"]))
    service.cancel(run)
    assert service.ended(run)["type"] == "CANCELLED"
    assert service.tasks(run, 2)["tokenize long"] == "Cancelled"
    until(lambda: not alive(started))
    assert service.summary(run)["data"].startswith("**Stopped.**")
    assert service.slots_in_use("served") == 0
    assert list(project.store.glob("leases/*")) == []


def test_a_run_says_what_it_did_and_keeps_a_typed_name(service, project):
    blend, elsewhere = _blend(project, "mix", "a", "b", target_tokens=500), project.root / "far/away"
    proposal = project.write("fitted.yaml", b"extends: mix.yaml\nweights: {a: 3, b: 1}")
    runs = [service.start("served", "red-fox", blend=f"{blend}\n", only=["a\n"], target_tokens=None)]
    sweep = {"variants": 2, "around": str(proposal), "sweep_seed": 0, "target_documents": "40", "workers": 1}
    runs += [service.start("served", blend=blend, output_dir=f"{elsewhere}\n", **sweep) for _ in range(2)]
    states = sorted((state["name"], state["message"][:21]) for state in map(service.ended, runs))
    assert states == [
        ("NotPublished", "Nothing was published"),
        ("Published", "Published 2 variants"),
        ("Unchanged", "Unchanged: 2 variants"),
    ]
    assert service.get(f"/flow_runs/{runs[0]}")["name"] == "red-fox"
    assert not verify(str(elsewhere / "sweep/run-001")).problems and os.listdir(elsewhere.parent) == ["away"]
    manifest = json.loads((elsewhere / "sweep/run-001/manifest.json").read_text())
    assert [source["drawn_documents"] for source in manifest["sources"]] == [30, 10]
    summary = service.summary(runs[1])["data"]
    assert "**Baseline** `run-000`, seed 1234: `a` 50.0%, `b` 50.0%" in summary
    assert "**Variant** `run-001`, seed 1234: `a` 75.0%, `b` 25.0%" in summary


def test_a_failure_before_the_first_task_is_shown_and_names_the_forms_fields(service):
    run = service.start("served", variants=2, weights="weights.csv")
    message = "Give either a number of variants (`variants`) or a table of them (`weights`)."
    assert (service.ended(run)["type"], service.state(run)["message"]) == ("FAILED", message)
    assert until(lambda: service.log(run, logging.ERROR)) == [message]
    assert service.summary(run)["key"] == "served-summary" and message in service.summary(run)["data"]


def test_a_deployment_runs_code_only_for_its_own_blend(service, served, project):
    rules = project.write("rules.py", b"raise SystemExit('the code ran')")
    other, own = (
        _blend(project, "other", "a", map=f"{rules}:clean", output_dir=str(project.out)),
        served.root / "served.yaml",
    )
    assert "made for another blend" in service.ended(service.start("served", blend=other))["message"]
    before = own.read_bytes()
    try:
        own.write_text(f"extends: {other}")
        assert "the code ran" in service.ended(service.start("served"))["message"]
    finally:
        own.write_bytes(before)


def test_many_clicks_on_run_at_once_all_succeed(service):
    path = f"/deployments/{service.deployment('served')['id']}/create_flow_run"
    later = {"type": "SCHEDULED", "state_details": {"scheduled_time": "2100-01-01T00:00:00Z"}}
    with ThreadPoolExecutor(12) as pool:
        assert len(set(pool.map(lambda _: service.post(path, state=later, tags=["click"])["id"], range(36)))) == 36
    assert service.post("/flow_runs/count", flow_runs={"tags": {"all_": ["click"]}}) == 36


def test_a_killed_command_line_run_is_marked_crashed(service, project):
    command = [*COMMAND, "run", _blend(project, "killed", "a")]
    with _held_before_publishing(project), Background(command, env=service.same_machine) as process:
        [run] = until(lambda: service.runs("killed"))
        until(lambda: service.tasks(run["id"], 4).get("assemble killed") == "Running")
        process.destroy()
    assert service.ended(run["id"])["message"] == "Its process was killed."
    assert service.tasks(run["id"], 5)["assemble killed"] == "Crashed"
    assert run["name"].startswith("killed 2") and service.summary(run["id"])["data"].startswith("**Crashed.**")


def test_a_schedule_fires_and_picks_up_a_new_commit_and_ctrl_c_leaves_no_process(project, hub):
    hub.commit("org/news", {"monday.jsonl": jsonl(texts(200))})
    source = {"name": "news", "hf_dataset": "org/news", "files": "*.jsonl"}
    blend = project.blend(source, file="often.yaml", workers=1, schedule="* * * * * */10")

    def documents(manifest):
        return read_prefix((project.out / f"versions/{manifest['version']}/data_blend.txt").read_text().split()[1])

    def published(manifest):
        message = f"Published {manifest['version']}"
        return until(lambda: [run["id"] for run in service.runs("often") if run["state"]["message"] == message])[0]

    with serving(project.root / "home", blend) as service:
        run = until(lambda: service.runs("often"))[0]
        assert run["auto_scheduled"] and run["name"].startswith("often 2")
        service.ended(run["id"])
        old = project.manifest()
        assert published(old) == run["id"]
        hub.commit("org/news", {"tuesday.jsonl": jsonl(texts(5, "more"))})
        until(lambda: project.manifest()["version"] != old["version"])
        new = project.manifest()
        assert service.table(published(new))["news"]["Chunks tokenized"] == "1"
        # What the watchdog needs to leave a scheduled run alone. The server holds back the events of its states.
        for name in ("tokenblend.run.alive", "tokenblend.run.ended"):
            assert service.events(name, run=run["id"])
        family = service.process.family()
        os.killpg(service.process.pid, signal.SIGINT)
        service.process.finish()
        until(lambda: not alive(family))
    assert (len(documents(old)), len(documents(new))) == (200, 205)


def _check_the_line(service, project, name, release):
    """While a tick's run is held, let more ticks come, and ask for runs by hand. Then see which run, and when."""

    def skipped():
        return [run["id"] for run in service.ticks(name) if run["state_name"] == "Skipped"]

    until(lambda: _have_come_to_publish(project))
    [held] = [run["id"] for run in service.ticks(name) if run["state_type"] == "RUNNING"]
    asked = [service.start(name, target_tokens=budget) for budget in ("1k", "2k")]
    service.retry(retried := until(skipped)[0])

    def waiting():
        return [run["id"] for run in service.ticks(name) if run["state_type"] == "SCHEDULED" and run["id"] != retried]

    count, most_waiting = len(skipped()), 0
    while len(skipped()) < count + 3:
        most_waiting = max(most_waiting, len(waiting()))
        time.sleep(0.5)
    assert most_waiting <= 1
    service.stop_schedule(name)
    release()
    assert [service.ended(run)["type"] for run in (held, *asked, retried)] == ["COMPLETED"] * 4
    until(lambda: all(run["state_type"] in ("COMPLETED", "CANCELLED") for run in service.ticks(name)))
    completed = [run for run in service.runs(name) if run["state_type"] == "COMPLETED"]
    begun = [run["id"] for run in sorted(completed, key=lambda run: run["end_time"])]
    assert begun[:4] == [held, *asked, retried] and len(begun) <= 5


def test_serve_runs_one_of_the_ticks_that_it_missed_and_keeps_the_order(project):
    home, blend = project.root / "home", _blend(project, "busy", "a", schedule="* * * * * */4")
    with contextlib.ExitStack() as holding:
        holding.enter_context(_held_before_publishing(project))
        with serving(home, blend) as service:
            until(lambda: service.post("/flow_runs/count") > 10)
        down_since = datetime.datetime.now(datetime.UTC) + datetime.timedelta(seconds=10)  # runs start that early
        shutil.rmtree(project.out / "versions", ignore_errors=True)
        time.sleep(15)
        with serving(home, blend) as service:
            until(lambda: _have_come_to_publish(project))
            since = [
                run["state_name"]
                for run in service.ticks("busy")
                if datetime.datetime.fromisoformat(run["expected_start_time"]) > down_since
            ]
            assert since[:2] == ["Skipped"] * 2
            _check_the_line(service, project, "busy", holding.close)


def test_behind_a_workers_run_one_tick_waits_and_the_order_is_kept(service, project):
    _deploy(service, project, _blend(project, "pooled", "a", schedule="* * * * * */4"), "line")
    until(lambda: len(service.ticks("pooled")) >= 3)  # while there is no worker
    with contextlib.ExitStack() as holding, _worker(service, "line"):
        holding.enter_context(_held_before_publishing(project))
        _check_the_line(service, project, "pooled", holding.close)


def test_however_serve_ends_its_run_ends_too_and_frees_its_slot(project):
    home, blend = project.root / "home", _blend(project, "nightly", "a", schedule="0 3 29 2 *")
    with _held_before_publishing(project):
        with serving(home, blend) as service:
            killed, first_password = service.start("nightly"), service.password
            until(lambda: _have_come_to_publish(project))
            family = service.process.family()
            service.process.kill()
            until(lambda: not alive(family))
        with serving(home, _blend(project, "nightly", "a")) as service:
            assert service.deployment("nightly")["schedules"] == [] and service.password != first_password
            assert (service.state(killed)["type"], service.slots_in_use("nightly")) == ("CRASHED", 0)
            stopped = service.start("nightly", target_tokens="1k")
            until(lambda: _have_come_to_publish(project, 2))
            family = service.process.family()
            service.process.terminate()
            service.process.finish()
            until(lambda: not alive(family))
    with serving(home, blend, PREFECT_SERVER_API_AUTH_STRING="team:open-sesame") as service:
        assert service.password == "team:open-sesame"
        assert (service.state(stopped)["type"], service.slots_in_use("nightly")) == ("CANCELLED", 0)
        assert not service.deployment("nightly")["paused"]


def test_users_text_stays_text_in_the_summary(project):
    from tokenblend.tasks.artifacts import artifact_key, describe_result

    name = "`` **a** \\| <b>x</b> [l](http://127.0.0.1/x) ![i](i.png)`"
    result = run_steps(project.blend({"name": name, "path": "# _no_\n\n<i>such</i> www.file.org"}))
    blocks = MarkdownIt().enable("table").parse(describe_result(result))
    parts = [part for block in blocks for part in block.children or []]
    assert {part.type for part in parts} == {"text", "code_inline", "strong_open", "strong_close"}
    quoted = [part.content for part in parts if part.type == "code_inline"]
    _, error, more, cell = quoted
    assert name in error and "<i>such</i> www.file.org" in more and cell == name.replace("|", "\N{DIVIDES}")
    assert len({artifact_key(blend, "summary") for blend in ("中文", "عرب", "a_b", "a-b")}) == 4


def test_prefect_yaml_makes_the_deployment_that_deploy_makes(service, mended, project):
    file = yaml.safe_load((ROOT / "deploy/prefect.yaml").read_text())
    file["deployments"][0]["work_pool"]["name"] = "machines"
    project.write("prefect.yaml", yaml.safe_dump(file).encode())
    with Background([*PREFECT, "--no-prompt", "deploy", "--all"], project.root, service.remote) as deploying:
        deploying.finish()
    made, expected = service.deployment(file["deployments"][0]["name"]), service.deployment("weekly")
    for key in ("entrypoint", "tags", "job_variables", "flow_id", "work_pool_name"):
        assert made[key] == expected[key]
    assert list(made["parameter_openapi_schema"]["properties"]) == FORM.split()
    assert made["global_concurrency_limit"]["limit"] == 1 and made["work_queue_name"] == "tokenblend-my-blend"
    assert str(project.root) not in json.dumps(made)


def test_the_watchdog_crashes_the_run_of_a_dead_machine_and_no_other(service, mended):
    """Last, so that the other tests fill the 90 seconds that it waits."""
    state = service.ended(mended.lost)
    assert state["type"] == "CRASHED" and "heartbeats stopped" in state["message"]
    assert service.slots_in_use("weekly") == 0
    # Both are older than the lost run, so their turn would have come first.
    [healthy] = service.runs("healthy")
    assert service.events("tokenblend.run.alive", run=healthy["id"]) and mended.waiting.poll() is None
    [automation] = service.post("/automations/filter")
    fired = until(
        lambda: service.events("prefect.automation.triggered", resource=f"prefect.automation.{automation['id']}")
    )
    # Prefect may fire twice for it within a second. The second try finds the run crashed, and changes nothing.
    assert {event["triggering_labels"]["prefect.resource.id"] for event in fired} == {f"prefect.flow-run.{mended.lost}"}
    assert service.tasks(mended.lost, 9)["assemble weekly"] == "Crashed"
    assert (healthy["state_type"], service.state(mended.run)["type"]) == ("RUNNING", "COMPLETED")
