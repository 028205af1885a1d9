"""However the work is spread, the bytes are the same."""

import contextlib
import gzip
import json
import os
import shutil
import signal
import stat
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest
import yaml

from support import (
    COMMAND,
    ROOT,
    Project,
    digest,
    expected_ids,
    jsonl,
    read_prefix,
    run_steps,
    texts,
)
from support.cluster import LOOPBACK, Dask
from support.processes import Background, alive, until, workers_among
from support.releases import install_wrong_fastokens
from tokenblend.documents.kinds.kind import ids_of
from tokenblend.executors.dask_startup import running_cluster
from tokenblend.limits import LIMITS
from tokenblend.spec.model import Cluster


@pytest.fixture(scope="module")
def corpus(tmp_path_factory, tokenizers):
    """Sources of many chunks at their real size, every way to leave documents out, and the bytes from one worker."""
    project = Project(tmp_path_factory.mktemp("corpus"), tokenizers)
    big = texts(4000, "big", words=300)
    project.write("big.jsonl", [{"text": text, "score": number % 9} for number, text in enumerate(big)])
    for number in range(40):
        rows = texts(40, f"packed{number}", words=300) + big[number::400]
        project.write(f"packed/{number}.jsonl.gz", gzip.compress(jsonl(rows), 1))
    sources = [{"path": str(project.root / "big.jsonl"), "weight": 3, "where": "score > 0"}, project.root / "packed"]
    keys = {"validation": {"documents": 20}, "outputs": ["megatron", "llmc", "records"], "target_tokens": "1500k"}
    keys |= {"dedup": "exact", "decontaminate": [{"path": project.write("evals.jsonl", big[50::100])}]}
    keys["exclude"] = [f"{id:016x}" for id in ids_of(big[:20]).tolist()]
    result = project.run(*sources, backend=None, workers=1, **keys)
    reasons = {reason for source in result.sources for reason in source.dropped}
    assert reasons >= {"filtered", "excluded", "contaminated", "duplicate"}
    return sources, keys, _bytes(project, result)


def _bytes(project, result):
    shards = sorted([*project.out.glob("current/llmc/*"), *project.out.glob("current/records/*.jsonl")])
    assert shards
    return digest(result), [hash(shard.read_bytes()) for shard in shards]


def _chunks(project):
    return list(project.store.glob("chunks/*/*/[0-9a-f]*"))


@pytest.fixture
def dask():
    with contextlib.ExitStack() as stack:
        yield Dask(stack)


def test_local_processes_give_one_workers_bytes(project, corpus):
    sources, keys, expected = corpus
    assert _bytes(project, project.run(*sources, backend=None, workers=3, **keys)) == expected


def test_dask_gives_them_though_a_worker_is_killed_with_jobs_in_hand(project, corpus, dask, prefect_server):
    from distributed import Client

    sources, keys, expected = corpus
    dask.scheduler()
    doomed = dask.worker()
    command = [*COMMAND, "run", project.blend(*sources, **keys), "--scheduler", dask.address, "--json"]
    with Background(command, env={"PREFECT_API_URL": prefect_server}) as run:
        until(lambda: _chunks(project), pause=0.005)
        doomed.send_signal(signal.SIGSTOP)
        with Client(dask.address, set_as_default=False) as client:
            until(lambda: any(client.processing().values()))
        made = len(_chunks(project))
        assert not workers_among(run.family())
        dask.worker()
        dask.worker()
        doomed.kill()
        assert _bytes(project, json.loads(run.finish())) == expected
    assert 0 < made < len(_chunks(project))


def test_a_worker_may_read_its_own_copy_if_that_is_the_same(project, dask, monkeypatch):
    """Through /proc/self/cwd, one path leads each process to another file."""
    for folder in ("driver", "node"):
        project.write(f"{folder}/a.jsonl", texts(9))
        project.write(f"{folder}/b.jsonl", texts(9, "b" if folder == "driver" else "c"))
    (data := project.root / "data").symlink_to("/proc/self/cwd")
    monkeypatch.chdir(project.root / "driver")
    dask.scheduler()
    dask.worker(project.root / "node")
    keys = {"backend": None, "scheduler": dask.address}
    assert read_prefix(project.source(data / "a.jsonl", **keys).train[0]) == expected_ids(texts(9))
    assert "b.jsonl is not the same on the Dask worker" in project.error(data / "b.jsonl", **keys)
    for mark in "!?":  # the worker has no such file, and outlives the edit
        project.write("driver/rules.py", f"def mark(row):\n    return {{'text': row['text'] + {mark!r}}}".encode())
        source = project.source(data / "a.jsonl", map=f"{data}/rules.py:mark", dedup="near", **keys)
        assert read_prefix(source.train[0]) == expected_ids(text + mark for text in texts(9))


