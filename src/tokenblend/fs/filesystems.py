"""Opens fsspec file systems, and makes requests to them with retries and clear errors."""

import logging
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from tokenblend.errors import DataError, TokenblendError, TransientError, http_status, is_transient, redact
from tokenblend.limits import LIMITS

_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs", "az": "azure", "abfs": "azure", "abfss": "azure"}
_LONGEST_WAIT_SECONDS = 300
_ANONYMOUS = {"s3": "{anon: true}", "gcs": "{token: anon}", "azure": "{account_name: NAME, anon: true}"}
CONNECTIONS = 64
"""How many requests one process may have open to S3."""
T = TypeVar("T")


def is_local(url: str) -> bool:
    return "://" not in url


def protocol_of(url: str) -> str:
    return url.partition("://")[0] if "://" in url else "file"


def is_s3(url: str) -> bool:
    return _EXTRAS.get(protocol_of(url)) == "s3"


def is_object_store(url: str) -> bool:
    """Tell whether an upload to `url` appears whole or not at all."""
    return protocol_of(url) in _EXTRAS


def is_azure(url: str) -> bool:
    return _EXTRAS.get(protocol_of(url)) == "azure"


def filesystem(url: str, options: Mapping[str, Any] | None = None) -> tuple[Any, str]:
    """Return the file system of `url`, and the path within it."""
    from fsspec.core import url_to_fs

    options = _with_s3_defaults(options or {}) if is_s3(url) else options
    try:
        # The listing cache makes `exists` wrong in both directions.
        return url_to_fs(url, **{"use_listings_cache": False, **(options or {})})
    except ImportError as error:
        extra = _EXTRAS.get(protocol_of(url))
        fix = f"Install tokenblend with its `{extra}` extra." if extra else str(error)
        raise DataError(f"{redact(url)} needs a package that is not installed. {fix}") from None
    except ValueError as error:
        raise DataError(redact(f"Cannot open {url}: {error}. Check the URL.")) from None


def _with_s3_defaults(options: Mapping[str, Any]) -> dict[str, Any]:
    """Allow more than botocore's ten connections, and keep s3fs from asking for a size before each read."""
    from fsspec.config import conf

    chosen = {**conf.get("s3", {}), **conf.get("s3a", {}), **options}
    config = {"max_pool_connections": CONNECTIONS, **(chosen.get("config_kwargs") or {})}
    return {"max_concurrency": chosen.get("max_concurrency", 1), **options, "config_kwargs": config}


def with_retries(request: Callable[[], T], place: str = "the storage") -> T:
    """Repeat one idempotent request, so that a passing fault does not restart a whole stream."""
    import tenacity

    def wait_seconds(state: Any) -> float:
        usual = tenacity.wait_chain(*map(tenacity.wait_fixed, LIMITS.request_retry_seconds))(state)
        return max(usual, min(_asked_wait_seconds(state.outcome.exception()), _LONGEST_WAIT_SECONDS))

    def log(state: Any) -> None:
        message = f"A request to {redact(place)} failed: {_reason(state.outcome.exception())}."
        logging.getLogger("tokenblend").warning("%s Trying again in %g s.", message, state.upcoming_sleep)

    return tenacity.Retrying(
        retry=tenacity.retry_if_exception(is_transient),
        stop=tenacity.stop_after_attempt(len(LIMITS.request_retry_seconds) + 1),
        wait=wait_seconds,
        before_sleep=log,
        reraise=True,
    )(request)


def _reason(error: BaseException) -> str:
    return redact(str(error)).removesuffix(" Try again later.").rstrip(".") or type(error).__name__


def _asked_wait_seconds(error: BaseException) -> int:
    """Read the wait from Retry-After, or from the Hub's `RateLimit: "api";r=0;t=55`."""
    headers = getattr(getattr(error, "response", error), "headers", None) or {}
    asked = re.fullmatch(r"(\d+)", headers.get("Retry-After", ""))
    if not asked:
        asked = re.search(r"\br=0;\s*t=(\d+)", headers.get("RateLimit", ""))
    if asked:
        return int(asked[1])
    return _asked_wait_seconds(error.__cause__) if error.__cause__ else 0


def request_to(url: str, request: Callable[[], T], writes: bool = False) -> T:
    """Make a request with retries, and errors that name `url`. Reading a missing file raises FileNotFoundError."""
    try:
        return with_retries(request, url)
    except TokenblendError:
        raise
    except Exception as error:
        shown, reason = redact(url), _reason(error)
        if is_transient(error):
            raise TransientError(f"Cannot reach {shown}: {reason}. Try again later.") from None
        if isinstance(error, FileNotFoundError | NotADirectoryError) and not writes:
            raise
        if isinstance(error, PermissionError) or http_status(error) in (401, 403) or "Credentials" in repr(type(error)):
            public = not writes and _ANONYMOUS.get(_EXTRAS.get(protocol_of(url), ""))
            hint = f" For a source in a public bucket, add `storage_options: {public}`." if public else ""
            raise DataError(f"No access to {shown}: {reason}. Check the credentials.{hint}") from None
        if is_object_store(url) and (isinstance(error, FileNotFoundError) or http_status(error) == 404):
            reason = f"its bucket does not exist, or it was deleted meanwhile ({reason.splitlines()[0]})"
        action = "write" if writes else "read"
        raise DataError(f"Cannot {action} {shown}: {reason}. Check the URL and the storage's settings.") from None


def info_of(url: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """Describe a file. FileNotFoundError means only that it is missing; fsspec's HTTP raises it for any failure."""
    fs, path = filesystem(url, options)

    def request() -> dict[str, Any]:
        try:
            return fs.info(path)
        except FileNotFoundError as error:
            cause = error.__cause__
            if cause and protocol_of(url) in ("http", "https") and http_status(cause) not in (404, 410):
                raise cause from None
            raise

    return request_to(url, request)
