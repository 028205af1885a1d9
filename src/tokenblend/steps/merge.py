"""The merge step: a source's selected documents, in input order, as Megatron .bin/.idx pairs.

Workers write the .bin in pieces at known offsets. A source with a loss mask also gets PREFIX.mask, a byte per token.
"""

import contextlib
import itertools
import math

import msgspec
import numpy as np

from tokenblend.errors import DamagedChunk
from tokenblend.executors.workers import Workers
from tokenblend.formats.megatron import write_document_index
from tokenblend.fs.checksums import FileSum, all_present, sum_of_stream
from tokenblend.fs.folder import Folder
from tokenblend.fs.pieces import PiecedFile, begin_pieces
from tokenblend.hashing import key_of
from tokenblend.steps.merge_worker import PieceJob, write_piece
from tokenblend.store.layout import MANIFEST, Store
from tokenblend.store.records import EntryLink, Merged, Part, Pick, Tokenized, read_record, read_selection, write_record

MERGE_VERSION = 1
PART_BYTES = 128 << 30
PART_DOCUMENTS = 1 << 30
PIECE_TOKENS = 8 << 20
"""Enough for S3's smallest part, even in a mask, and few enough pieces for its largest count."""


def merged_name(tokenized: Tokenized) -> str:
    stem = tokenized.name.replace("tokenized/", "merged/", 1).rpartition("-")[0]
    key = key_of(MERGE_VERSION, tokenized.tokens_key, tokenized.dtype, tokenized.masked, PART_BYTES, PART_DOCUMENTS)
    return f"{stem}-{key}"


def find_merged(store: Store, name: str) -> Merged | None:
    merged = read_record(store.root / name, MANIFEST, Merged)
    return merged if merged and all_present(store.root / name, merged.files) else None


def merge(store: Store, tokenized: Tokenized, workers: Workers, force: bool) -> Merged:
    name, memos = merged_name(tokenized), store.memos("merges")
    key = name.rpartition("-")[2]
    (store.root / name).sweep()
    latest = read_record(memos, key, EntryLink) if store.root.is_local and not force else None
    twin = find_merged(store, latest.name) if latest and latest.name != name else None
    merged = _link(store, twin, name) if twin else _write(store, tokenized, name, workers, force)
    write_record(store.root / name, MANIFEST, merged)
    write_record(memos, key, EntryLink(name))
    return merged


def _link(store: Store, twin: Merged, name: str) -> Merged:
    """A source that is smaller than its cap has the same tokens at every weight, and need not be copied for each."""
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


def split_into_parts(picks: list[Pick], token_bytes: int) -> list[list[Pick]]:
    """Parts of about equal size: a short last one could hang Megatron's split."""
    loads = [max(pick.tokens * token_bytes / PART_BYTES, pick.documents / PART_DOCUMENTS) for pick in picks]
    total = sum(loads)
    middles = (end - load / 2 for load, end in zip(loads, itertools.accumulate(loads), strict=True))
    numbers = (int(middle / total * math.ceil(total)) for middle in middles)
    return [
        [pick for _, pick in group]
        for _, group in itertools.groupby(zip(numbers, picks, strict=True), lambda pair: pair[0])
    ]


def _piece_jobs(picks: list[Pick], chunks: Folder, files: dict[str, PiecedFile]) -> list[PieceJob]:
    jobs: list[PieceJob] = []
    offset = 0
    for pick in picks:
        if not jobs or offset - jobs[-1].offset_tokens >= PIECE_TOKENS:
            jobs.append(PieceJob(len(jobs), offset, [], chunks, files))
        jobs[-1].picks.append(pick)
        offset += pick.tokens
    return jobs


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
