"""Gathers what many sources have in common, so that the report says it once."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from tokenblend.selection.filters.table import filters_of
from tokenblend.spec.checked import Spec
from tokenblend.store.manifest import Manifest
from tokenblend.wording import some_of


def grouped_warnings(warnings: list[str], names: Iterable[str]) -> list[tuple[str, list[str]]]:
    """Group the warnings that differ only in names, numbers and places. A group's title is its first, shortened."""
    named = re.compile(rf"(?<!\w)(?:{'|'.join(map(re.escape, sorted(names, key=len, reverse=True)))})(?!\w)")
    groups: dict[str, tuple[str, list[str]]] = {}
    for warning in warnings:
        title = named.sub(lambda name: name[0] if len(name[0]) <= 16 else f"{name[0][:15]}\u2026", warning)
        kind = re.sub(r"\S*[\d/]\S*|s\b", "", named.sub("", warning))  # the last is a plural
        groups.setdefault(kind, (title, []))[1].append(warning)
    return list(groups.values())


@dataclass
class FilterRow:
    rule: str
    sources: list[str] = field(default_factory=list)
    dropped: int = 0
    records: int = 0


def filters_in_use(spec: Spec, manifest: Manifest) -> list[FilterRow]:
    """List each rule of the blend file that leaves documents out, with what it has dropped."""
    blend, found = spec.blend, dict[str, FilterRow]()
    for source in manifest.sources:
        entry = spec.sources[source.name].entry
        rules = {filter.reason: f"{name}: {getattr(entry, name)}" for name, filter in filters_of(entry).items()}
        if entry.overlong == "drop":
            rules["too_long"] = f"max_document_tokens: {entry.max_document_tokens}"
        if blend.exclude:
            rules["excluded"] = "exclude"
        if spec.benchmarks:
            rules["contaminated"] = f"decontaminate: {some_of(benchmark.name for benchmark in spec.benchmarks)}"
        if manifest.after:
            rules["already_used"] = f"after: {some_of(manifest.after)}"
        if blend.dedup:
            rules["duplicate"] = f"dedup: {blend.dedup}"
        for reason, rule in rules.items():
            row = found.setdefault(rule, FilterRow(rule))
            row.sources.append(source.name)
            row.dropped += source.counts.dropped.get(reason, 0)
            row.records += source.counts.records
    return list(found.values())
