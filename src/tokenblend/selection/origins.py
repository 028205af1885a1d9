"""Recording where a selection's documents came from, and looking one up."""

import bisect
import functools
import itertools
import logging
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import msgspec
import numpy as np

from tokenblend.arrays import Table
from tokenblend.errors import DataError, TokenblendError, explain
from tokenblend.executors.workers import Workers
from tokenblend.fs.folder import Folder
from tokenblend.fs.overlap import ahead, at_once
from tokenblend.hashing import checksum, key_of
from tokenblend.limits import LIMITS
from tokenblend.selection.accounting import RowsWithOrigins
from tokenblend.selection.duplicates import join_samples, sample_ids
from tokenblend.selection.filters.signer import Signer
from tokenblend.sources.files import InputFile
from tokenblend.sources.opening import open_input
from tokenblend.sources.readers.jsonl import count_lines_between, lines_starting_in
from tokenblend.store.chunks import ChunkIndex, read_index
from tokenblend.store.layout import MANIFEST, Store
from tokenblend.store.manifest import SourceRecord
from tokenblend.store.options import chunk_key
from tokenblend.store.origins import (
    DOCUMENT,
    ID_SAMPLE,
    BlockRecord,
    ChunkOrigin,
    IdSample,
    OriginBlock,
    OriginFile,
    Origins,
    origins_name,
    read_block,
    read_origins,
    write_block,
)
from tokenblend.store.records import SelectionRow, read_record, write_record

_BLOCK_DOCUMENTS = 1 << 18
"""A block is one file of an entry of origins."""
FIRST_LINES = "first-lines.json"
"""In a copy's entry of origins: the counts, since the input does not travel with it."""


class Origin(NamedTuple):
    file: str
    row: int | None
    """From 1. None if the lines before it were never read, and the file can no longer tell."""
    id: str
    place: str


@dataclass(frozen=True)
class _BlockJob:
    folder: Folder
    split: str
    number: int
    chunks: Folder
    selection_rows: list[tuple[SelectionRow, ChunkOrigin]]
    signer: Signer | None
    filter_cache: Folder


def record_origins(
    store: Store,
    workers: Workers,
    chunks: Folder,
    tokens_key: str,
    options_keys: list[str],
    splits: Mapping[str, RowsWithOrigins],
    signer: Signer | None,
    force: bool,
) -> Origins:
    content_key = key_of(tokens_key, signer.key()) if signer else tokens_key
    name = origins_name(
        content_key, {split: (origin for _, origin in selection_rows) for split, selection_rows in splits.items()}
    )
    if not force and (origins := read_origins(store.root, name)):
        return origins
    folder = store.root / name
    folder.sweep()
    jobs = (
        _BlockJob(folder, split, number, chunks, block, signer, store.memos("filters"))
        for split, selection_rows in splits.items()
        for number, block in enumerate(_blocks(selection_rows))
    )
    blocks: dict[str, dict[int, BlockRecord]] = {split: {} for split in splits}
    signatures: dict[str, list[BlockRecord]] = {split: [] for split in splits}
    sample = sample_ids(np.empty(0, np.uint64))
    for job, (block, its_sample, its_signatures) in workers.run(_write_block, jobs):
        signatures[job.split] += its_signatures
        blocks[job.split][job.number] = block
        if job.split == "train":
            sample = join_samples(sample, its_sample)
    in_order = {split: [found[number] for number in sorted(found)] for split, found in blocks.items()}
    origins = Origins(name, in_order, options_keys, write_block(folder, ID_SAMPLE, sample, 0))
    if signer:
        origins.signatures = {split: sorted(found, key=lambda block: block.name) for split, found in signatures.items()}
    write_record(folder, MANIFEST, origins)
    return origins


def _blocks(selection_rows: RowsWithOrigins) -> Iterator[list[tuple[SelectionRow, ChunkOrigin]]]:
    block: list[tuple[SelectionRow, ChunkOrigin]] = []
    documents = 0
    for selection_row, origin in selection_rows:
        block.append((selection_row, origin))
        documents += selection_row.documents
        if len(block) == LIMITS.origins_file_chunks or documents >= _BLOCK_DOCUMENTS:
            yield block
            block, documents = [], 0
    if block:
        yield block


def _write_block(job: _BlockJob) -> tuple[BlockRecord, IdSample, list[BlockRecord]]:
    documents, start = np.empty(sum(selection_row.documents for selection_row, _ in job.selection_rows), DOCUMENT), 0
    selection_rows, prompts = [selection_row for selection_row, _ in job.selection_rows], bytearray()
    signatures: list[Table] = []

    def read(selection_row: SelectionRow) -> tuple[ChunkIndex, Table | None]:
        index = read_index(job.chunks, selection_row.key)
        return index, job.signer.signatures(job.filter_cache, selection_row.key, index) if job.signer else None

    with ahead(read, selection_rows, at_once(job.chunks.url)) as chunks:
        for selection_row, (index, of_chunk) in zip(selection_rows, chunks, strict=True):
            chosen = selection_row.chosen(len(index.hashes))
            if of_chunk is not None:
                signatures.append(of_chunk[chosen])
            own = documents[start : start + selection_row.documents]
            own["line"] = index.lines[chosen]
            own["id"] = index.text_hashes[chosen]
            own["tokens_hash"] = index.hashes[chosen]
            start += selection_row.documents
            if index.packed_prompts:
                prompts += np.unique(index.prompts[chosen]).tobytes()
    block = OriginBlock([origin for _, origin in job.selection_rows], documents.tobytes(), bytes(prompts))
    name = f"{job.split}-{job.number:05d}"
    record = write_block(job.folder, name, block, len(documents))
    return record, sample_ids(documents["id"]), _write_signatures(job.folder, name, signatures)


