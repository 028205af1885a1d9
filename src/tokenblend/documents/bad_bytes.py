"""Words the refusal of a source for its bad records: for their number, or for their size."""

from tokenblend.wording import counted, short_bytes

_LEAST_BAD_BYTES_SHARE = 0.01
_SLACK = 2
"""Broken lines may be longer than the average record without being holes."""


def too_many_bad_records(bad: int, among: str, tolerance: float, first: list[tuple[str, str]]) -> str:
    """Word the problem. `first` has the place and the reason of the first few."""
    first_reason = first[0][1]
    lacks_field = first_reason.startswith("no field") and "set `" not in first_reason
    fix = "Set `content_field`" if lacks_field else "Mend them"
    places = "".join(f"\n  {place}: {reason}" for place, reason in first)
    return (
        f"{counted(bad, 'bad record')} in {among} is over the tolerance of {tolerance:g}. "
        f"{fix}, or raise `max_bad_fraction` to skip them.{places}"
    )


def too_many_bad_bytes(bad_bytes: int, read_bytes: int, tolerance: float, holds_holes: bool = False) -> str | None:
    """Word the problem, if the lines that cannot be parsed are too large a part of what was read.

    A hole in a file is one bad line, however many records it has swallowed.
    """
    limit = max(_SLACK * tolerance, 0 if holds_holes else _LEAST_BAD_BYTES_SHARE)
    if bad_bytes <= limit * read_bytes:
        return None
    return (
        f"Bad records take up {short_bytes(bad_bytes)} of the {short_bytes(read_bytes)} read "
        f"({bad_bytes / read_bytes:.1%}), which is over the limit of {limit:.1%}: many records may be lost in them. "
        f"Copy or download the file again, or raise `max_bad_fraction` above {bad_bytes / read_bytes / _SLACK:.3g} "
        "to skip them."
    )
