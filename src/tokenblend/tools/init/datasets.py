"""Finds the sources in a Hub dataset, or in a folder that `save_to_disk` wrote."""

from pathlib import Path

from tokenblend.errors import DataError, redact
from tokenblend.sources.datasets_library import loading_arguments, quiet_datasets
from tokenblend.sources.hub_errors import naming_faults
from tokenblend.sources.listing.dataset_folders import saved_splits
from tokenblend.sources.listing.hub import commit_of, hub_splits
from tokenblend.sources.listing.source import list_source
from tokenblend.sources.listing.split_names import purposes_of
from tokenblend.spec.model import Entry
from tokenblend.store.layout import Store
from tokenblend.tools.init.folders import reason_of
from tokenblend.tools.init.found import Findings
from tokenblend.tools.init.shapes import shape_of, source_of

_MOST_CONFIGS = 8


def find_on_hub(repo: str, config: str | None, store: Store, findings: Findings) -> None:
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


def find_in_saved(folder: str, store: Store, findings: Findings) -> None:
    _add_splits({"hf_dataset": folder}, [split.name for split in saved_splits(Path(folder))], store, findings)


def _add_splits(dataset: dict[str, str], splits: list[str], store: Store, findings: Findings) -> None:
    shown = redact(":".join(dataset.values()))
    purposes = purposes_of(splits)
    valid = [name for name in splits if purposes.get(name) == "valid"][:1]
    train = [name for name in splits if purposes.get(name, "train") == "train"]
    notes = [] if train else ["Its splits are named like evaluation data, and would be trained on."]
    train, valid = (train, valid) if train else (splits, [])
    unused = [f"{shown} (split {name})" for name in splits if name not in train + valid]
    findings.skip(unused, "test data, to be kept out of training")
    for split in train:
        files = list_source(Entry.model_validate(dataset | {"split": split, "incomplete": "allow"}), store, ())[0].files
        try:
            shape = shape_of(files[0])
        except DataError as error:
            findings.skip([f"{shown} (split {split})"], reason_of(error, files[0]))
            continue
        parts = [dataset["hf_dataset"].rpartition("/")[2], dataset.get("config"), split if len(train) > 1 else None]
        name = "-".join(part for part in parts if part and part != "default")
        source = source_of(name, {**dataset, "split": split}, [shape], files)
        source.notes += notes
        if valid and split == train[0]:
            source.keys["validation"] = {"split": valid[0]}
        findings.sources.append(source)
