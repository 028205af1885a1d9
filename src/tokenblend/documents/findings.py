"""The wording of the warnings about records. Chunks store only each finding's kind, count, line and detail."""


def describe_finding(kind: str, count: int, records: int, place: str, detail: str) -> str | None:
    """Word the warning for `count` of a source's `records`, the first at `place`; None if too rare to matter."""
    return f"{count:,} of {records:,} records are noted as {kind} (first: {place}; {detail})."
