"""Matches names against a glob, one folder at a time. No pattern takes longer than its length times the name's."""

import fnmatch
import itertools
import re
from collections.abc import Iterable

from tokenblend.errors import DataError, redact
from tokenblend.fs.listing import Level

MAGIC = re.compile(r"[*?\[]")
_ANY_FOLDERS = "**"
Progress = frozenset[int]
"""For each way to match the start of a name: how many of the pattern's parts that has used."""


class Glob:
    """A pattern stands for the files that it matches, and for all files in the folders that it matches.

    The empty pattern matches the folder in which it starts.
    """

    def __init__(self, pattern: str) -> None:
        parts = re.sub(r"\*{2,}", "**", pattern).split("/")
        # `**.json` is short for `**/*.json`, and a last `**` for `**/*`.
        parts = [one for part in filter(None, parts) for one in _with_whole_stars(part, pattern)]
        self._parts = [*parts, "*"] if parts[-1:] == [_ANY_FOLDERS] else parts
        self._tests = [re.compile(fnmatch.translate(part)).match for part in self._parts]
        self._folders = {"": self._closed([0])}

    @property
    def is_empty(self) -> bool:
        return not self._parts

    @property
    def is_deep(self) -> bool:
        """Whether it may want most of what lies below the names that start as its last level does."""
        return self.is_empty or _ANY_FOLDERS in self._parts or self._parts[-1].endswith("*")

    @property
    def chooses_extension(self) -> bool:
        return bool(self._parts and re.search(r"\.\w+$", self._parts[-1]))

    @property
    def levels(self) -> list[Level]:
        """Describe the parts before the first `**`, so that a listing can leave out what they rule out."""
        parts = self._parts[:-1] if self._parts[-1:] == ["*"] else self._parts  # a last `*` rules out nothing
        fixed = itertools.takewhile(lambda part: part != _ANY_FOLDERS, parts)
        return [Level(test, MAGIC.split(part)[0]) for part, test in zip(fixed, self._tests, strict=False)]

    def covers(self, name: str) -> bool:
        """Tell whether the pattern matches `name` or one of its folders."""
        folder, _, last = name.rpartition("/")
        return len(self._parts) in self._after(self._within(folder), last)

    def matches(self, name: str) -> bool:
        """Tell whether the pattern matches `name` itself."""
        folder, _, last = name.rpartition("/")
        return len(self._parts) - 1 in self._within(folder) and bool(self._tests[-1](last))

    def enters(self, folder: str) -> bool:
        """Tell whether the pattern could cover a file in a folder of this name."""
        return bool(self._within(folder))

    def asks_for_hidden(self, part: str) -> bool:
        """As in a shell, a name that starts with a dot is only for a part of the pattern that does so too."""
        return any(own.startswith(".") and test(part) for own, test in zip(self._parts, self._tests, strict=True))

    def singles_out(self, name: str) -> bool:
        """Tell whether the pattern matches `name` by more than wildcards, as `*.md` does and `*` does not."""
        return self.matches(name) and bool(re.search(r"\w", self._parts[-1]))

    def _within(self, folder: str) -> Progress:
        if folder not in self._folders:
            progress = self._folders[""]
            for part in folder.split("/"):
                progress = self._after(progress, part)
            self._folders[folder] = progress
        return self._folders[folder]

    def _after(self, progress: Progress, part: str) -> Progress:
        stay = [used for used in progress if used == len(self._parts) or self._parts[used] == _ANY_FOLDERS]
        return self._closed([*stay, *(used + 1 for used in progress.difference(stay) if self._tests[used](part))])

    def _closed(self, counts: Iterable[int]) -> Progress:
        """Add the ways in which a `**` stands for no folder."""
        found = set()
        for used in counts:
            while used not in found:
                found.add(used)
                used += self._parts[used : used + 1] == [_ANY_FOLDERS]
        return frozenset(found)


def _with_whole_stars(part: str, pattern: str) -> list[str]:
    if _ANY_FOLDERS in part[1:]:
        raise DataError(f"In {redact(pattern)}, `**` stands inside a name. Use `*` there, or `/**/` for any folders.")
    return [_ANY_FOLDERS, part[1:]] if part.startswith(_ANY_FOLDERS) and part != _ANY_FOLDERS else [part]
