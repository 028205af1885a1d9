"""Processes that a test starts, watches and ends."""

import contextlib
import os
import socket
import subprocess
import tempfile
import time

import psutil


def until(condition, seconds=180, pause=0.2):
    """The first true value of `condition`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still waiting after {seconds} s"
        time.sleep(pause)
    return value


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def alive(processes):
    def is_alive(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    return list(filter(is_alive, processes))


class Background(subprocess.Popen):
    """A command in its own process group. Leaving its `with` block kills it and all that it started."""

    def __init__(self, command, cwd=None, env=None):
        self._out, self._err = (tempfile.TemporaryFile("a+") for _ in range(2))  # noqa: SIM115
        super().__init__(
            list(map(str, command)),
            cwd=cwd,
            env=os.environ | (env or {}),
            stdin=subprocess.DEVNULL,
            stdout=self._out,
            stderr=self._err,
            start_new_session=True,
        )
        self._process = psutil.Process(self.pid)

    @property
    def out(self):
        return os.pread(self._out.fileno(), 1 << 24, 0).decode()

    @property
    def err(self):
        return os.pread(self._err.fileno(), 1 << 24, 0).decode()

    def family(self):
        try:
            return [self._process, *self._process.children(recursive=True)]
        except psutil.NoSuchProcess:
            return []

    def finish(self, seconds=300):
        assert self.wait(seconds) == 0, self.err
        return self.out

    def destroy(self):
        for process in self.family():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.wait()

    def __exit__(self, *_):
        self.destroy()
        print(self.err[-4000:])  # pytest shows it if the test failed
        self._out.close()
        self._err.close()


def workers_among(processes):
    """The local workers. Their parent has the same command line, and leads their session."""
    found = []
    for process in processes:
        with contextlib.suppress(psutil.Error, ProcessLookupError):
            if "tokenblend.executors.worker_process" in process.cmdline() and os.getsid(process.pid) != process.pid:
                found.append(process)
    return found
