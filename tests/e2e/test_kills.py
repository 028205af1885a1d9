"""Crash-safe: a killed or interrupted run leaves no process, and publishes all or nothing."""

import os
import signal
import time

import pytest

from support import jsonl, texts
from support.kill_harness import Started, kill_repeatedly
from support.scenes import Exports
from tokenblend.cli.main import main
from tokenblend.flows.server.importing import importing_prefect


def test_crash_safe_under_kill_9(project, prefect_server):
    outcomes = kill_repeatedly(Exports(project, 2000), prefect_server, kills=3, seed=1)
    assert {"driver", "worker"} <= {victim for victim, _ in outcomes}


@pytest.mark.parametrize(("sign", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)])
@pytest.mark.parametrize("moment", ["a: reading", "Beginning flow run"])
def test_a_signal_leaves_no_process_and_publishes_nothing(project, sign, status, moment):
    slow = project.blend(project.write("a.jsonl", jsonl(texts(100, words=3000)) * 60), engine="reference", workers=1)
    started = Started(project, "run", slow, "--verbose")
    while moment not in started.log.read_text():
        assert started.driver.poll() is None
        time.sleep(0.05)
    (os.killpg if sign == signal.SIGINT else os.kill)(started.driver.pid, sign)  # a terminal signals the whole group
    assert started.finish() == status
    assert ("Stopped. Finished work is kept" in started.log.read_text()) == (sign != signal.SIGKILL)
    assert not project.out.exists() and "Error logging to API" not in started.log.read_text()
    assert sign == signal.SIGKILL or "worker_process" not in started.log.read_text()  # no worker's traceback


@pytest.mark.parametrize(("sign", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal_that_a_library_turns_into_an_error_still_stops_the_command(project, monkeypatch, sign, status):
    def interrupted(*_):
        try:
            signal.raise_signal(sign)
        except BaseException as error:  # as pydantic does, while Prefect is imported
            raise ValueError("cannot serialize") from error

    monkeypatch.setattr("tokenblend.flows.launch.find_server", interrupted)
    assert main(["run", project.blend(project.write("a.jsonl", texts(5)))]) == status


def test_a_signal_waits_for_the_end_of_prefects_import():
    reached, before = [], signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    with pytest.raises(KeyboardInterrupt), importing_prefect():
        signal.raise_signal(signal.SIGINT)
        reached.append("the end")
    assert reached == ["the end"] and signal.signal(signal.SIGINT, before) is signal.default_int_handler
