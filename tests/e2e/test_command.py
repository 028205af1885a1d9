"""`tokenblend run` and `tokenblend.prepare`, with real worker processes and real Prefect servers."""

import contextlib
import datetime
import json
import os
import pty
import signal
import subprocess
import sys

import pytest

import tokenblend
from support import COMMAND, digest, texts
from support.kill_harness import Started
from support.processes import Background, until
from support.service import ask, history
from tokenblend.flows.server.embedded import EmbeddedServer
from tokenblend.fs.folder import Folder
from tokenblend.fs.leases import lease
from tokenblend.steps import merge as merge_step
from tokenblend.steps import tokenize as tokenize_step


def test_a_failed_source_lets_the_others_finish_and_is_alone_redone(project, prefect_server):
    blend = project.blend(
        project.write("good.jsonl", texts(60)), project.write("bad.jsonl", b"oops\n"), file="mended.yaml"
    )
    failed = project.cli("run", blend, "--json")
    result = json.loads(failed.stdout)
    assert (failed.returncode, result["status"], [one["status"] for one in result["sources"]]) == (
        1,
        "failed",
        ["complete", "failed"],
    )
    assert "source bad: " in failed.stderr and "bad.jsonl, line 1" in failed.stderr and "Traceback" not in failed.stderr
    assert not project.out.exists()
    project.write("bad.jsonl", texts(70, "mended"))
    started = Started(project, "run", blend)
    assert started.finish() == 0
    assert f"--data-args-path {project.out}/versions/" in started.log.read_text()
    # Both runs had an embedded server, and this one reads the same database.
    assert history(prefect_server, "mended") == [
        (
            "Failed",
            {
                "resolve mended": "Completed",
                "select mended": "Completed",
                "tokenize good": "Completed",
                "merge good": "Completed",
                "tokenize bad": "Failed",
            },
        ),
        (
            "Published",
            {"tokenize good": "Cached", "merge good": "Cached"}
            | dict.fromkeys(
                ["resolve mended", "tokenize bad", "select mended", "merge bad", "assemble mended"], "Completed"
            ),
        ),
    ]


def test_a_reruns_server_keeps_the_history_and_ends_with_a_killed_run(project, prefect_server):
    project.run(a := project.write("a.jsonl", texts(60)), file="rerun.yaml")
    started = Started(project, "run", project.blend(a, file="rerun.yaml", target_tokens=500))
    assert started.finish() == 0
    [(state, tasks)] = history(prefect_server, "rerun")
    assert (state, tasks["merge a"], tasks["assemble rerun"]) == ("Published", "Completed", "Completed")

    started = Started(project, "run", "rerun.yaml", "--target-tokens", "600")
    until(lambda: [one for one in started.processes() if os.getsid(one.pid) == one.pid != started.driver.pid])
    started.driver.send_signal(signal.SIGSTOP)
    started.driver.kill()
    assert started.finish() == -signal.SIGKILL


def imported_by(project, *arguments):
    done = project.cli(*arguments, env={"PYTHONPROFILEIMPORTTIME": "1"})
    modules = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines() if line.startswith("import time")}
    assert "argparse" in modules
    return done, modules & {"prefect", "transformers", "datasets", "torch", "pyarrow", "loky"}


def test_help_a_mistake_and_an_unchanged_blend_import_nothing_heavy(project):
    assert [(done.returncode, heavy) for done, heavy in [imported_by(project, "--help")]] == [(0, set())]
    done, heavy = imported_by(project, "run", project.blend("a.jsonl", target_token=5))
    assert (done.returncode, heavy, done.stdout) == (2, set(), "") and "Did you mean `target_tokens`?" in done.stderr
    first = project.run(project.write("a.jsonl", texts(60)), outputs=["megatron", "llmq"])
    done, heavy = imported_by(project, "run", "--config", "blend.yaml", "--json")
    result = json.loads(done.stdout)
    assert (heavy, result["version"], result["changed"], result["sources"][0]["status"]) == (
        set(),
        first.version,
        False,
        "cached",
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run"], "Name one blend file"),
        (["run", "blend.yaml", "blend.yaml"], "both publish to"),
        (["run", "nowhere.yaml"], "There is no blend file"),
        (["run", "quikstart"], "Did you mean `quickstart`?"),
        (["run", "blend.yaml", "--only", "b"], "`only` names `b`"),
        (["run", "blend.yaml", "--workers", "0"], "argument: `workers` is '0'"),
        (["plan", "blend.yaml", "--tokenizer", "./nothing"], "there is nothing at"),
    ],
)
def test_wrong_arguments_exit_with_2(project, arguments, message):
    project.blend("a.jsonl")
    done = project.cli(*arguments)
    assert (done.returncode, message in done.stderr, "Traceback" in done.stderr) == (2, True, False)


