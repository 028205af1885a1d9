"""Shows live progress on stderr: bars on a terminal, plain lines elsewhere."""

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
from tokenblend.wording import counted, short_count

_LINE_EVERY_SECONDS = 10


def _stage(progress: SourceProgress) -> str:
    return "selected" if progress.stage == "tokenized" and not progress.has_tokenized else progress.stage


def _detail(progress: SourceProgress) -> str:
    if progress.stage == "reading":
        return counted(progress.chunks, "cached chunk") if progress.chunks else ""
    detail = progress.describe_tokens() if progress.tokens or progress.stage in ("scoring", "annotating") else ""
    if progress.stage in ("tokenizing", "annotating") and (left := progress.seconds_left) is not None:
        detail += f", {short_count(progress.tokens_per_second)}/s, {datetime.timedelta(seconds=round(left))} left"
    return detail


def _print_lines(
    sources: Mapping[str, SourceProgress], shown: dict[str, tuple[str, int, float]], done: threading.Event
) -> None:
    """Print what has changed. `shown` has each source's last line: its stage, its count and its time."""
    while True:
        is_last = done.wait(0.25)
        for name, progress in sources.items():
            stage, shown_count, at = shown[name]
            count = progress.tokens + progress.scored
            is_due = count != shown_count and (not shown_count or time.monotonic() - at > _LINE_EVERY_SECONDS)
            if progress.stage != stage or is_due:
                print(
                    printable(f"{name}: {_stage(progress)}, {_detail(progress)}".rstrip(", ")),
                    file=sys.stderr,
                    flush=True,
                )
                shown[name] = (progress.stage, count, time.monotonic())
        if is_last:
            return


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


def showing_progress(sources: Mapping[str, SourceProgress]) -> contextlib.AbstractContextManager[None]:
    if sys.stderr.isatty():
        return alongside(functools.partial(_draw_bars, sources))
    return alongside(functools.partial(_print_lines, sources, dict.fromkeys(sources, ("waiting", 0, 0.0))))
