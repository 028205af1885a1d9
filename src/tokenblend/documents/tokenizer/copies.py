"""Keeps and finds copies of a pinned tokenizer, checked by hash. The per-user cache is laid out as a store is."""

import contextlib
import logging
import os
from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from tokenblend.errors import TokenblendError, redact
from tokenblend.fs.folder import Folder
from tokenblend.hashing import checksum, key_of
from tokenblend.store.layout import MANIFEST, Store
from tokenblend.store.records import read_record, write_record
from tokenblend.store.tokenizers import SAVED, Tokenizer, tokenizer_content_key, tokenizer_folder_key

_log = logging.getLogger("tokenblend")


class Pin(msgspec.Struct, frozen=True):
    """A memo that leads from a tokenizer's name and state to its folder."""

    commit: str | None
    folder_key: str
    content_key: str | None = None
    checked_listing: str | None = None
    """On remote storage: a hash of the files' sizes and dates when their checksums were last compared."""


class Copy(NamedTuple):
    """A tokenizer in memory, on its way into a store."""

    tokenizer: Tokenizer
    contents: dict[str, bytes]


@contextlib.contextmanager
def user_cache() -> Iterator[Store]:
    """Open the per-user cache. It only saves time, so a failure inside the block is logged and ends just the block."""
    import platformdirs

    root = os.path.realpath(os.environ.get("TOKENBLEND_CACHE") or platformdirs.user_cache_dir("tokenblend"))
    try:
        yield Store(Folder(root) / "pinned")
    except (OSError, ValueError, TokenblendError) as error:
        _log.warning("Going on without the tokenizer cache in %s (TOKENBLEND_CACHE moves it): %s", root, error)


def read_pin(store: Store, memo_name: str) -> Pin | None:
    return store.memo("tokenizers", memo_name, Pin).read()


def write_pin(store: Store, memo_name: str, pin: Pin) -> None:
    store.memo("tokenizers", memo_name, Pin).write(pin)


def find_intact(store: Store, memo_name: str) -> tuple[Pin, Tokenizer] | None:
    """Find the tokenizer that a memo leads to, if all its files are as they were written."""
    pin = read_pin(store, memo_name)
    tokenizer = _read_manifest(store, pin) if pin else None
    if not pin or not tokenizer:
        return None
    folder = store.tokenizer(pin.folder_key)
    listing = _remote_listing(folder)  # spares a run with nothing to do the download
    if listing is None or listing != pin.checked_listing:
        if _read_contents(folder, tokenizer) is None:
            return None
        if listing:
            write_pin(store, memo_name, msgspec.structs.replace(pin, checked_listing=listing))
    return pin, tokenizer


def read_copy(store: Store, memo_name: str) -> Copy | None:
    """Read the tokenizer that a memo leads to, if all its files are as they were written."""
    pin = read_pin(store, memo_name)
    return read_pinned(store, pin) if pin else None


def read_pinned(store: Store, pin: Pin) -> Copy | None:
    tokenizer = _read_manifest(store, pin)
    if not tokenizer:
        return None
    contents = _read_contents(store.tokenizer(pin.folder_key), tokenizer)
    return None if contents is None else Copy(tokenizer, contents)


def read_saved(folder: Folder, tokenizer: Tokenizer) -> dict[str, bytes]:
    """Read the files that a version publishes: those that were pinned, whatever else has been put beside them."""

    def read(name: str) -> tuple[str, bytes]:
        data = folder.read(name)
        if checksum(data) != tokenizer.checksums[name]:
            raise TokenblendError(f"{redact(folder.path(name))} is damaged. `tokenblend run --force` repairs it.")
        return name.removeprefix(f"{SAVED}/"), data

    names = (name for name in tokenizer.checksums if name.startswith(f"{SAVED}/") and not name.startswith(f"{SAVED}/."))
    return dict(folder.each(read, sorted(names)))


def write_copy(store: Store, memo_name: str, copy: Copy, commit: str | None) -> Pin:
    """Write the files that a store lacks or holds damaged, then the manifest, then the memo."""
    tokenizer = copy.tokenizer
    folder_key, content_key = tokenizer_folder_key(tokenizer), tokenizer_content_key(tokenizer)
    if _holds_other_saved_files(store.tokenizer(folder_key), copy):
        folder_key = content_key
    folder = store.tokenizer(folder_key)
    there = read_record(folder, MANIFEST, Tokenizer)

    def write(name: str) -> None:
        found, data = folder.read_if_there(name), copy.contents[name]
        if found != data:
            folder.write(name, data)
            if found is not None:
                _log.warning("Repaired %s.", redact(folder.path(name)))

    folder.each(write, copy.contents)
    if there != tokenizer:
        write_record(folder, MANIFEST, tokenizer)
    pin = Pin(commit, folder_key, content_key, _remote_listing(folder))
    write_pin(store, memo_name, pin)
    return pin


def _read_manifest(store: Store, pin: Pin) -> Tokenizer | None:
    folder = store.tokenizer(pin.folder_key)
    tokenizer = read_record(folder, MANIFEST, Tokenizer)
    if tokenizer and tokenizer_content_key(tokenizer) == pin.content_key:
        return tokenizer
    if folder.size_bytes(MANIFEST) is not None:  # one that `gc` deleted is not damaged
        _log_damage(folder, MANIFEST)
    return None


def _read_contents(folder: Folder, tokenizer: Tokenizer) -> dict[str, bytes] | None:
    contents = {}
    for name, recorded in tokenizer.checksums.items():
        data = folder.read_if_there(name)
        if data is None or checksum(data) != recorded:
            _log_damage(folder, name)
            return None
        contents[name] = data
    return contents


def _log_damage(folder: Folder, name: str) -> None:
    _log.warning("%s is damaged or missing, so the tokenizer is pinned again.", redact(folder.path(name)))


def _remote_listing(folder: Folder) -> str | None:
    files = [] if folder.is_local else folder.files()
    return key_of(files) if files and all(file.modified for file in files) else None


def _holds_other_saved_files(folder: Folder, copy: Copy) -> bool:
    """Tell whether the folder belongs to a tokenizer that differs from this one only in its saved files' bytes.

    A file that the manifest records with this tokenizer's checksum is merely damaged. Without a recorded checksum
    there is no telling, and the folder is left to whoever uses it.
    """
    there = read_record(folder, MANIFEST, Tokenizer)
    if not there:
        return False
    return any(
        there.checksums.get(name) != copy.tokenizer.checksums[name] and folder.read_if_there(name) not in (None, data)
        for name, data in copy.contents.items()
        if name.startswith(f"{SAVED}/")
    )
