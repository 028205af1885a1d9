"""Local dataset folders: `save_to_disk` output, and folders laid out as on the Hub."""

import json
import os
from pathlib import Path

import msgspec

from tokenblend.errors import DataError
from tokenblend.hashing import key_of
from tokenblend.sources.files import InputFile, Listing, local_stamp
from tokenblend.sources.splits import Split, choose_splits, keep_splits, listing_of
from tokenblend.spec.model import Entry


def list_dataset_folder(entry: Entry, held_out_split: str | None) -> Listing | None:
    """None for a plain folder of files, from which `datasets` would guess splits and drop the rest."""
    root = Path(entry.hf_dataset or "")
    if not root.is_dir():
        raise DataError(f"There is no dataset folder at {root}. Check `hf_dataset`; for single files use `path`.")
    readme = root / "README.md"
    if (root / "dataset_dict.json").exists():
        saved = [_saved(root / name, name) for name in json.loads((root / "dataset_dict.json").read_bytes())["splits"]]
        splits = keep_splits(str(root), saved, entry.split, held_out_split)
    elif (root / "state.json").exists():
        splits = keep_splits(str(root), [_saved(root, None)], entry.split, held_out_split)
    elif entry.config or entry.split or held_out_split or (readme.exists() and b"\nconfigs:" in readme.read_bytes()):
        splits = choose_splits(str(root), None, entry, held_out_split)
    else:
        return None
    files = {url: _file(root, url.split("::")[-1].removeprefix("file://")) for split in splits for url in split.urls}
    listing = listing_of(str(root), None, splits, files)
    settings = local_stamp(readme.stat()) if readme.exists() else None  # they shape what `datasets` streams
    listing.files = [
        msgspec.structs.replace(file, stamp=key_of(file.stamp, settings)) if file.options else file
        for file in listing.files
    ]
    return listing


def _saved(folder: Path, name: str | None) -> Split:
    state = json.loads((folder / "state.json").read_bytes())
    urls = [str(folder / file["filename"]) for file in state["_data_files"]]
    return Split("default", name or state.get("_split") or "train", urls, readable=True)


def _file(root: Path, path: str) -> InputFile:
    status = os.stat(path)
    return InputFile(path, os.path.relpath(path, root), status.st_size, local_stamp(status))
