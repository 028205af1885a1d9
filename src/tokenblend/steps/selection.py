"""Which documents of a source go to training and which to validation."""

import math
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from tokenblend.chunks import ChunkIndex, read_index
from tokenblend.errors import DataError
from tokenblend.hashing import checksum
from tokenblend.sampling import Place, document_ranks, take_prefix
from tokenblend.spec.model import Validation
from tokenblend.steps.feed import Fed, Feed
from tokenblend.steps.jobs import HeldOut
from tokenblend.steps.picks import Pick, unpacked
from tokenblend.storage.folder import Folder


@dataclass
class Taken:
    consumed: dict[Place, Fed] = field(default_factory=dict)
    picks: dict[Place, Pick] = field(default_factory=dict)
    tokens: int = 0
    documents: int = 0
    exhausted: bool = True

    def add(self, fed: Fed, chosen: NDArray[np.bool_] | None, documents: int, tokens: int) -> None:
        self.consumed[fed.place] = fed
        if documents:
            bits = None if chosen is None or documents == fed.summary.documents else np.packbits(chosen).tobytes()
            self.picks[fed.place] = Pick(fed.note.key, fed.summary.content, documents, tokens, bits)
            self.tokens += tokens
            self.documents += documents

    def add_whole(self, fed: Fed) -> None:
        summary = fed.summary
        chosen = ~unpacked(summary.excluded, summary.documents) if summary.excluded else None
        self.add(fed, chosen, summary.documents - summary.excluded_documents, summary.tokens - summary.excluded_tokens)

    def in_input_order(self) -> list[Pick]:
        return [self.picks[place] for place in sorted(self.picks)]


def _indexes(feed: Feed, keys: Iterable[str]) -> list[ChunkIndex]:
    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(lambda key: read_index(feed.blank_job.chunks, key), keys))


def take(feed: Feed, held_out: HeldOut | None, max_tokens: int | None, max_documents: int | None) -> Taken:
    """A prefix of the sample order, without what `held_out` covers."""
    taken = Taken()
    if max_tokens is None and max_documents is None:
        for fed in feed.everything(held_out):
            taken.add_whole(fed)
        return taken
    tokens, documents = max_tokens or math.inf, max_documents or math.inf
    for window in feed.windows(held_out, tokens, documents):
        summaries = [fed.summary for fed in window]
        room_tokens, room_documents = tokens - taken.tokens, documents - taken.documents
        if (
            sum(summary.tokens - summary.excluded_tokens for summary in summaries) >= room_tokens
            or sum(summary.documents - summary.excluded_documents for summary in summaries) >= room_documents
        ):
            _take_from(window, feed, taken, room_tokens, room_documents)
            taken.exhausted = False
            break
        for fed in window:
            taken.add_whole(fed)
    return taken


def _take_from(window: list[Fed], feed: Feed, taken: Taken, tokens: float, documents: float) -> None:
    files, seed = feed.catalog.files, feed.catalog.seed
    lengths = [index.lengths for index in _indexes(feed, (fed.note.key for fed in window))]
    ranks = [document_ranks(seed, files[fed.place.file], fed.place, fed.summary.documents) for fed in window]
    eligible = [~unpacked(fed.summary.excluded, fed.summary.documents) for fed in window]
    chosen = take_prefix(np.concatenate(ranks), np.concatenate(lengths), np.concatenate(eligible), tokens, documents)
    for fed, own, own_lengths in zip(
        window, np.split(chosen, np.cumsum(list(map(len, lengths)))[:-1]), lengths, strict=True
    ):
        taken.add(fed, own, int(own.sum()), int(own_lengths[own].sum()))


def hold_out(rule: Validation, feed: Feed, own_files: bool, memos: Folder) -> tuple[Taken, HeldOut | None]:
    """The validation documents, and what training must leave out. No cap has a say in either."""
    if rule.fraction:
        threshold, taken = HeldOut(below=int(rule.fraction * 2**64)), Taken()
        for fed in feed.everything(threshold):
            summary = fed.summary
            taken.add(
                fed, unpacked(summary.excluded, summary.documents), summary.excluded_documents, summary.excluded_tokens
            )
        return taken, threshold
    taken = take(feed, None, rule.tokens, rule.documents)
    if not own_files:
        twice = (
            take(feed, None, rule.tokens and 2 * taken.tokens, rule.documents and 2 * taken.documents)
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
    indexes = _indexes(feed, (pick.key for pick in picks))
    hashes = [index.hashes[pick.chosen(len(index.hashes))] for pick, index in zip(picks, indexes, strict=True)]
    packed = np.unique(np.concatenate(hashes)).tobytes()
    memos.write(checksum(packed), packed, durable=False)
    return taken, HeldOut(folder=memos.url, name=checksum(packed))
