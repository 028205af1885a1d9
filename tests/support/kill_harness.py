"""kill -9 a run's driver or a worker at a random moment, again and again: `make faults` runs it.

After each kill, a reader must see the old blend or the new one, no process may be left, and a rerun must give the
bytes of a run that was never killed.
"""

import argparse
import contextlib
import math
import os
import random
import subprocess
import tempfile
import time
import uuid
from collections import Counter
from pathlib import Path

import psutil

from support import COMMAND, Project, Tokenizers
from support.processes import workers_among
from support.scenes import SCENES
from tokenblend.flows.server.embedded import EmbeddedServer


class Started:
    """A command, and every process that comes of it, even after its parent is gone."""

    def __init__(self, project, *arguments, env=None):
        self.mark = uuid.uuid4().hex
        environment = os.environ | (env or {}) | {"STARTED_BY_TEST": self.mark}
        self.log = project.root / "log"
        with self.log.open("w") as log:
            command = [*COMMAND, *map(str, arguments)]
            self.driver = subprocess.Popen(
                command, cwd=project.root, env=environment, stdout=log, stderr=log, start_new_session=True
            )

    def processes(self):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("STARTED_BY_TEST") == self.mark and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found

    def workers(self):
        return workers_among(self.processes())

    def finish(self):
        status, deadline = self.driver.wait(180), time.monotonic() + 20
        while (left := self.processes()) and time.monotonic() < deadline:
            time.sleep(0.05)
        assert not left, [process.cmdline() for process in left]
        return status


def _start(scene, env):
    scene.reset()
    started = Started(scene.project, *scene.arguments, env=env)
    while not scene.has_begun() and started.driver.poll() is None:
        time.sleep(0.002)
    return started


def kill_repeatedly(scene, api_url, kills, seed):
    """Every tenth run has its own embedded server; the others use `api_url`, which starts faster."""
    rng, outcomes, seconds = random.Random(seed), Counter(), {}
    while (number := sum(count for (victim, _), count in outcomes.items() if victim != "too late")) < kills:
        env = {} if number % 10 == 9 else {"PREFECT_API_URL": api_url}
        if bool(env) not in seconds:
            started, began = _start(scene, env), time.monotonic()
            assert started.driver.wait() == 0, started.log.read_text()
            seconds[bool(env)] = time.monotonic() - began
        started = _start(scene, env)
        # Later moments are likelier, since the first second goes to imports.
        time.sleep(rng.triangular(0, 1, 0.9) * seconds[bool(env)])
        victim = "worker" if scene.has_workers and number % 3 == 1 else "driver"
        while victim == "worker" and not started.workers() and started.driver.poll() is None:
            time.sleep(0.02)
        targets = started.workers() if victim == "worker" else [started.driver] * (started.driver.poll() is None)
        if not targets:  # the machine may have been busier when the run was timed
            seconds[bool(env)] *= 0.9
        with contextlib.suppress(psutil.NoSuchProcess):
            targets and rng.choice(targets).kill()
        status = started.finish()
        assert victim == "driver" or status == 0, started.log.read_text()
        outcomes[victim if targets else "too late", scene.check_what_a_reader_sees()] += 1
        scene.check_a_rerun()
    return outcomes


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--scene", action="append", choices=SCENES, help="default: all, which share the kills")
    arguments = parser.parse_args()
    names = arguments.scene or list(SCENES)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ |= {"PREFECT_HOME": f"{scratch}/prefect", "DO_NOT_TRACK": "1"}
        password = f"kills:{os.urandom(16).hex()}"
        os.environ |= dict.fromkeys(("PREFECT_SERVER_API_AUTH_STRING", "PREFECT_API_AUTH_STRING"), password)
        projects = Project(scratch, Tokenizers(Path(scratch, "tokenizers")))
        with EmbeddedServer() as server:
            for name in names:
                scene, kills = SCENES[name](projects.another(name), 4000), math.ceil(arguments.kills / len(names))
                outcomes = kill_repeatedly(scene, server.wait_until_ready(), kills, arguments.seed)
                for (victim, seen), count in sorted(outcomes.items()):
                    said = f"readers saw the {seen} state, and the rerun gave the clean bytes"
                    print(f"{name}: {count:3} x {victim}: {said}", flush=True)
