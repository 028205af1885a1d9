"""The errors that users see, and which failures are worth another try."""

import contextlib
import errno
import traceback
from collections.abc import Iterator
from typing import TYPE_CHECKING

from tokenblend.redaction import redact as redact
from tokenblend.redaction import redact_message

if TYPE_CHECKING:
    from tokenblend.results import BlendResult


class TokenblendError(Exception):
    """A failure whose message names the place and the fix."""

    trace: str | None = None
    """The traceback of where it first arose, which may be in a worker, without secrets. `explain` sets it."""


class BlendFileError(TokenblendError):
    """The blend file or the arguments are wrong."""


class BlendFailed(TokenblendError):
    """A source or a check failed. `result` says what each source did."""

    def __init__(self, result: "BlendResult") -> None:
        super().__init__(result)
        self.result = result

    def __str__(self) -> str:
        problems = [f"source {source.name}: {source.error}" for source in self.result.sources if source.error]
        return "\n".join([*problems, *filter(None, [self.result.error])])


class DataError(TokenblendError):
    """The input is at fault, so trying again cannot help."""


class TransientError(TokenblendError):
    """The same work could succeed next time."""


class Damaged(DataError):
    """Something that was stored is missing, or is not as it was written."""


class DamagedChunk(Damaged):
    """A chunk in the store is missing or fails its checksum."""


class Stopped(TokenblendError):
    """The run was interrupted or cancelled."""

    def __init__(self, message: str = "The run was stopped.") -> None:
        super().__init__(message)


# Matched by name, so that classifying an error imports none of the storage clients.
_NETWORK_ERRORS = {
    "ClientConnectionError",
    "ClientPayloadError",
    "ConnectionError",
    "HTTPClientError",
    "IncompleteRead",
    "IncompleteReadError",
    "ServiceRequestError",
    "ServiceResponseError",
    "TimeoutError",
    "TransientError",
    "TransportError",
    "gaierror",
}
_DISK_FIXES = {
    errno.ENOSPC: "Free some space (`tokenblend gc` can help), then run again; finished work is kept.",
    errno.EDQUOT: "Free some space (`tokenblend gc` can help), then run again; finished work is kept.",
    errno.EROFS: "Choose a writable place with --store or --output-dir.",
    errno.EACCES: "Check its permissions, or choose another place with --store or --output-dir. To share a store, "
    "its owner makes it the group's: `chgrp -R GROUP`, `chmod -R g+rwX`, and `chmod g+s` on every folder.",
}


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def http_status(error: BaseException) -> int | None:
    response = getattr(error, "response", None)
    if isinstance(response, dict):  # botocore
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    # One at a time: aiohttp has `status`, and warns of `code`.
    places = ((response, "status_code"), (error, "status"), (error, "code"))
    statuses = (getattr(owner, name, None) for owner, name in places)
    return next((status for status in statuses if isinstance(status, int)), None)


def is_transient(error: BaseException) -> bool:
    if isinstance(error, TokenblendError):
        return isinstance(error, TransientError)
    for cause in _causes(error):
        status = http_status(cause) or 0
        if status in (408, 429) or 500 <= status < 600 or getattr(cause, "errno", None) in (errno.ESTALE, errno.EIO):
            return True
        if _NETWORK_ERRORS.intersection(kind.__name__ for kind in type(cause).__mro__):
            return True
    return False


def explain(error: BaseException) -> TokenblendError:
    """Turn any exception into one of ours: free of secrets, safe to pickle, and transient if its cause was."""
    if isinstance(error, BlendFailed):
        return error
    if isinstance(error, ExceptionGroup):  # its own message only counts them
        return explain(error.exceptions[0])
    if isinstance(error, TokenblendError):
        explained = type(error)(redact_message(str(error)))
    elif isinstance(error, OSError) and error.errno in _DISK_FIXES:
        place = f"{redact(str(error.filename))}: " if error.filename else ""
        explained = TokenblendError(redact_message(f"{place}{error.strerror}. {_DISK_FIXES[error.errno]}"))
    else:
        kind = TransientError if is_transient(error) else TokenblendError
        explained = kind(redact_message(f"{type(error).__name__}: {error}"))
    explained.trace = getattr(error, "trace", None) or redact_message("".join(traceback.format_exception(error)))
    return explained.with_traceback(error.__traceback__)


@contextlib.contextmanager
def explaining() -> Iterator[None]:
    """Raise any error of the block as `explain` gives it. Its cause may hold secrets, so only its trace is kept."""
    try:
        yield
    except Exception as error:
        raise explain(error) from None
