"""Local worker processes."""

import functools
import logging
import os
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from support.processes import alive, until, workers_among
from tokenblend.errors import Stopped, TokenblendError, TransientError
from tokenblend.executors.local import LocalProcesses
from tokenblend.executors.workers import Workers


@pytest.fixture
def workers():
    yield (workers := Workers(lambda: LocalProcesses(2)))
    workers.close()


def results(workers, function, jobs, preload=None):
    return [result for _, result in workers.run(function, jobs, lambda job: preload)]


def test_a_job_that_always_kills_its_worker_fails_alone(workers, tmp_path, caplog):
    started, done = tmp_path / "started", tmp_path / "done"
    patient = ["sh", "-c", f"echo >> {started}; until [ -e {done} ]; do sleep 0.05; done"]
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(results, workers, subprocess.call, [patient])
        until(started.exists, pause=0.02)
        try:
            with pytest.raises(TransientError, match="Workers keep dying"):
                results(workers, os._exit, [1])
        finally:
            done.touch()
        assert other.result() == [0]
    assert started.read_text() == "\n"  # the other job ran once
    assert caplog.text.count("A worker died") == 2
    assert results(workers, abs, [-2]) == [2]


def test_a_preload_runs_once_for_all_workers_even_those_started_before_it(workers, tmp_path):
    assert results(workers, eval, ["globals().get('loaded')"]) == [None]
    preload = functools.partial(exec, f"import sys; sys.loaded = 1; open({str(tmp_path / 'log')!r}, 'a').write('x')")
    job = "(__import__('time').sleep(0.2), __import__('sys').loaded, __import__('os').getpid())"
    _, loaded, processes = zip(*results(workers, eval, [job] * 4, preload), strict=True)
    assert (loaded, len(set(processes)), (tmp_path / "log").read_text()) == ((1,) * 4, 2, "x")


def test_a_preload_that_starts_a_thread_is_not_forked_from(workers):
    code = "import sys, threading, time; sys.loaded = 1; threading.Thread(target=time.sleep, args=[99]).start()"
    assert results(workers, eval, ["hasattr(__import__('sys'), 'loaded')"], functools.partial(exec, code)) == [False]


def test_the_run_goes_on_when_the_workers_parent_is_killed(workers):
    [(parent, worker)] = results(workers, eval, ["(__import__('os').getppid(), __import__('os').getpid())"])
    for process in (parent, worker):
        os.kill(process, signal.SIGKILL)
    assert results(workers, abs, [-2]) == [2]


def test_a_workers_log_and_traceback_reach_the_driver_without_secrets(workers, caplog):
    results(workers, logging.getLogger("tokenblend.fs").warning, ["Waiting for the Hub."])
    assert caplog.messages == ["Waiting for the Hub."]
    with pytest.raises(TokenblendError) as raised:
        results(workers, exec, ["def deep(): raise KeyError('s3://me:hunter2@bucket')\ndeep()"])
    assert "in deep" in raised.value.trace and "hunter2" not in raised.value.trace + str(raised.value)


def test_closing_ends_the_jobs_in_progress_and_leaves_no_process_or_thread(workers):
    before = set(psutil.Process().children(True))
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(results, workers, time.sleep, [999] * 5)
        until(lambda: len(workers_among(psutil.Process().children(True))) == 2, pause=0.02)
        started = set(psutil.Process().children(True)) - before
        workers.close()
        assert not alive(started) and not [one for one in threading.enumerate() if "tokenblend" in one.name]
        assert isinstance(running.exception(), Stopped)
