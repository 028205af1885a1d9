"""Calls the Hub and `datasets`: with timeouts, stoppable, without signed URLs in logs, and with errors to act on."""

import contextlib
import logging
import tempfile
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from tokenblend.errors import DataError, TokenblendError, TransientError, http_status, is_transient, redact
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

    answer = stoppable_call(lambda: with_retries(attempt, "the Hub"))
    if isinstance(answer, Exception):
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
    is_ours = record.levelno >= logging.WARNING and in_stoppable_call()
    if is_ours:
        logging.getLogger("tokenblend").warning("The Hub: %s", record.msg)
    return not is_ours


@contextlib.contextmanager
def naming_faults(dataset: str, what: str, fix: str) -> Iterator[None]:
    """Explain any failure in the block. `dataset` is a Hub id or a folder; `what` and `fix` are the last resort."""
    try:
        yield
    except TokenblendError:
        raise
    except Exception as error:
        chain = list(_chain(error))
        passing = next(filter(is_transient, reversed(chain)), None)
        if dataset.startswith("/"):
            if passing or (isinstance(error, OSError) and error.errno):
                raise
        elif refusal := _refusal(dataset, chain):
            raise DataError(refusal) from None
        elif passing:
            limited = http_status(passing) == 429
            why = "is limiting our requests (HF_TOKEN raises the limit)" if limited else "cannot be reached"
            raise TransientError(f"The Hub {why} for {dataset}: {_first_line(passing)}. Try again later.") from passing
        elif any(http_status(cause) in (401, 403) for cause in chain):
            fix = "Check that HF_TOKEN is valid and may read it."
        raise DataError(f"{what}: {_first_line(error)}. {fix}") from None


def has_stalled(error: BaseException) -> bool:
    return any(type(cause).__name__ == "ReadTimeout" for cause in _chain(error))


def is_unanswered(error: BaseException) -> bool:
    return not any(map(http_status, _chain(error)))


def plan_limit(what: str) -> str:
    """Explain a 402."""
    return (
        f"The Hub refuses to send {what}: an account has reached a download or storage limit of its plan (402 Payment "
        "Required). See the billing settings of yours, or ask the repository's owner."
    )


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    """Yield the causes, suppressed ones too: `datasets` turns a rate limit into a bare FileNotFoundError."""
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def _first_line(error: BaseException) -> str:
    return redact(str(error)).strip().partition("\n")[0].rstrip(".") or type(error).__name__


def _refusal(repo: str, chain: list[BaseException]) -> str | None:
    kinds = {type(error).__name__ for error in chain}
    if "EgressLimitError" in kinds or any(http_status(error) == 402 for error in chain):
        return plan_limit(repo)
    if "DisabledRepoError" in kinds:
        return f"The Hub has disabled {repo}. Use another dataset."
    if "GatedRepoError" in kinds or ("DatasetNotFoundError" in kinds and "is a gated" in str(chain[0])):
        return f"{repo} is gated. Accept its terms at https://huggingface.co/datasets/{repo}, then set HF_TOKEN."
    if "RevisionNotFoundError" in kinds:
        return f"{repo} has no such revision. Check `revision`."
    if kinds & {"RepositoryNotFoundError", "DatasetNotFoundError", "HFValidationError"}:
        return f"The dataset {repo} was not found on the Hub. Check `hf_dataset`; if it is private, set HF_TOKEN."
    if "OfflineModeIsEnabled" in kinds:
        return f"The store lacks what this blend needs of {repo}, and the Hub is switched off. Unset HF_HUB_OFFLINE."
    return None


def quiet_datasets() -> Any:
    import datasets

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    datasets.disable_progress_bars()
    return datasets


@contextlib.contextmanager
def loading_arguments(dataset: str, commit: str | None) -> Iterator[dict[str, Any]]:
    """Yield arguments with which `datasets` can load nothing but this commit.

    Left alone, it prefers a local folder named like the repository, and when a request fails it silently takes
    whichever version its cache holds.
    """
    if commit:
        session()  # gives its requests a timeout
    with tempfile.TemporaryDirectory(prefix="tokenblend-") as empty:
        yield {
            "path": f"hf://datasets/{dataset}" if commit else dataset,
            "revision": commit,
            "cache_dir": empty,
            "storage_options": {"hf": dict(ONE_THREAD)},
        }
