"""From a path or a mapping to a checked blend with absolute paths."""

import copy
import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from tokenblend.errors import BlendFileError, redact
from tokenblend.hashing import checksum
from tokenblend.limits import LIMITS
from tokenblend.spec.checked import HOW_IT_RUNS, Base, Spec, with_stages
from tokenblend.spec.code import FUNCTION_KEYS, keys_that_run_code
from tokenblend.spec.filters import as_published, with_filters_joined
from tokenblend.spec.mistakes import describe_mistakes
from tokenblend.spec.model import Blend
from tokenblend.spec.outputs import outputs_as_mapping
from tokenblend.spec.sizes import MOST_BASES, check_mapping, check_sources
from tokenblend.spec.tree import build_benchmarks, build_tree
from tokenblend.spec.values import Unit
from tokenblend.spec.variants import as_list, extend
from tokenblend.spec.yaml_text import Place, parse_yaml
from tokenblend.wording import did_you_mean

SHIPPED_BLENDS = (Path(__file__).parent.parent / "blends").resolve()
_MAX_CONFIG_BYTES = 64 << 20
"""For the config.yaml of a version, in which every alias, base and path is spelled out."""
_BASE: Any = object()
"""The key under which merged data notes its `Base`. No file can spell it."""
_FOREIGN: Any = object()
"""Likewise for `Spec.foreign_code`."""
BlendInput = str | os.PathLike[str] | Mapping[str, Any]
_LONGEST_PATH = 4096
_WILDCARD = re.compile(r"[*?]|\[.*\]|\{.*\}")


def load_spec(blend: BlendInput, overrides: Mapping[str, Any] | None = None) -> Spec:
    """`overrides` replace top-level keys. Only they can have `trust_code`, so that no file vouches for itself."""
    given = {key: value for key, value in (overrides or {}).items() if value is not None}
    trusts_code = given.pop("trust_code", False)
    lines: dict[Place, int] = {}
    check_mapping(given, "argument")
    if isinstance(blend, Mapping):
        check_mapping(blend, "blend")
        file, data = None, _extend(_anchor(_plain(blend), os.getcwd()), ())
    else:
        file = find_blend(os.fspath(blend))
        data, lines = _read(file, ())
    base, foreign_code = data.pop(_BASE, None), data.pop(_FOREIGN, None)
    if base and "output_dir" in given:
        base = base._replace(lends_output_dir=False)
    if "scheduler" in given:
        data.pop("cluster", None)
    if any(unit.key in given for unit in Unit):
        data = {key: value for key, value in data.items() if key not in (unit.key for unit in Unit)}
    data |= _anchor(_plain(given), os.getcwd())

    def locate(place: Place) -> str:
        if place and place[0] in given:
            return "argument"
        while place and place not in lines:
            place = place[:-1]
        return redact(file or "blend") + (f", line {lines[place]}" if place else "")

    try:
        checked = Blend.model_validate(with_filters_joined(data))
    except ValidationError as error:
        raise BlendFileError(redact(describe_mistakes(error, locate))) from None
    check_sources(checked, locate)
    tree = build_tree(checked, locate)
    names = [source.name for source in tree.leaves()]
    for name in checked.caps.keys() - names:
        hint = did_you_mean(name, names, "sources")
        raise BlendFileError(f"{locate(('caps', name))}: `caps` names `{name}`, which is no source. {hint}")
    name = Path(redact(file).removesuffix("?***")).stem if file else checked.output_dir.rsplit("/", 1)[-1]
    store, benchmarks = _store_of(checked.store, checked.output_dir), build_benchmarks(checked, locate)
    spec = Spec(checked, name, file, tree, {}, store, benchmarks, tree, base).with_tree(checked, tree)
    urls = (f"the function {name}" for name in spec.function_names(tree.leaves()) if "://" in name)
    spec = replace(spec, foreign_code=None if trusts_code else foreign_code or next(urls, None))
    spec = replace(spec, listed_outputs=tuple(outputs_as_mapping(data["outputs"])) if "outputs" in data else ())
    return with_stages(spec, locate) if checked.stages else spec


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
    return normalized(os.path.join(base, path))


def _read(file: str, chain: tuple[str, ...]) -> tuple[dict[str, Any], dict[Place, int]]:
    shown = redact(file)
    if file in chain:
        circle = " -> ".join([*map(redact, chain), shown])
        raise BlendFileError(f"`extends` goes in a circle: {circle}. Remove one of them.")
    if len(chain) > MOST_BASES:
        raise BlendFileError(
            f"{redact(chain[0])}: `extends` leads through over {MOST_BASES} files. Extend one nearer to the first base."
        )
    most_bytes = _MAX_CONFIG_BYTES if os.path.basename(file) == "config.yaml" else LIMITS.blend_file_bytes
    try:
        raw = _read_bytes(file, most_bytes + 1)
    except (OSError, ImportError, ValueError) as error:
        raise BlendFileError(f"Cannot read the blend file {shown}: {redact(str(error).replace(file, shown))}") from None
    if len(raw) > most_bytes:
        raise BlendFileError(
            f"{shown} is over {most_bytes >> 20} MiB, so it is not a blend file. Data files go under `sources`."
        )
    data, lines = parse_yaml(raw, shown)
    if not isinstance(data, dict):
        raise BlendFileError(f"{shown} is not a blend file: it needs the keys `tokenizer`, `output_dir` and `sources`.")
    if as_published(data) != data and _is_published(file, raw):
        data = as_published(data)
    if "://" not in file and Path(file).resolve().parent == SHIPPED_BLENDS and "output_dir" in data:
        data["output_dir"] = absolute(data["output_dir"], os.getcwd())  # never into the installed package
    if "extends" in data:  # merged lists no longer line up with this file's
        lines = {place: line for place, line in lines.items() if place[:1] != ("sources",)}
    data = _extend(_anchor(data, os.path.dirname(file)), (*chain, file))
    code_key = next(keys_that_run_code(data), None)
    if code_key and ("://" in file or _is_published(file, raw)):
        data[_FOREIGN] = f"`{code_key}` in {shown}"
    return data, lines


