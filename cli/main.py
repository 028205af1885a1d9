"""The entry point: exit statuses, signals, and errors without tracebacks."""

import contextlib
import gc
import importlib
import logging
import os
import signal
import sys
from collections.abc import Iterator, Sequence

from tokenblend.cli.arguments import build_parser, parse_arguments
from tokenblend.errors import BlendFileError, explain
from tokenblend.fs.stopping import raise_if_signalled, set_signalled

# Imported on use, so that `--help` and a mistake cost nothing.
_MODULES = {
    "init": "init",
    "run": "prepare",
    "sweep": "prepare",
    "plan": "prepare",
    "tokenize": "prepare",
    "annotate": "prepare",
    "merge": "maintain",
    "verify": "examine",
    "inspect": "examine",
    "trace": "trace",
    "diff": "diff",
    "fit": "fit",
    "copy": "hand_over",
    "args": "hand_over",
    "gc": "maintain",
    "serve": "service",
    "deploy": "service",
}


class _Terminated(KeyboardInterrupt):
    pass


def _terminate(*_: object) -> None:
    set_signalled(stop := _Terminated())
    raise stop


def _interrupt(*_: object) -> None:
    """Stop in good order. That waits for requests in progress, so a second Ctrl-C ends the process at once."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    set_signalled(stop := KeyboardInterrupt())
    raise stop


class _LogToTerminal(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from tokenblend.cli.output import tell

        tell("trace" if record.levelno == logging.DEBUG else "note", [record.getMessage()])


@contextlib.contextmanager
def _as_command(verbose: bool) -> Iterator[None]:
    """Take over the signals, and show retries, waits and repairs; with `verbose`, also where errors arose."""
    logger, handler = logging.getLogger("tokenblend"), _LogToTerminal()
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG if verbose else logging.INFO)
    logger.propagate = False  # Prefect puts a handler of its own on the root
    before = {signal.SIGTERM: signal.signal(signal.SIGTERM, _terminate)}
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:  # a shell's background job ignores it
        before[signal.SIGINT] = signal.signal(signal.SIGINT, _interrupt)
    try:
        yield
    except Exception:
        raise_if_signalled()
        raise
    finally:
        for sign, handled_by in before.items():
            signal.signal(sign, handled_by)
        set_signalled(None)
        logger.removeHandler(handler)
        logger.propagate = True


def _fail(message: str, words: Sequence[str], prefix: str = "") -> None:
    """`words` are searched, since the mistake may be one that kept them from being parsed."""
    from tokenblend.cli.output import print_json, printable

    print(prefix + printable(message), file=sys.stderr)
    if "--json" in words:
        print_json({"status": "failed", "error": message})


def main(argv: Sequence[str] | None = None) -> int:
    words, verbose = sys.argv[1:] if argv is None else argv, False
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy would start a thread per CPU, and none is used
    gc.set_threshold(50_000)  # imports make many objects and no garbage
    try:
        arguments = parse_arguments(words)
        if arguments.version:
            from importlib.metadata import version

            print(f"tokenblend {version('tokenblend')}")
            return 0
        if not arguments.command:
            build_parser().print_help(sys.stderr)
            return 2
        verbose = arguments.verbose
        with _as_command(verbose):
            module = importlib.import_module(f"tokenblend.cli.{_MODULES[arguments.command]}")
            return getattr(module, arguments.command)(arguments)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except Exception as error:
        from tokenblend.cli.output import printable

        if verbose:
            print(printable(explain(error).trace or ""), file=sys.stderr)
        _fail(str(explain(error)), words, "error: ")
        return 2 if isinstance(error, BlendFileError) else 1
    except BaseException as stop:
        if isinstance(stop, SystemExit):
            raise
        _fail("Stopped. Finished work is kept: run the same command to go on.", words)
        return 130 if type(stop) is KeyboardInterrupt else 143
    finally:
        gc.freeze()  # at exit, Python would spend half a second collecting what Prefect imported


if __name__ == "__main__":
    sys.exit(main())
