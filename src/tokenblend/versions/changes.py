"""Says what differs between two versions, from their own small files. `diff` and `run` use the same words."""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from tokenblend.fs.folder import Folder
from tokenblend.hashing import checksum
from tokenblend.spec.model import Blend
from tokenblend.spec.source_options import SourceOptions
from tokenblend.spec.tree import Source, build_benchmarks, build_tree
from tokenblend.store.inputs import Inputs, RecordedFile, SourceInputs, read_config, read_inputs
from tokenblend.store.manifest import Manifest, SourceRecord, open_stages, part_content
from tokenblend.store.records import Part
from tokenblend.wording import counted, some_of

_MOST_REMEMBERED = 256
_NOT_OPTIONS = {"sources", "decontaminate", "weights", "weight", "name", "stages", "output_dir", "store"}
_LONGEST_VALUE = 60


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


class Version:
    """One side of a comparison. A version with stages is their sum."""

    def __init__(self, folder: Folder, manifest: Manifest) -> None:
        self.folder, self.manifest = folder, manifest
        self.stages = open_stages(folder, manifest)
        self.last = [*self.stages.values()][-1]
        self.inputs = read_inputs(*self.last)
        self.records: dict[str, list[SourceRecord]] = {}
        for _, stage in self.stages.values():
            for source in stage.sources:
                self.records.setdefault(source.name, []).append(source)

    @cached_property
    def blend(self) -> Blend:
        by_default = {} if self.last[1].has_token_output else {"outputs": "records"}
        return Blend.model_validate(by_default | read_config(self.folder, self.manifest))

    def size_of(self, name: str) -> "SourceSize | None":
        if not (records := self.records.get(name)):
            return None
        drawn = sum(one.drawn for all in self.records.values() for one in all)
        return SourceSize(
            weight=sum(one.drawn for one in records) / drawn if len(self.stages) > 1 else records[0].weight,
            tokens=sum(one.counts.tokens for one in records),
            documents=sum(one.counts.documents for one in records),
            valid_tokens=records[0].counts.valid_tokens,
        )

    def gathered_keys(self, name: str) -> list[str]:
        return [source.gathered.content_key for source in self.records[name] if source.gathered]

    def parts_of(self, name: str, split: str) -> list[Part]:
        records = self.records.get(name, [])
        return [part for one in (records if split == "train" else records[:1]) for part in getattr(one, split)]


@dataclass(frozen=True)
class SourceSize:
    weight: float
    tokens: int
    documents: int
    valid_tokens: int


@dataclass
class SourceChange:
    name: str
    a: SourceSize | None
    b: SourceSize | None
    same_tokens: bool
    same_validation: bool
    files: FileChanges | None
    """None unless both versions have the source."""
    common_documents: int | None = None


@dataclass(frozen=True)
class OptionChange:
    key: str
    of: list[str]
    """The sources or benchmarks that it holds for; none for a key of the whole blend."""
    a: Any
    b: Any


@dataclass(frozen=True)
class Comparison:
    sources: list[SourceChange]
    options: list[OptionChange]
    changes: list[str]


def compare(a: Version, b: Version) -> Comparison:
    sources, options = [_source_change(a, b, name) for name in a.records | b.records], list(_option_changes(a, b))
    changes = [*map(_describe_option, options), *_describe_pinned(a, b, options), *_describe_stages(a, b)]
    changes += [f"{one.name}: {text}" for one in sources for text in _describe_source(a, b, one)]
    if a.manifest.version != b.manifest.version:
        changes += _describe_rest(a, b, bool(changes))
    return Comparison(sources, options, changes)


def _source_change(a: Version, b: Version, name: str) -> SourceChange:
    same_tokens, same_validation = (
        _is_same(a.parts_of(name, one), b.parts_of(name, one)) for one in ("train", "valid")
    )
    files = None
    if name in a.inputs.header.sources and name in b.inputs.header.sources:
        recorded = a.inputs.header.sources[name], b.inputs.header.sources[name]
        files = file_changes(a.inputs, b.inputs, *recorded, not (same_tokens and same_validation))
    return SourceChange(name, a.size_of(name), b.size_of(name), same_tokens, same_validation, files)


