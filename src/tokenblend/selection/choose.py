"""Choosing which documents of a source go to training and which to validation."""

import math
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from tokenblend.errors import DataError
from tokenblend.fs.folder import Folder
from tokenblend.hashing import checksum
from tokenblend.selection.fetch import ChunkFetcher, FetchedChunk
from tokenblend.selection.order import Place, document_ranks, take_prefix
from tokenblend.selection.worker import HeldOut
from tokenblend.spec.model import Validation
from tokenblend.store.chunks import ChunkIndex, read_index
from tokenblend.store.records import Pick, unpacked


@dataclass
class DocumentSelection:
    consumed: dict[Place, FetchedChunk] = field(default_factory=dict)
    picks: dict[Place, Pick] = field(default_factory=dict)
    tokens: int = 0
    documents: int = 0
    exhausted: bool = True

    def add(self, chunk: FetchedChunk, chosen: NDArray[np.bool_] | None, documents: int, tokens: int) -> None:
        self.consumed[chunk.place] = chunk
        if documents:
            bits = None if chosen is None or documents == chunk.summary.documents else np.packbits(chosen).tobytes()
            self.picks[chunk.place] = Pick(chunk.memo.key, chunk.summary.content, documents, tokens, bits)
            self.tokens += tokens
            self.documents += documents

    def add_whole(self, chunk: FetchedChunk) -> None:
        summary = chunk.summary
        chosen = ~unpacked(summary.excluded, summary.documents) if summary.excluded else None
        self.add(
            chunk, chosen, summary.documents - summary.excluded_documents, summary.tokens - summary.excluded_tokens
        )

    def in_input_order(self) -> list[Pick]:
        return [self.picks[place] for place in sorted(self.picks)]


def _indexes(fetcher: ChunkFetcher, keys: Iterable[str]) -> list[ChunkIndex]:
    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(lambda key: read_index(fetcher.blank_job.chunks, key), keys))


def take(
    fetcher: ChunkFetcher, held_out: HeldOut | None, max_tokens: int | None, max_documents: int | None
) -> DocumentSelection:
    """Take a prefix of the sample order, without what `held_out` covers."""
    taken = DocumentSelection()
    if max_tokens is None and max_documents is None:
        for chunk in fetcher.everything(held_out):
            taken.add_whole(chunk)
        return taken
    tokens, documents = max_tokens or math.inf, max_documents or math.inf
    for window in fetcher.windows(held_out, tokens, documents):
        summaries = [chunk.summary for chunk in window]
        room_tokens, room_documents = tokens - taken.tokens, documents - taken.documents
        if (
            sum(summary.tokens - summary.excluded_tokens for summary in summaries) >= room_tokens
            or sum(summary.documents - summary.excluded_documents for summary in summaries) >= room_documents
        ):
            _take_from(window, fetcher, taken, room_tokens, room_documents)
            taken.exhausted = False
            break
        for chunk in window:
            taken.add_whole(chunk)
    return taken


def _take_from(
    window: list[FetchedChunk], fetcher: ChunkFetcher, taken: DocumentSelection, tokens: float, documents: float
) -> None:
    files, seed = fetcher.catalog.files, fetcher.catalog.seed
    lengths = [index.lengths for index in _indexes(fetcher, (chunk.memo.key for chunk in window))]
    ranks = [document_ranks(seed, files[chunk.place.file], chunk.place, chunk.summary.documents) for chunk in window]
    eligible = [~unpacked(chunk.summary.excluded, chunk.summary.documents) for chunk in window]
    chosen = take_prefix(np.concatenate(ranks), np.concatenate(lengths), np.concatenate(eligible), tokens, documents)
    for chunk, own, own_lengths in zip(
        window, np.split(chosen, np.cumsum(list(map(len, lengths)))[:-1]), lengths, strict=True
    ):
        taken.add(chunk, own, int(own.sum()), int(own_lengths[own].sum()))


def hold_out(
    rule: Validation, fetcher: ChunkFetcher, own_files: bool, memos: Folder
) -> tuple[DocumentSelection, HeldOut | None]:
    """Choose the validation documents, and what training must leave out. Neither depends on the token cap."""
    if rule.fraction:
        threshold, taken = HeldOut(below=int(rule.fraction * 2**64)), DocumentSelection()
        for chunk in fetcher.everything(threshold):
            summary = chunk.summary
            taken.add(
                chunk,
                unpacked(summary.excluded, summary.documents),
                summary.excluded_documents,
                summary.excluded_tokens,
            )
        return taken, threshold
    taken = take(fetcher, None, rule.tokens, rule.documents)
    if not own_files:
        twice = (
            take(fetcher, None, rule.tokens and 2 * taken.tokens, rule.documents and 2 * taken.documents)
            if taken.tokens
            else taken
        )
        if twice.exhausted and twice.tokens:
            raise DataError(
                f"`validation` would hold out over half of the source, which has {twice.tokens:,} tokens in "
                f"{twice.documents:,} documents. Ask for less, or set `validation: null` on this source."
            )
    picks = list(taken.picks.values())
    if not picks:
        return taken, None
    indexes = _indexes(fetcher, (pick.key for pick in picks))
    hashes = [index.hashes[pick.chosen(len(index.hashes))] for pick, index in zip(picks, indexes, strict=True)]
    packed = np.unique(np.concatenate(hashes)).tobytes()
    memos.write(checksum(packed), packed, durable=False)
    return taken, HeldOut(folder=memos.url, name=checksum(packed))
