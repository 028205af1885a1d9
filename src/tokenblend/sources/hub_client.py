"""Makes calls to the Hub time out, wait aloud, end with the run, and keep signed URLs out of logs."""

import logging
from collections.abc import Callable
from typing import Any, TypeVar

from tokenblend.errors import redact
from tokenblend.fs.filesystems import with_retries
from tokenblend.fs.stopping import in_stoppable_call, raise_if_left, stoppable
from tokenblend.limits import LIMITS

ONE_THREAD: dict[str, Any] = {"max_workers": 1}
"""For `HfFileSystem`. Listing in parallel costs more API calls, in threads that keep a stopped process from ending."""
_LOGGERS_OF_URLS = ("httpx", "httpcore.http11", "httpx2", "httpcore2.http11")  # of `huggingface_hub` 1 and 2
T = TypeVar("T")


def call_hub(request: Callable[[], T], gives_up: Callable[[Exception], bool] = lambda _: False) -> T:
    """Make a request with retries, but none after an error for which `gives_up` holds. A stopped run does not wait."""

    def attempt() -> T | Exception:
        try:
            return request()
        except Exception as error:
            if gives_up(error):
                return error
            raise

    if isinstance(answer := stoppable_call(lambda: with_retries(attempt, "the Hub")), Exception):
        raise answer
    return answer


def stoppable_call(request: Callable[[], T]) -> T:
    """Make a call that uses the Hub, and has retries of its own or needs none."""
    session()
    # The client replaces its session after a failed connection, and the new one needs the hook too.
    return stoppable(request, meanwhile=session)


def session() -> Any:
    """Give the session that `huggingface_hub`, `datasets` and `transformers` share."""
    from huggingface_hub import get_session

    client = get_session()
    if _before_request not in client.event_hooks["request"]:
        client.event_hooks["request"].append(_before_request)
        for name in (*_LOGGERS_OF_URLS, get_session.__module__):
            logging.getLogger(name).addFilter(_as_our_log)
    return client


def _before_request(request: Any) -> None:
    raise_if_left()
    # The client lists a tree with no timeout, and has no setting for one.
    timeouts = request.extensions.get("timeout", {})
    request.extensions["timeout"] = timeouts | {
        kind: timeouts.get(kind) or LIMITS.hub_timeout_seconds for kind in ("connect", "read")
    }


def _as_our_log(record: logging.LogRecord) -> bool:
    """Hide signatures, and show the client's own retries and waits where ours are shown."""
    record.msg, record.args = redact(record.getMessage()), ()
    if is_ours := record.levelno >= logging.WARNING and in_stoppable_call():
        logging.getLogger("tokenblend").warning("The Hub: %s", record.msg)
    return not is_ours
