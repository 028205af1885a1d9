"""Compares the input files that two versions record for a source."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from tokenblend.hashing import checksum
from tokenblend.store.inputs import Inputs, RecordedFile, SourceInputs
from tokenblend.wording import counted, some_of

_MOST_REMEMBERED = 256


@dataclass(frozen=True)
class FileChanges:
    added: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    changed: list[str] = field(default_factory=list)
    """In size."""
    rewritten: list[str] = field(default_factory=list)
    """Those that kept their size and may only have been touched. They are listed if the source's tokens differ."""


_remembered: dict[tuple[str, str], FileChanges] = {}
"""By the checksums of the lists. All variants of a sweep have the same, which may be of many thousand files."""


def file_changes(a: Inputs, b: Inputs, of_a: SourceInputs, of_b: SourceInputs, with_rewritten: bool) -> FileChanges:
    key = _checksum(a, of_a), _checksum(b, of_b)
    if key[0] == key[1]:
        return FileChanges()
    if (changes := _remembered.get(key)) is None:
        if len(_remembered) >= _MOST_REMEMBERED:
            _remembered.clear()
        changes = _remembered[key] = _compare(_by_name(a, of_a), _by_name(b, of_b))
    return changes if with_rewritten else FileChanges(changes.added, changes.removed, changes.changed)


def _checksum(inputs: Inputs, source: SourceInputs) -> str:
    return "".join(checksum(inputs.packed_lists[key]) for key in (source.train, source.valid) if key)


def _by_name(inputs: Inputs, source: SourceInputs) -> dict[str, RecordedFile]:
    """Key files by their names within the source, which a move or a new commit leaves as they are."""
    lists = {"": source.train, " (validation)": source.valid}
    return {file.name + mark: file for mark, key in lists.items() if key for file in inputs.files(key).files}


def _compare(before: dict[str, RecordedFile], now: dict[str, RecordedFile]) -> FileChanges:
    kept = {name: (before[name], file) for name, file in now.items() if name in before}
    return FileChanges(
        added=[name for name in now if name not in before],
        removed=[name for name in before if name not in now],
        changed=[name for name, (a, b) in kept.items() if a.size_bytes != b.size_bytes],
        rewritten=[name for name, (a, b) in kept.items() if a.size_bytes == b.size_bytes and a.stamp != b.stamp],
    )


def describe_files(files: FileChanges) -> Iterator[str]:
    kinds = {"added": files.added, "removed": files.removed, "changed": files.changed}
    for what, names in (kinds | {"changed or touched": files.rewritten}).items():
        if names:
            yield f"{counted(len(names), 'input file')} {what}: {some_of(names)}."
