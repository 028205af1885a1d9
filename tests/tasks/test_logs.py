import contextvars
import logging
import threading
from types import SimpleNamespace

import pytest


@pytest.mark.slow
def test_a_message_from_any_thread_is_logged_with_the_runs_settings(monkeypatch):
    from tokenblend.tasks import logs

    server, seen = contextvars.ContextVar("server", default=None), []
    monkeypatch.setattr(logs, "get_run_logger", lambda: SimpleNamespace(log=lambda *_: seen.append(server.get())))
    server.set("ours")
    with logs.logging_to_run():
        thread = threading.Thread(target=logging.getLogger("tokenblend").warning, args=["Waiting."])
        thread.start()
        thread.join()
    assert seen == ["ours"]
