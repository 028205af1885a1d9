"""Which blend and source the bytes of a store belong to."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from tokenblend.errors import redact
from tokenblend.store.manifest import Manifest, SourceRecord
from tokenblend.store.records import Registration


@dataclass(frozen=True)
class Usage:
    blend: str | None
    """Its output folder; None for what no version uses."""
    source: str
    """A source's name; in brackets, what belongs to no single source. Empty in a row for the whole blend."""
    kept_bytes: int
    shared_bytes: int
    """Those of `kept_bytes` that another blend keeps too."""
    unused_bytes: int


def usage_by_source_and_blend(
    versions: Iterable[tuple[Registration, Manifest | None]],
    chunks_of: Mapping[str, set[str]],
    kept_bytes: Mapping[str, int],
    unused_bytes: Mapping[str, int],
) -> tuple[list[Usage], list[Usage]]:
    """Add up the sizes of entries and of chunks, which are named `chunks/KEY`. What rows share counts in each."""
    held: dict[tuple[str | None, str], set[str]] = defaultdict(set)
    for registration, manifest in versions:
        # The variants of a sweep share their tokens, and would fill the screen.
        blend = redact(re.sub(r"(/sweep)/[^/]+$", r"\1", registration.output_dir))
        sources = manifest.sources if manifest else []
        for entry in registration.entries:
            names = [source.name for source in sources if entry in _entries_of(source)]
            for name in names or [_label(entry)]:
                held[blend, name] |= {entry, *(f"chunks/{key}" for key in chunks_of.get(entry, ()))}
    by_blend: dict[str | None, set[str]] = defaultdict(set)
    for (owner, _), items in held.items():
        by_blend[owner] |= items
    owners = Counter(item for items in by_blend.values() for item in items)
    for item in (kept_bytes.keys() | unused_bytes.keys()) - owners.keys():
        held[None, _label(item)].add(item)
        by_blend[None].add(item)

    def rows(items_by_row: Mapping[tuple[str | None, str], set[str]]) -> list[Usage]:
        sized = (
            Usage(
                *row,
                kept_bytes=sum(kept_bytes.get(item, 0) for item in items),
                shared_bytes=sum(kept_bytes.get(item, 0) for item in items if owners[item] > 1),
                unused_bytes=sum(unused_bytes.get(item, 0) for item in items),
            )
            for row, items in items_by_row.items()
        )
        return sorted(
            (row for row in sized if row.kept_bytes or row.unused_bytes),
            key=lambda row: (row.blend is None, row.blend, -row.kept_bytes - row.unused_bytes, row.source),
        )

    return rows(held), rows({(owner, ""): items for owner, items in by_blend.items()})


def _entries_of(source: SourceRecord) -> tuple[str | None, ...]:
    return source.tokenized, source.merged, source.origins, source.gathered.name if source.gathered else None


def _label(entry: str) -> str:
    """Name an entry by its path, for when no manifest names its source."""
    kind, name, *_ = entry.split("/")
    if kind == "exports":
        return f"({name.rpartition('-')[0]} export)"
    return name if kind in ("tokenized", "merged") else f"({kind})"
