"""Starting the embedded server as a fork, so that it and the run pay for one import of Prefect between them."""

import gc
import os
import signal
import sys
import threading
import traceback
from typing import IO, NoReturn

from tokenblend.background import is_safe_to_fork, paused_threads
from tokenblend.flows.server.importing import importing_prefect


class Forked:
    """A child process, with as much of `subprocess.Popen` as the server needs."""

    def __init__(self, pid: int, stdin: IO[bytes]) -> None:
        self._pid, self.stdin = pid, stdin
        self._status: int | None = None

    def poll(self, options: int = os.WNOHANG) -> int | None:
        try:
            if self._status is None and (ended := os.waitpid(self._pid, options))[0]:
                self._status = ended[1]
        except ChildProcessError:  # where SIGCHLD is ignored, an ended child leaves no status
            self._status = 0
        return self._status

    def wait(self) -> None:
        self.poll(options=0)

    def kill(self) -> None:
        if self.poll() is None:
            os.kill(self._pid, signal.SIGKILL)


def fork_server(arguments: list[str], environment: dict[str, str], log: IO[bytes]) -> Forked | None:
    """Start the server. None means that this process has other threads, or has used Prefect, and so cannot fork."""
    with paused_threads():
        if threading.active_count() > 1 or "prefect" in sys.modules:
            return None
        with importing_prefect():
            import fastapi  # noqa: F401
            import prefect  # noqa: F401

            if not is_safe_to_fork():
                return None
            theirs, ours = os.pipe()
            gc.freeze()  # or each process's collector would touch, and so copy, every shared page
            if not (pid := os.fork()):
                _serve(arguments, environment, (theirs, log.fileno(), log.fileno()), ours)
    os.close(theirs)
    return Forked(pid, open(ours, "wb"))


def _serve(arguments: list[str], environment: dict[str, str], streams: tuple[int, ...], parents_end: int) -> NoReturn:
    """Become what `python -m tokenblend.flows.server.process` is."""
    try:
        os.close(parents_end)
        os.setsid()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        for number, stream in enumerate(streams):
            os.dup2(stream, number)
        os.environ |= environment
        from tokenblend.flows.server.process import main

        main(*arguments)
    except BaseException:
        traceback.print_exc()
        sys.stderr.flush()
    finally:
        os._exit(1)  # or it would go on with its parent's run