def _write_signatures(folder: Folder, name: str, of_chunks: list[Table]) -> list[BlockRecord]:
    """Write small files, since the driver reads one at a time."""
    if not of_chunks:
        return []
    signatures, step = np.concatenate(of_chunks), LIMITS.deduplicated_at_once_documents
    parts = (signatures[start : start + step] for start in range(0, len(signatures), step))
    return [
        write_block(folder, f"{name}-signatures-{number:04d}", part.tobytes(), len(part))
        for number, part in enumerate(parts)
    ]


def locate(store: Folder, source: SourceRecord, split: str, documents: Sequence[int]) -> list[Origin]:
    """Find the file, row and id of each document, which count from 0 over the parts of the source's split."""
    origins = read_record(store / source.origins, MANIFEST, Origins) if source.origins else None
    if origins is None:
        why = "are missing from the store" if source.origins else "were not recorded by the release that made it"
        raise DataError(f"The origins of {source.name} in this version {why}. Run the blend again.")
    records = origins.blocks[split]
    starts = list(itertools.accumulate((record.documents for record in records), initial=0))
    found: dict[int, Origin] = {}
    counted = read_first_lines(store / origins.name).lines
    by_block = itertools.groupby(sorted(set(documents)), lambda document: bisect.bisect_right(starts, document) - 1)
    for number, wanted in by_block:
        block = read_block(store, origins, records[number], OriginBlock)
        chunk_starts = list(itertools.accumulate((chunk.documents for chunk in block.chunks), initial=starts[number]))
        for document in wanted:
            chunk = block.chunks[bisect.bisect_right(chunk_starts, document) - 1]
            line, id, _ = block.documents[document - starts[number]].tolist()
            found[document] = _origin(chunk, line, id, tuple(origins.options_keys), counted.get(chunk.file.url, {}))
    return [found[document] for document in documents]


def _origin(
    chunk: ChunkOrigin, line: int, id: int, options_keys: tuple[str, ...], counted: Mapping[int, int]
) -> Origin:
    name = chunk.file.name
    first = counted.get(chunk.start_bytes, chunk.first_line)
    if first is None:
        first = _lines_before(chunk, options_keys)
    if first is None:
        return Origin(name, None, f"{id:016x}", f"{name}, row {line + 1:,} after byte {chunk.start_bytes:,}")
    # A cell may hold line breaks, and a spreadsheet's row would then be another.
    unit = "line" if re.search(r"\.[ct]sv(\.\w+)?$", name, re.IGNORECASE) else "row"
    row = first + line + 1
    return Origin(name, row, f"{id:016x}", f"{name}, {unit} {row:,}")


@functools.lru_cache(maxsize=1024)
def _lines_before(chunk: ChunkOrigin, options_keys: tuple[str, ...]) -> int | None:
    """Count the lines before a chunk of JSON Lines, if its file can be read and still holds it there."""
    if not options_keys:
        return None
    try:
        return dict(count_first_lines(chunk.file, [chunk], options_keys))[chunk.start_bytes]
    except (OSError, TokenblendError) as error:
        reason = str(explain(error))
    logging.getLogger(__name__).warning("Cannot count the rows of %s before a chunk: %s", chunk.file.url, reason)
    return None


class FirstLines(msgspec.Struct):
    lines: dict[str, dict[int, int]] = {}
    """By a file's URL, then by the byte at which a chunk starts."""


def read_first_lines(origins: Folder) -> FirstLines:
    return read_record(origins, FIRST_LINES, FirstLines) or FirstLines()


def count_first_lines(
    file: OriginFile, chunks: Iterable[ChunkOrigin], options_keys: Sequence[str]
) -> Iterator[tuple[int, int]]:
    """Yield each chunk's start and the lines before it, in one pass. Raises if the file no longer holds a chunk."""
    url, lines, position = file.url.replace("hf://datasets/", "hub://"), 0, 0
    with open_input(InputFile(url, file.name, file.size_bytes, "")) as stream:
        for chunk in sorted(chunks, key=lambda chunk: chunk.start_bytes):
            end = min(chunk.start_bytes + LIMITS.chunk_bytes, file.size_bytes)
            content = checksum(lines_starting_in(stream, chunk.start_bytes, end))
            if content != chunk.input_checksum and chunk.key not in (chunk_key(key, [content]) for key in options_keys):
                raise DataError("it has changed")
            lines += count_lines_between(stream, position, chunk.start_bytes)
            position = chunk.start_bytes
            yield position, lines
