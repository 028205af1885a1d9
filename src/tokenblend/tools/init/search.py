"""Finds the sources behind the arguments of `init`."""

import contextlib
import os
import posixpath
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from tokenblend.errors import BlendFileError, DataError, redact
from tokenblend.sources.files import InputFile
from tokenblend.sources.hub_client import loading_arguments, naming_faults, quiet_datasets
from tokenblend.sources.listing.dataset_folders import saved_splits
from tokenblend.sources.listing.globs import covering, expand_braces, find_files, is_glob
from tokenblend.sources.listing.hub import commit_of, hub_splits
from tokenblend.sources.listing.source import list_source
from tokenblend.sources.listing.split_names import purposes_of
from tokenblend.sources.listing.strays import OF_OTHER_TOOLS, without_strays
from tokenblend.sources.record_folders import Description, find_record_folder
from tokenblend.spec.loading import absolute
from tokenblend.spec.model import Entry
from tokenblend.store.layout import Store
from tokenblend.tools.init.folders import below, find_sources, reason_of
from tokenblend.tools.init.found import RECORD_KINDS, Findings, FoundSource, Kind
from tokenblend.tools.init.shapes import shape_of, source_of
from tokenblend.wording import legible

_HUB_DATASET = re.compile(r"(hf://datasets/|https://huggingface\.co/datasets/)?(\w[\w.-]*/\w[\w.-]*)(?::([^/]+))?/?")
# Each matches the name of a file that marks a folder, which is its group.
_NOT_INPUT = {
    r"((?:.*/)?)(?:versions/[0-9a-f]{20}|memos/[\w-]+/.*[0-9a-f]{32}$)": "tokenblend's own output or store",
    r"((?:.*/)?)tokenblend-copy\.json$": "a copy of a blend",
    r"((?:.*/)?)pyvenv\.cfg$|((?:.*?/)??(?:node_modules|__pycache__)/)": "a folder of programs",
    r"(.*/)tokenizer_config\.json$": "a tokenizer or a model",
    r"((?:.*/)?)_delta_log/": "a Delta table, whose folder also holds deleted rows. Export it to Parquet",
}
_SAVED_DATASET = r"((?:.*/)?)(?:dataset_dict|dataset_info)\.json$"
_MOST_CONFIGS = 8
_KIND_BY_LAST_COLUMN: dict[str, Kind] = {
    "text": "text",
    "messages": "chat",
    "completion": "pairs",
    "output": "pairs",
    "prompt": "prompts",
    "rejected": "preference",
    "label": "kto",
}


def search(paths: Sequence[str], store: Store) -> Findings:
    findings, named, seen = Findings(), list[InputFile](), set[str]()
    folders: dict[str, list[InputFile]] = {}
    for path in dict.fromkeys(paths):
        location = absolute(path, os.getcwd())
        if on_hub := _hub_dataset(path):
            try:
                _find_on_hub(on_hub[2], on_hub[3], store, findings)
            except DataError as error:
                raise (error if on_hub[1] else BlendFileError(f"There is no folder at {location}. {error}")) from None
            continue
        if found := find_record_folder(location, {}):
            findings.sources.append(_exported_source(location, found.description))
            continue
        patterns = expand_braces(location)
        files = [file for pattern in patterns for file in find_files(pattern, {}) or find_files(f"{pattern}.bin", {})]
        files = [file for file in files if file.stamp or not OF_OTHER_TOOLS.search(file.name)]
        if not files:
            raise BlendFileError(f"There is no file at {redact(location)}. Check the path.")
        # Megatron's pairs are named by either file, or by their prefix.
        if len(files) == 1 and (url := files[0].url).endswith((".bin", ".idx")):
            files = [*find_files(f"{url[:-4]}.bin", {}), *find_files(f"{url[:-4]}.idx", {})] or files
        is_folder = len(patterns) == 1 and not is_glob(location) and files[0].url.startswith(f"{location}/")
        files = [file for file in files if file.url not in seen]
        seen.update(file.url for file in files)
        if is_folder:
            folders[location] = files
        elif any(map(is_glob, patterns)):
            named += _as_a_run_would(patterns, files, findings)
        else:
            named += files
    for root, files in _with_splits_joined(folders).items():
        _search_folder(root, files, store, findings)
    # Files that were named one by one, as a shell does with a glob, may still be shards of one source.
    for storage in dict.fromkeys(_storage_of(file.url) for file in named):
        files = [file for file in named if _storage_of(file.url) == storage]
        root = os.path.commonprefix([file.url for file in files]).rpartition("/")[0]
        find_sources(root, list(below(root, files)), True, findings)
    _name_uniquely(findings.sources)
    _name_uniquely(findings.evaluation)
    return findings


