"""Laying a blend over the one that it `extends`. Both are still plain data, and may hold mistakes."""

from collections.abc import Iterator
from typing import Any

from pydantic import ValidationError

from tokenblend.errors import BlendFileError
from tokenblend.spec.model import Entry
from tokenblend.spec.source_options import RIVAL_KEYS
from tokenblend.spec.tree import input_label

_INPUT_KEYS = ("path", "hf_dataset", "config", "split", "files", "each")
_RIVAL_BUDGETS = {"stages": "target_tokens", "target_tokens": "stages"}


def extend(base: dict[str, Any], data: dict[str, Any], file: str) -> dict[str, Any]:
    """Keys replace the base's, except that `weights` add up and `sources` merge by name."""
    replaced = {
        rival for key, rivals in RIVAL_KEYS.items() if data.get(key) for rival in rivals if "template" in key + rival
    }
    replaced |= {rival for key, rival in _RIVAL_BUDGETS.items() if data.get(key)}
    merged = {key: value for key, value in base.items() if key not in replaced} | data
    if isinstance(base.get("weights"), dict) and isinstance(data.get("weights"), dict):
        merged["weights"] = base["weights"] | data["weights"]
    if isinstance(base.get("sources"), list) and isinstance(data.get("sources"), list):
        merged["sources"] = list(base["sources"])
        names = [_name_of(entry) if isinstance(entry, dict) else None for entry in base["sources"]]
        for entry in data["sources"]:
            if isinstance(entry, dict) and entry.get("name") and entry["name"] in names:
                position = names.index(entry["name"])
                merged["sources"][position] = _merge_entry(base["sources"][position], entry)
                for name in _weighted_names(entry):  # or the base's `weights` would overrule this file
                    if isinstance(merged.get("weights"), dict) and name not in (data.get("weights") or {}):
                        merged["weights"].pop(name, None)
            else:
                _refuse_repeat(entry, base["sources"], file)
                merged["sources"].append(entry)
    return merged


def _weighted_names(entry: Any) -> Iterator[str]:
    """The sources and groups that an entry gives a weight to, itself included."""
    if isinstance(entry, dict) and (name := _name_of(entry)):
        yield from [name] if "weight" in entry else []
        yield from (f"{name}-{value}" for value in entry["each"]) if isinstance(entry.get("each"), dict) else []
        for member in entry["sources"] if isinstance(entry.get("sources"), list) else []:
            yield from _weighted_names(member)


def _refuse_repeat(entry: Any, others: list[Any], file: str) -> None:
    """An unnamed entry with the input of one of the base's is most likely meant to change that one."""
    if isinstance(entry, dict) and not entry.get("name") and (entry.get("path") or entry.get("hf_dataset")):
        for other in others:
            if isinstance(other, dict) and all(entry.get(key) == other.get(key) for key in _INPUT_KEYS):
                raise BlendFileError(
                    f"{file}: a source has the same input as `{_name_of(other)}` in the blend that it extends. Add "
                    f"`name: {_name_of(other)}` to change that one, or another `name` to have the input twice."
                )


def _name_of(entry: dict[str, Any]) -> str | None:
    try:
        return entry.get("name") or input_label(Entry.model_validate(entry))
    except ValidationError:  # reported once the whole blend is checked
        return None


def _merge_entry(base: dict[str, Any], entry: dict[str, Any]) -> dict[str, Any]:
    replaced = ("hf_dataset", "config", "split", "revision", "files") if "path" in entry else ()
    dropped = {*replaced, *(("path",) if "hf_dataset" in entry else ())}
    dropped |= {rival for key, rivals in RIVAL_KEYS.items() if entry.get(key) for rival in rivals}
    return {key: value for key, value in base.items() if key not in dropped} | entry