def _read_bytes(file: str, most_bytes: int = -1) -> bytes:
    if "://" in file:
        import fsspec

        opened = fsspec.open(file, "rb")
    else:
        opened = open(file, "rb")  # noqa: SIM115
    with opened as stream:
        raw: bytes = stream.read(most_bytes)
    return raw


def _is_published(file: str, raw: bytes) -> bool:
    """Tell a version's config.yaml from a user's file, which may have the same name and place."""
    folder, name = os.path.split(file)
    try:
        return name == "config.yaml" and checksum(raw).encode() in _read_bytes(f"{folder}/manifest.json")
    except FileNotFoundError:
        return False


def _extend(data: dict[str, Any], chain: tuple[str, ...]) -> dict[str, Any]:
    if not isinstance(data.get("extends"), str):
        return data
    base, _ = _read(file := find_blend(data.pop("extends")), chain)
    output_dir, store = base.get("output_dir"), base.get("store")
    is_placed = isinstance(output_dir, str) and isinstance(store, str | None)
    merged = extend(base, data, redact(chain[-1]) if chain else "blend")
    if not is_placed:
        return merged | {_BASE: None}
    if set(data) <= HOW_IT_RUNS:  # the same blend, run elsewhere
        return merged | {_BASE: base.get(_BASE)}
    return merged | {_BASE: Base(file, str(output_dir), _store_of(store, str(output_dir)), "output_dir" not in data)}


def _anchor(data: Any, base: str) -> Any:
    """Make the paths of one file absolute, before it is merged with another's."""
    if not isinstance(data, dict):
        return data
    for key, value in data.items():
        if key in ("path", "output_dir", "store", "after"):
            paths = [absolute(p, base) if isinstance(p, str) and p else p for p in as_list(value)]
            data[key] = paths if isinstance(value, list) else paths[0]
        elif key == "exclude" and isinstance(value, list):
            data[key] = [absolute(item, base) if names_ids_file(item) else item for item in value]
        elif key in ("sources", "validation", "decontaminate"):
            for section in as_list(value):
                _anchor(section, base)
        elif key == "teacher" and isinstance(value, dict) and not value.get("url"):  # a server's name is no path
            _anchor(value, base)
        elif key == "scores" and isinstance(value, dict):
            for section in value.values():
                if isinstance(section, dict) and not section.get("url"):
                    _anchor(section, base)
        elif key in FUNCTION_KEYS and isinstance(value, str):
            data[key] = _anchored_function(value, base)
        elif isinstance(value, str) and value and _names_a_file(key, value, base):
            data[key] = absolute(value, base)
    return data


def _anchored_function(reference: str, base: str) -> str:
    """A module that lies beside the blend file is named by its path, since no worker has that folder on `sys.path`."""
    place, _, name = reference.rpartition(":")
    files = [place] if place.endswith(".py") else [place.replace(".", "/") + end for end in ("/__init__.py", ".py")]
    paths = (absolute(file.removeprefix("./"), base) for file in files)
    return next((f"{path}:{name}" for path in paths if place.endswith(".py") or os.path.isfile(path)), reference)


def names_ids_file(item: Any) -> bool:
    """Tell whether an item of `exclude` is a file of ids, and not an id."""
    return isinstance(item, str) and bool(re.match("[^#]*[./]", item))


def _names_a_file(key: str, value: str, base: str) -> bool:
    if key == "chat_template":
        return "{{" not in value and "{%" not in value
    if key == "exclude":
        return True
    if key not in ("tokenizer", "tokenized_with", "hf_dataset", "extends", "model", "loss", "classifier"):
        return False
    spelled_as_path = value.startswith((".", "~", "/", "file://")) or value.endswith((".json", ".yaml", ".yml"))
    return spelled_as_path or os.path.exists(absolute(value, base))


def _plain(value: Any) -> Any:
    """A private copy of a caller's mapping, with paths as text."""
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else copy.copy(value)


def normalized(path: str) -> str:
    """Remove `.` and `..` from an absolute path. After a link, `..` is the parent of the link's target.

    Other links stay as they are written, so that names and keys do not depend on where a link leads today.
    """
    if ".." not in path or len(path) > _LONGEST_PATH:
        return os.path.normpath(path)
    found = "/"
    for part in path.split("/"):
        if part == "..":
            if _WILDCARD.search(os.path.basename(found)) and not os.path.lexists(found):
                raise BlendFileError(
                    f"In {path}, `..` follows a wildcard, and could lead to many folders. Remove both."
                )
            found = os.path.dirname(os.path.realpath(found) if os.path.islink(found) else found)
        elif part not in ("", "."):
            found = os.path.join(found, part)
    return found


def nearby(path: str, folder: str) -> str | None:
    """Spell an absolute path from `folder`, if it lies below that or one step up and the step leads there."""
    relative = os.path.relpath(path, folder)
    is_near = not relative.startswith("../../") and normalized(f"{folder}/{relative}") == os.path.normpath(path)
    return relative if is_near else None