def _exported_source(folder: str, description: Description) -> FoundSource:
    kind = _KIND_BY_LAST_COLUMN[description.columns[-1]]
    source = FoundSource(posixpath.basename(folder), kind, {"path": folder}, is_export=True)
    source.has_validation_files = bool(description.validation)
    source.reference_fields = list(description.fields) if kind in RECORD_KINDS else []
    return source


def _as_a_run_would(patterns: list[str], files: list[InputFile], findings: Findings) -> list[InputFile]:
    """Leave out what a run would not take for data, if these patterns were its `path`."""
    kept: set[str] = set()
    for pattern in patterns:
        covers = covering(pattern)
        own = [file for file in files if covers(file.url) or not file.stamp]
        kept.update(file.url for file in without_strays(pattern, own, None)[0])
    strays = [file for file in files if file.url not in kept and not file.url.endswith((".bin", ".idx"))]
    findings.skip([file.shown for file in strays], "not data, by the name")
    unwanted = {file.url for file in strays}
    return [file for file in files if file.url not in unwanted]


def _with_splits_joined(folders: dict[str, list[InputFile]]) -> dict[str, list[InputFile]]:
    """Take neighbours like train/ and val/ for parts of their parent, or the second would be trained on."""
    purposes = purposes_of(map(posixpath.basename, folders))
    splits = [folder for folder in folders if posixpath.basename(folder) in purposes]
    joined: dict[str, list[InputFile]] = {}
    for folder, files in folders.items():
        parent = posixpath.dirname(folder)
        has_neighbour = folder in splits and any(
            other != folder and posixpath.dirname(other) == parent for other in splits
        )
        root = parent if has_neighbour else folder
        joined.setdefault(root, []).extend(below(root, files))
    return joined


def _storage_of(url: str) -> str:
    return match[0] if (match := re.match(r"\w+://[^/]*", url)) else ""


def _hub_dataset(path: str) -> re.Match[str] | None:
    """Take `org/name` for a Hub dataset, unless there is a folder `org`: then it is a path, perhaps mistyped."""
    match = _HUB_DATASET.fullmatch(path)
    return match if match and (match[1] or not os.path.lexists(path.partition("/")[0])) else None


def _marked_folders(pattern: str, files: list[InputFile]) -> list[str]:
    """List the outermost folders that hold a marking file. Each ends in a slash, and the root is ""."""
    matches = filter(None, (re.match(pattern, file.name) for file in files))
    folders = sorted({match[match.lastindex or 0] for match in matches})
    return [inner for inner in folders if not any(inner != outer and inner.startswith(outer) for outer in folders)]


def _search_folder(root: str, files: list[InputFile], store: Store, findings: Findings) -> None:
    for pattern, reason in _NOT_INPUT.items():
        folders = _marked_folders(pattern, files)
        findings.skip([redact(legible(f"{root}/{folder}")) for folder in folders], reason)
        files = [file for file in files if not file.name.startswith(tuple(folders))]
    names = {file.name for file in files}
    for folder in _marked_folders(_SAVED_DATASET, files) if root.startswith("/") else []:
        if {f"{folder}dataset_dict.json", f"{folder}state.json"} & names:
            try:
                _find_in_saved(posixpath.normpath(f"{root}/{folder}"), store, findings)
            except DataError as error:
                findings.skip([legible(f"{root}/{folder}")], str(error))
            files = [file for file in files if not file.name.startswith(folder)]
    find_sources(root, files, False, findings)