def test_a_cluster_class_is_started_for_the_run_and_stopped_after_it(project, corpus, prefect_server):
    sources, keys, expected = corpus
    options = {"host": "127.0.0.1", "dashboard_address": None, "n_workers": 0, "threads_per_worker": 1}
    options["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    blend = project.blend(
        *sources, cluster={"type": "distributed.LocalCluster", "options": options, "scale": 2}, **keys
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
    example["cluster"]["options"]["scheduler_options"] = {"host": "127.0.0.1"}
    project.blend(project.write("a.jsonl", texts(9)))
    project.write("dask.yaml", yaml.safe_dump(example).encode())
    environment = {"PREFECT_API_URL": prefect_server, "PATH": f"{project.root}/bin:{os.environ['PATH']}"}
    done = project.cli("run", "dask.yaml", "--json", env=environment)
    assert done.returncode == 0, done.stderr
    assert read_prefix(json.loads(done.stdout)["sources"][0]["train"][0]) == expected_ids(texts(9))
    assert all(part in (project.root / "job.sh").read_text() for part in ("#SBATCH -p cpu", "tls://", "--tls-key"))
    [job] = set((project.root / "cancelled").read_text().split())
    until(lambda: not psutil.pid_exists(int(job)) or not alive([psutil.Process(int(job))]))


def test_a_run_waits_for_workers_and_says_so_and_fails_when_the_scheduler_goes(project, dask, monkeypatch, caplog):
    monkeypatch.setattr(LIMITS, "dask_patience_seconds", 0)
    scheduler = dask.scheduler()
    blend = project.blend(project.write("a.jsonl", texts(9)), scheduler=dask.address)
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(run_steps, blend, backend=None)
        try:
            until(lambda: "has no worker" in caplog.text)
        finally:
            monkeypatch.setattr(LIMITS, "dask_connect_seconds", 1)
            scheduler.kill()
        assert f"Cannot reach the Dask scheduler at {dask.address}" in running.result(120).sources[0].error


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"cluster": {"type": "no_such_package.Cluster"}}, "cannot import no_such_package.Cluster"),
        ({"cluster": {"type": "pathlib.Path"}}, "is not a Dask cluster class"),
        ({"scheduler": "carrier-pigeon://127.0.0.1:1"}, "Give tcp://HOST:PORT"),
    ],
)
def test_a_wrong_cluster_is_named(project, keys, message):
    assert message in project.error(project.write("a.jsonl", texts(9)), backend=None, **keys)


def test_a_cluster_class_that_takes_over_signals_loads_in_any_thread_and_takes_none(project):
    before = signal.getsignal(signal.SIGINT)
    with ThreadPoolExecutor(1) as pool:
        keys = {"backend": None, "cluster": {"type": "dask_jobqueue.SLURMCluster"}}
        assert (
            "`cluster.options` do not suit"
            in pool.submit(project.error, project.write("a.jsonl", texts(9)), **keys).result()
        )
    assert signal.getsignal(signal.SIGINT) is before


@pytest.mark.parametrize("edit", ["", "# another build\n"])
def test_a_worker_must_have_the_same_source_wherever_it_is_installed(project, dask, edit):
    """The copy has folders in place of the checkout's links, as a wheel has. Both have one version number.

    Its engine may be another release, even one that is wrong.
    """
    install_wrong_fastokens(project.root / "node")
    package = project.root / "node/tokenblend"
    shutil.copytree(ROOT / "src/tokenblend", package, ignore=shutil.ignore_patterns("blends"))
    with open(package / "tasks/logs.py", "a") as module:
        module.write(edit)
    dask.scheduler()
    worker = dask.worker(package.parent)
    [source] = project.attempt(project.write("a.jsonl", texts(9)), backend=None, scheduler=dask.address).sources
    if edit:
        assert "has another build of tokenblend" in source.error and not _chunks(project)
    else:
        assert read_prefix(source.train[0]) == expected_ids(texts(9))
        assert "fastokens 9.0 gives other ids" in worker.err


@pytest.mark.parametrize("kind", ["distributed.LocalCluster", "dask_jobqueue.SLURMCluster"])
def test_a_cluster_that_a_run_starts_serves_no_one_else(tmp_path, monkeypatch, kind):
    from distributed import Client, Security

    monkeypatch.chdir(tmp_path)
    options = {"n_workers": 0, "host": "127.0.0.1"}
    if "SLURM" in kind:  # it submits no job
        options = {"cores": 1, "memory": "1GB", "scheduler_options": {"host": "127.0.0.1"}}
    with running_cluster(Cluster(type=kind, options=options)) as target:
        with Client(target.address, security=target.security, set_as_default=False) as client:
            pages = f"http://127.0.0.1:{client.scheduler_info()['services']['dashboard']}"
        for address, security in [(target.address.replace("tls", "tcp"), None), (target.address, Security.temporary())]:
            with pytest.raises(OSError):
                Client(address, security=security, set_as_default=False, timeout=1)
        for page in ("/info/main/logs.html", "/json/identity.json", "/metrics"):
            assert httpx.get(pages + page, trust_env=False).status_code == 404
        assert [stat.S_IMODE(keys.stat().st_mode) for keys in tmp_path.iterdir()] == [0o700] * ("SLURM" in kind)
    assert list(tmp_path.iterdir()) == []


def test_three_ranks_at_once_give_them(project, corpus):
    sources, keys, expected = corpus
    blend = project.blend(*sources, **keys)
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
