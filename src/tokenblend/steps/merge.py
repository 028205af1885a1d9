"""The merge step: a source's selected documents, in input order, as Megatron .bin/.idx pairs.

Files that the store has already are linked. A source with a loss mask also gets PREFIX.mask, a byte per token.
"""

import itertools
import logging
from collections.abc import Iterator

import msgspec
import numpy as np
from numpy.typing import NDArray

from tokenblend.errors import DamagedChunk, DataError, explaining, redact
from tokenblend.formats.prefix import Prefix
from tokenblend.fs.checksums import all_present, first_damaged
from tokenblend.fs.folder import Folder
from tokenblend.steps.context import Context
from tokenblend.steps.merge_part import write_part
from tokenblend.steps.select import SelectedBlend, choose_again
from tokenblend.steps.tokenize import TokenizedSource
from tokenblend.store import keys
from tokenblend.store.layout import MANIFEST, Store, merged_name
from tokenblend.store.origins import documents_of
from tokenblend.store.pieces import split_into_parts
from tokenblend.store.prefix_names import hash_of, label_of, part_names
from tokenblend.store.records import EntryLink, Merged, Part, Tokenized, read_record, write_record
from tokenblend.store.selections import read_selection

_log = logging.getLogger(__name__)


class MergedSource(msgspec.Struct, frozen=True):
    tokenized: TokenizedSource
    record: Merged
    cached: bool


@explaining()
def merge(context: Context, selected: SelectedBlend, name: str) -> MergedSource:
    context.raise_if_stopped()
    tokenized, progress = selected.sources[name], context.progress[name]
    with progress.noting_failure():
        merged = (None if context.forces(name) else find_merged(tokenized)) or _make_or_repair(context, tokenized)
    progress.finish("cached" if merged.cached and tokenized.cached else "complete", tokenized.record.counts.tokens)
    return merged


def _make_or_repair(context: Context, tokenized: TokenizedSource) -> MergedSource:
    name = tokenized.resolved.source.name
    try:
        renamed = None if context.forces(name) else _rename_released(context, tokenized)
        return renamed or MergedSource(tokenized, _make(context, tokenized), cached=False)
    except DamagedChunk as damage:
        _log.warning("%s: %s Checking every chunk.", name, redact(str(damage)))
    tokenized = choose_again(context, tokenized, "checksum")
    return MergedSource(tokenized, _make(context, tokenized), cached=False)


def find_merged(tokenized: TokenizedSource) -> MergedSource | None:
    record = _read_intact(tokenized.resolved.store, _entry_name(tokenized.record))
    is_named = record and all(hash_of(part.name) for part in record.train + record.valid)
    return MergedSource(tokenized, record, cached=True) if record and is_named else None


def _entry_name(tokenized: Tokenized) -> str:
    return merged_name(tokenized.name, keys.merged_key(tokenized))


def _read_intact(store: Store, name: str) -> Merged | None:
    merged = read_record(store.root / name, MANIFEST, Merged)
    return merged if merged and all_present(store.root / name, merged.files) else None


def _rename_released(context: Context, tokenized: TokenizedSource) -> MergedSource | None:
    """Give a merge of the first release names with hashes. Its old names stay: trainers may be reading them."""
    if (released := _read_intact(context.store, _entry_name(tokenized.record))) is None:
        return None
    folder = context.store.root / released.name
    if not _may_link(folder, released, tokenized.record):
        return None
    if not folder.is_local:
        _log.warning("Copying the files in %s to names that hold their hash, once.", redact(folder.url))
    folder.sweep()
    merged = _link(context, tokenized, released, released.name)
    write_record(folder, MANIFEST, merged)
    return MergedSource(tokenized, merged, cached=True)


def _make(context: Context, tokenized: TokenizedSource) -> Merged:
    context.progress[tokenized.resolved.source.name].stage = "merging"
    store, key = context.store, keys.merged_key(tokenized.record)
    name, memos = _entry_name(tokenized.record), store.memos("merges")
    (store.root / name).sweep()
    latest = read_record(memos, key, EntryLink) if store.root.is_local and not context.force else None
    # A source smaller than its cap has the same tokens at every weight.
    twin = _read_intact(store, latest.name) if latest and latest.name != name else None
    twin = twin if twin and _may_link(store.root / twin.name, twin, tokenized.record) else None
    merged = _link(context, tokenized, twin, name) if twin else _write(context, tokenized, name)
    for part in merged.train + merged.valid:
        _renew_released_names(store.root / name, part)
    write_record(store.root / name, MANIFEST, merged)
    write_record(memos, key, EntryLink(name))
    return merged


