"""The entry point: exit statuses, signals, and errors without tracebacks."""

import gc
import importlib
import os
import signal
import sys
import traceback
from collections.abc import Sequence

from tokenblend.cli.arguments import build_parser
from tokenblend.errors import BlendFileError, explain, redact

# Imported on use, so that `--help` and a mistake cost nothing.
_MODULES = {
    "run": "prepare",
    "plan": "prepare",
    "tokenize": "prepare",
    "merge": "maintain",
    "verify": "examine",
    "inspect": "examine",
    "gc": "maintain",
    "serve": "service",
    "deploy": "service",
}


class _Terminated(KeyboardInterrupt):
    pass


def _terminate(*_: object) -> None:
    raise _Terminated


def main(argv: Sequence[str] | None = None) -> int:
    parser = build_parser()
    arguments = parser.parse_args(argv)
    if arguments.version:
        from importlib.metadata import version

        print(f"tokenblend {version('tokenblend')}")
        return 0
    if not arguments.command:
        parser.print_help(sys.stderr)
        return 2
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy would start a thread per CPU, and none is used
    gc.set_threshold(50_000)  # imports make many objects and no garbage
    handler = signal.signal(signal.SIGTERM, _terminate)
    try:
        return getattr(importlib.import_module(f"tokenblend.cli.{_MODULES[arguments.command]}"), arguments.command)(
            arguments
        )
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except Exception as error:
        from tokenblend.cli.output import printable

        if arguments.verbose:
            print(redact(traceback.format_exc()), file=sys.stderr)
        print(f"error: {printable(str(explain(error)))}", file=sys.stderr)
        return 2 if isinstance(error, BlendFileError) else 1
    except BaseException as stop:
        if isinstance(stop, SystemExit):
            raise
        print("Stopped. Finished work is kept: run the same command to go on.", file=sys.stderr)
        return 130 if type(stop) is KeyboardInterrupt else 143
    finally:
        signal.signal(signal.SIGTERM, handler)
        gc.freeze()  # at exit, Python would spend half a second collecting what Prefect imported


if __name__ == "__main__":
    sys.exit(main())