def _is_same(a: list[Part], b: list[Part]) -> bool:
    return list(map(part_content, a)) == list(map(part_content, b))


def _entries(blend: Blend) -> dict[str, Source]:
    benchmarks = {f"benchmark {one.name}": one for one in build_benchmarks(blend, lambda _: "config.yaml")}
    return {one.name: one for one in build_tree(blend, lambda _: "config.yaml").leaves()} | benchmarks


def _option_changes(a: Version, b: Version) -> Iterator[OptionChange]:
    """Compare the keys as they took effect, so that moving one from the top of the file to its sources is no change."""
    top = _NOT_OPTIONS | SourceOptions.model_fields.keys()
    before, now = (one.blend.model_dump(mode="json", exclude=top) for one in (a, b))
    yield from (OptionChange(key, [], *values) for key, values in _differences(before, now))
    entries_a, entries_b = _entries(a.blend), _entries(b.blend)
    in_use = a.records.keys() | b.records.keys()
    grouped: dict[str, OptionChange] = {}
    for name in (name for name in entries_a if name in entries_b):
        if name in in_use or name.startswith("benchmark "):
            before, now = (
                source.entry.model_dump(mode="json", exclude=_NOT_OPTIONS) | {"where": source.whole_where}
                for source in (entries_a[name], entries_b[name])
            )
            for key, values in _differences(before, now):
                grouped.setdefault(json.dumps([key, values]), OptionChange(key, [], *values)).of.append(name)
    yield from grouped.values()
    names = [[one.name for one in build_benchmarks(side.blend, lambda _: "config.yaml")] for side in (a, b)]
    if set(names[0]) != set(names[1]):
        yield OptionChange("decontaminate", [], *names)


def _differences(a: dict[str, Any], b: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, tuple[Any, Any]]]:
    for key in a | b:
        if isinstance(a.get(key), dict) and isinstance(b.get(key), dict):
            yield from _differences(a[key], b[key], f"{prefix}{key}.")
        elif a.get(key) != b.get(key):
            yield prefix + key, (a.get(key), b.get(key))


def _describe_option(option: OptionChange) -> str:
    def shown(value: Any) -> str:
        if isinstance(value, list) and all(isinstance(item, str) for item in value):
            return some_of(value, 3) or "none"
        if isinstance(value, dict):
            value = {key: item for key, item in value.items() if item is not None} or "on"
        if isinstance(value, int) and not isinstance(value, bool) and option.key != "seed":
            return f"{value:,}"
        text = "none" if value is None else json.dumps(value, ensure_ascii=False)
        return text if len(text) <= _LONGEST_VALUE or text.startswith('"/') else f"{text[:_LONGEST_VALUE]}..."

    before, now = shown(option.a), shown(option.b)
    of = f"{some_of(option.of)}: " if option.of else ""
    return f"{of}`{option.key}` was edited." if before == now else f"{of}`{option.key}` {before} -> {now}."


def _describe_pinned(a: Version, b: Version, options: list[OptionChange]) -> Iterator[str]:
    """Describe what has changed behind the same keys."""
    before, now = a.manifest.tokenizer, b.manifest.tokenizer
    if before.commit != now.commit and before.name == now.name:
        yield f"Tokenizer: commit {before.commit} -> {now.commit}."
    teachers = a.manifest.teacher, b.manifest.teacher
    is_edited = any(option.key.startswith("teacher") and option.key != "teacher.top_k" for option in options)
    if teachers[0] and teachers[1] and teachers[0].key != teachers[1].key and not is_edited:
        yield f"Teacher: {teachers[1].model} has other weights or another config."
    saved = [one.last[1].files for one in (a, b)]
    edited = [
        name
        for name in saved[0] | saved[1]
        if name.startswith("tokenizer/") and saved[0].get(name) != saved[1].get(name)
    ]
    if before.key != now.key:
        yield "Tokenizer: it gives other ids."
    elif edited:
        yield f"Tokenizer: {some_of(name.removeprefix('tokenizer/') for name in edited)} changed."
    first, second = a.inputs.header, b.inputs.header
    restated = {option.key.split(".")[1] for option in options if option.key.startswith("scores.")}
    for name, scorer in (second.scorers or {}).items():
        if name not in restated and (first.scorers or {}).get(name, scorer).key != scorer.key:
            yield f"`scores.{name}`: its model or its code has changed."
    if first.excluded != second.excluded:
        added, removed = set(second.excluded) - set(first.excluded), set(first.excluded) - set(second.excluded)
        yield f"`exclude`: {counted(len(added), 'id')} added, {len(removed):,} removed."
    for name, function in (second.functions or {}).items():
        earlier = (first.functions or {}).get(name, function)
        if changed := function.without_sources.changed_since(earlier.without_sources):
            yield f"What {name} uses has changed: {some_of(changed)}."
        elif earlier.key != function.key:
            yield f"The code of {name}, or of what it imports, has changed."
    named = {name for option in options if option.key == "chat_template" for name in option.of}
    for name, source in second.sources.items():
        if name not in named and first.sources.get(name, source).chat_template != source.chat_template:
            yield f"{name}: its chat template was edited."
    for name in (name for name in second.benchmarks if name in first.benchmarks):
        files = file_changes(a.inputs, b.inputs, first.benchmarks[name], second.benchmarks[name], False)
        yield from (f"benchmark {name}: {text}" for text in describe_files(files))


