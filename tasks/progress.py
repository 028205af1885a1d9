"""How far a run is, in its summary and in its log. Of the two, only the log refreshes in an open page."""

import contextlib
import datetime
import threading
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from uuid import UUID

from prefect import get_run_logger

from tokenblend.background import alongside
from tokenblend.limits import LIMITS
from tokenblend.run.progress import BUSY_STAGES, SourceProgress
from tokenblend.tasks.artifacts import RUNNING, as_table, end_summary, write_summary

_MOST_IN_A_LINE = 8
_LONGEST_PAUSE_SECONDS = 300


def _how_far(source: SourceProgress) -> str:
    if source.stage in ("waiting", "failed", "skipped"):
        return ""
    if source.stage not in ("reading", "tokenizing", "annotating"):
        return source.describe_tokens()
    left = source.seconds_left
    return f"{source.fraction:.0%}, {source.describe_tokens()}" + (
        f", {datetime.timedelta(seconds=round(left))} left" if left else ""
    )


def log_line(sources: Mapping[str, SourceProgress]) -> str:
    """Describe the first few sources at work, and count the others by stage."""
    busy = [name for name, source in sources.items() if source.stage in BUSY_STAGES][:_MOST_IN_A_LINE]
    others = Counter(source.stage for name, source in sources.items() if name not in busy)
    lines = [f"{name}: {sources[name].stage}, {_how_far(sources[name])}" for name in busy]
    if others:
        counts = ", ".join(f"{count:,} {stage}" for stage, count in others.items())
        lines.append(f"{'Other sources' if busy else 'Sources'}: {counts}")
    return "\n".join(lines)


def _summary(sources: Mapping[str, SourceProgress]) -> str:
    rows = {
        name: {"Status": source.stage, "Progress": _how_far(source)}
        for name, source in sorted(sources.items(), key=lambda item: item[1].stage not in (*BUSY_STAGES, "failed"))
    }
    return f"{RUNNING} At {datetime.datetime.now(datetime.UTC):%Y-%m-%d %H:%M:%S} UTC:\n\n{as_table(rows)}"


@contextlib.contextmanager
def showing_progress(run_id: UUID, blend: str, sources: Mapping[str, SourceProgress]) -> Iterator[None]:
    """Report during the block, less often as the run goes on: the server keeps a line and an event of each report."""
    logger = get_run_logger()

    def keep_up(done: threading.Event) -> None:
        started = due = time.monotonic()
        logged = log_line(sources)
        write_summary(run_id, blend, _summary(sources))
        while not done.wait(LIMITS.progress_seconds):
            if (now := time.monotonic()) >= due and (line := log_line(sources)) != logged:
                logger.info("%s", line)
                write_summary(run_id, blend, _summary(sources))
                logged, due = line, now + min((now - started) / 5, _LONGEST_PAUSE_SECONDS)

    try:
        with alongside(keep_up):
            yield
    except BaseException:
        end_summary(run_id, "Stopped")
        raise
