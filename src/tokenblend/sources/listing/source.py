"""Lists the files that a source consists of."""

import functools
import itertools
import json
import os
import re
from collections import Counter
from collections.abc import Sequence

import msgspec

from tokenblend.errors import DataError, redact
from tokenblend.fs.filesystems import is_local
from tokenblend.fs.local import is_link
from tokenblend.sources.files import InputFile, Listing
from tokenblend.sources.listing.dataset_folders import is_plain_folder, list_dataset_folder
from tokenblend.sources.listing.globs import expand_braces, find_files, is_glob, split_glob
from tokenblend.sources.listing.hub import list_dataset
from tokenblend.sources.listing.shards import check_matched_shards
from tokenblend.sources.listing.split_names import unnamed_evaluation
from tokenblend.sources.listing.splits import takes_evaluation
from tokenblend.sources.listing.strays import NEVER_DATA, refuse_to_skip_documents, skipped_warnings, without_strays
from tokenblend.sources.readers.llmc_shards import link_shards
from tokenblend.sources.readers.megatron_prefixes import pair_prefixes
from tokenblend.spec.model import Entry
from tokenblend.store.layout import KINDS, SWEEP, SWEEP_INDEX, TOP_LEVEL, Store
from tokenblend.wording import counted, some_of

_IN_STORE = rf"({'|'.join(KINDS)}|published|leases)/"
_IN_OUTPUT = (
    rf"({SWEEP}/[^/]+/)?(versions/[0-9a-f]{{20}}|\.locks/|({'|'.join(TOP_LEVEL)})$)"
    rf"|{SWEEP}/({SWEEP_INDEX}|weights\.csv|report\.html)$"
)


def list_source(entry: Entry, store: Store, own_folders: Sequence[str]) -> tuple[Listing, Listing | None]:
    """List the training files, and the validation files if they are others.

    `own_folders` are the store, and then the output folders.
    """
    entry = entry.model_copy(update={"files": ["**"]}) if is_plain_folder(entry) else entry
    rule, valid = entry.validation, None
    if rule and (rule.path or rule.split or rule.files):
        elsewhere = {
            "path": rule.path,
            "split": rule.split,
            "files": rule.files,
            "max_shards": None,
            "validation": None,
        }
        other = entry.model_copy(update=elsewhere)
        valid = _finish(_list_input(other, store, own_folders), other, set())
    held_out = {file.url for file in valid.files} if valid else set()
    held_out |= {url.removesuffix(".bin") + ".idx" for url in held_out}
    train = _finish(_without_evaluation(_list_input(entry, store, own_folders), entry, held_out), entry, held_out)
    if valid:
        train.warnings += [warning for warning in valid.warnings if warning not in train.warnings]
    return train, valid


def settle_faults(faults: list[str], entry: Entry) -> list[str]:
    """Stop at signs that the input is incomplete. If the entry allows that, give them back as warnings."""
    if faults and entry.incomplete != "allow":
        raise DataError(
            f"{' '.join(faults)} Fetch or write the data again. To go on with what is there, add to the source:\n"
            "  incomplete: allow"
        )
    return faults


def _without_evaluation(listing: Listing, entry: Entry, held_out: set[str]) -> Listing:
    unnamed = set(listing.evaluation) - held_out
    if not unnamed or takes_evaluation(entry):
        return listing
    left_out = [file for file in listing.files if file.url in unnamed]
    key = "path" if entry.path else "files"
    what = f"named as a test or validation split: {some_of(file.name for file in left_out)}"
    kept = [file for file in listing.files if file.url not in unnamed]
    if not kept:
        first = left_out[0].shown if entry.path else left_out[0].name
        raise DataError(
            f"All of its files are {what}. To train on them, name them, as in:\n"
            f"  {key}: {json.dumps(first, ensure_ascii=False)}"
        )
    note = f"Left out {counted(len(left_out), 'file')} {what}. To train on one, name it in `{key}`."
    return msgspec.structs.replace(listing, files=kept, warnings=[*listing.warnings, note])


def _finish(listing: Listing, entry: Entry, held_out: set[str]) -> Listing:
    """Make the files that are read out of those that were found, and check that none is missing."""
    files = [file for file in listing.files if file.url not in held_out]
    if entry.format == "llmc":
        shards = [file for file in files if file.name.lower().endswith(".bin")] or files
        files = link_shards(shards, entry.max_shards, allows_gaps=entry.incomplete == "allow")
    elif entry.format == "megatron":
        files = pair_prefixes(files)[: entry.max_shards]
    if not files:
        raise DataError("No training file is left once validation has its own. Check `validation` and `format`.")
    checked = Listing([], listing.commit, list(listing.warnings), list(listing.faults))
    check_matched_shards(checked, [*files, *(file for file in listing.files if file.url in held_out)], entry)
    distinct: dict[str, InputFile] = {}
    for file in files:
        distinct.setdefault(file.stamp if is_local(file.url) else file.url, file)  # a local stamp holds the inode
    if repeats := [file.name for file in files if is_local(file.url) and distinct[file.stamp] is not file]:
        checked.warnings.append(f"Links lead to the same file, which is read once. Left out: {some_of(repeats)}.")
    warnings = checked.warnings + settle_faults(checked.faults, entry)
    return Listing(_with_unique_names(list(distinct.values())), listing.commit, warnings)


