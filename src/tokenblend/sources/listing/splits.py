"""Asks `datasets` which files a dataset's configs and splits consist of."""

import threading
from dataclasses import dataclass, fields
from typing import Any

from tokenblend.errors import DataError
from tokenblend.hashing import key_of
from tokenblend.sources.extensions import EXTENSIONS, extension_of
from tokenblend.sources.files import InputFile, Listing
from tokenblend.sources.hub_client import loading_arguments, naming_faults, quiet_datasets
from tokenblend.sources.listing.split_names import for_evaluation
from tokenblend.spec.model import Benchmark, Entry
from tokenblend.wording import did_you_mean, some_of

# A card may set these. Any other setting changes what the files mean, and only `datasets` applies it.
_HARMLESS_SETTINGS = {"name", "version", "description", "data_dir", "data_files", "features", "batch_size", "chunksize"}
_one_at_a_time = threading.Lock()


@dataclass(frozen=True)
class Split:
    config: str
    name: str
    urls: list[str]
    readable: bool


def find_splits(dataset: str, commit: str | None, wanted_config: str | None) -> list[Split]:
    with (
        _one_at_a_time,
        naming_faults(dataset, f"`datasets` cannot find the splits of {dataset}", "Name its data files with `files`."),
        loading_arguments(dataset, commit) as arguments,
    ):
        datasets = quiet_datasets()
        configs = datasets.get_dataset_config_names(**arguments)
        check_config(dataset, wanted_config, configs)
        splits = []
        for name in [wanted_config] if wanted_config else configs:
            config = datasets.load_dataset_builder(name=name, **arguments).config
            for split, urls in config.data_files.items():
                splits.append(Split(name, str(split), list(urls), _is_readable(config, urls)))
    return splits


def _is_readable(config: Any, urls: list[str]) -> bool:
    # By extension, as the builder's name describes the first config only. `datasets` cuts text into lines.
    kinds = {None if "::" in url else EXTENSIONS.get(extension_of(url)) for url in urls}
    usual = type(config)(**({"sep": "\t"} if kinds == {"tsv"} and hasattr(config, "sep") else {}))
    settings = {field.name for field in fields(config)} - _HARMLESS_SETTINGS
    return not kinds & {None, "text"} and all(getattr(config, name) == getattr(usual, name) for name in settings)


def check_config(dataset: str, wanted: str | None, configs: list[str]) -> None:
    if wanted and wanted not in configs:
        raise DataError(f"{dataset} has no config `{wanted}`. {did_you_mean(wanted, configs, 'configs')}")


def takes_evaluation(entry: Entry) -> bool:
    """Tell whether an entry reads test and validation data that it does not name."""
    return isinstance(entry, Benchmark) or entry.compat == "modelopt"


def keep_splits(splits: list[Split], entry: Entry, held_out: str | None) -> tuple[list[Split], list[str]]:
    """Give the splits that an entry reads, and the warnings about that choice."""
    dataset, names = entry.hf_dataset, list(dict.fromkeys(split.name for split in splits))
    if entry.split:
        if entry.split not in names:
            raise DataError(f"{dataset} has no split `{entry.split}`. {did_you_mean(entry.split, names, 'splits')}")
        return [split for split in splits if split.name == entry.split], []
    evaluation = sorted(for_evaluation(names) - {held_out})
    others = [split for split in splits if split.name != held_out]
    if not evaluation or isinstance(entry, Benchmark):
        return others, []
    if takes_evaluation(entry):
        return others, [f"As in ModelOpt, training also takes the {some_of(evaluation)} split of {dataset}."]
    kept = [split for split in others if split.name not in evaluation]
    if not kept:
        raise DataError(
            f"{dataset} has no split for training, only {some_of(evaluation)}. To train on that, add:\n"
            f"  split: {evaluation[0]}\nTo read other files of it, name them with `files`."
        )
    return kept, [f"Left out the {some_of(evaluation)} split of {dataset}. To train on one, name it with `split`."]


def listing_of(dataset: str, commit: str | None, splits: list[Split], files: dict[str, InputFile]) -> Listing:
    chosen: dict[str, InputFile] = {}  # configs often overlap, as `default` does with its parts
    for split in splits:
        own = [files[url] for url in split.urls]
        for file in own if split.readable else [_streamed(dataset, commit, split, own)]:
            chosen.setdefault(file.url, file)
    return Listing(list(chosen.values()), commit)


def _streamed(dataset: str, commit: str | None, split: Split, files: list[InputFile]) -> InputFile:
    """Describe a whole split as one file that `datasets` streams."""
    name = f"{split.config}/{split.name}"
    options = {"streamed": True, "dataset": dataset, "commit": commit, "config": split.config, "split": split.name}
    stamp = key_of([file.stamp for file in files], commit)
    return InputFile(f"datasets://{dataset}/{name}", name, sum(file.size_bytes for file in files), stamp, options)
