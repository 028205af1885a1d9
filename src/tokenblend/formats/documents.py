"""Defines what the formats' writers are given and their readers return, and cuts token streams into shards."""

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
    source: str = ""
    number: int = 0
    """Its place in that source's split, from 0."""


class Vocabulary(msgspec.Struct, frozen=True):
    size: int
    delimiter_id: int
    pad_id: int
    eos_id: int
    tokenizer_name: str


@dataclass
class Export:
    """Tells a writer where its files go, and collects what it wrote."""

    folder: Folder
    vocabulary: Vocabulary
    masked: bool
    seed: int
    sources: dict[str, list[str]]
    """The names of the sources in each split."""
    shards: list[Shard] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)


def target_mask(document: Document) -> NDArray[np.uint8]:
    """Shift a mask so that entry i covers predicting token i + 1. The last entry is 0: another document follows."""
    shifted = np.ones(len(document.ids), np.uint8)
    if document.mask is not None:
        shifted[:-1] = document.mask[1:]
    shifted[-1] = 0
    return shifted


TokenArrays = tuple[NDArray[np.integer], ...]
"""Holds consecutive tokens as arrays of one length: their ids and, if the format stores one, their mask."""


def _batches(stretches: Iterable[TokenArrays]) -> Iterator[TokenArrays]:
    held: list[TokenArrays] = []
    tokens = 0
    for arrays in stretches:
        held.append(arrays)
        tokens += len(arrays[0])
        if tokens >= _BATCH_TOKENS or len(held) >= 1 << 16:
            yield tuple(np.concatenate(column) for column in zip(*held, strict=True))
            held, tokens = [], 0
    if held:
        yield tuple(np.concatenate(column) for column in zip(*held, strict=True))


def cut_into_shards(stretches: Iterable[TokenArrays], shard_tokens: int) -> Iterator[tuple[int, TokenArrays]]:
    """Yield the tokens in batches, each with the number of its shard. A document may span two shards.

    A remainder smaller than half a shard is appended to the previous shard, since loaders fail on a tiny one.
    """
    least_tail = max(1, min(shard_tokens // 2, _LONGEST_TAIL_TOKENS))
    held: list[TokenArrays] = []
    number = written = held_tokens = 0
    for batch in _batches(stretches):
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
