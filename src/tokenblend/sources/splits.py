"""Asking `datasets` which files a dataset's configs and splits consist of."""

import threading
from dataclasses import dataclass
from typing import Any

from tokenblend.errors import DataError
from tokenblend.hashing import key_of
from tokenblend.sources.files import InputFile, Listing
from tokenblend.sources.readers import EXTENSIONS, extension_of
from tokenblend.spec.model import Entry
from tokenblend.wording import did_you_mean, some_of

# Settings of a README's config that change what the files mean, and that only `datasets` applies.
_READING_SETTINGS = (
    "field",
    "filters",
    "names",
    "column_names",
    "skiprows",
    "escapechar",
    "comment",
    "quoting",
    "nrows",
)
_EVALUATION_SPLITS = ("test", "valid", "eval", "dev")
_one_at_a_time = threading.Lock()


@dataclass(frozen=True)
class Split:
    config: str
    name: str
    urls: list[str]
    readable: bool


def quiet_datasets() -> Any:
    import datasets

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    datasets.disable_progress_bars()
    return datasets


def choose_splits(dataset: str, commit: str | None, entry: Entry, held_out_split: str | None) -> list[Split]:
    with _one_at_a_time:
        datasets = quiet_datasets()
        configs = datasets.get_dataset_config_names(dataset, revision=commit)
        if entry.config and entry.config not in configs:
            raise DataError(
                f"{dataset} has no config `{entry.config}`. {did_you_mean(entry.config, configs, 'configs')}"
            )
        splits = []
        for name in [entry.config] if entry.config else configs:
            config = datasets.load_dataset_builder(dataset, name, revision=commit).config
            plain = not any(getattr(config, setting, None) for setting in _READING_SETTINGS)
            for split, urls in config.data_files.items():
                # By extension, as the builder's name describes the first config only. `datasets` cuts text into lines.
                known = all(EXTENSIONS.get(extension_of(url)) not in (None, "text") and "::" not in url for url in urls)
                splits.append(Split(name, str(split), list(urls), plain and known))
    return keep_splits(dataset, splits, entry.split, held_out_split)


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
    """A whole split as one file that `datasets` streams."""
    name = f"{split.config}/{split.name}"
    options = {"streamed": True, "path": dataset, "name": split.config, "split": split.name, "revision": commit}
    stamp = key_of([file.stamp for file in files], commit)
    return InputFile(f"datasets://{dataset}/{name}", name, sum(file.size_bytes for file in files), stamp, options)
