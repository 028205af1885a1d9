"""Checks the tokens that an earlier run stored before something new is made of them, and repairs them."""

import os
import time
from collections.abc import Callable, Iterable

from tokenblend.errors import DataError, redact
from tokenblend.export.merge import MergedSource
from tokenblend.fs.checksums import first_damaged
from tokenblend.fs.folder import Folder
from tokenblend.fs.local import local_stamp
from tokenblend.hashing import key_of
from tokenblend.run.context import Context
from tokenblend.selection.recording import SelectedBlend
from tokenblend.steps.merge import merge
from tokenblend.store.exports import Exported
from tokenblend.store.layout import MANIFEST
from tokenblend.store.prefixes import label_of
from tokenblend.store.records import Merged, write_record

_DAY_SECONDS = 86_400


def check_merges(context: Context, sources: Iterable[MergedSource]) -> None:
    """Hash the merged files, unless they are known to be whole. A source with a damaged one is merged again."""
    check = _check_on_disk if context.store.root.is_local else _check_remote

    def check_alone(source: MergedSource) -> None:
        with context.lock_for(f"check {source.record.name}"):  # exports, stages and variants share their merges
            check(context, source)

    context.store.root.each(check_alone, sources)


def repair_merges(context: Context, sources: Iterable[MergedSource]) -> None:
    """Hash all the merged files, once one is known to be damaged, and merge again where that is needed."""
    for source in sources:
        with context.lock_for(f"check {source.record.name}"):
            if damaged := first_damaged(context.store.root / source.record.name, source.record.files):
                _merge_again(context, source, damaged)


def _check_on_disk(context: Context, source: MergedSource) -> None:
    """Files that were written or hashed today, and not touched since, are not read again."""
    merged, memos = source.record, context.store.memos("checked")
    folder, memo_name = context.store.root / merged.name, key_of(merged.name)
    if memos.read_if_there(memo_name) != _state_today(folder, merged):
        if source.cached and (damaged := first_damaged(folder, merged.files)):
            _merge_again(context, source, damaged)
        memos.write(memo_name, _state_today(folder, merged), durable=False)


def _state_today(folder: Folder, merged: Merged) -> bytes:
    stamps = [local_stamp(os.stat(folder.path(name))) for name in merged.files]
    return key_of(int(time.time() // _DAY_SECONDS), stamps).encode()


def _check_remote(context: Context, source: MergedSource) -> None:
    """Object storage guards its own bits, so only the files that were written after the manifest are downloaded."""
    if not source.cached:
        return
    merged, folder = source.record, context.store.root / source.record.name
    written = {file.name: file.modified for file in folder.files()}
    later = {name: file for name, file in merged.files.items() if written.get(name, 0) > written.get(MANIFEST, 0)}
    if damaged := first_damaged(folder, later):
        _merge_again(context, source, damaged)
    elif later:
        write_record(folder, MANIFEST, merged)


def _merge_again(context: Context, source: MergedSource, damaged: str) -> None:
    folder, name = context.store.root / source.record.name, source.tokenized.resolved.source.name
    folder.delete(MANIFEST)  # if this run ends here, the next one finds the merge unfinished
    folder.delete(f"{label_of(damaged.rpartition('.')[0])}.json")
    again = merge(context, SelectedBlend({name: source.tokenized}, {}, [], cached=True), name)
    _require_same(folder, again.record.files == source.record.files)


def check_export(context: Context, exported: Exported, export_again: Callable[[], Exported]) -> None:
    """Hash a stored export that is about to be linked or copied into a version."""
    folder = context.store.root / exported.name
    with context.lock_for(f"check {exported.name}"):
        if first_damaged(folder, exported.files):
            # All of it goes, so that no other damaged shard counts as finished. Versions have their own links.
            folder.delete(MANIFEST)
            folder.delete(*exported.files)
            _require_same(folder, export_again().files == exported.files)


def _require_same(folder: Folder, is_same: bool) -> None:
    if not is_same:  # the input has changed
        raise DataError(f"{redact(folder.url)} was damaged, and is made anew with other checksums. Run again.")
