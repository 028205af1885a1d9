"""Words names, counts and sizes for messages."""

import difflib
from collections.abc import Iterable

NOTABLE_EPOCHS = 1.05
"""Above this, messages and the report say that a source repeats."""


def did_you_mean(word: str, choices: Iterable[str], noun: str) -> str:
    known = list(choices)
    if close := difflib.get_close_matches(word.lower().replace("-", "_"), known, n=1, cutoff=0.65):
        return f"Did you mean `{close[0]}`?"
    return f"The {noun} are: {some_of(known, 40)}."


def other_field(missing: str, content_field: str | None) -> str:
    """Say how to read one of the fields that a message has listed, in place of one that is missing."""
    if missing == content_field:
        return "Set `content_field` to one of them"
    return f"Replace `{missing}` in the blend file with one of them"


def some_of(names: Iterable[str], most: int = 5) -> str:
    names = list(names)
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return legible(", ".join(names[:most])) + more


def legible(path: str) -> str:
    """Make a file's name valid text, even if it is in another encoding than UTF-8."""
    return path.encode(errors="backslashreplace").decode()


def short_count(count: float) -> str:
    """Shorten a count as blend files spell it, such as 1.5B. humanize would say "1.5 billion" or "1.5 G"."""
    for size, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if count >= size:
            return f"{count / size:.1f}{suffix}"
    return f"{count:.0f}"


def short_bytes(count: float) -> str:
    from humanize import naturalsize

    return naturalsize(count)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
