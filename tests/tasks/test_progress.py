"""The progress cards, as the requests that they make."""

import time

import pytest

from tokenblend.limits import LIMITS
from tokenblend.run.progress import SourceProgress

pytestmark = pytest.mark.slow  # for importing Prefect


def test_a_card_counts_towards_the_cap_and_puts_the_name_last():
    from tokenblend.tasks.progress import describe

    progress = SourceProgress(cap_tokens=29_645)
    progress.advance(5_300_000, 0.5)
    assert describe("news", progress) == "50% · 14.8k of 29.6k tokens · tokenizing · `news`"


def test_the_rate_of_requests_does_not_grow_with_the_sources(monkeypatch):
    from tokenblend.tasks import progress as cards

    requests, sources = [], {str(number): SourceProgress() for number in range(16)}
    for name in ("create_progress_artifact", "update_progress_artifact"):
        monkeypatch.setattr(cards, name, lambda *arguments: requests.append(arguments) or len(requests))
    monkeypatch.setattr(cards, "delete_artifacts", lambda ids: None)
    assert 60 / LIMITS.progress_request_seconds <= 400 / 3
    monkeypatch.setattr(LIMITS, "progress_request_seconds", 0.01)
    started = time.monotonic()
    with cards.showing_progress("blend", sources):
        while len(requests) < 48:
            for source in sources.values():
                source.advance(1000, 0.001)
            time.sleep(0.002)
    assert len(requests) <= (time.monotonic() - started) / 0.01
    assert {request[0] for request in requests[16:]} == set(range(1, 17))  # every card has its turn
