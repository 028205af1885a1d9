"""Turns the failures of `huggingface_hub` and `datasets` into errors that a user can act on."""

import contextlib
from collections.abc import Iterator

from tokenblend.errors import DataError, TokenblendError, TransientError, http_status, is_transient, redact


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