def _name_uniquely(sources: list[FoundSource]) -> None:
    for source in sources:
        source.name = re.sub(r"[^\w.]+", "-", legible(source.name)).strip("-.")[:60] or "data"
    counts, taken = Counter(source.name for source in sources), set[str]()
    for source in sources:
        name = f"{source.name}-{source.kind}" if counts[source.name] > 1 else source.name
        candidates = (name if number == 1 else f"{name}-{number}" for number in range(1, len(taken) + 2))
        source.name = next(free for free in candidates if free not in taken)
        taken.add(source.name)


def _find_on_hub(repo: str, config: str | None, store: Store, findings: Findings) -> None:
    commit = commit_of(repo, None, retry_unreachable=False)
    with (
        naming_faults(repo, f"`datasets` cannot find the configs of {repo}", "Name its data files in a blend file."),
        loading_arguments(repo, commit) as arguments,
    ):
        configs = quiet_datasets().get_dataset_config_names(**arguments)
    # One of these names stands for the others, which would then be trained on twice.
    whole = [name for name in ("default", "all", "main") if name in configs][:1]
    chosen = [config] if config else whole or (configs if len(configs) <= _MOST_CONFIGS else configs[:1])
    others = [] if config else [f"{repo}:{name}" for name in configs if name not in chosen]
    findings.skip(others, "another config, which may overlap. Name it to include it")
    for name in chosen:
        splits = hub_splits(repo, commit, name)
        keys = {"hf_dataset": repo} | ({"config": name} if configs != ["default"] else {})
        _add_splits(keys, [split.name for split in splits], store, findings)


def _find_in_saved(folder: str, store: Store, findings: Findings) -> None:
    _add_splits({"hf_dataset": folder}, [split.name for split in saved_splits(Path(folder))], store, findings)


def _add_splits(dataset: dict[str, str], splits: list[str], store: Store, findings: Findings) -> None:
    shown = redact(":".join(dataset.values()))
    purposes = purposes_of(splits)
    valid = [name for name in splits if purposes.get(name) == "valid"][:1]
    train = [name for name in splits if purposes.get(name, "train") == "train"]
    notes = [] if train else ["Its splits are named like evaluation data, and would be trained on."]
    train, valid = (train, valid) if train else (splits, [])
    unused = [name for name in splits if name not in train + valid]
    findings.skip([f"{shown} (split {name})" for name in unused], "test data, to be kept out of training")
    for split in unused:
        with contextlib.suppress(DataError):  # it is skipped in any case
            findings.evaluation.append(_split_as_source(dataset, split, True, store))
    for split in train:
        try:
            source = _split_as_source(dataset, split, len(train) > 1, store)
        except _UnusableError as error:
            findings.skip([f"{shown} (split {split})"], str(error))
            continue
        source.notes += notes
        if valid and split == train[0]:
            source.keys["validation"] = {"split": valid[0]}
        findings.sources.append(source)


class _UnusableError(DataError):
    """A split's files are there, and cannot be a source."""


def _split_as_source(dataset: dict[str, str], split: str, names_split: bool, store: Store) -> FoundSource:
    files = list_source(Entry.model_validate(dataset | {"split": split, "incomplete": "allow"}), store, ())[0].files
    try:
        shape = shape_of(files[0])
    except DataError as error:
        raise _UnusableError(reason_of(error, files[0])) from None
    parts = [dataset["hf_dataset"].rpartition("/")[2], dataset.get("config"), split if names_split else None]
    name = "-".join(part for part in parts if part and part != "default")
    return source_of(name, {**dataset, "split": split}, [shape], files)
