"""The merge step: a source's selected documents, in input order, as Megatron .bin/.idx pairs.

Files that the store has already are linked. A source with a loss mask also gets PREFIX.mask, a byte per token.
"""

import itertools
import logging
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from tokenblend.documents.framing import split_tokens
from tokenblend.errors import DamagedChunk, DataError, explaining, redact
from tokenblend.export.merge import MergedSource, write_part
from tokenblend.export.rows import MOST_LOST_SHARE, OVERLONG_CHOICES
from tokenblend.fs.checksums import all_present, first_damaged
from tokenblend.fs.folder import Folder
from tokenblend.hashing import key_of
from tokenblend.run.context import Context
from tokenblend.selection.recording import SelectedBlend, TokenizedSource
from tokenblend.steps.select import choose_again
from tokenblend.store import keys
from tokenblend.store.layout import MANIFEST, Store, merged_name
from tokenblend.store.origins import documents_of
from tokenblend.store.pieces import split_into_parts
from tokenblend.store.prefixes import hash_of, label_of, part_names
from tokenblend.store.records import EntryLink, Merged, Part, read_record, write_record
from tokenblend.store.selections import read_selection

_log = logging.getLogger(__name__)


@explaining()
def merge(context: Context, selected: SelectedBlend, name: str) -> MergedSource:
    context.raise_if_stopped()
    tokenized, progress = selected.sources[name], context.progress[name]
    with progress.noting_failure():
        _refuse_cut_conversations(tokenized)
        merged = (None if context.forces(name) else find_merged(tokenized)) or _make_or_repair(context, tokenized)
    progress.finish("cached" if merged.cached and tokenized.cached else "complete", tokenized.record.counts.tokens)
    return merged


def _make_or_repair(context: Context, tokenized: TokenizedSource) -> MergedSource:
    name = tokenized.resolved.source.name
    try:
        return MergedSource(tokenized, _make(context, tokenized), cached=False)
    except DamagedChunk as damage:
        _log.warning("%s: %s Checking every chunk.", name, redact(str(damage)))
    tokenized = choose_again(context, tokenized, "checksum")
    return MergedSource(tokenized, _make(context, tokenized), cached=False)


def find_merged(tokenized: TokenizedSource) -> MergedSource | None:
    record = _read_intact(tokenized.resolved.store, _entry_name(tokenized))
    return MergedSource(tokenized, record, cached=True) if record else None


def _read_intact(store: Store, name: str) -> Merged | None:
    merged = read_record(store.root / name, MANIFEST, Merged)
    is_named = merged and all(hash_of(part.name) for part in merged.train + merged.valid)
    return merged if merged and is_named and all_present(store.root / name, merged.files) else None


def merged_key(tokenized: TokenizedSource) -> str:
    key, most_tokens = keys.merged_key(tokenized.record), split_tokens(tokenized.resolved.recipe)
    return key_of(key, most_tokens) if most_tokens else key


def _entry_name(tokenized: TokenizedSource) -> str:
    return merged_name(tokenized.record.name, merged_key(tokenized))


def _refuse_cut_conversations(tokenized: TokenizedSource) -> None:
    """`overlong: split` asks that nothing be lost, and cannot say what to do with a conversation."""
    recipe, counts = tokenized.resolved.recipe, tokenized.record.counts
    if recipe.overlong != "split" or not recipe.max_document_tokens:
        return
    lost = counts.dropped.get("no_trainable_tokens", 0)
    read = counts.documents + counts.held_out + counts.not_sampled + lost
    if counts.truncated + lost > MOST_LOST_SHARE * read:
        raise DataError(
            f"`max_document_tokens` of {recipe.max_document_tokens:,} cuts {counts.truncated + lost:,} of {read:,} "
            f"conversations, and `overlong: split` splits only plain text. Raise it, {OVERLONG_CHOICES}"
        )


def _make(context: Context, tokenized: TokenizedSource) -> Merged:
    context.progress[tokenized.resolved.source.name].stage = "merging"
    store, key = context.store, merged_key(tokenized)
    name, memos = _entry_name(tokenized), store.memos("merges")
    (store.root / name).sweep()
    latest = read_record(memos, key, EntryLink) if store.root.is_local and not context.force else None
    # A source smaller than its cap has the same tokens at every weight.
    twin = _read_intact(store, latest.name) if latest and latest.name != name else None
    twin = twin if twin and _may_link(store.root / twin.name, twin) else None
    merged = _link(context, twin, name) if twin else _write(context, tokenized, name)
    write_record(store.root / name, MANIFEST, merged)
    write_record(memos, key, EntryLink(name))
    return merged


def _may_link(folder: Folder, merged: Merged) -> bool:
    """Check a merge before its files are linked into another entry. A damaged one no longer counts as done."""
    if folder.is_local and first_damaged(folder, merged.files, "It is not used: the source is merged anew."):
        folder.delete(MANIFEST)
        return False
    return True


def _link(context: Context, twin: Merged, name: str) -> Merged:
    """Link the files of a merge of the same tokens into the entry `name`."""
    source, target = context.store.root / twin.name, context.store.root / name
    for part in twin.train + twin.valid:
        context.raise_if_stopped()
        for file in part.files:
            target.copy_from(source, file)
        write_record(target, f"{label_of(part.name)}.json", part)
    return Merged(name, twin.train, twin.valid)


def _recorded_hashes(tokenized: TokenizedSource, split: str) -> Iterator[NDArray[np.uint64]]:
    try:
        for documents in documents_of(tokenized.resolved.store.root, tokenized.origins, split):
            yield documents["tokens_hash"]
    except DataError as error:
        raise DamagedChunk(str(error)) from None


def _write(context: Context, source: TokenizedSource, name: str) -> Merged:
    root, tokenized = context.store.root, source.record
    selection = read_selection(root, tokenized)
    if selection is None:
        raise DamagedChunk(f"The selection in {root.path(tokenized.name)} is missing or damaged.")
    folder, chunks, most_tokens = root / name, root / tokenized.chunks, split_tokens(source.resolved.recipe)
    parts: dict[str, list[Part]] = {"train": [], "valid": []}
    for split, picks in (("train", selection.train), ("valid", selection.valid)):
        sizes, rest = split_into_parts(picks, np.dtype(tokenized.dtype).itemsize), iter(picks)
        # An upload to S3 needs its name before the first byte, so the hashes cannot come from the workers.
        names = part_names(split, [size.documents for size in sizes], _recorded_hashes(source, split), most_tokens)
        for size, part_name in zip(sizes, names, strict=True):
            group = itertools.islice(rest, size.picks)
            record_name = f"{label_of(part_name)}.json"
            part = None if context.force else read_record(folder, record_name, Part)
            if (
                part is None
                or part.name != part_name
                or not all_present(folder, part.files)
                or first_damaged(folder, part.files)
            ):
                part = write_part(folder, part_name, group, size, chunks, tokenized, most_tokens, context.workers)
            for _ in group:  # the picks of a part that was there already
                pass
            write_record(folder, record_name, part)
            parts[split].append(part)
    return Merged(name, parts["train"], parts["valid"])
