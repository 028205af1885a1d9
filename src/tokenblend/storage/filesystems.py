"""Opening an fsspec file system with the settings that keep its answers true."""

import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from tokenblend.errors import DataError, is_transient, redact

_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs", "az": "azure", "abfs": "azure", "abfss": "azure"}
_RETRY_DELAYS_SECONDS = (0.2, 1.0, 3.0)
T = TypeVar("T")


def is_local(url: str) -> bool:
    return "://" not in url


def protocol_of(url: str) -> str:
    return url.partition("://")[0] if "://" in url else "file"


def is_object_store(url: str) -> bool:
    """Whether an upload to `url` appears whole or not at all."""
    return protocol_of(url) in _EXTRAS


def filesystem(url: str, options: Mapping[str, Any] | None = None) -> tuple[Any, str]:
    """The file system of `url`, and the path within it."""
    from fsspec.core import url_to_fs

    try:
        # The listing cache makes `exists` wrong in both directions.
        return url_to_fs(url, **{"use_listings_cache": False, **(options or {})})
    except ImportError as error:
        extra = _EXTRAS.get(protocol_of(url))
        fix = f"Install tokenblend with its `{extra}` extra." if extra else str(error)
        raise DataError(f"{redact(url)} needs a package that is not installed. {fix}") from None
    except ValueError as error:
        raise DataError(redact(f"Cannot open {url}: {error}. Check the URL.")) from None


def with_retries(request: Callable[[], T]) -> T:
    """Repeat one idempotent request, so that a passing fault does not restart a whole stream."""
    for delay in _RETRY_DELAYS_SECONDS:
        try:
            return request()
        except Exception as error:
            if not is_transient(error):
                raise
            asked = str(getattr(getattr(error, "response", None), "headers", {}).get("retry-after", ""))
            time.sleep(max(delay, min(int(asked), 300)) if asked.isdigit() else delay)
    return request()
