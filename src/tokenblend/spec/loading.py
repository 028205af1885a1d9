"""From a path or a mapping to a checked blend with absolute paths."""

import copy
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from pydantic import ValidationError

from tokenblend.errors import BlendFileError, redact
from tokenblend.spec.mistakes import describe_mistakes
from tokenblend.spec.model import Blend
from tokenblend.spec.tree import Group, Source, build_benchmarks, build_tree
from tokenblend.spec.variants import extend
from tokenblend.spec.yaml_text import MAX_BYTES, Place, parse_yaml
from tokenblend.wording import did_you_mean

SHIPPED_BLENDS = (Path(__file__).parent.parent / "blends").resolve()
_BASE: Any = object()
"""The key under which merged data notes its `Base`. No file can spell it."""
_HOW_IT_RUNS = {"workers", "scheduler", "cluster"}
_PUBLIC_STORAGE_OPTIONS = {"anon", "endpoint_url", "profile", "project", "account_name", "requester_pays"}

BlendInput = str | os.PathLike[str] | Mapping[str, Any]


class Base(NamedTuple):
    """Where the blend that another `extends` publishes and caches."""

    file: str
    output_dir: str
    store: str
    undone: list[str]
    """The keys that leave documents out, and that the other replaces by something that lacks a part of them."""


class Sweep(NamedTuple):
    """The variants to prepare in place of the blend itself: so many drawn ones, or those that are listed."""

    variants: int
    seed: int
    listed: dict[str, "Spec"]
    table: str | None
    """The file that listed them."""


@dataclass(frozen=True)
class Spec:
    blend: Blend
    name: str
    file: str | None
    tree: Group
    sources: dict[str, Source]
    """Those that a run reads, in the file's order. One at weight 0 is read for its validation, or for `caps`."""
    store: str
    benchmarks: list[Source]
    """Their entries are of the class `Benchmark`."""
    whole_tree: Group
    """With the entries at weight 0, which `tree` leaves out."""
    base: Base | None = None
    stages: dict[str, "Spec"] = field(default_factory=dict)
    """Each stage as a blend of its own, whose `target_tokens` and `tree` are the stage's."""
    stage: str | None = None
    sweep: Sweep | None = None

    def on_this_machine(self) -> "Spec":
        return replace(self, blend=self.blend.model_copy(update={"scheduler": None, "cluster": None}))

    def with_keys(self, place: str, **keys: Any) -> "Spec":
        """Replace top-level keys by values that have been checked. A mistake in `weights` is blamed on `place`."""
        blend = self.blend.model_copy(update=keys)
        return self._with_tree(blend, build_tree(blend, lambda _: place))

    def reading(self, others: Iterable["Spec"]) -> "Spec":
        """Make this blend read the sources that `others` do."""
        names = {name for other in others for name in other.sources}
        return replace(self, sources={one.name: one for one in self.whole_tree.leaves() if one.name in names})

    def _with_tree(self, blend: Blend, whole_tree: Group) -> "Spec":
        tree = whole_tree.in_use()
        read = {source.name for source in tree.leaves()} | blend.caps.keys()
        sources = {
            source.name: source
            for source in whole_tree.leaves()
            if source.name in read or (blend.shares_validation and source.entry.validation)
        }
        return replace(self, blend=blend, tree=tree, whole_tree=whole_tree, sources=sources)

    def as_yaml(self, sampling: str, after: Sequence[str] = ()) -> str:
        """Write the blend as one self-contained file, without secrets.

        It names the sample order that was used, and the very versions that `after` stood for.
        """
        left_out = _HOW_IT_RUNS | ({"target_tokens"} if self.blend.stages else set())
        data = self.blend.model_dump(mode="json", exclude_unset=True, exclude=left_out)
        first = {key: data[key] for key in ("tokenizer", "output_dir")} | {"sampling": sampling}
        data.pop("sampling", None)
        data |= {"after": list(after)} if after else {}
        return yaml.safe_dump(_without_secrets(first | data), sort_keys=False, allow_unicode=True)


def load_spec(blend: BlendInput, overrides: Mapping[str, Any] | None = None) -> Spec:
    given = {key: value for key, value in (overrides or {}).items() if value is not None}
    lines: dict[Place, int] = {}
    if isinstance(blend, Mapping):
        file, data = None, _extend(_anchor(_plain(blend), os.getcwd()), ())
    else:
        file = find_blend(os.fspath(blend))
        data, lines = _read(file, ())
    base = data.pop(_BASE, None)
    if "scheduler" in given:
        data.pop("cluster", None)
    data |= _anchor(_plain(given), os.getcwd())

    def locate(place: Place) -> str:
        if place and place[0] in given:
            return "argument"
        while place and place not in lines:
            place = place[:-1]
        return f"{file}, line {lines[place]}" if place else file or "blend"

    try:
        checked = Blend.model_validate(data)
    except ValidationError as error:
        raise BlendFileError(redact(describe_mistakes(error, locate))) from None
    tree = build_tree(checked, locate)
    names = [source.name for source in tree.leaves()]
    for name in checked.caps.keys() - names:
        hint = did_you_mean(name, names, "sources")
        raise BlendFileError(f"{locate(('caps', name))}: `caps` names `{name}`, which is no source. {hint}")
    name = Path(file).stem if file else checked.output_dir.rsplit("/", 1)[-1]
    store, benchmarks = _store_of(checked.store, checked.output_dir), build_benchmarks(checked, locate)
    spec = Spec(checked, name, file, tree, {}, store, benchmarks, tree, base)._with_tree(checked, tree)
    return _with_stages(spec, locate) if checked.stages else spec


