"""Shows live progress on stderr: bars on a terminal, and elsewhere a line now and then."""

import contextlib
import datetime
import functools
import sys
import threading
import time
from collections.abc import Mapping

from tokenblend.background import alongside
from tokenblend.cli.output import printable
from tokenblend.run.progress import BUSY_STAGES, SourceProgress
from tokenblend.wording import counted, short_count, some_of

_FIRST_LINE_SECONDS, _LONGEST_PAUSE_SECONDS = 10, 300
_MOST_IN_A_LINE = 3
_NOT_READ = ("waiting", "reading", "tokenizing", "scoring", "failed")


def _stage(progress: SourceProgress) -> str:
    return "selected" if progress.stage == "tokenized" and not progress.has_tokenized else progress.stage


def _clock(seconds: float) -> str:
    return str(datetime.timedelta(seconds=round(seconds)))


def _detail(progress: SourceProgress) -> str:
    if progress.stage == "reading":
        return counted(progress.chunks, "cached chunk") if progress.chunks else ""
    detail = progress.describe_tokens() if progress.tokens or progress.stage in ("scoring", "annotating") else ""
    if progress.stage in ("tokenizing", "annotating") and (left := progress.seconds_left) is not None:
        detail += f", {short_count(progress.tokens_per_second)}/s, {_clock(left)} left"
    return detail


def _line(sources: Mapping[str, SourceProgress], seconds: float) -> str:
    busy = [
        f"{name}: {progress.stage}, {_detail(progress)}".rstrip(", ")
        for name, progress in sources.items()
        if progress.stage in BUSY_STAGES
    ]
    ready = sum(progress.stage not in _NOT_READ for progress in sources.values())
    failed = [name for name, progress in sources.items() if progress.stage == "failed"]
    parts = [f"{_clock(seconds)}  {ready:,} of {counted(len(sources), 'source')} read"]
    parts += [f"failed: {some_of(failed, _MOST_IN_A_LINE)}"] if failed else []
    return printable(" | ".join(parts + busy[:_MOST_IN_A_LINE]))


def _print_lines(sources: Mapping[str, SourceProgress], verbose: bool, done: threading.Event) -> None:
    """Print ever more rarely: a short run has no line, and an hour has twenty. `verbose` adds one for each step."""
    started, due, stages = time.monotonic(), float(_FIRST_LINE_SECONDS), ["waiting"] * len(sources)
    while not done.wait(0.25):
        seconds, before, stages = time.monotonic() - started, stages, [progress.stage for progress in sources.values()]
        if seconds >= due or (verbose and stages != before):
            print(_line(sources, seconds), file=sys.stderr, flush=True)
            due = seconds + min(max(_FIRST_LINE_SECONDS, seconds / 2), _LONGEST_PAUSE_SECONDS)


def _draw_bars(sources: Mapping[str, SourceProgress], done: threading.Event) -> None:
    from rich.console import Console
    from rich.live import Live
    from rich.progress_bar import ProgressBar
    from rich.table import Table
    from rich.text import Text

    console = Console(stderr=True, soft_wrap=True)  # or a note's path would be broken across lines

    def table() -> Table:
        grid = Table.grid(padding=(0, 2))
        fits = len(sources) < console.height - 2
        for name, progress in sources.items():
            if fits or progress.stage in BUSY_STAGES:
                bar = ProgressBar(total=1, completed=progress.fraction, width=24, pulse=progress.stage == "waiting")
                grid.add_row(Text(printable(name)), bar, Text(_stage(progress)), Text(_detail(progress)))
        return grid

    with Live(get_renderable=table, console=console, transient=True, redirect_stdout=False):
        done.wait()


def showing_progress(sources: Mapping[str, SourceProgress], verbose: bool) -> contextlib.AbstractContextManager[None]:
    if sys.stderr.isatty():
        return alongside(functools.partial(_draw_bars, sources))
    return alongside(functools.partial(_print_lines, sources, verbose))
