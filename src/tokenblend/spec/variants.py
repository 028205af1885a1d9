"""Laying a blend over the one that it `extends`. Both are still plain data, and may hold mistakes."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from jinja2 import nodes
from pydantic import ValidationError

from tokenblend.errors import BlendFileError
from tokenblend.spec.filters import conditions_of, gives_way, members_of, with_members
from tokenblend.spec.model import Benchmark, Entry
from tokenblend.spec.source_options import RIVAL_KEYS, SourceOptions
from tokenblend.spec.tree import input_label
from tokenblend.wording import some_of

_INPUT_KEYS = ("path", "hf_dataset", "config", "split", "files", "each")
_OF_A_DATASET = ("hf_dataset", "config", "split", "revision", "files")
_RIVALS = RIVAL_KEYS | {
    "stages": ("target_tokens", "target_documents", "caps"),
    "target_tokens": ("stages", "target_documents"),
    "target_documents": ("stages", "target_tokens"),
    "scheduler": ("cluster",),
    "cluster": ("scheduler",),
    "path": (*_OF_A_DATASET, "sources"),
    "hf_dataset": ("path", "sources"),
    "sources": (*_OF_A_DATASET, "path", "each"),
    "files": ("config", "split"),
    "config": ("files",),
    "split": ("files",),
}
"""For each key of a blend or of an entry: the base's keys that it replaces, other than itself."""


def extend(base: dict[str, Any], data: dict[str, Any], file: str) -> dict[str, Any]:
    """Lay `data` over `base`. What it sets wins, also over what the base sets on a source or a stage."""
    base = _yielding_weights(_yielding_options(base, data, file), data)
    merged = _laid_over(base, data)
    for key in ("weights", "scores"):
        if isinstance(base.get(key), dict) and isinstance(data.get(key), dict):
            merged[key] = base[key] | data[key]
    if base.get("exclude") and data.get("exclude"):
        inherited = as_list(base["exclude"])
        merged["exclude"] = inherited + [item for item in as_list(data["exclude"]) if item not in inherited]
    if members_of(base, "decontaminate") and members_of(data, "decontaminate"):
        merged["decontaminate"] = _merged_benchmarks(base["decontaminate"], data["decontaminate"])
    if isinstance(base.get("sources"), list) and isinstance(data.get("sources"), list):
        merged["sources"] = _merged_sources(base["sources"], data["sources"], file)
    return merged


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _merged_sources(base: list[Any], own: list[Any], file: str) -> list[Any]:
    merged = list(base)
    names = [_name_of(entry) if isinstance(entry, dict) else None for entry in base]
    by_input = {_input_of(entry): entry for entry in reversed(base) if isinstance(entry, dict)}
    for entry in own:
        if isinstance(entry, dict) and entry.get("name") and entry["name"] in names:
            position = names.index(entry["name"])
            merged[position] = _laid_over(_yielding_options(base[position], entry, file), entry)
            if base[position].get("where") and merged[position]["where"] is None:
                del merged[position]["where"]  # this null lifts the entry's own filter, and not those above it
        else:
            _refuse_repeat(entry, by_input, file)
            _refuse_without_input(entry, names, file)
            merged.append(entry)
    return merged


def _merged_benchmarks(base: list[Any], own: list[Any]) -> list[Any]:
    """Keep the base's benchmarks. One that is listed again, by its name or else by its input and text, is changed."""

    def identity(entry: dict[str, Any]) -> list[Any]:
        return [_input_of(entry), *(entry.get(key) for key in RIVAL_KEYS)]

    merged = list(base)
    for entry in own:
        twins = [
            position
            for position, other in enumerate(base)
            if isinstance(entry, dict)
            and isinstance(other, dict)
            and (
                entry["name"] == _name_of(other, Benchmark) if entry.get("name") else identity(entry) == identity(other)
            )
        ]
        if twins:
            merged[twins[0]] = _laid_over(base[twins[0]], entry)
        else:
            merged.append(entry)
    return merged


