"""Asks `datasets` which files a dataset's configs and splits consist of."""

import threading
from dataclasses import dataclass, fields
from typing import Any

from tokenblend.errors import DataError
from tokenblend.hashing import key_of
from tokenblend.sources.datasets_library import loading_arguments, quiet_datasets
from tokenblend.sources.extensions import EXTENSIONS, extension_of
from tokenblend.sources.files import InputFile, Listing
from tokenblend.sources.hub_errors import naming_faults
from tokenblend.spec.model import Entry
from tokenblend.wording import did_you_mean, some_of

# A card may set these. Any other setting changes what the files mean, and only `datasets` applies it.
_HARMLESS_SETTINGS = {"name", "version", "description", "data_dir", "data_files", "features", "batch_size", "chunksize"}
_EVALUATION_SPLITS = ("test", "valid", "eval", "dev")
_one_at_a_time = threading.Lock()


@dataclass(frozen=True)
class Split:
    config: str
    name: str
    urls: list[str]
    readable: bool


def choose_splits(dataset: str, commit: str | None, entry: Entry, held_out_split: str | None) -> list[Split]:
    with (
        _one_at_a_time,
        naming_faults(dataset, f"`datasets` cannot find the splits of {dataset}", "Name its data files with `files`."),
        loading_arguments(dataset, commit) as arguments,
    ):
        datasets = quiet_datasets()
        configs = datasets.get_dataset_config_names(**arguments)
        check_config(dataset, entry.config, configs)
        splits = []
        for name in [entry.config] if entry.config else configs:
            config = datasets.load_dataset_builder(name=name, **arguments).config
            for split, urls in config.data_files.items():
                splits.append(Split(name, str(split), list(urls), _is_readable(config, urls)))
    return keep_splits(dataset, splits, entry.split, held_out_split)


def _is_readable(config: Any, urls: list[str]) -> bool:
    # By extension, as the builder's name describes the first config only. `datasets` cuts text into lines.
    kinds = {None if "::" in url else EXTENSIONS.get(extension_of(url)) for url in urls}
    usual = type(config)(**({"sep": "\t"} if kinds == {"tsv"} and hasattr(config, "sep") else {}))
    settings = {field.name for field in fields(config)} - _HARMLESS_SETTINGS
    return not kinds & {None, "text"} and all(getattr(config, name) == getattr(usual, name) for name in settings)


def check_config(dataset: str, wanted: str | None, configs: list[str]) -> None:
    if wanted and wanted not in configs:
        raise DataError(f"{dataset} has no config `{wanted}`. {did_you_mean(wanted, configs, 'configs')}")


def keep_splits(dataset: str, splits: list[Split], wanted: str | None, held_out: str | None) -> list[Split]:
    names = list(dict.fromkeys(split.name for split in splits))
    if wanted and wanted not in names:
        raise DataError(f"{dataset} has no split `{wanted}`. {did_you_mean(wanted, names, 'splits')}")
    return [split for split in splits if (split.name == wanted if wanted else split.name != held_out)]


def listing_of(dataset: str, commit: str | None, splits: list[Split], files: dict[str, InputFile]) -> Listing:
    chosen: dict[str, InputFile] = {}  # configs often overlap, as `default` does with its parts
    for split in splits:
        own = [files[url] for url in split.urls]
        for file in own if split.readable else [_streamed(dataset, commit, split, own)]:
            chosen.setdefault(file.url, file)
    names = list(dict.fromkeys(split.name for split in splits))
    evaluation = [name for name in names if name.startswith(_EVALUATION_SPLITS)] if len(names) > 1 else []
    note = f"With no `split`, training also takes the {some_of(evaluation)} split of {dataset}."
    return Listing(list(chosen.values()), commit, [note] if evaluation else [])


def _streamed(dataset: str, commit: str | None, split: Split, files: list[InputFile]) -> InputFile:
    """Describe a whole split as one file that `datasets` streams."""
    name = f"{split.config}/{split.name}"
    options = {"streamed": True, "dataset": dataset, "commit": commit, "config": split.config, "split": split.name}
    stamp = key_of([file.stamp for file in files], commit)
    return InputFile(f"datasets://{dataset}/{name}", name, sum(file.size_bytes for file in files), stamp, options)
