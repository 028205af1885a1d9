"""The limits on a blend's size. Aliases and `each` can make a few lines describe more than a machine holds."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from tokenblend.errors import BlendFileError
from tokenblend.spec.mistakes import dotted
from tokenblend.spec.model import Blend, Entry
from tokenblend.spec.yaml_text import MOST_DEPTH, Place

MOST_SOURCES = 10_000

MOST_BASES = 32

MOST_WEIGHTS = 1_000_000
"""In a sweep: its variants times its sources."""

_MOST_VALUES = 1_000_000

_MOST_CHARACTERS = 32_000_000
"""These two hold for a mapping, and for what `each` makes."""


def _values(value: Any, place: Place = ()) -> Iterator[tuple[Place, Any]]:
    """Yield everything in plain data, keys included, as often as it occurs."""
    yield place, value
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield place, key
            yield from _values(item, (*place, key))
    elif isinstance(value, list | tuple):
        for number, item in enumerate(value):
            yield from _values(item, (*place, number))


def check_mapping(data: Mapping[str, Any], name: str) -> None:
    """Check a caller's mapping before it is copied. Like aliases, its parts may refer to each other."""
    characters = 0
    for count, (place, value) in enumerate(_values(data)):
        characters += len(value) if isinstance(value, str) else 0
        if len(place) > MOST_DEPTH:
            raise BlendFileError(
                f"{name}: `{place[0]}` nests over {MOST_DEPTH} levels deep, or contains itself. Flatten it."
            )
        if count > _MOST_VALUES or characters > _MOST_CHARACTERS:
            raise BlendFileError(
                f"{name}: `{dotted(place[:2])}` takes it over {_MOST_VALUES:,} values or {_MOST_CHARACTERS:,} "
                "characters. Name many files by a glob, and keep long lists of ids and templates in files."
            )


def _leaves(entries: Sequence[Entry], place: Place) -> Iterator[tuple[Entry, Place]]:
    for number, entry in enumerate(entries):
        yield from _leaves(entry.sources, (*place, number, "sources")) if entry.sources else [(entry, (*place, number))]


def check_sources(blend: Blend, locate: Callable[[Place], str]) -> None:
    """Count what `each` would make, without making it."""
    sources = values = characters = 0
    for entry, place in (*_leaves(blend.sources, ("sources",)), *_leaves(blend.decontaminate, ("decontaminate",))):
        if (sources := sources + len(entry.each or [entry])) > MOST_SOURCES:
            raise BlendFileError(
                f"{locate(place)}: `{dotted(place)}` takes the blend over {MOST_SOURCES:,} sources. Let one source "
                "read many files, with a glob or a list as its `path`."
            )
        if not entry.each:
            continue
        repeated = [value for _, value in _values(entry.model_dump(exclude_unset=True, exclude={"each"}))]
        text = "".join(value for value in repeated if isinstance(value, str))
        values += len(repeated) * len(entry.each)
        characters += len(text) * len(entry.each) + text.count("{each}") * sum(map(len, entry.each))
        if values > _MOST_VALUES or characters > _MOST_CHARACTERS:
            raise BlendFileError(
                f"{locate((*place, 'each'))}: `{dotted(place)}.each` repeats its entry to over {_MOST_VALUES:,} values "
                f"or {_MOST_CHARACTERS:,} characters. Use a glob, and move what holds no `{{each}}` to a group above."
            )