def _list_input(entry: Entry, store: Store, own_folders: Sequence[str]) -> Listing:
    dataset, held_out_split = entry.hf_dataset or "", entry.validation.split if entry.validation else None
    if entry.path:
        return _list_paths(entry.path, entry, own_folders)
    if not dataset.startswith("/"):
        return list_dataset(entry, store, held_out_split)
    if entry.files:
        return _list_paths([f"{dataset}/{file}" for file in entry.files], entry, own_folders)
    return list_dataset_folder(entry, held_out_split)


def _list_paths(paths: list[str], entry: Entry, own_folders: Sequence[str]) -> Listing:
    files: dict[str, InputFile] = {}
    skipped: list[str] = []
    in_output: list[str] = []
    wanted: set[str] = set()
    for path in itertools.chain.from_iterable(map(expand_braces, paths)):
        found, left_out = _without_own(path, find_at(path, entry), own_folders)
        kept, doubtful = without_strays(path, found, entry.format)
        left_out = without_strays(path, left_out, entry.format)[0]
        if not kept:
            what = "No data file matches" if is_glob(path) else "There is no data file at"
            problem = f"{what} {redact(path)}. Check the path; a relative one starts at the blend file."
            why = [*skipped_warnings(doubtful), *_own_warnings([file.name for file in left_out])]
            raise DataError(" ".join([problem, *why]))
        _refuse_to_skip_documents(path, entry, found, kept, doubtful)
        is_one_file = [file.url for file in kept] == [path]
        unnamed = set() if is_one_file else unnamed_evaluation([file.name for file in kept], *split_glob(path))
        wanted.update(file.url for file in kept if file.name not in unnamed)
        for file in kept:
            if not file.stamp:
                raise DataError(f"{file.shown} is a broken link or not a regular file. Mend it, or leave it out.")
            files.setdefault(file.url, file)
        skipped += doubtful
        in_output += [file.name for file in left_out]
    unfinished = [name for name in skipped if "_temporary/" in name]
    return Listing(
        list(files.values()),
        warnings=skipped_warnings(name for name in skipped if "_temporary/" not in name) + _own_warnings(in_output),
        faults=[f"A job has not finished writing: {some_of(unfinished)}."] if unfinished else [],
        evaluation=[url for url in files if url not in wanted],
    )


def _refuse_to_skip_documents(
    path: str, entry: Entry, found: list[InputFile], kept: list[InputFile], doubtful: list[str]
) -> None:
    if entry.format not in (None, "text"):  # it says which files are meant
        return
    names = {name for name in doubtful if not NEVER_DATA.search(name)}
    skipped = [file for file in found if file.name in names]
    if entry.path:
        refuse_to_skip_documents("path", path, skipped, kept)
    else:
        refuse_to_skip_documents("files", path.removeprefix(entry.hf_dataset or "").lstrip("/"), skipped, kept)


def find_at(path: str, entry: Entry) -> list[InputFile]:
    """List every file that one path stands for, strays too."""
    if entry.format != "megatron":
        return find_files(path, entry.storage_options)
    prefix = re.sub(r"\.(bin|idx)$", "", path)
    pairs = [file for suffix in (".bin", ".idx") for file in find_files(prefix + suffix, entry.storage_options)]
    if not is_glob(path):
        return pairs or find_files(path, entry.storage_options)
    in_folders = (
        file
        for file in find_files(path, entry.storage_options)
        if file.url.endswith((".bin", ".idx")) or not file.stamp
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


def _without_own(
    path: str, found: list[InputFile], own_folders: Sequence[str]
) -> tuple[list[InputFile], list[InputFile]]:
    """Return the files that may be read, and those in `own_folders` that may not though they could be the user's.

    The first of `own_folders` is the store, and the others are output folders. A path that starts within one of them
    is meant to read the user's files there, and one that starts within what tokenblend wrote is meant to read that.
    """
    real_folder = functools.cache(lambda url: os.path.realpath(url) if is_local(url) else url)

    def real_file(url: str) -> str:
        folder, _, name = url.rpartition("/")
        return os.path.realpath(url) if is_local(url) and is_link(url) else f"{real_folder(folder)}/{name}"

    root, pattern = split_glob(path)
    start, own = f"{real_folder(root)}/", [f"{real_folder(folder)}/" for folder in own_folders]
    if not pattern and start in own:
        raise DataError(f"{redact(path)} is also the output folder or the store. Give those a folder of their own.")
    places = (f"{re.escape(folder)}({_IN_OUTPUT if number else _IN_STORE})" for number, folder in enumerate(own))
    is_written = re.compile("|".join(places)).match
    if not own or is_written(start) or is_written(start[:-1]):
        return found, []
    avoided = tuple(folder for folder in own if not start.startswith(folder))
    placed = [(file, real) for file in found if not is_written(real := real_file(file.url))]
    return (
        [file for file, real in placed if not real.startswith(avoided)],
        [file for file, real in placed if real.startswith(avoided)],
    )


def _own_warnings(names: list[str]) -> list[str]:
    note = f"Skipped {counted(len(names), 'file')} in the blend's own output folder or store: {some_of(names)}."
    return [note] if names else []
