"""kill -9 a run's driver or a worker at a random moment, again and again: `make faults` runs it.

After each kill, a reader must see the old blend or the new one, no process may be left, and a rerun must give the
bytes of a run that was never killed.
"""

import argparse
import contextlib
import os
import random
import shutil
import subprocess
import tempfile
import time
import uuid
from collections import Counter
from pathlib import Path

import psutil

from support import COMMAND, Project, Tokenizers, digest, jsonl, run_steps, texts
from support.processes import workers_among
from tokenblend.flows.server.embedded import EmbeddedServer
from tokenblend.sources.readers.streams import zstd
from tokenblend.tools.verify import verify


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


class Scene:
    """A published blend, and a new one that needs tokenizing, merging, an export and publishing."""

    def __init__(self, project, documents):
        self.project = project
        a = {"path": project.write("a.jsonl", texts(documents, "a", words=300)), "weight": 2}
        b = project.write("b.jsonl.zst", zstd.compress(jsonl(texts(documents // 2, "b", words=300))))
        self.old = project.run(project.write("old.jsonl", texts(60))).version
        self.blend = project.blend(a, b, validation={"documents": 3}, outputs=["megatron", "llmq"], workers=2)
        for folder in (project.out, project.store):
            shutil.copytree(folder, f"{folder}.before", symlinks=True)
        self.clean = run_steps(self.blend)
        self.bytes = self._bytes()
        self.tops = {
            (project.out / f"versions/{version}/data_blend.txt").read_text()
            for version in (self.old, self.clean.version)
        }

    def _bytes(self):
        return digest(self.clean), [file.read_bytes() for file in sorted(self.project.out.glob("current/llmq/*"))]

    def reset(self):
        for folder in (self.project.out, self.project.store):
            shutil.rmtree(folder)
            shutil.copytree(f"{folder}.before", folder, symlinks=True)

    def check_what_a_reader_sees(self):
        verdict = verify(str(self.project.out / "current"))
        assert not verdict.problems and verdict.version in (self.old, self.clean.version)
        top = (self.project.out / "data_blend.txt").read_text()
        assert top in self.tops and all(os.path.exists(f"{prefix}.idx") for prefix in top.split()[1::2])
        return "old" if verdict.version == self.old else "new"

    def check_a_rerun(self):
        stored = len([file for file in self.project.store.glob("chunks/*/*/*") if not file.name.startswith(".")]) - 1
        result = run_steps(self.blend)
        assert (result.version, self._bytes()) == (self.clean.version, self.bytes)
        assert not verify(str(self.project.out)).problems
        assert stored + sum(one.chunks_tokenized for one in result.sources) == sum(
            one.chunks_tokenized for one in self.clean.sources
        )


def kill_repeatedly(project, api_url, kills, seed):
    """Every tenth run has its own embedded server; the others use `api_url`, which starts faster."""
    scene, rng, outcomes, seconds = Scene(project, 8000), random.Random(seed), Counter(), {}
    while (number := sum(count for (victim, _), count in outcomes.items() if victim != "too late")) < kills:
        env = {} if number % 10 == 9 else {"PREFECT_API_URL": api_url}
        if bool(env) not in seconds:
            scene.reset()
            began = time.monotonic()
            assert Started(project, "run", scene.blend, env=env).finish() == 0
            seconds[bool(env)] = time.monotonic() - began
        scene.reset()
        started, delay = Started(project, "run", scene.blend, env=env), rng.uniform(0.05, 0.95) * seconds[bool(env)]
        time.sleep(delay)
        victim = "worker" if number % 3 == 1 else "driver"
        while victim == "worker" and not started.workers() and started.driver.poll() is None:
            time.sleep(0.02)
        targets = started.workers() if victim == "worker" else [started.driver] * (started.driver.poll() is None)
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
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ |= {"PREFECT_HOME": f"{scratch}/prefect", "DO_NOT_TRACK": "1"}
        with EmbeddedServer() as server:
            project = Project(scratch, Tokenizers(Path(scratch, "tokenizers")))
            outcomes = kill_repeatedly(project, server.wait_until_ready(), arguments.kills, arguments.seed)
    for (victim, seen), count in sorted(outcomes.items()):
        print(f"{count:4} x {victim}: readers saw the {seen} blend, and the rerun gave the clean bytes")