def _yielding_options(base: dict[str, Any], data: dict[str, Any], file: str) -> dict[str, Any]:
    """Take the options that `data` sets off the entries within `base`, so that those inherit them."""
    options = [key for key in data if key in SourceOptions.model_fields and key != "where"]
    replaced = {*options, *(rival for key in options if data[key] for rival in RIVAL_KEYS.get(key, ()))}
    if not options and "where" not in data:
        return base
    by_input = defaultdict(list)
    for source, conditions in _sources_within(base, []):
        by_input[_input_of(source)].append((source, conditions))
    restated = {str(entry.get("name")): entry for entry in members_of(data)}

    def yielding(entry: dict[str, Any]) -> dict[str, Any]:
        kept = {key: value for key, value in entry.items() if key not in replaced}
        own = restated.get(name := _name_of(entry) or "", {})
        if "where" in data and "where" in entry and "where" not in own:
            within = {id(source): _input_of(source) for source, _ in _sources_within(entry, [])}
            same_input = (pair for key in set(within.values()) for pair in by_input[key])
            other_slices = [conditions for source, conditions in same_input if id(source) not in within]
            if gives_way(entry, data["where"], f"{file}: `{name}`", other_slices):
                del kept["where"]
        return kept if "sources" in own else with_members(kept, yielding)

    return with_members(base, yielding)


def _sources_within(
    section: dict[str, Any], above: list[nodes.Node]
) -> Iterator[tuple[dict[str, Any], list[nodes.Node]]]:
    """Give each source with the conditions of its `where` and of those above it."""
    conditions = above + conditions_of(section.get("where"))
    if not members_of(section):
        yield section, conditions
    for member in members_of(section):
        yield from _sources_within(member, conditions)


def _yielding_weights(base: dict[str, Any], data: dict[str, Any]) -> dict[str, Any]:
    """Take the names that `data` gives a weight out of the base's `weights`, and out of its stages'."""
    names = {name for entry in members_of(data) for name in _weighted_names(entry)}
    names.update(data["weights"] if isinstance(data.get("weights"), dict) else ())

    def yielding(section: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(section.get("weights"), dict):
            return section
        return section | {"weights": {name: weight for name, weight in section["weights"].items() if name not in names}}

    return with_members(yielding(base), yielding, "stages")


def _weighted_names(entry: Any) -> Iterator[str]:
    """The sources and groups that an entry gives a weight to, itself included."""
    if isinstance(entry, dict) and (name := _name_of(entry)):
        yield from [name] if "weight" in entry else []
        yield from (f"{name}-{value}" for value in entry["each"]) if isinstance(entry.get("each"), dict) else []
        for member in entry["sources"] if isinstance(entry.get("sources"), list) else []:
            yield from _weighted_names(member)


def _input_of(entry: dict[str, Any]) -> str:
    return repr([entry.get(key) for key in _INPUT_KEYS])


def _refuse_repeat(entry: Any, by_input: dict[str, Any], file: str) -> None:
    """An unnamed entry with the input of one of the base's is most likely meant to change that one."""
    is_unnamed = isinstance(entry, dict) and not entry.get("name") and (entry.get("path") or entry.get("hf_dataset"))
    if is_unnamed and (other := by_input.get(_input_of(entry))):
        raise BlendFileError(
            f"{file}: a source has the same input as `{_name_of(other)}` in the blend that it extends. Add "
            f"`name: {_name_of(other)}` to change that one, or another `name` to have the input twice."
        )


def _refuse_without_input(entry: Any, names: list[str | None], file: str) -> None:
    if (
        isinstance(entry, dict)
        and entry.get("name")
        and entry.keys() <= {"name", "weight", *SourceOptions.model_fields}
    ):
        raise BlendFileError(
            f"{file}: the source `{entry['name']}` has no `path` or `hf_dataset`, and is none of the top-level entries "
            f"of the blend that it extends ({some_of(filter(None, names))}). To reweigh a source inside a group, use "
            "`weights`; to change it otherwise, list the group's `sources` again."
        )


def _name_of(entry: dict[str, Any], kind: type[Entry] = Entry) -> str | None:
    try:
        return entry.get("name") or input_label(kind.model_validate(entry))
    except ValidationError:  # reported once the whole blend is checked
        return None


def _laid_over(base: dict[str, Any], data: dict[str, Any]) -> dict[str, Any]:
    """Replace the keys of `base`, and put aside those that cannot stand beside a key of `data`."""
    replaced = {rival for key, rivals in _RIVALS.items() if data.get(key) for rival in rivals}
    return {key: value for key, value in base.items() if key not in replaced} | data
