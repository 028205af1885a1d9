"""What the writers of the export formats are given, and what their readers return."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from tokenblend.fs.folder import Folder
from tokenblend.store.exports import Shard

_BATCH_TOKENS = 1 << 20
_LONGEST_TAIL_TOKENS = 16 << 20


class Document(NamedTuple):
    ids: NDArray[np.integer]
    mask: NDArray[np.uint8] | None = None
    """1 where the token is trained on; None means everywhere."""
    eod_id: int | None = None
    """The token that was appended to its source's texts."""


class Vocabulary(msgspec.Struct, frozen=True):
    size: int
    delimiter_id: int
    pad_id: int


@dataclass
class Export:
    """Where a writer puts its files, and what it has to say about them."""

    folder: Folder
    vocabulary: Vocabulary
    masked: bool
    seed: int
    shards: list[Shard] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)

    def fit(self, document: Document, most_tokens: int) -> Document | None:
        """Cut a document to a row, with no false ending. None if nothing trainable is left."""
        ids, mask = document.ids[:most_tokens], None if document.mask is None else document.mask[:most_tokens]
        if len(ids) < 2 or (mask is not None and not mask[1:].any()):
            self.counts["dropped"] += 1
            return None
        self.counts["truncated"] += len(ids) < len(document.ids)
        return Document(ids, mask)


def target_mask(document: Document) -> NDArray[np.uint8]:
    """Entry i says whether predicting token i + 1 counts. The last is 0: what follows is another document."""
    shifted = np.ones(len(document.ids), np.uint8)
    if document.mask is not None:
        shifted[:-1] = document.mask[1:]
    shifted[-1] = 0
    return shifted


Run = tuple[NDArray[np.integer], ...]
"""Equally long arrays: token ids, and perhaps a mask."""


def _batches(runs: Iterable[Run]) -> Iterator[Run]:
    held: list[Run] = []
    tokens = 0
    for run in runs:
        held.append(run)
        tokens += len(run[0])
        if tokens >= _BATCH_TOKENS or len(held) >= 1 << 16:
            yield tuple(np.concatenate(column) for column in zip(*held, strict=True))
            held, tokens = [], 0
    if held:
        yield tuple(np.concatenate(column) for column in zip(*held, strict=True))


def cut_into_shards(runs: Iterable[Run], shard_tokens: int) -> Iterator[tuple[int, Run]]:
    """Batches with their shard's number. Documents run across a cut.

    A rest of under half a shard joins the shard before it, since loaders fail on a tiny one.
    """
    least_tail = max(1, min(shard_tokens // 2, _LONGEST_TAIL_TOKENS))
    held: list[Run] = []
    number = written = held_tokens = 0
    for batch in _batches(runs):
        held.append(batch)
        held_tokens += len(batch[0])
        while held and (written < shard_tokens or held_tokens >= least_tail):
            if written == shard_tokens:
                number, written = number + 1, 0
            first, room = held.pop(0), shard_tokens - written
            if len(first[0]) > room:
                held.insert(0, tuple(column[room:] for column in first))
            yield number, tuple(column[:room] for column in first)
            taken = min(room, len(first[0]))
            written, held_tokens = written + taken, held_tokens - taken
    for batch in held:
        yield number, batch
