"""Lists the files that a source consists of."""

import re
from collections import Counter
from collections.abc import Sequence

import msgspec

from tokenblend.errors import DataError, redact
from tokenblend.sources.files import InputFile, Listing
from tokenblend.sources.listing.dataset_folders import list_dataset_folder
from tokenblend.sources.listing.globs import expand_braces, find_files, is_glob
from tokenblend.sources.listing.hub import list_dataset
from tokenblend.sources.listing.own_folders import own_warnings, without_own
from tokenblend.sources.listing.shards import shard_warnings
from tokenblend.sources.listing.strays import skipped_warnings, warnings_about, without_strays
from tokenblend.sources.readers.llmc_shards import link_shards
from tokenblend.sources.readers.megatron_prefixes import pair_prefixes
from tokenblend.spec.model import Entry
from tokenblend.store.layout import Store


def list_source(entry: Entry, store: Store, own_folders: Sequence[str]) -> tuple[Listing, Listing | None]:
    """List the training files, and the validation files if they are others.

    `own_folders` are the store, and then the output folders.
    """
    rule, valid = entry.validation, None
    if rule and (rule.path or rule.split or rule.files):
        elsewhere = {
            "path": rule.path,
            "split": rule.split,
            "files": rule.files,
            "max_shards": None,
            "validation": None,
        }
        valid = _list(entry.model_copy(update=elsewhere), store, own_folders, set())
    held_out = {file.url for file in valid.files} if valid else set()
    train = _list(entry, store, own_folders, held_out | {url.removesuffix(".bin") + ".idx" for url in held_out})
    # A dataset's own splits have been warned of by name.
    train.warnings += warnings_about(train.files) if entry.files or not train.commit else []
    train.warnings += [warning for warning in valid.warnings if warning not in train.warnings] if valid else []
    return train, valid


def _list(entry: Entry, store: Store, own_folders: Sequence[str], held_out: set[str]) -> Listing:
    listing = _list_input(entry, store, own_folders)
    files = [file for file in listing.files if file.url not in held_out]
    if entry.format == "llmc":
        files = link_shards([file for file in files if file.name.lower().endswith(".bin")] or files, entry.max_shards)
    elif entry.format == "megatron":
        files = pair_prefixes(files)[: entry.max_shards]
    if not files:
        raise DataError("No training file is left once validation has its own. Check `validation` and `format`.")
    return Listing(_with_unique_names(files), listing.commit, listing.warnings + shard_warnings(listing.files, entry))


def _list_input(entry: Entry, store: Store, own_folders: Sequence[str]) -> Listing:
    dataset, held_out_split = entry.hf_dataset or "", entry.validation.split if entry.validation else None
    if entry.path:
        return _list_paths(entry.path, entry, own_folders)
    if not dataset.startswith("/"):
        return list_dataset(entry, store, held_out_split)
    if entry.files:
        return _list_paths([f"{dataset}/{file}" for file in entry.files], entry, own_folders)
    return list_dataset_folder(entry, held_out_split) or _list_paths([dataset], entry, own_folders)


def _list_paths(paths: list[str], entry: Entry, own_folders: Sequence[str]) -> Listing:
    files: dict[str, InputFile] = {}
    skipped: list[str] = []
    in_output: list[str] = []
    for path in (one for pattern in paths for one in expand_braces(pattern)):
        found, left_out = without_own(path, find_at(path, entry), own_folders)
        kept, doubtful = without_strays(path, found, entry.format)
        left_out = without_strays(path, left_out, entry.format)[0]
        if not kept:
            what = "No data file matches" if is_glob(path) else "There is no data file at"
            problem = f"{what} {redact(path)}. Check the path; a relative one starts at the blend file."
            why = [*skipped_warnings(doubtful), *own_warnings([file.name for file in left_out])]
            raise DataError(" ".join([problem, *why]))
        for file in kept:
            if not file.stamp:
                raise DataError(f"{file.shown} is a broken link or not a regular file. Mend it, or leave it out.")
            files.setdefault(file.url, file)
        skipped += doubtful
        in_output += [file.name for file in left_out]
    return Listing(list(files.values()), warnings=skipped_warnings(skipped) + own_warnings(in_output))


def find_at(path: str, entry: Entry) -> list[InputFile]:
    """List every file that one path stands for, strays too."""
    if entry.format != "megatron":
        return find_files(path, entry.storage_options)
    prefix = re.sub(r"\.(bin|idx)$", "", path)
    pairs = [file for suffix in (".bin", ".idx") for file in find_files(prefix + suffix, entry.storage_options)]
    if not is_glob(path):
        return pairs or find_files(path, entry.storage_options)
    in_folders = (
        one for one in find_files(path, entry.storage_options) if one.url.endswith((".bin", ".idx")) or not one.stamp
    )
    return sorted({file.url: file for file in (*pairs, *in_folders)}.values(), key=lambda file: file.name)


def _with_unique_names(files: list[InputFile]) -> list[InputFile]:
    seen: Counter[str] = Counter()
    unique = []
    for file in files:
        seen[file.name] += 1
        count = seen[file.name]
        unique.append(file if count == 1 else msgspec.structs.replace(file, name=f"#{count}/{file.name}"))
    return unique
