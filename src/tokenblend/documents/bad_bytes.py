"""Weighs damage by its size. A hole in a file is one bad line, however many records it has swallowed."""

import msgspec

from tokenblend.documents.records import parse_records, split_lines
from tokenblend.store.chunks import Tally
from tokenblend.wording import short_bytes

_LEAST_LIMIT = 0.01
_SLACK = 2
"""Broken lines may be longer than the average record without being holes."""
_ZEROS = rb"\u0000" * 64


def too_many_bad_bytes(bad_bytes: int, read_bytes: int, tolerance: float, holds_holes: bool = False) -> str | None:
    """Word the problem, if the lines that cannot be parsed are too large a part of what was read."""
    limit = max(_SLACK * tolerance, 0 if holds_holes else _LEAST_LIMIT)
    if bad_bytes <= limit * read_bytes:
        return None
    return (
        f"Bad records take up {short_bytes(bad_bytes)} of the {short_bytes(read_bytes)} read "
        f"({bad_bytes / read_bytes:.1%}), which is over the limit of {limit:.1%}: many records may be lost in them. "
        f"Copy or download the file again, or raise `max_bad_fraction` above {bad_bytes / read_bytes / _SLACK:.3g} "
        "to skip them."
    )


def weigh_lines(data: bytes) -> Tally:
    """Find a segment's lines that cannot be parsed, without making documents of the others."""
    tally = Tally(size_bytes=len(data))
    try:
        msgspec.json.Decoder(msgspec.Raw).decode_lines(data)
    except (ValueError, RecursionError):
        parse_records(split_lines(data), True, (), tally, takes_bare=True)
    return tally


def note_zeros(data: bytes, tally: Tally) -> None:
    """Note records with a run of NUL characters, as a file has that was converted from one with a hole."""
    line = end = 0
    while (start := data.find(_ZEROS, end)) >= 0:
        line += data.count(b"\n", end, start)
        tally.note("zeros", line)
        end = data.find(b"\n", start) % (len(data) + 1)  # the last line may have no end