def _may_link(folder: Folder, merged: Merged, tokenized: Tokenized) -> bool:
    """Check a merge before its files get other names. A damaged one no longer counts as done."""
    counts = tokenized.counts  # a record of the first release has no checksum of its own
    sums = [sum(part.tokens for part in parts) for parts in (merged.train, merged.valid)]
    if [*sums, sum(part.documents for part in merged.train)] != [counts.tokens, counts.valid_tokens, counts.documents]:
        _log.warning("%s is damaged, so it is not used.", redact(folder.path(MANIFEST)))
    elif not (folder.is_local and first_damaged(folder, merged.files, "It is not used: the source is merged anew.")):
        return True
    folder.delete(MANIFEST)
    return False


def _link(context: Context, tokenized: TokenizedSource, twin: Merged, name: str) -> Merged:
    """Link the files of a merge of the same tokens into the entry `name`."""
    source, target = context.store.root / twin.name, context.store.root / name
    linked: dict[str, list[Part]] = {"train": [], "valid": []}
    for split, parts in (("train", twin.train), ("valid", twin.valid)):
        names = [part.name for part in parts]
        if not all(map(hash_of, names)):
            hashes = _recorded_hashes(tokenized, split) if tokenized.origins else _read_hashes(source, parts)
            names = part_names(split, [part.documents for part in parts], hashes)
        for part, part_name in zip(parts, names, strict=True):
            context.raise_if_stopped()
            linked[split].append(_link_part(source, part, target, part_name))
            write_record(target, f"{label_of(part_name)}.json", linked[split][-1])
    return Merged(name, linked["train"], linked["valid"])


def _link_part(source: Folder, part: Part, target: Folder, name: str) -> Part:
    new_names = {file: name + file.removeprefix(part.name) for file in part.files}
    for file, new_name in new_names.items():
        target.copy_from(source, file, new_name)
    return msgspec.structs.replace(part, name=name, files={new_names[file]: one for file, one in part.files.items()})


def _renew_released_names(folder: Folder, part: Part) -> None:
    """Let a repair reach the versions that the first release published, which read the part under its old name."""
    label = label_of(part.name)
    if folder.each(folder.size_bytes, [f"{label}.bin", f"{label}.idx"]) != [None, None]:
        _link_part(folder, part, folder, label)


def _recorded_hashes(tokenized: TokenizedSource, split: str) -> Iterator[NDArray[np.uint64]]:
    if tokenized.origins is None:
        raise DamagedChunk("The chunks that the first release made are gone.")
    try:
        for documents in documents_of(tokenized.resolved.store.root, tokenized.origins, split):
            yield documents["tokens_hash"]
    except DataError as error:
        raise DamagedChunk(str(error)) from None


def _read_hashes(folder: Folder, parts: list[Part]) -> Iterator[NDArray[np.uint64]]:
    return (hashes for part in parts for hashes in Prefix(folder.path(part.name)).document_hashes())


def _write(context: Context, source: TokenizedSource, name: str) -> Merged:
    root, tokenized = context.store.root, source.record
    selection = read_selection(root, tokenized)
    if selection is None:
        raise DamagedChunk(f"The selection in {root.path(tokenized.name)} is missing or damaged.")
    folder = root / name
    parts: dict[str, list[Part]] = {"train": [], "valid": []}
    for split, picks in (("train", selection.train), ("valid", selection.valid)):
        sizes, rest = split_into_parts(picks, np.dtype(tokenized.dtype).itemsize), iter(picks)
        # An upload to S3 needs its name before the first byte, so the hashes cannot come from the workers.
        names = part_names(split, [size.documents for size in sizes], _recorded_hashes(source, split))
        for size, part_name in zip(sizes, names, strict=True):
            group = itertools.islice(rest, size.picks)
            record_name = f"{label_of(part_name)}.json"
            part = None if context.force else read_record(folder, record_name, Part)
            if part is None or not all_present(folder, part.files) or first_damaged(folder, part.files):
                part = write_part(folder, part_name, group, size, root / tokenized.chunks, tokenized, context.workers)
            elif part.name != part_name:
                part = _link_part(folder, part, folder, part_name)
            for _ in group:  # the picks of a part that was there already
                pass
            write_record(folder, record_name, part)
            parts[split].append(part)
    return Merged(name, parts["train"], parts["valid"])
