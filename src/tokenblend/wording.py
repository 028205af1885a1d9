"""Words names, counts and sizes for messages."""

import difflib
from collections.abc import Iterable

NOTABLE_EPOCHS = 1.05
"""Above this, messages and the report say that a source repeats."""

_MOST_LISTED, _MOST_SUGGESTED = 10, 3
_REASON_CHARS = 500
_ALIKE, _AS_GOOD = 0.65, 0.05


def did_you_mean(word: str, choices: Iterable[str], noun: str) -> str:
    """Suggest what is much like the word. If nothing is, list the choices, or the nearest of many."""
    likeness = {choice: _likeness(word, choice) for choice in choices}
    nearest = sorted(likeness, key=lambda choice: -likeness[choice])[:_MOST_SUGGESTED]
    alike = [choice for choice in nearest if likeness[choice] >= max(_ALIKE, likeness[nearest[0]] - _AS_GOOD)]
    if alike:
        return legible(f"Did you mean `{'` or `'.join(alike)}`?")
    if len(likeness) > _MOST_LISTED:
        return f"Of the {len(likeness):,} {noun}, the nearest are: {some_of(nearest)}."
    return f"The {noun} are: {some_of(likeness, _MOST_LISTED)}." if likeness else f"There are no {noun}."


def _likeness(word: str, choice: str) -> float:
    word, choice = (text.lower().replace("-", "_").lstrip("_") for text in (word, choice))
    ratio = difflib.SequenceMatcher(None, choice, word).ratio()
    is_part = word in choice.split("_")  # as `tokens` is of `target_tokens`, whose letters are mostly others
    return max(ratio, 0.75 + ratio / 10) if is_part else ratio


def other_field(missing: str, content_field: str | None) -> str:
    """Say how to read one of the fields that a message has listed, in place of one that is missing."""
    if missing == content_field:
        return "Set `content_field` to one of them"
    return f"Replace `{missing}` in the blend file with one of them"


def as_reason(error: BaseException) -> str:
    """Quote an error of a user's template or function, which may hold a whole record. A cut is marked."""
    text = str(error)
    return text if len(text) <= _REASON_CHARS else f"{text[:_REASON_CHARS].rsplit(' ', 1)[0]} [...]"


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
