"""Laying a blend over the one that it `extends`. Both are still plain data, and may hold mistakes."""

from collections.abc import Iterator
from typing import Any

from pydantic import ValidationError

from tokenblend.errors import BlendFileError
from tokenblend.spec.model import Entry
from tokenblend.spec.source_options import RIVAL_KEYS, SourceOptions
from tokenblend.spec.tree import input_label
from tokenblend.wording import some_of

_INPUT_KEYS = ("path", "hf_dataset", "config", "split", "files", "each")
_OF_A_DATASET = ("hf_dataset", "config", "split", "revision", "files")
_RIVALS = RIVAL_KEYS | {
    "stages": ("target_tokens", "caps"),
    "target_tokens": ("stages",),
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
    """Keys replace the base's, except that `weights` add up and `sources` merge by name."""
    merged = _laid_over(base, data)
    if isinstance(base.get("weights"), dict) and isinstance(data.get("weights"), dict):
        merged["weights"] = base["weights"] | data["weights"]
    if isinstance(base.get("sources"), list) and isinstance(data.get("sources"), list):
        merged["sources"] = list(base["sources"])
        names = [_name_of(entry) if isinstance(entry, dict) else None for entry in base["sources"]]
        by_input = {_input_of(entry): entry for entry in reversed(base["sources"]) if isinstance(entry, dict)}
        for entry in data["sources"]:
            if isinstance(entry, dict) and entry.get("name") and entry["name"] in names:
                position = names.index(entry["name"])
                merged["sources"][position] = _laid_over(base["sources"][position], entry)
                for name in _weighted_names(entry):  # or the base's `weights` would overrule this file
                    if isinstance(merged.get("weights"), dict) and name not in (data.get("weights") or {}):
                        merged["weights"].pop(name, None)
            else:
                _refuse_repeat(entry, by_input, file)
                _refuse_without_input(entry, names, file)
                merged["sources"].append(entry)
    return merged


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


def _name_of(entry: dict[str, Any]) -> str | None:
    try:
        return entry.get("name") or input_label(Entry.model_validate(entry))
    except ValidationError:  # reported once the whole blend is checked
        return None


def _laid_over(base: dict[str, Any], data: dict[str, Any]) -> dict[str, Any]:
    """Replace the keys of `base`, and put aside those that cannot stand beside a key of `data`."""
    replaced = {rival for key, rivals in _RIVALS.items() if data.get(key) for rival in rivals}
    return {key: value for key, value in base.items() if key not in replaced} | data


def overruled_keys(merged: dict[str, Any], data: dict[str, Any]) -> list[tuple[str, str]]:
    """Find the keys of the variant `data` that lose to keys which the base sets further in. Each comes with where."""
    found = list(_overruled_options(merged, data))
    groups = {_name_of(entry): entry for entry in _entries(merged) if "sources" in entry}
    for entry in _entries(data):
        if entry.get("name") in list(groups) and "sources" not in entry:
            found += _overruled_options(groups[entry["name"]], entry)
    weights = data.get("weights") if isinstance(data.get("weights"), dict) and "stages" not in data else None
    for name in weights or ():
        stages = [one for one in _entries(merged, "stages") if isinstance(one.get("weights"), dict)]
        if names := [str(one.get("name")) for one in stages if name in one["weights"]]:
            found.append((f"weights.{name}", f"its `stages` ({some_of(names)})"))
    return found


def _overruled_options(merged: dict[str, Any], own: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """An option that reaches some source is a default, as in any blend. One that reaches none is a mistake."""

    def reaches_a_source(key: str, entry: dict[str, Any]) -> bool:
        if entry.get(key, own[key]) != own[key] or any(
            entry.get(other) and key in rivals for other, rivals in RIVAL_KEYS.items()
        ):
            return False
        return not _entries(entry) or any(reaches_a_source(key, member) for member in _entries(entry))

    for key in (key for key in own if key in SourceOptions.model_fields):
        if not any(reaches_a_source(key, entry) for entry in _entries(merged)) and not any(
            key in one for one in _entries(own)
        ):
            yield key, f"every source ({some_of(str(_name_of(entry)) for entry in _entries(merged))})"


def _entries(section: dict[str, Any], key: str = "sources") -> list[dict[str, Any]]:
    return [one for one in section[key] if isinstance(one, dict)] if isinstance(section.get(key), list) else []
