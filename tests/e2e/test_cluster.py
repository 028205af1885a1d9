"""However the work is spread, the bytes are the same."""

import contextlib
import gzip
import json
import os
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import yaml

from support import (
    COMMAND,
    ROOT,
    InThisProcess,
    Project,
    digest,
    expected_ids,
    ids_of,
    jsonl,
    read_prefix,
    run_steps,
    texts,
)
from support.processes import Background, alive, free_port, until
from tokenblend import BlendFileError
from tokenblend.executors import dask_cluster
from tokenblend.executors.workers import Workers
from tokenblend.selection.order import WINDOW_CHUNKS
from tokenblend.sources.readers import streams
from tokenblend.spec.loading import load_spec
from tokenblend.steps.run import Run
from tokenblend.tools.warm import find_rank, warm

DASK = [sys.executable, "-m", "dask"]
LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
KEYS = {"validation": {"documents": 20}, "outputs": ["megatron", "llmc"], "target_tokens": "1500k"}


@pytest.fixture(scope="module")
def corpus(tmp_path_factory, tokenizers):
    """Sources of many chunks at their real size, and the bytes that one worker makes of them."""
    project = Project(tmp_path_factory.mktemp("corpus"), tokenizers)
    project.write("big.jsonl", texts(4000, "big", words=300))
    for number in range(40):
        project.write(f"packed/{number}.jsonl.gz", gzip.compress(jsonl(texts(40, f"packed{number}", words=300)), 1))
    sources = [{"path": str(project.root / "big.jsonl"), "weight": 3}, project.root / "packed"]
    return sources, _bytes(project, project.run(*sources, backend=None, workers=1, **KEYS))


def _bytes(project, result):
    shards = sorted((project.out / "current/llmc").iterdir())
    assert shards
    return digest(result), [hash(shard.read_bytes()) for shard in shards]


def _chunks(project):
    return list(project.store.glob("chunks/*/*/[0-9a-f]*"))


class Dask:
    def __init__(self, stack):
        self.stack, self.port = stack, free_port()
        self.address = f"tcp://127.0.0.1:{self.port}"

    def scheduler(self):
        return self._start(["scheduler", "--port", self.port], "Scheduler at")

    def worker(self):
        return self._start(["worker", self.address, "--nthreads", 1, "--no-nanny"], "Registered to")

    def _start(self, arguments, ready):
        process = self.stack.enter_context(Background([*DASK, *arguments, *LOOPBACK]))
        until(lambda: ready in process.err or process.poll() is not None)
        assert process.poll() is None, process.err
        return process


@pytest.fixture
def dask():
    with contextlib.ExitStack() as stack:
        yield Dask(stack)


def test_local_processes_give_one_workers_bytes(project, corpus):
    sources, expected = corpus
    assert _bytes(project, project.run(*sources, backend=None, workers=3, **KEYS)) == expected


def test_dask_gives_them_though_a_worker_is_killed_with_jobs_in_hand(project, corpus, dask, prefect_server):
    from distributed import Client

    sources, expected = corpus
    dask.scheduler()
    doomed = dask.worker()
    command = [*COMMAND, "run", project.blend(*sources, **KEYS), "--scheduler", dask.address, "--json"]
    with Background(command, env={"PREFECT_API_URL": prefect_server}) as run:
        until(lambda: _chunks(project), pause=0.005)
        doomed.send_signal(signal.SIGSTOP)
        with Client(dask.address, set_as_default=False) as client:
            until(lambda: any(client.processing().values()))
        made = len(_chunks(project))
        assert not any("loky" in " ".join(process.cmdline()) for process in alive(run.family()))
        dask.worker()
        dask.worker()
        doomed.kill()
        assert _bytes(project, json.loads(run.finish())) == expected
    assert 0 < made < len(_chunks(project))


def test_a_cluster_class_is_started_for_the_run_and_stopped_after_it(project, corpus, prefect_server):
    sources, expected = corpus
    options = {"host": "127.0.0.1", "dashboard_address": None, "n_workers": 0, "threads_per_worker": 1}
    options["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    blend = project.blend(
        *sources, cluster={"type": "distributed.LocalCluster", "options": options, "scale": 2}, **KEYS
    )
    with Background([*COMMAND, "run", blend, "--json"], env={"PREFECT_API_URL": prefect_server}) as run:
        until(lambda: _chunks(project) or run.poll() is not None, pause=0.02)
        family = run.family()
        assert sum("spawn_main" in " ".join(process.cmdline()) for process in alive(family)) == 2
        assert _bytes(project, json.loads(run.finish())) == expected
    until(lambda: not alive(family))


