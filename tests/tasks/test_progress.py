"""What a run's log says of its progress, and how often."""

import itertools
import threading
from types import SimpleNamespace

import pytest

from tokenblend.limits import LIMITS
from tokenblend.run.progress import SourceProgress

pytestmark = pytest.mark.slow  # for importing Prefect


def test_a_line_counts_towards_the_cap_and_does_not_grow_with_the_sources():
    from tokenblend.tasks.progress import log_line

    sources = {f"s{number}": SourceProgress(cap_tokens=29_645) for number in range(1000)}
    for number in range(20):
        sources[f"s{number}"].advance(5_300_000, 0.5)
        sources[f"s{number}"].started -= 90
    lines = log_line(sources).splitlines()
    assert lines[0] == "s0: tokenizing, 50%, 14.8k of 29.6k tokens, 0:01:30 left"
    assert lines[8:] == ["Other sources: 12 tokenizing, 980 waiting"]


def test_a_run_of_ten_hours_reports_soon_and_then_every_five_minutes(monkeypatch):
    from tokenblend.tasks import progress

    source, logged, summaries, ended = SourceProgress(), [], [], threading.Event()
    seconds = itertools.count(0, 3)

    def tick():
        source.tokens = now = next(seconds)
        source.stage, source.fraction = "tokenizing", now / 1e9
        if now > 36_000:
            ended.set()
        return now

    monkeypatch.setattr(LIMITS, "progress_seconds", 0)
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=tick))
    monkeypatch.setattr(progress, "write_summary", lambda *_: summaries.append(source.tokens))
    logger = SimpleNamespace(info=lambda *_: logged.append(source.tokens))
    monkeypatch.setattr(progress, "get_run_logger", lambda: logger)
    with progress.showing_progress(None, "blend", {"web": source}):
        assert ended.wait(60)
    assert summaries == [0, *logged]
    assert logged[:2] == [3, 6] and sum(second <= 36_000 for second in logged) < 150
    assert max(later - earlier for earlier, later in itertools.pairwise(logged)) == 300
