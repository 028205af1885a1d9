"""Of the processes that want the turn, one has it at a time, and each gets it in the end."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tokenblend.errors import Stopped
from tokenblend.fs.folder import Folder
from tokenblend.fs.leases import reserve, turn
from tokenblend.limits import LIMITS


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(LIMITS, "lease_poll_seconds", 0.005)
    return Folder(str(tmp_path))


def test_many_that_come_at_once_go_one_by_one(folder):
    together, events = threading.Barrier(8), []

    def work(_):
        together.wait()
        with turn(folder, "job", "Waiting.", lambda: None):
            events.append("in")
            time.sleep(0.01)
            events.append("out")

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    assert events == ["in", "out"] * 8 and not folder.files()


@pytest.mark.parametrize("holder", ["job-!", "job-~"], ids=["lowest name", "highest name"])
def test_a_wait_is_logged_once_and_can_be_stopped(folder, holder, caplog):
    reserve(folder, holder, 600)
    checks = iter(range(5))

    def stop_soon():
        if next(checks, None) is None:
            raise Stopped

    with pytest.raises(Stopped), turn(folder, "job", "Waiting.", stop_soon):
        pytest.fail("another has the turn")
    assert caplog.messages == ["Waiting."] and [file.name for file in folder.files()] == [holder]


def test_a_wait_ends_when_the_turn_is_needless(folder):
    reserve(folder, "job-!", 600)
    with turn(folder, "job", "Waiting.", lambda: None, is_needless=lambda: True):
        assert [file.name for file in folder.files()] == ["job-!"]