def _with_stages(spec: Spec, locate: Callable[[Place], str]) -> Spec:
    blend, stages = spec.blend, {}
    for number, stage in enumerate(listed := blend.stages or []):
        # A stage does not list later ones, so that adding one leaves it as it is. A simulation rests on them all.
        so_far = listed if blend.simulate_tokens else listed[: number + 1]
        place = f"{locate(('stages', number))}, stage {stage.name}"
        tree = spec.with_keys(place, weights=blend.weights | stage.weights).whole_tree
        own = blend.model_copy(update={"stages": so_far, "target_tokens": stage.target_tokens})
        stages[stage.name] = replace(spec._with_tree(own, tree), stage=stage.name)
    whole_run = blend.model_copy(update={"target_tokens": blend.budget_tokens})
    return replace(spec.reading(stages.values()), blend=whole_run, stages=stages)


def _store_of(store: str | None, output_dir: str) -> str:
    return store or absolute(os.environ.get("TOKENBLEND_STORE") or _beside(output_dir), os.getcwd())


def _beside(output_dir: str) -> str:
    is_bucket = re.fullmatch(r"\w+://[^/]*", output_dir)  # has nothing beside it
    return f"{output_dir if is_bucket else output_dir.rsplit('/', 1)[0]}/tokenblend-store"


def find_blend(name: str) -> str:
    """The absolute path or URL of a blend file; a bare name may be one of the shipped blends."""
    path = absolute(name, os.getcwd())
    if "://" in path or (os.path.exists(path) and not os.path.isdir(path)):
        return path
    shipped = {file.stem: str(file) for file in sorted(SHIPPED_BLENDS.glob("*.yaml"))}
    if name in shipped:
        return shipped[name]
    hint = "Check the path." if "/" in name or "." in name else did_you_mean(name, shipped, "shipped blends")
    raise BlendFileError(f"There is no blend file at {path}. {hint}")


def absolute(path: str, base: str) -> str:
    path = re.sub(r"^(file|local)://", "", path)
    if "://" in path:
        return path.rstrip("/")
    path = os.path.expanduser(path)
    if "://" in base and not os.path.isabs(path):
        return f"{base}/{path}"
    return os.path.normpath(os.path.join(base, path))


def _read(file: str, chain: tuple[str, ...]) -> tuple[dict[str, Any], dict[Place, int]]:
    if file in chain:
        raise BlendFileError(f"`extends` goes in a circle: {' -> '.join([*chain, file])}. Remove one of them.")
    try:
        if "://" in file:
            import fsspec

            opened = fsspec.open(file, "rb")
        else:
            opened = open(file, "rb")  # noqa: SIM115
        with opened as stream:
            raw = stream.read(MAX_BYTES + 1)
    except (OSError, ImportError, ValueError) as error:
        raise BlendFileError(redact(f"Cannot read the blend file {file}: {error}")) from None
    data, lines = parse_yaml(raw, file)
    if not isinstance(data, dict):
        raise BlendFileError(f"{file} is not a blend file: it needs the keys `tokenizer`, `output_dir` and `sources`.")
    if "://" not in file and Path(file).resolve().parent == SHIPPED_BLENDS and "output_dir" in data:
        data["output_dir"] = absolute(data["output_dir"], os.getcwd())  # never into the installed package
    if "extends" in data:  # merged lists no longer line up with this file's
        lines = {place: line for place, line in lines.items() if place[:1] != ("sources",)}
    return _extend(_anchor(data, os.path.dirname(file)), (*chain, file)), lines


def _extend(data: dict[str, Any], chain: tuple[str, ...]) -> dict[str, Any]:
    if not isinstance(data.get("extends"), str):
        return data
    base, _ = _read(file := find_blend(data.pop("extends")), chain)
    output_dir, store = base.get("output_dir"), base.get("store")
    undone = [
        key
        for key in ("exclude", "decontaminate")
        if base.get(key) and data.get(key) and any(one not in _as_list(data[key]) for one in _as_list(base[key]))
    ]
    is_placed = isinstance(output_dir, str) and isinstance(store, str | None)
    place = Base(file, str(output_dir), _store_of(store, str(output_dir)), undone) if is_placed else None
    return extend(base, data, redact(chain[-1]) if chain else "blend") | {_BASE: place}


def _anchor(data: Any, base: str) -> Any:
    """Make the paths of one file absolute, before it is merged with another's."""
    if not isinstance(data, dict):
        return data
    for key, value in data.items():
        if key in ("path", "output_dir", "store", "after"):
            paths = [absolute(p, base) if isinstance(p, str) and p else p for p in _as_list(value)]
            data[key] = paths if isinstance(value, list) else paths[0]
        elif key in ("sources", "validation", "decontaminate"):
            for section in _as_list(value):
                _anchor(section, base)
        elif isinstance(value, str) and value and _names_a_file(key, value, base):
            data[key] = absolute(value, base)
    return data


def _names_a_file(key: str, value: str, base: str) -> bool:
    if key == "chat_template":
        return "{{" not in value and "{%" not in value
    if key == "exclude":
        return True
    if key not in ("tokenizer", "tokenized_with", "hf_dataset", "extends"):
        return False
    spelled_as_path = value.startswith((".", "~", "/", "file://")) or value.endswith((".json", ".yaml", ".yml"))
    return spelled_as_path or os.path.exists(absolute(value, base))


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _plain(value: Any) -> Any:
    """A private copy of a caller's mapping, with paths as text."""
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else copy.copy(value)


def _without_secrets(value: Any, key: str = "") -> Any:
    if key == "storage_options":
        value = {name: option for name, option in value.items() if name in _PUBLIC_STORAGE_OPTIONS}
    if isinstance(value, dict):
        return {name: _without_secrets(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [_without_secrets(item) for item in value]
    return redact(value) if isinstance(value, str) and not key.endswith("_template") else value
