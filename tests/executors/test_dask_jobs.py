"""Batch jobs that end, wait in the queue or are refused. Slurm's commands are stand-ins that start local processes."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from support.processes import until
from tokenblend.errors import TokenblendError
from tokenblend.executors import dask_cluster
from tokenblend.executors.dask_jobs import BatchJobs
from tokenblend.executors.workers import Workers
from tokenblend.limits import LIMITS
from tokenblend.spec.model import Cluster


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    """Install stand-ins. No real command of Slurm's is reached."""

    def install(**scripts):
        for name, script in ({"sbatch": "exit 1", "scancel": "", "squeue": "exit 1"} | scripts).items():
            (tmp_path / name).write_text(f"#!/bin/bash\ncd {tmp_path}\n{script}\n")
            (tmp_path / name).chmod(0o755)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setattr(LIMITS, "dask_ask_seconds", 0)
    monkeypatch.setattr(LIMITS, "dask_recount_seconds", 0)
    return install


@pytest.mark.parametrize(
    ("squeue", "arrived", "message"),
    [
        ("echo 8", ["job-0-3", "job-1"], None),  # requeued
        ("", ["job-0-3"], "walltime"),  # the other was cancelled in the queue
        ("", [], "before any worker connected"),
        ("echo 'slurm_load_jobs error: Invalid job id specified' >&2; exit 1", ["job-0"], "walltime"),
        ("exit 1", ["job-0-3"], None),
        ("exit 1", ["job-0-3", "job-1"], "walltime"),
    ],
)
def test_slurm_is_believed_and_without_it_a_job_is_queued_until_its_worker_comes(slurm, squeue, arrived, message):
    slurm(squeue=squeue)
    scheduler = SimpleNamespace(add_plugin=lambda _: None, workers={one: SimpleNamespace(name=one) for one in arrived})
    submitted = {f"job-{n}": SimpleNamespace(job_id=str(7 + n), submit_command="sbatch") for n in range(2)}
    jobs = BatchJobs(SimpleNamespace(scheduler=scheduler, workers=submitted))
    for worker in arrived:
        jobs.add_worker(scheduler, worker)
    answer = jobs.why_none_will_come()
    assert message in answer if message else answer is None


def _workers(scale):
    loopback = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    options = {"cores": 1, "processes": 1, "memory": "4GB", "nanny": False, "worker_extra_args": loopback}
    options["scheduler_options"] = {"host": "127.0.0.1", "dashboard": False, "dashboard_address": "127.0.0.1:0"}
    cluster = Cluster(type="dask_jobqueue.SLURMCluster", scale=scale, options=options)
    return Workers(lambda: dask_cluster.DaskWorkers(None, cluster))


@pytest.mark.slow
def test_a_run_waits_for_a_queued_job_and_ends_with_its_walltime(slurm, tmp_path):
    slurm(
        sbatch='cp "$1" job.sh; (until [ -e start ]; do sleep 0.1; done; exec bash job.sh) &>job.log & echo $!',
        squeue="echo asked >>asked; [ -e ended ] || echo 1",
    )
    workers, asked = _workers(1), tmp_path / "asked"
    with ThreadPoolExecutor(1) as pool:
        try:
            first = pool.submit(list, workers.run(eval, ["__import__('os').getpid()"]))
            until(lambda: first.done() or (asked.exists() and len(asked.read_text().split()) > 1))
            assert not first.done()
            (tmp_path / "start").touch()
            [(_, worker)] = first.result(120)
            second = pool.submit(list, workers.run(time.sleep, [600]))
            os.kill(worker, signal.SIGKILL)
            (tmp_path / "ended").touch()
            with pytest.raises(TokenblendError, match=r"no batch job is queued.*walltime"):
                second.result(60)
        finally:
            (tmp_path / "start").touch()
            workers.close()


@pytest.mark.slow
def test_a_refused_job_ends_the_run_with_slurms_words(slurm):
    slurm(sbatch="echo 'invalid partition specified' >&2; exit 1")
    workers = _workers(1)
    try:
        with pytest.raises(TokenblendError, match=r"(?s)refuses the workers' job.*invalid partition"):
            list(workers.run(abs, [1]))
    finally:
        workers.close()


def test_on_someone_elses_scheduler_only_workers_that_have_left_end_the_wait(monkeypatch):
    counts = [0, 0, 1, 0, 0]
    client = SimpleNamespace(status="running", scheduler=SimpleNamespace(address="tcp://head"))
    client.nthreads = lambda **_: {"worker": counts.pop(0)}

    def connect(self):
        self._client, self._why_none_will_come = client, None
        self._start_waiting()

    monkeypatch.setattr(dask_cluster.DaskWorkers, "_connect", connect)
    for name in ("dask_give_up_seconds", "dask_recount_seconds"):
        monkeypatch.setattr(LIMITS, name, -1)
    backend = dask_cluster.DaskWorkers("tcp://head", None)
    assert [backend.count for _ in range(4)] == [1] * 4
    with pytest.raises(TokenblendError, match="All workers of the Dask scheduler at tcp://head have ended"):
        _ = backend.count
