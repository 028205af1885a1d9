"""Time and memory of a command and all its descendants."""

import contextlib
import os
import subprocess
import tempfile
import threading
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import psutil

_SAMPLE_SECONDS = 0.2
_KINDS = {
    "tokenizer.describe": "loading the tokenizer",
    "worker_process": "workers",
}


@dataclass
class Measured:
    seconds: float
    largest_mb: float
    """Peak resident memory of any one process."""
    together_mb: float
    """Peak of the sum over all processes; shared pages count once per process."""
    cpu_seconds: Counter
    """By kind of process, up to its last sample."""
    stdout: str
    all_cpu_seconds: float
    """As the kernel counts it, for the processes that were waited for."""


def warm(*paths):
    """Put the input in the page cache, so that no contender pays for the disk and the next does not."""
    for path in map(Path, paths):
        for file in filter(Path.is_file, [path, *path.rglob("*")]):
            with file.open("rb") as stream:
                while stream.read(8 << 20):
                    pass


def measure(command, env=None):
    subprocess.run(["sync"], check=True)  # or this command would pay for the last one's writes
    largest = together = 0
    spent, before = {}, os.times()
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        started = time.perf_counter()
        child = subprocess.Popen(list(map(str, command)), stdout=out, stderr=err, env=env)
        process, waiter = psutil.Process(child.pid), _Waiter(child)
        while not waiter.done.wait(_SAMPLE_SECONDS):
            with contextlib.suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                sizes = [one.memory_info().rss for one in family]
                largest, together = max(largest, *sizes), max(together, sum(sizes))
                for one in family:
                    if words := one.cmdline():  # empty once it has ended
                        spent[one.pid] = (_kind(words), sum(one.cpu_times()[:2]))
        out.seek(0), err.seek(0)
        if waiter.status:
            raise SystemExit(f"{command} failed:\n{err.read()[-3000:]}")
        cpu_seconds = Counter()
        for kind, seconds in spent.values():
            cpu_seconds[kind] += seconds
        all_cpu = sum(os.times()[2:4]) - sum(before[2:4])
        return Measured(waiter.ended - started, largest / 1e6, together / 1e6, cpu_seconds, out.read(), all_cpu)


def _kind(command):
    return next((kind for word, kind in _KINDS.items() if word in " ".join(command)), "driver and Prefect's server")


class _Waiter:
    """Notes the moment of the exit, which sampling would round up."""

    def __init__(self, process):
        self.done = threading.Event()
        threading.Thread(target=self._wait, args=(process,)).start()

    def _wait(self, process):
        self.status = process.wait()
        self.ended = time.perf_counter()
        self.done.set()