def test_the_slurm_example_submits_its_jobs_and_cancels_them(project, prefect_server):
    """With stand-ins for Slurm's commands, which run the job on this machine."""
    scripts = {
        "sbatch": 'cp "$1" job.sh; bash job.sh &>job.log & echo $!',
        "scancel": 'echo "$1" >>cancelled',
    }
    for name, script in scripts.items():
        os.chmod(project.write(f"bin/{name}", f"#!/bin/bash\n{script}\n".encode()), 0o755)
    example = yaml.safe_load((ROOT / "deploy/slurm/dask.yaml").read_text())
    example["cluster"]["scale"] = 1
    example["cluster"]["options"] |= {"cores": 1, "processes": 1, "nanny": False, "worker_extra_args": LOOPBACK}
    example["cluster"]["options"]["scheduler_options"]["host"] = "127.0.0.1"
    project.blend(project.write("a.jsonl", texts(9)))
    project.write("dask.yaml", yaml.safe_dump(example).encode())
    environment = {"PREFECT_API_URL": prefect_server, "PATH": f"{project.root}/bin:{os.environ['PATH']}"}
    done = project.cli("run", "dask.yaml", "--json", env=environment)
    assert done.returncode == 0, done.stderr
    assert read_prefix(json.loads(done.stdout)["sources"][0]["train"][0]) == expected_ids(texts(9))
    assert "#SBATCH -p cpu" in (project.root / "job.sh").read_text()
    [job] = set((project.root / "cancelled").read_text().split())
    until(lambda: not psutil.pid_exists(int(job)) or not alive([psutil.Process(int(job))]))


def test_a_run_waits_for_workers_and_says_so_and_fails_when_the_scheduler_goes(project, dask, monkeypatch, caplog):
    monkeypatch.setattr(dask_cluster, "PATIENCE_SECONDS", 0)
    scheduler = dask.scheduler()
    blend = project.blend(project.write("a.jsonl", texts(9)), scheduler=dask.address)
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(run_steps, blend, backend=None)
        try:
            until(lambda: "has no worker" in caplog.text)
        finally:
            monkeypatch.setattr(dask_cluster, "CONNECT_SECONDS", 1)
            scheduler.kill()
        assert f"Cannot reach the Dask scheduler at {dask.address}" in running.result(120).sources[0].error


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"cluster": {"type": "no_such_package.Cluster"}}, "cannot import no_such_package.Cluster"),
        ({"cluster": {"type": "pathlib.Path"}}, "is not a Dask cluster class"),
        ({"cluster": {"type": "dask_jobqueue.SLURMCluster"}}, "`cluster.options` do not suit"),
        ({"scheduler": "carrier-pigeon://127.0.0.1:1"}, "Give tcp://HOST:PORT"),
    ],
)
def test_a_wrong_cluster_is_named(project, keys, message):
    assert message in project.error(project.write("a.jsonl", texts(9)), backend=None, **keys)


def test_a_worker_with_another_version_refuses():
    with pytest.raises(Exception, match=r"this run has 0\.0\.0"):
        dask_cluster._in_worker("0.0.0", print)


def test_three_ranks_at_once_give_them(project, corpus):
    sources, expected = corpus
    blend = project.blend(*sources, **KEYS)
    command = [*COMMAND, "tokenize", blend, "--workers", 1, "--json"]
    with contextlib.ExitStack() as stack:
        variables = [{"SLURM_PROCID": str(rank), "SLURM_NTASKS": "3"} for rank in range(3)]
        ranks = [stack.enter_context(Background(command, env=one)) for one in variables]
        reports = [json.loads(rank.finish()) for rank in ranks]
    made = [sum(source["chunks_tokenized"] for source in report["sources"]) for report in reports]
    assert [report["rank"] for report in reports] == [0, 1, 2]
    assert min(made) > 0 and sum(made) == len(_chunks(project))
    assert not project.out.exists()
    result = run_steps(blend)
    assert _bytes(project, result) == expected
    assert [source.chunks_tokenized for source in result.sources] == [0, 0]


def _rank(blend, rank, world_size=3):
    run = Run(load_spec(blend))
    run.workers = Workers(InThisProcess)
    with run:
        run.resolve()
        for name in run.wanted:
            warm(run, name, rank, world_size)
    return set().union(*(state.chunks.tokenized for state in run.states.values()))


