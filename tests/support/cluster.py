"""A real Dask scheduler and its workers, on loopback."""

import sys

from support.processes import Background, free_port, until

DASK = [sys.executable, "-m", "dask"]
LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


class Dask:
    def __init__(self, stack):
        self.stack, self.port = stack, free_port()
        self.address = f"tcp://127.0.0.1:{self.port}"

    def scheduler(self):
        return self._start(["scheduler", "--port", self.port], "Scheduler at")

    def worker(self, cwd=None):
        return self._start(["worker", self.address, "--nthreads", 1, "--no-nanny"], "Registered to", cwd)

    def _start(self, arguments, ready, cwd=None):
        process = self.stack.enter_context(Background([*DASK, *arguments, *LOOPBACK], cwd))
        until(lambda: ready in process.err or process.poll() is not None)
        assert process.poll() is None, process.err
        return process
