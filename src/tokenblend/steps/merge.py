"""The merge step: a source's selected documents, in input order, as Megatron .bin/.idx pairs.

Workers write the .bin in pieces at known offsets. A source with a loss mask also gets PREFIX.mask, a byte per token.
"""

import contextlib
import logging
from collections.abc import Iterator

import msgspec
import numpy as np

from tokenblend.errors import DamagedChunk, explaining, redact
from tokenblend.executors.workers import Workers
from tokenblend.formats.megatron import write_document_index
from tokenblend.fs.checksums import FileSum, all_present, sum_of_stream
from tokenblend.fs.folder import Folder
from tokenblend.fs.pieces import PiecedFile, begin_pieces
from tokenblend.steps.context import Context
from tokenblend.steps.merge_worker import PieceJob, write_piece
from tokenblend.steps.select import SelectedBlend, choose_again
from tokenblend.steps.tokenize import TokenizedSource
from tokenblend.store import keys
from tokenblend.store.layout import MANIFEST, Store, merged_name
from tokenblend.store.pieces import split_into_parts, split_into_pieces
from tokenblend.store.records import EntryLink, Merged, Part, Pick, Tokenized, read_record, read_selection, write_record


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
        return MergedSource(tokenized, _make(context, name, tokenized.record), cached=False)
    except DamagedChunk as damage:
        logging.getLogger(__name__).warning("%s: %s Checking every chunk.", name, redact(str(damage)))
    tokenized = choose_again(context, tokenized, "checksum")
    return MergedSource(tokenized, _make(context, name, tokenized.record), cached=False)


def find_merged(tokenized: TokenizedSource) -> MergedSource | None:
    name = merged_name(tokenized.record.name, keys.merged_key(tokenized.record))
    record = _read_intact(tokenized.resolved.store, name)
    return MergedSource(tokenized, record, cached=True) if record else None


def _read_intact(store: Store, name: str) -> Merged | None:
    merged = read_record(store.root / name, MANIFEST, Merged)
    return merged if merged and all_present(store.root / name, merged.files) else None


def _make(context: Context, source: str, tokenized: Tokenized) -> Merged:
    context.progress[source].stage = "merging"
    store, key = context.store, keys.merged_key(tokenized)
    name, memos = merged_name(tokenized.name, key), store.memos("merges")
    (store.root / name).sweep()
    latest = read_record(memos, key, EntryLink) if store.root.is_local and not context.force else None
    twin = _read_intact(store, latest.name) if latest and latest.name != name else None
    merged = _link(store, twin, name) if twin else _write(store, tokenized, name, context.workers, context.force)
    write_record(store.root / name, MANIFEST, merged)
    write_record(memos, key, EntryLink(name))
    return merged


def _link(store: Store, twin: Merged, name: str) -> Merged:
    """Link the files of a merge of the same tokens. A source smaller than its cap has those at every weight."""
    for file in twin.files:
        (store.root / name).copy_from(store.root / twin.name, file)
    return msgspec.structs.replace(twin, name=name)


def _write(store: Store, tokenized: Tokenized, name: str, workers: Workers, force: bool) -> Merged:
    selection = read_selection(store.root, tokenized)
    if selection is None:
        raise DamagedChunk(f"The selection in {store.root.path(tokenized.name)} is missing or damaged.")
    folder = store.root / name
    parts: dict[str, list[Part]] = {"train": [], "valid": []}
    for split, picks in (("train", selection.train), ("valid", selection.valid)):
        groups = split_into_parts(picks, np.dtype(tokenized.dtype).itemsize)
        for number, group in enumerate(groups):
            part_name = split if len(groups) == 1 else f"{split}-{number:04d}"
            part = None if force else read_record(folder, f"{part_name}.json", Part)
            if part is None or not all_present(folder, part.files):
                part = _write_part(folder, part_name, group, store.root / tokenized.chunks, tokenized, workers)
                write_record(folder, f"{part_name}.json", part)
            parts[split].append(part)
    return Merged(name, parts["train"], parts["valid"])


def _piece_jobs(picks: list[Pick], chunks: Folder, files: dict[str, PiecedFile]) -> Iterator[PieceJob]:
    offset_tokens = 0
    for number, piece in enumerate(split_into_pieces(picks)):
        yield PieceJob(number, offset_tokens, piece, chunks, files)
        offset_tokens += sum(pick.tokens for pick in piece)


def _write_part(
    folder: Folder, name: str, picks: list[Pick], chunks: Folder, tokenized: Tokenized, workers: Workers
) -> Part:
    with contextlib.ExitStack() as on_failure:
        files = {}
        for suffix in (".bin", ".mask") if tokenized.masked else (".bin",):
            files[suffix] = begin_pieces(folder, name + suffix)
            on_failure.callback(files[suffix].discard)
        done = {job.number: piece for job, piece in workers.run(write_piece, _piece_jobs(picks, chunks, files))}
        pieces = [done[number] for number in range(len(done))]
        for suffix, file in files.items():
            file.commit([piece.written[suffix][0] for piece in pieces])
        on_failure.pop_all()
    sums = {name + suffix: FileSum([piece.written[suffix][1:] for piece in pieces]) for suffix in files}
    histogram = sum(
        np.bincount(np.log2(piece.lengths[piece.lengths > 0]).astype(int), minlength=31) for piece in pieces
    )
    lengths = np.concatenate([piece.lengths for piece in pieces])
    with folder.writing(f"{name}.idx") as index:
        write_document_index(index, tokenized.dtype, lengths)
        sums[f"{name}.idx"] = sum_of_stream(index)
    return Part(
        name=name,
        tokens=sum(pick.tokens for pick in picks),
        documents=len(lengths),
        sequences=int(np.count_nonzero(lengths)),
        trainable_tokens=sum(piece.trainable_tokens for piece in pieces),
        length_histogram=np.trim_zeros(np.asarray(histogram), "b").tolist(),
        files=sums,
    )
