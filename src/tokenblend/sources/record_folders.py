"""Makes a source of the folder of a `records` export, by what its dataset card says."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import yaml

from tokenblend.errors import DataError
from tokenblend.fs.filesystems import filesystem, is_local, is_object_store, request_to
from tokenblend.sources.extensions import extension_of
from tokenblend.sources.listing.globs import is_glob
from tokenblend.spec.source_options import RIVAL_KEYS, Validation
from tokenblend.spec.tree import Source
from tokenblend.store.layout import MANIFEST

CARD, CARD_KEY = ".huggingface.yaml", "tokenblend"
_KEYS = {
    "text": "content_field",
    "messages": "content_field",
    "prompt": "prompt_field",
    "completion": "response_field",
    "chosen": "chosen_field",
    "rejected": "rejected_field",
    "label": "label_field",
    "input": "prompt_field",
    "output": "response_field",
}
"""The key of a source that names each standard column."""


class Description(msgspec.Struct):
    columns: tuple[str, ...]
    """The standard ones that every record has."""
    has_own_ids: bool
    """The pieces of a split text share its id, so `dedup` would take them for copies."""
    train: str
    validation: str | None = None
    """These two are globs."""
    fields: tuple[str, ...] = ()
    """The columns that `fields` added."""


class RecordFolder(NamedTuple):
    url: str
    description: Description


def with_folder_keys(source: Source) -> Source:
    """Give a source that names such a folder the keys that read it back. Keys of its own come first."""
    entry = source.entry
    paths = entry.path or ([entry.hf_dataset] if entry.hf_dataset and not entry.given("split", "files") else [])
    is_one_folder = len(paths) == 1 and (entry.path or paths[0].startswith("/"))
    found = find_record_folder(paths[0], entry.storage_options) if is_one_folder else None
    if found is None:
        return source
    folder, description = found
    keys: dict[str, Any] = {"path": [f"{folder}/{description.train}"], "hf_dataset": None, "config": None}
    asks_for_split = entry.validation and entry.validation.split
    if description.validation and ("validation" not in entry.model_fields_set or asks_for_split):
        sizes = entry.validation.model_dump(include={"tokens", "documents"}) if entry.validation else {}
        keys["validation"] = Validation(path=[f"{folder}/{description.validation}"], **sizes)
    names_content = not source.own_keys.isdisjoint(RIVAL_KEYS)
    if not names_content:
        keys |= dict.fromkeys(RIVAL_KEYS.keys() - {"content_field"}) | _reading_keys(description.columns)
    has_ids = description.has_own_ids and not names_content and not entry.map
    entry, id_field = entry.model_copy(update=keys), "id" if has_ids else None
    return replace(source, entry=entry, is_mixed=True, id_field=id_field, kept_fields=description.fields)


def _reading_keys(columns: tuple[str, ...]) -> dict[str, Any]:
    keys: dict[str, Any] = {_KEYS[column]: column for column in columns if column in _KEYS}
    content_type = columns[0] if columns in (("text",), ("messages",)) else "auto"
    # The columns hold the separator and the system prompt already, whatever fields lie beside them.
    return keys | {"content_type": content_type, "separator": "", "system_field": [], "tools_field": "tools"}


def find_record_folder(path: str, storage_options: dict[str, Any]) -> RecordFolder | None:
    """Tell whether a path names such a folder. On a disk, its version or its output folder stands for it too."""
    folder = path.rstrip("/")
    if is_glob(folder) or not (is_local(folder) or (is_object_store(folder) and not extension_of(folder))):
        return None
    versions = (f"{folder}/current", folder) if is_local(folder) else ()
    folder = next((f"{version}/records" for version in versions if os.path.isfile(f"{version}/{MANIFEST}")), folder)
    try:
        card = _read(f"{folder}/{CARD}", storage_options)
        return RecordFolder(folder, msgspec.convert(yaml.safe_load(card)[CARD_KEY], Description))
    except (OSError, DataError, ValueError, LookupError, TypeError, yaml.YAMLError):
        return None  # it has no card or another program's, or the listing will say what is wrong


def _read(url: str, storage_options: dict[str, Any]) -> bytes:
    if is_local(url):
        return Path(url).read_bytes()
    fs, path = filesystem(url, storage_options)
    return request_to(url, lambda: fs.cat_file(path))