def _describe_stages(a: Version, b: Version) -> Iterator[str]:
    before, now = ({name: stage for name, (_, stage) in one.stages.items() if name} for one in (a, b))
    if list(before) != list(now):
        yield f"Stages: {some_of(before, 20) or 'none'} -> {some_of(now, 20) or 'none'}."
    for name, (first, second) in ((name, (before[name], now[name])) for name in now if name in before):
        weights = [Counter({one.name: one.weight for one in stage.sources}) for stage in (first, second)]
        parts = [
            f"weight of {source} {_shares(weights[0][source], weights[1][source])}"
            for source in weights[0] | weights[1]
            if weights[0][source] != weights[1][source]
        ]
        if (first.target, first.unit) != (second.target, second.unit):
            new_key = "" if first.unit is second.unit else f"`{second.unit.key}` "
            parts.insert(0, f"`{first.unit.key}` {first.target:,} -> {new_key}{second.target:,}")
        if first.content_id != second.content_id:
            yield f"Stage {name}: {some_of(parts, 10) or 'other tokens'}."


def _shares(before: float, now: float) -> str:
    digits = next((digits for digits in range(2, 9) if f"{before:.{digits}%}" != f"{now:.{digits}%}"), 2)
    return f"{before:.{digits}%} -> {now:.{digits}%}"


def _describe_source(a: Version, b: Version, change: SourceChange) -> Iterator[str]:
    before, now = change.a, change.b
    if before is None or now is None:
        size = before or now
        assert size
        yield f"{'added, with' if now else 'removed; it had'} weight {size.weight:.2%} and {size.tokens:,} tokens."
        return
    parts = [f"weight {_shares(before.weight, now.weight)}"] if abs(before.weight - now.weight) > 1e-10 else []
    if before.tokens != now.tokens:
        parts.append(f"tokens {before.tokens:,} -> {now.tokens:,}")
    elif not change.same_tokens:
        parts.append("as many tokens, but other ones or another loss mask")
    elif (old := a.gathered_keys(change.name)) and (new := b.gathered_keys(change.name)) and old != new:
        parts.append("the same tokens, but other values in its records")
    if before.documents != now.documents:
        parts.append(f"documents {before.documents:,} -> {now.documents:,}")
    if not change.same_validation:
        parts.append(f"other validation, tokens {before.valid_tokens:,} -> {now.valid_tokens:,}")
    if parts:
        yield f"{', '.join(parts)}."
    first, second = a.records[change.name][0].input, b.records[change.name][0].input
    if first.commit != second.commit:
        yield f"commit {first.commit or 'none'} -> {second.commit or 'none'}."
    if change.files:
        yield from describe_files(change.files)


def _describe_rest(a: Version, b: Version, is_explained: bool) -> Iterator[str]:
    """Say so if the data is the same, and what else tells the versions apart."""
    if a.manifest.content_id == b.manifest.content_id:
        yield "The tokens and weights are the same."
    if not is_explained:
        if a.manifest.store != b.manifest.store:
            yield f"Store: {a.manifest.store} -> {b.manifest.store}."
        else:
            yield "No option differs in effect, and no input file in name or size."