def test_the_server_of_a_prefect_profile_is_used_and_a_dead_one_is_named(project, prefect_server):
    blend = project.blend(project.write("a.jsonl", texts(60)), file="profiled.yaml")
    project.write(
        "home/profiles.toml", f'active = "team"\n[profiles.team]\nPREFECT_API_URL = "{prefect_server}"\n'.encode()
    )
    assert project.cli("run", blend, env={"PREFECT_HOME": str(project.root / "home")}).returncode == 0
    assert history(prefect_server, "profiled")[0][0] == "Published" and not (project.root / "home/tokenblend").exists()
    with EmbeddedServer() as stopped:
        pass
    done = project.cli("run", blend, env={"PREFECT_API_URL": f"{stopped.url}/api"})
    assert done.returncode == 1 and "Cannot use the Prefect server" in done.stderr


SCRIPT = """
import asyncio, json, psutil, tokenblend
print("top of the script")
first = tokenblend.prepare("blend.yaml", target_tokens=1000)
servers = lambda: [one.pid for one in psutil.Process().children() if "server.process" in " ".join(one.cmdline())]
[server] = servers()

async def cell():  # a notebook's code runs inside an event loop
    return tokenblend.prepare({"tokenizer": TOKENIZER, "output_dir": "out", "sources": [{"path": "a.jsonl"}]})

print(json.dumps([first.sources[0].cap, asyncio.run(cell()).sources[0].documents]))
assert servers() == [server]
open("server", "w").write(str(server))
"""


def test_prepare_from_a_script_without_a_main_guard_and_inside_an_event_loop(project):
    project.blend(project.write("a.jsonl", texts(60)))
    script = project.write("script.py", SCRIPT.replace("TOKENIZER", repr(project.tokenizers.folder())).encode())
    done = subprocess.run([sys.executable, script], cwd=project.root, capture_output=True, text=True, timeout=300)
    assert (done.stdout, done.stderr) == ("top of the script\n[1000, 60]\n", "")
    assert not os.path.exists(f"/proc/{(project.root / 'server').read_text()}")


def test_several_blends_stages_and_a_sweep_as_flow_runs(project, prefect_server):
    web, math = project.write("web.jsonl", texts(300, "web")), project.write("math.jsonl", texts(10, "math"))
    stages = [{"name": name, "target_tokens": 3000} for name in ("main", "late")]
    keys = {"max_epochs": 2, "over_max_epochs": "redistribute", "validation": {"documents": 2}}
    broken = project.blend(web, tokenizer="/no/such/tokenizer", file="broken.yaml", output_dir="broken")
    staged = project.blend(web, math, stages=stages, file="staged.yaml", **keys)
    env = {"PREFECT_API_URL": prefect_server}
    done = project.cli("run", broken, staged, "--json", env=env)
    first, second = json.loads(done.stdout)["blends"]
    assert (done.returncode, first["status"], [one["name"] for one in second["stages"]]) == (
        2,
        "failed",
        ["main", "late"],
    )
    swept = project.blend(web, math, target_tokens=3000, file="swept.yaml", output_dir="swept", **keys)
    done = project.cli("sweep", swept, "--variants", 3, env=env)
    assert "Published 3 variants with a budget of 3,000 tokens in swept/sweep." in done.stdout, done.stderr
    wanted = {
        "staged": {"stage late", "tokenize late: web", "reweigh main", "assemble main", "publish staged"},
        "swept": {"draw swept", "merge web", "assemble run-002", "index swept"},
    }
    for name, tasks in wanted.items():
        until(lambda name=name, tasks=tasks: tasks <= history(prefect_server, name)[0][1].keys())
        assert [state for state, _ in history(prefect_server, name)] == ["Published"]


def test_prepare_retries_transient_errors_only_and_logs_that(project, prefect_server, monkeypatch):
    monkeypatch.setenv("PREFECT_API_URL", prefect_server)
    tries, tokenize_source = [], tokenize_step.tokenize_source

    def flaky(context, request, *rest):
        tries.append(name := request.resolved.source.name)
        if tries.count("flaky") == 1 and name == "flaky":
            raise ConnectionResetError("reset by peer")
        return tokenize_source(context, request, *rest)

    monkeypatch.setattr(tokenize_step, "tokenize_source", flaky)
    sources = project.write("flaky.jsonl", texts(60)), project.write("bad.jsonl", b"oops\n")
    with pytest.raises(tokenblend.BlendFailed, match="source bad") as raised:
        tokenblend.prepare(project.blend(*sources, file="retried.yaml"))
    assert (sorted(tries), raised.value.result.sources[0].status) == (["bad", "flaky", "flaky"], "complete")
    [run] = ask(prefect_server, "flow_runs", flow_runs={"name": {"like_": "retried"}})
    wanted = "Trying `tokenize flaky` again: ConnectionResetError: reset by peer"
    until(
        lambda: (
            wanted
            in [line["message"] for line in ask(prefect_server, "logs", logs={"flow_run_id": {"any_": [run["id"]]}})]
        )
    )