def _spread(project, compressed):
    for number in range(12):
        data = jsonl(texts(400, f"file{number}"))
        project.write(f"data/{number}.jsonl{'.gz' * compressed}", gzip.compress(data) if compressed else data)
    return project.root / "data"


@pytest.mark.parametrize("cap", [None, 60_000], ids=["uncapped", "capped"])
@pytest.mark.parametrize("compressed", [False, True], ids=["plain", "compressed"])
def test_ranks_one_after_another_share_the_work_and_leave_none(project, small_chunks, monkeypatch, compressed, cap):
    # The estimate goes by the file position, so a decompressor's reads must shrink with the chunks.
    read = streams._SmallReads.readinto
    monkeypatch.setattr(streams._SmallReads, "readinto", lambda self, buffer: read(self, memoryview(buffer)[:64]))
    data = _spread(project, compressed)
    keys = {"validation": {"documents": 20}} | ({"target_tokens": cap} if cap else {})
    alone = project.another("alone").run(data, **keys)
    blend = project.blend(data, **keys)
    shares = [_rank(blend, rank) for rank in range(3)]
    needed, made = alone.sources[0].chunks_tokenized, sum(map(len, shares))
    assert min(map(len, shares)) > made / 5
    assert needed <= made <= (1.1 * needed + 3 * WINDOW_CHUNKS if cap else needed)
    result = run_steps(blend)
    assert (digest(result), result.sources[0].chunks_tokenized) == (digest(alone), 0)


@pytest.mark.parametrize("compressed", [False, True], ids=["plain", "compressed"])
def test_run_tokenizes_just_the_share_of_a_rank_that_never_ran(project, small_chunks, compressed):
    blend = project.blend(_spread(project, compressed))
    for rank in (0, 2):
        _rank(blend, rank)
    twin = project.another("twin")
    shutil.copytree(project.store, twin.store)
    missing = _rank(twin.blend(project.root / "data"), 1)
    [source] = run_steps(blend).sources
    assert source.chunks_tokenized == len(missing) > 0
    assert sorted(ids_of(source)) == sorted(expected_ids(one for n in range(12) for one in texts(400, f"file{n}")))


@pytest.fixture
def launcher(monkeypatch):
    def set_variables(text):
        environment = {"PATH": os.environ["PATH"]} | dict(pair.split("=") for pair in text.split())
        monkeypatch.setattr("tokenblend.tools.warm.os", type("os", (), {"environ": environment}))

    return set_variables


ARRAY = "SLURM_ARRAY_TASK_MIN={} SLURM_ARRAY_TASK_MAX={} SLURM_ARRAY_TASK_STEP={} SLURM_ARRAY_TASK_COUNT={} "


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("SLURM_PROCID=2 SLURM_NTASKS=4", (2, 4)),
        ("OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_SIZE=8 SLURM_PROCID=0 SLURM_NTASKS=2", (5, 8)),
        ("PMI_RANK=1 PMI_SIZE=2", (1, 2)),
        ("RANK=9 WORLD_SIZE=16 SLURM_PROCID=1 SLURM_NTASKS=2", (9, 16)),
        (ARRAY.format(1, 4, 1, 4) + "SLURM_ARRAY_TASK_ID=4", (3, 4)),
        (ARRAY.format(10, 30, 10, 3) + "SLURM_ARRAY_TASK_ID=20 SLURM_PROCID=1 SLURM_NTASKS=2", (3, 6)),
    ],
)
def test_the_rank_comes_from_the_innermost_launcher_unless_it_is_given(launcher, variables, expected):
    launcher(variables)
    assert (find_rank(None, None), find_rank(0, 1)) == (expected, (0, 1))


@pytest.mark.parametrize(
    ("variables", "given", "message"),
    [
        ("", (None, None), "Give both"),
        ("RANK=0 WORLD_SIZE=2", (1, None), "Give both"),
        ("", (3, 3), "from 0 to 2"),
        ("RANK=one WORLD_SIZE=2", (None, None), "RANK is 'one'"),
        (ARRAY.format(0, 5, 1, 3) + "SLURM_ARRAY_TASK_ID=1", (None, None), "has gaps"),
    ],
)
def test_an_unclear_rank_is_refused(launcher, variables, given, message):
    launcher(variables)
    with pytest.raises(BlendFileError, match=message):
        find_rank(*given)
