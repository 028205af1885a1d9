"""Lists local dataset folders: `save_to_disk` output, and folders laid out as on the Hub."""

import json
import os
from pathlib import Path
from typing import Any

import msgspec

from tokenblend.errors import DataError
from tokenblend.fs.local import exists, is_folder, local_stamp
from tokenblend.hashing import key_of
from tokenblend.sources.extensions import EXTENSIONS, extension_of
from tokenblend.sources.files import InputFile, Listing
from tokenblend.sources.listing.globs import find_files
from tokenblend.sources.listing.shards import check_shards
from tokenblend.sources.listing.splits import Split, check_config, find_splits, keep_splits, listing_of
from tokenblend.sources.listing.strays import NEVER_DATA, RARELY_DATA, of_other_types, skipped_warnings
from tokenblend.spec.model import Entry
from tokenblend.wording import some_of


def is_plain_folder(entry: Entry) -> bool:
    """Tell a local folder that states no splits and is asked for none: `datasets` would guess some, and drop files."""
    root = Path(entry.hf_dataset or "")
    asks = entry.files or entry.config or entry.split or (entry.validation and entry.validation.split)
    if asks or not root.is_absolute() or not is_folder(root) or saved_splits(root):
        return False
    return not (exists(root / "README.md") and b"\nconfigs:" in (root / "README.md").read_bytes())


def list_dataset_folder(entry: Entry, held_out_split: str | None) -> Listing:
    root = Path(entry.hf_dataset or "")
    if not is_folder(root):
        raise DataError(f"There is no dataset folder at {root}. Check `hf_dataset`; for single files use `path`.")
    readme = root / "README.md"
    found: list[InputFile] = []
    if saved := saved_splits(root):
        check_config(str(root), entry.config, ["default"])
        splits = saved
    else:
        # This raises for a folder that cannot be listed, which `datasets` would skip.
        found = find_files(str(root), {})
        splits = find_splits(str(root), None, entry.config)
    splits, warnings = keep_splits(splits, entry, held_out_split)
    files = {url: _file(root, url.split("::")[-1].removeprefix("file://")) for split in splits for url in split.urls}
    listing = listing_of(str(root), None, splits, files)
    names, chosen = {file.name for file in found}, {file.name: file for file in files.values()}
    readable = {file.name for file in found if file.stamp}
    listing.warnings += warnings + skipped_warnings(of_other_types(readable, chosen))
    folders = set(map(os.path.dirname, chosen))
    broken = (name for name in names - readable if not NEVER_DATA.search(name) and not RARELY_DATA.search(name))
    # `datasets` skips them. One without a data file's extension may have led to a folder.
    lost = [name for name in broken if os.path.dirname(name) in folders or extension_of(name) not in EXTENSIONS]
    if lost:
        listing.faults.append(f"Broken links, or not regular files: {some_of(sorted(lost))}.")
    check_shards(listing, chosen, lambda name: name not in readable)
    settings = local_stamp(readme.stat()) if exists(readme) else None  # they shape what `datasets` streams
    listing.files = [
        msgspec.structs.replace(file, stamp=key_of(file.stamp, settings)) if file.options else file
        for file in listing.files
    ]
    return listing


def saved_splits(root: Path) -> list[Split]:
    if exists(index := root / "dataset_dict.json"):
        return [_saved(root / name, name) for name in _described(index, "splits")["splits"]]
    return [_saved(root, None)] if exists(root / "state.json") and exists(root / "dataset_info.json") else []


def _saved(folder: Path, name: str | None) -> Split:
    state = _described(folder / "state.json", "_data_files")
    urls = [str(folder / file["filename"]) for file in state["_data_files"]]
    return Split("default", name or state.get("_split") or "train", urls, readable=True)


def _described(path: Path, key: str) -> dict[str, Any]:
    try:
        described = json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        described = None
    if not isinstance(described, dict) or not isinstance(described.get(key), list):
        raise DataError(f"{path} is missing or damaged. Save or copy the dataset again.")
    return described


def _file(root: Path, path: str) -> InputFile:
    try:
        status = os.stat(path)
    except FileNotFoundError:
        raise DataError(f"{path} is missing. Save or copy the dataset again.") from None
    return InputFile(path, os.path.relpath(path, root), status.st_size, local_stamp(status))