def test_prefects_edges_and_durations_are_those_of_the_work(project, prefect_server, monkeypatch):
    monkeypatch.setenv("PREFECT_API_URL", prefect_server)
    began, write_part = {}, merge_step.write_part

    def noted(folder, *rest):
        began[folder.url.split("/")[-3]] = datetime.datetime.now(datetime.UTC)
        return write_part(folder, *rest)

    monkeypatch.setattr(merge_step, "write_part", noted)
    sources = [project.write(f"{tag}.jsonl", texts(60, tag)) for tag in "ab"]
    tokenblend.prepare(project.blend(*sources, outputs=["llmq"], file="edges.yaml"))
    [run] = ask(prefect_server, "flow_runs", flow_runs={"name": {"like_": "edges"}})

    def ended():
        tasks = ask(prefect_server, "task_runs", flow_runs={"id": {"any_": [run["id"]]}})
        return sum(task["state_type"] == "COMPLETED" for task in tasks) == 8 and tasks

    tasks = {task["name"]: task for task in until(ended)}
    names = {task["id"]: name for name, task in tasks.items()}
    assert {
        name: {names[one["id"]] for inputs in task["task_inputs"].values() for one in inputs}
        for name, task in tasks.items()
    } == {
        "resolve edges": set(),
        "tokenize a": {"resolve edges"},
        "tokenize b": {"resolve edges"},
        "select edges": {"tokenize a", "tokenize b"},
        "merge a": {"select edges"},
        "merge b": {"select edges"},
        "export llmq": {"resolve edges", "merge a", "merge b"},
        "assemble edges": {"resolve edges", "select edges", "merge a", "merge b", "export llmq"},
    }
    for tag in "ab":
        start, end = (datetime.datetime.fromisoformat(tasks[f"merge {tag}"][key]) for key in ("start_time", "end_time"))
        assert start <= began[tag] <= end


INTERRUPTED = """
import json, logging, os, signal, sys, time, traceback, psutil, tokenblend

class Interrupt(logging.Handler):
    def emit(self, record):
        if record.getMessage().startswith("Waiting for another run"):
            os.kill(os.getpid(), signal.SIGINT)

logging.getLogger("tokenblend").addHandler(Interrupt())
try:
    tokenblend.prepare("blend.yaml")
except KeyboardInterrupt:
    stacks = ["".join(traceback.format_stack(frame)) for frame in sys._current_frames().values()]
    print(json.dumps([[stack for stack in stacks if "/tokenblend/" in stack], len(psutil.Process().children(True))]))
    time.sleep(3)
"""


def test_an_interrupted_prepare_leaves_nothing_going_and_never_publishes(project, prefect_server):
    project.blend(project.write("a.jsonl", texts(60)))
    command = [sys.executable, project.write("script.py", INTERRUPTED.encode())]
    with contextlib.ExitStack() as stack:
        with lease(Folder(str(project.out / ".locks")), "publish"):
            script = stack.enter_context(Background(command, project.root, {"PREFECT_API_URL": prefect_server}))
            until(lambda: script.out or script.poll() is not None)
        assert json.loads(script.finish()) == [[], 0]
    assert list(project.out.glob("versions/*")) and not (project.out / "current").is_symlink()


def test_verbose_shows_where_in_the_worker_an_error_arose(project, prefect_server):
    blend = project.blend(project.write("cut.jsonl", b'{"text": "a"}\n{"text": "b'))
    done = project.cli("run", blend, "--verbose", env={"PREFECT_API_URL": prefect_server})
    assert done.returncode == 1 and "in run_job" in done.stderr


def test_worker_processes_split_one_file_and_a_terminal_gets_bars(project, prefect_server):
    data = project.write("a.jsonl", texts(6000, words=300))
    expected = project.another("expected").run(data)
    terminal, their_end = pty.openpty()
    command = [*COMMAND, "run", project.blend(data), "--workers", "3", "--json"]
    environment = os.environ | {"PREFECT_API_URL": prefect_server, "TERM": "xterm"}
    with (
        subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=their_end) as process,
        open(terminal, "rb", 0) as screen,
    ):
        os.close(their_end)
        shown = b""
        with pytest.raises(OSError):  # how a terminal says that the other end has closed
            while True:
                shown += screen.read(4096)
        result = json.load(process.stdout)
    assert "━".encode() in shown and b"tokenizing" in shown
    assert digest(result) == digest(expected) and result["sources"][0]["chunks_tokenized"] > 4
